"""Where a prefetch stage computes its items: in the caller, or in a pool of workers."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, Self

from seqloader.workers.jobs import Producer, WorkerContext, snapshot
from seqloader.workers.pool import WorkerPool
from seqloader.workers.scheduler import Policy, Scheduler


class Run(Protocol):
    """An iterator that goes on after an error."""

    taken: int  # how many items it has delivered, or raised the error of

    def __iter__(self) -> Self: ...
    def __next__(self) -> Any: ...


class Executor(Protocol):
    def run(self, producer: Producer, requests: Iterable[Any]) -> Run:
        """Start computing the requested items."""

    def is_reusable(self) -> bool:
        """Whether another `run` would carry on with the same workers."""

    def close(self) -> None:
        """Stop the persistent workers. Others stop with their iterator."""


class InCaller:
    """Computes each item when it is asked for, pulling requests `lookahead` items early."""

    def __init__(self, lookahead: int = 0) -> None:
        self._lookahead = lookahead

    def run(self, producer: Producer, requests: Iterable[Any]) -> Run:
        producer.begin(context := WorkerContext())
        if self._lookahead:
            requests = _PulledAhead(iter(requests), self._lookahead)
        return _Computing(producer, iter(requests), context)

    def is_reusable(self) -> bool:
        return True

    def close(self) -> None:
        pass


class Pool:
    """Computes items on workers: a fresh pool for each run, or one that persists."""

    def __init__(self, hire: Callable[[], WorkerPool], policy: Policy) -> None:
        self._hire = hire
        self._policy = policy
        self._persistent: WorkerPool | None = None
        self._latest: Callable[[], Scheduler | None] = lambda: None

    def run(self, producer: Producer, requests: Iterable[Any]) -> Run:
        pool = self._persistent or self._hire()
        if self._policy.persistent:
            self._persistent = pool
        scheduler = Scheduler(pool, self._policy, producer, requests)
        self._latest = weakref.ref(scheduler)
        return scheduler

    def is_busy(self) -> bool:
        """Whether someone still holds the latest run, and it has items left."""
        scheduler = self._latest()
        return scheduler is not None and scheduler.has_items_left() and self.is_reusable()

    def is_reusable(self) -> bool:
        return self._persistent is not None and self._persistent.is_healthy()

    def close(self) -> None:
        if self._persistent is not None:
            self._persistent.close()


class _Computing:
    def __init__(self, producer: Producer, requests: Iterator[Any], context: WorkerContext) -> None:
        self.taken = 0
        self._compute = producer.compute
        self._requests = requests
        self._context = context

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        request = next(self._requests)
        self.taken += 1
        return self._compute(request, self._context)


class _PulledAhead:
    """Pulls from a sampler exactly when a pool with that many outstanding jobs would."""

    def __init__(self, requests: Iterator[Any], count: int) -> None:
        self._requests = requests
        self._queue: deque[Any] = deque()
        for _ in range(count):
            self._pull()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._queue:
            raise StopIteration
        self._pull()
        return self._queue.popleft()

    def _pull(self) -> None:
        try:  # noqa: SIM105  # `suppress` would add three calls to every batch
            self._queue.append(snapshot(next(self._requests)))
        except StopIteration:
            pass
