"""An epoch's keys: what chooses its samples, and how far it has come.

There is a subclass of `Keys` for each way of choosing samples, in a file with its stage and its
part of a state: `planned`, `pulled`, `streamed`, and `saved_order` for the rest of an epoch that
other ranks began or that skips steps.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from operator import is_not
from typing import Any, NamedTuple

from seqloader.compat.states import EARLIER_ORDER
from seqloader.loader.chain import EpochPlan, StageStart
from seqloader.loader.course import Course
from seqloader.loader.draws import Draws
from seqloader.loader.position import Position, State, make_position
from seqloader.loader.stats import EpochStats
from seqloader.loader.survey import Survey
from seqloader.samplers.by_length import Pooling
from seqloader.stages.base import Stage
from seqloader.stages.batching import Refusals
from seqloader.stages.replacement import Dropped, ErrorBudget
from seqloader.workers.executor import Run


class Start(NamedTuple):
    """Where an epoch starts, as the clock has decided."""

    epoch: int
    saved: State  # the position to resume from, which is empty for a whole epoch
    follows_resume: bool  # whether this or the epoch before was loaded from a state
    sampler_epochs: list[int | None]
    dataset_epochs: list[int | None]
    sampler_state: bytes | None  # pickled, of a sampler with state methods that has not been loaded
    has_earlier_mix: bool = False
    mix_edits: list[Any] | None = None
    course: Course = Course()  # of the run up to here


class Keys(ABC):
    """One epoch's choice of samples.

    It is opened before the workers' base seed is drawn and planned after, which is the order of
    torch's random draws.
    """

    def __init__(self, survey: Survey, start: Start, draws: Draws) -> None:
        self.survey, self.config = survey, survey.config
        self.start = start
        self.draws = draws
        self.first: int = start.saved.get("batches", 0)  # the number of its first batch
        self.has_ended = False
        self.is_superseded = False  # whether a later epoch has the sampler
        self.stats = EpochStats()
        self.refusals = Refusals()
        most, keeps_step = self.config.max_errors, self.config.drop_errors and survey.keeps_step()
        self.budget = ErrorBudget(most, keeps_step) if most else None
        self.worker_seeds: tuple[int, int | None] = 0, None  # the base seed, and a DataPipe's
        self.description: Any = None  # what all its states share, once one has been made
        for sampler in survey.sampling.samplers:
            if isinstance(sampler, Pooling) and sampler._blocks:
                sampler._ignores_blocks = EARLIER_ORDER in start.saved

    def open(self) -> None:
        """Do what torch's `iter()` of the sampler would."""

    def reopen_later(self) -> None:
        """Call `iter()` on the sampler again at the first pull, as torch does with workers."""

    @abstractmethod
    def stage_start(self, pipe_seed: int | None) -> StageStart:
        """What the batch stage is made from. `pipe_seed` is for persistent workers' DataPipe."""

    def plan(self, pipe_seed: int | None) -> EpochPlan:
        plan = self.plan_of(self.stage_start(pipe_seed))
        return plan._replace(dataset_epochs=self.start.dataset_epochs)

    def plan_of(self, stage_start: StageStart) -> EpochPlan:
        """This epoch's plan with those keys, which leaves the datasets' epochs as they are."""
        is_blind = self.start.has_earlier_mix or EARLIER_ORDER in self.start.saved
        return EpochPlan(self.start.epoch, stage_start, (), is_blind, self.start.mix_edits)

    def recorder(self) -> Callable[[Any], Any] | None:
        """What takes off whatever comes with each batch, if anything does."""
        return None if self.budget is None else self.budget.record

    def iterate(self, chain: Stage) -> tuple[Run, Iterator[Any]]:
        """Start the chain. It gives its iterator, and the one to take the batches from."""
        run: Any = iter(chain)
        return run, filter(partial(is_not, Dropped.BATCH), run) if self.config.drop_errors else run

    def position(self, taken: int = 0) -> Position:
        """The position once that many batches have been taken from the chain."""
        return make_position((self.start.epoch, self.first + taken, (self, None)))

    @abstractmethod
    def details(self, batches: int, checkpoint: Any) -> State:
        """What a state needs for a position of this epoch, however far it has gone on since."""

    def samples(self) -> int:
        """How many samples have been delivered."""
        return self.stats.batches * (self.config.batch_size or 1)
