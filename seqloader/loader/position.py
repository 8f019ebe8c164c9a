"""The protocol of whatever resumes: the loader, each wrapper, and any iterable inside a wrapper.

Each is a `Resumable`, and keeps its `Position` in a `Clock`. A position is immutable, and a
delivery replaces it in one step, so a signal handler sees the old one or the new. A state is made
from a position only when someone asks for one.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Self

from seqloader.base.messages import warn

State = dict[str, Any]  # what `state_dict` returns, or a part of it

STATE_VERSION = 3
# How many batches a framework may have read ahead of the one that is being trained on.
MAX_LOOKBACK = 3
AFTER_EPOCH = -1  # in place of a number of batches ago: as if the epoch ended now


class Position(NamedTuple):
    """An epoch, and how many of its batches have been delivered."""

    epoch: int = 0
    batches: int = 0
    checkpoint: Any = None  # whatever else its owner needs in order to go on from here


# `Position(...)` from a tuple of its fields, in a third of the time.
make_position = partial(tuple.__new__, Position)

# The latest positions of one epoch, with None after its end. Only that epoch's iterator appends.
History = deque[Position | None]


class Clock:
    """The position in the epoch that is under way, and the one at which the next will start."""

    def __init__(self, epoch: int = 0) -> None:
        self.upcoming = Position(epoch)
        self.lag = 0  # how far behind ours someone else's count of epochs is
        self._is_loaded = False  # whether the upcoming position is from a state
        self._history: History = deque([None], MAX_LOOKBACK + 1)

    @property
    def position(self) -> Position:
        """The position after the last delivery, or between epochs the upcoming one."""
        clock, viewed = _viewed.get()
        return viewed if clock is self else self._history[-1] or self.upcoming

    @property
    def is_under_way(self) -> bool:
        return self._history[-1] is not None

    def as_of(self, position: Position, look: Callable[[], State]) -> State:
        """Call `look`, to which `position` is that one rather than the latest.

        That lets a subclass's own `state_dict`, which takes no argument, describe an earlier one.
        """
        token = _viewed.set((self, position))
        try:
            return look()
        finally:
            _viewed.reset(token)

    def ago(self, batches: int) -> Position:
        """The position as of that many calls of `next()` ago, for whoever has read ahead.

        The call that ends an epoch counts as one. It goes back no further than the epoch's start.
        """
        if batches == AFTER_EPOCH:
            return self.upcoming
        if not 0 <= batches <= MAX_LOOKBACK:
            raise ValueError(f"Only the last {MAX_LOOKBACK} positions are kept, not {batches}.")
        history = self._history.copy()
        return history[max(0, len(history) - 1 - batches)] or self.upcoming

    def begin(self, start: Position) -> History:
        """Start an epoch with a new history, so that an older epoch's iterator no longer counts."""
        self._history = history = deque[Position | None]([start], MAX_LOOKBACK + 1)
        self.upcoming, self._is_loaded = Position(start.epoch + 1), False
        return history

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch. A position that was loaded for that very epoch is kept."""
        if self.upcoming.epoch != epoch:
            self.upcoming, self._is_loaded = Position(epoch), False
        end_epoch(self._history)

    def resolve(self, theirs: int) -> int:
        """The epoch that is meant by someone who has set a sampler or a dataset to `theirs`.

        Fabric counts from 0 in every process, so its count is taken to go on from a loaded epoch.
        """
        ours = self.upcoming.epoch
        return ours if theirs + self.lag == ours or (self._is_loaded and theirs < ours) else theirs

    def load(self, position: Position) -> None:
        """Start the next epoch there. The one under way is over, unless it delivers again."""
        self.upcoming, self._is_loaded = position, True
        end_epoch(self._history)

    def saved(self) -> State:
        """What a copy or a pickle keeps. It has no iterator, and so no epoch under way."""
        return {"upcoming": tuple(self.upcoming), "is_loaded": self._is_loaded}

    def restore(self, saved: State) -> None:
        self.upcoming, self._is_loaded = Position(*saved["upcoming"]), saved["is_loaded"]


_viewed = ContextVar[tuple[Clock | None, Position]]("viewed", default=(None, Position()))


def end_epoch(history: History) -> None:
    if history[-1] is not None:
        history.append(None)


class Resumable:
    """What wrappers and frameworks need of a loader, beyond `epoch`, `set_epoch` and its state.

    The names are private because users see these objects, and subclass them.
    """

    @property
    def _epoch_clock(self) -> Clock | None:
        """Its clock, or None if a framework counts its epochs."""
        raise NotImplementedError

    def _follow_epoch(self, epoch: int) -> None:
        """Choose the next epoch, for a framework that itself calls `set_epoch` on samplers."""
        raise NotImplementedError

    def _take_outside_epoch(self) -> int | None:
        """The epoch that has been set on its sampler or dataset. The caller is to act on it."""
        return None

    def _count_batches_left(self) -> int | None:
        """How many batches the next `iter()` will give, if that is known."""
        length, clock = length_of(self), self._epoch_clock
        return length and max(0, length - (clock.upcoming.batches if clock else 0))

    def _abandon_epoch(self, delivered: int) -> None:
        """Learn from a wrapper that has read ahead how many batches its own loop took."""


class EpochIterator:
    """The base of the iterators whose epoch a wrapper can start and finish."""

    def __iter__(self) -> Self:
        return self

    def start(self) -> None:
        """Begin the epoch now, rather than at the first `next()`."""

    def finish(self) -> bool:
        """End the epoch early, and return whether the position has moved on to the next."""
        raise NotImplementedError


def clock_of(loader: object) -> Clock | None:
    """The clock of one of our loaders or wrappers, and None for anything else."""
    return loader._epoch_clock if isinstance(loader, Resumable) else None


def deferred_state(loader: Any, batches_ago: int = 0) -> Callable[[], State]:
    """A function that gives the loader's state as of now, a few batches ago, or `AFTER_EPOCH`.

    It is for whoever reads ahead of the training loop. Within an epoch it costs nothing until it
    is called, and holds however far the loader has gone on by then. Another library's loader gives
    its state as of the call.
    """
    state_dict: Callable[[], State] = loader.state_dict
    clock = clock_of(loader)
    return state_dict if clock is None else partial(clock.as_of, clock.ago(batches_ago), state_dict)


def follow_epoch(loader: object, epoch: int) -> None:
    if isinstance(loader, Resumable):
        loader._follow_epoch(epoch)


def take_outside_epoch(loader: object) -> int | None:
    return loader._take_outside_epoch() if isinstance(loader, Resumable) else None


def batches_left(loader: object) -> int | None:
    return loader._count_batches_left() if isinstance(loader, Resumable) else length_of(loader)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


# Set while a framework loads a checkpoint by itself. Under torch's loader that run would go on too.
is_resumed_by_framework = ContextVar("is_resumed_by_framework", default=False)
MAY_BE_INEXACT = "may_be_inexact"  # the key that says so in a loaded position


def refuse_inexact(position: Mapping[str, Any], cause: str) -> None:
    """Raise because a position cannot be resumed exactly, or warn if a framework has loaded it."""
    if not position.get(MAY_BE_INEXACT):
        raise ValueError(
            f"{cause} Or start that epoch again, with set_epoch(n) instead of loading the state."
        )
    warn(f"{cause} This run goes on, and may repeat or miss some samples of that epoch.")


def check_version(state: Any, owner: str, keys: Iterable[str]) -> None:
    """Raise unless this is a state with these keys, in a format that this release reads."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is int and version > STATE_VERSION:
        raise ValueError(
            f"This state has version {version}, which is newer than the version {STATE_VERSION} "
            "that this seqloader reads. Upgrade seqloader."
        )
    if version not in range(1, STATE_VERSION + 1):
        raise ValueError(
            f"This is not a state of seqloader's {owner}. Pass what its state_dict() returned."
        )
    check_fields(state, owner, keys)


def check_fields(part: Any, owner: str, keys: Iterable[str]) -> None:
    """Raise unless this part of a state has these keys."""
    for key in keys:
        if not isinstance(part, Mapping) or key not in part:
            raise ValueError(
                f"This is not a state of seqloader's {owner}: it has no {key!r}. Pass all that "
                "state_dict() returned, with the same wrappers around the loader as then."
            )
