"""`BatchLimit` and `DevicePrefetch`, which go around any iterable of batches.

Each has epochs and a state of its own, by the protocol in `loader/position.py`.
"""
