"""Keys that are streamed: an iterable dataset chooses its own samples.

Each worker reads its own copy, and a job only asks for the next batch. A dataset with state methods
sends its state along with each batch, and resumes from those. Any other is read again.
"""

import pickle
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial, singledispatch
from itertools import islice, repeat
from operator import length_hint
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from seqloader.base.dispatch import why_no_plugin
from seqloader.base.generators import seed_datapipe
from seqloader.base.messages import add_note, warn
from seqloader.base.seeding import Seeds, SeedStream
from seqloader.base.stored import Field, Fields, derived, fields, stored_as
from seqloader.batches.collate import is_default_collate
from seqloader.batches.containers import children
from seqloader.loader.chain import BatchesFactory
from seqloader.loader.draws import ALL_GLOBALS, ITER, Draws
from seqloader.loader.keys import Keys, Start
from seqloader.loader.position import Position, State, check_fields, make_position, refuse_inexact
from seqloader.loader.survey import Survey
from seqloader.reading.reachable import instances_in
from seqloader.reading.take import NO_SAMPLE
from seqloader.samplers.layers import is_stateful
from seqloader.stages.base import Stage
from seqloader.stages.batching import BatchStage
from seqloader.stages.collator import Collator
from seqloader.stages.generators import BatchGenerators, generators_of_stream, seed_for_epoch
from seqloader.stages.mapping import WithCheckpoint
from seqloader.workers.executor import Run
from seqloader.workers.jobs import Exhausted, WorkerContext

# What a state calls the checkpoints, and the fields of each.
CHECKPOINTS_KEY = "bookmarks"
EARLIER_KEY = "earlier_bookmarks"
_CHECKPOINT_KEYS = ("batches", "samples", "has_ended", "state", "behind", "is_spent")
_DIGESTED = 1024  # about how many items of an array or a container go into a digest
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


class StreamStart(NamedTuple):
    """Where an epoch of a stream begins."""

    pipe_seed: int | None = None  # for a DataPipe that has to be seeded again
    checkpoints: tuple[StreamCheckpoint | None, ...] = ()  # by worker, or empty to take none
    first_worker: int = 0
    may_be_finished: bool = False  # whether the dataset may hold the state of an epoch that is over

    def stage(self, factory: BatchesFactory, epoch: int) -> "StreamBatch":
        return StreamBatch(factory, self, factory.seeds(epoch))


class _Checkpoints(NamedTuple):
    """Where each worker's copy of the dataset stood at a position."""

    by_worker: tuple[StreamCheckpoint | None, ...]
    next_worker: int
    # The same places, each as the checkpoint before and a count of the batches since.
    earlier: tuple[StreamCheckpoint | None, ...]


class StreamKeys(Keys):
    """A stream's epoch, which resumes by state methods or by being read again."""

    def __init__(self, survey: Survey, start: Start, previous: Keys | None) -> None:
        config = survey.config
        watched = ALL_GLOBALS if config.seed is None and not config.num_workers else ()
        super().__init__(survey, start, Draws([], watched, None, start.saved))
        self._is_stateful = is_stateful(config.dataset) and not any(
            why_no_plugin(type(part)) or leaves_out_state(part)
            for part in _parts_for(leaves_out_state, config.dataset)
        )
        saved = start.saved.get(CHECKPOINTS_KEY, []) if self._is_stateful else []
        workers = max(1, config.num_workers)  # between epochs, their number may change
        self._to_load = tuple(
            map(_from_state, saved if len(saved) == workers else [None] * workers)
        )
        self._digests: dict[int, int] = {}  # of a few batches, to tell whether a replay is the same
        self._workers = workers
        # These copies of the dataset live on. Until one delivers, its last checkpoint still holds.
        known = self._to_load
        if isinstance(previous, StreamKeys) and config.keeps_its_datasets and not start.saved:
            known = previous._finished()
            if previous._may_hold_loaded_state():
                self._to_load = known
        earlier = tuple(
            map(_from_state, (saved and start.saved.get(EARLIER_KEY)) or [None] * workers)
        )
        next_worker = start.saved.get("next_worker", 0) if saved else 0
        self._checkpoints = _Checkpoints(known, next_worker, earlier)
        self._to_replay = 0 if saved else self.first
        self.first -= self._to_replay  # they are counted again as they go by
        self._is_stacked = config.batch_size is not None and is_default_collate(config.collate_fn)
        self._stacked_samples = 0

    def stage_start(self, pipe_seed: int | None) -> StreamStart:
        start, first_worker = self.start, self._checkpoints.next_worker
        may_be_finished = (
            "batches" not in start.saved and start.follows_resume and self._is_stateful
        )
        to_load = self._to_load if self._is_stateful else ()
        return StreamStart(pipe_seed, to_load, first_worker, may_be_finished)

    def recorder(self) -> Callable[[Any], Any] | None:
        return self._record if self._is_stateful else None

    def iterate(self, chain: Stage) -> tuple[Run, Iterator[Any]]:
        run: Any = self.draws.run(ITER, partial(iter, chain))  # which opens the stream
        batches = self.draws.watching(run)
        self._run = weakref.proxy(run)
        while (taken := run.taken) < self._to_replay:
            try:
                self._note(next(batches))
            except StopIteration:
                raise ValueError(
                    f"The state was saved after {self._to_replay} batches, but the dataset now "
                    f"ends after {taken}. Use loader.set_epoch(n) instead of loading it."
                ) from None
            except Exception:
                if run.taken == taken:  # otherwise the batch itself failed, and the loop went on
                    raise
        self._check_replay()
        return run, map(self._count, batches)

    def position(self, taken: int = 0) -> Position:
        batches = self.first + max(taken, self._to_replay)
        return make_position((self.start.epoch, batches, (self, self._checkpoints)))

    def details(self, batches: int, checkpoint: _Checkpoints) -> State:
        details: State = {"seeds": list(self.worker_seeds)}
        if self._is_stateful and not any(c and c.state is None for c in checkpoint.by_worker):
            details[CHECKPOINTS_KEY] = _as_state(checkpoint.by_worker)
            details["next_worker"] = checkpoint.next_worker
            if self.config.keeps_its_datasets:
                details[EARLIER_KEY] = _as_state(checkpoint.earlier)
        elif self._is_stateful:
            warn(
                "Could not take the dataset's state_dict(), or pickle it, so resuming from this "
                "state will read the epoch again from its start."
            )
        else:
            details["digests"] = [
                [n, digest] for n, digest in list(self._digests.items()) if n <= batches
            ]
        return details

    def final_checkpoints(self) -> list[State | None]:
        """Where each copy of the dataset stood when the epoch ended, as part of a state."""
        return _as_state(self._finished())

    def samples(self) -> int:
        return self._stacked_samples or super().samples()

    def _finished(self) -> tuple[StreamCheckpoint | None, ...]:
        """The checkpoints from which to begin the next epoch.

        A stream that was cut off may start over when it is next opened, unless it has just been
        loaded. So it is loaded a little earlier, and read up to where it was.
        """
        last, _, earlier = self._checkpoints
        if not self.has_ended:
            pairs = zip(last, earlier, strict=False)
            last = tuple(one if not one or one.behind else before or one for one, before in pairs)
        return tuple(each and each._replace(is_finished=True) for each in last)

    def _may_hold_loaded_state(self) -> bool:
        """Whether the training process's own dataset was given a state, and then never read."""
        is_unread = not (self.stats.batches or self.has_ended or self.config.num_workers)
        return is_unread and any(self._to_load)

    def _record(self, item: WithCheckpoint) -> Any:
        by_worker, earlier = list(self._checkpoints.by_worker), list(self._checkpoints.earlier)
        last, new = by_worker[item.worker], item.checkpoint
        if isinstance(new, StreamCheckpoint):
            by_worker[item.worker] = new
            if last is not None and not last.is_finished:
                earlier[item.worker] = last._replace(behind=new.batches - last.batches)
        elif last is not None:
            by_worker[item.worker] = last._replace(behind=new)
        next_worker = (item.worker + 1) % len(by_worker)
        self._checkpoints = _Checkpoints(tuple(by_worker), next_worker, tuple(earlier))
        return item.batch

    def _note(self, batch: Any) -> None:
        """Keep a digest of each worker's first batch, and of ever fewer of the later ones."""
        number = self.first + self._run.taken
        if number <= self._workers or not number & (number - 1):
            with suppress(Exception):  # it is some kind of tensor that has no plain values
                self._digests[number] = _digest(batch)

    def _check_replay(self) -> None:
        saved = self.start.saved
        is_same = all(
            self._digests.get(n, digest) == digest for n, digest in saved.get("digests", ())
        )
        if not is_same and not saved.get("is_approximate"):
            refuse_inexact(
                saved,
                "Reading this stream again did not give the batches that it gave before. Give it "
                "state_dict() and load_state_dict(), or make its order depend only on set_epoch(), "
                "and pass seed=.",
            )

    def _count(self, batch: Any) -> Any:
        """Count a batch's samples, and warn as torch does if there are more than were claimed."""
        if not self._is_stateful:
            self._note(batch)
        if self._is_stacked:
            self._stacked_samples += length_hint(_first_leaf(batch), self.config.batch_size or 1)
        claimed, fetched = self.config.reported_length, self.stats.batches + 1
        if claimed is not None and fetched > claimed:
            warn(
                f"Length of IterableDataset {self.config.dataset} was reported to be {claimed}, "
                f"but {fetched} batches have been fetched. With workers, check that the dataset "
                "uses get_worker_info() to split its samples."
            )
        return batch


