"""A running set of workers, as the scheduler sees it: processes, threads or a cluster.

A pool takes jobs for numbered workers and gives back their outcomes. An error in one job is that
job's outcome, and the pool goes on. A fault of a worker closes the pool, and every later use raises
the same error.
"""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, TypeVar

from seqloader.reading.take import Cursor
from seqloader.workers import signals
from seqloader.workers.jobs import (
    ANSWERED,
    SKIPPED,
    Outcome,
    Producer,
    WorkerConfig,
    pack_range,
    unpack_range,
)
from seqloader.workers.tuning import Usage

# How long a busy worker may take to finish its batch when told to stop, in seconds.
STOP_TIMEOUT = 0.5
# What a worker's cursor reads until it is ready for its first job.
STARTING = -2
# The epoch of a job that has been withdrawn, whose reply nobody wants.
WITHDRAWN = -1

Argument = TypeVar("Argument")
Result = TypeVar("Result")


def pending() -> NoReturn:
    """The outcome of a job that has not been answered."""
    raise RuntimeError("The job has not been answered yet.")


def exhausted() -> NoReturn:
    """The outcome of a job whose worker had no more of its stream to read."""
    raise RuntimeError("The job's worker had reached the end of its stream.")


@dataclass(eq=False, slots=True)
class Job:
    """One request to one worker, and in time its outcome."""

    epoch: int
    number: int
    worker: int
    producer: Producer
    request: Any
    # Set by the reply: a function that returns the item or raises its error, or `exhausted`.
    outcome: Outcome = pending


class WorkerStatus(NamedTuple):
    """Where a worker is, for an error message."""

    position: int  # of the worker's cursor
    stack: str


