"""How to make a loader's batch stage, in the parent and again in each worker."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch.utils.data import ChainDataset, DistributedSampler, IterableDataset

from seqloader.compat import torch_internals
from seqloader.resuming.samplers import layers_of
from seqloader.samplers.orders import Plan
from seqloader.samplers.ranks import RankedSampler, world_size_and_rank
from seqloader.samplers.stock import goes_by_index
from seqloader.seeding import Seeds, SeedStream
from seqloader.stages.batches import Batches, PlannedBatches
from seqloader.stages.fetching import Fetcher
from seqloader.stages.sampled import SampledBatches
from seqloader.stages.streamed import StreamedBatches, StreamStart
from seqloader.stages.tree import at_epoch, walk

if TYPE_CHECKING:
    from seqloader.loader.dataloader import DataLoader


@dataclass(kw_only=True)
class _Recipe:
    dataset: Any
    collate_fn: Any
    seed: int | None
    rank: int
    told_epoch: int | None = field(default=None, init=False)  # what `dataset` was last set to

    def seeds(self, epoch: int) -> Seeds | None:
        return None if self.seed is None else Seeds(self.seed, epoch, self.rank)

    def tell_epoch(self, epoch: int) -> None:
        """Call the datasets' `set_epoch`, so that whatever it draws is the same in every copy."""
        if seeds := self.seeds(epoch):
            self.told_epoch = epoch
            step = (SeedStream.SET_EPOCH,)
            seeds.for_all_ranks().run(
                threading.current_thread(), step, set_datasets_epoch, self.dataset, epoch
            )

    def _catch_up(self, epoch: int) -> None:
        # Only a persistent worker's copy can be behind.
        if self.told_epoch not in (None, epoch):
            self.tell_epoch(epoch)


@dataclass(kw_only=True)
class MapRecipe(_Recipe):
    batched: bool
    max_errors: int
    may_reshuffle: bool  # whether a pipeline's shuffle or mix moves on with the epoch

    def __call__(self, state: tuple[Plan | None, int], index_sampler: Any = None) -> Batches:
        plan, epoch = state
        self._catch_up(epoch)
        if plan is None:
            return SampledBatches(self.fetcher(epoch), index_sampler)
        return PlannedBatches(self.fetcher(epoch), plan)

    def fetcher(self, epoch: int) -> Fetcher:
        dataset, seeds = at_epoch(self.dataset, epoch, self.may_reshuffle), self.seeds(epoch)
        return Fetcher(dataset, self.collate_fn, self.batched, self.max_errors, epoch, seeds)


@dataclass(kw_only=True)
class StreamRecipe(_Recipe):
    batch_size: int | None
    drop_last: bool

    def __call__(self, start: StreamStart) -> Batches:
        self._catch_up(start.epoch)
        batching = self.batch_size, self.drop_last, self.collate_fn
        return StreamedBatches(self.dataset, *batching, start, self.seeds(start.epoch))


def recipe_for(loader: "DataLoader[Any]") -> MapRecipe | StreamRecipe:
    seed = loader._timeline.seed
    shared: dict[str, Any] = {
        "dataset": loader.dataset,
        "collate_fn": loader.collate_fn,
        "seed": seed,
        "rank": 0 if seed is None else rank_of(loader),
    }
    if isinstance(loader.dataset, IterableDataset):
        return StreamRecipe(**shared, batch_size=loader.batch_size, drop_last=loader.drop_last)
    return MapRecipe(
        **shared,
        batched=loader.batch_sampler is not None,
        max_errors=loader.max_errors,
        may_reshuffle=not goes_by_index(innermost_sampler(loader)),
    )


def innermost_sampler(loader: "DataLoader[Any]") -> Any:
    return layers_of(torch_internals.index_sampler(loader))[-1]


def rank_of(loader: "DataLoader[Any]") -> int:
    """The sampler's if it has one, since ranks that share a model in parts must draw alike."""
    for layer in layers_of(torch_internals.index_sampler(loader)):
        if isinstance(layer, DistributedSampler | RankedSampler):
            return int(getattr(layer, "rank", None) or 0)
    return world_size_and_rank()[1]


def keeps_its_datasets(loader: "DataLoader[Any]") -> bool:
    """Whether the next epoch reads the same copies, rather than new ones of the caller's."""
    return loader.persistent_workers or not loader.num_workers


def set_datasets_epoch(dataset: Any, epoch: int) -> None:
    for part in {id(part): part for part in walk(dataset)}.values():
        if hasattr(type(part), "set_epoch"):
            part.set_epoch(epoch)
        elif isinstance(part, ChainDataset) and isinstance(part.datasets, Sequence):
            for inner in part.datasets:
                set_datasets_epoch(inner, epoch)
