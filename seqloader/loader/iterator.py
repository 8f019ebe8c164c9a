"""The loader's iterator. It makes torch's random draws in torch's order, and iterates the chain."""

import threading
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NoReturn

import torch
from torch.utils.data import IterDataPipe

from seqloader.base import torch_internals
from seqloader.base.generators import draw_seed, may_seed_generators
from seqloader.base.seeding import Seeds, SeedStream, warn_of_unseeded_draws
from seqloader.loader.chain import BatchesFactory, build_chain
from seqloader.loader.config import LoaderConfig
from seqloader.loader.datapipes import PipeSeeder
from seqloader.loader.epochs import LoaderEpochs
from seqloader.loader.position import EpochIterator, History, end_epoch
from seqloader.loader.progress import IndexedProgress, Progress, Start, first_sample
from seqloader.loader.resharded import ReshardedProgress, goes_by_saved_order
from seqloader.loader.sampled import SampledProgress
from seqloader.loader.streamed import StreamProgress
from seqloader.loader.workers import executor_for
from seqloader.samplers.inspection import next_plan
from seqloader.workers.executor import PoolRegistry, Run
from seqloader.workers.jobs import INTERRUPTED

_PROFILER_NAME = "enumerate(DataLoader)#LoaderIterator.__next__"


def progress_for(
    config: LoaderConfig, start: Start, seeds: Seeds | None, previous: Progress | None
) -> Progress:
    """An epoch that is about to begin, in the way in which this loader chooses its samples."""
    if config.is_stream:
        return StreamProgress(config, start, previous)
    if goes_by_saved_order(config, start.saved):
        return ReshardedProgress(config, start, seeds)
    plan = next_plan(config.index_sampler, config.batched, first_sample(config, start))
    if plan is None:
        return SampledProgress(config, start, seeds)
    return IndexedProgress(config, start, seeds, plan)


