"""The executor for `num_workers="auto"`: it measures each run, and changes its workers to suit."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from time import perf_counter, thread_time
from typing import Any, Self

from seqloader.sources.reachable import reachable_values
from seqloader.workers.balancing import BalancingScheduler
from seqloader.workers.executors import ExecutorSettings, InlineRun, PoolExecutor, PoolRegistry, Run
from seqloader.workers.jobs import Task, WorkerConfig
from seqloader.workers.scheduler import PoolRun, Scheduler, snapshot
from seqloader.workers.tuning import MAX_WORKERS
from seqloader.workers.usage import Usage

CHEAP = "these arrays in memory are quicker to copy than to send"


class AutoExecutor(PoolExecutor):
    """Computes items in the caller or on a pool, with as many workers as the registry's tuner says.

    `lookahead` is how far ahead to pull a sampler that may adapt as it is pulled. That is fixed,
    or the sampler's keys would depend on the number of workers.
    """

    def __init__(
        self, settings: ExecutorSettings, registry: PoolRegistry, lookahead: int | None
    ) -> None:
        super().__init__(settings, registry)
        self.tuner = registry.tuner
        self.lookahead = lookahead
        self._stamps: list[Any] = []
        self.jobs_per_worker = settings.depth // settings.num_workers
        if settings.start_hook is not None:
            self.tuner.require_a_worker("worker_init_fn needs a worker")
        elif settings.timeout:
            self.tuner.require_a_worker("timeout needs a worker")

    def run(self, task: Task) -> Run:
        if self.uses_workers(task.producer):
            if self.settings.persistent:
                self._stop_if_changed(task.factory)
            return _AutoRun(self, task)
        self.tuner.settle(0, CHEAP)
        return super().run(task)

    def run_as_tuned(self, task: Task) -> InlineRun | PoolRun:
        if self.tuner.count:
            return self._run_on_workers(task)
        self._stop_persistent()
        self._persistent = None
        return InlineRun(task._replace(hand_over=None), 0)

    def _stop_if_changed(self, factory: Any) -> None:
        """Stop workers whose dataset is out of date, since new ones and the caller would differ."""
        found = reachable_values(dataset=factory.dataset, collate_fn=factory.collate_fn)
        # Workers are told of the epoch.
        values = [value for path, value in found if not path.endswith((".epoch", "._epoch"))]
        if (stamps := list(map(_stamp_of, values))) != self._stamps:
            self._stop_persistent()
            self._persistent, self._stamps = None, stamps
            self._stamped = values  # so that no other object takes one's id

    def _start(self, task: Task) -> Scheduler:
        count, settings = self.tuner.count, self.settings
        config = WorkerConfig(task.factory, settings.start_hook, settings.base_seed or 0, True)
        pool = self._registry.start(settings._replace(num_workers=count), config)
        return BalancingScheduler(pool, count * self.jobs_per_worker, True, settings.timeout)


def _stamp_of(value: Any) -> Any:
    """What differs once an attribute has been assigned to, or a container has grown."""
    if type(value) in (int, float, str):
        return repr(value)
    return id(value), len(value) if type(value) in (list, dict) else None


class _AutoRun:
    """A `Run` that passes its requests between the caller and a pool as the tuner decides."""

    def __init__(self, executor: AutoExecutor, task: Task) -> None:
        self._executor, self._tuner, self._meter = executor, executor.tuner, executor.tuner.meter
        started_at = perf_counter()
        lookahead = executor.lookahead
        self._pulls = None if lookahead is None else _SteadyPulls(task.requests, lookahead)
        self._task = task._replace(requests=self._pulls or iter(task.requests))
        self._taken_before = 0
        self._lock = threading.RLock()
        self._meter.begin_epoch(self._tuner.count, executor.settings.persistent)
        self._start()
        self._startup, self._left_at = perf_counter() - started_at, 0.0

    @property
    def taken(self) -> int:
        return self._taken_before + self._run.taken

    def poll(self) -> bool:
        return self._run.poll()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._lock:  # several threads may share one iterator
            return self._deliver()

    def _deliver(self) -> Any:
        asked_at, meter = perf_counter(), self._meter
        if meter.is_full:
            self._tune()
        if self._pulls is not None:
            self._pulls.pull_for(self.taken + 1)
        if self._scheduler is None and threading.current_thread() is not threading.main_thread():
            self._tuner.require_a_worker("only the main thread may seed the global generators")
        if self._count != self._tuner.count:
            self._resize()
        if self._scheduler is None:
            item, receive = self._compute(), 0.0
        else:
            cpu = thread_time()
            try:
                item = next(self._run)
            except StopIteration:
                if self._count:
                    meter.end_epoch(perf_counter() - asked_at)
                    raise
                self._switch()  # the workers have finished what they had been given
                return self._deliver()
            receive = thread_time() - cpu
            self._note_usages(self._scheduler.pool.usages)
        now = perf_counter()
        if self._scheduler is None or (self._count and not self._scheduler.is_resizing()):
            meter.add(asked_at - self._left_at, now - asked_at, receive, self._startup)
        self._left_at = now
        return item

    def _compute(self) -> Any:
        item, hand_over = next(self._run), self._task.hand_over
        # Only the finished item is handed over, as another thread could not seed its draws.
        return item if hand_over is None else hand_over(lambda: item)()

    def _note_usages(self, usages: deque[Usage]) -> None:
        while usages:
            self._meter.add_usage(usage := usages.popleft())
            if usage.keeps_files_open:
                # Workers that were forked after the caller had opened them would share them.
                self._tuner.require_a_worker("the dataset keeps files or connections open")

    def _tune(self) -> None:
        scheduler, before = self._scheduler, self._tuner.count
        self._tuner.observe(
            self._meter.measurement(),
            self._executor.lookahead or MAX_WORKERS,
            (lambda: 0.0) if scheduler is None else scheduler.pool.memory_per_worker,
        )
        count = self._tuner.count
        # The jobs that are outstanding at a change say nothing about the new number.
        skipped = 0 if count == before else 1 + max(count, before) * self._executor.jobs_per_worker
        self._meter.restart(count, skipped)

    def _start(self) -> None:
        self._run = self._executor.run_as_tuned(self._task._replace(first=self._taken_before))
        self._scheduler: Any = self._run.scheduler if isinstance(self._run, PoolRun) else None
        self._count = self._tuner.count
        if self._scheduler is not None:
            self._resize()

    def _switch(self) -> None:
        taken = self.taken
        self._run.taken, self._taken_before = 0, taken
        self._start()

    def _resize(self) -> None:
        if self._scheduler is None:
            self._switch()
        else:
            self._count = count = self._tuner.count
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
