"""Whether a state suits a loader, and what it means on other ranks than those that saved it."""

from collections.abc import Mapping
from typing import Any

from seqloader.base.messages import warn
from seqloader.compat.tags import renamed_samplers
from seqloader.loader.config import LoaderConfig
from seqloader.loader.position import (
    MAY_BE_INEXACT,
    State,
    check_fields,
    check_version,
    refuse_inexact,
)
from seqloader.loader.resharded import IS_RESHARDED, goes_by_saved_order
from seqloader.loader.streamed import CHECKPOINTS_KEY, EARLIER_KEY, check_checkpoints
from seqloader.samplers.blocks import describe_blocks
from seqloader.samplers.elastic import IN_BLOCKS, WholeOrder, describe, sharding_of
from seqloader.samplers.inspection import (
    epochs_of,
    is_planned,
    layers_of,
    name_of_sampler,
    settings_of,
    shard_sampler_in,
    sharding_layers,
)
from seqloader.stages.base import stage_settings
from seqloader.stages.mixing import (
    ContinuousMix,
    describe_mixes,
    final_stage,
    mixed_counts,
    shuffling_seeds,
)

# The parts of a position that hold only for the rank that saved them.
_PER_RANK_KEYS = {"sampler", "pending", "has_run_out", "replayed", "last_keys", "digests"}
# These too, unless the ranks share one order, which they must all have drawn alike.
_DRAWN_KEYS = {"generators", "draws", "seeds"}
_SHUFFLE_SEEDS, _MIXED_COUNTS = "list of the dataset's shuffle seeds", "mix of its sources"
_STAGES, _MIX, _SHARDS = "way of making rows", "continuous mix", "list of shards"


def identity_of(config: LoaderConfig) -> State:
    """The settings that every state must agree with."""
    try:
        length = None if config.is_stream else len(config.dataset)
    except (TypeError, NotImplementedError):
        length = None
    seed = None if config.seed is None else int(config.seed)
    identity: State = {"dataset_length": length, "seed": seed}
    if mixes := describe_mixes(config.dataset):  # whose every epoch depends on those before it
        identity[_MIX] = mixes
    return identity


def epoch_settings_of(config: LoaderConfig) -> State:
    """The further settings that a state from the middle of an epoch must agree with."""
    if config.is_stream:
        return {"num_workers": max(1, int(config.num_workers)), "batch_size": config.batch_size}
    sampler = config.index_sampler
    settings = settings_of(sampler)
    if seeds := shuffling_seeds(config.dataset):
        settings[_SHUFFLE_SEEDS] = " ".join(map(str, seeds))
    if shards := describe_blocks(config.dataset):
        settings[_SHARDS] = shards
    if counts := mixed_counts(config.dataset):
        settings[_MIXED_COUNTS] = ", ".join(f"{count} of {size}" for count, size in counts)
    if stages := stage_settings(config.dataset):
        settings[_STAGES] = stages
    if not is_planned(sampler, config.batched):
        size = getattr(sampler, "batch_size", None)
        settings["batch_size"] = size if isinstance(size, int) else None
    elif shard_sampler_in(sampler) is not None:
        del settings["sampler.num_replicas"]
    else:
        settings["sampler's length"] = len(sampler.sampler if config.batched else sampler)
    return settings


def check_whole(state: Mapping[str, Any]) -> None:
    """Refuse what is not a loader's state, or has lost a field."""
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


def fitted(config: LoaderConfig, state: State) -> State:
    """A state's position for this loader, this number of ranks and this rank."""
    _extend(config, state)
    _check_same(state, identity_of(config))
    ranks, rank = config.ranks()
    details: State = (
        _rest_of_epoch(config, state) if "batches" in state["position"] else state["position"]
    )
    if details.get("is_approximate"):
        warn(
            "This state is from a loader with in_order=False, so the rest of its epoch may repeat "
            "or miss the few batches that had overtaken others. seed= keeps them in order."
        )
    layers, epochs = layers_of(config.index_sampler), details["sampler_epochs"]
    are_ranks_same = state.get("ranks", ranks) == ranks
    if not are_ranks_same or len(epochs) != len(layers):  # a framework has changed the sampler
        epoch = next((each for each in epochs if each is not None), state["epoch"])
        details["sampler_epochs"] = [epoch] * len(layers)
    if not are_ranks_same or state["rank"] != rank:
        details = {k: v for k, v in details.items() if k not in (CHECKPOINTS_KEY, EARLIER_KEY)}
    return details if state["rank"] == rank else _for_another_rank(config, state["rank"], details)


