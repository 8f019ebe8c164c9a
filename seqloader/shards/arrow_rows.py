"""The rows of an Arrow table as samples: pyarrow's values, with lists of numbers as arrays."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Read = Callable[[int], Any]


class ArrowRows:
    """Gives a row as a dict. Nothing in it refers to the table, which may be mapped."""

    def __init__(self, table: Any) -> None:
        self.matrices: dict[str, NDArray[Any]] = {}  # the columns of numbers of one shape
        self.lengths: dict[str, NDArray[Any]] = {}  # of the lists in each column of such
        self.readers = {
            name: self._reader(name, column)
            for name, column in zip(table.column_names, table.columns, strict=True)
        }

    def __call__(self, row: int) -> dict[str, Any]:
        return {name: read(row) for name, read in self.readers.items()}

    def _reader(self, name: str, column: Any) -> Read:
        column = column.chunk(0) if column.num_chunks == 1 else column
        is_plain = not (hasattr(column, "chunks") or column.null_count)
        if is_plain and is_number(column.type):
            self.matrices[name] = column.to_numpy(zero_copy_only=False)
            return self.matrices[name].item
        is_arrays = is_plain and is_list(column.type) and is_number(column.type.value_type)
        if is_arrays and not (flat := column.flatten()).null_count:
            values, offsets = flat.to_numpy(zero_copy_only=False), _offsets(column)
            self.lengths[name] = np.diff(offsets)
            if (self.lengths[name] == offsets[1]).all():
                self.matrices[name] = values.reshape(len(column), offsets[1])
            return lambda row: values[offsets.item(row) : offsets.item(row + 1)].copy()
        if _holds_arrays(column.type):
            return lambda row: _value(column[row])
        return lambda row: column[row].as_py()


def _offsets(column: Any) -> NDArray[Any]:
    if hasattr(column.type, "list_size"):
        return np.arange(len(column) + 1) * int(column.type.list_size)
    offsets: NDArray[Any] = column.offsets.to_numpy()
    return offsets - offsets[0] if offsets[0] else offsets


def _value(scalar: Any) -> Any:
    kind = scalar.type
    if not (scalar.is_valid and _holds_arrays(kind)):
        return scalar.as_py()
    if not is_list(kind):
        return {field.name: _value(scalar[number]) for number, field in enumerate(kind)}
    if is_number(kind.value_type) and not scalar.values.null_count:
        return np.array(scalar.values.to_numpy(zero_copy_only=False))
    return list(map(_value, scalar.values))


def _holds_arrays(kind: Any) -> bool:
    if is_list(kind):
        return is_number(kind.value_type) or _holds_arrays(kind.value_type)
    return _types().is_struct(kind) and any(_holds_arrays(field.type) for field in kind)


def is_number(kind: Any) -> bool:
    types = _types()
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def is_list(kind: Any) -> bool:
    types = _types()
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


@cache
def _types() -> Any:
    import pyarrow  # a table has been read, so it is there

    return pyarrow.types
