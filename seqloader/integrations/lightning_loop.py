"""The insides of Lightning's fit loop: its iterators, and the counts by which it ends an epoch.

Lightning has no public way to say that an epoch goes on from its middle, so these are corrected by
hand. The framework tests go through each private name here, so that an upgrade fails loudly.
"""

from typing import Any

from seqloader.batches.containers import contents
from seqloader.loader.position import AFTER_EPOCH, MAX_LOOKBACK, State

BATCHES = "epoch_loop.batch_progress"  # a key of the loop's part of a checkpoint
NEEDED = "_combined_loader", "_data_fetcher", "epoch_progress", "setup_data"  # of the loop


def calls_ahead(trainer: Any) -> int:
    """How many calls of `next()` have not been trained on, or `AFTER_EPOCH`."""
    progress, fetcher = trainer.fit_loop.epoch_loop.batch_progress, fetcher_of(trainer)
    trained, is_unsized = progress.current.processed, trainer.num_training_batches == float("inf")
    untrained, ahead = progress.current.ready - trained, int(is_unsized)
    has_ended = progress.is_last_batch
    if hasattr(fetcher, "batches"):
        untrained = max(len(fetcher.batches), fetcher.fetched - trained)
        ahead = int(fetcher.length is None and fetcher.done)  # the call that found the end
    elif fetcher is not None:  # `training_step` takes the iterator, and reads for itself
        untrained = ahead = 0
    if fetcher is not None and trained:
        has_ended |= fetcher.done
    if (has_ended and not untrained) or trained >= trainer.num_training_batches:
        return AFTER_EPOCH
    return min(untrained + ahead, MAX_LOOKBACK)


def is_over(loop: State) -> bool:
    """Whether a checkpoint is from after the last step of its epoch."""
    counts = loop[BATCHES]["current"]
    return bool(loop[BATCHES]["is_last_batch"] and counts["processed"] >= counts["ready"])


def reopen_stopped_epoch(loop: State) -> None:
    """In a checkpoint, take back the end of an epoch that `max_steps` had only cut short."""
    if loop[BATCHES]["current"]["processed"] and not is_over(loop):
        for counts in loop["epoch_progress"].values():
            counts["processed"] = counts["completed"] = max(0, counts["started"] - 1)


def complete_what_was_trained(loop: State) -> None:
    """In a checkpoint, count its last batch and a finished epoch, as Lightning 2.4 does not."""
    for span in ("current", "total"):
        batches, epochs = loop[BATCHES][span], loop["epoch_progress"][span]
        batches["completed"] = batches["processed"]
        if is_over(loop):
            epochs["processed"] = epochs["completed"] = epochs["started"]


def will_iterate(trainer: Any) -> bool:
    """Whether Lightning calls `iter()` as this epoch starts, rather than having done so."""
    is_resuming = getattr(trainer.fit_loop, "is_resuming", False) or trainer.fit_loop.restarting
    return trainer.current_epoch > 0 and not is_resuming


def set_batches_done(trainer: Any, done: int) -> None:
    progress = trainer.fit_loop.epoch_loop.batch_progress
    if hasattr(fetcher_of(trainer), "batches"):
        counts, more = progress.current, done - progress.current.processed
        for name in ("ready", "started", "processed", "completed"):
            setattr(counts, name, getattr(counts, name) + more)
        progress.is_last_batch = False


def begin_next_epoch(trainer: Any) -> None:
    set_batches_done(trainer, 0)
    if getattr(trainer.fit_loop, "restarted_mid_epoch", False):
        # Lightning would not count it as started, and so take its checkpoints for an epoch's end.
        trainer.fit_loop.epoch_progress.increment_ready()
        trainer.fit_loop.epoch_progress.increment_started()


def empty_the_epoch(trainer: Any) -> None:
    """Keep Lightning from training on a batch as it ends an epoch again, or counting it twice."""
    fetcher = fetcher_of(trainer)
    fetcher.done = True
    getattr(fetcher, "batches", []).clear()
    for counts in (trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_progress.total):
        counts.processed = counts.started - 1


def train_loaders(trainer: Any) -> list[Any]:
    """The loaders that Lightning trains on, as it has rebuilt them."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def loaders_of_any_version(trainer: Any) -> list[Any]:
    """The same from public names, also before Lightning 2.0, which wraps them in its own types."""
    found = [getattr(trainer.train_dataloader, "loaders", trainer.train_dataloader)]
    for each in found:
        found += [each.loader] if hasattr(each, "loader") else (contents(each) or {}).values()
    return found


def iterate_again(trainer: Any, ended: list[int]) -> list[Any]:
    """Make new iterators over the loaders, but empty ones for those numbers, and return them."""
    combined = trainer.fit_loop._combined_loader
    loaders = combined.flattened
    combined.flattened = [() if number in ended else each for number, each in enumerate(loaders)]
    iter(fetcher_of(trainer))
    combined.flattened = loaders
    return list(combined._iterator.iterators)


def mode_of(trainer: Any) -> str:
    """How Lightning combines its training loaders."""
    return str(trainer.fit_loop._combined_loader._mode)


def cycled_loaders(trainer: Any) -> list[bool]:
    """Which of the loaders have come to their end and started again in this epoch."""
    return list(getattr(trainer.fit_loop._combined_loader._iterator, "_consumed", []))


def mark_cycled(trainer: Any, cycled: list[bool]) -> None:
    flags = getattr(trainer.fit_loop._combined_loader._iterator, "_consumed", [])
    for number in range(min(len(flags), len(cycled))):
        flags[number] |= cycled[number]


def fetcher_of(trainer: Any) -> Any:
    """What Lightning takes training batches from, or None after `fit`. `iter()` starts it anew."""
    return trainer.fit_loop._data_fetcher
