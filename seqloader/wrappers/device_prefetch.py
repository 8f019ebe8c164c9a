"""`DevicePrefetch`: batches that are already on the device when the loop asks for them."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, Self

import torch

from seqloader.arguments import is_count
from seqloader.compat.tags import stored_as
from seqloader.stopwatch import Stopwatch
from seqloader.wrappers.base import LoaderWrapper, end_epoch, start_epoch
from seqloader.wrappers.read_ahead import ReadAhead
from seqloader.wrappers.transfers import Transfer, transfer_to


@stored_as("DevicePrefetch")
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
        self._delivered: _Snapshot | None = None  # while the loader is ahead of us
        self._stopwatch = Stopwatch()

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return _Epoch(self)

    @property
    def epoch(self) -> int:
        """The number of the epoch that is under way, or else of the next one."""
        epoch: int = self._source.epoch if self._delivered is None else self._delivered.epoch
        return epoch

    def set_epoch(self, epoch: int) -> None:
        """End the epoch that is under way, and choose the next."""
        self._let_go()
        super().set_epoch(epoch)

    def state_dict(self) -> Any:
        """The loader's state as it was after the last batch that we delivered."""
        if self._delivered is None:
            return self._source.state_dict()
        if isinstance(self._delivered.state, Exception):
            raise self._delivered.state
        return copy.deepcopy(self._delivered.state)

    def load_state_dict(self, state_dict: Any) -> None:
        """Load a state into the loader."""
        self._let_go()
        self._source.load_state_dict(state_dict)

    def stats(self) -> Any:
        """The loader's, but with the time that your loop has waited rather than our thread."""
        share = self._stopwatch.waiting_share()
        return dataclasses.replace(self.loader.stats(), waiting_share=share)

    def close(self) -> None:
        if self._thread is not None:
            self._thread.stop(timeout=0.5)
        super().close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_transfer": None, "_thread": None}

    def _let_go(self) -> None:
        """Wait for the thread, as two threads must never use the loader at once."""
        if self._thread is not None:
            self._thread.stop(timeout=None)
        self._delivered = None


class _Snapshot(NamedTuple):
    epoch: Any
    state: Any  # or the error in taking it, which must not stop a run that never asks

    @classmethod
    def of(cls, source: Any) -> Self:
        try:
            state = source.state_dict()
        except Exception as error:
            state = error.with_traceback(None)
        return cls(getattr(source, "epoch", None), state)


class _Fetched(NamedTuple):
    sent: Any = None
    snapshot: _Snapshot | None = None
    error: BaseException | None = None


def _fetch(source: Any, batches: Iterator[Any], transfer: Transfer) -> tuple[_Fetched, bool]:
    try:
        return _Fetched(transfer.send(next(batches)), _Snapshot.of(source)), False
    except StopIteration:
        return _Fetched(error=StopIteration()), True
    except BaseException as error:
        return _Fetched(error=error), False


class _Epoch:
    def __init__(self, owner: DevicePrefetch) -> None:
        self._owner = owner
        self._reader: ReadAhead | None = None
        self._has_ended = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        asked_at = perf_counter()
        fetched = self._start_epoch().take()
        self._owner._stopwatch.waited_since(asked_at)
        if fetched is None:
            raise RuntimeError(
                "This DevicePrefetch epoch was stopped, by close(), an interrupt or a newer epoch. "
                "Call iter() again to start a new one."
            )
        if fetched.error is None:
            batch = self._transfer.receive(fetched.sent)
            self._owner._delivered = fetched.snapshot
            return batch
        if isinstance(fetched.error, StopIteration):
            self._end_epoch()
        try:
            raise fetched.error
        finally:
            del fetched  # its traceback holds this frame, and so the thread

    def _start_epoch(self) -> ReadAhead:
        if self._reader is None:
            owner, source = self._owner, self._owner._source
            owner._let_go()
            owner._stopwatch = Stopwatch()
            owner._transfer = owner._transfer or transfer_to(_with_index(owner.device), owner.dtype)
            # On this thread, since only it may seed the global generators for a sampler.
            self._batches, self._transfer = iter(source), owner._transfer
            start_epoch(self._batches)
            owner._delivered = _Snapshot.of(source)
            self._reader = ReadAhead(
                partial(_fetch, source, self._batches, self._transfer), owner.depth
            )
            owner._thread = self._reader.thread
        return self._reader

    def _end_epoch(self) -> bool:
        if self._has_ended or self._start_epoch().thread is not self._owner._thread:
            return True
        self._owner._let_go()
        batches, self._batches, self._has_ended = self._batches, iter(()), True
        return end_epoch(batches)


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
