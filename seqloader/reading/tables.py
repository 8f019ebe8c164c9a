"""`Table`: a dataset that is read by the batch, which makes a batch without making its samples.

Arrays, DataFrames, traced code and `@vectorized` classes all become one. The word is for the code
alone: to a user, a table is a DataFrame or the like, and a message says "read by the batch".

A table makes the very batch that the default collate would make of its samples, usually with one
numpy `take` for each column. It has one way to decline, which is to raise `NotATable`. When that
happens as it is made, the dataset is read by sample. When it happens for one batch, that batch is
read by sample, and `explain()` counts it.

So a table turns a bad index, and any error in the user's code or data, into `NotATable`: reading by
sample then raises torch's own error and names the sample, or replaces it under `max_errors`. Any
other error is a fault of the table's, and reaches the user.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.base.stored import stored_as
from seqloader.batches.collate import collate_into, follows_stock_rules, has_own_rule, regroup
from seqloader.batches.containers import children
from seqloader.batches.memory import (
    HEAPS,
    HELD_HEAP,
    NUMPY_DTYPES,
    STAY_IN_NUMPY,
    TORCH_DTYPES,
    Memory,
    held_tensor,
    integers_like,
    is_dense,
    native,
)
from seqloader.batches.packed import USE_CACHE
from seqloader.orders.order import from_start
from seqloader.reading.composites import RowView
from seqloader.reading.mapped_files import Adviser, is_mapped

Rows = NDArray[np.intp]
Arrange = Callable[[Sequence[Any]], Any]  # makes a container of its children
Drawn = NDArray[np.int64] | None  # for each row, an integer below each of a table's `ranges`
OBJECTS = np.dtype(object)  # the dtype of a column of strings or other objects, which get collated
# `torch.rand(1)` is an integer in this range, divided by it.
RAND_RANGE = 1 << 24
OUT_OF_RANGE = "an index is out of range"
NOT_INTEGERS = "the indices are not all integers of one type"


@dataclass(frozen=True)
class Column:
    """What one leaf of every sample looks like."""

    row_type: type
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    view_dtype: torch.dtype | None = None  # a dtype that numpy lacks, read as integers of its size


class Listed(Column):
    """A leaf whose batch is a list of the rows' objects, such as text of which some is None."""


class Lists(Column):
    """A leaf whose rows are arrays that may differ in length."""


# The shape of a sample: a Column, or a container of layouts.
Layout = Any


class NotATable(Exception):
    """A dataset, or one batch of it, has to be read by sample. The message is for `explain()`."""

    @classmethod
    def after(cls, culprit: str, error: Exception) -> "NotATable":
        """The refusal of a batch for which the user's code or data has raised an error."""
        return cls(f"{culprit} raised {type(error).__name__}")


@stored_as("WrongBatchError")
class WrongBatchError(ValueError):
    """A dataset that is marked `@vectorized` gave a batch that differs from its samples."""


class Table(ABC):
    """A dataset as columns of one length, which are read many rows at a time."""

    layout: Layout
    length: int
    is_cheap: bool  # whether a batch takes less time to make than to send from a worker
    ranges: tuple[int, ...] = ()  # of the random integers that each row needs, in torch's order
    is_composable = True  # if not, it holds only where torch would call its `__getitems__`

    @abstractmethod
    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        """A new array per column. Negative rows count from the end."""

    def row_view(self) -> RowView | None:
        """What gives single rows with no copy, if it is one column that is held as an array."""
        return None

    def batch(self, rows: Rows, memory: Memory) -> Any:
        """The rows as the default collate would stack them."""
        drawn = draw_integers(len(rows), self.ranges) if self.ranges else None
        return assemble(self.layout, iter(self.read(rows, memory, drawn)), memory)

    def batch_between(self, start: int, stop: int, memory: Memory) -> Any:
        """The same for consecutive rows, of which there may be fewer than asked for."""
        return self.batch(np.arange(start, min(stop, self.length)), memory)


class ArrayTable(Table):
    """One column, which is a numpy array."""

    def __init__(self, array: NDArray[Any], column: Column, is_cheap: bool) -> None:
        self.array = array
        self.layout = column
        self.length = len(array)
        self.is_cheap = is_cheap
        # `take` would first copy the whole of any other array.
        self._can_take = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
        self._adviser = None if is_cheap else Adviser.of(array)
        self.is_simple = self._can_take and self._adviser is None

    def row_view(self) -> RowView | None:
        needs_advice = self._adviser is not None and not self._adviser.is_small
        return None if needs_advice else self.array.__getitem__

    def take(self, rows: Rows) -> NDArray[Any]:
        """What `read` comes to on the heap, if it `is_simple`. It may raise `IndexError`."""
        return self.array.take(rows, 0)

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        array = self.array
        if self._adviser is not None:
            self._adviser.expect(within(rows, self.length))
        if memory in HEAPS and self._can_take:
            try:
                return [array.take(rows, 0)]
            except IndexError:
                raise NotATable(OUT_OF_RANGE) from None
        rows = within(rows, self.length)
        out = memory.array((len(rows), *array.shape[1:]), self.layout.dtype)
        if self._can_take:
            # The default mode would check the bounds itself, but by way of a temporary.
            array.take(rows, 0, out, "clip")
        else:
            out[...] = array[rows]
        return [out]


