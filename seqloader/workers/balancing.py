"""The scheduler for items that any worker may compute: it keeps every worker busy."""

from seqloader.workers.pool import WITHDRAWN, Job, WorkerPool
from seqloader.workers.scheduler import PoolRun, Scheduler

# Moving a job costs two messages, which a shorter wait would not repay.
_MOVE_AFTER_SECONDS = 0.001


class BalancingScheduler(Scheduler):
    """Gives each job to the least busy worker, and moves a queued job to a worker that runs dry.

    Jobs are sent at once, and moved later if need be, because the scheduler runs only inside
    `next()`. Any that it held back would not be started during the training step.
    """

    def __init__(self, pool: WorkerPool, depth: int, in_order: bool, timeout: float) -> None:
        super().__init__(pool, depth, in_order, timeout)
        self._size = pool.size  # any workers beyond this get no jobs, and stop when they are idle

    def resize(self, run: PoolRun, size: int, depth: int) -> None:
        """Change the number of workers, and of outstanding jobs."""
        try:
            with self._lock:
                self._size, self._depth = size, depth
                if not self.pool.is_healthy():
                    return  # the next delivery will say why
                if size > self.pool.size and run.outstanding:
                    self.pool.grow(size)
                self._top_up(run, depth)
        except BaseException:
            self.pool.close(timeout=0)
            raise

    def is_resizing(self) -> bool:
        """Whether the latest worker to be added has yet to start."""
        return self.pool.is_starting(self.pool.size - 1)

    def _finish_earlier_jobs(self) -> None:
        for worker, queue in enumerate(self.pool.unanswered):
            for place in range(len(queue)):
                self.pool.withdraw(worker, place)
        super()._finish_earlier_jobs()

    def _submit_first(self, run: PoolRun) -> None:
        self._top_up(run, self._depth)

    def _submit_next(self, run: PoolRun, worker: int) -> bool:
        self._top_up(run, self._depth + 1)  # one of the outstanding jobs is about to be delivered
        self._move_queued_jobs()
        pool = self.pool
        while pool.size > self._size and not pool.unanswered[-1]:
            self._in_transit = True
            pool.remove_last()
            self._in_transit = False
        return True

    def _top_up(self, run: PoolRun, count: int) -> None:
        while len(run.outstanding) < count and self._submit(run, self._least_busy()):
            pass

    def _least_busy(self) -> int:
        lengths = list(map(len, self.pool.unanswered[: self._size]))
        return lengths.index(min(lengths))

    def _collect(self, timeout: float) -> bool:
        if timeout and not all(self.pool.unanswered) and self._latest() is not None:
            if super()._collect(_MOVE_AFTER_SECONDS):
                return True
            self._move_queued_jobs()
        return super()._collect(timeout)

    def _move_queued_jobs(self) -> None:
        """Give each idle worker the earliest job that is waiting for another."""
        pool = self.pool
        if all(pool.unanswered):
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
