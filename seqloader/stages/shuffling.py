"""The shuffle, and the base of the stages that have another order in each epoch."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from seqloader.base.stored import Field, fields, stored_as
from seqloader.orders.lanes import (
    Blocks,
    Chained,
    Serial,
    in_lanes,
    lanes_for,
    restored_blocks,
    stored_blocks,
)
from seqloader.orders.order import Order, order_field
from seqloader.orders.seeded import shuffled
from seqloader.reading.composites import sources_of, with_sources
from seqloader.samplers.blocks import (
    Runs,
    blocks_of,
    check_room,
    has_fetched_runs,
    warn_of_blind_shuffle,
)
from seqloader.stages.base import Movement, Reordering


class FollowsBlocks(Reordering, ABC):
    """A stage that shuffles its sources by their blocks, if they have any."""

    item_bytes = 0  # the most, among sources whose blocks are `Chained`
    is_serial = False  # whether those of any source are `Serial`
    _stored = fields("is_shuffled_in_lanes", "item_bytes", "is_serial")

    @abstractmethod
    def arrange(self) -> None:
        """Find the blocks of its sources, and take the order of the first epoch."""

    def _note_lanes(self, blocks: Sequence[Blocks | None]) -> None:
        if any(blocks) or self.is_shuffled_in_lanes:  # or its pickle has no need of these
            self.is_shuffled_in_lanes = any(blocks)
            self.is_serial = Serial in map(type, blocks)
            sizes = (its.item_bytes for its in blocks if isinstance(its, Chained))
            self.item_bytes = max(sizes, default=0)


def blind_to_runs(sequence: Any) -> Any:
    """The chain as it was before shuffles saw the blocks under batches, for the states of then."""
    if not has_fetched_runs(sequence):
        return sequence
    rebuilt = with_sources(sequence, list(map(blind_to_runs, sources_of(sequence))))
    if isinstance(rebuilt, Runs):
        (rebuilt := copy.copy(rebuilt)).shows_blocks = False
    elif isinstance(rebuilt, FollowsBlocks):
        rebuilt.arrange()  # it is a copy, as it has other sources
    return rebuilt


class PerEpoch(Reordering):
    """A reordering for each epoch, worked out at the first read so that building it is free.

    It is not one of seqtools' gathers, because `seqtools.gather` would copy its indices and so
    freeze them at one epoch.
    """

    _stored = fields("label", length="_length", indices=order_field("indexes"))

    def __init__(self, sequence: Any, length: int, label: str) -> None:
        self.sequence = sequence
        self.label = label
        self._length = length
        self.indexes = self._order(0)

    def __len__(self) -> int:
        return self._length

    def parameters(self) -> Sequence[Any]:
        return self.label, self._length, self.indexes

    def for_epoch(self, epoch: int) -> Self:
        clone = copy.copy(self)
        clone.indexes = self._order(epoch)
        return clone

    @abstractmethod
    def _order(self, epoch: int) -> Order: ...


@stored_as("Shuffle")
class Shuffle(PerEpoch, FollowsBlocks):
    """All the items, in an order that depends on the seed and the epoch.

    Over shards it follows their blocks, so that each is fetched once.
    """

    movement = Movement.SHUFFLES
    _blocks: Blocks | None = None
    _stored = fields("seed", blocks=Field("_blocks", stored_blocks, restored_blocks))

    def __init__(self, sequence: Any, seed: int) -> None:
        self.seed = seed
        super().__init__(sequence, len(sequence), f"shuffle(seed={seed})")
        self.arrange()

    def arrange(self) -> None:
        if blocks := blocks_of(self.sequence):
            check_room(self.sequence)
        else:
            warn_of_blind_shuffle(self.sequence)
        if blocks or self._blocks:
            self._blocks = blocks
        self._note_lanes([blocks])
        self.indexes = self._order(0)

    def parameters(self) -> Sequence[Any]:
        return self.seed, *super().parameters()

    def _order(self, epoch: int) -> Order:
        if self._blocks is not None:
            lanes = lanes_for(1, self._blocks)
            return Order(partial(in_lanes, self._blocks, lanes, self.seed, epoch))
        return Order(partial(shuffled, len(self), self.seed, epoch))
