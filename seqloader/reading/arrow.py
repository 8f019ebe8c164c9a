"""Reading rows of Arrow data through numpy views, for Hugging Face datasets and Parquet shards.

pyarrow makes a Python object on the way to each value, which takes far longer than the read, and
its `to_numpy` imports pandas in every worker. Here an array's buffers are viewed once, and only the
rows that are asked for are copied, so mapped data stays on disk. pyarrow is not imported until some
of its data turns up.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from seqloader.reading.tables import OBJECTS, NotATable, Rows

if TYPE_CHECKING:
    import pyarrow as pa

Places = list[tuple[int, int]]  # for each row, the number of its chunk and its place in that

_OFFSET_CODES = {"binary": "i4", "string": "i4", "large_binary": "i8", "large_string": "i8"}


class ArrowArray:
    """One Arrow array.

    If it holds numbers, text, bytes or lists of numbers, with no nulls, `values` can be
    indexed. Lists lie end to end there, between their `offsets`. Otherwise `values` is None.
    """

    def __init__(self, array: "pa.Array[Any]") -> None:
        self._array: Any = array
        self.values: Any = None
        self.offsets: Any = None
        offsets: Sequence[int] | None = None
        flat, kind = self._array, array.type
        if array.null_count:
            return
        if is_bytes_or_text(kind):
            self.values = _Strings(flat)
            return
        if _types().is_dictionary(kind):
            if is_bytes_or_text(flat.dictionary.type) and not flat.dictionary.null_count:
                self.values = _Strings(flat.dictionary, _numbers(flat.indices).data)
            return
        if is_list(kind) and (size := getattr(kind, "list_size", None)) is not None:
            flat, count = flat.flatten(), len(array) + 1
            offsets = range(0, count * size, size) if size else [0] * count
        elif is_list(kind):
            flat, offsets = flat.values, _numbers(flat.offsets).data
        if is_number(flat.type) and not flat.null_count:
            self.values = _Bits(flat) if _types().is_boolean(flat.type) else _numbers(flat)
            self.offsets = offsets

    def lengths(self) -> NDArray[np.integer[Any]] | None:
        """The length of each row, if they are lists of numbers."""
        if isinstance(self.offsets, range):
            return np.full(len(self._array), self.offsets.step)
        return None if self.offsets is None else np.diff(self.offsets)

    def matrix(self) -> NDArray[Any] | None:
        """All the rows as one numpy array, if they are numbers or lists of one length."""
        if self.values is None or isinstance(self.values, _Strings):
            return None
        numbers: NDArray[Any] = self.values[:]
        if (lengths := self.lengths()) is None:
            return numbers
        if not len(lengths) or (lengths != lengths[0]).any():
            return None
        return numbers[self.offsets[0] : self.offsets[-1]].reshape(len(lengths), lengths[0])

    def reader(self) -> Callable[[int], Any]:
        """What gives a copy of a row: pyarrow's value, but with lists of numbers as arrays."""
        array, offsets = self._array, self.offsets
        if self.values is None:
            if _holds_arrays(array.type):
                return lambda row: _value(array[row])
            return lambda row: array[row].as_py()
        if isinstance(self.values, _Strings):
            return self.values.__getitem__
        numbers: NDArray[Any] = self.values[:]
        if offsets is None:
            return numbers.item
        return lambda row: numbers[offsets[row] : offsets[row + 1]].copy()


