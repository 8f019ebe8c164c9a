"""The tables of composites, which route each batch's rows to the tables of their sources."""

from array import array as packed_array
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.batches.containers import children
from seqloader.batches.memory import HEAP, Memory
from seqloader.orders.order import Order
from seqloader.reading.composites import Gathered, Joined, RowView
from seqloader.reading.tables import (
    NOT_INTEGERS,
    OUT_OF_RANGE,
    Column,
    Drawn,
    Layout,
    NotATable,
    Rows,
    Table,
    ZippedTable,
    arrangement,
    as_rows,
    walk_layout,
    within,
)
from seqloader.reading.verification import Watcher

_ROWS_WORTH_A_TABLE = 16
# Others, such as a pandas Series, may be indexed by something else than position.
_POSITIONAL = (list, tuple, packed_array, np.ndarray, torch.Tensor)


class GatheredTable(Table):
    """Some rows of another table. An `Order` is not drawn until a batch needs it.

    With a `key_type`, that table holds only for indices of that type.
    """

    def __init__(self, gathered: Gathered, table: Table, label: str, key_type: type | None) -> None:
        self._key_type = key_type if type(gathered.indexes) in (list, tuple) else None
        if type(indexes := gathered.indexes) is range:
            gathered = replace(gathered, indexes=Order.of(indexes))
        self._order = gathered.indexes if isinstance(gathered.indexes, Order) else None
        if self._order is None and (
            not isinstance(indexes, _POSITIONAL) or as_rows(indexes[:1]) is None
        ):
            raise NotATable(f"the indices of {label} are not a list or array of integers")
        self._drawn: Rows | None = None  # the order, if it has turned out to be an array
        self._gathered = gathered
        self._table = table
        self.layout, self.is_cheap = table.layout, table.is_cheap
        self.ranges, self.is_composable = table.ranges, table.is_composable

    @property
    def length(self) -> int:  # type: ignore[override]
        return len(self._gathered.indexes)

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        return self._table.read(self._routed(rows), memory, drawn)

    def batch(self, rows: Rows, memory: Memory) -> Any:
        return self._table.batch(self._routed(rows), memory)

    def batch_between(self, start: int, stop: int, memory: Memory) -> Any:
        if self._drawn is not None:  # one call less, which shows on small batches
            return self._table.batch(self._drawn[start:stop], memory)
        if self._order is not None:
            if type(indices := self._order.select(None)) is np.ndarray:
                self._drawn = indices
            return self._table.batch(self._order.block(start, stop), memory)
        return self._table.batch(self._integers(self._gathered.indexes[start:stop]), memory)

    def _routed(self, rows: Rows) -> Rows:
        try:
            if self._order is not None:
                return self._order.at(rows)
            if self._key_type is None:
                return self._integers(self._gathered.indexes_at(rows))
            return self._integers(self._gathered.route(rows.tolist())[0].positions)
        except IndexError:
            raise NotATable(OUT_OF_RANGE) from None

    def _integers(self, indexes: object) -> Rows:
        if (rows := as_rows(indexes, self._key_type)) is None:
            raise NotATable(NOT_INTEGERS)
        return rows


class JoinedTable(Table):
    """Tables of one layout, end to end. `part` gives each by its number."""

    def __init__(self, joined: Joined, part: Callable[[int], Table], is_cheap: bool) -> None:
        self._joined = joined
        self._part = part
        self.length, self.is_cheap = int(joined.ends[-1]), is_cheap
        self.layout, self.ranges = part(0).layout, part(0).ranges
        self._columns = [each for each in walk_layout(self.layout) if isinstance(each, Column)]
        self._views: dict[int, RowView] = {}  # by the number of the part
        self._has_views = joined.views is not None and part(0).row_view() is not None

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        rows = within(rows, self.length)
        if self._has_views and (array := self._row_by_row(rows, memory)) is not None:
            return [array]
        shares = self._joined.route_rows(rows)
        if len(shares) == 1:
            return self._part(shares[0].source).read(shares[0].positions, memory, drawn)
        arrays = [memory.array((len(rows), *each.row_shape), each.dtype) for each in self._columns]
        for source, positions, places in shares:
            numbers = None if drawn is None else drawn[places]
            pieces = self._part(source).read(positions, HEAP, numbers)
            for array, piece in zip(arrays, pieces, strict=True):
                array[places] = piece
        return arrays

    def _row_by_row(self, rows: Rows, memory: Memory) -> NDArray[Any] | None:
        """The one column, if each part has so few of the rows that its own read would not pay."""
        bounds, views = self._joined.bounds, self._views
        owners = bounds.searchsorted(rows, "right") - 1
        if len(distinct := set(numbers := owners.tolist())) * _ROWS_WORTH_A_TABLE <= len(rows):
            return None
        for number in distinct.difference(views):
            if (view := self._view_of(number)) is None:
                return None
            views[number] = view
        out = memory.array((len(rows), *self.layout.row_shape), self.layout.dtype)
        for place, (number, row) in enumerate(
            zip(numbers, (rows - bounds[owners]).tolist(), strict=True)
        ):
            out[place] = views[number](row)
        return out

    def _view_of(self, number: int) -> RowView | None:
        return self._part(number).row_view()