def _extend(config: LoaderConfig, state: State) -> None:
    """Fit a state to a continuous mix that has been extended, if what it has read is the same."""
    if _MIX not in state or not isinstance(stage := final_stage(config.dataset), ContinuousMix):
        return
    details, length = state["position"], state["dataset_length"]
    order = WholeOrder(*details["order"]) if "order" in details else None
    is_in_order = order is not None and order.kind == "range" and order.permutation is None
    taken = details["taken"] if is_in_order else length * ("batches" in details)
    for earlier in stage.earlier_descriptions(state["epoch"] * length + taken):
        if state[_MIX] == describe_mixes(config.dataset).replace(stage.description(), earlier):
            state[_MIX] = describe_mixes(config.dataset)
    if len(stage) == length:
        return
    if order is None or not is_in_order or state["epoch"] or taken > min(length, len(stage)):
        raise ValueError(
            f"This state is from a mix of length {length:,}, and here it is {len(stage):,}. The "
            "length can change only within the first epoch of a loader that does not shuffle. "
            f"Keep length={length} and run more epochs, which go on from where it stopped."
        )
    state["dataset_length"], details["order"] = len(stage), [*order._replace(length=len(stage))]
    if "sampler's length" in details["settings"]:
        details["settings"]["sampler's length"] = epoch_settings_of(config).get("sampler's length")


def _rest_of_epoch(config: LoaderConfig, state: State) -> State:
    details: State = state["position"]
    sharding, ranks = sharding_of(config.index_sampler, config.batched), config.ranks()[0]
    if sharding and "order" in details and not config.is_stream:
        # A ShardSampler counts the samples of all ranks, and so needs no help with its own states.
        is_own = shard_sampler_in(config.index_sampler) is not None and _is_from_shard_sampler(
            details
        )
        if goes_by_saved_order(config, details) or (
            details["shards"] != sharding.ranks and not is_own
        ):
            return _resharded(config, details)
    is_same_on_all_ranks = "order" in details and not details["draws"] and sharding
    if IS_RESHARDED not in details and (state.get("ranks", ranks) == ranks or is_same_on_all_ranks):
        _check_settings(config, state)
        return details
    refuse_inexact(
        details,
        f"This state is from {state['ranks']} rank(s), and what they had left of epoch "
        f"{state['epoch']} cannot be shared out among {ranks}. Resume on as many ranks.",
    )
    return {key: details[key] for key in ("sampler_epochs", "datasets_epoch", MAY_BE_INEXACT)}


def _is_from_shard_sampler(details: State) -> bool:
    """Whether it is, and its order is the same on any number of ranks."""
    is_ours = details["settings"]["sampler"] == "ShardSampler" and "samples" in details
    return is_ours and details["order"][0] not in IN_BLOCKS


def _resharded(config: LoaderConfig, details: State) -> State:
    sampler, settings = config.index_sampler, epoch_settings_of(config)
    names = _SHUFFLE_SEEDS, _MIXED_COUNTS, _SHARDS, _STAGES
    _check_same(details["settings"], {name: settings.get(name) for name in names})
    saved, ours = WholeOrder(*details["order"]), describe(sampler, epochs_of(sampler))
    if not saved.can_replace(ours):
        _check_same({"sampler": saved[:2]}, {"sampler": ours[:2]})
    kept = {key: value for key, value in details.items() if key not in ("samples", "last_keys")}
    return kept | {IS_RESHARDED: True}


def _check_settings(config: LoaderConfig, state: State) -> None:
    saved, ours = dict(state["position"]["settings"]), epoch_settings_of(config)
    if state["rank"] != config.ranks()[1]:  # their shares may differ
        ours["sampler's length"] = saved.get("sampler's length")
    if state["version"] == 1:  # which has fewer, and may name another of the sampler's layers
        names = list(map(name_of_sampler, layers_of(config.index_sampler)))
        if renamed_samplers.get(saved.get("sampler"), saved.get("sampler")) in names:
            del saved["sampler"]
        ours = {name: ours.get(name) for name in saved}
    _check_same(saved, dict.fromkeys(saved) | ours)


def _check_same(saved: Mapping[str, Any], ours: State) -> None:
    for field, value in ours.items():
        if saved.get(field) != value:
            raise ValueError(
                f"This state is from a loader whose {field} was {saved.get(field)!r}, but here it "
                f"is {value!r}. Build the loader as it was, or go on from the start of an epoch "
                "with loader.set_epoch(n) instead of loading the state."
            )


def _for_another_rank(config: LoaderConfig, rank: int, details: State) -> State:
    """The position without what only the rank that saved it can use."""
    source = layers_of(config.index_sampler)[-1]
    is_shared = any(layer is not source for layer, _, _ in sharding_layers(config.index_sampler))
    dropped = _PER_RANK_KEYS | (set() if is_shared or IS_RESHARDED in details else _DRAWN_KEYS)
    if any(details.get(key) for key in dropped & {"sampler", "generators", "draws"}):
        refuse_inexact(
            details,
            f"This state is from rank {rank}, whose sampler's state or random draws do not hold "
            "for this rank. Save a state on each rank.",
        )
    return {key: value for key, value in details.items() if key not in dropped}
