"""`profile`: where a chain or a loader spends its time, stage by stage and transform by transform.

It reads from a copy of the chain in which each part is wrapped in a clock, and leaves the user's
objects as they are. A wrapper would switch off a fast path that looks through it, so parts that are
read by the batch together share one clock. A loader is profiled in a forked process, which
keeps its sampler and the random generators from moving on.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any

from seqloader.base.messages import Report, is_ours, name_of
from seqloader.base.stored import stored_as
from seqloader.diagnostics.explain import skips_workers
from seqloader.diagnostics.trials import become_worker, in_a_fork
from seqloader.loader.chain import BatchesFactory, EpochPlan, StageStart
from seqloader.loader.config import LoaderConfig
from seqloader.loader.planned import PlannedStart, next_order
from seqloader.loader.pulled import PulledStart
from seqloader.loader.streamed import StreamStart
from seqloader.loader.survey import Survey
from seqloader.reading.composites import (
    Regrouped,
    label_of,
    sources_of,
    structure_of,
    unwrapped,
    with_sources,
)
from seqloader.reading.recognition import USUAL_BATCH, Recognition
from seqloader.reading.tables import Column
from seqloader.reading.take import NO_SAMPLE, read_samples, reads_in_bulk
from seqloader.reading.tracing.functions import Arguments, Options, call, call_unknown
from seqloader.reading.tracing.transforms import call_transform
from seqloader.reading.tracing.values import Trace
from seqloader.reading.transforms import Step, batched_form, finds_its_image, flattened, why_unknown
from seqloader.stages.batching import Batch, BatchOptions, recognise
from seqloader.stages.prefetching import Prefetch
from seqloader.workers.jobs import WorkerContext

# Profiling stops early once it has taken this long.
_BUDGET_SECONDS = 5.0


@stored_as("Profile")
class Profile(Report):
    """A table of times. `bottleneck` names the slowest stage."""

    bottleneck: str


class _Clock:
    """The time spent in one part of a chain, less that of the parts that it calls."""

    def __init__(self, label: str, workers: int, running: list["_Clock"]) -> None:
        self.label = label
        self.workers = workers  # how many share this work when the chain is iterated
        self.seconds = 0.0
        self._running = running

    def time(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._running.append(self)
        start = perf_counter()
        try:
            return function(*arguments, **options)
        finally:
            self.seconds += (elapsed := perf_counter() - start)
            self._running.pop()
            if self._running:
                self._running[-1].seconds -= elapsed


class _TimedSequence:
    """A sequence whose reads run a clock. It has a `__getitems__` if the sequence needs one."""

    def __init__(self, sequence: Any, clock: _Clock) -> None:
        self._sequence = sequence
        self._clock = clock
        if reads_in_bulk(sequence) or isinstance(structure_of(sequence), Regrouped):
            self.__getitems__ = lambda keys: clock.time(read_samples, sequence, keys, [NO_SAMPLE])

    def __len__(self) -> int:
        return len(self._sequence)

    def __getitem__(self, key: Any) -> Any:
        return self._clock.time(self._sequence.__getitem__, key)


class _TimedStream:
    """One pass over an iterable dataset, whose pulls run a clock."""

    def __init__(self, dataset: Any, clock: _Clock) -> None:
        self._samples = iter(dataset)
        self._clock = clock

    def __iter__(self) -> "_TimedStream":
        return self

    def __next__(self) -> Any:
        return self._clock.time(next, self._samples)


class _TimedTransform:
    """A transform that runs a clock, whether it is called on a sample or applied by the batch."""

    def __init__(self, transform: Any, clock: _Clock) -> None:
        self.transform = transform
        self.clock = clock

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.clock.time(self.transform, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.transform, name)


@why_unknown.register(_TimedTransform)
def _why_timed_is_unknown(timed: _TimedTransform) -> str | None:
    return why_unknown(timed.transform)


@finds_its_image.register(_TimedTransform)
def _timed_finds_its_image(timed: _TimedTransform) -> bool:
    return finds_its_image(timed.transform)


@call_unknown.register(_TimedTransform)
def _trace_timed(
    timed: _TimedTransform, trace: Trace, arguments: Arguments, options: Options
) -> Any:
    if why_unknown(timed):  # its operations run among the dataset's, and have no clock
        return call(trace, trace.hold(timed.transform), *arguments, **options)
    return call_transform(timed, trace, arguments, options)


@batched_form.register(_TimedTransform)
def _timed_steps(timed: _TimedTransform, column: Column) -> list[Step]:
    steps = batched_form(timed.transform, column)
    return [
        step._replace(apply=partial(timed.clock.time, step.apply), joined=None) for step in steps
    ]


class _Profiler:
    """Makes copies of a chain's parts that run clocks, and reports on those in the order made."""

    def __init__(self) -> None:
        self._clocks: list[_Clock] = []
        self._running: list[_Clock] = []

    def clock(self, label: str, workers: int = 1) -> _Clock:
        self._clocks.append(_Clock(label, workers, self._running))
        return self._clocks[-1]

    def timed_stages(self, sequence: Any, workers: int) -> _TimedSequence:
        """The same chain, with a clock on every stage."""
        sequence = unwrapped(sequence)
        label, sources = label_of(sequence), sources_of(sequence)
        if isinstance(structure_of(sequence), Regrouped):  # a clock would change how it reads
            return _TimedSequence(sequence, self.clock(f"{label}, with its source", workers))
        if isinstance(sequence, Batch):
            found = self.recognised(
                sequence.sequence,
                sequence.collate_fn,
                sequence.options,
                sequence.batch_size,
                workers,
            )
            if found.table is not None:
                # Clocks between these stages would keep them from being read by the batch.
                timed = sequence.with_sources([found.dataset])
                return _TimedSequence(timed, self.clock(f"{label}, by the batch", workers))
            sources = [found.dataset]
        shared_by = workers
        if workers == 1 and isinstance(sequence, Prefetch) and sequence.uses_workers():
            shared_by = sequence.executor.settings.num_workers
        timed = with_sources(sequence, [self.timed_stages(each, shared_by) for each in sources])
        return _TimedSequence(timed, self.clock(label, workers))

    def recognised(
        self, dataset: Any, collate_fn: Any, options: BatchOptions, size: int, workers: int
    ) -> Recognition:
        """How a batch stage would read a dataset, with a clock on each of its transforms."""
        return recognise(self._with_timed_transforms(dataset, workers), collate_fn, options, size)

    def _with_timed_transforms(self, dataset: Any, workers: int) -> Any:
        if isinstance(dataset, Batch):
            return dataset  # which has its turn in `timed_stages`
        if sources := sources_of(dataset):
            return with_sources(dataset, [self._with_timed_transforms(s, workers) for s in sources])
        if any(map(is_ours, type(dataset).__mro__)):
            return dataset  # whose transforms run together with its decoding
        held = getattr(dataset, "__dict__", {})
        composed = {name: part for name, part in held.items() if flattened(part)[1]}
        if not (composed or callable(held.get("transform"))) or hasattr(dataset, "__del__"):
            return dataset  # a copy's finaliser would close what the original still uses
        timed = vars(clone := copy.copy(dataset))
        if callable(held.get("loader")) and "samples" in held:  # as in torchvision's ImageFolder
            timed["loader"] = _TimedTransform(held["loader"], self.clock("decoding", workers))
        for name, part in held.items():
            if name in composed or (name in ("transform", "target_transform") and callable(part)):
                timed[name] = self._timed_transform(part, workers)
        return clone

    def _timed_transform(self, transform: Any, workers: int) -> Any:
        singles, containers = flattened(transform)
        timed = [_TimedTransform(each, self.clock(name_of(each), workers)) for each in singles]
        if not containers:
            return timed[0]
        return type(transform)(timed) if timed else transform

    def measure(self, items: Iterable[Any], count: int, noun: str) -> Profile:
        """Read `count` items, which run the clocks, and report on them."""
        clocks, done, start = self._clocks, 0, perf_counter()
        first = [0.0] * len(clocks)
        for done, _ in enumerate(islice(items, count + 1), 1):
            if done == 1:  # it pays for opening files and drawing orders
                first = [each.seconds for each in clocks]
            elif perf_counter() - start > _BUDGET_SECONDS:
                break
        if not done:
            raise ValueError(f"There is nothing to profile: it has no {noun} at all.")
        later = [max(0.0, each.seconds - cold) for each, cold in zip(clocks, first, strict=True)]
        times = [seconds / (done - 1) for seconds in later] if done > 1 else first
        pairs = list(zip(clocks, times, strict=True))
        rows = [
            (each.label, f"{seconds * 1000:.3f}", f"{seconds / sum(times):.0%}", str(each.workers))
            for each, seconds in pairs
        ]
        slowest, _ = max(pairs, key=lambda pair: pair[1] / pair[0].workers)
        report = Profile(
            f"Time per {noun} in one process, as the mean of {max(1, done - 1)}",
            ["stage", ">ms", ">share", ">workers"],
            rows,
            [f"The bottleneck is {slowest.label}."],
        )
        report.bottleneck = slowest.label
        return report


