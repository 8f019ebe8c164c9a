"""Upgrading the states of earlier releases. Version 1 is that of bd31887, and 2 of 3346460."""

import ast
import re
from collections.abc import Callable, Mapping
from typing import Any

State = dict[str, Any]

# Keys of a position. Up to version 2, the length samplers, Accelerate's sampler and any shuffle of
# batches or windows took no notice of the blocks of shards. An epoch that began so has to end so.
EARLIER_ORDER = "has_earlier_order"
EARLIER_MIX = "has_earlier_mix"  # a continuous mix has no end, and so keeps that order for good

_RENAMED_SAMPLERS = {"Shuffler": "shuffle=True", "InOrder": "shuffle=False"}


def upgraded_state(
    state: State, ranks: int, settings: Callable[[], State], sampler_names: list[str]
) -> State:
    """A loader's state in today's version.

    What version 1 did not record is taken to be as in the loader that loads it: the number of
    ranks, and some of the `settings`. It may also name any layer of the sampler.
    """
    if state["version"] == 1:
        state = _from_version_1(state, ranks, settings, sampler_names)
    return from_version_2(state)


def from_version_2(state: State) -> State:
    if state["version"] != 2:
        return state
    return state | {"version": 3, "position": state["position"] | {EARLIER_ORDER: True}}


def _from_version_1(
    state: State, ranks: int, settings: Callable[[], State], sampler_names: list[str]
) -> State:
    details, fields = state["position"], []
    if not details.keys().isdisjoint(("batches", "settings")):
        fields += ["batches", "settings", "draws"]
        if "pending" in details or "sampler" in details:
            fields += ["sampler", "pending", "has_run_out"]
        elif details.keys().isdisjoint(("last_keys", "seeds")):
            fields.append("samples")
    if "settings" in details:
        saved = dict(details["settings"])
        if _RENAMED_SAMPLERS.get(name := saved.get("sampler", ""), name) in sampler_names:
            del saved["sampler"]
        details = details | {"settings": settings() | saved}
    return state | {"version": 2, "ranks": ranks, "fields": " ".join(fields), "position": details}


def recorded_mix(description: str) -> State | None:
    """Today's record of a continuous mix, from the text that was all that version 2 had of it."""
    pattern = r"mix\((?:(.*?); )?continuous; seed=(\d+)\) of sources of (\[[\d, ]*\]) items with "
    if not (found := re.fullmatch(pattern + r"weights (\{[^{}]*\})", description)):
        return None
    sizes, schedule = ast.literal_eval(found[3]), ast.literal_eval(found[4])
    names = (found[1] or "").split(", ")
    return {
        "names": names if found[1] and len(names) == len(sizes) else [],
        "schedule": list(schedule.items()),
        "seed": int(found[2]),
        "run_length": 1,
        "sources": [{"length": size, "rows": None} for size in sizes],
    }


def upgraded_limit_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """The same for a `BatchLimit`."""
    return {**state, "version": 2, "next_pass": 0} if state["version"] == 1 else state
