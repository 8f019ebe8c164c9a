"""A table with ragged lists under a `PadCollate`, which is then read by the batch too.

Only the lists become an object for each row. The other columns are stacked as they are read, and
would else make a dict for each row and an object for each number.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from seqloader.batches.memory import Memory
from seqloader.batches.pad_collate import ByField, PadCollate, Stacked, Unpadded
from seqloader.reading.composites import types_in
from seqloader.reading.fields import keeps_columns
from seqloader.reading.tables import (
    OBJECTS,
    Column,
    Drawn,
    Layout,
    Listed,
    Lists,
    NotATable,
    Rows,
    Table,
    walk_layout,
)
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
        samples = _grouped(self.layout, iter(self.read(rows, memory)))
        try:
            return self._collate.collate_into(samples, memory)
        except Exception as error:
            raise NotATable.after("padding", error) from error


def _grouped(layout: Layout, columns: Iterator[NDArray[Any]]) -> Sequence[Any]:
    if not isinstance(layout, Column):
        return ByField({name: _grouped(part, columns) for name, part in layout.items()})
    if (column := next(columns)).dtype is not OBJECTS and column.ndim == 1:
        return Stacked(column)
    return Unpadded(column) if type(layout) is Listed else list(column)


def has_ragged_columns(dataset: object) -> bool:
    """Whether it is a table of ours whose rows are dicts, with some lists or text."""
    if not any(map(keeps_columns, types_in(dataset))):
        return False
    try:
        layout = _OfOurs().build(dataset).layout
    except NotATable:
        return False
    parts = list(walk_layout(layout))
    is_plain = all(type(it) is dict or getattr(it, "view_dtype", True) is None for it in parts)
    return is_plain and not {Lists, Listed}.isdisjoint(map(type, parts))


class _OfOurs(TableBuilder):
    """Looks only at our own datasets, which make a table without reading anything."""

    is_tracing = False

    def _may_be_table(self, dataset: object) -> bool:
        return keeps_columns(type(dataset))
