"""Opening a file, bytes or an array as the RGB image that torchvision's loader would give.

A JPEG is decoded by libjpeg-turbo, and only once its crop is known: at the smallest scale that
covers the crop, and no further down than its bottom. No wheel decodes a region of a JPEG, but
libjpeg stops at the height that the header gives, so that is overwritten. Any complaint other than
that of rows left over sends the whole file to Pillow, so a damaged file is still noticed. Pillow
also reads every other format. libjpeg's fast DCT would save an eighth of the time, but it changes
the pixels, so it is not used.
"""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from seqloader.base.messages import add_note, import_extra
from seqloader.reading.verification import describe
from seqloader.vision.cached_image import CachedImage
from seqloader.vision.lazy_image import Info, LazyImage, Pixels
from seqloader.vision.pillow_memory import words_of

_START = b"\xff\xd8\xff"
_FRAME, _SCAN = b"\xff\xc0", b"\xff\xda"  # the headers of a baseline image, and of its pixels
# Tables, comments and applications' data.
_PLAIN_SEGMENTS = {bytes([0xFF, code]) for code in (0xC4, 0xDB, 0xFE, *range(0xE0, 0xF0))}
# What libjpeg says once it has decoded every row, and found nothing but more rows before the end.
_ROWS_LEFT_OVER = "extraneous bytes before marker 0xd9"
# libjpeg has vectorised code for these alone.
_REDUCTIONS = (8, 4, 2)


def open_image(source: object) -> LazyImage:
    """An image from any source that `Decode` takes."""
    if isinstance(source, LazyImage):
        return source
    if isinstance(source, CachedImage):
        return source.opened()
    name = source.get("path") if isinstance(source, Mapping) else None
    source = stored_in(source)
    if isinstance(source, str | os.PathLike):
        with open(source, "rb", buffering=0) as file:
            return _open_encoded(file.read(), os.fsdecode(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return _open_encoded(data := bytes(source), name or f"an image of {len(data):,} bytes")
    if isinstance(source, Image.Image):
        return _as_rgb(source)
    if isinstance(source, torch.Tensor) and source.dtype is torch.uint8:
        array: object = (source.permute(1, 2, 0) if source.ndim == 3 else source).numpy(force=True)
    else:
        array = source
    if isinstance(array, np.ndarray) and array.dtype == np.uint8:
        if array.ndim == 1:
            return open_image(array.tobytes())
        if array.size and array.shape[2:] in ((), (1,), (3,), (4,)) and array.ndim:
            channels = np.atleast_3d(array)[..., :3]
            return LazyImage.of(np.broadcast_to(channels, (*array.shape[:2], 3)))
    raise TypeError(
        'Decode takes one image: a path, a file\'s bytes, {"bytes", "path"} with either, a PIL '
        "image, a uint8 array of shape (H, W, C) or a uint8 tensor of shape (C, H, W). It was "
        f"given a {describe(source)}."
    )


def stored_in(source: object) -> Any:
    """The bytes in Hugging Face's `{"bytes", "path"}`, or else its path. Anything else as it is."""
    if isinstance(source, Mapping):
        for key in ("bytes", "path"):
            if source.get(key) is not None:
                return source[key]
    return source


def _open_encoded(data: bytes, name: str) -> LazyImage:
    size, limit = _jpeg_size(data), Image.MAX_IMAGE_PIXELS
    # Pillow is what warns of a huge image, or refuses it.
    if size is None or (limit is not None and size[0] * size[1] > limit):
        return _read_with_pillow(data, name)

    def read(reduction: float, rows: int) -> Pixels:
        # Pillow decides whether a flaw is one to put up with, as it does for torchvision.
        pixels = decode_jpeg(data, size, reduction, rows)
        return pixels or Pixels(_read_with_pillow(data, name).pixels())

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
    return LazyImage.of(words_of(image) if all(image.size) else np.asarray(image), image.info.copy)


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


def jpeg_library() -> Any:
    """simplejpeg, or an error that names the extra to install."""
    return import_extra("simplejpeg", "vision", "Decoding images")


def _jpeg_size(data: bytes) -> tuple[int, int] | None:
    """The height and width of a grey or colour JPEG. Pillow has its own way with CMYK."""
    if not data.startswith(_START):
        return None
    try:
        height, width, colours, _ = jpeg_library().decode_jpeg_header(data)
    except (ValueError, KeyError):  # the second is for an unusual chroma subsampling
        return None
    return None if colours in ("CMYK", "YCCK") else (height, width)


def decode_jpeg(data: bytes, size: tuple[int, int], reduction: float, rows: int) -> Pixels | None:
    """At least its first `rows`, reduced by at most `reduction`. None if the file has a flaw."""
    (height, width), factor = size, next((each for each in _REDUCTIONS if each <= reduction), 1)
    # Colours blend from row to row. From 8 rows on, each size stands for one scale alone.
    rows = max(rows + 2 * factor, 8)
    start = _height_field(data) if rows < height else None
    if start:
        height = rows
        data = b"".join([data[:start], rows.to_bytes(2), memoryview(data)[start + 2 :]])
    height, width = -(-height // factor), -(-width // factor)
    array = np.empty((height, width, 4), np.uint8)
    try:
        jpeg_library().decode_jpeg(data, "RGBX", min_height=height, min_width=width, buffer=array)
    except ValueError as error:
        if not (start and _ROWS_LEFT_OVER in str(error)):
            return None
    return Pixels(array, 1 / factor, 1 / factor)


def _height_field(data: bytes) -> int | None:
    """Where the header has the height, if writing less there only makes decoding stop early.

    That takes a single scan without restart markers.
    """
    frame, start = 0, 2
    while (marker := data[start : start + 2]) in _PLAIN_SEGMENTS or marker == _FRAME:
        frame = start if marker == _FRAME else frame
        start += 2 + int.from_bytes(data[start + 2 : start + 4])
    has_every_channel = data[start + 4 : start + 5] == data[frame + 9 : frame + 10]
    return frame + 5 if frame and marker == _SCAN and has_every_channel else None
