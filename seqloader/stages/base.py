"""What all stages share, and the simplest of them: the gather and the identity.

A stage is a lazy, immutable sequence over other sequences. It can be read in three ways: `item`
computes one item, `iterate` goes through many, and `structure` tells the `reading` package how to
read a whole batch through it. The functions at the end apply the same ideas to any sequence.
"""

import copy
import operator
from abc import abstractmethod
from collections.abc import Iterator, Sequence, Sized
from enum import Enum, auto
from typing import Any, NoReturn, Self

import numpy as np

from seqloader.base.arguments import as_indices
from seqloader.base.messages import Report
from seqloader.base.seqtools_views import GatherView, iterates_its_sources
from seqloader.base.stored import Stored, fields, stored_as
from seqloader.orders.order import Indices, Order, order_field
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

Origin = tuple[int, ...]  # identifies a sample, wherever it has been moved to
Finding = tuple[str, bool, str]  # a fast path, whether it applies, and why


class Movement(Enum):
    """How a stage moves samples from one epoch to the next, which `at_epoch` has to know."""

    NONE = auto()  # each position keeps its sample, though a random transform of it may change
    SHUFFLES = auto()  # its items come in another order, as after a shuffle or a mix
    REGROUPS = auto()  # its items are made of other samples, as packed rows hold other documents
    CONTINUES = auto()  # it goes on along one endless order, so its sources must keep theirs


class Stage(Stored, Node, Sequence[Any]):
    """A lazy, immutable sequence over other sequences, by default over the one `sequence`.

    A subclass gives a `label`, `__len__` and `item`. Where seqtools has a view for the job, the
    stage subclasses that too, with `Stage` first among its bases: seqtools' slices can be wrong,
    its views take no array or tensor as an index, and assigning to one changes the data under it.

    It has no `__getitems__`, as a dataset that forwards its attributes to a stage would then have
    its own `__getitem__` passed over.

    Attributes:
        movement: how its samples move from epoch to epoch.
        reads_ahead: true for a prefetch that has workers, which is quicker to iterate than to
            index. The stages after it then iterate it too.
        has_fixed_epoch: true for the prefetch of a loader. That chain is one epoch of the loader,
            and `Pipeline.epoch` leaves it as it is.
    """

    sequence: Any
    movement = Movement.NONE
    reads_ahead = False
    has_fixed_epoch = False
    _stored = fields("sequence")

    @abstractmethod
    def item(self, position: int) -> Any:
        """The item at a position that is known to be in range."""

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        """The items at `positions`, or all of them.

        Passing the positions down the chain is how a slice, a shuffle or a batch that comes after a
        prefetch still reads ahead.
        """
        return Applying(self.item, each(positions, self))

    def origin(self, position: int) -> Origin:
        """Numbers for the sample at `position`, which shuffling and selecting do not change.

        Random maps are seeded from them, so a sample gets the same draws wherever it ends up.
        """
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
        """What a loader's state records of this stage, in order to refuse to resume over another.

        It is needed only where the length and the seeds would not show the difference.
        """
        return ""

    def settings_of_start(self, count: int) -> str | None:
        """Its `settings` over its source's first `count` items, if it then had its own first items.

        By that a state tells a source that has grown at its end from one that has been replaced.
        """
        return None

    def findings(self) -> Sequence[Finding]:
        """Its own lines in `explain()`."""
        return ()

    def for_epoch(self, epoch: int) -> Self:
        """This stage with that epoch's order or randomness. Its sources already have theirs."""
        return self

    def added_at(self, epoch: int) -> Self:
        """Like `for_epoch`, when its sources may be at other epochs and have to stay there.

        Only a prefetch differs: its workers would otherwise set the whole chain to the epoch.
        """
        return self.for_epoch(epoch)

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        # The inherited one would take a user's IndexError for the end.
        positions = range(len(self))[start:stop]
        return positions[operator.indexOf(self.iterate(positions), value)]

    def __getitem__(self, key: Any) -> Any:
        length = len(self)
        if type(key) is int and 0 <= key < length:
            return self.item(key)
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


