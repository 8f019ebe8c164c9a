"""The arithmetic that gives the same bits by the batch: `+ - * /`, comparisons and choices.

Reductions and functions such as `exp` are left out, as their rounding depends on the shape. The
real operation shows the result's dtype, and both sides are cast to that, so a scalar is promoted as
a scalar though it has become a column. Python's integers never overflow and numpy's scalars warn
when they do, so a batch in which one would is refused.
"""

import enum
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from types import NoneType
from typing import Any

import numpy as np
import torch

from seqloader.batches.memory import NUMPY_DTYPES
from seqloader.reading.mapped_files import ARRAYS
from seqloader.reading.tables import Column, NotATable
from seqloader.reading.tracing.arrays import (
    BLOCKS,
    NUMPY,
    batched,
    column_for,
    constant,
    example_of,
    filling,
    is_long,
    is_per_row,
    methods,
    settled,
    shared,
    span,
    values_in,
)
from seqloader.reading.tracing.containers import by_row, opened
from seqloader.reading.tracing.functions import natively
from seqloader.reading.tracing.graph import Array, Node, filled
from seqloader.reading.tracing.stacking import cast, check_range, stacked
from seqloader.reading.tracing.values import (
    PYTHON_DTYPES,
    Held,
    PerRow,
    Stacked,
    Trace,
    Value,
    is_plain,
    operation,
    seen_as,
    stop,
)

_COMPARISONS = {
    operator.eq: np.equal,
    operator.ne: np.not_equal,
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
}
_MAY_OVERFLOW = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.neg: np.negative,
    operator.abs: np.absolute,
}
_ON_INTEGERS = {
    operator.floordiv: np.floor_divide,
    operator.mod: np.remainder,
    operator.invert: np.invert,
    operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor,
}
_UFUNCS: dict[Any, Any] = (
    {operator.truediv: np.divide} | _COMPARISONS | _MAY_OVERFLOW | _ON_INTEGERS
)
_SEQUENCES = (list, tuple, str, bytes, np.str_)
_LARGEST = (1 << 63) - 1
# Before version 2, numpy chose the dtype for an array and a scalar by the scalar's value.
_PROMOTES_BY_VALUE = np.lib.NumpyVersion(np.__version__) < "2.0.0"


class Affine(Stacked):
    """The integers `scale * base + offset`.

    That form shows the length of a window such as `x[i * n : (i + 1) * n]`, and spares a batch the
    steps in between.
    """

    def __init__(self, example: object, base: Node, scale: int, offset: int, trace: Trace) -> None:
        node = partial(trace.graph.once, _scaled, base, scale, offset)
        make = (lambda: base) if (scale, offset) == (1, 0) else node
        super().__init__(trace, example, column_for(example), make)
        self.terms = base, scale, offset

    def like(self, example: object, column: Column) -> Stacked:
        return Affine(example, *self.terms, self.trace)

    @staticmethod
    def terms_of(value: Any) -> tuple[Node | None, int, int] | None:
        """The base, scale and offset of an integer of 64 bits. A constant has no base."""
        if isinstance(value, Affine):
            return value.terms
        if not is_long(example_of(value)):
            return None
        if isinstance(value, PerRow):
            return stacked(value.trace, value).node, 1, 0
        return None if isinstance(value, Value) else (None, 0, int(value))

    @classmethod
    def distance(cls, start: object, end: object) -> int | None:
        """`end - start`, if that is sure to be the same for every sample."""
        first, last = cls.terms_of(start), cls.terms_of(end)
        return last[2] - first[2] if first and last and first[:2] == last[:2] else None

    @classmethod
    def of(cls, function: object, result: object, trace: Trace, *operands: Any) -> Stacked | None:
        """A sum, a difference or a product, if it has this form."""
        if function not in (operator.add, operator.sub, operator.mul) or not is_long(result):
            return None
        left, right = map(cls.terms_of, operands)
        if not (left and right) or (left[0] and right[0] and left[0] is not right[0]):
            return None
        if function is not operator.mul:
            scale, offset = function(left[1], right[1]), function(left[2], right[2])
        elif left[0] and right[0]:
            return None
        else:
            scale, offset = left[1] * right[2] + left[2] * right[1], left[2] * right[2]
        base = left[0] or right[0]
        fits = max(abs(scale), abs(offset)) <= _LARGEST
        return cls(result, base, scale, offset, trace) if base and fits else None


