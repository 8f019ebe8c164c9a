"""Choosing the fewest workers that keep the training loop from waiting.

Workers time each job with a `JobTimer`, which tells CPU time from time asleep. A `Meter` adds those
up, with the times of the deliveries, until they make a `Measurement`. The `Tuner` sees nothing but
measurements and the machine's limits. So the same one serves a running loader and the trials of
`diagnose`, and its tests run on a model of a machine.
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from seqloader.base import resources

Result = TypeVar("Result")

_MEASURED_SECONDS, _FIRST_SECONDS = 0.2, 0.05
_MEASURED_BATCHES, _FIRST_BATCHES = 8, 3
_ROUNDS = 4  # batches per worker. Workers deliver in bursts, so only whole rounds give a true rate.

MAX_WORKERS = 64
# Shares of the loop's time. They differ, so that noise does not move the number back and forth.
_NEGLIGIBLE, _WAITING = 0.02, 0.03
_MAX_GROWTH = 8
# It goes by the median of this many measurements, since a busy machine can spoil any one of them.
_REMEMBERED = 5
# A change that did not help is not tried again for this many measurements, doubling each time.
_FIRST_PAUSE, _LAST_PAUSE = 8, 256


class Usage(NamedTuple):
    """One job's seconds. Neither figure includes time spent waiting for a free core."""

    cpu: float
    io: float  # asleep, as on a disk, a socket or a lock


class JobTimer:
    """Times the jobs of the thread that made it."""

    def __init__(self, cpu_clock: Callable[[], float]) -> None:
        self._cpu_clock = cpu_clock
        self._delay = resources.seconds_waiting_for_a_core()

    def time(self, job: Callable[..., Result], *arguments: object) -> tuple[Result, Usage]:
        start, start_cpu = time.perf_counter(), self._cpu_clock()
        result = job(*arguments)
        elapsed, cpu = time.perf_counter() - start, self._cpu_clock() - start_cpu
        io = max(0.0, elapsed - cpu)
        if io > cpu / 10:  # or else the answer is not worth a system call
            before, self._delay = self._delay, resources.seconds_waiting_for_a_core()
            io = max(0.0, io - (self._delay - before))
        return result, Usage(cpu, io)


class Measurement(NamedTuple):
    """The mean seconds per batch, over some batches."""

    step: float  # in the training loop
    fetch: float  # in `next()`
    receive: float = 0.0  # the part of that which was not waiting for a worker
    cpu: float = 0.0  # in a worker
    io: float = 0.0  # in a worker
    startup: float = 0.0  # a share of what starting and stopping the epoch's workers took

    @property
    def period(self) -> float:
        return self.step + self.fetch + self.startup

    @property
    def work(self) -> float:
        return self.cpu + self.io


