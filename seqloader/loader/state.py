"""A loader's `state_dict`: making one from a position, and making one the next position.

A state holds the position, and enough of the loader's settings to tell whether it means the same
in the loader that loads it. It is fitted to that loader's ranks, or else refused.
"""

import copy
import math
import pickle
from collections.abc import Mapping
from functools import partial
from typing import Any

from seqloader.base.messages import warn
from seqloader.compat.states import EARLIER_MIX, EARLIER_ORDER, upgraded_state
from seqloader.loader.clock import LoaderClock, waits_to_be_set
from seqloader.loader.config import LoaderConfig
from seqloader.loader.course import COURSE, Course, Leg, kept_before
from seqloader.loader.mix_edits import DESCRIPTION, EDITS, fit_to_mix, record_of
from seqloader.loader.position import (
    MAY_BE_INEXACT,
    STATE_VERSION,
    Position,
    State,
    check_fields,
    check_version,
    is_resumed_by_framework,
    length_of,
    refuse_inexact,
)
from seqloader.loader.saved_order import (
    BY_SAVED_ORDER,
    course_from,
    course_of,
    first_leg,
    goes_by_saved_order,
)
from seqloader.loader.streamed import CHECKPOINTS_KEY, EARLIER_KEY, StreamKeys, check_checkpoints
from seqloader.loader.survey import Survey
from seqloader.samplers.blocks import describe_blocks, fetched_sources
from seqloader.samplers.by_length import TokenBatchSampler
from seqloader.samplers.elastic import IN_BLOCKS, WholeOrder, describe, sharing_of
from seqloader.samplers.layers import name_of_sampler
from seqloader.stages.base import stage_settings
from seqloader.stages.mixing import describe_mixes, has_endless_runs, mixed_counts, shuffling_seeds

# The parts of a position that hold only for the rank that saved them.
_PER_RANK_KEYS = {"sampler", "pending", "has_run_out", "replayed", "last_keys", "digests"}
# These too, unless the ranks share one order, which they must all have drawn alike.
_DRAWN_KEYS = {"generators", "draws", "seeds"}
_SHUFFLE_SEEDS, _MIXED_COUNTS = "list of the dataset's shuffle seeds", "mix of its sources"
_STAGES, _SHARDS = "way of making rows", "list of shards"
_OF_THE_DATASET = _SHUFFLE_SEEDS, _MIXED_COUNTS, _SHARDS, _STAGES  # among the settings


def state_at(survey: Survey, clock: LoaderClock, position: Position) -> State:
    """The state at a position of an epoch that has begun, or at the upcoming one."""
    if isinstance(position.checkpoint, dict):  # it has only been loaded
        return copy.deepcopy(position.checkpoint)
    if position.checkpoint is None:
        epoch = clock.next_epoch(survey)
        details = _between_epochs(survey, clock, epoch)
        course = course_from(survey, clock.course, epoch, sampler_epochs_at(survey, epoch), {})
    else:
        epoch, details = position.epoch, _within_epoch(survey, position)
        course = position.checkpoint[0].description[-1]
    details["datasets_epoch"] = clock.datasets_epoch
    if course.legs:
        details[COURSE] = course.saved()
    if clock.has_earlier_mix:
        details[EARLIER_MIX] = True
    if clock.mix_edits:
        details[EDITS] = copy.deepcopy(clock.mix_edits)
    identity = _identity_of(survey.config) | record_of(survey.config.dataset)
    return {"version": STATE_VERSION, **identity, "epoch": epoch, **_placed(survey, details)}


