"""The loader's iterator. It makes torch's random draws in torch's order, and runs the chain."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from seqloader import torch_internals
from seqloader.loader.bad_samples import Ledger
from seqloader.loader.chain import check_options, compose, executor_for, should_pin
from seqloader.loader.datapipes import PipeSeeder
from seqloader.loader.recipes import MapRecipe, recipe_for
from seqloader.samplers.orders import Plan
from seqloader.samplers.stock import draw_seed, next_plan

if TYPE_CHECKING:
    from seqloader.loader.dataloader import DataLoader


class LoaderIterator(torch_internals.BaseIterator):
    """It takes only its type from torch's class.

    It holds no reference to the loader, so dropping a loader stops its persistent workers at once.
    """

    def __init__(self, loader: "DataLoader[Any]") -> None:
        check_options(loader)
        self._sampler = torch_internals.index_sampler(loader)
        self._recipe = recipe_for(loader, loader.max_errors)
        self._max_errors = loader.max_errors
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
        if torch_internals.is_profiling():
            with torch.profiler.record_function("enumerate(DataLoader)#LoaderIterator.__next__"):
                batch = next(self._batches)
        else:
            batch = next(self._batches)
        self._delivered += 1
        if self._reported_length is not None and self._delivered > self._reported_length:
            warnings.warn(
                f"Length of IterableDataset {self._recipe.dataset} was reported to be "
                f"{self._reported_length}, but {self._delivered} batches have been fetched. With "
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
        requests: Iterable[Any]
        if not isinstance(self._recipe, MapRecipe):
            batches, requests = self._recipe(pipe_seed), repeat(None)
        elif plan is not None:
            batches, requests = self._recipe(plan), plan.batch_numbers()
        else:
            batches = self._recipe(None, self._sampler)
            requests = self._sampler if keys is None else _Resumed(keys)
        ledger = Ledger(self._max_errors)
        runtime = loader._runtime
        runtime.plan, runtime.base_seed, runtime.errors = plan, self._seed, ledger.errors
        self._delivered = 0
        self._reported_length = torch_internals.reported_length(loader)
        self._batches = iter(compose(batches, self._executor, ledger, self._pin, requests))


class _Resumed:
    """An iterator that is under way. A sampler may be its own iterator, and rewind on `iter()`."""

    def __init__(self, keys: Iterator[Any]) -> None:
        self._keys = keys

    def __iter__(self) -> Iterator[Any]:
        return self._keys


def _check_worker_settings(loader: "DataLoader[Any]") -> None:
    # The types are torch's, which also waits until `iter()` to raise them.
    if loader.timeout and not loader.num_workers:
        raise AssertionError("timeout needs workers. Pass num_workers > 0, or leave timeout at 0.")
    if loader.num_workers and (loader.prefetch_factor or 0) <= 0:
        raise AssertionError(
            f"prefetch_factor must be greater than 0 with workers, not {loader.prefetch_factor}"
        )
