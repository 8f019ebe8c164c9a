"""The callback that saves and resumes our loaders under Lightning's `Trainer`.

Lightning adds it to every `Trainer`, through an entry point. Left to itself, Lightning saves a
state that counts what it has read ahead, keeps only rank 0's, and does not always load it.
"""

import importlib
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.utils.data import DistributedSampler

from seqloader.compat import entry_points
from seqloader.compat.framework_internals import fetcher_of, train_iterators, train_loaders
from seqloader.integrations.checkpoints import load_or_warn
from seqloader.loader.position import AFTER_EPOCH, MAX_LOOKBACK, State
from seqloader.reports import warn
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.inspection import is_stateful, layers_of
from seqloader.samplers.ranks import is_distributed
from seqloader.stages.reshuffling import moves_with_the_epoch
from seqloader.wrappers.base import LoaderWrapper, innermost, start
from seqloader.wrappers.resuming import (
    batches_left,
    deferred_state,
    follow_epoch,
    length_of,
    tracker_of,
)

_KEY = "seqloader"  # of a checkpoint: for each rank, or for rank 0 alone, the loaders' states
_BATCHES = "epoch_loop.batch_progress"


def for_lightning() -> Any:
    return make_callback("lightning.pytorch")


def for_pytorch_lightning() -> Any:
    return make_callback("pytorch_lightning")


def make_callback(package: str) -> Any:
    """The callback for one of the two packages that Lightning comes as."""
    return _callback_class(package)()


def add_callback(trainer: Any) -> None:
    """Give a trainer the callback, if the entry point has not."""
    entry_points.is_callback_known = True
    modules = [cls.__module__ for cls in type(trainer).__mro__]
    is_old_name = any(name.startswith("pytorch_lightning.") for name in modules)
    if not any(isinstance(each, ResumeLoaders) for each in trainer.callbacks):
        trainer.callbacks.insert(0, for_pytorch_lightning() if is_old_name else for_lightning())


class ResumeLoaders:
    """The hooks of the callback. They do nothing in a run that has none of our loaders."""

    package: str

    def __init__(self) -> None:
        self._states: list[list[Any]] = []  # from a checkpoint, until training starts
        self._loop: State | None = None  # Lightning's counts, likewise
        self._lead = 0  # of the loader's epoch over Lightning's
        self._has_failed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return make_callback, (self.package,)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._has_failed = True  # so the other ranks may never come to save a checkpoint

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: State) -> None:
        loaders = list(filter(is_stateful, train_loaders(trainer)))
        if self._states:
            checkpoint[_KEY] = self._states
        elif any(map(tracker_of, loaders)):
            loop, ahead = checkpoint["loops"]["fit_loop"], _calls_ahead(trainer)
            del loop["state_dict"]["combined_loader"]
            loop[_BATCHES]["is_last_batch"] = ahead == AFTER_EPOCH
            checkpoint[_KEY] = by_rank = [[deferred_state(each, ahead)() for each in loaders]]
            if is_distributed() and not self._has_failed and any(map(_differs_by_rank, loaders)):
                ours, by_rank[:] = by_rank[0], [[]] * dist.get_world_size()
                dist.all_gather_object(by_rank, ours)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: State) -> None:
        if trainer.state.fn != "fit" or "fit_loop" not in checkpoint.get("loops", {}):
            return
        self._loop = checkpoint["loops"]["fit_loop"]
        self._states = checkpoint.get(_KEY, [])
        if any(map(_is_ours, self._loop["state_dict"].get("combined_loader", []))):
            self._states = [self._loop["state_dict"].pop("combined_loader")]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        by_rank, loop, loaders = self._states, self._loop, train_loaders(trainer)
        self._states, self._loop, self._lead, self._has_failed = [], None, 0, False
        if not (by_rank or any(map(tracker_of, loaders))):
            return
        trainer.fit_loop.setup_data()  # if new loaders are due, now rather than after we are done
        loaders = train_loaders(trainer)
        if by_rank and loop:
            states = by_rank[trainer.global_rank if len(by_rank) == trainer.world_size else 0]
            self._resume(trainer, loaders, states, loop)
            return
        if loop and loop[_BATCHES]["current"]["processed"] and not _is_over(loop):
            warn(
                "This checkpoint is from the middle of an epoch and has no state of the loader, so "
                "the rest of that epoch will repeat and miss samples."
            )
        epoch = trainer.current_epoch
        behind = [each for each in loaders if _goes_by_epoch(each) and each.epoch != epoch]
        if behind and not _will_iterate(trainer):
            for loader in behind:
                follow_epoch(loader, epoch)
            iter(fetcher_of(trainer))

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        loaders, epoch = train_loaders(trainer), trainer.current_epoch + self._lead
        for loader in filter(tracker_of, loaders) if _will_iterate(trainer) else ():
            # The shorter of several loaders may go round more than once in an epoch.
            if len(loaders) == 1 or loader.epoch < epoch:
                follow_epoch(loader, epoch)

    def _resume(self, trainer: Any, loaders: list[Any], states: list[Any], loop: State) -> None:
        stateful, is_over = list(filter(is_stateful, loaders)), _is_over(loop)
        epochs, is_restarting = loop["epoch_progress"]["current"], trainer.fit_loop.restarting
        # After some checkpoints, Lightning first goes through an empty rest of the last epoch.
        is_closing = is_over and epochs["started"] > trainer.current_epoch
        epoch, is_loaded = trainer.current_epoch + is_closing, len(states) == len(stateful)
        if is_over and trainer.reload_dataloaders_every_n_epochs == 1:
            is_loaded = False  # an unbroken run would have new loaders too
        elif not is_loaded:
            warn("This checkpoint is from other loaders, so its epoch may repeat or miss samples.")
        for loader, state in zip(stateful, states if is_loaded else (), strict=False):
            if tracker_of(loader) or (is_restarting and not is_over and not _is_ours(state)):
                is_loaded &= load_or_warn(loader, state)
        goes_on = is_loaded and is_restarting and not is_over
        for loader in filter(tracker_of, loaders):
            if len(loaders) == 1 and (goes_on or (is_loaded and loader.epoch > epoch)):
                self._lead = loader.epoch - epoch
            elif not goes_on and (len(loaders) == 1 or loader.epoch < epoch):
                follow_epoch(loader, epoch)
        if is_closing:
            _empty_the_epoch(trainer)
            return
        if is_over:
            _set_batches_done(trainer, 0)
        elif goes_on and len(loaders) == 1:
            length, left = length_of(loaders[0]), batches_left(loaders[0])
            if length == trainer.num_training_batches and length and left is not None:
                _set_batches_done(trainer, length - left)
        iter(fetcher_of(trainer))
        for batches in train_iterators(trainer):
            start(batches)  # before Lightning sets the sampler to an epoch that may not be this one


