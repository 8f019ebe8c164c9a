"""The shuffle of a dataset that is fetched in blocks. Users rely on it never changing.

The blocks are permuted, and cut into lanes of equal length. Each lane is shuffled within windows of
a few blocks, and position p of the order is from lane p mod the number of lanes. So a rank that
takes every nth position reads lanes of its own, and fetches only their blocks. A windowed shuffle
that was then strided would make every rank fetch every block.

It shuffles indices and not samples, so there is no buffer to save, and resuming is a jump.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from seqloader.base.seeding import SeedStream
from seqloader.base.stored import Stored, derived, fields, stored_as
from seqloader.orders.order import BLOCK, ComputedIndices, Indices, Integers, pick, spans
from seqloader.orders.seeded import Permutations, keys_for, permutation, permute_each

LANES = 8
WINDOW_BYTES = 20_000_000
_RESHUFFLED_TOGETHER = 32  # samples of a lane that a stage has shuffled already
_CHAINED_TOGETHER = 10  # blocks, so that at most one in ten is fetched again
_SMALL_TABLE = 1 << 10  # entries, which take as long to make as one lookup takes without them


class Blocks(NamedTuple):
    """How the samples of a dataset are grouped in storage."""

    counts: Integers  # of the samples in each block
    sizes: Integers  # in bytes, once fetched
    members: Integers | None = None  # the samples block by block, unless that is their order
    is_shuffled: bool = False  # whether a stage has shuffled them in lanes, and only `counts` holds


class Chained(Blocks):
    """Those of items that may reach into the next block, as a batch may. Neighbours stay close.

    Once they are shuffled there is one count, and the one size is that of an item.
    """

    @classmethod
    def shuffled(cls, length: int, item_bytes: int) -> Self:
        return cls(np.array([length]), np.array([max(1, item_bytes)]), is_shuffled=True)

    @property
    def item_bytes(self) -> int:
        return max(1, int(self.sizes.sum() // (1 if self.is_shuffled else self.counts.sum() or 1)))


class Serial(Chained):
    """Those of items that each draw on all the lanes of a shuffle, as its batches do.

    They have to be read nearly in their order, so each rank has one lane.
    """


_KINDS = {"chained": Chained, "serial": Serial}


def stored_blocks(blocks: Blocks | None) -> tuple[Any, ...] | None:
    """The plain data that a pickle holds of them."""
    return blocks and (*blocks, *(name for name, kind in _KINDS.items() if type(blocks) is kind))


def restored_blocks(stored: tuple[Any, ...] | None) -> Blocks | None:
    if stored is None:
        return None
    return (_KINDS[stored[4]] if stored[4:] else Blocks)(*stored[:4])


def in_lanes(blocks: Blocks, lanes: int, seed: int, *counters: int) -> Indices:
    """The shuffled order of the samples in these blocks. `counters` are the epoch and the like."""
    if not (length := int(blocks.counts.sum())):
        return range(0)
    if isinstance(blocks, Serial):
        keys = keys_for(SeedStream.BLOCKS, seed, *counters, 1)
        run = max(1, WINDOW_BYTES // blocks.item_bytes)
        lookup = partial(_in_series, _lane_starts(length, lanes), run, keys)
        return ComputedIndices(lookup, range(length))
    return ComputedIndices(_LaneOrder(blocks, lanes, seed, counters), range(length))


def lanes_for(ranks: int, blocks: Blocks | None = None) -> int:
    """The fewest lanes, from `LANES` up, that can be shared out evenly."""
    return ranks if isinstance(blocks, Serial) else -(-LANES // ranks) * ranks


def shuffled_blocks(blocks: Blocks, seed: int, *counters: int) -> Integers:
    """The numbers of the blocks that have samples, in a random order."""
    used: Integers = blocks.counts.nonzero()[0]
    if not isinstance(blocks, Chained):
        return used[permutation(len(used), SeedStream.BLOCKS, seed, *counters, 0)]
    chains = np.arange(len(used)) // _CHAINED_TOGETHER
    turns = permutation(int(chains[-1]) + 1, SeedStream.BLOCKS, seed, *counters, 0)
    return used[turns[chains].argsort(kind="stable")]


def dealt_in_lanes(order: Indices, ranks: int, batch_size: int) -> Indices:
    """An order in lanes, for ranks that take whole batches in turn. Each step keeps its samples."""
    if ranks == 1:
        return order
    places = partial(_dealt, ranks, batch_size, len(order))
    return pick(order, ComputedIndices(places, range(len(order))))


@stored_as("dealt_in_lanes")
def _dealt(ranks: int, batch_size: int, length: int, positions: Integers) -> Integers:
    size = ranks * batch_size
    rank, place = np.divmod(offsets := positions % size, batch_size)
    is_full = positions < length - length % size
    return np.where(is_full, positions - offsets + place * ranks + rank, positions)


def working_set(sizes: Integers, lanes: int) -> int:
    """The bytes that a shuffle needs in the cache: a window for each lane, and two ahead."""
    largest = np.sort(sizes)[-(lanes + 2) :]
    return min(int(sizes.sum()), int(np.maximum(largest, WINDOW_BYTES).sum()))


@stored_as("LaneOrder")
class _LaneOrder(Stored):
    """Gives the index at any position of the order, from a few numbers for each block.

    If a stage has shuffled the dataset in lanes already, its blocks cannot be told apart. Then only
    short runs within each of that stage's lanes are shuffled, which keeps its fetching as it was.
    """

    _run = _RESHUFFLED_TOGETHER
    _open: "_OpenWindows | None" = None  # those of the latest lookups
    _derived = derived("_open")
    _stored = fields(
        run="_run",
        members="_members",
        keys="_keys",
        lanes="_lanes",
        windows="_windows",
        ends="_ends",
        shifts="_shifts",
    )

    def __init__(self, blocks: Blocks, lanes: int, seed: int, counters: Sequence[int]) -> None:
        length = int(blocks.counts.sum())
        self._members = blocks.members
        self._keys = keys_for(SeedStream.BLOCKS, seed, *counters, 1)
        # A place is a position in the lanes when they are laid end to end.
        self._lanes = _lane_starts(length, lanes)
        self._windows: Integers | None = None
        if not blocks.is_shuffled:
            used = shuffled_blocks(blocks, seed, *counters)
            self._ends = blocks.counts[used].cumsum()
            self._shifts = blocks.counts.cumsum()[used] - self._ends
            self._windows = self._window_starts(blocks.sizes[used])
        elif isinstance(blocks, Chained):  # a run of large items would span several windows
            self._run = max(1, min(self._run, WINDOW_BYTES // 4 // blocks.item_bytes))

    def __call__(self, positions: Integers) -> Integers:
        indices = np.empty(len(positions), np.int64)
        for start in range(0, len(positions), BLOCK):  # the temporaries are many times as large
            indices[start : start + BLOCK] = self._lookup(positions[start : start + BLOCK])
        return indices

    def _lookup(self, positions: Integers) -> Integers:
        steps = positions // (len(self._lanes) - 1)  # several times as quick as `divmod`
        lanes = positions - steps * (len(self._lanes) - 1)
        places = self._lanes.take(lanes) + steps
        if self._windows is None:
            starts = places - steps % self._run
            places = self._permuted(
                places, starts, np.minimum(starts + self._run, self._lanes[lanes + 1])
            )
            theirs = _lane_starts(int(self._lanes[-1]), LANES)
            lanes = theirs.searchsorted(places, "right") - 1
            return np.asarray((places - theirs[lanes]) * LANES + lanes)
        if opened := self._opened(self._windows, steps, lanes):
            indices = opened.indices_at(places)
        else:
            windows = self._windows.searchsorted(places, "right")
            places = self._permuted(places, self._windows[windows - 1], self._windows[windows])
            indices = places + self._shifts[self._ends.searchsorted(places, "right")]
        return indices if self._members is None else self._members[indices]

    def _permuted(self, places: Integers, starts: Integers, stops: Integers) -> Integers:
        return starts + permute_each(places - starts, stops - starts, self._keys, starts)

    def _opened(self, windows: Integers, steps: Integers, lanes: Integers) -> "_OpenWindows | None":
        """The windows that these steps of these lanes lie in, unless they are too scattered."""
        used = np.bincount(lanes).nonzero()[0]
        ends = np.minimum(
            self._lanes[used] + [[steps.min()], [steps.max()]], self._lanes[used + 1] - 1
        )
        firsts, lasts = windows.searchsorted(ends, "right") - 1
        if (counts := lasts + 1 - firsts).sum() > len(steps):
            return None
        numbers = spans(firsts, counts)
        starts = windows[numbers]
        if (opened := self._open) and opened.holds(starts):
            return opened
        lengths = windows[numbers + 1] - starts
        if len(numbers) << Permutations.half_bits(lengths) > _SMALL_TABLE + 4 * len(steps):
            return None
        opened = self._open = _OpenWindows(starts, lengths, self._keys, self._ends, self._shifts)
        return opened

    def _window_starts(self, sizes: Integers) -> Integers:
        """Where the windows start. The lanes' ends are staggered, so that fetching is steady."""
        count, starts = len(self._lanes) - 1, np.append(0, self._ends[:-1])
        lanes = self._lanes.searchsorted(starts, "right") - 1
        before = sizes.cumsum() - sizes
        first_blocks = self._ends.searchsorted(self._lanes[lanes], "right")
        read = before - before[first_blocks] + WINDOW_BYTES * lanes // count
        is_first = read // WINDOW_BYTES != (read - np.roll(sizes, 1)) // WINDOW_BYTES
        return np.union1d(starts[is_first], self._lanes)


