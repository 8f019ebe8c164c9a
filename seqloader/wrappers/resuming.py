"""What a wrapper or a framework needs in order to resume any of our loaders, wrapped or not."""

from collections.abc import Callable
from functools import partial, singledispatch
from typing import Any

from seqloader.dataloader import DataLoader, config_of, epochs_of
from seqloader.loader import checkpoints
from seqloader.loader.position import EpochTracker


@singledispatch
def tracker_of(loader: Any) -> EpochTracker | None:
    """The positions of one of our loaders or wrappers, and None for anything else."""
    return None


@singledispatch
def follow_epoch(loader: Any, epoch: int) -> None:
    """Choose the next epoch, for a framework that itself calls `set_epoch` where it sees fit."""


@singledispatch
def take_outside_epoch(loader: Any) -> int | None:
    """The epoch that has been set on the sampler or the dataset, which the loader then ignores."""
    return None


@singledispatch
def batches_left(loader: Any) -> int | None:
    """How many batches the next `iter()` will give, if that is known."""
    length, tracker = length_of(loader), tracker_of(loader)
    return (
        length if length is None or tracker is None else max(0, length - tracker.upcoming.batches)
    )


def deferred_state(loader: Any, batches_ago: int = 0) -> Callable[[], Any]:
    """A function that gives the loader's state as of now, a few batches ago, or `AFTER_EPOCH`.

    It is for whoever reads ahead of the training loop. Within an epoch it costs nothing until it
    is called, and holds however far the loader has gone on by then. Another library's loader gives
    its state as of the call.
    """
    if (tracker := tracker_of(loader)) is None:
        return loader.state_dict  # type: ignore[no-any-return]
    return partial(tracker.as_of, tracker.ago(batches_ago), loader.state_dict)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


@tracker_of.register(DataLoader)
def _tracker_of_loader(loader: DataLoader[Any]) -> EpochTracker:
    return epochs_of(loader).tracker


@follow_epoch.register(DataLoader)
def _follow_epoch_of_loader(loader: DataLoader[Any], epoch: int) -> None:
    epochs_of(loader).follow(config_of(loader), epoch)


@take_outside_epoch.register(DataLoader)
def _take_outside_epoch_of_loader(loader: DataLoader[Any]) -> int | None:
    return epochs_of(loader).take_outside_epoch(config_of(loader))


@batches_left.register(DataLoader)
def _batches_left_of_loader(loader: DataLoader[Any]) -> int | None:
    length, position = length_of(loader), epochs_of(loader).tracker.upcoming
    return None if length is None else checkpoints.batches_left(config_of(loader), position, length)
