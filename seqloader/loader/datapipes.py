"""Seeding a DataPipe and sharing it out, as torch's loader does.

A DataPipe's shuffles must agree on all workers and ranks, each of which then keeps its own share.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info
from torch.utils.data.graph_settings import apply_sharding

from seqloader.base import torch_internals
from seqloader.base.generators import seed_datapipe
from seqloader.base.seeding import Seeds, SeedStream
from seqloader.loader.config import LoaderConfig
from seqloader.samplers.ranks import is_distributed, world_size_and_rank

StartHook = Callable[[int], object]


class PipeSeeder:
    """Draws the seed that the ranks share for an epoch of an `IterDataPipe`, and applies it."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._group = dist.new_group(backend="gloo") if is_distributed() else None

    def reseed(
        self, generator: torch.Generator | None, seeds: Seeds | None, saved: int | None
    ) -> int:
        if seeds is not None:
            seed = seeds.for_all_ranks().number(SeedStream.SHUFFLE)
        else:
            drawn = torch_internals.share_seed(generator, self._group)
            seed = drawn if saved is None else saved
        seed_datapipe(self._pipe, seed)
        return seed


def prepare_sharing(config: LoaderConfig, seed: int | None) -> StartHook | None:
    """Share out a DataPipe among the ranks now, or return the hook with which each worker will."""
    if config.num_workers:
        return sharing_hook(config, seed)
    apply_sharding(config.dataset, *world_size_and_rank())
    return None


def sharing_hook(config: LoaderConfig, seed: int | None) -> StartHook:
    return _SharingHook(seed, *world_size_and_rank(), config.worker_init_fn)


@dataclass(frozen=True)
class _SharingHook:
    """Seeds a worker's DataPipe, leaves it that worker's share, and calls the user's hook."""

    seed: int | None
    world_size: int
    rank: int
    then: StartHook | None

    def __call__(self, worker: int) -> None:
        info: Any = get_worker_info()
        if self.seed is not None:
            seed_datapipe(info.dataset, self.seed)
        place = worker * self.world_size + self.rank
        apply_sharding(info.dataset, info.num_workers * self.world_size, place)
        if self.then is not None:
            self.then(worker)