def fitted(survey: Survey, given: Mapping[str, Any]) -> State:
    """A copy of a state, for this loader, this number of ranks and this rank."""
    check_version(given, "DataLoader", ("epoch", "position", "rank", "dataset_length", "seed"))
    state = copy.deepcopy({key: value for key, value in given.items() if not key.startswith("_")})
    check_fields(state["position"], "DataLoader", ("sampler_epochs", "datasets_epoch"))
    names = [name_of_sampler(each) for each in survey.sampling.samplers]
    state = upgraded_state(state, survey.ranks()[0], partial(_epoch_settings, survey), names)
    check_fields(state, "DataLoader", ("fields", "ranks"))
    check_fields(state["position"], "DataLoader", state["fields"].split())
    check_checkpoints(state["position"])
    _check_can_skip(survey, state)
    state["position"].pop(MAY_BE_INEXACT, None)
    if is_resumed_by_framework.get():
        state["position"][MAY_BE_INEXACT] = True
    details, dataset = state["position"], survey.config.dataset
    is_earlier = details.pop(EARLIER_ORDER, False) and bool(fetched_sources(dataset))
    if is_earlier and "batches" in details:
        details[EARLIER_ORDER] = True
    has_earlier_mix = EARLIER_MIX in details or (is_earlier and has_endless_runs(dataset))
    edits, report = _fit_to_mix(survey, state)
    details = _fitted_position(survey, state) | ({EARLIER_MIX: True} if has_earlier_mix else {})
    if edits:
        details[EDITS] = edits
    if report:
        warn(report)
    return state | _placed(survey, details)


def sampler_epochs_at(survey: Survey, epoch: int) -> list[int | None]:
    """What the samplers show once they have all been set to that epoch."""
    return [None if own is None else epoch for own in survey.sampling.epochs()]


def count_batches_left(survey: Survey, clock: LoaderClock, length: int) -> int:
    """How many of an epoch's `length` batches come after the upcoming position."""
    position, course = clock.upcoming, clock.course
    details = position.checkpoint["position"] if position.checkpoint else {}
    sharing, epoch = sharing_of(survey.sampling), position.epoch
    holes = course.holes(epoch)
    usual = holes and Leg.of(survey.sampling, epoch, sampler_epochs_at(survey, epoch))
    if sharing and usual:
        leg = first_leg(survey, course, usual, details)
        return leg.steps_left(kept_before(holes, leg.order.length), sharing.rank)
    if (
        sharing
        and "order" in details
        and details.keys() & {"samples", BY_SAVED_ORDER, EARLIER_ORDER}
    ):
        return sharing.steps_left(WholeOrder(*details["order"]), details["taken"])
    return max(0, length - position.batches)


def _check_can_skip(survey: Survey, state: State) -> None:
    config, skips = survey.config, Course.of(state).skips
    if not (ahead := [skip for skip in skips if skip.epoch >= state["epoch"]]):
        return
    if config.is_stream or config.is_sole_reader or not sharing_of(survey.sampling):
        raise ValueError(
            f"This state skips steps of epoch {ahead[0].epoch}, and this loader cannot tell which "
            "samples those have. Give it the sampler of the run that saved the state, and leave "
            "out Accelerate's dispatch_batches."
        )


def _placed(survey: Survey, details: State) -> State:
    """A position with the rank that it is for, and its fields, so that a missing one shows."""
    ranks, rank = survey.ranks()
    fields = " ".join(key for key in details if key != MAY_BE_INEXACT)
    return {"rank": rank, "ranks": ranks, "position": details, "fields": fields}


def _within_epoch(survey: Survey, position: Position) -> State:
    (keys, checkpoint), config = position.checkpoint, survey.config
    details = keys.details(position.batches, checkpoint)  # which may make the first draws
    state = {"batches": position.batches, "draws": keys.draws.record, **details}
    state["sampler_epochs"] = list(keys.start.sampler_epochs)
    state["dataset_epochs"] = list(keys.start.dataset_epochs)
    if EARLIER_ORDER in keys.start.saved:
        state[EARLIER_ORDER] = True
    if keys.description is None:
        sharing = sharing_of(survey.sampling)
        order = sharing and describe(survey.sampling, keys.start.sampler_epochs)
        keys.description = _epoch_settings(survey), sharing, order, course_of(keys)
    settings, sharing, order, _ = keys.description
    state["settings"] = dict(settings)
    if sharing and BY_SAVED_ORDER not in state:
        samples = state.get("samples", position.batches * sharing.batch_size)
        taken = samples if survey.sampling.counts_all_ranks() else samples * sharing.ranks
        state.update(order=list(order), shards=sharing.ranks, taken=taken)
    if not config.in_order and config.num_workers and config.seed is None:
        state["is_approximate"] = True
    return state


