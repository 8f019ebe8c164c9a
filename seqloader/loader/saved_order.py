"""Keys for the rest of an epoch that was begun on another number of ranks, or that skips steps.

They come from the order that the state describes, and not from the loader's sampler, which a
framework may have replaced. `samplers/elastic.py` makes that order again and shares out its rest.
"""

from functools import partial
from typing import Any

import numpy as np

from seqloader.base.seeding import Seeds
from seqloader.compat.states import EARLIER_ORDER
from seqloader.loader.course import (
    BY_BATCH,
    BY_SAMPLE,
    DEALT,
    IN_PHASE,
    Course,
    Holes,
    Leg,
    kept_before,
    past_holes,
    without,
)
from seqloader.loader.draws import FIRST_PULL, Draws, has_own_generator
from seqloader.loader.keys import Keys, Start
from seqloader.loader.planned import PlannedStart, drawn
from seqloader.loader.position import State
from seqloader.loader.pulled import PulledStart
from seqloader.loader.survey import Survey
from seqloader.orders.order import Integers, Order, as_array
from seqloader.samplers.blocks import check_room, fetched_sources, has_fetched_runs
from seqloader.samplers.by_length import SortishSampler, TokenBatchSampler
from seqloader.samplers.elastic import (
    IN_BLOCKS,
    IN_PHASES,
    WholeOrder,
    data_of,
    drawing_sampler,
    indices_of,
    sharing_of,
)
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.layers import Sampling
from seqloader.samplers.phases import has_schedule
from seqloader.samplers.shuffling import Dealt, shuffled_data
from seqloader.stages.shuffling import blind_to_runs

BY_SAVED_ORDER = "is_resharded"  # the key that marks the state of such an epoch


def goes_by_saved_order(sampling: Sampling, saved: State) -> bool:
    """Whether the epoch was begun on other ranks, or in an order that its sampler now lacks."""
    if BY_SAVED_ORDER in saved or "order" not in saved:
        return BY_SAVED_ORDER in saved
    kind, data = saved["order"][0], shuffled_data(source := sampling.source)
    if EARLIER_ORDER in saved and fetched_sources(data) and sharing_of(sampling):
        is_dealt = isinstance(source, Dealt) and source._dealt_to[0] > 1
        if kind not in IN_BLOCKS or is_dealt or has_fetched_runs(data):
            return True
    return kind not in IN_PHASES and has_schedule(data)


def first_leg(survey: Survey, course: Course, usual: Leg, saved: State) -> Leg:
    """How an epoch is shared out from a saved position on, or with an empty one from its start."""
    step, holes = saved.get("batches", 0), course.holes(usual.epoch)
    leg = usual.advanced_to(step)._replace(order=course.order_of(usual))
    if "order" in saved:
        order = leg._replace(order=WholeOrder(*saved["order"])).moved_to(leg.epoch).order
        leg = leg._replace(order=order, taken=kept_before(holes, saved["taken"]))
    if not (holes or goes_by_saved_order(survey.sampling, saved)):
        return leg
    if holes and (before := course.at(leg.epoch, step)) and before.shape == leg.shape:
        return leg._replace(turns=before.turns)  # so that each rank keeps the batches that it had
    source = survey.sampling.source
    if has_schedule(shuffled_data(source)):
        return leg._replace(turns=IN_PHASE)
    is_in_batches = isinstance(source, SortishSampler) or leg.order.permutation is not None
    is_fetched = fetched_sources(survey.config.dataset) and not is_in_batches
    return leg._replace(turns=BY_SAMPLE if is_fetched or leg.order.kind in IN_BLOCKS else BY_BATCH)


def course_from(
    survey: Survey, course: Course, epoch: int, sampler_epochs: list[int | None], saved: State
) -> Course:
    """The course as this loader goes on from a position. It has no legs if that is not known."""
    config = survey.config
    is_known = not (config.is_stream or config.is_sole_reader)
    if not (usual := is_known and Leg.of(survey.sampling, epoch, sampler_epochs)):
        return Course()
    return course.going_on(first_leg(survey, course, usual, saved), usual)


def course_of(keys: Keys) -> Course:
    """`course_from` the start of an epoch that has begun."""
    start = keys.start
    return course_from(keys.survey, start.course, start.epoch, start.sampler_epochs, start.saved)


def token_batches(source: Any, leg: Leg, holes: Holes, rank: int) -> list[Integers]:
    """A rank's batches of a `TokenBatchSampler`, from the start of a leg."""
    kept, sharing = without(holes, range(leg.order.length)), leg.sharing(source, rank)
    if leg.turns != DEALT:
        return sharing.share_of_batches(leg.order, as_array(kept[leg.taken :]))
    alone = sharing._replace(ranks=1, rank=0)
    return alone.share_of_batches(leg.order, as_array(leg.share(kept, rank)))


class SavedOrderKeys(Keys):
    """This rank's share of what all ranks together had left."""

    def __init__(self, survey: Survey, start: Start, seeds: Seeds | None) -> None:
        sharing, saved = sharing_of(survey.sampling), start.saved
        usual = Leg.of(survey.sampling, start.epoch, start.sampler_epochs)
        assert sharing is not None  # or the state would have been refused
        assert usual is not None
        self._source = source = sharing.source
        self._rank = sharing.rank
        self._leg = leg = first_leg(survey, start.course, usual, saved)
        self._order = WholeOrder(*saved["order"]) if "order" in saved else leg.order
        self._holes = start.course.holes(start.epoch)
        had_generator = getattr(source, "generator", None) is not None
        if "draws" in saved:
            had_generator = has_own_generator(saved["draws"].values())
        self._data = data_of(source)
        if EARLIER_ORDER in saved:
            self._data = blind_to_runs(self._data)
        self._drawing = drawing_sampler(self._order, source, self._data, had_generator)
        drawing = Sampling(() if self._drawing is None else self._drawing, is_batched=False)
        super().__init__(survey, start, Draws.of(drawing, seeds, saved))

    def stage_start(self, pipe_seed: int | None) -> PlannedStart | PulledStart:
        source, leg = self._source, self._leg
        if isinstance(source, EpochSampler):
            source.move_on()
        if isinstance(source, TokenBatchSampler):
            batches = token_batches(source, leg, self._holes, self._rank)
            return PulledStart(source, lambda _: map(np.ndarray.tolist, batches), self.first, True)
        draw = partial(self.draws.run, FIRST_PULL, partial(drawn, self._drawing))
        if leg.order.kind in IN_BLOCKS:
            check_room(self._data, leg.ranks, leg.order.ranks)
        order = without(self._holes, indices_of(leg.order, source, self._data, draw))
        share = Order.of(leg.share(order, self._rank))
        return PlannedStart(share, leg.batch_size, leg.drop_last, self.first)

    def details(self, batches: int, checkpoint: None) -> State:
        taken = past_holes(self._holes, self._leg.advanced_to(batches).taken)
        return {BY_SAVED_ORDER: True, "order": list(self._order), "taken": taken}