@cache
def _callback_class(package: str) -> type:
    bases = ResumeLoaders, importlib.import_module(package).Callback
    return type("ResumeLoaders", bases, {"package": package})


def _calls_ahead(trainer: Any) -> int:
    """How many calls of `next()` have not been trained on, or `AFTER_EPOCH`."""
    progress, fetcher = trainer.fit_loop.epoch_loop.batch_progress, fetcher_of(trainer)
    trained, is_unsized = progress.current.processed, trainer.num_training_batches == float("inf")
    untrained, ahead = progress.current.ready - trained, int(is_unsized)
    if hasattr(fetcher, "batches"):
        untrained = max(len(fetcher.batches), fetcher.fetched - trained)
        ahead = int(fetcher.length is None and fetcher.done)  # the call that found the end
    elif fetcher is not None:  # `training_step` takes the iterator, and reads for itself
        untrained = ahead = 0
    is_over = (progress.is_last_batch and not untrained) or trained >= trainer.num_training_batches
    return AFTER_EPOCH if is_over else min(untrained + ahead, MAX_LOOKBACK)


def _set_batches_done(trainer: Any, done: int) -> None:
    """Put Lightning's count right, since it ends an epoch by that and not by the loader."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    if hasattr(fetcher_of(trainer), "batches"):
        progress.current.increment_by(done - progress.current.processed)
        progress.is_last_batch = False


def _empty_the_epoch(trainer: Any) -> None:
    """Keep Lightning from training on a batch as it ends an epoch again, or counting it twice."""
    fetcher = fetcher_of(trainer)
    fetcher.done = True
    getattr(fetcher, "batches", []).clear()
    for counts in (trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_progress.total):
        counts.processed = counts.started - 1


def _will_iterate(trainer: Any) -> bool:
    """Whether Lightning calls `iter()` as this epoch starts, rather than having done so."""
    is_resuming = getattr(trainer.fit_loop, "is_resuming", False) or trainer.fit_loop.restarting
    return trainer.current_epoch > 0 and not is_resuming


def _is_over(loop: State) -> bool:
    counts = loop[_BATCHES]["current"]
    return bool(loop[_BATCHES]["is_last_batch"] and counts["processed"] >= counts["ready"])


def _is_ours(state: Any) -> bool:
    keys = state.keys() if isinstance(state, dict) else set()
    return {"version", "epoch"} <= keys and not keys.isdisjoint(("position", "replayed"))


def _goes_by_epoch(loader: Any) -> bool:
    """Whether its order follows its epoch. If not, another `iter()` would only draw more."""
    if not tracker_of(loader) or isinstance(loader, LoaderWrapper):
        return tracker_of(loader) is not None
    has_our_sampler = any(isinstance(layer, EpochSampler) for layer in layers_of(loader))
    is_seeded = getattr(loader, "seed", None) is not None
    return is_seeded or has_our_sampler or moves_with_the_epoch(loader.dataset)


def _differs_by_rank(loader: Any) -> bool:
    """Whether rank 0's state may not be enough for the others."""
    _, *layers = layers_of(innermost(loader))
    is_computed = bool(layers) and isinstance(layers[-1], DistributedSampler | EpochSampler)
    return not is_computed or any(map(is_stateful, layers))
