"""Guessing the next epoch's plan, so that its first batches can be made while this one ends."""

import copy
import os
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from seqloader.loader.chain import BatchesFactory, EpochPlan
from seqloader.loader.config import LoaderConfig
from seqloader.reports import is_ours, type_name
from seqloader.samplers.blocks import fetched_sources
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.inspection import (
    generators_of,
    is_planned,
    layers_of,
    name_of_sampler,
    next_plan,
    rng_snapshot_for,
)
from seqloader.samplers.orders import Order, Plan
from seqloader.seeding import FIRST_PULL, may_seed_generators
from seqloader.sources.reachable import reachable_values, steps_into
from seqloader.workers.jobs import Guess, Task
from seqloader.workers.spawning import must_be_inherited

_DRAWING_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def why_epochs_start_cold(config: LoaderConfig) -> str | None:
    """What keeps a loader from making the next epoch's first batches early, if anything does."""
    return _obstacle_in_settings(config) or _shared_state(_values_held(config))


def _obstacle_in_settings(config: LoaderConfig) -> str | None:
    sampler = config.index_sampler
    if config.seed is None:
        return "there is no seed"
    if not config.suits_any_worker:
        return "each worker reads a share of its own"
    if config.cluster is not None:
        return "the batches are made on a cluster"
    if not config.persistent_workers:
        return "persistent_workers is False"
    if config.has_threads:
        return "threads would read the dataset before you could change it for the next epoch"
    if not is_planned(sampler, config.batched) or generators_of(sampler):
        return f"the next order of a {name_of_sampler(layers_of(sampler)[-1])} is not known ahead"
    if any(source.is_remote for source in fetched_sources(config.dataset)):
        return "remote shards are not fetched for an epoch that may never come"
    return None


def guess_next_epoch(
    config: LoaderConfig, factory: BatchesFactory, current: EpochPlan
) -> Guess | None:
    """The epoch after the current one, if nobody steps in. It leaves the loader as it is."""
    epoch = current.epoch + 1
    try:
        if _obstacle_in_settings(config):
            return None
        held = _values_held(config)
        if _shared_state(held) or (start := _start_of(config, factory, epoch)) is None:
            return None
        producer = factory(EpochPlan(epoch, start))  # without setting our own datasets' epochs
        requests = range(len(producer))
    except Exception:  # it will be raised again if that epoch is asked for
        return None
    plan = EpochPlan(epoch, start, [epoch] * len(current.dataset_epochs))
    holds_for = partial(_starts_alike, plan, config.max_errors)
    # Only new workers can undo whatever a dataset's `set_epoch` has done.
    is_reversible = not plan.dataset_epochs
    paths = _paths_among([value for _, value in held])
    return Guess(Task(producer, requests, factory, plan), holds_for, is_reversible, paths)


def _start_of(config: LoaderConfig, factory: BatchesFactory, epoch: int) -> Plan | None:
    sampler = source = copy.copy(config.index_sampler)
    if type(sampler) is BatchSampler:
        sampler.sampler = source = copy.copy(sampler.sampler)
    if hasattr(source, "set_epoch"):
        source.set_epoch(epoch)
    draws = isinstance(source, _DRAWING_SAMPLERS) and not isinstance(source, EpochSampler)
    plan = next_plan(sampler, config.batched)
    if plan is None or (draws and not may_seed_generators(threading.current_thread())):
        return None
    rng = rng_snapshot_for(sampler, factory.seeds(epoch), {})
    return plan._replace(order=Order.of(rng.run(FIRST_PULL, partial(plan.order.select, None))))


def _starts_alike(guessed: EpochPlan, max_errors: int, real: EpochPlan, batches: int) -> bool:
    ours, theirs = guessed.start, real.start
    if not (isinstance(ours, Plan) and isinstance(theirs, Plan)):
        return False
    samples = batches * ours.batch_size + max_errors + 1  # a bad batch borrows from the next
    return (
        (guessed.epoch, list(guessed.dataset_epochs)) == (real.epoch, list(real.dataset_epochs))
        and (ours[1:], len(ours.order)) == (theirs[1:], len(theirs.order))
        and np.array_equal(ours.order.block(0, samples), theirs.order.block(0, samples))
    )


def _values_held(config: LoaderConfig) -> list[tuple[str, Any]]:
    return list(reachable_values(dataset=config.dataset, collate_fn=config.collate_fn))


def _paths_among(values: list[Any]) -> Iterator[str]:
    """The values that may name a file or a folder. Our classes' are left out: they use `open`."""
    ours = {id(part) for value in values if is_ours(type(value)) for _, part in steps_into(value)}
    for value in values:
        if issubclass(type(value), str | PurePath) and id(value) not in ours:
            text = str(value)
            if text.strip("./\\ "):  # or else it is more likely a separator
                yield os.path.expanduser(text) if text.startswith("~/") else text


def _shared_state(held: list[tuple[str, Any]]) -> str | None:
    """Names something through which the training loop could change what persistent workers read."""
    for path, value in held:
        is_writable_file = isinstance(value, np.memmap) and value.mode in ("r+", "w+")
        if is_writable_file or must_be_inherited(value):
            return f"{path} is a shared {type_name(value)}, which may change between epochs"
    return None
