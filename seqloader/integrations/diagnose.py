"""`diagnose`: worker settings chosen by trying them out, and the silent traps.

It takes torch's loader or ours, and builds the loaders of its trials with the public constructor,
as a user would. So it lies above the facade, unlike the reports in `diagnostics/`.

The tuner of `num_workers="auto"` says which numbers of workers to try. What is added here is the
choice between processes, threads and no workers at all, which a running loader cannot make.
"""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from seqloader.base import resources
from seqloader.base.messages import Report, type_name
from seqloader.base.stored import stored_as
from seqloader.dataloader import DataLoader, config_of, own_options, survey_of
from seqloader.diagnostics.advice import vectorizable
from seqloader.diagnostics.explain import batch_stage_of, skips_workers
from seqloader.diagnostics.traps import draws_at_random, find_traps
from seqloader.diagnostics.trials import in_a_fork
from seqloader.loader.config import LoaderConfig
from seqloader.loader.conversion import arguments_of
from seqloader.workers.tuning import Measurement, Tuner, is_worth_a_worker, workers_to_keep_up

_TRIAL_SECONDS = 0.5
# More workers must be this much faster to be worth their memory and their start-up.
_WORTHWHILE = 1.15
_LEAST_STEPS = 5
_MOST_WAITING_WORKERS = 32  # unless there are more cores
_PROCESSES, _THREADS = "multiprocessing", "thread"


@stored_as("Diagnosis")
class Diagnosis(Report):
    """A table of trials, with the advice as attributes. `traps` holds one sentence or two each."""

    num_workers: int
    worker_method: str
    traps: list[str]


class _Trial(NamedTuple):
    """How one setting fared, or the error that it raised."""

    num_workers: int
    method: str
    rate: float = 0.0  # batches per second
    cpu_share: float = 0.0  # of one core, in the training process
    error: Exception | None = None


def diagnose(loader: torch.utils.data.DataLoader[Any]) -> Diagnosis:
    """Try a few batches under several worker settings, and look for silent mistakes.

    It takes our loader or torch's. The trials run on forked copies, so the loader, its dataset and
    the random generators are left as they were. Threads are not advised where they would undo a
    seed, or make the dataset's random draws depend on timing.
    """
    if not issubclass(type(loader), torch.utils.data.DataLoader):
        raise TypeError(
            f"diagnose() takes a DataLoader, not a {type_name(loader)}. Pass a wrapper's "
            "`.loader`, or call a pipeline's `profile()`."
        )
    converted: DataLoader[Any] = DataLoader(**arguments_of(loader, own_options(loader), {}))
    config = config_of(converted)
    objection = _objection_to_threads(config)
    trials = list(_trials(converted, avoids_threads=objection is not None))
    best, why = _choose(trials, _step_of(loader))
    is_advised = best.num_workers and best.method == _PROCESSES
    traps = find_traps(config) if is_advised or converted.worker_method == _PROCESSES else []
    advice = f'Use num_workers={best.num_workers}, worker_method="{best.method}".{why}'
    if best.method == _THREADS:
        advice += " That needs a dataset that is safe to read from several threads."
    rows = [(str(t.num_workers), t.method if t.num_workers else "", _outcome(t)) for t in trials]
    remarks = [
        advice,
        *([f"Threads were not tried: {objection}."] if objection else []),
        *_marks_to_add(converted),
        *([f"Trap: {trap}" for trap in traps] or ["No traps found."]),
    ]
    report = Diagnosis("Trials", [">num_workers", "worker_method", ">batches/s"], rows, remarks)
    report.num_workers, report.worker_method, report.traps = best.num_workers, best.method, traps
    return report


def _objection_to_threads(config: LoaderConfig) -> str | None:
    """How threads, which share their generators, would spoil this loader's random draws."""
    if config.is_stream or skips_workers(config):
        return None  # threads are no option anyway
    # A few batches cannot show that a dataset never draws, so a seed is taken at its word.
    if config.seed is not None and not config.has_threads:
        return "the seed would no longer fix the dataset's random draws"
    with suppress(Exception):  # the trials report a dataset that cannot be read
        if draws_at_random(config):
            return "the dataset or the collate makes random draws, which no seed would reproduce"
    return None