def _scaled(base: Array, scale: int, offset: int) -> Array:
    low, high = span(base)
    if max(abs(low * scale + offset), abs(high * scale + offset)) > _LARGEST:
        raise NotATable("an integer is too large")
    return base + offset if scale == 1 else base * scale + offset


def compute(function: Any, trace: Trace, *operands: Any) -> Any:
    """What the tracer does for an operator, whatever its operands are."""
    kinds = {type(seen_as(each)) for each in operands}
    if function in (operator.eq, operator.ne) and NoneType in kinds and kinds & {list, dict}:
        return function is operator.ne  # without going through a long list
    operands = tuple(map(opened, operands))
    examples = list(map(seen_as, operands))
    if not any(isinstance(each, Value) for each in operands):
        return natively(function, trace, *operands)
    if any(isinstance(each, Held) and _has_no_numbers(each.example) for each in operands):
        return _on_names(function, trace, operands)
    operands = settled(operands)
    if not is_per_row(operands):
        return shared(trace, function, *operands)
    is_numpys = any(isinstance(each, np.ndarray | torch.Tensor) for each in examples)
    if not is_numpys and any(each is None or type(each) in _SEQUENCES for each in examples):
        return _on_sequences(function, trace, operands)
    if function not in _UFUNCS:
        stop(f"applies {function.__name__}, which may round otherwise by the batch")
    return _elementwise(function, function(*example_of(operands)), *operands)


def _has_no_numbers(example: object) -> bool:
    return isinstance(example, type | enum.Enum) or callable(example)


def _on_names(function: Any, trace: Trace, operands: Sequence[object]) -> Any:
    """A comparison of classes, functions or an enum's members, or a union of classes."""
    examples = [each.example if isinstance(each, Held) else each for each in operands]
    name = f"__{function.__name__.rstrip('_')}__"
    for each in examples:
        method = getattr(type(each), name, None)
        if isinstance(each, Value) or not (is_plain(each) or hasattr(method, "__objclass__")):
            stop(f"applies {function.__name__} to {type(example_of(each)).__name__}")
    if function not in (operator.eq, operator.ne, operator.or_):
        stop(f"applies {function.__name__} to something that is not a number")
    return trace.hold(function(*examples))


def _on_sequences(function: Any, trace: Trace, operands: Sequence[object]) -> Any:
    """Joining and repeating lists, tuples and text, and comparing text."""
    is_text = all(is_plain(example_of(each)) for each in operands)
    is_nested = any(type(each) in (list, tuple) and any(values_in(each)) for each in operands)
    if is_nested or not (is_text or function in (operator.add, operator.mul)):
        stop(f"applies {function.__name__} to a list")
    trace.least_rows = max(trace.least_rows, 3)
    return by_row(trace, function, *operands)


def _elementwise(function: Any, result: Any, *operands: Any) -> Stacked:
    trace = next(values_in(operands)).trace
    found = Affine.of(function, result, trace, *operands) or _by_ufunc(function, result, operands)
    found.is_testable = not found.shape and all(each.is_testable for each in values_in(operands))
    return found


