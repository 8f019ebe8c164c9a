"""What all stages share, and the functions that treat a chain of them as a whole."""

import copy
import operator
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from seqloader.base.arguments import as_indices
from seqloader.base.messages import Report
from seqloader.base.seqtools_views import (
    GatherView,
    iterates_its_sources,
)
from seqloader.compat.tags import stored_as
from seqloader.orders.order import Indices, Order
from seqloader.reading.composites import (
    Composite,
    Forwarded,
    Gathered,
    Node,
    in_reading_order,
    label_of,
    unwrapped,
    walk,
)
from seqloader.reading.take import Cursor, read_samples
from seqloader.stages.iterators import Applying

Origin = tuple[int, ...]
Finding = tuple[str, bool, str]  # a fast path, whether it applies, and why


class Stage(Node, Sequence[Any]):
    """A lazy, immutable sequence over other sequences, by default over the one `sequence`.

    It comes before a seqtools class among the bases, to correct that one's slicing.
    """

    sequence: Any
    reads_ahead = False
    reshuffles = False  # whether its order changes with the epoch
    is_shuffled_in_lanes = False  # whether that order follows the blocks of shards
    regroups = False  # whether that also moves samples between its items, though nobody shuffled
    holds_its_sources = False  # whether their orders must stay as they are in every epoch
    has_fixed_epoch = False  # whether it is one epoch of a loader, which only that can move on

    @abstractmethod
    def item(self, position: int) -> Any:
        """The item at a position that is known to be in range."""

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        """The items at `positions`, or all of them, which lets a prefetch below read ahead."""
        return Applying(self.item, each(positions, self))

    def origin(self, position: int) -> Origin:
        """Numbers for the sample at `position` that shuffling and selecting do not change."""
        return (position,)

    @property
    def sources(self) -> Sequence[Any]:
        return [self.sequence]

    def with_sources(self, sources: Sequence[Any]) -> Self:
        """A copy that reads from other sequences, of the same lengths."""
        clone = copy.copy(self)
        [clone.sequence] = sources
        return clone

    def structure(self) -> Composite:
        return Composite(self.sources, self.with_sources)

    def parameters(self) -> Sequence[Any]:
        """What decides its items, other than its sources. Caches hash it, so it must not change."""
        return ()

    def settings(self) -> str:
        """What decides its items that a state from the middle of an epoch has no other note of."""
        return ""

    def findings(self) -> Sequence[Finding]:
        """Its own lines in `explain()`."""
        return ()

    def for_epoch(self, epoch: int) -> Self:
        """This stage with that epoch's order or randomness. Its sources already have theirs."""
        return self

    def added_at(self, epoch: int) -> Self:
        """The same for a stage that has just been made, whose sources may be at any epoch."""
        return self.for_epoch(epoch)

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

    def structure(self) -> Composite:
        return Gathered([self.sequence], self.with_sources, self.indexes)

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
        self.sequence = sequence
        self.indexes = indexes if isinstance(indexes, Order) else Order.of(indexes)
        self.label = label
        self.distinct = distinct

    def __len__(self) -> int:
        return len(self.indexes)

    def parameters(self) -> Sequence[Any]:
        return self.indexes, self.label, self.distinct


@stored_as("SamplerGather")
class SamplerGather(Gather):
    """A loader's dataset in its sampler's order, which is read by the calls that torch makes."""

    def __init__(self, dataset: Any, order: Order) -> None:
        super().__init__(dataset, order, "gather(order)")

    def take(self, positions: Sequence[int], cursor: Cursor) -> Any:
        """What torch's loader would hand to `collate_fn` for the indices at `positions`."""
        return read_samples(self.sequence, self.indices_at(positions), cursor)

    def indices_at(self, positions: Sequence[int]) -> list[int]:
        if type(positions) is range:
            indices = self.indexes.block(positions.start, positions.stop)
        else:
            indices = self.indexes.at(np.array(positions))
        return indices.tolist()  # type: ignore[no-any-return]


@stored_as("Identity")
class Identity(Stage):
    """A stage with the very items of its one source."""

    label = ""

    def __init__(self, sequence: Any) -> None:
        self.sequence = sequence

    def __len__(self) -> int:
        return len(self.sequence)

    def structure(self) -> Composite:
        return Forwarded([self.sequence], self.with_sources)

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
        return Applying(lambda item: item, iter(sequence))  # Ctrl-C would end seqtools' generator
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


def stage_settings(sequence: Any) -> str:
    stages = (part for part in walk(sequence) if isinstance(part, Stage))
    return "; ".join(filter(None, (stage.settings() for stage in stages)))


def outline(sequence: Any) -> Report:
    """A table of a chain's stages and their lengths, which reads nothing."""
    rows = [
        ("  " * depth + label_of(part), _length(part)) for depth, part in in_reading_order(sequence)
    ]
    return Report(f"Pipeline of {_length(sequence)} items", ["stage", ">length"], rows)


def _length(sequence: Any) -> str:
    try:
        return f"{len(sequence):,}"
    except TypeError:
        return "?"


def _slice_label(key: slice) -> str:
    bounds = [key.start, key.stop] if key.step is None else [key.start, key.stop, key.step]
    return f"[{':'.join('' if bound is None else str(int(bound)) for bound in bounds)}]"
