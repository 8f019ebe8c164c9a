"""Blocks of shared memory that have no name, and so cannot outlive their processes."""

import io
import mmap
import os
from multiprocessing.shared_memory import SharedMemory
from typing import Any, Self

import numpy as np

# Mapping every page at once is several times cheaper than faulting them in one by one.
_POPULATE = getattr(mmap, "MAP_POPULATE", 0)


class _Owner(io.FileIO):
    # It closes without a ResourceWarning, and without Python code that could swallow a Ctrl-C.
    __del__ = io.FileIO.close


class Segment:
    """Shared memory that passes between processes as a file descriptor, which it owns."""

    def __init__(self, descriptor: int, size: int, token: bytes) -> None:
        self.descriptor = descriptor
        self._owner = _Owner(descriptor)
        self.size = size
        self.token = token  # the same in every process that holds the segment
        self._buffer: mmap.mmap | None = None
        self._address = 0

    @classmethod
    def create(cls, size: int) -> Self:
        """Reserve `size` bytes, or raise `OSError` if shared memory has run out."""
        size = max(size, 1)
        segment = cls(_open_unnamed(size), size, os.urandom(8))
        if hasattr(os, "posix_fallocate"):
            # Without a reservation, exhaustion would be a SIGBUS at the first write.
            os.posix_fallocate(segment.descriptor, 0, size)
        return segment

    @property
    def buffer(self) -> mmap.mmap:
        """The memory. It stays mapped for as long as any view of it lives."""
        if self._buffer is None:
            self._buffer = mmap.mmap(self.descriptor, self.size, mmap.MAP_SHARED | _POPULATE)
        return self._buffer

    @property
    def address(self) -> int:
        if not self._address:
            self._address = np.frombuffer(self.buffer, np.uint8).ctypes.data
        return self._address

    def map_privately(self) -> mmap.mmap:
        """A copy-on-write view: it shares the pages, but keeps its own changes to itself."""
        return mmap.mmap(self.descriptor, self.size, access=mmap.ACCESS_COPY)

    def __reduce__(self) -> tuple[Any, ...]:
        # Only a channel can pass the descriptor. Any other pickle gets the contents.
        return bytes, (self.buffer[:],)


def _open_unnamed(size: int) -> int:
    if hasattr(os, "memfd_create"):
        # Unlike a file in /dev/shm, this does not count against a container's 64 MB.
        return os.memfd_create("seqloader")
    memory = SharedMemory(create=True, size=size)
    try:
        memory.unlink()
        return os.dup(memory._fd)  # type: ignore[attr-defined]
    finally:
        memory.close()
