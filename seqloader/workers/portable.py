"""The process pool for Windows, which can neither pass descriptors nor signal a process.

The scheduler, the messages, the slots and the worker's loop are the same as elsewhere. Three things
differ:

- Messages go over TCP on the loopback address, and are waited for with `select`.
- A segment travels as a name, and its sender holds it until the receiver has opened it.
- A thread in each worker takes the requests for its stack, or to unwind, in place of a signal.

A process that ends resets its TCP connections, and what it sent last may be lost. So a worker
counts its answers in its cursor, for a death to name the right batch, and after a fatal error it
waits to be stopped.

This transport also runs on Linux, where a path in /proc serves as the name. That is for the tests:
`SEQLOADER_TEST_PORTABLE=1` makes all of them use it.
"""

import faulthandler
import os
import pickle
import select
import signal
import socket
import sys
import threading
import traceback
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from seqloader.base import stdlib, systems
from seqloader.workers import signals
from seqloader.workers.channel import READABLE, WRITABLE, Channel, Poller, loads
from seqloader.workers.process_handle import WorkerProcess
from seqloader.workers.process_pool import ProcessPool
from seqloader.workers.shared_memory import Segment
from seqloader.workers.worker import ProcessArgs

_MAX_SEND = 1 << 20  # Windows would take any amount at once, into memory that cannot be paged


class _WithSegments(NamedTuple):
    """A pickled message, and the names of its segments."""

    body: bytes
    names: list[Any]


class _Opened:
    """The answer to `_WithSegments`, after which its sender may let go of the segments."""


class PortableChannel(Channel):
    """A `Channel` that sends no descriptors, and so holds each segment until it has been opened."""

    def __init__(self, connection: socket.socket, blocking: bool) -> None:
        super().__init__(connection, blocking)
        # TCP shows a hang-up only after all the data before it, so a worker is told separately.
        self.is_told_to_stop = False
        self._unopened: deque[list[Any]] = deque()

    def send_pickled(self, body: bytes, segments: list[Segment]) -> None:
        if segments:
            holders = list(map(_hold, segments))
            self._unopened.append(holders)
            body = pickle.dumps(_WithSegments(body, list(map(_name_of, holders))))
        super().send_pickled(body, [])

    def send_last(self, message: object) -> None:
        self.send(message)
        with suppress(EOFError):  # closing first would reset the connection, and lose the message
            while True:
                self._read()

    def receive(self) -> list[Any]:
        messages = []
        for message in super().receive():
            if type(message) is _Opened:
                self._unopened.popleft()
            else:
                messages.append(self._open(message) if type(message) is _WithSegments else message)
        return messages

    def wait_until_read(self) -> None:
        """There is no limit on unread names to wait for."""

    def has_hung_up(self) -> bool:
        return self.is_told_to_stop and self.fileno() >= 0

    def close(self) -> None:
        super().close()
        self._unopened.clear()

    def _open(self, message: _WithSegments) -> Any:
        names = iter(message.names)
        try:
            opened = loads(message.body, lambda size, token: _open(next(names), size, token))
        except FileNotFoundError:  # the sender has closed its end, or died
            raise EOFError from None
        self.send(_Opened(), may_hold_segments=False)
        return opened

    def _write(self, data: memoryview, segments: list[Segment]) -> int:
        return self._socket.send(data[:_MAX_SEND], getattr(socket, "MSG_NOSIGNAL", 0))

    def _read(self) -> None:
        try:
            size = self._socket.recv_into(self._scratch)
        except BlockingIOError:
            return
        except ConnectionError:
            size = 0
        if not size:
            raise EOFError
        self._inbox += self._scratch[:size]


