"""The shuffle of a dataset that is fetched in blocks. Users rely on it never changing.

The blocks are permuted, and cut into lanes of equal length. Each lane is shuffled within windows of
a few blocks, and position p of the order is from lane p mod the number of lanes. So a rank that
takes every nth position reads lanes of its own.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqloader.base.seeding import SeedStream
from seqloader.compat.tags import stored_as
from seqloader.orders.computed import BLOCK, ComputedIndices, Indices, Integers
from seqloader.orders.seeded import keys_for, permutation, permute_each, shuffled
from seqloader.samplers.blocks import Blocks, blocks_of, fetched_sources

LANES = 8
WINDOW_BYTES = 20_000_000
_RESHUFFLED_TOGETHER = 32  # samples of a lane that a stage has shuffled already


def shuffle_of(dataset: Any, seed: int, epoch: int, ranks: int = 1) -> Indices:
    """A dataset's shuffled order for that many ranks. It follows the blocks, if it has any."""
    if (blocks := blocks_of(dataset)) is None:
        return shuffled(len(dataset), seed, epoch)
    return in_lanes(blocks, lanes_for(ranks), seed, epoch)


def in_lanes(blocks: Blocks, lanes: int, seed: int, *counters: int) -> Indices:
    if not (length := int(blocks.counts.sum())):
        return range(0)
    return ComputedIndices(_LaneOrder(blocks, lanes, seed, counters), range(length))


def lanes_for(ranks: int) -> int:
    """The fewest lanes, from `LANES` up, that can be shared out evenly."""
    return -(-LANES // ranks) * ranks


def working_set(sizes: Integers, lanes: int) -> int:
    """The bytes that a shuffle needs in the cache: a window for each lane, and two ahead."""
    largest = np.sort(sizes)[-(lanes + 2) :]
    return min(int(sizes.sum()), int(np.maximum(largest, WINDOW_BYTES).sum()))


def check_room(dataset: Any, ranks: int = 1, arranged_for: int | None = None) -> None:
    """Refuse to shuffle through a cache that is too small. A machine is taken to read 8 lanes."""
    lanes = lanes_for(arranged_for or ranks)
    read_here = max(lanes // math.gcd(lanes, ranks), lanes if lanes < 2 * LANES else LANES)
    for source in fetched_sources(dataset):
        source.check_room(read_here, ())


def check_room_to_mix(datasets: Sequence[Any]) -> None:
    """The same for datasets that are each shuffled apart, and read at the same time."""
    firsts = [source for dataset in datasets for source in fetched_sources(dataset)[:1]]
    for source in firsts:
        source.check_room(LANES, [other for other in firsts if other is not source])


@stored_as("LaneOrder")
class _LaneOrder:
    """Gives the index at any position of the order, from a few numbers for each block."""

    def __init__(self, blocks: Blocks, lanes: int, seed: int, counters: Sequence[int]) -> None:
        length = int(blocks.counts.sum())
        self._members = blocks.members
        self._keys = keys_for(SeedStream.BLOCKS, seed, *counters, 1)
        # A place is a position in the lanes when they are laid end to end.
        self._lanes = _lane_starts(length, lanes)
        self._windows: Integers | None = None
        if not blocks.is_shuffled:
            used = blocks.counts.nonzero()[0]
            used = used[permutation(len(used), SeedStream.BLOCKS, seed, *counters, 0)]
            self._ends = blocks.counts[used].cumsum()
            self._shifts = blocks.counts.cumsum()[used] - self._ends
            self._windows = self._window_starts(blocks.sizes[used])

    def __call__(self, positions: Integers) -> Integers:
        indices = np.empty(len(positions), np.int64)
        for start in range(0, len(positions), BLOCK):  # the temporaries are many times as large
            indices[start : start + BLOCK] = self._lookup(positions[start : start + BLOCK])
        return indices

    def _lookup(self, positions: Integers) -> Integers:
        steps, lanes = np.divmod(positions, len(self._lanes) - 1)
        places = self._lanes[lanes] + steps
        if self._windows is None:
            starts = places - steps % _RESHUFFLED_TOGETHER
            stops = np.minimum(starts + _RESHUFFLED_TOGETHER, self._lanes[lanes + 1])
        else:
            windows = self._windows.searchsorted(places, "right")
            starts, stops = self._windows[windows - 1], self._windows[windows]
        places = starts + permute_each(places - starts, stops - starts, self._keys, starts)
        if self._windows is None:
            theirs = _lane_starts(int(self._lanes[-1]), LANES)
            lanes = theirs.searchsorted(places, "right") - 1
            return np.asarray((places - theirs[lanes]) * LANES + lanes)
        indices: Integers = places + self._shifts[self._ends.searchsorted(places, "right")]
        return indices if self._members is None else self._members[indices]

    def _window_starts(self, sizes: Integers) -> Integers:
        """Where the windows start. The lanes' ends are staggered, so that fetching is steady."""
        count, starts = len(self._lanes) - 1, np.append(0, self._ends[:-1])
        lanes = self._lanes.searchsorted(starts, "right") - 1
        before = sizes.cumsum() - sizes
        first_blocks = self._ends.searchsorted(self._lanes[lanes], "right")
        read = before - before[first_blocks] + WINDOW_BYTES * lanes // count
        is_first = read // WINDOW_BYTES != (read - np.roll(sizes, 1)) // WINDOW_BYTES
        return np.union1d(starts[is_first], self._lanes)


def _lane_starts(length: int, lanes: int) -> Integers:
    numbers = np.arange(lanes + 1)
    return numbers * (length // lanes) + np.minimum(numbers, length % lanes)
