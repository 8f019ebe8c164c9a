"""Stacking the values of one field, which differ in length along their first axis."""

import functools
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from numbers import Number
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.batches.collate import collate_into
from seqloader.batches.convert import into_tensors
from seqloader.batches.memory import (
    HEAP,
    TORCH_DTYPES,
    Memory,
    is_dense,
    is_plain_array,
    join_small,
    native,
)

Lengths = NDArray[np.int64]

# Up to this size, copying a sequence twice takes less time than one more call into torch.
_SHORT_BYTES = 1 << 14
_size_in_bytes, _dtype = attrgetter("nbytes"), attrgetter("dtype")


class Padding(NamedTuple):
    """`PadCollate`'s settings for one field, and the padding that they describe."""

    value: float
    side: str
    batch_first: bool
    multiple_of: int

    def pad(self, values: Sequence[Any], memory: Memory) -> tuple[Any, Lengths] | None:
        """The padded tensor and each value's length, or None if these are not sequences."""
        first = values[0]
        if isinstance(first, list):  # it may stand for an array, above all for an empty one
            first = next((value for value in values if not isinstance(value, list)), first)
        if isinstance(first, torch.Tensor | np.ndarray) and first.ndim:
            joined = _join_arrays(values)
        elif not isinstance(first, list) or (joined := _join_numbers(values)) is None:
            return None
        if joined is None:
            return self._one_by_one([_as_tensor(value) for value in values], memory)
        flat, lengths = joined
        _check_fits(self.value, TORCH_DTYPES[flat.dtype])
        is_real = self._is_real(lengths)
        padded = memory.array(self._shape(is_real.shape, flat.shape[1:]), flat.dtype)
        padded.fill(self.value)
        (padded if self.batch_first else padded.swapaxes(0, 1))[is_real] = flat
        return torch.from_numpy(padded), lengths

    def mask(self, lengths: Lengths) -> torch.Tensor:
        is_real = self._is_real(lengths)
        return torch.from_numpy(is_real if self.batch_first else is_real.T.copy())

    def _width(self, lengths: Lengths) -> int:
        return -(-int(lengths.max()) // self.multiple_of) * self.multiple_of

    def _shape(self, outer: Sequence[int], inner: Sequence[int]) -> tuple[int, ...]:
        return *(outer if self.batch_first else outer[::-1]), *inner

    def _is_real(self, lengths: Lengths) -> NDArray[np.bool_]:
        steps = np.arange(self._width(lengths))
        return (steps if self.side == "right" else steps[::-1]) < lengths[:, None]

    def _one_by_one(self, parts: Sequence[torch.Tensor], memory: Memory) -> tuple[Any, Lengths]:
        # An empty array made without care is float64 and flat, so it must not decide the dtype.
        decisive = [part for part in parts if not part.ndim or len(part)]
        decisive = decisive or [max(parts, key=lambda part: part.ndim)]
        if len({(part.shape[1:], part.dtype, part.ndim > 0) for part in decisive}) > 1:
            found = {(part.shape[1:], part.dtype): tuple(part.shape) for part in decisive}
            listing = ", ".join(f"{shape} {dtype}" for (_, dtype), shape in found.items())
            raise RuntimeError(
                "PadCollate pads only the first axis, so the other axes and the dtype of a field "
                f"must agree. Found {listing}."
            )
        dtype, lengths = decisive[0].dtype, _integers(map(len, parts))
        _check_fits(self.value, dtype)
        shape = self._shape((len(parts), self._width(lengths)), decisive[0].shape[1:])
        if memory is HEAP or any(part.requires_grad or not part.is_cpu for part in parts):
            padded = torch.empty(shape, dtype=dtype, device=decisive[0].device)
        else:
            padded = memory.tensor(shape, dtype)
        padded.fill_(self.value)
        rows = padded if self.batch_first else padded.transpose(0, 1)
        for row, (part, length) in enumerate(zip(parts, lengths.tolist(), strict=True)):
            if length:
                start = 0 if self.side == "right" else rows.shape[1] - length
                rows[row, start : start + length] = part
        return padded, lengths


def _is_number(cls: type) -> bool:
    return issubclass(cls, Number | np.bool_)


def _join_arrays(values: Sequence[Any]) -> tuple[NDArray[Any], Lengths] | None:
    """Short and ordinary arrays or tensors end to end, with their lengths. None for any others."""
    first = values[0]
    if type(first) is np.ndarray and (flat := join_small(values, ragged=True)) is not None:
        return flat, _integers(map(len, values))
    types = set(map(type, values))
    # Whatever is wrong with them, the slower way either copes with it or explains it.
    with suppress(RuntimeError, TypeError, ValueError):
        if types == {torch.Tensor} and is_dense(first) and first.nbytes <= _SHORT_BYTES:
            return _join_tensors(values)
        is_numpy = all(map(is_plain_array, types)) and native(first.dtype) in TORCH_DTYPES
        if is_numpy and first.nbytes <= _SHORT_BYTES:
            flat = np.concatenate(values, dtype=native(first.dtype), casting="equiv")
            return flat, _integers(map(len, values))
    return None


def _join_tensors(values: Sequence[torch.Tensor]) -> tuple[NDArray[Any], Lengths] | None:
    joined, dtype = torch.cat(tuple(values)), values[0].dtype
    flat = joined.numpy()
    if joined.dtype is not dtype or not flat.size:
        return None
    # Asking a tensor anything is slow, so sizes stand for both lengths and dtypes: an integer that
    # `cat` has widened shows in their sum. One that it has made a float may not.
    sizes = _integers(map(_size_in_bytes, values))
    if flat.dtype.kind in "fc" and len(set(map(_dtype, values))) > 1:
        return None
    return (flat, sizes // flat[0].nbytes) if sizes.sum() == flat.nbytes else None


def _integers(numbers: Iterable[int]) -> Lengths:
    return np.fromiter(numbers, np.int64)


def _join_numbers(values: Sequence[Any]) -> tuple[NDArray[Any], Lengths] | None:
    if not all(isinstance(value, list) for value in values):
        return None
    numbers = list(chain.from_iterable(values))
    if not all(map(_is_number, set(map(type, numbers)))):
        return None
    # Collating all the numbers together gives them one dtype, even if some lists are empty.
    flat = collate_into(numbers, HEAP).numpy(force=True) if numbers else np.empty(0, np.int64)
    return flat, _integers(map(len, values))


@functools.lru_cache
def _check_fits(value: float, dtype: torch.dtype) -> None:
    if dtype.is_floating_point or dtype.is_complex:
        fits = not math.isfinite(value) or abs(value) <= torch.finfo(dtype).max
    else:
        low, high = (
            (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        fits = low <= value <= high and value == int(value)
    if not fits:
        raise ValueError(
            f"pad_value={value!r} does not fit a field of dtype {dtype}. Choose a value that does, "
            "set pad_value for each field, or give the field a wider dtype."
        )


def _as_tensor(sequence: Any) -> torch.Tensor:
    tensor = sequence if isinstance(sequence, torch.Tensor) else into_tensors(np.asarray(sequence))
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"PadCollate pads numbers, and cannot make a tensor of {sequence!r:.60}")
    return tensor