def connected_pair() -> tuple[socket.socket, socket.socket]:
    """Two ends of a TCP connection. Older Pythons' `socketpair` would accept any caller."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(None)
        theirs = socket.socket()
        theirs.settimeout(None)
        theirs.connect(listener.getsockname())
        while (accepted := listener.accept())[1] != theirs.getsockname():
            accepted[0].close()
    for end in (ours := accepted[0], theirs):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return ours, theirs


class SelectPoller:
    """A `Poller` for Windows, which lacks `select.poll`."""

    def __init__(self) -> None:
        self._channels: list[Channel] = []

    def register(self, channel: Channel, events: int) -> None:
        self._channels.append(channel)

    def unregister(self, channel: Channel) -> None:
        self._channels.remove(channel)

    def modify(self, channel: Channel, events: int) -> None:
        """Each `poll` sees for itself which channels have something to send."""

    def poll(self, milliseconds: float) -> list[tuple[int, int]]:
        sending = [channel for channel in self._channels if channel.has_backlog]
        readable, writable, _ = select.select(self._channels, sending, [], milliseconds / 1000)
        return [
            *((channel.fileno(), WRITABLE) for channel in writable),
            *((channel.fileno(), READABLE) for channel in readable),
        ]


if sys.platform == "win32":

    def _hold(segment: Segment) -> Any:
        return segment.buffer

    def _name_of(holder: Any) -> Any:
        return None  # its token is enough

    def _open(name: Any, size: int, token: bytes) -> Segment:
        return Segment(-1, size, token, systems.map_named_memory(token, size, exists=True))

else:
    # The tests run this on Linux, where a path in /proc lasts just as a name does on Windows.

    def _hold(segment: Segment) -> Any:
        return Segment(os.dup(segment.descriptor), segment.size, segment.token)

    def _name_of(holder: Any) -> Any:
        return f"/proc/{os.getpid()}/fd/{holder.descriptor}", os.fstat(holder.descriptor)

    def _open(name: Any, size: int, token: bytes) -> Segment:
        path, identity = name
        with suppress(OSError), open(path, "r+b", buffering=0) as file:
            if os.path.samestat(os.fstat(file.fileno()), identity):  # or the number was reused
                return Segment(os.dup(file.fileno()), size, token)
        raise FileNotFoundError(path)


# What a worker can be told through its `parent_pipe`.
_STOP, _INTERRUPT = b"s", b"i"
_MAX_STACK_BYTES = 4096  # a longer write might not fit the pipe, and be dropped whole


def attach(args: ProcessArgs) -> Channel:
    """Open a worker's channel, and start the thread that listens to the training process."""
    channel = PortableChannel(args.connection, blocking=True)
    stacks = systems.nonblocking_descriptor(args.stacks)
    faulthandler.enable(stacks, all_threads=False)
    signals.disregard_loops_signals()
    signals.exit_on(signal.SIGINT, channel.has_hung_up)
    threading.Thread(target=_listen, args=(args.parent_pipe, channel, stacks), daemon=True).start()
    return channel


def _listen(parent_pipe: Connection, channel: PortableChannel, stacks: int) -> None:
    """Do as the training process says, and end this one when it has gone."""
    with suppress(EOFError, OSError):
        while True:
            if parent_pipe.recv_bytes() == _STOP:
                channel.is_told_to_stop = True
            elif channel.is_told_to_stop:
                signals.interrupt_main_thread()
            else:
                frame = stdlib.frame_of_thread(threading.main_thread().ident or 0)
                text = "".join(traceback.format_stack(frame)).encode(errors="replace")
                with suppress(OSError):
                    os.write(stacks, text[-_MAX_STACK_BYTES:])
    os._exit(1)


class _PortableWorker(WorkerProcess):
    """The training process's handle on a worker that it cannot signal."""

    _attach = staticmethod(attach)

    def is_alive(self) -> bool:
        if sys.platform == "win32":  # `exitcode` is set as soon as a kill has been asked for
            return self.process is not None and not wait([self.process.sentinel], 0)
        return super().is_alive()

    def hang_up(self) -> None:
        self._tell(_STOP)
        super().hang_up()

    def interrupt(self) -> None:
        self._tell(_INTERRUPT)

    def kill(self) -> None:
        if sys.platform != "win32":
            super().kill()
        elif self.is_alive():
            with suppress(PermissionError):  # it is already ending
                self.process.kill()

    def _tell(self, message: bytes) -> None:
        if self.is_alive():
            with suppress(OSError):
                self._parent_pipe.send_bytes(message)

    def _connect(self) -> tuple[Channel, socket.socket]:
        ours, theirs = connected_pair()
        return PortableChannel(ours, blocking=False), theirs

    def _end_with_us(self, parent_pipe: Connection) -> None:
        if sys.platform == "win32":  # the thread alone would wait for imports, and for the GIL
            systems.kill_at_our_end(self.process)


class PortablePool(ProcessPool):
    """A `ProcessPool` that passes no descriptors and sends no signals."""

    _worker_class = _PortableWorker

    def _make_poller(self) -> Poller:
        return SelectPoller()


PROCESS_POOL = PortablePool if sys.platform == "win32" else ProcessPool
