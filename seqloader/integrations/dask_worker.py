"""The code that runs on a Dask cluster: two plugins, and the task that computes a job.

Dask's own threads and other people's tasks draw from a worker's global generators at any time. So
each of its threads passes its jobs to a process pool of one, where seeding holds.
"""

import asyncio
import multiprocessing
import pickle
import threading
from contextlib import suppress
from typing import Any, NamedTuple, Self, cast

from distributed import Scheduler, SchedulerPlugin, Worker, WorkerPlugin, get_worker

from seqloader.base.seeding import Seeds, SeedStream
from seqloader.reading.take import NO_SAMPLE
from seqloader.workers import copying
from seqloader.workers.failures import Failure
from seqloader.workers.jobs import Producer, WorkerConfig, WorkerContext
from seqloader.workers.pool import Job, WorkerPool, pending
from seqloader.workers.portable import PROCESS_POOL
from seqloader.workers.shared_memory import Slots
from seqloader.workers.worker import serialized_item

_POLL_SECONDS = 0.1
# A fork must not catch another thread in the middle of importing what the dataset needs.
_starting = threading.Lock()


class Holder(WorkerPlugin):
    """Keeps a pickle on a worker, along with whatever that worker makes of it."""

    def __init__(self, name: str, contents: bytes) -> None:
        self.name = name
        self.contents = contents
        self.loaded: _PickledProducer | None = None
        self.runners: dict[int, _ProcessRunner | _ThreadRunner] = {}  # by thread

    def teardown(self, worker: Worker) -> None:
        while self.runners:  # on threads, as the worker's event loop must not wait
            threading.Thread(target=self.runners.popitem()[1].close, daemon=True).start()


class Cleanup(SchedulerPlugin):
    """Removes the holders of a client that has gone, since a killed program cannot."""

    name = "seqloader-cleanup"
    idempotent = True

    def __init__(self) -> None:
        self._removals: set[asyncio.Task[Any]] = set()

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for name in list(scheduler.worker_plugins):
            if name.startswith(f"seqloader-{client}-"):
                task = asyncio.create_task(_remove(scheduler, name))
                self._removals.add(task)  # the loop holds a task only weakly
                task.add_done_callback(self._removals.discard)


async def _remove(scheduler: Scheduler, name: str) -> None:
    with suppress(OSError, ValueError):  # a worker has gone, or the client was first after all
        await scheduler.unregister_worker_plugin(None, name)


class EpochOnCluster(NamedTuple):
    """What all of an epoch's jobs have in common."""

    number: int  # among those of its pool
    config: str  # the name of the broadcast `WorkerConfig`
    state: str  # and of the epoch's state
    is_persistent: bool  # whether a copy of the dataset goes on to the next epoch
    start_method: str | None  # None to compute in Dask's threads, where nothing is seeded
    base_seed: int


class Death(NamedTuple):
    """The reply to a job on which two processes in a row have died."""

    position: int  # of the cursor
    message: str


class _Request(NamedTuple):
    """A job as the process that computes it gets it."""

    seeds: Seeds
    number: int
    pickled: bytes
    where: str


def compute_job(message: bytes) -> bytes:
    """A job's serialized item, `Failure` or `Death`, pickled so that Dask leaves it alone."""
    epoch, number, pickled = pickle.loads(message)
    worker = get_worker()
    where = f"in Dask worker {worker.address}"
    try:
        config, state = (cast(Holder, worker.plugins[name]) for name in (epoch.config, epoch.state))
        runners = (config if epoch.is_persistent else state).runners
        if (thread := threading.get_ident()) not in runners:
            runners[thread] = (
                _ProcessRunner(config) if epoch.start_method else _ThreadRunner(config)
            )
        request = _Request(Seeds(epoch.base_seed, epoch.number, 0), number, pickled, where)
        return runners[thread].run(epoch, state.contents, request)
    except Exception as error:
        return pickle.dumps(Failure.capture(error, where))


