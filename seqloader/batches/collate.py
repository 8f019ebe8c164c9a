"""`default_collate`: torch's rules, but able to stack straight into a given memory.

torch's collate makes a new tensor for each field, which a worker must then get to the training
process. `collate_into` takes the destination, so the samples are copied once, into shared memory.

The result must be the one that torch gives, whatever a user has changed. So a rule registered here
comes first, then a changed entry of torch's `default_collate_fn_map`, and only then our own. Each
of ours takes a quick way for uniform samples, and leaves any others to torch's functions.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.base.dispatch import (
    ExtensionPoint,
    Handler,
    extension_point,
    is_builtin,
    user_handler,
)
from seqloader.base.stored import stored_as
from seqloader.base.torch_internals import STOCK_COLLATE_MAP, collate_map, has_function_mode
from seqloader.batches.containers import is_namedtuple, rebuild, transpose
from seqloader.batches.memory import (
    HEAP,
    MIN_BYTES,
    STAY_IN_NUMPY,
    TORCH_DTYPES,
    Memory,
    is_dense,
    is_plain_array,
    join_small,
    native,
)
from seqloader.batches.packed import arguments_for_rows

_NUMBER_DTYPES: dict[type, np.dtype[Any]] = {
    bool: np.dtype(np.bool_),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    **{dtype.type: dtype for dtype in TORCH_DTYPES},
}


class ColumnBacked(Sequence[Any]):
    """Samples that are rows of arrays, and so can be stacked without being made."""

    @abstractmethod
    def collated(self, memory: Memory) -> Any:
        """What `default_collate` would make of a list of the samples."""


@stored_as("Cell")
class Cell(list[Any]):
    """A list that the collates leave as it is, such as a row's tags or a batch's texts.

    The rule for any other list would transpose them, and refuse those that differ in length.
    """

    __module__ = "seqloader.base.stored"  # caches name it, by a place that will not move


@functools.singledispatch
def _stack(samples: Any, memory: Memory = HEAP) -> Any:
    """The rule for containers, which collates each field. Rules for leaves are registered on it."""
    first = samples[0]
    groups = transpose(samples)
    if groups is None:
        raise TypeError(
            "default_collate: batch must contain tensors, numpy arrays, numbers, strings, "
            f"dataclasses, dicts or lists; found {type(first)}. Pass a collate_fn, or add the "
            "type with seqloader.default_collate.register."
        )
    return regroup(first, {key: _collate_group(group, memory) for key, group in groups.items()})


def regroup(sample: Any, fields: dict[Any, Any]) -> Any:
    """Collated fields in a container like the sample's. As in torch, a tuple becomes a list."""
    if isinstance(sample, tuple) and not is_namedtuple(sample):
        return list(fields.values())
    if isinstance(sample, dict) and (arguments := arguments_for_rows(fields)):
        return fields | arguments
    return rebuild(sample, fields)


def _default_collate(batch: Sequence[Any]) -> Any:
    """Stack samples into a batch, as torch's function of this name does, dataclasses included.

    numpy's dates, durations and arrays of strings, which torch refuses, are stacked in numpy.
    It dispatches on the type of the first sample, at every level of nesting. Add a type with
    `@default_collate.register(cls)`, on a function that takes the samples.

    >>> default_collate([(0.5, "cat"), (1.5, "dog")])
    [tensor([0.5000, 1.5000], dtype=torch.float64), ('cat', 'dog')]
    """
    return collate_into(batch, HEAP)


# singledispatch would look at the list, so the public function borrows the registry instead.
_default_collate.__name__ = _default_collate.__qualname__ = "default_collate"
vars(_default_collate).update(
    register=_stack.register, dispatch=_stack.dispatch, registry=_stack.registry
)
default_collate = extension_point(cast(ExtensionPoint, _default_collate))


def is_default_collate(function: object) -> bool:
    """Whether it is ours or torch's, which frameworks pass back in as `loader.collate_fn`."""
    return function is default_collate or function is torch.utils.data.default_collate


def collate_into(samples: Sequence[Any], memory: Memory) -> Any:
    """`default_collate`, with the stacked leaves placed in `memory`."""
    if isinstance(samples, ColumnBacked):
        return samples.collated(memory)
    return _collate_group(samples, memory)


