"""The table that reads windows of many series, with one gather for each column."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqloader.batches.memory import HEAP, HEAPS, Memory, native
from seqloader.orders.order import Integers
from seqloader.reading.mapped_files import is_mapped
from seqloader.reading.tables import OBJECTS, Column, Drawn, Rows, Table, within
from seqloader.series.steps import Array, Names, Steps

_MOST_BYTES_JOINED = 1 << 28  # of a list of arrays. More are read where they lie
Gather = Callable[[Integers, Integers], Array]  # windows, by their first steps and their series


class WindowTable(Table):
    """Windows that start every `stride` steps, in runs that each lie within one series.

    `known` are the columns of the past, and `ahead` those of the future. For arrays they are
    numbers, or None for all.
    """

    def __init__(
        self,
        steps: Steps,
        lengths: tuple[int, int],
        stride: int,
        starts: Integers,
        counts: Integers,
        known: Names | None,
        ahead: Names | None,
    ) -> None:
        self._steps, self._past, self._stride = steps, lengths[0], stride
        self._known, self._ahead = known, ahead
        self._ends, self._owners = counts.cumsum(), steps.owners(starts)
        self._shifts = starts - (self._ends - counts) * stride
        self._gathers = {name: _gather(steps, name, sum(lengths)) for name in steps.columns}
        self.length = int(self._ends[-1])
        self.is_cheap = not any(is_mapped(p) for parts in steps.columns.values() for p in parts)
        self.layout = _each(_column_of, self._fields(np.zeros(1, np.intp)))

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[Array]:
        arrays: list[Array] = []
        fields = self._fields(within(rows, self.length))
        _each(lambda values: arrays.append(_placed(values, memory)), fields)
        return arrays

    def samples(self, rows: Rows) -> list[Any]:
        fields = _each(lambda values: _placed(values, HEAP), self._fields(rows))
        return [_each(lambda values, n=n: values[n], fields) for n in range(len(rows))]

    def _fields(self, rows: Rows) -> dict[str, Any]:
        runs = self._ends.searchsorted(rows, "right")
        starts, owners = rows * self._stride + self._shifts[runs], self._owners[runs]
        windows = {name: gather(starts, owners) for name, gather in self._gathers.items()}
        fields = {
            "id": self._steps.ids[owners],
            "past": _part(windows, slice(self._past), self._known),
            "future": _part(windows, slice(self._past, None), self._ahead),
        }
        if self._steps.static:
            fields["static"] = {name: values[owners] for name, values in self._steps.static.items()}
        return fields


def _part(windows: dict[Any, Array], steps: slice, names: Names | None) -> Any:
    if None not in windows:
        return {name: windows[name][:, steps] for name in names or ()}
    return windows[None][:, steps] if names is None else windows[None][:, steps].take(names, 2)


def _gather(steps: Steps, name: str | None, length: int) -> Gather:
    if len(parts := steps.columns[name]) > 1:
        if any(map(is_mapped, parts)) or sum(part.nbytes for part in parts) > _MOST_BYTES_JOINED:
            arrays = list(map(np.asarray, parts))

            def sliced(starts: Integers, owners: Integers) -> Array:
                pairs = zip(owners.tolist(), (starts - steps.bounds[owners]).tolist(), strict=True)
                pieces = [arrays[owner][start : start + length] for owner, start in pairs]
                return np.concatenate(pieces).reshape(len(starts), *pieces[0].shape)

            return sliced
        parts = [np.concatenate(parts)]
    values = np.asarray(parts[0])
    if (order := steps.orders.get(name)) is not None:
        rows = sliding_window_view(order, length)
        return lambda starts, _: values[rows[starts]]
    view = np.moveaxis(sliding_window_view(values, length, axis=0), -1, 1)
    return lambda starts, _: view[starts]


def _each(function: Callable[..., Any], fields: Any) -> Any:
    if type(fields) is dict:
        return {name: _each(function, part) for name, part in fields.items()}
    return function(fields)


def _column_of(values: Array) -> Column:
    if values.dtype.kind in "OS":
        return Column(type(values[0]), (), OBJECTS)
    return Column(type(values[0]), values.shape[1:], native(values.dtype))


def _placed(values: Array, memory: Memory) -> Array:
    """A copy of its own, so that the past of a batch holds none of the future's memory."""
    if memory in HEAPS or values.dtype.kind in "OS":
        return np.array(values, native(values.dtype), order="C")
    out = memory.array(values.shape, native(values.dtype))
    out[...] = values
    return out
