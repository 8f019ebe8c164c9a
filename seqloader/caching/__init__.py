"""Computing a dataset once, and keeping it on disk as mapped arrays.

`cache` and `map_to_cache` both end in `open_or_build` (`cache.py`). That compares the dataset's
`Identity` with the one in the directory's manifest. If they differ, a `Build` has chunks of samples
computed (`chunks.py`), appends them to its files and writes the manifest last. A `CachedDataset`
then maps those files. Over shards, the chunks of unchanged files are copied from the earlier build
(`growth.py`).

`fingerprint/` works out what a dataset's samples could depend on. `storage/` turns samples into
flat arrays and back, for `pack` as well as for the cache.
"""
