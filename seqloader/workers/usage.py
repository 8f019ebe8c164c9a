"""Timing the workers and the training loop, for a loader that chooses its number of workers."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from seqloader.base import resources

Result = TypeVar("Result")

_MEASURED_SECONDS, _FIRST_SECONDS = 0.2, 0.05
_MEASURED_BATCHES, _FIRST_BATCHES = 8, 3
_ROUNDS = 4  # batches per worker. Workers deliver in bursts, so only whole rounds give a true rate.


class Usage(NamedTuple):
    """One job's seconds. Neither figure includes time spent waiting for a free core."""

    cpu: float
    io: float  # asleep, as on a disk, a socket or a lock


class JobTimer:
    """Times the jobs of the thread that made it."""

    def __init__(self, cpu_clock: Callable[[], float]) -> None:
        self._cpu_clock = cpu_clock
        self._delay = resources.seconds_waiting_for_a_core()

    def time(self, job: Callable[..., Result], *arguments: Any) -> tuple[Result, Usage]:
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
