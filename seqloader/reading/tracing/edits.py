"""Edits in place, which are traced only on an array that the traced code has made itself.

The edit is recorded as an operation that makes a new value, and the stand-in moves on to that. Any
other view of the same memory would have changed too, so using one afterwards ends the trace.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from seqloader.batches.memory import is_dense
from seqloader.reading.mapped_files import ARRAYS
from seqloader.reading.tracing.arithmetic import chosen, compute, operand
from seqloader.reading.tracing.arrays import (
    BLOCKS,
    constant,
    example_of,
    methods,
    rows_like,
    settled,
    to_numpy,
)
from seqloader.reading.tracing.conversions import converted
from seqloader.reading.tracing.graph import Array
from seqloader.reading.tracing.indexing import positions
from seqloader.reading.tracing.stacking import check_range, each_row, stacked
from seqloader.reading.tracing.stand_ins import BINARY, exposed, rebind
from seqloader.reading.tracing.values import (
    PerRow,
    Stacked,
    Trace,
    Value,
    is_plain,
    operation,
    stop,
)


def _edited(
    function: Callable[..., Any], form: Callable[..., Value], target: Value, *others: object
) -> Value:
    """Record an edit. `form` gets the example as `function` leaves it, and then the arguments."""
    target, others = settled(target), settled(others)
    memory = to_numpy(target.example)
    aliases = [
        each
        for each in target.trace.values
        if each is target or (isinstance(each.example, BLOCKS) and _overlaps(each.example, memory))
    ]
    if any(each.is_borrowed for each in aliases):
        stop("changes the dataset's own data in place")
    example = target.example
    overlaps = any(n > 1 and not step for n, step in zip(memory.shape, memory.strides, strict=True))
    if overlaps or not (isinstance(example, torch.Tensor) or memory.flags.writeable):
        stop("changes an array that is read-only, or that overlaps itself")
    example = example.clone() if isinstance(example, torch.Tensor) else example.copy("K")
    function(example, *example_of(others))
    found = form(example, target, *others)
    rebind(exposed(target), found)
    for each in aliases:
        each.is_stale = True
    return found


def _overlaps(data: Any, memory: Array) -> bool:
    is_readable = isinstance(data, np.ndarray) or (is_dense(data) and not data.requires_grad)
    return is_readable and np.may_share_memory(to_numpy(data), memory)


def _augmented(name: str, trace: Trace, target: Any, other: object) -> Any:
    """`target += other` and its like."""
    function, in_place = getattr(operator, name), getattr(operator, f"i{name.rstrip('_')}")
    example = example_of(target)
    if is_plain(example) or type(example) is tuple:
        return compute(function, trace, target, other)
    if not (isinstance(target, Value) and isinstance(example, BLOCKS)):
        stop(f"changes {type(example).__name__} in place")

    def form(result: object, target: Value, other: object) -> Value:
        value = compute(function, trace, target, other)
        return converted(result, _per_row(stacked(trace, value)))

    return _edited(in_place, form, target, other)


def _per_row(value: Stacked) -> Stacked:
    return Stacked(value.trace, value.example, value.column, partial(each_row, value))


for _name in BINARY:
    operation(getattr(operator, f"i{_name.rstrip('_')}"))(partial(_augmented, _name))
for _name in ("add", "sub", "mul", "div"):
    _operator = "truediv" if _name == "div" else _name
    operation(getattr(torch.Tensor, f"{_name}_"))(partial(_augmented, _operator))


@operation(*methods("__setitem__", *ARRAYS, torch.Tensor))
def _assign(trace: Trace, target: Value, key: object, value: object) -> None:
    _edited(operator.setitem, _assigned, target, key, value)


def _assigned(result: object, target: Value, key: Any, value: object) -> Stacked:
    trace, whole = target.trace, _per_row(stacked(target.trace, target))
    if whole.column.view_dtype:
        stop(f"assigns to numbers of dtype {whole.column.view_dtype}")
    if isinstance(key, Value) and stacked(trace, key).dtype == np.bool_:
        if stacked(trace, key).shape != whole.shape or np.ndim(example_of(value)):
            stop("assigns through a mask of another shape, or assigns several values through one")
        return chosen(result, key, value, whole)
    parts, shape, rows = key if type(key) is tuple else (key,), whole.shape, []
    if parts and isinstance(parts[0], PerRow) and not stacked(trace, parts[0]).shape:
        parts, shape, rows = parts[1:], shape[1:], [trace.places, positions(trace, parts[0])]
    constant(parts)
    if not all(each is None or each is ... or type(each) in (int, slice) for each in parts):
        stop("assigns through a list or a mask")
    if rows and not all(type(each) is slice for each in parts):
        stop("assigns through a sample's index and another")
    place = replace(whole.column, row_shape=np.broadcast_to(0, shape)[parts].shape)

    def assign(array: Array, new: Array, *indices: Array) -> Array:
        array = array.copy()
        array[(*(indices or [slice(None)]), *parts)] = new
        return array

    node = trace.graph.add(assign, whole.node, operand(trace, place, value), *rows)
    return rows_like(trace, result, node)


@operation(torch.Tensor.scatter_)
def _scatter(trace: Trace, target: Value, dim: object, index: Any, value: object) -> Value:
    """One number into a vector, which is how torch's tutorial makes a one-hot label."""

    def form(result: torch.Tensor, target: Value, index: Any, value: object) -> Stacked:
        if result.ndim != 1 or index.example.numel() != 1 or not is_plain(value):
            stop("scatters more than one number")
        label = _per_row(converted(int(index.example), index))
        trace.graph.once(check_range, label.node, 0, len(result) - 1)
        return _assigned(result, target, label, value)

    constant(dim)
    return _edited(
        lambda tensor, *others: tensor.scatter_(dim, *others), form, target, index, value
    )
