"""Where a chain spends its time, stage by stage."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

from seqloader.reports import Report
from seqloader.sources.composites import unwrapped
from seqloader.sources.take import NO_SAMPLE, read_samples, reads_in_bulk
from seqloader.stages.batches import Batch
from seqloader.stages.prefetching import Prefetch
from seqloader.stages.tree import label_of, sources_of, with_sources

# Profiling stops early once it has taken this long.
_BUDGET_SECONDS = 5.0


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
    def __init__(self, sequence: Any, clock: Clock) -> None:
        self._sequence = sequence
        self._clock = clock
        if reads_in_bulk(sequence):
            self.__getitems__ = lambda keys: clock.time(read_samples, sequence, keys, [NO_SAMPLE])

    def __len__(self) -> int:
        return len(self._sequence)

    def __getitem__(self, key: Any) -> Any:
        return self._clock.time(self._sequence.__getitem__, key)


class Instrumented(NamedTuple):
    sequence: Timed
    clock: Clock


def instrument(sequence: Any, workers: int = 1) -> Instrumented:
    """The same chain, with a clock on every stage."""
    sequence = unwrapped(sequence)
    if isinstance(sequence, Batch) and sequence.fetcher.table is not None:
        # Clocks between these stages would keep them from being read by column.
        clock = Clock(f"{sequence.label}, by column", workers=workers)
        return Instrumented(Timed(sequence, clock), clock)
    shared_by = workers
    if workers == 1 and isinstance(sequence, Prefetch) and sequence.needs_workers():
        shared_by = sequence.settings.nworkers
    inner = [instrument(source, shared_by) for source in sources_of(sequence)]
    clock = Clock(label_of(sequence), [each.clock for each in inner], workers)
    return Instrumented(Timed(with_sources(sequence, [e.sequence for e in inner]), clock), clock)


def profile(chain: Sequence[Any], count: int) -> Profile:
    timed, clock = instrument(chain)
    # They are spread out, as a chain may cost more in one part than another. The first warms up.
    spread = sorted({step * len(timed) // count for step in range(count)})
    positions = [0, *spread] if len(timed) else []
    return measure([clock], (timed[position] for position in positions), count, "item")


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
