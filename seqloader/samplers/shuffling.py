"""The samplers that a loader shuffles by: all of the order, or one rank's shard of it."""

from collections.abc import Iterator, Sized
from functools import partial
from typing import Any, Literal

import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from seqloader.base.generators import draw_seed
from seqloader.compat.tags import stored_as
from seqloader.orders.computed import ComputedIndices, Indices, Integers, pick
from seqloader.samplers.blocks import fetched_sources
from seqloader.samplers.epochs import EpochSampler, peek_order
from seqloader.samplers.lanes import check_room, shuffle_of
from seqloader.samplers.phases import has_schedule, shuffle_in_phases
from seqloader.samplers.ranks import RankedSampler


@stored_as("shuffle=True")
class SeededRandomSampler(EpochSampler, RandomSampler):
    """The sampler for `shuffle=True` with a seed. Frameworks detect the shuffle by its base."""

    def __init__(self, data_source: Sized, seed: int) -> None:
        RandomSampler.__init__(self, data_source)
        EpochSampler.__init__(self, seed)
        check_room(data_source)

    def _order(self, epoch: int) -> Indices:
        return shuffle_in_phases(self.data_source, self.seed, epoch)


@stored_as("BlockRandomSampler")
class BlockRandomSampler(RandomSampler):
    """The sampler for `shuffle=True` with no seed, over a dataset in blocks or in phases."""

    keeps_phases = True  # unless it replays the order of a state that was saved without them

    def __init__(self, data_source: Sized, generator: torch.Generator | None = None) -> None:
        super().__init__(data_source, generator=generator)
        check_room(data_source)

    def __iter__(self) -> Iterator[int]:
        yield from map(int, self.draw())

    def draw(self) -> Indices:
        shuffle = shuffle_in_phases if self.keeps_phases else shuffle_of
        return shuffle(self.data_source, draw_seed(self.generator), 0)


@stored_as("shuffle=False")
class SeededSequentialSampler(EpochSampler, SequentialSampler):
    """The sampler for `shuffle=False` with a seed. It gives frameworks a `set_epoch` to call."""

    def __init__(self, data_source: Sized, seed: int) -> None:
        SequentialSampler.__init__(self, data_source)
        EpochSampler.__init__(self, seed)

    def _order(self, epoch: int) -> Indices:
        return range(len(self))


def seeded_sampler(dataset: Any, shuffle: bool | None, sampler: Any, seed: int) -> Any:
    """Our sampler for a plain shuffled or sequential order, or None for any other order."""
    if sampler is None:
        return (SeededRandomSampler if shuffle else SeededSequentialSampler)(dataset, seed)
    if type(sampler) is SequentialSampler and not shuffle:
        return SeededSequentialSampler(sampler.data_source, seed)
    if shuffle or not _is_plain_shuffle(sampler) or sampler.generator:
        return None
    return SeededRandomSampler(sampler.data_source, seed)


def block_sampler(dataset: Any, shuffle: bool | None, sampler: Any, generator: Any) -> Any:
    """Our sampler for a plain shuffle of a dataset in blocks or in phases, or else None."""
    if sampler is not None:
        if shuffle or not _is_plain_shuffle(sampler):
            return None
        dataset, shuffle, generator = sampler.data_source, True, sampler.generator
    return BlockRandomSampler(dataset, generator) if shuffle and _needs_ours(dataset) else None


def _needs_ours(dataset: Sized | None) -> bool:
    """Whether torch's shuffle would fetch its blocks again and again, or blend its phases."""
    return bool(fetched_sources(dataset)) or has_schedule(dataset)


def _is_plain_shuffle(sampler: Any) -> bool:
    is_random = type(sampler) in (RandomSampler, BlockRandomSampler)
    return is_random and not sampler.replacement and len(sampler) == len(sampler.data_source)


def unseeded_sampler(sampler: Any) -> Any:
    """torch's sampler in place of one from `seeded_sampler`, which follows one loader's epochs."""
    stock = {SeededRandomSampler: RandomSampler, SeededSequentialSampler: SequentialSampler}
    return stock[type(sampler)](sampler.data_source) if type(sampler) in stock else sampler


