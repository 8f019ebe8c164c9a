"""The one owner of a loader's epoch. It keeps the samplers and the datasets in step with it."""

import copy
import pickle
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

from torch.utils.data import DistributedSampler

from seqloader.base.messages import warn
from seqloader.base.seeding import encode_states, restore_encoded
from seqloader.compat.tags import stored_as
from seqloader.loader.chain import datasets_with_epochs
from seqloader.loader.config import LoaderConfig
from seqloader.loader.position import EpochTracker, History, State
from seqloader.loader.progress import Progress, Start
from seqloader.samplers.epochs import EpochSampler, times_set
from seqloader.samplers.inspection import (
    epoch_shown_by,
    epochs_of,
    generators_of,
    goes_by_index,
    layers_of,
    stateful_layer,
)
from seqloader.samplers.marks import is_epoch_marked, mark_epoch
from seqloader.stages.epochs import has_stages, hides_its_source, moves_with_the_epoch
from seqloader.stages.generators import FirstStates
from seqloader.stages.mixing import is_thinned


@stored_as("LoaderEpochs")
class LoaderEpochs:
    """A loader's position, and what its samplers and datasets have been told of it.

    Whoever sets the epoch of a sampler or a dataset sets the loader's. Without a seed, the loader
    passes an epoch on by itself only to our own samplers, so that its batches stay torch's.
    A position that has been loaded holds the loaded state as its checkpoint.
    """

    is_sole_reader = False  # whether it reads for all ranks, as under Accelerate's dispatcher
    _is_chosen = False  # whether the next epoch has been set on the loader itself
    _datasets_seen: tuple[int | None, ...] = ()  # their epochs, to notice a change
    _datasets_given: tuple[int | None, ...] = ()  # what they were last set to, without a seed
    _marked: frozenset[int] = frozenset()  # the ids of those whose epochs this loader has marked
    _before_start: State | None = None  # `carried_over` as it was, until an epoch has begun

    def __init__(self, seed: int | None) -> None:
        self.seed = seed
        self.tracker = EpochTracker()
        self.latest: Progress | None = None  # of the last epoch that was begun
        self.datasets_epoch: int | None = None  # the last that was passed on without a seed
        self._was_resumed = False
        self._last_seen: list[tuple[int | None, int]] = []  # of the samplers, likewise
        self._has_warned = False

    @property
    def loaded(self) -> State | None:
        state: State | None = self.tracker.upcoming.checkpoint
        return state

    @property
    def is_next_chosen(self) -> bool:
        return self._is_chosen

    @property
    def first_states(self) -> FirstStates:
        states: FirstStates = vars(self).setdefault("_first_states", {})
        return states

    def upcoming(self, config: LoaderConfig) -> int:
        """The number of the next epoch."""
        theirs, tracker = self.set_from_outside(config), self.tracker
        return tracker.upcoming.epoch if theirs is None else tracker.resolve(theirs)

    def set_epoch(self, config: LoaderConfig, epoch: int) -> None:
        """Choose the next epoch, for the samplers and the datasets too."""
        self.follow(config, epoch)
        self.set_samplers_epochs(config.index_sampler, epoch)
        self.set_datasets_epoch(config.dataset, epoch)

    def follow(self, config: LoaderConfig, epoch: int) -> None:
        """Choose the next epoch, for a framework that calls `set_epoch` where it sees fit."""
        self.tracker.set_epoch(epoch)
        self._is_chosen, self._before_start = True, None
        self._pass_on(config.index_sampler, epoch, to_all=self.seed is not None)

    def set_datasets_epoch(self, dataset: Any, epoch: int | None) -> None:
        """Call `set_epoch` on the datasets. A seeded loader defers this to the epoch's start."""
        if self.seed is None and epoch is not None:
            self.datasets_epoch = epoch
            for part in datasets_with_epochs(dataset):
                part.set_epoch(epoch)
        self.note_datasets(dataset)
        if self.seed is None and epoch is not None:
            self._datasets_given = (epoch,) * len(self._datasets_seen)

    def set_samplers_epochs(self, sampler: Any, epochs: int | list[int | None]) -> None:
        for number, layer in enumerate(layers_of(sampler)):
            epoch = epochs[number] if isinstance(epochs, list) else epochs
            if epoch is not None and hasattr(layer, "set_epoch"):
                layer.set_epoch(epoch)
        self.note_samplers(sampler)

    def note_samplers(self, sampler: Any) -> None:
        """Record the samplers' epochs, so that a later change shows as someone else's."""
        self._last_seen = _epochs_and_counts(sampler)
        self._mark([each for each in layers_of(sampler) if hasattr(each, "set_epoch")])

    def note_datasets(self, dataset: Any) -> None:
        parts = datasets_with_epochs(dataset)
        if self.seed is None:
            self._datasets_given = tuple(self.dataset_epochs(dataset, 0)) if parts else ()
        self._datasets_seen = tuple(map(epoch_shown_by, parts))
        self._mark(parts)

    def set_from_outside(self, config: LoaderConfig) -> int | None:
        """The epoch that someone else has given a sampler, or else a dataset, since we looked."""
        layers, seen = layers_of(config.index_sampler), _epochs_and_counts(config.index_sampler)
        loaded = self.loaded["position"]["sampler_epochs"] if self.loaded else ()
        last_seen = chain(self._last_seen, repeat((0, 0)))
        for layer, (epoch, count), then in zip(layers, seen, last_seen, strict=False):
            if epoch is None or epoch < 0:
                continue
            # Ours move on by themselves at each pass, so only their counts tell.
            is_ours = isinstance(layer, EpochSampler)
            if count != then[1] if is_ours else epoch != then[0] or self._was_set_again(layer):
                return None if epoch in loaded else epoch
        changed = () if self._is_chosen else self._datasets_set(config.dataset)
        return next((epoch for epoch in changed if epoch is not None and epoch >= 0), None)

    def take_outside_epoch(self, config: LoaderConfig) -> int | None:
        """`set_from_outside`, for a caller that will act on it in the loader's place."""
        epoch = self.set_from_outside(config)
        self.note_samplers(config.index_sampler)
        self.note_datasets(config.dataset)
        return epoch

    def carried_over(self, config: LoaderConfig) -> State:
        """What the samplers carry from one epoch into the next. A sampler's state is pickled."""
        if self._before_start is not None:
            return dict(self._before_start)
        sampler = config.index_sampler
        carried: State = {"sampler_epochs": epochs_of(sampler)}
        if generators := generators_of(sampler):
            carried["generators"] = encode_states(generators)
        if (stateful := stateful_layer(sampler)) is not None:
            carried["sampler"] = pickle.dumps(stateful.state_dict())
        return carried

    def dataset_epochs(self, dataset: Any, epoch: int) -> list[int | None]:
        """What each dataset that has a `set_epoch` is to be set to in that epoch."""
        ours = chain(self._datasets_given, repeat(None if self.seed is None else epoch))
        pairs = zip(self._datasets_set(dataset), ours, strict=False)
        return [given if own is None else own for own, given in pairs]

    def prepare(self, config: LoaderConfig) -> Start:
        """Put the samplers where the next epoch starts. Only `begin` uses that position up."""
        sampler, theirs = config.index_sampler, self.set_from_outside(config)
        if theirs is not None:
            self.tracker.follow(theirs)
        epoch = self.tracker.upcoming.epoch
        self.tracker.set_epoch(epoch)  # which ends the one under way
        if self.seed is not None or self.tracker.lag or theirs is not None:
            self._pass_on(sampler, epoch, to_all=self.seed is not None or self.tracker.lag != 0)
        if self.latest is None:
            _check_pipeline(config)
        else:
            self.latest.is_superseded = True
            if self.seed is None and self.loaded is None:
                self._warn_if_unchanged(sampler, self.latest)
        dataset_epochs, self._before_start = self.dataset_epochs(config.dataset, epoch), None
        if self.loaded is None:
            saved: State = {}
            with suppress(Exception):  # which must not stop a run that will never be resumed
                self._before_start = self.carried_over(config)
        else:
            saved = copy.deepcopy(self.loaded["position"])
            restore_encoded(saved.get("generators", {}), generators_of(sampler))
        if "batches" in saved:
            if self.seed is None:
                self.set_samplers_epochs(sampler, saved["sampler_epochs"])
            elif len(saved.get("dataset_epochs", ())) == len(dataset_epochs):
                dataset_epochs = saved.get("dataset_epochs", [])
        follows_resume = bool(saved) or self._was_resumed
        if config.skipped and "batches" not in saved:
            saved["batches"] = config.skipped
        sampler_state = (self._before_start or {}).get("sampler")
        return Start(
            epoch, saved, follows_resume, epochs_of(sampler), dataset_epochs, sampler_state
        )

    def begin(self, progress: Progress) -> History:
        self.note_datasets(progress.config.dataset)
        self.latest, self._was_resumed = progress, "batches" in progress.start.saved
        history = self.tracker.begin(progress.position())
        self._is_chosen, self._before_start = False, None
        return history

    def __getstate__(self) -> State:
        state = {**vars(self), "tracker": copy.copy(self.tracker), "latest": None}
        return {
            name: value for name, value in state.items() if name not in ("_first_states", "_marked")
        }

    def _pass_on(self, sampler: Any, epoch: int, to_all: bool) -> None:
        is_told = (to_all or isinstance(layer, EpochSampler) for layer in layers_of(sampler))
        self.set_samplers_epochs(sampler, [epoch if each else None for each in is_told])

    def _datasets_set(self, dataset: Any) -> list[int | None]:
        """For each dataset, the epoch that someone else has given it since we looked."""
        found = []
        last_seen = chain(self._datasets_seen, repeat(0))
        for part, then in zip(datasets_with_epochs(dataset), last_seen, strict=False):
            now = epoch_shown_by(part)
            # Another loader over the same dataset, such as one for validation, is nobody's choice.
            is_set = (now != then and not is_epoch_marked(part)) or self._was_set_again(part)
            found.append(now if is_set else None)
        return found

    def _mark(self, holders: list[Any]) -> None:
        for holder in holders:
            mark_epoch(holder)
        self._marked |= set(map(id, holders))

    def _was_set_again(self, holder: Any) -> bool:
        return id(holder) in self._marked and is_epoch_marked(holder) is False

    def _warn_if_unchanged(self, sampler: Any, previous: Progress) -> None:
        was_a_peek = previous.stats.batches < 2 and not previous.has_ended
        if self._has_warned or was_a_peek or epochs_of(sampler) != previous.start.sampler_epochs:
            return
        for layer in layers_of(sampler):
            if waits_to_be_set(layer) and getattr(layer, "shuffle", False):
                self._has_warned = True
                warn(
                    "This DistributedSampler is starting another epoch in the same order as the "
                    "last. Call loader.set_epoch(n) before each epoch, or give the loader a seed."
                )
                return


