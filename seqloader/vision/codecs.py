"""Opening a file, bytes or an array as the RGB image that torchvision's loader would give."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from seqloader.extras import import_extra
from seqloader.reports import add_note
from seqloader.sources.verification import describe
from seqloader.vision.lazy_image import LazyImage, Pixels

_JPEG_START = b"\xff\xd8\xff"
# libjpeg has vectorised code for these alone.
_REDUCTIONS = (8, 4, 2)


def jpeg_decoder() -> Any:
    return import_extra("simplejpeg", "vision", "Decoding images")


def open_image(source: Any) -> LazyImage:
    """An image from a path, a file's bytes, a uint8 array or a PIL image."""
    if isinstance(source, LazyImage):
        return source
    if isinstance(source, str | os.PathLike):
        with open(source, "rb", buffering=0) as file:
            return _open_encoded(file.read(), os.fsdecode(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return _open_encoded(data := bytes(source), f"an image of {len(data):,} bytes")
    if isinstance(source, Image.Image):
        return LazyImage.of(_as_rgb(source))
    if isinstance(source, torch.Tensor) and source.dtype is torch.uint8:
        array = (source.permute(1, 2, 0) if source.ndim == 3 else source).numpy(force=True)
    else:
        array = source
    if isinstance(array, np.ndarray) and array.dtype == np.uint8:
        if array.ndim == 1:
            return open_image(array.tobytes())
        if array.size and array.shape[2:] in ((), (1,), (3,), (4,)) and array.ndim:
            channels = np.atleast_3d(array)[..., :3]
            return LazyImage.of(np.broadcast_to(channels, (*array.shape[:2], 3)))
    raise TypeError(
        "Decode takes one image: a path, a file's bytes, a PIL image, a uint8 array of shape "
        f"(H, W, C) or a uint8 tensor of shape (C, H, W). It was given a {describe(source)}."
    )


def _open_encoded(data: bytes, name: str) -> LazyImage:
    if data.startswith(_JPEG_START):
        with suppress(ValueError, KeyError):  # the second is for an unusual chroma subsampling
            height, width, colours, _ = jpeg_decoder().decode_jpeg_header(data)
            limit = Image.MAX_IMAGE_PIXELS
            # Pillow has its own way with CMYK, and it is what warns of a huge image or refuses it.
            if colours not in ("CMYK", "YCCK") and (limit is None or height * width <= limit):
                return LazyImage(height, width, partial(_read_jpeg, data, name, height, width))
    return LazyImage.of(_read_with_pillow(data, name))


def _read_jpeg(data: bytes, name: str, height: int, width: int, reduction: float) -> Pixels:
    factor = next((each for each in _REDUCTIONS if each <= reduction), 1)
    size = -(-height // factor), -(-width // factor)
    with suppress(ValueError):
        array = jpeg_decoder().decode_jpeg(data, min_height=size[0], min_width=size[1])
        if array.shape[:2] == size:
            return Pixels(array, 1 / factor, 1 / factor)
    # Pillow decides whether the flaw is one to put up with, as it does for torchvision.
    return Pixels(_read_with_pillow(data, name))


def _read_with_pillow(data: bytes, name: str) -> Any:
    with _naming(name, data), Image.open(io.BytesIO(data)) as image:
        return _as_rgb(image)


def _as_rgb(image: Image.Image) -> Any:
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


@contextmanager
def _naming(name: str, data: bytes) -> Iterator[None]:
    """Put the image's name into Pillow's errors, which keep their type."""
    try:
        yield
    except Exception as error:
        cause = str(error)
        if isinstance(error, UnidentifiedImageError):
            cause = "it is in no format that Pillow knows" if data else "it is empty"
        error.args = (f"Cannot decode {name}: {cause}",)
        if isinstance(error, Image.DecompressionBombError):
            add_note(error, "If you trust the file, raise PIL.Image.MAX_IMAGE_PIXELS.")
        raise
