"""Reading samples from datasets, many at a time."""
