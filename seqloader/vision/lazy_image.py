"""An RGB image that is decoded only once its crop and its final size are known.

Most of a photograph's pixels are thrown away by the first crop and resize. Knowing those first lets
the decoder skip them. What is left is resampled as uint8, with torch where it has a fast kernel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

Array = NDArray[np.uint8]
Info = dict[Any, Any]  # as `Image.info`

# A crop's edges are rounded to whole decoded pixels. With fewer than these, that would show.
_LEAST_SIDE = 224


class Pixels(NamedTuple):
    """An image's pixels as (H, W, 3), and how many there are to each of the original's."""

    array: Array
    y_scale: float = 1
    x_scale: float = 1


class Box(NamedTuple):
    """A part of an image, in the original's pixels."""

    top: int
    left: int
    height: int
    width: int


class LazyImage:
    """An image with crops and flips that have been noted, but not yet applied.

    `read(reduction, rows)` gives its pixels. It may make them up to `reduction` times fewer along a
    side, and leave out those below the original's first `rows`. `info()` gives the file's metadata,
    such as its EXIF, which is parsed only for those who ask.
    """

    def __init__(
        self,
        height: int,
        width: int,
        read: Callable[[float, int], Pixels],
        info: Callable[[], Info],
    ) -> None:
        self.box = Box(0, 0, height, width)
        self.info = info
        self._read = read
        self._is_flipped = [False, False]  # top to bottom, and left to right

    @classmethod
    def of(cls, array: Array, info: Callable[[], Info] = dict) -> Self:
        return cls(array.shape[0], array.shape[1], lambda reduction, rows: Pixels(array), info)

    def flip(self, axis: int) -> None:
        self._is_flipped[axis] ^= True

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        """Keep a part of the image as it now looks."""
        box, (is_upside_down, is_mirrored) = self.box, self._is_flipped
        top = box.height - top - height if is_upside_down else top
        left = box.width - left - width if is_mirrored else left
        self.box = Box(box.top + top, box.left + left, height, width)

    def resize(self, height: int, width: int, method: str) -> None:
        """Resample it with antialiasing, by a method as `InterpolationMode` names it."""
        least_height, least_width = max(height, _LEAST_SIDE), max(width, _LEAST_SIDE)
        reduction = min(self.box.height / least_height, self.box.width / least_width)
        self._become(_resized(self._pixels(reduction), self.box, height, width, method))

    def pad(self, top: int, left: int, bottom: int, right: int) -> None:
        self._become(np.pad(self.array(), ((top, bottom), (left, right), (0, 0))))
        self._is_flipped = [False, False]

    def array(self) -> Array:
        """The pixels as (H, W, 3). It may be a view of what was read."""
        array = _resized(self._pixels(1), self.box, self.box.height, self.box.width, "bilinear")
        return array[:: -1 if self._is_flipped[0] else 1, :: -1 if self._is_flipped[1] else 1]

    def _pixels(self, reduction: float) -> Pixels:
        return self._read(reduction, self.box.top + self.box.height)

    def _become(self, array: Array) -> None:
        self.box = Box(0, 0, *array.shape[:2])
        self._read = lambda reduction, rows: Pixels(array)


def _resized(pixels: Pixels, box: Box, height: int, width: int, method: str) -> Array:
    array, y_scale, x_scale = pixels
    rows, columns = array.shape[:2]
    top, bottom = box.top * y_scale, min(rows, (box.top + box.height) * y_scale)
    left, right = box.left * x_scale, min(columns, (box.left + box.width) * x_scale)
    first_row, first_column = min(round(top), rows - 1), min(round(left), columns - 1)
    part = array[
        first_row : max(round(bottom), first_row + 1),
        first_column : max(round(right), first_column + 1),
    ]
    if part.shape[:2] == (height, width):
        return part
    if method not in ("bilinear", "bicubic"):
        size, resampling = (width, height), Image.Resampling[method.upper()]
        return np.asarray(Image.fromarray(part).resize(size, resampling))
    # torch's fast kernel needs channels last, which it tells by every stride, the batch's too.
    part = part if part.flags.carray else part.copy()
    batch: Any = torch.from_numpy(part.reshape(1, *part.shape).transpose(0, 3, 1, 2))
    batch = torch.nn.functional.interpolate(batch, (height, width), mode=method, antialias=True)
    resized: Array = batch.numpy()[0].transpose(1, 2, 0)
    return resized
