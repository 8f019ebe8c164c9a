"""Indexing arrays and tensors: by a sample's integers, by windows, and by constants.

Nothing is copied until it has to be. `video[i][::8, :, :, 0]` is recorded as a view of the whole
array and the index to take from it, so a batch reads only the numbers that its samples keep.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from operator import getitem, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from seqloader.reading.mapped_files import ARRAYS, Adviser
from seqloader.reading.tables import OUT_OF_RANGE, Column, NotATable, within
from seqloader.reading.tracing.arithmetic import Affine
from seqloader.reading.tracing.arrays import (
    batched,
    column_for,
    example_of,
    is_per_row,
    methods,
    rows_like,
    to_numpy,
)
from seqloader.reading.tracing.containers import by_row, items_from
from seqloader.reading.tracing.graph import Array, Node, filled
from seqloader.reading.tracing.stacking import cast, stacked
from seqloader.reading.tracing.values import Items, Shared, Stacked, Trace, Value, is_plain, stop

_POSITIONS = Column(np.intp, (), np.dtype(np.intp))
_LARGE_ROW = 1 << 14  # bytes, from which a copy for each row costs less than one more pass
SMALL_ITEM = 512  # bytes of an array in a list, up to which stacking it whole costs nothing
_ALL = slice(None)
_NOT_NUMBERS = "OUST"  # the kinds of objects and of text


class Picked(Stacked):
    """Row i is `source[indices[0][i], indices[1][i], ...]`."""

    def __init__(
        self, trace: Trace, example: object, column: Column, source: Node, indices: list[Node]
    ) -> None:
        super().__init__(trace, example, column, self._gather)
        self.source = source
        self.indices = indices
        self.is_passed_on = False  # to another, which checks the same indices
        trace.at_end.append(self._check_if_unread)

    def like(self, example: object, column: Column) -> Stacked:
        if self._node is not None:
            return super().like(example, column)
        self.is_passed_on = True
        return Picked(self.trace, example, column, self.source, self.indices)

    def has_contiguous_rows(self) -> bool:
        """Whether reshaping the source's rows is sure to copy nothing."""
        array = self.source.constant if self.source.is_constant else np.empty(0)
        return bool(array.size and array[(0,) * len(self.indices) + (...,)].flags.c_contiguous)

    def _gather(self) -> Node:
        graph, source, indices = self.trace.graph, self.source, self.indices
        if source.is_constant and (adviser := Adviser.of(array := source.constant)):
            graph.add(lambda rows: adviser.expect(within(rows, len(array))), indices[0])
        kernel: Callable[..., Array] = _take if len(indices) == 1 else _pick
        return graph.fill(kernel, source, *indices, column=self.column)

    def _check_if_unread(self) -> None:
        if self._node is None and not self.is_passed_on:
            self.trace.graph.add(_check_bounds, self.source, *self.indices)


def _take(source: Array, rows: Array, out: Array | None) -> Array:
    flags = source.flags
    can_take = flags.c_contiguous and flags.aligned  # `take` would copy all of any other first
    if out is None:
        try:
            return source.take(rows, 0) if can_take else source[rows]
        except IndexError:
            raise NotATable(OUT_OF_RANGE) from None
    if not can_take:
        return _pick(source, rows, out)
    # The default mode would check the bounds itself, but by way of a temporary.
    return source.take(within(rows, len(source)), 0, out, "clip")


def _pick(source: Array, *arguments: Any) -> Array:
    indices, out = arguments[:-1], arguments[-1]
    try:
        if out is None or out.nbytes < _LARGE_ROW * len(out):
            return filled(out, source[indices])
        for place, key in enumerate(zip(*(each.tolist() for each in indices), strict=True)):
            out[place] = source[key]
    except IndexError:
        raise NotATable(OUT_OF_RANGE) from None
    return out  # type: ignore[no-any-return]


def _check_bounds(source: Array, *indices: Array) -> None:
    for rows, length in zip(indices, source.shape, strict=False):
        within(rows, length)


def view_of(result: object, value: Stacked, view: Callable[[Array], Array]) -> Stacked:
    """`view` of each row. It must work on the last axes of an array, whatever comes before."""
    trace = value.trace
    if not isinstance(value, Picked):
        return rows_like(trace, result, trace.graph.add(view, value.node))
    value.is_passed_on = True
    source = trace.graph.view(view, value.source)
    return Picked(trace, result, column_for(result), source, value.indices)


