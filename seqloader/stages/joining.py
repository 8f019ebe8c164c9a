"""The stages that join sequences: side by side, or end to end.

Their lengths and their items are computed by seqtools' views. Iterating is ours, as seqtools'
would run past the end of a dataset that never raises `IndexError`.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate, chain, count, repeat
from typing import Any

import numpy as np

from seqloader.base.seqtools_views import ConcatView, ZipView
from seqloader.base.stored import fields, stored_as
from seqloader.orders.order import Indices
from seqloader.reading.composites import Composite, Joined, Zipped
from seqloader.stages.base import Origin, OverSeveral, iterate, origin, reads_ahead
from seqloader.stages.iterators import Applying, pull_each


@stored_as("Zip")
class Zip(OverSeveral, ZipView):
    """Item i is the tuple of item i of each sequence.

    sequences:  a b c    x y z
    items:      (a x) (b y) (c z)
    """

    label = "zip"
    __len__ = ZipView.__len__
    item = ZipView.__getitem__

    def __init__(self, sequences: Sequence[Any]) -> None:
        ZipView.__init__(self, tuple(sequences))

    def structure(self) -> Composite:
        return Zipped(self.sequences, self.with_sources)

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        iterators = [iterate(sequence, positions) for sequence in self.sequences]
        return Applying(tuple, map(pull_each, repeat(iterators)))

    def origin(self, position: int) -> Origin:
        return origin(self.sequences[0], position)


@stored_as("Concat")
class Concat(OverSeveral, ConcatView):
    """The items of each sequence in turn.

    sequences:  a b c    x y
    items:      a b c x y
    """

    label = "concat"
    __len__ = ConcatView.__len__
    item = ConcatView.__getitem__
    _stored = fields(starts="offsets")

    def __init__(self, sequences: Sequence[Any]) -> None:
        # seqtools' constructor would flatten a concat of concats, which a mix takes as one source.
        self.sequences = tuple(sequences)
        self.offsets = [0, *accumulate(map(len, sequences))]

    def parameters(self) -> Sequence[Any]:
        return [self.offsets]

    def structure(self) -> Composite:
        return Joined(self.sequences, self.with_sources, self.offsets[1:])

    def origin(self, position: int) -> Origin:
        owner = bisect_right(self.offsets, position) - 1
        return owner, *origin(self.sequences[owner], position - self.offsets[owner])

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        if positions is None:
            turns = chain.from_iterable(map(repeat, count(), map(len, self.sequences)))
            return self._in_turns(turns, lambda owner: None)
        if not reads_ahead(self):
            return super().iterate(positions)
        wanted = np.asarray(positions, np.int64)
        owners = np.searchsorted(self.offsets, wanted, side="right") - 1
        return self._in_turns(
            map(int, owners), lambda owner: wanted[owners == owner] - self.offsets[owner]
        )

    def _in_turns(
        self, turns: Iterator[int], share_of: Callable[[int], Indices | None]
    ) -> Iterator[Any]:
        """At each turn, the next item of that source, which iterates its share of the positions."""

        @cache  # so that a source's workers start only when its turn comes
        def iterator_of(owner: int) -> Iterator[Any]:
            return iterate(self.sequences[owner], share_of(owner))

        return Applying(lambda owner: next(iterator_of(owner)), turns)
