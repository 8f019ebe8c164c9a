"""An epoch of a loader as it is under way: its plan, its timing, and what its state would hold."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from seqloader.base.seeding import FIRST_PULL, RngSnapshot, Seeds
from seqloader.compat.tags import stored_as
from seqloader.loader.chain import EpochPlan
from seqloader.loader.config import LoaderConfig
from seqloader.loader.position import Position, State, make_position
from seqloader.orders.order import Order, Plan
from seqloader.samplers.inspection import rng_snapshot_for, samples_per_batch, works_in_iter
from seqloader.stages.base import Stage
from seqloader.stages.replacement import ErrorBudget
from seqloader.workers.executor import Run


@stored_as("Stats")
@dataclass(frozen=True)
class Stats:
    """The rate of an epoch so far, and how long the training loop has waited for it."""

    batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    samples_per_second: float = 0.0
    waiting_share: float = 0.0  # of `seconds`, spent inside `iter()` and `next()`
    num_workers: int = 0
    reason: str = ""  # why that many, with num_workers="auto"

    def __str__(self) -> str:
        choice = f"; {self.num_workers} worker(s), as {self.reason}" if self.reason else ""
        return (
            f"{self.samples:,} samples in {self.seconds:.2f} s: {self.samples_per_second:,.0f} per "
            f"second, with {self.waiting_share:.0%} of the time spent waiting for batches{choice}"
        )


@stored_as("EpochStats")
class EpochStats:
    """Counts an epoch's batches, and the time spent waiting for them."""

    batches = 0

    def __init__(self) -> None:
        self.start = self.latest = perf_counter()
        self.waiting = 0.0

    def waited_since(self, moment: float) -> None:
        self.latest = now = perf_counter()
        self.waiting += now - moment

    def summary(self, samples: int) -> Stats:
        if not (seconds := self.latest - self.start):
            return Stats()
        return Stats(self.batches, samples, seconds, samples / seconds, self.waiting / seconds)


class Start(NamedTuple):
    """Where an epoch starts."""

    epoch: int
    saved: State  # the position to resume from, which is empty for a whole epoch
    follows_resume: bool  # whether this or the epoch before was loaded from a state
    sampler_epochs: list[int | None]
    dataset_epochs: list[int | None]
    sampler_state: bytes | None  # pickled, of a sampler with state methods that has not been loaded


class Progress(ABC):
    """One epoch of a loader. There is a subclass for each way in which its samples are chosen.

    It is opened before the base seed is drawn and planned after, which is torch's order.
    """

    def __init__(self, config: LoaderConfig, start: Start, rng: RngSnapshot) -> None:
        self.config = config
        self.start = start
        self.rng = rng
        self.first = start.saved.get("batches", 0)  # the number of the first batch in this process
        self.has_ended = False
        self.is_superseded = False  # whether a later epoch has the sampler
        self.stats = EpochStats()
        self.budget = ErrorBudget(config.max_errors) if config.max_errors else None
        self.worker_seeds: tuple[int, int | None] = 0, None  # the base seed, and a DataPipe's
        self.settings: Any = None  # the loader's, once a state has needed them

    def open(self) -> None:
        """Do what torch's `iter()` of the sampler would."""

    def reopen_later(self) -> None:
        """Do that again when the first keys are needed."""

    @abstractmethod
    def plan(self, pipe_seed: int | None) -> EpochPlan:
        """The plan of the chain. `pipe_seed` is for a DataPipe in persistent workers."""

    def recorder(self) -> Callable[[Any], Any] | None:
        """What takes off whatever comes with each batch, if anything does."""
        return None if self.budget is None else self.budget.record

    def iterate(self, chain: Stage) -> tuple[Run, Iterator[Any]]:
        """Start the chain. It gives its iterator, and the one to take the batches from."""
        run: Any = iter(chain)
        return run, run

    def position(self, taken: int = 0) -> Position:
        """The position once that many batches have been taken from the chain."""
        return make_position((self.start.epoch, self.first + taken, (self, None)))

    @abstractmethod
    def details(self, batches: int, checkpoint: Any) -> State:
        """What a state needs for a position of this epoch, however far it has gone on since."""

    def samples(self) -> int:
        """How many samples have been delivered."""
        return self.stats.batches * (self.config.batch_size or 1)

    def _plan_from(self, start: Any) -> EpochPlan:
        return EpochPlan(self.start.epoch, start, self.start.dataset_epochs)


def first_sample(config: LoaderConfig, start: Start) -> int:
    """Where in a planned order an epoch starts."""
    if not start.saved:
        return 0
    skipped = start.saved.get("batches", 0) * samples_per_batch(
        config.index_sampler, config.batched
    )
    return int(start.saved.get("samples", skipped))


class IndexedProgress(Progress):
    """An epoch whose whole order is known, so that a count of samples is all that it needs."""

    def __init__(self, config: LoaderConfig, start: Start, seeds: Seeds | None, plan: Plan) -> None:
        sampler = config.index_sampler
        super().__init__(config, start, rng_snapshot_for(sampler, seeds, start.saved))
        self._samples_per_batch = samples_per_batch(sampler, config.batched)
        self._is_eager = bool(seeds or start.saved) or works_in_iter(sampler)
        draw = partial(self.rng.run, FIRST_PULL, partial(plan.order.select, None))
        self.batching = plan._replace(order=Order(draw, plan.order.run_out), first=self.first)

    def plan(self, pipe_seed: int | None) -> EpochPlan:
        if self._is_eager:
            len(self.batching.order)
        return self._plan_from(self.batching)

    def details(self, batches: int, checkpoint: Any) -> State:
        len(self.batching.order)  # which makes the draws, if they are still to come
        taken = (batches - self.first) * self._samples_per_batch
        return {"samples": first_sample(self.config, self.start) + taken}

    def samples(self) -> int:
        order, size = self.batching[:2]
        return self.stats.batches and min(self.stats.batches * size, len(order))