class LoaderIterator(torch_internals.BaseIterator, EpochIterator):
    """Iterates one epoch. It subclasses torch's iterator only because Lightning checks for that.

    It holds no reference to the loader, so dropping a loader stops its persistent workers at once.
    """

    _history: History
    _run: Run | None
    _batches: Iterator[Any]

    def __init__(self, config: LoaderConfig, epochs: LoaderEpochs, pools: PoolRegistry) -> None:
        config.check_at_iter()
        self._config, self._epochs, self._pools = config, epochs, pools
        dataset = config.dataset
        self._pipe = PipeSeeder(dataset) if isinstance(dataset, IterDataPipe) else None
        self._begin_on_new_workers()

    def rewind(self, config: LoaderConfig) -> bool:
        """Start the next epoch on the same workers, or stop them if they will not do."""
        if self._epochs.loaded is not None or not self._executor.is_reusable():
            self._executor.close()
            return False
        # As in torch, the workers keep all the other settings that they started with.
        self._config = self._config._replace(
            generator=config.generator, reported_length=config.reported_length
        )
        progress = self._prepare()
        pipe_seed = self._seed_pipe(self._factory.seeds(progress.start.epoch))
        progress.worker_seeds = self._progress.worker_seeds[0], pipe_seed
        self._begin(progress, pipe_seed)
        return True

    def __next__(self) -> Any:
        try:
            if self._needs_checks:
                self._check_seeding()
            progress, stats, asked_at = self._progress, self._progress.stats, perf_counter()
            try:
                if torch_internals.is_profiling():
                    with torch.profiler.record_function(_PROFILER_NAME):
                        batch = next(self._batches)
                else:
                    batch = next(self._batches)
            except StopIteration:
                progress.has_ended = True
                end_epoch(self._history)
                raise
            finally:
                stats.latest = now = perf_counter()  # a call would show on small batches
                stats.waiting += now - asked_at
            stats.batches += 1
            # Not `append`: Python looks for signals after a call, and Ctrl-C would lose a batch
            # that has been counted.
            self._history += (progress.position(self._run.taken),)  # type: ignore[union-attr]
            return batch
        except Exception:
            raise
        except BaseException:
            self._run, self._batches = None, INTERRUPTED
            raise

    def __len__(self) -> int:
        return len(self._config.index_sampler) - self._config.skipped

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled. Pickle the loader.")

    def start(self) -> None:
        self._follows_sampler = False

    def finish(self) -> bool:
        end_epoch(self._history)
        return True

    def _begin_on_new_workers(self) -> None:
        config, self._factory = self._config, BatchesFactory.of(self._config)
        if config.is_stream and not config.num_workers:
            self._factory.first_states = self._epochs.first_states
        progress = self._prepare()
        seeds, saved = self._factory.seeds(progress.start.epoch), progress.start.saved
        saved_seed, saved_pipe_seed = saved.get("seeds") or (None, None)
        pipe_seed = self._seed_pipe(seeds, saved_pipe_seed)
        progress.open()
        if saved_seed is None or "batches" in saved or not config.persistent_workers:
            drawn = seeds.number(SeedStream.WORKERS) if seeds else draw_seed(config.generator)
            saved_seed = saved_seed if "batches" in saved and saved_seed is not None else drawn
        progress.worker_seeds = saved_seed, pipe_seed
        self._executor = executor_for(config, self._pools, *progress.worker_seeds)
        if config.num_workers and seeds is None:
            # torch draws this seed, which its workers never see, and opens its sampler again.
            self._seed_pipe(None)
            progress.reopen_later()
        self._begin(progress, pipe_seed=None)

    def _prepare(self) -> Progress:
        """The next epoch, with the samplers and datasets set to it."""
        self._run, self._batches = None, INTERRUPTED  # until the epoch has begun
        config, start = self._config, self._epochs.prepare(self._config)
        seeds = self._factory.seeds(start.epoch)
        if seeds is not None:
            self._factory.dataset_epochs = ()  # each is told, whatever it was told before
            self._factory.set_epochs(start.epoch, start.dataset_epochs)
        self._factory.dataset_epochs = start.dataset_epochs
        return progress_for(config, start, seeds, self._epochs.latest)

    def _begin(self, progress: Progress, pipe_seed: int | None) -> None:
        config, self._progress = self._config, progress
        self._needs_checks = self._follows_sampler = config.seed is not None
        self._owner = None if config.num_workers else threading.current_thread()
        if config.seed is not None and config.has_threads:
            warn_of_unseeded_draws("This loader's workers are threads")
        try:
            plan = progress.plan(pipe_seed)
            chain = build_chain(config, self._factory, plan, self._executor, progress.recorder())
            self._run, self._batches = progress.iterate(chain)
        finally:
            self._epochs.note_samplers(config.index_sampler)
        self._history = self._epochs.begin(progress)
        progress.stats.waited_since(progress.stats.start)

    def _check_seeding(self) -> None:
        """For a seeded loader: take up a late change of epoch, and warn of a change of thread."""
        if self._follows_sampler and self._epochs.latest is self._progress:
            # Lightning sets the first epoch only after it has called `iter()`.
            epoch = self._epochs.set_from_outside(self._config)
            if epoch not in (None, self._progress.start.epoch) and not self.rewind(self._config):
                self._begin_on_new_workers()
            self._epochs.take_outside_epoch(self._config)
        self._follows_sampler = False
        if self._owner is not None and not may_seed_generators(self._owner):
            self._owner = None
            warn_of_unseeded_draws("This loader has no workers and is read by another thread")
        self._needs_checks = self._owner is not None

    def _seed_pipe(self, seeds: Seeds | None, saved: int | None = None) -> int | None:
        return self._pipe.reseed(self._config.generator, seeds, saved) if self._pipe else None

    def _shutdown_workers(self) -> None:
        """Stop the workers. It is private in torch too, but programs call it."""
        self._executor.close()
        self._run, self._batches = None, iter(())
