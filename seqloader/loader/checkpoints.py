"""A loader's `state_dict`: making one from a position, and loading one if it suits the loader."""

import copy
import pickle
from collections.abc import Mapping
from typing import Any

from seqloader.compat.tags import renamed_samplers
from seqloader.loader.chain import datasets_with_epochs
from seqloader.loader.config import LoaderConfig
from seqloader.loader.epochs import LoaderEpochs, waits_to_be_set
from seqloader.loader.position import STATE_VERSION, Position, State, check_fields, check_version
from seqloader.loader.resharded import IS_RESHARDED
from seqloader.loader.streamed import CHECKPOINTS_KEY, StreamProgress, check_checkpoints
from seqloader.reports import warn
from seqloader.samplers.elastic import WholeOrder, describe, sharding_of
from seqloader.samplers.inspection import (
    epoch_shown_by,
    epochs_of,
    is_planned,
    layers_of,
    name_of_sampler,
    settings_of,
    shard_sampler_in,
    sharding_layers,
)
from seqloader.stages.reshuffling import mixed_counts, shuffling_seeds

# The parts of a position that hold only for the rank that saved them.
_PER_RANK_KEYS = {"sampler", "pending", "has_run_out", "replayed", "last_keys", "digests"}
_PER_RANK_KEYS |= {CHECKPOINTS_KEY}
# These too, unless the ranks share one order, which they must all have drawn alike.
_DRAWN_KEYS = {"generators", "draws", "seeds"}
_SHUFFLE_SEEDS, _MIXED_COUNTS = "list of the dataset's shuffle seeds", "mix of its sources"


def save(config: LoaderConfig, epochs: LoaderEpochs, position: Position) -> State:
    """The state at a position of an epoch that has begun, or at the upcoming one."""
    if isinstance(position.checkpoint, dict):  # it has only been loaded
        state = copy.deepcopy(position.checkpoint)
    else:
        epoch = position.epoch if position.checkpoint else epochs.upcoming(config)
        details = (
            _within_epoch(config, position)
            if position.checkpoint
            else _between_epochs(config, epochs, epoch)
        )
        ranks, rank = config.ranks()
        state = {"version": STATE_VERSION, **_identity(config), "rank": rank, "ranks": ranks}
        state.update(epoch=epoch, position={**details, "datasets_epoch": epochs.datasets_epoch})
    return {**state, "fields": " ".join(state["position"])} if state["version"] > 1 else state


def load(config: LoaderConfig, epochs: LoaderEpochs, given: Mapping[str, Any]) -> None:
    """Make a state the upcoming position."""
    _check_whole(given)
    state = copy.deepcopy({key: value for key, value in given.items() if not key.startswith("_")})
    _check_same(state, _identity(config))
    state["position"] = details = _fitted(config, state)
    ranks, state["rank"] = config.ranks()
    if "ranks" in state:
        state["ranks"] = ranks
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
    """How many of an epoch's `length` batches come after a position that has been loaded."""
    details = position.checkpoint["position"] if position.checkpoint else {}
    sharding = sharding_of(config.index_sampler, config.batched)
    if sharding and "order" in details and ("samples" in details or IS_RESHARDED in details):
        return sharding.steps_left(WholeOrder(*details["order"]), details["taken"])
    return max(0, length - position.batches)


def _within_epoch(config: LoaderConfig, position: Position) -> State:
    progress, checkpoint = position.checkpoint
    details = progress.details(position.batches, checkpoint)  # which may make the first draws
    state = {"batches": position.batches, "draws": progress.rng.record, **details}
    state["sampler_epochs"] = list(progress.start.sampler_epochs)
    state["dataset_epochs"] = list(progress.start.dataset_epochs)
    if progress.settings is None:
        progress.settings = _settings(config), _whole_order(config, progress.start.sampler_epochs)
    settings, order = progress.settings
    state["settings"] = dict(settings)
    if order and IS_RESHARDED not in state:
        state.update(order=list(order), taken=_taken(config, state))
    if not config.in_order and config.num_workers and config.seed is None:
        state["is_approximate"] = True
    return state


