"""The chain of stages that a loader is: gather → batch → prefetch → tensors → pin."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any, NamedTuple, Self

from torch.utils.data import ChainDataset

from seqloader.base.seeding import Seeds, SeedStream
from seqloader.batches.convert import pin_memory
from seqloader.compat.tags import stored_as
from seqloader.loader.config import LoaderConfig
from seqloader.orders.order import Plan
from seqloader.reading.composites import types_in, walk
from seqloader.samplers.inspection import goes_by_index, layers_of, unshuffled_plan
from seqloader.stages.base import SamplerGather, Stage
from seqloader.stages.batching import Batch, BatchOptions, BatchStage
from seqloader.stages.epochs import at_epoch
from seqloader.stages.generators import FirstStates
from seqloader.stages.mapping import LoaderTensors, Unpack
from seqloader.stages.pinning import Pin
from seqloader.stages.prefetching import Prefetch
from seqloader.stages.sampled import Pulls, SampledBatch
from seqloader.stages.streamed import StreamBatch, StreamStart
from seqloader.workers.executor import Executor


@stored_as("SamplerStart")
@dataclass(frozen=True)
class SamplerStart:
    """Where the keys of an epoch come from, under a sampler that has to be pulled."""

    sampler: Any = None
    pulls: Pulls | None = None
    first: int = 0  # the number of the first batch

    def __getstate__(self) -> None:
        return None  # a worker gets the keys with each job, and never the sampler


@stored_as("EpochPlan")
class EpochPlan(NamedTuple):
    """All that differs between one epoch's chain and the next's. It is sent to each worker."""

    epoch: int
    start: Plan | SamplerStart | StreamStart
    dataset_epochs: Sequence[int | None] = ()  # for each of `datasets_with_epochs`


@stored_as("BatchesFactory")
@dataclass
class BatchesFactory:
    """Makes an epoch's stages below the prefetch: in the caller, and again in each worker."""

    dataset: Any
    collate_fn: Any
    batched: bool
    batch_size: int | None
    drop_last: bool
    max_errors: int
    vectorize: bool
    seed: int | None
    rank: int
    may_reshuffle: bool  # whether a pipeline's shuffle or mix moves on with the epoch
    dataset_epochs: Sequence[int | None] = ()  # what this copy's datasets were last set to
    first_states: FirstStates = field(default_factory=dict)  # of a stream's own generators

    @classmethod
    def of(cls, config: LoaderConfig) -> Self:
        sampler = config.index_sampler
        return cls(
            *(config.dataset, config.collate_fn, config.batched, config.batch_size),
            *(config.drop_last, config.max_errors, config.vectorize, config.seed),
            rank=0 if config.seed is None else config.rank_to_seed(),
            may_reshuffle=not goes_by_index(layers_of(sampler)[-1]),
        )

    def __call__(self, plan: EpochPlan) -> BatchStage:
        epoch, start, dataset_epochs = plan
        if dataset_epochs and dataset_epochs != self.dataset_epochs:
            self.set_epochs(epoch, dataset_epochs)  # this is a persistent worker's copy
        seeds = self.seeds(epoch)
        if isinstance(start, StreamStart):
            batching = self.batch_size, self.drop_last, self.collate_fn
            return StreamBatch(self.dataset, *batching, start, seeds, self.first_states)
        dataset = at_epoch(self.dataset, epoch, self.may_reshuffle)
        options = BatchOptions(self.batched, self.max_errors, seeds, start.first, self.vectorize)
        if isinstance(start, SamplerStart):
            return SampledBatch(dataset, self.collate_fn, options, start.sampler, start.pulls)
        samples = SamplerGather(dataset, start.order)
        return Batch(samples, start.batch_size, start.drop_last, self.collate_fn, options)

    def seeds(self, epoch: int) -> Seeds | None:
        return None if self.seed is None else Seeds(self.seed, epoch, self.rank)

    def set_epochs(self, epoch: int, dataset_epochs: Sequence[int | None]) -> None:
        """Call the datasets' `set_epoch`, under a seed that makes it draw alike in every copy."""

        def set_each() -> None:
            parts, last = (
                datasets_with_epochs(self.dataset),
                chain(self.dataset_epochs, repeat(None)),
            )
            for part, wanted, had in zip(parts, dataset_epochs, last, strict=False):
                if wanted not in (None, had):
                    part.set_epoch(wanted)

        seeds = Seeds(self.seed or 0, epoch, rank=0)
        if dataset_epochs:
            seeds.run(threading.current_thread(), (SeedStream.SET_EPOCH,), set_each)
        self.dataset_epochs = dataset_epochs


def build_chain(
    config: LoaderConfig,
    factory: BatchesFactory,
    plan: EpochPlan,
    executor: Executor,
    record: Callable[[Any], Any] | None,
) -> Stage:
    """One epoch of a loader, as a lazy sequence of batches. Building it starts nothing.

    `record` takes off what a batch may come with: its bad samples, or a stream's checkpoint.
    """
    batches: Stage = Prefetch(factory(plan), executor, factory, plan)  # gather → batch → prefetch
    if record is not None:
        batches = Unpack(record, [batches], "checkpoints" if config.is_stream else "max_errors")
    batches = LoaderTensors(batches)
    return Pin(pin_memory, batches) if config.should_pin() else batches


def unshuffled_start(config: LoaderConfig) -> Plan | SamplerStart | StreamStart:
    """The start of an epoch that is only looked at, and so neither draws nor pulls the sampler."""
    if config.is_stream:
        return StreamStart()
    sampler = config.index_sampler
    return unshuffled_plan(sampler, config.batched) or SamplerStart(sampler)


def datasets_with_epochs(dataset: Any) -> list[Any]:
    """A dataset and those in it, each once, if they have a `set_epoch`."""
    types = types_in(dataset)
    if not any(hasattr(cls, "set_epoch") or issubclass(cls, ChainDataset) for cls in types):
        return []
    found = []
    for part in walk(dataset):
        if hasattr(type(part), "set_epoch"):
            found.append(part)
        elif isinstance(part, ChainDataset) and isinstance(part.datasets, Sequence):
            found += chain.from_iterable(map(datasets_with_epochs, part.datasets))
    return list({id(part): part for part in found}.values())
