"""The loader's iterator. It makes torch's random draws in torch's order, and runs the chain."""

import threading
import weakref
from collections.abc import Iterator
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from seqloader.batches.collate import is_default_collate
from seqloader.compat import torch_internals
from seqloader.loader.bad_samples import Ledger
from seqloader.loader.chain import check_options, compose, executor_for, should_pin
from seqloader.loader.datapipes import PipeSeeder
from seqloader.loader.recipes import MapRecipe, keeps_its_datasets, recipe_for
from seqloader.loader.stats import Meter
from seqloader.reports import warn
from seqloader.resuming.courses import Course, PlannedCourse
from seqloader.resuming.pulled import PulledCourse
from seqloader.resuming.streams import StreamCourse
from seqloader.samplers.stock import next_plan
from seqloader.seeding import SeedStream, draw_seed, may_seed_generators, warn_of_unseeded_draws
from seqloader.workers.executors import Run

if TYPE_CHECKING:
    from seqloader.loader.dataloader import DataLoader

_PROFILER_NAME = "enumerate(DataLoader)#LoaderIterator.__next__"


class LoaderIterator(torch_internals.BaseIterator):
    """It takes only its type from torch's class.

    It holds no reference to the loader, so dropping a loader stops its persistent workers at once.
    """

    _seed: int  # the workers' base seed
    _run: Run
    _batches: Iterator[Any]
    _unstarted: "weakref.ref[DataLoader[Any]] | None"  # a seeded loader, until the first `next()`
    _seeded_in: threading.Thread | None  # until it has warned that it is read from another thread

    def __init__(self, loader: "DataLoader[Any]") -> None:
        check_options(loader)
        self._sampler: Any = torch_internals.index_sampler(loader)
        self._recipe = recipe_for(loader)
        is_stacked = loader.batch_size is not None and is_default_collate(loader.collate_fn)
        self._stacks_a_stream = is_stacked and not isinstance(self._recipe, MapRecipe)
        self._seeder = PipeSeeder(loader.dataset)
        self._pin = should_pin(loader, complain=True)
        _check_worker_settings(loader)
        course = self._course_for(loader)
        saved, seeds = course.start.saved, self._recipe.seeds(course.start.epoch)
        base_seed, pipe_seed = saved.get("seeds") or (None, None)
        pipe_seed = self._seeder.reseed(loader.generator, seeds, pipe_seed)
        course.open()
        drawn = draw_seed(loader.generator) if seeds is None else seeds.number(SeedStream.WORKERS)
        self._seed = drawn if base_seed is None else base_seed
        persistent = loader.persistent_workers
        self._executor = executor_for(loader, self._recipe, self._seed, pipe_seed, persistent)
        if loader.num_workers and seeds is None:
            # torch draws this seed, which its workers never see, and opens its sampler again.
            self._seeder.reseed(loader.generator)
            course.reopen_later()
        self._launch(loader, course, pipe_seed, is_first=True)

    def rewind(self, loader: "DataLoader[Any]") -> bool:
        """Start the next epoch on the same workers, or stop them if they will not do."""
        if loader._timeline.loaded is not None or not self._executor.is_reusable():
            self._executor.close()
            return False
        course = self._course_for(loader)
        pipe_seed = self._seeder.reseed(loader.generator, self._recipe.seeds(course.start.epoch))
        self._launch(loader, course, pipe_seed, is_first=False)
        return True

    def __next__(self) -> Any:
        if self._unstarted is not None:
            self._follow_the_sampler(self._unstarted())
        if self._seeded_in is not None and not may_seed_generators(self._seeded_in):
            self._seeded_in = None
            warn_of_unseeded_draws("This loader has no workers and is read by another thread")
        meter, start = self._meter, perf_counter()
        try:
            if torch_internals.is_profiling():
                with torch.profiler.record_function(_PROFILER_NAME):
                    batch = next(self._batches)
            else:
                batch = next(self._batches)
        except StopIteration:
            self._course.has_ended = True
            raise
        finally:
            meter.latest = perf_counter()
            meter.waiting += meter.latest - start
        meter.batches += 1
        self._course.taken = self._run.taken
        if self._stacks_a_stream:
            meter.count_stacked(batch)
        if self._reported_length is not None and meter.batches > self._reported_length:
            warn(
                f"Length of IterableDataset {self._recipe.dataset} was reported to be "
                f"{self._reported_length}, but {meter.batches} batches have been fetched. With "
                "workers, check that the dataset uses get_worker_info() to split its samples."
            )
        return batch

    def __len__(self) -> int:
        return len(self._sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled. Pickle the loader.")

    def _follow_the_sampler(self, loader: "DataLoader[Any] | None") -> None:
        """Lightning sets the epoch of a resumed run only after it has called `iter()`."""
        if loader is not None and loader._runtime.course is self._course:
            told = loader._timeline.told_epoch(loader)
            if told not in (None, self._course.start.epoch) and not self.rewind(loader):
                LoaderIterator.__init__(self, loader)
            loader._timeline.note_samplers(loader)
        self._unstarted = None

    def _course_for(self, loader: "DataLoader[Any]") -> Course:
        start, recipe = loader._timeline.begin(loader, loader._runtime.course), self._recipe
        seeds = recipe.seeds(start.epoch)
        recipe.tell_epoch(start.epoch)
        if not isinstance(recipe, MapRecipe):
            previous = loader._runtime.course if keeps_its_datasets(loader) else None
            return StreamCourse(start, seeds, recipe.dataset, loader.num_workers, previous)
        if (plan := next_plan(self._sampler, recipe.batched)) is None:
            return PulledCourse(start, seeds, self._sampler)
        return PlannedCourse(start, seeds, self._sampler, plan)

    def _launch(
        self, loader: "DataLoader[Any]", course: Course, pipe_seed: int | None, is_first: bool
    ) -> None:
        runtime, ledger = loader._runtime, Ledger(loader.max_errors)
        self._course, self._meter = course, Meter(course, loader.batch_size or 1)
        course.seeds = self._seed, pipe_seed
        batches, requests = course.launch(self._recipe, None if is_first else pipe_seed)
        runtime.course, runtime.errors, runtime.meter = course, ledger.errors, self._meter
        self._reported_length = torch_internals.reported_length(loader)
        is_seeded = self._recipe.seed is not None
        self._unstarted = weakref.ref(loader) if is_seeded else None
        self._seeded_in = (
            threading.current_thread() if is_seeded and not loader.num_workers else None
        )
        if is_seeded and loader.num_workers and loader.worker_method == "thread":
            warn_of_unseeded_draws("This loader's workers are threads")
        self._run = course.opening(partial(self._executor.run, batches, requests))
        loader._timeline.note_samplers(loader)
        settle = ledger.settle if loader.max_errors else None
        items = course.follow(self._run)
        self._batches = iter(compose(batches, self._executor, settle, self._pin, items))
        self._meter.started_up()

    def _start_epoch(self) -> None:
        """For a wrapper, whose later epochs the sampler may be told before we are read."""
        self._unstarted = None

    def _end_epoch(self) -> bool:
        """For a wrapper that will read no further, so that the state moves on to the next."""
        self._course.set_aside()
        return True

    def _shutdown_workers(self) -> None:
        """Private in torch too, but a common way to stop its persistent workers."""
        self._executor.close()
        self._batches = iter(())
        vars(self).pop("_run", None)


def _check_worker_settings(loader: "DataLoader[Any]") -> None:
    # The types are torch's, which also waits until `iter()` to raise them.
    if loader.timeout and not loader.num_workers:
        raise AssertionError("timeout needs workers. Pass num_workers > 0, or leave timeout at 0.")
    if loader.num_workers and (loader.prefetch_factor or 0) <= 0:
        raise AssertionError(
            f"prefetch_factor must be greater than 0 with workers, not {loader.prefetch_factor}"
        )
