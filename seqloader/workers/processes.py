"""The parent's handle on worker processes: starting them, and stopping them promptly."""

import multiprocessing.process
import os
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import wait
from typing import Any

from seqloader.workers import open_files, signals
from seqloader.workers.channel import Channel
from seqloader.workers.jobs import WorkerConfig
from seqloader.workers.slots import SlotLease
from seqloader.workers.worker import ProcessArgs, serve

_UNWINDING_SECONDS = 0.25
_KILL_SECONDS = 5.0


class WorkerProcess:
    def __init__(self) -> None:
        self.leases: deque[SlotLease] = deque()  # one per unanswered job, held until the end
        self.mapped: set[bytes] = set()  # tokens of the slots that it has
        self.process: Any = None
        with _no_fork:
            connection, child_connection = socket.socketpair()
            self.channel = Channel(connection, blocking=False)
            child_pipe, self._parent_pipe = Pipe(duplex=False)
            self._stacks, child_stacks = Pipe(duplex=False)
            self._child_ends: list[Any] = [child_connection, child_pipe, child_stacks]
            _connected.add(self)

    def start(
        self,
        context: Any,
        number: int,
        total: int,
        config: WorkerConfig | None,
        inherited: list[Any],
    ) -> None:
        files = [] if config is None else open_files.files_being_read()
        connection, parent_pipe, stacks = self._child_ends
        args = ProcessArgs(number, total, connection, parent_pipe, stacks, config, files, inherited)
        name = signals.SigintIgnoringName(f"seqloader-worker-{number}")
        process = context.Process(target=serve, args=(args,), name=name, daemon=True)
        try:
            with signals.interrupts_blocked():
                process.start()
            self.process = process
            signals.kill_on_close(parent_pipe, process.pid)
        finally:
            while self._child_ends:
                self._child_ends.pop().close()

    def is_alive(self) -> bool:
        return self.process is not None and self.process.exitcode is None

    def join(self, deadline: float) -> None:
        # In slices, since a child of the worker's can keep its sentinel open after it has gone.
        while self.is_alive() and (remaining := deadline - time.monotonic()) > 0:
            if wait([self.process.sentinel], min(remaining, 0.01)):
                self.process.join(remaining)
                return

    def request_stack(self) -> None:
        if self.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, signals.stack_signal())

    def stack(self) -> str:
        """Its Python stack, now or when it crashed. Empty if it is in no state to say."""
        if self.is_alive():
            self._read_stacks(0)
            self.request_stack()
            wait([self._stacks], 0.5)
        return self._read_stacks(0.02)

    def disconnect(self) -> None:
        with _no_fork:
            _connected.discard(self)
            self.channel.close()
            self._parent_pipe.close()
            self._stacks.close()

    def release(self) -> None:
        """Free everything that the process had, now that it has ended."""
        self.disconnect()
        if self.process is not None and not self.is_alive():
            self.process.close()
        self.process = None
        self.leases.clear()

    def _read_stacks(self, pause: float) -> str:
        text = b""
        while self._stacks.poll(pause) and (chunk := os.read(self._stacks.fileno(), 1 << 16)):
            text += chunk
        return text.decode(errors="replace")


def stop_all(workers: list[WorkerProcess], timeout: float) -> None:
    """Let each finish its batch for `timeout` seconds, then unwind it, then kill it."""
    if workers:
        with signals.interrupts_deferred():
            _end_processes(workers, timeout)
            while workers:
                workers.pop().release()


def _end_processes(workers: list[WorkerProcess], timeout: float) -> None:
    for worker in workers:
        worker.channel.hang_up()
    _join_all(workers, timeout)
    for worker in workers:
        worker.request_stack()
    _join_all(workers, _UNWINDING_SECONDS)
    for worker in workers:
        if worker.is_alive():
            worker.process.kill()
    _join_all(workers, _KILL_SECONDS)


def _join_all(workers: list[WorkerProcess], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for worker in workers:
        worker.join(deadline)


_connected: set[WorkerProcess] = set()
# Held while descriptors are half opened or half closed, so that no fork sees them that way.
_no_fork = threading.RLock()


def _disown_workers() -> None:
    # A copy of the parent's end of a parent_pipe would keep that worker alive after the parent.
    _no_fork._at_fork_reinit()  # type: ignore[attr-defined]
    for worker in list(_connected):
        worker.disconnect()
        # Or multiprocessing would terminate the worker when this process exits.
        getattr(multiprocessing.process, "_children", set()).discard(worker.process)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_disown_workers
    )
