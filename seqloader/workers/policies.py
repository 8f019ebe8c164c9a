"""The three ways in which a scheduler shares an epoch's jobs among workers.

`Turns` is torch's, and is needed whenever a batch depends on who makes it. If it does not, as with
a seeded map-style dataset, `AnyWorker` keeps them all busy, and `Tuned` also changes their number.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from time import perf_counter, thread_time
from typing import Any

from seqloader.workers.jobs import Task, snapshot
from seqloader.workers.pool import WITHDRAWN, Job, WorkerPool
from seqloader.workers.scheduler import Policy, PoolRun
from seqloader.workers.tuning import MAX_WORKERS, Tuner

# Moving a job costs two messages, which a shorter wait would not repay.
_MOVE_AFTER_SECONDS = 0.001
# Being able to add forked workers costs as much as one more worker. A shorter epoch does without.
_BRIEF_SECONDS = 0.5


class Turns(Policy):
    """Deals out `depth` jobs, and replaces each delivered one with another for the same worker.

    In order, that gives batch k to worker k mod N, which keeps random augmentations the same as
    under torch. Out of order, it gives work to whichever worker has room. An abandoned epoch's jobs
    are still computed, as their draws move the workers' generators on.
    """

    def __init__(self, depth: int) -> None:
        self._depth = depth

    def submit_first(self, run: PoolRun) -> None:
        scheduler, first = run.scheduler, run.producer.first_worker
        for turn in range(first, first + self._depth):
            scheduler.submit(run, turn % scheduler.pool.size)

    def submit_next(self, run: PoolRun, worker: int) -> None:
        run.scheduler.submit(run, worker)


class AnyWorker(Policy):
    """Gives each job to the least busy worker, and moves a queued job to a worker that runs dry.

    Jobs are sent at once, and moved later if need be, because the scheduler runs only inside
    `next()`. Any that it held back would not be started during the training step.

    `depth` jobs are outstanding, or with `is_per_worker` that many for each worker there is.
    """

    def __init__(self, depth: int, is_per_worker: bool) -> None:
        self._depth = depth
        self._is_per_worker = is_per_worker
        self._size: int | None = None  # if set, workers beyond this number get no jobs

    def abandon(self, pool: WorkerPool) -> None:
        pool.withdraw_all()

    def submit_first(self, run: PoolRun) -> None:
        self._top_up(run)

    def submit_next(self, run: PoolRun, worker: int) -> None:
        self._top_up(run, 1)  # one of the outstanding jobs is about to be delivered
        self._move_queued_jobs(run)

    def wait(self, run: PoolRun, timeout: float) -> bool:
        scheduler = run.scheduler
        if not all(scheduler.pool.unanswered):
            if scheduler.collect(_MOVE_AFTER_SECONDS):
                return True
            self._move_queued_jobs(run)
        return scheduler.collect(timeout)

    def _top_up(self, run: PoolRun, extra: int = 0) -> None:
        scheduler, pool, wanted = run.scheduler, run.scheduler.pool, self._depth
        if self._is_per_worker:
            wanted *= self._size or max(1, pool.count_workers())
        while len(run.outstanding) < wanted + extra:
            lengths = list(map(len, pool.unanswered[: self._size]))
            if not scheduler.submit(run, lengths.index(min(lengths))):
                return

    def _move_queued_jobs(self, run: PoolRun) -> None:
        """Give each idle worker the earliest job that is waiting for another."""
        pool = run.scheduler.pool
        if all(pool.unanswered):
            return
        for idle, queue in enumerate(pool.unanswered[: self._size]):
            if queue or pool.is_starting(idle):
                continue
            if (found := _earliest_queued(pool)) is None:
                return
            run.scheduler.move(*found, idle)


def _earliest_queued(pool: WorkerPool) -> tuple[Job, int] | None:
    """The earliest job that has not been started, and its place in its worker's queue."""
    queued = [
        (job, place)
        for queue in pool.unanswered
        for place, job in enumerate(queue)
        if job.epoch != WITHDRAWN and (place or pool.is_starting(job.worker))
    ]
    return min(queued, key=lambda pair: pair[0].number, default=None)


