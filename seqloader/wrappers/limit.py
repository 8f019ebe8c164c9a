"""`BatchLimit`: epochs of fewer batches.

Under `"first"` its epochs are the loader's, cut short. In the other modes it counts epochs of its
own, and one pass over the loader may serve several of them.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

from seqloader.base.arguments import is_count, is_integer, non_negative
from seqloader.base.messages import type_name
from seqloader.base.stored import stored_as
from seqloader.compat.states import upgraded_limit_state
from seqloader.loader.position import (
    AFTER_EPOCH,
    STATE_VERSION,
    EpochIterator,
    History,
    Position,
    Resumable,
    State,
    batches_left,
    check_fields,
    check_version,
    clock_of,
    deferred_state,
    end_epoch,
    follow_epoch,
    length_of,
    take_outside_epoch,
)
from seqloader.workers.jobs import INTERRUPTED
from seqloader.wrappers.base import LoaderWrapper, finish, start

_MODES = ("first", "repeat", "continue")


class _Checkpoint(NamedTuple):
    """Where the loader stood at one of the limit's positions."""

    state: Callable[[], Any]
    is_open: bool  # whether it has an epoch under way that is not simply ours
    is_told: bool
    next_pass: int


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
        sampling: only for Lightning, which builds a loader again around another sampler.
    """

    _SETTINGS = ("n", "mode")
    _RUNTIME = (
        *(*LoaderWrapper._RUNTIME, "_ongoing", "_kept", "_origin"),
        *("_is_cut_off", "_is_told", "_next_pass", "_per_step"),
    )
    _next_pass = 0  # the lowest of the loader's epochs that has not been read
    _per_step = 1  # how many batches count as one, for a framework that deals them out to ranks
    _ongoing: Iterator[Any] | None  # the loader's epoch, if it outlasts ours
    _kept: list[Any]
    _origin: Any  # the loader's state before the kept batches
    _is_cut_off: bool  # whether the loader thinks that an ended epoch is still under way
    _is_told: bool  # whether a `set_epoch` has yet to be passed on to the loader

    def __init__(
        self,
        loader: Iterable[Any],
        n: float,
        mode: Literal["first", "repeat", "continue"] = "first",
        **sampling: Any,
    ) -> None:
        super().__init__(loader, **sampling)
        is_fraction = isinstance(n, Real) and not isinstance(n, Integral) and 0 < float(n) <= 1
        if not (is_count(n) or is_fraction):
            raise ValueError(f"n must be a positive integer, or a fraction up to 1.0, not {n!r}")
        if mode not in _MODES:
            raise ValueError(f'mode must be "first", "repeat" or "continue", not {mode!r}')
        self.n = n
        self.mode = mode
        if (is_fraction or mode == "repeat") and length_of(loader) is None:
            raise ValueError(
                f"{f'n={n}' if is_fraction else f'mode={mode!r}'} needs a loader with a length, "
                f"and this {type_name(loader)} has none."
            )

    def __len__(self) -> int:
        if self.mode == "continue":
            return self._count() if length_of(self.loader) != 0 else 0
        return len(self.loader) if self.mode == "repeat" else min(self._count(), len(self.loader))

    def __iter__(self) -> Iterator[Any]:
        return _Epoch(self)

    @property
    def epoch(self) -> int:
        """The number of the epoch that is under way, or else of the next one."""
        position = self._clock.position
        is_the_loaders = self.mode == "first" and not (self._is_cut_off or self._clock.is_under_way)
        return getattr(self._source, "epoch", position.epoch) if is_the_loaders else position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch. The loader is told when it next begins one of its own."""
        epoch = non_negative("epoch", epoch)
        if epoch < self._clock.upcoming.epoch:
            self._next_pass = 0
        self._clock.set_epoch(epoch)
        if self.mode == "first":
            super().set_epoch(epoch)
        else:
            take_outside_epoch(self._source)  # this one is later
            self._is_told = True

    def state_dict(self) -> dict[str, Any]:
        """The loader's state, and the position in our own epoch."""
        position, is_under_way = self._clock.position, self._clock.is_under_way
        checkpoint = position.checkpoint or self._checkpoint(is_over=is_under_way)
        return {
            "version": STATE_VERSION,
            "mode": self.mode,
            "epoch": position.epoch if position.checkpoint else self.epoch,
            "position": -(-position.batches // self._per_step),
            "is_open": checkpoint.is_open,
            "is_told": checkpoint.is_told,
            "next_pass": checkpoint.next_pass,
            "loader": checkpoint.state(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from a state. An empty one changes nothing."""
        if state_dict == {}:
            return
        fields = "mode", "epoch", "position", "is_open", "is_told", "loader"
        check_version(state_dict, "BatchLimit", fields)
        check_fields(state_dict := upgraded_limit_state(state_dict), "BatchLimit", ["next_pass"])
        if state_dict["mode"] != self.mode:
            raise ValueError(
                f"This state is from a BatchLimit whose mode was {state_dict['mode']!r}, but here "
                f"it is {self.mode!r}."
            )
        self._source.load_state_dict(state_dict["loader"])
        self._ongoing, self._kept, self._origin = None, [], None
        self._clock.load(Position(state_dict["epoch"], state_dict["position"] * self._per_step))
        self._is_told, self._next_pass = False, state_dict["next_pass"]
        self._is_cut_off = state_dict["is_open"] and self.mode == "first"
        if self._is_cut_off:
            iter(self._source)  # which uses up the loaded rest of that epoch
        elif state_dict["is_open"]:
            # Now, before anything that is meant for the loader's next epoch.
            self._open(state_dict["epoch"])
        self._is_told = state_dict["is_told"]

    def samples_at(self, step: int, *, epoch: int | None = None, **options: Any) -> Any:
        """The loader's `samples_at`, under `"first"`. A `state` is one of ours."""
        if self.mode != "first":
            raise ValueError(
                f"The steps of a BatchLimit with mode={self.mode!r} are not those of its loader. "
                "Ask its .loader, counting in the loader's own steps and epochs."
            )
        if non_negative("step", step) >= self._count():
            raise IndexError(f"This BatchLimit ends each epoch before step {self._count():,}.")
        if (state := options.get("state")) is not None:
            check_version(state, "BatchLimit", ["epoch", "loader"])
            options["state"], epoch = state["loader"], state["epoch"] if epoch is None else epoch
        return super().samples_at(step, epoch=epoch, **options)

    def close(self) -> None:
        self._ongoing = None
        super().close()

    def _follow_epoch(self, epoch: int) -> None:
        upcoming = self._clock.upcoming
        is_in_turn = epoch in (upcoming.epoch, upcoming.epoch + bool(upcoming.batches))
        if self.mode == "first":
            self._clock.set_epoch(epoch)
            follow_epoch(self._source, epoch)
        elif is_in_turn and take_outside_epoch(self._source) is None:
            self._clock.set_epoch(epoch)  # and the loader's passes go on by their own count
        else:
            self.set_epoch(epoch)

    def _count_batches_left(self) -> int | None:
        done = self._clock.upcoming.batches
        if self.mode != "first":
            return max(0, len(self) - done)
        left = batches_left(self._source)
        return None if left is None else max(0, min(left, self._count() - done))

    def _abandon_epoch(self, delivered: int) -> None:
        if self.mode == "first" and isinstance(self._source, Resumable):
            self._source._abandon_epoch(delivered)

    def _reset(self) -> None:
        super()._reset()
        self._ongoing, self._kept, self._origin = None, [], None
        self._is_cut_off = self._is_told = False

    def _saved(self) -> State:
        return super()._saved() | {
            "clock": self._clock.saved(),
            "repeated": (self._kept, self._origin),
            "is_cut_off": self._is_cut_off,
            "is_told": self._is_told,
            "next_pass": self._next_pass,
            "per_step": self._per_step,
        }

    def _restore(self, saved: State) -> None:
        super()._restore(saved)
        self._clock.restore(saved["clock"])
        self._kept, self._origin = saved["repeated"]
        self._is_cut_off, self._is_told = saved["is_cut_off"], saved["is_told"]
        self._next_pass, self._per_step = saved["next_pass"], saved["per_step"]

    def _count_in_steps(self, batches_per_step: int) -> None:
        self._per_step *= batches_per_step

    def _checkpoint(self, is_over: bool = False) -> _Checkpoint:
        """Where the loader stands now, or would if our epoch were over."""
        ends_too = is_over and self.mode == "first"
        is_open = self._is_cut_off or self._ongoing is not None or bool(self._kept)
        is_open |= ends_too and clock_of(self._source) is None
        state = (
            deferred_state(self._source, AFTER_EPOCH if ends_too else 0)
            if self._origin is None
            else partial(copy.deepcopy, self._origin)
        )
        return _Checkpoint(state, is_open, self._is_told, self._next_pass)

    def _count(self) -> int:
        if is_count(self.n):
            return int(self.n) * self._per_step
        return max(1, math.floor(round(self.n * len(self.loader), 6)))  # 0.29 × 100 is 28.99…

    def _continue(self, position: Position) -> Any:
        if self._ongoing is not None:
            try:
                return next(self._ongoing)
            except StopIteration:
                pass
        return next(self._open(position.epoch))

    def _open(self, epoch: int) -> Iterator[Any]:
        """Begin a pass over the loader. An epoch may take several, and none comes twice."""
        if self._is_told:
            super().set_epoch(max(epoch, self._next_pass))
            self._is_told = False
        self._ongoing = batches = start(iter(self._source))
        number: Any = getattr(self._source, "epoch", None)
        self._next_pass = number + 1 if is_integer(number) else 0
        if self.mode == "repeat" and not self._kept:
            self._origin = self._source.state_dict()
        return batches

    def _repeat(self, position: Position) -> Any:
        count = min(self._count(), len(self.loader))
        while len(self._kept) <= position.batches % count:
            self._kept.append(self._continue(position))
        if len(self._kept) == count:
            self._ongoing = None
        # A copy, or whatever the loop does to a batch in place would pile up.
        return copy.deepcopy(self._kept[position.batches % count])


def reads_whole_epochs(loader: Any) -> bool:
    """Whether an epoch of a loader and its wrappers is known to be one of the loader itself."""
    if not isinstance(loader, LoaderWrapper):
        return True
    if isinstance(loader, BatchLimit):
        length = length_of(loader.loader)
        if loader.mode != "first" or length is None or len(loader) < length:
            return False
    return reads_whole_epochs(loader.loader)


class _Epoch(EpochIterator):
    """Iterates one epoch of a `BatchLimit`. It goes on after an error, which counts as a batch."""

    _position: Position
    _numbers: Iterator[int]  # of the batches that are still to come

    def __init__(self, limit: BatchLimit) -> None:
        self._limit = limit
        self._history: History | None = None
        self._batches: Iterator[Any] | None = None  # the loader's, under "first"

    def __next__(self) -> Any:
        try:
            history, limit = self._begin(), self._limit
            number = next(self._numbers)
            if self._batches is not None:
                batch = next(self._batches)
            else:
                read = limit._repeat if limit.mode == "repeat" else limit._continue
                batch = read(self._position._replace(batches=number))
            self._position = Position(self._position.epoch, number + 1, limit._checkpoint())
            history += (self._position,)  # not `append`, after which Python looks for Ctrl-C
            return batch
        except StopIteration:
            self.finish()
            raise
        except Exception:
            raise
        except BaseException:
            self._numbers = INTERRUPTED
            raise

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
        limit, clock = self._limit, self._limit._clock
        if self._history is None:
            clock.set_epoch(clock.upcoming.epoch)  # which ends the one before
            if limit.mode == "first":
                self._batches, limit._is_cut_off = start(iter(limit._source)), False
                if clock_of(limit._source):  # which follows its sampler and its dataset
                    clock.set_epoch(limit._source.epoch)
            else:
                theirs = take_outside_epoch(limit._source)
                # A sampler may move on by itself at the end of a pass.
                has_moved_on = theirs == limit._next_pass != clock.upcoming.epoch - clock.lag
                if theirs is not None and not has_moved_on:
                    clock.lag = (epoch := clock.resolve(theirs)) - theirs
                    limit.set_epoch(epoch)
                if limit._ongoing is None and not limit._kept:
                    limit._open(clock.upcoming.epoch)
            self._position = clock.upcoming._replace(checkpoint=limit._checkpoint())
            self._history = clock.begin(self._position)
            length = limit._count() if limit.mode == "first" else len(limit)
            self._numbers = iter(range(self._position.batches, length))
        return self._history
