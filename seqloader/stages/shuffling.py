"""The shuffle, and the base of the stages that have another order in each epoch."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from seqloader.base.stored import Field, fields, stored_as
from seqloader.orders.lanes import LANES, Blocks, in_lanes
from seqloader.orders.order import Order, order_field
from seqloader.orders.seeded import shuffled
from seqloader.samplers.blocks import blocks_of, check_room
from seqloader.stages.base import Movement, Reordering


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
class Shuffle(PerEpoch):
    """All the items, in an order that depends on the seed and the epoch.

    Over shards it follows their blocks, so that each is fetched once.
    """

    movement = Movement.SHUFFLES
    _blocks: Blocks | None = None
    _stored = fields("seed", "is_shuffled_in_lanes", blocks=Field.of_tuple("_blocks", Blocks))

    def __init__(self, sequence: Any, seed: int) -> None:
        self.seed = seed
        if (blocks := blocks_of(sequence)) is not None:
            check_room(sequence)
            self._blocks, self.is_shuffled_in_lanes = blocks, True
        super().__init__(sequence, len(sequence), f"shuffle(seed={seed})")

    def parameters(self) -> Sequence[Any]:
        return self.seed, *super().parameters()

    def _order(self, epoch: int) -> Order:
        if self._blocks is not None:
            return Order(partial(in_lanes, self._blocks, LANES, self.seed, epoch))
        return Order(partial(shuffled, len(self), self.seed, epoch))