class OverSeveral(Stage):
    """A stage over any number of `sequences`."""

    sequences: Sequence[Any]
    _stored = fields("sequences")

    @property
    def sources(self) -> Sequence[Any]:
        return self.sequences

    def with_sources(self, sources: Sequence[Any]) -> Self:
        clone = copy.copy(self)
        clone.sequences = tuple(sources)
        return clone


class Reordering(Stage):
    """Item i is `sequence[indexes[i]]`.

    sequence:  a b c d
    indexes:   2 0 3
    items:     c a d

    Attributes:
        distinct: whether no item of `sequence` comes twice. If one may, its repeats are told apart
            in `origin`, so that each is augmented differently.
        is_shuffled_in_lanes: whether it shuffles shards as `orders.lanes` does. A later shuffle
            then has to keep to those lanes, or each block would be fetched many times.
    """

    indexes: Order
    distinct = True
    is_shuffled_in_lanes = False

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
    """A reordering that is the same in every epoch: a gather, a slice or a rank's share.

    It is seqtools' gather but for two things. seqtools' constructor merges a gather of a gather
    into one list of indices, which would draw and copy a lazy order. And `item` skips checks that
    would slow each sample of a loader that does not batch.

    Attributes:
        is_shard: whether it is from `shard()`, so that other ranks read the rest. Any other gather
            may be one part of a split, which must not trade samples with the other parts.
    """

    _stored = fields("label", "distinct", "is_shard", indices=order_field("indexes"))

    def __init__(
        self,
        sequence: Any,
        indexes: Order | Indices,
        label: str = "gather",
        distinct: bool = False,
        is_shard: bool = False,
    ) -> None:
        self.sequence = sequence
        self.indexes = indexes if isinstance(indexes, Order) else Order.of(indexes)
        self.label = label
        self.distinct = distinct
        self.is_shard = is_shard

    __len__ = GatherView.__len__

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
    is_whole_view = positions is None and iterates_its_sources(sequence)
    if is_whole_view and len(sequence) and reads_ahead(sequence):
        return Applying(lambda item: item, iter(sequence))  # Ctrl-C would end seqtools' generator
    return Applying(sequence.__getitem__, each(positions, sequence))


def each(positions: Indices | None, sequence: Sized) -> Iterator[int]:
    """The positions as Python integers, or with None all those of the sequence."""
    if positions is None:
        return iter(range(len(sequence)))
    return map(int, positions) if isinstance(positions, np.ndarray) else iter(positions)


def origin(sequence: Any, position: int) -> Origin:
    """`Stage.origin` for any sequence."""
    sequence = unwrapped(sequence)
    return sequence.origin(position) if isinstance(sequence, Stage) else (position,)


def reads_ahead(sequence: Any) -> bool:
    """Whether iterating `sequence` can be quicker than indexing it."""
    return any(isinstance(part, Stage) and part.reads_ahead for part in walk(sequence))


def stage_settings(sequence: Any) -> str:
    """The `settings` of all the stages of a chain."""
    stages = (part for part in walk(sequence) if isinstance(part, Stage))
    return "; ".join(filter(None, (stage.settings() for stage in stages)))


def outline(sequence: Any) -> Report:
    """A table of a chain's stages and their lengths, which reads nothing."""
    rows = [
        ("  " * depth + label_of(part), _length(part)) for depth, part in in_reading_order(sequence)
    ]
    return Report(f"Pipeline of {_length(sequence)} items", ["stage", ">length"], rows)


def _length(sequence: Sized) -> str:
    try:
        return f"{len(sequence):,}"
    except TypeError:
        return "?"


def _slice_label(key: slice) -> str:
    bounds = [key.start, key.stop] if key.step is None else [key.start, key.stop, key.step]
    return f"[{':'.join('' if bound is None else str(int(bound)) for bound in bounds)}]"
