"""The list of the transforms that can run on a `LazyImage`, and what they have in common."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from seqloader.reading.loans import own_class
from seqloader.vision.lazy_image import LazyImage
from seqloader.vision.transforms import patch_of

# It gives the image, or a PIL image, or else None before it has drawn or changed anything.
Apply = Callable[[Any, LazyImage], object]
_MODULES = (
    "torchvision.transforms.transforms",
    "torchvision.transforms.v2.",
    "torchvision.transforms._presets",
)


class Handler(NamedTuple):
    apply: Apply
    can: Callable[[Any, bool], bool]  # by a transform's settings, and whether it must be exact
    needs_kernels: bool


HANDLERS: dict[str, Handler] = {}
_kinds: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def handles(
    *kinds: str,
    can: Callable[[Any, bool], bool] = lambda transform, is_exact: True,
    needs_kernels: bool = False,
) -> Callable[[Apply], Apply]:
    """Register what does to a `LazyImage` what transforms of those kinds do to a PIL image."""

    def register(apply: Apply) -> Apply:
        HANDLERS.update(dict.fromkeys(kinds, Handler(apply, can, needs_kernels)))
        return apply

    return register


def kind_of(transform: object) -> str:
    """The name of its class in either version of torchvision, or its full name in timm.

    It is empty for anything else, and for one that has a hook or a patch. Finding that out takes
    longer than some transforms, so it is remembered until `look_again`.
    """
    try:
        return _kinds[transform]
    except (KeyError, TypeError):
        cls = own_class(transform)
    module = str(cls.__module__)
    if module.startswith("timm.data."):
        kind = f"{module}.{cls.__name__}"
    else:
        kind = cls.__name__ if module.startswith(_MODULES) else ""
    kind = kind if kind and not patch_of(transform) else ""
    with suppress(TypeError):  # some callables cannot be keys
        _kinds[transform] = kind
    return kind


def look_again() -> None:
    _kinds.clear()


def is_drawn(probability: float) -> bool:
    """`torch.rand(1) < probability`, which torch takes three times as long to compare."""
    number = torch.rand(1)
    if number.dtype is torch.float32 and type(probability) in (int, float):
        return number.item() < float(np.float32(probability))
    return bool(number < probability)
