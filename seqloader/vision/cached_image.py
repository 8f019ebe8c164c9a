"""What the user is given of a cached image.

A `LazyImage` notes each crop on itself, so it serves only once. This may be decoded any number of
times, and pickled.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from seqloader.base.stored import stored_as
from seqloader.vision.lazy_image import Array, Info, LazyImage, Pixels


@stored_as("CachedImage")
@dataclass(frozen=True, eq=False)
class CachedImage:
    """RGB pixels, with the size and the metadata of the original, which may have had more."""

    pixels: Array = field(repr=False)
    height: int
    width: int
    info: Info = field(repr=False)

    @classmethod
    def of(cls, image: LazyImage) -> Self:
        """All that a newly opened image has."""
        _, _, height, width = image.box
        return cls(image._read(1, height).array[..., :3], height, width, image.info())

    def opened(self) -> LazyImage:
        rows, columns = self.pixels.shape[:2]
        pixels = Pixels(self.pixels, rows / self.height, columns / self.width)
        return LazyImage(self.height, self.width, lambda reduction, rows: pixels, self.info.copy)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        # Augmentations write in place, and OpenCV needs rows in order.
        if copy is False:
            raise ValueError("The array of a cached image is always a copy.")
        return np.array(self.pixels, dtype, order="C")
