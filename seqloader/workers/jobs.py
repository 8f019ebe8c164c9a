"""What a stage gives an executor to do, and what a worker gives the stage to do it with.

This is all that the stages know of workers. A `Task` is one epoch: a `Producer`, and a request for
each item. Workers get a `ProducerFactory` once, and then only each epoch's state, from which they
build their own producer. So a persistent worker is never sent the dataset again.

Each worker also has a cursor, a few integers that the training process can read at any time. The
first is the position of the sample being read, which is how a death or a stall names its index.
"""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
import torch

from seqloader.batches.memory import HEAP, Memory
from seqloader.reading.take import NO_SAMPLE, Cursor

Outcome = Callable[[], Any]  # returns an item, or raises its error


# The integers of a worker's cursor, after the position of the sample that it is reading.
ANSWERED = 1  # how many jobs it has answered
SKIPPED = 2  # which jobs it is to skip, from `pack_range`
CURSOR_LENGTH = 3
_RANGE_BITS = 20


def pack_range(jobs: range) -> int:
    """A range as one integer, so that a worker never reads half of a change."""
    return jobs.start << _RANGE_BITS | min(len(jobs), (1 << _RANGE_BITS) - 1)


def unpack_range(packed: int) -> range:
    start, length = divmod(packed, 1 << _RANGE_BITS)
    return range(start, start + length)


def is_next_skipped(cursor: Cursor) -> bool:
    """Whether the job that a worker is about to start has been withdrawn."""
    return cursor[ANSWERED] in unpack_range(cursor[SKIPPED])


class Exhausted(StopIteration):
    """Raised by a producer that reads a stream, when it has reached the end."""


class _Interrupted(Iterator[Any]):
    """What is left of an iterator that an interrupt has cut into, which may have lost an item."""

    def __next__(self) -> NoReturn:
        raise RuntimeError(
            "This iterator was stopped by an interrupt before its epoch ended. Call iter() again "
            "to start a new epoch."
        )


# An iterator that is interrupted reads from this from then on, which costs nothing until it is.
INTERRUPTED: Iterator[Any] = _Interrupted()


@dataclass
class WorkerContext:
    """What a worker gives a producer: memory for the result, and a cursor that others watch."""

    memory: Memory = HEAP
    cursor: Cursor = field(default_factory=[NO_SAMPLE].copy)
    worker: int = 0
    # The thread that owns the global generators, or None in a worker process.
    owner: threading.Thread | None = field(default_factory=threading.current_thread)
    is_in_pool: bool = False  # whether the result goes through the task's `receive`


class Producer(Protocol):
    """Computes one epoch's items. A request is a position, some keys, or None for "the next"."""

    first_worker: int  # the worker that gets the first request

    def compute(self, request: Any, context: WorkerContext) -> Any: ...

    def locate(self, request: Any, position: int) -> str:
        """Which samples `compute` is at when its cursor reads `position`, for messages."""

    def begin(self, context: WorkerContext) -> None:
        """Get ready for the first request. It is called only on the copies that will compute."""

    def is_cheap(self) -> bool:
        """Whether an item takes less time to make than to send, and no user code can tell where."""


class ProducerFactory(Protocol):
    """Makes each epoch's producer in a worker. It is sent once, and an epoch's state each time."""

    @property
    def dataset(self) -> Any: ...
    def __call__(self, epoch_state: Any, /) -> Producer: ...


class Task(NamedTuple):
    """One epoch's work for an executor. `factory(epoch_state)` makes a copy of `producer`."""

    producer: Producer
    requests: Iterable[Any]
    factory: ProducerFactory
    epoch_state: Any
    # Gets each outcome as soon as any thread may call it, and returns the one to deliver.
    hand_over: Callable[[Outcome], Outcome] | None = None
    # Before that, it gets each item that comes from a pool, and takes off any note beside it.
    receive: Callable[[Any], Any] | None = None


class WorkerConfig(NamedTuple):
    """Everything that a worker is given when it starts."""

    factory: ProducerFactory
    start_hook: Callable[[int], object] | None
    base_seed: int
    is_tuned: bool = False  # whether the pool may be resized, and workers must time their jobs
    may_grow: bool = False  # whether workers may be added in the middle of this epoch


def snapshot(request: Any) -> Any:
    """A copy of a request, since a batch sampler may go on to refill what it yielded."""
    if type(request) is int:
        return request
    if type(request) is list:
        return request.copy()
    if isinstance(request, torch.Tensor):
        return request.clone()
    return copy.copy(request) if isinstance(request, list | np.ndarray) else request