def _by_ufunc(function: Any, result: Any, operands: Sequence[Any]) -> Stacked:
    trace, column, ufunc = next(values_in(operands)).trace, column_for(result), _UFUNCS[function]
    graph, examples = trace.graph, example_of(operands)
    common = replace(column, dtype=_common_dtype(examples)) if function in _COMPARISONS else column
    kind = common.dtype.kind
    is_half = common.view_dtype or (common.dtype == np.float16 and torch.is_tensor(result))
    if is_half or kind not in ("biu" if function in _ON_INTEGERS else "biuf"):
        stop(f"applies {function.__name__} to numbers that may round otherwise by the batch")
    if any(map(torch.is_tensor, examples)) and any(isinstance(e, np.ndarray) for e in examples):
        stop("mixes a tensor with a numpy array")
    nodes = [operand(trace, common, each) for each in operands]
    if function in _MAY_OVERFLOW and kind in "iu" and not isinstance(result, BLOCKS):
        graph.add(partial(_check_overflow, function, common.dtype), *nodes)
    if function is operator.truediv and type(result) is float:
        graph.once(_check_divisor, nodes[1])
    elif function is operator.truediv and list(map(torch.is_tensor, examples)) == [False, True]:
        # That is how torch divides a number by a tensor.
        ufunc, nodes = np.multiply, [graph.add(np.reciprocal, nodes[1]), nodes[0]]
    same_size = (
        n for n, each in zip(nodes, examples, strict=True) if np.shape(each) == column.row_shape
    )
    scratch = (
        next(same_size, None)
        if common.dtype == column.dtype and ufunc is _UFUNCS[function]
        else None
    )
    return filling(trace, result, ufunc, *nodes, scratch=scratch)


def _common_dtype(examples: Sequence[Any]) -> np.dtype[Any]:
    """The dtype in which two values are compared."""
    if any(map(torch.is_tensor, examples)):
        numbers = [each.item() if isinstance(each, np.generic) else each for each in examples]
        return NUMPY_DTYPES.get(torch.result_type(*numbers), np.dtype(object))
    if all(type(each) in PYTHON_DTYPES for each in examples):
        return np.result_type(*(PYTHON_DTYPES[type(each)] for each in examples))
    given = [np.array(each) if type(each) in (list, tuple) else each for each in examples]
    found = np.result_type(*given)
    is_exact = found.kind != "f" or any(np.asarray(each).dtype.kind == "f" for each in given)
    return found if is_exact else np.dtype(object)  # numpy compares int64 and uint64 as they are


def operand(trace: Trace, column: Column, given: Any) -> Node:
    """Some data in the dtype of `column`, and with as many axes, so that it broadcasts."""
    if type(given) in (list, tuple):
        constant(given)
        given = np.array(given)
    if is_plain(given):
        return trace.graph.constant(_scalar(given, column.dtype))
    value = stacked(trace, given)
    is_open = _PROMOTES_BY_VALUE and issubclass(column.row_type, np.ndarray) and not value.shape
    if is_open and value.dtype != column.dtype:
        stop("mixes an array with a sample's scalar, which this numpy promotes by its value")
    node = cast(value, column, by_value=not (isinstance(value.example, BLOCKS) and value.shape))
    if (missing := len(column.row_shape) - len(value.shape)) < 0:
        stop("assigns an array with more axes than its place has")
    key = (slice(None), *[None] * missing)
    return trace.graph.view(operator.itemgetter(key), node) if missing else node


