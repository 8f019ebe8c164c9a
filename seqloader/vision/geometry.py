"""torchvision's crops, resizes, flips and rotation on a `LazyImage`, with the same random draws.

Each works out the box or the size that torchvision would, from the image's size alone, so that
nothing has to be decoded yet.
"""

import functools
import math
import random
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from seqloader.base.arguments import is_integer
from seqloader.vision import kernels
from seqloader.vision.handlers import handles, is_drawn
from seqloader.vision.lazy_image import Box, LazyImage
from seqloader.vision.torchvision_internals import drawn_parameters, fill_of, kept_log_ratios

_SMOOTH = ("bilinear", "bicubic", "box", "hamming", "lanczos")
_ATTEMPTS = 10  # at a random crop that fits, before the centre is taken
_ONE_PIXEL = torch.zeros(1, dtype=torch.uint8, device="cpu")
TIMM_CROP = "timm.data.transforms.RandomResizedCropAndInterpolation"
FLIPS = ("RandomHorizontalFlip", "RandomVerticalFlip")
RESIZES = ("Resize", "RandomResizedCrop", TIMM_CROP)


def _has_size(transform: Any) -> bool:
    sides = sides_of(transform)
    return len(sides) in (1, 2) and all(is_integer(side) and side > 0 for side in sides)


def _is_smooth(transform: Any, is_exact: bool) -> bool:
    if is_exact and getattr(transform, "antialias", None) is False:  # of which torchvision warns
        return False
    given = transform.interpolation  # timm's may have several
    methods = map(_method, given if isinstance(given, list | tuple) else [given])
    return _has_size(transform) and set(methods) <= set(kernels.FILTERS if is_exact else _SMOOTH)


def suits_tensors(transform: Any) -> bool:
    """Whether a resize does about the same to a tensor as to a PIL image."""
    is_smooth = _method(transform.interpolation) in kernels.FILTERS
    return is_smooth and bool(getattr(transform, "antialias", True))


@handles("RandomResizedCrop", can=_is_smooth)
def _random_resized_crop(transform: Any, image: LazyImage) -> object:
    box = _draw_crop(transform, image.box.height, image.box.width)
    return _resized_crop(transform, image, box, _method(transform.interpolation))


def _resized_crop(transform: Any, image: LazyImage, box: Box, method: str) -> object:
    if not (box.height and box.width):  # as on a sliver of an image, and for Pillow to judge
        mode = v1.InterpolationMode(method)
        return v1.functional.resized_crop(image.picture(), *box, sides_of(transform), mode)
    image.crop(*box)
    image.resize(*_new_size(transform, image), method)
    return image


@handles(TIMM_CROP, can=_is_smooth)
def _timm_crop(transform: Any, image: LazyImage) -> object:
    box = Box(*transform.get_params(_blank_like(image), transform.scale, transform.ratio))
    method = transform.interpolation
    method = random.choice(method) if isinstance(method, list | tuple) else method
    return _resized_crop(transform, image, box, _method(method))


def _draw_crop(transform: Any, height: int, width: int) -> Box:
    """The crop that `RandomResizedCrop` draws, in half of the time that its own code takes.

    The arithmetic in single precision is left to torch, as another library might round otherwise.
    """
    number = torch.empty(1)
    log_ratios = kept_log_ratios(transform) or _logarithms(number.dtype, *transform.ratio)
    for _ in range(_ATTEMPTS):
        area = height * width * number.uniform_(*transform.scale[:2]).item()
        ratio = number.uniform_(*log_ratios).exp_().item()
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = (int(torch.randint(n + 1, ())) for n in (height - rows, width - columns))
            return Box(top, left, rows, columns)
    rows, columns, ratio = height, width, width / height
    if ratio < min(transform.ratio):
        rows = round(width / min(transform.ratio))
    elif ratio > max(transform.ratio):
        columns = round(height * max(transform.ratio))
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)


@functools.lru_cache
def _logarithms(dtype: torch.dtype, *ratios: float) -> list[float]:
    return torch.tensor(ratios, dtype=dtype).log()[:2].tolist()


def _can_resize(transform: Any, is_exact: bool) -> bool:
    limit, sides = transform.max_size, sides_of(transform)
    return _is_smooth(transform, is_exact) and (
        limit is None or (len(sides) == 1 and is_integer(limit) and limit > sides[0])
    )


