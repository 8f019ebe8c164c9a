"""A pool of worker processes, which return their batches through shared-memory slots.

Little is sent for a batch: a job is a request and a slot's token, and a reply says where each
tensor lies in that slot. Each worker has one socket, and there is no feeder thread. The training
process never blocks on a send, or a large job and a large reply would deadlock. `process_handle.py`
starts and stops each process, and `worker.py` is what runs in it.
"""

import multiprocessing
import select
import sys
import time
from contextlib import suppress
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any, NoReturn, cast

from seqloader.base import resources
from seqloader.base.messages import add_note
from seqloader.reading.take import NO_SAMPLE, Cursor
from seqloader.workers import copying, open_files, signals
from seqloader.workers.channel import (
    CURSOR_STRIDE,
    READABLE,
    WRITABLE,
    BeginEpoch,
    Fatal,
    JobMessage,
    Poller,
    Reply,
    Setup,
    cursor_of,
    dumps,
)
from seqloader.workers.failures import Failure
from seqloader.workers.jobs import ANSWERED, SKIPPED, WorkerConfig
from seqloader.workers.pickling import reduce_by_identity
from seqloader.workers.pool import STARTING, STOP_TIMEOUT, Job, WorkerPool, WorkerStatus, exhausted
from seqloader.workers.process_handle import (
    Launch,
    TemplateProcess,
    WorkerProcess,
    drop_freed_slots,
    stop_all,
    stop_with_template,
)
from seqloader.workers.serialization import SerializedBatch, deserialize, serialize
from seqloader.workers.shared_memory import Segment, SlotLease, Slots
from seqloader.workers.tuning import MAX_WORKERS, Usage

# A worker's own child can hold its socket open, so a death does not always show there.
_LIVENESS_CHECK_SECONDS = 0.25
_FORK_MAY_BE_THE_CAUSE = (
    "If it is stuck rather than slow, fork may be the cause: a forked worker lacks the threads "
    "that a library, such as PyAV or OpenMP, had started in this process, and may wait for them or "
    'their locks for ever. The cure for that is multiprocessing_context="forkserver".'
)


