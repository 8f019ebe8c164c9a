"""Asking an array for its shape, and the operations that only move its numbers about."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from operator import countOf
from typing import Any

import numpy as np
import torch

from seqloader.reading.mapped_files import ARRAYS
from seqloader.reading.tables import NotATable
from seqloader.reading.tracing.arrays import (
    DATA,
    NUMPY,
    batched,
    column_for,
    constant,
    filling,
    methods,
    rows_like,
    settled,
    to_numpy,
    values_in,
)
from seqloader.reading.tracing.containers import by_row
from seqloader.reading.tracing.graph import Array, filled
from seqloader.reading.tracing.indexing import Picked, view_of
from seqloader.reading.tracing.stacking import cast, each_row, stacked
from seqloader.reading.tracing.stand_ins import exposed
from seqloader.reading.tracing.values import Items, Stacked, Trace, Value, operation, stop

_MAX_MOVED = 1 << 14  # numbers in a row. Moving more one by one is slower than the real function.


def ask(question: Any, trace: Trace, value: Value, /, *arguments: object, **options: object) -> Any:
    """Something about an array that is the same in every batch."""
    value = settled(value)
    constant(*arguments, *options.values())
    function = question if callable(question) else question.__get__
    if isinstance(value, Items) and value.as_array is None:
        if getattr(question, "__name__", "") == "__len__":  # lists often hold ragged arrays
            length = by_row(trace, len, value)
            length.is_testable = True
            return length
        _check_alike(value, lambda item: function(item, *arguments, **options))
    return function(value.example, *arguments, **options)


def _check_alike(items: Items, question: Callable[[Any], object]) -> None:
    expected = question(items.example)

    def check(found: list[object]) -> None:
        if countOf(map(question, found), expected) < len(found):
            raise NotATable("an array has another shape or dtype")

    items.trace.graph.add(check, items.node)


for _question in methods("shape ndim dtype size dim numel device is_cuda __len__", *DATA):
    operation(_question)(partial(ask, _question))


@operation(*methods("__iter__", *ARRAYS, torch.Tensor))
def _iterate(trace: Trace, value: Value) -> Iterator[object]:
    stand_in = exposed(value)
    return (stand_in[number] for number in range(len(stand_in)))


def reshaped(result: object, source: Stacked) -> Stacked:
    """The numbers of `source` in their order, with the type and the shape of `result`."""
    column = column_for(result)
    if (column.dtype, column.view_dtype) != (source.dtype, source.column.view_dtype):
        stop("views an array as another dtype")
    shape, before = column.row_shape, len(source.shape)
    if shape == source.shape:
        return source.like(result, column)

    def reshape(array: Array) -> Array:
        return array.reshape(*array.shape[: array.ndim - before], *shape)

    if isinstance(source, Picked) and source.has_contiguous_rows():
        return view_of(result, source, reshape)
    return rows_like(source.trace, result, source.trace.graph.add(reshape, source.node))


@batched(*methods("reshape squeeze", *DATA), np.reshape, torch.reshape, np.squeeze, torch.squeeze)
@batched(*methods("view flatten ravel unsqueeze", torch.Tensor), torch.flatten, torch.unsqueeze)
@batched(np.expand_dims)
def _reshape(
    result: object, data: Value, /, *how: object, axis: object = None, dim: object = None
) -> Stacked:
    constant(how, axis, dim)
    if any(isinstance(each, str) for each in how):
        stop("reshapes in another order")
    return reshaped(result, stacked(data.trace, data))


@batched(*methods("flatten ravel", *NUMPY), np.ravel, np.atleast_1d, np.atleast_2d)
def _flatten(result: object, data: Value, /) -> Stacked:
    return _reshape(result, data)


def _transposed(function: Any, result: object, data: Value, /, *how: Any, **named: Any) -> Stacked:
    constant(how, *named.values())
    source = stacked(data.trace, data)
    # On an array whose axes all differ in length, the result's shape shows where each has gone.
    lengths = tuple(range(2, 2 + len(source.shape)))
    is_tensor = isinstance(data.example, torch.Tensor)
    probe = torch.zeros(()).expand(lengths) if is_tensor else np.broadcast_to(0, lengths)
    axes = [lengths.index(each) - len(lengths) for each in function(probe, *how, **named).shape]
    return view_of(result, source, lambda a: a.transpose(*range(a.ndim - len(axes)), *axes))


def _moved(function: Any, result: Any, data: Value, /, *how: object, **named: object) -> Stacked:
    constant(how, *named.values())
    source, shape = stacked(data.trace, data), column_for(result).row_shape
    if max(prod(shape), size := prod(source.shape)) > _MAX_MOVED:
        stop(f"applies {function.__name__} to more than {_MAX_MOVED:,} numbers")
    # Applied to the places of the numbers, the function shows where each comes from.
    library: Any = torch if isinstance(data.example, torch.Tensor) else np
    places = np.asarray(function(library.arange(size).reshape(source.shape), *how, **named)).copy()

    def move(array: Array, out: Array | None) -> Array:
        return array.reshape(len(array), size).take(places, 1, out, "clip")

    return filling(data.trace, result, move, source.node)


def _register(form: Callable[..., Any], *functions: Any) -> None:
    for each in functions:
        batched(each)(partial(form, each if callable(each) else each.__get__))


_register(
    _transposed,
    *methods("transpose swapaxes T", *ARRAYS, torch.Tensor),
    *methods("permute t movedim moveaxis", torch.Tensor),
    *(np.transpose, np.swapaxes, np.moveaxis, np.rollaxis),
    *(torch.transpose, torch.permute, torch.movedim, torch.t),
)
_register(
    _moved,
    *methods("flip roll repeat expand tile repeat_interleave", torch.Tensor),
    *(np.flip, np.fliplr, np.flipud, np.roll, np.rot90, np.tile, np.repeat, np.ndarray.repeat),
    *(torch.flip, torch.roll, torch.rot90, torch.tile),
)


def joined(result: object, parts: Sequence[Stacked], axis: int, is_new_axis: bool) -> Stacked:
    """Some values along an axis of `result`, each cast to its dtype."""
    trace, column = parts[0].trace, column_for(result)
    axis, nodes = 1 + axis % len(column.row_shape), []
    for part in parts:
        if len(part.shape) + is_new_axis != len(column.row_shape):
            stop("joins arrays that differ in their number of axes")
        by_value = not isinstance(part.example, np.ndarray | torch.Tensor) or not part.shape
        nodes.append(each_row(part, cast(part, column, by_value)))
    join: Callable[..., Array] = np.stack if is_new_axis else np.concatenate
    return filling(trace, result, lambda *arrays: join(arrays[:-1], axis, arrays[-1]), *nodes)


def _parts(given: Any) -> list[Stacked]:
    if type(given) not in (list, tuple):
        stop("joins the rows of a sample's own value")
    trace = next(values_in(given)).trace
    return [stacked(trace, np.array(each) if _is_literal(each) else each) for each in given]


def _is_literal(part: object) -> bool:
    if type(part) in (list, tuple) and any(values_in(part)):
        stop("joins a list of a sample's values; make that an array first")
    return type(part) in (list, tuple)


@batched(np.concatenate, torch.cat, torch.concat, torch.concatenate)
def _concatenate(result: object, parts: object, /, axis: int = 0, *, dim: int = 0) -> Stacked:
    constant(axis, dim)
    if axis is None:
        stop("joins arrays after flattening them")
    return joined(result, _parts(parts), axis or dim, is_new_axis=False)


@batched(np.stack, torch.stack)
def _stack(result: object, parts: object, /, axis: int = 0, *, dim: int = 0) -> Stacked:
    constant(axis, dim)
    return joined(result, _parts(parts), axis or dim, is_new_axis=True)


@batched(np.hstack, torch.hstack)
def _hstack(result: Any, parts: object, /) -> Stacked:
    return _concatenate(result, parts, min(1, result.ndim - 1))


def _join_as(function: Any, result: Any, parts: Any, /) -> Stacked:
    """`vstack` and its kin, which give each part more axes and then join them along one."""
    shaped = []
    for part in _parts(parts):
        example = to_numpy(part.example)
        shaped.append(reshaped(function([example]), part.like(example, column_for(example))))
    return joined(result, shaped, _AXES[function], is_new_axis=False)


_AXES = {np.vstack: 0, np.column_stack: 1, np.dstack: 2}
for _function in _AXES:
    batched(_function)(partial(_join_as, _function))


def _pieces(function: Any, trace: Trace, data: Value, /, *how: object, **named: object) -> Any:
    """`split`, `chunk` and `unbind`, as slices."""
    data, (*how, named) = settled(data), settled([*how, list(named.items())])
    constant(how, named)
    options, stand_in = dict(named), exposed(data)
    is_unbind = function.__name__ == "unbind"
    axis = options.get("dim", (*how[not is_unbind :], 0)[0]) % len(stand_in.shape)
    start, pieces = 0, []
    for piece in function(data.example, *how, **options):
        end = start + (1 if is_unbind else piece.shape[axis])
        pieces.append(stand_in[(*[slice(None)] * axis, start if is_unbind else slice(start, end))])
        start = end
    return tuple(pieces)


for _function in methods("split chunk unbind", torch.Tensor, torch):
    operation(_function)(partial(_pieces, _function))


@batched(np.pad, torch.nn.functional.pad)
def _pad(result: Any, data: Value, widths: Any, /, **options: Any) -> Stacked:
    constant(widths, *options.values())
    if options.pop("mode", "constant") != "constant" or options.keys() - {
        "value",
        "constant_values",
    }:
        stop("pads with something else than a constant")
    source, is_tensor = stacked(data.trace, data), isinstance(result, torch.Tensor)
    marks: Any = torch.ones(source.shape) if is_tensor else np.ones(source.shape)
    is_data = np.asarray((torch.nn.functional.pad if is_tensor else np.pad)(marks, widths)) > 0
    if is_data.sum() != prod(source.shape) or not is_data.any():
        stop("pads by a negative width")
    first = np.unravel_index(is_data.argmax(), is_data.shape)
    place = (slice(None), *(slice(a, a + n) for a, n in zip(first, source.shape, strict=True)))
    border = to_numpy(result).copy()

    def pad(array: Array, out: Array | None) -> Array:
        out = np.empty((len(array), *border.shape), border.dtype) if out is None else out
        out[...] = border
        out[place] = array
        return out

    return filling(data.trace, result, pad, cast(source, column_for(result)))


@batched(torch.nn.functional.one_hot)
def _one_hot(result: object, labels: Value, /, num_classes: int = -1) -> Stacked:
    constant(num_classes)
    if num_classes < 0:
        stop("counts the classes in each sample")

    def encode(array: Array, out: Array | None) -> Array:
        found = torch.nn.functional.one_hot(torch.from_numpy(array.copy()), num_classes)
        return filled(out, found.numpy())

    return filling(labels.trace, result, encode, stacked(labels.trace, labels).node)
