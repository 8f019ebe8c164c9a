"""A collate for samples that differ in length."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Number
from typing import Any, Literal

import numpy as np
import torch

from seqloader.batches.collate import collate_into, has_own_rule, regroup
from seqloader.batches.containers import transpose
from seqloader.batches.memory import Memory


@dataclass(frozen=True)
class PadCollate:
    """Like `default_collate`, but pads arrays, tensors and lists of numbers along their first axis.

    >>> PadCollate(pad_value=-1)([([5, 6, 7], 0), ([8], 1)])
    [tensor([[ 5,  6,  7],
            [ 8, -1, -1]]), tensor([0, 1])]

    Args:
        pad_value: what fills the gaps. Every padded field's dtype must be able to hold it.
        side: which end of a short sequence is padded.
        batch_first: whether a padded field is (batch, time, ...) rather than (time, batch, ...).
        multiple_of: the padded length is rounded up to a multiple of this.
    """

    pad_value: float = 0
    side: Literal["left", "right"] = "right"
    batch_first: bool = True
    multiple_of: int = 1

    def __post_init__(self) -> None:
        if not _is_number(self.pad_value):
            raise ValueError(f"pad_value must be a number, not {self.pad_value!r}")
        if self.side not in ("left", "right"):
            raise ValueError(f'side must be "left" or "right", not {self.side!r}')
        if not isinstance(self.batch_first, bool):
            raise ValueError(f"batch_first must be True or False, not {self.batch_first!r}")
        if not isinstance(self.multiple_of, Integral) or self.multiple_of < 1:
            raise ValueError(f"multiple_of must be a positive integer, not {self.multiple_of!r}")

    def __call__(self, samples: Sequence[Any]) -> Any:
        return pad_into(self, samples, None)


def pad_into(settings: PadCollate, samples: Sequence[Any], memory: Memory | None) -> Any:
    """What `settings(samples)` returns, with the padded leaves placed in `memory`."""
    first = samples[0]
    if isinstance(first, torch.Tensor | np.ndarray) and first.ndim:
        return _pad(settings, [_as_tensor(sample) for sample in samples], memory)
    if all(isinstance(sample, list) and all(map(_is_number, sample)) for sample in samples):
        # Collating all the numbers together gives them one dtype, even if some lists are empty.
        numbers = [number for sample in samples for number in sample]
        flat = collate_into(numbers, None) if numbers else torch.empty(0, dtype=torch.int64)
        return _pad(settings, flat.split([len(sample) for sample in samples]), memory)
    groups = None if has_own_rule(type(first)) else transpose(samples)
    if groups is None:
        return collate_into(samples, memory)
    return regroup(first, {key: pad_into(settings, group, memory) for key, group in groups.items()})


def _pad(settings: PadCollate, parts: Sequence[torch.Tensor], memory: Memory | None) -> Any:
    # An empty array made without care is float64 and flat, so it gets no say.
    telling = [part for part in parts if not part.ndim or len(part)] or parts[:1]
    kinds = {(tuple(part.shape[1:]), part.dtype, part.ndim > 0) for part in telling}
    if len(kinds) > 1:
        found = {(tuple(part.shape[1:]), part.dtype): tuple(part.shape) for part in telling}
        listing = ", ".join(f"{shape} {dtype}" for (_, dtype), shape in found.items())
        raise RuntimeError(
            "PadCollate pads only the first axis, so the other axes and the dtype of a field must "
            f"agree. Found {listing}."
        )
    [(inner, dtype, _)] = kinds
    _check_fits(settings.pad_value, dtype)
    length = -(-max(map(len, parts)) // settings.multiple_of) * settings.multiple_of
    shape = (*((len(parts), length) if settings.batch_first else (length, len(parts))), *inner)
    if memory is None or any(part.requires_grad for part in parts):
        padded = torch.empty(shape, dtype=dtype, device=telling[0].device)
    else:
        padded = memory.tensor(shape, dtype)
    rows = padded.fill_(settings.pad_value)
    if not settings.batch_first:
        rows = rows.transpose(0, 1)
    for row, part in enumerate(parts):
        if len(part):
            start = 0 if settings.side == "right" else length - len(part)
            rows[row, start : start + len(part)] = part
    return padded


def _check_fits(value: float, dtype: torch.dtype) -> None:
    if dtype.is_floating_point or dtype.is_complex:
        return
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if not (low <= value <= high and value == int(value)):
        raise ValueError(
            f"pad_value={value!r} does not fit a field of dtype {dtype}. Choose a value that does, "
            "or give the field a wider dtype."
        )


def _as_tensor(sequence: Any) -> torch.Tensor:
    # A copy, since the array may be read-only or flipped.
    return sequence if isinstance(sequence, torch.Tensor) else torch.from_numpy(np.array(sequence))


def _is_number(value: Any) -> bool:
    return isinstance(value, Number | np.bool_)
