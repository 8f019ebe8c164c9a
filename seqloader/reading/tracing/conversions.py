"""Conversions between numbers, lists, arrays and tensors, and the functions that make constants."""

import copy
import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from seqloader.reading.mapped_files import ARRAYS
from seqloader.reading.tables import Column
from seqloader.reading.tracing.arrays import (
    BLOCKS,
    DATA,
    NUMPY,
    apply,
    batched,
    column_for,
    constant,
    example_of,
    is_per_row,
    methods,
    settled,
    shared,
    values_in,
)
from seqloader.reading.tracing.containers import items_from, opened
from seqloader.reading.tracing.shapes import joined, reshaped
from seqloader.reading.tracing.stacking import cast, stacked, stacked_as_floats
from seqloader.reading.tracing.stand_ins import exposed, value_of
from seqloader.reading.tracing.values import (
    NUMPY_SCALARS,
    PYTHON_DTYPES,
    Items,
    Stacked,
    Trace,
    Value,
    is_plain,
    operation,
    seen_as,
    stop,
)

_CASTS = "float double half bfloat16 long int short char byte bool"
_TENSOR_TYPES = "Float Double Half Long Int Short Char Byte Bool"


def converted(result: Any, data: Any, dtype: object = None) -> Stacked:
    """The numbers of `data`, as the type and dtype of `result`. `dtype` is the one asked for."""
    trace, target = next(values_in(data)).trace, column_for(result)
    if type(data) in (list, tuple):
        return joined(result, [_part(trace, target, each) for each in data], 0, is_new_axis=True)
    is_list = isinstance(data, Items) and type(data.example) in (list, tuple)
    is_cast = is_list and (target.dtype.kind == "f" or target.view_dtype) and dtype is not None
    source = stacked_as_floats(data) if is_cast else stacked(trace, data)
    if (source.column.dtype, source.column.view_dtype) != (target.dtype, target.view_dtype):
        by_value = type(result) in PYTHON_DTYPES or not isinstance(data.example, BLOCKS)
        node, column = cast(source, target, by_value), replace(target, row_shape=source.shape)
        source = Stacked(trace, result, column, lambda: node)
    found = reshaped(result, source)
    # `np.asarray` of another library's array may be a view, which nothing would show.
    found.is_borrowed = (
        data.is_borrowed
        and isinstance(data, Stacked)
        and found.dtype == data.dtype
        and not isinstance(data.example, BLOCKS)
    )
    found.is_testable = data.is_testable and not target.row_shape
    return found


def _part(trace: Trace, whole: Column, part: Any) -> Stacked:
    """One item of a list that is being converted, which may be a list itself."""
    if type(part) not in (list, tuple):
        found = stacked(trace, part)
        if found.shape and whole.row_type is torch.Tensor and isinstance(found.example, BLOCKS):
            stop("converts a list of arrays, which torch does number by number")
        return found
    example = np.empty(whole.row_shape[1:], whole.dtype)
    inner = replace(whole, row_shape=example.shape)
    return joined(example, [_part(trace, inner, each) for each in part], 0, is_new_axis=True)


@batched(torch.from_numpy, *NUMPY_SCALARS, *methods("item", *DATA))
@batched(*methods("__int__ __float__ __bool__ __index__", *DATA, *PYTHON_DTYPES))
@batched(*methods(f"{_CASTS} clone contiguous cpu data detach numpy", torch.Tensor), torch.clone)
@batched(*methods("copy", *NUMPY), np.copy)
def _as_it_says(result: object, data: object, /) -> Stacked:
    return converted(result, data)


@batched(np.array, np.asarray, np.asanyarray, np.ascontiguousarray, *methods("astype", *NUMPY))
def _to_array(result: object, data: object, /, dtype: object = None, *, copy: object = None) -> Any:
    constant(dtype, copy)
    return converted(result, data, dtype)


@batched(torch.as_tensor)
def _to_tensor(result: object, data: object, dtype: object = None, device: object = None) -> Any:
    constant(dtype, device)
    return converted(result, data, dtype)


