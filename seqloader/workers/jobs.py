"""What the pool needs of the stage whose items it computes."""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from seqloader.batches.memory import Memory
from seqloader.sources.take import NO_SAMPLE, Cursor


class Exhausted(StopIteration):
    """A producer that reads a stream has reached its end."""


@dataclass
class WorkerContext:
    """What a worker lends to a producer: memory for the result, and a cursor that others watch."""

    memory: Memory | None = None
    cursor: Cursor = field(default_factory=lambda: [NO_SAMPLE])
    worker: int = 0
    # The thread that owns the global generators, or None in a worker process.
    owner: threading.Thread | None = field(default_factory=threading.current_thread)


class Producer(Protocol):
    """One epoch's items. A request is a batch number, some keys, or None for "your next"."""

    @property
    def first_worker(self) -> int:
        """Who gets the first request."""

    def compute(self, request: Any, context: WorkerContext) -> Any: ...

    def locate(self, request: Any, position: int) -> str:
        """Which samples `compute` is at when its cursor reads `position`, for messages."""

    def begin(self, context: WorkerContext) -> None:
        """Get ready for the first request. Only the copies that will compute are told."""

    def epoch_state(self) -> Any:
        """The little that a recipe needs to make this producer again in a worker."""


class Recipe(Protocol):
    """The part of a producer that stays the same from one epoch to the next."""

    @property
    def dataset(self) -> Any: ...
    def __call__(self, epoch_state: Any, /) -> Producer: ...


class WorkerConfig(NamedTuple):
    """Everything that a worker is given when it starts."""

    recipe: Recipe
    start_hook: Callable[[int], object] | None
    base_seed: int


def snapshot(request: Any) -> Any:
    """A request as it is now, for a batch sampler may go on to refill what it yielded."""
    if type(request) is int:
        return request
    if isinstance(request, torch.Tensor):
        return request.clone()
    return copy.copy(request) if isinstance(request, list | np.ndarray) else request
