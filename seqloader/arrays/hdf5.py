"""Reading scattered rows of an HDF5 dataset.

HDF5 matches a list of rows to its chunks element by element, which takes dozens of times as long
as a call for each row.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BYTES_WORTH_A_CALL = 2048  # h5py reads this much more in less time than another call takes
_MAX_SLICE_BYTES = 1 << 28
# Without chunks, a list is quicker from this many rows on, if they are small.
_MIN_LISTED_ROWS, _MAX_LISTED_ROW_BYTES = 16, 4096


class SliceReader:
    """Reads rows in rising order, so that chunks stay cached, and near ones in one slice."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._row_shape, self._dtype = dataset.shape[1:], dataset.dtype
        chunks = getattr(dataset, "chunks", (1,))  # a view such as `asstr()` does not say
        self._height = chunks[0] if chunks else 1
        row_bytes = max(1, math.prod(self._row_shape) * self._dtype.itemsize)
        self._takes_lists = not (chunks or dataset.is_virtual or row_bytes > _MAX_LISTED_ROW_BYTES)
        self._max_step = min(self._height, 1 + _BYTES_WORTH_A_CALL // row_bytes)
        self._joins_whole_chunks = False
        if self._height > 1 and dataset.compression:
            # If a row's chunks overflow the cache, each call decompresses them again.
            _, cache_bytes, _ = dataset.id.get_access_plist().get_chunk_cache()
            self._joins_whole_chunks = cache_bytes < self._height * row_bytes <= _MAX_SLICE_BYTES

    def beats_a_list_of(self, count: int) -> bool:
        return not self._takes_lists or count < _MIN_LISTED_ROWS

    def read(self, rows: list[int]) -> NDArray[Any]:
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