class Tuned(AnyWorker):
    """The policy of `num_workers="auto"`: it times each delivery, and resizes as the tuner says.

    What an epoch sees must not depend on that. So each epoch is read from copies of the dataset as
    it was when the epoch began: the executor renews the workers' copies for every epoch, workers
    that are added later get the same one, and the training process, whose dataset may be edited at
    any time, never stands in for them.

    For the same reason, a sampler that may adapt as it is pulled is kept a fixed `lookahead` ahead
    of the deliveries. Otherwise its keys would depend on the number of workers.

    After a brief epoch, another of the same length keeps its workers, and is tuned as it ends.
    """

    def __init__(self, tuner: Tuner, jobs_per_worker: int, lookahead: int | None) -> None:
        super().__init__(jobs_per_worker, is_per_worker=True)
        self._tuner, self._meter = tuner, tuner.meter
        self._lookahead = lookahead
        self._pulls: _SteadyPulls | None = None
        self._length: int | None = None  # of the epoch, if that is known
        self._begun_at = self._startup = 0.0
        self._asked_at = self._cpu_when_asked = self._left_at = 0.0

    def prepare(self, task: Task) -> Task:
        self._begun_at, tuner = perf_counter(), self._tuner
        if self._lookahead is None and isinstance(task.producer, Sized):
            self._length = len(task.producer)
        self.may_grow = self._length is None or self._length != tuner.brief_length
        tuner.count, tuner.brief_length = tuner.count or 1, None
        self._meter.begin_epoch(tuner.count)
        if self._lookahead is None:
            return task
        self._pulls = _SteadyPulls(task.requests, self._lookahead)
        return task._replace(requests=self._pulls)

    def submit_first(self, run: PoolRun) -> None:
        self._resize(run)
        self._startup = perf_counter() - self._begun_at

    def submit_next(self, run: PoolRun, worker: int) -> None:
        super().submit_next(run, worker)
        if self._size is not None and run.scheduler.pool.size > self._size:
            run.scheduler.resize(self._size)  # those that were still busy may be idle by now

    def on_next(self, run: PoolRun) -> None:
        self._asked_at = perf_counter()
        if self._meter.is_full and (self.may_grow or not run.outstanding):
            self._tune(run)
        if self._pulls is not None:
            self._pulls.pull_for(run.taken + 1)
        self._cpu_when_asked = thread_time()

    def on_item(self, run: PoolRun) -> None:
        receive, pool = thread_time() - self._cpu_when_asked, run.scheduler.pool
        while pool.usages:
            self._meter.add_usage(pool.usages.popleft())
        now = perf_counter()
        if not pool.is_starting(pool.size - 1):  # until then, the new number has yet to show
            step, fetch = self._asked_at - self._left_at, now - self._asked_at
            self._meter.add(step, fetch, receive, self._startup)
        self._left_at = now

    def on_end(self) -> None:
        now = perf_counter()
        self._meter.end_epoch(now - self._asked_at)
        if now - self._begun_at < _BRIEF_SECONDS:
            self._tuner.brief_length = self._length

    def _tune(self, run: PoolRun) -> None:
        tuner, before, pool = self._tuner, self._tuner.count, run.scheduler.pool
        ceiling = self._lookahead or MAX_WORKERS
        tuner.observe(self._meter.measurement(), ceiling, pool.memory_per_worker)
        # The jobs that are outstanding at a change say nothing about the new number.
        outstanding = max(tuner.count, before) * self._depth
        self._meter.restart(tuner.count, 0 if tuner.count == before else 1 + outstanding)
        if run.outstanding and pool.is_healthy():  # or else the delivery will say what is wrong
            self._resize(run)

    def _resize(self, run: PoolRun) -> None:
        # The tuner's count is 0 if another epoch has since turned out to need no workers.
        self._size = max(1, self._tuner.count)
        run.scheduler.resize(self._size)
        self._top_up(run)


class _SteadyPulls(Iterator[Any]):
    """A sampler's requests, pulled a fixed number ahead of the deliveries.

    It raises `StopIteration` whenever those have all been taken, and may have more later.
    """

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

    def __next__(self) -> Any:
        if not self._queue:
            raise StopIteration
        return self._queue.popleft()