def positions(trace: Trace, key: object) -> Node:
    """Some integers as an array that numpy can index with."""
    found = stacked(trace, key)
    is_mask = isinstance(found.example, torch.Tensor) and found.dtype == np.uint8
    if found.dtype.kind not in "iu" or is_mask or found.column.view_dtype:
        stop("indexes by a mask")
    return cast(found, _POSITIONS, by_value=True)


class Window(NamedTuple):
    """A slice of one length, which for each row starts at `scale * base + offset`."""

    base: Node  # which is never negative
    scale: int
    offset: int
    length: int
    step: int


def window(trace: Trace, key: slice) -> Window:
    start, end = (0 if key.start is None else key.start), key.stop
    if end is None or not is_per_row(start) or isinstance(key.step, Value) or (key.step or 1) < 0:
        stop("takes a slice that runs backwards, or whose length depends on the sample")
    length = int(example_of(end)) - int(example_of(start))
    if length < 1:
        stop("takes an empty slice")
    if Affine.distance(start, end) != length:
        ends = positions(trace, start), positions(trace, end)
        trace.graph.add(partial(_check_length, length), *ends)
    base, scale, offset = Affine.terms_of(start) or (None, 0, 0)
    if base is None or scale < 1 or offset < 0:
        base, scale, offset = positions(trace, start), 1, 0
    return Window(trace.graph.once(_not_negative, base), scale, offset, length, key.step or 1)


def _check_length(length: int, starts: Array, ends: Array) -> None:
    if np.count_nonzero(ends - starts != length):
        raise NotATable("a slice has another length")


def _not_negative(starts: Array) -> Array:
    if starts.item(starts.argmin()) < 0:
        raise NotATable("a slice starts before the beginning")
    return starts


def _windows(first: int, axis: int, window: Window, array: Array) -> Array:
    """A view with a new axis at `first`, along which a window moves over `axis`."""
    shape, strides = list(array.shape), list(array.strides)
    count, stride = max(0, shape[axis] - window.length + 1), strides[axis]
    shape[axis], strides[axis] = len(range(0, window.length, window.step)), stride * window.step
    shape.insert(first, count)
    strides.insert(first, stride)
    starts = (*[_ALL] * first, slice(window.offset, None, window.scale))
    return as_strided(array, shape, strides, writeable=False)[starts]


@batched(*methods("__getitem__", *ARRAYS, torch.Tensor, np.void, np.generic))
def _index(result: Any, data: Any, key: Any, /) -> Any:
    if not isinstance(data, Value):
        stop("indexes a constant by the sample")
    trace, graph = data.trace, data.trace.graph
    if isinstance(data, Items) and _is_better_by_row(data, key):
        return indexed_by_row(data, key if type(key) is tuple else (key,))
    source, indices = _source_of(data)
    if type(key) is str:  # a field of a structured array
        is_item = data.example.dtype[key].kind in _NOT_NUMBERS and not data.example.ndim
        return _picked(trace, result, graph.view(itemgetter(key), source), indices, is_item)
    parts = _parts_of(key, data.example.ndim)
    arrays = [place for place, part in enumerate(parts) if _is_array(part)]
    basic = [_ALL if is_per_row(part) or _is_array(part) else _constant(part) for part in parts]
    if any(part != _ALL for part in basic):
        prefix = (_ALL,) * len(indices)
        source = graph.view(lambda array: array[(*prefix, *basic, ...)], source)
    kept = [part for part, own in zip(parts, basic, strict=True) if type(own) is not int]
    for axis, part in reversed(list(enumerate(kept))):  # so that those to come stay where they are
        first = len(indices)
        if type(part) is slice and is_per_row(part):
            found = window(trace, part)
            source = graph.view(partial(_windows, first, first + axis, found), source)
            indices = [*indices, found.base]
        elif is_per_row(part) and not _is_array(part):
            if axis:
                source = graph.view(
                    partial(np.moveaxis, source=first + axis, destination=first), source
                )
            indices = [*indices, positions(trace, part)]
    if not arrays:
        is_one = len(parts) == data.example.ndim and all(map(_is_integer, parts))
        is_item = is_one and column_for(data.example).dtype.kind in _NOT_NUMBERS
        return _picked(trace, result, source, indices, is_item)
    integers = [place for place, part in enumerate(parts) if _is_integer(part)]
    is_apart = integers[-1] - integers[0] >= len(integers)  # then numpy puts its axes first
    if len(arrays) > 1 or (is_apart and not isinstance(result, torch.Tensor)):
        stop("indexes by several arrays")
    axis = sum(part is None or type(part) is slice for part in parts[: arrays[0]])
    return _by_array(trace, result, source, indices, axis, parts[arrays[0]])


