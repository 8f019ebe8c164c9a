"""Our own datasets: `ArrayDataset`, what `pack` returns and a cache are all made of these columns.

They run none of the user's code, and so need no trace to be read by the batch. They tell
`reading/` so through the singledispatch functions on which other libraries' datasets register too.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from seqloader.base.arguments import as_indices
from seqloader.base.stored import Fields, Stored, derived, fields, stored_as
from seqloader.batches.memory import native
from seqloader.reading.composites import label_of, reads_like
from seqloader.reading.fields import (
    as_length,
    check_columns,
    has_length,
    samples_of,
    stored_column,
    stored_zone,
)
from seqloader.reading.mapped_files import Adviser, by_reference, is_direct_view
from seqloader.reading.tables import (
    Arrange,
    NotATable,
    Rows,
    Table,
    ZippedTable,
    array_table,
    tensor_table,
)
from seqloader.reading.take import (
    TableBuilder,
    is_plain_data,
    lends_batched_read,
    table_of,
    table_or_refusal,
)


class Source(Stored, Dataset[Any]):
    """The base of our datasets, which also serve as each other's columns.

    Indexing checks its key. The other methods take rows that are in range, and not negative.
    """

    _length: int
    _stored = fields(length="_length")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return self.select_rows(np.arange(*key.indices(self._length)))
        if isinstance(key, list | range) or getattr(key, "ndim", 0) > 0:
            return self.select_rows(as_indices(key, self._length))
        position = operator.index(key)
        if not -self._length <= position < self._length:
            raise IndexError(f"index {key} is out of range for {self._length} items")
        return self._item(position % self._length)

    def __getitems__(self, keys: Sequence[Any]) -> list[Any]:
        if reads_like(self, Source) and set(map(type, keys)) == {int}:
            return self.read_rows(as_indices(keys, self._length))
        return [self[key] for key in keys]

    def _item(self, position: int) -> Any:
        return self.read_rows(np.array([position]))[0]

    def read_rows(self, rows: Rows) -> list[Any]:
        """The samples. A subclass defines this, `_item`, or both."""
        return [self._item(row) for row in rows.tolist()]

    def view_row(self, position: int) -> Any:
        """A sample whose arrays may be read-only views of what is stored."""
        return self._item(position)

    def select_rows(self, rows: Rows) -> Any:
        """What indexing with several rows gives."""
        return self.read_rows(rows)

    def as_table(self) -> Table | None:
        """The whole as a table, if it can be one."""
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

    def view_row(self, position: int) -> Any:
        return self._arrange([column.view_row(position) for column in self._columns])

    def read_rows(self, rows: Rows) -> list[Any]:
        if not self._columns:
            return super().read_rows(rows)
        values = [column.read_rows(rows) for column in self._columns]
        return list(map(self._arrange, zip(*values, strict=True)))

    def as_table(self) -> Table | None:
        tables = [table for column in self._columns if (table := column.as_table())]
        is_whole = 0 < len(tables) == len(self._columns)
        return ZippedTable(tables, self._arrange) if is_whole else None

    def map_columns(self, function: Callable[[Source], Any]) -> Any:
        """A container like a sample, holding `function` of each column."""
        return self._arrange([function(column) for column in self._columns])


class SourceView(Source):
    """The samples of another source, under a class with methods of its own."""

    _stored = fields(root="_root")

    def __init__(self, root: Source) -> None:
        self._root = root
        self._length = len(root)

    def _item(self, position: int) -> Any:
        return self._root._item(position)

    def view_row(self, position: int) -> Any:
        return self._root.view_row(position)

    def read_rows(self, rows: Rows) -> list[Any]:
        return self._root.read_rows(rows)

    def as_table(self) -> Table | None:
        return self._root.as_table()


@stored_as("HeldRows")
class HeldRows(Source):
    """The items of a tensor or of a Python sequence, as they are."""

    _stored = fields(sequence="_sequence")

    def __init__(self, sequence: Any) -> None:
        self._sequence = sequence
        self._length = len(sequence)

    def _item(self, position: int) -> Any:
        return self._sequence[position]

    def select_rows(self, rows: Rows) -> Any:
        is_tensor = isinstance(self._sequence, torch.Tensor)
        return self._sequence[rows] if is_tensor else self.read_rows(rows)

    def as_table(self) -> Table | None:
        return tensor_table(self._sequence) if type(self._sequence) is torch.Tensor else None

    def _argument(self) -> Any:
        return self._sequence


@stored_as("ArrayRows")
class ArrayRows(Source):
    """Copies of an array's rows, as torch needs them: writable, native and unstructured."""

    _stored = fields(array="_array")
    _derived = derived("_adviser", "_slices")

    def __init__(self, array: Any) -> None:
        self._array: Any = by_reference(array)
        self._length = len(array)
        self._adviser = Adviser.of(self._array) if is_direct_view(array) else None

    def read_rows(self, rows: Rows) -> list[Any]:
        return _split(self.select_rows(rows))

    def select_rows(self, rows: Rows) -> Any:
        return _by_field(self._copy(rows))

    def _copy(self, rows: Rows) -> NDArray[Any]:
        if self._adviser is not None:
            self._adviser.expect(rows)
        return np.asarray(self._array)[rows]

    def as_table(self) -> Table | None:
        return array_table(np.asarray(self._array))

    def _argument(self) -> Any:
        return self._array

    def _from_fields(self, fields: Fields) -> None:
        type(self).__init__(self, fields["array"])


