"""A channel that needs nothing which Windows lacks: TCP on loopback, and segments sent by name."""

import os
import pickle
import select
import socket
import sys
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

from seqloader.base import systems
from seqloader.workers.channel import READABLE, WRITABLE, Channel, loads
from seqloader.workers.shared_memory import Segment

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

    def send_last(self, message: Any) -> None:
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
    """What a pool needs of `select.poll`, which Windows lacks."""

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
