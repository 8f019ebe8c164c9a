"""Fitting a state to a continuous mix that the user has edited since it was saved.

A state records the mix as the script gave it. Other weights, another length, a further source and
a source that is known to have gained items at its end are edits, which hold from the state's
position on. Any other difference is taken for a mistake, and refused.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import RandomSampler

from seqloader.base.seeding import Seeds
from seqloader.compat.states import EARLIER_ORDER, recorded_mix
from seqloader.loader.course import COURSE, Course, Holes, Skip, kept_before
from seqloader.loader.draws import FIRST_PULL, Draws, has_own_generator
from seqloader.loader.planned import drawn
from seqloader.loader.position import State
from seqloader.loader.saved_order import BY_SAVED_ORDER
from seqloader.loader.survey import Survey
from seqloader.orders.edits import EditedMixture, Edits
from seqloader.orders.mixture import Schedule
from seqloader.orders.order import Indices, as_array
from seqloader.reading.composites import Forwarded, Mapped, Zipped, structure_of, unwrapped
from seqloader.samplers.blocks import describe_blocks, fetched_sources
from seqloader.samplers.elastic import (
    IN_BLOCKS,
    IN_PHASES,
    WholeOrder,
    drawing_sampler,
    indices_of,
    sharing_of,
)
from seqloader.samplers.layers import Sampling
from seqloader.stages.base import Stage, stage_settings
from seqloader.stages.joining import Concat
from seqloader.stages.mixing import ContinuousMix, describe_mixes, final_stage, shuffling_seeds

RECORD, EDITS = "mix", "mix_edits"  # keys of a state, and of its position
DESCRIPTION = "continuous mix"  # the key of what is checked where a mix cannot be edited


def record_of(dataset: Any) -> State:
    """What a state says of the continuous mix that a dataset ends in, if it does."""
    if not isinstance(stage := final_stage(dataset), ContinuousMix):
        return {}
    sources = [
        {"length": len(each), "rows": _rows_of(each), "made_of": _maker_of(each)[1]}
        for each in stage.sequence.sources
    ]
    return {RECORD: stage.arguments() | {"sources": sources}}


def fit_to_mix(survey: Survey, state: State) -> tuple[list[Any] | None, str]:
    """Change a state to suit the loader's mix. It gives the `EDITS`, and what to tell the user."""
    dataset, details = survey.config.dataset, state["position"]
    stage, had = final_stage(dataset), details.pop(EDITS, None)
    old = state.get(RECORD) or recorded_mix(state.get(DESCRIPTION, ""))
    if not (old and isinstance(stage, ContinuousMix)):
        if had:
            raise ValueError(
                "This state is from a mix that was edited, and the dataset here ends in none."
            )
        return None, ""
    new, length = record_of(dataset)[RECORD], state["dataset_length"]
    places = _places(old, new, stage.sequence.sources)
    state[RECORD] = new
    if state.get(DESCRIPTION) == describe_mixes(dataset) and length == len(stage):
        return had, ""
    if old["sources"][0]["rows"] is None:
        _check_earlier_state(details, [stage.sequence.sources[n] for n in places])
    return _edit(survey, state, old, had, places)


