"""Computing and encoding a dataset a chunk at a time, here or in workers."""

from collections.abc import Generator
from typing import Any, NamedTuple

from seqloader.reports import add_note
from seqloader.sources.seqtools_views import original_error
from seqloader.sources.take import stream_samples
from seqloader.stages.functions import prefetch
from seqloader.storage.encoding import Encoder, Field
from seqloader.storage.kinds import Unstorable


def read_chunk(dataset: Any, indices: range, encoder: Encoder) -> Field:
    samples: list[Any] = []
    try:
        for sample in stream_samples(dataset, indices):
            samples.append(sample)
    except Exception as caught:
        error = original_error(caught)
        add_note(error, f"Raised while caching dataset index {indices[len(samples)]}.")
        raise error from error.__cause__
    try:
        return encoder.encode(samples)
    except Unstorable:
        for index, sample in zip(indices, samples, strict=True):
            try:
                encoder.encode([sample])
            except Unstorable as error:
                raise Unstorable(f"{error} Found at dataset index {index}.") from None
        raise


class Chunks(NamedTuple):
    """The chunks of a dataset from `start` on."""

    dataset: Any
    start: int
    size: int

    def spans(self) -> list[range]:
        everything = range(len(self.dataset))
        return [everything[n : n + self.size] for n in everything[self.start :: self.size]]

    def compute(self, indices: range) -> Field:
        return read_chunk(self.dataset, indices, Encoder())


def computed_locally(chunks: Chunks, num_workers: int) -> Generator[Field, None, None]:
    stage = prefetch(_InOrder(chunks), num_workers)
    try:
        yield from stage
    finally:
        stage.close()


class _InOrder:
    def __init__(self, chunks: Chunks) -> None:
        self.dataset = chunks.dataset  # so that an error about pickling names it plainly
        self._chunks = chunks
        self._spans = chunks.spans()

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, number: int) -> Field:
        return self._chunks.compute(self._spans[number])
