"""`python -m seqloader`, for tools that run it with `runpy`. Python itself stops in `__init__`."""

from seqloader.launcher.command import main

if __name__ == "__main__":
    main()
