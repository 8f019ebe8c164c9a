"""`samples_at`: what a step of a run has, worked out from the run's course alone."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DistributedSampler

from seqloader.base.arguments import integer
from seqloader.base.messages import Report
from seqloader.base.seeding import Seeds
from seqloader.compat.states import EARLIER_MIX, EARLIER_ORDER
from seqloader.loader.chain import BatchesFactory
from seqloader.loader.clock import LoaderClock
from seqloader.loader.course import Course, Holes, Leg, kept_before, without
from seqloader.loader.draws import FIRST_PULL, Draws
from seqloader.loader.mix_edits import DESCRIPTION, EDITS
from seqloader.loader.planned import drawn
from seqloader.loader.position import State, check_version
from seqloader.loader.saved_order import course_from, course_of, token_batches
from seqloader.loader.skipping import is_loader_state
from seqloader.loader.state import fitted, sampler_epochs_at
from seqloader.loader.survey import Survey
from seqloader.orders.order import Indices, as_array
from seqloader.samplers.by_length import SortishSampler, TokenBatchSampler
from seqloader.samplers.elastic import (
    IN_BLOCKS,
    WholeOrder,
    data_of,
    describe,
    drawing_sampler,
    indices_of,
    sharing_of,
)
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.layers import Sampling, name_of_sampler
from seqloader.stages.mixing import describe_mixes
from seqloader.stages.provenance import parts_of
from seqloader.stages.shuffling import blind_to_runs


class Sample(NamedTuple):
    """A sample of a step, or one of the documents in it. `DataLoader.samples_at` has the fields."""

    rank: int
    row: int | None
    source: Hashable
    document: int | None
    span: range | None
    file: str | None


class Samples(list[Sample]):
    """A list that shows as a table."""

    title = ""

    def __repr__(self) -> str:
        return self._report()

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()

    def _report(self) -> Report:
        names = [n for n in Sample._fields if any(getattr(each, n) is not None for each in self)]
        columns = [name if name in ("source", "file") else f">{name}" for name in names]
        return Report(self.title, columns, [[_cell(getattr(s, n)) for n in names] for s in self])


class _Run(NamedTuple):
    """The run that is asked about, and where it stands."""

    course: Course
    epoch: int
    saved: State  # what is known of that epoch, if it has begun
    has_earlier_mix: bool
    mix_edits: list[Any] | None
    seed: int | None


def samples_at(
    survey: Survey,
    clock: LoaderClock,
    step: int,
    epoch: int | None,
    rank: int | None,
    num_replicas: int | None,
    state: Mapping[str, Any] | None,
) -> Samples:
    _check_is_known(survey)
    run = _run_of(survey, clock) if state is None else _run_that_saved(survey, state)
    step = integer("step", step, 0)
    epoch = run.epoch if epoch is None else integer("epoch", epoch, 0)
    if (leg := run.course.at(epoch, step)) is None:
        raise ValueError(
            f"Step {step:,} of epoch {epoch} came before an edit of a shuffled or shortened mix, "
            "or under an earlier release. Ask a loader that is built as it was then, with a state "
            "from before the edit, or else with none."
        )
    ours = describe(survey.sampling, survey.sampling.epochs())
    if not leg.order.can_replace(ours._replace(length=leg.order.length)):
        raise ValueError(
            f"That step was ordered by {leg.order.kind!r}, and this loader has {ours.kind!r}. Give "
            "it the sampler that the run had."
        )
    if num_replicas is not None and integer("num_replicas", num_replicas, 1) != leg.ranks:
        leg = _on_ranks(survey, leg, num_replicas, state is not None or bool(clock.course.legs))
    if rank is not None and integer("rank", rank, 0) >= leg.ranks:
        raise ValueError(
            f"That step has {leg.ranks} rank(s), and so no rank {rank}. To ask about a run on "
            "more, pass one of its states as state=, or num_replicas=."
        )
    saved = run.saved if epoch == run.epoch else {}
    holes, ranks = run.course.holes(epoch), range(leg.ranks) if rank is None else [rank]
    batches = _batches(survey, run.seed, leg, holes, saved, ranks)
    if not any(batches) and not leg.steps_left(kept_before(holes, leg.order.length), 0):
        raise IndexError(
            f"Epoch {epoch} ends before step {step:,}. Steps count from the start of each epoch, "
            "which epoch= chooses."
        )
    factory = BatchesFactory.of(survey)
    factory.is_blind_to_runs = run.has_earlier_mix or EARLIER_ORDER in saved
    factory.mix_edits = run.mix_edits
    dataset, found = factory.dataset_at(epoch), Samples()
    for its_rank, batch in zip(ranks, batches, strict=True):
        for place, index in enumerate(batch):
            for rows, sources, span, document, file in parts_of(dataset, index):
                row = rows[0] if rows and len(batch) == 1 else place
                source = sources if len(sources) > 1 else next(iter(sources), None)
                found.append(Sample(its_rank, row, source, document, span, file))
    found.title = f"Step {step:,} of epoch {epoch}, on {leg.ranks} rank{'s' * (leg.ranks > 1)}"
    return found


def _check_is_known(survey: Survey) -> None:
    if survey.config.is_stream:
        raise ValueError(
            "Only reading a stream tells what its steps have. Give the loader a map-style dataset, "
            "such as open_shards() or a cache."
        )
    if survey.config.is_sole_reader:
        raise ValueError(
            "This loader reads for all ranks, and does not know which gets what. Leave out "
            "Accelerate's dispatch_batches."
        )
    if sharing_of(survey.sampling) is None:
        names = " around a ".join(map(name_of_sampler, survey.sampling.samplers))
        raise ValueError(
            f"Only pulling this {names} tells what its steps have. Use shuffle=, or one of "
            "seqloader's samplers."
        )
    survey.check()


def _run_of(survey: Survey, clock: LoaderClock) -> _Run:
    position, rest = clock.position, (clock.has_earlier_mix, clock.mix_edits, survey.config.seed)
    if isinstance(position.checkpoint, tuple):
        keys = position.checkpoint[0]
        saved = keys.start.saved | {"draws": keys.draws.record, "batches": position.batches}
        return _Run(course_of(keys), position.epoch, saved, *rest)
    epoch, loaded = clock.next_epoch(survey), clock.loaded
    saved = loaded["position"] if loaded and loaded["epoch"] == epoch else {}
    course = course_from(survey, clock.course, epoch, sampler_epochs_at(survey, epoch), saved)
    return _Run(course, epoch, saved, *rest)


def _run_that_saved(survey: Survey, given: Mapping[str, Any]) -> _Run:
    if isinstance(given, Mapping) and not is_loader_state(given):
        given = given.get("loader", given)  # as a Trainer saves it
    check_version(given, "DataLoader", ["dataset_length"])
    dataset = survey.config.dataset
    saved = given.get(DESCRIPTION), given["dataset_length"]
    if DESCRIPTION in given and saved != (describe_mixes(dataset), len(dataset)):
        raise ValueError(
            "The run that saved this state had another mix. Ask a loader with the mix as it was "
            "then, or pass a state that was saved after the edit."
        )
    state = fitted(survey, given)
    details, course = state["position"], Course.of(state)
    mix = EARLIER_MIX in details, details.get(EDITS)
    return _Run(course, state["epoch"], details, *mix, state["seed"])


def _on_ranks(survey: Survey, leg: Leg, ranks: int, has_state: bool) -> Leg:
    """The same step of a run that has had that many ranks from the start."""
    source, order = survey.sampling.source, leg.order
    if has_state:
        raise ValueError(
            f"That step has {leg.ranks} rank(s) in this run, not num_replicas={ranks}. To ask "
            "about the run that saved a state, pass only state=."
        )
    if not isinstance(source, DistributedSampler) or any(
        layer.dealing for layer in survey.sampling.layers
    ):
        raise ValueError(
            f"This loader's {name_of_sampler(source)} does not say how {ranks} ranks would share "
            "the data. If a framework sees to that, pass one of the run's states as state=."
        )
    if order.kind in IN_BLOCKS or isinstance(source, SortishSampler | TokenBatchSampler):
        order = order._replace(ranks=ranks)
    if isinstance(source, TokenBatchSampler):
        order = order._replace(length=len(source._spans(order.epoch, ranks)))
    return leg._replace(ranks=ranks, order=order, taken=leg.step * ranks * leg.batch_size)


def _batches(
    survey: Survey, seed: int | None, leg: Leg, holes: Holes, saved: State, ranks: Sequence[int]
) -> list[list[int]]:
    """Each of those ranks' indices in the first step of a leg."""
    source = survey.sampling.source
    if isinstance(source, TokenBatchSampler):
        shares = (token_batches(source, leg, holes, rank) for rank in ranks)
        return [share[0].tolist() if share else [] for share in shares]
    seeds = None if seed is None else Seeds(seed, leg.epoch, 0)
    order, size = without(holes, _indices(survey, leg.order, seeds, saved)), leg.batch_size
    if leg.taken + leg.ranks * size < len(order):  # which spares each rank's share of all the rest
        order = order[: leg.taken + leg.ranks * size]
    batches = (as_array(leg.share(order, rank)[:size]).tolist() for rank in ranks)
    return [batch if len(batch) == size or not leg.drop_last else [] for batch in batches]


