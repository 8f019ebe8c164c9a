"""The handle on one worker process: starting it, asking for its stack, and ending it.

A worker must never outlive the training process, nor hold it up. So it is stopped in three steps of
bounded length (told, unwound, killed), and `signals.py` ties its life to ours for the cases in
which none of this code gets to run.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple

from seqloader.base import stdlib, systems
from seqloader.workers import copying, open_files, signals
from seqloader.workers.channel import Channel, DropSlots, has_hung_up
from seqloader.workers.jobs import WorkerConfig
from seqloader.workers.pool import STOP_TIMEOUT
from seqloader.workers.shared_memory import SlotLease, Slots
from seqloader.workers.template import SERVER_LOST, ForkedProcess, serve_as_template
from seqloader.workers.worker import ProcessArgs, attach, serve

_UNWINDING_SECONDS = 0.25
_KILL_SECONDS = 5.0
# The exit code of a worker whose status someone else has taken. No real one is so high.
_STATUS_LOST = 1 << 32
_WINDOWS_ERRORS = 0xC0000000  # from here up, such as 0xC0000005 for a bad address


class Launch(NamedTuple):
    """What starting a worker takes. A forked one gets the config, and any other its pickle."""

    context: BaseContext
    config: WorkerConfig | None
    pickled_config: copying.SharedPickle | None
    inherited: list[Any]
    files: list[open_files.OpenFile]
    template: socket.socket | None = None  # where to ask for a worker, rather than start one


class WorkerProcess:
    """The training process's handle on one worker: its process, its connections and its slots."""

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

    def start(self, number: int, total: int, launch: Launch) -> None:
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
        with _one_start_at_a_time, signals.interrupts_blocked(signals.FOR_THE_LOOP):
            process.start()
        self.process = process
        self._is_our_child = context.get_start_method() != "forkserver"
        # It disregards SIGTERM, and multiprocessing terminates and waits for it at exit.
        stdlib.popen_of(process).terminate = process.kill

    def is_alive(self) -> bool:
        """Whether the process still runs.

        An exit status does not always say: there is none when SIGCHLD is ignored, and a false one
        when the fork server has died. In both cases the process itself is looked for.
        """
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

    def exit_cause(self) -> str:
        """Why it has ended, in words."""
        if (code := self.process.exitcode) is None:
            return "it closed its connection"
        if code == _STATUS_LOST:
            return "its exit status is unknown, as this program ignores or handles SIGCHLD"
        if code >= _WINDOWS_ERRORS:
            return f"it crashed with status 0x{code:X}"
        if code >= 0:
            return f"it ended with exit code {code}; anything that it printed is above"
        name = next((s.name for s in signal.Signals if s == -code), str(-code))
        cause = f"it was killed by signal {name} ({signal.strsignal(-code)})"
        return f"{cause}, which often means that memory ran out" if name == "SIGKILL" else cause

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
        """Free everything that the process had, now that it has ended.

        libomp marks each process with a file in /dev/shm, which only a full exit removes. A worker
        deletes its own as it starts, and this catches one that was made later.
        """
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

    def _end_with_us(self, parent_pipe: Connection) -> None:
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


class TemplateProcess(WorkerProcess):
    """The training process's handle on the process that forks a tuned pool's later workers."""

    _serve = staticmethod(serve_as_template)
    _name = "seqloader-template"

    def _connect(self) -> tuple[Channel, socket.socket]:
        self.requests, theirs = socket.socketpair()
        return Channel(self.requests, blocking=True), theirs


def stop_with_template(
    workers: list[WorkerProcess], template: list[WorkerProcess], timeout: float
) -> None:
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


def drop_freed_slots() -> None:
    """Have the idle workers of every pool unmap the slots that have been freed."""
    with signals.interrupts_deferred():
        for worker in list(_connected):
            worker.drop_freed_slots_if_idle()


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
