"""Reading documents: sequences of tokens, or mappings that hold one under `input_ids`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, singledispatch
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.arrays.columns import Records, Source, map_columns, root_of, view_row
from seqloader.base.dispatch import import_plugin
from seqloader.base.messages import type_name
from seqloader.caching.cached import CachedDataset
from seqloader.caching.packing import Packed
from seqloader.caching.stored import Fixed, Sequences
from seqloader.orders.computed import Integers
from seqloader.reading.composites import (
    Forwarded,
    Gathered,
    Joined,
    reads_like,
    structure_of,
    unwrapped,
    with_sources,
)
from seqloader.reading.take import has_registered_reader, stream_samples

TOKENS = "input_ids"
PASSING = (Forwarded, Gathered, Joined)  # the composites that leave each item as it is


class DocumentReader:
    """Reads documents, and checks that they have the lengths that were planned with."""

    def __init__(self, documents: Any, lengths: Integers) -> None:
        self._documents = with_views(documents)
        self.lengths = lengths

    def read(self, numbers: Integers) -> dict[int, Any]:
        """The documents by number, from one batched read in which each comes once."""
        wanted = np.unique(numbers).tolist()
        found = dict(zip(wanted, read_documents(self._documents, wanted), strict=True))
        for (number, document), planned in zip(found.items(), self.lengths[wanted], strict=True):
            if (length := len(tokens_of(document, number))) != planned:
                raise ValueError(
                    f"Document {number} has {length:,} tokens, but its length was given or found "
                    f"as {planned:,}. A document must have the same length at every read, and "
                    "lengths= must be in the documents' order."
                )
        return found


def read_documents(documents: Any, numbers: list[int]) -> list[Any]:
    return list(stream_samples(documents, numbers, in_bulk=True)) if numbers else []


def tokens_of(document: Any, number: int) -> Any:
    """A document's tokens, as it holds them."""
    if isinstance(document, Mapping):
        if TOKENS not in document:
            raise ValueError(
                f"Document {number} has the fields {list(document)}, and no {TOKENS!r}. Tokenise "
                "it first, or give its tokens that name."
            )
        document = document[TOKENS]
    if not is_sequence(document):
        raise TypeError(
            f"Document {number} is a {type_name(document)}, not a sequence of tokens. Tokenise "
            f"text first. Each document is a list, an array or a tensor, or a dict with {TOKENS!r}."
        )
    return document


def is_sequence(value: Any) -> bool:
    """Whether it is a list, an array or the like, rather than one number, text or a mapping."""
    if hasattr(value, "ndim"):
        return bool(value.ndim)
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def within_int64(array: NDArray[Any]) -> NDArray[Any]:
    """The array, unless numpy would wrap one of its values round in casting it to int64."""
    if array.itemsize == 8 and array.dtype.kind == "u" and int(array.max(initial=0)) >> 63:
        raise OverflowError(f"{array.max()} does not fit int64. Store the values as another dtype.")
    return array


def with_views(documents: Any) -> Any:
    """The same documents, with their tokens as views of what is stored wherever that can be."""
    if has_registered_reader(documents := unwrapped(documents)):
        return documents
    if isinstance(structure := structure_of(documents), PASSING):
        return with_sources(documents, list(map(with_views, structure.sources)))
    import_plugin(type(documents))
    return viewed(documents)


@singledispatch
def viewed(documents: Any) -> Any:
    """`with_views` for a dataset that is not a composite."""
    return documents


@viewed.register(CachedDataset)
@viewed.register(Packed)
def _viewed_source(source: Source) -> Any:
    return _Views(_viewer(root_of(source)), len(source)) if reads_like(source, Source) else source


class _Views:
    """A sequence whose items a function gives."""

    def __init__(self, view: Callable[[int], Any], length: int) -> None:
        self._view = view
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: int) -> Any:
        return self._view(position)


def _viewer(column: Source) -> Callable[[int], Any]:
    """What gives a column's value at a position, with arrays in place of lists of numbers."""
    if isinstance(column, Records) and isinstance(fields := map_columns(_viewer, column), Mapping):
        return lambda position: {name: view(position) for name, view in fields.items()}
    if isinstance(column, Sequences) and isinstance(items := column.items, Fixed):
        values, ends = np.asarray(items.values), column.extents
        if items.disguised is None and isinstance(ends, int):
            return values.reshape(len(column), ends, *values.shape[1:]).__getitem__
        if items.disguised is None:
            offsets = np.asarray(ends)
            return lambda position: values[offsets.item(position) : offsets.item(position + 1)]
    return partial(view_row, column)
