"""What our samplers share: an order that is a function of the seed and the epoch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Sampler

from seqloader.arguments import integer
from seqloader.samplers.computed import BLOCK, Indices
from seqloader.samplers.orders import Order


class EpochSampler(Sampler[Any], ABC):
    """Each pass is the next epoch, unless `set_epoch` says otherwise."""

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
        order = Order.of(self._begin_epoch())
        for start in range(0, len(order), BLOCK):
            yield from order.block(start, start + BLOCK).tolist()

    def _begin_epoch(self) -> Indices:
        self.epoch += 1
        return self._order(self.epoch - 1)

    @abstractmethod
    def _order(self, epoch: int) -> Indices: ...


def is_ordinary(sampler: Any) -> bool:
    """Whether it is one of ours, and no subclass has changed what it yields."""
    return isinstance(sampler, EpochSampler) and type(sampler).__iter__ is EpochSampler.__iter__
