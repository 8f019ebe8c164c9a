"""A Dask cluster as a pool of workers. This plugin is imported when a client turns up.

Each job is a Dask task, and the usual scheduler delivers them, so timeouts, interrupts and pinning
work as they do locally. The dataset and each epoch's state are sent to every worker once, as a
`Broadcast`. `dask_worker.py` is the other end.
"""

import asyncio
import concurrent.futures
import hashlib
import os
import pickle
import secrets
import time
import weakref
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from distributed import Client, Future, KilledWorker

from seqloader.base.messages import add_note, warn
from seqloader.integrations.dask_samplers import refuse_global_draws
from seqloader.integrations.dask_worker import Cleanup, Death, EpochOnCluster, Holder, compute_job
from seqloader.reading.take import NO_SAMPLE
from seqloader.workers.cluster import Backend, backend_for
from seqloader.workers.copying import Pickled, dump_config, dumps
from seqloader.workers.failures import Failure
from seqloader.workers.jobs import Producer, WorkerConfig
from seqloader.workers.pool import Job, WorkerPool
from seqloader.workers.serialization import deserialize

# A wait of this long for a cluster without workers gives a warning. Restarting one takes less.
EMPTY_SECONDS = 5.0
_COUNT_SECONDS = 0.5  # how often the workers are counted
_SEND_ATTEMPTS = 3
_REMOVAL_SECONDS = 1.0
_removals: set[concurrent.futures.Future[None]] = set()  # those that are under way


class DaskBackend:
    """The `Backend` of a Dask client. It keeps the dataset that it has last sent."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._latest: tuple[bytes, Broadcast] | None = None

    def count_workers(self) -> int:
        """One for each thread of each Dask worker."""
        return sum(self.client.nthreads().values()) if self.client.status == "running" else 0

    def check_sampler(self, sampler: object) -> None:
        refuse_global_draws(sampler)

    def start(
        self, config: WorkerConfig, is_persistent: bool, start_method: str | None
    ) -> WorkerPool:
        return DaskPool(self, config, is_persistent, start_method)

    def broadcast_unless_same(self, pickled: Pickled) -> "Broadcast":
        """The last broadcast if it has these very bytes, or else a new one."""
        digest, latest = hashlib.sha256(pickled.contents).digest(), self._latest
        if latest is None or latest[0] != digest:
            self._latest = latest = None  # so that the workers do not hold both
            self._latest = latest = digest, Broadcast(self.client, pickled)
        return latest[1]

    def close(self) -> None:
        self._latest = None
        # Dask logs errors if the cluster is shut down in the middle of a removal.
        concurrent.futures.wait(_removals.copy(), _REMOVAL_SECONDS)


@backend_for.register(Client)
def _backend_for_dask(client: Client) -> Backend:
    if client.asynchronous:
        raise ValueError("client must be one that blocks. Make it without asynchronous=True.")
    return DaskBackend(client)


class Broadcast:
    """A pickle that each worker has under `name`, one that joins later too, while this lives.

    It is a plugin rather than scattered data, which is lost with its workers, and rather than a
    task's result, to whose worker Dask would send most of the jobs. If the client is killed, the
    scheduler's `Cleanup` plugin removes it.
    """

    def __init__(self, client: Client, pickled: Pickled) -> None:
        self.name = name = f"seqloader-{client.id}-{secrets.token_hex(8)}"
        self._copied = pickled.copied  # which replies may refer to
        weakref.finalize(self, _remove, client, name, os.getpid()).atexit = False
        try:
            client.register_plugin(Cleanup())
            _register(client, Holder(name, pickled.contents))
        except Exception as error:
            add_note(
                error,
                "Raised while sending the dataset to the Dask cluster, whose scheduler and workers "
                "must be running, with the same seqloader as here.",
            )
            raise


def _register(client: Client, plugin: Holder) -> None:
    """Give every worker a plugin, trying again if one dies meanwhile."""
    for _ in range(_SEND_ATTEMPTS - 1):
        with suppress(OSError):  # a worker died as it was sent
            client.register_plugin(plugin)
            return
    client.register_plugin(plugin)


def _remove(client: Any, name: str, owner: int) -> None:
    """Take a plugin away. It does not wait, as the collector may call it on the client's thread."""

    async def unregister() -> None:
        with suppress(Exception):  # the cluster may be what failed
            await client.scheduler.unregister_worker_plugin(name=name)

    if os.getpid() == owner and client.status == "running":
        removal = asyncio.run_coroutine_threadsafe(unregister(), client.loop.asyncio_loop)
        _removals.add(removal)
        removal.add_done_callback(_removals.discard)


