"""The next best step for a dataset of the user's own that is read by sample.

That is `@vectorized` if the mark would hold, or else `cache` if the samples are fixed and costly,
or else doing without the line that stopped the trace, or workers. Finding out takes a few reads.
They are made in a fork, which is given up if it is slow, and the advice then has its conditions.
"""

import inspect
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from seqloader.base.generators import global_states, is_generator_class, state_of
from seqloader.batches.collate import is_default_collate
from seqloader.batches.containers import children
from seqloader.caching.identity import Probe
from seqloader.diagnostics.describe import size_of
from seqloader.diagnostics.trials import disconnect, in_a_fork
from seqloader.reading.composites import walk
from seqloader.reading.reachable import LIBRARIES, instances_in
from seqloader.reading.recognition import Recognition
from seqloader.reading.take import reads_in_bulk
from seqloader.reading.tracing.bytecode import may_write_or_branch
from seqloader.reading.vectorized import vectorized
from seqloader.stages.batching import BatchStage, MapStyleBatch, recognise

Result = TypeVar("Result")

_PATIENCE = 3.0  # seconds for each trial
# A sample that takes longer than this to make is several times quicker to read from a cache.
_CACHE_SECONDS, _CACHE_SECONDS_PER_BYTE = 1e-4, 1e-9


class _Samples(NamedTuple):
    """What a few reads show of a dataset."""

    name: str
    are_fixed: bool  # they draw no random numbers, and are the same at each read
    are_costly: bool


def next_best_step(stage: MapStyleBatch, has_workers: bool) -> str | None:
    """What would most speed up a stage that is read by sample, if the user's own dataset is why."""
    if not (own := _own_datasets(stage)):
        return None
    seen = _tried(partial(_look_at, own, _may_be_table(stage)))
    if seen is None:
        return _with_conditions(stage, type(own[0]).__name__, has_workers)
    if any(each.are_fixed for each in seen) and (names := vectorizable(stage)):
        return f"@seqloader.vectorized, if {' and '.join(names)} treats each index on its own"
    if costly := [each.name for each in seen if each.are_fixed and each.are_costly]:
        return f"seqloader.cache, as {costly[0]}'s samples are slow to make and draw nothing"
    steps = []
    if _may_be_table(stage) and any(each.are_fixed for each in seen):
        steps.append("move what stopped the trace to __init__ or the training loop")
    if seen and not has_workers:
        steps.append(f"set num_workers, so that {seen[0].name} is read while the model trains")
    return ", or else ".join(steps) or None


def vectorizable(stage: BatchStage) -> list[str]:
    """The classes of the user's that a stage would read by the batch if they had the mark."""
    if not (isinstance(stage, MapStyleBatch) and _may_be_table(stage) and _own_datasets(stage)):
        return []
    return _tried(partial(_with_marks, stage)) or []


def _own_datasets(stage: MapStyleBatch) -> list[Any]:
    """One dataset of each class whose `__getitem__` the user wrote, and is called by sample."""
    parts = {type(part): part for part in walk(stage.sequence)} if stage.options.vectorize else {}
    return [part for cls, part in parts.items() if _is_own(cls) and not reads_in_bulk(part)]


def _is_own(cls: type) -> bool:
    code = getattr(inspect.unwrap(getattr(cls, "__getitem__", cls)), "__code__", None)
    return code is not None and not code.co_filename.startswith(LIBRARIES)


def _may_be_table(stage: MapStyleBatch) -> bool:
    return stage.options.batched and is_default_collate(stage.collate_fn)


def _with_conditions(stage: MapStyleBatch, name: str, has_workers: bool) -> str:
    steps = [f"seqloader.cache if {name}'s samples are slow to make and draw nothing"]
    if _may_be_table(stage):
        steps.insert(0, f"@seqloader.vectorized if {name} also takes an array of indices")
    return ", or else ".join(steps if has_workers else [*steps, "workers"])


def _tried(trial: Callable[[], Result]) -> Result | None:
    """What a trial returns in a fork, or None if it fails, is slow or cannot be made."""

    def alone() -> Result:
        warnings.simplefilter("ignore")
        disconnect()
        return trial()

    with suppress(Exception):
        return in_a_fork(alone, _PATIENCE)
    return None


def _look_at(datasets: list[Any], may_be_table: bool) -> list[_Samples]:
    """The samples of each, but for those that could be read by the batch."""
    by_sample = (each for each in datasets if not may_be_table or Recognition(each).table is None)
    return list(map(_samples_of, by_sample))


def _samples_of(dataset: Any) -> _Samples:
    # Its reads are the first, and so pay for whatever the dataset opens, imports or remembers.
    probe = Probe(dataset, [], max_errors=0)
    generators = instances_in([dataset], is_generator_class)
    before, excess = [*global_states(), *map(state_of, generators)], []
    for index in map(int, probe.digests):
        start = time.perf_counter()
        sample = dataset[index]
        seconds = time.perf_counter() - start
        excess.append(seconds - _CACHE_SECONDS - _CACHE_SECONDS_PER_BYTE * size_of(sample))
    has_drawn = before != [*global_states(), *map(state_of, generators)]
    may_vary = has_drawn or hasattr(dataset, "set_epoch") or probe.is_random
    return _Samples(type(dataset).__name__, not may_vary, statistics.median_low(excess) > 0)


def _may_suit_the_mark(dataset: Any) -> bool:
    """Whether it has nothing that would go wrong by the batch and yet pass on a few samples.

    That is a write, a branch that data could decide, or another shape for a batch of one.
    """
    if may_write_or_branch(inspect.unwrap(type(dataset).__getitem__).__code__):
        return False
    shapes = ([np.shape(leaf)[1:] for leaf in _leaves(dataset[np.arange(n)])] for n in (1, 2))
    return next(shapes) == next(shapes)


def _leaves(sample: object) -> list[Any]:
    parts = children(sample) if isinstance(sample, tuple | dict) else None
    return (
        [sample] if parts is None else [leaf for each in parts.values() for leaf in _leaves(each)]
    )


def _with_marks(stage: MapStyleBatch) -> list[str]:
    """Mark the classes that need it, and name them if the stage is then read by the batch."""
    unmarked = [each for each in _own_datasets(stage) if Recognition(each).table is None]
    if not all(len(each) > 1 and _samples_of(each).are_fixed for each in unmarked):
        return []
    if not all(map(_may_suit_the_mark, unmarked)):
        return []
    names = [vectorized(type(each)).__name__ for each in unmarked]
    found = recognise(stage.sequence, stage.collate_fn, stage.options)  # raises if a mark is wrong
    return [] if found.table is None else names