def tensor(data: Any, **options: Any) -> torch.Tensor:
    """`torch.tensor`, without the warning about copying a tensor, which is not for our line."""
    if isinstance(data, torch.Tensor):
        return data.clone().to(**options)
    return torch.tensor(data, **options)


operation(torch.tensor)(partial(apply, tensor, _to_tensor, inspect.signature(_to_tensor)))


@batched(*methods("to type type_as", torch.Tensor))
def _to(
    result: object,
    data: object,
    /,
    *where: object,
    dtype: object = None,
    device: object = None,
    non_blocking: bool = False,
) -> Stacked:
    for other in values_in([*where, dtype, device]):
        stacked(other.trace, other)  # whose dtype is then checked
    return converted(result, data)


def _typed_tensor(cls: Any, trace: Trace, data: object) -> Any:
    """`torch.FloatTensor` and its like, which take a number for a size, and leave that unfilled."""
    example = example_of(settled(data))
    if type(example) not in (list, tuple) and not (type(example) in DATA and example.ndim):
        stop(f"gives {cls.__name__} a size")
    return apply(cls, partial(converted, dtype=cls), _ONE_ARGUMENT, trace, data)


_ONE_ARGUMENT = inspect.signature(_as_it_says)
for _cls in (torch.Tensor, *(getattr(torch, f"{name}Tensor") for name in _TENSOR_TYPES.split())):
    operation(_cls)(partial(_typed_tensor, _cls))


@batched(*methods("tolist", *DATA))
def _to_list(result: object, data: Value, /) -> Any:
    if type(result) is not list:
        return converted(result, data)
    source = stacked(data.trace, data)
    if source.column.view_dtype or source.dtype.kind not in "biuf":
        stop(f"makes a list of {source.example.dtype}")
    return items_from(data.trace, result, np.ndarray.tolist, source.node)


@operation(copy.copy)
def _copy(trace: Trace, value: Any, /, is_deep: bool = False) -> Any:
    example = seen_as(value := opened(value))
    if type(example) in (*ARRAYS, torch.Tensor):
        is_tensor = type(example) is torch.Tensor  # whose shallow copy shares its memory
        method = ("clone" if is_deep else "detach") if is_tensor else "copy"
        return value_of(getattr(exposed(value), method)())
    if type(example) is dict or (type(example) in (list, tuple) and not isinstance(value, Value)):
        parts = dict(exposed(value)) if type(example) is dict else dict(enumerate(value))
        if is_deep:
            parts = {k: exposed(_copy(trace, value_of(v), True)) for k, v in parts.items()}
        return parts if type(example) is dict else type(example)(parts.values())
    is_flat = type(example) in (list, tuple) and all(map(is_plain, example))
    if not (is_plain(example) or is_flat):
        stop(f"copies {type(example).__name__}")
    return value  # traced code cannot edit it, so nothing would show the difference


operation(copy.deepcopy)(partial(_copy, is_deep=True))


def _create(function: Any, trace: Trace, /, *arguments: object, **options: object) -> Any:
    given, named = settled(arguments), {name: settled(each) for name, each in options.items()}
    if is_per_row([*given, *named.values()]):
        stop("takes a shape or a setting from the sample")
    if "out" in named:
        stop("fills an array in place")
    return shared(trace, function, *given, **named)


def _create_like(function: Any, trace: Trace, like: Any, /, *others: object, **options: Any) -> Any:
    """`zeros_like` and its kin, which take only a shape and a dtype from their argument."""
    if not (isinstance(like := settled(like), Value) and type(like.example) in DATA):
        stop(f"gives {function.__name__} something that is not an array")
    stacked(trace, like)
    return _create(partial(function, like.example), trace, *others, **options)


for _function in methods("zeros ones full arange eye linspace tril triu", np, torch):
    operation(_function)(partial(_create, _function))
for _function in methods("zeros_like ones_like full_like", np, torch):
    operation(_function)(partial(_create_like, _function))
operation(torch.device)(partial(_create, torch.device))
