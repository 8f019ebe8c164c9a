"""`pack` makes a compact list: one without Python objects, so that workers can share it.

It is the cache's stored form, written as one chunk to memory instead of to files.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.arrays.columns import SourceView
from seqloader.base.stored import stored_as
from seqloader.caching.storage.decoding import Decoder
from seqloader.caching.storage.encoding import ChunkWriter, Encoder


@stored_as("Packed")
class Packed(SourceView, Sequence[Any]):
    """The compact list that `pack` returns."""

    def __repr__(self) -> str:
        return f"<compact list of {len(self):,} items>"


def pack(items: Iterable[Any]) -> Sequence[Any]:
    """The items as a compact list: a read-only sequence in a few buffers, which workers share.

    Reading from a Python list writes to reference counts, so each worker ends up with a copy of
    it. Strings, bytes, numbers, arrays, tensors and containers of them are stored as they are, and
    other objects pickled. Each read returns a fresh copy.

    To pack documents into rows of tokens for a language model, use `pack_sequences`.

    >>> pack([("cat.jpg", 0), ("dog.jpg", 1)])[-1]
    ('dog.jpg', 1)
    """
    if isinstance(items, str | bytes | Mapping):
        raise TypeError(f"pack() takes a list of items, not a {type(items).__name__}.")
    encoder, store = Encoder(may_pickle=True), _MemoryStore()
    writer = ChunkWriter(store)
    writer.add(encoder.encode(list(items)))
    schema = writer.finish()
    return Packed(Decoder(store.__getitem__, encoder.classes, may_unpickle=True).decode(schema))


class _MemoryStore(dict[str, NDArray[Any]]):
    """A `Store` in memory, for a single chunk."""

    def append(self, name: str, values: NDArray[Any]) -> None:
        self[name] = np.concatenate([self[name], values]) if name in self else values

    def blocks(self, name: str, multiple_of: int) -> Iterator[NDArray[Any]]:
        yield self[name]

    def finish(self, name: str, shape: tuple[int, ...]) -> str:
        self[name] = self[name].reshape(shape)
        return name
