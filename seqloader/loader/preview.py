"""`loader.pipeline`: an epoch of a loader as a sequence, which can be read without running it."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import BatchSampler

from seqloader.loader.chain import BatchesFactory, EpochPlan, build_chain, unshuffled_start
from seqloader.loader.config import LoaderConfig
from seqloader.loader.epochs import LoaderEpochs
from seqloader.loader.iterator import progress_for
from seqloader.loader.progress import IndexedProgress
from seqloader.loader.workers import executor_for
from seqloader.orders.order import Order
from seqloader.samplers.inspection import is_planned
from seqloader.stages.replacement import without_replacements
from seqloader.workers.executor import PoolRegistry


def preview(config: LoaderConfig, epochs: LoaderEpochs, pools: PoolRegistry) -> Sequence[Any]:
    """The chain of the latest epoch or else the next, on workers of its own."""
    latest, factory = epochs.latest, BatchesFactory.of(config)
    if latest is None or epochs.is_next_chosen:
        plan = _upcoming_plan(config, epochs, factory)
    elif isinstance(latest, IndexedProgress):
        order = Order(partial(latest.batching.order.select, None))
        plan = EpochPlan(latest.start.epoch, latest.batching._replace(order=order))
    else:
        plan = EpochPlan(latest.start.epoch, unshuffled_start(config))
    base_seed = 0 if latest is None else latest.worker_seeds[0]
    count = config.num_workers if config.cluster else int(config.num_workers)  # which is not tuned
    fixed = config._replace(persistent_workers=False, num_workers=count)
    executor = executor_for(fixed, pools, base_seed, None)
    record = without_replacements if config.max_errors else None
    return build_chain(config, factory, plan, executor, record)


def _upcoming_plan(
    config: LoaderConfig, epochs: LoaderEpochs, factory: BatchesFactory
) -> EpochPlan:
    """The plan that `iter()` would make, from copies of the sampler and of the position."""
    if config.seed is None or not is_planned(config.index_sampler, config.batched):
        return EpochPlan(epochs.upcoming(config), unshuffled_start(config))
    copied = config._replace(index_sampler=_copy_of(config.index_sampler))
    start = copy.copy(epochs).prepare(copied)
    return progress_for(copied, start, factory.seeds(start.epoch), None).plan(None)


def _copy_of(sampler: Any) -> Any:
    clone = copy.copy(sampler)
    if type(clone) is BatchSampler:
        clone.sampler = _copy_of(clone.sampler)
    elif isinstance(generator := getattr(clone, "generator", None), torch.Generator):
        clone.generator = torch.Generator(generator.device).set_state(generator.get_state())
    return clone
