"""`DevicePrefetch`: batches that are already on the device when the loop asks for them.

A thread reads the loader ahead and starts each transfer. The loader's own position is therefore
too far on, so each batch comes with the loader's state as it was just after that batch.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, NoReturn

import torch

from seqloader.base import accelerators
from seqloader.base.arguments import is_count, is_integer
from seqloader.base.stdlib import attributes_of
from seqloader.base.stored import stored_as
from seqloader.compat.released import add_old_names
from seqloader.loader.position import (
    AFTER_EPOCH,
    EpochIterator,
    History,
    Position,
    Resumable,
    batches_left,
    clock_of,
    deferred_state,
    follow_epoch,
)
from seqloader.loader.stats import EpochStats
from seqloader.wrappers.base import LoaderWrapper, finish, start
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
        sampling: only for Lightning, which builds a loader again around another sampler.
    """

    _SETTINGS = ("device", "depth", "dtype")
    _RUNTIME = (*LoaderWrapper._RUNTIME, "_transfer", "_thread", "_stats")

    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device | str | int | None = None,
        depth: int = 2,
        dtype: torch.dtype | None = None,
        **sampling: Any,
    ) -> None:
        super().__init__(loader, **sampling)
        if not is_count(depth):
            raise ValueError(f"depth must be a positive integer, not {depth!r}")
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
            raise ValueError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
        if "base_dataloader" in attributes_of(loader):
            raise ValueError(
                "Reading ahead of a loader that Accelerate has prepared makes it mistake the last "
                "batch of an epoch, in gradient accumulation and gather_for_metrics. Wrap the "
                "loader first, and prepare it with an adopted accelerator."
            )
        self.device = _checked_device(device)
        self.depth = int(depth)
        self.dtype = dtype

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return _Epoch(self)

    @property
    def epoch(self) -> int:
        """The number of the epoch that is under way, or else of the next one."""
        epoch, _, checkpoint = self._clock.position
        return epoch if checkpoint else self._source.epoch

    def set_epoch(self, epoch: int) -> None:
        """End the epoch that is under way, and choose the next."""
        self._stop_reading()
        super().set_epoch(epoch)

    def state_dict(self) -> Any:
        """The loader's state as it was after the last batch that we delivered."""
        # While the loader is ahead of us, a position's checkpoint gives the loader's state there.
        state = self._clock.position.checkpoint
        return (state or deferred_state(self._source, AFTER_EPOCH * self._clock.is_under_way))()

    def load_state_dict(self, state_dict: Any) -> None:
        """Load a state into the loader."""
        self._stop_reading()
        self._source.load_state_dict(state_dict)

    def stats(self) -> Any:
        """The loader's stats, with the time that your loop has waited rather than our thread."""
        share = self._stats.summary(0).waiting_share
        return dataclasses.replace(self.loader.stats(), waiting_share=share)

    def close(self) -> None:
        if self._thread is not None:
            self._thread.stop(timeout=0.5)
        super().close()

    def _follow_epoch(self, epoch: int) -> None:
        self._stop_reading()
        follow_epoch(self._source, epoch)

    def _count_batches_left(self) -> int | None:
        return batches_left(self._source)

    def _reset(self) -> None:
        super()._reset()
        self._transfer: Transfer | None = None
        self._thread: Any = None
        self._stats = EpochStats()

    def _stop_reading(self) -> None:
        """End the epoch and wait for its thread, as two must never use the loader at once."""
        if self._thread is not None:
            self._thread.stop(timeout=None)
        if self._transfer is not None:
            self._transfer.release_source()
        self._clock.load(Position())


def _state_now(source: Any) -> Callable[[], Any]:
    """A function that gives the state that `source` has now, however far it is read meanwhile."""
    is_overridden = not getattr(source.state_dict, "__module__", "").startswith("seqloader.")
    if clock_of(source) and not is_overridden:
        return deferred_state(source)
    try:
        return partial(copy.deepcopy, source.state_dict())
    except Exception as error:  # which must not stop a run that never asks for the state
        return partial(_raise, error.with_traceback(None))


