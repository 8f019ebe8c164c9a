"""`BatchLimit`: epochs of fewer batches."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, Self

from seqloader.resuming.lightning import finish_spent_epoch
from seqloader.resuming.versions import VERSION, check_version
from seqloader.wrappers.base import LoaderWrapper, end_epoch, is_count

_MODES = ("first", "repeat", "continue")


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
                f"and this {type(loader).__name__} has none."
            )
        self._ongoing: Iterator[Any] | None = None  # the loader's epoch, when it outlasts ours
        self._kept: list[Any] = []
        self._origin: Any = None  # the loader's state before the kept batches
        self._place = _Place()
        self._resume_at = 0

    def __len__(self) -> int:
        if self.mode == "continue":
            return self._count() if self._full_length() != 0 else 0
        return len(self.loader) if self.mode == "repeat" else min(self._count(), len(self.loader))

    def __iter__(self) -> Iterator[Any]:
        place, self._resume_at = _Place(self._resume_at), 0
        self._place = place
        if self.mode == "first":
            return _FirstEpoch(iter(self._source), self._count(), place)
        if self._ongoing is None and not self._kept:
            self._open()
        return _Epoch(self._repeat if self.mode == "repeat" else self._continue, len(self), place)

    def state_dict(self) -> dict[str, Any]:
        """The loader's state, and the position in our own epoch."""
        return {
            "version": VERSION,
            "mode": self.mode,
            "position": self._place.position,
            "is_open": self._place.is_cut_off or self._ongoing is not None or bool(self._kept),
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
        self._resume_at = state_dict["position"]
        self._place = _Place(self._resume_at)
        if state_dict["is_open"] and self.mode == "first":
            iter(self._source)  # the epoch that was cut off
            self._place.is_cut_off = True
        elif state_dict["is_open"]:
            self._open()  # now, before a `set_epoch` that is meant for the loader's next epoch
        finish_spent_epoch(self, self._resume_at)

    def close(self) -> None:
        self._ongoing = None
        super().close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ongoing": None}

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
        batches: Iterator[Any] = iter(self._source)
        self._ongoing = batches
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


@dataclass
class _Place:
    position: int = 0  # after the last delivery, and 0 again once the epoch has ended
    is_cut_off: bool = False  # whether the loader thinks that the ended epoch is still under way


class _Epoch:
    """Unlike a generator, it goes on after an error, which counts as its batch."""

    def __init__(self, fetch: Callable[[int], Any], length: int, place: _Place) -> None:
        self._fetch: Callable[[int], Any] | None = fetch
        self._positions = iter(range(place.position, length))
        self._place = place

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            if self._fetch is None:
                raise StopIteration
            batch = self._fetch(position := next(self._positions))
        except StopIteration:
            self._end_epoch()
            raise
        self._place.position = position + 1
        return batch

    def _end_epoch(self) -> None:
        self._fetch, self._place.position = None, 0


class _FirstEpoch(_Epoch):
    def __init__(self, batches: Iterator[Any], length: int, place: _Place) -> None:
        super().__init__(lambda _: next(batches), length, place)
        self._batches: Iterator[Any] | None = batches
        self._length = length

    def _end_epoch(self) -> None:
        if self._batches is not None:
            was_heard = end_epoch(self._batches)
            self._place.is_cut_off = not was_heard and self._place.position >= self._length
        self._batches = None  # which lets go of the loader's workers
        super()._end_epoch()
