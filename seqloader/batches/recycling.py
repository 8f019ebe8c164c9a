"""Reusing the memory of large batches that are made in the training process.

malloc gives each large block back to the system, so every batch would pay a fault for each page.
"""

import os
import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray

MIN_BYTES = 1 << 22
_MAX_BUFFERS = 8
_ALIGNMENT = 64  # as torch's allocator has it

Bytes = NDArray[np.uint8]
_Entry = tuple[memoryview, weakref.ref[Bytes]]


class Recycler:
    """The buffers that were handed out last, each with a weak reference to its user."""

    def __init__(self) -> None:
        self._buffers: deque[_Entry] = deque(maxlen=_MAX_BUFFERS)

    def allocate(self, size: int) -> Bytes:
        """Bytes that are not handed out again while this array, or any view of it, lives."""
        if (buffer := self._take_spare(size)) is None:
            fresh = np.empty(size + _ALIGNMENT, np.uint8)
            buffer = fresh[-fresh.ctypes.data % _ALIGNMENT :][:size].data
        # An array over a memoryview is the base of all its views, which one over an array is not.
        region = np.frombuffer(buffer, np.uint8, size)
        self._buffers.append((buffer, weakref.ref(region)))
        return region

    def _take_spare(self, size: int) -> memoryview | None:
        """A free buffer of about that size. If there is none, all the free ones are let go."""
        unfit: list[_Entry] = []
        for _ in range(len(self._buffers)):
            try:
                buffer, user = entry = self._buffers.popleft()  # so no other thread can take it
            except IndexError:
                break
            if user() is not None:
                self._buffers.append(entry)
            elif size <= len(buffer) <= 1.25 * size:
                self._buffers.extend(unfit)
                return buffer
            else:
                unfit.append(entry)
        return None


_current: weakref.WeakValueDictionary[int, Recycler] = weakref.WeakValueDictionary()


def recycler() -> Recycler:
    """This process's recycler. It keeps its buffers only for as long as a caller holds it."""
    return _current.setdefault(os.getpid(), Recycler())