def profile(chain: Sequence[Any], count: int) -> Profile:
    """Time `count` items of a chain, in this process."""
    timed = (profiler := _Profiler()).timed_stages(chain, workers=1)
    # They are spread out, as a chain may cost more in one part than another. The first warms up.
    spread = sorted({step * len(timed) // count for step in range(count)})
    positions = [0, *spread] if len(timed) else []
    return profiler.measure((timed[position] for position in positions), count, "item")


def profile_loader(config: LoaderConfig, count: int) -> Profile:
    """Time the first `count` batches of a loader, as one of its workers would make them."""
    return in_a_fork(partial(_profile_loader, config, count))


def _profile_loader(config: LoaderConfig, count: int) -> Profile:
    workers = 0 if skips_workers(config) else config.num_workers
    if workers and not config.has_threads:
        become_worker(config, 0, workers, base_seed=0)
    elif workers and config.worker_init_fn is not None:
        config.worker_init_fn(0)
    profiler, workers, dataset = _Profiler(), max(1, workers), config.dataset
    sampling, label = profiler.clock("sampler"), f"collate({name_of(config.collate_fn)})"
    if config.is_stream:
        dataset = _TimedStream(dataset, profiler.clock(label_of(dataset), workers))
    else:
        options = BatchOptions(config.batched, vectorize=config.vectorize)
        found = profiler.recognised(
            dataset, config.collate_fn, options, config.batch_size or USUAL_BATCH, workers
        )
        if found.table is None:
            dataset = profiler.timed_stages(found.dataset, workers)
        else:
            label, dataset = f"{label_of(unwrapped(dataset))}, by the batch", found.dataset
    survey, making = Survey.of(config), profiler.clock(label, workers)
    start: StageStart | None = StreamStart() if config.is_stream else None
    if survey.sampling.is_planned():
        start = PlannedStart.of(survey.sampling, next_order(survey.sampling.single))
    factory = replace(BatchesFactory.of(survey), dataset=dataset)
    batches = factory(EpochPlan(0, PulledStart() if start is None else start))
    requests = iter(survey.sampling.outer if start is None else batches.requests())
    batches.begin(WorkerContext())

    def make_batches() -> Iterator[Any]:
        try:
            while True:
                yield making.time(batches.compute, sampling.time(next, requests), WorkerContext())
        except StopIteration:
            return

    return profiler.measure(make_batches(), count, "batch")
