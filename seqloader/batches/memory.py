"""Where a collate writes its result."""

from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

# The dtypes that numpy and torch both have, in native byte order.
TORCH_DTYPES: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(name): getattr(torch, name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
NUMPY_DTYPES = {torch_dtype: dtype for dtype, torch_dtype in TORCH_DTYPES.items()}


class Memory(Protocol):
    """A place for uninitialised, contiguous leaves. Where one is optional, None means the heap."""

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]: ...
    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor: ...


def empty_array(
    shape: tuple[int, ...], dtype: np.dtype[Any], memory: Memory | None
) -> NDArray[Any]:
    return np.empty(shape, dtype) if memory is None else memory.array(shape, dtype)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor is ordinary elements in ordinary CPU memory."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )
