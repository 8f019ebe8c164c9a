"""The batch stage for an iterable dataset."""

import inspect
import pickle
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import repeat
from typing import Any, NamedTuple, NoReturn

from seqloader.reports import add_note, warn
from seqloader.seeding import Seeds, SeedStream, seed_datapipe
from seqloader.sources.take import NO_SAMPLE
from seqloader.stages.batches import Batches
from seqloader.stages.collating import collate
from seqloader.workers.jobs import Exhausted, WorkerContext

_QUICK_SECONDS, _SMALL_BYTES = 0.0002, 10_000


class Bookmark(NamedTuple):
    """Where one copy of the dataset stood after a batch."""

    batches: int
    samples: int
    has_ended: bool
    state: bytes | None  # pickled, or None if the dataset would not give it
    behind: int = 0  # how many batches have been made since
    is_spent: bool = False  # whether it is from the end of an earlier epoch


class Marked(NamedTuple):
    batch: Any
    worker: int
    bookmark: Bookmark | int  # or how far behind the last one now is


class StreamStart(NamedTuple):
    epoch: int = 0
    pipe_seed: int | None = None  # for a DataPipe that has to be seeded again
    bookmarks: tuple[Bookmark | None, ...] = ()  # one for each worker, if batches are to be marked
    first_worker: int = 0
    may_be_spent: bool = False  # whether the dataset may hold the state of an epoch that is over


class StreamedBatches(Batches):
    """Each request takes the next samples of an iterable dataset."""

    def __init__(
        self,
        dataset: Any,
        size: int | None,
        drop_last: bool,
        collate_fn: Any,
        start: StreamStart,
        seeds: Seeds | None,
    ) -> None:
        self.label = f"batch({size})"
        self.sequence = dataset
        self.first_worker = start.first_worker
        self._size = size
        self._drop_last = drop_last
        self._collate_fn = collate_fn
        self._start = start
        self._seeds = seeds
        self._may_be_spent = start.may_be_spent
        self._is_marking = bool(start.bookmarks) and is_stateful(dataset)
        self._samples: Iterator[Any] | None = None  # once it has ended, since it might start over
        self._read = self._made = self._marked_at = 0
        self._next_mark = 0.0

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
        bookmark = start.bookmarks[context.worker] if start.bookmarks else None
        if bookmark is not None and bookmark.state is not None:
            self._return_to(bookmark, bookmark.state, context)
        else:
            self._open(context)

    def compute(self, request: None, context: WorkerContext) -> Any:
        try:
            batch = self._seeded(self._made, context, self._next_batch, context)
        except Exhausted:
            if self._made > 0 or not self._may_be_spent:
                raise
            self._may_be_spent, self._read = False, 0
            self._open(context)
            return self.compute(request, context)
        except BaseException:
            self._made += 1
            raise
        self._made += 1
        return Marked(batch, context.worker, self._bookmark()) if self._is_marking else batch

    def locate(self, request: None, position: int) -> str:
        return "the stream" if position == NO_SAMPLE else f"stream position {position}"

    def epoch_state(self) -> StreamStart:
        return self._start

    def _return_to(self, bookmark: Bookmark, state: bytes, context: WorkerContext) -> None:
        self.sequence.load_state_dict(pickle.loads(state))
        self._made, self._read, self._may_be_spent = bookmark.batches, bookmark.samples, False
        if not bookmark.has_ended:
            self._open(context)
        for _ in range(bookmark.behind):
            with suppress(Exception):  # if it failed then, the loop went on
                self.compute(None, context)
        if bookmark.is_spent:
            self._made, self._read, self._may_be_spent = 0, 0, True
            if bookmark.has_ended:
                self._open(context)
        self._next_mark = 0.0  # the parent has seen none of the bookmarks made here

    def _open(self, context: WorkerContext) -> None:
        self._samples = self._seeded(-1, context, iter, self.sequence)

    def _seeded(self, number: int, context: WorkerContext, work: Any, argument: Any) -> Any:
        if self._seeds is None:
            return work(argument)
        return self._seeds.run(
            context.owner, (SeedStream.STREAM, context.worker, number), work, argument
        )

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
        return collate(
            samples if self._size is not None else samples[0],
            self._collate_fn,
            context.memory,
            range(first, self._read),
            "stream position",
        )

    def _bookmark(self) -> Bookmark | int:
        """A state that is slow to take is taken less often, so that it costs a tenth at most."""
        state, start = None, time.perf_counter()
        if start < self._next_mark and self._samples is not None:
            return self._made - self._marked_at
        try:
            state = pickle.dumps(self.sequence.state_dict())
        except Exception as error:  # which must not stop a run that will never be resumed
            warn(
                f"Could not take the dataset's state_dict() ({error!r}), so resuming would read "
                "the epoch again from its start."
            )
        seconds, self._marked_at = time.perf_counter() - start, self._made
        is_slow = seconds > _QUICK_SECONDS and len(state or b"") > _SMALL_BYTES
        self._next_mark = start + 10 * seconds if is_slow else 0.0
        return Bookmark(self._made, self._read, self._samples is None, state)


def is_stateful(value: Any) -> bool:
    """Whether it has both state methods, in the form that needs no other arguments."""
    try:
        inspect.signature(value.state_dict).bind()
        inspect.signature(value.load_state_dict).bind({})
    except (AttributeError, TypeError, ValueError):
        return False
    return True
