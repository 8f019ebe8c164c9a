"""Which fast paths a chain or a loader takes, and what keeps it from the others.

It asks the code that makes each decision, so the report cannot differ from what runs. A dataset
that is read by the batch may still have single batches read by sample, and the report counts those.
"""

import multiprocessing
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from seqloader.base.accelerators import why_not_pin
from seqloader.base.generators import random_state_kept
from seqloader.base.messages import Report, counted, name_of
from seqloader.base.seqtools_views import iterates_its_sources
from seqloader.batches.collate import follows_stock_rules, writer_of
from seqloader.diagnostics.advice import next_best_step
from seqloader.diagnostics.trials import can_fork, in_a_fork
from seqloader.loader.chain import BatchesFactory, EpochPlan
from seqloader.loader.config import LoaderConfig
from seqloader.loader.preview import undrawn_start
from seqloader.loader.streamed import why_state_is_unknown
from seqloader.loader.survey import Survey
from seqloader.loader.workers import chosen_workers
from seqloader.reading.composites import (
    Regrouped,
    in_reading_order,
    label_of,
    sources_of,
    structure_of,
    unwrapped,
    walk,
)
from seqloader.reading.loans import KERNELS
from seqloader.reading.recognition import Recognition, spread_rows
from seqloader.samplers.blocks import BlockSource
from seqloader.samplers.layers import name_of_sampler
from seqloader.stages.base import Finding, Reordering, Stage, reads_ahead
from seqloader.stages.batching import Batch, BatchStage, MapStyleBatch, Refusals, recognise
from seqloader.stages.pinning import Pin
from seqloader.stages.prefetching import Prefetch
from seqloader.workers.executor import CHEAP, PoolRegistry

_Row = tuple[str, bool | None, str]  # a `Finding`, or with None some advice
_BY_THE_BATCH = "transforms by the batch"
_MARKS = {True: "on", False: "off", None: ""}
_NO_WORKERS_NEEDED = f"none start, as {CHEAP}"


def explain(chain: Any) -> Report:
    """The report on a pipeline."""
    stages = [stage for _, stage in in_reading_order(chain)]
    findings: list[_Row] = [*_own_findings(chain)]
    has_workers = any(isinstance(stage, Prefetch) and stage.uses_workers() for stage in stages)
    on_threads = any(isinstance(s, Prefetch) and s.executor.settings.threads for s in stages)
    for stage in stages:
        if isinstance(stage, BatchStage):
            findings += _reading(stage, has_workers, on_threads)
        elif isinstance(stage, Prefetch):
            findings += _prefetching(stage, chain)
        elif isinstance(stage, Pin):
            findings.append(_pinning())
    if not any(isinstance(stage, BatchStage) for stage in stages):
        findings.append(("read by the batch", False, "there is no batch stage"))
    if not any(isinstance(stage, Prefetch) for stage in stages):
        findings.append(("workers", False, "there is no prefetch stage"))
    return _as_report(findings)


def explain_loader(survey: Survey, pools: PoolRegistry, refusals: Refusals | None) -> Report:
    """The report on a loader. `refusals` are those of its latest epoch."""
    return _as_report(_loader_findings(survey, pools, refusals))


def batch_stage_of(survey: Survey) -> BatchStage:
    """A loader's batch stage, to look at. Making it draws nothing and reads nothing."""
    return BatchesFactory.of(survey)(EpochPlan(0, undrawn_start(survey)))


def skips_workers(config: LoaderConfig) -> bool:
    """Whether a loader would start no workers, however many it is given."""
    return config.worker_init_fn is None and batch_stage_of(Survey.of(config)).is_cheap()


def _loader_findings(
    survey: Survey, pools: PoolRegistry, refusals: Refusals | None
) -> Iterator[_Row]:
    config = survey.config
    workers, reason = chosen_workers(config, pools)
    stage = batch_stage_of(survey)
    stage.refusals = refusals
    if not config.is_stream:
        yield _order(survey)
    yield from _own_findings(config.dataset)
    inner: list[BatchStage] = [part for part in walk(config.dataset) if isinstance(part, Batch)]
    for batches in inner or [stage]:
        yield from _reading(batches, bool(config.num_workers), config.has_threads)
    if reads_ahead(config.dataset):
        yield "the dataset's prefetch", False, "a loader indexes its dataset; use num_workers"
    if not config.num_workers:
        yield "workers", False, "num_workers is 0"
    elif config.worker_init_fn is None and stage.is_cheap():
        yield "workers", False, _NO_WORKERS_NEEDED
    elif config.cluster is not None:
        yield "workers", workers > 0, f"the Dask cluster has {counted(workers, 'thread')}"
        yield _balancing(config)
    else:
        count = counted(workers, "thread" if config.has_threads else "process")
        remark = ", which only worker_init_fn makes necessary" if stage.is_cheap() else ""
        remark += f', which "auto" chose as {reason}' if reason else ""
        yield "workers", True, f"{count}{remark}"
        yield _persistence(config)
        if not config.has_threads:
            yield _into_slot(config.collate_fn)
        yield _balancing(config)
    if config.pin_memory:
        yield _pinning()


def _persistence(config: LoaderConfig) -> Finding:
    name, kept = "workers kept between epochs", config.persistent_workers
    if kept and config.is_tuned and not config.has_threads:
        context = config.multiprocessing_context or multiprocessing.get_context()
        if context.get_start_method() == "fork":
            return name, False, '"auto" forks new ones, which see the dataset as it is by then'
    return name, kept, f"persistent_workers is {kept}"


