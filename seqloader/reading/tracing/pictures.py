"""PIL's grey and RGB images in traced code. This is imported once PIL turns up in a trace."""

from typing import Any

import numpy as np
from PIL import Image

from seqloader.reading.mapped_files import ARRAYS
from seqloader.reading.tables import Column, NotATable
from seqloader.reading.tracing.arrays import from_row, outline, settled
from seqloader.reading.tracing.graph import Array, Kernel
from seqloader.reading.tracing.indexing import view_of
from seqloader.reading.tracing.shapes import ask
from seqloader.reading.tracing.stacking import stacked, stacker_for
from seqloader.reading.tracing.values import PerRow, Stacked, Trace, operation, stop

_BYTE = np.dtype(np.uint8)
_CHANNELS = {"L": (), "RGB": (3,)}


@outline.register(Image.Image)
def _outline_of_picture(picture: Image.Image) -> object:
    # A subclass is a file that may not have been read yet.
    is_usual = type(picture) is Image.Image and picture.mode in _CHANNELS
    return (picture.mode, picture.size) if is_usual else None


@from_row.register(Image.Image)
def _picture_from_row(row: Array, column: Column) -> object:
    return Image.fromarray(row)


@stacker_for.register(Image.Image)
def _picture_stacker(example: Image.Image) -> tuple[Column, Kernel]:
    if (expected := outline(example)) is None:
        stop("computes with a picture that is neither grey nor RGB, or that is an open file")

    def stack(pictures: list[Image.Image], out: Array | None) -> Array:
        if any(_outline_of_picture(each) != expected for each in pictures):
            raise NotATable("a picture has another size or mode")
        return np.stack([np.asarray(each) for each in pictures], out=out)

    return Column(Image.Image, (*example.size[::-1], *_CHANNELS[example.mode]), _BYTE), stack


@operation(Image.fromarray)
def from_array(trace: Trace, obj: Any, mode: str | None = None) -> Stacked:
    if not (isinstance(obj := settled(obj), PerRow) and type(obj.example) in ARRAYS):
        stop("makes a picture of something that is not the sample's array")
    pixels = stacked(trace, obj)
    modes = [name for name, channels in _CHANNELS.items() if pixels.shape[2:] == channels]
    if pixels.dtype != _BYTE or len(pixels.shape) < 2 or not modes or mode not in (None, *modes):
        stop("makes a picture that is neither grey nor RGB")
    return pixels.like(Image.fromarray(obj.example), Column(Image.Image, pixels.shape, _BYTE))


@operation(Image.Image.convert)
def _convert(trace: Trace, picture: Any, mode: str) -> Stacked:
    if not isinstance(picture, PerRow) or mode not in ("RGB", picture.example.mode):
        stop(f"converts a picture to {mode}")
    pixels = stacked(trace, picture)
    column = Column(Image.Image, (*pixels.shape[:2], *_CHANNELS[mode]), _BYTE)
    if mode != picture.example.mode:
        grey = np.broadcast_to(0, column.row_shape).astype(_BYTE)
        pixels = view_of(grey, pixels, lambda a: np.broadcast_to(a[..., None], (*a.shape, 3)))
    return pixels.like(picture.example.convert(mode), column)


for _name in ("mode", "size", "width", "height"):
    if (_property := vars(Image.Image).get(_name)) is not None:
        operation(_property)(lambda trace, picture, it=_property: ask(it, trace, picture))
