"""Opening a file, bytes or an array as the RGB image that torchvision's loader would give."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from seqloader.base.messages import add_note
from seqloader.reading.verification import describe
from seqloader.vision import jpeg
from seqloader.vision.lazy_image import Info, LazyImage, Pixels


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
        return _as_rgb(source)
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
    size, limit = jpeg.size_of(data), Image.MAX_IMAGE_PIXELS
    # Pillow is what warns of a huge image, or refuses it.
    if size is None or (limit is not None and size[0] * size[1] > limit):
        return _read_with_pillow(data, name)

    def read(reduction: float, rows: int) -> Pixels:
        # Pillow decides whether a flaw is one to put up with, as it does for torchvision.
        pixels = jpeg.decode(data, size, reduction, rows)
        return pixels or Pixels(_read_with_pillow(data, name).array())

    def info() -> Info:
        with _naming(name, data), Image.open(io.BytesIO(data)) as image:
            return image.info

    return LazyImage(*size, read, info)


def _read_with_pillow(data: bytes, name: str) -> LazyImage:
    with _naming(name, data), Image.open(io.BytesIO(data)) as image:
        return _as_rgb(image)


def _as_rgb(image: Image.Image) -> LazyImage:
    if image.mode.startswith(("I", "F")) and (most := np.asarray(image).max()) > 255:
        raise ValueError(
            f"An image of mode {image.mode} has values up to {most}, and in RGB all above 255 "
            "would be white. Scale it to 8 bits, or read it with PIL.Image.open, which "
            "ImageFolder takes as loader=."
        )
    image = image if image.mode == "RGB" else image.convert("RGB")
    return LazyImage.of(np.asarray(image), image.info.copy)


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
