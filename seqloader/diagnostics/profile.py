"""Where a chain spends its time, stage by stage."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

from seqloader.batches.collate import is_default_collate
from seqloader.compat.tags import stored_as
from seqloader.diagnostics.explain import skips_workers
from seqloader.diagnostics.trials import become_worker, in_a_fork
from seqloader.loader.chain import BatchesFactory, EpochPlan, SamplerStart
from seqloader.loader.config import LoaderConfig
from seqloader.reports import Report, name_of
from seqloader.samplers.inspection import next_plan
from seqloader.sources.composites import label_of, sources_of, unwrapped, with_sources
from seqloader.sources.take import NO_SAMPLE, as_table, read_samples, reads_in_bulk
from seqloader.stages.batching import Batch
from seqloader.stages.prefetching import Prefetch
from seqloader.stages.streamed import StreamStart
from seqloader.workers.jobs import WorkerContext

# Profiling stops early once it has taken this long.
_BUDGET_SECONDS = 5.0


@stored_as("Profile")
class Profile(Report):
    """A table of times. `bottleneck` names the slowest stage."""

    bottleneck: str


class Clock:
    """The time spent in one stage, the stages under it included."""

    def __init__(self, label: str, inner: Sequence["Clock"] = (), workers: int = 1) -> None:
        self.label = label
        self.inner = inner
        self.workers = workers  # how many share this work when the chain is iterated
        self.seconds = 0.0

    def time(self, function: Callable[..., Any], *arguments: Any) -> Any:
        start = perf_counter()
        try:
            return function(*arguments)
        finally:
            self.seconds += perf_counter() - start

    def own_seconds(self) -> float:
        return max(0.0, self.seconds - sum(clock.seconds for clock in self.inner))

    def in_reading_order(self) -> Iterator["Clock"]:
        for clock in self.inner:
            yield from clock.in_reading_order()
        yield self


class Timed:
    """A sequence whose reads run a clock."""

    def __init__(self, sequence: Any, clock: Clock) -> None:
        self._sequence = sequence
        self._clock = clock
        if reads_in_bulk(sequence):
            self.__getitems__ = lambda keys: clock.time(read_samples, sequence, keys, [NO_SAMPLE])

    def __len__(self) -> int:
        return len(self._sequence)

    def __getitem__(self, key: Any) -> Any:
        return self._clock.time(self._sequence.__getitem__, key)


class _TimedStream:
    """An iterator over a stream, whose reads run a clock."""

    def __init__(self, dataset: Any, clock: Clock) -> None:
        self._samples = iter(dataset)
        self._clock = clock

    def __iter__(self) -> "_TimedStream":
        return self

    def __next__(self) -> Any:
        return self._clock.time(next, self._samples)


class Instrumented(NamedTuple):
    sequence: Timed
    clock: Clock


def instrument(sequence: Any, workers: int = 1) -> Instrumented:
    """The same chain, with a clock on every stage."""
    sequence = unwrapped(sequence)
    if isinstance(sequence, Batch) and not isinstance(sequence.table(), str):
        # Clocks between these stages would keep them from being read by column.
        clock = Clock(f"{sequence.label}, by column", workers=workers)
        return Instrumented(Timed(sequence, clock), clock)
    shared_by = workers
    if workers == 1 and isinstance(sequence, Prefetch) and sequence.uses_workers():
        shared_by = sequence.executor.settings.num_workers
    inner = [instrument(source, shared_by) for source in sources_of(sequence)]
    clock = Clock(label_of(sequence), [each.clock for each in inner], workers)
    return Instrumented(Timed(with_sources(sequence, [e.sequence for e in inner]), clock), clock)


def profile(chain: Sequence[Any], count: int) -> Profile:
    timed, clock = instrument(chain)
    # They are spread out, as a chain may cost more in one part than another. The first warms up.
    spread = sorted({step * len(timed) // count for step in range(count)})
    positions = [0, *spread] if len(timed) else []
    return measure([clock], (timed[position] for position in positions), count, "item")


def profile_loader(config: LoaderConfig, count: int) -> Profile:
    return in_a_fork(partial(_profile_loader, config, count))


def _profile_loader(config: LoaderConfig, count: int) -> Profile:
    workers = 0 if skips_workers(config) else config.num_workers
    if workers and not config.has_threads:
        become_worker(config, 0, workers, base_seed=0)
    elif workers and config.worker_init_fn is not None:
        config.worker_init_fn(0)
    workers, sampler, dataset = max(1, workers), config.index_sampler, config.dataset
    label, inner = f"collate({name_of(config.collate_fn)})", []
    if config.is_stream:
        inner = [Clock(label_of(dataset), workers=workers)]
        dataset = _TimedStream(dataset, inner[0])
    elif config.batched and is_default_collate(config.collate_fn) and as_table(dataset):
        label = f"{label_of(dataset)}, by column"
    else:
        dataset, clock = instrument(dataset, workers)
        inner = [clock]
    start: Any = StreamStart() if config.is_stream else next_plan(sampler, config.batched)
    batches = replace(BatchesFactory.of(config), dataset=dataset)(
        EpochPlan(0, start or SamplerStart())
    )
    requests = iter(batches.requests() if start else sampler)
    sampling, making = Clock("sampler"), Clock(label, inner, workers)
    batches.begin(WorkerContext())

    def make_batches() -> Iterator[Any]:
        try:
            while True:
                yield making.time(batches.compute, sampling.time(next, requests), WorkerContext())
        except StopIteration:
            return

    return measure([sampling, making], make_batches(), count, "batch")


def measure(outermost: list[Clock], items: Iterable[Any], count: int, noun: str) -> Profile:
    """Read `count` items, which run the clocks, and report on them."""
    clocks = [each for clock in outermost for each in clock.in_reading_order()]
    done, start = 0, perf_counter()
    first = [0.0] * len(clocks)
    for done, _ in enumerate(islice(items, count + 1), 1):
        if done == 1:  # it pays for opening files and drawing orders
            first = [each.own_seconds() for each in clocks]
        elif perf_counter() - start > _BUDGET_SECONDS:
            break
    if not done:
        raise ValueError(f"There is nothing to profile: it has no {noun} at all.")
    later = [max(0.0, c.own_seconds() - cold) for c, cold in zip(clocks, first, strict=True)]
    times = [seconds / (done - 1) for seconds in later] if done > 1 else first
    rows = [
        (each.label, f"{seconds * 1000:.3f}", f"{seconds / sum(times):.0%}", str(each.workers))
        for each, seconds in zip(clocks, times, strict=True)
    ]
    slowest = max(zip(clocks, times, strict=True), key=lambda pair: pair[1] / pair[0].workers)[0]
    report = Profile(
        f"Time per {noun} in one process, as the mean of {max(1, done - 1)}",
        ["stage", ">ms", ">share", ">shared by"],
        rows,
        [f"The bottleneck is {slowest.label}."],
    )
    report.bottleneck = slowest.label
    return report
