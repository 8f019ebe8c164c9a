"""Our own datasets, over arrays in memory and in files."""