def waits_to_be_set(layer: Any) -> bool:
    """Whether it is a `DistributedSampler` that stays at its epoch, as torch's does."""
    is_torchs = isinstance(layer, DistributedSampler) and not isinstance(layer, EpochSampler)
    return is_torchs and hasattr(layer, "epoch")


def _check_pipeline(config: LoaderConfig) -> None:
    """Refuse a sampler that may pick by index from a pipeline whose samples have to move."""
    if config.seed is not None and hides_its_source(config.dataset):
        raise ValueError(
            "The processes of seqtools.prefetch follow neither seed= nor the epoch. Give the "
            "loader the sequence under it and num_workers, or use seqloader.prefetch."
        )
    if not has_stages(config.dataset):
        return
    sampler = layers_of(config.index_sampler)[-1]
    by_index, name = goes_by_index(sampler), type(sampler).__name__
    cure = (
        "make a loader for each epoch n from "
        "torch.utils.data.Subset(pipeline.epoch(n), range(len(pipeline))), which holds it still."
    )
    if by_index is None and moves_with_the_epoch(config.dataset):
        raise ValueError(
            "This pipeline's shuffle, mix or packing puts other samples at its indices in each "
            f"epoch, and the {name} that picks them may go by their weights, lengths or classes. "
            f"Use shuffle= or a ShardSampler, take that stage out, or {cure}"
        )
    if by_index and is_thinned(config.dataset) and moves_with_the_epoch(config.dataset):
        raise ValueError(
            f"A {name} needs the same sample at each index in every epoch, so this mix cannot move "
            "on, and part of a source would never be read. Give the mix a length that takes all of "
            f"each source, or {cure}"
        )


def _epochs_and_counts(sampler: Any) -> list[tuple[int | None, int]]:
    counts = [
        times_set(each) if isinstance(each, EpochSampler) else 0 for each in layers_of(sampler)
    ]
    return list(zip(epochs_of(sampler), counts, strict=True))
