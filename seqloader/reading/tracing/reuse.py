"""Keeping traces from one epoch to the next.

A trace takes a millisecond or two, which is longer than a whole epoch of a tiny dataset. So a
loader keeps it, or the reason why it stopped, for as long as what it read stays the same. But a
trace keeps its data from being freed, even once the dataset has dropped that. So that of a large
dataset is kept only while epochs follow each other quickly, as when each step calls `iter()`.
"""

import math
import time
from collections import deque
from typing import NamedTuple

from seqloader.reading.tables import NotATable
from seqloader.reading.take import TableBuilder
from seqloader.reading.tracing.table import TracedTable, traced_table
from seqloader.reading.tracing.values import Trace
from seqloader.reading.verification import Watcher

_MAX_BYTES = 1 << 26
_QUICK_SECONDS = 1.0  # for two epochs, in which two traces would show


class Attempt(NamedTuple):
    """What came of tracing a dataset, and what that relies on."""

    dataset: object
    outcome: TracedTable | str  # or why there is none
    for_each_batch: Watcher
    for_each_epoch: Watcher
    held_bytes: float
    may_be_kept: bool

    @classmethod
    def make(cls, dataset: object, key: object, builder: TableBuilder) -> "Attempt":
        outer, trace = builder.take_watched(), Trace(builder)
        try:
            outcome: TracedTable | str = traced_table(dataset, key, trace)
        except NotATable as obstacle:
            outcome = str(obstacle)
        finally:
            relied_on = builder.take_watched(), trace.for_each_epoch
            size, may_be_kept = trace.size(), trace.may_be_kept
            builder.watch_also(outer)
            trace.close()
        return cls(dataset, outcome, *relied_on, size, may_be_kept)


class KeptTraces:
    """The attempts of a loader's latest look at its dataset. A copy has none."""

    def __init__(self) -> None:
        self._attempts: dict[tuple[int, type], Attempt] = {}
        self._times = deque([-math.inf] * 2, maxlen=2)  # of the looks before

    def find(self, dataset: object, key: object) -> Attempt | None:
        found = self._attempts.get((id(dataset), type(key)))
        is_valid = found and found.for_each_batch.is_current() and found.for_each_epoch.is_current()
        return found if is_valid else None

    def keep(self, attempts: dict[tuple[int, type], Attempt]) -> None:
        is_small = sum(each.held_bytes for each in attempts.values()) <= _MAX_BYTES
        is_quick = (now := time.monotonic()) - self._times[0] < _QUICK_SECONDS
        self._times.append(now)
        kept = attempts if is_small or is_quick else {}
        self._attempts = {key: each for key, each in kept.items() if each.may_be_kept}

    def __reduce__(self) -> tuple[object, ...]:
        return KeptTraces, ()
