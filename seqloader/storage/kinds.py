"""The kinds of value that can be stored. Their names are part of the cache's format."""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from seqloader.batches.containers import children, is_namedtuple
from seqloader.batches.memory import is_dense, is_plain_array

SCALARS = {"bool": bool, "int": int, "float": float, "complex": complex}
TEXTS: dict[str, Any] = {
    "str": str,
    "bytes": bytes,
    "numpy.str_": np.str_,
    "numpy.bytes_": np.bytes_,
}
MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict}
SEQUENCES = {"list": list, "tuple": tuple}
_KEY_TYPES = {str, int, bool, float, type(None)}


class Kind(NamedTuple):
    """How a value is stored. Values of one kind share their files."""

    form: str  # none, scalar, text, array, record, sequence or pickle
    type: str = ""
    dtype: Any = None
    ndim: int = 0
    keys: tuple[Any, ...] = ()
    cls: Any = None  # of a namedtuple or a dataclass

    def as_json(self) -> dict[str, Any]:
        described: dict[str, Any] = {"form": self.form, "type": self.type}
        if self.dtype is not None:
            described |= {"dtype": str(self.dtype), "ndim": self.ndim}
        if self.form == "record":
            described["keys"] = list(self.keys)
        if self.cls is not None:
            described["class"] = name_class(self.cls)
        return described


NONE, PICKLE = Kind("none", "None"), Kind("pickle")
# The kinds that a value's type alone decides.
BY_TYPE: dict[type, Kind] = {
    type(None): NONE,
    **{cls: Kind("scalar", name) for name, cls in SCALARS.items()},
    **{cls: Kind("text", name) for name, cls in TEXTS.items()},
    **{cls: Kind("sequence", name) for name, cls in SEQUENCES.items()},
}
_MAPPING_NAMES: dict[type, str] = {cls: name for name, cls in MAPPINGS.items()}


class UnstorableError(TypeError):
    """Raised for a value that cannot be stored. It says what to return instead."""


def name_class(cls: type) -> str:
    # A spawned worker knows the main script by another name.
    return f"{cls.__module__.replace('__mp_main__', '__main__')}:{cls.__qualname__}"


def kind_of(value: Any) -> Kind:
    cls = type(value)
    if kind := BY_TYPE.get(cls):
        return kind
    if cls is torch.Tensor:
        return _kind_of_tensor(value)
    if is_plain_array(cls) or isinstance(value, np.generic):
        if value.dtype.hasobject:
            raise UnstorableError(f"an array of dtype {value.dtype}. Return its .tolist()")
        if isinstance(value, np.generic):
            return Kind("scalar", "numpy", value.dtype)
        return Kind("array", "ndarray", value.dtype, value.ndim)
    if cls in _MAPPING_NAMES:
        if odd := set(map(type, value)) - _KEY_TYPES:
            raise UnstorableError(f"a dict with {odd.pop().__name__} keys. Use strings or numbers")
        return Kind("record", _MAPPING_NAMES[cls], keys=tuple(value))
    if is_namedtuple(value):
        return Kind("record", "namedtuple", keys=value._fields, cls=cls)
    if dataclasses.is_dataclass(cls) and not isinstance(value, Mapping):
        names = tuple(children(value) or ())
        if extra := set(getattr(value, "__dict__", ())) - set(names):
            raise UnstorableError(f"a dataclass whose {min(extra)} is not a field. Make it one")
        return Kind("record", "dataclass", keys=names, cls=cls)
    raise UnstorableError(
        f"of type {name_class(cls).replace(':', '.')}. Return {_advice_for(value)}"
    )


def _kind_of_tensor(tensor: torch.Tensor) -> Kind:
    if not is_dense(tensor):
        raise UnstorableError(
            "a sparse, nested, quantised or GPU tensor. Return a dense one on the CPU"
        )
    if tensor.requires_grad:
        raise UnstorableError("a tensor that requires gradients. Return its .detach()")
    return Kind("array", "tensor", tensor.dtype, tensor.ndim)


def _advice_for(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "its .as_subclass(torch.Tensor), as torchvision's v2.ToPureTensor() does"
    if isinstance(value, Mapping):
        return "dict() of it"
    if isinstance(value, PurePath):
        return "str() of it"
    if hasattr(type(value), "__array_interface__") or hasattr(value, "__array__"):
        return "np.asarray() of it"
    return (
        "arrays, tensors, numbers, strings, bytes or None, in tuples, lists, dicts or dataclasses"
    )