class ArrowColumn:
    """A column of many chunks, of numbers, strings or lists of numbers.

    Any other type raises `TypeError`. A chunk is not looked at until one of its rows is read.
    """

    def __init__(self, column: "pa.ChunkedArray[Any]") -> None:
        self._is_list = is_list(kind := column.type)
        if not (is_text(kind) or is_number(kind.value_type if self._is_list else kind)):
            raise TypeError(f"is of type {kind}, not numbers, lists of numbers or strings")
        self.dtype = OBJECTS if is_text(kind) else dtype_of(kind)
        self._chunks = column.chunks
        self.chunking = list(accumulate(map(len, self._chunks), initial=0))
        self._starts = np.array(self.chunking)
        self._opened: list[ArrowArray | None] = [None] * len(self._chunks)

    def locate(self, rows: Rows) -> Places:
        """Where some rows are, in this column and in any other with the same `chunking`."""
        chunks = self._starts.searchsorted(rows, side="right") - 1
        return list(zip(chunks.tolist(), (rows - self._starts[chunks]).tolist(), strict=True))

    def read(self, places: Places) -> tuple[NDArray[Any], list[int] | None]:
        """The values at some places. Lists come end to end, with their lengths."""
        opened = self._opened
        if not self._is_list:
            try:
                values = [(opened[n] or self._open(n)).values[row] for n, row in places]
            except UnicodeDecodeError as error:
                raise NotATable.after("decoding some text", error) from error
            return np.fromiter(values, self.dtype, len(values)), None
        pieces = []
        for chunk, row in places:
            offsets = (array := opened[chunk] or self._open(chunk)).offsets
            pieces.append(array.values[offsets[row] : offsets[row + 1]])
        return np.concatenate(pieces), list(map(len, pieces))

    def _open(self, number: int) -> ArrowArray:
        if (array := ArrowArray(self._chunks[number])).values is None:
            raise NotATable("a column has nulls")
        self._opened[number] = array
        return array


class _Bits:
    """Booleans. Arrow packs them into bits, so they are unpacked only as they are read."""

    def __init__(self, array: "pa.BooleanArray") -> None:
        self._array = array

    def __getitem__(self, key: int | slice) -> Any:
        if isinstance(key, slice):
            return _numbers(self._array[key])
        return self._array[key].as_py()


class _Strings:
    """Text or bytes, read straight from Arrow's buffers. `codes` says which one each row has."""

    def __init__(self, array: "pa.Array[Any]", codes: memoryview | None = None) -> None:
        _, offsets, self._data = (
            memoryview(b"" if each is None else each) for each in array.buffers()
        )
        dtype = np.dtype(_OFFSET_CODES[str(array.type)])
        start = array.offset * dtype.itemsize
        self._offsets = np.frombuffer(offsets, dtype, len(array) + 1, start).data
        self._codes, self._is_text = codes, is_text(array.type)

    def __getitem__(self, row: int) -> str | bytes:
        if self._codes is not None:
            row = self._codes[row]
        data = self._data[self._offsets[row] : self._offsets[row + 1]]
        return str(data, "utf-8") if self._is_text else data.tobytes()


def _numbers(array: Any) -> NDArray[Any]:
    """An array of numbers that has no nulls. It is a view, unless they are booleans."""
    dtype, start, count = dtype_of(array.type), array.offset, len(array)
    if not count:
        return np.empty(0, dtype)
    data = memoryview(array.buffers()[1]).toreadonly()
    if dtype.kind != "b":
        return np.frombuffer(data, dtype, count, start * dtype.itemsize)
    packed = np.frombuffer(data, np.uint8, offset=start // 8)[: count // 8 + 2]
    return np.unpackbits(packed, bitorder="little")[start % 8 :][:count].view(dtype)


def is_bytes_or_text(kind: "pa.DataType") -> bool:
    return str(kind) in _OFFSET_CODES


def is_number(kind: "pa.DataType") -> bool:
    types = _types()
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def is_text(kind: "pa.DataType") -> bool:
    return bool(_types().is_string(kind) or _types().is_large_string(kind))


def is_list(kind: "pa.DataType") -> bool:
    types = _types()
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def dtype_of(kind: Any) -> np.dtype[Any]:
    """numpy's dtype for Arrow's type of numbers, or of lists of them."""
    kind, types = kind.value_type if is_list(kind) else kind, _types()
    if types.is_boolean(kind):
        return np.dtype(bool)
    letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
    return np.dtype(f"{letter}{kind.bit_width // 8}")


def _value(scalar: Any) -> Any:
    kind = scalar.type
    if not (scalar.is_valid and _holds_arrays(kind)):
        return scalar.as_py()
    if not is_list(kind):
        return {field.name: _value(scalar[number]) for number, field in enumerate(kind)}
    if is_number(kind.value_type) and not scalar.values.null_count:
        return _numbers(scalar.values).copy()
    return list(map(_value, scalar.values))


def _holds_arrays(kind: Any) -> bool:
    if is_list(kind):
        return is_number(kind.value_type) or _holds_arrays(kind.value_type)
    return _types().is_struct(kind) and any(_holds_arrays(field.type) for field in kind)


@cache
def _types() -> Any:
    import pyarrow  # some of its data has been read, so it is there

    return pyarrow.types