def _between_epochs(config: LoaderConfig, epochs: LoaderEpochs, epoch: int) -> State:
    """What carries over from one epoch to the next."""
    details, latest = epochs.carried_over(config), epochs.latest
    if "sampler" in details:
        details["sampler"] = pickle.loads(details["sampler"])
    # Left at the last epoch, a sampler would not show that Fabric has set it to 0 again.
    details["sampler_epochs"] = [
        epoch if waits_to_be_set(layer) and own == epoch - 1 else own
        for layer, own in zip(
            layers_of(config.index_sampler), details["sampler_epochs"], strict=True
        )
    ]
    details["dataset_epochs"] = epochs.dataset_epochs(config.dataset, epoch)
    if isinstance(latest, StreamProgress) and config.keeps_its_datasets:
        details[CHECKPOINTS_KEY] = latest.final_checkpoints()
    if latest and config.persistent_workers and config.generator and config.seed is None:
        details["seeds"] = [latest.worker_seeds[0], None]  # which the next epoch does not draw
    return details


def _whole_order(config: LoaderConfig, sampler_epochs: list[int | None]) -> WholeOrder | None:
    is_known = not config.is_stream and sharding_of(config.index_sampler, config.batched)
    return describe(config.index_sampler, sampler_epochs) if is_known else None


def _taken(config: LoaderConfig, details: State) -> int:
    """How much of the whole order all ranks together have had."""
    sharding = sharding_of(config.index_sampler, config.batched)
    assert sharding is not None
    samples: int = details.get("samples", details["batches"] * sharding.batch_size)
    return samples if shard_sampler_in(config.index_sampler) else samples * sharding.ranks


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
        settings[_SHUFFLE_SEEDS] = " ".join(map(str, seeds))
    if counts := mixed_counts(config.dataset):
        settings[_MIXED_COUNTS] = ", ".join(f"{count} of {size}" for count, size in counts)
    if not is_planned(sampler, config.batched):
        size = getattr(sampler, "batch_size", None)
        settings["batch_size"] = size if isinstance(size, int) else None
    elif shard_sampler_in(sampler) is not None:
        del settings["sampler.num_replicas"]
    else:
        settings["sampler's length"] = len(sampler.sampler if config.batched else sampler)
    return settings


def _check_whole(state: Mapping[str, Any]) -> None:
    check_version(state, "DataLoader", ("epoch", "position", "rank", "dataset_length", "seed"))
    details = state["position"]
    check_fields(details, "DataLoader", ("sampler_epochs", "datasets_epoch"))
    if state["version"] > 1:
        check_fields(state, "DataLoader", ("fields", "ranks"))
        check_fields(details, "DataLoader", state["fields"].split())
    elif not details.keys().isdisjoint(("batches", "settings")):  # version 1 lists no fields
        check_fields(details, "DataLoader", ("batches", "settings", "draws"))
        if "pending" in details or "sampler" in details:
            check_fields(details, "DataLoader", ("sampler", "pending", "has_run_out"))
        elif details.keys().isdisjoint(("last_keys", "seeds")):
            check_fields(details, "DataLoader", ["samples"])
    check_checkpoints(details)


def _check_same(saved: Mapping[str, Any], ours: State) -> None:
    for field, value in ours.items():
        if saved.get(field) != value:
            raise ValueError(
                f"This state is from a loader whose {field} was {saved.get(field)!r}, but here it "
                f"is {value!r}. Build the loader as it was, or go on from the start of an epoch "
                "with loader.set_epoch(n) instead of loading the state."
            )


