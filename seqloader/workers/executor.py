"""The executor: it computes the items of a prefetch stage, in the training process or on workers.

This is the way into the package. A stage describes an epoch as a `Task`, and `Executor.run` returns
an iterator over its items. For each epoch the executor decides whether workers are needed, on which
pool they run, and by which policy a `Scheduler` hands out their jobs.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple, Protocol

from seqloader.base.generators import draw_seed
from seqloader.batches.memory import HEAP, HELD_HEAP, Memory, Recycler, recycler
from seqloader.workers.cluster import Cluster
from seqloader.workers.jobs import (
    INTERRUPTED,
    Outcome,
    Producer,
    Task,
    WorkerConfig,
    WorkerContext,
    snapshot,
)
from seqloader.workers.policies import AnyWorker, Tuned, Turns
from seqloader.workers.pool import WorkerPool
from seqloader.workers.portable import PROCESS_POOL
from seqloader.workers.scheduler import Policy, Scheduler
from seqloader.workers.shared_memory import Slots
from seqloader.workers.thread_pool import ThreadPool
from seqloader.workers.tuning import Tuner

# Why no workers start for a producer that `is_cheap`.
CHEAP = "these arrays in memory are quicker to copy than to send"


class ExecutorSettings(NamedTuple):
    """How many workers to run, of what kind, and how far ahead. Pickles hold the fields' names."""

    num_workers: int = 0
    depth: int = 0  # how many jobs are outstanding
    threads: bool = False
    persistent: bool = False
    start_hook: Callable[[int], object] | None = None
    base_seed: int | None = None  # None to draw one whenever processes start
    in_order: bool = True
    timeout: float = 0  # 0 for none
    multiprocessing_context: BaseContext | None = None
    any_worker: bool = False  # whether an item is the same whichever worker computes it
    cluster: Cluster | None = None  # whose workers stand in for those of `num_workers`
    is_depth_per_worker: bool = False  # of that cluster, however many it has
    # Whether the number of workers follows measurements, each with `depth // num_workers` jobs.
    is_tuned: bool = False
    lookahead: int | None = None  # if so, how far ahead to pull requests that may adapt


class Run(Protocol):
    """An iterator over one task's items, which goes on after an error."""

    @property
    def taken(self) -> int:
        """How many items it has delivered, or raised the error of."""

    def poll(self) -> bool:
        """Take the workers' replies, from any thread and without waiting. True if more are due."""

    def __iter__(self) -> Iterator[Any]: ...
    def __next__(self) -> Any: ...


class Closable(Protocol):
    def close(self) -> None: ...


class PoolRegistry:
    """What one loader or prefetch stage keeps for its workers, from one executor to the next.

    A loader makes a new executor whenever its settings may have changed. The slots and the tuner's
    findings are worth keeping longer, and `close()` has to reach every pool that still runs.
    """

    def __init__(self) -> None:
        self.slots = Slots()
        # Not a WeakSet, whose callbacks could swallow a Ctrl-C at the end of any epoch.
        self._pools: list[weakref.ref[Closable]] = []

    @cached_property
    def tuner(self) -> Tuner:
        return Tuner()

    def add(self, running: Closable) -> None:
        """Have `close` stop a pool, or a thread that serves one, if it is still there then."""
        self._pools.append(weakref.ref(running))
        for gone in [reference for reference in self._pools if reference() is None]:
            with suppress(ValueError):  # another thread got there first
                self._pools.remove(gone)

    def close(self) -> None:
        for reference in list(self._pools):
            if (pool := reference()) is not None:
                pool.close()
        self.slots.clear()


