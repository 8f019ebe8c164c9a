"""The prefetch stage: it has an executor compute the items of the stage below, ahead of time.

This is where a chain of stages meets its workers. It is not seqtools' `prefetch`, which can neither
carry tensors through shared memory nor survive a worker's death.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from seqloader.base.messages import add_note
from seqloader.base.stored import Fields, derived, fields, stored_as
from seqloader.orders.order import Indices
from seqloader.stages.base import Identity, each, reads_ahead
from seqloader.stages.batching import BatchStage, MapStyleBatch
from seqloader.stages.epochs import at_epoch
from seqloader.stages.iterators import stray_stop
from seqloader.workers.background import PinnedRun
from seqloader.workers.executor import Executor, ExecutorSettings
from seqloader.workers.jobs import Producer, ProducerFactory, Task, WorkerContext


@stored_as("Prefetch")
class Prefetch(Identity):
    """The same items. Iterating starts `executor` on them; indexing computes one right here.

    A worker makes its own copy of `sequence`, as `factory(epoch_state)`. A loader passes those
    two. For a pipeline they are the sequence as it was given, and the number of the epoch.
    """

    _on_pin_thread: Callable[[Any], Any] | None = None
    _stored = fields("has_fixed_epoch")
    _derived = derived(
        "executor", "label", "reads_ahead", "_factory", "_epoch_state", "_on_pin_thread"
    )

    def __init__(
        self,
        sequence: Any,
        executor: Executor,
        factory: ProducerFactory | None = None,
        epoch_state: Any = None,
    ) -> None:
        self.sequence = sequence
        self.executor = executor
        self.has_fixed_epoch = factory is not None
        self._factory = factory or _SequenceFactory(sequence)
        self._epoch_state = epoch_state
        settings = executor.settings
        self.reads_ahead = settings.num_workers > 0
        kind = f"{settings.num_workers}, {'thread' if settings.threads else 'sharedmem'}"
        self.label = f"prefetch({'cluster' if settings.cluster else kind})"

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        if self.defers_to_source():
            return super().iterate(positions)
        producer = _producer_of(self.sequence)
        if not isinstance(producer, BatchStage):
            requests: Any = each(positions, self)
        elif positions is None:
            requests = producer.requests()
        else:
            requests = map(producer.request_for, each(positions, self))
        receive = producer.receive if isinstance(producer, MapStyleBatch) else None
        if isinstance(producer, MapStyleBatch) and self.reads_ahead:
            producer.prepare_for_workers()
        task = Task(producer, requests, self._factory, self._epoch_state, receive=receive)
        if self._on_pin_thread is None:
            return self.executor.run(task)
        return PinnedRun(self.executor, task, self._on_pin_thread)

    def defers_to_source(self) -> bool:
        """Whether it only iterates its source, so that an earlier prefetch still does its work."""
        return not (self.has_fixed_epoch or self.uses_workers()) and reads_ahead(self.sequence)

    def with_pin_thread(self, function: Callable[[Any], Any]) -> Self:
        """A copy on the same workers, whose iterators pass each item through `function` ahead."""
        clone = copy.copy(self)
        clone._on_pin_thread = function
        return clone

    def uses_workers(self) -> bool:
        return self.executor.uses_workers(_producer_of(self.sequence))

    def for_epoch(self, epoch: int) -> Self:
        """A copy on the same workers, which set their own sequence to that epoch."""
        clone = copy.copy(self)
        clone._epoch_state = epoch
        return clone

    def added_at(self, epoch: int) -> Self:
        # Its workers take the sequence as it is now.
        return type(self)(self.sequence, Executor(self.executor.settings))

    def close(self) -> None:
        """Stop the workers and free their memory. Iterating again starts new ones."""
        self.executor.close()

    def _to_fields(self) -> Fields:
        return super()._to_fields() | {"settings": self.executor.settings._asdict()}

    def _from_fields(self, fields: Fields) -> None:
        # Its workers take the sequence as it is, which is already at its epoch.
        executor = Executor(ExecutorSettings(**fields["settings"]))
        Prefetch.__init__(self, fields["sequence"], executor)
        super()._from_fields(fields)


@dataclass(frozen=True)
class _SequenceFactory:
    """A `ProducerFactory` that sets a sequence to an epoch, or with None leaves it as it is."""

    dataset: Any

    def __call__(self, epoch: int | None) -> Producer:
        return _producer_of(self.dataset if epoch is None else at_epoch(self.dataset, epoch))


class _Items:
    """A `Producer` of any sequence's items."""

    first_worker = 0

    def __init__(self, sequence: Any) -> None:
        self._sequence = sequence

    def compute(self, request: int, context: WorkerContext) -> Any:
        try:
            return self._sequence[request]
        except StopIteration as error:
            raise stray_stop(f"Computing item {request}") from error
        except Exception as error:
            add_note(error, f"Raised while prefetching item {request}.")
            raise

    def locate(self, request: int, position: int) -> str:
        return f"item {request}"

    def begin(self, context: WorkerContext) -> None:
        pass

    def is_cheap(self) -> bool:
        return False


def _producer_of(sequence: Any) -> Producer:
    return sequence if isinstance(sequence, BatchStage) else _Items(sequence)