def _fitted(config: LoaderConfig, state: State) -> State:
    """The state's position for this loader, this number of ranks and this rank."""
    details, sampler = state["position"], config.index_sampler
    ranks, rank = config.ranks()
    are_ranks_same = state.get("ranks", ranks) == ranks
    if "batches" in details:
        if _must_reshard(config, state):
            details = _resharded(config, details)
        elif are_ranks_same or ("order" in details and not details["draws"]):
            _check_settings(config, state)
        else:
            warn(
                f"This state is from {state['ranks']} ranks, and what each of them had read cannot "
                f"be shared out among {ranks}. Epoch {state['epoch']} starts again, so some of its "
                "samples come twice. Resume on as many ranks, or from the end of an epoch."
            )
            details = {key: details[key] for key in ("sampler_epochs", "datasets_epoch")}
    if details.get("is_approximate"):
        warn(
            "This state is from a loader with in_order=False, so the rest of its epoch may repeat "
            "or miss the few batches that had overtaken others. seed= keeps them in order."
        )
    if (
        IS_RESHARDED in details
        or not are_ranks_same
        or len(details["sampler_epochs"]) != len(layers_of(sampler))
    ):
        # A framework may have wrapped or replaced the sampler.
        epoch = next(
            (each for each in details["sampler_epochs"] if each is not None), state["epoch"]
        )
        details["sampler_epochs"] = [epoch] * len(layers_of(sampler))
    if state["rank"] != rank or not are_ranks_same:
        details = _for_another_rank(config, state["rank"], details)
    return details


def _must_reshard(config: LoaderConfig, state: State) -> bool:
    """Whether the rest of the epoch has to be shared out anew, and can be."""
    details, sampler = state["position"], config.index_sampler
    ours = _whole_order(config, epochs_of(sampler))
    if ours is None or "order" not in details:
        return False
    if IS_RESHARDED in details:
        return True
    # A ShardSampler counts the samples of all ranks, and so needs no help with its own states.
    is_shard_samplers = (
        shard_sampler_in(sampler) and "sampler.num_processes" not in details["settings"]
    )
    if is_shard_samplers and details["settings"]["sampler"] == "ShardSampler":
        return False
    saved, here = details["settings"], _settings(config)
    names = ("sampler.num_replicas", "sampler.num_processes")
    return state["ranks"] != config.ranks()[0] and (
        saved["sampler"] != here["sampler"] or any(saved.get(n) != here.get(n) for n in names)
    )


def _resharded(config: LoaderConfig, details: State) -> State:
    order, ours = (
        WholeOrder(*details["order"]),
        _whole_order(config, epochs_of(config.index_sampler)),
    )
    saved, here = details["settings"], _settings(config)
    _check_same(saved, {name: here.get(name) for name in (_SHUFFLE_SEEDS, _MIXED_COUNTS)})
    assert ours is not None
    if not order.can_replace(ours):
        _check_same({"sampler": order[:2]}, {"sampler": ours[:2]})
    kept = {key: value for key, value in details.items() if key not in ("samples", "last_keys")}
    return kept | {IS_RESHARDED: True}


def _check_settings(config: LoaderConfig, state: State) -> None:
    saved, ours = state["position"]["settings"], _settings(config)
    if IS_RESHARDED in state["position"]:  # and this loader's order is none that we know
        _check_same(saved, {"sampler": f"{ours['sampler']}, which cannot share an epoch out"})
    if state["rank"] != config.ranks()[1]:  # their shares may differ
        ours["sampler's length"] = saved.get("sampler's length")
    if state["version"] > 1:
        return _check_same(saved, dict.fromkeys(saved) | ours)
    names = list(map(name_of_sampler, layers_of(config.index_sampler)))
    if saved.get("sampler") in names or renamed_samplers.get(saved.get("sampler")) in names:
        del saved["sampler"]
    return _check_same(saved, {name: ours.get(name) for name in saved})


def _for_another_rank(config: LoaderConfig, rank: int, details: State) -> State:
    """The position without what only the rank that saved it can use."""
    shares_an_order = "order" in details or any(
        not waits_to_be_set(layer) or layer is not layers_of(config.index_sampler)[-1]
        for layer, _, _ in sharding_layers(config.index_sampler)
    )
    shares_an_order &= bool(sharding_layers(config.index_sampler)) or IS_RESHARDED in details
    dropped = _PER_RANK_KEYS | (set() if shares_an_order else _DRAWN_KEYS)
    if rank == config.ranks()[1]:
        dropped = {CHECKPOINTS_KEY} if config.is_stream else set()
    if any(details.get(key) for key in dropped & {"sampler", "generators", "draws"}):
        warn(
            f"This state is from rank {rank}, whose sampler's state or random draws do "
            "not hold for this rank. Its order will not be what it was. Save a state on each rank."
        )
    return {key: value for key, value in details.items() if key not in dropped}
