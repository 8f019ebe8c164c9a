"""Plans for the samplers, torch's and ours, that decide a whole epoch at their first pull."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from seqloader.samplers.by_length import ByLength
from seqloader.samplers.chunked import ChunkSampler
from seqloader.samplers.computed import Indices
from seqloader.samplers.epochs import EpochSampler, is_ordinary
from seqloader.samplers.orders import Order, Plan
from seqloader.samplers.shuffling import ShardSampler
from seqloader.seeding import draw_seed


def next_plan(index_sampler: Any, batched: bool) -> Plan | None:
    """The sampler's next epoch, not yet drawn, or None if it has to be pulled key by key."""
    return _plan(index_sampler, batched, _next_order)


def works_in_iter(index_sampler: Any) -> bool:
    """Whether it fixes its order in `iter()`. A batch sampler waits for the first pull."""
    return type(index_sampler) in (SequentialSampler, DistributedSampler)


def is_planned(index_sampler: Any, batched: bool) -> bool:
    return _plan(index_sampler, batched, _next_order) is not None


def goes_by_index(sampler: Any) -> bool | None:
    """Whether it relies on each index meaning the same sample in every epoch. None if unknown."""
    if isinstance(sampler, SubsetRandomSampler | WeightedRandomSampler | ByLength):
        return True
    is_blind = isinstance(sampler, SequentialSampler | RandomSampler | ShardSampler | ChunkSampler)
    return False if is_blind or type(sampler) is DistributedSampler else None


def unshuffled_plan(index_sampler: Any, batched: bool) -> Plan | None:
    """A stand-in for `next_plan` that never draws."""
    return _plan(index_sampler, batched, _unshuffled_order)


def _plan(sampler: Any, batched: bool, order_of: Callable[[Any], Order]) -> Plan | None:
    size, drop_last = 1, False
    if batched:
        if type(sampler) is not BatchSampler:
            return None
        sampler, size, drop_last = sampler.sampler, sampler.batch_size, sampler.drop_last
    return Plan(order_of(sampler), size, drop_last) if _decides_all_at_once(sampler) else None


def _decides_all_at_once(sampler: Any) -> bool:
    # Exact types only: a subclass may be adaptive, and must not be read ahead.
    if type(sampler) is RandomSampler:
        return not sampler.replacement and 0 < len(sampler) <= len(sampler.data_source)
    if type(sampler) is SubsetRandomSampler:
        indices = sampler.indices
        return isinstance(indices, list | tuple | range) and set(map(type, indices)) <= {int}
    return is_ordinary(sampler) or type(sampler) in (
        SequentialSampler,
        WeightedRandomSampler,
        DistributedSampler,
    )


def _next_order(sampler: Any) -> Order:
    if isinstance(sampler, EpochSampler):
        return Order(sampler._begin_epoch)
    if type(sampler) is RandomSampler:
        return _permutation(sampler)
    if type(sampler) is SequentialSampler:
        return Order(lambda: range(len(sampler)))
    return Order(lambda: np.fromiter(sampler, np.int64))


def _unshuffled_order(sampler: Any) -> Order:
    if isinstance(sampler, EpochSampler) and not isinstance(sampler, RandomSampler):
        return Order(partial(sampler._order, sampler.epoch))  # which draws nothing
    if type(sampler) is SubsetRandomSampler:
        return Order.of(np.array(sampler.indices, np.int64))
    if type(sampler) is WeightedRandomSampler:
        return Order.of(np.arange(len(sampler), dtype=np.int64) % len(sampler.weights))
    if type(sampler) is DistributedSampler:
        in_order = copy.copy(sampler)
        in_order.shuffle = False
        return Order.of(np.fromiter(in_order, np.int64))
    return Order.of(range(len(sampler)))


def _permutation(sampler: RandomSampler) -> Order:
    """What `RandomSampler` yields, without the Python list."""

    def draw() -> Indices:
        generator = sampler.generator or torch.Generator().manual_seed(draw_seed(None))
        return (
            torch.randperm(len(sampler.data_source), generator=generator)[: len(sampler)]
            .cpu()
            .numpy()
        )

    def run_out() -> None:
        # torch draws a second permutation and discards it, which shows in a user's generator.
        if sampler.generator is not None and len(sampler) == len(sampler.data_source):
            draw()

    return Order(draw, run_out)
