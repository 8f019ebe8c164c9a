"""The number of tokens in each document, found without reading the tokens where that can be."""

import zlib
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from seqloader.base.messages import type_name
from seqloader.orders.order import Integers
from seqloader.reading.composites import (
    unwrapped,
)
from seqloader.reading.fields import lengths_of, stored_field
from seqloader.stages.epochs import moves_with_the_epoch
from seqloader.stages.selecting import check_selectable, identities
from seqloader.text.documents import TOKENS, DocumentReader, read_documents, tokens_of, with_views

_DOCUMENTS_AT_A_TIME = 256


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
