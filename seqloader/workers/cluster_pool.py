"""A Dask cluster as a pool of workers, and its scheduler."""

import asyncio
import pickle
import secrets
import time
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from types import SimpleNamespace
from typing import Any, NoReturn

from seqloader.base.dispatch import Registrations
from seqloader.base.messages import type_name, warn
from seqloader.reading.take import NO_SAMPLE
from seqloader.workers.cluster import Broadcast, Cluster, Pickled, count_workers, dumps
from seqloader.workers.cluster_worker import Death, EpochOnCluster, compute_job
from seqloader.workers.failures import Failure
from seqloader.workers.jobs import Producer, WorkerConfig
from seqloader.workers.pickling import name_unpicklable
from seqloader.workers.pool import Job, WorkerPool, WorkerStatus
from seqloader.workers.scheduler import PoolRun, Scheduler
from seqloader.workers.serialization import deserialize

# A wait of this long for a cluster without workers gives a warning. Restarting one takes less.
EMPTY_SECONDS = 5.0
_COUNT_SECONDS = 0.5  # how often the workers are counted


class _Fetch:
    """Brings a task's result here as soon as it is ready, on the client's own thread."""

    def __init__(self, future: Any, replies: "SimpleQueue[tuple[_Fetch, Any]]") -> None:
        self._future = future
        self._loop = future.client.loop.asyncio_loop
        self._is_in_transit = False
        asyncio.run_coroutine_threadsafe(self._fetch(replies), self._loop)

    def cancel(self) -> None:
        with suppress(RuntimeError):  # the client's loop has closed
            self._loop.call_soon_threadsafe(self._release_unless_in_transit)

    def _release_unless_in_transit(self) -> None:
        if not self._is_in_transit:  # or Dask would log the loss of a result that it is sending
            self._future.release()

    async def _fetch(self, replies: "SimpleQueue[tuple[_Fetch, Any]]") -> None:
        try:
            await self._future.exception()  # which only waits for the task to end
            self._is_in_transit = True
            replies.put((self, await self._future.result()))
        except (Exception, asyncio.CancelledError) as error:
            replies.put((self, error))
        finally:
            self._future.release()


def _stop(fetches: dict[_Fetch, Job], broadcasts: dict[str, Broadcast], timeout: float) -> None:
    while fetches:
        fetches.popitem()[0].cancel()
    broadcasts.clear()


class ClusterPool(WorkerPool):
    """A cluster's workers. Dask chooses among them, so the pool has one queue for them all."""

    def __init__(
        self, cluster: Cluster, config: WorkerConfig, is_persistent: bool, start_method: str | None
    ) -> None:
        self._fetches: dict[_Fetch, Job] = {}
        self._broadcasts: dict[str, Broadcast] = {}
        super().__init__(1, partial(_stop, self._fetches, self._broadcasts))
        self._client = cluster.client
        self._inbox: SimpleQueue[tuple[_Fetch, Any]] = SimpleQueue()
        self._task_name = f"seqloader-{secrets.token_hex(8)}"
        self._count, self._next_count = 0, 0.0
        self._warns_at: float | None = None  # if there are still no workers then
        self._check_client()
        pickled = _pickle_config(config)
        self._broadcasts["config"] = sent = (
            Broadcast(self._client, pickled)
            if is_persistent
            else cluster.broadcast_unless_same(pickled)
        )
        self._epoch = EpochOnCluster(
            0, sent.name, "", is_persistent, start_method, config.base_seed
        )

    def count_workers(self) -> int:
        """How many jobs the cluster can compute at once, as of a moment ago."""
        if (now := time.monotonic()) >= self._next_count:
            self._check_client()
            self._count = count_workers(self._client)
            self._next_count = now + _COUNT_SECONDS
            self._warns_at = None if self._count else self._warns_at or now + EMPTY_SECONDS
        return self._count

    def cancel_all(self) -> None:
        with self._lock:
            _stop(self._fetches, {}, 0)
            self.unanswered[0].clear()

    def report(self, worker: int, verb: str = "is") -> str:
        job = self.unanswered[0][0]
        return f"It has {self._count or 'no'} worker(s), and has yet to make {_describe(job)}."

    def _begin_epoch(self, epoch_state: Any) -> None:
        self._check_client()
        self._broadcasts["state"] = sent = Broadcast(self._client, dumps(epoch_state))
        self._epoch = self._epoch._replace(number=self.epoch, state=sent.name)

    def _assign(self, job: Job) -> None:
        try:
            message = pickle.dumps((self._epoch, job.number, dumps(job.request).contents))
        except Exception as error:
            job.outcome = Failure.capture(error, "while pickling the sampler's keys").reraise
            return
        self._check_client()
        key = self._task_name, job.epoch, job.number
        # With no grace period, Dask starts jobs in the order in which they will be delivered.
        future = self._client.submit(compute_job, message, key=key, fifo_timeout="0 ms")
        self._fetches[_Fetch(future, self._inbox)] = job
        self.unanswered[0].append(job)

    def _gather(self, timeout: float) -> list[Job]:
        try:
            replies = [self._inbox.get(timeout=timeout)]
        except Empty:
            if timeout:
                self._warn_if_empty()
            return []
        replies += [self._inbox.get() for _ in range(self._inbox.qsize())]
        return [self._record_reply(*each) for each in replies if each[0] in self._fetches]

    def _record_reply(self, fetch: _Fetch, reply: bytes | BaseException) -> Job:
        self.unanswered[0].remove(job := self._fetches.pop(fetch))
        if isinstance(reply, bytes):
            job.outcome = partial(_load_reply, reply, job.producer, job.request, job.number)
        elif type_name(reply) == "KilledWorker":
            job.outcome = partial(_raise_killed, _describe(job), str(reply))
        else:
            self._check_client()
            message = f"The Dask cluster could not make {_describe(job)}: {reply!r}"
            self._fail(partial(RuntimeError, message))
        return job

    def _warn_if_empty(self) -> None:
        if not self.count_workers() and time.monotonic() >= (self._warns_at or 0):
            self._warns_at = float("inf")
            warn(
                "The Dask cluster has no workers, so this waits until one joins. Start some, or "
                "leave client= out. A loader with timeout= raises an error instead.",
                RuntimeWarning,
            )

    def _check_client(self) -> None:
        if (status := self._client.status) != "running":
            message = (
                f"The Dask client is {status}, as it was closed or has lost its scheduler. Pass a "
                "running one as client=."
            )
            self._fail(partial(RuntimeError, message))

    def _status(self, worker: int) -> WorkerStatus:
        return WorkerStatus(NO_SAMPLE, "")


