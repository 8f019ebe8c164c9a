"""The end of a chain, such as `ToTensor` and `Normalize`, as one pass through a table.

Those transforms treat each channel's 256 values alike wherever they lie. So running the real ones
on an image of all the values gives the table, and shows the type and the layout of the result.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from seqloader.batches.collate import follows_stock_rules
from seqloader.batches.memory import Memory
from seqloader.reading.deferred import Deferred
from seqloader.reading.loans import call_as_its_own
from seqloader.reading.tables import Column, Drawn
from seqloader.reading.transforms import as_row
from seqloader.vision import kernels
from seqloader.vision.lazy_image import Array, LazyImage

TO_TENSOR = {
    *("ToTensor", "PILToTensor", "ToImage"),
    *("timm.data.transforms.MaybeToTensor", "timm.data.transforms.MaybePILToTensor"),
}
CASTS = {"ConvertImageDtype", "ToDtype"}
ON_VALUES = {*CASTS, "Normalize", "ToPureTensor"}
_MAX_TABLES = 64


@dataclass(eq=False)
class Ending:
    """What some transforms make of an image."""

    table: NDArray[Any]  # (C, 256)
    column: Column
    is_channels_last: bool  # in memory, as a PIL image's tensor is unless `ToTensor` made it
    may_be_deferred: bool
    ranges: tuple[int, ...] = ()  # it draws nothing

    def tensor(self, image: LazyImage) -> torch.Tensor:
        pixels, is_last = image.pixels(), self.is_channels_last and image.is_exact
        size, channels = pixels.shape[:2], len(self.table)
        out = np.empty((*size, channels) if is_last else (channels, *size), self.table.dtype)
        kernels.look_up(pixels, self.table, out, is_last)
        tensor = torch.from_numpy(out)
        tensor = tensor.view(self.column.view_dtype) if self.column.view_dtype else tensor
        tensor = tensor.permute(2, 0, 1) if is_last else tensor
        cls = self.column.row_type
        return tensor if cls is torch.Tensor else tensor.as_subclass(cls)

    def deferred(self, image: LazyImage) -> Deferred:
        """The same, left for the default collate to write straight into its batch."""
        pixels = image.pixels()
        if image.is_grey:
            pixels = pixels[..., :1].copy()
        elif pixels.shape[2] == 3 or pixels.strides[2] != 1:
            pixels = kernels.as_words(pixels)
        elif getattr(pixels.base, "size", 0) != pixels.size:  # part of a photograph, or Pillow's
            pixels = pixels.view(np.uint32).copy().view(np.uint8)
        return Deferred(pixels, None, self)

    def run(self, rows: Sequence[Array], drawn: Drawn, memory: Memory) -> NDArray[Any]:
        if len({row.shape[:2] for row in rows}) > 1:
            raise RuntimeError("stack expects each tensor to be equal size")
        out = memory.array((len(rows), len(self.table), *rows[0].shape[:2]), self.table.dtype)
        for row, place in zip(rows, out, strict=True):
            kernels.look_up(row, self.table, place, is_channels_last=False)
        return out


_endings: dict[Hashable, Ending | None] = {}


def ending_of(transforms: Sequence[Any], is_grey: bool) -> Ending | None:
    """The table for a conversion to a tensor and what follows it, or None if they give no table."""
    try:
        key = is_grey, torch.get_default_dtype(), *map(_settings, transforms)
        if key not in _endings:
            if len(_endings) > _MAX_TABLES:
                _endings.clear()
            _endings[key] = _by_trying(transforms, is_grey)
        return _endings.get(key)
    except (TypeError, ValueError, RuntimeError):  # the image will raise it too, if it is theirs
        return None


def forget_endings() -> None:
    _endings.clear()


def _settings(transform: Any) -> tuple[object, ...]:
    found = vars(transform)
    if "mean" not in found:
        return type(transform), found.get("dtype"), found.get("scale")
    return type(transform), _numbers(found["mean"]), _numbers(found["std"])


def _numbers(given: Any) -> Hashable:
    if isinstance(given, np.ndarray | torch.Tensor):
        given, dtype = given.tolist(), given.dtype
        return dtype, _numbers(given)
    numbers = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(each, int | float | np.number) for each in numbers):
        raise TypeError("They are not one number for each channel.")
    return numbers


def _by_trying(transforms: Sequence[Any], is_grey: bool) -> Ending | None:
    value: Any = Image.frombytes("L", (16, 16), bytes(range(256)))
    value = value if is_grey else value.convert("RGB")
    for transform in transforms:
        value = call_as_its_own(transform, value)
    if (found := as_row(value)) is None or found[1].shape != (1 if is_grey else 3, 16, 16):
        return None
    column, array = found
    if array.itemsize > 4:
        return None
    is_usual = follows_stock_rules([type(value)]) and type(torch.stack([value])) is torch.Tensor
    table = np.ascontiguousarray(array).reshape(-1, 256)
    return Ending(table, column, value.stride(0) == 1, is_usual)
