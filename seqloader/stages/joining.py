"""The stages that join sequences: side by side, or end to end.

Their lengths, and a zip's items, are computed by seqtools' views. Iterating is ours, as
seqtools' would run past the end of a dataset that never raises `IndexError`.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, chain, count, repeat
from typing import Any, NamedTuple, Self

import numpy as np

from seqloader.base.seqtools_views import ConcatView, ZipView
from seqloader.base.stored import Fields, derived, fields, stored_as
from seqloader.orders.order import Indices
from seqloader.reading.composites import Composite, Joined, Nesting, RowView, Zipped, fold_joins
from seqloader.stages.base import Origin, OverSeveral, iterate, origin, reads_ahead
from seqloader.stages.iterators import Applying, pull_each

_MAX_DEPTH = 8  # of concats that are each read through the next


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

    A concat of concats keeps them as they are, since seeds, mixes and fingerprints go by that. But
    joining in a loop nests them deeper than recursion can follow. So a deep one is read, walked and
    pickled as one join of all its parts.
    """

    label = "concat"
    __len__ = ConcatView.__len__
    _depth = 1
    _parts: "_Parts | None" = None
    _stored = fields(starts="offsets")
    _derived = derived("_depth", "_parts")

    def __init__(self, sequences: Sequence[Any], offsets: list[int] | None = None) -> None:
        # seqtools' constructor would flatten a concat of concats, which a mix takes as one source.
        self.sequences = tuple(sequences)
        self.offsets = offsets or [0, *accumulate(map(len, sequences))]
        # One that is half unpickled has its class's depth.
        self._depth = 1 + max((s._depth for s in sequences if type(s) is Concat), default=0)
        self._parts = None

    def parameters(self) -> Sequence[Any]:
        return [self.offsets]

    def with_sources(self, sources: Sequence[Any]) -> Self:
        return type(self)(sources, self.offsets)

    def structure(self) -> Composite:
        sources, ends, nesting, views = self._flattened()
        rebuild = partial(_nested, nesting) if nesting else self.with_sources
        return Joined(sources, rebuild, ends, nesting, views)

    def item(self, position: int) -> Any:
        sources, ends, _, _ = self._flattened()
        owner = bisect_right(ends, position)
        return sources[owner][position - ends[owner - 1] if owner else position]

    def origin(self, position: int) -> Origin:
        part, owners = self, []
        while type(part) is Concat:
            owners.append(owner := bisect_right(part.offsets, position) - 1)
            part, position = part.sequences[owner], position - part.offsets[owner]
        return *owners, *origin(part, position)

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        sources, ends, _, _ = self._flattened()
        if positions is None:
            turns = chain.from_iterable(map(repeat, count(), map(len, sources)))
            return _in_turns(sources, turns, lambda owner: None)
        if not reads_ahead(self):
            return super().iterate(positions)
        wanted, starts = np.asarray(positions, np.int64), [0, *ends]
        owners = np.searchsorted(ends, wanted, side="right")
        return _in_turns(
            sources, map(int, owners), lambda owner: wanted[owners == owner] - starts[owner]
        )

    def _flattened(self) -> "_Parts":
        if self._parts is None:
            is_deep = self._depth > _MAX_DEPTH
            self._parts = (
                _parts_of(self) if is_deep else _Parts(self.sequences, self.offsets[1:], (), {})
            )
        return self._parts

    def _to_fields(self) -> Fields:
        sources, _, nesting, _ = self._flattened()
        return {"parts": sources, "nesting": nesting} if nesting else super()._to_fields()

    def _from_fields(self, fields: Fields) -> None:
        if "nesting" in fields:
            whole = _nested(fields["nesting"], fields["parts"])
            Concat.__init__(self, whole.sequences, whole.offsets)
        else:
            Concat.__init__(self, fields["sequences"], fields["starts"])


class _Parts(NamedTuple):
    """What a concat is read from. `Joined` says what each field is."""

    sources: Sequence[Any]
    ends: Sequence[int]
    nesting: Nesting
    views: dict[int, RowView]


def _parts_of(concat: Concat) -> _Parts:
    sources: list[Any] = []
    ends: list[int] = []
    nesting: list[list[int] | None] = []
    unvisited = [(concat, len(concat))]
    while unvisited:  # from the last part to the first
        part, end = unvisited.pop()
        if type(part) is Concat:
            nesting.append(part.offsets)
            start = end - len(part)
            unvisited += zip(part.sequences, (start + n for n in part.offsets[1:]), strict=True)
        else:
            nesting.append(None)
            sources.append(part)
            ends.append(end)
    return _Parts(tuple(sources[::-1]), ends[::-1], nesting[::-1], {})


def _nested(nesting: Nesting, sources: Sequence[Any]) -> Any:
    return fold_joins(nesting, sources, Concat)


def _in_turns(
    sources: Sequence[Any], turns: Iterator[int], share_of: Callable[[int], Indices | None]
) -> Iterator[Any]:
    """At each turn, the next item of that source, which iterates its share of the positions."""

    @cache  # so that a source's workers start only when its turn comes
    def iterator_of(owner: int) -> Iterator[Any]:
        return iterate(sources[owner], share_of(owner))

    return Applying(lambda owner: next(iterator_of(owner)), turns)
