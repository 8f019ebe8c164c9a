"""Keys that are planned: the whole order of the epoch is drawn at once.

That holds for torch's own samplers and for ours. The order is one array, or is computed, and the
workers share it, so a job is only a batch's number and resuming is a jump.
"""

import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from seqloader.base.generators import draw_seed
from seqloader.base.seeding import Seeds
from seqloader.loader.chain import BatchesFactory
from seqloader.loader.draws import FIRST_PULL, Draws
from seqloader.loader.keys import Keys, Start
from seqloader.loader.position import State
from seqloader.loader.survey import Survey
from seqloader.orders.order import Indices, Order
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.layers import Sampling
from seqloader.samplers.shuffling import BlockRandomSampler, order_in_blocks
from seqloader.stages.base import SamplerGather
from seqloader.stages.batching import Batch


class PlannedStart(NamedTuple):
    """An order, cut into batches."""

    order: Order
    batch_size: int
    drop_last: bool
    first: int = 0  # the number of its first batch, if it is the rest of an epoch

    @classmethod
    def of(cls, sampling: Sampling, order: Order, first: int = 0) -> "PlannedStart":
        if not sampling.is_batched:
            return cls(order, 1, False, first)
        return cls(order, sampling.outer.batch_size, sampling.outer.drop_last, first)

    def stage(self, factory: BatchesFactory, epoch: int) -> Batch:
        samples = SamplerGather(factory.dataset_at(epoch), self.order)
        options = factory.options(epoch, self.first)
        return Batch(samples, self.batch_size, self.drop_last, factory.collate_fn, options)


class PlannedKeys(Keys):
    """An epoch whose whole order is known, so that a count of samples is all that a state needs."""

    def __init__(self, survey: Survey, start: Start, seeds: Seeds | None) -> None:
        sampling = survey.sampling
        super().__init__(survey, start, Draws.of(sampling, seeds, start.saved))
        # By how much each batch moves that count.
        self._step: int = sampling.outer.batch_size if sampling.is_batched else 1
        self._step *= sampling.single.num_replicas if sampling.counts_all_ranks() else 1
        self._first_sample = int(start.saved.get("samples", self.first * self._step))
        # Without a seed, it is drawn when torch would draw it. A batch sampler waits for a pull.
        works_in_iter = type(sampling.outer) in (SequentialSampler, DistributedSampler)
        self._is_eager = bool(seeds or start.saved) or works_in_iter
        order = next_order(sampling.single, self._first_sample)
        draw = partial(self.draws.run, FIRST_PULL, partial(order.select, None))
        self.batching = PlannedStart.of(sampling, Order(draw, order.run_out), self.first)

    def stage_start(self, pipe_seed: int | None) -> PlannedStart:
        if self._is_eager:
            len(self.batching.order)
        return self.batching

    def details(self, batches: int, checkpoint: None) -> State:
        len(self.batching.order)  # which makes the draws, if they are still to come
        return {"samples": self._first_sample + (batches - self.first) * self._step}

    def samples(self) -> int:
        order, size = self.batching[:2]
        return self.stats.batches and min(self.stats.batches * size, len(order))


def next_order(sampler: Any, start: int = 0) -> Order:
    """The order of a planned sampler's next pass after `start` samples, not yet drawn."""
    if isinstance(sampler, EpochSampler):
        return Order(partial(sampler.begin_epoch, start))
    if type(sampler) is RandomSampler:
        return _permutation(sampler, start)
    if type(sampler) is SequentialSampler:
        return Order(lambda: range(start, len(sampler)))
    return Order(lambda: drawn(sampler)[start:])


def undrawn_order(sampler: Any) -> Order:
    """The same, but unshuffled if that takes a random draw. The sampler stays as it is."""
    if isinstance(sampler, EpochSampler) and not isinstance(sampler, RandomSampler):
        return Order(copy.copy(sampler).peek_order)
    if type(sampler) is SubsetRandomSampler:
        return Order.of(np.array(sampler.indices, np.int64))
    if type(sampler) is WeightedRandomSampler:
        return Order.of(np.arange(len(sampler), dtype=np.int64) % len(sampler.weights))
    if type(sampler) is DistributedSampler:
        return Order(partial(drawn, copy.copy(sampler)))
    return Order.of(range(len(sampler)))


def drawn(sampler: Any) -> Indices:
    """The indices of a pass over a sampler."""
    if type(sampler) is BlockRandomSampler:
        return sampler.draw()
    in_blocks = order_in_blocks(sampler) if type(sampler) is DistributedSampler else None
    return np.fromiter(sampler, np.int64) if in_blocks is None else in_blocks


def _permutation(sampler: RandomSampler, start: int) -> Order:
    """What `RandomSampler` yields, without the Python list."""

    def draw() -> Indices:
        generator = sampler.generator or torch.Generator().manual_seed(draw_seed(None))
        order = torch.randperm(len(sampler.data_source), generator=generator)
        return order[start : len(sampler)].cpu().numpy()

    def run_out() -> None:
        # torch draws a second permutation and discards it, which shows in a user's generator.
        if sampler.generator is not None and len(sampler) == len(sampler.data_source):
            draw()

    return Order(draw, run_out)