def _indices(survey: Survey, order: WholeOrder, seeds: Seeds | None, saved: State) -> Indices:
    """An epoch's order. If that takes draws, they are from a copy of the sampler."""
    source, data = survey.sampling.source, data_of(survey.sampling.source)
    data = blind_to_runs(data) if EARLIER_ORDER in saved else data
    draws, has_generator = saved.get("draws", {}), bool(survey.sampling.generators())
    if order.is_drawn:
        is_known = bool(draws) or (seeds is not None and not has_generator)
    else:  # without a seed, there is no telling what epoch torch's sampler will be set to
        is_fixed = order.kind == "range" or isinstance(source, EpochSampler)
        is_known = bool(seeds or "batches" in saved or (is_fixed and order.permutation is None))
    if not is_known:
        raise ValueError(
            "This loader's order is known only while its epoch is under way. Give it a seed= and "
            "no generator=, or pass a state from within that epoch as state=."
        )
    had_generator = any("generator 0" in each for each in draws.values())
    drawing = drawing_sampler(order, source, data, had_generator) if order.is_drawn else None
    if drawing is not None and had_generator:
        drawing.generator = torch.Generator()
    replay = Draws.of(Sampling(() if drawing is None else drawing, False), seeds, saved)
    return indices_of(order, source, data, partial(replay.run, FIRST_PULL, partial(drawn, drawing)))


def _cell(value: object) -> str:
    if isinstance(value, range):
        return f"{value.start}:{value.stop}"
    return "" if value is None else str(value)