def _between_epochs(survey: Survey, clock: LoaderClock, epoch: int) -> State:
    """What carries over from one epoch to the next."""
    config, details, latest = survey.config, clock.carried_over(survey.sampling), clock.latest
    if "sampler" in details:
        details["sampler"] = pickle.loads(details["sampler"])
    # Left at the last epoch, a sampler would not show that Fabric has set it to 0 again.
    pairs = zip(survey.sampling.samplers, details["sampler_epochs"], strict=True)
    details["sampler_epochs"] = [
        epoch if waits_to_be_set(sampler) and own == epoch - 1 else own for sampler, own in pairs
    ]
    details["dataset_epochs"] = clock.dataset_epochs(survey, epoch)
    if isinstance(latest, StreamKeys) and config.keeps_its_datasets:
        details[CHECKPOINTS_KEY] = latest.final_checkpoints()
    if latest and config.persistent_workers and config.generator and config.seed is None:
        details["seeds"] = [latest.worker_seeds[0], None]  # which the next epoch does not draw
    return details


def _identity_of(config: LoaderConfig) -> State:
    """The settings that every state must agree with."""
    length = None if config.is_stream else length_of(config.dataset)
    seed = None if config.seed is None else int(config.seed)
    identity: State = {"dataset_length": length, "seed": seed}
    if mixes := describe_mixes(config.dataset):  # whose every epoch depends on those before it
        identity[DESCRIPTION] = mixes
    return identity


def _epoch_settings(survey: Survey) -> State:
    """The further settings that a state from the middle of an epoch must agree with."""
    config, sampling = survey.config, survey.sampling
    if config.is_stream:
        return {"num_workers": max(1, config.num_workers), "batch_size": config.batch_size}
    settings: State = sampling.settings()
    if seeds := shuffling_seeds(config.dataset):
        settings[_SHUFFLE_SEEDS] = " ".join(map(str, seeds))
    if shards := describe_blocks(config.dataset):
        settings[_SHARDS] = shards
    if counts := mixed_counts(config.dataset):
        settings[_MIXED_COUNTS] = ", ".join(f"{count} of {size}" for count, size in counts)
    if stages := stage_settings(config.dataset):
        settings[_STAGES] = stages
    if not sampling.is_planned():
        size = getattr(sampling.outer, "batch_size", None)
        settings["batch_size"] = size if isinstance(size, int) else None
    elif sampling.counts_all_ranks():
        del settings["sampler.num_replicas"]
    else:
        settings["sampler's length"] = len(sampling.single)
    return settings


def _fitted_position(survey: Survey, state: State) -> State:
    """A state's position for this loader, this number of ranks and this rank."""
    _check_same(state, _identity_of(survey.config))
    ranks, rank = survey.ranks()
    details: State = (
        _rest_of_epoch(survey, state) if "batches" in state["position"] else state["position"]
    )
    if details.get("is_approximate"):
        warn(
            "This state is from a loader with in_order=False, so the rest of its epoch may repeat "
            "or miss the few batches that had overtaken others. seed= keeps them in order."
        )
    layers, epochs = survey.sampling.layers, details["sampler_epochs"]
    are_ranks_same = state["ranks"] == ranks
    if not are_ranks_same or len(epochs) != len(layers):  # a framework has changed the sampler
        epoch = next((each for each in epochs if each is not None), state["epoch"])
        details["sampler_epochs"] = [epoch] * len(layers)
    if not are_ranks_same or state["rank"] != rank:
        details = {k: v for k, v in details.items() if k not in (CHECKPOINTS_KEY, EARLIER_KEY)}
    return details if state["rank"] == rank else _for_another_rank(survey, state["rank"], details)


