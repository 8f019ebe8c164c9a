"""The stages that blend sources by weight, and what can be asked of a chain that has them.

Each is a reordering of its sources laid end to end. `Mix` draws a new blend for each epoch, and
`ContinuousMix` cuts the epochs from one endless blend. The orders are in `orders.mixture`.
"""

import copy
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from seqloader.base.stored import Field, Fields, derived, fields, stored_as
from seqloader.orders.edits import EditedMixture, Edits
from seqloader.orders.lanes import restored_blocks, stored_blocks
from seqloader.orders.mixture import Mixture, Schedule, mix_order
from seqloader.orders.order import ComputedIndices, Order
from seqloader.reading.composites import (
    Forwarded,
    Mapped,
    label_of,
    sources_of,
    structure_of,
    types_in,
    unwrapped,
    walk,
    with_sources,
)
from seqloader.samplers.blocks import blocks_of, check_room_to_mix, has_fetched_runs
from seqloader.samplers.phases import Scheduled
from seqloader.stages.base import Finding, Movement, Origin
from seqloader.stages.joining import Concat
from seqloader.stages.shuffling import FollowsBlocks, PerEpoch, Shuffle

Names = tuple[Hashable, ...]  # of a mix's sources, if they were given as a dict


@stored_as("Mix")
class Mix(PerEpoch, FollowsBlocks):
    """`counts[n]` items of source n, all in a random order."""

    distinct = False
    movement = Movement.SHUFFLES
    names: Names = ()
    _stored = fields("seed", "names")
    _derived = derived("_draw")

    def __init__(self, sources: Concat, counts: Sequence[int], seed: int, names: Names) -> None:
        self.seed, self.names = seed, names
        self._draw = partial(mix_order, sources.offsets, counts, seed)
        shares = map("{}: {:,}".format, names, counts) if names else map("{:,}".format, counts)
        super().__init__(sources, sum(counts), f"mix({', '.join(shares)}; seed={seed})")
        self.arrange()

    def arrange(self) -> None:
        self._draw = partial(mix_order, *self._draw.args)
        if any(blocks := list(map(blocks_of, self.sequence.sources))):
            check_room_to_mix(self.sequence.sources)
            self._draw = partial(self._draw, blocks=blocks)
        self._note_lanes(blocks)
        self.indexes = self._order(0)

    def parameters(self) -> Sequence[Any]:
        return self.seed, self._draw, *super().parameters()

    def counts(self, stop: int) -> list[int]:
        """How many of the first `stop` items are from each source."""
        offsets = self.sequence.offsets
        owners = np.searchsorted(offsets, self.indexes.block(0, stop), "right") - 1
        return list(map(int, np.bincount(owners, minlength=len(offsets) - 1)))

    def shares(self) -> list[tuple[int, int]]:
        """For each source, how many items an epoch takes of it, and how many it has."""
        offsets, counts, _ = self._draw.args
        return list(zip(map(int, counts), np.diff(offsets).tolist(), strict=True))

    def _order(self, epoch: int) -> Order:
        return Order(partial(self._draw, epoch))

    def _to_fields(self) -> Fields:
        starts, counts, _ = self._draw.args
        blocks = list(map(stored_blocks, self._draw.keywords.get("blocks", ())))
        return super()._to_fields() | {"starts": starts, "counts": counts, "blocks": blocks}

    def _from_fields(self, fields: Fields) -> None:
        super()._from_fields(fields)
        self._draw = partial(mix_order, fields["starts"], fields["counts"], self.seed)
        if blocks := list(map(restored_blocks, fields["blocks"])):
            self._draw = partial(self._draw, blocks=blocks)


