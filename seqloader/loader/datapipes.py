"""The seeding and sharding that torch's loader does for DataPipes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, MapDataPipe, get_worker_info
from torch.utils.data.graph_settings import apply_sharding

from seqloader.compat import torch_internals
from seqloader.samplers.ranks import is_distributed, world_size_and_rank
from seqloader.seeding import Seeds, SeedStream, seed_datapipe

StartHook = Callable[[int], object]


class PipeSeeder:
    """Draws the seed that the ranks share for an epoch. For other datasets it does nothing."""

    def __init__(self, dataset: Any) -> None:
        self._pipe = dataset if isinstance(dataset, IterDataPipe) else None
        distributed = self._pipe is not None and is_distributed()
        self._group = dist.new_group(backend="gloo") if distributed else None

    def reseed(
        self,
        generator: torch.Generator | None,
        seeds: Seeds | None = None,
        saved: int | None = None,
    ) -> int | None:
        if self._pipe is None:
            return None
        if seeds is not None:
            seed = seeds.for_all_ranks().number(SeedStream.SHUFFLE)
        else:
            drawn = torch_internals.share_seed(generator, self._group)
            seed = drawn if saved is None else saved
        seed_datapipe(self._pipe, seed)
        return seed


def shard_over_ranks(dataset: Any) -> None:
    """Prepare a DataPipe to be read without workers."""
    if is_datapipe(dataset):
        apply_sharding(dataset, *world_size_and_rank())


def with_sharding(dataset: Any, seed: int | None, hook: StartHook | None) -> StartHook | None:
    """`hook`, for a DataPipe preceded by seeding it and sharding it over ranks and workers."""
    return _ShardingHook(seed, *world_size_and_rank(), hook) if is_datapipe(dataset) else hook


def is_datapipe(dataset: Any) -> bool:
    return isinstance(dataset, IterDataPipe | MapDataPipe)


@dataclass(frozen=True)
class _ShardingHook:
    seed: int | None
    world_size: int
    rank: int
    then: StartHook | None

    def __call__(self, worker: int) -> None:
        info: Any = get_worker_info()
        if self.seed is not None:
            seed_datapipe(info.dataset, self.seed)
        shard = worker * self.world_size + self.rank
        apply_sharding(info.dataset, info.num_workers * self.world_size, shard)
        if self.then is not None:
            self.then(worker)
