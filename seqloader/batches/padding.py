"""Stacking the values of one field, which differ in length along some axes.

There are two ways, with one result. Short sequences that differ only along their first axis are
joined end to end and put in place by one masked assignment, as a call for each would take longer
than the copying. Anything else is copied value by value.
"""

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
    NUMPY_DTYPES,
    TORCH_DTYPES,
    Memory,
    is_dense,
    is_plain_array,
    join_small,
    native,
)

Lengths = NDArray[np.int64]

LABELS = "labels"
IGNORED = -100  # the label that torch's cross entropy leaves out
LOSS_MASKS = ("completion_mask", "assistant_masks")  # which are 0 for the tokens of a prompt

# Up to this size, copying a sequence twice takes less time than one more call into torch.
_SHORT_BYTES = 1 << 14
_size_in_bytes, _dtype = attrgetter("nbytes"), attrgetter("dtype")


class Padding(NamedTuple):
    """`PadCollate`'s settings for one field, and the padding that they describe."""

    value: float
    side: str
    batch_first: bool
    multiple_of: int
    axis: int | tuple[int, ...]
    dtype: torch.dtype | None

    def pad(self, values: Sequence[Any], memory: Memory) -> tuple[Any, Lengths] | None:
        """The padded tensor and each value's length, or None if these are not sequences.

        Under a tuple of axes, a value has a row of lengths.
        """
        first = values[0]
        if isinstance(first, list):  # it may stand for an array, above all for an empty one
            first = next((value for value in values if not isinstance(value, list)), first)
        if isinstance(first, torch.Tensor | np.ndarray) and first.ndim:
            is_first_axis = self._is_first_axis(first.ndim)
            joined = _join_arrays(values) if is_first_axis else None
        elif not isinstance(first, list) or (joined := _join_numbers(values)) is None:
            return None
        else:
            is_first_axis = self._is_first_axis(1)
        if joined is None:
            return self._one_by_one([_as_tensor(value) for value in values], memory)
        flat, lengths = joined
        if not is_first_axis or not (self.dtype is None or self.dtype in NUMPY_DTYPES):
            return self._one_by_one(torch.from_numpy(flat).split(lengths.tolist()), memory)
        if self.dtype is not None:
            flat = cast(torch.from_numpy(flat), self.dtype).numpy()
        _check_fits(self.value, TORCH_DTYPES[flat.dtype])
        is_real = self._is_real(lengths)
        padded = memory.array(self._in_order((*is_real.shape, *flat.shape[1:])), flat.dtype)
        padded.fill(self.value)
        (padded if self.batch_first else padded.swapaxes(0, 1))[is_real] = flat
        return torch.from_numpy(padded), lengths

    def mask(self, lengths: Lengths) -> torch.Tensor:
        """Where the data is real, along the batch and the padded axes."""
        is_real, *others = map(self._is_real, lengths.reshape(len(lengths), -1).T)
        for other in others:
            is_real = is_real[..., None] & np.expand_dims(other, tuple(range(1, is_real.ndim)))
        return torch.from_numpy(is_real if self.batch_first else is_real.swapaxes(0, 1).copy())

    def _is_first_axis(self, ndim: int) -> bool:
        return self.axis == 0 or self.axis == -ndim

    def _axes(self, shape: tuple[int, ...]) -> list[int]:
        given = self.axis if isinstance(self.axis, tuple) else (self.axis,)
        axes = [axis % len(shape) for axis in given if -len(shape) <= axis < len(shape)]
        if len(axes) < len(given) or axes != sorted(set(axes)):
            raise ValueError(
                f"axis={self.axis} does not suit a field of shape {shape}. Name axes that it has, "
                'once each and in order, or set them field by field, as in axis={"image": (1, 2)}.'
            )
        if axes[0] and not self.batch_first:
            raise ValueError(
                f"batch_first=False puts the batch after the first axis, which axis={self.axis} "
                "does not pad. Leave it out for this field, or make time the first axis."
            )
        return axes

    def _width(self, lengths: Lengths) -> int:
        return -(-int(lengths.max()) // self.multiple_of) * self.multiple_of

    def _in_order(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if self.batch_first else (shape[1], shape[0], *shape[2:])

    def _is_real(self, lengths: Lengths) -> NDArray[np.bool_]:
        steps = np.arange(self._width(lengths))
        return (steps if self.side == "right" else steps[::-1]) < lengths[:, None]

    def _one_by_one(self, parts: Sequence[torch.Tensor], memory: Memory) -> tuple[Any, Lengths]:
        parts = [cast(part, self.dtype) for part in parts]
        model = self._model(parts)
        axes, shape = self._axes(tuple(model.shape)), list(model.shape)
        lengths = np.array(
            [[p.shape[axis] if p.ndim == model.ndim else 0 for axis in axes] for p in parts],
            np.int64,
        )
        for axis, column in zip(axes, lengths.T, strict=True):
            shape[axis] = self._width(column)
        _check_fits(self.value, model.dtype)
        whole = self._in_order((len(parts), *shape))
        if memory is HEAP or any(part.requires_grad or not part.is_cpu for part in parts):
            padded = torch.empty(whole, dtype=model.dtype, device=model.device)
        else:
            padded = memory.tensor(whole, model.dtype)
        padded.fill_(self.value)
        rows = padded if self.batch_first else padded.transpose(0, 1)
        place: list[Any] = [slice(None)] * (axes[-1] + 1)
        for row, (part, sizes) in enumerate(zip(parts, lengths.tolist(), strict=True)):
            if all(sizes):
                for axis, size in zip(axes, sizes, strict=True):
                    place[axis] = slice(size) if self.side == "right" else slice(-size, None)
                rows[row][tuple(place)] = part
        return padded, lengths if isinstance(self.axis, tuple) else lengths[:, 0].copy()

    def _model(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """A part whose dtype and unpadded axes are those of them all."""
        # An empty array made without care is float64 and flat, so it must not decide either.
        decisive = [part for part in parts if not part.ndim or len(part)]
        decisive = decisive or [max(parts, key=lambda part: part.ndim)]
        axes = self._axes(tuple(max(decisive, key=lambda part: part.ndim).shape))
        found = {
            (part.dtype, *(None if n in axes else size for n, size in enumerate(part.shape))): part
            for part in decisive
        }
        if len(found) > 1:
            listing = ", ".join(f"{tuple(part.shape)} {part.dtype}" for part in found.values())
            raise RuntimeError(
                f"PadCollate pads only {'the first axis' if axes == [0] else f'axis={self.axis}'}, "
                f"so the other axes and the dtype of a field must agree. Found {listing}. To pad "
                "others, pass axis=, such as -1 or (1, 2). To convert them, pass dtype=."
            )
        return decisive[0]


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
            "set pad_value for each field, or pass a wider dtype=."
        )


def _as_tensor(sequence: Any) -> torch.Tensor:
    tensor = sequence if isinstance(sequence, torch.Tensor) else into_tensors(np.asarray(sequence))
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"PadCollate pads numbers, and cannot make a tensor of {sequence!r:.60}")
    return tensor


def torch_dtype(given: Any) -> torch.dtype | None:
    """A dtype of torch's or numpy's as torch's, or None for anything else."""
    if isinstance(given, np.dtype) or (isinstance(given, type) and issubclass(given, np.generic)):
        return TORCH_DTYPES.get(np.dtype(given))
    return given if isinstance(given, torch.dtype) else None


def cast(values: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """The values in that dtype. Floats may be rounded to other floats, and nothing else changes."""
    if dtype is None or dtype is (old := values.dtype):
        return values
    if values.numel() and _rank(old) > _rank(dtype):
        raise _refusal(f"a field of {old}", dtype)
    result = values.to(dtype)
    always_fits = not _rank(dtype) and dtype.is_signed and dtype.itemsize > old.itemsize
    if not (_rank(old) or always_fits):
        wide = torch.complex128 if dtype.is_complex else torch.float64
        if (is_changed := result.to(wide) != values.to(wide)).any():
            raise _refusal(f"the value {values.to(torch.float64)[is_changed][0]:.0f}", dtype)
    return result


def _rank(dtype: torch.dtype) -> int:
    return 2 if dtype.is_complex else int(dtype.is_floating_point)


def _refusal(what: str, dtype: torch.dtype) -> ValueError:
    return ValueError(
        f"dtype={dtype} cannot hold {what}. Choose a dtype that can, or set it for each field, as "
        'in dtype={"input_ids": torch.int64}.'
    )
