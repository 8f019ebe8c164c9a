"""The samplers that shuffle: the whole dataset, one rank's share of it, or its chunks.

`ShardSampler` and `ChunkSampler` are public. The others are what a loader puts in place of torch's
own, when it has a seed, or when torch's shuffle would fetch shards again and again or blend the
phases of a mix. They subclass torch's samplers, since frameworks decide by `isinstance` whether a
loader shuffles and whether it is shared out already.
"""

from collections.abc import Iterator, Sized
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from seqloader.base.arguments import integer
from seqloader.base.generators import draw_seed
from seqloader.base.seeding import SeedStream
from seqloader.base.stored import stored_as
from seqloader.orders.lanes import dealt_in_lanes
from seqloader.orders.order import BLOCK, ComputedIndices, Indices, Integers, pick, spans
from seqloader.orders.seeded import permutation
from seqloader.samplers.blocks import check_room, fetched_sources, shuffle_of
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.phases import has_schedule, shuffle_in_phases, would_lose_schedule
from seqloader.samplers.ranks import RankedSampler


class Dealt:
    """A shuffle that can be told how Accelerate deals out its batches to the ranks.

    It then orders a fetched dataset so that each rank's batches lie in blocks of its own.
    """

    _dealt_to = (1, 1)  # the number of those ranks, and the size of each one's batch


@stored_as("shuffle=True")
class SeededRandomSampler(Dealt, EpochSampler, RandomSampler):
    """The sampler for `shuffle=True` with a seed. Frameworks detect the shuffle by its base."""

    def __init__(self, data_source: Sized, seed: int) -> None:
        RandomSampler.__init__(self, data_source)
        EpochSampler.__init__(self, seed)
        check_room(data_source)

    def _order(self, epoch: int) -> Indices:
        order = shuffle_in_phases(self.data_source, self.seed, epoch, self._dealt_to[0])
        return dealt_in_lanes(order, *self._dealt_to)


@stored_as("BlockRandomSampler")
class BlockRandomSampler(Dealt, RandomSampler):
    """The sampler for `shuffle=True` with no seed, over a dataset in blocks or in phases."""

    keeps_phases = True  # unless it replays the order of a state that was saved without them

    def __init__(self, data_source: Sized, generator: torch.Generator | None = None) -> None:
        super().__init__(data_source, generator=generator)
        check_room(data_source)

    def __iter__(self) -> Iterator[int]:
        yield from map(int, self.draw())

    def draw(self) -> Indices:
        shuffle = shuffle_in_phases if self.keeps_phases else shuffle_of
        order = shuffle(self.data_source, draw_seed(self.generator), 0, self._dealt_to[0])
        return dealt_in_lanes(order, *self._dealt_to)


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
class ShardSampler(Dealt, RankedSampler, DistributedSampler[int]):  # type: ignore[override]
    """A `DistributedSampler` whose epoch can be resumed on another number of ranks.

    It gives each rank its share of any dataset, and unlike `open_shards` has nothing to do with
    files. Each pass is the next epoch. Rank r takes positions r, r + `num_replicas`, … of one
    order. If the dataset is fetched in blocks, that order gives each rank blocks of its own. It
    keeps the phases of a mix's schedule in order.

    >>> [list(ShardSampler("abcde", 2, rank, shuffle=False, tail="exact")) for rank in (0, 1)]
    [[0, 2, 4], [1, 3]]

    Args:
        num_replicas: how many ranks each get a share. By default, those of `torch.distributed`.
        rank: which of them this is.
        seed: it must be the same on every rank.
        drop_last: `DistributedSampler`'s name for `tail="drop"`.
        tail: what to do if the ranks' shares would differ by one. `"pad"` repeats the first
            samples of the order, or the last of a schedule, and `"drop"` leaves out the last.
            `"exact"` does neither, which suits evaluation, but gives some ranks fewer steps.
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
            ranks = self.num_replicas * self._dealt_to[0]
            order = shuffle_in_phases(self.dataset, self.seed, epoch, ranks)  # type: ignore[arg-type]
            order = dealt_in_lanes(order, *self._dealt_to)
        positions = self._positions(start)
        pad = turn_back if positions.stop > length and has_schedule(self.dataset) else _wrap_around
        return pick(order, ComputedIndices(partial(pad, length), positions))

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
    ours = ShardSampler(data, *ranks, True, sampler.seed, sampler.drop_last)
    return ours.peek_order(sampler.epoch)


@stored_as("wrap_around")
def _wrap_around(length: int, positions: Integers) -> Integers:
    return positions % max(1, length)


@stored_as("turn_back")
def turn_back(length: int, positions: Integers) -> Integers:
    """Pad with an order's last samples, as the first ones of a schedule are of another phase."""
    return np.where(positions < length, positions, ~positions % max(1, length))


