"""Computing a dataset once, and keeping it on disk as mapped arrays."""
