"""`BatchLimit`: epochs of fewer batches."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any, Literal

from seqloader.arguments import is_count, non_negative
from seqloader.compat.tags import stored_as
from seqloader.integrations.lightning import skip_finished_epoch
from seqloader.loader.position import (
    STATE_VERSION,
    EpochIterator,
    EpochTracker,
    History,
    Position,
    check_version,
    end_epoch,
)
from seqloader.reports import type_name
from seqloader.wrappers.base import LoaderWrapper, finish, start

_MODES = ("first", "repeat", "continue")


@stored_as("BatchLimit")
class BatchLimit(LoaderWrapper):
    """Any iterable of batches, limited to `n` of them. Other attributes are the loader's.

    >>> short = BatchLimit(range(5), 2, mode="continue")
    >>> list(short), list(short), list(short)
    ([0, 1], [2, 3], [4, 0])

    Args:
        n: a count, or as a float a fraction of the loader's length, but at least one batch.
        mode: `"first"` ends each epoch after `n` batches. `"repeat"` cycles through copies of the
            same `n` for as long as the loader's epoch would last. `"continue"` gives epochs of
            exactly `n` that each go on where the last stopped, into the loader's next if need be.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        n: float,
        mode: Literal["first", "repeat", "continue"] = "first",
    ) -> None:
        super().__init__(loader)
        is_fraction = isinstance(n, Real) and not isinstance(n, Integral) and 0 < float(n) <= 1
        if not (is_count(n) or is_fraction):
            raise ValueError(f"n must be a positive integer, or a fraction up to 1.0, not {n!r}")
        if mode not in _MODES:
            raise ValueError(f'mode must be "first", "repeat" or "continue", not {mode!r}')
        self.n = n
        self.mode = mode
        if (is_fraction or mode == "repeat") and self._full_length() is None:
            raise ValueError(
                f"{f'n={n}' if is_fraction else f'mode={mode!r}'} needs a loader with a length, "
                f"and this {type_name(loader)} has none."
            )
        self._tracker = EpochTracker()
        self._ongoing: Iterator[Any] | None = (
            None  # the loader's epoch, when it is longer than ours
        )
        self._kept: list[Any] = []
        self._origin: Any = None  # the loader's state before the kept batches
        self._is_cut_off = False  # whether the loader thinks that an ended epoch is still under way
        self._is_told = False  # whether a `set_epoch` has yet to be passed on to the loader

    def __len__(self) -> int:
        if self.mode == "continue":
            return self._count() if self._full_length() != 0 else 0
        return len(self.loader) if self.mode == "repeat" else min(self._count(), len(self.loader))

    def __iter__(self) -> Iterator[Any]:
        return _Epoch(self)

    @property
    def epoch(self) -> int:
        """The number of the epoch that is under way, or else of the next one."""
        ours = self._tracker.position.epoch
        is_the_loaders = self.mode == "first" and not self._is_cut_off
        return getattr(self._source, "epoch", ours) if is_the_loaders else ours

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch. The loader is told when it next begins one of its own."""
        epoch = non_negative("epoch", epoch)
        self._tracker.set_epoch(epoch)
        if self.mode == "first":
            super().set_epoch(epoch)
        else:
            self._is_told = True

    def state_dict(self) -> dict[str, Any]:
        """The loader's state, and the position in our own epoch."""
        return {
            "version": STATE_VERSION,
            "mode": self.mode,
            "epoch": self.epoch,
            "position": self._tracker.position.batches,
            "is_open": self._is_cut_off or self._ongoing is not None or bool(self._kept),
            "is_told": self._is_told,
            "loader": self._source.state_dict()
            if self._origin is None
            else copy.deepcopy(self._origin),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from a state. An empty one changes nothing."""
        if state_dict == {}:
            return
        check_version(state_dict, "BatchLimit", ("mode", "position", "is_open", "loader"))
        if state_dict["mode"] != self.mode:
            raise ValueError(
                f"This state is from a BatchLimit whose mode was {state_dict['mode']!r}, but here "
                f"it is {self.mode!r}."
            )
        self._ongoing, self._kept, self._origin = None, [], None
        self._source.load_state_dict(state_dict["loader"])
        self._tracker.load(Position(state_dict["epoch"], state_dict["position"]))
        self._is_told = False
        self._is_cut_off = state_dict["is_open"] and self.mode == "first"
        if self._is_cut_off:
            iter(self._source)  # which uses up the loaded rest of that epoch
        elif state_dict["is_open"]:
            self._open()  # now, before anything that is meant for the loader's next epoch
        self._is_told = state_dict["is_told"]
        skip_finished_epoch(self, state_dict["position"])

    def close(self) -> None:
        self._ongoing = None
        super().close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ongoing": None, "_tracker": copy.copy(self._tracker)}

    def _full_length(self) -> int | None:
        try:
            return len(self.loader)
        except TypeError:
            return None

    def _count(self) -> int:
        if is_count(self.n):
            return int(self.n)
        return max(1, math.floor(round(self.n * len(self.loader), 6)))  # 0.29 × 100 is 28.99…

    def _continue(self, position: int) -> Any:
        if self._ongoing is not None:
            try:
                return next(self._ongoing)
            except StopIteration:
                pass
        return next(self._open())

    def _open(self) -> Iterator[Any]:
        if self._is_told:
            self._is_told = False
            super().set_epoch(self._tracker.position.epoch)
        self._ongoing = batches = start(iter(self._source))
        if self.mode == "repeat" and not self._kept:
            self._origin = self._source.state_dict()
        return batches

    def _repeat(self, position: int) -> Any:
        count = min(self._count(), len(self.loader))
        while len(self._kept) <= position % count:
            self._kept.append(self._continue(position))
        if len(self._kept) == count:
            self._ongoing = None
        # A copy, or whatever the loop does to a batch in place would pile up.
        return copy.deepcopy(self._kept[position % count])


class _Epoch(EpochIterator):
    """Iterates one epoch of a `BatchLimit`. It goes on after an error, which counts as a batch."""

    _position: Position
    _numbers: Iterator[int]  # of the batches that are still to come

    def __init__(self, limit: BatchLimit) -> None:
        self._limit = limit
        self._history: History | None = None
        self._batches: Iterator[Any] | None = None  # the loader's, under "first"

    def __next__(self) -> Any:
        history, limit = self._begin(), self._limit
        try:
            number = next(self._numbers)
            if self._batches is not None:
                batch = next(self._batches)
            else:
                batch = (limit._repeat if limit.mode == "repeat" else limit._continue)(number)
        except StopIteration:
            self.finish()
            raise
        self._position = Position(self._position.epoch, number + 1)
        history.append(self._position)
        return batch

    def start(self) -> None:
        self._begin()

    def finish(self) -> bool:
        history, limit = self._begin(), self._limit
        if self._batches is not None:
            has_moved_on = finish(self._batches)
            limit._is_cut_off = not has_moved_on and self._position.batches >= limit._count()
        self._batches, self._numbers = None, iter(())  # which lets go of the loader's workers
        end_epoch(history)
        return True

    def _begin(self) -> History:
        limit = self._limit
        if self._history is None:
            self._position = limit._tracker.upcoming
            self._history = limit._tracker.begin(self._position)
            if limit.mode == "first":
                self._batches, limit._is_cut_off = start(iter(limit._source)), False
            elif limit._ongoing is None and not limit._kept:
                limit._open()
            length = limit._count() if limit.mode == "first" else len(limit)
            self._numbers = iter(range(self._position.batches, length))
        return self._history
