"""Turning a loader's settings into its chain of stages, and into what runs the chain."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from seqloader.arguments import non_negative
from seqloader.batches.convert import (
    has_registered_converters,
    pin_memory,
    registered_into_tensors,
    why_not_pin,
)
from seqloader.loader import datapipes
from seqloader.loader.recipes import MapRecipe, StreamRecipe
from seqloader.reports import warn
from seqloader.samplers.by_length import TokenBatchSampler
from seqloader.samplers.epochs import is_ordinary
from seqloader.stages.base import Stage
from seqloader.stages.batches import Batches
from seqloader.stages.mapping import Map
from seqloader.stages.prefetching import LoaderPrefetch
from seqloader.workers.executors import Executor, InCaller, Pool
from seqloader.workers.jobs import WorkerConfig
from seqloader.workers.scheduler import Policy

if TYPE_CHECKING:
    from seqloader.loader.dataloader import DataLoader


def compose(
    batches: Batches,
    executor: Executor,
    settle: Callable[[Any], Any] | None,
    pin: bool,
    under_way: Iterator[Any] | None = None,
) -> Stage:
    """gather → batch → prefetch → tensors → pin, of which `batches` is the first two."""
    chain: Stage = LoaderPrefetch(batches, executor, under_way)
    if settle is not None:
        chain = Map(settle, [chain], "max_errors")
    if under_way is None or has_registered_converters():
        chain = Map(registered_into_tensors, [chain], "tensors")
    return Map(pin_memory, [chain], "pin") if pin else chain


def executor_for(
    loader: "DataLoader[Any]",
    recipe: MapRecipe | StreamRecipe,
    base_seed: int,
    pipe_seed: int | None,
    persistent: bool,
) -> Executor:
    size, depth = loader.num_workers, loader.num_workers * (loader.prefetch_factor or 0)
    if not size:
        datapipes.shard_over_ranks(loader.dataset)
        return InCaller()
    if skips_workers(loader, recipe):
        return InCaller(lookahead=depth)
    hook = datapipes.with_sharding(loader.dataset, pipe_seed, loader.worker_init_fn)
    config = WorkerConfig(recipe, hook, base_seed)
    policy = Policy(depth, loader.in_order or recipe.seed is not None, loader.timeout, persistent)
    threads, context = loader.worker_method == "thread", loader.multiprocessing_context
    return Pool(partial(loader._runtime.roster.hire, size, config, threads, context), policy)


def check_options(loader: "DataLoader[Any]") -> None:
    """Check the options that torch's loader does not have."""
    method, max_errors = loader.worker_method, loader.max_errors
    iterable = isinstance(loader.dataset, IterableDataset)
    if method not in ("multiprocessing", "thread"):
        raise ValueError(f'worker_method must be "multiprocessing" or "thread", not {method!r}')
    if method == "thread" and loader.multiprocessing_context is not None:
        raise ValueError(
            'worker_method="thread" starts no processes. Drop multiprocessing_context.'
        )
    if (
        method == "thread"
        and loader.num_workers
        and (iterable or datapipes.is_datapipe(loader.dataset))
    ):
        raise ValueError(
            'worker_method="thread" cannot read an iterable dataset or a DataPipe: torch keeps one '
            "get_worker_info() per process, so every thread would yield the same samples. Pass "
            'worker_method="multiprocessing" or num_workers=0.'
        )
    non_negative("max_errors", max_errors)
    if max_errors and iterable:
        raise ValueError(
            "max_errors needs a map-style dataset, since a stream cannot go on past an error. "
            "Catch the error inside the dataset's __iter__ instead."
        )
    if is_ordinary(loader.batch_sampler):
        name = type(loader.batch_sampler).__name__
        raise ValueError(f"A {name} yields single indices. Pass it as sampler=, with a batch_size.")
    if isinstance(loader.sampler, TokenBatchSampler) and loader.batch_size is not None:
        raise ValueError("A TokenBatchSampler yields whole batches. Pass it as batch_sampler=.")


def should_pin(loader: "DataLoader[Any]", complain: bool) -> bool:
    if not loader.pin_memory:
        return False
    obstacle = why_not_pin()
    # These start as torch's warnings do, so that users' filters for those still match.
    if complain and loader.pin_memory_device:
        message = f"pin_memory_device is deprecated, so {loader.pin_memory_device!r} is ignored."
        warn(message)
    if complain and obstacle:
        message = f"'pin_memory' argument is set as true but {obstacle}, so batches are not pinned."
        warn(message)
    return obstacle is None


def skips_workers(loader: "DataLoader[Any]", recipe: MapRecipe | StreamRecipe) -> bool:
    if loader.worker_init_fn is not None or isinstance(recipe, StreamRecipe):
        return False
    return recipe.fetcher(0).is_trivial()
