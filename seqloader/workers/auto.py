"""The executor for `num_workers="auto"`: it measures each run, and changes its workers to suit.

What an epoch sees must not depend on that. So each epoch is read from copies of the dataset as it
was when the epoch began: workers get a new copy for every epoch, those that are added later get
the same one, and the caller, whose dataset may be edited at any time, is never one of them.
"""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from time import perf_counter, thread_time
from typing import Any, Self, cast

from seqloader.workers.balancing import BalancingScheduler
from seqloader.workers.executor import ExecutorSettings, PoolExecutor, PoolRegistry, Run
from seqloader.workers.jobs import Task, WorkerConfig, snapshot
from seqloader.workers.scheduler import Scheduler
from seqloader.workers.tuning import MAX_WORKERS

CHEAP = "these arrays in memory are quicker to copy than to send"


class AutoExecutor(PoolExecutor):
    """Computes items on a pool, with as many workers as the registry's tuner says.

    `lookahead` is how far ahead to pull a sampler that may adapt as it is pulled. That is fixed,
    or the sampler's keys would depend on the number of workers.
    """

    def __init__(
        self, settings: ExecutorSettings, registry: PoolRegistry, lookahead: int | None
    ) -> None:
        super().__init__(settings, registry)
        self.tuner = registry.tuner
        self.lookahead = lookahead
        self.jobs_per_worker = settings.depth // settings.num_workers

    def run(self, task: Task) -> Run:
        if self.uses_workers(task.producer):
            self.tuner.count = self.tuner.count or 1
            return _AutoRun(self, task)
        self.tuner.count, self.tuner.reason = 0, CHEAP
        self._stop_persistent()
        self._persistent = None
        return super().run(task)

    def _is_fit(self, scheduler: Scheduler, task: Task) -> bool:
        return scheduler.pool.renew(self._config_for(task))

    def _config_for(self, task: Task) -> WorkerConfig:
        return super()._config_for(task)._replace(is_tuned=True)

    def _start(self, task: Task) -> Scheduler:
        count, settings = self.tuner.count, self.settings
        pool = self._registry.start(settings._replace(num_workers=count), self._config_for(task))
        return BalancingScheduler(pool, count * self.jobs_per_worker, True, settings.timeout)


class _AutoRun:
    """A `Run` that times its deliveries for the tuner, and resizes its pool as that decides."""

    def __init__(self, executor: AutoExecutor, task: Task) -> None:
        self._executor, self._tuner, self._meter = executor, executor.tuner, executor.tuner.meter
        started_at = perf_counter()
        lookahead = executor.lookahead
        self._pulls = None if lookahead is None else _SteadyPulls(task.requests, lookahead)
        self._lock = threading.RLock()
        self._meter.begin_epoch(self._tuner.count)
        self._run = executor._run_on_workers(task._replace(requests=self._pulls or task.requests))
        self._scheduler = cast(BalancingScheduler, self._run.scheduler)
        self._resize()
        self._startup, self._left_at = perf_counter() - started_at, 0.0

    @property
    def taken(self) -> int:
        return self._run.taken

    def poll(self) -> bool:
        return self._run.poll()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._lock:  # several threads may share one iterator
            asked_at, meter, usages = perf_counter(), self._meter, self._scheduler.pool.usages
            if meter.is_full:
                self._tune()
            if self._pulls is not None:
                self._pulls.pull_for(self.taken + 1)
            cpu = thread_time()
            try:
                item = next(self._run)
            except StopIteration:
                meter.end_epoch(perf_counter() - asked_at)
                raise
            receive = thread_time() - cpu
            while usages:
                meter.add_usage(usages.popleft())
            now = perf_counter()
            if not self._scheduler.is_resizing():
                meter.add(asked_at - self._left_at, now - asked_at, receive, self._startup)
            self._left_at = now
            return item

    def _tune(self) -> None:
        tuner, before = self._tuner, self._tuner.count
        ceiling = self._executor.lookahead or MAX_WORKERS
        tuner.observe(self._meter.measurement(), ceiling, self._scheduler.pool.memory_per_worker)
        # The jobs that are outstanding at a change say nothing about the new number.
        outstanding = max(tuner.count, before) * self._executor.jobs_per_worker
        self._meter.restart(tuner.count, 0 if tuner.count == before else 1 + outstanding)
        self._resize()

    def _resize(self) -> None:
        count = self._tuner.count
        self._scheduler.resize(self._run, count, count * self._executor.jobs_per_worker)


class _SteadyPulls:
    """A sampler's requests, pulled a fixed number ahead of the deliveries. It may run dry."""

    def __init__(self, requests: Iterable[Any], lookahead: int) -> None:
        self._requests = iter(requests)
        self._lookahead = lookahead
        self._pulled = 0
        self._queue: deque[Any] = deque()
        self.pull_for(0)

    def pull_for(self, deliveries: int) -> None:
        with suppress(StopIteration):
            while self._pulled < deliveries + self._lookahead:
                self._queue.append(snapshot(next(self._requests)))
                self._pulled += 1

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not self._queue:
            raise StopIteration
        return self._queue.popleft()
