"""What all operations on arrays, tensors and numbers have in common.

Each is first run for real on the examples, which shows the type, dtype and shape of its result. Its
*batched form* then only has to produce those numbers for all rows, which it does with numpy. If no
argument differs from sample to sample, the real function is simply run once for each batch.
"""

import inspect
import operator
from collections.abc import Callable, Iterator
from functools import partial, singledispatch
from typing import Any

import numpy as np
import torch

from seqloader.base.messages import name_of
from seqloader.batches.memory import NUMPY_DTYPES, integers_like, is_dense
from seqloader.reading.mapped_files import ARRAYS
from seqloader.reading.tables import Column, NotATable
from seqloader.reading.tracing.containers import opened
from seqloader.reading.tracing.graph import Array, Node
from seqloader.reading.tracing.stand_ins import value_of
from seqloader.reading.tracing.values import (
    NUMPY_SCALARS,
    PYTHON_DTYPES,
    Handler,
    Held,
    PerRow,
    Shared,
    Stacked,
    Trace,
    Value,
    is_plain,
    operation,
    stop,
)

NUMPY = (*ARRAYS, *NUMPY_SCALARS)
DATA = (*NUMPY, torch.Tensor)
BLOCKS = (np.ndarray, torch.Tensor)  # as against scalars and lists
_NAMES_OF_DTYPES = (*PYTHON_DTYPES, *NUMPY_SCALARS)


@singledispatch
def outline(example: object) -> object:
    """All that a trace relies on in some data but its numbers, or None if it is not data.

    A subclass is not data, as it may give any operation another meaning.
    """
    return None


@outline.register(np.ndarray)
def _outline_of_array(array: Array) -> object:
    return (array.shape, array.strides, array.dtype) if type(array) in ARRAYS else None


@outline.register(np.void)
def _outline_of_record(record: np.void) -> object:
    return record.dtype


@outline.register(torch.Tensor)
def _outline_of_tensor(tensor: torch.Tensor) -> object:
    if type(tensor) is not torch.Tensor or tensor.requires_grad or not is_dense(tensor):
        return None
    return tensor.shape, tensor.stride(), tensor.dtype


def _place_of(tensor: torch.Tensor) -> object:
    # `share_memory_()` moves a tensor, and frees the memory that our views point to.
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


_PROBES: dict[type, Callable[[Any], object]] = {
    np.ndarray: operator.attrgetter("shape", "strides", "dtype"),
    torch.Tensor: _place_of,
}


def column_for(example: Any) -> Column:
    """The column that would hold a number, an array or a tensor."""
    cls = type(example)
    if cls in PYTHON_DTYPES:
        return Column(cls, (), PYTHON_DTYPES[cls])
    if isinstance(example, np.ndarray | np.generic):
        return Column(cls, example.shape, example.dtype)
    if not (isinstance(example, torch.Tensor) and is_dense(example)):
        stop(f"makes {kind_of(example)}")
    if example.dtype in NUMPY_DTYPES:
        return Column(cls, tuple(example.shape), NUMPY_DTYPES[example.dtype])
    carrier = NUMPY_DTYPES[integers_like(example.dtype)]
    return Column(cls, tuple(example.shape), carrier, example.dtype)


def example_for(column: Column, row: Any) -> object:
    """The opposite of `column_for`: one row of a column, as the object that it stands for."""
    return from_row.dispatch(column.row_type)(row, column)


@singledispatch
def from_row(row: Any, column: Column) -> object:
    """It is dispatched on the column's type."""
    return row.item() if column.row_type in PYTHON_DTYPES else row


@from_row.register(torch.Tensor)
def _tensor_from_row(row: Any, column: Column) -> object:
    tensor = torch.from_numpy(np.array(row))
    tensor = tensor.view(column.view_dtype) if column.view_dtype else tensor
    return tensor if column.row_type is torch.Tensor else tensor.as_subclass(column.row_type)


def is_long(example: object) -> bool:
    """Whether it is an integer of 64 bits or more, of a type that samplers give."""
    if type(example) is torch.Tensor:
        return example.dtype is torch.int64 and not example.ndim
    return type(example) in (int, np.int64)


def kind_of(example: object) -> str:
    if type(example) is torch.Tensor:
        return "a tensor that needs gradients, or is not a plain one in CPU memory"
    return f"an object of type {type(example).__name__}"


def to_numpy(data: Any) -> Array:
    """A view of some data. A dtype that numpy lacks is seen as integers of its size."""
    if not isinstance(data, torch.Tensor):
        return np.asarray(data, PYTHON_DTYPES.get(type(data)))
    if data.dtype not in NUMPY_DTYPES:
        data = data.view(integers_like(data.dtype))
    # Unlike `.numpy()`, this leaves the user's tensor resizable.
    return np.from_dlpack(data) if data.numel() else np.empty(data.shape, NUMPY_DTYPES[data.dtype])


