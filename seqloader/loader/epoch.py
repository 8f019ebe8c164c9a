"""One epoch of a loader, from `iter()` to its last batch."""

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
from seqloader.loader.clock import LoaderClock
from seqloader.loader.config import LoaderConfig
from seqloader.loader.datapipes import PipeSeeder
from seqloader.loader.keys import Keys, Start
from seqloader.loader.planned import PlannedKeys
from seqloader.loader.position import EpochIterator, History, end_epoch
from seqloader.loader.pulled import PulledKeys
from seqloader.loader.saved_order import SavedOrderKeys, goes_by_saved_order
from seqloader.loader.streamed import StreamKeys
from seqloader.loader.survey import Survey
from seqloader.loader.workers import executor_for
from seqloader.reading.tracing.reuse import KeptTraces
from seqloader.stages.generators import FirstStates
from seqloader.workers.executor import PoolRegistry, Run
from seqloader.workers.jobs import INTERRUPTED

_PROFILER_NAME = "enumerate(DataLoader)#Epoch.__next__"


def keys_for(survey: Survey, start: Start, seeds: Seeds | None, previous: Keys | None) -> Keys:
    """An epoch's keys, in the way in which this loader chooses its samples."""
    if survey.config.is_stream:
        return StreamKeys(survey, start, previous)
    if start.course.holes(start.epoch) or goes_by_saved_order(survey.sampling, start.saved):
        return SavedOrderKeys(survey, start, seeds)
    return (PlannedKeys if survey.sampling.is_planned() else PulledKeys)(survey, start, seeds)


