"""The batch stage for an iterable dataset."""

import pickle
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import repeat
from typing import Any, NamedTuple, NoReturn

from seqloader.base.generators import seed_datapipe
from seqloader.base.messages import add_note
from seqloader.base.seeding import Seeds, SeedStream
from seqloader.integrations.library_internals import forget_loaded_state, has_shuffle_buffer
from seqloader.reading.reachable import instances_in
from seqloader.reading.take import NO_SAMPLE
from seqloader.samplers.inspection import is_stateful
from seqloader.stages.batching import BatchStage, Collator
from seqloader.stages.generators import (
    BatchGenerators,
    FirstStates,
    generators_of_stream,
    seed_for_epoch,
)
from seqloader.workers.jobs import Exhausted, WorkerContext

# A state that takes longer than this is taken only so often that it costs this share of the time.
_QUICK_SECONDS, _SHARE_OF_TIME = 0.0002, 0.02


class StreamCheckpoint(NamedTuple):
    """The state of one worker's copy of an iterable dataset, after a batch."""

    batches: int
    samples: int
    has_ended: bool
    state: bytes | None  # pickled, or None if the dataset would not give it
    behind: int = 0  # how many batches have been made since
    is_finished: bool = False  # whether it is from the end of an earlier epoch


class WithCheckpoint(NamedTuple):
    """A batch of a dataset that has state methods, with the state after it."""

    batch: Any
    worker: int
    checkpoint: StreamCheckpoint | int  # or how far behind the last one now is


class StreamStart(NamedTuple):
    """Where an epoch of a stream begins."""

    pipe_seed: int | None = None  # for a DataPipe that has to be seeded again
    checkpoints: tuple[StreamCheckpoint | None, ...] = ()  # by worker, or empty to take none
    first_worker: int = 0
    may_be_finished: bool = False  # whether the dataset may hold the state of an epoch that is over


