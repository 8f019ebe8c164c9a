"""How a batch passes between processes: its tensors and arrays in a slot, the rest as a pickle.

In the worker, an `Arena` hands out the slot's memory, so a collate stacks samples straight into it.
`serialize` copies in whatever lies elsewhere, and says where each leaf is. A flat list or dict of
tensors needs no pickle at all.

In the training process, `deserialize` rebuilds the leaves as views of the slot. It does so while
unpickling, which reaches the tensors inside users' objects, leaves a custom collate's arrays as
arrays, and spares a walk over every batch. Small leaves are copied out, so that keeping a batch's
labels does not hold its slot. Each tensor's storage also refers to the array under it: a queue
moves a tensor to new memory, and that reference keeps the old for its `.numpy()` views.
"""

import math
import mmap
from collections.abc import Sequence
from operator import index
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from seqloader.batches.memory import HEAP, NUMPY_DTYPES, held_tensor, is_dense, is_plain_array
from seqloader.workers import pickling
from seqloader.workers.shared_memory import Segment, SlotLease, address_of

Leaf = torch.Tensor | NDArray[Any]
Bytes = mmap.mmap | bytearray | NDArray[np.uint8]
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


def view_array(
    buffer: Bytes, offset: int, shape: Sequence[int], dtype: np.dtype[Any]
) -> NDArray[Any]:
    return np.ndarray(shape, dtype, buffer, offset)


def view_tensor(
    buffer: Bytes, offset: int, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """A tensor whose storage is just its own bytes, so that `torch.save` writes no others."""
    if dtype in NUMPY_DTYPES:  # this way takes half the time
        return torch.from_numpy(view_array(buffer, offset, shape, NUMPY_DTYPES[dtype]))
    flat = torch.frombuffer(buffer, dtype=dtype, count=math.prod(shape), offset=offset)
    return flat.resize_(shape)  # unlike `view`, this gives a tensor that is not a view to autograd


def copy_to(buffer: Bytes, offset: int, leaf: Leaf) -> None:
    if isinstance(leaf, torch.Tensor):
        view_tensor(buffer, offset, leaf.shape, leaf.dtype).copy_(leaf)
    else:
        view_array(buffer, offset, leaf.shape, leaf.dtype)[...] = leaf


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


# A pickle longer than this goes in the slot too, so that the worker need not wait on the socket.
_LONG_PICKLE = 1 << 14
# A leaf under this size, or far smaller than its batch's largest, is copied out of the slot.
_SMALL_LEAF = 1 << 14
_MINOR_SHARE = 1 / 4

# A leaf's offset, size, shape and dtype. A torch dtype goes by its name, which pickles faster.
Placement = tuple[int, int, tuple[int, ...], Any]
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}
_DTYPE_NAMES: dict[Any, str] = {dtype: name for name, dtype in _DTYPES.items()}


class SerializedBatch(NamedTuple):
    """A batch, or a sampler's keys, in the form that passes between processes."""

    # A pickle, or None if that is the last leaf. For a flat batch, its keys or else its length.
    structure: bytes | list[str] | int | None
    leaves: list[Placement]
    inline: bytearray | None  # the leaves' bytes, if they are not in a slot
    shortage: str | None = None  # why they are not


