"""The orders of mixes. Users rely on them never changing.

Each gives indices into the sources laid end to end. `Mixture` is the endless order of a continuous
mix, and `mix_order` is one epoch of a plain mix. `in_phases` is a loader's shuffle of a mix whose
weights follow a schedule, which must not blend one phase into the next.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqloader.base.seeding import SeedStream
from seqloader.base.stored import stored_as
from seqloader.orders.lanes import LANES, Blocks, Serial, in_lanes, lanes_for
from seqloader.orders.order import ComputedIndices, Indices, Integers, as_array, earlier_alike, pick
from seqloader.orders.seeded import hashed, keyed_permutation, keys_for, permutation, permute_each

Schedule = Sequence[tuple[int, Sequence[float]]]  # weights, and the position from which they hold

_ROWS = 32
_PERIOD = _ROWS * LANES
_PERIODS_AT_A_TIME = 256
SOURCE_BITS = 24  # of the number that tells the passes of all sources apart


class _Phase(NamedTuple):
    """A stretch of the order in which the weights stay the same."""

    start: int
    weights: NDArray[np.float64]
    drawn: Integers  # before it, by source and lane


class Mixture:
    """The endless order of a continuous mix, which gives the index at any position by itself.

    A phase of the schedule is cut into periods. Each period has a whole number of rows for each
    source, by rounding its running total. A row has a place in each lane, and each lane shuffles
    its own turns. The nth item that is drawn of a source is the nth of its shuffled passes, laid
    end to end. With a `run_length`, each turn is that many items of its source.
    """

    def __init__(
        self,
        starts: Sequence[int],
        blocks: Sequence[Blocks | None],
        schedule: Schedule,
        seed: int,
        run_length: int = 1,
    ) -> None:
        self._run_length = run_length
        self._starts, self._sizes = np.array(starts, np.int64), np.diff(starts)
        self._blocks = {source: its for source, its in enumerate(blocks) if its is not None}
        self._seed, self._keys = seed, keys_for(SeedStream.MIXTURE, seed)
        self._passes: dict[int, tuple[int, Indices]] = {}  # the latest of each source with blocks
        self._phases: list[_Phase] = []
        for position, weights in schedule:
            start = -(-position // run_length)
            drawn = self._drawn_before(start) if start else np.zeros((len(blocks), LANES), np.int64)
            self._phases.append(_Phase(start, np.array(weights, np.float64), drawn))

    def counts(self, stop: int) -> Integers:
        """How many of the positions before `stop` each source has."""
        return self._counts(stop)

    def __call__(self, positions: Integers) -> Integers:
        indices = np.empty(len(positions), np.int64)
        for places, sources, draws in self._draws_in_pieces(positions):
            indices[places] = self._indices(sources, draws)
        return indices

    def _counts(self, stop: int) -> Integers:
        turn, rest = divmod(stop, self._run_length)
        before, after = (self._drawn_before(turn + n).sum(axis=1) for n in (0, 1))
        return np.asarray(before * self._run_length + (after - before) * rest)

    def _draws_in_pieces(self, positions: Integers) -> Iterator[tuple[Integers, ...]]:
        """Some places among the positions, with `_draws` for them."""
        turns, offsets = np.divmod(positions, self._run_length)
        for phase, places in self._pieces(turns):
            sources, draws = self._draws(phase, turns[places])
            yield places, sources, draws * self._run_length + offsets[places]

    def _pieces(self, positions: Integers) -> Iterator[tuple[_Phase, Integers]]:
        """The places of the positions, in groups of one phase and a bounded number of periods."""
        places = positions.argsort(kind="stable")
        cuts = positions[places].searchsorted([phase.start for phase in self._phases[1:]])
        for phase, its in zip(self._phases, np.split(places, cuts), strict=True):
            if len(its):
                firsts = np.diff((positions[its] - phase.start) // _PERIOD, prepend=-1).nonzero()[0]
                for piece in np.split(its, firsts[_PERIODS_AT_A_TIME::_PERIODS_AT_A_TIME]):
                    yield phase, piece

    def _draws(self, phase: _Phase, positions: Integers) -> tuple[Integers, Integers]:
        """The source at each position, and the number of that draw among the source's."""
        periods, offsets = np.divmod(positions - phase.start, _PERIOD)
        periods, which = np.unique(periods, return_inverse=True)
        rows_before, turns = self._periods(phase, periods)
        sources = turns.reshape(-1, _PERIOD)[which, offsets]
        rows = rows_before[which, sources]
        earlier = earlier_alike(turns.reshape(-1, _PERIOD))[which, offsets]
        draws = phase.drawn.sum(axis=1)[sources] + rows * LANES + earlier
        # A lane of ours then reads one lane of the source, and so its own blocks. A run spans them.
        if self._blocks and self._run_length == 1:
            lanes = positions % LANES
            earlier = earlier_alike(turns.swapaxes(1, 2))[which, offsets % LANES, offsets // LANES]
            in_lane = (phase.drawn[sources, lanes] + rows + earlier) * LANES + lanes
            with_lanes = [n for n, its in self._blocks.items() if not isinstance(its, Serial)]
            draws = np.where(np.isin(sources, with_lanes), in_lane, draws)
        return sources, draws

    def _indices(self, sources: Integers, draws: Integers) -> Integers:
        passes, places = np.divmod(draws, sizes := self._sizes[sources])
        indices = permute_each(places, sizes, self._keys, (passes << SOURCE_BITS) + sources)
        for source in self._blocks:
            for number in np.unique(passes[sources == source]).tolist():
                its = (sources == source) & (passes == number)
                indices[its] = as_array(pick(self._pass_in_lanes(source, number), places[its]))
        return np.asarray(self._starts[sources] + indices)

    def _pass_in_lanes(self, source: int, number: int) -> Indices:
        latest = self._passes.get(source)
        if latest is None or latest[0] != number:
            blocks = self._blocks[source]
            order = in_lanes(blocks, lanes_for(1, blocks), self._seed, number, source + 1)
            latest = self._passes[source] = number, order
        return latest[1]

    def _periods(self, phase: _Phase, periods: Integers) -> tuple[Integers, Integers]:
        """Each source's rows before each period, and the source by period, row and column."""
        before, after = (_shared_out((periods + n) * _ROWS, phase.weights) for n in (0, 1))
        sources = np.tile(np.arange(len(phase.weights)), len(periods))
        rows = sources.repeat((after - before).ravel()).reshape(-1, _ROWS, 1)
        positions = phase.start + periods[:, None] * _PERIOD + np.arange(_PERIOD)
        shuffles = hashed(positions, self._keys[0]).reshape(-1, _ROWS, LANES).argsort(axis=1)
        return before, np.take_along_axis(rows, shuffles, axis=1)

    def _drawn_before(self, position: int) -> Integers:
        """How many items each source has given to each lane before a position."""
        phase = next(phase for phase in reversed(self._phases) if phase.start <= position)
        period, offset = divmod(position - phase.start, _PERIOD)
        [rows], turns = self._periods(phase, np.array([period]))
        drawn: Integers = phase.drawn + rows[:, None]
        np.add.at(drawn, (turns.ravel()[:offset], (phase.start + np.arange(offset)) % LANES), 1)
        return drawn


def _shared_out(totals: Integers, weights: NDArray[np.float64]) -> Integers:
    """Each total in whole shares, none of which falls as the total rises.

    The smallest weight takes its share first, and the others share what is left in the same way.
    """
    shares, left = np.zeros((len(totals), len(weights)), np.int64), totals.copy()
    order = weights.argsort(kind="stable")
    parts = weights[order] / weights[order][::-1].cumsum()[::-1]
    for source, part in zip(order.tolist(), parts.tolist(), strict=True):
        shares[:, source] = np.floor(left * part + 0.5)
        left -= shares[:, source]
    return shares


def mix_order(
    starts: list[int],
    counts: Sequence[int],
    seed: int,
    epoch: int,
    blocks: Sequence[Blocks | None] = (),
) -> NDArray[np.int64]:
    """`counts[n]` indices from the source that begins at `starts[n]`, all in a random order."""
    shares = []
    for number, ((start, stop), count) in enumerate(zip(pairwise(starts), counts, strict=True)):
        if blocks and (its := blocks[number]):
            whole = in_lanes(its, lanes_for(1, its), seed, epoch, number + 1)
            order = np.asarray(whole[:count], np.int64)
        else:
            order = permutation(stop - start, SeedStream.MIX, seed, epoch, number + 1)
        # Cycling through a permutation repeats no item of a source before all the others have come.
        shares.append(start + np.resize(order, count))
    blend: NDArray[np.int64] = np.concatenate(shares)
    if not blocks:
        return blend[permutation(len(blend), SeedStream.MIX, seed, epoch, 0)]
    # Only the sources' turns are shuffled, so that each keeps its order in each lane.
    for lane in range(lanes := min(lanes_for(1, its) for its in blocks)):
        items = blend[lane::lanes]
        owners = np.searchsorted(starts, items, "right")
        turns = owners[permutation(len(items), SeedStream.MIX, seed, epoch, 0, lane)]
        items[turns.argsort(kind="stable")] = items.copy()
    return blend


def in_phases(
    length: int, cuts: Sequence[int], blocks: Blocks | None, seed: int, epoch: int, ranks: int
) -> Indices:
    """A shuffle in which no position crosses a cut. With `blocks`, each phase keeps its lanes."""
    bounds, lanes = np.unique([0, *cuts, length]), lanes_for(ranks, blocks)
    orders = [
        in_lanes(blocks._replace(counts=np.array([size])), lanes, seed, epoch, phase)
        if blocks
        else keyed_permutation(size, seed, epoch, phase)
        for phase, size in enumerate(np.diff(bounds).tolist())
    ]
    return ComputedIndices(partial(_look_up, bounds, orders), range(length))


@stored_as("phase_order")
def _look_up(bounds: Integers, orders: Sequence[Indices], positions: Integers) -> Integers:
    phases, indices = bounds.searchsorted(positions, "right") - 1, np.empty_like(positions)
    for phase in np.unique(phases).tolist():
        its, start = phases == phase, bounds[phase]
        indices[its] = start + as_array(pick(orders[phase], positions[its] - start))
    return indices