class _OpenWindows:
    """Some windows of a `_LaneOrder` as tables, which spare each place the mixing and a search.

    A window is cut into equal cells. Most lie within one block, and so have one shift.
    """

    _ASTRIDE = np.iinfo(np.int64).min  # the shift of any other cell

    def __init__(
        self, starts: Integers, lengths: Integers, keys: Any, ends: Integers, shifts: Integers
    ) -> None:
        self._starts, self._ends, self._shifts = starts, ends, shifts
        self._permutations = Permutations(lengths, keys, starts)
        half = Permutations.half_bits(lengths)
        self._cell_bits, self._row_bits = half - 1, half + 1
        firsts = starts[:, None] + (np.arange(1 << self._row_bits) << self._cell_bits)
        blocks = ends[:-1].searchsorted(firsts, "right")
        stops = np.minimum(firsts + (1 << self._cell_bits), (starts + lengths)[:, None])
        moves = shifts[blocks] + starts[:, None]
        self._cells = np.where(stops <= ends[blocks], moves, self._ASTRIDE).ravel()

    def holds(self, starts: Integers) -> bool:
        """Whether the windows that start there are among these."""
        return bool(
            (self._starts.take(self._starts.searchsorted(starts), mode="clip") == starts).all()
        )

    def indices_at(self, places: Integers) -> Integers:
        numbers = self._starts[1:].searchsorted(places, "right")
        starts = self._starts.take(numbers)
        offsets = self._permutations(places - starts, numbers)
        cells = (numbers << self._row_bits) + (offsets >> self._cell_bits)
        indices: Integers = offsets + self._cells.take(cells)
        astride = (indices < 0).nonzero()[0]
        places = starts[astride] + offsets[astride]
        indices[astride] = places + self._shifts[self._ends.searchsorted(places, "right")]
        return indices


@stored_as("in_series")
def _in_series(lanes: Integers, run: int, keys: Any, positions: Integers) -> Integers:
    """Each lane's items in their order, but for a shuffle within each run."""
    steps, numbers = np.divmod(positions, len(lanes) - 1)
    starts = lanes[numbers] + steps - steps % run
    sizes = np.minimum(run, lanes[numbers + 1] - starts)
    return np.asarray(starts + permute_each(steps % run, sizes, keys, starts))


def _lane_starts(length: int, lanes: int) -> Integers:
    numbers = np.arange(lanes + 1)
    return numbers * (length // lanes) + np.minimum(numbers, length % lanes)
