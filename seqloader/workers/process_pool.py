"""A pool of worker processes, which return their batches through shared-memory slots."""

import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import wait
from typing import Any, NamedTuple, NoReturn, cast

from seqloader.base import resources, stdlib, systems
from seqloader.base.messages import add_note
from seqloader.reading.take import NO_SAMPLE, Cursor
from seqloader.workers import open_files, signals, spawning
from seqloader.workers.channel import (
    CURSOR_STRIDE,
    READABLE,
    WRITABLE,
    BeginEpoch,
    Channel,
    DropSlots,
    Fatal,
    JobMessage,
    Reply,
    Setup,
    cursor_of,
    dumps,
    has_hung_up,
)
from seqloader.workers.failures import Failure
from seqloader.workers.jobs import ANSWERED, SKIPPED, WorkerConfig
from seqloader.workers.pickling import reduce_by_identity
from seqloader.workers.pool import (
    STARTING,
    STOP_TIMEOUT,
    Job,
    WorkerPool,
    WorkerStatus,
    exhausted,
)
from seqloader.workers.serialization import SerializedBatch, deserialize, serialize
from seqloader.workers.shared_memory import Segment, SlotLease, Slots
from seqloader.workers.template import SERVER_LOST, ForkedProcess, serve_as_template
from seqloader.workers.tuning import MAX_WORKERS, Usage
from seqloader.workers.worker import ProcessArgs, attach, serve

_UNWINDING_SECONDS = 0.25
_KILL_SECONDS = 5.0
# The exit code of a worker whose status someone else has taken. No real one is so high.
_STATUS_LOST = 1 << 32
_WINDOWS_ERRORS = 0xC0000000  # from here up, such as 0xC0000005 for a bad address