class ClusterScheduler(Scheduler):
    """Keeps `depth` jobs outstanding on a cluster, or that many for each worker that it has now."""

    pool: ClusterPool

    def __init__(self, pool: ClusterPool, depth: int, is_per_worker: bool, timeout: float) -> None:
        super().__init__(pool, depth, True, timeout)
        self._is_per_worker = is_per_worker

    def _finish_earlier_jobs(self) -> None:
        self.pool.cancel_all()

    def _submit_first(self, run: PoolRun) -> None:
        self._top_up(run, 0)

    def _submit_next(self, run: PoolRun, worker: int) -> bool:
        self._top_up(run, 1)  # one of the outstanding jobs is about to be delivered
        return True

    def _top_up(self, run: PoolRun, extra: int) -> None:
        workers = max(1, self.pool.count_workers()) if self._is_per_worker else 1
        while len(run.outstanding) < self._depth * workers + extra and self._submit(run, 0):
            pass

    def _describe_stall(self) -> str:
        return f"waiting for the Dask cluster. {self.pool.report(0)}"


def _pickle_config(config: WorkerConfig) -> Pickled:
    try:
        # Each job brings the seed, or an unchanged dataset would be sent again for every epoch.
        return dumps((config._replace(base_seed=0), Registrations.capture()))
    except Exception as error:
        parts = SimpleNamespace(**vars(config.factory), worker_init_fn=config.start_hook)
        raise pickle.PicklingError(
            f"Could not pickle the dataset for the cluster{name_unpicklable(parts, '', dumps)}: "
            f"{error}. Create that object on first use, or pass num_workers= instead of client=."
        ) from error


def _describe(job: Job) -> str:
    return f"batch {job.number}, of {job.producer.locate(job.request, NO_SAMPLE)}"


def _load_reply(reply: bytes, producer: Producer, request: Any, number: int) -> Any:
    result = pickle.loads(reply)
    if isinstance(result, Failure):
        result.reraise()
    if isinstance(result, Death):
        raise RuntimeError(
            f"Two processes in a row died on batch {number}, the second while reading "
            f"{producer.locate(request, result.position)}. {result.message}"
        )
    return deserialize(result)


def _raise_killed(job: str, details: str) -> NoReturn:
    raise RuntimeError(
        f"Each Dask worker that was given {job} died, which often means a crash in the dataset or "
        f"that memory ran out. {details}"
    )