class WorkerPool(ABC):
    """The base of the pools. It keeps each worker's queue, and makes closing safe at any time.

    Each worker answers its jobs in the order in which it got them. A subclass provides the private
    methods at the end, which run under the pool's lock and only while it is open. Only a tuned
    pool needs `_add_workers` and `_stop_worker`.

    `stop(timeout)` ends the workers. It is also called if the pool is dropped, so it must not refer
    to the pool.
    """

    def __init__(self, size: int, stop: Callable[[float], None]) -> None:
        self.size = size
        self.epoch = 0
        self.unanswered: list[deque[Job]] = [deque() for _ in range(size)]
        self.timed_out = False
        self.usages: deque[Usage] = deque()  # of the timed jobs, until someone takes them
        self._replies = [0] * size  # how many have been collected from each worker
        self._exit_error: Callable[[], Exception] | None = None
        self._owner = os.getpid()  # a forked copy of the pool must leave the workers alone
        self._lock = threading.RLock()  # another thread may call `close` at any time
        self._stop = stop
        self._finaliser = weakref.finalize(self, stop_abandoned, stop, self._owner)

    def begin(self, epoch_state: Any) -> None:
        """Start the next epoch. Jobs submitted earlier still see their own."""
        self.epoch += 1
        self._while_open(self._begin_epoch, epoch_state)

    def renew(self, config: WorkerConfig) -> bool:
        """Give the workers the dataset as it is now. False if that takes new workers."""
        return self._while_open(self._renew, config)

    def submit(self, job: Job) -> None:
        """Hand a job to its worker, without blocking."""
        self._while_open(self._assign, job)

    def collect(self, timeout: float) -> list[Job]:
        """The newly answered jobs. It may wait up to `timeout` for one, or raise a fatal error."""
        return self._while_open(self._gather, timeout)

    def withdraw(self, worker: int, place: int) -> bool:
        """Take back the job at that place in a worker's queue, unless the worker has reached it.

        The job is marked in the worker's cursor, and the worker skips it. But the worker may reach
        it at this very instant, and make the item in vain. So the job leaves a copy in the queue,
        which keeps its slot until the worker has answered, and whose reply is ignored.
        """
        cursor, turn = self._cursor_of(worker), self._replies[worker] + place
        if cursor is None or (cursor[ANSWERED] >= turn and cursor[0] != STARTING):
            return False
        queue, skipped = self.unanswered[worker], unpack_range(cursor[SKIPPED])
        queue[place] = replace(queue[place], epoch=WITHDRAWN)
        first = skipped.start if skipped.stop == turn else turn
        cursor[SKIPPED] = pack_range(range(max(first, self._replies[worker]), turn + 1))
        return True

    def withdraw_all(self) -> None:
        """Take back every job that can be. Any that stays in `unanswered` is still answered."""
        for worker, queue in enumerate(self.unanswered):
            for place in range(len(queue)):
                self.withdraw(worker, place)

    def count_workers(self) -> int:
        """How many jobs it can compute at once."""
        return self.size

    def grow(self, size: int) -> None:
        """Add workers to a tuned pool. They begin at the latest epoch."""
        self._while_open(self._grow, size)

    def remove_last(self) -> None:
        """Stop the last worker, which must be idle."""
        self._while_open(self._stop_worker, self.size - 1)
        self.size -= 1
        del self.unanswered[-1], self._replies[-1]

    def memory_per_worker(self) -> float:
        """How many bytes one more worker is likely to take, or 0 if that is not known."""
        return 0.0

    def is_starting(self, worker: int) -> bool:
        """Whether a worker has yet to get ready for its first job."""
        cursor = self._cursor_of(worker)
        return cursor is not None and cursor[0] == STARTING

    @property
    def closed(self) -> bool:
        return self._exit_error is not None or os.getpid() != self._owner

    def is_healthy(self) -> bool:
        """Whether these workers can be trusted with another epoch."""
        return not (self.closed or self.timed_out)

    def close(
        self, timeout: float = STOP_TIMEOUT, exit_error: Callable[[], Exception] | None = None
    ) -> None:
        """Stop the workers. Any later use raises `exit_error()`."""
        self._exit_error = self._exit_error or exit_error or _stopped
        if os.getpid() == self._owner:
            with self._lock:
                self._stop(timeout)
                self._finaliser.detach()

    def describe_stall(self) -> str:
        """The rest of a sentence such as "It has spent a minute", about the oldest running job."""
        running = (jobs[0] for jobs in self.unanswered if jobs)
        oldest = min(running, key=lambda job: (job.epoch, job.number))
        return f"waiting for worker {oldest.worker}. {self._report(oldest.worker)}"

    def _report(self, worker: int, verb: str = "is") -> str:
        """What a worker is doing: the samples that it is reading, and its Python stack."""
        position, stack = self._while_open(self._status, worker)
        if position == STARTING:
            activity = "starting up, or in worker_init_fn"
        elif jobs := self.unanswered[worker]:
            job = jobs[0]
            activity = f"reading {job.producer.locate(job.request, position)} (batch {job.number})"
        else:
            activity = "between batches"
        return f"It {verb} {activity}." + (f" Its stack:\n{stack.rstrip()}" if stack else "")

    def _while_open(self, action: Callable[[Argument], Result], argument: Argument) -> Result:
        if not self.closed:  # checked before the lock too, or a waiting loop could starve `close`
            with self._lock:
                try:
                    if self._exit_error is None:
                        return action(argument)
                except Exception:
                    if self._exit_error is None:  # or else a signal handler has closed us meanwhile
                        raise
        raise (self._exit_error or _stopped)()

    def _fail(self, exit_error: Callable[[], Exception]) -> NoReturn:
        self.close(0, exit_error)
        raise exit_error()

    def _grow(self, size: int) -> None:
        numbers = range(self.size, size)
        self.unanswered += [deque() for _ in numbers]
        self._replies += [0] * len(numbers)
        self.size = size
        self._add_workers(numbers)

    def _renew(self, config: WorkerConfig) -> bool:
        return True  # threads share the dataset itself

    def _add_workers(self, numbers: range) -> None:
        raise NotImplementedError

    def _stop_worker(self, worker: int) -> None:
        raise NotImplementedError

    def _status(self, worker: int) -> WorkerStatus:
        raise NotImplementedError

    def _cursor_of(self, worker: int) -> Cursor | None:
        """A worker's cursor, if there is memory that both can reach."""
        return None

    @abstractmethod
    def _begin_epoch(self, epoch_state: Any) -> None: ...

    @abstractmethod
    def _assign(self, job: Job) -> None: ...

    @abstractmethod
    def _gather(self, timeout: float) -> list[Job]: ...


def stop_abandoned(stop: Callable[[float], None], owner: int) -> None:
    """Stop the workers of a pool that was garbage-collected without being closed."""
    try:
        if os.getpid() == owner:
            stop(STOP_TIMEOUT)
    except KeyboardInterrupt:
        # Raised from a finaliser, it would be printed and forgotten.
        threading.Timer(0.01, signals.interrupt_main_thread).start()


def _stopped() -> Exception:
    return RuntimeError(
        "The workers of this iterator were stopped, by close() or an interrupt, before its epoch "
        "ended. Call iter() again to start a new epoch."
    )
