"""One epoch as it is under way: its batches, the requests for them, and its position."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from seqloader.resuming.draws import FIRST_PULL, Draws
from seqloader.samplers.epochs import is_ordinary
from seqloader.samplers.orders import Order, Plan
from seqloader.samplers.shuffling import ShardSampler
from seqloader.samplers.stock import works_in_iter
from seqloader.seeding import Seeds
from seqloader.stages.batches import Batches
from seqloader.workers.executors import Run

State = dict[str, Any]


class Start(NamedTuple):
    epoch: int
    saved: State  # the position to resume from, which is empty for a whole epoch
    follows_resume: bool  # whether this or the epoch before was loaded from a state


class Course(ABC):
    """It is opened before the base seed is drawn and launched after, which is torch's order."""

    plan: Plan | None = None

    def __init__(self, start: Start, draws: Draws) -> None:
        self.start = start
        self.draws = draws
        self.first = start.saved.get("batches", 0)  # the number of the first batch in this process
        self.taken = 0  # how many it has got through here, up to the last that was delivered
        self.has_ended = False
        self.seeds: tuple[int, int | None] = 0, None  # the workers' base seed, and a DataPipe's
        self.settings: State = {}  # the loader's, once a state has needed them
        self._set_aside_at = -1

    def open(self) -> None:
        """Do what torch's `iter()` of the sampler would."""

    def reopen_later(self) -> None:
        """Do that again at the launch."""

    @abstractmethod
    def launch(self, recipe: Any, pipe_seed: int | None) -> tuple[Batches, Iterable[Any]]:
        """The batch stage, and its requests."""

    def opening(self, run: Callable[[], Run]) -> Run:
        """Start the executor, which is when a stream is opened."""
        return run()

    def follow(self, run: Run) -> Iterator[Any]:
        """The executor's items, as the rest of the chain should get them."""
        return run

    def set_aside(self) -> None:
        """Count as over, unless another batch is delivered."""
        self._set_aside_at = self.taken

    def is_under_way(self) -> bool:
        return not self.has_ended and self.taken != self._set_aside_at

    def position(self) -> State:
        details = self._details()  # which may make the first draws
        return {"batches": self.first + self.taken, "draws": self.draws.record, **details}

    def samples_in(self, batches: int) -> int | None:
        """How many samples that many batches have, if the requests tell."""
        return None

    @abstractmethod
    def _details(self) -> State: ...


class PlannedCourse(Course):
    """The whole order is known, so a position is a count of samples, whatever the batch size."""

    plan: Plan

    def __init__(self, start: Start, seeds: Seeds | None, index_sampler: Any, plan: Plan) -> None:
        super().__init__(start, Draws.of_sampler(index_sampler, seeds, start.saved))
        self._samples, self._ranks = start.saved.get("samples", 0), 1
        self._is_eager = bool(seeds or start.saved) or works_in_iter(index_sampler)
        draw = partial(plan.order.rest, self._samples)
        if (shard := shard_in(index_sampler)) is not None:
            draw, self._ranks = partial(shard._rest_of_epoch, self._samples), shard.num_replicas
        order = Order(partial(self.draws.run, FIRST_PULL, draw), plan.order.run_out)
        self.plan = plan._replace(order=order, first=self.first)

    def launch(self, recipe: Any, pipe_seed: int | None) -> tuple[Batches, Iterable[Any]]:
        if self._is_eager:
            len(self.plan.order)
        return recipe((self.plan, self.start.epoch)), self.plan.batch_numbers()

    def samples_in(self, batches: int) -> int:
        return min(batches * self.plan.batch_size, len(self.plan.order)) if batches else 0

    def _details(self) -> State:
        len(self.plan.order)
        return {"samples": self._samples + self.taken * self.plan.batch_size * self._ranks}


def shard_in(index_sampler: Any) -> ShardSampler | None:
    """The sampler, if it is one whose position counts the samples of all ranks."""
    sampler = index_sampler.sampler if type(index_sampler) is BatchSampler else index_sampler
    return sampler if isinstance(sampler, ShardSampler) and is_ordinary(sampler) else None
