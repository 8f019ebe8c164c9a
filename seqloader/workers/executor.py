"""Where a prefetch stage computes its items: inline, on a pool of workers or on a cluster."""

import multiprocessing
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

from seqloader.base.generators import draw_seed
from seqloader.batches.memory import HEAP, HELD_HEAP, Memory, Recycler, recycler
from seqloader.workers.balancing import BalancingScheduler
from seqloader.workers.cluster import Cluster
from seqloader.workers.cluster_pool import ClusterPool, ClusterScheduler
from seqloader.workers.jobs import (
    INTERRUPTED,
    Producer,
    Task,
    WorkerConfig,
    WorkerContext,
    snapshot,
)
from seqloader.workers.pool import WorkerPool
from seqloader.workers.portable import PROCESS_POOL
from seqloader.workers.scheduler import PoolRun, Scheduler
from seqloader.workers.shared_memory import Slots
from seqloader.workers.thread_pool import ThreadPool
from seqloader.workers.tuning import Tuner


class ExecutorSettings(NamedTuple):
    """How many workers to run, of what kind, and how far ahead."""

    num_workers: int = 0
    depth: int = 0  # how many jobs are outstanding
    threads: bool = False
    persistent: bool = False
    start_hook: Callable[[int], object] | None = None
    base_seed: int | None = None  # None to draw one whenever processes start
    in_order: bool = True
    timeout: float = 0  # 0 for none
    multiprocessing_context: Any = None
    any_worker: bool = False  # whether an item is the same whichever worker computes it
    cluster: Cluster | None = None  # whose workers stand in for those of `num_workers`
    is_depth_per_worker: bool = False  # of that cluster, however many it has


class Run(Protocol):
    """An iterator over one task's items, which goes on after an error."""

    @property
    def taken(self) -> int:
        """How many items it has delivered, or raised the error of."""

    def poll(self) -> bool:
        """Take the workers' replies, from any thread and without waiting. True if more are due."""

    def __iter__(self) -> Self: ...
    def __next__(self) -> Any: ...


class Closable(Protocol):
    def close(self) -> None: ...


class Executor(Protocol):
    """Runs jobs for a prefetch stage."""

    settings: ExecutorSettings

    def run(self, task: Task) -> Run:
        """Start computing the requested items."""

    def uses_workers(self, producer: Producer) -> bool: ...

    def is_reusable(self) -> bool:
        """Whether another `run` would carry on with the same workers."""

    def close_with_workers(self, helper: Closable) -> None:
        """Have something that serves a run closed whenever all the workers are."""

    def close(self) -> None:
        """Stop the persistent workers. Others stop with their run."""


class PoolRegistry:
    """The pools that are running for one loader or prefetch stage, and the slots that they fill."""

    def __init__(self) -> None:
        self._slots = Slots()
        self._tuner: Tuner | None = None
        # Not a WeakSet, whose callbacks could swallow a Ctrl-C at the end of any epoch.
        self._pools: list[weakref.ref[Closable]] = []

    @property
    def tuner(self) -> Tuner:
        """What has been learned about the number of workers, which outlasts any pool."""
        self._tuner = self._tuner or Tuner()
        return self._tuner

    def start(self, settings: ExecutorSettings, config: WorkerConfig) -> WorkerPool:
        size, context = settings.num_workers, settings.multiprocessing_context
        pool: WorkerPool = (
            ThreadPool(size, config)
            if settings.threads
            else PROCESS_POOL(size, config, context, self._slots)
        )
        self.add(pool)
        return pool

    def add(self, running: Closable) -> None:
        """Close this along with the pools, if it is still there then."""
        self._pools.append(weakref.ref(running))
        for gone in [reference for reference in self._pools if reference() is None]:
            with suppress(ValueError):  # another thread got there first
                self._pools.remove(gone)

    def close(self) -> None:
        for reference in list(self._pools):
            if (pool := reference()) is not None:
                pool.close()
        self._slots.clear()


def make_executor(settings: ExecutorSettings, registry: PoolRegistry | None = None) -> Executor:
    """The executor for some settings. Without a `registry`, closing it frees its slots too."""
    if settings.cluster is not None:
        return ClusterExecutor(settings, registry)
    return PoolExecutor(settings, registry) if settings.num_workers else InlineExecutor(settings)


class InlineExecutor:
    """Computes each item in the caller when it is asked for, pulling requests `depth` early."""

    def __init__(self, settings: ExecutorSettings) -> None:
        self.settings = settings

    def run(self, task: Task) -> Run:
        return InlineRun(task, self.settings.depth)

    def uses_workers(self, producer: Producer) -> bool:
        return False

    def is_reusable(self) -> bool:
        return True

    def close_with_workers(self, helper: Closable) -> None:
        pass

    def close(self) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return make_executor, (self.settings,)


