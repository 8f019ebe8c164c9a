"""How to make a loader's batch stage, in the parent and again in each worker."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from seqloader.samplers.orders import Plan
from seqloader.stages.batches import Batches, PlannedBatches
from seqloader.stages.fetching import Fetcher
from seqloader.stages.sampled import SampledBatches
from seqloader.stages.streamed import StreamedBatches
from seqloader.stages.tree import at_epoch


@dataclass(frozen=True)
class MapRecipe:
    dataset: Any
    collate_fn: Any
    batched: bool
    max_errors: int

    def __call__(self, state: tuple[Plan | None, int], index_sampler: Any = None) -> Batches:
        plan, epoch = state
        if plan is None:
            return SampledBatches(self.fetcher(epoch), index_sampler)
        return PlannedBatches(self.fetcher(epoch), plan)

    def fetcher(self, epoch: int) -> Fetcher:
        dataset = at_epoch(self.dataset, epoch)
        return Fetcher(dataset, self.collate_fn, self.batched, self.max_errors, epoch)


@dataclass(frozen=True)
class StreamRecipe:
    dataset: Any
    collate_fn: Any
    batch_size: int | None
    drop_last: bool

    def __call__(self, seed: int | None) -> Batches:
        return StreamedBatches(self.dataset, self.batch_size, self.drop_last, self.collate_fn, seed)


def recipe_for(loader: DataLoader[Any], max_errors: int) -> MapRecipe | StreamRecipe:
    if isinstance(loader.dataset, IterableDataset):
        return StreamRecipe(loader.dataset, loader.collate_fn, loader.batch_size, loader.drop_last)
    batched = loader.batch_sampler is not None
    return MapRecipe(loader.dataset, loader.collate_fn, batched, max_errors)
