"""Upgrading the states of earlier releases. Version 1 is that of bd31887."""

from collections.abc import Callable, Mapping
from typing import Any

State = dict[str, Any]

_RENAMED_SAMPLERS = {"Shuffler": "shuffle=True", "InOrder": "shuffle=False"}


def upgraded_state(
    state: State, ranks: int, settings: Callable[[], State], sampler_names: list[str]
) -> State:
    """A loader's state in today's version.

    What version 1 did not record is taken to be as in the loader that loads it: the number of
    ranks, and some of the `settings`. It may also name any layer of the sampler.
    """
    if state["version"] != 1:
        return state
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


def upgraded_limit_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """The same for a `BatchLimit`."""
    return {**state, "version": 2, "next_pass": 0} if state["version"] == 1 else state
