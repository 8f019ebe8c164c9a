"""Reading a table's converted fields, by row and by the batch, wherever its pieces are kept."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.batches.collate import Cell, follows_stock_rules
from seqloader.batches.memory import Memory
from seqloader.reading.arrow import ArrowArray
from seqloader.reading.picks import Picks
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
    assemble,
    within,
)

if TYPE_CHECKING:
    from seqloader.arrays.arrow_fields import Converted, Field

Reader = Callable[[int], Any]
# Some of a batch's rows: the pieces that they lie in, and their places unless they are all of it.
Visit = tuple[Mapping[int, "Piece"], Picks, list[int] | None]

# In a row of shards these are Python's numbers, which the default collate stacks in those dtypes.
_PYTHONS = np.dtype(np.int64), np.dtype(np.float64), np.dtype(bool)


class Piece:
    """Consecutive rows of some fields.

    If there are `records`, the single numbers are views of them. A row's then lie side by side, and
    one copy fetches them all.
    """

    def __init__(
        self, length: int, converted: Sequence["Converted"], records: NDArray[Any] | None = None
    ) -> None:
        self.length, self.records = length, records
        self.values = [each.values for each in converted]
        self.incomplete = {n: it for n, (_, it) in enumerate(converted) if it is not None}

    @cached_property
    def readers(self) -> list[Reader]:
        """For each field, what gives a row of it. No row refers to the piece's memory."""
        values = (self.incomplete.get(n, each) for n, each in enumerate(self.values))
        return [_reader(each, self.records is not None) for each in values]

    @cached_property
    def matrices(self) -> list[NDArray[Any] | None]:
        """Each field as one array, if its rows are numbers of one shape."""
        return list(map(_matrix, self.values))


def _reader(values: Any, gives_pythons: bool) -> Reader:
    if isinstance(values, tuple):
        flat, offsets = values[0], values[1].data
        return lambda row: flat[offsets[row] : offsets[row + 1]].copy()
    if not isinstance(values, np.ndarray):
        read = ArrowArray(values).reader()
        if not values.type.num_fields:
            return read
        return lambda row: Cell(value) if type(value := read(row)) is list else value
    if values.ndim > 1:
        return lambda row: values[row].copy()
    return values.item if gives_pythons and values.dtype in _PYTHONS else values.__getitem__


def _matrix(values: Any) -> NDArray[Any] | None:
    if not isinstance(values, tuple):
        return values if isinstance(values, np.ndarray) else None
    flat, lengths = values[0], np.diff(values[1])
    if not len(lengths) or (lengths != lengths[0]).any():
        return None
    return flat.reshape(len(lengths), lengths[0], *flat.shape[1:])  # type: ignore[no-any-return]


def nested(fields: Sequence["Field"], values: Iterable[Any]) -> dict[str, Any]:
    """A row, or a batch, with one value for each field."""
    row: dict[str, Any] = {}
    for field, value in zip(fields, values, strict=True):
        holder = row
        for name in field.path[:-1]:
            holder = holder.setdefault(name, {})
        holder[field.path[-1]] = value
    return row


def categories_of(fields: Iterable["Field"]) -> dict[str, list[Any]]:
    return {f.name: list(f.categories) for f in fields if f.categories is not None}


def arranger(fields: Sequence["Field"]) -> Callable[[Iterable[Any]], dict[str, Any]]:
    """`nested` for those fields, which is quicker if they are all columns."""
    if any(len(field.path) > 1 for field in fields):
        return partial(nested, fields)
    names = [field.path[0] for field in fields]
    return lambda values: dict(zip(names, values, strict=True))


def records_for(fields: Sequence["Field"]) -> np.dtype[Any]:
    """The record of the fields that are single numbers, each called by its place. It is aligned."""
    singles = {
        str(place): field.dtype
        for place, field in enumerate(fields)
        if field.dtype is not None and not (field.shape or field.is_ragged)
    }
    return np.dtype(sorted(singles.items(), key=lambda pair: -pair[1].itemsize), align=True)


