"""Computing and encoding a dataset a chunk at a time, here or in workers.

A chunk is a run of samples that has been turned into flat arrays. Workers do the encoding, so the
process that writes has only to append. They are run by the same executors as a `prefetch` stage.
"""

import functools
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple, Protocol, Self, cast

from seqloader.base.messages import add_note
from seqloader.base.seqtools_views import original_error
from seqloader.batches.mismatch import name_keys
from seqloader.caching.directory import without_credentials
from seqloader.caching.origins import note_on
from seqloader.caching.storage.conversions import snapshot
from seqloader.caching.storage.encoding import Encoder, Field
from seqloader.caching.storage.kinds import UnstorableError
from seqloader.reading.take import stream_samples
from seqloader.stages.functions import prefetch_executor
from seqloader.stages.replacement import Replacer, Unreadable
from seqloader.workers.executor import Executor
from seqloader.workers.failures import Failure
from seqloader.workers.jobs import Task, WorkerContext


class Replaced(NamedTuple):
    """A sample that failed to read, and the one that took its place."""

    position: int
    substitute: int | None  # None for an input that was left out
    error: str  # in one line, with the sample's file if that is known


class Chunk(NamedTuple):
    """Some encoded samples, and those among them that were replaced."""

    samples: Field
    bad: list[tuple[Replaced, Failure]]
    inputs: int  # how many of the dataset's items this chunk and those before it have used
    checksum: int = 0  # of those items, if they are a stream's
    note: bytes | None = None  # on where this chunk's items lie, for `Origins`


class ChunkMaker(Protocol):
    """Computes the chunk that a request stands for. Each worker gets a copy."""

    @property
    def dataset(self) -> Any:
        """The user's objects in it, for an error about pickling to name."""

    def compute(self, request: Any, /) -> Chunk: ...

    def locate(self, request: Any, /) -> str:
        """What a request is for, in words."""


class Work(NamedTuple):
    """What is left to do for a build."""

    maker: ChunkMaker
    requests: Iterable[Any]
    total: int | None  # the number of inputs, those that are done included
    described: Any = None  # the dataset whose `targets` and `classes` the cache keeps
    is_read_here: bool = False  # whether the building process reads the inputs, even with workers


def read_chunk(dataset: Any, indices: range, encoder: Encoder, max_errors: int) -> Chunk:
    """Read and encode some samples. An error names the index at which it arose."""
    samples: list[Any] = []
    try:
        _read_into(samples, dataset, indices)
    except Exception:
        if not max_errors:
            raise

    def following(index: int) -> Iterable[int]:
        # The next good sample stands in, whatever the chunks' size and whoever computes them.
        steps = range(1, min(max_errors + 1, len(dataset)))
        return ((index + step) % len(dataset) for step in steps)

    read, bad = functools.cache(functools.partial(_sample_or_error, dataset)), []
    samples += map(read, indices[len(samples) :])
    for each in Replacer(dataset, read, following, max_errors).replace(list(indices), samples):
        line = error_line(each.cause, each.file)
        bad.append((Replaced(each.key, each.substitute, line), each.failure))
    return Chunk(_encode(samples, indices, encoder), bad, indices.stop)


def error_line(cause: str, file: str | None) -> str:
    """An error as a manifest keeps it."""
    line = cause.splitlines()[0]
    return without_credentials(f"{line}, in {file}" if file and f"{file} " not in line else line)


def is_readable(dataset: Any, index: int) -> bool:
    return not isinstance(_sample_or_error(dataset, index), Unreadable)


def _sample_or_error(dataset: Any, index: int) -> Any:
    samples: list[Any] = []
    try:
        _read_into(samples, dataset, range(index, index + 1))
    except UnstorableError:  # a fault in the code, which no other sample would escape
        raise
    except Exception as error:
        return Unreadable(error)
    return samples[0]


def _read_into(samples: list[Any], dataset: Any, indices: range) -> None:
    stream = None
    try:
        for sample in (stream := stream_samples(dataset, indices)):
            samples.append(snapshot(sample))
    except Exception as caught:
        error = original_error(caught)
        where = indices if stream is None else [indices[len(samples)]]  # they were read together
        add_note(error, f"Raised while caching {name_keys('dataset index', where)}.")
        raise error from error.__cause__


def _encode(samples: list[Any], indices: range, encoder: Encoder) -> Field:
    try:
        return encoder.encode(samples)
    except UnstorableError:
        for index, sample in zip(indices, samples, strict=True):
            try:
                encoder.encode([sample])
            except UnstorableError as error:
                raise UnstorableError(f"{error} Found at dataset index {index}.") from None
        raise


class DatasetChunks(NamedTuple):
    """The `ChunkMaker` of a map-style dataset. A request is a range of its indices."""

    dataset: Any
    max_errors: int
    has_shards: bool

    def compute(self, indices: range) -> Chunk:
        chunk = read_chunk(self.dataset, indices, Encoder(), self.max_errors)
        if not self.has_shards:
            return chunk
        others = {bad.position: cast(int, bad.substitute) for bad, _ in chunk.bad}
        return chunk._replace(note=note_on([others.get(n, n) for n in indices], self.dataset))

    def locate(self, indices: range) -> str:
        return f"dataset indices {indices[0]} to {indices[-1]}"


def compute_locally(work: Work, num_workers: int) -> Generator[Chunk, None, None]:
    executor = prefetch_executor(num_workers, "sharedmem", 2 * num_workers, None)
    return compute_with(executor, ChunkProducer(work.maker), work.requests)


def compute_with(
    executor: Executor, producer: "ChunkProducer", requests: Iterable[Any]
) -> Generator[Any, None, None]:
    try:
        yield from executor.run(Task(producer, requests, producer, None))
    finally:
        executor.close()


class ChunkProducer:
    """A `ChunkMaker` as an executor's `Producer`, and as its own factory."""

    first_worker = 0

    def __init__(self, maker: ChunkMaker) -> None:
        self.dataset = maker.dataset
        self._maker = maker

    def __call__(self, epoch_state: None) -> Self:
        return self

    def compute(self, request: Any, context: WorkerContext) -> Any:
        return self._maker.compute(request)

    def locate(self, request: Any, position: int) -> str:
        return self._maker.locate(request)

    def begin(self, context: WorkerContext) -> None:
        pass

    def is_cheap(self) -> bool:
        return False
