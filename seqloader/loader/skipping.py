"""Editing a state so that the run leaves out some steps.

It needs no loader, since a state has the course of its run. So it also serves for the checkpoints
of frameworks, which load a state by themselves.
"""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

from seqloader.base.arguments import integer
from seqloader.loader.course import COURSE, Course, Holes, Skip, kept_before, past_holes
from seqloader.loader.position import State, check_version

Saved = TypeVar("Saved")
_EDITS = "skipped_steps"  # in an edited state: its course as it was saved, and the steps left out


def skip_steps(state: Saved, steps: range, *, epoch: int | None = None) -> Saved:
    """A copy of a state, with which a run leaves out some steps on all ranks, and reads the rest.

    >>> from seqloader import DataLoader
    >>> loader = DataLoader(range(8), batch_size=2)
    >>> loader.load_state_dict(skip_steps(loader.state_dict(), range(1, 3)))
    >>> [batch.tolist() for batch in loader]
    [[0, 1], [6, 7]]

    Args:
        state: a loader's or a wrapper's, or a whole checkpoint that holds one loader's.
        steps: the numbers of batches, counted from 0 at the start of their epoch, as the run that
            saved the state went on. They may lie anywhere ahead of it. For several ranges, edit the
            result again.
        epoch: by default the state's.
    """
    if not isinstance(steps, range) or steps.step != 1 or not 0 <= steps.start < steps.stop:
        raise ValueError(f"steps must be a range such as range(37, 40), not {steps!r}")
    epoch = None if epoch is None else integer("epoch", epoch, 0)
    found: list[State] = []

    def edited(part: Any) -> Any:
        if type(part) is list:
            return list(map(edited, part))
        if type(part) is not dict:
            return part
        if is_loader_state(part):
            found.append(part)
            return _with_skip(part, steps, part.get("epoch", 0) if epoch is None else epoch)
        if {"version", "mode", "loader"} <= part.keys() and part["mode"] != "first":
            raise ValueError(
                f"The steps of a BatchLimit with mode={part['mode']!r} are not those of its "
                'loader. Edit state["loader"], counting in the loader\'s own steps and epochs.'
            )
        return {key: edited(value) for key, value in part.items()}

    result: Saved = edited(state)
    if not found:
        raise ValueError(
            "This holds no state of seqloader's DataLoader. Pass what state_dict() returned, or a "
            "checkpoint that was saved with it."
        )
    if len({each["rank"] for each in found}) < len(found):
        raise ValueError("This holds the states of several loaders. Edit those of one of them.")
    return result


def is_loader_state(part: Mapping[str, Any]) -> bool:
    return {"version", "position", "dataset_length"} <= part.keys()


def _with_skip(state: State, steps: range, epoch: int) -> State:
    """Each edit counts steps as the saved run did, so all are made anew, the last steps first."""
    check_version(state, "DataLoader", ["epoch", "seed"])
    course, earlier = state.get(_EDITS) or (state["position"].get(COURSE), [])
    merged: list[list[int]] = []
    for its_epoch, start, stop in sorted([*earlier, [epoch, steps.start, steps.stop]]):
        if merged and merged[-1][0] == its_epoch and start <= merged[-1][2]:
            merged[-1][2] = max(stop, merged[-1][2])
        else:
            merged.append([its_epoch, start, stop])
    if earlier:
        state = state | {"position": state["position"] | {COURSE: course}}
    for its_epoch, start, stop in reversed(merged):
        state = _skipping(state, range(start, stop), its_epoch)
    return state | {_EDITS: [course, merged]}


def _skipping(state: State, steps: range, epoch: int) -> State:
    if COURSE not in state["position"]:
        raise ValueError(
            "This state does not say which samples its steps have. It is from a stream, a sampler "
            "that seqloader does not know, a loader that reads for all ranks, or an earlier "
            "release. In that last case, resume from it and save a new one after a step."
        )
    course, done = Course.of(state), state["position"].get("batches")
    leg = course.at(epoch, steps.start)
    if leg is None or (epoch, steps.start) < (state["epoch"], done or 0):
        raise ValueError(
            f"This state stands before step {done or 0:,} of epoch {state['epoch']}, so step "
            f"{steps.start:,} of epoch {epoch} is behind it. Take an earlier checkpoint."
        )
    if state["seed"] is None and leg.order.is_drawn and (done is None or epoch > state["epoch"]):
        raise ValueError(
            f"Without seed=, epoch {epoch} will be shuffled anew, and its steps will have other "
            "samples. Take a checkpoint from within that epoch."
        )
    holes = course.holes(epoch)
    kept = kept_before(holes, leg.order.length)
    if leg.advanced_to(steps[-1]).taken >= kept:
        count = leg.step - (leg.taken - kept) // (leg.ranks * leg.batch_size)
        raise ValueError(
            f"Epoch {epoch} ends before step {count:,}, so it has no step {steps[-1]:,}. Steps "
            "count from the start of each epoch. Skip those of a later one with epoch=."
        )
    last = min(leg.advanced_to(steps.stop).taken, kept) - 1
    holes = _joined(holes, past_holes(holes, leg.taken), past_holes(holes, last) + 1)
    skips = [each for each in course.skips if each.epoch != epoch]
    skips += [Skip(epoch, *hole, leg.order) for hole in holes]
    state = copy.deepcopy(state)
    state["position"][COURSE] = course._replace(skips=tuple(skips)).saved()
    return state


def _joined(holes: Holes, start: int, stop: int) -> Holes:
    """The holes with one more, whose ends lie in none of them."""
    return sorted([*(hole for hole in holes if not start <= hole[0] < stop), (start, stop)])
