"""How fast an epoch goes, and how much of it the training loop spends waiting."""

from dataclasses import dataclass
from time import perf_counter

from seqloader.base.stored import stored_as


@stored_as("Stats")
@dataclass(frozen=True)
class Stats:
    """The rate of an epoch so far, and how long the training loop has waited for it."""

    batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    samples_per_second: float = 0.0
    waiting_share: float = 0.0  # of `seconds`, spent inside `iter()` and `next()`
    num_workers: int = 0
    reason: str = ""  # why that many, with num_workers="auto"

    def __str__(self) -> str:
        choice = f"; {self.num_workers} worker(s), as {self.reason}" if self.reason else ""
        return (
            f"{self.samples:,} samples in {self.seconds:.2f} s: {self.samples_per_second:,.0f} per "
            f"second, with {self.waiting_share:.0%} of the time spent waiting for batches{choice}"
        )


class EpochStats:
    """Counts an epoch's batches, and the time spent waiting for them."""

    batches = 0

    def __init__(self) -> None:
        self.start = self.latest = perf_counter()
        self.waiting = 0.0

    def waited_since(self, moment: float) -> None:
        self.latest = now = perf_counter()
        self.waiting += now - moment

    def summary(self, samples: int) -> Stats:
        if not (seconds := self.latest - self.start):
            return Stats()
        return Stats(self.batches, samples, seconds, samples / seconds, self.waiting / seconds)