class Executor:
    """Runs a prefetch stage's tasks: each on new workers, on persistent ones, or on none.

    Nothing starts before the first `run`. An executor that is given no `registry` makes its own,
    and then `close` stops all its runs and frees their memory.
    """

    def __init__(self, settings: ExecutorSettings, registry: PoolRegistry | None = None) -> None:
        self.settings = settings
        self.registry = registry or PoolRegistry()
        self._owns_registry = registry is None
        self._persistent: Scheduler | None = None

    def run(self, task: Task) -> Run:
        """Start computing the requested items."""
        settings = self.settings
        if not settings.num_workers:
            return InlineRun(task, settings.depth, HEAP)
        # Persistent workers go on with the dataset that they have, unless each epoch renews it.
        has_copies = self._persistent is not None and not settings.is_tuned
        if has_copies or self.uses_workers(task.producer):
            return self._run_on_workers(task)
        if settings.is_tuned:
            self.registry.tuner.count, self.registry.tuner.reason = 0, CHEAP
            self._stop_persistent()
            self._persistent = None
        return InlineRun(task, settings.depth, HEAP if settings.threads else HELD_HEAP)

    def uses_workers(self, producer: Producer) -> bool:
        """False if none are asked for, or if the items are cheaper to make than to send."""
        if not self.settings.num_workers:
            return False
        return self.settings.start_hook is not None or not producer.is_cheap()

    def is_reusable(self) -> bool:
        """Whether another `run` would carry on with the same workers, if there are any."""
        if not self.settings.num_workers:
            return True
        scheduler = self._persistent
        return self.settings.persistent and (scheduler is None or scheduler.pool.is_healthy())

    def close(self) -> None:
        """Stop the persistent workers. Others stop with their run, or with the registry."""
        self._stop_persistent()
        if self._owns_registry:
            self.registry.close()
            if self.settings.cluster is not None:
                self.settings.cluster.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Executor, (self.settings,)

    def _run_on_workers(self, task: Task) -> Run:
        policy = self._policy()
        task = policy.prepare(task)
        scheduler = self._persistent if self.is_reusable() else None
        # Two iterators over a list are independent, so the second gets workers of its own.
        if not self.settings.persistent or (scheduler is not None and scheduler.is_busy()):
            return self._start(task, policy).run(task, policy, then_close=True)
        if scheduler is None or (
            self.settings.is_tuned and not scheduler.pool.renew(self._config_for(task, policy))
        ):
            self._stop_persistent()
            scheduler = self._persistent = self._start(task, policy)
        return scheduler.run(task, policy, then_close=False)

    def _policy(self) -> Policy:
        settings = self.settings
        if settings.is_tuned:
            jobs_per_worker = settings.depth // settings.num_workers
            return Tuned(self.registry.tuner, jobs_per_worker, settings.lookahead)
        if settings.any_worker or settings.cluster is not None:
            return AnyWorker(settings.depth, settings.is_depth_per_worker)
        return Turns(settings.depth)

    def _start(self, task: Task, policy: Policy) -> Scheduler:
        settings, config = self.settings, self._config_for(task, policy)
        size = self.registry.tuner.count if settings.is_tuned else settings.num_workers
        context = settings.multiprocessing_context
        pool: WorkerPool
        if settings.cluster is not None:
            pool = settings.cluster.start(config, settings.persistent, settings.threads, context)
        elif settings.threads:
            pool = ThreadPool(size, config)
        else:
            pool = PROCESS_POOL(size, config, context, self.registry.slots)
        self.registry.add(pool)
        return Scheduler(pool, settings.in_order, settings.timeout)

    def _config_for(self, task: Task, policy: Policy) -> WorkerConfig:
        settings = self.settings
        if (seed := settings.base_seed) is None:
            seed = 0 if settings.threads else draw_seed(None)
        hook = settings.start_hook
        return WorkerConfig(task.factory, hook, seed, settings.is_tuned, policy.may_grow)

    def _stop_persistent(self) -> None:
        if self._persistent is not None:
            self._persistent.pool.close()


class InlineRun(Iterator[Any]):
    """A `Run` that computes each item in the training process, when it is asked for.

    It has no jobs and no scheduler, as this is the path of the cheapest batches. It still pulls
    requests `depth` ahead, so that a sampler sees the same calls whether or not workers start.
    """

    def __init__(self, task: Task, depth: int, memory: Memory) -> None:
        self.taken = 0
        self._context = WorkerContext(memory)
        self._recycler: Recycler | None = recycler()  # it has buffers only while it is held
        self._compute = task.producer.compute
        task.producer.begin(self._context)
        requests = iter(task.requests)
        if (hand_over := task.hand_over) is not None:  # a request becomes its outcome when pulled
            compute, context = self._compute, self._context

            def outcome_of(request: Any) -> Outcome:
                return hand_over(partial(compute, snapshot(request), context))

            requests = map(outcome_of, requests)
            self._compute = lambda request, context: request()
        self._requests = _PulledAhead(requests, depth) if depth else requests

    def poll(self) -> bool:
        return False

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


class _PulledAhead(Iterator[Any]):
    """An iterator that pulls from a sampler when a pool with `count` outstanding jobs would."""

    def __init__(self, requests: Iterator[Any], count: int) -> None:
        self._requests = requests
        self._queue: deque[Any] = deque()
        for _ in range(count):
            self._pull()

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
