"""Converters that visit every leaf of a nested batch and keep its containers."""

from functools import singledispatch
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.batches.containers import map_children
from seqloader.batches.dispatch import extension_point, user_handler
from seqloader.batches.memory import TORCH_DTYPES, native


@extension_point
@singledispatch
def into_tensors(batch: Any) -> Any:
    """Turn the numpy leaves of a batch into tensors, sharing their memory where torch can.

    A structured array becomes a dict of its fields. Leaves that no tensor can hold pass through.

    >>> into_tensors({"ids": np.arange(3), "name": "first"})
    {'ids': tensor([0, 1, 2]), 'name': 'first'}
    """
    return map_children(into_tensors, batch)


@into_tensors.register(np.ndarray)
def _array_into_tensor(array: NDArray[Any]) -> Any:
    if array.dtype.names:
        return {name: into_tensors(array[name]) for name in array.dtype.names}
    dtype = native(array.dtype)
    if dtype not in TORCH_DTYPES:
        return array
    torch_can_share = (
        array.flags.writeable
        and array.dtype.isnative
        and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    )
    return torch.from_numpy(array if torch_can_share else array.astype(dtype, order="C"))


@into_tensors.register(np.generic)
def _scalar_into_tensor(scalar: np.generic) -> Any:
    convertible = scalar.dtype.names or scalar.dtype in TORCH_DTYPES
    return _array_into_tensor(np.array(scalar)) if convertible else scalar


_BUILTIN_CONVERTERS = dict(into_tensors.registry)


def registered_into_tensors(batch: Any) -> Any:
    """`into_tensors` for only those types that users added, so that other numpy stays numpy."""
    if into_tensors.registry == _BUILTIN_CONVERTERS:
        return batch
    if convert := user_handler(into_tensors, type(batch)):
        return convert(batch)
    return map_children(registered_into_tensors, batch)


@extension_point
@singledispatch
def pin_memory(batch: Any) -> Any:
    """Copy the tensors of a batch into page-locked memory, which needs an accelerator.

    An object with a `pin_memory()` method pins itself. Other leaves pass through.

    >>> pin_memory({"name": "first"})
    {'name': 'first'}
    """
    if hasattr(batch, "pin_memory"):
        return batch.pin_memory()
    return map_children(pin_memory, batch)


def why_not_pin() -> str | None:
    """What keeps this machine from pinning memory, in the words of torch's own warning."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return "no accelerator is found"
    return "not supported on MPS" if accelerator.type == "mps" else None
