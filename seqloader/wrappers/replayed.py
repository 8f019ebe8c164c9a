"""State methods for an iterable that has none, so that a wrapper can treat all alike."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from seqloader.base.messages import type_name
from seqloader.compat.released import add_old_names
from seqloader.loader.position import (
    STATE_VERSION,
    Clock,
    EpochIterator,
    History,
    Position,
    Resumable,
    State,
    check_version,
    end_epoch,
)
from seqloader.reading.composites import Wrapper
from seqloader.samplers.layers import samplers_in
from seqloader.workers.jobs import INTERRUPTED

_DRAWING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class Replayed(Resumable):
    """Gives an iterable state methods. It resumes by reading the delivered items again.

    Each pass over a pipeline is that pipeline's next epoch.
    """

    def __init__(self, iterable: Any) -> None:
        self._iterable = iterable
        self._first_epoch = (self._iterable._epoch or 0) if isinstance(iterable, Wrapper) else 0
        self.clock = Clock(self._first_epoch)

    def __iter__(self) -> Iterator[Any]:
        iterable, start = self._iterable, self.clock.upcoming
        if isinstance(iterable, Wrapper) and start.epoch != self._first_epoch:
            iterable = self._iterable.epoch(start.epoch)
        items = iter(iterable)
        if start.batches:
            next(islice(items, start.batches - 1, None), None)
        return _Counting(items, start, self.clock.begin(start))

    def __len__(self) -> int:
        return len(self._iterable)

    @property
    def epoch(self) -> int:
        return self.clock.position.epoch

    def set_epoch(self, epoch: int) -> None:
        self.clock.set_epoch(epoch)
        pass_epoch_on(self._iterable, epoch)

    def state_dict(self) -> State:
        epoch, batches, _ = self.clock.position
        return {"version": STATE_VERSION, "epoch": epoch, "replayed": batches}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state == {}:
            return
        check_version(state, f"wrapper around a {type_name(self._iterable)}", ["epoch", "replayed"])
        is_torchs = isinstance(self._iterable, DataLoader)
        draws = is_torchs and isinstance(samplers_in(self._iterable)[-1], _DRAWING)
        if state["replayed"] and draws:
            raise ValueError(
                "torch's DataLoader has no state and would shuffle anew, so the rest of this epoch "
                "would repeat and miss samples. Use seqloader's DataLoader, or go on from the "
                "start of an epoch with set_epoch(n) instead of loading the state."
            )
        self.clock.load(Position(state["epoch"], state["replayed"]))

    @property
    def _epoch_clock(self) -> Clock:
        return self.clock

    def _follow_epoch(self, epoch: int) -> None:
        self.clock.set_epoch(epoch)


def pass_epoch_on(loader: Any, epoch: int) -> None:
    """Call `set_epoch` on the outermost that has one: the loader, its batch sampler or sampler."""
    if layer := [each for each in samplers_in(loader) if hasattr(each, "set_epoch")]:
        layer[0].set_epoch(epoch)


class _Counting(EpochIterator):
    """An iterator that records its position after each item."""

    def __init__(self, items: Iterator[Any], start: Position, history: History) -> None:
        self._items = items
        self._position = start
        self._history = history

    def __next__(self) -> Any:
        try:
            item = next(self._items)
            self._position = Position(self._position.epoch, self._position.batches + 1)
            self._history += (self._position,)  # not `append`, after which Python looks for Ctrl-C
            return item
        except StopIteration:
            self.finish()
            raise
        except Exception:
            raise
        except BaseException:
            self._items = INTERRUPTED
            raise

    def finish(self) -> bool:
        end_epoch(self._history)
        return True


add_old_names(__name__)
