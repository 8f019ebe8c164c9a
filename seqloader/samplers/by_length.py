"""Samplers that put sequences of similar length together, so that little of a batch is padding."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from seqloader.arguments import integer
from seqloader.compat.tags import stored_as
from seqloader.reports import type_name
from seqloader.samplers.computed import Integers
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.ranks import RankedSampler
from seqloader.samplers.seeded import permutation
from seqloader.seeding import SeedStream

Key = Callable[[Any], int]

# How many batches' worth are sorted together. More would pad less, and mix less.
_POOL_BATCHES = 100


class ByLength(EpochSampler):
    """The base of the samplers that go by each sample's length."""

    def _set_lengths(self, lengths: Integers) -> None:
        # `_shortfalls`, a name that pickles fix, is how much shorter each is than the longest.
        # Its dtype is small, so that numpy sorts it by radix.
        longest = lengths.max(initial=0)
        self._shortfalls: NDArray[Any] = (longest - lengths).astype(np.min_scalar_type(longest))
        self._checksum = zlib.crc32(lengths.astype("<i8", copy=False).data)  # for a loader's state


@stored_as("SortSampler")
class SortSampler(ByLength):
    """The longest sample first, in the same order every time. It suits evaluation.

    >>> list(SortSampler([2, 9, 4])), list(SortSampler(["ab", "c", "def"], key=len))
    ([1, 2, 0], [2, 0, 1])

    Args:
        lengths: each sample's length. With `key`, the samples themselves.
        key: gives a sample's length. It is called on every sample now, once.
    """

    def __init__(self, lengths: Any, *, key: Key | None = None) -> None:
        super().__init__(seed=0)
        self._set_lengths(_as_lengths(lengths, key))

    def __len__(self) -> int:
        return len(self._shortfalls)

    def _order(self, epoch: int) -> Integers:
        return self._shortfalls.argsort(kind="stable")


