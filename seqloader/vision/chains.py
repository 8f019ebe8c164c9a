"""Running a chain of transforms on one image, with the known ones on the kernels.

Between known transforms the image stays a `LazyImage`. Any other transform is given the PIL image
or the tensor that it would have had, and the known ones after it take that up again. Each one's
settings are read as it runs, so there is nothing to go stale.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from seqloader.base.messages import name_of
from seqloader.reading.loans import call_as_its_own
from seqloader.vision import colours, geometry  # noqa: F401  # the first for its handlers
from seqloader.vision.endings import ON_VALUES, TO_TENSOR, ending_of
from seqloader.vision.handlers import HANDLERS, is_drawn, kind_of
from seqloader.vision.kernels.library import is_loaded
from seqloader.vision.lazy_image import LazyImage

PRESET = "ImageClassification"  # what `transforms()` gives for a classifier's weights
LIGHT = {*geometry.FLIPS, "CenterCrop", "RandomCrop", "Grayscale", "RandomGrayscale"}
CONTAINERS = ("Compose", "RandomApply")
_TINY = 32 * 32  # pixels, below which a conversion alone is as quick as our overhead
# False inside a `Decode`, where pixels may differ slightly, also for the chains that it calls.
must_be_exact = ContextVar("must_be_exact", default=True)


def run(transforms: Iterable[Any], value: Any, may_defer: bool = False) -> Any:
    """What the transforms give in turn. With `may_defer`, the result is for the default collate."""
    todo, is_exact, has_kernels = list(transforms)[::-1], must_be_exact.get(), is_loaded()
    while todo:
        kind = kind_of(transform := todo.pop())
        if kind in CONTAINERS:
            if kind == "Compose" or _applies(transform):
                todo += list(transform.transforms)[::-1]
            continue
        if kind == PRESET and _lazy(value, is_exact):
            todo += spelled_out(transform)[::-1]
            continue
        result, handler = None, HANDLERS.get(kind)
        if kind in TO_TENSOR and has_kernels and (image := _lazy(value, is_exact)):
            result = _finished(transform, todo, image, may_defer)
        elif handler and (has_kernels or not handler.needs_kernels):
            image = _lazy(value, is_exact) if _gains(kind, value) else None
            result = image and handler.can(transform, is_exact) and handler.apply(transform, image)
        if result is None or result is False:
            result = call_as_its_own(transform, _ordinary(value))
        value = result
    return _ordinary(value)


def spelled_out(transform: Any) -> list[Any]:
    """The transforms that a classifier's preset applies to a PIL image. Any other stands alone."""
    if kind_of(transform) != PRESET:
        return [transform]
    lists = (transform.resize_size, transform.crop_size, transform.mean, transform.std)
    return _preset(*map(tuple, lists), transform.interpolation, transform.antialias)


@lru_cache(maxsize=16)
def _preset(size: Any, crop: Any, mean: Any, std: Any, method: Any, antialias: Any) -> list[Any]:
    to_floats = v1.PILToTensor(), v1.ConvertImageDtype(torch.float32), v1.Normalize(mean, std)
    return [v1.Resize(size, method, None, antialias), v1.CenterCrop(crop), *to_floats]


def _applies(transform: Any) -> bool:
    if isinstance(transform, v2.Transform):
        return is_drawn(transform.p)
    return not transform.p < torch.rand(1)


def _gains(kind: str, value: object) -> bool:
    """Pillow is as quick at the light ones, and on one channel. They only go on from another."""
    return type(value) is LazyImage or (kind not in LIGHT and getattr(value, "mode", "") == "RGB")


def _lazy(value: object, is_exact: bool) -> LazyImage | None:
    if type(value) is LazyImage:
        return value
    if not (isinstance(value, Image.Image) and type(value).__module__.startswith("PIL.")):
        return None
    # Other formats may change their size or mode as they are read.
    is_usual = value.mode in ("RGB", "L") and value.format in (None, "JPEG", "PNG")
    area, limit = value.width * value.height, Image.MAX_IMAGE_PIXELS  # of which a crop would warn
    if not is_usual or "transparency" in value.info or not 0 < area <= (limit or area):
        return None
    image = LazyImage.of_picture(value)
    image.is_exact = is_exact
    return image


def _ordinary(value: object) -> object:
    return value.picture() if type(value) is LazyImage else value


def _finished(first: Any, todo: list[Any], image: LazyImage, may_defer: bool) -> Any:
    """The image after a conversion to a tensor and what follows it, which it takes off `todo`."""
    transforms, rest = [first], todo.copy()
    while rest and (kind := kind_of(rest[-1])) in ("Compose", *ON_VALUES):
        if kind == "Compose":
            rest += list(rest.pop().transforms)[::-1]
        else:
            transforms.append(rest.pop())
    if len(transforms) == 1 and image.original and image.box.height * image.box.width < _TINY:
        return None
    if (ending := ending_of(transforms, image.is_grey)) is None:
        return None
    may_defer = may_defer and not rest and ending.may_be_deferred
    # For bytes Pillow is as quick, and an axis of length 1 has whatever stride torch leaves it.
    if (ending.table.dtype == np.uint8 or 1 in image.box[2:]) and image.is_exact and not may_defer:
        return None
    todo[:] = rest
    return ending.deferred(image) if may_defer else ending.tensor(image)


def names_on_kernels(transforms: Iterable[Any], is_exact: bool) -> list[str]:
    """Which of some transforms `run` would take, if the first were given a PIL image."""
    names, todo, is_picture, is_ending = [], list(transforms)[::-1], True, False
    while todo:
        kind = kind_of(transform := todo.pop())
        if kind in CONTAINERS:
            todo += list(transform.transforms)[::-1]
            is_ending &= kind == "Compose"
            continue
        if kind == PRESET:
            todo += spelled_out(transform)[::-1]
            continue
        is_ending = (is_picture and kind in TO_TENSOR) or (is_ending and kind in ON_VALUES)
        is_picture = kind == "ToPILImage" or (is_picture and kind not in TO_TENSOR)
        handler = HANDLERS.get(kind)
        if is_ending or (is_picture and handler and handler.can(transform, is_exact)):
            names.append(name_of(transform))
    return names
