"""Messages over a Unix socket, with any segments in them passed as file descriptors."""

import errno
import io
import os
import pickle
import select
import socket
import struct
from array import array
from collections import deque
from contextlib import suppress
from typing import Any

from seqloader.segments import Segment
from seqloader.workers import pickling

_HEADER = struct.Struct("QI")  # bytes in the pickle, segments beside it
_MAX_SEGMENTS = 16
# A program that has restored SIGPIPE's default must not die with its worker.
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """One end of a duplex connection. Unless `blocking`, it buffers what it cannot send yet."""

    def __init__(self, connection: socket.socket, blocking: bool) -> None:
        connection.setblocking(blocking)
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

    def send(self, message: Any, may_hold_segments: bool = True) -> None:
        segments: list[Segment] = []
        body = _dumps(message, segments) if may_hold_segments else pickle.dumps(message)
        self._outbox.append((memoryview(_HEADER.pack(len(body), len(segments)) + body), segments))
        self.flush()

    def flush(self) -> None:
        """Send as much as the socket takes. If the other end is gone, `receive` will say so."""
        while self._outbox:
            data, segments = self._outbox[0]
            try:
                sent = self._socket.sendmsg([data], _rights(segments), _SEND_FLAGS)
            except BlockingIOError:
                return
            except ConnectionError:
                self._outbox.clear()
                return
            if sent == len(data):
                self._outbox.popleft()
            else:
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
            descriptors = [self._descriptors.popleft() for _ in range(count)]
            messages.append(pickling.loads(body, descriptors))
        return messages

    def has_hung_up(self) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLHUP)
        return bool(poller.poll(0))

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

    def _read(self) -> None:
        try:
            size, rights, flags, _ = self._socket.recvmsg_into(
                [self._scratch], socket.CMSG_SPACE(4 * _MAX_SEGMENTS)
            )
        except BlockingIOError:
            return
        except ConnectionError:
            raise EOFError from None
        for _, _, data in rights:
            for descriptor in array("i", data):
                os.set_inheritable(descriptor, False)
                self._descriptors.append(descriptor)
        if flags and flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, "Too many open files. Raise the limit with `ulimit -n`")
        if not size:
            raise EOFError
        self._inbox += self._scratch[:size]


def _dumps(message: Any, segments: list[Segment]) -> bytes:
    def reduce_segment(segment: Segment) -> Any:
        return Segment, (pickling.out_of_band(segment, segments), segment.size, segment.token)

    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {Segment: reduce_segment}
    pickler.dump(message)
    return stream.getvalue()


def _rights(segments: list[Segment]) -> list[tuple[int, int, Any]]:
    if not segments:
        return []
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [s.descriptor for s in segments]))]
