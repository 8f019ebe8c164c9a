"""The stages that join sequences: side by side, or end to end."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, repeat
from typing import Any, Self

import numpy as np

from seqloader.compat.tags import stored_as
from seqloader.orders.order import Indices
from seqloader.reading.composites import Composite, Joined, Zipped
from seqloader.stages.base import Origin, Stage, iterate, origin, reads_ahead
from seqloader.stages.iterators import Applying, pull_each


class _Join(Stage):
    """A stage over several sequences."""

    def __init__(self, sequences: Sequence[Any]) -> None:
        self._sequences = tuple(sequences)

    @property
    def sources(self) -> Sequence[Any]:
        return self._sequences

    def with_sources(self, sources: Sequence[Any]) -> Self:
        return type(self)(sources)


@stored_as("Zip")
class Zip(_Join):
    """Item i is the tuple of item i of each sequence.

    sequences:  a b c    x y z
    items:      (a x) (b y) (c z)
    """

    label = "zip"

    def __len__(self) -> int:
        return len(self._sequences[0])

    def structure(self) -> Composite:
        return Zipped(self._sequences, self.with_sources)

    def item(self, position: int) -> Any:
        return tuple(sequence[position] for sequence in self._sequences)

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        iterators = [iterate(sequence, positions) for sequence in self._sequences]
        return Applying(tuple, map(pull_each, repeat(iterators)))

    def origin(self, position: int) -> Origin:
        return origin(self._sequences[0], position)


@stored_as("Concat")
class Concat(_Join):
    """The items of each sequence in turn.

    sequences:  a b c    x y
    items:      a b c x y
    """

    label = "concat"

    def __init__(self, sequences: Sequence[Any]) -> None:
        super().__init__(sequences)
        self.starts = [0, *accumulate(map(len, sequences))]

    def __len__(self) -> int:
        return self.starts[-1]

    def parameters(self) -> Sequence[Any]:
        return [self.starts]

    def structure(self) -> Composite:
        return Joined(self._sequences, self.with_sources, self.starts[1:])

    def item(self, position: int) -> Any:
        owner = bisect_right(self.starts, position) - 1
        return self._sequences[owner][position - self.starts[owner]]

    def origin(self, position: int) -> Origin:
        owner = bisect_right(self.starts, position) - 1
        return owner, *origin(self._sequences[owner], position - self.starts[owner])

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        if not reads_ahead(self):
            return super().iterate(positions)
        wanted = np.arange(len(self)) if positions is None else np.asarray(positions, np.int64)
        owners = np.searchsorted(self.starts, wanted, side="right") - 1

        @cache  # so that a source's workers start only when its turn comes
        def iterator_of(owner: int) -> Iterator[Any]:
            share = None if positions is None else wanted[owners == owner] - self.starts[owner]
            return iterate(self._sequences[owner], share)

        return Applying(lambda owner: next(iterator_of(owner)), map(int, owners))
