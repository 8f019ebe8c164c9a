"""What all our stages share: indexing as a list does, and iterators that survive an error."""

import operator
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from seqloader.arguments import as_indices
from seqloader.compat.tags import stored_as
from seqloader.samplers.computed import Indices
from seqloader.samplers.orders import Order
from seqloader.sources.composites import Composed, Composite, Gathered, unwrapped
from seqloader.sources.seqtools_views import GatherView, iterates_its_sources
from seqloader.stages.iterators import Applying
from seqloader.stages.tree import Node, outline, walk

Origin = tuple[int, ...]


class Stage(Node, Composed, Sequence[Any]):
    """A lazy sequence. It comes before a seqtools class among the bases, to correct its slicing."""

    reads_ahead = False

    @abstractmethod
    def item(self, position: int) -> Any:
        """The item at a position that is known to be in range."""

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        """The items at `positions`, or all of them, which lets a prefetch below read ahead."""
        return Applying(self.item, each(positions, self))

    def origin(self, position: int) -> Origin:
        """Numbers for the sample at `position` that shuffling and selecting do not change."""
        return (position,)

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        # The inherited one would take a user's IndexError for the end.
        positions = range(len(self))[start:stop]
        return positions[operator.indexOf(self.iterate(positions), value)]

    def __getitem__(self, key: Any) -> Any:
        length = len(self)
        if isinstance(key, slice):
            return Gather(self, range(length)[key], _slice_label(key), distinct=True)
        if isinstance(key, list | range) or getattr(key, "ndim", 0) > 0:
            return Gather(self, as_indices(key, length))
        try:
            position = range(length)[operator.index(key)]
        except IndexError:
            raise IndexError(f"index {key} is out of range for {length} items") from None
        except TypeError:
            raise TypeError(
                f"An index must be an integer, a slice, a list, an array or a mask, not {key!r}"
            ) from None
        return self.item(position)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError("A stage is read-only. Change the data under it instead.")

    def __iter__(self) -> Iterator[Any]:
        return self.iterate(None)

    def __repr__(self) -> str:
        return outline(self)

    def _repr_html_(self) -> str:
        return outline(self)._repr_html_()


class Reordering(Stage):
    """Item i is `sequence[indexes[i]]`.

    sequence:  a b c d
    indexes:   2 0 3
    items:     c a d
    """

    indexes: Order
    distinct = True  # whether no item of `sequence` comes twice

    def parts(self) -> Composite:
        return Gathered(self.sequence, self.indexes)

    def item(self, position: int) -> Any:
        return self.sequence[self.indexes[position]]

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        return iterate(self.sequence, self.indexes.select(positions))

    def origin(self, position: int) -> Origin:
        inner = origin(self.sequence, self.indexes[position])
        return inner if self.distinct else (*inner, self.indexes.occurrence(position))


@stored_as("Gather")
class Gather(Reordering, GatherView):
    """A reordering that is the same in every epoch, so that seqtools may copy its indexes."""

    def __init__(
        self, sequence: Any, indexes: Order | Indices, label: str = "gather", distinct: bool = False
    ) -> None:
        order = indexes if isinstance(indexes, Order) else Order.of(indexes)
        GatherView.__init__(self, sequence, order)
        self.label = label
        self.distinct = distinct

    def __len__(self) -> int:
        return len(self.indexes)

    def parameters(self) -> Sequence[Any]:
        return self.indexes, self.label, self.distinct


@stored_as("Identity")
class Passing(Stage):
    """A stage with the very items of its one source."""

    label = ""

    def __init__(self, sequence: Any) -> None:
        self.sequence = sequence

    def __len__(self) -> int:
        return len(self.sequence)

    def parts(self) -> Composite:
        return Gathered(self.sequence, range(len(self)))

    def item(self, position: int) -> Any:
        return self.sequence[position]

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        return iterate(self.sequence, positions)

    def origin(self, position: int) -> Origin:
        return origin(self.sequence, position)


def iterate(sequence: Any, positions: Indices | None) -> Iterator[Any]:
    """`Stage.iterate` for any sequence. It stops at the length, even if the sequence would not."""
    sequence = unwrapped(sequence)
    if isinstance(sequence, Stage):
        return sequence.iterate(positions)
    if (
        positions is None
        and iterates_its_sources(sequence)
        and len(sequence)
        and reads_ahead(sequence)
    ):
        whole: Iterator[Any] = iter(sequence)
        return whole
    return Applying(sequence.__getitem__, each(positions, sequence))


def each(positions: Indices | None, sequence: Any) -> Iterator[int]:
    if positions is None:
        return iter(range(len(sequence)))
    return map(int, positions) if isinstance(positions, np.ndarray) else iter(positions)


def origin(sequence: Any, position: int) -> Origin:
    sequence = unwrapped(sequence)
    return sequence.origin(position) if isinstance(sequence, Stage) else (position,)


def reads_ahead(sequence: Any) -> bool:
    """Whether iterating `sequence` can be quicker than indexing it."""
    return any(isinstance(part, Stage) and part.reads_ahead for part in walk(sequence))


def _slice_label(key: slice) -> str:
    bounds = [key.start, key.stop] if key.step is None else [key.start, key.stop, key.step]
    return f"[{':'.join('' if bound is None else str(int(bound)) for bound in bounds)}]"
