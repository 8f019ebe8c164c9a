"""The chain of stages that a loader is: gather → batch → prefetch → tensors → pin.

A worker cannot be sent the stages below the prefetch for each epoch, as they hold the dataset. So
it gets a `BatchesFactory` once and an `EpochPlan` for each epoch, and makes its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from seqloader.base.seeding import Seeds
from seqloader.batches.convert import pin_memory
from seqloader.loader.config import LoaderConfig
from seqloader.loader.survey import Survey, datasets_with_epochs, set_epochs
from seqloader.reading.tracing.reuse import KeptTraces
from seqloader.samplers.elastic import population_of
from seqloader.stages.base import Stage
from seqloader.stages.batching import BatchOptions, BatchStage, Refusals
from seqloader.stages.epochs import at_epoch
from seqloader.stages.generators import FirstStates
from seqloader.stages.mapping import LoaderTensors, Unpack
from seqloader.stages.mixing import with_edits
from seqloader.stages.pinning import Pin
from seqloader.stages.prefetching import Prefetch
from seqloader.stages.shuffling import blind_to_runs
from seqloader.workers.executor import Executor


class StageStart(Protocol):
    """What one way of choosing samples sends to the workers for an epoch."""

    def stage(self, factory: "BatchesFactory", epoch: int) -> BatchStage: ...


class EpochPlan(NamedTuple):
    """All that differs between one epoch's chain and the next's."""

    epoch: int
    start: StageStart
    dataset_epochs: Sequence[int | None] = ()  # for each of `datasets_with_epochs`
    is_blind_to_runs: bool = False  # for a state of an earlier release
    mix_edits: list[Any] | None = None


@dataclass
class BatchesFactory:
    """Makes an epoch's stages below the prefetch, in the training process and in each worker."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    batch_size: int | None
    drop_last: bool
    max_errors: int
    vectorize: bool
    seed: int | None
    rank: int
    may_reshuffle: bool  # whether a pipeline's shuffle or mix moves on with the epoch
    population: int = 0
    dataset_epochs: Sequence[int | None] = ()  # what this copy's datasets were last set to
    first_states: FirstStates = field(default_factory=dict)  # of a stream's own generators
    traces: KeptTraces = field(default_factory=KeptTraces)
    is_blind_to_runs: bool = False  # in the latest plan
    mix_edits: list[Any] | None = None  # likewise
    drop_errors: bool = False

    @classmethod
    def of(cls, survey: Survey) -> Self:
        config = survey.config
        return cls(
            *(config.dataset, config.collate_fn, config.batched, config.batch_size),
            *(config.drop_last, config.max_errors, config.vectorize, config.seed),
            rank=survey.rank_to_seed(),
            may_reshuffle=not survey.sampling.layers[-1].goes_by_index,
            population=population_of(survey.sampling) if config.max_errors else 0,
            drop_errors=config.drop_errors,
        )

    def __call__(self, plan: EpochPlan) -> BatchStage:
        epoch, start, wanted, self.is_blind_to_runs, self.mix_edits = plan
        if wanted and wanted != self.dataset_epochs:  # this is a persistent worker's copy
            had = dict(enumerate(self.dataset_epochs))
            changes = [None if own == had.get(n) else own for n, own in enumerate(wanted)]
            set_epochs(datasets_with_epochs(self.dataset), changes, Seeds(self.seed or 0, epoch, 0))
            self.dataset_epochs = wanted
        stage = start.stage(self, epoch)
        stage.traces = self.traces
        return stage

    def seeds(self, epoch: int) -> Seeds | None:
        return None if self.seed is None else Seeds(self.seed, epoch, self.rank)

    def dataset_at(self, epoch: int) -> Any:
        """The dataset, with any pipeline in it at that epoch."""
        dataset = blind_to_runs(self.dataset) if self.is_blind_to_runs else self.dataset
        dataset = with_edits(dataset, self.mix_edits) if self.mix_edits else dataset
        return at_epoch(dataset, epoch, self.may_reshuffle)

    def options(self, epoch: int, first: int) -> BatchOptions:
        options = self.batched, self.max_errors, self.seeds(epoch), first, self.vectorize
        return BatchOptions(*options, self.population, self.drop_errors)


def build_chain(
    config: LoaderConfig,
    factory: BatchesFactory,
    plan: EpochPlan,
    executor: Executor,
    record: Callable[[Any], Any] | None,
    refusals: Refusals | None = None,
) -> Stage:
    """One epoch of a loader, as a lazy sequence of batches. Building it starts nothing.

    `record` takes off what a batch may come with: its bad samples, or a stream's checkpoint.
    """
    stage = factory(plan)
    stage.refusals = refusals
    batches: Stage = Prefetch(stage, executor, factory, plan)  # gather → batch → prefetch
    if record is not None:
        batches = Unpack(record, [batches], "checkpoints" if config.is_stream else "max_errors")
    batches = LoaderTensors(batches)
    return Pin(pin_memory, batches) if config.should_pin() else batches
