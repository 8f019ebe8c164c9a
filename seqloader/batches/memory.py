"""Where a collate writes its result, and which arrays and tensors can be written there.

A collate asks a `Memory` for each array that it fills. In a worker process that is a slot of shared
memory, and anywhere else it is `HEAP`, so one collate serves both.
"""

import math
import os
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

# The dtypes that numpy and torch both have, in native byte order.
TORCH_DTYPES: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(name): getattr(torch, name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
NUMPY_DTYPES = {torch_dtype: dtype for dtype, torch_dtype in TORCH_DTYPES.items()}
STAY_IN_NUMPY = "mMSUT"  # the kinds of durations, dates and strings, which no tensor can hold
# Up to this size, numpy takes longer to set up an array's copy than a second copy takes.
_SMALL_BYTES = 4096
MIN_BYTES = 1 << 22  # of a buffer that is worth recycling
_MAX_BUFFERS = 8
_ALIGNMENT = 64  # as torch's allocator has it

Bytes = NDArray[np.uint8]
_Entry = tuple[memoryview, weakref.ref[Bytes]]


class Memory(Protocol):
    """The destination of one batch: it hands out uninitialised, contiguous arrays and tensors."""

    def array(self, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]: ...
    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor: ...


class Recycler:
    """Reuses the memory of large batches that are made in the training process.

    malloc gives each large block back to the system, so every batch would pay a fault for each
    page. This keeps the buffers that it handed out last, each with a weak reference to its user,
    and hands one out again once nothing refers to it. An epoch holds the recycler, so the buffers
    are freed when that ends.
    """

    def __init__(self) -> None:
        self._buffers: deque[_Entry] = deque(maxlen=_MAX_BUFFERS)

    def allocate(self, size: int) -> Bytes:
        """Bytes that are not handed out again while this array, or any view of it, lives."""
        if (buffer := self._take_spare(size)) is None:
            fresh = np.empty(size + _ALIGNMENT, np.uint8)
            buffer = fresh[-fresh.ctypes.data % _ALIGNMENT :][:size].data
        # An array over a memoryview is the base of all its views, which one over an array is not.
        region = np.frombuffer(buffer, np.uint8, size)
        self._buffers.append((buffer, weakref.ref(region)))
        return region

    def _take_spare(self, size: int) -> memoryview | None:
        """A free buffer of about that size. If there is none, all the free ones are let go."""
        unfit: list[_Entry] = []
        for _ in range(len(self._buffers)):
            try:
                buffer, user = entry = self._buffers.popleft()  # so no other thread can take it
            except IndexError:
                break
            if user() is not None:
                self._buffers.append(entry)
            elif size <= len(buffer) <= 1.25 * size:
                self._buffers.extend(unfit)
                return buffer
            else:
                unfit.append(entry)
        return None


_current: weakref.WeakValueDictionary[int, Recycler] = weakref.WeakValueDictionary()


def recycler() -> Recycler:
    """This process's recycler. It keeps its buffers only for as long as a caller holds it."""
    return _current.setdefault(os.getpid(), Recycler())


class _Heap:
    """Ordinary memory, for a batch that stays in its process. Large buffers are recycled."""

    def array(self, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        array = np.empty(tuple(shape), dtype)  # no page of a large one is touched
        if array.nbytes < MIN_BYTES or array.dtype not in TORCH_DTYPES:
            return array
        return recycler().allocate(array.nbytes).view(array.dtype).reshape(array.shape)

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if dtype in NUMPY_DTYPES and math.prod(shape) * dtype.itemsize >= MIN_BYTES:
            return torch.from_numpy(self.array(shape, NUMPY_DTYPES[dtype]))
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")


class _HeldHeap(_Heap):
    """The same, for a loader that was asked for workers but starts none.

    Its batches must be as safe to put on a queue as a worker's are. `held_tensor` says why.
    """

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if dtype not in NUMPY_DTYPES:  # it has no numpy views to spoil
            return super().tensor(shape, dtype)
        return held_tensor(self.array(shape, NUMPY_DTYPES[dtype]))


HEAP: Memory = _Heap()
HELD_HEAP: Memory = _HeldHeap()
HEAPS = HEAP, HELD_HEAP


def held_tensor(array: NDArray[Any], tensor: torch.Tensor | None = None) -> torch.Tensor:
    """A tensor over an array's memory, made to keep that for as long as any view of it lives.

    A queue, like `share_memory_()`, moves a tensor and lets go of its old memory, though a
    `.numpy()` view still points there. A batch of torch's workers is shared already, and stays put.
    """
    tensor = torch.from_numpy(array) if tensor is None else tensor
    tensor.untyped_storage().memory = array  # type: ignore[attr-defined]
    return tensor


def join_small(arrays: Sequence[Any], ragged: bool = False) -> NDArray[Any] | None:
    """Small arrays of one dtype and shape, stacked, or if `ragged` such vectors end to end.

    Joining their bytes takes half as long as `np.concatenate`. It gives None for anything else.
    """
    array_type, shape, dtype = np.ndarray, arrays[0].shape, arrays[0].dtype
    if arrays[0].nbytes > _SMALL_BYTES or dtype not in TORCH_DTYPES:
        return None
    for each in arrays:
        if type(each) is not array_type or each.dtype is not dtype:
            return None
        if each.ndim != 1 if ragged else each.shape != shape:
            return None
    try:
        joined = bytearray().join(arrays)
    except TypeError:  # one of them is not contiguous
        return None
    shape = (len(joined) // dtype.itemsize,) if ragged else (len(arrays), *shape)
    return np.ndarray(shape, dtype, joined) if joined else None


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype` in this machine's byte order, which is the only one that torch accepts."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def integers_like(dtype: torch.dtype) -> torch.dtype:
    """Integers of the same size, as which numpy can carry a dtype that it lacks."""
    return {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]


def is_plain_array(cls: type) -> bool:
    """Whether `cls` is numpy's array, in memory or mapped, with no other meaning of its own."""
    return cls is np.ndarray or issubclass(cls, np.memmap)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor is ordinary elements in ordinary CPU memory."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )
