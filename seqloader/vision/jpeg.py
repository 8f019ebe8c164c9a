"""Decoding no more of a JPEG than a crop needs, with libjpeg-turbo."""

from typing import Any

import numpy as np

from seqloader.base.messages import import_extra
from seqloader.vision.lazy_image import Pixels

_START = b"\xff\xd8\xff"
_FRAME, _SCAN = b"\xff\xc0", b"\xff\xda"  # the headers of a baseline image, and of its pixels
# Tables, comments and applications' data.
_PLAIN_SEGMENTS = {bytes([0xFF, code]) for code in (0xC4, 0xDB, 0xFE, *range(0xE0, 0xF0))}
# What libjpeg says once it has decoded every row, and found nothing but more rows before the end.
_ROWS_LEFT_OVER = "extraneous bytes before marker 0xd9"
# libjpeg has vectorised code for these alone.
_REDUCTIONS = (8, 4, 2)


def decoder() -> Any:
    return import_extra("simplejpeg", "vision", "Decoding images")


def size_of(data: bytes) -> tuple[int, int] | None:
    """The height and width of a grey or colour JPEG. Pillow has its own way with CMYK."""
    if not data.startswith(_START):
        return None
    try:
        height, width, colours, _ = decoder().decode_jpeg_header(data)
    except (ValueError, KeyError):  # the second is for an unusual chroma subsampling
        return None
    return None if colours in ("CMYK", "YCCK") else (height, width)


def decode(data: bytes, size: tuple[int, int], reduction: float, rows: int) -> Pixels | None:
    """At least its first `rows`, reduced by at most `reduction`. None if the file has a flaw."""
    (height, width), factor = size, next((each for each in _REDUCTIONS if each <= reduction), 1)
    # Colours blend from row to row. From 8 rows on, each size stands for one scale alone.
    rows = max(rows + 2 * factor, 8)
    start = _height_field(data) if rows < height else None
    if start:
        height = rows
        data = b"".join([data[:start], rows.to_bytes(2), memoryview(data)[start + 2 :]])
    height, width = -(-height // factor), -(-width // factor)
    array = np.empty((height, width, 3), np.uint8)
    try:
        decoder().decode_jpeg(data, min_height=height, min_width=width, buffer=array)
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
