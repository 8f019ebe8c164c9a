"""Parquet shards as a table, so that a batch is filled a column at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.batches.memory import Memory
from seqloader.orders.order import from_start
from seqloader.reading.tables import OBJECTS, Column, Drawn, Rows, Table
from seqloader.shards.arrow_rows import ArrowRows, is_list, is_number

# By numpy's kind, a number's type in a sample and in a batch.
_NUMBERS = {"i": (int, "i8"), "u": (int, "i8"), "f": (float, "f8"), "b": (bool, "?")}


class ParquetTable(Table):
    """Its layout is the first file's. A batch with nulls or other shapes raises, to be read by row.

    `fields` has each column's Arrow type, and its mean number of values in a row.
    """

    is_cheap = False

    def __init__(self, shards: Any, fields: dict[str, tuple[Any, float]]) -> None:
        self._shards = shards
        self.length = len(shards)
        self.layout = {name: _column(*field) for name, field in fields.items()}
        self._dtypes = {
            name: _dtype(kind) for name, (kind, _) in fields.items() if self._is_numbers(name)
        }

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        arrays = {
            name: memory.array((len(rows), *column.row_shape), column.dtype)
            if name in self._dtypes
            else np.empty(len(rows), OBJECTS)
            for name, column in self.layout.items()
        }

        def fill(block: ArrowRows, places: list[int], own: list[int]) -> None:
            if list(block.readers) != list(arrays):
                raise ValueError("the files have different columns")
            for name, out in arrays.items():
                if name not in self._dtypes:
                    for place, row in zip(places, own, strict=True):
                        out[place] = block.readers[name](row)
                    continue
                values = block.matrices[name]
                if values.dtype != self._dtypes[name] or values.shape[1:] != out.shape[1:]:
                    raise ValueError(f"the column {name!r} differs from file to file")
                if len(own) > 8:
                    out[places] = values[own]
                else:
                    for place, row in zip(places, own, strict=True):
                        out[place] = values[row]

        self._shards.visit(from_start(rows, self.length), fill)
        return list(arrays.values())

    def _is_numbers(self, name: str) -> bool:
        return self.layout[name].dtype is not OBJECTS


def _column(kind: Any, values_per_row: float) -> Column:
    if is_number(kind) and _dtype(kind) != np.uint64:
        row_type, dtype = _NUMBERS[_dtype(kind).kind]
        return Column(row_type, (), np.dtype(dtype))
    if is_list(kind) and is_number(kind.value_type) and values_per_row % 1 == 0:
        return Column(np.ndarray, (int(values_per_row),), _dtype(kind))
    return Column(object, (), OBJECTS)


def _dtype(kind: Any) -> np.dtype[Any]:
    number: type[np.generic] = (kind.value_type if is_list(kind) else kind).to_pandas_dtype()
    return np.dtype(number)
