"""What our samplers share: an order that is a function of the seed and the epoch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Sampler

from seqloader.base.arguments import integer
from seqloader.base.stored import Stored, fields
from seqloader.orders.order import BLOCK, Indices, Order


class EpochSampler(Stored, Sampler[Any], ABC):
    """The base of our samplers. Each pass is the next epoch, unless `set_epoch` says otherwise."""

    _stored = fields(times_set="_times_set")

    def __init__(self, seed: int) -> None:
        self.seed = integer("seed", seed, 0)
        self.epoch = 0  # that of the next pass
        self._times_set = 0  # which tells a loader that someone else is setting the epoch

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass this epoch's order."""
        self.epoch = integer("epoch", epoch, 0)
        self._times_set += 1

    def __iter__(self) -> Iterator[Any]:
        # As a generator, it is not advanced by the `iter()` that torch's loader calls and discards.
        order = Order.of(self.begin_epoch())
        for start in range(0, len(order), BLOCK):
            yield from order.block(start, start + BLOCK).tolist()

    def begin_epoch(self, start: int = 0) -> Indices:
        """The order of its next pass from `start` on, which moves it to the epoch after."""
        self.move_on()
        return self._rest_of_order(self.epoch - 1, start)

    def peek_order(self, epoch: int | None = None) -> Indices:
        """The order of an epoch, by default that of its next pass. It stays as it is."""
        return self._order(self.epoch if epoch is None else epoch)

    def move_on(self) -> None:
        """Go to the next epoch, as a pass does."""
        self.epoch += 1

    def _rest_of_order(self, epoch: int, start: int) -> Indices:
        """What is left of an epoch's order after `start` samples."""
        return self._order(epoch)[start:]

    @abstractmethod
    def _order(self, epoch: int) -> Indices: ...
