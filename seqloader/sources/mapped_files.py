"""Arrays that are views of mapped files, and how to pickle them without their contents."""

import mmap
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_mapped(array: NDArray[Any]) -> bool:
    base = _root(array).base
    return isinstance(base.obj if isinstance(base, memoryview) else base, mmap.mmap)


def reduce_to_file(array: NDArray[Any]) -> Any:
    """Reduce an `np.memmap`, or a view of one, to a reference to its file, if that is safe."""
    root = _root(array)
    if type(root) is not np.memmap or type(array) not in (np.ndarray, np.memmap):
        return NotImplemented
    # A copy-on-write map may hold changes that its file lacks.
    if root.mode == "c" or not array.size or not _is_still_at_its_path(root):
        return NotImplemented
    if array is not root:
        start = array.ctypes.data - root.ctypes.data
        return _view_of, (root, type(array), array.shape, array.dtype, start, array.strides)
    # As with a pickled copy, what a worker writes stays its own.
    mode = "r" if root.mode == "r" else "c"
    order = "C" if root.flags.c_contiguous else "F"
    return np.memmap, (root.filename, root.dtype, mode, root.offset, root.shape, order)


def _root(array: NDArray[Any]) -> NDArray[Any]:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _is_still_at_its_path(root: np.memmap[Any, Any]) -> bool:
    """A file may be deleted or replaced while mapped, and its path would then give other data."""
    if not is_mapped(root) or root.filename is None or not os.path.isfile(root.filename):
        return False
    if not os.path.exists("/proc/self/maps"):
        return True
    address = root.ctypes.data
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, *_, path = line.rstrip(b"\n").split(maxsplit=5)
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end:
                return os.path.exists(path) and os.path.samefile(path, root.filename)
    return False


def _view_of(root: Any, cls: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    start += root.offset % mmap.ALLOCATIONGRANULARITY
    view = np.ndarray.__new__(cls, shape, dtype, root.base, start, strides)
    if cls is np.memmap:
        view.__array_finalize__(root)  # which gives it the file's name and mode
    return view
