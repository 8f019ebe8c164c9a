"""The worker's side of a slot: placing one batch's leaves in it, and growing it if need be."""

import math
from collections.abc import Sequence
from operator import index
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from seqloader.batches.memory import HEAP, NUMPY_DTYPES
from seqloader.workers.shared_memory import Segment

Leaf = torch.Tensor | NDArray[Any]
ALIGNMENT = 64


class Arena:
    """A `Memory` that allocates from a slot, and swaps in a larger segment if that is too small."""

    def __init__(self, segment: Segment | None, expected: int = 0) -> None:
        self.segment = segment
        self.used = 0
        self.grown = False
        self.shortage: str | None = None  # why it could not grow
        self._expected = expected

    def array(self, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        shape, dtype = tuple(map(index, shape)), np.dtype(dtype)
        offset = None if dtype.hasobject else self._claim(math.prod(shape) * dtype.itemsize)
        if offset is None or self.segment is None:
            return HEAP.array(shape, dtype)
        return view_array(self.segment.buffer, offset, shape, dtype)

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        shape = tuple(map(index, shape))  # a collate's may hold tensors or numpy's integers
        offset = self._claim(math.prod(shape) * dtype.itemsize)
        if offset is None or self.segment is None:
            return HEAP.tensor(shape, dtype)
        return view_tensor(self.segment.buffer, offset, shape, dtype)

    def place(self, leaves: Sequence[Leaf]) -> list[int] | None:
        """Copy in the leaves that lie elsewhere, and return all offsets. None if out of memory."""
        offsets = [self.offset_of(leaf) for leaf in leaves]
        if None not in offsets:
            return cast(list[int], offsets)
        outside = [leaf for leaf, offset in zip(leaves, offsets, strict=True) if offset is None]
        if not self._fits(footprint(outside)):
            if not self._grow(footprint(leaves)):
                return None
            offsets = [None] * len(leaves)
        return [
            self._copy_in(leaf) if offset is None else offset
            for leaf, offset in zip(leaves, offsets, strict=True)
        ]

    def _copy_in(self, leaf: Leaf) -> int:
        assert self.segment is not None
        offset = self.used
        self.used += aligned(leaf.nbytes)
        copy_to(self.segment.buffer, offset, leaf)
        return offset

    def offset_of(self, leaf: Leaf) -> int | None:
        """Where a leaf lies in the slot, or None if it has to be copied there."""
        # A collate may have made another kind of view of what it has stacked.
        if isinstance(leaf, torch.Tensor):
            is_plain = leaf.is_contiguous() and not (leaf.is_conj() or leaf.is_neg())
            address = leaf.data_ptr() if is_plain else 0
        else:
            address = leaf.ctypes.data if leaf.flags.c_contiguous else 0
        offset = -1 if self.segment is None else address - self.segment.address
        return offset if 0 <= offset < self.used else None

    def _claim(self, size: int) -> int | None:
        if not size:
            return None
        # Growing once is enough here: `place` knows the total, and collects what went elsewhere.
        if not self._fits(size) and (self.grown or not self._grow(self.used + size)):
            return None
        offset = self.used
        self.used += aligned(size)
        return offset

    def _fits(self, size: int) -> bool:
        return self.segment is not None and self.used + size <= self.segment.size

    def _grow(self, size: int) -> bool:
        if self.shortage is not None:
            return False
        size = max(size, self._expected)
        try:
            # The headroom is for the labels that follow, and for batches that vary in size.
            segment = Segment.create(size + (size // 8 if self.segment else 0) + (1 << 16))
            segment.address  # noqa: B018  # mapping can fail too
        except OSError as error:
            self.shortage = str(error)
            return False
        self.segment, self.used, self.grown = segment, 0, True
        return True


def footprint(leaves: Sequence[Leaf]) -> int:
    """The bytes that the leaves take in a slot, with their alignment."""
    return sum(aligned(leaf.nbytes) for leaf in leaves)


def view_array(buffer: Any, offset: int, shape: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.ndarray(shape, dtype, buffer, offset)


def view_tensor(buffer: Any, offset: int, shape: Any, dtype: torch.dtype) -> torch.Tensor:
    """A tensor whose storage is just its own bytes, so that `torch.save` writes no others."""
    if dtype in NUMPY_DTYPES:  # this way takes half the time
        return torch.from_numpy(view_array(buffer, offset, shape, NUMPY_DTYPES[dtype]))
    flat = torch.frombuffer(buffer, dtype=dtype, count=math.prod(shape), offset=offset)
    return flat.resize_(shape)  # unlike `view`, this gives a tensor that is not a view to autograd


def copy_to(buffer: Any, offset: int, leaf: Leaf) -> None:
    if isinstance(leaf, torch.Tensor):
        view_tensor(buffer, offset, leaf.shape, leaf.dtype).copy_(leaf)
    else:
        view_array(buffer, offset, leaf.shape, leaf.dtype)[...] = leaf


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
