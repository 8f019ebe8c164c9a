"""A shuffle that keeps reads close together on disk."""

from collections.abc import Sized

import numpy as np

from seqloader.arguments import integer
from seqloader.compat.tags import stored_as
from seqloader.samplers.computed import Indices
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.orders import spans
from seqloader.samplers.seeded import permutation
from seqloader.seeding import SeedStream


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
        self.data = data
        self.chunk_size = integer("chunk_size", chunk_size, 1)
        self.run_length = integer("run_length", run_length, 1)

    def __len__(self) -> int:
        return len(self.data)

    def _order(self, epoch: int) -> Indices:
        length = len(self)
        size = min(self.chunk_size, max(1, length))
        chunk_starts = np.arange(0, length, size)
        starts = (chunk_starts[:, None] + np.arange(0, size, self.run_length)).ravel()
        starts = starts[starts < length]
        lengths = np.diff(starts, append=length)
        chunk_ranks = permutation(len(chunk_starts), SeedStream.CHUNKS, self.seed, epoch, 0)
        run_ranks = permutation(len(starts), SeedStream.CHUNKS, self.seed, epoch, 1)
        runs = np.argsort(chunk_ranks[starts // size] * len(starts) + run_ranks)
        return spans(starts[runs], lengths[runs])
