"""An epoch of a loader as stages that can be looked at without running it.

`loader.pipeline` and the reports use these. Nothing here moves the loader's clock or its sampler.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch.utils.data import BatchSampler

from seqloader.loader.chain import BatchesFactory, EpochPlan, StageStart, build_chain
from seqloader.loader.clock import LoaderClock
from seqloader.loader.epoch import keys_for
from seqloader.loader.planned import PlannedKeys, PlannedStart, undrawn_order
from seqloader.loader.pulled import PulledStart
from seqloader.loader.streamed import StreamStart
from seqloader.loader.survey import Survey
from seqloader.loader.workers import executor_for
from seqloader.orders.order import Order
from seqloader.samplers.layers import Sampling
from seqloader.stages.base import Stage
from seqloader.stages.replacement import without_replacements
from seqloader.workers.executor import PoolRegistry


def preview(survey: Survey, clock: LoaderClock, pools: PoolRegistry) -> Stage:
    """The chain of the latest epoch or else the next, on workers of its own."""
    config, latest, factory = survey.config, clock.latest, BatchesFactory.of(survey)
    if latest is None or clock.is_chosen:
        plan = _upcoming_plan(survey, clock, factory)
    elif isinstance(latest, PlannedKeys):
        order = Order(partial(latest.batching.order.select, None))
        plan = latest.plan_of(latest.batching._replace(order=order))
    else:
        plan = latest.plan_of(undrawn_start(survey))
    untuned = config._replace(persistent_workers=False, is_auto=config.cluster is not None)
    base_seed = 0 if latest is None else latest.worker_seeds[0]
    executor = executor_for(survey._replace(config=untuned), pools, base_seed, None)
    record = without_replacements if config.max_errors else None
    return build_chain(config, factory, plan, executor, record)


def undrawn_start(survey: Survey) -> StageStart:
    """The start of an epoch that is only looked at, and so neither draws nor pulls the sampler."""
    sampling = survey.sampling
    if survey.config.is_stream:
        return StreamStart()
    if sampling.is_planned():
        return PlannedStart.of(sampling, undrawn_order(sampling.single))
    return PulledStart(sampling.outer)


def _upcoming_plan(survey: Survey, clock: LoaderClock, factory: BatchesFactory) -> EpochPlan:
    """The plan that `iter()` would make, from copies of the sampler and of the clock."""
    if survey.config.seed is None or not survey.sampling.is_planned():
        return EpochPlan(clock.next_epoch(survey), undrawn_start(survey), mix_edits=clock.mix_edits)
    (its_clock := LoaderClock()).restore(clock.saved())
    sampling = Sampling(_copy_of(survey.sampling.outer), survey.sampling.is_batched)
    sampling.skipped = survey.sampling.skipped
    start = its_clock.prepare(copied := survey._replace(sampling=sampling))
    factory.dataset_epochs = start.dataset_epochs
    return keys_for(copied, start, factory.seeds(start.epoch), None).plan(None)


def _copy_of(sampler: Any) -> Any:
    clone = copy.copy(sampler)
    if type(clone) is BatchSampler:
        clone.sampler = _copy_of(clone.sampler)
    elif isinstance(generator := getattr(clone, "generator", None), torch.Generator):
        clone.generator = torch.Generator(generator.device).set_state(generator.get_state())
    return clone
