"""A running set of workers, as the scheduler sees it, whether they are processes or threads."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from seqloader.workers.producers import Producer

# How long a busy worker may take to finish its batch when told to stop, in seconds.
PATIENCE = 0.5


def pending() -> NoReturn:
    raise RuntimeError("The job has not been answered yet.")


def exhausted() -> NoReturn:
    raise RuntimeError("The job's worker had reached the end of its stream.")


@dataclass(eq=False, slots=True)
class Job:
    epoch: int
    number: int
    worker: int
    producer: Producer
    request: Any
    # Set by the reply: a function that returns the item or raises its error, or `exhausted`.
    outcome: Callable[[], Any] = pending


class Whereabouts(NamedTuple):
    position: int  # of the worker's cursor
    stack: str


class Crew(ABC):
    """Each worker answers its jobs in the order in which it got them."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.epoch = 0
        self.unanswered: list[deque[Job]] = [deque() for _ in range(size)]
        self.timed_out = False
        self._obituary: Callable[[], Exception] | None = None

    def begin(self, epoch_state: Any) -> None:
        """Start the next epoch. Jobs submitted earlier still see their own."""
        self.epoch += 1
        self._announce(epoch_state)

    @abstractmethod
    def submit(self, job: Job) -> None:
        """Hand a job to its worker, without blocking."""

    @abstractmethod
    def collect(self, timeout: float) -> list[Job]:
        """The newly answered jobs. It may wait up to `timeout` for one, or raise a fatal error."""

    @property
    def closed(self) -> bool:
        return self._obituary is not None

    def is_healthy(self) -> bool:
        """Whether these workers can be trusted with another epoch."""
        return not (self.closed or self.timed_out)

    def check_open(self) -> None:
        if self.closed:
            raise (self._obituary or _stopped)()

    def close(
        self, patience: float = PATIENCE, obituary: Callable[[], Exception] | None = None
    ) -> None:
        """Stop the workers. Any later use raises `obituary()`."""
        self._obituary = self._obituary or obituary or _stopped
        self._stop(patience)

    def report(self, worker: int, verb: str = "is") -> str:
        """What a worker is doing: the samples that it is reading, and its Python stack."""
        position, stack = self._whereabouts(worker)
        if jobs := self.unanswered[worker]:
            job = jobs[0]
            activity = f"reading {job.producer.locate(job.request, position)} (batch {job.number})"
        else:
            activity = "between batches"
        return f"It {verb} {activity}." + (f" Its stack:\n{stack.rstrip()}" if stack else "")

    def _fail(self, obituary: Callable[[], Exception]) -> NoReturn:
        self.close(0, obituary)
        raise obituary()

    @abstractmethod
    def _announce(self, epoch_state: Any) -> None: ...

    @abstractmethod
    def _whereabouts(self, worker: int) -> Whereabouts: ...

    @abstractmethod
    def _stop(self, patience: float) -> None: ...


def _stopped() -> Exception:
    return RuntimeError(
        "The workers of this iterator were stopped, by close() or an interrupt, before its epoch "
        "ended. Call iter() on the loader to start a new epoch."
    )
