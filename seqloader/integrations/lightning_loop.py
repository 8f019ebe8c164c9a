"""Reading and correcting the counts of Lightning's fit loop, by which it ends an epoch."""

from typing import Any

from seqloader.integrations.framework_internals import fetcher_of
from seqloader.loader.position import AFTER_EPOCH, MAX_LOOKBACK, State

BATCHES = "epoch_loop.batch_progress"  # a key of the loop's part of a checkpoint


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


def will_iterate(trainer: Any) -> bool:
    """Whether Lightning calls `iter()` as this epoch starts, rather than having done so."""
    is_resuming = getattr(trainer.fit_loop, "is_resuming", False) or trainer.fit_loop.restarting
    return trainer.current_epoch > 0 and not is_resuming


def set_batches_done(trainer: Any, done: int) -> None:
    progress = trainer.fit_loop.epoch_loop.batch_progress
    if hasattr(fetcher_of(trainer), "batches"):
        progress.current.increment_by(done - progress.current.processed)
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
