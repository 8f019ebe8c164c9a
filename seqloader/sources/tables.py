"""Datasets that are nothing but arrays, so that a batch is one numpy `take` per column."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.batches.memory import Memory, empty_array

Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Column:
    """What one leaf of every sample looks like."""

    row_type: type
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    disguised: torch.dtype | None = None  # a dtype that numpy lacks, read as integers of its size


# The shape of a sample: a Column, or a tuple or dict of layouts.
Layout = Column | tuple["Layout", ...] | dict[str, "Layout"]


class Table(ABC):
    layout: Layout
    length: int
    in_memory: bool  # false if a read may have to wait for a disk

    @abstractmethod
    def read(self, rows: Rows, memory: Memory | None) -> list[NDArray[Any]]:
        """One array per column. Negative rows count from the end; others raise `IndexError`."""

    def batch(self, rows: Rows, memory: Memory | None) -> Any:
        """The rows as the default collate would stack them."""
        return _assemble(self.layout, iter(self.read(rows, memory)))


class ArrayTable(Table):
    def __init__(self, array: NDArray[Any], column: Column, in_memory: bool) -> None:
        self.array = array
        self.layout = column
        self.length = len(array)
        self.in_memory = in_memory
        # `take` would first copy the whole of any other array.
        self._can_take = array.flags.c_contiguous and array.flags.aligned

    def read(self, rows: Rows, memory: Memory | None) -> list[NDArray[Any]]:
        array = self.array
        if memory is None and self._can_take:
            return [array.take(rows, 0)]
        out = empty_array((len(rows), *array.shape[1:]), array.dtype, memory)
        if self._can_take:
            # The default mode would check the bounds itself, but by way of a temporary.
            array.take(_from_start(rows, self.length), 0, out, "clip")
        else:
            out[...] = array[rows]
        return [out]


class TensorTable(ArrayTable):
    def __init__(self, tensor: torch.Tensor, disguise: torch.dtype | None) -> None:
        self._tensor = tensor if disguise is None else tensor.view(disguise)
        self._pointer = tensor.data_ptr()
        # Unlike `.numpy()`, this leaves the user's tensor resizable.
        array = np.from_dlpack(self._tensor)
        disguised = None if disguise is None else tensor.dtype
        column = Column(torch.Tensor, array.shape[1:], array.dtype, disguised)
        super().__init__(array, column, in_memory=True)

    def read(self, rows: Rows, memory: Memory | None) -> list[NDArray[Any]]:
        if self._tensor.data_ptr() != self._pointer:
            # `share_memory_()` moves a tensor and frees the memory that our array points to.
            self._pointer = self._tensor.data_ptr()
            self.array = np.from_dlpack(self._tensor)
        return ArrayTable.read(self, rows, memory)


class GatheredTable(Table):
    def __init__(self, table: Table, index: Rows) -> None:
        self._table = table
        self._index = index
        self.layout = table.layout
        self.length = len(index)
        self.in_memory = table.in_memory

    def read(self, rows: Rows, memory: Memory | None) -> list[NDArray[Any]]:
        return self._table.read(self._index.take(rows), memory)


class ZippedTable(Table):
    """Tables of one length, side by side."""

    def __init__(self, tables: Sequence[Table], names: Sequence[str] | None) -> None:
        self._tables = tables
        layouts = tuple(table.layout for table in tables)
        self.layout = layouts if names is None else dict(zip(names, layouts, strict=True))
        self.length = tables[0].length
        self.in_memory = all(table.in_memory for table in tables)

    def read(self, rows: Rows, memory: Memory | None) -> list[NDArray[Any]]:
        columns = []
        for table in self._tables:
            columns += table.read(rows, memory)
        return columns


class JoinedTable(Table):
    """Tables of one layout, end to end."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._ends = np.cumsum([table.length for table in tables])
        self.layout = tables[0].layout
        self.length = int(self._ends[-1])
        self.in_memory = all(table.in_memory for table in tables)

    def read(self, rows: Rows, memory: Memory | None) -> list[NDArray[Any]]:
        rows = _from_start(rows, self.length)
        owners = self._ends.searchsorted(rows, side="right")
        columns = [
            empty_array((len(rows), *part.row_shape), part.dtype, memory)
            for part in walk_layout(self.layout)
            if isinstance(part, Column)
        ]
        for owner in set(owners.tolist()):
            table, places = self._tables[owner], (owners == owner).nonzero()[0]
            pieces = table.read(rows[places] - (self._ends[owner] - table.length), None)
            for column, piece in zip(columns, pieces, strict=True):
                column[places] = piece
        return columns


def walk_layout(layout: Layout) -> Iterator[Layout]:
    """A layout and everything in it, with the columns in the order in which they are read."""
    yield layout
    if not isinstance(layout, Column):
        for part in layout.values() if isinstance(layout, dict) else layout:
            yield from walk_layout(part)


def _assemble(layout: Layout, arrays: Iterator[NDArray[Any]]) -> Any:
    if isinstance(layout, Column):
        tensor = torch.from_numpy(next(arrays))
        return tensor if layout.disguised is None else tensor.view(layout.disguised)
    if isinstance(layout, tuple):
        return [_assemble(part, arrays) for part in layout]
    return {name: _assemble(part, arrays) for name, part in layout.items()}


def _from_start(rows: Rows, length: int) -> Rows:
    lowest = rows.min()
    if lowest < -length or rows.max() >= length:
        raise IndexError(f"index out of range for {length} rows")
    return rows if lowest >= 0 else np.where(rows < 0, rows + length, rows)
