"""The messages between the training process and a worker, and the socket that carries them.

A message is a pickle after a header. Shared memory in it travels beside the pickle, as a file
descriptor. That is also how an epoch's order reaches the workers: it is moved to shared memory
once, and they all map it.
"""

import errno
import io
import os
import pickle
import select
import socket
import struct
import sys
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

import numpy as np

from seqloader.orders.order import Order
from seqloader.workers.copying import SharedPickle
from seqloader.workers.failures import Failure
from seqloader.workers.serialization import SerializedBatch
from seqloader.workers.shared_memory import Segment

# Each worker's cursor is a few int64s with a cache line to itself.
CURSOR_STRIDE = 64


class Setup(NamedTuple):
    """The first message to a worker. It has no config for a forked one, which inherits that.

    Any other worker may get it again, with a new copy of the dataset.
    """

    cursors: Segment | None
    pickled_config: SharedPickle | None


class BeginEpoch(NamedTuple):
    """The message that has a worker make its producer for the next epoch."""

    epoch_state: Any


class DropSlots(NamedTuple):
    """The message that has a worker unmap slots that have been freed."""

    tokens: set[bytes]


# These two messages go with every batch, so they are plain tuples, which pickle far faster.
# The request; and the slot, or its token if the worker has it mapped, or None if it is empty.
JobMessage = tuple[int | SerializedBatch | None, Segment | bytes | None]
# A `SerializedBatch` as a tuple, or None at a stream's end and for a job that was withdrawn; and
# the slot's memory, if it has grown; and what the job took, if it was timed.
Reply = tuple[tuple[Any, ...] | Failure | None, Segment | None, tuple[Any, ...] | None]


class Fatal(NamedTuple):
    """The reply of a worker that could not start, or could not start the epoch."""

    failure: Failure


def cursor_of(cursors: Segment, worker: int) -> memoryview:
    """A worker's cursor: which sample it is reading, and where it is in its jobs."""
    start = worker * CURSOR_STRIDE
    return memoryview(cursors.buffer)[start : start + CURSOR_STRIDE].cast("q")


_HEADER = struct.Struct("QI")  # bytes in the pickle, segments beside it
_MAX_SEGMENTS = 16
# A program that has restored SIGPIPE's default must not die with its worker.
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
_SO_NOSIGPIPE = 0x1022  # how macOS says the same
_MAX_SEND = 1 << 30  # macOS refuses 2 GB in one call
READABLE, WRITABLE = getattr(select, "POLLIN", 1), getattr(select, "POLLOUT", 4)