class TensorTable(ArrayTable):
    """One column, which is a tensor. numpy reads it, as `carrier` if it lacks the dtype."""

    def __init__(self, tensor: torch.Tensor, carrier: torch.dtype | None) -> None:
        self._tensor = tensor if carrier is None else tensor.view(carrier)
        self._pointer = tensor.data_ptr()
        # Unlike `.numpy()`, this leaves the user's tensor resizable.
        array = np.from_dlpack(self._tensor)
        view_dtype = None if carrier is None else tensor.dtype
        column = Column(torch.Tensor, array.shape[1:], array.dtype, view_dtype)
        super().__init__(array, column, is_cheap=True)

    def take(self, rows: Rows) -> NDArray[Any]:
        if self._tensor.data_ptr() != self._pointer:
            self._follow()
        return self.array.take(rows, 0)

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        if self._tensor.data_ptr() != self._pointer:
            self._follow()
        return super().read(rows, memory)

    def row_view(self) -> RowView | None:
        return self._row

    def _row(self, row: int) -> Any:
        if self._tensor.data_ptr() != self._pointer:
            self._follow()
        return self.array[row]

    def _follow(self) -> None:
        # `share_memory_()` moves a tensor and frees the memory that our array points to.
        self._pointer = self._tensor.data_ptr()
        self.array = np.from_dlpack(self._tensor)


class FetchedTable(Table):
    """One column, whose rows a function fetches."""

    def __init__(
        self, fetch: Callable[[Rows], Any], column: Column, length: int, is_cheap: bool
    ) -> None:
        self._fetch = fetch
        self.layout = column
        self.length = length
        self.is_cheap = is_cheap

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        out = memory.array((len(rows), *self.layout.row_shape), self.layout.dtype)
        out[...] = self._fetch(within(rows, self.length))
        return [out]


class ZippedTable(Table):
    """Tables of one length, side by side."""

    def __init__(self, tables: Sequence[Table], arrange: Arrange) -> None:
        self._tables = tables
        self.layout = arrange([table.layout for table in tables])
        self.length = tables[0].length
        self.is_cheap = all(table.is_cheap for table in tables)
        self.ranges = max((table.ranges for table in tables), key=len)
        self._is_flat = not self.ranges and is_flat(self.layout)
        simple = [
            table.take for table in tables if isinstance(table, ArrayTable) and table.is_simple
        ]
        self._takes = simple if len(simple) == len(tables) else []

    def batch(self, rows: Rows, memory: Memory) -> Any:
        if not self._is_flat:
            return super().batch(rows, memory)
        tensors, to_tensor = [], held_tensor if memory is HELD_HEAP else torch.from_numpy
        if self._takes and memory in HEAPS:  # each call shows on small batches
            try:
                for take in self._takes:
                    tensors.append(to_tensor(take(rows)))
            except IndexError:
                raise NotATable(OUT_OF_RANGE) from None
        else:
            tensors = [to_tensor(table.read(rows, memory)[0]) for table in self._tables]
        if type(self.layout) is tuple:
            return tensors
        return dict(zip(self.layout, tensors, strict=True))

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        columns = []
        for table in self._tables:
            columns += table.read(rows, memory, drawn)
        return columns


def check_collates(layout: Layout) -> None:
    """Raise `NotATable` unless the default collate would simply stack samples of this layout."""
    types = {p.row_type if isinstance(p, Column) else type(p) for p in walk_layout(layout)}
    if holds_pictures(layout):
        raise NotATable("its samples hold PIL images, which cannot be stacked")
    if any(issubclass(cls, np.ndarray) for cls in types):
        types.add(torch.Tensor)
    if not follows_stock_rules(types):
        raise NotATable("another collate is registered for its types, or a default device is set")


def holds_pictures(layout: Layout) -> bool:
    columns = (part for part in walk_layout(layout) if isinstance(part, Column))
    return any(column.row_type.__module__.startswith("PIL.") for column in columns)


def as_rows(keys: Any, key_type: type | None = None) -> Rows | None:
    """Keys as row numbers, or None if there are none or they are not all integers of `key_type`."""
    if key_type is not None and set(map(type, keys)) != {key_type}:
        return None
    if type(keys) is range:
        keys = np.arange(keys.start, keys.stop, keys.step)
    elif type(keys) is not list and isinstance(keys, torch.Tensor) and keys.dtype is torch.uint8:
        return None  # torch reads these as masks
    try:
        rows = np.asarray(keys)
    except (TypeError, ValueError, RuntimeError):
        return None
    if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu":
        return None
    return rows.astype(np.intp, copy=False)