_Reply = tuple["_Fetch", bytes | BaseException]


class _Fetch:
    """Brings a task's result here as soon as it is ready, on the client's own thread.

    That way the transfer overlaps the training step.
    """

    def __init__(self, future: "Future[bytes]", replies: SimpleQueue[_Reply]) -> None:
        self._future: Any = future  # on the client's thread, its methods return awaitables
        self._loop = self._future.client.loop.asyncio_loop
        self._is_in_transit = False
        asyncio.run_coroutine_threadsafe(self._fetch(replies), self._loop)

    def cancel(self) -> None:
        with suppress(RuntimeError):  # the client's loop has closed
            self._loop.call_soon_threadsafe(self._release_unless_in_transit)

    def _release_unless_in_transit(self) -> None:
        if not self._is_in_transit:  # or Dask would log the loss of a result that it is sending
            self._future.release()

    async def _fetch(self, replies: SimpleQueue[_Reply]) -> None:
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


class DaskPool(WorkerPool):
    """A cluster's workers. Dask chooses among them, so the pool has one queue for them all."""

    def __init__(
        self,
        backend: DaskBackend,
        config: WorkerConfig,
        is_persistent: bool,
        start_method: str | None,
    ) -> None:
        self._fetches: dict[_Fetch, Job] = {}
        self._broadcasts: dict[str, Broadcast] = {}
        super().__init__(1, partial(_stop, self._fetches, self._broadcasts))
        self._backend, self._client = backend, backend.client
        self._inbox: SimpleQueue[_Reply] = SimpleQueue()
        self._task_name = f"seqloader-{secrets.token_hex(8)}"
        self._count, self._next_count = 0, 0.0
        self._warns_at: float | None = None  # if there are still no workers then
        self._check_client()
        # Each job brings the seed, or an unchanged dataset would be sent again for every epoch.
        pickled = dump_config(config._replace(base_seed=0), is_near=False)
        self._broadcasts["config"] = sent = (
            Broadcast(self._client, pickled)
            if is_persistent
            else backend.broadcast_unless_same(pickled)
        )
        self._epoch = EpochOnCluster(
            0, sent.name, "", is_persistent, start_method, config.base_seed
        )

    def count_workers(self) -> int:
        """How many jobs the cluster can compute at once, as of a moment ago."""
        if (now := time.monotonic()) >= self._next_count:
            self._check_client()
            self._count = self._backend.count_workers()
            self._next_count = now + _COUNT_SECONDS
            self._warns_at = None if self._count else self._warns_at or now + EMPTY_SECONDS
        return self._count

    def withdraw_all(self) -> None:
        with self._lock:
            _stop(self._fetches, {}, 0)
            self.unanswered[0].clear()

    def describe_stall(self) -> str:
        return (
            f"waiting for the Dask cluster. It has {self._count or 'no'} worker(s), and has yet to "
            f"make {_describe(self.unanswered[0][0])}."
        )

    def _begin_epoch(self, epoch_state: Any) -> None:
        self._check_client()
        self._broadcasts["state"] = sent = Broadcast(
            self._client, dumps(epoch_state, is_near=False)
        )
        self._epoch = self._epoch._replace(number=self.epoch, state=sent.name)

    def _assign(self, job: Job) -> None:
        try:
            request = dumps(job.request, is_near=False).contents
        except Exception as error:
            job.outcome = Failure.capture(error, "while pickling the sampler's keys").reraise
            return
        self._check_client()
        message = pickle.dumps((self._epoch, job.number, request))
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
        elif isinstance(reply, KilledWorker):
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
