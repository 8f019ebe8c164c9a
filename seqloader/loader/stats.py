"""How fast an epoch is going, and whether the training loop is waiting for it."""

from dataclasses import dataclass
from operator import length_hint
from typing import Any

from seqloader.batches.containers import children
from seqloader.resuming.courses import Course
from seqloader.stopwatch import Stopwatch


@dataclass(frozen=True)
class Stats:
    batches: int
    samples: int
    seconds: float
    samples_per_second: float
    waiting_share: float  # of `seconds`, spent inside `iter()` and `next()`

    def __str__(self) -> str:
        return (
            f"{self.samples:,} samples in {self.seconds:.2f} s: {self.samples_per_second:,.0f} per "
            f"second, with {self.waiting_share:.0%} of the time spent waiting for batches"
        )


class Meter(Stopwatch):
    """The iterator updates its attributes directly, since a call would show on small batches."""

    def __init__(self, course: Course | None, nominal_size: int) -> None:
        super().__init__()
        self.batches = 0
        self._course = course
        self._nominal_size = nominal_size
        self._stacked_samples = 0

    def started_up(self) -> None:
        self.waited_since(self.start)

    def count_stacked(self, batch: Any) -> None:
        """Count a batch that the default collate made of a stream, whose size nobody foresaw."""
        while parts := children(batch):
            if isinstance(first := next(iter(parts.values())), str | bytes):
                break  # a column of strings
            batch = first
        self._stacked_samples += length_hint(batch, self._nominal_size)

    def stats(self) -> Stats:
        seconds, samples = self.latest - self.start, self._samples()
        if not seconds:
            return Stats(0, 0, 0.0, 0.0, 0.0)
        return Stats(self.batches, samples, seconds, samples / seconds, self.waiting_share())

    def _samples(self) -> int:
        known = self._course and self._course.samples_in(self.batches)
        return known or self._stacked_samples or self.batches * self._nominal_size
