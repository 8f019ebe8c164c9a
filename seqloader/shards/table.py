"""Parquet shards as a table, which fills a batch a column at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.batches.memory import Memory
from seqloader.reading.arrow import dtype_of, is_list, is_number
from seqloader.reading.tables import OBJECTS, Column, Drawn, NotATable, Rows, Table, within
from seqloader.shards.arrow_entries import Piece

# For each block that some rows lie in: the open block, their places and their rows in it.
Visits = Iterator[tuple[Any, list[int], list[int]]]

# By numpy's kind, a number's type in a sample and in a batch.
_NUMBERS = {"i": (int, "i8"), "u": (int, "i8"), "f": (float, "f8"), "b": (bool, "?")}
_ROWS_WORTH_AN_ARRAY = 8  # fewer are copied more quickly one by one


class ParquetTable(Table):
    """Its layout is the first file's, and it refuses a batch with nulls or other shapes.

    `fields` has each column's Arrow type, and its mean number of values in a row.
    """

    is_cheap = False

    def __init__(
        self, visit: Callable[[Rows], Visits], length: int, fields: dict[str, tuple[Any, float]]
    ) -> None:
        self._visit = visit
        self.length = length
        self.layout = {name: _column(*field) for name, field in fields.items()}
        self._dtypes = {
            name: dtype_of(kind)
            for name, (kind, _) in fields.items()
            if self.layout[name].dtype is not OBJECTS
        }

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        arrays = {
            name: memory.array((len(rows), *column.row_shape), column.dtype)
            if name in self._dtypes
            else np.empty(len(rows), OBJECTS)
            for name, column in self.layout.items()
        }
        for block, places, own in self._opened(within(rows, self.length)):
            if block.names != list(arrays):
                raise NotATable("the files have different columns")
            for piece, its_places, its_rows in block.split(places, own):
                for name, out in arrays.items():
                    fill = self._fill_numbers if name in self._dtypes else self._fill_objects
                    fill(out, its_places, piece, name, its_rows)
        return list(arrays.values())

    def _opened(self, rows: Rows) -> Visits:
        try:
            yield from self._visit(rows)
        except Exception as error:  # each file system has errors of its own
            raise NotATable.after("opening a block", error) from error

    def _fill_numbers(
        self, out: NDArray[Any], places: list[int], piece: Piece, name: str, rows: list[int]
    ) -> None:
        values = piece.matrices[name]
        if values is None or (values.dtype, values.shape[1:]) != (
            self._dtypes[name],
            out.shape[1:],
        ):
            raise NotATable(f"the column {name!r} has nulls, or differs in its shape or type")
        if len(rows) > _ROWS_WORTH_AN_ARRAY:
            out[places] = values[rows]
        else:
            for place, row in zip(places, rows, strict=True):
                out[place] = values[row]

    def _fill_objects(
        self, out: NDArray[Any], places: list[int], piece: Piece, name: str, rows: list[int]
    ) -> None:
        read = piece.readers[name]
        try:
            for place, row in zip(places, rows, strict=True):
                out[place] = read(row)
        except (OverflowError, ValueError) as error:  # such as text that is not UTF-8
            raise NotATable.after(f"reading the column {name!r}", error) from error


def _column(kind: Any, values_per_row: float) -> Column:
    if is_number(kind) and dtype_of(kind) != np.uint64:
        row_type, dtype = _NUMBERS[dtype_of(kind).kind]
        return Column(row_type, (), np.dtype(dtype))
    if is_list(kind) and is_number(kind.value_type) and values_per_row % 1 == 0:
        return Column(np.ndarray, (int(values_per_row),), dtype_of(kind))
    return Column(object, (), OBJECTS)
