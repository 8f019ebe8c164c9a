"""Converters that visit every leaf of a nested batch and keep its containers.

Each is a singledispatch function, on which a user can register a type of their own. None changes
the batch that it is given, since the dataset may still hold parts of that.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial, singledispatch
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import PackedSequence

from seqloader.base import accelerators
from seqloader.base.dispatch import extension_point, user_handler
from seqloader.base.messages import add_note, type_name
from seqloader.base.stored import stored_as
from seqloader.batches.containers import contents, map_children, refillable_copy
from seqloader.batches.memory import NUMPY_DTYPES, TORCH_DTYPES, is_dense, native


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


BUILTIN_CONVERTERS = dict(into_tensors.registry)


@stored_as("registered_into_tensors")
def registered_into_tensors(batch: Any) -> Any:
    """`into_tensors` for only those types that users added, so that other numpy stays numpy."""
    if into_tensors.registry == BUILTIN_CONVERTERS:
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
    if isinstance(batch, torch.Tensor) and not batch.is_cpu:
        return batch
    if isinstance(batch, torch.Tensor) and is_dense(batch) and 0 in batch.stride():
        batch = batch.contiguous()  # pinning keeps the strides, and cannot write to such a copy
    if isinstance(batch, torch.Tensor):
        return accelerators.pin(batch)
    if hasattr(batch, "pin_memory"):
        return batch.pin_memory()
    return map_children(pin_memory, batch)


@extension_point
@singledispatch
def to_device(batch: Any, device: torch.device | str, dtype: torch.dtype | None = None) -> Any:
    """Move a batch's tensors and numpy arrays to a device, casting floating-point ones to `dtype`.

    An object with a `to()` method moves itself. A structured array becomes a dict of its fields.
    Other leaves pass through.

    >>> to_device([np.zeros(1), np.arange(2), "text"], "cpu", torch.half)
    [tensor([0.], dtype=torch.float16), tensor([0, 1]), 'text']
    """
    # Without a dtype, a registered function need not take one.
    arguments = (device,) if dtype is None else (device, dtype)
    if isinstance(batch, np.ndarray | np.generic):
        converted = into_tensors(batch)
        return batch if converted is batch else to_device(converted, *arguments)
    if moves_itself(batch):
        if dtype is not None and _may_lack_float64(device):
            batch = _cast(batch, dtype)
        moved = _arrays_to_device(arguments, _moved_by_itself(batch, device))
        return moved if dtype is None else _cast(moved, dtype)
    return map_children(lambda child: to_device(child, *arguments), batch)


def moves_itself(value: Any) -> bool:
    """Whether `to_device` leaves an object to its own `to()` method.

    A mapping is walked instead, which also reaches its numpy arrays, unless it has a device of its
    own, to which it would move back whatever is put in it.
    """
    if not callable(getattr(type(value), "to", None)):
        return False
    return not isinstance(value, Mapping) or hasattr(type(value), "device")


def _moved_by_itself(value: Any, device: torch.device | str) -> Any:
    value = _copy_if_possible(value)  # many move in place, and the dataset may hold this one
    try:
        moved = value.to(device)
    except Exception as error:
        name = type_name(value)
        add_note(error, f"To move a {name} in another way, use seqloader.to_device.register.")
        raise
    return value if moved is None else moved


def _arrays_to_device(arguments: tuple[Any, ...], value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return to_device(value, *arguments)
    return map_children(partial(_arrays_to_device, arguments), value)


def _may_lack_float64(device: torch.device | str) -> bool:
    """Whether to cast before a move, as for Apple's GPUs. CUDA casts after, from pinned memory."""
    return torch.device(device).type not in ("cpu", "cuda")


def _cast(value: Any, dtype: torch.dtype, owners: tuple[int, ...] = ()) -> Any:
    """Cast the floating-point tensors in an object, whose `to()` may take no dtype, or cast all."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if id(value) in owners:
        return value
    cast = partial(_cast, dtype=dtype, owners=(*owners, id(value)))
    if contents(value) is not None or not (moves_itself(value) and hasattr(value, "__dict__")):
        return map_children(cast, value)
    clone = _copy_if_possible(value)
    vars(clone).update(map_children(cast, vars(clone)))
    return clone


def _copy_if_possible(value: Any) -> Any:
    with suppress(Exception):
        return refillable_copy(value)
    return value


@to_device.register(torch.Tensor)
def _tensor_to_device(tensor: torch.Tensor, device: Any, dtype: torch.dtype | None = None) -> Any:
    if dtype is not None and tensor.dtype is torch.float64 and _may_lack_float64(device):
        tensor = tensor.to(dtype)
    # Only a copy out of pinned memory is both safe and worth leaving unfinished.
    can_overlap = tensor.is_cpu and torch.device(device).type == "cuda" and tensor.is_pinned()
    moved = tensor.to(device, non_blocking=can_overlap)
    return moved.to(dtype) if dtype is not None and moved.is_floating_point() else moved


@to_device.register(PackedSequence)
def _packed_to_device(packed: PackedSequence, device: Any, dtype: torch.dtype | None = None) -> Any:
    # Its batch sizes have to stay on the CPU.
    data, *orders = to_device([packed.data, *packed[2:]], device, dtype)
    return PackedSequence(data, packed.batch_sizes, *orders)


@extension_point
@singledispatch
def to_numpy(batch: Any) -> Any:
    """Turn the tensors of a batch into numpy arrays, sharing their memory if it is on the CPU.

    A floating-point dtype that numpy lacks becomes float32. Other leaves pass through.

    >>> to_numpy({"ids": torch.arange(3), "name": "first"})
    {'ids': array([0, 1, 2]), 'name': 'first'}
    """
    return map_children(to_numpy, batch)


@to_numpy.register(torch.Tensor)
def _tensor_to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    needs_widening = tensor.is_floating_point() and tensor.dtype not in NUMPY_DTYPES
    return (tensor.float() if needs_widening else tensor).numpy(force=True)


@to_numpy.register(PackedSequence)
def _keep_packed(packed: PackedSequence) -> PackedSequence:
    return packed  # it can hold only tensors