def _balancing(config: LoaderConfig) -> Finding:
    if config.suits_any_worker:
        return "work goes to idle workers", True, "with a seed, any worker makes the same batch"
    why = "there is no seed" if config.seed is None else "each worker reads a share of its own"
    return "work goes to idle workers", False, why


def _own_findings(chain: Any) -> list[Finding]:
    parts = (part for part in walk(chain) if isinstance(part, Stage | BlockSource))
    return [each for part in parts for each in part.findings()]


def _as_report(rows: Iterable[_Row]) -> Report:
    in_order = sorted(rows, key=lambda row: row[1] is None)  # advice comes last
    cells = [(name, _MARKS[applies], why) for name, applies, why in in_order]
    return Report("Fast paths", ["path", "", "why"], cells)


def _order(survey: Survey) -> Finding:
    if survey.sampling.is_planned():
        return "order as one array", True, "the sampler decides a whole epoch at once"
    name = name_of_sampler(
        survey.config.sampler if survey.config.batch_size else survey.sampling.outer
    )
    return "order as one array", False, f"{name} is asked for its indices as the epoch goes"


def _reading(stage: BatchStage, has_workers: bool, on_threads: bool) -> list[_Row]:
    if not isinstance(stage, MapStyleBatch):
        iterable: list[_Row] = [("read by the batch", False, "the dataset is iterable")]
        why = why_state_is_unknown(stage.sequence)
        return [*iterable, ("resumed by its state", False, why)] if why else iterable
    found = recognise(stage.sequence, stage.collate_fn, stage.options, stage.batch_size)
    if found.loan is not None and has_workers and on_threads:
        found.remarks[KERNELS] = False, "threads share the transforms with the training loop"
    how = "its transforms run on arrays" if found.batched else "a batch is one copy per column"
    if found.traced:
        how = f"{', '.join(dict.fromkeys(found.traced))} was traced"
    elif found.marked:
        how = f"{', '.join(dict.fromkeys(found.marked))} is marked @vectorized"
    findings: list[_Row] = [("read by the batch", not found.obstacle, found.obstacle or how)]
    if (refusals := stage.refusals) is not None and refusals.count:
        why = f"{refusals.count:,} read by sample, the first because {refusals.first_reason}"
        findings.append(("in every batch", False, why))
    if found.batched:
        findings.append((_BY_THE_BATCH, True, ", ".join(dict.fromkeys(found.batched))))
    if found.deferrals:
        # What is deferred depends on the samples, and reading them may change the dataset.
        findings += in_a_fork(partial(_deferred, found)) if can_fork() else _deferred(found)
    if found.table is None and (step := next_best_step(stage, has_workers)):
        findings.append(("next best step", None, step))
    return findings + [(name, *remark) for name, remark in found.remarks.items()]


def _deferred(found: Recognition) -> list[Finding]:
    with suppress(Exception), random_state_kept():
        for row in spread_rows(len(found.dataset)).tolist():
            found.dataset[row]
    findings = []
    for deferring in found.deferrals:
        names = ", ".join(map(name_of, deferring.batched()))
        if why := "; ".join(filter(None, [names, deferring.obstacle])):
            findings.append((_BY_THE_BATCH, bool(names), why))
    return list(dict.fromkeys(findings))


def _into_slot(collate: Any) -> Finding:
    name = "stack into shared memory"
    if writer_of(collate) is None:
        return name, False, f"what {name_of(collate)} returns has to be copied there"
    if not follows_stock_rules([torch.Tensor, np.ndarray]):
        return name, False, "another collate is registered for tensors or arrays"
    return name, True, "each value is copied once"


def _pinning() -> Finding:
    obstacle = why_not_pin()
    return "pinned memory", obstacle is None, obstacle or "there is an accelerator"


def _prefetching(stage: Prefetch, chain: Any) -> Iterator[Finding]:
    settings, below = stage.executor.settings, stage.sequence
    outer = _indexer_of(stage, chain, whole=True)
    if not stage.uses_workers():
        yield "workers", False, _NO_WORKERS_NEEDED if settings.num_workers else "nworkers is 0"
    elif outer is not None:
        yield "workers", False, f"the later {label_of(outer)} indexes {stage.label} item by item"
    elif settings.cluster is not None:
        count = settings.cluster.backend.count_workers()
        yield "workers", count > 0, f"the Dask cluster has {counted(count, 'thread')}"
    elif settings.threads:
        yield "workers", True, counted(settings.num_workers, "thread")
    else:
        yield "workers", True, counted(settings.num_workers, "process")
        if isinstance(below, BatchStage):
            yield _into_slot(below.collate_fn)
        else:
            why = f"the stage before the prefetch is {label_of(below)}, not a batch"
            yield "stack into shared memory", False, why


def _indexer_of(stage: Prefetch, outer: Any, whole: bool) -> Any:
    """The later stage, if any, that keeps `stage` from reading ahead when `outer` is iterated."""
    outer = unwrapped(outer)
    if outer is stage:
        return None
    if isinstance(outer, Prefetch) and outer.uses_workers():
        return outer
    if isinstance(structure_of(outer), Regrouped):
        return outer
    if not isinstance(outer, Stage) and not (whole and iterates_its_sources(outer)):
        return outer
    inner = next(each for each in sources_of(outer) if any(part is stage for part in walk(each)))
    return _indexer_of(stage, inner, whole and not isinstance(outer, Reordering))
