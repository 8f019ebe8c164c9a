"""The progress of an epoch that was begun on another number of ranks."""

from functools import partial
from typing import Any

import numpy as np

from seqloader.base.seeding import FIRST_PULL, Seeds
from seqloader.loader.chain import EpochPlan, SamplerStart
from seqloader.loader.config import LoaderConfig
from seqloader.loader.position import State
from seqloader.loader.progress import Progress, Start
from seqloader.orders.order import Order, Plan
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
from seqloader.samplers.epochs import EpochSampler, skip_epoch
from seqloader.samplers.inspection import drawn, layers_of, rng_snapshot_for
from seqloader.samplers.phases import has_schedule
from seqloader.samplers.shuffling import shuffled_data

IS_RESHARDED = "is_resharded"  # a key of the states of such an epoch


def goes_by_saved_order(config: LoaderConfig, saved: State) -> bool:
    """Whether the epoch was begun on other ranks, or in an order that blends a mix's phases."""
    is_blended = "order" in saved and saved["order"][0] not in IN_PHASES
    return IS_RESHARDED in saved or (is_blended and _shuffles_in_phases(config))


def _shuffles_in_phases(config: LoaderConfig) -> bool:
    return has_schedule(shuffled_data(layers_of(config.index_sampler)[-1]))


class ReshardedProgress(Progress):
    """This rank's share of what was left. It comes from the saved order, and not the sampler's."""

    def __init__(self, config: LoaderConfig, start: Start, seeds: Seeds | None) -> None:
        sharding = sharding_of(config.index_sampler, config.batched)
        assert sharding is not None
        self._sharding, self._order = sharding, WholeOrder(*start.saved["order"])
        had_generator = any("generator 0" in step for step in start.saved["draws"].values())
        self._drawing = drawing_sampler(self._order, sharding.source, had_generator)
        super().__init__(config, start, rng_snapshot_for(self._drawing, seeds, start.saved))

    def plan(self, pipe_seed: int | None) -> EpochPlan:
        sharding, taken = self._sharding, self.start.saved["taken"]
        if isinstance(sharding.source, EpochSampler):
            skip_epoch(sharding.source)
        if isinstance(sharding.source, TokenBatchSampler):
            batches = sharding.share_of_batches(self._order, taken)
            pulls = partial(_listed, batches)
            return self._plan_from(SamplerStart(sharding.source, pulls, self.first))
        draw = partial(self.rng.run, FIRST_PULL, partial(drawn, self._drawing))
        if is_in_blocks := self._order.kind in IN_BLOCKS:
            check_room(self.config.dataset, sharding.ranks, self._order.ranks)
        has_lanes = is_in_blocks or bool(fetched_sources(self.config.dataset))
        singly = has_lanes or _shuffles_in_phases(self.config)
        share = sharding.share(indices_of(self._order, sharding.source, draw), taken, singly)
        plan = Plan(Order.of(share), sharding.batch_size, sharding.drop_last, self.first)
        return self._plan_from(plan)

    def details(self, batches: int, checkpoint: Any) -> State:
        step = self._sharding.batch_size * self._sharding.ranks
        taken = self.start.saved["taken"] + (batches - self.first) * step
        return {IS_RESHARDED: True, "order": list(self._order), "taken": taken}


def _listed(batches: list[Any], on_skipped: Any) -> Any:
    return map(np.ndarray.tolist, batches)
