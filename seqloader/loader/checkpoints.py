"""A loader's `state_dict`: making one from a position, and making one the next position."""

import copy
import pickle
from collections.abc import Mapping
from typing import Any

from seqloader.loader import fitting
from seqloader.loader.chain import datasets_with_epochs
from seqloader.loader.config import LoaderConfig
from seqloader.loader.epochs import LoaderEpochs, waits_to_be_set
from seqloader.loader.position import (
    MAY_BE_INEXACT,
    STATE_VERSION,
    Position,
    State,
    is_resumed_by_framework,
)
from seqloader.loader.resharded import IS_RESHARDED
from seqloader.loader.streamed import CHECKPOINTS_KEY, StreamProgress
from seqloader.samplers.elastic import WholeOrder, describe, sharding_of
from seqloader.samplers.inspection import epoch_shown_by, layers_of, shard_sampler_in


def save(config: LoaderConfig, epochs: LoaderEpochs, position: Position) -> State:
    """The state at a position of an epoch that has begun, or at the upcoming one."""
    if isinstance(position.checkpoint, dict):  # it has only been loaded
        return copy.deepcopy(position.checkpoint)
    if position.checkpoint is None:
        epoch = epochs.upcoming(config)
        details = _between_epochs(config, epochs, epoch)
    else:
        epoch, details = position.epoch, _within_epoch(config, position)
    details["datasets_epoch"] = epochs.datasets_epoch
    identity = fitting.identity_of(config)
    return {"version": STATE_VERSION, **identity, "epoch": epoch, **_placed(config, details)}


def load(config: LoaderConfig, epochs: LoaderEpochs, given: Mapping[str, Any]) -> None:
    """Make a state the upcoming position."""
    fitting.check_whole(given)
    state = copy.deepcopy({key: value for key, value in given.items() if not key.startswith("_")})
    state["position"].pop(MAY_BE_INEXACT, None)
    if is_resumed_by_framework.get():
        state["position"][MAY_BE_INEXACT] = True
    details = fitting.fitted(config, state)
    state |= _placed(config, details)
    epochs.tracker.load(Position(state["epoch"], details.get("batches", 0), state))
    epochs.latest = None
    epochs.set_datasets_epoch(config.dataset, details["datasets_epoch"])
    if config.seed is None:
        parts = datasets_with_epochs(config.dataset)
        for part, epoch in zip(parts, details.get("dataset_epochs", ()), strict=False):
            if epoch not in (None, details["datasets_epoch"], epoch_shown_by(part)):
                part.set_epoch(epoch)
        epochs.note_datasets(config.dataset)
    wanted = details["sampler_epochs"] if config.seed is None else state["epoch"]
    epochs.set_samplers_epochs(config.index_sampler, wanted)


def batches_left(config: LoaderConfig, position: Position, length: int) -> int:
    """How many of an epoch's `length` batches come after the upcoming position."""
    details = position.checkpoint["position"] if position.checkpoint else {}
    sharding = sharding_of(config.index_sampler, config.batched)
    if sharding and "order" in details and ("samples" in details or IS_RESHARDED in details):
        return sharding.steps_left(WholeOrder(*details["order"]), details["taken"])
    return max(0, length - position.batches)


def _placed(config: LoaderConfig, details: State) -> State:
    """A position with the rank that it is for, and its fields, so that a missing one shows."""
    ranks, rank = config.ranks()
    fields = (key for key in details if key != MAY_BE_INEXACT)
    return {"rank": rank, "ranks": ranks, "position": details, "fields": " ".join(fields)}


def _within_epoch(config: LoaderConfig, position: Position) -> State:
    (progress, checkpoint), sampler = position.checkpoint, config.index_sampler
    details = progress.details(position.batches, checkpoint)  # which may make the first draws
    state = {"batches": position.batches, "draws": progress.rng.record, **details}
    state["sampler_epochs"] = list(progress.start.sampler_epochs)
    state["dataset_epochs"] = list(progress.start.dataset_epochs)
    if progress.settings is None:
        sharding = sharding_of(sampler, config.batched)
        order = sharding and describe(sampler, progress.start.sampler_epochs)
        progress.settings = fitting.epoch_settings_of(config), sharding, order
    settings, sharding, order = progress.settings
    state["settings"] = dict(settings)
    if sharding and IS_RESHARDED not in state:
        samples = state.get("samples", position.batches * sharding.batch_size)
        taken = samples if shard_sampler_in(sampler) is not None else samples * sharding.ranks
        state.update(order=list(order), shards=sharding.ranks, taken=taken)
    if not config.in_order and config.num_workers and config.seed is None:
        state["is_approximate"] = True
    return state


def _between_epochs(config: LoaderConfig, epochs: LoaderEpochs, epoch: int) -> State:
    """What carries over from one epoch to the next."""
    details, latest = epochs.carried_over(config), epochs.latest
    if "sampler" in details:
        details["sampler"] = pickle.loads(details["sampler"])
    # Left at the last epoch, a sampler would not show that Fabric has set it to 0 again.
    pairs = zip(layers_of(config.index_sampler), details["sampler_epochs"], strict=True)
    details["sampler_epochs"] = [
        epoch if waits_to_be_set(layer) and own == epoch - 1 else own for layer, own in pairs
    ]
    details["dataset_epochs"] = epochs.dataset_epochs(config.dataset, epoch)
    if isinstance(latest, StreamProgress) and config.keeps_its_datasets:
        details[CHECKPOINTS_KEY] = latest.final_checkpoints()
    if latest and config.persistent_workers and config.generator and config.seed is None:
        details["seeds"] = [latest.worker_seeds[0], None]  # which the next epoch does not draw
    return details
