"""Arrays that are views of mapped files.

Such an array is pickled as a reference to its file, so that a worker maps it and gets no copy. As
it is read, an `Adviser` tells the kernel which pages to fetch.
"""

import functools
import mmap
import os
import stat
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.base.stored import stored_as

MAX_HEADER = 1 << 20  # numpy's own limit refuses records of a few hundred fields
_MAPS = "/proc/self/maps"


@stored_as("MappedArray")
class MappedArray(np.memmap[Any, Any]):
    """A read-only `np.memmap` that pickles as a reference to its file, and so do its slices."""

    def __getitem__(self, key: Any) -> Any:
        # Rows and copies are plain arrays, which are quicker to make and pickle by value.
        if isinstance(key, int | np.integer | list | np.ndarray):
            return np.asarray(self)[key]
        return np.ndarray.__getitem__(self, key)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: Any = None) -> Any:
        if return_scalar is None:  # numpy 1 does not say
            return_scalar = array.ndim == 0
        return array[()] if return_scalar else np.asarray(array)

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced = reduce_to_file(self)
        return np.asarray(self).__reduce_ex__(protocol) if reduced is NotImplemented else reduced

    def __deepcopy__(self, memo: Any) -> Any:
        return self if is_mapped(self) else np.array(self)


_FILE_BACKED = (np.memmap, MappedArray)
ARRAYS = (np.ndarray, *_FILE_BACKED)  # any other subclass may give indexing another meaning


def is_mapped(array: NDArray[Any]) -> bool:
    base = _root(array).base
    return isinstance(base.obj if isinstance(base, memoryview) else base, mmap.mmap)


def whole_map(array: NDArray[Any]) -> np.memmap[Any, Any] | None:
    """The `np.memmap` that `array` is a view of, if there is one."""
    root: Any = _root(array)
    return root if type(root) in _FILE_BACKED and isinstance(root.base, mmap.mmap) else None


def by_reference(array: NDArray[Any]) -> NDArray[Any]:
    """A plain view of what `open_array` gave, as one that pickles by path too. Others as is."""
    is_ours = type(array) is np.ndarray and type(whole_map(array)) is MappedArray
    return array.view(MappedArray) if is_ours else array


def mirrored_map(array: NDArray[Any]) -> np.memmap[Any, Any] | None:
    """The map whose file can stand for `array` in a cache's fingerprint."""
    return _reopenable_map(array) if is_direct_view(array) else None


def is_direct_view(array: NDArray[Any]) -> bool:
    """Whether it was made with no stride trick. Fingerprints treat the others as unmapped.

    The first release did, and its caches must stay hits.
    """
    while isinstance(array.base, np.ndarray):
        array = array.base
    return _root(array) is array


def _reopenable_map(array: NDArray[Any]) -> np.memmap[Any, Any] | None:
    """`whole_map`, if opening the file at its path again would give the same data."""
    root = whole_map(array)
    # A copy-on-write map may hold changes that its file lacks.
    if root is None or root.mode == "c" or not array.size or not _is_still_at_its_path(root):
        return None
    return root


def start_in_map(array: NDArray[Any], root: np.memmap[Any, Any]) -> int:
    """Where `array` begins in the `mmap` under `root`, in bytes."""
    return array.ctypes.data - root.ctypes.data + root.offset % mmap.ALLOCATIONGRANULARITY


def reduce_to_file(array: NDArray[Any]) -> Any:
    """Reduce an `np.memmap`, or a view of one, to a reference to its file, if that is safe."""
    root = _reopenable_map(array) if type(array) in ARRAYS else None
    if root is None:
        return NotImplemented
    if array is not root:
        start = start_in_map(array, root)
        cls = None if type(array) is MappedArray else type(array)  # so as to name no module
        return _view_of, (root, cls, array.shape, array.dtype, start, array.strides)
    # As with a pickled copy, what a worker writes stays its own.
    mode = "r" if root.mode == "r" else "c"
    order = "C" if root.flags.c_contiguous else "F"
    arguments = root.filename, root.dtype, mode, root.offset, root.shape, order
    if type(root) is np.memmap:
        return np.memmap, arguments
    return _reopen_array, (_signature(root.filename, root.offset), *arguments)


def _root(array: NDArray[Any]) -> NDArray[Any]:
    """The array at the bottom of a chain of views."""
    while True:
        base: Any = array.base
        if isinstance(base, memoryview):
            base = base.obj
        elif type(base).__module__.startswith("numpy.lib."):  # what `as_strided` puts in between
            base = getattr(base, "base", None)
        if not isinstance(base, np.ndarray):
            return array
        array = base


def _is_still_at_its_path(root: np.memmap[Any, Any]) -> bool:
    """Whether a map's path still leads to its file, which may have been deleted or replaced."""
    if root.filename is None or not os.path.isfile(root.filename):
        return False
    if sys.platform == "win32":  # where neither can happen to a mapped file
        return True
    if not os.path.exists(_MAPS):
        return _is_open_at_its_path(root)
    address = root.ctypes.data
    with open(_MAPS, "rb") as maps:
        for line in maps:
            span, *_, path = line.rstrip(b"\n").split(maxsplit=5)
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end:
                return os.path.exists(path) and os.path.samefile(path, root.filename)
    return False


def _is_open_at_its_path(root: Any) -> bool:
    """The same on macOS, from our descriptors, of which an `mmap` keeps one without saying which.

    So the file at the path must be open, and no deleted file of the map's size may be.
    """
    size, candidates = root.base.size(), []
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):
            if stat.S_ISREG((status := os.fstat(int(name))).st_mode) and status.st_size == size:
                candidates.append(status)
    at_path = os.stat(root.filename)
    is_open = any(os.path.samestat(status, at_path) for status in candidates)
    return is_open and all(status.st_nlink for status in candidates)


def _signature(path: Any, offset: int) -> tuple[int, int]:
    """A file's size and the checksum of the header that ends at `offset`."""
    with open(path, "rb") as file:
        start = file.seek(max(0, offset - 2 * MAX_HEADER))  # in an archive, other arrays come first
        return os.fstat(file.fileno()).st_size, zlib.crc32(file.read(offset - start))


@stored_as("reopen_array")
def _reopen_array(
    signature: tuple[int, int], path: Any, dtype: Any, mode: Any, offset: int, *layout: Any
) -> Any:
    if _signature(path, offset) != signature:
        raise ValueError(
            f"{path} has changed its size, shape or dtype since this array was pickled. Open it "
            "again with open_array()."
        )
    return MappedArray(path, dtype, mode, offset, *layout)


@stored_as("view_of_file")
def _view_of(root: Any, cls: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    # Made over `root`, not over its `mmap`, the view can be traced to the file in its turn.
    cls, contents = cls or MappedArray, np.asarray(root).ravel(order="K")
    start -= root.offset % mmap.ALLOCATIONGRANULARITY
    view = np.ndarray.__new__(cls, shape, dtype, contents, start, strides)
    if cls is not np.ndarray:
        view.__array_finalize__(root)  # which gives it the file's name and mode
    return view


_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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
        self.is_small = len(array) <= self._most_local_rows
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
        elif self.is_small or np.ptp(rows) <= self._most_local_rows:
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
