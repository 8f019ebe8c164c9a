"""A pool of threads, for datasets that wait on I/O or release the GIL.

Threads share the dataset and the global generators with the training loop, so nothing is pickled
and nothing is seeded. They cannot be killed either: one that is stuck ends when its read returns.
"""

import threading
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from seqloader.base import stdlib
from seqloader.base.generators import BackgroundThread, random_state_kept
from seqloader.reading.take import NO_SAMPLE, Cursor
from seqloader.workers import signals
from seqloader.workers.failures import Failure
from seqloader.workers.jobs import (
    ANSWERED,
    CURSOR_LENGTH,
    SKIPPED,
    Exhausted,
    Outcome,
    Producer,
    WorkerConfig,
    WorkerContext,
    is_next_skipped,
)
from seqloader.workers.pool import STARTING, STOP_TIMEOUT, Job, WorkerPool, WorkerStatus, exhausted
from seqloader.workers.tuning import JobTimer, Usage

# How long `iter()` waits for the start hooks. After that, the timeout and the stall warning apply.
_HOOK_SECONDS = 1.0


class _Reply(NamedTuple):
    """What a thread puts on the pool's queue."""

    worker: int
    outcome: Outcome | Failure  # a failure here is fatal
    usage: Usage | None = None


class _Worker(BackgroundThread):
    """A thread that takes jobs from its inbox, and puts their outcomes on a shared queue."""

    def __init__(self, number: int, config: WorkerConfig, replies: SimpleQueue[_Reply]) -> None:
        super().__init__(name=f"seqloader-worker-{number}", daemon=True)
        self.inbox: SimpleQueue[Job | Callable[[], Producer] | None] = SimpleQueue()
        self.context = WorkerContext(cursor=[0] * CURSOR_LENGTH, is_in_pool=True)
        self.context.cursor[0] = STARTING if config.start_hook else NO_SAMPLE
        self.is_stopping = False
        self._number = number
        self._start_hook = config.start_hook
        self._is_timed = config.is_tuned
        self._replies = replies
        self._where = f"in DataLoader worker thread {number}"

    def is_starting(self) -> bool:
        return self.context.cursor[0] == STARTING and self.is_alive()

    def run(self) -> None:
        try:
            if self._start_hook is not None:
                self._start_hook(self._number)
                self.context.cursor[0] = NO_SAMPLE
            timer = JobTimer(time.thread_time) if self._is_timed else None
            while (message := self.inbox.get()) is not None and not self.is_stopping:
                if isinstance(message, Job):
                    self._replies.put(self._reply_to(message.request, timer))
                    self.context.cursor[ANSWERED] += 1
                else:
                    self._producer = message()
                    self._producer.begin(self.context)
        except BaseException as error:
            self._replies.put(_Reply(self._number, Failure.capture(error, self._where)))

    def _reply_to(self, request: Any, timer: JobTimer | None) -> _Reply:
        if self.context.cursor[SKIPPED] and is_next_skipped(self.context.cursor):
            return _Reply(self._number, exhausted)
        if timer is None:
            return _Reply(self._number, self._compute(request))
        return _Reply(self._number, *timer.time(self._compute, request))

    def _compute(self, request: Any) -> Outcome:
        try:
            item = self._producer.compute(request, self.context)
        except Exhausted:
            return exhausted
        except BaseException as error:
            return Failure.capture(error, self._where).reraise
        return lambda: item


class ThreadPool(WorkerPool):
    """A pool of threads, which share the dataset and hand over their batches uncopied."""

    def __init__(self, size: int, config: WorkerConfig) -> None:
        self._config = config
        self._inbox: SimpleQueue[_Reply] = SimpleQueue()
        self._workers = list[_Worker]()
        super().__init__(size, partial(_stop_all, self._workers))
        self._start_workers(range(size))

    def _start_workers(self, numbers: range) -> None:
        config = self._config
        self._workers += [_Worker(number, config, self._inbox) for number in numbers]
        # A hook that seeds "its" generators would reset everyone's, to the same state each epoch.
        with random_state_kept() if config.start_hook else nullcontext():
            with signals.interrupts_deferred():
                for worker in self._workers[numbers.start :]:
                    worker.start()
            deadline = time.monotonic() + _HOOK_SECONDS
            while time.monotonic() < deadline and any(w.is_starting() for w in self._workers):
                time.sleep(0.001)

    def is_healthy(self) -> bool:
        return super().is_healthy() and all(worker.is_alive() for worker in self._workers)

    def _assign(self, job: Job) -> None:
        self.unanswered[job.worker].append(job)
        self._workers[job.worker].inbox.put(job)

    def _gather(self, timeout: float) -> list[Job]:
        try:
            replies = [self._inbox.get(timeout=timeout)]
        except Empty:
            return []
        replies += [self._inbox.get() for _ in range(self._inbox.qsize())]
        return [self._record_reply(reply) for reply in replies]

    def _record_reply(self, reply: _Reply) -> Job:
        if isinstance(reply.outcome, Failure):
            self._fail(reply.outcome.rebuild)
        job = self.unanswered[reply.worker].popleft()
        self._replies[reply.worker] += 1
        if reply.usage is not None:
            self.usages.append(reply.usage)
        job.outcome = reply.outcome
        return job

    def _begin_epoch(self, epoch_state: Any) -> None:
        self._make_producer = partial(self._config.factory, epoch_state)
        for worker in self._workers:
            worker.inbox.put(self._make_producer)

    def _add_workers(self, numbers: range) -> None:
        self._start_workers(numbers)
        for worker in self._workers[numbers.start :]:
            worker.inbox.put(self._make_producer)

    def _stop_worker(self, worker: int) -> None:
        _stop_all([self._workers.pop(worker)], STOP_TIMEOUT)

    def _cursor_of(self, worker: int) -> Cursor:
        return self._workers[worker].context.cursor

    def _status(self, worker: int) -> WorkerStatus:
        thread = self._workers[worker]
        frame = stdlib.frame_of_thread(thread.ident or 0)
        stack = "".join(traceback.format_stack(frame)) if frame else ""
        return WorkerStatus(thread.context.cursor[0], stack)


def _stop_all(workers: list[_Worker], timeout: float) -> None:
    """Stop the threads. One that is still busy after `timeout` ends when its batch does."""
    with signals.interrupts_deferred():
        for worker in workers:
            worker.is_stopping = True
            worker.inbox.put(None)
        deadline = time.monotonic() + timeout
        while workers:
            if workers[-1].is_alive() and workers[-1] is not threading.current_thread():
                workers[-1].join(max(0.0, deadline - time.monotonic()))
            workers.pop()
