"""Getting a batch to its device: sent on the reading thread, and received on the training one."""

from collections import deque
from types import ModuleType
from typing import Any

import torch

from seqloader.base import torch_internals
from seqloader.base.dispatch import user_handler
from seqloader.batches.containers import contents
from seqloader.batches.convert import into_tensors, moves_itself, pin_memory, to_device

_OBJECT_DEPTH = 6
_PLAIN = {str, bytes, int, float, bool, type(None)}


class Transfer:
    """Moves batches to a device: `send` runs on the reading thread, `receive` on the caller's."""

    def __init__(self, device: torch.device, dtype: torch.dtype | None) -> None:
        self.device = device
        self._arguments = (device,) if dtype is None else (device, dtype)

    def send(self, batch: Any) -> Any:
        return to_device(batch, *self._arguments)

    def release_source(self) -> None:
        """Wait until the batch that was sent last has been read, as its source may refill it."""

    def receive(self, sent: Any) -> Any:
        return sent


class LateTransfer(Transfer):
    """Moves batches in `receive`, for a device such as MPS that may not be thread-safe."""

    def send(self, batch: Any) -> Any:
        return batch

    def receive(self, sent: Any) -> Any:
        return super().send(sent)


class CudaTransfer(Transfer):
    """Pins batches and copies them on a side stream, so that the copies overlap with training."""

    def __init__(self, device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__(device, dtype)
        # Always the same one: torch keeps freed memory apart for each stream.
        self._stream = torch.cuda.Stream(device)
        self._unfinished: torch.cuda.Event | None = None

    def send(self, batch: Any) -> tuple[Any, torch.cuda.Event]:
        with torch.cuda.device(self.device):
            pinned = pin_memory(into_tensors(batch))
            if already_there := self._tensors_in(pinned):
                self._stream.wait_stream(torch.cuda.current_stream())
                for tensor in already_there:
                    tensor.record_stream(self._stream)
            with torch.cuda.stream(self._stream):
                moved, copied = super().send(pinned), self._stream.record_event()
        if moved is not pinned or len(self._tensors_in(moved)) > len(already_there):
            self._unfinished = copied
        return moved, copied

    def release_source(self) -> None:
        copied, self._unfinished = self._unfinished, None
        if copied is not None:
            copied.synchronize()

    def receive(self, sent: tuple[Any, torch.cuda.Event]) -> Any:
        batch, copied = sent
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(copied)
        for tensor in self._tensors_in(batch):
            # Or a later copy could be given its memory while kernels are still reading it.
            tensor.record_stream(stream)
        return batch

    def _tensors_in(self, batch: Any) -> list[torch.Tensor]:
        """A batch's tensors on our device, even inside objects that other code moves."""
        found: list[torch.Tensor] = []
        seen: dict[int, Any] = {}  # it holds the values, or their ids could be used again
        # With each value, how many levels of attributes are left. It is 0 outside such objects.
        waiting = deque([(batch, 0)])
        while waiting:
            value, depth = waiting.popleft()
            if type(value) in _PLAIN or id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, torch.Tensor):
                found += dense_parts(value) if value.device == self.device else ()
                continue
            if not depth and (moves_itself(value) or user_handler(to_device, type(value))):
                depth = _OBJECT_DEPTH
            waiting += [(part, depth) for part in (contents(value) or {}).values()]
            waiting += [(part, depth - 1) for part in _attributes(value)] if depth > 1 else ()
        return found


def _attributes(value: Any) -> list[Any]:
    """The values in an object's `__dict__` and `__slots__`."""
    if isinstance(value, type | ModuleType):
        return []
    state = object.__getstate__(value)
    groups: Any = state if isinstance(state, tuple) else [state]
    return [each for group in groups if group for each in group.values()]


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold a tensor's memory, as `record_stream` takes no other kind."""
    if tensor.layout is torch.sparse_coo:
        return torch_internals.coo_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.layout is torch.jagged:
        parts = tensor.values(), tensor.offsets(), tensor.lengths()  # type: ignore[attr-defined]
        return [part for part in parts if part is not None]
    return [tensor.values() if tensor.is_nested else tensor]


def transfer_to(device: torch.device, dtype: torch.dtype | None) -> Transfer:
    kinds = {"cuda": CudaTransfer, "cpu": Transfer, "meta": Transfer}
    return kinds.get(device.type, LateTransfer)(device, dtype)