def _scalar(number: Any, dtype: np.dtype[Any]) -> Array:
    if not isinstance(number, int | float | np.bool_ | np.integer | np.floating):
        stop(f"computes with {type(number).__name__}")
    array = np.asarray(number, PYTHON_DTYPES.get(type(number)))
    if dtype.kind in "iu":
        check_range(array, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    elif array.dtype.kind in "iu":
        check_range(array, -(1 << 53), 1 << 53)
    return array.astype(dtype)


def _check_overflow(function: Callable[..., int], dtype: np.dtype[Any], *arrays: Array) -> None:
    extremes = [function(*corner) for corner in product(*map(span, arrays))]
    if min(extremes) < np.iinfo(dtype).min or max(extremes) > np.iinfo(dtype).max:
        raise NotATable("an integer is too large")


def _check_divisor(divisors: Array) -> None:
    if np.count_nonzero(divisors) < divisors.size:
        raise NotATable("a number is divided by zero")


for _function in (*_UFUNCS, operator.pow, operator.matmul, operator.lshift, operator.rshift):
    operation(_function)(partial(compute, _function))


@operation(divmod)
def _divmod(trace: Trace, left: object, right: object) -> Any:
    return natively(lambda a, b: (a // b, a % b), trace, left, right)


def _register(function: Any, *spellings: object) -> None:
    """Other spellings of an operator, such as `torch.add`."""

    def form(result: object, first: Any, /, *others: object) -> Stacked:
        if len(others) != (function not in (operator.neg, operator.abs)):
            stop("gives an arithmetic function more than its operands")
        if not isinstance(example_of(first), BLOCKS):
            stop("gives an arithmetic function a scalar first")
        return _elementwise(function, result, first, *others)

    batched(*spellings)(form)


for _function, _names in (
    *((operator.add, "add"), (operator.sub, "sub subtract"), (operator.mul, "mul multiply")),
    *((operator.truediv, "div divide true_divide"), (operator.neg, "neg"), (operator.abs, "abs")),
    *((each, each.__name__) for each in _COMPARISONS),
):
    _register(_function, *methods(_names, torch.Tensor, torch))
operation(np.abs)(partial(compute, operator.abs))


@batched(np.where, torch.where)
def chosen(result: object, condition: Any, first: object, second: object, /) -> Stacked:
    """`first` where the condition holds, and `second` elsewhere."""
    trace, column = next(values_in([condition, first, second])).trace, column_for(result)
    if column.view_dtype or column.dtype.kind not in "biuf":
        stop("chooses between values that are not plain numbers")
    mask = operand(
        trace, replace(column, dtype=np.dtype(np.bool_), row_type=torch.Tensor), condition
    )
    nodes = [operand(trace, column, each) for each in (first, second)]
    return filling(
        trace, result, lambda *given: filled(given[3], np.where(*given[:3])), mask, *nodes
    )


@batched(torch.Tensor.masked_fill)
def _masked_fill(result: object, data: object, mask: object, value: object) -> Stacked:
    return chosen(result, mask, value, data)


@batched(np.clip, torch.clamp, torch.clip, *methods("clip clamp", *NUMPY, torch.Tensor))
def _clip(result: object, data: Value, /, min: object = None, max: object = None) -> Stacked:
    trace, column = data.trace, column_for(result)
    constant(min, max)
    if column.view_dtype or type(result) not in (*ARRAYS, torch.Tensor, type(data.example)):
        stop("clips values that are not plain numbers")
    low, high = (None if each is None else _scalar(each, column.dtype)[()] for each in (min, max))

    def clip(array: Array, out: Array | None) -> Array:
        if type(result) is not torch.Tensor:
            return np.clip(array, low, high, out)
        array = array if low is None else np.where(array < low, low, array)
        return filled(out, array if high is None else np.where(array > high, high, array))

    return filling(trace, result, clip, operand(trace, column, data))


@batched(np.isnan, torch.isnan, torch.Tensor.isnan)
def _is_nan(result: object, data: Value, /) -> Stacked:
    source = stacked(data.trace, data)
    if source.column.view_dtype:
        stop("looks for NaN in numbers that numpy lacks")
    return filling(data.trace, result, np.isnan, source.node)


@batched(np.nan_to_num, torch.nan_to_num, torch.Tensor.nan_to_num)
def _nan_to_number(
    result: Any, data: Value, /, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Stacked:
    constant(nan, posinf, neginf)
    if (column := column_for(result)).view_dtype or column.dtype.itemsize < 4:
        stop("replaces NaN in numbers of fewer than 32 bits")

    def replaced(array: Array, out: Array | None) -> Array:
        return filled(out, np.nan_to_num(array, nan=nan or 0.0, posinf=posinf, neginf=neginf))

    return filling(data.trace, result, replaced, operand(data.trace, column, data))
