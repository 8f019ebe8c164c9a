"""Reading a DataFrame or a table of shards by the batch under a `PadCollate`.

Only its lists and text become an object for each row. The other columns are stacked as they are
read, which spares a dict for each row and an object for each number.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from seqloader.base.messages import name_of
from seqloader.batches.collate import Cell
from seqloader.batches.memory import Memory
from seqloader.batches.pad_collate import ByField, PadCollate, Stacked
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
from seqloader.reading.verification import Watcher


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
    return Cell(column) if type(layout) is Listed else list(column)


def padded_table(dataset: object, collate_fn: Any, watcher: Watcher) -> Table:
    """A dataset's `Table` under any collate but the default one. It may raise `NotATable`.

    Only a `PadCollate` has one, and only over columns of ours among which are lists or text.
    """
    if type(collate_fn) is PadCollate and any(map(keeps_columns, types_in(dataset))):
        with suppress(NotATable):
            parts = list(walk_layout((table := (builder := _OfOurs()).build(dataset)).layout))
            is_plain = all(type(p) is dict or getattr(p, "view_dtype", True) is None for p in parts)
            if is_plain and not {Lists, Listed}.isdisjoint(map(type, parts)):
                watcher.watch_also(builder)
                return PaddedTable(table, collate_fn)
    raise NotATable(f"collate_fn is {name_of(collate_fn)}, not the default")


class _OfOurs(TableBuilder):
    """Looks only at our own datasets, which make a table without reading anything."""

    def _may_be_table(self, dataset: object) -> bool:
        return keeps_columns(type(dataset))
