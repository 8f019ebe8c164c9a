"""Our own datasets, which run no user code and so can always be read a batch at a time."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from seqloader.base.arguments import as_indices
from seqloader.base.stored import Stored, fields, stored_as
from seqloader.batches.memory import native
from seqloader.reading.composites import reads_like
from seqloader.reading.mapped_files import Adviser, by_reference, is_direct_view
from seqloader.reading.tables import (
    Arrange,
    Rows,
    Table,
    ZippedTable,
    array_table,
    tensor_table,
)


class Source(Stored, Dataset[Any]):
    """The base of our datasets. Its private methods get rows that are in range, not negative."""

    _length: int
    _stored = fields(length="_length")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return self._select(np.arange(*key.indices(self._length)))
        if isinstance(key, list | range) or getattr(key, "ndim", 0) > 0:
            return self._select(as_indices(key, self._length))
        position = operator.index(key)
        if not -self._length <= position < self._length:
            raise IndexError(f"index {key} is out of range for {self._length} items")
        return self._item(position % self._length)

    def __getitems__(self, keys: Sequence[Any]) -> list[Any]:
        if reads_like(self, Source) and set(map(type, keys)) == {int}:
            return self._read(as_indices(keys, self._length))
        return [self[key] for key in keys]

    def _item(self, position: int) -> Any:
        return self._read(np.array([position]))[0]

    def _read(self, rows: Rows) -> list[Any]:
        """The samples. A subclass defines this, `_item`, or both."""
        return [self._item(row) for row in rows.tolist()]

    def _view(self, position: int) -> Any:
        """A sample whose arrays may be read-only views of what is stored."""
        return self._item(position)

    def _select(self, rows: Rows) -> Any:
        """What indexing with several rows gives."""
        return self._read(rows)

    def _table(self) -> Table | None:
        return None

    def _argument(self) -> Any:
        """What an `ArrayDataset` would be given for this column."""
        return self


@stored_as("Records")
class Records(Source):
    """A source whose samples are containers, with one value from each column."""

    _stored = fields(columns="_columns", arrange="_arrange")

    def __init__(self, columns: Sequence[Source], arrange: Arrange, length: int) -> None:
        self._columns = columns
        self._arrange = arrange
        self._length = length

    def _item(self, position: int) -> Any:
        return self._arrange([column._item(position) for column in self._columns])

    def _view(self, position: int) -> Any:
        return self._arrange([column._view(position) for column in self._columns])

    def _read(self, rows: Rows) -> list[Any]:
        if not self._columns:
            return super()._read(rows)
        values = [column._read(rows) for column in self._columns]
        return list(map(self._arrange, zip(*values, strict=True)))

    def _table(self) -> Table | None:
        tables = [table for column in self._columns if (table := column._table())]
        is_whole = 0 < len(tables) == len(self._columns)
        return ZippedTable(tables, self._arrange) if is_whole else None


class SourceView(Source):
    """The samples of another source, under a class with methods of its own."""

    _stored = fields(root="_root")

    def __init__(self, root: Source) -> None:
        self._root = root
        self._length = len(root)

    def _item(self, position: int) -> Any:
        return self._root._item(position)

    def _view(self, position: int) -> Any:
        return self._root._view(position)

    def _read(self, rows: Rows) -> list[Any]:
        return self._root._read(rows)

    def _table(self) -> Table | None:
        return self._root._table()


class HeldRows(Source):
    """The items of a tensor or of a Python sequence, as they are."""

    def __init__(self, sequence: Any) -> None:
        self._sequence = sequence
        self._length = len(sequence)

    def _item(self, position: int) -> Any:
        return self._sequence[position]

    def _select(self, rows: Rows) -> Any:
        is_tensor = isinstance(self._sequence, torch.Tensor)
        return self._sequence[rows] if is_tensor else self._read(rows)

    def _table(self) -> Table | None:
        return tensor_table(self._sequence) if type(self._sequence) is torch.Tensor else None

    def _argument(self) -> Any:
        return self._sequence


class ArrayRows(Source):
    """Copies of an array's rows, as torch needs them: writable, native and unstructured."""

    def __init__(self, array: Any) -> None:
        self._array: Any = by_reference(array)
        self._length = len(array)
        self._adviser = Adviser.of(self._array) if is_direct_view(array) else None

    def _read(self, rows: Rows) -> list[Any]:
        return _split(self._select(rows))

    def _select(self, rows: Rows) -> Any:
        return _by_field(self._copy(rows))

    def _copy(self, rows: Rows) -> NDArray[Any]:
        if self._adviser is not None:
            self._adviser.expect(rows)
        return np.asarray(self._array)[rows]

    def _table(self) -> Table | None:
        return array_table(np.asarray(self._array))

    def _argument(self) -> Any:
        return self._array


def read_rows(source: Source, rows: Rows) -> list[Any]:
    return source._read(rows)


def view_row(source: Source, position: int) -> Any:
    return source._view(position)


def select_rows(source: Source, rows: Rows) -> Any:
    return source._select(rows)


def root_of(source: Source) -> Source:
    return source._root if isinstance(source, SourceView) else source


def table_of_source(source: Source) -> Table | None:
    return source._table()


def map_columns(function: Callable[[Source], Any], records: Records) -> Any:
    """A container like a sample, holding `function` of each column."""
    return records._arrange([function(column) for column in records._columns])


def column_in(source: Source, name: str) -> Source | None:
    """The column of the field with that name, if the samples are dicts made of columns."""
    while isinstance(source, SourceView):
        source = source._root
    columns = map_columns(lambda column: column, source) if isinstance(source, Records) else None
    return columns.get(name) if isinstance(columns, dict) else None


def _by_field(block: NDArray[Any]) -> Any:
    if block.dtype.names:
        return {name: _by_field(block[name]) for name in block.dtype.names}
    return np.ascontiguousarray(block, native(block.dtype))


def _split(block: Any) -> list[Any]:
    if isinstance(block, dict):
        rows = zip(*map(_split, block.values()), strict=True)
        return [dict(zip(block, row, strict=True)) for row in rows]
    return list(block)
