"""How much of an epoch a training loop has spent waiting."""

from time import perf_counter


class Stopwatch:
    def __init__(self) -> None:
        self.start = self.latest = perf_counter()
        self.waiting = 0.0

    def waited_since(self, moment: float) -> None:
        self.latest = perf_counter()
        self.waiting += self.latest - max(moment, self.start)

    def waiting_share(self) -> float:
        return self.waiting and self.waiting / (self.latest - self.start)
