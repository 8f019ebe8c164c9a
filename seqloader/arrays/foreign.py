"""The rows of other libraries' arrays: h5py's, zarr's, netCDF4's, Dask's and any like them.

Each call on such an array is slow, so a batch takes as few as it can. None of the libraries is
imported here, except to open a file again for a pickle.
"""

import math
import os
import threading
import weakref
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from seqloader.arrays.columns import ArrayRows
from seqloader.base.messages import type_name
from seqloader.base.stored import stored_as
from seqloader.batches.memory import TORCH_DTYPES, native
from seqloader.reading.tables import Column, FetchedTable, NotATable, Rows, Table

_BYTES_WORTH_A_CALL = 2048  # h5py reads this much more in less time than another call takes
_MAX_SLICE_BYTES = 1 << 28
# Without chunks, a list is quicker from this many rows on, if they are small.
_MIN_LISTED_ROWS, _MAX_LISTED_ROW_BYTES = 16, 4096
# netCDF's C library is not thread-safe, even across files, and netCDF4 calls it without the GIL.
_netcdf_lock = threading.RLock()  # a file may be collected during a read
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_netcdf_lock.acquire,
        after_in_parent=_netcdf_lock.release,
        after_in_child=_netcdf_lock.release,
    )


class SliceReader:
    """Reads scattered rows of an HDF5 dataset in rising order, and near ones in one slice.

    HDF5 matches a list of rows to its chunks element by element, which takes dozens of times as
    long as a call for each row. The rising order keeps chunks in its cache. Small rows that lie
    in the file just as numpy holds them are read from there, in a tenth of the time.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._row_shape, self._dtype = dataset.shape[1:], dataset.dtype
        chunks = getattr(dataset, "chunks", (1,))  # a view such as `asstr()` does not say
        self._height = chunks[0] if chunks else 1
        row_bytes = max(1, math.prod(self._row_shape) * self._dtype.itemsize)
        self._takes_lists = not (chunks or dataset.is_virtual or row_bytes > _MAX_LISTED_ROW_BYTES)
        self._row_bytes = row_bytes
        self._place = _place_of_rows(dataset) if self._takes_lists else None
        self._max_step = min(self._height, 1 + _BYTES_WORTH_A_CALL // row_bytes)
        self._joins_whole_chunks = False
        if self._height > 1 and dataset.compression:
            # If a row's chunks overflow the cache, each call decompresses them again.
            _, cache_bytes, _ = dataset.id.get_access_plist().get_chunk_cache()
            self._joins_whole_chunks = cache_bytes < self._height * row_bytes <= _MAX_SLICE_BYTES

    def beats_a_list_of(self, count: int) -> bool:
        return self._place is not None or not self._takes_lists or count < _MIN_LISTED_ROWS

    def read(self, rows: list[int]) -> NDArray[Any]:
        if self._place is not None and self._dataset.id.valid:  # or else its file has been closed
            (file, start), size = self._place, self._row_bytes
            found = bytearray().join([os.pread(file, size, start + row * size) for row in rows])
            if len(found) == len(rows) * size:
                return np.ndarray((len(rows), *self._row_shape), self._dtype, found)
        out = np.empty((len(rows), *self._row_shape), self._dtype)
        for places in self._groups(rows):
            first = rows[places[0]]
            if len(places) == 1:
                out[places[0]] = self._dataset[first]
            else:
                piece = self._dataset[first : rows[places[-1]] + 1]
                for place in places:
                    out[place] = piece[rows[place] - first]
        return out

    def _groups(self, rows: list[int]) -> list[list[int]]:
        """The places in `rows` that each call is to fill."""
        groups: list[list[int]] = []
        reach = -1
        for place in sorted(range(len(rows)), key=rows.__getitem__):
            if (row := rows[place]) > reach:
                groups.append([])
            groups[-1].append(place)
            reach = row + self._max_step
            if self._joins_whole_chunks:
                reach = row - row % self._height + self._height - 1
        return groups


def _place_of_rows(dataset: Any) -> tuple[int, int] | None:
    """The descriptor of its file and where its rows start, if they can be read from there."""
    import h5py

    file, is_numbers = dataset.file, dataset.dtype in TORCH_DTYPES and dataset.dtype.kind in "iuf"
    # One that is open for writing may have changes that are not yet in the file.
    if not (is_numbers and (file.driver, file.mode) == ("sec2", "r") and hasattr(os, "pread")):
        return None
    if file.userblock_size or dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype):
        return None
    start = dataset.id.get_offset()  # None unless it is all in one piece
    return None if start is None else (file.id.get_vfd_handle(), start)


@stored_as("ForeignRows")
class ForeignRows(ArrayRows):
    """The rows of an array that has a `shape` and a `dtype`, which are read by the batch."""

    _slices: SliceReader | None = None

    def __init__(self, array: Any) -> None:
        self._array = array
        self._length = len(array) if hasattr(array, "__len__") else int(array.shape[0])
        self._adviser = None
        if _is_from(array, "h5py"):
            self._slices = SliceReader(array)

    def _copy(self, rows: Rows) -> NDArray[Any]:
        numbers = rows.tolist()
        first, last = min(numbers, default=0), max(numbers, default=-1)
        if last - first < len(numbers):  # everyone reads a slice more quickly
            return self._get(slice(first, last + 1))[rows - first]
        if self._slices is not None and self._slices.beats_a_list_of(len(numbers)):
            return self._slices.read(numbers)
        wanted = np.unique(rows)  # h5py takes only rising indices
        return self._get(wanted)[wanted.searchsorted(rows)]

    def _get(self, key: slice | Rows) -> NDArray[Any]:
        with _netcdf_lock if _is_from(self._array, "netCDF4") else nullcontext():
            block = self._array[key]
        if hasattr(block, "__dask_graph__"):
            # Its threads do not survive a fork.
            block = block.compute(**{"scheduler": "synchronous"} if get_worker_info() else {})
        if isinstance(block, np.ma.MaskedArray) and block.dtype.kind in "fc":
            block = block.filled(np.nan)  # a batch has no mask, and a fill value looks like data
        elif np.ma.is_masked(block):
            raise ValueError(
                f"These {block.dtype} values have missing ones among them, and a batch has no "
                "mask. Call variable.set_auto_mask(False) to get the file's fill value for them."
            )
        return np.asarray(block)

    def as_table(self) -> Table | None:
        # A netCDF variable declares the dtype that it is stored in, and not what it is scaled to.
        declared = self._get(slice(1)) if _is_from(self._array, "netCDF4") else self._array
        dtype, shape = declared.dtype, tuple(declared.shape[1:])
        if not isinstance(dtype, np.dtype) or native(dtype) not in TORCH_DTYPES:
            return None
        column = Column(np.ndarray if shape else dtype.type, shape, native(dtype))

        def fetch(rows: Rows) -> NDArray[Any]:
            try:
                block = self._copy(rows)
            except Exception as error:
                raise NotATable.after(f"a {type_name(self._array)}", error) from error
            if native(block.dtype) != column.dtype or block.shape[1:] != shape:
                raise NotATable("an array reads as another dtype or shape than it declares")
            return block

        return FetchedTable(fetch, column, self._length, is_cheap=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name != "_slices"}

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Neither library lets itself be pickled.
        array = self._array
        if _is_from(array, "h5py") and hasattr(array, "file"):
            return _open_hdf5, (array.file.filename, array.name)
        if _is_from(array, "netCDF4") and type(array).__name__ == "Variable":
            group, switches = array.group(), (array.mask, array.scale, array.chartostring)
            name = f"{group.path.rstrip('/')}/{array.name}"
            return _open_netcdf, (group.filepath(), name.encode(), *switches)
        return object.__reduce_ex__(self, protocol)

    def _argument(self) -> Any:
        is_stored_by_path = _is_from(self._array, "h5py") or _is_from(self._array, "netCDF4")
        return self if is_stored_by_path else self._array


def _is_from(array: Any, library: str) -> bool:
    return type(array).__module__.partition(".")[0] == library


@stored_as("open_hdf5")
def _open_hdf5(path: str, name: str) -> ForeignRows:
    import h5py

    return ForeignRows(h5py.File(path, "r")[name])


@stored_as("open_netcdf")
def _open_netcdf(path: str, name: bytes, mask: bool, scale: bool, strings: bool) -> ForeignRows:
    import netCDF4

    with _netcdf_lock:
        variable = (file := netCDF4.Dataset(path))[name.decode()]
        variable.set_auto_mask(mask)
        variable.set_auto_scale(scale)
        variable.set_auto_chartostring(strings)
        rows = ForeignRows(variable)
    # Left to the collector, it would be closed without the lock.
    weakref.finalize(rows, _close_netcdf, file)
    return rows


def _close_netcdf(file: Any) -> None:
    with _netcdf_lock:
        file.close()
