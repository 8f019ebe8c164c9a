"""Choosing the fewest workers that keep the training loop from waiting."""

import math
import statistics
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from seqloader.base import resources
from seqloader.workers.usage import Measurement, Meter

MAX_WORKERS = 64
# Shares of the loop's time. They differ, so that noise does not move the number back and forth.
_NEGLIGIBLE, _WAITING = 0.02, 0.03
_MAX_GROWTH = 8
# It goes by the median of this many measurements, since a busy machine can spoil any one of them.
_REMEMBERED = 5
# A change that did not help is not tried again for this many measurements, doubling each time.
_FIRST_PAUSE, _LAST_PAUSE = 8, 256


class _Change(Enum):
    MORE = auto()
    FEWER = auto()


class _Trial(NamedTuple):
    """A change that is on trial, and how things were before it."""

    change: _Change
    workers: int
    before: Measurement


class _Pause(NamedTuple):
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
        self._measurements = self._memory_measured_at = 0
        self._worker_memory = 0.0
        self._recent: deque[Measurement] = deque(maxlen=_REMEMBERED)
        self._recent_count = self.count  # the number of workers that those were made with
        self._trial: _Trial | None = None
        self._pauses: dict[_Change, _Pause] = {}

    def observe(self, now: Measurement, ceiling: int, worker_memory: Callable[[], float]) -> None:
        """Take a measurement that was made with `count` workers, and perhaps change that."""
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
