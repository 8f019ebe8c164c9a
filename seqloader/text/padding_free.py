"""`PaddingFreeCollate`: a batch as one row, with the bounds that flash attention takes.

Unlike packing, it needs no lengths beforehand, and its batches differ in their number of tokens.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.base.stored import stored_as
from seqloader.batches.memory import HEAP, Memory
from seqloader.batches.packed import POSITIONS, check_transformers, model_arguments
from seqloader.batches.padding import IGNORED, LABELS
from seqloader.text.documents import TOKENS, Fields, fields_of, joined


@stored_as("PaddingFreeCollate")
class PaddingFreeCollate:
    """A collate that joins documents, or the rows of `pack_sequences`, into one unpadded row.

    `input_ids`, `labels`, `position_ids` and any other per-token fields have shape `(1, tokens)`.
    The documents' bounds are the int32 `cu_seq_lens_q` and `cu_seq_lens_k`, and the longest has
    `max_length_q` and `max_length_k` tokens, as transformers and flash attention take them.
    With `seq_idx` and `use_cache=False`, they keep the documents apart in `model(**batch)`.

    A packed row's padding is its last sequence, if that is one token repeated and has no label.

    >>> batch = PaddingFreeCollate()([[5, 6, 7], [8, 9]])
    >>> batch["position_ids"], batch["cu_seq_lens_q"].tolist(), batch["max_length_q"]
    (tensor([[0, 1, 2, 0, 1]]), [0, 3, 5], 3)
    """

    def __init__(self) -> None:
        check_transformers()  # a spawned worker may not have imported it

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        return self.collate_into(samples, HEAP)

    def collate_into(self, samples: Sequence[Any], memory: Memory) -> dict[str, Any]:
        """The same batch, with its tensors placed in `memory`."""
        found = {n: fields_of(sample, n) for n, sample in enumerate(samples)}
        pieces = {n: _unpadded(fields, n) for n, fields in found.items() if len(fields[TOKENS])}
        if not pieces:
            raise ValueError("This batch has no tokens. Filter out the empty documents.")
        fields = joined(list(pieces.values()), list(pieces))
        fields[LABELS][fields[POSITIONS] == 0] = IGNORED
        batch = {name: _tensor(each[None], memory) for name, each in fields.items()}
        return batch | model_arguments(batch[POSITIONS])

    def __repr__(self) -> str:
        return "PaddingFreeCollate()"


def _unpadded(fields: Fields, number: int) -> Fields:
    """A document with its positions, or a packed row without its padding."""
    if POSITIONS not in fields:
        return fields | {POSITIONS: np.arange(len(fields[TOKENS]))}
    positions = fields[POSITIONS]
    if positions[0] or not ((np.diff(positions) == 1) | (positions[1:] == 0)).all():
        raise ValueError(
            f"The {POSITIONS} of document {number} do not count up from 0 in each sequence, so "
            "they do not show where those begin. Remove that field."
        )
    # A row ends in its longest document, which is the least likely to look like padding.
    last = len(positions) - 1 - int(positions[-1])
    tokens, labels = fields[TOKENS][last:], fields[LABELS][last:]
    is_padding = last and (labels == IGNORED).all() and (tokens == tokens[0]).all()
    return {name: values[:last] for name, values in fields.items()} if is_padding else fields


def _tensor(values: NDArray[Any], memory: Memory) -> torch.Tensor:
    out = memory.array(values.shape, values.dtype)
    out[...] = values
    return torch.from_numpy(out)
