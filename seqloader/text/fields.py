"""The per-token fields of documents, joined end to end as a causal language model takes them."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.batches.packed import POSITIONS
from seqloader.batches.padding import IGNORED, LABELS, LOSS_MASKS
from seqloader.text.documents import TOKENS, is_sequence, tokens_of, within_int64

Fields = dict[str, NDArray[Any]]
_MASK = "attention_mask"
_INTEGERS = (TOKENS, LABELS, POSITIONS)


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
                f"The {name!r} of document {number} leave out some tokens, but windows are tokens "
                "alone, so a model would be trained on those. Use pack_sequences, or remove that "
                "field."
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
