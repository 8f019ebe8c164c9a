"""Any data as one array for the batch: the items of lists stacked, and casts between dtypes.

A batch is refused wherever its samples, taken singly, might come out otherwise. That is so if an
item has another type, dtype or layout, and if a number does not fit the dtype that it is cast to.
"""

import operator
import struct
from dataclasses import replace
from functools import partial, singledispatch
from itertools import chain, starmap
from typing import Any

import numpy as np
import torch

from seqloader.batches.memory import join_small
from seqloader.reading.tables import Column, NotATable
from seqloader.reading.tracing.arrays import column_for, kind_of, outline, span, to_numpy
from seqloader.reading.tracing.graph import Array, Kernel, Node, filled
from seqloader.reading.tracing.values import (
    NUMPY_SCALARS,
    PYTHON_DTYPES,
    Items,
    Shared,
    Stacked,
    Trace,
    stop,
)

_EXACT = 1 << 53  # up to here, an integer is the same as a float64
_CODES = {int: "q", float: "d"}  # for `struct`, which packs three times as quickly as numpy
_HALVES = (torch.float16, torch.bfloat16)


def stacked(trace: Trace, value: object) -> Stacked:
    """Some data as an array with a row for each sample, or with one row if they all share it."""
    if isinstance(value, Stacked):
        return value
    if isinstance(value, Items):
        if value.as_array is None:
            value.as_array = _from_items(value, *stacker_for(value.example))
        return value.as_array
    example = value.example if isinstance(value, Shared) else value
    source = value.node if isinstance(value, Shared) else trace.graph.constant(value)
    node = trace.graph.view(lambda data: to_numpy(data)[None], source)
    return Stacked(trace, example, column_for(example), lambda: node)


def stacked_as_floats(items: Items) -> Stacked:
    """Lists that are to become floats, and so may mix those with integers in any way."""
    return _from_items(items, *_nested_stacker(items.example, as_floats=True))


def _from_items(items: Items, column: Column, kernel: Kernel) -> Stacked:
    node = items.trace.graph.fill(kernel, items.node, column=column)
    found = Stacked(items.trace, items.example, column, lambda: node)
    found.is_testable = items.is_testable
    return found


def each_row(value: Stacked, node: Node | None = None) -> Node:
    """A value's node, or one made from it, with its one row repeated if all samples share it."""
    if (node := node or value.node).is_per_row:
        return node
    graph = value.trace.graph
    return graph.add(lambda one, rows: one.repeat(len(rows), 0), node, graph.rows)


@singledispatch
def stacker_for(example: Any) -> tuple[Column, Kernel]:
    """The column for items of the example's type, and the kernel that stacks a list of them."""
    cls = type(example)
    if not (cls in PYTHON_DTYPES or cls in NUMPY_SCALARS):
        stop(f"computes with {kind_of(example)}")
    column = column_for(example)
    return column, partial(_stack_numbers, _CODES.get(cls), column.dtype)


def _stack_numbers(
    code: str | None, dtype: np.dtype[Any], items: list[Any], out: Array | None
) -> Array:
    if code is None:
        return filled(out, np.array(items, dtype))
    out = np.empty(len(items), dtype) if out is None else out
    struct.pack_into(f"{len(items)}{code}", out.data, 0, *items)
    return out


@stacker_for.register(np.ndarray)
def _array_stacker(example: Array) -> tuple[Column, Kernel]:
    describe = operator.attrgetter("shape", "strides", "dtype")
    if outline(example) is None:
        stop(f"computes with {kind_of(example)}")

    def stack(arrays: list[Array], out: Array | None) -> Array:
        if operator.countOf(map(describe, arrays), describe(example)) < len(arrays):
            raise NotATable("an array has another shape, dtype or layout")
        joined = join_small(arrays)
        return np.stack(arrays, out=out) if joined is None else filled(out, joined)

    return column_for(example), stack


@stacker_for.register(torch.Tensor)
def _tensor_stacker(example: torch.Tensor) -> tuple[Column, Kernel]:
    describe, column = operator.attrgetter("shape", "dtype", "requires_grad"), column_for(example)
    if outline(example) is None:
        stop(f"computes with {kind_of(example)}")

    def stack(tensors: list[torch.Tensor], out: Array | None) -> Array:
        for each in (describe, torch.Tensor.stride):
            if operator.countOf(map(each, tensors), each(example)) < len(tensors):
                raise NotATable("a tensor has another shape, dtype or layout")
        out = np.empty((len(tensors), *column.row_shape), column.dtype) if out is None else out
        torch.stack(tensors, out=torch.from_numpy(out).view(example.dtype))
        return out

    return column, stack


