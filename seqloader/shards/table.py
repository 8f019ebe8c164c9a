"""Parquet shards as a table, which fills a batch a column at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.batches.memory import Memory
from seqloader.reading.arrow import dtype_of, is_list, is_number
from seqloader.reading.tables import OBJECTS, Column, Drawn, NotATable, Rows, Table, within
from seqloader.shards.arrow_entries import ArrowRows, Piece
from seqloader.shards.blocks import Visit

Visits = Iterator[Visit]
_Source = Callable[[int], Any]  # reads a row of a column

# By numpy's kind, a number's type in a sample and in a batch.
_NUMBERS = {"i": (int, "i8"), "u": (int, "i8"), "f": (float, "f8"), "b": (bool, "?")}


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
        self.layout = self._columns = {name: _column(*field) for name, field in fields.items()}
        self._dtypes = {
            name: dtype_of(kind)
            for name, (kind, _) in fields.items()
            if self.layout[name].dtype is not OBJECTS
        }

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        arrays = [
            memory.array((len(rows), *column.row_shape), column.dtype)
            if name in self._dtypes
            else np.empty(len(rows), OBJECTS)
            for name, column in self._columns.items()
        ]
        for blocks, numbers, own, places in self._opened(within(rows, self.length)):
            pairs = list(zip(numbers.tolist(), own.tolist(), strict=True))
            pieces: dict[Any, Piece] = {}
            for number, block in blocks.items():
                assert isinstance(block, ArrowRows)
                if len(block.pieces) > 1:
                    pairs = [block.within(n, row) if n == number else (n, row) for n, row in pairs]
                    pieces |= {(number, n): piece for n, piece in enumerate(block.pieces)}
                else:
                    pieces[number] = block.pieces[0]
            try:
                self._copy(pieces, pairs, arrays, slice(None) if places is None else places)
            except (OverflowError, ValueError) as error:  # such as text that is not UTF-8
                raise NotATable.after("reading a column", error) from error
        return arrays

    def _copy(
        self,
        pieces: dict[Any, Piece],
        pairs: list[tuple[Any, int]],
        arrays: list[NDArray[Any]],
        places: slice | list[int],
    ) -> None:
        sources = {n: piece.checked.get(self) or self._check(piece) for n, piece in pieces.items()}
        for at, out in enumerate(arrays):
            values = [sources[n][at](row) for n, row in pairs]
            out[places] = np.fromiter(values, OBJECTS) if out.dtype is OBJECTS else values

    def _opened(self, rows: Rows) -> Visits:
        try:
            yield from self._visit(rows)
        except Exception as error:  # each file system has errors of its own
            raise NotATable.after("opening a block", error) from error

    def _check(self, piece: Piece) -> list[_Source]:
        """Where each column's values come from, once they are known to fit the layout."""
        if list(piece.arrays) != list(self._columns):
            raise NotATable("the files have different columns")
        sources: list[_Source] = []
        for name, array in piece.arrays.items():
            if name not in self._dtypes:
                sources.append(array.reader())
                continue
            values, wanted = array.matrix(), (self._dtypes[name], self._columns[name].row_shape)
            if values is None or (values.dtype, values.shape[1:]) != wanted:
                raise NotATable(f"the column {name!r} has nulls, or differs in its shape or type")
            sources.append(values.item if values.ndim == 1 else values.__getitem__)
        piece.checked[self] = sources
        return sources


def _column(kind: Any, values_per_row: float) -> Column:
    if is_number(kind) and dtype_of(kind) != np.uint64:
        row_type, dtype = _NUMBERS[dtype_of(kind).kind]
        return Column(row_type, (), np.dtype(dtype))
    if is_list(kind) and is_number(kind.value_type) and values_per_row % 1 == 0:
        return Column(np.ndarray, (int(values_per_row),), dtype_of(kind))
    return Column(object, (), OBJECTS)
