"""Lazy stages as plain functions. They take any sequence, and seqtools' functions take them.

Each returns an immutable sequence that computes an item only when it is read. `Pipeline` has the
same functions as methods, and a `DataLoader` builds each of its epochs from the same stages.
"""

from seqloader.stages.functions import (
    batch,
    concat,
    gather,
    mix,
    pin,
    prefetch,
    random_map,
    seeded_map,
    sfilter,
    shard,
    shuffle,
    smap,
    split,
    starmap,
    szip,
    tensors,
)

__all__ = [
    "batch",
    "concat",
    "gather",
    "mix",
    "pin",
    "prefetch",
    "random_map",
    "seeded_map",
    "sfilter",
    "shard",
    "shuffle",
    "smap",
    "split",
    "starmap",
    "szip",
    "tensors",
]