def _edit(
    survey: Survey, state: State, old: State, had: list[Any] | None, places: list[int]
) -> tuple[list[Any] | None, str]:
    """Make the edit at a state's position, and move that position into the edited mix."""
    dataset, details, new = survey.config.dataset, state["position"], state[RECORD]
    length = state["dataset_length"]
    sizes, schedule = [each["length"] for each in old["sources"]], _as_schedule(old["schedule"])
    past = Edits(*had) if had else Edits.none(sizes, schedule, length)
    order = WholeOrder(*details["order"]) if "order" in details else None
    taken = min(details.get("taken", length), length) if "batches" in details else 0
    start = past.start_of(state["epoch"])
    ahead, done = _holes_ahead(state, taken, old), taken
    is_shuffled = bool(taken or ahead) and order is not None and not _is_in_order(order, old)
    if ahead:  # their samples are to be left out, which the edit would move
        taken = taken + sum(b - a for a, b in ahead) if is_shuffled else ahead[-1][1]
    edits = _rescheduled(past, places, new, state["epoch"], taken, len(dataset))
    # An edit that takes hold after this epoch leaves its shuffle alone, unless that goes by phases.
    is_later = (
        length == len(dataset)
        and old["sources"] in (new["sources"], [_vague(each) for each in new["sources"]])
        and _before(edits.schedule, start + length) == _before(past.schedule, start + length)
        and not (order and order.kind in IN_PHASES)
    )
    _check_editable(survey, state, edits, taken, is_shuffled and not is_later)
    if is_shuffled and not is_later:
        whole = _order_of(survey, state, old)
        used = np.concatenate([as_array(whole[a:b]) for a, b in [(0, done), *ahead]])
        read, ahead = _mixture_of(old, past).read_of(start, used), [(done, taken)] if ahead else []
        past = past._replace(read=[*past.read, *read])
    edits, notes = _with_growth(edits._replace(read=past.read), past, old, new, start + taken)
    if "batches" in details and order and (length != len(dataset) or not is_later):
        if is_shuffled or details["taken"] > length or not taken:
            # The mix is shuffled already, so the rest of the epoch can take it as it comes.
            for key in ("samples", "last_keys", EARLIER_ORDER):
                details.pop(key, None)
            details |= {BY_SAVED_ORDER: True, "draws": {}, "taken": done}
            order = WholeOrder("range", length)
        details["order"] = [*order._replace(length=len(dataset))]
    if COURSE in details and not (is_later and is_shuffled):
        details[COURSE] = _edited_course(state, done, ahead, len(dataset), is_shuffled).saved()
    state["dataset_length"], state[DESCRIPTION] = len(dataset), describe_mixes(dataset)
    given = _as_schedule(new["schedule"])
    plain = Edits.none([each["length"] for each in new["sources"]], given, len(dataset))
    if edits == plain and not notes:
        return None, ""
    weights = _before(given, start + taken + 1)[-1][1]
    notes.append(f"the weights are {weights}, and an epoch has {len(dataset):,} items")
    report = (
        f"The mix has been edited. From item {start + taken:,} on, {'; '.join(notes)}. Each source "
        "goes on from where it was."
    )
    return None if edits == plain else list(edits), report


def _with_growth(
    edits: Edits, past: Edits, old: State, new: State, position: int
) -> tuple[Edits, list[str]]:
    """The edits with the sources' new items, and a note on each source that has any."""
    notes, passes = [], list(edits.passes)
    for number, place in enumerate(edits.places):
        name, size = _name(new, place), new["sources"][place]["length"]
        if number >= len(past.places):
            notes.append(f"source {name} is added")
        elif more := size - old["sources"][past.places[number]]["length"]:
            passes[number] = _mixture_of(old, past).grown(number, size, position)
            notes.append(f"source {name} gains {more:,} items, at the end of its present pass")
    return edits._replace(passes=passes), notes


def _holes_ahead(state: State, taken: int, old: State) -> Holes:
    """What the epoch has yet to skip. It raises unless an edit can keep those samples out."""
    course, epoch = Course.of(state), state["epoch"]
    has_begun = "batches" in state["position"]
    for skip in course.skips:
        is_movable = skip.epoch == epoch and (has_begun or _is_in_order(skip.order, old))
        if skip.epoch >= epoch and not is_movable:
            raise ValueError(
                f"This state skips steps of epoch {skip.epoch}, and an edit of the mix would put "
                "other samples there. Keep the mix as it was until that epoch has begun."
            )
    return [(start, stop) for start, stop in course.holes(epoch) if stop > taken]


def _edited_course(state: State, done: int, ahead: Holes, length: int, is_shuffled: bool) -> Course:
    """The course in the edited mix, without the past if that can no longer be worked out."""
    course, epoch, details = Course.of(state), state["epoch"], state["position"]
    step = details.get("batches", 0)
    if not (now := course.at(epoch, step)) or not (later := course.at(epoch + 1, 0)):
        return course
    past = [leg for leg in course.legs if leg[:2] < (epoch, step)]
    if is_shuffled or any(leg.order.kind in IN_BLOCKS or leg.order.length > length for leg in past):
        past = []
    order = WholeOrder(*details["order"]) if "order" in details else now.order
    now = now._replace(order=order._replace(length=length)).moved_to(epoch)
    now = now._replace(step=step, taken=kept_before(course.holes(epoch), done))
    later = later._replace(order=later.order._replace(length=length))
    skips = [skip for skip in course.skips if skip.epoch < epoch or skip.stop <= done]
    skips += [Skip(epoch, *hole, now.order) for hole in ahead]
    return Course((*past, now, later), tuple(skips))


