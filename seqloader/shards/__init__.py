"""Datasets in tar, JSON Lines and tabular files, on disk or on object storage.

`open_shards` (`opening.py`) lists the files (`listing.py`), and finds an index of each
(`index.py`). The index cuts a file into blocks of a few megabytes, which are the unit of fetching.
A `BlockReader` (`reader.py`) fetches blocks through a `Storage` into a `Cache` that all of a
machine's processes share, and a `Format` (`blocks.py`) gives the samples in one.

Samplers know of shards only as a `BlockSource`. They shuffle indices and never samples, so resuming
is a jump.
"""
