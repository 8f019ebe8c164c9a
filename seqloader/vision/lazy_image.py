"""An image whose pixels are computed only once its crop and its final size are known.

Most of a photograph's pixels are thrown away by the first crop and resize. Knowing those first lets
the decoder skip them, and lets a resize leave out what a later crop would drop.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

from seqloader.vision import kernels
from seqloader.vision.kernels.library import Unavailable
from seqloader.vision.pillow_memory import picture_of, words_of

Array = NDArray[np.uint8]
Info = dict[Any, Any]  # as `Image.info`

# A crop's edges are rounded to whole decoded pixels. With fewer than these, that would show.
_LEAST_SIDE = 224
PILLOW = tuple(map(int, PIL.__version__.split(".")[:2]))


class Pixels(NamedTuple):
    """An image's pixels, and how many there are to each of the original's.

    They are (H, W, 3), or have a fourth channel that means nothing.
    """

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
    """An image with crops, flips and a resize that have been noted, but not yet applied.

    `read(reduction, rows)` gives its pixels. It may make them up to `reduction` times fewer along a
    side, and leave out those below the original's first `rows`. `info()` gives the file's metadata,
    such as its EXIF, which is parsed only for those who ask.
    """

    is_exact = False  # whether it must come out as Pillow would have it, bit for bit
    is_grey = False  # whether it stands for an image of mode L. Its channels are then equal.
    original: Image.Image | None = None  # the PIL image that it stands for, until it is changed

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
        self._resized: Callable[[Box], Array] | None = None  # a part of it, after a resize
        self._is_flipped = [False, False]  # top to bottom, and left to right

    @classmethod
    def of(cls, array: Array, info: Callable[[], Info] = dict) -> Self:
        return cls(array.shape[0], array.shape[1], lambda reduction, rows: Pixels(array), info)

    @classmethod
    def of_picture(cls, picture: Image.Image) -> Self:
        """A grey or RGB image, which must not be changed while this is in use."""

        def read(reduction: float, rows: int) -> Pixels:
            if picture.mode == "L":
                return Pixels(np.broadcast_to(np.asarray(picture)[..., None], (*size, 3)))
            return Pixels(words_of(picture))

        size = picture.height, picture.width
        image = cls(*size, read, lambda: picture.info.copy())
        image.original, image.is_grey = picture, picture.mode == "L"
        return image

    def flip(self, axis: int) -> None:
        self._change()
        self._is_flipped[axis] ^= True

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        """Keep a part of the image as it now looks."""
        self._change()
        box, (is_upside_down, is_mirrored) = self.box, self._is_flipped
        top = box.height - top - height if is_upside_down else top
        left = box.width - left - width if is_mirrored else left
        self.box = Box(box.top + top, box.left + left, height, width)

    def resize(self, height: int, width: int, method: str) -> None:
        """Resample it with antialiasing, by a method as `InterpolationMode` names it."""
        if (height, width) == self.box[2:]:
            return
        if self.is_exact and any(self._is_flipped):  # mirrored weights may round otherwise
            self.become(self.pixels())
        self._change()
        least_height, least_width = max(height, _LEAST_SIDE), max(width, _LEAST_SIDE)
        reduction = min(self.box.height / least_height, self.box.width / least_width)
        source = self._part(1 if self.is_exact else reduction)
        self._resized = partial(_resampled, source, (height, width), method)
        self.box = Box(0, 0, height, width)

    def pad(self, top: int, left: int, bottom: int, right: int) -> None:
        self.become(np.pad(self.pixels(), ((top, bottom), (left, right), (0, 0))))

    def become(self, pixels: Array) -> None:
        """Have these pixels from now on."""
        self.box, self.original = Box(0, 0, *pixels.shape[:2]), None
        self._read = lambda reduction, rows: Pixels(pixels)
        self._resized, self._is_flipped = None, [False, False]

    def pixels(self) -> Array:
        """The pixels in three or four channels. It may be a view of what was read."""
        part, size = self._part(1), self.box[2:]
        if part.shape[:2] != size:  # it was stored at a smaller size
            part = _resampled(part, size, "bilinear", Box(0, 0, *size))
        return part[:: -1 if self._is_flipped[0] else 1, :: -1 if self._is_flipped[1] else 1]

    def array(self) -> Array:
        """The pixels as (H, W, 3). It may be a view of what was read."""
        pixels = self.pixels()
        return pixels if pixels.shape[2] == 3 else np.asarray(picture_of(pixels))

    def picture(self) -> Image.Image:
        if self.original is not None:
            return self.original
        picture = picture_of(self.pixels(), self.is_grey)
        picture.info = self.info()  # for transforms such as `exif_transpose`
        return picture

    def _change(self) -> None:
        if self.original is not None:
            self.original.load()  # an open file is read now, and fails now, as Pillow would have it
            self.original = None

    def _part(self, reduction: float) -> Array:
        """The pixels under the box, unflipped. There may be fewer than it has."""
        if self._resized is not None:
            return self._resized(self.box)
        box = self.box
        array, y_scale, x_scale = self._read(reduction, box.top + box.height)
        rows, columns = array.shape[:2]
        top, bottom = box.top * y_scale, min(rows, (box.top + box.height) * y_scale)
        left, right = box.left * x_scale, min(columns, (box.left + box.width) * x_scale)
        first_row, first_column = min(round(top), rows - 1), min(round(left), columns - 1)
        return array[
            first_row : max(round(bottom), first_row + 1),
            first_column : max(round(right), first_column + 1),
        ]


def _resampled(pixels: Array, size: tuple[int, int], method: str, part: Box) -> Array:
    """A part of what Pillow's `resize` gives."""
    if method in kernels.FILTERS:
        with suppress(Unavailable):
            order = _is_down_first(len(pixels), pixels.shape[1], *size)
            return kernels.resampled(pixels, size, part, method, order)
    whole = words_of(picture_of(pixels).resize(size[::-1], Image.Resampling[method.upper()]))
    return whole[part.top : part.top + part.height, part.left : part.left + part.width]


def _is_down_first(height: int, width: int, new_height: int, new_width: int) -> bool:
    """Which pass Pillow makes first. That shows, as it rounds to bytes between the two."""
    if new_height >= height:
        return False
    if PILLOW >= (13, 0):
        return height - new_height > 2 * (width - new_width)
    return PILLOW >= (12, 2) and height > 100 * width
