"""The order of a continuous mix that was edited during its run. Users rely on it never changing.

Each source has one endless series of passes, and the mix takes its items in turn. New weights
change only whose turn it is. A source that grows gains its new items at the end of the pass that is
under way. What a loader's shuffle has read ahead of its turn is left out when that turn comes.
"""

import base64
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seqloader.orders.lanes import Blocks
from seqloader.orders.mixture import SOURCE_BITS, Mixture, Schedule
from seqloader.orders.order import Indices, Integers, as_array
from seqloader.orders.seeded import permute_each


class Edits(NamedTuple):
    """What the edits have made of a mix, in plain data, which a loader's states carry on.

    Sources are numbered as they joined the run, since their orders go by those numbers.

    Attributes:
        places: where each source now is among the mix's.
        schedule: the weights that have held, and those to come.
        epochs: an epoch, the position at which it starts, and the length of it and of later ones.
        passes: for each source, a place in its series, and the first and the number of the items
            that the passes from there go over.
        read: for each edit within a shuffled epoch and each source, the source, its draws before
            that epoch and before the edit, and those that the shuffle had read, as text.
    """

    places: list[int]
    schedule: Schedule
    epochs: list[tuple[int, int, int]]
    passes: list[list[tuple[int, int, int]]]
    read: list[tuple[int, int, int, str]]

    @classmethod
    def none(cls, sizes: Sequence[int], schedule: Schedule, length: int) -> "Edits":
        passes = [[(0, 0, size)] for size in sizes]
        return cls(list(range(len(sizes))), schedule, [(0, 0, length)], passes, [])

    def start_of(self, epoch: int) -> int:
        """The position in the endless order at which an epoch starts."""
        first, start, length = next(each for each in reversed(self.epochs) if each[0] <= epoch)
        return start + (epoch - first) * length


class EditedMixture(Mixture):
    """A `Mixture` that follows some edits. Until they take hold, its order is the same."""

    def __init__(
        self,
        starts: Sequence[int],
        blocks: Sequence[Blocks | None],
        edits: Edits,
        seed: int,
        run_length: int,
    ) -> None:
        super().__init__(
            starts, [blocks[n] for n in edits.places], edits.schedule, seed, run_length
        )
        self._starts, self._sizes = self._starts[edits.places], self._sizes[edits.places]
        self._edits = edits
        self._read = [(*each[:3], _from_text(each[3])) for each in edits.read]
        self._unread_before = [read - np.arange(len(read)) for *_, read in self._read]

    def counts(self, stop: int) -> Integers:
        return self._counts(stop)[np.argsort(self._edits.places)]

    def read_of(self, start: int, places: Indices) -> list[tuple[int, int, int, str]]:
        """The entries of `Edits.read` for these places of the epoch that begins at `start`."""
        before, after = self._counts(start), self._counts(start + len(places))
        found: list[list[Integers]] = [[] for _ in before]
        positions = start + np.sort(as_array(places))
        for _, sources, draws in self._draws_in_pieces(positions):
            for source, its in enumerate(found):
                its.append(draws[sources == source] - before[source])
        return [
            (n, int(before[n]), int(after[n]), _as_text(np.sort(np.concatenate(its))))
            for n, its in enumerate(found)
        ]

    def grown(self, source: int, size: int, position: int) -> list[tuple[int, int, int]]:
        """A source's `Edits.passes` if it grows to `size` at that position."""
        draws = [self._counts(position)[source]]
        reached = int(self._in_series(source, np.array(draws), len(self._read))[0])
        for count, (its, before, _, read) in enumerate(self._read):
            if its == source and len(read):
                reached = max(reached, int(self._in_series(its, before + read[-1:], count)[0]) + 1)
        first, _, old = (passes := self._edits.passes[source])[-1]
        end = first + -(-max(0, reached - first) // max(1, old)) * old
        if not end:  # none of it has been read
            return [(0, 0, size)]
        return [*passes, (end, old, size - old), (end + size - old, 0, size)]

    def _in_series(self, source: int, draws: Integers, count: int) -> Integers:
        """The places of draws in a source's series, given the first `count` entries of `read`."""
        for number in reversed(range(count)):
            its, before, after, _ = self._read[number]
            if its == source:
                passed = self._unread_before[number].searchsorted(draws - after, "right")
                draws = np.where(draws < after, draws, before + draws - after + passed)
        return draws

    def _indices(self, sources: Integers, draws: Integers) -> Integers:
        indices = np.empty_like(draws)
        for source in np.unique(sources).tolist():
            its = sources == source
            if source in self._blocks:
                indices[its] = super()._indices(sources[its], draws[its])
                continue
            series = self._in_series(source, draws[its], len(self._read))
            passes = np.array(self._edits.passes[source], np.int64)
            firsts, lows, sizes = passes[passes[:, 0].searchsorted(series, "right") - 1].T
            numbers, places = np.divmod(series - firsts, sizes)
            salts = ((firsts + numbers) << SOURCE_BITS) + source
            indices[its] = (
                self._starts[source] + lows + permute_each(places, sizes, self._keys, salts)
            )
        return indices


def _as_text(rising: Integers) -> str:
    steps = np.diff(rising, prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(steps.view(np.uint8).reshape(-1, 8).T.tobytes())).decode()


def _from_text(text: str) -> Integers:
    planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(8, -1)
    return np.frombuffer(planes.T.tobytes(), "<i8").cumsum()
