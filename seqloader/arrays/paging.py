"""Telling the kernel how a mapped file is being read, so that it fetches the right pages."""

import functools
import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.arrays.mapped_files import start_in_map, whole_map
from seqloader.compat.tags import stored_as

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@stored_as("Adviser")
class Adviser:
    """Calls `madvise` on a mapped array, to suit the way in which its rows are being read.

    It infers the pattern from each batch's rows, since any sampler may have chosen them.

    On a page fault the kernel also reads the neighbouring pages. That pays while those stay in
    memory until their turn, and multiplies the reading many times over when they do not.
    """

    def __init__(self, array: NDArray[Any], root: np.memmap[Any, Any]) -> None:
        self._array = array
        self._map: Any = root.base
        self._start = start_in_map(array, root)
        self._stride = array.strides[0]
        self._row_bytes = array[:1].nbytes if array[:1].flags.c_contiguous else 0
        self._most_local_rows = _memory_for_pages() // max(1, abs(self._stride))
        self._is_small = len(array) <= self._most_local_rows
        self._advice = -1

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Adviser | None":
        root = whole_map(array) if hasattr(mmap, "MADV_RANDOM") else None
        return None if root is None else cls(array, root)

    def __reduce__(self) -> tuple[Any, ...]:
        return Adviser.of, (self._array,)

    def expect(self, rows: NDArray[np.intp]) -> None:
        """Announce a read of `rows`, which are in range and counted from the start."""
        if len(rows) < 2:
            return
        if rows[-1] - rows[0] == len(rows) - 1:
            advice = mmap.MADV_SEQUENTIAL
        elif self._is_small or np.ptp(rows) <= self._most_local_rows:
            advice = mmap.MADV_NORMAL
        else:
            advice = mmap.MADV_RANDOM
        if advice != self._advice:
            self._advice = advice
            self._map.madvise(advice)
        if advice == mmap.MADV_RANDOM and self._row_bytes:
            # These return at once, so the disk works on the whole batch together.
            for start in (self._start + rows * self._stride).tolist():
                into_page = start % mmap.PAGESIZE
                self._map.madvise(
                    mmap.MADV_WILLNEED, start - into_page, into_page + self._row_bytes
                )


@functools.cache
def _memory_for_pages() -> int:
    """How much of one file can count on staying in memory: a quarter of all there is."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits) // 4
