"""Nested batches: walking, collating and converting them."""