class PoolExecutor(InlineExecutor):
    """Computes items on workers: a new pool for each run, or one that persists.

    It starts none for items that are cheaper to make than to send.
    """

    def __init__(self, settings: ExecutorSettings, registry: PoolRegistry | None) -> None:
        super().__init__(settings)
        self._owns_registry = registry is None
        self._registry = registry or PoolRegistry()
        self._persistent: Scheduler | None = None

    def run(self, task: Task) -> Run:
        if self._persistent is None and not self.uses_workers(task.producer):
            return InlineRun(
                task, self.settings.depth, HEAP if self.settings.threads else HELD_HEAP
            )
        return self._run_on_workers(task)

    def _run_on_workers(self, task: Task) -> PoolRun:
        if not self.settings.persistent:
            return self._start(task).run(task, then_close=True)
        scheduler = self._persistent if self.is_reusable() else None
        if scheduler is not None and scheduler.is_busy():
            # Two iterators over a list are independent, so the second gets workers of its own.
            return self._start(task).run(task, then_close=True)
        if scheduler is None or not self._is_fit(scheduler, task):
            self._stop_persistent()
            scheduler = self._persistent = self._start(task)
        return scheduler.run(task, then_close=False)

    def _is_fit(self, scheduler: Scheduler, task: Task) -> bool:
        return True

    def uses_workers(self, producer: Producer) -> bool:
        return self.settings.start_hook is not None or not producer.is_cheap()

    def is_reusable(self) -> bool:
        scheduler = self._persistent
        return self.settings.persistent and (scheduler is None or scheduler.pool.is_healthy())

    def close_with_workers(self, helper: Closable) -> None:
        self._registry.add(helper)

    def close(self) -> None:
        self._stop_persistent()
        if self._owns_registry:
            self._registry.close()

    def _start(self, task: Task) -> Scheduler:
        settings = self.settings
        pool = self._registry.start(settings, self._config_for(task))
        scheduler = BalancingScheduler if settings.any_worker else Scheduler
        return scheduler(pool, settings.depth, settings.in_order, settings.timeout)

    def _config_for(self, task: Task) -> WorkerConfig:
        if (seed := self.settings.base_seed) is None:
            seed = 0 if self.settings.threads else draw_seed(None)
        return WorkerConfig(task.factory, self.settings.start_hook, seed)

    def _stop_persistent(self) -> None:
        if self._persistent is not None:
            self._persistent.pool.close()


class ClusterExecutor(PoolExecutor):
    """Computes items on the workers of a Dask cluster."""

    def close(self) -> None:
        super().close()
        if self._owns_registry and self.settings.cluster is not None:
            self.settings.cluster.close()

    def _start(self, task: Task) -> Scheduler:
        settings, config = self.settings, self._config_for(task)
        assert settings.cluster is not None
        context = settings.multiprocessing_context or multiprocessing.get_context()
        method = None if settings.threads else context.get_start_method()
        pool = ClusterPool(settings.cluster, config, settings.persistent, method)
        self._registry.add(pool)
        depth = settings.depth, settings.is_depth_per_worker
        return ClusterScheduler(pool, *depth, settings.timeout)


class InlineRun:
    """A `Run` that computes each item in the caller."""

    def __init__(self, task: Task, depth: int, memory: Memory = HEAP) -> None:
        self.taken = 0
        self._context = WorkerContext(memory)
        self._recycler: Recycler | None = recycler()  # it has buffers only while it is held
        self._compute = task.producer.compute
        task.producer.begin(self._context)
        requests = iter(task.requests)
        if (hand_over := task.hand_over) is not None:  # a request becomes its outcome when pulled
            compute, context = self._compute, self._context

            def outcome_of(request: Any) -> Any:
                return hand_over(partial(compute, snapshot(request), context))

            requests = map(outcome_of, requests)
            self._compute = lambda request, context: request()
        self._requests = _PulledAhead(requests, depth) if depth else requests

    def poll(self) -> bool:
        return False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            request = next(self._requests)
            self.taken += 1
            return self._compute(request, self._context)
        except StopIteration:
            self._recycler = None
            raise
        except Exception:
            raise
        except BaseException:
            self._requests = INTERRUPTED
            raise


class _PulledAhead:
    """An iterator that pulls from a sampler when a pool with `count` outstanding jobs would."""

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
