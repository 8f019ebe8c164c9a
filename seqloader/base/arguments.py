"""Checks on arguments, so that a bad one fails when a stage or a sampler is built.

Stages are lazy, so without these a mistake would show only in the middle of an epoch, in a worker,
and far from the line that made it. `name` is always the argument's name, for the message.
"""

import os
import re
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset

from seqloader.base.messages import type_name

# One slash is enough, as `Path` drops the second. One letter would be a drive of Windows.
_SCHEME = re.compile(r"(?:\w+::)*([A-Za-z][\w+.-]+):[/\\]")


def check_sequence(sequence: Any, user: str = "A stage") -> None:
    """Refuse what cannot be indexed by position, or has no length. `user` is what needs it."""
    advice = "Pass a list, an array or a map-style dataset."
    name = type_name(sequence)
    if isinstance(sequence, Mapping | IterableDataset) or not hasattr(sequence, "__getitem__"):
        raise TypeError(f"{user} needs a sequence, and a {name} is not one. {advice}")
    if hasattr(type(sequence), "iloc"):
        raise TypeError(f"A pandas {name} is indexed by label. Pass its `.to_numpy()` instead.")
    try:
        len(sequence)
    except TypeError:
        raise TypeError(f"{user} needs a length, and this {name} has none. {advice}") from None


def check_callable(name: str, function: object) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be callable, and a {type_name(function)} is not")


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_count(value: Any) -> bool:
    return is_integer(value) and value >= 1


def integer(name: str, value: Any, at_least: int) -> int:
    """The value as an `int`, if it is an integer of at least `at_least`."""
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < at_least:
        raise ValueError(f"{name} must be at least {at_least}, not {value}")
    return int(value)


def non_negative(name: str, value: Any) -> int:
    """Like `integer`, for the loader and its wrappers, where a wrong type is a ValueError too."""
    if not is_integer(value) or value < 0:
        raise ValueError(f"{name} must be a non-negative integer, not {value!r}")
    return int(value)


def as_indices(key: Any, length: int) -> NDArray[np.int64]:
    """A copy of some indices, or the places of a mask, as positions from the start."""
    given = np.asarray(key.cpu() if isinstance(key, torch.Tensor) else key)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise TypeError(
            "Indices must be a flat sequence of integers, or a mask. These have shape "
            f"{given.shape} and dtype {given.dtype}."
        )
    if given.dtype.kind == "b":
        if len(given) != length:
            raise IndexError(f"a mask of {len(given)} does not fit {length} items")
        return given.nonzero()[0]
    for extreme in (int(given.min()), int(given.max())) if given.size else ():
        if not -length <= extreme < length:
            raise IndexError(f"index {extreme} is out of range for {length} items")
    indices = given.astype(np.int64)
    indices[indices < 0] += length
    return indices


def local_folder(name: str, path: str | os.PathLike[str]) -> Path:
    """The absolute path of the argument called `name`, which may not be a URL.

    As a path, `s3://bucket` would be a folder called `s3:` on this machine's disk.
    """
    if url := _SCHEME.match(os.fspath(path)):  # the rest of it may hold a password
        raise ValueError(
            f"{name} must be a folder on a local or mounted disk, not a {url[1]}:// URL. Pass "
            "such a path, and copy the folder to or from the store yourself."
        )
    return Path(path).expanduser().absolute()
