"""The tables that read windows: of one array, of documents end to end, and of any other series."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from seqloader.base.messages import type_name
from seqloader.batches.memory import HEAP, TORCH_DTYPES, Memory, native
from seqloader.orders.order import from_start, spans
from seqloader.reading.composites import RowView
from seqloader.reading.tables import (
    Column,
    Drawn,
    NotATable,
    Rows,
    Table,
    array_table,
    tensor_table,
)
from seqloader.text.documents import (
    DocumentReader,
    check_unmasked,
    read_documents,
    tokens_of,
    within_int64,
)

_INT64 = np.dtype(np.int64)


def column_like(values: Any, length: int) -> Column:
    """The layout of a window of such values. Integers become int64, which embeddings take."""
    column: Column | None
    if isinstance(values, torch.Tensor):
        table = tensor_table(values.new_empty((1, *values.shape[1:])))
        column = None if table is None or values.requires_grad else table.layout
    else:
        array = np.asarray(values)
        dtype = native(array.dtype)
        column = Column(np.ndarray, array.shape[1:], dtype) if dtype in TORCH_DTYPES else None
    if column is None:
        raise TypeError(
            f"windows needs numbers in CPU memory, without gradients. This {type_name(values)} "
            f"has {getattr(values, 'dtype', 'other values')}."
        )
    is_integer = column.dtype.kind in "iu" and column.view_dtype is None
    dtype = _INT64 if is_integer else column.dtype
    return replace(column, row_shape=(length, *column.row_shape), dtype=dtype)


def array_windows(array: Any, layout: Column, stride: int) -> Table:
    """The windows of an array or a tensor, as a table over a strided view of it."""
    length = layout.row_shape[0]
    if isinstance(array, torch.Tensor):
        table = tensor_table(array.unfold(0, length, stride).movedim(-1, 1))
    else:
        view = sliding_window_view(np.asarray(array), length, axis=0)[::stride]
        table = array_table(np.moveaxis(view, -1, 1))
    assert table is not None
    return table if table.layout == layout else _Widened(table, layout)


class _Widened(Table):
    """A column of integers, as int64."""

    def __init__(self, table: Table, layout: Column) -> None:
        self._table = table
        self.layout, self.length, self.is_cheap = layout, table.length, table.is_cheap

    def row_view(self) -> RowView | None:
        return self._table.row_view() if np.can_cast(self._table.layout.dtype, _INT64) else None

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        out = memory.array((len(rows), *self.layout.row_shape), self.layout.dtype)
        out[...] = within_int64(self._table.read(rows, HEAP)[0])
        return [out]


class SeriesWindows(Table):
    """The windows of any sequence, each of whose items is one step."""

    is_cheap = False

    def __init__(self, source: Any, layout: Column, stride: int, count: int) -> None:
        self._source = source
        self._stride = stride
        self.layout, self.length = layout, count

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        length, *shape = self.layout.row_shape
        out = memory.array((len(rows), length, *shape), self.layout.dtype)
        starts = from_start(rows, self.length) * self._stride
        self._fill(out.reshape(len(rows) * length, *shape), starts, length)
        return [out]

    def _fill(self, out: NDArray[Any], starts: Rows, length: int) -> None:
        wanted = spans(starts, np.full(len(starts), length))
        steps, places = np.unique(wanted, return_inverse=True)
        values = stacked(read_documents(self._source, steps.tolist()))
        out[...] = self._checked(values, f"Steps {steps[0]} to {steps[-1]}")[places]

    def _checked(self, values: Any, name: str) -> NDArray[Any]:
        """Some values as an array, if a window can hold them exactly."""
        layout = self.layout
        if isinstance(values, torch.Tensor) and values.dtype == layout.view_dtype:
            array, fits = values.view(TORCH_DTYPES[layout.dtype]).numpy(), True
        else:
            array = within_int64(np.asarray(values))
            are_integers = array.dtype.kind in "iu" and layout.dtype == _INT64
            fits = layout.view_dtype is None and (
                are_integers or np.can_cast(array.dtype, layout.dtype)
            )
        if not fits or array.shape[1:] != layout.row_shape[1:]:
            raise ValueError(
                f"{name}: values of dtype {array.dtype} and shape {array.shape[1:]} do not fit the "
                f"windows, which have {layout.view_dtype or layout.dtype} and "
                f"{layout.row_shape[1:]} like the first. Give all of them one dtype and shape."
            )
        return array


class DocumentWindows(SeriesWindows):
    """The windows of documents end to end, each followed by the separator if there is one."""

    def __init__(
        self, documents: DocumentReader, layout: Column, stride: int, count: int, separator: Any
    ) -> None:
        super().__init__(documents, layout, stride, count)
        self._separator = separator
        if separator is not None and layout.view_dtype is not None:
            value = torch.tensor(separator, dtype=layout.view_dtype)
            self._separator = value.view(TORCH_DTYPES[layout.dtype]).item()
        self.bounds = np.append(0, (documents.lengths + (separator is not None)).cumsum())

    def _fill(self, out: NDArray[Any], starts: Rows, length: int) -> None:
        firsts = self.bounds.searchsorted(starts, side="right") - 1
        counts = self.bounds.searchsorted(starts + length) - firsts
        numbers, places = spans(firsts, counts), np.arange(len(starts)).repeat(counts)
        # Where each window begins, counted from the start of each of its documents.
        shifts = starts[places] - self.bounds[numbers]
        begins = shifts.clip(0)
        sizes = np.minimum(self._source.lengths[numbers], shifts + length) - begins
        pieces = np.stack([numbers, begins, sizes, places * length + begins - shifts])[:, sizes > 0]
        if self._separator is not None:
            out[...] = self._separator
        documents = self._source.read(pieces[0])
        for number, begin, size, at in pieces.T.tolist():
            check_unmasked(documents[number], number, part := slice(begin, begin + size))
            values = tokens_of(documents[number], number)[part]
            out[at : at + size] = self._checked(values, f"Document {number}")


class Refusing(Table):
    """Windows whose source may be faulty, for a batch stage.

    The same table also reads windows by sample, which then raises the error and names the window.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self.layout, self.length, self.is_cheap = table.layout, table.length, table.is_cheap

    def row_view(self) -> RowView | None:
        return self._table.row_view()

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        try:
            return self._table.read(rows, memory)
        except Exception as error:
            raise NotATable.after("cutting the windows", error) from error


def stacked(steps: list[Any]) -> Any:
    return torch.stack(steps) if isinstance(steps[0], torch.Tensor) else np.array(steps)
