"""Computing and encoding a dataset a chunk at a time, here or in workers."""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
import torch

from seqloader.batches.containers import children, rebuild
from seqloader.batches.memory import is_plain_array
from seqloader.batches.mismatch import name_keys
from seqloader.compat.seqtools_views import original_error
from seqloader.reports import add_note
from seqloader.sources.take import stream_samples
from seqloader.stages.functions import prefetch
from seqloader.storage.encoding import MAX_DEPTH, Encoder, Field
from seqloader.storage.kinds import UnstorableError, kind_of

_IMMUTABLE = {type(None), bool, int, float, str, bytes}


def read_chunk(dataset: Any, indices: range, encoder: Encoder) -> Field:
    """Read and encode some samples. An error names the index at which it arose."""
    samples: list[Any] = []
    stream = None
    try:
        for sample in (stream := stream_samples(dataset, indices)):
            samples.append(_snapshot(sample))
    except Exception as caught:
        error = original_error(caught)
        where = indices if stream is None else [indices[len(samples)]]  # a bulk read has them all
        add_note(error, f"Raised while caching {name_keys('dataset index', where)}.")
        raise error from error.__cause__
    try:
        return encoder.encode(samples)
    except UnstorableError:
        for index, sample in zip(indices, samples, strict=True):
            try:
                encoder.encode([sample])
            except UnstorableError as error:
                raise UnstorableError(f"{error} Found at dataset index {index}.") from None
        raise


def _snapshot(value: Any, depth: int = 0) -> Any:
    """A copy of a sample's mutable parts, since a dataset may refill one buffer for each."""
    cls = type(value)
    if is_plain_array(cls):
        return np.array(value)
    if cls is torch.Tensor:
        return value.clone()
    if cls is list and set(map(type, value)) <= _IMMUTABLE:
        return value.copy()
    if cls in _IMMUTABLE or depth > MAX_DEPTH:
        return value
    try:
        is_container = kind_of(value).form in ("record", "sequence")
    except UnstorableError:
        return value
    parts = children(value) if is_container else None
    if parts is None:
        return value
    return rebuild(value, {key: _snapshot(part, depth + 1) for key, part in parts.items()})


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


def compute_locally(chunks: Chunks, num_workers: int) -> Generator[Field, None, None]:
    stage = prefetch(_ChunkSequence(chunks), num_workers)
    try:
        yield from stage
    finally:
        stage.close()


class _ChunkSequence:
    """The chunks as a sequence, for a prefetch stage to compute."""

    def __init__(self, chunks: Chunks) -> None:
        self.dataset = chunks.dataset  # so that an error about pickling names it plainly
        self._chunks = chunks
        self._spans = chunks.spans()

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, number: int) -> Field:
        return self._chunks.compute(self._spans[number])
