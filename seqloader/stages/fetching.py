"""Telling the datasets that fetch blocks which ones a pass over a sequence will read next.

A batch stage knows its positions ahead of time. They are routed through any composites to the
shards below, which download those blocks while earlier batches are made.
"""

from contextlib import suppress
from typing import Any, Self

import numpy as np

from seqloader.orders.order import Integers
from seqloader.samplers.blocks import BlockSource, fetched_sources, reads_of

_POSITIONS_LOOKED_AT = 2048
_MAX_BYTES_AHEAD = 64_000_000


class FetchAhead:
    """Looks ahead of a reader by a share of the bytes that it has open, and of the cache."""

    def __init__(self, sequence: Any, limit: int) -> None:
        self._sequence = sequence
        self._least_bytes = min(limit // 32, _MAX_BYTES_AHEAD)
        self._span = _POSITIONS_LOOKED_AT  # how many positions it looks ahead
        self._covered = range(0)  # those from which it need not look again

    @classmethod
    def of(cls, sequence: Any) -> Self | None:
        sources = fetched_sources(sequence)
        return cls(sequence, min(each.cache_limit for each in sources)) if sources else None

    def reading(self, start: int, count: int) -> None:
        """Note that `count` positions from `start` are about to be read."""
        if start in self._covered:
            return
        with suppress(Exception):  # a bad index is for the read to report
            for _ in range(4):
                span = max(self._span, 2 * count)
                wanted, self._span = self._look(range(len(self._sequence))[start : start + span])
                if span // 2 <= max(self._span, 2 * count) <= span * 2:
                    break
            for source, numbers in wanted.items():
                source.fetch_ahead(list(numbers))
        self._covered = range(start, start + self._span // 4)

    def _look(self, ahead: range) -> tuple[dict[BlockSource, dict[int, None]], int]:
        """The blocks that some positions lie in, and how many positions it ought to look at."""
        positions = _some_of(ahead)
        wanted: dict[BlockSource, dict[int, None]] = {}
        used = opened = 0.0
        for source, indices in reads_of(self._sequence, positions):
            numbers, (counts, sizes) = source.ends.searchsorted(indices, "right"), source.blocks[:2]
            wanted.setdefault(source, {}).update(dict.fromkeys(numbers.tolist()))
            used += float((sizes[numbers] / counts[numbers]).sum())
            opened += float(sizes[np.unique(numbers)].sum())
        if not used:
            return wanted, _POSITIONS_LOOKED_AT
        return wanted, int(max(self._least_bytes, opened / 6) * len(positions) / used)


def _some_of(positions: range) -> Integers:
    """Some of the positions, in order. Uneven steps reach every lane."""
    if len(positions) <= _POSITIONS_LOOKED_AT:
        return np.arange(positions.start, positions.stop)
    steps = np.arange(_POSITIONS_LOOKED_AT)
    shares = (steps + steps**2 * (5**0.5 - 1) / 2 % 1) / _POSITIONS_LOOKED_AT
    return np.asarray(positions.start + shares * len(positions), np.int64)
