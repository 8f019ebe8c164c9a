"""Reading documents, checking their per-token fields, and joining those end to end.

A document is a sequence of tokens, or a mapping that holds one under `input_ids`, perhaps beside
`labels` and masks. Packing, windows and the padding-free collate all take documents through here,
so they accept and refuse the same things. Stored tokens are read as views, since they are about to
be copied into a row anyway.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import singledispatch
from numbers import Number
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.arrays.columns import Records, Source
from seqloader.base.dispatch import import_plugin
from seqloader.base.messages import type_name
from seqloader.base.progress import progress_bar
from seqloader.batches.packed import POSITIONS
from seqloader.batches.padding import IGNORED, LABELS, LOSS_MASKS
from seqloader.caching.cached import CachedDataset
from seqloader.caching.packing import Packed
from seqloader.caching.storage.columns import Fixed, Sequences
from seqloader.orders.order import Integers
from seqloader.reading.composites import (
    PASSING,
    reads_like,
    source_name,
    structure_of,
    unwrapped,
    with_sources,
)
from seqloader.reading.fields import given_lengths, lengths_of, stored_field
from seqloader.reading.take import has_registered_reader, stream_samples
from seqloader.stages.epochs import moves_with_the_epoch
from seqloader.stages.selecting import check_selectable, identities

TOKENS = "input_ids"

Fields = dict[str, NDArray[Any]]
_MASK = "attention_mask"
_INTEGERS = (TOKENS, LABELS, POSITIONS)
_DOCUMENTS_AT_A_TIME = 256


class DocumentReader:
    """Reads documents, and checks that they have the lengths that were planned with."""

    def __init__(self, documents: Any, lengths: Integers) -> None:
        self._documents = with_views(documents)
        self.lengths = lengths

    def read(self, numbers: Integers) -> dict[int, Any]:
        """The documents by number, read together, and each only once."""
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
def _viewed_source(source: CachedDataset | Packed) -> Any:
    return _Views(_viewer(source._root), len(source)) if reads_like(source, Source) else source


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
    if isinstance(column, Records) and isinstance(fields := column.map_columns(_viewer), Mapping):
        return lambda position: {name: view(position) for name, view in fields.items()}
    if isinstance(column, Sequences) and isinstance(items := column.items, Fixed):
        values, ends = np.asarray(items.values), column.extents
        if items.disguised is None and isinstance(ends, int):
            return values.reshape(len(column), ends, *values.shape[1:]).__getitem__
        if items.disguised is None:
            offsets = np.asarray(ends)
            return lambda position: values[offsets.item(position) : offsets.item(position + 1)]
    return column.view_row


def fields_of(document: Any, number: int) -> Fields:
    """A document's sequences of numbers, with masked `labels` and without `attention_mask`."""
    tokens = tokens_of(document, number)
    fields: Fields = {}
    for name, value in {TOKENS: tokens, **_others(document)}.items():
        if name not in _INTEGERS and not _holds_numbers(value):
            continue
        fields[name] = array = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
        if array.shape != (len(tokens),):
            raise ValueError(
                f"The {name!r} of document {number} have shape {array.shape}, not one number for "
                f"each of its {len(tokens):,} tokens. "
                + (
                    "Make them flat: a tokenizer's return_tensors= adds an axis."
                    if name == TOKENS
                    else "Make the field as long as the tokens, or remove it."
                )
            )
        if name in _INTEGERS and array.size and array.dtype.kind not in "iu":
            raise TypeError(
                f"The {name!r} of document {number} are of dtype {array.dtype}. Make them integers."
            )
    if _MASK in fields and not fields.pop(_MASK).all():
        raise ValueError(
            f"Document {number} has padding, as its {_MASK} has zeros. Tokenise without padding."
        )
    fields.setdefault(LABELS, fields[TOKENS])
    for name in fields.keys() & LOSS_MASKS:
        labels = within_int64(fields[LABELS]).astype(np.int64)
        fields[LABELS] = np.where(fields[name], labels, IGNORED)
    return fields


def check_unmasked(document: Any, number: int, part: slice) -> None:
    """Refuse to make bare tokens of a part of a document, if some are not to be trained on."""
    for name, values in _others(document).items():
        masked = IGNORED if name == LABELS else 0
        marks_tokens = name in (LABELS, _MASK, *LOSS_MASKS) and is_sequence(values)
        if marks_tokens and masked in values[part]:
            raise ValueError(
                f"The {name!r} of document {number} leave out some tokens, but windows keep only "
                "the tokens, so a model would be trained on those. Use pack_sequences, or remove "
                "that field."
            )


