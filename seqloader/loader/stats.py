"""How fast an epoch is going, and whether the training loop is waiting for it."""

from dataclasses import dataclass
from time import perf_counter

from seqloader.samplers.orders import Plan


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


class Meter:
    """The iterator updates its attributes directly, since a call would show on small batches."""

    def __init__(self, plan: Plan | None, nominal_size: int) -> None:
        self.batches = 0
        self.waiting = 0.0
        self.latest = self._start = perf_counter()
        self._plan = plan
        self._nominal_size = nominal_size
        self._requests = self._requested_samples = 0

    def started_up(self) -> None:
        self.latest = perf_counter()
        self.waiting = self.latest - self._start

    def count_request(self, size: int) -> None:
        self._requests += 1
        self._requested_samples += size

    def stats(self) -> Stats:
        seconds, samples = self.latest - self._start, self._samples()
        if not seconds:
            return Stats(0, 0, 0.0, 0.0, 0.0)
        return Stats(self.batches, samples, seconds, samples / seconds, self.waiting / seconds)

    def _samples(self) -> int:
        if self._requests:  # exact once the epoch has ended
            return round(self.batches * self._requested_samples / self._requests)
        if self._plan is not None and self.batches:
            return min(self.batches * self._plan.batch_size, len(self._plan.order))
        return self.batches * self._nominal_size