class LazyJoinedTable(JoinedTable):
    """So many parts that each becomes a table only when it is read, and may then prove unfit.

    Watching them all would take longer than a batch, so a part is checked for changes as it is
    read. `build` makes a dataset's table, and gives it with what watches that dataset.
    """

    def __init__(self, joined: Joined, build: Callable[[Any], tuple[Table, Watcher]]) -> None:
        first, _ = build(joined.sources[0])
        outline, built = _outline(first.layout), dict[int, tuple[Any, Table, Watcher]]()
        sources, ends, bounds, count = joined.sources, joined.ends, joined.bounds, len(joined.ends)

        def part(number: int) -> Table:
            start, stop = bounds[number : number + 2].tolist()
            is_whole = len(sources) == len(ends) == count and ends[-1] == bounds[-1]
            if not is_whole or (ends[number - 1] if number else 0, ends[number]) != (start, stop):
                raise NotATable("the parts have changed in length")
            known = built.get(number)
            if known is None or known[0] is not sources[number] or not known[2].is_current():
                table, watcher = build(sources[number])
                if table.length != stop - start or _outline(table.layout) != outline:
                    raise NotATable(
                        f"part {number} has changed in length, or differs from the first"
                    )
                known = built[number] = sources[number], table, watcher
            return known[1]

        super().__init__(joined, part, is_cheap=False)  # the other parts may be anything
        self._built = built
        if joined.views is not None:
            self._views = joined.views

    def _view_of(self, number: int) -> RowView | None:
        view = super()._view_of(number)
        return None if self._built[number][2].is_watching else view

    def batch(self, rows: Rows, memory: Memory) -> Any:
        if not self._has_views and len(
            set(self._joined.owners(rows.tolist()))
        ) * _ROWS_WORTH_A_TABLE > len(rows):
            raise NotATable("so few rows of each part are quicker to read by sample")
        return super().batch(rows, memory)


def zipped_table(
    tables: Sequence[Table], names: Sequence[str] | None, length: int, label: str
) -> Table:
    if {table.length for table in tables} != {length}:
        raise NotATable(f"the parts of {label} differ in length")
    if sum(bool(table.ranges) for table in tables) > 1:
        raise NotATable(f"several parts of {label} draw random numbers")
    return ZippedTable(tables, arrangement(names))


def joined_table(joined: Joined, tables: Sequence[Table], label: str) -> Table:
    if not tables or list(joined.ends) != list(accumulate(table.length for table in tables)):
        raise NotATable(f"{label} is empty, or its parts have changed in length")
    outline = _outline(tables[0].layout)
    if any(_outline(table.layout) != outline for table in tables):
        raise NotATable(f"the parts of {label} differ in structure, shape or dtype")
    if len({table.ranges for table in tables}) > 1:
        raise NotATable(f"the parts of {label} draw different random numbers")
    return JoinedTable(joined, tables.__getitem__, all(table.is_cheap for table in tables))


def _outline(layout: Layout) -> list[object]:
    """A layout as a flat list, which compares equal to that of a layout like it."""
    parts = walk_layout(layout)
    return [p if isinstance(p, Column) else (type(p), *(children(p) or ())) for p in parts]
