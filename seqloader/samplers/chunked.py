"""A shuffle that keeps reads close together on disk."""

from collections.abc import Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.base.arguments import integer
from seqloader.base.seeding import SeedStream
from seqloader.compat.tags import stored_as
from seqloader.orders.computed import BLOCK, Indices, Integers
from seqloader.orders.order import spans
from seqloader.orders.seeded import permutation
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.phases import has_schedule, would_lose_schedule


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