@stacker_for.register(list)
@stacker_for.register(tuple)
def _nested_stacker(example: Any, as_floats: bool = False) -> tuple[Column, Kernel]:
    shape, rows = list[int](), [example]
    while type(rows[0]) in (list, tuple) and rows[0]:
        shape.append(len(rows[0]))
        rows = list(chain.from_iterable(rows))
    kinds = set(map(type, rows))
    cls = float if kinds <= {int, float} and (as_floats or float in kinds) else type(rows[0])
    if not (shape and (cls in PYTHON_DTYPES or cls in NUMPY_SCALARS)):
        stop("computes with a list that is empty, or is not one of numbers")
    column = replace(column_for(cls(0)), row_type=type(example), row_shape=tuple(shape))
    return column, partial(_stack_lists, column, cls, {int, float} if as_floats else {cls})


def _stack_lists(
    column: Column, cls: type, allowed: set[type], rows: list[Any], out: Array | None
) -> Array:
    shape = len(rows), *column.row_shape
    for depth, length in enumerate(column.row_shape):
        rows = list(chain.from_iterable(rows)) if depth else rows
        is_nested = not depth or set(map(type, rows)) <= {list, tuple}
        if not is_nested or operator.countOf(map(len, rows), length) < len(rows):
            raise NotATable("a list has another length")
    if cls in _CODES:
        # A sum has the type that numpy and torch would infer, and takes a quarter of the time of a
        # look at each number. Only among bools alone would they infer another.
        kinds = set(map(type, map(sum, rows)))
        if cls is int and bool in map(type, map(operator.itemgetter(0), rows)):
            kinds.add(bool)
    else:
        kinds = set(map(type, chain.from_iterable(rows)))
    if not kinds <= allowed:
        raise NotATable(f"a list holds numbers of another type than {cls.__name__}")
    if cls not in _CODES:
        return filled(out, np.array(rows, column.dtype).reshape(shape))
    pack = struct.Struct(f"{shape[-1]}{_CODES[cls]}").pack
    array = np.ndarray(shape, column.dtype, bytearray().join(starmap(pack, rows)))
    has_huge = cls is float and (abs(array) >= _EXACT).any()
    if has_huge and int in map(type, chain.from_iterable(rows)):
        raise NotATable("a list mixes integers with huge numbers")
    return filled(out, array)


def cast(value: Stacked, target: Column, by_value: bool = False) -> Node:
    """A value's numbers in the dtype of `target`.

    An array's integers wrap round. Those that go `by_value`, as a scalar's or a list's, must fit.
    """
    graph, source, node = value.trace.graph, value.column, value.node
    if (source.dtype, source.view_dtype) == (target.dtype, target.view_dtype):
        return node
    kinds, is_torchs = (
        source.dtype.kind + target.dtype.kind,
        issubclass(target.row_type, torch.Tensor),
    )
    if kinds[0] not in ("biuf" if is_torchs else "biufOUSMm") or (kinds[1] not in "biuf"):
        stop(f"casts {source.dtype} to {target.dtype}")
    if source.view_dtype or (is_torchs and source.dtype == np.float16):
        kinds = "f" + kinds[1]
        node = graph.add(partial(_as_float32, source.view_dtype or torch.float16), node)
    if target.view_dtype:
        kinds = kinds[0] + "f"
    if kinds[1] in "iu" and (kinds[0] == "f" or (by_value and kinds[0] in "iu")):
        limits = np.iinfo(target.dtype)  # beyond which a float's cast differs between loops
        graph.once(check_range, node, int(limits.min), int(limits.max))
    elif by_value and kinds in ("if", "uf") and source.dtype.itemsize == 8:
        graph.once(check_range, node, -_EXACT, _EXACT)
    column, kernel = replace(target, row_shape=source.row_shape), partial(_cast, target.dtype)
    if target.view_dtype or (is_torchs and target.dtype == np.float16):
        kernel = partial(_cast_by_torch, target.view_dtype or torch.float16, target.dtype)
    return graph.fill(kernel, node, column=column)


def check_range(array: Array, least: int, most: int) -> None:
    low, high = span(array)
    if not (least - 1 < low and high < most + 1):  # which a NaN fails too
        raise NotATable("a number is too large for its dtype, or is not a number")


def _cast(dtype: np.dtype[Any], array: Array, out: Array | None) -> Array:
    if out is None:
        return array.astype(dtype)
    np.copyto(out, array, casting="unsafe")
    return out


def _as_float32(dtype: torch.dtype, carried: Array) -> Array:
    if dtype not in _HALVES:
        raise NotATable(f"{dtype} has no batched cast")
    floats = torch.from_numpy(carried.copy()).view(dtype).float().numpy()
    if np.isnan(floats).any():  # whose bits depend on its place in the tensor
        raise NotATable(f"a NaN is cast from {dtype}")
    return floats


def _cast_by_torch(
    dtype: torch.dtype, carrier: np.dtype[Any], array: Array, out: Array | None
) -> Array:
    """torch rounds to 16 bits by way of 32, and a NaN's bits depend on its place in the tensor."""
    if dtype not in _HALVES or np.isnan(array).any():
        raise NotATable(f"a NaN is cast to {dtype}, or that has no batched cast")
    out = np.empty(array.shape, carrier) if out is None else out
    torch.from_numpy(out).view(dtype).copy_(torch.from_numpy(np.require(array, None, ["C", "W"])))
    return out
