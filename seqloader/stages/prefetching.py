"""The stages that read ahead: the loader's, and the one that works on any sequence."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from seqloader.compat.tags import stored_as
from seqloader.reports import add_note
from seqloader.samplers.computed import Indices
from seqloader.seeding import draw_seed
from seqloader.stages.base import Passing, each
from seqloader.stages.batches import Batch
from seqloader.stages.iterators import stray_stop
from seqloader.stages.tree import at_epoch
from seqloader.workers.executors import Executor, Pool
from seqloader.workers.jobs import WorkerConfig, WorkerContext
from seqloader.workers.pool import WorkerPool
from seqloader.workers.roster import PoolRegistry
from seqloader.workers.scheduler import Policy


class LoaderPrefetch(Passing):
    """Iterating computes a batch stage's items on the executor, or takes those `under_way`."""

    label = "prefetch"
    reads_ahead = True

    def __init__(self, sequence: Any, executor: Executor, under_way: Iterator[Any] | None) -> None:
        self.sequence = sequence
        self._executor = executor
        self._under_way = under_way

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        if positions is not None:
            requests = map(self.sequence.request_for, each(positions, self))
            return self._executor.run(self.sequence, requests)
        return self._under_way or self._executor.run(self.sequence, self.sequence.requests())


class WorkerSettings(NamedTuple):
    nworkers: int
    method: str
    max_buffered: int
    start_hook: Callable[[], object] | None


@stored_as("Prefetch")
class Prefetch(Passing):
    """Iterating computes the items on workers, which serve all its epochs. Indexing does not."""

    reads_ahead = True

    def __init__(self, sequence: Any, settings: WorkerSettings) -> None:
        self.sequence = sequence
        self.settings = settings
        self.label = f"prefetch({settings.nworkers}, {settings.method})"
        self._workers = _Workers(sequence, settings)
        self._epoch: int | None = None

    def for_epoch(self, epoch: int) -> Self:
        clone = copy.copy(self)
        clone._epoch = epoch
        return clone

    def added_at(self, epoch: int) -> Self:
        return type(self)(self.sequence, self.settings)  # its workers take the sequence as it is

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        if not self.needs_workers():
            return super().iterate(positions)
        return self._workers.run(_Items(self.sequence, self._epoch), each(positions, self))

    def needs_workers(self) -> bool:
        if self.settings.start_hook is None and isinstance(self.sequence, Batch):
            return self.settings.nworkers > 0 and not self.sequence.fetcher.is_trivial()
        return self.settings.nworkers > 0

    def close(self) -> None:
        """Stop the workers and free their memory. Iterating again starts new ones."""
        self._workers.close()


class _Workers:
    def __init__(self, sequence: Any, settings: WorkerSettings) -> None:
        self._arguments = sequence, settings
        self._roster = PoolRegistry()
        self._hire = partial(_hire, self._roster, sequence, settings)
        self._policy = Policy(settings.max_buffered, in_order=True, timeout=0, persistent=True)
        self._pool = Pool(self._hire, self._policy)

    def run(self, items: "_Items", positions: Iterator[int]) -> Iterator[Any]:
        if self._pool.is_busy():
            # Two iterators over a list are independent, so the second gets workers of its own.
            return Pool(self._hire, self._policy._replace(persistent=False)).run(items, positions)
        if not self._pool.is_reusable():
            self._pool.close()
            self._pool = Pool(self._hire, self._policy)
        return self._pool.run(items, positions)

    def close(self) -> None:
        self._roster.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Workers, self._arguments


def _hire(roster: PoolRegistry, sequence: Any, settings: WorkerSettings) -> WorkerPool:
    hook = settings.start_hook and partial(_without_worker_id, settings.start_hook)
    threads = settings.method == "thread"
    config = WorkerConfig(_Recipe(sequence), hook, base_seed=0 if threads else draw_seed(None))
    return roster.hire(settings.nworkers, config, threads)


def _without_worker_id(hook: Callable[[], object], _: int) -> None:
    hook()


@dataclass(frozen=True)
class _Recipe:
    dataset: Any

    def __call__(self, epoch: int | None) -> "_Items":
        return _Items(self.dataset if epoch is None else at_epoch(self.dataset, epoch), epoch)


class _Items(NamedTuple):
    """A `Producer` of any sequence's items."""

    sequence: Any
    epoch: int | None
    first_worker: int = 0

    def compute(self, request: int, context: WorkerContext) -> Any:
        if isinstance(self.sequence, Batch):
            return self.sequence.compute(request, context)  # which stacks into the slot
        try:
            return self.sequence[request]
        except StopIteration as error:
            raise stray_stop(f"Computing item {request}") from error
        except Exception as error:
            add_note(error, f"Raised while prefetching item {request}.")
            raise

    def locate(self, request: int, position: int) -> str:
        if isinstance(self.sequence, Batch):
            return self.sequence.locate(request, position)
        return f"item {request}"

    def begin(self, context: WorkerContext) -> None:
        pass

    def epoch_state(self) -> int | None:
        return self.epoch
