"""The operations on a batch of images, whose shape is (N, C, H, W), that transforms come to.

Each does torchvision's arithmetic in torchvision's order, so that the results are equal bit for
bit: a division and a multiplication by the inverse round differently.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from seqloader.reading.tables import RAND_RANGE, Column
from seqloader.reading.transforms import Step, unchanged
from seqloader.vision import kernels
from seqloader.vision.kernels.library import Unavailable

Array = NDArray[Any]
FLOAT = np.dtype(np.float32)


def retype(column: Column, row_type: type) -> Step:
    """The same numbers as another type."""
    return Step(replace(column, row_type=row_type), unchanged, in_place=True)


def channels_first(column: Column, row_type: type) -> Step:
    """From (H, W) or (H, W, C)."""
    height, width, *channels = column.row_shape

    def apply(batch: Array, drawn: Any, out: Array | None) -> Array:
        return np.ascontiguousarray(batch.transpose(0, 3, 1, 2)) if channels else batch[:, None]

    shape = (channels[0] if channels else 1, height, width)
    return Step(replace(column, row_type=row_type, row_shape=shape), apply)


def to_float(column: Column, operation: np.ufunc, operand: float) -> Step:
    """A cast to float32, and then a division or a multiplication. The two round differently."""
    number = FLOAT.type(operand)

    def apply(batch: Array, drawn: Any, out: Array | None) -> Array:
        out = np.empty(batch.shape, FLOAT) if out is None else out
        out[...] = batch
        return operation(out, number, out)  # type: ignore[no-any-return]

    step = Step(replace(column, dtype=FLOAT), apply)
    return step._replace(joined=partial(_by_table, step))


def _by_table(first: Step, then: Step) -> Step | None:
    """A cast of bytes and a pointwise step, as one pass through a table of their 256 results."""
    shape = then.column.row_shape
    values = np.tile(np.arange(256, dtype=np.uint8), (1, shape[0], 1, 1))
    table = then.apply(first.apply(values, None, None), None, None).reshape(-1, 256)
    try:
        look_up = kernels.planes_looker(table, shape)
    except Unavailable:
        return None

    def apply(batch: Array, drawn: Any, out: Array | None) -> Array:
        out = np.empty(batch.shape, FLOAT) if out is None else out
        look_up(batch, out)
        return out

    return Step(then.column, apply)


def normalize(column: Column, mean: Array, std: Array, may_change: bool) -> Step:
    """`(batch - mean) / std` in float32, with a value for each channel or one for all.

    If they `may_change`, they are the user's own arrays, and are read again for each batch.
    """

    def operands() -> tuple[Array, np.ufunc, Array]:
        shift, divisor = (
            each.astype(FLOAT).reshape((-1, 1, 1) if each.size > 1 else ()) for each in (mean, std)
        )
        fractions, exponents = np.frexp(divisor)
        if (fractions == 0.5).all() and (abs(exponents) < 100).all():
            return shift, np.multiply, FLOAT.type(1) / divisor  # the same, in half the time
        return shift, np.divide, divisor

    fixed = None if may_change else operands()

    def apply(batch: Array, drawn: Any, out: Array | None) -> Array:
        shift, scale, factor = fixed or operands()
        batch = np.subtract(batch, shift, batch if batch.flags.writeable else None)
        return scale(batch, factor, batch)  # type: ignore[no-any-return]

    return Step(column, apply, in_place=True, is_pointwise=not may_change)


def pad(column: Column, sides: tuple[int, int, int, int], mode: str, fill: Array) -> Step:
    """More pixels at the left, top, right and bottom, by one of `np.pad`'s modes."""
    (channels, height, width), (left, top, right, bottom) = column.row_shape, sides
    shape = channels, top + height + bottom, left + width + right

    def apply(batch: Array, drawn: Any, out: Array | None) -> Array:
        if mode != "constant":
            return np.pad(batch, ((0, 0), (0, 0), (top, bottom), (left, right)), mode)  # type: ignore[call-overload,no-any-return]
        out = np.empty((len(batch), *shape), batch.dtype) if out is None else out
        out[...] = fill
        out[:, :, top : top + height, left : left + width] = batch
        return out

    return Step(replace(column, row_shape=shape), apply, moves_pixels=True)


def crop(column: Column, top: int, left: int, height: int, width: int) -> Step:
    def apply(batch: Array, drawn: Any, out: Array | None) -> Array:
        return batch[:, :, top : top + height, left : left + width]

    return Step(_resized(column, height, width), apply, moves_pixels=True)


def random_crop(column: Column, height: int, width: int, draws: tuple[bool, bool]) -> Step:
    """A crop at a random place. `draws` says whether its top is drawn, and its left."""
    places = column.row_shape[1] - height + 1, column.row_shape[2] - width + 1

    def apply(batch: Array, drawn: Any, out: Array | None) -> Array:
        (count, channels, _, _), (by_image, by_channel, *by_pixel) = batch.shape, batch.strides
        windows = as_strided(
            batch,
            (count, *places, channels, height, width),
            (by_image, *by_pixel, by_channel, *by_pixel),
        )
        top, left = drawn[:, 0] if draws[0] else 0, drawn[:, -1] if draws[1] else 0
        return np.asarray(windows[np.arange(count), top, left])

    ranges = tuple(count for count, is_drawn in zip(places, draws, strict=True) if is_drawn)
    return Step(_resized(column, height, width), apply, ranges, moves_pixels=True)


def random_flip(column: Column, axis: int, probability: float) -> Step:
    """Flips each image for which `torch.rand(1) < probability`, which torch compares in float32."""
    threshold = float(FLOAT.type(probability)) * RAND_RANGE

    def apply(batch: Array, drawn: Any, out: Array | None) -> Array:
        if len(batch) == 1:
            return np.flip(batch, axis) if drawn[0, 0] < threshold else batch
        chosen = np.flatnonzero(drawn[:, 0] < threshold)
        batch[chosen] = np.flip(batch[chosen], axis)
        return batch

    return Step(column, apply, (RAND_RANGE,), in_place=True, moves_pixels=True)


def _resized(column: Column, height: int, width: int) -> Column:
    return replace(column, row_shape=(column.row_shape[0], height, width))
