"""The one look at a loader's sampler and dataset, from which all else about an epoch is decided."""

import math
import threading
from collections.abc import Sequence
from functools import singledispatch
from itertools import chain
from typing import Any, NamedTuple, Self

from torch.utils.data import ChainDataset, DistributedSampler, RandomSampler

from seqloader.base.dispatch import import_plugin
from seqloader.base.seeding import Seeds, SeedStream
from seqloader.base.stdlib import attributes_of
from seqloader.loader.config import LoaderConfig
from seqloader.reading.composites import Wrapper, sources_of, types_in, walk
from seqloader.samplers.elastic import sharing_of
from seqloader.samplers.layers import Layer, Sampling
from seqloader.samplers.phases import check_subsets, has_schedule, would_lose_schedule
from seqloader.samplers.ranks import stated_rank
from seqloader.samplers.shuffling import (
    BlockRandomSampler,
    ChunkSampler,
    SeededRandomSampler,
    ShardSampler,
    shuffled_data,
)
from seqloader.stages.base import Stage
from seqloader.stages.epochs import hides_its_source, moves_with_the_epoch
from seqloader.stages.mixing import ContinuousMix, final_stage, is_thinned

_HOLD_IT_STILL = (
    "make a loader for each epoch n from "
    "torch.utils.data.Subset(pipeline.epoch(n), range(len(pipeline))), which holds it still."
)


