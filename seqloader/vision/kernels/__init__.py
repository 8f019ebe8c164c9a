"""The image kernels: compiled loops over pixels, as functions of numpy arrays.

An image is `Words`: an array of shape (H, W, 4), whose fourth channel means nothing. That is how
Pillow keeps RGB, and it lets the processor take a pixel at a time. Every size and stride that a
loop gets is taken from an array here, so none can leave its memory. Each releases the GIL.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.vision.kernels.library import load

Words = NDArray[np.uint8]

FILTERS = {"bilinear": 1, "bicubic": 2}
MAX_WARPED_SIDE = 8192  # beyond which coordinates outgrow 16 bits
_ARGUMENTS: dict[str, Any] = {"p": ctypes.c_void_p, "n": ctypes.c_ssize_t, "f": ctypes.c_float}
_SIGNATURES = {
    "resample": "p" + "n" * 11 + "p",
    "widen": "pnnnp",
    "warp": "pnnpnp",
    "greyed": "pnp",
    **dict.fromkeys(["brightened", "contrasted", "saturated"], "pnfp"),
    "hue_shifted": "pnnp",
    **dict.fromkeys(["look_up_1", "look_up_2", "look_up_4"], "pnnnnnpnp"),
    "look_up_planes": "pnnnpp",
    "blurred": "pnnpnpnp",
}


@cache
def _loop(name: str) -> Callable[..., int]:
    function = load()[name]
    function.argtypes = [_ARGUMENTS[letter] for letter in _SIGNATURES[name]]
    return function


def _address(array: NDArray[Any]) -> int:
    return array.ctypes.data


def _new(height: int, width: int) -> Words:
    return np.empty((height, width, 4), np.uint8)


def as_words(pixels: NDArray[np.uint8], is_whole: bool = True) -> Words:
    """Any view of three or four channels, contiguous. Unless `is_whole`, only its rows need be."""
    (height, width, channels), (stride, *steps) = pixels.shape, pixels.strides
    if pixels.dtype != np.uint8 or channels not in (3, 4) or not pixels.size:
        raise ValueError(f"Expected the bytes of an image, not {pixels.dtype} of {pixels.shape}.")
    if steps == [4, 1] and channels == 4 and (stride == 4 * width or not is_whole):
        return pixels
    words = _new(height, width)
    if steps == [3, 1] and channels == 3:
        _loop("widen")(_address(pixels), stride, height, width, _address(words))
    elif steps[1] == 1 and channels == 4:
        words.view(np.uint32)[...] = pixels.view(np.uint32)
    else:
        words[..., :3] = pixels[..., :3]
    return words


def resampled(
    pixels: NDArray[np.uint8],
    size: tuple[int, int],
    part: tuple[int, int, int, int],
    method: str,
    is_down_first: bool,
) -> Words:
    """The `part` (top, left, height, width) of the image at another `size` (height, width)."""
    words, (top, left, height, width) = as_words(pixels, is_whole=False), part
    if not (0 <= top < top + height <= size[0] and 0 <= left < left + width <= size[1]):
        raise ValueError(f"{part} is no part of an image of {size}.")
    out, source = _new(height, width), (_address(words), words.strides[0], *words.shape[:2])
    if not _loop("resample")(*source, *size, *part, FILTERS[method], is_down_first, _address(out)):
        raise MemoryError
    return out


def recoloured(name: str, pixels: NDArray[np.uint8], *amount: float) -> Words:
    """`greyed`, or `brightened`, `contrasted`, `saturated` or `hue_shifted` by an amount."""
    words = as_words(pixels)
    out = _new(*words.shape[:2])
    _loop(name)(_address(words), words.size // 4, *amount, _address(out))
    return out


def warped(pixels: NDArray[np.uint8], matrix: Sequence[float], fill: Sequence[int]) -> Words:
    """Each pixel from the nearest to where an affine matrix takes its centre, or else `fill`."""
    words, (a, b, c, d, e, f) = as_words(pixels), matrix
    if max(words.shape) > MAX_WARPED_SIDE:
        raise ValueError(f"An image of {words.shape} is too large to warp.")
    from_centres = a, b, c + a * 0.5 + b * 0.5, d, e, f + d * 0.5 + e * 0.5
    fixed = np.array([math.floor(each * 65536 + 0.5) for each in from_centres], np.int32)
    out, word = _new(*words.shape[:2]), int.from_bytes(bytes(fill), "little")
    _loop("warp")(_address(words), *words.shape[:2], _address(fixed), word, _address(out))
    return out


def blurred(pixels: NDArray[np.uint8], down: NDArray[Any], across: NDArray[Any]) -> Words:
    """A blur along each axis in turn, by weights from the centre outwards. The edges reflect."""
    words = as_words(pixels)
    (height, width), out = words.shape[:2], _new(*words.shape[:2])
    down, across = (np.ascontiguousarray(each, np.float32) for each in (down, across))
    if not (0 < len(down) <= height and 0 < len(across) <= width):
        raise ValueError("The blur reaches further than the image can reflect.")
    weights = _address(down), len(down) - 1, _address(across), len(across) - 1
    if not _loop("blurred")(_address(words), height, width, *weights, _address(out)):
        raise MemoryError
    return out


def look_up(
    pixels: NDArray[np.uint8], table: NDArray[Any], out: NDArray[Any], is_channels_last: bool
) -> None:
    """Fill `out`, as (C, H, W) or (H, W, C), from a table of shape (C, 256)."""
    step, is_words = abs(pixels.strides[1]), pixels.shape[2] == 4
    has_channels = len(table) == 1 or (pixels.strides[2] == 1 and pixels.shape[2] >= 3)
    if not has_channels or (step == 4 and not (is_words and pixels.strides[2] == 1)):
        pixels = as_words(pixels)
    (height, width), channels = pixels.shape[:2], len(table)
    fits = out.size == height * width * channels and out.itemsize == table.itemsize
    is_whole = out.flags.carray and table.flags.c_contiguous and table.shape in ((1, 256), (3, 256))
    if not (fits and is_whole and pixels.dtype == np.uint8):
        raise ValueError(f"Cannot look {pixels.shape} up in {table.shape}, to give {out.shape}.")
    source = _address(pixels), *pixels.strides[:2], height, width, channels
    _loop(f"look_up_{out.itemsize}")(*source, _address(table), is_channels_last, _address(out))


def planes_looker(table: NDArray[np.float32], shape: tuple[int, ...]) -> Callable[..., None]:
    """A function that fills a batch of floats from one of bytes, each image being of that shape."""
    if table.shape != (shape[0], 256) or table.dtype != np.float32 or not table.flags.c_contiguous:
        raise ValueError(f"Cannot look images of {shape} up in {table.shape}.")
    loop, sizes = _loop("look_up_planes"), (shape[0], math.prod(shape[1:]))
    pointer = table.ctypes.data_as(ctypes.c_void_p)  # which keeps the table

    def look_up(images: NDArray[np.uint8], out: NDArray[np.float32]) -> None:
        images = np.ascontiguousarray(images, np.uint8)
        if not (
            out.shape == images.shape == (len(out), *shape)
            and out.flags.carray
            and out.itemsize == 4
        ):
            raise ValueError(f"Cannot fill {out.shape} from {images.shape}.")
        loop(images.ctypes.data, len(out), *sizes, pointer, out.ctypes.data)

    return look_up
