"""Blocks of shared memory that have no name, and so cannot outlive their processes."""

import ctypes
import functools
import io
import mmap
import os
from multiprocessing.shared_memory import SharedMemory
from typing import Any, Self

# Mapping every page at once spares a fault for each.
_POPULATE = getattr(mmap, "MAP_POPULATE", 0)
_FIXED = 0x10  # MAP_FIXED, which Python does not name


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
            self._buffer = _map_shared(self.descriptor, self.size)
        return self._buffer

    @property
    def address(self) -> int:
        if not self._address:
            self._address = _address_of(self.buffer)
        return self._address

    def map_privately(self) -> mmap.mmap:
        """A copy-on-write view: it shares the pages, but keeps its own changes to itself."""
        return mmap.mmap(self.descriptor, self.size, access=mmap.ACCESS_COPY)

    def __reduce__(self) -> tuple[Any, ...]:
        # Only a channel can pass the descriptor. Any other pickle gets the contents.
        return bytes, (self.buffer[:],)


def _map_shared(descriptor: int, size: int) -> mmap.mmap:
    """Map a file over an anonymous `mmap`, since one of the file would keep a descriptor open."""
    buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address, flags = _address_of(buffer), mmap.MAP_SHARED | _FIXED | _POPULATE
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if _libc_mmap()(address, size, access, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return buffer


@functools.cache
def _libc_mmap() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return function


def _address_of(buffer: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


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