class ArrowTable(Table):
    """The batches of some fields. `visit` finds the pieces that rows lie in."""

    def __init__(
        self,
        fields: Sequence["Field"],
        length: int,
        visit: Callable[[Rows], Iterable[Visit]],
        arrange: Callable[[Iterable[Any]], Layout],
        is_cheap: bool,
    ) -> None:
        self._fields, self._visit, self._arrange = fields, visit, arrange
        self._columns = list(map(_column, fields))
        self.layout, self.length, self.is_cheap = arrange(self._columns), length, is_cheap
        self._record = records_for(fields)
        self._stacks_lists = follows_stock_rules([np.ndarray, torch.Tensor])

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        return self._read(rows, memory, stacks_lists=False)

    def batch(self, rows: Rows, memory: Memory) -> Any:
        arrays, layout = self._read(rows, memory, self._stacks_lists), self.layout
        if any(a.dtype != column.dtype for a, column in zip(arrays, self._columns, strict=True)):
            layout = self._arrange(
                column if column.dtype == a.dtype else Column(np.ndarray, a.shape[1:], a.dtype)
                for a, column in zip(arrays, self._columns, strict=True)
            )
        return assemble(layout, iter(arrays), memory)

    def _read(self, rows: Rows, memory: Memory, stacks_lists: bool) -> list[NDArray[Any]]:
        """With `stacks_lists`, lists of one length such as embeddings come as one array."""
        arrays: list[NDArray[Any]] = []
        for pieces, picks, places in self._visit(within(rows, self.length)):
            for piece in pieces.values():
                for place in piece.incomplete:
                    raise self._fields[place].missing()
            if places is None:
                return self._fill(pieces, picks, memory, stacks_lists)
            arrays = arrays or [_empty(column, len(rows), memory) for column in self._columns]
            for out, part in zip(arrays, self._fill(pieces, picks, None, False), strict=True):
                out[places] = part
        return arrays

    def _fill(
        self, pieces: Mapping[int, Piece], picks: Picks, memory: Memory | None, stacks_lists: bool
    ) -> list[NDArray[Any]]:
        count, records, arrays = len(picks), None, []
        if packed := {n: each.records for n, each in pieces.items() if each.records is not None}:
            picks.stack(packed, records := np.empty(count, f"V{self._record.itemsize}"))
            records = records.view(self._record)
        for place, (field, column) in enumerate(zip(self._fields, self._columns, strict=True)):
            if records is not None and column.dtype is not OBJECTS and not column.row_shape:
                arrays.append(out := _empty(column, count, memory))
                out[:] = records[str(place)]
                continue
            matrices: dict[int, Any] = {}
            if column.dtype is not OBJECTS or (field.is_ragged and stacks_lists):
                matrices = {number: piece.matrices[place] for number, piece in pieces.items()}
            shapes = {None if each is None else each.shape[1:] for each in matrices.values()}
            if len(shapes) == 1 and (shape := shapes.pop()) is not None:
                assert field.dtype is not None
                arrays.append(out := _empty(Column(np.ndarray, shape, field.dtype), count, memory))
                picks.stack(matrices, out)
                continue
            try:
                values = picks.each({n: piece.readers[place] for n, piece in pieces.items()})
            except (OverflowError, ValueError) as error:  # such as text that is not UTF-8
                raise NotATable.after(f"reading the column {field.name!r}", error) from error
            arrays.append(np.fromiter(values, OBJECTS, count))
        return arrays


def _column(field: "Field") -> Column:
    if field.dtype is None:
        return Listed(object, (), OBJECTS)
    if field.is_ragged:
        return Lists(object, (), OBJECTS)
    row_type = np.ndarray if field.shape else field.dtype.type
    return Column(row_type, field.row_shape, field.dtype)


def _empty(column: Column, count: int, memory: Memory | None) -> NDArray[Any]:
    make = np.empty if memory is None or column.dtype is OBJECTS else memory.array
    return make((count, *column.row_shape), column.dtype)


def whole_column(
    fields: Sequence["Field"], pieces: Iterable[Piece], as_lengths: bool
) -> NDArray[Any]:
    """All the values of a table of one field, or the lengths of those that have one."""
    [field], parts = fields, list[NDArray[Any]]()
    for piece in pieces:
        [values] = piece.values
        if as_lengths and field.is_ragged:
            parts.append(np.diff(values[1]))
        elif as_lengths and field.shape:
            parts.append(np.full(piece.length, field.row_shape[0]))
        elif isinstance(values, np.ndarray) and not piece.incomplete:
            parts.append(np.array(values))
        else:
            objects = map(piece.readers[0], range(piece.length))
            if as_lengths and field.dtype is None:
                parts.append(np.fromiter((len(each or ()) for each in objects), np.int64))
            else:
                parts.append(np.fromiter(objects, OBJECTS, piece.length))
    return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty(0, field.dtype)])
