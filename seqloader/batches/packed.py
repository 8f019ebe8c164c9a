"""What a batch of packed rows carries, so that a model keeps its documents apart.

Those arguments describe the whole batch, so no row can hold them, and the collate has to add them.
That is why this lies beside the collates, and not in `text` with the packing.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from seqloader.base import versions
from seqloader.base.stored import stored_as

POSITIONS, USE_CACHE = "position_ids", "use_cache"
_MASK = "attention_mask"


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
    if is_packed and getattr(fields.get(_MASK), "ndim", 0) == 2:
        raise ValueError(
            f"With an {_MASK}, the documents of packed rows would attend to each other. The rows "
            "need none, so leave out PadCollate's mask=, or the map that adds it."
        )
    return model_arguments(fields[POSITIONS]) if is_packed else {}


def positions_of_rows(samples: object) -> list[Any]:
    """Each sample's `position_ids`, if they are packed rows. Else nothing."""
    first = samples[0] if isinstance(samples, list) and samples else None
    if not (isinstance(first, dict) and USE_CACHE in first and POSITIONS in first):
        return []
    return [row[POSITIONS] for row in cast(list[Any], samples)]


def joins_documents(batch: object, positions: Sequence[Any]) -> bool:
    """Whether a model's arguments have lost the documents of the rows that had these positions.

    A batch in another form, or with a mask for each pair of tokens, is the user's own affair.
    """
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        return False
    if (mask := batch.get(_MASK)) is not None:
        return len(np.shape(mask)) <= 2
    has_bounds = any(str(name).startswith("cu_seq") for name in batch)
    return not has_bounds or _steps(batch.get(POSITIONS, ())) > sum(map(_steps, positions))


def _steps(positions: Any) -> int:
    """How many tokens carry on the document of the token before them."""
    return int((torch.as_tensor(positions).diff() == 1).sum())


def check_transformers() -> None:
    """Refuse packing if the program has imported a transformers that would join the documents."""
    versions.require("transformers", "Keeping packed documents apart")
    if versions.is_older("transformers", "5.0") and versions.is_older("torch", "2.6"):
        raise RuntimeError(
            f"On {versions.named('torch')}, {versions.named('transformers')} lets packed documents "
            "attend to each other. Upgrade to torch 2.6 or to transformers 5."
        )


def model_arguments(positions: torch.Tensor) -> dict[str, Any]:
    """What transformers needs beside these `position_ids`, of shape (rows, tokens).

    Most attention finds the documents from the positions, but only without a cache. Flash
    attention takes their bounds in the flattened batch, and recurrent layers their numbers.
    """
    check_transformers()
    # In numpy, as torch would wake its threads, which costs more than the work.
    is_start = positions.numpy(force=True) == 0
    is_start[:, 0] = True
    bounds = np.append(np.flatnonzero(is_start), is_start.size).astype(np.int32)
    longest, tensor = int(np.diff(bounds).max()), partial(torch.as_tensor, device=positions.device)
    return {
        USE_CACHE: False,
        "seq_idx": tensor(is_start.cumsum(1, dtype=np.int32) - 1),
        "cu_seq_lens_q": tensor(bounds),
        "cu_seq_lens_k": tensor(bounds.copy()),
        "max_length_q": longest,
        "max_length_k": longest,
    }
