import os

# The tutorial draws a figure, which must not open a window and wait.
os.environ["MPLBACKEND"] = "agg"
