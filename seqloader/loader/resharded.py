"""Keys for the rest of an epoch that was begun on another number of ranks.

They come from the order that the state describes, and not from the loader's sampler, which a
framework may have replaced. `samplers/elastic.py` makes that order again and shares out its rest.
"""

from functools import partial

import numpy as np

from seqloader.base.seeding import Seeds
from seqloader.compat.states import EARLIER_ORDER
from seqloader.loader.draws import FIRST_PULL, Draws
from seqloader.loader.keys import Keys, Start
from seqloader.loader.planned import PlannedStart, drawn
from seqloader.loader.position import State
from seqloader.loader.pulled import PulledStart
from seqloader.loader.survey import Survey
from seqloader.orders.order import Order
from seqloader.samplers.blocks import check_room, fetched_sources, has_fetched_runs
from seqloader.samplers.by_length import SortishSampler, TokenBatchSampler
from seqloader.samplers.elastic import (
    IN_BLOCKS,
    IN_PHASES,
    WholeOrder,
    data_of,
    drawing_sampler,
    indices_of,
    sharding_of,
)
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.layers import Sampling
from seqloader.samplers.phases import has_schedule
from seqloader.samplers.shuffling import Dealt, shuffled_data
from seqloader.stages.shuffling import blind_to_runs

IS_RESHARDED = "is_resharded"  # a key of the states of such an epoch


def goes_by_saved_order(sampling: Sampling, saved: State) -> bool:
    """Whether the epoch was begun on other ranks, or in an order that its sampler now lacks."""
    if IS_RESHARDED in saved or "order" not in saved:
        return IS_RESHARDED in saved
    kind, data = saved["order"][0], shuffled_data(source := sampling.source)
    if EARLIER_ORDER in saved and fetched_sources(data) and sharding_of(sampling):
        is_dealt = isinstance(source, Dealt) and source._dealt_to[0] > 1
        if kind not in IN_BLOCKS or is_dealt or has_fetched_runs(data):
            return True
    return kind not in IN_PHASES and has_schedule(data)


class ReshardedKeys(Keys):
    """This rank's share of what all ranks together had left."""

    def __init__(self, survey: Survey, start: Start, seeds: Seeds | None) -> None:
        sharding = sharding_of(survey.sampling)
        assert sharding is not None  # or the state would have been refused
        self._sharding, self._order = sharding, WholeOrder(*start.saved["order"])
        had_generator = any("generator 0" in step for step in start.saved["draws"].values())
        self._data = data_of(sharding.source)
        if EARLIER_ORDER in start.saved:
            self._data = blind_to_runs(self._data)
        self._drawing = drawing_sampler(self._order, sharding.source, self._data, had_generator)
        drawing = Sampling(() if self._drawing is None else self._drawing, is_batched=False)
        super().__init__(survey, start, Draws.of(drawing, seeds, start.saved))

    def stage_start(self, pipe_seed: int | None) -> PlannedStart | PulledStart:
        sharding, taken, dataset = self._sharding, self.start.saved["taken"], self.config.dataset
        if isinstance(sharding.source, EpochSampler):
            sharding.source.move_on()
        if isinstance(sharding.source, TokenBatchSampler):
            batches = sharding.share_of_batches(self._order, taken)
            return PulledStart(
                sharding.source, lambda _: map(np.ndarray.tolist, batches), self.first, True
            )
        draw = partial(self.draws.run, FIRST_PULL, partial(drawn, self._drawing))
        if is_in_blocks := self._order.kind in IN_BLOCKS:
            check_room(self._data, sharding.ranks, self._order.ranks)
        is_in_batches = (
            isinstance(sharding.source, SortishSampler) or self._order.permutation is not None
        )
        has_lanes = is_in_blocks or bool(fetched_sources(dataset) and not is_in_batches)
        order = indices_of(self._order, sharding.source, self._data, draw)
        share = sharding.share(
            order, taken, has_lanes, has_schedule(shuffled_data(sharding.source))
        )
        return PlannedStart(Order.of(share), sharding.batch_size, sharding.drop_last, self.first)

    def details(self, batches: int, checkpoint: None) -> State:
        step = self._sharding.batch_size * self._sharding.ranks
        taken = self.start.saved["taken"] + (batches - self.first) * step
        return {IS_RESHARDED: True, "order": list(self._order), "taken": taken}