def _mixture_of(old: State, past: Edits) -> EditedMixture:
    """The state's order, for counting draws, which needs none of the data."""
    starts = [0, *accumulate(each["length"] for each in old["sources"])]
    return EditedMixture(starts, [None] * len(past.places), past, old["seed"], old["run_length"])


def _rescheduled(
    past: Edits, places: list[int], new: State, epoch: int, taken: int, length: int
) -> Edits:
    """The edits with the new sources, weights and length, from `taken` items into an epoch."""
    added = [n for n in range(len(new["sources"])) if n not in places]
    order, start = [*(places[n] for n in past.places), *added], past.start_of(epoch)
    kept = _before(past.schedule, position := start + taken)
    schedule = [(first, [*weights, *[0.0] * len(added)]) for first, weights in kept]
    given = [(first, [weights[n] for n in order]) for first, weights in new["schedule"]]
    since, weights = _before(given, position + 1)[-1]
    if since == position or schedule[-1][1] != weights:
        schedule.append((position, list(weights)))
    schedule += [phase for phase in given if phase[0] > position]
    epochs = [each for each in past.epochs if each[0] < epoch]
    if not epochs or past._replace(epochs=epochs).start_of(epoch + 1) != start + length:
        epochs.append((epoch, start, length))
    passes = [*past.passes, *([(0, 0, new["sources"][n]["length"])] for n in added)]
    return Edits(order, schedule, epochs, passes, past.read)


def _places(old: State, new: State, sources: Sequence[Any]) -> list[int]:
    """Where each of the state's sources is now. It raises unless each is there, as it was."""
    for argument in ("seed", "run_length"):
        if old[argument] != new[argument]:
            raise ValueError(
                f"This state's continuous mix was made with {argument}={old[argument]}, and this "
                f"one with {new[argument]}. That cannot change during a run."
            )
    by_name = {name: n for n, name in enumerate(new["names"])}
    places = list(range(len(old["sources"])))
    if old["names"] and by_name:
        places = [by_name.get(name, len(sources)) for name in old["names"]]
    for number, (place, was) in enumerate(zip(places, old["sources"], strict=True)):
        name = _name(old, number)
        if place >= len(sources):
            raise ValueError(
                f"This state's continuous mix had a source {name}, and here it has none. To stop "
                "reading a source, keep it with weight 0."
            )
        now = new["sources"][place]
        if was not in (now, _vague(now)) and not _has_grown(sources[place], was):
            raise ValueError(
                f"Source {name} of this state's continuous mix was {_shown(was)}, but here it is "
                f"{_shown(now)}, so there is no telling which of its items have been read. Keep "
                "each source as it was, under its name or at its place in the list, and add new "
                f"data as a source of its own{_cure(was, now)}."
            )
    return places


def _cure(was: State, now: State) -> str:
    """The end of the error about a changed source: how to cut it in two, if that may help."""
    if was["rows"] and "checksum" in was["rows"] and now["made_of"] > was["made_of"] > 0:
        parts = f"documents[:{was['made_of']}] and of documents[{was['made_of']}:]"
        return f": cache the new files apart, or if they come last, make sources of {parts}"
    parts = f"source[:{was['length']}] and source[{was['length']}:]"
    is_longer = now["length"] > was["length"]
    return f": if it has only gained items at its end, {parts}" if is_longer else ""


def _has_grown(source: Any, was: State) -> bool:
    """Whether its first items are known to be those that it had."""
    maker, count = _maker_of(source)
    if was["rows"] is None or not 0 < was["made_of"] < count or fetched_sources(source):
        return False
    earlier = maker.settings_of_start(was["made_of"])
    if earlier is None:
        return False
    return bool(was["rows"] == _rows_of(source).replace(maker.settings(), earlier))


def _maker_of(source: Any) -> tuple[Any, int]:
    """The stage that makes a source's rows and how many items it makes them of, or else 0."""
    structure = structure_of(source := unwrapped(source))
    if isinstance(structure, Forwarded | Mapped | Zipped):
        return _maker_of(structure.sources[0])
    return source, len(source.sequence) if isinstance(source, Stage) and source.settings() else 0


