"""Wrappers that change how any iterable of batches is consumed."""
