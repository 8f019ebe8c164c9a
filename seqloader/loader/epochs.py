"""Keeping a loader's epoch in step with those of its samplers and datasets."""

import copy
from itertools import zip_longest
from typing import Any

from torch.utils.data import DistributedSampler

from seqloader.compat.tags import stored_as
from seqloader.loader.chain import set_datasets_epoch
from seqloader.loader.config import LoaderConfig
from seqloader.loader.position import EpochTracker, History, State
from seqloader.loader.progress import Progress, Start
from seqloader.reports import warn
from seqloader.samplers.epochs import EpochSampler, times_set
from seqloader.samplers.inspection import epochs_of, generators_of, goes_by_index, layers_of
from seqloader.seeding import restore_encoded
from seqloader.stages.reshuffling import moves_with_the_epoch


@stored_as("LoaderEpochs")
class LoaderEpochs:
    """A loader's position, and what its samplers and datasets have been told of it.

    With a seed, whoever sets the sampler's epoch, as frameworks do, sets the loader's. A position
    that has been loaded holds the loaded state as its checkpoint.
    """

    def __init__(self, seed: int | None) -> None:
        self.seed = seed
        self.tracker = EpochTracker()
        self.latest: Progress | None = None  # of the last epoch that was begun
        self.datasets_epoch: int | None = None  # the last that was passed on without a seed
        self._was_resumed = False
        self._last_seen: list[tuple[int | None, int]] = []  # of the samplers, to notice a change
        self._has_warned = False

    @property
    def loaded(self) -> State | None:
        state: State | None = self.tracker.upcoming.checkpoint
        return state

    def upcoming(self, sampler: Any) -> int:
        """The number of the next epoch."""
        ours, theirs = self.tracker.upcoming.epoch, self.set_from_outside(sampler)
        if theirs is None:
            return ours
        return theirs if self.loaded is None else max(theirs, ours)

    def set_epoch(self, sampler: Any, epoch: int) -> None:
        self.tracker.set_epoch(epoch)
        self.set_samplers_epochs(sampler, [epoch] * len(layers_of(sampler)))

    def set_datasets_epoch(self, dataset: Any, epoch: int | None) -> None:
        """Call `set_epoch` on the datasets. A seeded loader defers this to the epoch's start."""
        if self.seed is None and epoch is not None:
            self.datasets_epoch = epoch
            set_datasets_epoch(dataset, epoch)

    def set_samplers_epochs(self, sampler: Any, epochs: list[int | None]) -> None:
        for layer, epoch in zip(layers_of(sampler), epochs, strict=False):
            if epoch is not None and hasattr(layer, "set_epoch"):
                layer.set_epoch(epoch)
        self.note_samplers(sampler)

    def note_samplers(self, sampler: Any) -> None:
        """Record the samplers' epochs, so that a later change shows as someone else's."""
        if self.seed is not None:
            self._last_seen = _epochs_and_counts(sampler)

    def set_from_outside(self, sampler: Any) -> int | None:
        """The epoch that someone else has given a seeded loader's sampler since we last looked."""
        seen = _epochs_and_counts(sampler) if self.seed is not None else []
        pairs = zip_longest(seen, self._last_seen[: len(seen)], fillvalue=(0, 0))
        return next((now[0] for now, then in pairs if now != then and now[0] is not None), None)

    def prepare(self, config: LoaderConfig) -> Start:
        """Put the samplers where the next epoch starts. Only `begin` uses that position up."""
        sampler = config.index_sampler
        if self.seed is not None:
            self.set_epoch(sampler, self.upcoming(sampler))
        elif self.loaded is None and self.latest is not None:
            self._warn_if_unchanged(sampler, self.latest)
        if self.latest is None:
            _warn_of_moving_samples(config)
        saved = {} if self.loaded is None else copy.deepcopy(self.loaded["position"])
        if saved:
            restore_encoded(saved.get("generators", {}), generators_of(sampler))
            if self.seed is None and "batches" in saved:
                self.set_samplers_epochs(sampler, saved["sampler_epochs"])
        follows_resume = bool(saved) or self._was_resumed
        return Start(self.tracker.upcoming.epoch, saved, follows_resume, epochs_of(sampler))

    def begin(self, progress: Progress) -> History:
        self.latest, self._was_resumed = progress, "batches" in progress.start.saved
        return self.tracker.begin(progress.position())

    def __getstate__(self) -> State:
        return {**vars(self), "tracker": copy.copy(self.tracker), "latest": None}

    def _warn_if_unchanged(self, sampler: Any, previous: Progress) -> None:
        was_a_peek = previous.stats.batches < 2 and not previous.has_ended
        if self._has_warned or was_a_peek or epochs_of(sampler) != previous.start.sampler_epochs:
            return
        for layer in layers_of(sampler):
            is_stuck = isinstance(layer, DistributedSampler) and not isinstance(layer, EpochSampler)
            if is_stuck and getattr(layer, "shuffle", False) and hasattr(layer, "epoch"):
                self._has_warned = True
                warn(
                    "This DistributedSampler is starting another epoch in the same order as the "
                    "last. Call loader.set_epoch(n) before each epoch, or give the loader a seed."
                )
                return


def _warn_of_moving_samples(config: LoaderConfig) -> None:
    sampler = layers_of(config.index_sampler)[-1]
    if goes_by_index(sampler) is None and moves_with_the_epoch(config.dataset):
        warn(
            "This pipeline's shuffle or mix puts other samples at its indices in each epoch. If "
            f"the {type(sampler).__name__} that picks them goes by their weights, lengths or "
            "classes, take the shuffle out, or hold the order still with "
            "torch.utils.data.Subset(pipeline, range(len(pipeline)))."
        )


def _epochs_and_counts(sampler: Any) -> list[tuple[int | None, int]]:
    return list(zip(epochs_of(sampler), map(times_set, layers_of(sampler)), strict=True))
