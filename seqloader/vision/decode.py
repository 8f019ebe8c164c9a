"""`Decode`: decoding an image together with the transforms that follow, for nearly the same pixels.

It runs the chain as the exact path does, with three liberties. A JPEG may be decoded at a smaller
scale. Crops and resizes that follow a conversion to a tensor are made before it. And a blur is
separable.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torchvision.transforms import v2

from seqloader.base.messages import name_of, type_name
from seqloader.reading.loans import KERNELS, Holdings, Loan
from seqloader.reading.recognition import Recognition, deferring_form
from seqloader.reading.transforms import flattened
from seqloader.vision import chains, exact
from seqloader.vision.codecs import jpeg_library, open_image
from seqloader.vision.endings import CASTS, TO_TENSOR
from seqloader.vision.geometry import FLIPS, RESIZES, suits_tensors
from seqloader.vision.handlers import HANDLERS, kind_of, look_again
from seqloader.vision.kernels import library
from seqloader.vision.orientation import upright

_GEOMETRY = (*FLIPS, *RESIZES, "CenterCrop", "RandomCrop")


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
        return _decoded(self, image, may_defer=False)

    def __repr__(self) -> str:
        return f"Decode({self.transform!r}{', exif_transpose=True' if self.exif_transpose else ''})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plan"}


class _Plan(NamedTuple):
    """The transforms that a `Decode` runs in turn, and what its own held when they were listed."""

    transforms: list[Any]
    loan: Loan  # to those that the unknown ones call, as a wrapper for several views does
    transform: Any
    holders: list[tuple[Any, list[Any]]]

    @classmethod
    def of(cls, transform: Any) -> Self:
        with suppress(library.Unavailable):  # Pillow then does the work
            library.load(wait=True)
        look_again()
        singles, containers = ([], []) if transform is None else flattened(transform)
        held = Holdings.of(unknown=[each for each in singles if not kind_of(each)])
        loan = exact.loan_of([] if held.obstacle else held.transforms)
        holders = [(each, list(each.transforms)) for each in containers]
        return cls(_geometry_first(singles), loan, transform, holders)

    def is_for(self, transform: Any) -> bool:
        return transform is self.transform and all(
            len(each.transforms) == len(held) and all(map(operator.is_, each.transforms, held))
            for each, held in self.holders
        )


def _plan_of(decode: Decode) -> _Plan:
    plan = getattr(decode, "_plan", None)
    if plan is None or not plan.is_for(decode.transform):
        plan = decode._plan = _Plan.of(decode.transform)
    return plan


def _decoded(decode: Decode, source: object, may_defer: bool) -> Any:
    plan, image = _plan_of(decode), open_image(source)
    token = chains.must_be_exact.set(False)
    try:
        with plan.loan:
            image = upright(image) if decode.exif_transpose else image
            return chains.run(plan.transforms, image, may_defer)
    finally:
        chains.must_be_exact.reset(token)


@deferring_form.register(Decode)
def _deferring_decode(decode: Decode) -> Callable[[Any], Any] | None:
    return partial(_decoded, decode, may_defer=True) if type(decode) is Decode else None


def _is_geometry(transform: Any) -> bool:
    return (kind := kind_of(transform)) in _GEOMETRY and HANDLERS[kind].can(transform, False)


def _geometry_first(singles: list[Any]) -> list[Any]:
    """The transforms, with the crops, resizes and flips at the start ahead of any conversion."""
    geometry: list[Any] = []
    conversions: list[Any] = []
    rest = list(singles)
    while rest:
        kind = kind_of(transform := rest[0])
        if _is_geometry(transform) and not (
            conversions and kind in RESIZES and not suits_tensors(transform)
        ):
            geometry.append(transform)
            if conversions and not isinstance(transform, v2.Transform):
                conversions.append(v2.ToPureTensor())  # as v1 makes of v2's `Image`
        elif _is_plain_cast(transform) if conversions else kind in TO_TENSOR:
            conversions.append(transform)
        else:
            break
        del rest[0]
    return [*geometry, *conversions, *rest]


def _is_plain_cast(transform: Any) -> bool:
    dtype = transform.dtype if kind_of(transform) in CASTS else None
    return isinstance(dtype, torch.dtype) and (dtype is torch.uint8 or dtype.is_floating_point)


def done_while_decoding(decode: Decode) -> list[Any]:
    """The crops, resizes and flips at the start, which decide how much of an image is read."""
    found: list[Any] = []
    for transform in _plan_of(decode).transforms:
        for part in chains.spelled_out(transform):
            if not _is_geometry(part):
                return found
            found.append(part)
    return found


def first_resize(decode: Decode) -> Any:
    """The first of its transforms that is no flip, if that is a resize. Otherwise None."""
    first = next((each for each in done_while_decoding(decode) if kind_of(each) not in FLIPS), None)
    return first if first is not None and kind_of(first) in RESIZES else None


@exact.report.register(Decode)
def _report_on_decode(decode: Decode, found: Recognition) -> None:
    fused = ", ".join(map(name_of, done_while_decoding(decode)))
    found.remarks[exact.WHILE_DECODING] = bool(fused), fused or "it starts with no known crop"
    held = Holdings.of(transform=decode.transform).transforms
    found.leave_alone(*held)
    names = ", ".join(dict.fromkeys(chains.names_on_kernels(exact.outermost(held), is_exact=False)))
    try:
        library.load()
        found.remarks[KERNELS] = bool(names), names or "no transform is known"
    except library.Unavailable as obstacle:
        found.remarks[KERNELS] = False, str(obstacle)