class StreamBatch(BatchStage):
    """Batches of an iterable dataset. Each request takes its next samples."""

    def __init__(
        self,
        dataset: Any,
        size: int | None,
        drop_last: bool,
        collate_fn: Any,
        start: StreamStart,
        seeds: Seeds | None,
        first_states: FirstStates,
    ) -> None:
        self.label = f"batch({size})"
        self.sequence = dataset
        self.first_worker = start.first_worker
        self._size = size
        self._drop_last = drop_last
        self.collate_fn = collate_fn
        self._collator = Collator(collate_fn, "stream position")
        self._start = start
        self._seeds = seeds
        self._may_be_finished = start.may_be_finished
        self._takes_checkpoints = bool(start.checkpoints)
        self._first_states = first_states
        self._generators = BatchGenerators([])
        self._holds_loaded_state = False
        self._samples: Iterator[Any] | None = None  # None at its end, since it might start over
        self._read = self._made = self._checkpointed_at = 0
        self._next_checkpoint_time = self._checkpoint_seconds = 0.0

    def __len__(self) -> NoReturn:
        raise TypeError(
            "This pipeline cannot be indexed, because its dataset is an IterableDataset. "
            "Iterate it instead."
        )

    def requests(self) -> Iterable[None]:
        return repeat(None)

    def begin(self, context: WorkerContext) -> None:
        start = self._start
        if start.pipe_seed is not None:
            seed_datapipe(self.sequence, start.pipe_seed)
        self._read = self._made = 0
        if self._seeds is not None:
            augmenting, ordering = generators_of_stream(self.sequence, self.collate_fn)
            self._generators = BatchGenerators(augmenting)
            seed_for_epoch(ordering, self._seeds, self._first_states)
        checkpoint = start.checkpoints[context.worker] if start.checkpoints else None
        if checkpoint is not None and checkpoint.state is not None:
            self._restore(checkpoint, checkpoint.state, context)
        else:
            self._holds_loaded_state = start.may_be_finished
            self._forget_loaded_state()
            self._open(context)

    def compute(self, request: None, context: WorkerContext) -> Any:
        try:
            batch = self._seeded(self._made, context, self._next_batch, context)
        except Exhausted:
            self._forget_loaded_state()
            if self._made > 0 or not self._may_be_finished:
                raise
            self._may_be_finished, self._read = False, 0
            self._open(context)
            return self.compute(request, context)
        except BaseException:
            self._made += 1
            raise
        self._made += 1
        if self._takes_checkpoints:
            self._forget_loaded_state()
            return WithCheckpoint(batch, context.worker, self._checkpoint())
        return batch

    def locate(self, request: None, position: int) -> str:
        return "the stream" if position == NO_SAMPLE else f"stream position {position}"

    def _restore(self, checkpoint: StreamCheckpoint, state: bytes, context: WorkerContext) -> None:
        self.sequence.load_state_dict(pickle.loads(state))
        self._made, self._read = checkpoint.batches, checkpoint.samples
        self._may_be_finished, self._holds_loaded_state = False, True
        if not checkpoint.has_ended:
            self._open(context)
        for _ in range(checkpoint.behind):
            with suppress(Exception):  # if it failed then, the loop went on
                self.compute(None, context)
        if checkpoint.is_finished:
            self._made, self._read, self._may_be_finished = 0, 0, True
            self._forget_loaded_state()
            self._open(context)
        self._next_checkpoint_time = 0.0  # the parent has seen none of the checkpoints made here

    def _forget_loaded_state(self) -> None:
        if self._holds_loaded_state:
            self._holds_loaded_state = False
            forget_loaded_state(_parts_of(self.sequence))

    def _open(self, context: WorkerContext) -> None:
        self._samples = self._seeded(-1, context, iter, self.sequence)

    def _seeded(self, number: int, context: WorkerContext, work: Any, argument: Any) -> Any:
        if self._seeds is None:
            return work(argument)
        step = SeedStream.STREAM, context.worker, number
        return self._generators.run(self._seeds, context.owner, step, work, argument)

    def _next_batch(self, context: WorkerContext) -> Any:
        samples, first, wanted = [], self._read, self._size or 1
        context.cursor[0] = first
        try:
            # Not `islice`, whose call to `iter()` would rewind a dataset that is its own iterator.
            for _ in range(0 if self._samples is None else wanted):
                samples.append(next(self._samples))  # type: ignore[arg-type]
                self._read = context.cursor[0] = first + len(samples)
        except StopIteration:
            self._samples = None
        except Exception as error:
            add_note(error, f"Raised while reading {self.locate(None, self._read)}.")
            raise
        finally:
            context.cursor[0] = NO_SAMPLE
        if not samples or (self._drop_last and len(samples) < wanted):
            raise Exhausted
        given = samples if self._size is not None else samples[0]
        return self._collator.collate(given, range(first, self._read), context.memory)

    def _checkpoint(self) -> StreamCheckpoint | int:
        """Take the dataset's state, or return how many batches ago the last one was taken."""
        state, start = None, time.perf_counter()
        if start < self._next_checkpoint_time and self._samples is not None:
            return self._made - self._checkpointed_at
        with suppress(Exception):  # which must not stop a run that will never be resumed
            state = pickle.dumps(self.sequence.state_dict())
        seconds, self._checkpointed_at = time.perf_counter() - start, self._made
        cost, self._checkpoint_seconds = (
            min(seconds, self._checkpoint_seconds),
            seconds,
        )  # once is luck
        self._next_checkpoint_time = start + cost / _SHARE_OF_TIME if cost > _QUICK_SECONDS else 0.0
        return StreamCheckpoint(self._made, self._read, self._samples is None, state)


def has_whole_state(stream: Any) -> bool:
    """Whether a stream can be resumed through its state methods, and need not be read again."""
    return is_stateful(stream) and not has_shuffle_buffer(_parts_of(stream))


def _parts_of(stream: Any) -> list[Any]:
    """The objects of Hugging Face's `datasets` that a stream is made of."""
    return instances_in(
        [stream],
        lambda cls: any(str(base.__module__).startswith("datasets.") for base in cls.__mro__),
    )
