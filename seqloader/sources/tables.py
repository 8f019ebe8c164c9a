"""Datasets that are nothing but arrays, so that a batch is one numpy `take` per column."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.batches.collate import has_own_rule, regroup
from seqloader.batches.containers import children
from seqloader.batches.memory import (
    NUMPY_DTYPES,
    TORCH_DTYPES,
    Memory,
    empty_array,
    integers_like,
    is_dense,
    native,
)
from seqloader.compat.tags import stored_as
from seqloader.samplers.computed import Indices, as_array, pick
from seqloader.sources.mapped_files import is_mapped
from seqloader.sources.paging import Adviser

Rows = NDArray[np.intp]
Arrange = Callable[[Sequence[Any]], Any]  # makes a container of its children
TEXT = np.dtype(object)  # the dtype of a column of strings or bytes


@dataclass(frozen=True)
class Column:
    """What one leaf of every sample looks like."""

    row_type: type
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    disguised: torch.dtype | None = None  # a dtype that numpy lacks, read as integers of its size


# The shape of a sample: a Column, or a container of layouts.
Layout = Any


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
        self._can_take = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
        self._adviser = None if in_memory else Adviser.of(array)

    def read(self, rows: Rows, memory: Memory | None) -> list[NDArray[Any]]:
        array = self.array
        if self._adviser is not None:
            self._adviser.expect(_from_start(rows, self.length))
        if memory is None and self._can_take:
            return [array.take(rows, 0)]
        out = empty_array((len(rows), *array.shape[1:]), self.layout.dtype, memory)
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
        if memory is None and self._can_take:
            return [self.array.take(rows, 0)]
        return super().read(rows, memory)


class FetchedTable(Table):
    """One column, whose rows a function fetches."""

    def __init__(
        self, fetch: Callable[[Rows], Any], column: Column, length: int, in_memory: bool
    ) -> None:
        self._fetch = fetch
        self.layout = column
        self.length = length
        self.in_memory = in_memory

    def read(self, rows: Rows, memory: Memory | None) -> list[NDArray[Any]]:
        out = _empty_column(self.layout, len(rows), memory)
        out[...] = self._fetch(_from_start(rows, self.length))
        return [out]


class GatheredTable(Table):
    def __init__(self, table: Table, index: Indices) -> None:
        self._table = table
        self._index = index
        self.layout = table.layout
        self.length = len(index)
        self.in_memory = table.in_memory

    def read(self, rows: Rows, memory: Memory | None) -> list[NDArray[Any]]:
        if isinstance(self._index, np.ndarray):
            return self._table.read(self._index.take(rows), memory)
        return self._table.read(as_array(pick(self._index, _from_start(rows, self.length))), memory)


class ZippedTable(Table):
    """Tables of one length, side by side."""

    def __init__(self, tables: Sequence[Table], arrange: Arrange) -> None:
        self._tables = tables
        self.layout = arrange([table.layout for table in tables])
        self.length = tables[0].length
        self.in_memory = all(table.in_memory for table in tables)
        self._is_flat = type(self.layout) in (tuple, dict) and all(
            isinstance(part, Column) and part.dtype is not TEXT and part.disguised is None
            for part in (table.layout for table in tables)
        )

    def batch(self, rows: Rows, memory: Memory | None) -> Any:
        if not self._is_flat:
            return super().batch(rows, memory)
        tensors = [torch.from_numpy(table.read(rows, memory)[0]) for table in self._tables]
        return (
            tensors if type(self.layout) is tuple else dict(zip(self.layout, tensors, strict=True))
        )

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
            _empty_column(part, len(rows), memory)
            for part in walk_layout(self.layout)
            if isinstance(part, Column)
        ]
        for owner in set(owners.tolist()):
            table, places = self._tables[owner], (owners == owner).nonzero()[0]
            pieces = table.read(rows[places] - (self._ends[owner] - table.length), None)
            for column, piece in zip(columns, pieces, strict=True):
                column[places] = piece
        return columns


def array_table(array: NDArray[Any]) -> Table | None:
    if array.ndim == 0:
        return None
    if names := array.dtype.names:
        fields = [table for name in names if (table := array_table(array[name]))]
        is_whole = len(fields) == len(names) and not has_own_rule(np.void)
        return ZippedTable(fields, arrangement(names)) if is_whole else None
    dtype, in_memory = native(array.dtype), not is_mapped(array)
    row_type = type(array) if array.ndim > 1 else dtype.type
    if row_type in (np.str_, np.bytes_):
        column = Column(row_type, (), TEXT)
        return FetchedTable(lambda rows: list(array[rows]), column, len(array), in_memory)
    if dtype not in TORCH_DTYPES:
        return None
    return ArrayTable(np.asarray(array), Column(row_type, array.shape[1:], dtype), in_memory)


def tensor_table(tensor: torch.Tensor) -> Table | None:
    if not is_dense(tensor) or tensor.ndim == 0 or not tensor.numel():
        return None
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        return None
    known = tensor.dtype in NUMPY_DTYPES
    return TensorTable(tensor, None if known else integers_like(tensor.dtype))


def arrangement(names: Sequence[Any] | None, mapping: type = dict) -> Arrange:
    """What makes a mapping with these names, or without them a tuple."""
    return tuple if names is None else partial(_named, mapping, names)


def walk_layout(layout: Layout) -> Iterator[Layout]:
    """A layout and everything in it, with the columns in the order in which they are read."""
    yield layout
    if not isinstance(layout, Column):
        for part in (children(layout) or {}).values():
            yield from walk_layout(part)


def is_same_layout(one: Layout, other: Layout) -> bool:
    def outline(layout: Layout) -> list[Any]:
        parts = walk_layout(layout)
        return [p if isinstance(p, Column) else (type(p), *(children(p) or ())) for p in parts]

    return outline(one) == outline(other)


@stored_as("make_mapping")
def _named(mapping: type, names: Sequence[Any], values: Sequence[Any]) -> Any:
    return mapping(zip(names, values, strict=True))


def _empty_column(column: Column, count: int, memory: Memory | None) -> NDArray[Any]:
    where = None if column.dtype is TEXT else memory
    return empty_array((count, *column.row_shape), column.dtype, where)


def _assemble(layout: Layout, arrays: Iterator[NDArray[Any]], texts: type = list) -> Any:
    """As in torch, a column of strings becomes a tuple under a sequence, and otherwise a list."""
    if isinstance(layout, Column):
        if layout.dtype is TEXT:
            return texts(next(arrays))
        tensor = torch.from_numpy(next(arrays))
        return tensor if layout.disguised is None else tensor.view(layout.disguised)
    if type(layout) is tuple:
        return [_assemble(part, arrays, tuple) for part in layout]
    if type(layout) is dict:
        return {name: _assemble(part, arrays) for name, part in layout.items()}
    texts, parts = tuple if isinstance(layout, Sequence) else list, children(layout) or {}
    return regroup(layout, {key: _assemble(part, arrays, texts) for key, part in parts.items()})


def _from_start(rows: Rows, length: int) -> Rows:
    lowest = rows.min()
    if lowest < -length or rows.max() >= length:
        raise IndexError(f"index out of range for {length} rows")
    return rows if lowest >= 0 else np.where(rows < 0, rows + length, rows)
