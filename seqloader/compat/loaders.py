"""Upgrading the pickles of loaders and wrappers that earlier releases made.

Those held our private objects, whose classes are gone. They load as records, from which the plain
data of today's pickles is made.
"""

from typing import Any

from seqloader.compat.pickles import Record

State = dict[str, Any]


class AutoWorkers(int):
    """The `num_workers` of a loader that chose for itself."""


class DrawnSeed(int):
    """A seed that such a loader drew."""


def upgraded_loader(state: State) -> State:
    """A loader's pickled attributes, as today's loader pickles them."""
    if "_timeline" in state:  # bd31887
        old: State = dict(vars(state["_timeline"]))
        loaded = old["loaded"]
        upcoming = old["next_epoch"], loaded["position"].get("batches", 0) if loaded else 0, loaded
        clock = {"upcoming": upcoming, "is_loaded": True}
        old, state = old | {"_was_resumed": old["was_resumed"]}, state | {"vectorize": True}
        state.pop("_runtime", None)
    elif isinstance(state.get("_seqloader"), Record):
        old = dict(vars(state["_seqloader"].arguments[0]))
        clock = _clock_of(old["tracker"])
    else:
        return state
    chosen = {"num_workers": state.get("num_workers"), "seed": old["seed"]}
    automatic = frozenset(
        name for name, value in chosen.items() if isinstance(value, AutoWorkers | DrawnSeed)
    )
    upgraded = _without_records(state) | {name: int(chosen[name] or 0) for name in automatic}
    upgraded["_seqloader"] = {
        "seed": None if old["seed"] is None else int(old["seed"]),
        "automatic": automatic,
        "cluster": None,
        "is_sole_reader": old.get("is_sole_reader", False),
        "clock": {
            **clock,
            "is_chosen": old.get("_is_chosen", False),
            "was_resumed": old["_was_resumed"],
            "datasets_epoch": old["datasets_epoch"],
            "datasets_told": old.get("_datasets_given", ()),
            "datasets_seen": old.get("_datasets_seen", ()),
            "samplers_seen": old["_last_seen"],
        },
    }
    return upgraded | ({"automatic": automatic} if automatic else {})


def upgraded_wrapper(state: State) -> State:
    """The same for a `BatchLimit` or a `DevicePrefetch`."""
    if "_seqloader" in state:
        return state
    kept, source = _without_records(state), state["_source"]
    kept.pop("_delivered", None)  # bd31887
    saved: State = {
        "replayed": None if source is state["loader"] else _clock_in(dict(vars(source)))
    }
    if "_kept" in state:
        saved |= {
            "clock": _clock_in(state),
            "repeated": (state["_kept"], state["_origin"]),
            "is_cut_off": state["_is_cut_off"],
            "is_told": state["_is_told"],
            "next_pass": state.get("_next_pass", 0),
            "per_step": state.get("_per_step", 1),
        }
    return kept | {"_seqloader": saved}


def _clock_in(attributes: State) -> State:
    if "_tracker" in attributes:
        return _clock_of(attributes["_tracker"])
    place = attributes["_place"]  # bd31887
    upcoming = (place.epoch + 1,) if place.has_begun else (place.epoch, place.position)
    return {"upcoming": upcoming, "is_loaded": not place.has_begun}


def _clock_of(tracker: Any) -> State:
    is_loaded = vars(tracker).get("_is_loaded", False)
    return {"upcoming": tracker.upcoming, "is_loaded": is_loaded}


def _without_records(state: State) -> State:
    return {name: value for name, value in state.items() if not isinstance(value, Record)}
