"""The scheduler for items that any worker may compute: it keeps every worker busy."""

import time
from itertools import islice
from typing import Any

from seqloader.workers.file_log import FilesRead
from seqloader.workers.jobs import Guess, Task
from seqloader.workers.pool import WITHDRAWN, Job, WorkerPool, pending
from seqloader.workers.scheduler import PoolRun, Scheduler

# Moving a job costs two messages, which a shorter wait would not repay.
_MOVE_AFTER_SECONDS = 0.001
# Workers that take longer than this over a wrong guess are replaced, as they may never finish.
_WRONG_GUESS_SECONDS = 1.0
# After this many wrong guesses in a row, no work is done on a guess until one has been right.
_MAX_WRONG_GUESSES = 2


class BalancingScheduler(Scheduler):
    """Gives each job to the least busy worker, and moves a queued job to a worker that runs dry.

    Jobs are sent at once, and moved later if need be, because the scheduler runs only inside
    `next()`. Any that it held back would not be started during the training step.

    As an epoch runs out of jobs, their places go to the first of the epoch that is guessed to come
    next. The next run takes those over, or else drops them.
    """

    def __init__(self, pool: WorkerPool, depth: int, in_order: bool, timeout: float) -> None:
        super().__init__(pool, depth, in_order, timeout)
        self._guess: Guess | None = None
        self._guessed_requests: Any = None
        self._guessed_jobs: list[Job] = []
        self._wrong_guesses = 0
        self._size = pool.size  # any workers beyond this get no jobs, and stop when they are idle

    def resize(self, run: PoolRun, size: int, depth: int) -> None:
        """Change the number of workers. With none, a run ends after its outstanding jobs."""
        try:
            with self._lock:
                self._size, self._depth = size, depth
                if not self.pool.is_healthy():
                    return  # the next delivery will say why
                self._top_up(run, min(1, depth))
                if size > self.pool.size and run.outstanding:
                    self.pool.grow(size)
                self._top_up(run, depth)
        except BaseException:
            self.pool.close(timeout=0)
            raise

    def is_resizing(self) -> bool:
        """Whether the latest worker to be added has yet to start."""
        return self.pool.is_starting(self.pool.size - 1)

    def can_run(self, task: Task) -> bool:
        guess, self._guess = self._guess, None
        if guess is None:
            return True
        try:
            with self._lock:
                self._latest = lambda: None
            if guess.holds_for(task.epoch_state, max(1, len(self._guessed_jobs))):
                files = self.pool.files_read
                self.why_stale = None if files is None else files.why_stale()
                if self.why_stale is None:
                    self._wrong_guesses = 0
                    return True
            self._wrong_guesses += 1
            self._guessed_jobs = []
            if not self.pool.is_speculating or (guess.is_reversible and self._drop_guessed_jobs()):
                return True
        except BaseException:
            self.pool.close(timeout=0)
            raise
        self.pool.close(timeout=0)
        return False

    def _drop_guessed_jobs(self) -> bool:
        """Return whether all the workers have come out of them."""
        self._withdraw_all()
        deadline = time.monotonic() + _WRONG_GUESS_SECONDS
        while any(self.pool.unanswered) and (left := deadline - time.monotonic()) > 0:
            self._collect(left)
        return not any(self.pool.unanswered) and self.pool.is_healthy()

    def _finish_earlier_jobs(self) -> None:
        if not self._guessed_jobs:
            self._withdraw_all()
            super()._finish_earlier_jobs()

    def _withdraw_all(self) -> None:
        for worker, queue in enumerate(self.pool.unanswered):
            for place in range(len(queue)):
                self.pool.withdraw(worker, place)

    def _submit_first(self, run: PoolRun) -> None:
        jobs, self._guessed_jobs = self._guessed_jobs, []
        for job in jobs:
            next(run.requests)
            job.epoch, job.number, job.producer = run.epoch, next(run.numbers), run.producer
        run.outstanding += jobs
        run.accept([job for job in jobs if job.outcome is not pending])
        self._top_up(run, self._depth)

    def _submit_next(self, run: PoolRun, worker: int) -> bool:
        self._top_up(run, self._depth + 1)  # one of the outstanding jobs is about to be delivered
        self._move_queued_jobs()
        pool = self.pool
        while pool.size > max(1, self._size) and not (pool.unanswered[-1] or pool.lost):
            self._in_transit = True
            pool.remove_last()
            self._in_transit = False
        return True

    def _top_up(self, run: PoolRun, count: int) -> None:
        while len(run.outstanding) < count:
            if self.pool.is_speculating or not self._submit(run, self._least_busy()):
                self._submit_guessed(run, count - len(run.outstanding))
                return

    def _submit_guessed(self, run: PoolRun, count: int) -> None:
        """Have that many of the next epoch's jobs outstanding."""
        pool = self.pool
        # A worker cannot go back to an epoch that it has left, so no job must be left to move.
        if run.guess_next is not None and self._earliest_queued() is None:
            guess_next, run.guess_next = run.guess_next, None
            self._guess = guess_next()
            if self._guess is not None and self._wrong_guesses < _MAX_WRONG_GUESSES:
                self._guessed_requests = iter(self._guess.task.requests)
                self._in_transit = True
                pool.begin(self._guess.task.epoch_state, FilesRead(self._guess.paths))
                self._in_transit = False
        if self._guess is None or not pool.is_speculating or pool.lost:
            return
        jobs, producer = self._guessed_jobs, self._guess.task.producer
        for request in islice(self._guessed_requests, max(0, count - len(jobs))):
            self._in_transit = True
            jobs.append(Job(pool.epoch, len(jobs), self._least_busy(), producer, request))
            pool.submit(jobs[-1])
            self._in_transit = False

    def _least_busy(self) -> int:
        lengths = list(map(len, self.pool.unanswered[: self._size]))
        return lengths.index(min(lengths))

    def _collect(self, timeout: float) -> bool:
        if timeout and not all(self.pool.unanswered) and (run := self._latest()) is not None:
            if super()._collect(_MOVE_AFTER_SECONDS):
                return True
            self._move_queued_jobs()
            self._top_up(run, self._depth)
        return super()._collect(timeout)

    def _move_queued_jobs(self) -> None:
        """Give each idle worker the earliest job that is waiting for another."""
        pool = self.pool
        if all(pool.unanswered) or pool.lost:
            return
        for idle, queue in enumerate(pool.unanswered[: self._size]):
            if queue or pool.is_starting(idle):
                continue
            if (found := self._earliest_queued()) is None:
                return
            job, place = found
            self._in_transit = True
            if pool.withdraw(job.worker, place):
                job.worker = idle
                pool.submit(job)
            self._in_transit = False

    def _earliest_queued(self) -> tuple[Job, int] | None:
        """The earliest job that has not been started, and its place in its worker's queue."""
        queued = [
            (job, place)
            for queue in self.pool.unanswered
            for place, job in enumerate(queue)
            if job.epoch != WITHDRAWN and (place or self.pool.is_starting(job.worker))
        ]
        return min(queued, key=lambda pair: pair[0].number, default=None)
