"""Reading rows from an Arrow column of many chunks, without copying any others."""

from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from seqloader.reading.tables import OBJECTS, Rows

Places = list[tuple[int, int]]  # for each row, the number of its chunk and its place in that


class IrregularError(Exception):
    """Some rows have nulls, or lengths that a table cannot hold."""


class ArrowColumn:
    """A column of numbers, strings or lists of numbers. Any other type raises `TypeError`."""

    def __init__(self, column: Any) -> None:
        kind = column.type
        self._is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
        kind = kind.value_type if self._is_list else kind
        is_text = not self._is_list and kind in (pa.string(), pa.large_string())
        is_number = pa.types.is_floating(kind) or pa.types.is_integer(kind) or kind == pa.bool_()
        if not (is_text or is_number):
            raise TypeError(f"is of type {column.type}, not numbers, lists of numbers or strings")
        self.dtype = OBJECTS if is_text else np.dtype(kind.to_pandas_dtype())
        self._chunks = column.chunks
        self.chunking = list(accumulate(map(len, self._chunks), initial=0))
        self.starts = np.array(self.chunking)
        self._opened: list[Any] = [None] * len(self._chunks)  # each when it is first needed

    def read(self, places: Places) -> tuple[NDArray[Any], list[int] | None]:
        """The values at some places. Lists come end to end, with their lengths."""
        opened = self._opened
        if not self._is_list:
            values = [(opened[chunk] or self._open(chunk))[0][row] for chunk, row in places]
            if isinstance(values[0], pa.Scalar):
                values = [each.as_py() for each in values]
            return np.fromiter(values, self.dtype, len(values)), None
        pieces = []
        for chunk, row in places:
            values, offsets = opened[chunk] or self._open(chunk)
            pieces.append(values[offsets[row] : offsets[row + 1]])
        if self.dtype == np.bool_:
            pieces = [piece.to_numpy(zero_copy_only=False) for piece in pieces]
        return np.concatenate(pieces), list(map(len, pieces))

    def _open(self, number: int) -> tuple[Any, Any]:
        """A chunk's values and offsets, as views wherever numpy can have one."""
        values = chunk = self._chunks[number]
        offsets: Any = None
        if isinstance(chunk, pa.FixedSizeListArray):
            size = chunk.type.list_size
            values, offsets = chunk.flatten(), range(0, (len(chunk) + 1) * size, size)
        elif self._is_list:
            values, offsets = chunk.values, chunk.offsets.to_numpy().data
        if chunk.null_count or values.null_count:
            raise IrregularError("a column has nulls")
        # Arrow packs booleans into bits, so they are unpacked only as they are read.
        is_viewable = self.dtype not in (OBJECTS, np.bool_)
        self._opened[number] = found = values.to_numpy() if is_viewable else values, offsets
        return found


def locate(starts: NDArray[np.int64], rows: Rows) -> Places:
    """Where some rows are, among chunks that start at `starts`."""
    chunks = starts.searchsorted(rows, side="right") - 1
    return list(zip(chunks.tolist(), (rows - starts[chunks]).tolist(), strict=True))
