"""The loader's iterator. It makes torch's random draws in torch's order, and runs the chain."""

import warnings
from collections.abc import Iterable, Iterator
from operator import length_hint
from time import perf_counter
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch

from seqloader import torch_internals
from seqloader.batches.collate import is_default_collate
from seqloader.loader.bad_samples import Ledger
from seqloader.loader.chain import check_options, compose, executor_for, should_pin
from seqloader.loader.datapipes import PipeSeeder
from seqloader.loader.recipes import MapRecipe, recipe_for
from seqloader.loader.stats import Meter
from seqloader.samplers.orders import Plan
from seqloader.samplers.stock import draw_seed, next_plan
from seqloader.stages.sampled import SampledBatches

if TYPE_CHECKING:
    from seqloader.loader.dataloader import DataLoader

_PROFILER_NAME = "enumerate(DataLoader)#LoaderIterator.__next__"


class LoaderIterator(torch_internals.BaseIterator):
    """It takes only its type from torch's class.

    It holds no reference to the loader, so dropping a loader stops its persistent workers at once.
    """

    def __init__(self, loader: "DataLoader[Any]") -> None:
        check_options(loader)
        self._sampler = torch_internals.index_sampler(loader)
        self._recipe = recipe_for(loader, loader.max_errors)
        self._max_errors = loader.max_errors
        is_stacked = loader.batch_size is not None and is_default_collate(loader.collate_fn)
        self._stacks_a_stream = is_stacked and not isinstance(self._recipe, MapRecipe)
        self._seeder = PipeSeeder(loader.dataset)
        pipe_seed = self._seeder.reseed(loader.generator)
        self._pin = should_pin(loader, warn=True)
        plan = self._next_plan()
        # A sampler's `iter()` may have effects, so we call it when torch does: here, and again
        # once the workers have started.
        keys = iter(self._sampler) if plan is None else None
        self._seed = draw_seed(loader.generator)
        _check_worker_settings(loader)
        persistent = loader.persistent_workers
        self._executor = executor_for(loader, self._recipe, self._seed, pipe_seed, persistent)
        if loader.num_workers:
            keys = None
            self._seeder.reseed(loader.generator)  # torch draws this, and its workers never see it
        self._begin(loader, plan, keys, None)

    def rewind(self, loader: "DataLoader[Any]") -> bool:
        """Start the next epoch on the same workers, or stop them if they are no longer sound."""
        if not self._executor.is_reusable():
            self._executor.close()
            return False
        self._begin(loader, self._next_plan(), None, self._seeder.reseed(loader.generator))
        return True

    def __next__(self) -> Any:
        meter, start = self._meter, perf_counter()
        try:
            if torch_internals.is_profiling():
                with torch.profiler.record_function(_PROFILER_NAME):
                    batch = next(self._batches)
            else:
                batch = next(self._batches)
        finally:
            meter.latest = perf_counter()
            meter.waiting += meter.latest - start
        meter.batches += 1
        if self._stacks_a_stream:
            meter.count_stacked(batch)
        if self._reported_length is not None and meter.batches > self._reported_length:
            warnings.warn(
                f"Length of IterableDataset {self._recipe.dataset} was reported to be "
                f"{self._reported_length}, but {meter.batches} batches have been fetched. With "
                "workers, check that the dataset uses get_worker_info() to split its samples.",
                stacklevel=2,
            )
        return batch

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled. Pickle the loader.")

    def _next_plan(self) -> Plan | None:
        if isinstance(self._recipe, MapRecipe):
            return next_plan(self._sampler, self._recipe.batched)
        return None

    def _begin(
        self,
        loader: "DataLoader[Any]",
        plan: Plan | None,
        keys: Iterator[Any] | None,
        pipe_seed: int | None,
    ) -> None:
        runtime, ledger = loader._runtime, Ledger(self._max_errors)
        requests: Iterable[Any]
        self._meter = Meter(plan, loader.batch_size or 1)
        if not isinstance(self._recipe, MapRecipe):
            batches = self._recipe(pipe_seed)
            requests = batches.requests()
        else:
            batches = self._recipe((plan, loader._epochs_begun), self._sampler)
            if plan is None:
                assert isinstance(batches, SampledBatches)
                requests = _SamplerRequests(batches, keys, self._meter)
            else:
                requests = plan.batch_numbers()
        loader._epochs_begun += 1
        runtime.plan, runtime.base_seed = plan, self._seed
        runtime.errors, runtime.meter = ledger.errors, self._meter
        self._reported_length = torch_internals.reported_length(loader)
        settle = ledger.settle if self._max_errors else None
        self._batches = iter(compose(batches, self._executor, settle, self._pin, requests))
        self._meter.started_up()

    def _shutdown_workers(self) -> None:
        """Private in torch too, but a common way to stop its persistent workers."""
        self._executor.close()
        self._batches = iter(())


class _SamplerRequests:
    """The requests of a sampler that has to be pulled, counted for the meter as they go by."""

    def __init__(self, batches: SampledBatches, begun: Iterator[Any] | None, meter: Meter) -> None:
        self._batches = batches
        self._keys = begun
        self._meter = meter
        self._recent = batches.keys_before(0)

    def __iter__(self) -> Self:
        # Never `iter()` twice: a sampler may be its own iterator, and rewind.
        self._keys = iter(self._batches.sampler) if self._keys is None else self._keys
        return self

    def __next__(self) -> Any:
        assert self._keys is not None
        keys = next(self._keys)
        self._meter.count_request(length_hint(keys, 1) if self._batches.fetcher.batched else 1)
        return self._batches.request_with_spares(keys, self._recent)


def _check_worker_settings(loader: "DataLoader[Any]") -> None:
    # The types are torch's, which also waits until `iter()` to raise them.
    if loader.timeout and not loader.num_workers:
        raise AssertionError("timeout needs workers. Pass num_workers > 0, or leave timeout at 0.")
    if loader.num_workers and (loader.prefetch_factor or 0) <= 0:
        raise AssertionError(
            f"prefetch_factor must be greater than 0 with workers, not {loader.prefetch_factor}"
        )
