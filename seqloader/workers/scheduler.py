"""The scheduler: it keeps a pool supplied with jobs and delivers the results."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

from seqloader.reports import warn
from seqloader.workers.jobs import Producer, snapshot
from seqloader.workers.pool import Job, WorkerPool, exhausted, pending

# With no timeout, a wait this long earns a warning, in seconds.
STALL_SECONDS = 60.0
_TICK = 0.2
_END = object()


class Policy(NamedTuple):
    depth: int  # how many jobs are outstanding
    in_order: bool
    timeout: float  # 0 for none
    persistent: bool


class Scheduler:
    """An iterator over one epoch, which survives the errors of single items.

    A delivered job is replaced by a new one for the same worker. In order, that gives batch k to
    worker k mod N, as in torch; out of order, it gives work to whichever worker has room.
    """

    def __init__(
        self, pool: WorkerPool, policy: Policy, producer: Producer, requests: Iterable[Any]
    ) -> None:
        self.taken = 0
        self._pool = pool
        self._policy = policy
        self._producer = producer
        self._epoch = pool.epoch + 1
        self._numbers = itertools.count()
        self._outstanding: deque[Job] = deque()
        self._arrivals: deque[Job] = deque()
        self._next_in_line = self._outstanding if policy.in_order else self._arrivals
        self._warned = False
        self._turn = threading.RLock()  # several threads may share one iterator
        # True while an exception, such as one from a signal handler, could lose a message.
        self._in_transit = False
        try:
            self._wait_until(lambda: not any(pool.unanswered))  # jobs of an abandoned epoch
            self._requests = iter(requests)
            pool.begin(producer.epoch_state())
            for turn in range(producer.first_worker, producer.first_worker + policy.depth):
                self._submit(turn % pool.size, next(self._requests, _END))
        except BaseException:
            pool.close(timeout=0)
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            with self._turn:
                while self._outstanding:
                    job = self._take_answered()
                    if job.outcome is not exhausted:
                        self.taken += 1
                        return job.outcome()
        except BaseException as error:
            if self._in_transit or not isinstance(error, Exception):
                self._pool.close(timeout=0)
            raise
        if not self._policy.persistent:
            self._pool.close()
        raise StopIteration

    def has_items_left(self) -> bool:
        return bool(self._outstanding)

    def _take_answered(self) -> Job:
        if self._pool.epoch != self._epoch:
            raise RuntimeError("These persistent workers have moved on to a newer iterator.")
        line = self._next_in_line

        def is_ready() -> bool:
            return bool(line) and line[0].outcome is not pending

        if is_ready():
            self._collect(0)  # so that a death is noticed at once
        else:
            self._wait_until(is_ready)
        job = line[0]
        # The job stays in line until the sampler has answered, in case that raises.
        if job.outcome is not exhausted:
            self._submit(job.worker, next(self._requests, _END))
        self._in_transit = True
        self._outstanding.remove(job)
        self._arrivals.remove(job)
        self._in_transit = False
        return job

    def _submit(self, worker: int, request: Any) -> None:
        if request is _END:
            return
        job = Job(self._epoch, next(self._numbers), worker, self._producer, snapshot(request))
        self._in_transit = True
        self._outstanding.append(job)
        self._pool.submit(job)
        if job.outcome is not pending:  # it could not be sent
            self._arrivals.append(job)
        self._in_transit = False

    def _wait_until(self, ready: Callable[[], bool]) -> None:
        timeout = self._policy.timeout
        waited, since = 0.0, time.monotonic()
        while not ready():
            if timeout and waited >= timeout:
                self._pool.timed_out = True
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds {self._blame()}")
            if not timeout and waited >= STALL_SECONDS and not self._warned:
                self._warned = True
                warn(
                    f"DataLoader has spent {waited:.0f} seconds {self._blame()}\n"
                    "It goes on waiting. A loader with timeout= raises an error instead.",
                    RuntimeWarning,
                )
            if self._collect(min(_TICK, timeout - waited) if timeout else _TICK):
                since = time.monotonic()  # as in torch, the timeout bounds the wait for any reply
            waited = time.monotonic() - since

    def _collect(self, timeout: float) -> bool:
        self._in_transit = True
        answered = self._pool.collect(timeout)
        self._arrivals += [job for job in answered if job.epoch == self._epoch]
        self._in_transit = False
        return bool(answered)

    def _blame(self) -> str:
        oldest = min((jobs[0] for jobs in self._pool.unanswered if jobs), key=lambda j: j.number)
        return f"waiting for worker {oldest.worker}. {self._pool.report(oldest.worker)}"