def writer_of(collate_fn: Any) -> Callable[[Any, Memory], Any] | None:
    """The form of a collate that writes into a given memory, if it has one.

    That is its `collate_into` method, unless a subclass has overridden only `__call__`.
    """
    if is_default_collate(collate_fn):
        return collate_into
    for cls in type(collate_fn).__mro__:
        if "collate_into" in vars(cls):
            method: Callable[[Any, Memory], Any] = collate_fn.collate_into
            return method
        if "__call__" in vars(cls):
            break
    return None


def register_builtin(cls: type) -> Callable[[Handler], Handler]:
    """`default_collate.register` for a type of ours, which keeps the shortcut for common types."""

    def register(handler: Handler) -> Handler:
        _OWN_RULES[cls] = _stack.register(cls, handler)
        return handler

    return register


def has_own_rule(cls: type) -> bool:
    """Whether a user has changed how `cls` is collated, here or in torch's map."""
    return bool(user_handler(_stack, cls) or _changed_torch_handler(cls))


def follows_stock_rules(types: Iterable[type]) -> bool:
    """Whether these types collate as in a fresh torch, so that a shortcut gives the same batch."""
    return not has_function_mode() and not any(map(has_own_rule, types))


def _collate_group(samples: Sequence[Any], memory: Memory) -> Any:
    """Collate the values of one field, by whichever rule applies to the first."""
    cls = type(samples[0])
    if cls in _COMMON and _stack.registry == _OWN_RULES and collate_map == STOCK_COLLATE_MAP:
        return _COMMON[cls](samples, memory)
    handler = _stack.dispatch(cls)
    if not is_builtin(handler):
        return handler(samples)
    if torch_handler := _changed_torch_handler(cls):
        return torch_handler(samples, collate_fn_map=collate_map)
    return handler(samples, memory)


def _changed_torch_handler(cls: type) -> Handler | None:
    """The function that torch would use for `cls`, if a user's entry in its map has a say."""
    if collate_map == STOCK_COLLATE_MAP:
        return None
    matches = [cls] if cls in collate_map else [key for key in collate_map if issubclass(cls, key)]
    if not matches:
        return None
    # torch collates arrays by converting them to tensors, so that entry has a say too.
    deciding = [matches[0], torch.Tensor] if matches[0] is np.ndarray else matches[:1]
    if all(collate_map.get(key) is STOCK_COLLATE_MAP.get(key) for key in deciding):
        return None
    return collate_map[matches[0]]


@_stack.register(torch.Tensor)
def _stack_tensors(samples: Sequence[torch.Tensor], memory: Memory = HEAP) -> torch.Tensor:
    first = samples[0]
    if first.is_nested or "sparse" in str(first.layout):
        raise RuntimeError(
            f"Batches of {'nested' if first.is_nested else 'sparse'} tensors are not supported "
            "by the default collate_fn; pass a collate_fn that handles them."
        )
    dtype = first.dtype
    if (
        is_dense(first)
        and (memory is not HEAP or _is_worth_recycling(first, len(samples)))
        and all(type(t) is torch.Tensor and t.dtype is dtype for t in samples)
        and not any(t.requires_grad for t in samples)
    ):
        return torch.stack(tuple(samples), out=memory.tensor((len(samples), *first.shape), dtype))
    return torch.stack(tuple(samples))


def _is_worth_recycling(first: torch.Tensor, count: int) -> bool:
    # torch lays out a stack of permuted samples as they are laid out.
    is_large = type(first) is torch.Tensor and count * first.nbytes >= MIN_BYTES
    return is_large and first.is_contiguous() and not has_function_mode()