class Meter:
    """Adds up the times of deliveries and jobs, across epochs, until they make a measurement."""

    def __init__(self) -> None:
        self._delivered = 0  # in this epoch
        self._epoch_length = 0  # of the last one
        self._first_wait = self._last_wait = 0.0
        self._skipped_at_start = 1
        self.restart(1, 0)
        self._is_first = True  # which is brief, so that a poor start does not last

    def restart(self, workers: int, skipped: int) -> None:
        """Begin a measurement with that many workers, after that many deliveries."""
        self.is_full = self._is_first = False
        self._wanted, self._skipped = max(_MEASURED_BATCHES, _ROUNDS * workers), skipped
        self._batches = self._jobs = 0
        self._step = self._fetch = self._receive = self._cpu = self._io = self._seconds = 0.0

    def begin_epoch(self, workers: int) -> None:
        self._epoch_length, self._delivered = self._delivered, 0
        self._skipped_at_start = max(1, min(workers, self._epoch_length // 2))

    def end_epoch(self, seconds: float) -> None:
        """Note how long the workers took to stop."""
        self._last_wait = seconds

    def add(self, step: float, fetch: float, receive: float, startup: float) -> None:
        """Count a delivery, of an epoch whose `iter()` took `startup` seconds."""
        self._delivered += 1
        if self._delivered == 1:
            self._first_wait = startup + fetch
            self._seconds += startup + fetch
        if self._skipped:
            self._skipped -= 1
        elif self._delivered > self._skipped_at_start:
            self._batches += 1
            self._step += step
            self._fetch += fetch
            self._receive += receive
            self._seconds += step + fetch
            if self._is_first:
                is_long = self._batches >= _FIRST_BATCHES and self._seconds >= _FIRST_SECONDS
                is_full = is_long or self._batches >= self._wanted
            else:
                is_full = self._seconds >= _MEASURED_SECONDS and self._batches >= self._wanted
            self.is_full = is_full and self._jobs > 0

    def add_usage(self, usage: Usage) -> None:
        # A worker's first jobs pay for its imports and its page faults.
        if self._delivered and not self._skipped:
            self._jobs += 1
            self._cpu += usage.cpu
            self._io += usage.io

    def measurement(self) -> Measurement:
        batches, jobs, startup = self._batches, max(1, self._jobs), 0.0
        cpu, io = self._cpu / jobs, self._io / jobs
        if self._epoch_length:
            startup = (max(0.0, self._first_wait - cpu - io) + self._last_wait) / self._epoch_length
        step, fetch, receive = (each / batches for each in (self._step, self._fetch, self._receive))
        return Measurement(step, fetch, receive, cpu, io, startup)


class _Change(Enum):
    MORE = auto()
    FEWER = auto()


class _Trial(NamedTuple):
    """A change that is on trial, and how things were before it."""

    change: _Change
    workers: int
    before: Measurement


class _Pause(NamedTuple):
    """A time, in measurements, for which a kind of change is not tried again."""

    until: int
    length: int
    period: float  # the pause ends early if the loop's pace becomes very different


def workers_to_keep_up(work: float, step: float) -> int:
    """How many workers make a batch in each step, if each takes `work` seconds over one."""
    if work <= _NEGLIGIBLE * step:
        return 0
    return math.ceil(min(MAX_WORKERS, work / max(step, 1e-9)))


def is_worth_a_worker(work: float, receive: float) -> bool:
    """Whether receiving a batch takes the training process clearly less time than making it."""
    return work > 2 * receive


def most_workers(cpu: float, io: float) -> tuple[int, str]:
    """How many workers the cores allow, if a batch computes and waits that long, and why."""
    cores = resources.usable_cores()
    most = int(cores.share * (cpu + io) / max(cpu, 1e-9))
    if most >= MAX_WORKERS:
        return MAX_WORKERS, f"{MAX_WORKERS} is the most that it starts"
    return max(1, most), f"there is CPU for no more on {cores.source}"


class Tuner:
    """One loader's number of workers.

    The times of a batch and of a step suggest a number. That is kept only if the next measurement
    bears it out, since a disk, a lock or the memory's bandwidth may be what limits the rate.
    """

    def __init__(self) -> None:
        self.count = 1
        self.reason = "nothing has been measured yet"
        self.meter = Meter()
        self.brief_length: int | None = None  # of the last epoch, if that was soon over
        self._measurements = self._memory_measured_at = 0
        self._worker_memory = 0.0
        self._recent: deque[Measurement] = deque(maxlen=_REMEMBERED)
        self._recent_count = self.count  # the number of workers that those were made with
        self._trial: _Trial | None = None
        self._pauses: dict[_Change, _Pause] = {}

    def observe(self, now: Measurement, ceiling: int, worker_memory: Callable[[], float]) -> None:
        """Take a measurement that was made with `count` workers, and perhaps change that.

        It never goes above `ceiling`. `worker_memory` gives the bytes that one more would take.
        """
        self._measurements += 1
        if self._recent_count != self.count:
            self._recent_count = self.count
            self._recent.clear()
        self._recent.append(now)
        if len(self._recent) == 2:  # of which neither can outvote the other
            return
        now = Measurement(*map(statistics.median, zip(*self._recent, strict=True)))
        if self._trial is not None and not self._judge(self._trial, now):
            return
        count, reason = self._wanted(now), _times(now.work, now.step)
        if count > self.count and not self._is_paused(_Change.MORE, now):
            count, reason = self._within_limits(count, reason, now, ceiling, worker_memory)
        change = _Change.MORE if count > self.count else _Change.FEWER
        if count == self.count:
            self.reason = reason
        elif not self._is_paused(change, now):
            self._trial = _Trial(change, self.count, now)
            self.count, self.reason = count, reason

    def _wanted(self, now: Measurement) -> int:
        """The number that the times suggest, before the machine's limits are applied."""
        needed = workers_to_keep_up(now.work, now.step + now.receive)
        if needed and _is_waiting(now) and is_worth_a_worker(now.work, now.receive):
            return max(needed, self.count + 1)
        return max(1, min(self.count, math.ceil(1.05 * now.work / now.period)))

    def _within_limits(
        self,
        wanted: int,
        reason: str,
        now: Measurement,
        ceiling: int,
        worker_memory: Callable[[], float],
    ) -> tuple[int, str]:
        most, why = min(
            most_workers(now.cpu, now.io),
            (ceiling, f"the sampler is pulled only {ceiling} batches ahead"),
            key=lambda limit: limit[0],
        )
        if most > self.count:
            # Half is left, for workers that grow and for the training itself.
            room = resources.free_memory() / 2 / self._memory_of_a_worker(worker_memory)
            if self.count + room < most:
                most, why = self.count + int(room), "there is memory for no more"
        count = min(wanted, most, _MAX_GROWTH * self.count)
        return count, f"{reason}, and {why}" if count == most < wanted else reason

    def _memory_of_a_worker(self, measure: Callable[[], float]) -> float:
        """It is seldom measured, as that stalls a worker for as long as its pages take to count."""
        if not self._worker_memory or self._measurements >= self._memory_measured_at + _LAST_PAUSE:
            self._worker_memory, self._memory_measured_at = measure(), self._measurements
        return max(1.0, self._worker_memory)

    def _judge(self, trial: _Trial, now: Measurement) -> bool:
        """Keep the change, or undo some or all of it. Return whether it is kept."""
        self._trial, gain = None, trial.before.period / now.period
        if trial.change is _Change.FEWER:
            is_kept = gain > 1 - _WAITING or not _is_waiting(now)
            count, why = trial.workers, f"{self.count} worker(s) were slower"
        else:
            hoped = self.count / trial.workers - 1
            has_helped = gain > 1 + min(0.1, hoped / 4)
            is_kept = gain > 1 + hoped / 2 or not _is_waiting(now)
            count = (
                min(self.count, math.ceil(trial.workers * gain)) if has_helped else trial.workers
            )
            why = f"{self.count} worker(s) were {'little' if has_helped else 'no'} faster"
        if is_kept or count == self.count:
            if trial.change is _Change.MORE:
                self._pause(_Change.FEWER, now)
            return True
        self._pause(trial.change, trial.before if count == trial.workers else now)
        self.count, self.reason = count, why
        return False

    def _pause(self, change: _Change, now: Measurement) -> None:
        last = self._pauses.get(change)
        length = _FIRST_PAUSE if last is None else min(_LAST_PAUSE, 2 * last.length)
        self._pauses[change] = _Pause(self._measurements + length, length, now.period)

    def _is_paused(self, change: _Change, now: Measurement) -> bool:
        pause = self._pauses.get(change)
        if pause is None or self._measurements >= pause.until:
            return False
        return pause.period / 2 < now.period < pause.period * 2


def _is_waiting(now: Measurement) -> bool:
    return now.fetch - now.receive > _WAITING * now.period


def _times(work: float, step: float) -> str:
    return f"a batch takes {_milliseconds(work)} to make and a step takes {_milliseconds(step)}"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.2g} ms" if seconds < 0.01 else f"{seconds * 1000:,.0f} ms"
