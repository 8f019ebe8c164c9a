"""Samplers that put sequences of similar length together, so that little of a batch is padding.

`SortSampler` sorts outright, for evaluation. `SortishSampler` sorts within large random pools, and
`TokenBatchSampler` also varies the batch's size. Those two share out an epoch among the ranks by
whole batches, as single samples would undo the grouping. A loader tells them the blocks of a
dataset that has to be fetched, and they then sort within the pools of `orders.pools`.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from seqloader.base.arguments import check_sequence, integer
from seqloader.base.messages import type_name
from seqloader.base.seeding import SeedStream
from seqloader.base.stored import Field, derived, fields, stored_as
from seqloader.orders.lanes import Blocks, restored_blocks, stored_blocks
from seqloader.orders.order import Integers
from seqloader.orders.pools import batch_turns, by_group, in_pools, in_stretches, shuffled_within
from seqloader.orders.seeded import permutation
from seqloader.reading.fields import given_lengths, lengths_of
from seqloader.samplers.blocks import blocks_of
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.ranks import RankedSampler

# How many batches' worth are sorted together. More would pad less, and mix less.
_POOL_BATCHES = 100
Key = Callable[[Any], float] | str

# Durations are counted in whole parts of their unit: milliseconds, if they are in seconds.
PARTS_OF_A_UNIT = 1000
_ADVICE = (
    "Pass one number for each sample, or the dataset with key=, as a field's name or a function of "
    "a sample."
)


class ByLength(EpochSampler):
    """The base of the samplers that go by each sample's length."""

    _stored = fields(shortfalls="_shortfalls", checksum="_checksum")

    def _set_lengths(self, lengths: Integers) -> None:
        # `_shortfalls` is how much shorter each is than the longest.
        # Its dtype is small, so that numpy sorts it by radix.
        longest = lengths.max(initial=0)
        self._shortfalls: NDArray[Any] = (longest - lengths).astype(np.min_scalar_type(longest))
        self._checksum = zlib.crc32(lengths.astype("<i8", copy=False).data)  # for a loader's state


class Pooling(ByLength):
    """The base of the two that keep to the blocks of a dataset that is fetched."""

    _blocks: Blocks | None = None
    _ignores_blocks = False  # while it ends an epoch that an earlier release began
    _stored = fields(blocks=Field("_blocks", stored_blocks, restored_blocks))
    _derived = derived("_ignores_blocks", "_plans")

    def _follow(self, dataset: Any) -> None:
        """Keep to the blocks of this dataset from now on, if it has any."""
        for name in ("_blocks", "_plans"):
            vars(self).pop(name, None)
        blocks = blocks_of(dataset, is_frozen=True)  # a loader holds its shuffles still for us
        if blocks and not blocks.is_shuffled and 0 < len(self._shortfalls) == blocks.counts.sum():
            self._blocks = blocks

    @property
    def _blocks_now(self) -> Blocks | None:
        return None if self._ignores_blocks else self._blocks


@stored_as("SortSampler")
class SortSampler(ByLength):
    """The longest sample first, in the same order every time. It suits evaluation.

    For training use `SortishSampler`, which also shuffles. This one sorts all of the samples, even
    those of remote shards, whose block cache should then have room for all of them.

    >>> list(SortSampler([2, 9, 4])), list(SortSampler(["ab", "c", "def"], key=len))
    ([1, 2, 0], [2, 0, 1])

    Args:
        lengths: each sample's length or duration. With `key`, the samples themselves.
        key: the name of a field that is a sample's length, or whose `len()` is. Or a function that
            gives it, which is called on every sample now, once.
    """

    def __init__(self, lengths: Any, *, key: Key | None = None) -> None:
        super().__init__(seed=0)
        self._set_lengths(as_integers(checked_lengths(lengths, key)))

    def __len__(self) -> int:
        return len(self._shortfalls)

    def _order(self, epoch: int) -> Integers:
        return self._shortfalls.argsort(kind="stable")


