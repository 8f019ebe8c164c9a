"""Telling the datasets that fetch blocks which ones a pass over a sequence will read next.

A batch stage knows its positions ahead of time. They are routed through any composites to the
shards below, which download those blocks while earlier batches are made. If the keys are pulled
from a sampler, the training process looks ahead, and each job tells its worker what was found.
"""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np

from seqloader.orders.lanes import LANES, working_set
from seqloader.orders.order import Integers
from seqloader.reading.composites import walk
from seqloader.samplers.blocks import BlockSource, fetched_sources, reads_of

_POSITIONS_LOOKED_AT = 2048
_MAX_BYTES_AHEAD = 64_000_000
_SHARE_AHEAD = 1 / 6  # of the bytes that are open, for which a shuffle always has room
_STEPS = np.arange(_POSITIONS_LOOKED_AT)
_SHARES = (_STEPS + _STEPS**2 * (5**0.5 - 1) / 2 % 1) / _POSITIONS_LOOKED_AT

Lookup = Callable[[range], Integers]  # the indices at some of those positions of a pass


class Wanted(NamedTuple):
    """What one look ahead has found."""

    start: int = -1  # the position that it looked from
    blocks: Sequence[tuple[int, list[int]]] = ()  # a place in `fetched_sources`, and its numbers


class FetchAhead:
    """Looks ahead of a reader by a share of the bytes that it has open, and of the cache."""

    def __init__(self, sequence: Any, sources: list[BlockSource]) -> None:
        self._sequence, self._sources = sequence, sources
        limit = min(each.cache_limit for each in sources)
        self._least_bytes = limit // 32
        # Readers that share a cache divide its spare room, by how much each has open.
        uses = Counter(map(id, walk(sequence)))  # a mix may shuffle several parts of one apart
        needed = sum(uses[id(each)] * working_set(each.blocks.sizes, LANES) for each in sources)
        self._share = _SHARE_AHEAD + max(0, 1 - needed / limit) * 2 / 3
        self._span = _POSITIONS_LOOKED_AT  # how many positions it looks ahead
        self._covered = range(0)  # those from which it need not look again
        self._wanted = self._fetching = Wanted()

    @classmethod
    def of(cls, sequence: Any) -> Self | None:
        sources = fetched_sources(sequence)
        return cls(sequence, sources) if sources else None

    def reading(self, start: int, count: int) -> None:
        """Note that `count` items of the sequence from `start` are about to be read."""
        if start not in self._covered:
            self.fetch(self.wanted(start, count, self._in_order))

    def wanted(self, start: int, count: int, lookup: Lookup, most: int = sys.maxsize) -> Wanted:
        """What a pass needs next from `start` on. It looks at no more than `most` positions."""
        if start in self._covered:
            return self._wanted
        with suppress(Exception):  # a bad index is for the read to report
            for _ in range(4):
                span = max(min(self._span, most), 2 * count)
                found, self._span = self._look(lookup(range(start, start + span)))
                if span // 2 <= max(min(self._span, most), 2 * count) <= span * 2:
                    break
            places = {id(source): place for place, source in enumerate(self._sources)}
            self._wanted = Wanted(start, [(places[id(it)], list(found[it])) for it in found])
        self._covered = range(start, start + min(self._span, most) // 4)
        return self._wanted

    def fetch(self, wanted: Wanted) -> None:
        """Start fetching those blocks, unless it has been given that look already."""
        if wanted.start != self._fetching.start:
            self._fetching = wanted
            with suppress(Exception):  # as above
                for place, numbers in wanted.blocks:
                    self._sources[place].fetch_ahead(numbers)

    def _in_order(self, ahead: range) -> Integers:
        return some_of(range(len(self._sequence))[ahead.start : ahead.stop])

    def _look(self, positions: Integers) -> tuple[dict[BlockSource, dict[int, None]], int]:
        """The blocks that some items lie in, and how many positions it ought to look at."""
        wanted: dict[BlockSource, dict[int, None]] = {}
        used = opened = 0.0
        for source, indices in reads_of(self._sequence, positions):
            numbers, (counts, sizes) = source.ends.searchsorted(indices, "right"), source.blocks[:2]
            distinct = dict.fromkeys(numbers.tolist())
            wanted.setdefault(source, {}).update(distinct)
            used += float((sizes[numbers] / counts[numbers]).sum())
            opened += float(sizes[list(distinct)].sum())
        if not used:
            return wanted, _POSITIONS_LOOKED_AT
        ahead = min(max(self._least_bytes, opened * self._share), _MAX_BYTES_AHEAD)
        return wanted, int(max(ahead, opened * _SHARE_AHEAD) * len(positions) / used)


def some_of(positions: range) -> Integers:
    """Some of the positions, in order. Uneven steps reach every lane."""
    if len(positions) <= _POSITIONS_LOOKED_AT:
        return np.arange(positions.start, positions.stop)
    return np.asarray(positions.start + _SHARES * len(positions), np.int64)