@_stack.register(np.ndarray)
def _stack_arrays(samples: Sequence[Any], memory: Memory = HEAP) -> Any:
    if not has_function_mode() and (joined := join_small(samples)) is not None:
        if memory is not HEAP:
            joined, source = memory.array(joined.shape, joined.dtype), joined
            joined[...] = source
        return torch.from_numpy(joined)
    shape, dtype = samples[0].shape, native(samples[0].dtype)
    if dtype.names:
        return _stack_records(samples, memory)
    if dtype.kind in STAY_IN_NUMPY or dtype.hasobject:
        return _stack_in_numpy(samples, memory)
    # numpy casts and promotes by other rules than torch, so it only gets the uniform case.
    is_plain = shape and dtype in TORCH_DTYPES and all(map(is_plain_array, set(map(type, samples))))
    if is_plain and not has_function_mode():
        stacked = memory.array((len(samples), *shape), dtype)
        try:
            if set(map(len, samples)) == {shape[0]}:
                rows = stacked.reshape(len(samples) * shape[0], *shape[1:])
                np.concatenate(samples, out=rows, casting="equiv")
                return torch.from_numpy(stacked)
        except (TypeError, ValueError):
            pass  # a dtype or a shape differs
    return _collate_group([torch.as_tensor(each) for each in samples], memory)


@_stack.register(np.datetime64)
@_stack.register(np.timedelta64)
def _stack_in_numpy(samples: Sequence[Any], memory: Memory = HEAP) -> NDArray[Any]:
    """Dates, durations and arrays of strings, which no tensor can hold, as one numpy array."""
    arrays = [np.asanyarray(each) for each in samples]
    if len({each.dtype.kind for each in arrays}) > 1 or not all(map(_is_plain, arrays)):
        found = ", ".join(sorted({f"{type(a).__name__} of dtype {a.dtype}" for a in arrays}))
        raise TypeError(
            f"default_collate: cannot stack {found}. Return plain arrays of one kind: numbers, "
            "dates, durations or strings. Or pass a collate_fn."
        )
    stacked = np.stack(arrays)
    for row, each in zip(stacked, arrays, strict=True) if stacked.dtype.kind in "mM" else ():
        # numpy goes to the finest unit, and wraps round without a word.
        if row.dtype != each.dtype and not np.array_equal(row.astype(each.dtype), each, True):
            raise OverflowError(
                f"default_collate: {each} does not fit {stacked.dtype}, the dtype of other samples "
                "in its batch. Give all of them one unit with astype()."
            )
    return stacked


def _is_plain(array: NDArray[Any]) -> bool:
    """Whether it has no mask or the like, and no objects other than strings."""
    objects = array.flat if array.dtype.kind == "O" else ()
    return is_plain_array(type(array)) and all(isinstance(each, str | bytes) for each in objects)


@_stack.register(np.void)
def _stack_records(samples: Sequence[Any], memory: Memory = HEAP) -> Any:
    if not (names := samples[0].dtype.names):
        return _stack.dispatch(object)(samples, memory)
    return {name: _collate_group([each[name] for each in samples], memory) for name in names}


@_stack.register(np.bool_)
@_stack.register(np.number)
@_stack.register(int)
@_stack.register(float)
def _stack_numbers(samples: Sequence[Any], memory: Memory = HEAP) -> torch.Tensor:
    cls = type(samples[0])
    dtype = _NUMBER_DTYPES.get(cls)
    if dtype is not None and len(set(map(type, samples))) == 1 and not has_function_mode():
        stacked = memory.array((len(samples),), dtype)
        try:
            stacked[:] = samples  # four times as fast as `torch.tensor`
            return torch.from_numpy(stacked)
        except OverflowError:
            pass  # torch has its own error for that
    is_python_float = issubclass(cls, float) and not issubclass(cls, np.number)
    return torch.tensor(samples, dtype=torch.float64 if is_python_float else None)


@_stack.register(str)
@_stack.register(bytes)
@_stack.register(Cell)
def _keep_strings(samples: Sequence[Any], memory: Memory = HEAP) -> Sequence[Any]:
    return samples


@_stack.register(type(None))
def _keep_missing(samples: Sequence[Any], memory: Memory = HEAP) -> Any:
    """torch takes a None among strings only if it does not come first."""
    if isinstance(next((each for each in samples if each is not None), None), str | bytes | Cell):
        return samples
    return _stack.dispatch(object)(samples, memory)


# While nobody has changed a rule, the commonest types are spared the dispatch.
_OWN_RULES = dict(_stack.registry)
_COMMON: dict[type, Handler] = {
    cls: _stack.dispatch(cls) for cls in (np.ndarray, torch.Tensor, int, float, str, tuple, dict)
}