@stored_as("ChunkSampler")
class ChunkSampler(EpochSampler):
    """Shuffles chunks of consecutive samples, and within each chunk its runs.

    >>> list(ChunkSampler(range(8), chunk_size=4, run_length=2))
    [4, 5, 6, 7, 2, 3, 0, 1]

    Args:
        data: the dataset, or anything of its length.
        chunk_size: how many samples a chunk has. One chunk should fit in memory easily.
        run_length: how many consecutive samples stay together and in order.
    """

    def __init__(self, data: Sized, chunk_size: int, run_length: int = 1, *, seed: int = 0) -> None:
        super().__init__(seed)
        if not isinstance(data, Sized):
            raise TypeError(f"data must be a dataset with a length, not {data!r}")
        if has_schedule(data):
            raise would_lose_schedule("A ChunkSampler", "Use shuffle=True or ShardSampler.")
        self.data = data
        self.chunk_size = integer("chunk_size", chunk_size, 1)
        self.run_length = integer("run_length", run_length, 1)

    def __len__(self) -> int:
        return len(self.data)

    def _order(self, epoch: int) -> Indices:
        if not (length := len(self)):
            return np.empty(0, np.int64)
        size = min(self.chunk_size, length)
        run_length = min(self.run_length, size)
        chunks, per_chunk = -(-length // size), -(-size // run_length)
        missing = chunks * size - length  # from the last chunk
        count = (chunks - 1) * per_chunk + -(-(size - missing) // run_length)
        runs = _by_rank(permutation(count, SeedStream.CHUNKS, self.seed, epoch, 1), per_chunk)
        chunk_ranks = permutation(chunks, SeedStream.CHUNKS, self.seed, epoch, 0)
        chunk_ranks = chunk_ranks.astype(np.min_scalar_type(chunks))
        # It is filled a block at a time, as each temporary would be as large as the order.
        order, done, step = np.empty(length, np.int64), 0, max(1, BLOCK // run_length)
        for first in range(0, count, step):
            chunk_starts = np.arange(first, min(first + step, count)) // per_chunk * size
            starts = chunk_starts + runs[first : first + step].astype(np.int64) * run_length
            ends = np.minimum(starts + run_length, np.minimum(chunk_starts + size, length))
            indices = spans(starts, ends - starts)
            chunk, place = np.divmod(done + np.arange(len(indices)), size)
            ranks = chunk_ranks[chunk].astype(np.int64)
            order[ranks * size + place - missing * (ranks > chunk_ranks[-1])] = indices
            done += len(indices)
        return order


def _by_rank(ranks: Integers, size: int) -> NDArray[Any]:
    """The `argsort` of each group of `size` ranks. It overwrites them, to need no second array."""
    for first in range(0, len(ranks), BLOCK):
        block = ranks[first : first + BLOCK]
        block[:] = block * size + np.arange(first, first + len(block)) % size
    whole = len(ranks) - len(ranks) % size
    ranks[:whole].reshape(-1, size).sort()
    ranks[whole:].sort()
    ranks %= size
    return ranks.astype(np.min_scalar_type(size))