def _is_better_by_row(item: Items, key: object) -> bool:
    """Whether to index each array of a list, and not first to copy them whole into one."""
    is_large = item.as_array is None and item.example.nbytes > SMALL_ITEM
    parts = key if type(key) is tuple else (key,)
    return is_large and all(map(is_plain, example_of(_bounds_in(parts))))


def _bounds_in(parts: Sequence[Any]) -> list[Any]:
    each = ([p.start, p.stop, p.step] if type(p) is slice else [p] for p in parts)
    return list(chain.from_iterable(each))


def indexed_by_row(data: Value, parts: Sequence[Any]) -> Any:
    """`data[parts]` by one call for each sample, for a key of integers and slices."""
    bounds, is_slice = _bounds_in(parts), [type(part) is slice for part in parts]
    if not all(map(is_plain, example_of(bounds))):
        stop(f"indexes {type(data.example).__name__} by an array, a list or a tensor")
    if not is_per_row([data, *bounds]):
        stop(f"reads the same part of {type(data.example).__name__} for every sample")

    def read(array: Any, *given: object) -> Any:
        unused = iter(given)
        return array[tuple([slice(*islice(unused, 3)) if it else next(unused) for it in is_slice])]

    if not is_per_row(bounds):
        return by_row(data.trace, itemgetter(tuple(parts)), data)
    if len(parts) == 1:  # the usual keys, with less work for each sample
        one = (lambda array, *ends: array[slice(*ends)]) if is_slice[0] else getitem
        return by_row(data.trace, one, data, *bounds)
    return by_row(data.trace, read, data, *bounds)


def _source_of(data: Value) -> tuple[Node, list[Node]]:
    trace = data.trace
    if isinstance(data, Shared):
        return trace.graph.view(to_numpy, data.node), []
    if isinstance(data, Picked):
        data.is_passed_on = True
        return data.source, data.indices
    return stacked(trace, data).node, [trace.places]


def _parts_of(key: Any, ndim: int) -> list[Any]:
    """A key's parts, with `...` spelled out."""
    parts = list(key) if type(key) is tuple else [key]
    for place, part in enumerate(parts):
        if part is ...:
            used = sum(each is not None for each in parts) - 1
            return [*parts[:place], *[_ALL] * (ndim - used), *parts[place + 1 :]]
    return parts


def _is_integer(part: object) -> bool:
    """Whether it is one, or an array of them."""
    return part is not None and type(part) is not slice


def _is_array(part: object) -> bool:
    example = example_of(part)
    if type(example) is tuple:
        stop("indexes by a tuple of the sample's")
    return (
        isinstance(part, Shared)
        or type(example) in (list, range)
        or getattr(example, "ndim", 0) > 0
    )


def _constant(part: Any) -> Any:
    if type(part) is slice and not any(
        isinstance(e, Value) for e in (part.start, part.stop, part.step)
    ):
        return part
    if part is not None and (type(part) in (bool, np.bool_) or type(part) is slice):
        stop("indexes by a mask, or slices by an array")
    return part if part is None else int(part)


def _picked(trace: Trace, result: Any, source: Node, indices: list[Node], is_item: bool) -> Any:
    if is_item:
        return items_from(trace, result, lambda array, *rows: list(array[rows]), source, *indices)
    if source.is_per_row and indices == [trace.places]:
        return rows_like(trace, result, source)
    return Picked(trace, result, column_for(result), source, indices)


def _by_array(
    trace: Trace, result: object, source: Node, indices: list[Node], axis: int, key: Any
) -> Stacked:
    """Rows whose `axis` is indexed by an array of integers."""
    if type(key) in (list, range):
        if is_per_row(key) or np.ndim(key) != 1:
            stop("indexes by a list that is nested, or that holds a sample's values")
        key = np.array(key)
    count, first = len(stacked(trace, key).shape), len(indices)

    def gather(array: Array, chosen: Array, *rows: Array) -> Array:
        spread = [each.reshape(-1, *[1] * count) for each in rows]
        found: Array = np.moveaxis(array, first + axis, first)[(*spread, chosen)]
        return np.moveaxis(found, range(1, 1 + count), range(1 + axis, 1 + axis + count))

    return rows_like(
        trace, result, trace.graph.add(gather, source, positions(trace, key), *indices)
    )
