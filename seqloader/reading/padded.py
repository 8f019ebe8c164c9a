"""A table with ragged lists under a `PadCollate`, which is then read by column too.

Only the lists become an object for each row. The other columns are stacked as they are read, and
would else make a dict for each row and an object for each number.
"""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from seqloader.batches.memory import Memory
from seqloader.batches.pad_collate import ByField, PadCollate, Stacked
from seqloader.reading.composites import types_in
from seqloader.reading.fields import keeps_columns
from seqloader.reading.tables import OBJECTS, Column, Drawn, Lists, NotATable, Rows, Table
from seqloader.reading.take import TableBuilder


class PaddedTable(Table):
    """The batches that a `PadCollate` would make of a table's rows."""

    is_cheap = False

    def __init__(self, table: Table, collate: PadCollate) -> None:
        self._table, self._collate = table, collate
        self.layout, self.length = table.layout, table.length

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        return self._table.read(rows, memory)

    def batch(self, rows: Rows, memory: Memory) -> Any:
        groups = dict(zip(self.layout, map(_group, self.read(rows, memory)), strict=True))
        try:
            return self._collate.collate_into(ByField(groups), memory)
        except Exception as error:
            raise NotATable.after("padding", error) from error


def _group(column: NDArray[Any]) -> Sequence[Any]:
    return list(column) if column.dtype is OBJECTS or column.ndim > 1 else Stacked(column)


def has_ragged_columns(dataset: object) -> bool:
    """Whether it is a table of ours whose rows are flat dicts, with some lists of any length."""
    if not any(map(keeps_columns, types_in(dataset))):
        return False
    try:
        layout = _OfOurs().build(dataset).layout
    except NotATable:
        return False
    columns = list(layout.values()) if type(layout) is dict else []
    is_flat = all(isinstance(each, Column) and each.view_dtype is None for each in columns)
    return is_flat and Lists in map(type, columns)


class _OfOurs(TableBuilder):
    """Looks only at our own datasets, which make a table without reading anything."""

    is_tracing = False

    def _may_be_table(self, dataset: object) -> bool:
        return keeps_columns(type(dataset))
