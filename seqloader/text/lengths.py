"""The number of tokens in each document, found without reading the tokens where that can be."""

import zlib
from collections.abc import Mapping
from functools import singledispatch
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from seqloader.batches.dispatch import import_plugin
from seqloader.caching.cached import CachedDataset
from seqloader.compat.tags import stored_as
from seqloader.reports import type_name
from seqloader.samplers.computed import Integers
from seqloader.sources.columns import Source, view_row
from seqloader.sources.composites import (
    Forwarded,
    Gathered,
    Joined,
    Zipped,
    reads_like,
    structure_of,
    unwrapped,
)
from seqloader.sources.take import has_registered_reader
from seqloader.stages.reshuffling import check_selectable, identities, moves_with_the_epoch
from seqloader.text.documents import TOKENS, DocumentReader, read_documents, tokens_of, with_views

_DOCUMENTS_AT_A_TIME = 256


@stored_as("DocumentLengths")
class DocumentLengths(NamedTuple):
    """The lengths of a sequence's documents, which follow them when a shuffle moves them."""

    values: Integers  # in the order before any shuffle
    are_shuffled: bool
    were_read: bool
    checksum: int

    @classmethod
    def of(cls, documents: Any, given: Any, verb: str) -> Self:
        if are_shuffled := moves_with_the_epoch(documents):
            check_selectable(documents, verb)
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


@singledispatch
def stored_lengths(documents: Any) -> Any:
    """An array of the length of each document, or of its `input_ids`. None if it takes a read."""
    match None if has_registered_reader(documents) else structure_of(documents):
        case Forwarded([inner]):
            return _stored(inner)
        case Gathered([inner], _, indexes):
            lengths = _stored(inner)
            is_positional = not hasattr(indexes, "iloc")
            if lengths is not None and is_positional:
                return lengths[np.asarray(indexes).astype(np.int64, copy=False)]
        case Zipped(sources, _, names) if names and TOKENS in names:
            return _stored(sources[names.index(TOKENS)])
        case Joined(sources):
            parts: list[Any] = list(map(_stored, sources))
            if all(part is not None for part in parts):
                return np.concatenate([np.empty(0, np.int64), *parts])
    return None


@stored_lengths.register(list)
@stored_lengths.register(tuple)
def _of_list(documents: Any) -> Any:
    if type(documents) not in (list, tuple) or has_registered_reader(documents):
        return None
    return [len(tokens_of(document, number)) for number, document in enumerate(documents)]


@stored_lengths.register(CachedDataset)
def _of_cache(cached: CachedDataset) -> Any:
    if not (len(cached) and reads_like(cached, Source)) or has_registered_reader(cached):
        return None
    tokens_of(first := view_row(cached, 0), 0)
    return cached.lengths(TOKENS) if isinstance(first, Mapping) else cached.lengths()


def _stored(documents: Any) -> Integers | None:
    import_plugin(type(documents := unwrapped(documents)))
    lengths = stored_lengths(documents)
    return None if lengths is None else np.ascontiguousarray(lengths, np.int64)


def _by_reading(documents: Any) -> Integers:
    from tqdm import tqdm  # only this needs it

    lengths, views = np.empty(len(documents), np.int64), with_views(documents)
    with tqdm(desc="Reading the documents' lengths", total=len(lengths), delay=3) as progress:
        for start in range(0, len(lengths), _DOCUMENTS_AT_A_TIME):
            numbers = list(range(start, min(start + _DOCUMENTS_AT_A_TIME, len(lengths))))
            read = zip(read_documents(views, numbers), numbers, strict=True)
            lengths[numbers] = [len(tokens_of(*each)) for each in read]
            progress.update(len(numbers))
    return lengths


def _checked(given: Any, count: int) -> Integers:
    advice = "Pass the number of tokens in each document, or leave lengths out."
    try:
        lengths = np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)
    except ValueError:  # sequences, rather than their lengths
        lengths = np.asarray(None)
    if lengths.ndim != 1 or (lengths.size and lengths.dtype.kind not in "iu"):
        raise TypeError(f"lengths is a {type_name(given)} that is not of integers. {advice}")
    if len(lengths) != count:
        raise ValueError(f"There are {len(lengths):,} lengths for {count:,} documents. {advice}")
    if lengths.min(initial=0) < 0:
        raise ValueError(f"lengths has {lengths.min()} for document {lengths.argmin()}. {advice}")
    return lengths.astype(np.int64)
