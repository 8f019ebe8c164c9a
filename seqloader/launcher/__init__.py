"""`python -m seqloader`, which runs an unchanged script on our loader."""
