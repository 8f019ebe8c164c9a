"""What a batch of packed rows carries, so that a model keeps its documents apart.

Those arguments describe the whole batch, so no row can hold them, and the collate has to add them.
That is why this lies beside the collates, and not in `text` with the packing.
"""

import sys
from typing import Any

import numpy as np
import torch

from seqloader.base.stored import stored_as

POSITIONS, USE_CACHE = "position_ids", "use_cache"


class RowMark(np.ndarray[Any, np.dtype[np.bool_]]):
    """The `use_cache` of a packed row: an empty array that transformers' collators may not read.

    They know nothing of packing, and a model would fail on their batch with an error that names no
    cause. They reach an array through `np.stack` or `tolist`. To any other caller this is a plain
    array, and it is stored and pickled as one.
    """

    def __array_function__(self, *arguments: Any) -> Any:
        _refuse_transformers(sys._getframe(1).f_globals.get("__name__", ""))
        return super().__array_function__(*arguments)

    def tolist(self) -> Any:
        _refuse_transformers(sys._getframe(1).f_globals.get("__name__", ""))
        return super().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def _refuse_transformers(caller: str) -> None:
    if caller.startswith("transformers."):
        raise ValueError(
            "These are rows of pack_sequences, and under transformers' own collators their "
            "documents would attend to each other. Call seqloader.adopt(trainer), or pass "
            "data_collator=seqloader.default_collate."
        )


@stored_as("PackedRow")
class PackedRow(dict[str, Any]):
    """A row of `pack_sequences`, which gains the model's arguments when rows are collated.

    The class is for torch's collate, which copies the first sample and calls `update` with the
    stacked fields.

    A row's `use_cache` is an empty array, which the batch replaces with False. By it our collate
    knows a row in any dict. And a model fails on it after a collate that knows nothing of packing,
    when it would otherwise let the documents see each other.
    """

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        super().update(arguments_for_rows(self))


def arguments_for_rows(fields: dict[str, Any]) -> dict[str, Any]:
    """The model's arguments if these are the fields of packed rows, just stacked. Else nothing."""
    mark = fields.get(USE_CACHE)
    is_packed = isinstance(mark, torch.Tensor) and mark.shape[1:] == (0,) and POSITIONS in fields
    return model_arguments(fields[POSITIONS]) if is_packed else {}


def model_arguments(positions: torch.Tensor) -> dict[str, Any]:
    """What transformers needs beside these `position_ids`, of shape (rows, tokens).

    Most attention finds the documents from the positions, but only without a cache. Flash
    attention takes their bounds in the flattened batch, and recurrent layers their numbers.
    """
    is_start = positions == 0
    is_start[:, 0] = True
    bounds = torch.nn.functional.pad(is_start.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    longest = int(bounds.diff().max())
    return {
        USE_CACHE: False,
        "seq_idx": is_start.cumsum(1, dtype=torch.int32) - 1,
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds.clone(),
        "max_length_q": longest,
        "max_length_k": longest,
    }
