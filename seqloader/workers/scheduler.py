"""The scheduler: it keeps a pool supplied with jobs, and delivers the results epoch by epoch."""

import copy
import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

from seqloader.base.messages import warn
from seqloader.workers.jobs import INTERRUPTED, Task, snapshot
from seqloader.workers.pool import Job, WorkerPool, exhausted, pending

# With no timeout, a wait of this many seconds gives a warning.
STALL_SECONDS = 60.0
_POLL_SECONDS = 0.2
_END = object()


class Scheduler:
    """Submits jobs to one pool and delivers their results, for as many epochs as the pool lives.

    A delivered job is replaced by a new one for the same worker. In order, that gives batch k to
    worker k mod N, as in torch; out of order, it gives work to whichever worker has room.
    """

    def __init__(self, pool: WorkerPool, depth: int, in_order: bool, timeout: float) -> None:
        self.pool = pool
        self._depth = depth
        self._in_order = in_order
        self._timeout = timeout
        # Weak, so that dropping an iterator frees the slots of its jobs.
        self._latest: Callable[[], PoolRun | None] = lambda: None
        self._has_warned = False
        self._lock = threading.RLock()  # several threads may share one iterator
        # True while an exception, such as one from a signal handler, could lose a message.
        self._in_transit = False

    def run(self, task: Task, then_close: bool) -> "PoolRun":
        """Start an epoch, once the jobs of an abandoned one have been answered."""
        self._has_warned = False
        try:
            with self._lock:  # after which nobody polls for the run before
                self._latest = lambda: None
            self._finish_earlier_jobs()
            requests = iter(task.requests)
            self.pool.begin(task.epoch_state)
            run = PoolRun(self, task, requests, then_close)
            self._latest = weakref.ref(run)
            self._submit_first(run)
        except BaseException:
            self.pool.close(timeout=0)
            raise
        return run

    def is_busy(self) -> bool:
        """Whether someone still holds the latest run, and it has items left."""
        run = self._latest()
        return run is not None and bool(run.outstanding)

    def deliver(self, run: "PoolRun") -> Any:
        """A run's next item. It raises that item's error, or `StopIteration` at the end."""
        try:
            with self._lock:
                while run.outstanding:
                    job = self._take_answered(run)
                    if job.outcome is not exhausted:
                        run.taken += 1
                        return job.outcome()
        except BaseException as error:
            if self._in_transit or not isinstance(error, Exception):
                run.ending = INTERRUPTED
                self.pool.close(timeout=0)
            raise
        if run.then_close:
            self.pool.close()
        return next(run.ending)

    def poll(self, run: "PoolRun") -> bool:
        """Collect replies for a run, unless a delivery is doing so. Return whether more are due."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if self._latest() is not run or self.pool.closed or not any(self.pool.unanswered):
                return False
            self._collect(0)
            return any(self.pool.unanswered)
        except Exception as error:
            self.pool.close(0, partial(copy.copy, error))  # for the next delivery to raise
            return False
        finally:
            self._lock.release()

    def _finish_earlier_jobs(self) -> None:
        self._wait_until(lambda: not any(self.pool.unanswered))

    def _submit_first(self, run: "PoolRun") -> None:
        first = run.producer.first_worker
        for turn in range(first, first + self._depth):
            self._submit(run, turn % self.pool.size)

    def _take_answered(self, run: "PoolRun") -> Job:
        if self._latest() is not run:
            raise RuntimeError("These persistent workers have moved on to a newer iterator.")
        queue = run.outstanding if self._in_order else run.answered

        def is_ready() -> bool:
            return bool(queue) and queue[0].outcome is not pending

        if is_ready():
            self._collect(0)  # so that a death is noticed at once
        else:
            self._wait_until(is_ready)
        job = queue[0]
        # The job stays queued until the sampler has answered, in case that raises.
        if job.outcome is not exhausted:
            self._submit_next(run, job.worker)
        self._in_transit = True
        run.outstanding.remove(job)
        run.answered.remove(job)
        self._in_transit = False
        return job

    def _submit(self, run: "PoolRun", worker: int) -> bool:
        """Give a worker the run's next request, and return whether there was one."""
        if (request := next(run.requests, _END)) is _END:
            return False
        job = Job(run.epoch, next(run.numbers), worker, run.producer, snapshot(request))
        self._in_transit = True
        run.outstanding.append(job)
        self.pool.submit(job)
        if job.outcome is not pending:  # it could not be sent
            run.answered.append(job)
        self._in_transit = False
        return True

    # Called as a job of that worker's is about to be delivered.
    _submit_next = _submit

    def _wait_until(self, ready: Callable[[], bool]) -> None:
        timeout = self._timeout
        waited, since = 0.0, time.monotonic()
        while not ready():
            if timeout and waited >= timeout:
                self.pool.timed_out = True
                raise RuntimeError(
                    f"DataLoader timed out after {timeout} seconds {self._describe_stall()}"
                )
            if not timeout and waited >= STALL_SECONDS and not self._has_warned:
                self._has_warned = True
                warn(
                    f"DataLoader has spent {waited:.0f} seconds {self._describe_stall()}\n"
                    "It goes on waiting. A loader with timeout= raises an error instead.",
                    RuntimeWarning,
                )
            if self._collect(min(_POLL_SECONDS, timeout - waited) if timeout else _POLL_SECONDS):
                since = time.monotonic()  # as in torch, the timeout bounds the wait for any reply
            waited = time.monotonic() - since

    def _collect(self, timeout: float) -> bool:
        self._in_transit = True
        answered = self.pool.collect(timeout)
        if answered and (run := self._latest()) is not None:
            run.accept(answered)
        self._in_transit = False
        return bool(answered)

    def _describe_stall(self) -> str:
        running = (jobs[0] for jobs in self.pool.unanswered if jobs)
        oldest = min(running, key=lambda job: (job.epoch, job.number))
        return f"waiting for worker {oldest.worker}. {self.pool.report(oldest.worker)}"


class PoolRun:
    """One epoch's jobs on a scheduler, as an iterator that survives the errors of single items."""

    def __init__(
        self, scheduler: Scheduler, task: Task, requests: Iterator[Any], then_close: bool
    ) -> None:
        self.taken = 0
        self.epoch = scheduler.pool.epoch
        self.producer = task.producer
        self.hand_over = task.hand_over
        self.requests = requests
        self.then_close = then_close  # whether the pool ends with this epoch
        self.ending: Iterator[Any] = iter(())  # what it raises once no jobs are left
        self.numbers = itertools.count()
        self.outstanding: deque[Job] = deque()
        self.answered: deque[Job] = deque()
        self.scheduler = scheduler

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.scheduler.deliver(self)

    def poll(self) -> bool:
        return self.scheduler.poll(self)

    def accept(self, answered: list[Job]) -> None:
        """Make ready for delivery those of the answered jobs that are this epoch's."""
        for job in answered:
            if job.epoch == self.epoch:
                if self.hand_over is not None and job.outcome is not exhausted:
                    job.outcome = self.hand_over(job.outcome)
                self.answered.append(job)
