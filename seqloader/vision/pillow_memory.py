"""Getting pixels out of a PIL image and into one, with as few copies as Pillow allows."""

import ctypes
from contextlib import suppress
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from seqloader.vision.kernels import Words


class _ArrowArray(ctypes.Structure):
    """The start of the structure of Arrow's C data interface, whose layout is frozen."""


_ArrowArray._fields_ = [
    *((name, ctypes.c_int64) for name in ("length", "nulls", "offset", "buffer_count", "count")),
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(_ArrowArray))),
]
_array_in = ctypes.PYFUNCTYPE(ctypes.POINTER(_ArrowArray), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Exported:
    """An RGB image's own memory, which Pillow exports as an Arrow array, for numpy to view."""

    def __init__(self, picture: Image.Image) -> None:
        _, self._capsule = picture.__arrow_c_array__()  # which keeps the memory
        pixels, shape = _array_in(self._capsule, b"arrow_array")[0], (*picture.size[::-1], 4)
        if pixels.count != 1 or pixels.children[0][0].length != shape[0] * shape[1] * 4:
            raise ValueError("The pixels are not words.")
        data = pixels.children[0][0].buffers[1], True
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": "|u1", "data": data}


def words_of(picture: Image.Image) -> Words:
    """The pixels of an RGB image that is not empty. They may be a view of its own."""
    if _exports_words():
        with suppress(ValueError):  # a large image lies in several blocks
            return np.asarray(_Exported(picture))
    return _copied(picture)


def _copied(picture: Image.Image) -> Words:
    return np.ndarray((*picture.size[::-1], 4), np.uint8, picture.tobytes("raw", "RGBX"))


@cache
def _exports_words() -> bool:
    """Whether this Pillow has that export, and leaves no gaps between rows."""
    picture = Image.frombytes("RGB", (3, 5), bytes(range(45)))
    with suppress(AttributeError, ValueError):
        return np.array_equal(np.asarray(_Exported(picture))[..., :3], np.asarray(picture))
    return False


def picture_of(pixels: NDArray[np.uint8], is_grey: bool = False) -> Image.Image:
    """A new image of any view of three or four channels. A grey one is the first of them."""
    height, width, channels = pixels.shape
    if is_grey:
        return Image.frombytes("L", (width, height), pixels[..., 0].tobytes())
    if channels == 4 and pixels.strides[2] == 1:
        pixels = pixels.view(np.uint32)  # which numpy copies several times as quickly
    layout = "RGBX"[:channels]
    return Image.frombytes("RGB", (width, height), np.ascontiguousarray(pixels).data, "raw", layout)
