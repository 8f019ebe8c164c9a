"""`Decode`: decoding an image together with the crops and resizes that start its transform.

It splits a transform into a first step, `Fused`, and the rest. The first step makes torchvision's
random draws, and notes each crop and flip on a `LazyImage`, whose pixels are read only by the first
resize. The rest is an ordinary chain of transforms, which a loader may apply by the batch.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from seqloader.base.messages import name_of, type_name
from seqloader.reading.transforms import flattened, parts_of, why_unknown
from seqloader.vision import geometry
from seqloader.vision.codecs import jpeg_library, open_image
from seqloader.vision.orientation import upright
from seqloader.vision.torchvision_internals import is_classification_preset
from seqloader.vision.transforms import patch_of

_TO_FLOAT = (v1.ToTensor, v2.ToTensor)
_TO_TENSOR = (*_TO_FLOAT, v1.PILToTensor, v2.PILToTensor)
_CASTS = (v1.ConvertImageDtype, v2.ConvertImageDtype, v2.ToDtype)


class Decode:
    """Decodes an image and applies a torchvision transform, faster than one after the other.

    The result is what `transform` gives for the image in RGB, with the same random draws, except
    that pixels differ slightly. Call it with a path, a file's bytes, Hugging Face's
    `{"bytes", "path"}`, an item of `cache_images`, a PIL image, a uint8 array of shape (H, W, C) or
    a uint8 tensor of shape (C, H, W).

    >>> from torchvision.transforms import v2
    >>> decode = Decode(v2.Compose([v2.RandomResizedCrop(8), v2.ToImage()]))
    >>> decode(np.zeros((30, 40, 3), np.uint8)).shape
    torch.Size([3, 8, 8])

    Args:
        transform: any callable that takes a PIL image. The crops, resizes and flips that a
            `Compose` starts with are done while decoding. With None, the result is a PIL image.
        exif_transpose: whether to turn the image upright first, as its EXIF orientation says.
    """

    exif_transpose = False

    def __init__(
        self, transform: Callable[[Any], Any] | None = None, *, exif_transpose: bool = False
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(
                f"transform must be callable, such as a Compose, not a {type_name(transform)}"
            )
        jpeg_library()
        self.transform = transform
        if exif_transpose:  # only then, so that the fingerprints in users' caches still match
            self.exif_transpose = True
        self._plan = _Plan.of(transform)

    def __call__(self, image: Any) -> Any:
        for step in self._steps():
            image = step(image)
        return image

    def __repr__(self) -> str:
        return f"Decode({self.transform!r}{', exif_transpose=True' if self.exif_transpose else ''})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plan"}

    def _steps(self) -> list[Any]:
        """What it applies in turn. The first is a `Fused`."""
        plan = getattr(self, "_plan", None)
        if plan is None or not plan.is_for(self.transform):
            plan = self._plan = _Plan.of(self.transform)
        if plan.steps[0].exif_transpose != self.exif_transpose:
            plan.steps[0] = plan.steps[0]._replace(exif_transpose=self.exif_transpose)
        return plan.steps


class Fused(NamedTuple):
    """The first step of a `Decode`: from a source, through some transforms, to uint8 pixels."""

    transforms: list[Any]
    result_type: type
    exif_transpose: bool = False

    def __call__(self, source: Any) -> Any:
        image = upright(open_image(source)) if self.exif_transpose else open_image(source)
        for transform in self.transforms:
            geometry.apply(transform, image)
        if self.result_type is Image.Image:
            picture = Image.fromarray(np.ascontiguousarray(image.array()))
            picture.info = image.info()  # for transforms such as `exif_transpose`
            return picture
        tensor = torch.from_numpy(image.array().transpose(2, 0, 1).copy())
        return tensor if self.result_type is torch.Tensor else tv_tensors.Image(tensor)


class _Plan(NamedTuple):
    """The steps that a transform comes to, and what it held when they were chosen."""

    steps: list[Any]
    transform: Any
    holders: list[tuple[Any, list[Any]]]

    @classmethod
    def of(cls, transform: Any) -> Self:
        singles, containers = ([], []) if transform is None else flattened(transform)
        holders = [each for each in containers if not isinstance(each, Decode)]
        if singles and is_classification_preset(singles[0]) and not patch_of(singles[0]):
            holders.append(singles[0])
            singles = [*_spelled_out(singles[0]), *singles[1:]]
        return cls(_fuse(singles), transform, [(each, _held_by(each)) for each in holders])

    def is_for(self, transform: Any) -> bool:
        return transform is self.transform and all(
            len(now := _held_by(each)) == len(held) and all(map(operator.is_, now, held))
            for each, held in self.holders
        )


def _held_by(holder: Any) -> list[Any]:
    return list(holder.transforms if hasattr(holder, "transforms") else vars(holder).values())


def _spelled_out(transform: Any) -> list[Any]:
    """The transforms that a classifier's preset applies to a PIL image."""
    resize = v1.Resize(transform.resize_size, transform.interpolation, None, transform.antialias)
    normalize = v1.Normalize(transform.mean, transform.std)
    to_floats = v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)
    return [resize, v1.CenterCrop(transform.crop_size), *to_floats, normalize]


def _fuse(singles: list[Any]) -> list[Any]:
    """The transforms with their start fused. A cast to floats waits until after the resizes."""
    fused: list[Any] = []
    casts: list[Any] = []
    kind: type = Image.Image
    rest = list(singles)
    while rest:
        transform, on_tensor = rest[0], kind is not Image.Image
        cls = type(transform)
        if cls in (*_TO_TENSOR, v2.ToImage, *_CASTS) and patch_of(transform):
            break
        if geometry.is_geometric(transform, on_tensor):
            fused.append(transform)
        elif cls in _TO_TENSOR and not on_tensor:
            kind = torch.Tensor
            casts += [v1.ConvertImageDtype(torch.get_default_dtype())] if cls in _TO_FLOAT else []
        elif cls is v2.ToImage and not casts:
            kind = tv_tensors.Image
        elif cls in _CASTS and on_tensor and not casts and _is_plain_cast(transform.dtype):
            casts += [] if transform.dtype is torch.uint8 else [transform]
        else:
            break
        if kind is tv_tensors.Image and not isinstance(transform, v2.Transform):
            kind = torch.Tensor
        del rest[0]
    return [Fused(fused, kind), *casts, *rest]


def _is_plain_cast(dtype: object) -> bool:
    return isinstance(dtype, torch.dtype) and (dtype is torch.uint8 or dtype.is_floating_point)


@parts_of.register(Decode)
def _parts_of_decode(decode: Decode) -> Sequence[Any] | None:
    return decode._steps() if type(decode) is Decode else None


@why_unknown.register(Fused)
def _why_decoding_is_by_sample(fused: Fused) -> str:
    names = ", ".join(map(name_of, fused.transforms)) or "no crop or resize"
    return f"each image is decoded together with {names}"
