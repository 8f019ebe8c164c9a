"""The private names of other libraries that we use. None of them is imported here."""

import random
import sys
from typing import Any


def row_numbers_of(dataset: Any) -> Any:
    """The Arrow column that says which rows of its table a `Dataset` has, or None for all."""
    return None if dataset._indices is None else dataset._indices.table.column(0)


def give_dask_its_own_generator() -> None:
    """Stop Dask's background threads from drawing from Python's global generator.

    They do so for most messages, which would disturb a seeded sampler in the middle of a shuffle.
    """
    for name in ("dask.sizeof", "distributed.comm.core", "distributed.utils_comm"):
        if getattr(module := sys.modules.get(name), "random", None) is random:
            vars(module)["random"] = random.Random()
    compression = sys.modules.get("distributed.protocol.compression")
    if getattr(compression, "randint", None) == random.randint:
        vars(compression)["randint"] = random.Random().randint