@handles("Resize", can=_can_resize)
def _resize(transform: Any, image: LazyImage) -> object:
    if not all(size := _new_size(transform, image)):
        return None
    image.resize(*size, _method(transform.interpolation))
    return image


def _new_size(transform: Any, image: LazyImage) -> tuple[int, int]:
    sides, (_, _, height, width) = sides_of(transform), image.box
    if len(sides) == 1:
        short, long = sides[0], int(sides[0] * max(height, width) / min(height, width))
        if (limit := getattr(transform, "max_size", None)) is not None and long > limit:
            short, long = int(limit * short / long), limit
        sides = [long, short] if width <= height else [short, long]
    return int(sides[0]), int(sides[1])


@handles("CenterCrop", can=lambda transform, is_exact: _has_size(transform))
def _center_crop(transform: Any, image: LazyImage) -> object:
    sides = sides_of(transform)
    height, width = int(sides[0]), int(sides[-1])
    tall, wide = max(0, height - image.box.height), max(0, width - image.box.width)
    if tall or wide:
        if image.is_exact:
            return None
        image.pad(tall // 2, wide // 2, (tall + 1) // 2, (wide + 1) // 2)
    top, left = round((image.box.height - height) / 2), round((image.box.width - width) / 2)
    image.crop(top, left, height, width)
    return image


def _is_unpadded(transform: Any, is_exact: bool) -> bool:
    return _has_size(transform) and transform.padding is None and not transform.pad_if_needed


@handles("RandomCrop", can=_is_unpadded)
def _random_crop(transform: Any, image: LazyImage) -> object:
    if not isinstance(transform, v2.Transform):
        image.crop(*map(int, transform.get_params(_blank_like(image), transform.size)))
    elif (place := drawn_parameters(transform, _blank_like(image)))["needs_crop"]:
        image.crop(place["top"], place["left"], int(place["height"]), int(place["width"]))
    return image


@handles(*FLIPS)
def _flip(transform: Any, image: LazyImage) -> object:
    if is_drawn(transform.p):
        image.flip(1 if "Horizontal" in type(transform).__name__ else 0)
    return image


def _is_plain_rotation(transform: Any, is_exact: bool) -> bool:
    is_nearest = _method(transform.interpolation) == "nearest"
    return is_nearest and not transform.expand and transform.center is None


@handles("RandomRotation", can=_is_plain_rotation, needs_kernels=True)
def _rotate(transform: Any, image: LazyImage) -> object:
    (_, _, height, width), fill = image.box, fill_of(transform, Image.Image)
    fill = list(fill) if isinstance(fill, list | tuple) else [0 if fill is None else fill]
    is_usual = all(type(each) in (int, float) and 0 <= each <= 255 for each in fill)
    if not is_usual or len(fill) not in ((1,) if image.is_grey else (1, 3)):
        return None
    if max(height, width) > kernels.MAX_WARPED_SIDE:
        return None
    angle, colour = transform.get_params(transform.degrees), [int(each) for each in fill]
    if (matrix := rotation(angle, height, width)) is None:
        return v1.functional.rotate(image.picture(), angle, fill=colour)
    image.become(kernels.warped(image.pixels(), matrix, colour * (3 // len(colour))))
    return image


def rotation(angle: float, height: int, width: int) -> tuple[float, ...] | None:
    """Pillow's matrix for some degrees. It is None for right angles, which it treats apart."""
    turn, x, y = -math.radians(angle % 360.0), width / 2, height / 2
    cosine, sine = round(math.cos(turn), 15), round(math.sin(turn), 15)
    if not (cosine and sine):
        return None
    return cosine, sine, cosine * -x + sine * -y + x, -sine, cosine, -sine * -x + cosine * -y + y


def _blank_like(image: LazyImage) -> torch.Tensor:
    """Something of the image's size for torchvision to draw for, which takes no memory."""
    return _ONE_PIXEL.expand(3, image.box.height, image.box.width)


def sides_of(transform: Any) -> list[Any]:
    size = transform.size
    return list(size) if isinstance(size, list | tuple | np.ndarray) else [size]


def _method(interpolation: object) -> str:
    return str(getattr(interpolation, "value", interpolation))