def _rows_of(source: Any) -> str:
    """All that tells a source from another of its length, without reading it."""
    seeds = "".join(f"shuffled with seed {seed}" for seed in shuffling_seeds(source))
    parts = stage_settings(source), describe_mixes(source), describe_blocks(source), seeds
    return "; ".join(filter(None, parts))


def _vague(source: State) -> State:
    """A source as an earlier release recorded it."""
    return {"length": source["length"], "rows": None}


def _check_earlier_state(details: State, kept: list[Any]) -> None:
    """An earlier release recorded how rows are made only within an epoch, and for all sources."""
    saved = set(map(str, details.get("settings", {}).values()))
    for described in (stage_settings(Concat(kept)), describe_blocks(Concat(kept))):
        if saved and described and described not in saved:
            raise ValueError(f"This state's continuous mix was not made of {described}.")


def _check_editable(
    survey: Survey, state: State, edits: Edits, taken: int, is_shuffled: bool
) -> None:
    details, dataset = state["position"], survey.config.dataset
    kind, length = details.get("order", (None, None))[:2]
    if taken > len(dataset):
        raise ValueError(
            f"This state has read {taken:,} items of its epoch, and the mix here has only "
            f"{len(dataset):,}. Keep length={state['dataset_length']}."
        )
    is_known = length == state["dataset_length"] and sharing_of(survey.sampling)
    is_known = is_known and kind in ("range", "shuffled", "random", *IN_BLOCKS)
    is_within = "batches" in details and (is_shuffled or len(dataset) != state["dataset_length"])
    if survey.sampling.layers[-1].goes_by_index or (is_within and not is_known):
        raise ValueError(
            "This state's continuous mix was another, and there is no telling what its sampler had "
            "read. A mix can be edited under shuffle=, a ShardSampler or a DistributedSampler."
        )
    if is_shuffled and (fetched_sources(dataset) or kind in set(IN_BLOCKS) - set(IN_PHASES)):
        raise ValueError(
            "This state's continuous mix was another, and a mix of remote shards cannot be edited "
            "within a shuffled epoch. Edit it between epochs."
        )
    sampler, start = survey.sampling.source, edits.start_of(state["epoch"])
    shuffles = getattr(sampler, "shuffle", isinstance(sampler, RandomSampler))
    if shuffles and start % max(1, len(dataset)) and edits.schedule[-1][0] > start + taken:
        raise ValueError(
            "With this length, the loader's shuffle would blend the phases that are to come. Keep "
            "the first length, or do not shuffle: the mix is shuffled already."
        )


def _is_in_order(order: WholeOrder | None, old: State) -> bool:
    if order is None or order.permutation is not None:
        return False
    return order.kind == "range" or (old["run_length"] > 1 and order.kind in IN_PHASES)


def _order_of(survey: Survey, state: State, old: State) -> Indices:
    """The order in which all ranks were going through the state's epoch."""
    details, source, seed = state["position"], survey.sampling.source, survey.config.seed
    order = WholeOrder(*details["order"])
    sources = Concat([range(each["length"]) for each in old["sources"]])
    data = ContinuousMix(sources, _as_schedule(old["schedule"]), order.length, old["seed"], ())
    sampler = drawing_sampler(order, source, data, has_own_generator(details["draws"].values()))
    seeds = None if seed is None else Seeds(seed, state["epoch"], state["rank"])
    draws = Draws.of(Sampling(() if sampler is None else sampler, is_batched=False), seeds, details)
    return indices_of(order, source, data, partial(draws.run, FIRST_PULL, partial(drawn, sampler)))


def _as_schedule(phases: Sequence[Any]) -> Schedule:
    return [(start, list(weights)) for start, weights in phases]


def _before(schedule: Schedule, position: int) -> Schedule:
    return _as_schedule([phase for phase in schedule if phase[0] < position])


def _name(record: State, number: int) -> str:
    return repr(record["names"][number] if record["names"] else number)


def _shown(source: State) -> str:
    return f"{source['length']:,} items" + (f" ({source['rows']})" if source["rows"] else "")
