"""torchvision's crops, resizes and flips on a `LazyImage`, with the same random draws.

Each handler works out the box or the size that torchvision would, from the image's size alone, so
that nothing has to be decoded yet.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from seqloader.base.arguments import is_integer
from seqloader.vision.lazy_image import Box, LazyImage
from seqloader.vision.torchvision_internals import drawn_parameters, kept_log_ratios
from seqloader.vision.transforms import patch_of

_SMOOTH_METHODS = ("bilinear", "bicubic", "box", "hamming", "lanczos")
_ATTEMPTS = 10  # at a random crop that fits, before the centre is taken
_ONE_PIXEL = torch.zeros(1, dtype=torch.uint8, device="cpu")


def is_geometric(transform: Any, on_tensor: bool) -> bool:
    """Whether `apply` can do what this transform would do to a PIL image, or to a tensor."""
    if (handler := _HANDLERS.get(type(transform))) is None or patch_of(transform):
        return False
    if handler is _flip:
        return True
    sides = _sides(transform)
    if not (len(sides) in (1, 2) and all(is_integer(side) and side > 0 for side in sides)):
        return False
    if handler is _random_crop:
        return transform.padding is None and not transform.pad_if_needed
    if handler is _center_crop:
        return True
    if on_tensor:
        return bool(transform.antialias) and _method(transform) in _SMOOTH_METHODS[:2]
    return _method(transform) in _SMOOTH_METHODS


def resizes_first(transforms: list[Any]) -> bool:
    """Whether the first of some geometric transforms that is no flip is a resize."""
    handlers = (_HANDLERS[type(each)] for each in transforms)
    first = next((each for each in handlers if each is not _flip), None)
    return first in (_resize, _random_resized_crop)


def apply(transform: Any, image: LazyImage) -> None:
    _HANDLERS[type(transform)](transform, image)


def _random_resized_crop(transform: Any, image: LazyImage) -> None:
    image.crop(*_draw_crop(transform, image.box.height, image.box.width))
    _resize(transform, image)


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


def _resize(transform: Any, image: LazyImage) -> None:
    sides, (_, _, height, width) = _sides(transform), image.box
    if len(sides) == 1:
        short, long = sides[0], int(sides[0] * max(height, width) / min(height, width))
        if (limit := getattr(transform, "max_size", None)) is not None and long > limit:
            short, long = int(limit * short / long), limit
        sides = [long, short] if width <= height else [short, long]
    image.resize(sides[0], sides[1], _method(transform))


def _center_crop(transform: Any, image: LazyImage) -> None:
    sides = _sides(transform)
    height, width = sides[0], sides[-1]
    tall, wide = max(0, height - image.box.height), max(0, width - image.box.width)
    if tall or wide:
        image.pad(tall // 2, wide // 2, (tall + 1) // 2, (wide + 1) // 2)
    top, left = round((image.box.height - height) / 2), round((image.box.width - width) / 2)
    image.crop(top, left, height, width)


def _random_crop(transform: Any, image: LazyImage) -> None:
    if isinstance(transform, v2.Transform):
        place = drawn_parameters(transform, _blank_like(image))
        image.crop(place["top"], place["left"], place["height"], place["width"])
    else:
        image.crop(*transform.get_params(_blank_like(image), transform.size))


def _flip(transform: Any, image: LazyImage) -> None:
    if torch.empty(1).uniform_().item() < float(np.float32(transform.p)):  # as torch compares
        image.flip(1 if "Horizontal" in type(transform).__name__ else 0)


def _blank_like(image: LazyImage) -> torch.Tensor:
    """Something of the image's size for torchvision to draw for, which takes no memory."""
    return _ONE_PIXEL.expand(3, image.box.height, image.box.width)


def _sides(transform: Any) -> list[Any]:
    size = transform.size
    return list(size) if isinstance(size, list | tuple | np.ndarray) else [size]


def _method(transform: Any) -> str:
    return str(getattr(transform.interpolation, "value", transform.interpolation))


_HANDLERS: dict[type, Callable[[Any, LazyImage], None]] = {
    getattr(version, name): handler
    for version in (v1, v2)
    for name, handler in {
        "RandomResizedCrop": _random_resized_crop,
        "Resize": _resize,
        "CenterCrop": _center_crop,
        "RandomCrop": _random_crop,
        "RandomHorizontalFlip": _flip,
        "RandomVerticalFlip": _flip,
    }.items()
}
