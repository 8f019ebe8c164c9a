"""The kinds of value that can be stored. Their names are part of the cache's format.

Two values are of one kind if they can lie in the same arrays: tensors of one dtype and number of
axes, say, or dicts with the same keys. A value of no kind is refused, with advice on what to return
instead.
"""

import dataclasses
import functools
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib import format as npy

from seqloader.base.stored import stored_as
from seqloader.batches.containers import children, is_namedtuple
from seqloader.batches.memory import is_dense, is_plain_array
from seqloader.batches.packed import PackedRow

SCALARS = {"bool": bool, "int": int, "float": float, "complex": complex}
TEXTS: dict[str, Any] = {
    "str": str,
    "bytes": bytes,
    "numpy.str_": np.str_,
    "numpy.bytes_": np.bytes_,
}
MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "PackedRow": PackedRow}
SEQUENCES = {"list": list, "tuple": tuple}
_KEY_TYPES = {str, int, bool, float, type(None)}
MAX_DEPTH = 24


class Converted(NamedTuple):
    """A value of a registered class, as `to_storable` took it apart."""

    cls: type
    parts: Any


class Kind(NamedTuple):
    """How a value is stored. Values of one kind share their files."""

    form: str  # none, scalar, text, array, record, sequence, object or pickle
    type: str = ""
    dtype: Any = None
    ndim: int = 0
    keys: tuple[Any, ...] = ()
    cls: Any = None  # of a namedtuple, a dataclass or a registered class
    spelling: str = ""  # of the keys, since 1, 1.0 and True are equal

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


@stored_as("UnstorableError")
class UnstorableError(TypeError):
    """Raised for a value that cannot be stored. It says what to return instead."""


def name_class(cls: type) -> str:
    # A spawned worker knows the main script by another name, and Python 3.13 pathlib.
    module = cls.__module__.replace("__mp_main__", "__main__").replace("pathlib._local", "pathlib")
    return f"{module}:{cls.__qualname__}"


def has_plain_keys(mapping: Mapping[Any, Any]) -> bool:
    """Whether JSON can hold its keys, and they find their values again, as NaN does not."""
    return all(type(key) in _KEY_TYPES and key == key for key in mapping)


@functools.lru_cache(maxsize=256)
def fits_npy(dtype: np.dtype[Any]) -> bool:
    """Whether the header of a `.npy` file gives this dtype back."""
    if dtype.hasobject:
        return False
    try:
        with warnings.catch_warnings(action="ignore"):  # about metadata, which h5py adds
            return bool(npy.descr_to_dtype(npy.dtype_to_descr(dtype)) == dtype)
    except (TypeError, ValueError):
        return False


def kind_of(value: Any) -> Kind:
    cls = type(value)
    if kind := BY_TYPE.get(cls):
        return kind
    if cls is Converted:
        return Kind("object", cls=value.cls)
    if cls is torch.Tensor:
        return _kind_of_tensor(value)
    if is_plain_array(cls) or isinstance(value, np.generic):
        if value.dtype.hasobject:
            raise UnstorableError(f"an array of dtype {value.dtype}. Return its .tolist()")
        if not fits_npy(value.dtype):
            raise UnstorableError(
                f"of dtype {value.dtype}, which a .npy file cannot hold. Convert it with .astype()"
            )
        if isinstance(value, np.generic):
            return Kind("scalar", "numpy", value.dtype)
        return Kind("array", "ndarray", value.dtype, value.ndim)
    if cls in _MAPPING_NAMES:
        keys = tuple(value)
        if set(map(type, keys)) <= {str}:
            return Kind("record", _MAPPING_NAMES[cls], keys=keys)
        if has_plain_keys(value):
            return Kind("record", _MAPPING_NAMES[cls], keys=keys, spelling=repr(keys))
    if is_namedtuple(value):
        if extra := set(getattr(value, "__dict__", ())):
            raise UnstorableError(f"a namedtuple whose {min(extra)} is not a field. Make it one")
        return Kind("record", "namedtuple", keys=value._fields, cls=cls)
    if dataclasses.is_dataclass(cls) and not isinstance(value, Mapping):
        names = tuple(children(value) or ())
        if extra := set(getattr(value, "__dict__", ())) - set(names):
            raise UnstorableError(f"a dataclass whose {min(extra)} is not a field. Make it one")
        return Kind("record", "dataclass", keys=names, cls=cls)
    # Advice to convert it would have people strip what a later transform goes by.
    raise UnstorableError(
        f"of type {name_class(cls).replace(':', '.')}. Register its class with "
        "seqloader.to_storable and seqloader.from_storable"
        + (", or return dict() of it" if isinstance(value, Mapping) else "")
    )


def _kind_of_tensor(tensor: torch.Tensor) -> Kind:
    if not is_dense(tensor):
        raise UnstorableError(
            "a sparse, nested, quantised or GPU tensor. Return a dense one on the CPU"
        )
    if tensor.requires_grad:
        raise UnstorableError("a tensor that requires gradients. Return its .detach()")
    return Kind("array", "tensor", tensor.dtype, tensor.ndim)