def within(rows: Rows, length: int) -> Rows:
    """The rows counted from the start. It refuses the batch if one is out of range."""
    try:
        return from_start(rows, length)
    except IndexError:
        raise NotATable(OUT_OF_RANGE) from None


def array_table(array: NDArray[Any]) -> Table | None:
    """An array's rows as a table, or None if they are not numbers or text."""
    if array.ndim == 0:
        return None
    if names := array.dtype.names:
        fields = [table for name in names if (table := array_table(array[name]))]
        is_whole = len(fields) == len(names) and not has_own_rule(np.void)
        return ZippedTable(fields, arrangement(names)) if is_whole else None
    dtype, is_cheap = native(array.dtype), not is_mapped(array)
    row_type = type(array) if array.ndim > 1 else dtype.type
    if row_type in (np.str_, np.bytes_):
        column = Column(row_type, (), OBJECTS)
        return FetchedTable(lambda rows: list(array[rows]), column, len(array), is_cheap)
    if dtype.hasobject or not (dtype in TORCH_DTYPES or dtype.kind in STAY_IN_NUMPY):
        return None
    return ArrayTable(np.asarray(array), Column(row_type, array.shape[1:], dtype), is_cheap)


def tensor_table(tensor: torch.Tensor) -> Table | None:
    """A tensor's rows as a table, or None if numpy cannot read them as they are."""
    if not is_dense(tensor) or tensor.ndim == 0 or not tensor.numel():
        return None
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        return None
    known = tensor.dtype in NUMPY_DTYPES
    return TensorTable(tensor, None if known else integers_like(tensor.dtype))


def arrangement(names: Sequence[Any] | None, mapping: type = dict) -> Arrange:
    """What makes a mapping with these names, or without them a tuple."""
    return tuple if names is None else partial(_named, mapping, names)


def is_flat(layout: Layout) -> bool:
    """Whether a sample is a plain tuple or dict of arrays that both numpy and torch can hold."""
    if type(layout) is dict and USE_CACHE in layout:
        return False  # packed rows, whose batch gains fields
    return type(layout) in (tuple, dict) and all(
        isinstance(part, Column) and part.dtype in TORCH_DTYPES and part.view_dtype is None
        for part in (layout if type(layout) is tuple else layout.values())
    )


def walk_layout(layout: Layout) -> Iterator[Layout]:
    """A layout and everything in it, with the columns in the order in which they are read."""
    yield layout
    if not isinstance(layout, Column):
        for part in (children(layout) or {}).values():
            yield from walk_layout(part)


def assemble(layout: Layout, arrays: Iterator[Any], memory: Memory, group: type = list) -> Any:
    """A batch of the columns' arrays. As in torch, objects under a sequence come as a tuple."""
    if isinstance(layout, Column):
        if layout.dtype is OBJECTS:
            values = group(next(arrays))
            if type(layout) is Listed:
                return values
            try:
                return collate_into(values, memory)
            except Exception as error:
                raise NotATable.after("collating a column", error) from error
        if layout.dtype.kind in STAY_IN_NUMPY:
            return next(arrays)
        tensor = (held_tensor if memory is HELD_HEAP else torch.from_numpy)(next(arrays))
        return tensor if layout.view_dtype is None else tensor.view(layout.view_dtype)
    if type(layout) is tuple:
        return [assemble(part, arrays, memory, tuple) for part in layout]
    if type(layout) is dict:
        return regroup(layout, {k: assemble(part, arrays, memory) for k, part in layout.items()})
    group, parts = tuple if isinstance(layout, Sequence) else list, children(layout) or {}
    return regroup(layout, {k: assemble(part, arrays, memory, group) for k, part in parts.items()})


@stored_as("make_mapping")
def _named(mapping: type, names: Sequence[Any], values: Sequence[Any]) -> Any:
    return mapping(zip(names, values, strict=True))


def draw_integers(count: int, ranges: tuple[int, ...]) -> NDArray[np.int64]:
    """For each of `count` samples, what `torch.randint(n, ())` would give for each n in `ranges`.

    So a whole batch draws in one call, and in torch's order. For an n under 2²⁸, `randint` takes
    one 32-bit word from the generator, modulo n. A draw of 64 bits takes two, the high one first.
    """
    total = count * len(ranges)
    words = np.empty(total, np.int64)
    if total > 1:
        pairs = torch.empty(total // 2, dtype=torch.int64).random_(-(1 << 63), None).numpy()
        words[0 : total - 1 : 2], words[1::2] = pairs >> 32, pairs
    if total % 2:
        words[-1] = torch.randint(ranges[-1], ()).item()
    return (words & 0xFFFFFFFF).reshape(count, len(ranges)) % ranges
