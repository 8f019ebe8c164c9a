"""The scheduler: it turns requests into jobs for a pool, and delivers their results.

It has no thread. Everything happens inside `iter()` and `next()`, so a sampler is pulled on the
training loop's thread, when torch would pull it. It knows no length either: it consumes requests
until there are none, so a sampler may be adaptive or endless.

The scheduler does what is the same for all workers: ordering, timeouts, and stopping the pool when
an interrupt may have cut a message in two. Which worker gets a job is left to a `Policy`.
"""

import copy
import itertools
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from seqloader.base.messages import warn
from seqloader.workers.jobs import INTERRUPTED, Outcome, Task, snapshot
from seqloader.workers.pool import Job, WorkerPool, exhausted, pending

# With no timeout, a wait of this many seconds gives a warning.
STALL_SECONDS = 60.0
_POLL_SECONDS = 0.2
_END = object()


class Policy(ABC):
    """How one epoch's jobs are shared among a pool's workers. `policies.py` has the three kinds.

    Each method is given the run, which a policy must not keep: dropping a run stops its workers at
    once only if nothing refers back to it.
    """

    may_grow = False  # whether it may add workers during the epoch, as decided by `prepare`

    def prepare(self, task: Task) -> Task:
        """The task to run. This is called before any worker starts."""
        return task

    def abandon(self, pool: WorkerPool) -> None:
        """Deal with the jobs that an earlier epoch has left. Those that stay are waited for."""

    @abstractmethod
    def submit_first(self, run: "PoolRun") -> None:
        """Send the epoch's first jobs."""

    @abstractmethod
    def submit_next(self, run: "PoolRun", worker: int) -> None:
        """Send what takes the place of a job of that worker's, which is about to be delivered."""

    def wait(self, run: "PoolRun", timeout: float) -> bool:
        """Wait that long for a reply, and return whether one came."""
        return run.scheduler.collect(timeout)

    def on_next(self, run: "PoolRun") -> None:
        """The training loop asks for an item."""

    def on_item(self, run: "PoolRun") -> None:
        """The training loop is about to get it."""

    def on_end(self) -> None:
        """There was no item left, and workers that do not persist have stopped."""


