"""Keys for the rest of an epoch that was begun on another number of ranks.

They come from the order that the state describes, and not from the loader's sampler, which a
framework may have replaced. `samplers/elastic.py` makes that order again and shares out its rest.
"""

from functools import partial

import numpy as np

from seqloader.base.seeding import Seeds
from seqloader.loader.draws import FIRST_PULL, Draws
from seqloader.loader.keys import Keys, Start
from seqloader.loader.planned import PlannedStart, drawn
from seqloader.loader.position import State
from seqloader.loader.pulled import PulledStart
from seqloader.loader.survey import Survey
from seqloader.orders.order import Order
from seqloader.samplers.blocks import check_room, fetched_sources
from seqloader.samplers.by_length import TokenBatchSampler
from seqloader.samplers.elastic import (
    IN_BLOCKS,
    IN_PHASES,
    WholeOrder,
    drawing_sampler,
    indices_of,
    sharding_of,
)
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.layers import Sampling
from seqloader.samplers.phases import has_schedule
from seqloader.samplers.shuffling import shuffled_data

IS_RESHARDED = "is_resharded"  # a key of the states of such an epoch


def goes_by_saved_order(sampling: Sampling, saved: State) -> bool:
    """Whether the epoch was begun on other ranks, or in an order that blends a mix's phases."""
    is_blended = "order" in saved and saved["order"][0] not in IN_PHASES
    return IS_RESHARDED in saved or (is_blended and has_schedule(shuffled_data(sampling.source)))


class ReshardedKeys(Keys):
    """This rank's share of what all ranks together had left."""

    def __init__(self, survey: Survey, start: Start, seeds: Seeds | None) -> None:
        sharding = sharding_of(survey.sampling)
        assert sharding is not None  # or the state would have been refused
        self._sharding, self._order = sharding, WholeOrder(*start.saved["order"])
        had_generator = any("generator 0" in step for step in start.saved["draws"].values())
        self._drawing = drawing_sampler(self._order, sharding.source, had_generator)
        drawing = Sampling(() if self._drawing is None else self._drawing, is_batched=False)
        super().__init__(survey, start, Draws.of(drawing, seeds, start.saved))

    def stage_start(self, pipe_seed: int | None) -> PlannedStart | PulledStart:
        sharding, taken, dataset = self._sharding, self.start.saved["taken"], self.config.dataset
        if isinstance(sharding.source, EpochSampler):
            sharding.source.move_on()
        if isinstance(sharding.source, TokenBatchSampler):
            batches = sharding.share_of_batches(self._order, taken)
            return PulledStart(
                sharding.source, lambda _: map(np.ndarray.tolist, batches), self.first
            )
        draw = partial(self.draws.run, FIRST_PULL, partial(drawn, self._drawing))
        if is_in_blocks := self._order.kind in IN_BLOCKS:
            check_room(dataset, sharding.ranks, self._order.ranks)
        has_lanes = is_in_blocks or bool(fetched_sources(dataset))
        order = indices_of(self._order, sharding.source, draw)
        share = sharding.share(
            order, taken, has_lanes, has_schedule(shuffled_data(sharding.source))
        )
        return PlannedStart(Order.of(share), sharding.batch_size, sharding.drop_last, self.first)

    def details(self, batches: int, checkpoint: None) -> State:
        step = self._sharding.batch_size * self._sharding.ranks
        taken = self.start.saved["taken"] + (batches - self.first) * step
        return {IS_RESHARDED: True, "order": list(self._order), "taken": taken}