@is_plain_data.register(Source)
def _is_plain_source(source: Source) -> bool:
    return reads_like(source, Source)


@lends_batched_read.register(Source)
def _lends_batched_read(owner: Source, dataset: object) -> bool:
    """`Source`'s `__getitems__` stands only for `Source`'s `__getitem__`."""
    is_ours = getattr(owner.__getitems__, "__func__", None) is Source.__getitems__
    return not is_ours or reads_like(dataset, Source)


@table_of.register(Source)
def _table_of_source(source: Source, found: TableBuilder) -> Table | None:
    if not reads_like(source, Source):
        return table_of.dispatch(object)(source, found)
    table = source.as_table()
    if table is None and isinstance(source, Records):
        held = (column._argument() for column in source._columns if type(column) is HeldRows)
        if any(isinstance(values, list | tuple) for values in held):
            raise NotATable(
                f"{label_of(source)} has a column that is a Python list. Make it an array"
            )
    return table_or_refusal(source, table)


@check_columns.register(Records)
def _check_columns(*datasets: Records) -> None:
    for records in datasets:
        for column in records._columns:
            # The quick test comes first, as a join may have thousands of datasets of plain arrays.
            if type(column) not in (ArrayRows, HeldRows) and reads_like(records, Source):
                check_columns(column)


@stored_zone.register(Source)
def _stored_zone(source: Source, name: str) -> str | None:
    column = _column_in(source, name)
    return None if column is None else stored_zone(column, name)


@stored_column.register(Source)
def _stored_column(source: Source, name: str | None, as_lengths: bool) -> Any:
    if not reads_like(source, Source):
        return None
    if (column := source if name is None else _column_in(source, name)) is None:
        return None
    if stored_column.dispatch(type(column)) is not _stored_column:
        return stored_column(column, None, as_lengths)
    if isinstance(first := column[0], Mapping):
        return None
    if not has_length(first):
        values = column.select_rows(np.arange(len(column)))
        return values.numpy(force=True) if isinstance(values, torch.Tensor) else values
    if as_lengths and hasattr(source, "lengths"):  # a cache has them as offsets
        return source.lengths() if name is None else source.lengths(name)
    return list(map(as_length, samples_of(column)) if as_lengths else samples_of(column))


def _column_in(source: Source, name: str) -> Source | None:
    """The column of the field with that name, if the samples are dicts made of columns."""
    while isinstance(source, SourceView):
        source = source._root
    columns = source.map_columns(lambda column: column) if isinstance(source, Records) else None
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