# Being a DistributedSampler keeps Lightning from sharding it a second time.
@stored_as("SortishSampler")
class SortishSampler(ByLength, RankedSampler, DistributedSampler[int]):  # type: ignore[override]
    """A random order in which each run of `batch_size` samples has similar lengths.

    The longest batch comes first, so that memory runs out at once if it will. The short one comes
    last, so that the others stay aligned. Ranks get different batches, and equally many.

    >>> list(SortishSampler([1, 9, 2, 8], batch_size=2))
    [1, 3, 2, 0]

    Args:
        lengths: each sample's length. With `key`, the samples themselves.
        batch_size: the same as the loader's.
        key: gives a sample's length. It is called on every sample now, once.
        num_replicas: how many ranks share the data. By default, those of `torch.distributed`.
        rank: which of them this is.
    """

    def __init__(
        self,
        lengths: Any,
        batch_size: int,
        *,
        seed: int = 0,
        key: Key | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        RankedSampler.__init__(self, seed, num_replicas, rank)
        self.batch_size = integer("batch_size", batch_size, 1)
        self._set_lengths(_as_lengths(lengths, key))

    def __len__(self) -> int:
        steps, rest = divmod(len(self._shortfalls), self.batch_size * self.num_replicas)
        return steps * self.batch_size + len(self._share_of_last_step(rest))

    def _order(self, epoch: int) -> Integers:
        ranks, rank = self._size_and_rank()
        step = self.batch_size * ranks
        order = permutation(len(self._shortfalls), SeedStream.LENGTHS, self.seed, epoch, 0)
        last_pool = self._sort_pools(order, self.batch_size * max(_POOL_BATCHES, ranks))
        # The last step takes a random stretch of the last pool, other than its longest sample.
        rest = len(order) % step
        places = permutation(len(last_pool) - rest, SeedStream.LENGTHS, self.seed, epoch, 1)
        stop = len(order) - (places[0] if len(places) else 0)
        batches = np.delete(order, np.s_[stop - rest : stop]).reshape(-1, self.batch_size)
        batch_order = permutation(len(batches), SeedStream.LENGTHS, self.seed, epoch, 2)
        if len(batch_order):
            longest = self._shortfalls[batches[batch_order, 0]].argmin()
            batch_order[[0, longest]] = batch_order[[longest, 0]]
        last_step = order[stop - rest : stop][self._share_of_last_step(rest)]
        return np.concatenate([batches[batch_order[rank::ranks]].ravel(), last_step])

    def _sort_pools(self, order: Integers, size: int) -> Integers:
        """Sort each pool of `size` in place, and return the last, which includes the remainder."""
        last = max(0, len(order) // size - 1) * size
        for pools in (order[:last].reshape(-1, size), order[None, last:]):
            by_length = self._shortfalls[pools].argsort(kind="stable")
            pools[...] = np.take_along_axis(pools, by_length, axis=1)
        return order[last:]

    def _share_of_last_step(self, rest: int) -> Integers:
        ranks, rank = self._size_and_rank()
        most = -(-rest // ranks)
        # Samples are repeated only if some rank would take one step more, with drop_last or not.
        total = most * ranks if most in (1, self.batch_size) else rest
        return np.arange(rank, total, ranks) % max(1, rest)


@stored_as("TokenBatchSampler")
class TokenBatchSampler(ByLength, RankedSampler):
    """A batch sampler that fills each batch, padding included, up to `max_tokens`.

    The longest batch comes first, and the others in a random order. Ranks get different batches,
    and equally many.

    >>> list(TokenBatchSampler([2, 6, 3, 1], max_tokens=9))
    [[1], [2, 0, 3]]

    Args:
        lengths: each sample's length. With `key`, the samples themselves.
        max_tokens: the most that a batch's size times its longest length may be.
        key: gives a sample's length. It is called on every sample now, once.
        multiple_of: the same as `PadCollate`'s, so that its padding counts too.
        num_replicas: how many ranks share the data. By default, those of `torch.distributed`.
        rank: which of them this is.
    """

    def __init__(
        self,
        lengths: Any,
        max_tokens: int,
        *,
        seed: int = 0,
        key: Key | None = None,
        multiple_of: int = 1,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        super().__init__(seed, num_replicas, rank)
        self.max_tokens = integer("max_tokens", max_tokens, 1)
        given = _as_lengths(lengths, key)
        self.multiple_of = integer("multiple_of", multiple_of, 1)
        padded = -(-given // multiple_of) * multiple_of
        if len(too_long := np.flatnonzero(padded > max_tokens)):
            first = too_long[0]
            raise ValueError(
                f"Sample {first} has a {'padded ' * (multiple_of > 1)}length of {padded[first]}, "
                f"which is over max_tokens={max_tokens}. Raise max_tokens to {padded.max()}, or "
                f"shorten or leave out such samples ({len(too_long)} in all)."
            )
        self._set_lengths(padded)
        # They depend on the lengths alone, so every epoch has the same number of batches.
        self._starts = _batch_starts(np.maximum(padded, 1), self.max_tokens)

    def __len__(self) -> int:
        return -(-len(self._starts) // self.num_replicas)

    def __iter__(self) -> Iterator[list[int]]:
        order = np.asarray(self._begin_epoch())
        bounds = self._bounds()
        batch_order = permutation(len(bounds) - 1, SeedStream.LENGTHS, self.seed, self.epoch - 1, 2)
        batch_order = np.concatenate([batch_order[batch_order == 0], batch_order[batch_order != 0]])
        # Batches come round again only if there are too few samples to give each rank its own.
        ours = np.resize(batch_order, len(self) * self.num_replicas)[self.rank :: self.num_replicas]
        for start, stop in zip(bounds[ours].tolist(), bounds[ours + 1].tolist(), strict=True):
            yield order[start:stop].tolist()

    def _order(self, epoch: int) -> Integers:
        order = permutation(len(self._shortfalls), SeedStream.LENGTHS, self.seed, epoch, 0)
        return order[self._shortfalls[order].argsort(kind="stable")]

    def _bounds(self) -> Integers:
        """The batches' edges, once the largest are halved to make their number suit the ranks."""
        bounds = np.append(self._starts, len(self._shortfalls))
        for _ in range(-len(self._starts) % self.num_replicas):
            sizes = np.diff(bounds)
            if sizes[largest := sizes.argmax()] > 1:
                bounds = np.insert(bounds, largest + 1, bounds[largest] + sizes[largest] // 2)
        return bounds


def checksum_of_lengths(sampler: ByLength) -> int:
    return sampler._checksum


def _as_lengths(given: Any, key: Key | None) -> Integers:
    if key is not None:
        given = [key(given[index]) for index in range(len(given))]
    advice = "Pass one integer for each sample, or the dataset and a function of a sample as key=."
    try:
        lengths = np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)
    except ValueError:  # sequences, rather than their lengths
        lengths = np.asarray(None)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iuf":
        raise ValueError(f"lengths is a {type_name(given)} that is not of integers. {advice}")
    is_whole = np.isfinite(lengths) & (lengths >= 0) & (lengths == np.round(lengths))
    if not is_whole.all():
        bad = is_whole.argmin()
        raise ValueError(f"lengths has {lengths[bad]} for sample {bad}. {advice}")
    return lengths.astype(np.int64)


def _batch_starts(lengths: Integers, max_tokens: int) -> Integers:
    """Where each batch begins, when the samples are sorted longest first."""
    distinct, counts = np.unique(lengths, return_counts=True)
    starts, position = [np.empty(0, np.int64)], 0
    for length, end in zip(distinct[::-1].tolist(), counts[::-1].cumsum().tolist(), strict=True):
        if position < end:
            starts.append(np.arange(position, end, max_tokens // length))
            position = int(starts[-1][-1]) + max_tokens // length
    return np.concatenate(starts)
