"""Lazy stages as plain functions. They take any sequence, and seqtools' functions take them."""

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