class Channel:
    """One end of a duplex connection. Unless `blocking`, it buffers what it cannot send yet."""

    def __init__(self, connection: socket.socket, blocking: bool) -> None:
        connection.setblocking(blocking)
        if sys.platform == "darwin":
            with suppress(OSError):  # the other end has already gone
                connection.setsockopt(socket.SOL_SOCKET, _SO_NOSIGPIPE, 1)
                for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):  # 8 KB would stall a worker
                    connection.setsockopt(socket.SOL_SOCKET, option, 1 << 18)
        self._socket = connection
        self._outbox: deque[tuple[memoryview, list[Segment]]] = deque()
        self._inbox = bytearray()
        self._descriptors: deque[int] = deque()
        self._scratch = memoryview(bytearray(1 << 17))

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def has_backlog(self) -> bool:
        return bool(self._outbox)

    def send(self, message: object, may_hold_segments: bool = True) -> None:
        self.send_pickled(*(dumps(message) if may_hold_segments else (pickle.dumps(message), [])))

    def send_pickled(self, body: bytes, segments: list[Segment]) -> None:
        self._outbox.append((memoryview(_HEADER.pack(len(body), len(segments)) + body), segments))
        self.flush()

    def send_last(self, message: object) -> None:
        """Send a message that must arrive although this end is about to close."""
        self.send(message)

    def flush(self) -> None:
        """Send as much as the socket takes. If the other end is gone, `receive` will say so."""
        while self._outbox:
            data, segments = self._outbox[0]
            try:
                sent = self._write(data, segments)
            except BlockingIOError:
                return
            except ConnectionError:
                self._outbox.clear()
                return
            if sent == len(data):
                self._outbox.popleft()
            elif sent:
                self._outbox[0] = data[sent:], []

    def receive(self) -> list[Any]:
        """Read once and return the messages that are now whole. Raises `EOFError` at the end."""
        self._read()
        messages = []
        while len(self._inbox) >= _HEADER.size:
            size, count = _HEADER.unpack_from(self._inbox)
            end = _HEADER.size + size
            if len(self._inbox) < end:
                break
            body = self._inbox[_HEADER.size : end]
            del self._inbox[:end]
            messages.append(loads(body, self._next_segment) if count else pickle.loads(body))
        return messages

    def wait_until_read(self) -> None:
        """On Linux, wait until the other end has read all that was sent, or has hung up."""
        import fcntl  # Windows has neither
        import termios

        nothing = bytes(4)
        with suppress(OSError):
            while fcntl.ioctl(self._socket, termios.TIOCOUTQ, nothing) != nothing:
                if has_hung_up(self._socket, wait_ms=5):
                    return

    def has_hung_up(self) -> bool:
        """Whether the other end has closed while this one is open."""
        return self._socket.fileno() >= 0 and has_hung_up(self._socket)

    def hang_up(self) -> None:
        """End the connection, even if a forked process still holds a copy of this end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        self._socket.close()
        self._outbox.clear()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _next_segment(self, size: int, token: bytes) -> Segment:
        return Segment(self._descriptors.popleft(), size, token)

    def _write(self, data: memoryview, segments: list[Segment]) -> int:
        try:
            return self._socket.sendmsg([data[:_MAX_SEND]], _ancillary_data(segments), _SEND_FLAGS)
        except OSError as error:
            if error.errno == errno.ENOTCONN:  # macOS, while the other end is closing
                raise BrokenPipeError from None
            if error.errno != errno.EMSGSIZE:
                raise
        # That is how macOS says that descriptors do not fit yet, even on a blocking socket.
        if not self._socket.getblocking():
            raise BlockingIOError
        _poll(self._socket, WRITABLE, None)
        return 0

    def _read(self) -> None:
        try:
            size, rights, flags, _ = self._socket.recvmsg_into(
                [self._scratch], socket.CMSG_SPACE(4 * _MAX_SEGMENTS)
            )
        except BlockingIOError:
            return
        except ConnectionError:
            raise EOFError from None
        except OSError as error:
            if error.errno in (errno.EMSGSIZE, errno.EMFILE):  # macOS's MSG_CTRUNC
                raise _too_many_files() from None
            raise
        for _, _, data in rights:
            for descriptor in array("i", data):
                os.set_inheritable(descriptor, False)
                self._descriptors.append(descriptor)
        if flags and flags & socket.MSG_CTRUNC:
            raise _too_many_files()
        if not size:
            raise EOFError
        self._inbox += self._scratch[:size]


class Poller(Protocol):
    """What a pool needs of `select.poll`, to wait on its workers' channels."""

    def register(self, channel: Channel, events: int, /) -> None: ...
    def unregister(self, channel: Channel, /) -> None: ...
    def modify(self, channel: Channel, events: int, /) -> None: ...
    def poll(self, milliseconds: float, /) -> list[tuple[int, int]]: ...


def has_hung_up(connection: socket.socket | Connection, wait_ms: int = 0) -> bool:
    """Whether the other end of a socket or a pipe is closed."""
    return _poll(connection, select.POLLHUP, wait_ms)


def _poll(connection: socket.socket | Connection, events: int, wait_ms: int | None) -> bool:
    poller = select.poll()
    poller.register(connection, events)
    return bool(poller.poll(wait_ms))


def _too_many_files() -> OSError:
    return OSError(errno.EMFILE, "Too many open files. Raise the limit with `ulimit -n`")


def dumps(message: object) -> tuple[bytes, list[Segment]]:
    """A message's pickle, and the segments to send beside it."""
    pickler = _Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table, pickler.segments = {Order: _reduce_order}, []
    pickler.dump(message)
    return stream.getvalue(), pickler.segments


def loads(body: bytes | bytearray, next_segment: Callable[[int, bytes], Segment]) -> Any:
    """The message that `dumps` pickled. `next_segment(size, token)` gives each segment in turn."""
    unpickler = _Unpickler(io.BytesIO(body))
    unpickler.next_segment = next_segment
    return unpickler.load()


class _Pickler(pickle.Pickler):
    """Pickles a message, and collects its segments to be sent beside it."""

    segments: list[Segment]

    def persistent_id(self, value: object) -> tuple[int, bytes] | None:
        if type(value) is not Segment:
            return None
        self.segments.append(value)
        return value.size, value.token


class _Unpickler(pickle.Unpickler):
    next_segment: Callable[[int, bytes], Segment]

    def persistent_load(self, size_and_token: tuple[int, bytes]) -> Segment:
        return self.next_segment(*size_and_token)


def _reduce_order(order: Order) -> Any:
    """Move an order to shared memory. If there is none to be had, each worker gets a copy."""
    if isinstance(indices := order.select(None), np.ndarray) and indices.size:
        with suppress(OSError):
            order.move_to((segment := Segment.create(indices.nbytes)).buffer)
            return _order_in, (segment,)
    return Order.of, (indices,)


def _order_in(segment: Segment) -> Order:
    return Order.of(np.frombuffer(segment.buffer, np.int64))


def _ancillary_data(segments: list[Segment]) -> list[tuple[int, int, Any]]:
    if not segments:
        return []
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [s.descriptor for s in segments]))]