class Survey(NamedTuple):
    """A loader's arguments, with what its sampler and its dataset are made of."""

    config: LoaderConfig
    sampling: Sampling
    datasets: list[Any]  # the dataset and its parts, if they have a `set_epoch`
    has_stages: bool  # whether the dataset is or holds a pipeline

    @classmethod
    def of(cls, config: LoaderConfig) -> Self:
        types = types_in(config.dataset)
        return cls(
            config,
            Sampling(config.index_sampler, config.batched),
            datasets_with_epochs(config.dataset, types),
            any(Stage in each.__mro__ for each in types),
        )

    def ranks(self) -> tuple[int, int]:
        """The number of ranks that share the data, and this one."""
        return (1, 0) if self.config.is_sole_reader else self.sampling.ranks()

    def keeps_step(self) -> bool:
        """Whether other ranks may count on this one to have as many batches as they have."""
        ours = [each for each in self.sampling.samplers if isinstance(each, ShardSampler)]
        return self.ranks()[0] > 1 and not any(each.tail == "exact" for each in ours)

    def rank_to_seed(self) -> int:
        """The rank that the seeds of the batches depend on."""
        if self.config.seed is None:
            return 0
        import_plugin(type(dataset := self.config.dataset))
        if is_filtered_by_rank.dispatch(type(dataset))(dataset):
            return 0
        stated = None if any(each.share for each in self.sampling.layers) else stated_rank(dataset)
        return self.ranks()[1] if stated is None else stated

    def check(self) -> None:
        """Refuse a sampler and a dataset that would give wrong batches together."""
        dataset = self.config.dataset
        if has_schedule(dataset):
            check_subsets(dataset)
            for layer in self.sampling.layers:
                self._check_keeps_phases(layer)
            self.check_runs()
        if self.config.seed is not None and hides_its_source(dataset):
            raise ValueError(
                "The processes of seqtools.prefetch follow neither seed= nor the epoch. Give the "
                "loader the sequence under it and num_workers, or use seqloader.prefetch."
            )
        by_index = self.sampling.layers[-1].goes_by_index
        if not self.has_stages or by_index is False or not moves_with_the_epoch(dataset):
            return
        name = type(self.sampling.source).__name__
        if by_index is None:
            raise ValueError(
                "This pipeline's shuffle, mix or packing puts other samples at its indices in each "
                f"epoch, and the {name} that picks them may go by their weights, lengths or "
                f"classes. Use shuffle= or a ShardSampler, take that stage out, or {_HOLD_IT_STILL}"
            )
        if is_thinned(dataset):
            raise ValueError(
                f"A {name} needs the same sample at each index in every epoch, so this mix cannot "
                "move on, and part of a source would never be read. Give the mix a length that "
                f"takes all of each source, or {_HOLD_IT_STILL}"
            )

    def check_runs(self, taken: int = 0) -> None:
        """Refuse steps that would span two runs of a mix, once `taken` samples have been read."""
        stage, sharing = final_stage(self.config.dataset), sharing_of(self.sampling)
        if not (isinstance(stage, ContinuousMix) and stage.run_length > 1 and sharing):
            return
        step = sharing.batch_size * sharing.ranks
        if stage.run_length % step or taken % step:
            raise ValueError(
                f"With {step} samples in a step, over all ranks, some batches would have two "
                f"sources. Use a batch size that gives {math.gcd(stage.run_length, taken)}, or a "
                f"divisor of that, as the mix has run_length={stage.run_length}."
            )

    def check_moves_on(self) -> None:
        """Refuse a later epoch of a class that holds a mix, but cannot pass the epoch on to it."""
        for part in walk(self.config.dataset):
            if isinstance(part, Stage | Wrapper) or hasattr(type(part), "set_epoch"):
                continue
            held: list[Any] = [
                each for each in attributes_of(part).values() if isinstance(each, Wrapper)
            ]
            is_unset = all(each._epoch is None for each in held) and not sources_of(part)
            if held and is_unset and any(map(is_thinned, held)):
                raise ValueError(
                    f"The epoch does not reach the mix inside this {type(part).__name__}, so each "
                    "epoch would take the same part of its sources. Use mix.map() in place of the "
                    "class, or give that a set_epoch(n) which takes mix.epoch(n). If the same "
                    "samples are meant, give it mix.epoch(0)."
                )

    def _check_keeps_phases(self, layer: Layer) -> None:
        """Refuse a sampler that is known to reorder a mix with no regard for its schedule."""
        sampler = layer.sampler
        is_ours = type(sampler) in (SeededRandomSampler, BlockRandomSampler, ShardSampler)
        if is_ours or (type(sampler) is DistributedSampler and self.sampling.is_planned()):
            is_kept = not getattr(sampler, "shuffle", True) or has_schedule(shuffled_data(sampler))
        else:
            is_kept = isinstance(sampler, ShardSampler) or not (
                isinstance(sampler, RandomSampler | ChunkSampler)
                or layer.goes_by_index
                or getattr(sampler, "shuffle", None) is True
            )
        if not is_kept:
            raise would_lose_schedule(
                f"This {type(sampler).__name__}",
                "Use shuffle=True or ShardSampler(the_mix), or make a mix with plain weights and a "
                "loader for each phase.",
            )


@singledispatch
def is_filtered_by_rank(stream: object) -> bool:
    """Whether every rank reads all of a stream and keeps its share, so that all must draw alike."""
    return False


def datasets_with_epochs(dataset: object, types: set[type] | None = None) -> list[Any]:
    """A dataset and those in it, each once, if they have a `set_epoch`.

    The types of its parts, which are quick to find, spare most datasets the walk.
    """
    types = types or types_in(dataset)
    if not any(hasattr(cls, "set_epoch") or ChainDataset in cls.__mro__ for cls in types):
        return []
    found = []
    for part in walk(dataset):
        if hasattr(type(part), "set_epoch"):
            found.append(part)
        elif isinstance(part, ChainDataset) and isinstance(part.datasets, Sequence):
            found += chain.from_iterable(map(datasets_with_epochs, part.datasets))
    return list({id(part): part for part in found}.values())


def set_epochs(datasets: Sequence[Any], epochs: Sequence[int | None], seeds: Seeds) -> None:
    """Call the datasets' `set_epoch`, under seeds that make it draw alike in every copy."""

    def set_each() -> None:
        for dataset, epoch in zip(datasets, epochs, strict=False):
            if epoch is not None:
                dataset.set_epoch(epoch)

    seeds.run(threading.current_thread(), (SeedStream.SET_EPOCH,), set_each)