def _choose(trials: list[_Trial], step: float | None) -> tuple[_Trial, str]:
    """The setting to advise, and why if it is not simply the fastest."""
    alone, best, why = trials[0], _fastest(trials), ""
    if best.error is not None:
        raise best.error
    if alone.error is not None:
        return best, why
    # The trials have no training step, and so do not show what overlapping with one gains.
    relieving = [
        trial
        for trial in trials[1:]
        if trial.rate and is_worth_a_worker(1 / alone.rate, trial.cpu_share / trial.rate)
    ]
    if best is alone and relieving:
        best = _fastest(relieving)
        why = " They were no faster here, but they make batches during the training step."
    if step is not None and (needed := workers_to_keep_up(1 / alone.rate, step)) < best.num_workers:
        best = best._replace(num_workers=needed) if needed else alone
        why = f" That keeps up with the latest epoch's step of {step * 1000:,.3g} ms."
    return best, why


def _fastest(trials: list[_Trial]) -> _Trial:
    best = trials[0]
    for trial in trials:
        best = trial if trial.rate > best.rate * _WORTHWHILE else best
    return best


def _step_of(loader: Any) -> float | None:
    """The seconds that the training loop has spent on each batch, if the loader has seen one."""
    stats = DataLoader.stats(loader) if "_seqloader" in vars(loader) else None
    if stats is None or stats.batches < _LEAST_STEPS:
        return None
    return stats.seconds * (1 - stats.waiting_share) / stats.batches


def _marks_to_add(loader: DataLoader[Any]) -> Iterator[str]:
    for name in vectorizable(batch_stage_of(survey_of(loader))):
        yield (
            f"{name} gives the same samples for an array of indices as for single ones. Put "
            "@seqloader.vectorized on the class, and it will be read by the batch."
        )


def _trials(loader: DataLoader[Any], avoids_threads: bool) -> Iterator[_Trial]:
    alone = _try(loader, 0, _PROCESSES)
    yield alone
    if skips_workers(config_of(loader)):
        return  # none would start
    cores = max(1, int(resources.usable_cores().share))
    many = max(cores, _MOST_WAITING_WORKERS)
    # Waiting on I/O is left to threads where they will do, as they take less memory.
    processes = max(cores, int(min(many, _room_for_forks()))) if avoids_threads else cores
    yield from _tuned_trials(loader, alone, _PROCESSES, processes)
    if not (avoids_threads or config_of(loader).is_stream):
        yield from _tuned_trials(loader, alone, _THREADS, many)


def _room_for_forks() -> float:
    """How many workers fit in half of the free memory, if each comes to copy all that we hold."""
    return resources.free_memory() / 2 / max(1.0, resources.memory_of(os.getpid()))


def _tuned_trials(
    loader: DataLoader[Any], alone: _Trial, method: str, most: int
) -> Iterator[_Trial]:
    """A trial of each number of workers that a tuner asks for, until it settles."""
    tuner, tried = Tuner(), set()
    while tuner.count not in tried:
        tried.add(tuner.count)
        yield (trial := _try(loader, tuner.count, method))
        if trial.error is not None:
            return
        work = 1 / alone.rate if alone.rate else trial.num_workers / trial.rate
        cpu = work * min(1.0, alone.cpu_share) if alone.rate else work
        # With threads that share includes the workers', and receiving a batch costs nothing.
        receive = trial.cpu_share / trial.rate if method == _PROCESSES else 0.0
        tuner.observe(Measurement(0.0, 1 / trial.rate, receive, cpu, work - cpu), most, lambda: 0.0)


def _try(loader: DataLoader[Any], count: int, method: str) -> _Trial:
    try:
        return _Trial(count, method, *in_a_fork(partial(_measure, loader, count, method)))
    except Exception as error:
        return _Trial(count, method, error=error)


def _measure(loader: DataLoader[Any], count: int, method: str) -> tuple[float, float]:
    """The batches per second under a setting, and this process's share of one core."""
    warnings.simplefilter("ignore")
    context = "fork" if count and method == _PROCESSES else None
    options = {"worker_method": method, "multiprocessing_context": context, "pin_memory": False}
    before_workers = time.perf_counter()
    iterator = iter(DataLoader.from_torch(loader, num_workers=count, **options))
    start, start_cpu, done, now = time.perf_counter(), time.process_time(), 0, 0.0
    for done, _ in enumerate(iterator, 1):
        now = time.perf_counter()
        # Workers deliver in bursts, so only whole rounds give a true rate.
        if now - start > _TRIAL_SECONDS and done % max(1, count) == 0:
            break
    else:
        start = start if loader.persistent_workers else before_workers  # it shows in a short epoch
    if not done:
        raise ValueError("There is nothing to diagnose: the loader has no batch at all.")
    return done / (now - start), (time.process_time() - start_cpu) / (now - start)


def _outcome(trial: _Trial) -> str:
    return f"{trial.rate:,.1f}" if trial.error is None else type(trial.error).__name__
