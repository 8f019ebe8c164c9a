"""The integers that stand for `num_workers="auto"` and for the seed that it implies.

Frameworks rebuild a loader from its attributes, and do arithmetic on them. An `int` of a class of
its own survives both.
"""

from typing import Any

import torch
from torch.utils.data import IterableDataset, MapDataPipe

from seqloader.base import resources
from seqloader.base.generators import draw_seed
from seqloader.compat.tags import stored_as

AUTO = "auto"


@stored_as("AutoWorkers")
class AutoWorkers(int):
    """The `num_workers` of a loader that chooses for itself. It is the number of usable cores.

    A loader on a cluster has 1, with which torch accepts the arguments that need workers.
    """


@stored_as("DrawnSeed")
class DrawnSeed(int):
    """A seed that the user did not choose, and which therefore gives way to a loaded state's."""


def is_auto(num_workers: Any) -> bool:
    if isinstance(num_workers, str) and num_workers != AUTO:
        raise ValueError(f'num_workers must be an integer or "auto", not {num_workers!r}')
    return isinstance(num_workers, str | AutoWorkers)


def auto_workers(dataset: Any) -> AutoWorkers:
    """What `num_workers` reads. Only with one worker does a stream give what it does with none."""
    is_split = isinstance(dataset, IterableDataset | MapDataPipe)
    return AutoWorkers(1 if is_split else max(1, int(resources.usable_cores().share)))


def implied_seed(generator: torch.Generator | None) -> DrawnSeed:
    return DrawnSeed(draw_seed(generator))
