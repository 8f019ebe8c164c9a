"""Reading Arrow data through numpy views, for DataFrames, shards and Hugging Face datasets.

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

from seqloader.reading.picks import Picks
from seqloader.reading.tables import OBJECTS, NotATable, Rows

if TYPE_CHECKING:
    import pyarrow as pa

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
                self.values = _Strings(flat.dictionary, numbers_of(flat.indices).data)
            return
        if is_list(kind) and (size := getattr(kind, "list_size", None)) is not None:
            flat, count = flat.flatten(), len(array) + 1
            offsets = range(0, count * size, size) if size else [0] * count
        elif is_list(kind):
            flat, offsets = flat.values, numbers_of(flat.offsets).data
        if is_number(flat.type) and not flat.null_count:
            self.values = _Bits(flat) if _types().is_boolean(flat.type) else numbers_of(flat)
            self.offsets = offsets

    def part(self, row: int) -> NDArray[Any]:
        """A view of one list of numbers."""
        return self.values[self.offsets[row] : self.offsets[row + 1]]  # type: ignore[no-any-return]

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
        self._starts = np.array(self.chunking[:-1])
        self._opened: list[ArrowArray | None] = [None] * len(self._chunks)

    def locate(self, rows: Rows) -> Picks:
        """Where some rows are, in this column and in any other with the same `chunking`."""
        return Picks(rows, self._starts)

    def read(self, picks: Picks) -> tuple[NDArray[Any], list[int] | None]:
        """The values of some rows. Lists come end to end, with their lengths."""
        opened = self._opened
        arrays = {number: opened[number] or self._open(number) for number in picks.chunks}
        if self._is_list:
            parts = picks.each({number: array.part for number, array in arrays.items()})
            return np.concatenate(parts), list(map(len, parts))
        if self.dtype.kind in "iuf":
            picks.stack(
                {n: a.values for n, a in arrays.items()}, out := np.empty(len(picks), self.dtype)
            )
            return out, None
        try:
            values = picks.each({n: array.values.__getitem__ for n, array in arrays.items()})
        except UnicodeDecodeError as error:
            raise NotATable.after("decoding some text", error) from error
        return np.fromiter(values, self.dtype, len(values)), None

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
            return numbers_of(self._array[key])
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


def numbers_of(array: "pa.Array[Any]", dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """An array's values of one width, with anything where one is null. Only booleans are copied."""
    dtype = dtype_of(array.type) if dtype is None else dtype
    if not (count := len(array)):
        return np.empty(0, dtype)
    if _types().is_boolean(array.type):
        return _bits(array, 1)
    data = memoryview(array.buffers()[1]).toreadonly()
    return np.frombuffer(data, dtype, count, array.offset * dtype.itemsize)


def nulls_of(array: "pa.Array[Any]") -> NDArray[np.bool_] | None:
    """Which of an array's values are null, or None if none is."""
    if not array.null_count:
        return None
    return np.ones(len(array), bool) if _types().is_null(array.type) else ~_bits(array, 0)


def _bits(array: "pa.Array[Any]", buffer: int) -> NDArray[np.bool_]:
    start, count = array.offset, len(array)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, offset=start // 8)[: count // 8 + 2]
    return np.unpackbits(packed, bitorder="little")[start % 8 :][:count].view(bool)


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
        return numbers_of(scalar.values).copy()
    return list(map(_value, scalar.values))


def _holds_arrays(kind: Any) -> bool:
    if is_list(kind):
        return is_number(kind.value_type) or _holds_arrays(kind.value_type)
    return _types().is_struct(kind) and any(_holds_arrays(field.type) for field in kind)


@cache
def _types() -> Any:
    import pyarrow  # some of its data has been read, so it is there

    return pyarrow.types
