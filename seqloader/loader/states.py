"""A loader's `state_dict`: what goes into one, and whether one suits a loader."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from seqloader.compat import torch_internals
from seqloader.loader.recipes import keeps_its_datasets, rank_of
from seqloader.reports import warn
from seqloader.resuming import draws
from seqloader.resuming.courses import State, shard_in
from seqloader.resuming.pulled import stateful_layer
from seqloader.resuming.samplers import epochs_of, generators_of, settings_of
from seqloader.resuming.streams import StreamCourse
from seqloader.resuming.versions import VERSION, check_version
from seqloader.samplers.stock import is_planned
from seqloader.stages.reshuffling import shuffling_seeds

if TYPE_CHECKING:
    from seqloader.loader.dataloader import DataLoader

# The parts of a position that hold only for the rank that saved them.
_RANKS_OWN = {"sampler", "pending", "has_run_out", "bookmarks", "generators", "draws", "seeds"}


def current_epoch(loader: "DataLoader[Any]") -> int:
    course = loader._runtime.course_under_way
    return loader._timeline.upcoming_epoch(loader) if course is None else course.start.epoch


def save(loader: "DataLoader[Any]") -> State:
    timeline, course = loader._timeline, loader._runtime.course_under_way
    if timeline.loaded is not None:
        return copy.deepcopy(timeline.loaded)
    if course is None:
        position = _between_epochs(loader)
    else:
        position = {**course.position(), "sampler_epochs": list(timeline.epochs_at_start)}
        course.settings = course.settings or _settings(loader)
        position["settings"] = dict(course.settings)
        if not loader.in_order and loader.num_workers and timeline.seed is None:
            position["is_approximate"] = True
    position["datasets_epoch"] = timeline.datasets_epoch
    identity = {"version": VERSION, **_identity(loader), "rank": rank_of(loader)}
    return {**identity, "epoch": current_epoch(loader), "position": position}


def load(loader: "DataLoader[Any]", given: Mapping[str, Any]) -> None:
    check_version(given, "DataLoader", ("epoch", "position", "rank"))
    state = copy.deepcopy({key: value for key, value in given.items() if not key.startswith("_")})
    position = state["position"]
    _check_same(state, _identity(loader))
    if "batches" in position:
        saved = position["settings"]
        _check_same(saved, dict.fromkeys(saved) | _settings(loader))
    if position.get("is_approximate"):
        warn(
            "This state is from a loader with in_order=False, so the rest of its epoch may repeat "
            "or miss the few batches that had overtaken others. seed= keeps them in order."
        )
    if state["rank"] != rank_of(loader):
        state.update(rank=rank_of(loader), position=_for_another_rank(state))
    timeline = loader._timeline
    timeline.loaded, timeline.next_epoch = state, state["epoch"]
    timeline.tell_datasets(loader, position["datasets_epoch"])
    is_seeded = timeline.seed is not None
    epochs = position["sampler_epochs"]
    timeline.tell_samplers(loader, [state["epoch"]] * len(epochs) if is_seeded else epochs)


def _between_epochs(loader: "DataLoader[Any]") -> State:
    """What carries over from one epoch to the next."""
    sampler, latest = torch_internals.index_sampler(loader), loader._runtime.course
    position: State = {"sampler_epochs": epochs_of(sampler)}
    if generators := generators_of(sampler):
        position["generators"] = draws.capture(generators)
    if (stateful := stateful_layer(sampler)) is not None:
        position["sampler"] = copy.deepcopy(stateful.state_dict())
    if isinstance(latest, StreamCourse) and latest.has_ended and keeps_its_datasets(loader):
        position["bookmarks"] = latest.final_bookmarks()
    return position


def _identity(loader: "DataLoader[Any]") -> State:
    """What every state must agree with."""
    try:
        length = None if isinstance(loader.dataset, IterableDataset) else len(loader.dataset)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        length = None
    return {"dataset_length": length, "seed": loader._timeline.seed}


def _settings(loader: "DataLoader[Any]") -> State:
    """What a state from the middle of an epoch must agree with too."""
    sampler: Any = torch_internals.index_sampler(loader)
    is_batched = loader.batch_sampler is not None
    if isinstance(loader.dataset, IterableDataset):
        return {"num_workers": max(1, loader.num_workers), "batch_size": loader.batch_size}
    settings = settings_of(sampler)
    if seeds := shuffling_seeds(loader.dataset):
        settings["list of the dataset's shuffle seeds"] = " ".join(map(str, seeds))
    if not is_planned(sampler, is_batched):
        size = getattr(sampler, "batch_size", None)
        settings["batch_size"] = size if isinstance(size, int) else None
    elif shard_in(sampler) is not None:
        del settings["sampler.num_replicas"]
    else:
        settings["sampler's length"] = len(sampler.sampler if is_batched else sampler)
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
    position = state["position"]
    if any(position.get(key) for key in ("sampler", "generators", "draws")):
        warn(
            f"This state is from rank {state['rank']}, whose sampler's state or random draws do "
            "not hold for this rank. Its order will not be what it was. Save a state on each rank."
        )
    return {key: value for key, value in position.items() if key not in {*_RANKS_OWN, "last_keys"}}
