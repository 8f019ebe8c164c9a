"""Data for language models: documents packed into rows, and windows of tokens."""