def settled(argument: Any) -> Any:
    """An argument as plain values and data, in containers that are not the user's."""
    argument = opened(value_of(argument))
    if type(argument) in (list, tuple):
        return type(argument)(map(settled, argument))
    if type(argument) is slice:
        return slice(*map(settled, (argument.start, argument.stop, argument.step)))
    example = example_of(argument)
    if is_plain(example) or (type(example) is range and not isinstance(argument, PerRow)):
        return argument if isinstance(argument, PerRow) else example
    if isinstance(argument, PerRow):
        is_data = isinstance(argument, Stacked) or type(example) in (list, tuple)
        if not is_data and outline(example) is None:
            stop(f"computes with {kind_of(example)}")
        return argument
    if type(example) is slice and all(map(is_plain, (example.start, example.stop, example.step))):
        return example
    if any(example is cls for cls in _NAMES_OF_DTYPES) or type(example) is type(torch.FloatTensor):
        return example
    if not isinstance(argument, Shared) or outline(example) is None:
        stop(f"computes with {kind_of(example)}")
    if isinstance(argument, Held):
        probe = _PROBES.get(type(example)) or outline.dispatch(type(example))
        argument.trace.rely_on(probe, example, equal=True)
    return argument


def example_of(argument: Any, of: Callable[[Value], Any] = operator.attrgetter("example")) -> Any:
    """A settled argument as the real function would get it for the example's index."""
    if type(argument) in (list, tuple):
        return type(argument)(example_of(each, of) for each in argument)
    if type(argument) is slice:
        return slice(*example_of((argument.start, argument.stop, argument.step), of))
    return of(argument) if issubclass(type(argument), Value) else argument


def values_in(argument: Any) -> Iterator[Value]:
    if type(argument) is slice:
        argument = argument.start, argument.stop, argument.step
    if type(argument) in (list, tuple):
        for each in argument:
            yield from values_in(each)
    elif isinstance(argument, Value):
        yield argument


def is_per_row(argument: object) -> bool:
    return any(isinstance(each, PerRow) for each in values_in(argument))


def methods(names: str, *classes: object) -> list[Any]:
    """The methods and properties of those names that some classes or modules have."""
    found = (getattr(cls, name, None) for name in names.split() for cls in classes)
    return list({id(each): each for each in found if each is not None}.values())


def batched(*functions: Any) -> Callable[[Handler], Handler]:
    """Register the batched form of some pure functions.

    It is given the real result for the examples, and then the settled arguments. Its signature says
    which arguments are allowed, and is checked before anything runs.
    """

    def register(form: Handler) -> Handler:
        signature = inspect.signature(form)
        for each in functions:
            operation(each)(
                partial(apply, each if callable(each) else each.__get__, form, signature)
            )
        return form

    return register


def apply(
    function: Callable[..., Any],
    form: Callable[..., Any],
    signature: inspect.Signature,
    trace: Trace,
    /,
    *arguments: object,
    **options: object,
) -> Any:
    """What the tracer does for a function that has a batched form."""
    try:
        signature.bind(None, *arguments, **options)
    except TypeError:
        stop(f"gives {name_of(function)} arguments for which it has no batched form")
    given, named = settled(arguments), {name: settled(each) for name, each in options.items()}
    if not is_per_row([*given, *named.values()]):
        return shared(trace, function, *given, **named)
    result = function(*example_of(given), **{name: example_of(v) for name, v in named.items()})
    return form(result, *given, **named)


def shared(trace: Trace, function: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    """A pure function of settled arguments that all samples share. It runs once for each batch."""
    inputs = [each for each in values_in([*given, *named.values()]) if isinstance(each, Shared)]

    def run(*objects: object) -> Any:
        unused = iter(objects)
        first, *others = example_of([given, *named.values()], lambda value: next(unused))
        return function(*first, **dict(zip(named, others, strict=True)))

    example = run(*(each.example for each in inputs))
    describe: Callable[[Any], object] = repr if is_plain(example) else outline
    if (expected := describe(example)) is None:
        stop(f"makes {kind_of(example)}")
    if not inputs:
        node = trace.graph.constant(example)
        return example if is_plain(example) else Shared(trace, example, node)

    def checked(*objects: object) -> Any:
        if type(result := run(*objects)) is not type(example) or describe(result) != expected:
            raise NotATable(f"{name_of(function)} of the dataset's data gives something else now")
        return result

    node = trace.graph.add(checked, *(each.node for each in inputs))
    if is_plain(example):
        return example
    found = Shared(trace, example, node)
    # Whether one array shares another's memory can be seen later, but not so for other kinds.
    found.is_borrowed = any(e.is_borrowed and not isinstance(e.example, BLOCKS) for e in inputs)
    return found


def rows_like(trace: Trace, example: object, node: Node) -> Stacked:
    """The value whose rows are each like `example`, and are what `node` gives."""
    return Stacked(trace, example, column_for(example), lambda: node)


def filling(
    trace: Trace, example: object, kernel: Callable[..., Any], *inputs: Node, **scratch: Node | None
) -> Stacked:
    """`rows_like` for a kernel that makes a new array, or fills the one that it is given last."""
    column = column_for(example)
    node = trace.graph.fill(kernel, *inputs, column=column, **scratch)
    return Stacked(trace, example, column, lambda: node)


def constant(*arguments: object) -> None:
    """Stop unless some arguments, such as a shape or an axis, are the same in every batch."""
    if any(values_in(arguments)):
        stop("takes a shape or a setting from its data")


def span(array: Array) -> tuple[Any, Any]:
    """The least and the greatest number, several times sooner than `min` and `max` on few."""
    return (array.item(array.argmin()), array.item(array.argmax())) if array.size else (0, 0)
