"""State methods for an iterable that has none."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from seqloader.base.messages import type_name
from seqloader.compat.tags import stored_as
from seqloader.loader.position import (
    STATE_VERSION,
    EpochIterator,
    EpochTracker,
    History,
    Position,
    State,
    check_version,
    end_epoch,
)
from seqloader.pipeline import Pipeline, epoch_of
from seqloader.samplers.inspection import layers_of
from seqloader.workers.jobs import INTERRUPTED
from seqloader.wrappers.resuming import follow_epoch, tracker_of

_DRAWING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


@stored_as("Replayed")
class Replayed:
    """Gives an iterable state methods. It resumes by reading the delivered items again.

    Each pass over a pipeline is that pipeline's next epoch.
    """

    def __init__(self, iterable: Iterable[Any]) -> None:
        self._iterable = iterable
        self._first_epoch = epoch_of(iterable) if isinstance(iterable, Pipeline) else 0
        self._tracker = EpochTracker(self._first_epoch)

    def __iter__(self) -> Iterator[Any]:
        iterable, start = self._iterable, self._tracker.upcoming
        if isinstance(iterable, Pipeline) and start.epoch != self._first_epoch:
            iterable = iterable.epoch(start.epoch)
        items = iter(iterable)
        if start.batches:
            next(islice(items, start.batches - 1, None), None)
        return _Counting(items, start, self._tracker.begin(start))

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    @property
    def epoch(self) -> int:
        return self._tracker.position.epoch

    def set_epoch(self, epoch: int) -> None:
        self._tracker.set_epoch(epoch)
        pass_epoch_on(self._iterable, epoch)

    def state_dict(self) -> State:
        epoch, batches, _ = self._tracker.position
        return {"version": STATE_VERSION, "epoch": epoch, "replayed": batches}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state == {}:
            return
        check_version(state, f"wrapper around a {type_name(self._iterable)}", ["epoch", "replayed"])
        is_torchs = isinstance(self._iterable, DataLoader)
        if state["replayed"] and is_torchs and isinstance(layers_of(self._iterable)[-1], _DRAWING):
            raise ValueError(
                "torch's DataLoader has no state and would shuffle anew, so the rest of this epoch "
                "would repeat and miss samples. Use seqloader's DataLoader, or go on from the "
                "start of an epoch with set_epoch(n) instead of loading the state."
            )
        self._tracker.load(Position(state["epoch"], state["replayed"]))


def pass_epoch_on(loader: Any, epoch: int) -> None:
    """Call `set_epoch` on the outermost that has one: the loader, its batch sampler or sampler."""
    if layer := [each for each in layers_of(loader) if hasattr(each, "set_epoch")]:
        layer[0].set_epoch(epoch)


@tracker_of.register(Replayed)
def _tracker_of_replayed(replayed: Replayed) -> EpochTracker:
    return replayed._tracker


@follow_epoch.register(Replayed)
def _follow_epoch_of_replayed(replayed: Replayed, epoch: int) -> None:
    replayed._tracker.set_epoch(epoch)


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