class _PickledProducer:
    """A `Producer`, and its own factory, that takes and gives pickles of the real one's.

    That way only the training process and the copy that computes need to know the user's classes.
    """

    first_worker = 0

    def __init__(self, config: bytes) -> None:
        self._pickled_config = config
        self._config: WorkerConfig | None = None
        self.last_position = NO_SAMPLE
        self._state = b""
        self._has_started = False
        self._producer: Producer | None = None

    @property
    def config(self) -> WorkerConfig:
        if self._config is None:
            self._config = copying.load_config(self._pickled_config)
        return self._config

    @property
    def dataset(self) -> Any:
        return self.config.factory.dataset

    def __call__(self, state: bytes) -> Self:
        self._state, self._producer = state, None
        return self

    def compute(self, request: _Request, context: WorkerContext) -> bytes:
        try:
            producer = self._begin(context) if self._producer is None else self._producer
            keys = copying.loads(request.pickled)
            if context.owner is None:  # or all processes would draw alike for a stage with no seed
                request.seeds.apply(SeedStream.WORKERS, request.number)
            own = WorkerContext(cursor=context.cursor, owner=context.owner, is_in_pool=True)
            result = serialized_item(
                producer.compute(keys, own), None, producer, keys, request.where
            )
        except BaseException as error:
            result = Failure.capture(error, request.where)
        return pickle.dumps(result, pickle.HIGHEST_PROTOCOL)

    def _begin(self, context: WorkerContext) -> Producer:
        if not self._has_started and self.config.start_hook is not None:
            self.config.start_hook(0)
        self._has_started = True
        producer = self.config.factory(copying.loads(self._state))
        producer.begin(context)
        self._producer = producer
        return producer

    def locate(self, request: Any, position: int) -> str:
        self.last_position = position  # the training process has the order to name it by
        return "that sample"

    def begin(self, context: WorkerContext) -> None:
        pass

    def is_cheap(self) -> bool:
        return False


class _ThreadRunner:
    """Computes one thread's jobs in that thread, on a copy of the dataset that is its own."""

    def __init__(self, config: Holder) -> None:
        self._producer = _PickledProducer(config.contents)
        self._epoch = 0

    def run(self, epoch: EpochOnCluster, state: bytes, request: _Request) -> bytes:
        if epoch.number > self._epoch:  # nobody waits for the job of an earlier one
            self._epoch = epoch.number
            self._producer(state)
        # Being nobody's, the generators are not seeded.
        return self._producer.compute(request, WorkerContext(owner=threading.Thread()))

    def close(self) -> None:
        pass


class _ProcessRunner:
    """Computes one thread's jobs in a worker process."""

    def __init__(self, config: Holder) -> None:
        self._config = config
        self._pool: WorkerPool | None = None
        self._epoch = 0
        self._is_closed = False

    def run(self, epoch: EpochOnCluster, state: bytes, request: _Request) -> bytes:
        for _ in range(2):  # one death may have nothing to do with the job
            if self._is_closed or epoch.number < self._epoch:
                raise RuntimeError("The job has been cancelled.")
            if self._pool is None or not self._pool.is_healthy():
                self._pool, self._epoch = self._start(epoch), 0
            pool, witness = self._pool, _PickledProducer(b"")
            try:
                if epoch.number != self._epoch:
                    self._epoch = epoch.number
                    pool.begin(state)
                pool.submit(job := Job(pool.epoch, request.number, 0, witness, request))
                while job.outcome is pending:
                    pool.collect(_POLL_SECONDS)
            except RuntimeError as error:
                death = Death(witness.last_position, f"This was {request.where}: {error}")
            else:
                reply: bytes = job.outcome()
                return reply
        return pickle.dumps(death)

    def close(self) -> None:
        self._is_closed = True
        if self._pool is not None:
            self._pool.close(timeout=0)

    def _start(self, epoch: EpochOnCluster) -> WorkerPool:
        is_known = epoch.start_method in multiprocessing.get_all_start_methods()
        context = multiprocessing.get_context(epoch.start_method if is_known else "spawn")
        with _starting:
            if context.get_start_method() != "fork":
                producer = _PickledProducer(self._config.contents)
            elif self._config.loaded is not None:
                producer = self._config.loaded
            else:
                producer = _PickledProducer(self._config.contents)
                producer.dataset  # noqa: B018  # loaded here, its memory is shared by all the forks
                self._config.loaded = producer
            # A daemon may have no children lest they outlive it, which ours never do.
            process = multiprocessing.current_process()
            was_daemon, process.daemon = process.daemon, False
            try:
                config = WorkerConfig(producer, None, epoch.base_seed)
                return PROCESS_POOL(1, config, context, Slots())
            finally:
                process.daemon = was_daemon