def joined(pieces: Sequence[Fields], numbers: Sequence[int]) -> Fields:
    """Each field of some pieces end to end, integers as int64. `numbers` are their documents'."""
    for piece, number in zip(pieces, numbers, strict=True):
        if odd := piece.keys() ^ pieces[0].keys():
            raise ValueError(
                f"Only one of documents {numbers[0]} and {number} has {sorted(odd)}. Give all the "
                "documents the same per-token fields."
            )
    fields: Fields = {}
    for name in dict.fromkeys([TOKENS, LABELS, *pieces[0]]):
        arrays = [within_int64(piece[name]) for piece in pieces]
        are_integers = all(array.dtype.kind in "iu" for array in arrays)
        fields[name] = np.concatenate(arrays, dtype=np.int64 if are_integers else None)
    return fields


def _others(document: Any) -> Mapping[str, Any]:
    """A document's fields. Arrow gives None for those that only other documents have."""
    is_mapping = isinstance(document, Mapping)
    return {k: v for k, v in document.items() if v is not None} if is_mapping else {}


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.size > 0 and value.dtype.kind in "biuf"
    if not (is_sequence(value) and len(value)):
        return False
    return isinstance(first := value[0], Number | np.bool_) or getattr(first, "ndim", None) == 0


class DocumentLengths(NamedTuple):
    """The number of tokens in each document, found without reading the tokens where that can be.

    The lengths follow the documents when a shuffle moves them.
    """

    values: Integers  # in the order before any shuffle
    are_shuffled: bool
    were_read: bool
    checksum: int

    @classmethod
    def of(cls, documents: Any, given: Any, verb: str) -> Self:
        if are_shuffled := moves_with_the_epoch(documents):
            check_selectable(documents, verb)
        given = lengths_of(documents, given) if isinstance(given, str) else given
        found = _stored(documents) if given is None else _checked(given, len(documents))
        values = lengths = _by_reading(documents) if found is None else found
        if given is not None:  # no row will ever read those that are said to be empty
            DocumentReader(documents, lengths).read((lengths == 0).nonzero()[0])
        if are_shuffled:
            places = identities(documents)
            values = np.zeros(places.max(initial=-1) + 1, np.int64)
            values[places] = lengths
        return cls(values, are_shuffled, found is None, zlib.crc32(values.data))

    def in_order_of(self, documents: Any) -> Integers:
        return self.values[identities(documents)] if self.are_shuffled else self.values


def _stored(documents: Any) -> Integers | None:
    """The lengths, unless finding them takes a read of the documents."""
    if type(documents := unwrapped(documents)) in (list, tuple) or not len(documents):
        return _by_reading(documents)  # which costs nothing
    for name in (TOKENS, None):
        if (lengths := stored_field(documents, name, True)) is not None:
            [first] = read_documents(with_views(documents), [0])
            tokens_of(first, 0)  # which raises if those are not the lengths of tokens
            return np.ascontiguousarray(lengths, np.int64)
    return None


def _by_reading(documents: Any) -> Integers:
    lengths, views = np.empty(len(documents), np.int64), with_views(documents)
    title = f"Reading the lengths of {source_name(documents)}"
    with progress_bar(title, "document", len(lengths), only_if_slow=True) as progress:
        for start in range(0, len(lengths), _DOCUMENTS_AT_A_TIME):
            numbers = list(range(start, min(start + _DOCUMENTS_AT_A_TIME, len(lengths))))
            read = zip(read_documents(views, numbers), numbers, strict=True)
            lengths[numbers] = [len(tokens_of(*each)) for each in read]
            progress.update(len(numbers))
    return lengths


def _checked(given: Any, count: int) -> Integers:
    advice = "Pass the number of tokens in each document, or leave lengths out."
    lengths = given_lengths(given)
    if lengths is None or (lengths.size and lengths.dtype.kind not in "iu"):
        raise TypeError(f"lengths is a {type_name(given)} that is not of integers. {advice}")
    if len(lengths) != count:
        raise ValueError(f"There are {len(lengths):,} lengths for {count:,} documents. {advice}")
    if lengths.min(initial=0) < 0:
        raise ValueError(f"lengths has {lengths.min()} for document {lengths.argmin()}. {advice}")
    return lengths.astype(np.int64)
