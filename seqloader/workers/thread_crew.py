"""A crew of threads, for datasets that wait on I/O or release the GIL."""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from seqloader.sources.take import NO_SAMPLE
from seqloader.workers import signals
from seqloader.workers.batch_seeds import BackgroundThread
from seqloader.workers.crew import STARTING, Crew, Job, Whereabouts, exhausted
from seqloader.workers.failures import Failure
from seqloader.workers.producers import Exhausted, Producer, Startup, Workspace
from seqloader.workers.seeding import random_state_kept

# How long `iter()` waits for the start hooks. After that, the timeout and the stall warning apply.
_HOOK_SECONDS = 1.0


class _Answer(NamedTuple):
    worker: int
    outcome: Callable[[], Any] | Failure  # a failure here is fatal


class _Worker(BackgroundThread):
    def __init__(self, number: int, startup: Startup, answers: SimpleQueue[_Answer]) -> None:
        super().__init__(name=f"seqloader-worker-{number}", daemon=True)
        self.inbox: SimpleQueue[Job | Callable[[], Producer] | None] = SimpleQueue()
        self.workspace = Workspace(cursor=[STARTING if startup.start_hook else NO_SAMPLE])
        self.dismissed = False
        self._number = number
        self._start_hook = startup.start_hook
        self._answers = answers
        self._where = f"in DataLoader worker thread {number}"

    def is_starting(self) -> bool:
        return self.workspace.cursor[0] == STARTING and self.is_alive()

    def run(self) -> None:
        try:
            if self._start_hook is not None:
                self._start_hook(self._number)
                self.workspace.cursor[0] = NO_SAMPLE
            while (message := self.inbox.get()) is not None and not self.dismissed:
                if isinstance(message, Job):
                    self._answers.put(_Answer(self._number, self._compute(message.request)))
                else:
                    self._producer = message()
                    self._producer.begin(self.workspace)
        except BaseException as error:
            self._answers.put(_Answer(self._number, Failure.capture(error, self._where)))

    def _compute(self, request: Any) -> Callable[[], Any]:
        try:
            item = self._producer.compute(request, self.workspace)
        except Exhausted:
            return exhausted
        except BaseException as error:
            return Failure.capture(error, self._where).reraise
        return lambda: item


class ThreadCrew(Crew):
    def __init__(self, size: int, startup: Startup) -> None:
        self._recipe = startup.recipe
        self._answers: SimpleQueue[_Answer] = SimpleQueue()
        self._workers = [_Worker(number, startup, self._answers) for number in range(size)]
        super().__init__(size, partial(_stop_all, self._workers))
        # A hook that seeds "its" generators would reset everyone's, to the same state each epoch.
        with random_state_kept() if startup.start_hook else nullcontext():
            with signals.interrupts_deferred():
                for worker in self._workers:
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
            answers = [self._answers.get(timeout=timeout)]
        except Empty:
            return []
        answers += [self._answers.get() for _ in range(self._answers.qsize())]
        return [self._settle(answer) for answer in answers]

    def _settle(self, answer: _Answer) -> Job:
        if isinstance(answer.outcome, Failure):
            self._fail(answer.outcome.rebuild)
        job = self.unanswered[answer.worker].popleft()
        job.outcome = answer.outcome
        return job

    def _announce(self, epoch_state: Any) -> None:
        for worker in self._workers:
            worker.inbox.put(partial(self._recipe, epoch_state))

    def _whereabouts(self, worker: int) -> Whereabouts:
        thread = self._workers[worker]
        frame = sys._current_frames().get(thread.ident or 0)
        stack = "".join(traceback.format_stack(frame)) if frame else ""
        return Whereabouts(thread.workspace.cursor[0], stack)


def _stop_all(workers: list[_Worker], patience: float) -> None:
    """A thread cannot be killed: one that outlasts our patience ends when its batch does."""
    with signals.interrupts_deferred():
        for worker in workers:
            worker.dismissed = True
            worker.inbox.put(None)
        deadline = time.monotonic() + patience
        while workers:
            if workers[-1].is_alive() and workers[-1] is not threading.current_thread():
                workers[-1].join(max(0.0, deadline - time.monotonic()))
            workers.pop()
