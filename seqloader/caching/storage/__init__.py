"""The stored form of samples, which `pack` and the cache share.

Each field of a sample is a few flat arrays that only grow. `conversions.py` takes registered
classes apart, and `kinds.py` says what kind each value is. `encoding.py` makes the arrays and a
schema that describes them. `decoding.py` makes of that schema the columns in `columns.py`, which
read the samples back.
"""