@stored_as("ContinuousMix")
class ContinuousMix(FollowsBlocks, Scheduled):
    """Epoch n is the nth stretch of one endless blend, which takes each source in whole passes.

    sources:  a b c    x y
    blend:    b x a y c y | a x c x b y | ...
    """

    distinct = False
    movement = Movement.CONTINUES
    names: Names = ()
    run_length = 1  # how many items in a row are from one source
    _edits: Edits | None = None  # only in a loader's own copy
    _stored = fields(
        "label",
        "names",
        "run_length",
        schedule="_schedule",
        edits=Field.of_tuple("_edits", Edits),
        length="_length",
        seed="_seed",
        start="_start",
    )
    _derived = derived("_blocks", "_mixture", "indexes")

    def __init__(
        self,
        sources: Concat,
        schedule: Schedule,
        length: int,
        seed: int,
        names: Names,
        run_length: int = 1,
    ) -> None:
        self.sequence, self.names = sources, names
        self._schedule, self._length, self._seed = schedule, length, seed
        named = f"{', '.join(map(str, names))}; " if names else ""
        self.label = f"mix({named}continuous; seed={seed})"
        if run_length > 1:
            self.run_length, self.label = run_length, f"{self.label[:-1]}, run_length={run_length})"
        self.arrange()

    def arrange(self) -> None:
        sources = self.sequence
        self._blocks = [blocks_of(source, is_frozen=True) for source in sources.sources]
        if any(self._blocks):
            check_room_to_mix(sources.sources)
        self._note_lanes(self._blocks)
        self._mixture = self._new_mixture(sources.offsets)
        self._start_at(0)

    def __len__(self) -> int:
        return self._length

    def parameters(self) -> Sequence[Any]:
        return self.description(), self._length, self._start, *(self._edits or ())

    def arguments(self) -> dict[str, Any]:
        """What it was given beside its sources and its length, in plain data."""
        return {
            "names": list(map(str, self.names)),
            "schedule": [[start, list(weights)] for start, weights in self._schedule],
            "seed": self._seed,
            "run_length": self.run_length,
        }

    def edited(self, edits: Edits) -> Self:
        clone = copy.copy(self)
        clone._edits = edits
        clone._mixture = clone._new_mixture(self.sequence.offsets)
        clone._start_at(0)
        return clone

    def description(self) -> str:
        """All that decides the endless blend."""
        sizes = list(map(len, self.sequence.sources))
        return f"{self.label} of sources of {sizes} items with weights {dict(self._schedule)}"

    def phase_starts(self) -> list[int] | None:
        if self.run_length > 1:
            return None
        return [start % max(1, self._length) for start, _ in self._schedule[1:]]

    def counts(self, stop: int) -> list[int]:
        """How many of this epoch's first `stop` items are from each source."""
        before, after = (self._mixture.counts(self._start + each) for each in (0, stop))
        return list(map(int, after - before))

    def findings(self) -> Sequence[Finding]:
        sizes = list(map(len, self.sequence.sources))
        names = self.names or range(len(sizes))
        return [
            (f"source {n!r} of the mix", count > 0, f"{count:,} items, {count / size:.2f} passes")
            for n, count, size in zip(names, self.counts(len(self)), sizes, strict=True)
            if size
        ]

    def for_epoch(self, epoch: int) -> Self:
        clone = copy.copy(self)
        clone._start_at(self._edits.start_of(epoch) if self._edits else epoch * self._length)
        return clone

    def origin(self, position: int) -> Origin:
        """Its position in the endless blend, so that each pass over a sample draws afresh."""
        return (self._start + position,)

    def _start_at(self, start: int) -> None:
        self._start, positions = start, range(start, start + self._length)
        self.indexes = Order(partial(ComputedIndices, self._mixture, positions))

    def _new_mixture(self, starts: Sequence[int]) -> Mixture:
        if self._edits:
            return EditedMixture(starts, self._blocks, self._edits, self._seed, self.run_length)
        return Mixture(starts, self._blocks, self._schedule, self._seed, self.run_length)

    def _to_fields(self) -> Fields:
        blocks = list(map(stored_blocks, self._blocks))
        return super()._to_fields() | {"starts": self.sequence.offsets, "blocks": blocks}

    def _from_fields(self, fields: Fields) -> None:
        super()._from_fields(fields)
        self._blocks = list(map(restored_blocks, fields["blocks"]))
        self._mixture = self._new_mixture(fields["starts"])
        self._start_at(self._start)


def describe_mixes(sequence: Any) -> str:
    """What a loader's state records of a chain's continuous mixes."""
    if ContinuousMix not in types_in(sequence):
        return ""
    return "; ".join(part.description() for part in walk(sequence) if type(part) is ContinuousMix)


def has_endless_runs(sequence: Any) -> bool:
    """Whether it has a continuous mix of batches or windows of something that is fetched."""
    return any(type(part) is ContinuousMix and has_fetched_runs(part) for part in walk(sequence))


def is_thinned(sequence: object) -> bool:
    """Whether an epoch of one of its mixes takes only a part of some source."""
    shares = mixed_counts(sequence)
    for part in walk(sequence):
        if type(part) is ContinuousMix:
            shares += zip(part.counts(len(part)), map(len, part.sequence.sources), strict=True)
    return any(0 < count < size for count, size in shares)


def final_stage(sequence: Any) -> Any:
    """The last stage that decides which item comes where."""
    match structure_of(sequence := unwrapped(sequence)):
        case Forwarded([inner]) | Mapped([inner]):
            return final_stage(inner)
    return sequence


def with_edits(sequence: Any, edits: Sequence[Any]) -> Any:
    """A chain whose `final_stage`, which is a continuous mix, follows these `Edits`."""
    if isinstance(sequence, ContinuousMix):
        return sequence.edited(Edits(*edits))
    return with_sources(sequence, [with_edits(each, edits) for each in sources_of(sequence)])


def source_counts(sequence: Any, stop: int) -> list[int] | dict[Hashable, int]:
    """How many of a mix's first `stop` items are from each source, by name if they have names."""
    if not isinstance(stage := final_stage(sequence), Mix | ContinuousMix):
        raise TypeError(
            f"This pipeline ends in {label_of(stage)}. Call source_counts() on a mix, or on a map "
            "of one."
        )
    counts = stage.counts(stop)
    return dict(zip(stage.names, counts, strict=True)) if stage.names else counts


def mixed_counts(sequence: Any) -> list[tuple[int, int]]:
    """For each source of each mix, how many items an epoch takes of it, and how many it has."""
    return [share for part in walk(sequence) if isinstance(part, Mix) for share in part.shares()]


def shuffling_seeds(sequence: Any) -> list[int]:
    """The seeds of a chain's shuffles, and of its mixes that are not continuous."""
    return [part.seed for part in walk(sequence) if isinstance(part, Shuffle | Mix)]