@stored_as("ShardSampler")
class ShardSampler(RankedSampler, DistributedSampler[int]):  # type: ignore[override]
    """A `DistributedSampler` whose epoch can be resumed on another number of ranks.

    Each pass is the next epoch. Rank r takes positions r, r + `num_replicas`, … of one order. Over
    `open_shards`, that order gives each rank blocks of its own to fetch. It keeps the phases of a
    mix's schedule in order.

    >>> [list(ShardSampler("abcde", 2, rank, shuffle=False, tail="exact")) for rank in (0, 1)]
    [[0, 2, 4], [1, 3]]

    Args:
        num_replicas: how many ranks share the data. By default, those of `torch.distributed`.
        rank: which of them this is.
        seed: it must be the same on every rank.
        drop_last: `DistributedSampler`'s name for `tail="drop"`.
        tail: what to do if the ranks' shares would differ by one. `"pad"` repeats the first
            samples of the order, and `"drop"` leaves out the last. `"exact"` does neither, which
            suits evaluation, but gives some ranks fewer steps.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        tail: Literal["pad", "drop", "exact"] = "pad",
    ) -> None:
        RankedSampler.__init__(self, seed, num_replicas, rank)
        if not isinstance(dataset, Sized):
            raise TypeError(f"dataset must have a length, and a {type(dataset).__name__} has none")
        if tail not in ("pad", "drop", "exact"):
            raise ValueError(f'tail must be "pad", "drop" or "exact", not {tail!r}')
        if drop_last and tail == "exact":
            raise ValueError('drop_last=True means tail="drop". Leave it out for tail="exact".')
        self.dataset = dataset  # type: ignore[assignment]
        self.shuffle = shuffle
        self.tail = "drop" if drop_last else tail
        if shuffle:
            check_room(dataset, num_replicas or 1)

    def __len__(self) -> int:
        return len(self._positions(0))

    @property
    def drop_last(self) -> bool:  # type: ignore[override]
        return self.tail == "drop"

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return self._positions(0).stop

    def _order(self, epoch: int) -> Indices:
        return self._rest_of_order(epoch, 0)

    def _rest_of_order(self, epoch: int, start: int) -> Indices:
        """This rank's share of what is left once all ranks together have had `start` samples."""
        length = len(self.dataset)  # type: ignore[arg-type]
        order: Indices = range(length)
        if self.shuffle:
            check_room(self.dataset, self.num_replicas)
            order = shuffle_in_phases(self.dataset, self.seed, epoch, self.num_replicas)  # type: ignore[arg-type]
        return pick(order, ComputedIndices(partial(_wrap_around, length), self._positions(start)))

    def _positions(self, start: int) -> range:
        ranks, rank = self._size_and_rank()
        left = max(0, len(self.dataset) - start)  # type: ignore[arg-type]
        tail = {"pad": -left % ranks, "drop": -(left % ranks), "exact": 0}[self.tail]
        return range(start + rank, start + left + tail, ranks)


def shuffled_data(sampler: Any) -> Any:
    """The dataset of a sampler that shuffles by `shuffle_in_phases`, or else None."""
    if type(sampler) in (SeededRandomSampler, BlockRandomSampler):
        return sampler.data_source
    if isinstance(sampler, ShardSampler) or type(sampler) is DistributedSampler:
        return sampler.dataset if sampler.shuffle else None
    return None


def order_in_blocks(sampler: DistributedSampler[int]) -> Indices | None:
    """What a loader reads in place of the order of torch's sampler, which Lightning puts in."""
    if not _needs_ours(data := shuffled_data(sampler)):
        return None
    ranks = sampler.num_replicas, sampler.rank
    return peek_order(
        ShardSampler(data, *ranks, True, sampler.seed, sampler.drop_last), sampler.epoch
    )


@stored_as("wrap_around")
def _wrap_around(length: int, positions: Integers) -> Integers:
    return positions % max(1, length)
