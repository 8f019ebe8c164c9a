"""A loader's `state_dict`: making one from a position, and loading one if it suits the loader."""

import copy
from collections.abc import Mapping
from typing import Any

from seqloader.compat.tags import renamed_samplers
from seqloader.loader.config import LoaderConfig
from seqloader.loader.epochs import LoaderEpochs
from seqloader.loader.position import STATE_VERSION, Position, State, check_version
from seqloader.loader.sampled import stateful_layer
from seqloader.loader.streamed import CHECKPOINTS_KEY, StreamProgress
from seqloader.reports import warn
from seqloader.samplers.inspection import (
    epochs_of,
    generators_of,
    is_planned,
    rank_of,
    settings_of,
    shard_sampler_in,
)
from seqloader.seeding import encode_states
from seqloader.stages.reshuffling import shuffling_seeds

# The parts of a position that hold only for the rank that saved them.
_PER_RANK_KEYS = {
    *("sampler", "pending", "has_run_out", "last_keys"),
    *(CHECKPOINTS_KEY, "generators", "draws", "seeds"),
}


def save(config: LoaderConfig, epochs: LoaderEpochs, position: Position) -> State:
    """The state at a position of the latest epoch, or at the upcoming one."""
    if isinstance(position.checkpoint, dict):  # it has only been loaded
        return copy.deepcopy(position.checkpoint)
    if position.checkpoint is None:
        epoch, details = epochs.upcoming(config.index_sampler), _between_epochs(config, epochs)
    else:
        epoch, details = position.epoch, _within_epoch(config, position)
    details["datasets_epoch"] = epochs.datasets_epoch
    return {
        "version": STATE_VERSION,
        **_identity(config),
        "rank": rank_of(config.index_sampler),
        "epoch": epoch,
        "position": details,
    }


def load(config: LoaderConfig, epochs: LoaderEpochs, given: Mapping[str, Any]) -> None:
    """Make a state the upcoming position."""
    check_version(given, "DataLoader", ("epoch", "position", "rank"))
    state = copy.deepcopy({key: value for key, value in given.items() if not key.startswith("_")})
    details, sampler = state["position"], config.index_sampler
    _check_same(state, _identity(config))
    if "batches" in details:
        saved, ours = details["settings"], _settings(config)
        if saved.get("sampler") != ours.get("sampler"):
            saved["sampler"] = renamed_samplers.get(saved.get("sampler"), saved.get("sampler"))
        _check_same(saved, dict.fromkeys(saved) | ours)
    if details.get("is_approximate"):
        warn(
            "This state is from a loader with in_order=False, so the rest of its epoch may repeat "
            "or miss the few batches that had overtaken others. seed= keeps them in order."
        )
    if state["rank"] != rank_of(sampler):
        state.update(rank=rank_of(sampler), position=_for_another_rank(state))
    epochs.tracker.load(Position(state["epoch"], details.get("batches", 0), state))
    epochs.latest = None
    epochs.set_datasets_epoch(config.dataset, details["datasets_epoch"])
    sampler_epochs = details["sampler_epochs"]
    epochs.set_samplers_epochs(
        sampler, sampler_epochs if config.seed is None else [state["epoch"]] * len(sampler_epochs)
    )


def _within_epoch(config: LoaderConfig, position: Position) -> State:
    progress, checkpoint = position.checkpoint
    details = progress.details(position.batches, checkpoint)  # which may make the first draws
    progress.settings = progress.settings or _settings(config)
    state = {"batches": position.batches, "draws": progress.rng.record, **details}
    state["sampler_epochs"] = list(progress.start.sampler_epochs)
    state["settings"] = dict(progress.settings)
    if not config.in_order and config.num_workers and config.seed is None:
        state["is_approximate"] = True
    return state


def _between_epochs(config: LoaderConfig, epochs: LoaderEpochs) -> State:
    """What carries over from one epoch to the next."""
    sampler, latest = config.index_sampler, epochs.latest
    details: State = {"sampler_epochs": epochs_of(sampler)}
    if generators := generators_of(sampler):
        details["generators"] = encode_states(generators)
    if (stateful := stateful_layer(sampler)) is not None:
        details["sampler"] = copy.deepcopy(stateful.state_dict())
    if isinstance(latest, StreamProgress) and latest.has_ended and config.keeps_its_datasets:
        details[CHECKPOINTS_KEY] = latest.final_checkpoints()
    return details


def _identity(config: LoaderConfig) -> State:
    """The settings that every state must agree with."""
    try:
        length = None if config.is_stream else len(config.dataset)
    except (TypeError, NotImplementedError):
        length = None
    return {"dataset_length": length, "seed": config.seed}


def _settings(config: LoaderConfig) -> State:
    """The further settings that a state from the middle of an epoch must agree with."""
    if config.is_stream:
        return {"num_workers": max(1, config.num_workers), "batch_size": config.batch_size}
    sampler = config.index_sampler
    settings = settings_of(sampler)
    if seeds := shuffling_seeds(config.dataset):
        settings["list of the dataset's shuffle seeds"] = " ".join(map(str, seeds))
    if not is_planned(sampler, config.batched):
        size = getattr(sampler, "batch_size", None)
        settings["batch_size"] = size if isinstance(size, int) else None
    elif shard_sampler_in(sampler) is not None:
        del settings["sampler.num_replicas"]
    else:
        settings["sampler's length"] = len(sampler.sampler if config.batched else sampler)
    return settings


def _check_same(saved: Mapping[str, Any], ours: State) -> None:
    for field, value in ours.items():
        if saved.get(field) != value:
            raise ValueError(
                f"This state is from a loader whose {field} was {saved.get(field)!r}, but here it "
                f"is {value!r}. Build the loader as it was, or go on from the start of an epoch "
                "with loader.set_epoch(n) instead of loading the state."
            )


def _for_another_rank(state: State) -> State:
    """The position as a mere count, which is all that ranks are sure to have in common."""
    details = state["position"]
    if any(details.get(key) for key in ("sampler", "generators", "draws")):
        warn(
            f"This state is from rank {state['rank']}, whose sampler's state or random draws do "
            "not hold for this rank. Its order will not be what it was. Save a state on each rank."
        )
    return {key: value for key, value in details.items() if key not in _PER_RANK_KEYS}