def serialize(arena: Arena | None, reduce_other: pickling.Reducer, value: Any) -> SerializedBatch:
    """Take a value apart, and place its leaves in the arena, or inline if that cannot be done."""
    if arena is not None and (flat := _serialize_flat(arena, value)):
        return flat
    leaves: list[Leaf] = []

    def reduce(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return _reduce_tensor(part, leaves)
        if is_plain_array(type(part)):
            return _reduce_array(part, leaves)
        if reducer := pickling.forking_reducer(type(part)):
            return reducer(part)
        return reduce_other(part)

    pickled = pickling.dumps(value, reduce)
    in_slot = arena is not None and len(pickled) > _LONG_PICKLE
    if in_slot:
        leaves.append(np.frombuffer(pickled, np.uint8))
    offsets = arena.place(leaves) if arena is not None and leaves else None
    inline = None
    if offsets is None:
        inline, offsets = _lay_out_inline(leaves)
    placements = list(map(_placement, offsets, leaves))
    return SerializedBatch(
        None if in_slot else pickled, placements, inline, arena.shortage if arena else None
    )


def deserialize(serialized: SerializedBatch, lease: SlotLease | None = None) -> Any:
    """Rebuild a value. Its large leaves are views, which hold the lease's slot while they live."""
    if lease is None or serialized.inline is not None:
        region, may_view = np.frombuffer(serialized.inline or b"", np.uint8), False
    else:
        may_view = lease.slots.can_hold_more()
        region = lease.view(sum([size for _, size, _, _ in serialized.leaves]))
    placements, structure = serialized.leaves, serialized.structure
    if structure is None:
        *placements, (offset, size, _, _) = placements
        structure = region[offset : offset + size].tobytes()
    largest = max([size for _, size, _, _ in placements], default=0)
    min_view_size = max(_SMALL_LEAF, largest * _MINOR_SHARE)
    leaves = [
        _view(region, offset, shape, dtype)
        if may_view and size >= min_view_size
        else _copy(region, offset, size, shape, dtype)
        for offset, size, shape, dtype in placements
    ]
    if isinstance(structure, bytes):
        return pickling.loads(structure, leaves)
    return leaves if isinstance(structure, int) else dict(zip(structure, leaves, strict=True))


def _serialize_flat(arena: Arena, value: Any) -> SerializedBatch | None:
    """Serialize a list or dict of tensors that lie in the slot, or return None for anything else.

    Most batches are of that kind, and need no pickle.
    """
    if type(value) is dict and set(map(type, value)) == {str}:
        structure, leaves = list(value), list(value.values())
    elif type(value) is list:
        structure, leaves = len(value), value  # type: ignore[assignment]
    else:
        return None
    placements = {}
    for leaf in leaves:
        is_plain = type(leaf) is torch.Tensor and is_dense(leaf) and not leaf.requires_grad
        if not is_plain or (offset := arena.offset_of(leaf)) is None or offset in placements:
            return None
        placements[offset] = _placement(offset, leaf)
    return SerializedBatch(structure, list(placements.values()), None) if placements else None


def _placement(offset: int, leaf: Leaf) -> Placement:
    dtype = _DTYPE_NAMES[leaf.dtype] if isinstance(leaf, torch.Tensor) else leaf.dtype
    return offset, leaf.nbytes, tuple(leaf.shape), dtype


def _lay_out_inline(leaves: list[Leaf]) -> tuple[bytearray, list[int]]:
    inline, offsets, end = bytearray(footprint(leaves)), [], 0
    for leaf in leaves:
        copy_to(inline, end, leaf)
        offsets.append(end)
        end += aligned(leaf.nbytes)
    return inline, offsets


def _view(region: NDArray[np.uint8], offset: int, shape: tuple[int, ...], dtype: Any) -> Leaf:
    if type(dtype) is str:
        return held_tensor(region, view_tensor(region, offset, shape, _DTYPES[dtype]))
    return view_array(region, offset, shape, dtype)


def _copy(
    region: NDArray[np.uint8], offset: int, size: int, shape: tuple[int, ...], dtype: Any
) -> Leaf:
    if type(dtype) is not str:
        return view_array(region, offset, shape, dtype).copy()
    # torch's own copy would wake its thread pool, which then spins on the workers' cores.
    own = np.empty(size + ALIGNMENT, np.uint8)
    start = -address_of(own) % ALIGNMENT
    own.data[start : start + size] = region.data[offset : offset + size]
    return held_tensor(own, view_tensor(own, start, shape, _DTYPES[dtype]))


def _reduce_tensor(tensor: torch.Tensor, leaves: list[Leaf]) -> Any:
    cls = type(tensor)
    if cls is not torch.Tensor:
        if not _is_plain_subclass(cls):
            return NotImplemented
        return _as_subclass, (tensor.as_subclass(torch.Tensor), cls, vars(tensor))
    if not is_dense(tensor):
        return NotImplemented  # torch's own pickling takes these apart
    if not tensor.numel():
        return _empty_tensor, (tuple(tensor.shape), tensor.dtype, tensor.requires_grad)
    if tensor.is_contiguous() and not tensor.requires_grad:
        return pickling.reduce_out_of_band(tensor, leaves)
    # Sending the axes from outermost to innermost keeps a layout such as channels_last.
    axes = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
    if 0 in tensor.stride():
        axes.sort()
    leaf = pickling.out_of_band(tensor.detach().permute(axes), leaves)
    return _restore_tensor, (leaf, np.argsort(axes).tolist(), tensor.requires_grad)


def _is_plain_subclass(cls: type) -> bool:
    """Whether it neither pickles its own way nor wraps other tensors, as a jagged tensor does."""
    hooks = ("__reduce_ex__", "__getstate__", "__setstate__", "__torch_dispatch__")
    return all(getattr(cls, name) is getattr(torch.Tensor, name) for name in hooks)


def _empty_tensor(shape: tuple[int, ...], dtype: torch.dtype, requires_grad: bool) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", requires_grad=requires_grad)


def _restore_tensor(leaf: torch.Tensor, axes: list[int], requires_grad: bool) -> torch.Tensor:
    return leaf.permute(axes).detach().requires_grad_(requires_grad)


def _as_subclass(tensor: torch.Tensor, cls: type[torch.Tensor], state: dict[str, Any]) -> Any:
    result = tensor.as_subclass(cls)
    vars(result).update(state)
    return result


def _reduce_array(array: NDArray[Any], leaves: list[Leaf]) -> Any:
    if array.dtype.hasobject or not array.nbytes:
        return np.asarray(array).__reduce__()  # the newest protocol would keep it read-only
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        return np.transpose, (pickling.out_of_band(array.T, leaves),)
    return pickling.reduce_out_of_band(array, leaves)