# Being a DistributedSampler keeps frameworks from sharing it out again. So for the next one.
@stored_as("SortishSampler")
class SortishSampler(Pooling, RankedSampler, DistributedSampler[int]):  # type: ignore[override]
    """A random order in which each run of `batch_size` samples has similar lengths.

    It suits training: unlike `SortSampler`, it has another order in each epoch.
    The longest batch comes first, so that memory runs out at once if it will. The short one comes
    last, so that the others stay aligned. Ranks get different batches, and equally many.

    >>> list(SortishSampler([1, 9, 2, 8], batch_size=2))
    [1, 3, 2, 0]

    Args:
        lengths: each sample's length or duration. With `key`, the samples themselves.
        batch_size: the same as the loader's.
        key: the name of a field that is a sample's length, or whose `len()` is. Or a function that
            gives it, which is called on every sample now, once.
        num_replicas: how many ranks each get a share. By default, those of `torch.distributed`.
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
        self._set_lengths(as_integers(checked_lengths(lengths, key)))

    def __len__(self) -> int:
        steps, rest = divmod(len(self._shortfalls), self.batch_size * self.num_replicas)
        return steps * self.batch_size + len(self._share_of_last_step(rest))

    def _order(self, epoch: int) -> Integers:
        ranks, rank = self._size_and_rank()
        batches, rest = self._batches(epoch, ranks)
        last_step = rest[self._share_of_last_step(len(rest))]
        return np.concatenate([batches[rank::ranks].ravel(), last_step])

    def _order_of_all_ranks(self, epoch: int, ranks: int) -> Integers:
        """An epoch's samples, step by step, as that many ranks have them."""
        batches, rest = self._batches(epoch, ranks)
        return np.concatenate([batches.ravel(), rest])

    def _batches(self, epoch: int, ranks: int) -> tuple[Integers, Integers]:
        """The batches of all ranks in turn, and the samples of the last step, which is short."""
        if blocks := self._blocks_now:
            return self._batches_in_pools(blocks, epoch, ranks)
        order = permutation(len(self._shortfalls), SeedStream.LENGTHS, self.seed, epoch, 0)
        last_pool = self._sort_pools(order, self.batch_size * max(_POOL_BATCHES, ranks))
        # The last step takes a random stretch of the last pool, other than its longest sample.
        rest = len(order) % (self.batch_size * ranks)
        places = permutation(len(last_pool) - rest, SeedStream.LENGTHS, self.seed, epoch, 1)
        stop = len(order) - (places[0] if len(places) else 0)
        batches = np.delete(order, np.s_[stop - rest : stop]).reshape(-1, self.batch_size)
        batch_order = permutation(len(batches), SeedStream.LENGTHS, self.seed, epoch, 2)
        if len(batch_order):
            longest = self._shortfalls[batches[batch_order, 0]].argmin()
            batch_order[[0, longest]] = batch_order[[longest, 0]]
        return batches[batch_order], order[stop - rest : stop]

    def _batches_in_pools(
        self, blocks: Blocks, epoch: int, ranks: int
    ) -> tuple[Integers, Integers]:
        size, longest, draws = self.batch_size, int(self._shortfalls.argmin()), (self.seed, epoch)
        turns, pools = in_pools(blocks, ranks, longest, *draws)
        order = shuffled_within(turns, *draws, 0)
        order[[0, (order == longest).argmax()]] = longest, order[0]
        order, rest = np.split(order, [len(order) - len(order) % (size * ranks)])
        # A pool ends with a whole batch, and so may take a few samples of the next one's blocks.
        pools = pools[turns[order[::size]]]
        order = order[shuffled_within(pools.repeat(size), *draws, 1)]
        if len(order):
            order[[0, (order == longest).argmax()]] = longest, order[0]
        for start, stop in pairwise([0, *(np.bincount(pools).cumsum() * size).tolist()]):
            self._sort_pools(order[start:stop], size * _POOL_BATCHES)
        batches = order.reshape(-1, size)[batch_turns(pools, ranks, *draws, 2)]
        return batches, in_stretches(rest, ranks)

    def _sort_pools(self, order: Integers, size: int) -> Integers:
        """Sort each pool of `size` in place, and return the last, which includes the remainder."""
        last = max(0, len(order) // size - 1) * size
        for pools in (order[:last].reshape(-1, size), order[None, last:]):
            by_length = self._shortfalls[pools].argsort(kind="stable")
            pools[...] = np.take_along_axis(pools, by_length, axis=1)
        return order[last:]

    def _share_of_last_step(self, rest: int) -> Integers:
        ranks, rank = self._size_and_rank()
        return np.arange(rank, evened_out(rest, ranks, self.batch_size), ranks) % max(1, rest)


class _PoolPlan(NamedTuple):
    """A `TokenBatchSampler`'s pools. They never change, so that every epoch is as long."""

    pools: Integers  # of each sample
    starts: Integers  # of the batches, when the samples are sorted by pool and then by length


@stored_as("TokenBatchSampler")
class TokenBatchSampler(Pooling, RankedSampler, DistributedSampler[list[int]]):  # type: ignore[override]
    """A batch sampler that fills each batch, padding included, up to `max_tokens`.

    The longest batch comes first, and the others in a random order. Ranks get different batches,
    and equally many.

    >>> list(TokenBatchSampler([2, 6, 3, 1], max_tokens=9))
    [[1], [2, 0, 3]]

    Args:
        lengths: each sample's length or duration. With `key`, the samples themselves.
        max_tokens: the most that a batch's size times its longest length may be. For
            durations it is in their unit, such as seconds.
        key: the name of a field that is a sample's length, or whose `len()` is. Or a function that
            gives it, which is called on every sample now, once.
        multiple_of: the same as `PadCollate`'s, so that its padding counts too.
        tolerance: lengths that differ by up to this fraction may count as equal, so that their
            samples trade places between epochs. With 0.1, at most a tenth is added in padding.
        num_replicas: how many ranks each get a share. By default, those of `torch.distributed`.
        rank: which of them this is.
    """

    # An instance has these only with a tolerance, so that older pickles and fingerprints hold.
    tolerance: float = 0
    _longest: int | None = None
    _stored = fields(starts="_starts", longest="_longest")

    def __init__(
        self,
        lengths: Any,
        max_tokens: float,
        *,
        seed: int = 0,
        key: Key | None = None,
        multiple_of: int = 1,
        tolerance: float = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        RankedSampler.__init__(self, seed, num_replicas, rank)
        self.max_tokens = _amount("max_tokens", max_tokens)
        self.multiple_of = integer("multiple_of", multiple_of, 1)
        padded, budget = self._padded_and_budget(checked_lengths(lengths, key))
        if (tolerance := _amount("tolerance", tolerance)) and len(padded):
            self.tolerance, self._longest = tolerance, int(padded.argmax())
            padded = bucketed(padded, tolerance)
        self._set_lengths(padded)
        # They depend on the lengths alone, so every epoch has the same number of batches.
        self._starts = _batch_starts(np.maximum(padded, 1), budget)

    def __len__(self) -> int:
        ranks = self.num_replicas
        starts = self._plan(self._blocks, ranks).starts if self._blocks else self._starts
        return -(-len(starts) // ranks)

    def __iter__(self) -> Iterator[list[int]]:
        order = np.asarray(self.begin_epoch())
        bounds = self._spans(self.epoch - 1, self.num_replicas)
        # Batches come round again only if there are too few samples to give each rank its own.
        bounds = np.resize(bounds, (len(bounds) + -len(bounds) % self.num_replicas, 2))
        for start, stop in bounds[self.rank :: self.num_replicas].tolist():
            yield order[start:stop].tolist()

    def _order(self, epoch: int) -> Integers:
        return self._sorted(epoch, self.num_replicas)

    def _sorted(self, epoch: int, ranks: int) -> Integers:
        """The samples of each pool in turn, the longest first."""
        order = permutation(len(self._shortfalls), SeedStream.LENGTHS, self.seed, epoch, 0)
        if self._longest is not None:  # it shares its bucket, and must still be in the first batch
            order[[0, (order == self._longest).argmax()]] = self._longest, order[0]
        order = order[self._shortfalls[order].argsort(kind="stable")]
        blocks = self._blocks_now
        return by_group(order, self._plan(blocks, ranks).pools) if blocks else order

    def _plan(self, blocks: Blocks, ranks: int) -> _PoolPlan:
        plans: dict[int, _PoolPlan] = vars(self).setdefault("_plans", {})
        if ranks not in plans:
            shortfalls = self._shortfalls
            longest = int(shortfalls.argmin()) if self._longest is None else self._longest
            turns, pools = in_pools(blocks, ranks, longest, self.seed)
            order, pools = shortfalls.argsort(kind="stable"), pools[turns]
            # The batches of a full sort tell how many samples of each length are sure to fit.
            sizes = np.maximum.accumulate(np.diff(self._starts, append=len(order)))
            firsts = shortfalls[order[self._starts]]
            room = sizes[firsts.searchsorted(shortfalls[by_group(order, pools)], "right") - 1]
            plans[ranks] = _PoolPlan(pools, _starts_in_pools(room, np.bincount(pools).cumsum()))
        return plans[ranks]

    def _padded_and_budget(self, given: NDArray[Any]) -> tuple[Integers, int]:
        """The lengths as padded, and `max_tokens`, as integers in one unit."""
        step, are_durations = self.multiple_of, given.dtype.kind == "f"
        if are_durations and step > 1:
            raise ValueError(
                f"multiple_of={step} needs whole lengths, and these are durations. Leave it out, "
                "or give the lengths and max_tokens in frames."
            )
        padded = given if are_durations else -(-given // step) * step
        if len(too_long := np.flatnonzero(padded > self.max_tokens)):
            first = too_long[0]
            raise ValueError(
                f"Sample {first} has a {'padded ' * (step > 1)}length of {padded[first]}, which is "
                f"over max_tokens={self.max_tokens}. Raise max_tokens to {padded.max()}, or "
                f"shorten or leave out such samples ({len(too_long)} in all)."
            )
        budget = int(round(self.max_tokens * (PARTS_OF_A_UNIT if are_durations else 1), 6))
        if not budget:
            raise ValueError(f"max_tokens={self.max_tokens} leaves no room for a sample. Raise it.")
        return np.minimum(as_integers(padded), budget), budget

    def _spans(self, epoch: int, ranks: int) -> Integers:
        """Where in the order the batches of all ranks lie, in turn."""
        plan = self._plan(blocks, ranks) if (blocks := self._blocks_now) else None
        starts = self._starts if plan is None else plan.starts
        spans = np.stack([starts, np.append(starts, len(self._shortfalls))[1:]], axis=1)
        spans = halved(spans, -len(spans) % ranks)
        if plan is not None:
            ends = np.bincount(plan.pools).cumsum()
            others = permutation(len(ends) - 1, SeedStream.LENGTHS, self.seed, epoch, 1)
            pools = np.append(0, others + 1)[ends.searchsorted(spans[:, 0], "right")]
            return spans[batch_turns(pools, ranks, self.seed, epoch, 2)]
        turns = permutation(len(spans), SeedStream.LENGTHS, self.seed, epoch, 2)
        return spans.take(np.concatenate([turns[turns == 0], turns[turns != 0]]), axis=0)


def halved(spans: Integers, times: int) -> Integers:
    """The spans, with the largest cut in two that many times, as long as there is one to cut."""
    for _ in range(times):
        start, stop = spans[largest := np.diff(spans).argmax()]
        if stop - start > 1:
            middle = (start + stop) // 2
            spans = np.insert(spans, largest + 1, (middle, stop), axis=0)
            spans[largest, 1] = middle
    return spans


def evened_out(rest: int, ranks: int, batch_size: int) -> int:
    """The size of a last step of `rest` samples, repeated only if some rank would take a step more.

    That holds with `drop_last` or without.
    """
    most = -(-rest // ranks)
    return most * ranks if most in (1, batch_size) else rest


def settings_by_length(sampler: ByLength) -> dict[str, Any]:
    """What decides its order, other than the integers among its attributes."""
    settings: dict[str, Any] = {"checksum of the sampler's lengths": sampler._checksum}
    if isinstance(sampler, TokenBatchSampler):
        settings["sampler.max_tokens"] = sampler.max_tokens  # which may be a duration
        if sampler.tolerance:  # or the states of earlier releases would lack it
            settings["sampler.tolerance"] = sampler.tolerance
    return settings


def _amount(name: str, value: Any) -> float:
    """A finite number that is not negative, as an `int` if it is whole."""
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= (number := float(value)) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return int(number) if number.is_integer() else number


def _batch_starts(lengths: Integers, max_tokens: int) -> Integers:
    """Where each batch begins, when the samples are sorted longest first."""
    distinct, counts = np.unique(lengths, return_counts=True)
    starts, position = [np.empty(0, np.int64)], 0
    for length, end in zip(distinct[::-1].tolist(), counts[::-1].cumsum().tolist(), strict=True):
        if position < end:
            starts.append(np.arange(position, end, max_tokens // length))
            position = int(starts[-1][-1]) + max_tokens // length
    return np.concatenate(starts)


def _starts_in_pools(room: Integers, ends: Integers) -> Integers:
    """Where each batch begins, given the size of one that would begin at each sample."""
    starts = []
    for position, end in pairwise([0, *ends.tolist()]):
        while position < end:
            starts.append(position)
            position += room.item(position)
    return np.array(starts, np.int64)


def checked_lengths(given: Any, key: Key | None) -> NDArray[Any]:
    """Each sample's length: as int64 if all are whole, and otherwise as float64."""
    if isinstance(key, str):
        check_sequence(given, f"key={key!r}")
        given = lengths_of(given, key)
    elif callable(key):
        given = [key(given[index]) for index in range(len(given))]
    elif key is not None:
        raise TypeError(f"key must be a field's name or a function of a sample, not {key!r}")
    if (lengths := given_lengths(given)) is None:
        what = f"lengths is a {type_name(given)} that is" if key is None else "The lengths are"
        raise ValueError(f"{what} not of numbers. {_ADVICE}")
    if not (is_valid := np.isfinite(lengths) & (lengths >= 0)).all():
        bad = is_valid.argmin()
        raise ValueError(f"lengths has {lengths[bad]} for sample {bad}. {_ADVICE}")
    return lengths.astype(np.int64 if (lengths == np.round(lengths)).all() else np.float64)


def as_integers(lengths: NDArray[Any]) -> Integers:
    """Whole lengths as they are, and durations in parts of their unit, rounded up."""
    if lengths.dtype.kind == "i":
        return lengths
    # The first rounding is of the error in a float, so that 0.1 s is not 101 ms.
    parts: Integers = np.ceil(np.round(lengths * PARTS_OF_A_UNIT, 3)).astype(np.int64)
    return parts


def bucketed(lengths: Integers, tolerance: float) -> Integers:
    """Each length raised to the longest of its bucket, which is at most `tolerance` of it more."""
    distinct, tops = np.unique(lengths), []
    end = len(distinct)
    while end:
        tops.append(distinct[end - 1])
        end = min(end - 1, int(distinct.searchsorted(tops[-1] / (1 + tolerance))))
    ascending = np.array(tops[::-1], np.int64)
    raised: Integers = ascending[ascending.searchsorted(lengths)]
    return raised