class Scheduler:
    """Submits jobs to one pool and delivers their results, for as many epochs as the pool lives."""

    def __init__(self, pool: WorkerPool, in_order: bool, timeout: float) -> None:
        self.pool = pool
        self._in_order = in_order
        self._timeout = timeout
        # Weak, so that dropping an iterator frees the slots of its jobs.
        self._latest: Callable[[], PoolRun | None] = lambda: None
        self._has_warned = False
        self._lock = threading.RLock()  # several threads may share one iterator
        # True while an exception, such as one from a signal handler, could lose a message.
        self._in_transit = False

    def run(self, task: Task, policy: Policy, then_close: bool) -> "PoolRun":
        """Start an epoch, once the jobs of an abandoned one have been answered."""
        self._has_warned = False
        try:
            with self._lock:  # after which nobody polls for the run before
                self._latest = lambda: None
            policy.abandon(self.pool)
            self._wait_until(lambda: not any(self.pool.unanswered), self.collect)
            requests = iter(task.requests)
            self.pool.begin(task.epoch_state)
            run = PoolRun(self, task, requests, policy, then_close)
            self._latest = weakref.ref(run)
            policy.submit_first(run)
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
                run.policy.on_next(run)
                while run.outstanding:
                    job = self._take_answered(run)
                    if job.outcome is not exhausted:
                        run.taken += 1
                        item = job.outcome()
                        run.policy.on_item(run)
                        return item
        except BaseException as error:
            if self._in_transit or not isinstance(error, Exception):
                run.ending = INTERRUPTED
                self.pool.close(timeout=0)
            raise
        if run.then_close:
            self.pool.close()
        run.policy.on_end()
        return next(run.ending)

    def poll(self, run: "PoolRun") -> bool:
        """Collect replies for a run, unless a delivery is doing so. Return whether more are due."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if self._latest() is not run or self.pool.closed or not any(self.pool.unanswered):
                return False
            self.collect(0)
            return any(self.pool.unanswered)
        except Exception as error:
            self.pool.close(0, partial(copy.copy, error))  # for the next delivery to raise
            return False
        finally:
            self._lock.release()

    def submit(self, run: "PoolRun", worker: int) -> bool:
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

    def move(self, job: Job, place: int, worker: int) -> None:
        """Give a worker the job at that place in another's queue, unless it has been begun."""
        self._in_transit = True
        if self.pool.withdraw(job.worker, place):
            job.worker = worker
            self.pool.submit(job)
        self._in_transit = False

    def resize(self, size: int) -> None:
        """Add workers up to that number, or stop those beyond it as far as they are idle."""
        self._in_transit = True
        if size > self.pool.size:
            self.pool.grow(size)
        while self.pool.size > size and not self.pool.unanswered[-1]:
            self.pool.remove_last()
        self._in_transit = False

    def collect(self, timeout: float) -> bool:
        """Take the replies that come within `timeout`, and return whether there were any."""
        self._in_transit = True
        answered = self.pool.collect(timeout)
        if answered and (run := self._latest()) is not None:
            run.accept(answered)
        self._in_transit = False
        return bool(answered)

    def _take_answered(self, run: "PoolRun") -> Job:
        if self._latest() is not run:
            raise RuntimeError("These persistent workers have moved on to a newer iterator.")
        queue = run.outstanding if self._in_order else run.answered

        def is_ready() -> bool:
            return bool(queue) and queue[0].outcome is not pending

        if is_ready():
            self.collect(0)  # so that a death is noticed at once
        else:
            self._wait_until(is_ready, partial(run.policy.wait, run))
        job = queue[0]
        # The job stays queued until the sampler has answered, in case that raises.
        if job.outcome is not exhausted:
            run.policy.submit_next(run, job.worker)
        self._in_transit = True
        run.outstanding.remove(job)
        run.answered.remove(job)
        self._in_transit = False
        return job

    def _wait_until(self, ready: Callable[[], bool], wait: Callable[[float], bool]) -> None:
        timeout = self._timeout
        waited, since = 0.0, time.monotonic()
        while not ready():
            if timeout and waited >= timeout:
                self.pool.timed_out = True
                raise RuntimeError(
                    f"DataLoader timed out after {timeout} seconds {self.pool.describe_stall()}"
                )
            if not timeout and waited >= STALL_SECONDS and not self._has_warned:
                self._has_warned = True
                warn(
                    f"DataLoader has spent {waited:.0f} seconds {self.pool.describe_stall()}\n"
                    "It goes on waiting. A loader with timeout= raises an error instead.",
                    RuntimeWarning,
                )
            if wait(min(_POLL_SECONDS, timeout - waited) if timeout else _POLL_SECONDS):
                since = time.monotonic()  # as in torch, the timeout bounds the wait for any reply
            waited = time.monotonic() - since


class PoolRun(Iterator[Any]):
    """One epoch's jobs on a scheduler, as an iterator that survives the errors of single items."""

    def __init__(
        self,
        scheduler: Scheduler,
        task: Task,
        requests: Iterator[Any],
        policy: Policy,
        then_close: bool,
    ) -> None:
        self.taken = 0
        self.epoch = scheduler.pool.epoch
        self.producer = task.producer
        self.hand_over, self.receive = task.hand_over, task.receive
        self.requests = requests
        self.policy = policy
        self.then_close = then_close  # whether the pool ends with this epoch
        self.ending: Iterator[Any] = iter(())  # what it raises once no jobs are left
        self.numbers = itertools.count()
        self.outstanding: deque[Job] = deque()  # not yet delivered, in the order of the requests
        self.answered: deque[Job] = deque()  # those that are ready, in the order of the replies
        self.scheduler = scheduler

    def __next__(self) -> Any:
        return self.scheduler.deliver(self)

    def poll(self) -> bool:
        return self.scheduler.poll(self)

    def accept(self, answered: list[Job]) -> None:
        """Make ready for delivery those of the answered jobs that are this epoch's."""
        for job in answered:
            if job.epoch == self.epoch:
                if self.receive is not None and job.outcome is not exhausted:
                    job.outcome = partial(_received, self.receive, job.outcome)
                if self.hand_over is not None and job.outcome is not exhausted:
                    job.outcome = self.hand_over(job.outcome)
                self.answered.append(job)


def _received(receive: Callable[[Any], Any], outcome: Outcome) -> Any:
    return receive(outcome())