class WorkerProcess:
    """The parent's handle on one worker: its process, its connections and its slots."""

    _attach = staticmethod(attach)
    _serve = staticmethod(serve)
    _name = "seqloader-worker-{}"

    def __init__(self, slots: Slots, pool_lock: "threading.RLock") -> None:
        self._slots = slots
        self._pool_lock = pool_lock
        self.leases: deque[SlotLease] = deque()  # one per unanswered job, held until the end
        self.mapped: set[bytes] = set()  # the tokens of the slots that it has mapped
        self.process: Any = None
        with _no_fork:
            self.channel, child_connection = self._connect()
            child_pipe, self._parent_pipe = Pipe(duplex=False)
            self._stacks, child_stacks = Pipe(duplex=False)
            self._child_ends: list[Any] = [child_connection, child_pipe, child_stacks]
            _connected.add(self)

    def start(self, number: int, total: int, launch: "_Launch") -> None:
        connection, parent_pipe, stacks = self._child_ends
        if sys.platform == "win32":
            connection = systems.InheritedSocket(connection)
        given = launch.config, launch.files, launch.inherited
        args = ProcessArgs(number, total, connection, parent_pipe, stacks, *given)
        try:
            if launch.template is None:
                self._start_child(launch.context, args)
            else:
                self.process = ForkedProcess(launch.template, self._attach, args)
                self._is_our_child = False
            self._end_with_us(parent_pipe)
        finally:
            while self._child_ends:
                self._child_ends.pop().close()

    def _start_child(self, context: Any, args: ProcessArgs) -> None:
        name = signals.SignalIgnoringName(self._name.format(args.worker))
        process = context.Process(target=self._serve, args=(self._attach, args), name=name)
        process.daemon = True
        with _one_start_at_a_time, signals.interrupts_blocked(signals.FOR_THE_TRAINER):
            process.start()
        self.process = process
        self._is_our_child = context.get_start_method() != "forkserver"
        # It disregards SIGTERM, and multiprocessing terminates and waits for it at exit.
        stdlib.popen_of(process).terminate = process.kill

    def is_alive(self) -> bool:
        if self.process is None:
            return False
        code = self.process.exitcode
        if not self._is_our_child:
            # SIGTERM to the whole job ends the fork server, which its children outlive.
            may_live = code == SERVER_LOST and not has_hung_up(self._stacks)
            return code is None or (may_live and self._signal(0))
        if code is None and not self._signal(0):  # SIGCHLD is ignored, or a handler has reaped it
            stdlib.popen_of(self.process).returncode = _STATUS_LOST
            return False
        return code is None

    def join(self, deadline: float) -> None:
        # In slices, since a child of the worker's can keep its sentinel open after it has gone.
        while self.is_alive() and (remaining := deadline - time.monotonic()) > 0:
            if wait([self.process.sentinel], min(remaining, 0.01)):
                self.process.join(remaining)
                if self.is_alive():  # the sentinel is that of a dead fork server
                    time.sleep(0.001)

    def hang_up(self) -> None:
        """Tell it to stop once it has finished its batch."""
        self.channel.hang_up()

    def interrupt(self) -> None:
        """Have it write its stack, and unwind if it has been told to stop."""
        if self.is_alive():
            self._signal(signals.stack_signal())

    def kill(self) -> None:
        if self.is_alive():
            self._signal(signal.SIGKILL)

    def stack(self) -> str:
        """The worker's Python stack, now or when it crashed. Empty if it does not respond."""
        if self.is_alive():
            self._read_stacks(0)
            self.interrupt()
            wait([self._stacks], 0.5)
        return self._read_stacks(0.02)

    def drop_freed_slots(self) -> None:
        """Have it unmap the slots that have been freed, whose memory it would otherwise keep."""
        # A backlog may be a send that a signal handler has cut into.
        if (freed := self.mapped - self._slots.tokens()) and not self.channel.has_backlog:
            self.mapped -= freed
            self.channel.send(DropSlots(freed), may_hold_segments=False)

    def drop_freed_slots_if_idle(self) -> None:
        """The same, from outside its pool. If that is busy, its next job will see to it."""
        if self._pool_lock.acquire(blocking=False):
            with suppress(OSError):  # it is being stopped
                self.drop_freed_slots()
            self._pool_lock.release()

    def disconnect(self) -> None:
        with _no_fork:
            _connected.discard(self)
            self.channel.close()
            self._parent_pipe.close()
            self._stacks.close()

    def release(self) -> None:
        """Free everything that the process had, now that it has ended."""
        if self.process is not None and not self.is_alive():
            systems.remove_openmp_files(self.process.pid)
            self.process.close()
        self.process = None
        self.disconnect()
        self.leases.clear()
        self.mapped.clear()
        self._slots.forget(self)

    def _connect(self) -> tuple[Channel, socket.socket]:
        """Our channel, and the socket at its other end."""
        ours, theirs = socket.socketpair()
        return Channel(ours, blocking=False), theirs

    def _end_with_us(self, parent_pipe: Any) -> None:
        signals.kill_on_close(parent_pipe, self.process.pid)

    def _signal(self, number: int) -> bool:
        """Send a signal, or with 0 none, and return whether the process exists."""
        try:
            os.kill(self.process.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def _read_stacks(self, pause: float) -> str:
        text = b""
        with suppress(EOFError, BrokenPipeError):  # how a pipe ends on Windows
            while self._stacks.poll(pause) and (chunk := systems.read_pipe(self._stacks)):
                text += chunk
        return text.decode(errors="replace")


class _Template(WorkerProcess):
    """The parent's handle on the process that forks a tuned pool's later workers."""

    _serve = staticmethod(serve_as_template)
    _name = "seqloader-template"

    def _connect(self) -> tuple[Channel, socket.socket]:
        self.requests, theirs = socket.socketpair()
        return Channel(self.requests, blocking=True), theirs


def _stop_pool(workers: list[WorkerProcess], template: list[WorkerProcess], timeout: float) -> None:
    with signals.interrupts_deferred():
        for each in template:
            each.hang_up()  # it ends once it has reported how its workers did
        stop_all(workers, timeout)
        stop_all(template, STOP_TIMEOUT)


def stop_all(workers: list[WorkerProcess], timeout: float) -> None:
    """Stop the workers: give each `timeout` seconds to finish, then unwind it, then kill it."""
    if workers:
        with signals.interrupts_deferred():
            _end_processes(workers, timeout)
            while workers:
                workers.pop().release()


def _end_processes(workers: list[WorkerProcess], timeout: float) -> None:
    for worker in workers:
        worker.hang_up()
    _join_all(workers, timeout)
    for worker in workers:
        worker.interrupt()
    _join_all(workers, _UNWINDING_SECONDS)
    for worker in workers:
        worker.kill()
    _join_all(workers, _KILL_SECONDS)


def _join_all(workers: list[WorkerProcess], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for worker in workers:
        worker.join(deadline)


_connected: set[WorkerProcess] = set()
# Held while descriptors are half opened or half closed, so that no fork sees them that way.
_no_fork = threading.RLock()
# Some versions of filelock raise from a fork that begins while another thread's is under way.
_one_start_at_a_time = threading.RLock()


def _drop_inherited_workers() -> None:
    # A copy of our end of a worker's `parent_pipe` would keep that worker alive after we exit.
    stdlib.reset_after_fork(_no_fork)
    stdlib.reset_after_fork(_one_start_at_a_time)
    for worker in list(_connected):
        worker.disconnect()
        stdlib.forget_child(worker.process)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_no_fork.acquire,
        after_in_parent=_no_fork.release,
        after_in_child=_drop_inherited_workers,
    )


# A worker's own child can hold its socket open, so a death does not always show there.
_LIVENESS_CHECK_SECONDS = 0.25


class _Launch(NamedTuple):
    """What starting a worker takes. A forked one gets the config, and any other its pickle."""

    context: Any
    config: WorkerConfig | None
    pickled_config: spawning.PickledConfig | None
    inherited: list[Any]
    files: list[open_files.OpenFile]
    template: socket.socket | None = None  # where to ask for a worker, rather than start one


class ProcessPool(WorkerPool):
    """A pool of processes, each with a socket for messages and a slot for each of its jobs."""

    _worker_class = WorkerProcess

    def __init__(self, size: int, config: WorkerConfig, context: Any, slots: Slots) -> None:
        self._workers: list[WorkerProcess] = []
        self._template: list[WorkerProcess] = []  # of one at most
        super().__init__(size, partial(_stop_pool, self._workers, self._template))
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

    def _make_poller(self) -> Any:
        return select.poll()

    def _start(self, config: WorkerConfig, context: Any) -> None:
        forks = context.get_start_method() == "fork"
        self._reduce_key = reduce_by_identity if forks else spawning.reduce_by_value
        # Holding `_copied_definitions` keeps alive the classes that replies may refer to.
        pickled_config, inherited, self._copied_definitions = (
            (None, [], []) if forks else spawning.send(config)
        )
        _start_helper_processes(context.get_start_method())
        files = open_files.files_being_read() if forks else []
        self._logs = [file for file in files if file.may_be_a_log()]
        launch = _Launch(context, config if forks else None, pickled_config, inherited, files)
        self._launch_workers(range(self.size), launch)
        if self._is_tuned:  # otherwise its shared memory is freed once the workers have it
            self._launch = self._with_template(launch) if forks else launch

    def _with_template(self, launch: _Launch) -> _Launch:
        with signals.interrupts_deferred():
            self._template.append(template := _Template(self._slots, self._lock))
            template.start(0, 0, launch)
        return launch._replace(template=template.requests)

    def _renew(self, config: WorkerConfig) -> bool:
        if self._launch.pickled_config is None:
            return False  # a fork is the only way to copy whatever a forked worker may see
        pickled_config, inherited, definitions = spawning.send(config)
        if list(map(id, inherited)) != list(map(id, self._launch.inherited)):
            return False
        self._copied_definitions = definitions
        self._launch = self._launch._replace(pickled_config=pickled_config)
        for worker in self._workers:
            self._send(worker, Setup(self._cursors, pickled_config))
        return True

    def _launch_workers(self, numbers: range, launch: _Launch) -> None:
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
        with signals.interrupts_deferred():
            for worker in list(_connected):
                worker.drop_freed_slots_if_idle()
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

    def _send(self, worker: WorkerProcess, message: Any, may_hold_segments: bool = True) -> None:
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
            f"{_exit_cause(worker.process.exitcode)}. {self.report(number, 'was')}"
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


def _exit_cause(exit_code: int | None) -> str:
    if exit_code is None:
        return "it closed its connection"
    if exit_code == _STATUS_LOST:
        return "its exit status is unknown, as this program ignores or handles SIGCHLD"
    if exit_code >= _WINDOWS_ERRORS:
        return f"it crashed with status 0x{exit_code:X}"
    if exit_code >= 0:
        return f"it ended with exit code {exit_code}; anything that it printed is above"
    name = next((s.name for s in signal.Signals if s == -exit_code), str(-exit_code))
    cause = f"it was killed by signal {name} ({signal.strsignal(-exit_code)})"
    return f"{cause}, which often means that memory ran out" if name == "SIGKILL" else cause