def _fit_to_mix(survey: Survey, state: State) -> tuple[list[Any] | None, str]:
    """`fit_to_mix`, which has checked each source, and so the settings that follow from them."""
    before = state.get(DESCRIPTION), state["dataset_length"]
    fit = fit_to_mix(survey, state)
    skips = [each for each in Course.of(state).skips if each.epoch >= state["epoch"]]
    cuts = [cut for each in skips for cut in (each.start, each.stop) if cut < each.order.length]
    if cuts or "taken" in state["position"]:
        survey.check_runs(math.gcd(state["position"].get("taken", 0), *cuts))
    if (
        before != (state.get(DESCRIPTION), state["dataset_length"])
        and "settings" in state["position"]
    ):
        saved, ours = state["position"]["settings"], _epoch_settings(survey)
        for name in _OF_THE_DATASET:
            saved[name] = ours.get(name)
        if "sampler's length" in saved and before[1] != state["dataset_length"]:
            saved["sampler's length"] = ours.get("sampler's length")
    return fit


def _rest_of_epoch(survey: Survey, state: State) -> State:
    details: State = state["position"]
    sharing, ranks = sharing_of(survey.sampling), survey.ranks()[0]
    if sharing and "order" in details and not survey.config.is_stream:
        # A ShardSampler counts the samples of all ranks, and so needs no help with its own states.
        is_own = survey.sampling.counts_all_ranks() and _is_from_shard_sampler(details)
        are_shares_same = details.get("shards") == sharing.ranks
        if goes_by_saved_order(survey.sampling, details) or not (are_shares_same or is_own):
            return _by_saved_order(survey, details)
    is_same_on_all_ranks = "order" in details and not details["draws"] and sharing
    if BY_SAVED_ORDER not in details and (state["ranks"] == ranks or is_same_on_all_ranks):
        _check_settings(survey, state)
        return details
    refuse_inexact(
        details,
        f"This state is from {state['ranks']} rank(s), and what they had left of epoch "
        f"{state['epoch']} cannot be shared out among {ranks}. Resume on as many ranks.",
    )
    kept = "sampler_epochs", "datasets_epoch", COURSE, MAY_BE_INEXACT
    return {key: details[key] for key in kept if key in details}


def _is_from_shard_sampler(details: State) -> bool:
    """Whether it is, and its order is the same on any number of ranks."""
    is_ours = details["settings"]["sampler"] == "ShardSampler" and "samples" in details
    return is_ours and details["order"][0] not in IN_BLOCKS


def _by_saved_order(survey: Survey, details: State) -> State:
    sampling, settings = survey.sampling, _epoch_settings(survey)
    _check_same(details["settings"], {name: settings.get(name) for name in _OF_THE_DATASET})
    saved, ours = WholeOrder(*details["order"]), describe(sampling, sampling.epochs())
    if isinstance(sampling.source, TokenBatchSampler):  # its kind tells, and its pools may differ
        ours = ours._replace(length=saved.length)
    if not saved.can_replace(ours):
        _check_same({"sampler": saved[:2]}, {"sampler": ours[:2]})
    kept = {key: value for key, value in details.items() if key not in ("samples", "last_keys")}
    return kept | {BY_SAVED_ORDER: True}


def _check_settings(survey: Survey, state: State) -> None:
    saved, ours = dict(state["position"]["settings"]), _epoch_settings(survey)
    if state["rank"] != survey.ranks()[1]:  # their shares may differ
        ours["sampler's length"] = saved.get("sampler's length")
    _check_same(saved, dict.fromkeys(saved) | ours)


def _check_same(saved: Mapping[str, Any], ours: State) -> None:
    for field, value in ours.items():
        if saved.get(field) != value:
            raise ValueError(
                f"This state is from a loader whose {field} was {saved.get(field)!r}, but here it "
                f"is {value!r}. Build the loader as it was, or go on from the start of an epoch "
                "with loader.set_epoch(n) instead of loading the state."
            )


def _for_another_rank(survey: Survey, rank: int, details: State) -> State:
    """The position without what only the rank that saved it can use."""
    is_shared = any(layer.share for layer in survey.sampling.layers[:-1])
    dropped = _PER_RANK_KEYS | (set() if is_shared or BY_SAVED_ORDER in details else _DRAWN_KEYS)
    if any(details.get(key) for key in dropped & {"sampler", "generators", "draws"}):
        refuse_inexact(
            details,
            f"This state is from rank {rank}, whose sampler's state or random draws do not hold "
            "for this rank. Save a state on each rank.",
        )
    return {key: value for key, value in details.items() if key not in dropped}