class ProcessPool(WorkerPool):
    """A pool of processes, each with a socket for messages and a slot for each of its jobs."""

    _worker_class = WorkerProcess

    def __init__(
        self, size: int, config: WorkerConfig, context: BaseContext | None, slots: Slots
    ) -> None:
        self._workers: list[WorkerProcess] = []
        self._template: list[WorkerProcess] = []  # of one at most
        super().__init__(size, partial(stop_with_template, self._workers, self._template))
        self._slots = slots
        self._poller = self._make_poller()
        self._next_liveness_check = 0.0
        self._cursors = _create_cursors(MAX_WORKERS if config.is_tuned else size)
        self._is_tuned = config.is_tuned
        try:
            self._start(config, context or multiprocessing.get_context())
        except BaseException:
            self.close(timeout=0)
            raise

    def is_healthy(self) -> bool:
        return super().is_healthy() and all(worker.is_alive() for worker in self._workers)

    def memory_per_worker(self) -> float:
        with self._lock:
            return max((resources.memory_of(each.process.pid) for each in self._workers), default=0)

    def describe_stall(self) -> str:
        report = super().describe_stall()
        return f"{report}\n{_FORK_MAY_BE_THE_CAUSE}" if self._forks else report

    def _assign(self, job: Job) -> None:
        request = job.request
        if request is not None and type(request) is not int:
            try:
                request = serialize(None, self._reduce_key, request)
            except Exception as error:
                job.outcome = Failure.capture(error, "while pickling the sampler's keys").reraise
                return
        worker = self._workers[job.worker]
        lease = self._slots.acquire(worker.mapped)
        worker.leases.append(lease)
        self.unanswered[job.worker].append(job)
        worker.drop_freed_slots()
        slot: Segment | bytes | None = lease.segment
        if lease.segment is not None:
            if lease.segment.token in worker.mapped:
                slot = lease.segment.token
            worker.mapped.add(lease.segment.token)
        message: JobMessage = request, slot
        self._send(worker, message, may_hold_segments=type(slot) is Segment)

    def _gather(self, timeout: float) -> list[Job]:
        answered: list[Job] = []
        for descriptor, events in self._poller.poll(timeout * 1000):
            number = self._numbers[descriptor]
            if events & WRITABLE:
                self._workers[number].channel.flush()
                self._watch(self._workers[number])
            if events & ~WRITABLE:
                answered += self._receive(number)
        if answered and self._logs:
            open_files.warn_of_shared_reads(self._logs)
        if time.monotonic() >= self._next_liveness_check:
            self._next_liveness_check = time.monotonic() + _LIVENESS_CHECK_SECONDS
            for number, worker in enumerate(self._workers):
                if not worker.is_alive():
                    # So that the error names the job that it died on.
                    while self._receive(number):
                        pass
                    self._raise_worker_died(number)
        return answered

    def _make_poller(self) -> Poller:
        return select.poll()

    def _start(self, config: WorkerConfig, context: BaseContext) -> None:
        self._forks = forks = context.get_start_method() == "fork"
        self._reduce_key = reduce_by_identity if forks else copying.reduce_by_value
        pickled_config, inherited = None, []
        if not forks:
            pickled = copying.dump_config(config, is_near=True)
            pickled_config, inherited = copying.share(pickled), pickled.inherited
            self._copied_definitions = pickled.copied  # kept alive, as replies may refer to them
        _start_helper_processes(context.get_start_method())
        files = open_files.files_being_read() if forks else []
        self._logs = [file for file in files if file.may_be_a_log()]
        launch = Launch(context, config if forks else None, pickled_config, inherited, files)
        self._launch_workers(range(self.size), launch)
        if self._is_tuned:  # otherwise its shared memory is freed once the workers have it
            self._launch = self._with_template(launch) if forks and config.may_grow else launch

    def _with_template(self, launch: Launch) -> Launch:
        with signals.interrupts_deferred():
            self._template.append(template := TemplateProcess(self._slots, self._lock))
            template.start(0, 0, launch)
        return launch._replace(template=template.requests)

    def _renew(self, config: WorkerConfig) -> bool:
        if self._launch.pickled_config is None:
            return False  # a fork is the only way to copy whatever a forked worker may see
        pickled = copying.dump_config(config, is_near=True)
        if list(map(id, pickled.inherited)) != list(map(id, self._launch.inherited)):
            return False
        self._copied_definitions, pickled_config = pickled.copied, copying.share(pickled)
        self._launch = self._launch._replace(pickled_config=pickled_config)
        for worker in self._workers:
            self._send(worker, Setup(self._cursors, pickled_config))
        return True

    def _launch_workers(self, numbers: range, launch: Launch) -> None:
        for number in numbers:
            if cursor := self._cursor_of(number):
                cursor[0], cursor[ANSWERED], cursor[SKIPPED] = STARTING, 0, 0
            with signals.interrupts_deferred():
                worker = self._worker_class(self._slots, self._lock)
                self._workers.append(worker)
                worker.start(number, self.size, launch)
            self._poller.register(worker.channel, READABLE)
            self._send(worker, Setup(self._cursors, launch.pickled_config))
        self._numbers = {worker.channel.fileno(): n for n, worker in enumerate(self._workers)}

    def _add_workers(self, numbers: range) -> None:
        self._launch_workers(numbers, self._launch)
        self._send_epoch(self._workers[numbers.start :], self._epoch_message)

    def _stop_worker(self, worker: int) -> None:
        self._poller.unregister(self._workers[worker].channel)
        with signals.interrupts_deferred():
            stop_all([self._workers.pop(worker)], STOP_TIMEOUT)

    def _begin_epoch(self, epoch_state: Any) -> None:
        self._slots.mark_active()
        drop_freed_slots()
        message = dumps(BeginEpoch(epoch_state))  # once, so that all share one order
        self._send_epoch(self._workers, message)
        if self._is_tuned:
            self._epoch_message = message

    def _send_epoch(
        self, workers: list[WorkerProcess], message: tuple[bytes, list[Segment]]
    ) -> None:
        for worker in workers:
            worker.channel.send_pickled(*message)
            self._watch(worker)

    def _send(self, worker: WorkerProcess, message: object, may_hold_segments: bool = True) -> None:
        worker.channel.send(message, may_hold_segments)
        if worker.channel.has_backlog:
            self._watch(worker)

    def _watch(self, worker: WorkerProcess) -> None:
        writable = WRITABLE if worker.channel.has_backlog else 0
        self._poller.modify(worker.channel, READABLE | writable)

    def _receive(self, number: int) -> list[Job]:
        try:
            messages = self._workers[number].channel.receive()
        except EOFError:
            messages = None  # raised below, so that the user's error is not chained to this one
        if messages is None:
            self._raise_worker_died(number)
        fatal = messages.pop() if messages and isinstance(messages[-1], Fatal) else None
        answered = [self._record_reply(number, message) for message in messages]
        if fatal is not None:
            self._fail(fatal.failure.rebuild)
        return answered

    def _record_reply(self, number: int, message: Reply) -> Job:
        worker = self._workers[number]
        job, lease = self.unanswered[number].popleft(), worker.leases.popleft()
        self._replies[number] += 1
        result, grown, usage = message
        if usage is not None:
            self.usages.append(Usage(*usage))
        if grown is not None:
            lease.replace(grown, worker)
            worker.mapped.add(grown.token)
        if isinstance(result, Failure):
            job.outcome = result.reraise
        elif result is None:
            job.outcome = exhausted
        else:
            job.outcome = partial(_load_batch, SerializedBatch(*result), lease, job.number)
        return job

    def _raise_worker_died(self, number: int) -> NoReturn:
        worker = self._workers[number]
        worker.join(time.monotonic() + 0.3)
        if cursor := self._cursor_of(number):  # on Windows, its last replies may have gone with it
            for _ in range(cursor[ANSWERED] - self._replies[number]):
                self.unanswered[number].popleft()
        message = (
            f"DataLoader worker {number} (pid {worker.process.pid}) exited unexpectedly: "
            f"{worker.exit_cause()}. {self._report(number, 'was')}"
        )
        self._fail(partial(RuntimeError, message))

    def _status(self, worker: int) -> WorkerStatus:
        stack, cursor = self._workers[worker].stack(), self._cursor_of(worker)
        return WorkerStatus(NO_SAMPLE if cursor is None else cursor[0], stack)

    def _cursor_of(self, worker: int) -> Cursor | None:
        return None if self._cursors is None else cast(Cursor, cursor_of(self._cursors, worker))


def _load_batch(serialized: SerializedBatch, lease: SlotLease, number: int) -> Any:
    if serialized.shortage is not None:
        lease.slots.warn_of_shortage(serialized.shortage)
    try:
        return deserialize(serialized, lease)
    except StopIteration as error:
        raise RuntimeError(f"Unpickling batch {number} raised StopIteration.") from error
    except Exception as error:
        add_note(error, f"Batch {number} left its worker, but could not be unpickled here.")
        raise


def _create_cursors(size: int) -> Segment | None:
    with suppress(OSError):  # without them, messages name a batch's indices rather than one
        cursors = Segment.create(size * CURSOR_STRIDE)
        cursors.buffer  # noqa: B018  # mapping can fail too
        return cursors
    return None


def _start_helper_processes(method: str) -> None:
    """Start multiprocessing's own servers first, or they would change our signal mask."""
    from multiprocessing import forkserver, resource_tracker

    if method == "forkserver":
        forkserver.ensure_running()
    elif method == "spawn" and sys.platform != "win32":
        resource_tracker.ensure_running()