class Epoch(torch_internals.BaseIterator, EpochIterator):
    """A loader's iterator. It builds the epoch's chain, iterates it, and moves the clock.

    With persistent workers it is rewound for each later epoch, as torch's is. It holds no reference
    to the loader, so dropping a loader stops those workers at once. It subclasses torch's iterator
    only because Lightning checks for that.
    """

    _keys: Keys
    _history: History
    _run: Run | None
    _batches: Iterator[Any]

    def __init__(
        self,
        survey: Survey,
        clock: LoaderClock,
        pools: PoolRegistry,
        first_states: FirstStates,
        traces: KeptTraces,
    ) -> None:
        config = survey.config
        config.check_at_iter()
        survey.check()
        self._survey, self._clock, self._pools = survey, clock, pools
        self._first_states, self._traces = first_states, traces
        is_pipe = isinstance(config.dataset, IterDataPipe)
        self._pipe = PipeSeeder(config.dataset) if is_pipe else None
        self._begin(on_new_workers=True)

    def rewind(self, config: LoaderConfig) -> bool:
        """Start the next epoch on the same workers, or stop them if they will not do."""
        if self._clock.loaded is not None or not self._executor.is_reusable():
            self._executor.close()
            return False
        # As in torch, the workers keep all the other settings that they started with.
        fresh = {"generator": config.generator, "reported_length": config.reported_length}
        self._survey = Survey.of(self._survey.config._replace(**fresh))  # type: ignore[arg-type]
        self._begin(on_new_workers=False)
        return True

    def _begin(self, on_new_workers: bool) -> None:
        survey, clock, config = self._survey, self._clock, self._survey.config
        self._run, self._batches = None, INTERRUPTED  # until the epoch has begun
        if on_new_workers:
            self._factory = BatchesFactory.of(survey)
            if not config.num_workers:
                self._factory.first_states, self._factory.traces = self._first_states, self._traces
        start = clock.prepare(survey)
        if start.epoch and not (clock.latest and clock.latest.start.epoch):
            survey.check_moves_on()
        self._factory.dataset_epochs, seeds = start.dataset_epochs, self._factory.seeds(start.epoch)
        keys = keys_for(survey, start, seeds, clock.latest)
        pipe_seed = None
        if on_new_workers:
            self._choose_workers(keys, seeds)
        else:
            pipe_seed = self._seed_pipe(seeds)
            keys.worker_seeds = self._keys.worker_seeds[0], pipe_seed
        self._keys = keys
        self._needs_checks = self._follows_sampler = seeds is not None
        self._owner = None if config.num_workers else threading.current_thread()
        if seeds is not None and config.has_threads:
            warn_of_unseeded_draws("This loader's workers are threads")
        try:
            plan = keys.plan(pipe_seed)
            chain = build_chain(
                config, self._factory, plan, self._executor, keys.recorder(), keys.refusals
            )
            self._run, self._batches = keys.iterate(chain)
        except BaseException:
            clock.note_samplers(survey.sampling)  # which may have moved on, though nobody set them
            raise
        self._history = clock.commit(keys)
        keys.stats.waited_since(keys.stats.start)

    def _choose_workers(self, keys: Keys, seeds: Seeds | None) -> None:
        """Draw the seeds that torch's loader draws as it starts workers, in its order."""
        config, saved = self._survey.config, keys.start.saved
        base_seed, saved_pipe_seed = saved.get("seeds") or (None, None)
        pipe_seed = self._seed_pipe(seeds, saved_pipe_seed)
        keys.open()
        is_resumed = "batches" in saved
        if base_seed is None or is_resumed or not config.persistent_workers:
            drawn = seeds.number(SeedStream.WORKERS) if seeds else draw_seed(config.generator)
            base_seed = base_seed if is_resumed and base_seed is not None else drawn
        keys.worker_seeds = base_seed, pipe_seed
        self._executor = executor_for(self._survey, self._pools, base_seed, pipe_seed)
        if config.num_workers and seeds is None:
            # torch draws this seed, which its workers never see, and opens its sampler again.
            self._seed_pipe(None)
            keys.reopen_later()

    def __next__(self) -> Any:
        try:
            if self._needs_checks:
                self._check_seeding()
            keys, stats, asked_at = self._keys, self._keys.stats, perf_counter()
            try:
                if torch_internals.is_profiling():
                    with torch.profiler.record_function(_PROFILER_NAME):
                        batch = next(self._batches)
                else:
                    batch = next(self._batches)
            except StopIteration:
                keys.has_ended = True
                end_epoch(self._history)
                raise
            finally:
                stats.latest = now = perf_counter()  # a call would show on small batches
                stats.waiting += now - asked_at
            stats.batches += 1
            # Not `append`: Python looks for signals after a call, and Ctrl-C would lose a batch
            # that has been counted.
            self._history += (keys.position(self._run.taken),)  # type: ignore[union-attr]
            return batch
        except Exception:
            raise
        except BaseException:
            self._run, self._batches = None, INTERRUPTED
            raise

    def __len__(self) -> int:
        return len(self._survey.sampling.outer) - self._survey.sampling.skipped

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled. Pickle the loader.")

    def start(self) -> None:
        self._follows_sampler = False

    def finish(self) -> bool:
        end_epoch(self._history)
        return True

    def _check_seeding(self) -> None:
        """For a seeded loader: take up a late change of epoch, and warn of a change of thread."""
        if self._follows_sampler and self._clock.latest is self._keys:
            # Lightning sets the first epoch only after it has called `iter()`.
            epoch = self._clock.outside_epoch(self._survey)
            if epoch == self._keys.start.epoch:
                self._clock.confirm(self._keys)
            elif epoch is not None and not self.rewind(self._survey.config):
                self._begin(on_new_workers=True)
        self._follows_sampler = False
        if self._owner is not None and not may_seed_generators(self._owner):
            self._owner = None
            warn_of_unseeded_draws("This loader has no workers and is read by another thread")
        self._needs_checks = self._owner is not None

    def _seed_pipe(self, seeds: Seeds | None, saved: int | None = None) -> int | None:
        generator = self._survey.config.generator
        return self._pipe.reseed(generator, seeds, saved) if self._pipe else None

    def _shutdown_workers(self) -> None:
        """Stop the workers. It is private in torch too, but programs call it."""
        self._executor.close()
        self._run, self._batches = None, iter(())