def _raise(error: Exception) -> NoReturn:
    raise error


class _Fetched(NamedTuple):
    """A batch on its way to the device, with the loader's state after it, or else an error."""

    sent: Any = None
    state: Callable[[], Any] | None = None
    error: BaseException | None = None


def _fetch(source: Any, batches: Iterator[Any], transfer: Transfer) -> tuple[_Fetched, bool]:
    try:
        transfer.release_source()
        return _Fetched(transfer.send(next(batches)), _state_now(source)), False
    except StopIteration:
        return _Fetched(error=StopIteration()), True
    except BaseException as error:
        return _Fetched(error=error), False


class _Epoch(EpochIterator):
    """The iterator over one epoch of a `DevicePrefetch`."""

    _batches: Iterator[Any]
    _transfer: Transfer
    _position: Position
    _history: History

    def __init__(self, owner: DevicePrefetch) -> None:
        self._owner = owner
        self._reader: ReadAhead | None = None
        self._has_ended = self._is_interrupted = False

    def __next__(self) -> Any:
        try:
            if self._has_ended:
                raise StopIteration
            asked_at = perf_counter()
            fetched = None if self._is_interrupted else self._begin().take()
            self._owner._stats.waited_since(max(asked_at, self._owner._stats.start))
            if fetched is None:
                raise RuntimeError(
                    "This DevicePrefetch epoch was stopped, by close(), an interrupt or a newer "
                    "epoch. Call iter() again to start a new one."
                )
            if fetched.error is None:
                batch = self._transfer.receive(fetched.sent)
                epoch, batches, _ = self._position
                self._position = Position(epoch, batches + 1, fetched.state)
                self._history += (self._position,)  # after `append`, Python would look for Ctrl-C
                return batch
            if isinstance(fetched.error, StopIteration):
                self.finish()
            raise fetched.error
        except BaseException as error:
            self._is_interrupted |= not isinstance(error, Exception)
            fetched = None  # its traceback holds this frame, and so the thread
            raise

    def start(self) -> None:
        self._begin()

    def finish(self) -> bool:
        if self._has_ended or self._begin().thread is not self._owner._thread:
            return True
        self._owner._stop_reading()
        batches, self._batches, self._has_ended = self._batches, iter(()), True
        return finish(batches)

    def _begin(self) -> ReadAhead:
        if self._reader is None:
            owner, source = self._owner, self._owner._source
            delivered = owner._clock.position.batches if owner._clock.is_under_way else None
            owner._stop_reading()
            if delivered is not None and isinstance(source, Resumable):
                source._abandon_epoch(delivered)
            owner._stats = EpochStats()
            owner._transfer = owner._transfer or transfer_to(_with_index(owner.device), owner.dtype)
            # On this thread, since only it may seed the global generators for a sampler.
            self._batches, self._transfer = start(iter(source)), owner._transfer
            epoch = getattr(source, "epoch", 0)
            self._position = Position(epoch if is_integer(epoch) else 0, 0, _state_now(source))
            self._history = owner._clock.begin(self._position)
            fetch = partial(_fetch, source, self._batches, self._transfer)
            self._reader = ReadAhead(
                fetch, owner.depth, accelerators.device_for_reading(owner.device)
            )
            owner._thread = self._reader.thread
        return self._reader


def _checked_device(given: Any) -> torch.device:
    try:
        device = torch.device((accelerators.available() or "cpu") if given is None else given)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={given!r} is not a device of this machine: {error}") from None
    if device.type not in ("cuda", "mps", "xpu"):
        return device  # even asking about CUDA keeps forked workers from using it
    if (device.index or 0) >= (count := accelerators.count(device.type)):
        raise ValueError(
            f"device={given!r} is not available: torch finds {count} of that type. Leave device "
            "out to use the best there is."
        )
    return device


def _with_index(device: torch.device) -> torch.device:
    # Each thread has a current device of its own.
    lacks_index = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if lacks_index else device


add_old_names(__name__)
