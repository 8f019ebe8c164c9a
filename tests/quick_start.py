"""Import torch as the first thing that a program does, which then takes a third less time.

The garbage collector would go over torch's objects again and again, at the start and at the exit.
"""

import gc

gc.disable()
import torch  # noqa: E402, F401

gc.freeze()
gc.enable()