@stored_as("StreamBatch")
class StreamBatch(BatchStage):
    """Batches of an iterable dataset. Each request takes its next samples."""

    _stored = fields(
        "collate_fn",
        size="_size",
        drop_last="_drop_last",
        seeds=Field.of_tuple("_seeds", Seeds),
        first_states="_first_states",
    )
    _derived = derived(
        *("label", "first_worker", "_collator", "_start", "_may_be_finished"),
        *("_takes_checkpoints", "_generators", "_holds_loaded_state", "_samples", "_read"),
        *("_made", "_checkpointed_at", "_next_checkpoint_time", "_checkpoint_seconds"),
    )

    def __init__(self, factory: BatchesFactory, start: StreamStart, seeds: Seeds | None) -> None:
        self.sequence, self.collate_fn = factory.dataset, factory.collate_fn
        self._size, self._drop_last = factory.batch_size, factory.drop_last
        self._seeds, self._first_states = seeds, factory.first_states
        self._stand_at(start)

    def _stand_at(self, start: StreamStart) -> None:
        self.label = f"batch({self._size})"
        self.first_worker = start.first_worker
        self._collator = Collator(self.collate_fn, "stream position")
        self._start = start
        self._may_be_finished = start.may_be_finished
        self._takes_checkpoints = bool(start.checkpoints)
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
        self._next_checkpoint_time = 0.0  # none of the checkpoints made here has been sent

    def _forget_loaded_state(self) -> None:
        if self._holds_loaded_state:
            self._holds_loaded_state = False
            for part in _parts_for(forget_loaded_state, self.sequence):
                forget_loaded_state(part)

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
        cost = min(seconds, self._checkpoint_seconds)  # one slow call may have been bad luck
        self._checkpoint_seconds = seconds
        self._next_checkpoint_time = start + cost / _SHARE_OF_TIME if cost > _QUICK_SECONDS else 0.0
        return StreamCheckpoint(self._made, self._read, self._samples is None, state)

    def _to_fields(self) -> Fields:
        pipe_seed, checkpoints, *rest = self._start
        start = pipe_seed, tuple(each and tuple(each) for each in checkpoints), *rest
        return super()._to_fields() | {"start": start}

    def _from_fields(self, fields: Fields) -> None:
        pipe_seed, saved, *rest = fields["start"]
        checkpoints = tuple(each and StreamCheckpoint(*each) for each in saved)
        super()._from_fields(fields)
        self._stand_at(StreamStart(pipe_seed, checkpoints, *rest))


@singledispatch
def leaves_out_state(part: object) -> bool:
    """Whether a part of a stream holds samples that the stream's `state_dict` leaves out."""
    return False


@singledispatch
def forget_loaded_state(part: object) -> None:
    """Keep a part of a stream from starting every later epoch at a state that was loaded."""


def why_state_is_unknown(stream: object) -> str | None:
    """Why a stream is read again to resume, if a part is from a version that we do not fit."""
    parts = instances_in([stream], lambda cls: why_no_plugin(cls) is not None)
    return why_no_plugin(type(parts[0])) if parts else None


def _parts_for(function: Any, stream: object) -> list[object]:
    """The objects in a stream for which that function has a handler, or would have had one."""

    def has_handler(cls: type) -> bool:
        return bool(why_no_plugin(cls)) or function.dispatch(cls) is not function.registry[object]

    return instances_in([stream], has_handler)


def check_checkpoints(details: State) -> None:
    """Refuse a position whose checkpoints lack a field."""
    for each in filter(None, details.get(CHECKPOINTS_KEY, ())):
        check_fields(each, "DataLoader", _CHECKPOINT_KEYS)


def _digest(value: Any, digest: int = 0) -> int:
    """A checksum of a batch's numbers and text, or of a sample of them if there are many."""
    if isinstance(value, torch.Tensor | np.ndarray) and value.dtype != object:
        flat = value.reshape(-1)
        value = str(flat[:: len(flat) // _DIGESTED | 1].tolist())
    if isinstance(value, str | bytes | int | float | np.generic):
        return zlib.crc32(repr(value).encode(), digest)
    for part in islice((children(value) or {}).values(), _DIGESTED):
        digest = _digest(part, digest)
    return digest


def _first_leaf(batch: Any) -> Any:
    while type(batch) is not torch.Tensor and (parts := children(batch)):
        if isinstance(first := next(iter(parts.values())), str | bytes):
            break  # a column of strings
        batch = first
    return batch


def _from_state(saved: State | None) -> StreamCheckpoint | None:
    if not saved:
        return None
    fields = {**saved, "state": pickle.dumps(saved["state"])}
    return StreamCheckpoint(*(fields[key] for key in _CHECKPOINT_KEYS))


def _as_state(checkpoints: Sequence[StreamCheckpoint | None]) -> list[State | None]:
    return [
        {**dict(zip(_CHECKPOINT_KEYS, each, strict=True)), "state": pickle.loads(each.state)}
        if each and each.state
        else None
        for each in checkpoints
    ]
