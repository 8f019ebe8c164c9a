"""`DevicePrefetch`: batches that are already on the device when the loop asks for them."""

import copy
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from seqloader.wrappers.base import LoaderWrapper, end_epoch, is_count
from seqloader.wrappers.read_ahead import ReadAhead
from seqloader.wrappers.transfers import Transfer, transfer_to


class DevicePrefetch(LoaderWrapper):
    """Any iterable of batches, read ahead on a thread and passed through `to_device`.

    Other attributes are the loader's. Starting an epoch ends the one before.

    >>> list(DevicePrefetch([{"x": torch.ones(1), "name": "first"}], "cpu", dtype=torch.half))
    [{'x': tensor([1.], dtype=torch.float16), 'name': 'first'}]

    Args:
        device: by default the current accelerator, or the CPU if there is none.
        depth: how many batches are kept ready.
        dtype: what floating-point leaves are cast to.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device | str | int | None = None,
        depth: int = 2,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(loader)
        if not is_count(depth):
            raise ValueError(f"depth must be a positive integer, not {depth!r}")
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
            raise ValueError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
        self.device = _usable(device)
        self.depth = int(depth)
        self.dtype = dtype
        self._transfer: Transfer | None = None
        self._thread: Any = None
        self._delivered: list[Any] = []  # holds the loader's state, while an epoch is under way

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self._stop(patience=None)  # two threads must never share the loader's iterator
        self._transfer = self._transfer or transfer_to(_with_index(self.device), self.dtype)
        batches = iter(self._source)
        self._delivered = [_state_of(self._source)]
        reader = ReadAhead(partial(_fetch, self._source, batches, self._transfer), self.depth)
        self._thread = reader.thread
        return _Epoch(reader, batches, self._transfer, self._delivered)

    def state_dict(self) -> Any:
        """The loader's state as it was after the last batch that we delivered."""
        if not self._delivered:
            return self._source.state_dict()
        if isinstance(state := self._delivered[0], Exception):
            raise state
        return copy.deepcopy(state)

    def load_state_dict(self, state_dict: Any) -> None:
        """Load a state into the loader."""
        self._stop(patience=None)
        self._delivered = []
        self._source.load_state_dict(state_dict)

    def close(self) -> None:
        self._stop(patience=0.5)
        super().close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_transfer": None, "_thread": None}

    def _stop(self, patience: float | None) -> None:
        if self._thread is not None:
            self._thread.stop(patience)


class _Fetched(NamedTuple):
    sent: Any = None
    state: Any = None
    error: BaseException | None = None


def _fetch(source: Any, batches: Iterator[Any], transfer: Transfer) -> tuple[_Fetched, bool]:
    try:
        return _Fetched(transfer.send(next(batches)), _state_of(source)), False
    except StopIteration:
        return _Fetched(error=StopIteration()), True
    except BaseException as error:
        return _Fetched(error=error), False


def _state_of(source: Any) -> Any:
    """Its state or the error in taking it, which must not stop a run that never asks."""
    try:
        return source.state_dict()
    except Exception as error:
        return error.with_traceback(None)


class _Epoch:
    def __init__(
        self, reader: ReadAhead, batches: Iterator[Any], transfer: Transfer, delivered: list[Any]
    ) -> None:
        self._reader: ReadAhead | None = reader
        self._batches = batches
        self._transfer = transfer
        self._delivered = delivered

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._reader is None:
            raise StopIteration
        if (fetched := self._reader.take()) is None:
            raise RuntimeError(
                "This DevicePrefetch epoch was stopped, by close(), an interrupt or a newer epoch. "
                "Call iter() again to start a new one."
            )
        if fetched.error is None:
            batch = self._transfer.receive(fetched.sent)
            self._delivered[0] = fetched.state
            return batch
        if isinstance(fetched.error, StopIteration):
            self._end_epoch()
        try:
            raise fetched.error
        finally:
            del fetched  # its traceback holds this frame, and so the thread

    def _end_epoch(self) -> bool:
        if self._reader is None:
            return True
        self._reader.thread.stop(None)
        was_heard = end_epoch(self._batches)
        self._reader, self._batches = None, iter(())
        self._delivered.clear()
        return was_heard


def _usable(given: Any) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device((accelerator or "cpu") if given is None else given)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={given!r} is not a device of this machine: {error}") from None
    count = (
        torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    )
    if device.type in ("cuda", "mps", "xpu") and (device.index or 0) >= count:
        raise ValueError(
            f"device={given!r} is not available: torch finds {count} of that type. Leave device "
            "out to use the best there is."
        )
    return device


def _with_index(device: torch.device) -> torch.device:
    # Each thread has a current device of its own.
    is_vague = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_vague else device
