"""`to_storable` and `from_storable`: how the cache stores a class that has no form of its own.

A cache holds no pickle, so such a value is taken apart into values that it can store, and put
together again at each read. Paths, enums and the like are registered here, in the way that users
register their own classes.
"""

from collections import OrderedDict
from enum import Enum
from functools import singledispatch
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.base.dispatch import extension_point, import_plugin
from seqloader.batches.collate import Cell
from seqloader.batches.containers import children, is_namedtuple, rebuild
from seqloader.batches.memory import is_plain_array
from seqloader.caching.storage.kinds import (
    MAX_DEPTH,
    Converted,
    UnstorableError,
    fits_npy,
    has_plain_keys,
    kind_of,
)

_IMMUTABLE = {type(None), bool, int, float, str, bytes}


@extension_point
@singledispatch
def to_storable(value: Any) -> Any:
    """Take a value apart for the cache, or return `NotImplemented` to leave it as it is.

    Register a class with `@to_storable.register(cls)`, and its way back with `from_storable`. The
    parts may be anything that the cache stores, other registered classes included.

    >>> to_storable(torch.Size([2, 3]))
    [2, 3]
    """
    return NotImplemented


@extension_point
@singledispatch
def from_storable(cls: Any, parts: Any) -> Any:
    """Make a value of class `cls` from the parts that `to_storable` gave.

    Register a function of the same two arguments with `@from_storable.register(cls)`. It serves
    subclasses too, and is given the one that was stored.

    >>> from_storable(torch.Size, [2, 3])
    torch.Size([2, 3])
    """
    _check_way_back(cls)
    return from_storable.dispatch(cls)(cls, parts)


def _check_way_back(cls: type) -> None:
    import_plugin(cls)
    if from_storable.dispatch(cls) is from_storable.registry[object]:
        raise UnstorableError(
            f"A cache cannot make a {cls.__name__} from its parts. Register a function that does, "
            f"with @seqloader.from_storable.register({cls.__name__})."
        )


def snapshot(value: Any, depth: int = 0) -> Any:
    """A sample with its registered classes taken apart, and its mutable parts copied.

    A dataset may refill one buffer for each sample, so this cannot wait for the end of a chunk.
    """
    cls = type(value)
    if cls in _IMMUTABLE or depth > MAX_DEPTH:
        return value
    if cls is torch.Tensor:
        return value.clone()
    if cls is list and set(map(type, value)) <= _IMMUTABLE:
        return value.copy()
    if cls is Converted:
        return Converted(value.cls, snapshot(value.parts, depth + 1))
    import_plugin(cls)
    if (parts := to_storable(value)) is not NotImplemented:
        _check_way_back(cls)
        return Converted(cls, snapshot(parts, depth + 1))
    if is_plain_array(cls):
        return np.array(value)
    if isinstance(value, np.void):  # a view of its array, unlike other scalars
        return value.copy()
    try:
        is_container = kind_of(value).form in ("record", "sequence")
    except UnstorableError:  # the encoder will say so, and name the field
        return value
    if not is_container:
        return value
    copies = {key: snapshot(part, depth + 1) for key, part in (children(value) or {}).items()}
    # A namedtuple's own `__new__` has run once already, and may change what it is given.
    return tuple.__new__(cls, copies.values()) if is_namedtuple(value) else rebuild(value, copies)


@to_storable.register(PurePath)
def _path_parts(path: PurePath) -> str:
    return str(path)


@to_storable.register(Enum)
def _enum_parts(member: Enum) -> Any:
    return member.value


@to_storable.register(torch.Size)
@to_storable.register(Cell)
def _items(sequence: torch.Size | Cell) -> list[Any]:
    return list(sequence)


@to_storable.register(dict)
def _dict_parts(mapping: dict[Any, Any]) -> Any:
    needs_pairs = type(mapping) in (dict, OrderedDict) and not has_plain_keys(mapping)
    return list(mapping.items()) if needs_pairs else NotImplemented


@from_storable.register(PurePath)
@from_storable.register(Enum)
@from_storable.register(torch.Size)
@from_storable.register(Cell)
@from_storable.register(dict)
def _construct(cls: type, parts: Any) -> Any:
    return cls(parts)


@to_storable.register(np.generic)
def _scalar_parts(scalar: np.generic) -> Any:
    return _bits(scalar) if _is_added_dtype(scalar.dtype) else NotImplemented


@from_storable.register(np.generic)
def _make_scalar(cls: type, bits: Any) -> Any:
    return bits.view(cls)


@to_storable.register(np.ndarray)
def _array_parts(array: NDArray[Any]) -> Any:
    if not (is_plain_array(type(array)) and _is_added_dtype(array.dtype)):
        return NotImplemented
    return {"bits": _bits(array), "like": np.zeros((), array.dtype)[()]}


@from_storable.register(np.ndarray)
def _make_array(cls: type, parts: dict[str, Any]) -> Any:
    return parts["bits"].view(parts["like"].dtype)


def _is_added_dtype(dtype: np.dtype[Any]) -> bool:
    """Whether another library has added it to numpy, as ml_dtypes does bfloat16."""
    return not fits_npy(dtype) and dtype.isbuiltin == 2 and dtype.isnative


def _bits(value: Any) -> Any:
    return value.view(f"u{value.dtype.itemsize}")
