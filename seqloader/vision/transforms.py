"""The batched forms of torchvision's transforms, v1 and v2.

A handler declines whatever it is not sure of, and torchvision's own code then runs on each sample.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from numbers import Real
from operator import attrgetter, call
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from seqloader.base import torch_internals
from seqloader.base.arguments import is_integer
from seqloader.base.messages import name_of
from seqloader.reading.deferred import column_of, variant_of
from seqloader.reading.loans import own_class
from seqloader.reading.tables import Column, NotATable
from seqloader.reading.transforms import (
    Step,
    as_row,
    batched_form,
    finds_its_image,
    is_users,
    opaque_step,
    parts_of,
    why_unknown,
)
from seqloader.vision import steps
from seqloader.vision.steps import FLOAT
from seqloader.vision.torchvision_internals import fill_of

Handler = Callable[[Any, Column], list[Step]]

KNOWN: set[type] = set()  # the classes that have a batched form
_BYTE = np.dtype(np.uint8)
_ARRAYS = (np.ndarray, torch.Tensor)
_TENSORS = (torch.Tensor, tv_tensors.Image)
_IMAGES = (*_TENSORS, Image.Image)
_METHODS = (
    *("__call__", "forward", "get_params", "make_params", "transform", "check_inputs"),
    *("_get_params", "_transform", "_check_inputs"),  # until torchvision 0.21
)
_ADJUSTMENTS = "adjust_brightness adjust_contrast adjust_hue adjust_saturation"
_IN_BOTH = (
    f"{_ADJUSTMENTS} center_crop crop normalize pad pil_to_tensor resize resized_crop "
    "rgb_to_grayscale rotate"
)
# What the transforms call, by the module in which they look it up.
_FUNCTIONS = {
    v1.functional: f"{_IN_BOTH} convert_image_dtype hflip to_tensor vflip",
    v2.functional: f"{_IN_BOTH} horizontal_flip to_dtype to_image vertical_flip",
}
# What those call in their turn, though not for every sample, so that a comparison could miss it.
_KERNELS = {
    v1.functional.F_t: "crop hflip pad vflip",
    v1.functional.F_pil: f"crop hflip pad vflip {_ADJUSTMENTS} resize rotate to_grayscale",
}
_PILLOWS = ("convert", "crop", "resize", "rotate", "transpose")
_HOMES = ("torchvision.", "timm.data.", "PIL.Image")


def _form_of(*classes: type) -> Callable[[Handler], Handler]:
    """Register a batched form for exactly these classes. A subclass is a user's own transform."""

    def register(handler: Handler) -> Handler:
        def steps_of(transform: Any, column: Column) -> list[Step]:
            if type(transform) not in classes:
                return batched_form.registry[object](transform, column)
            return handler(transform, column)

        def reason(transform: Any) -> str | None:
            if type(transform) not in classes:
                return why_unknown.registry[object](transform)
            if torch.get_default_dtype() is not torch.float32:
                return "torch's default dtype is not float32"
            return patch_of(transform)

        KNOWN.update(classes)
        for cls in classes:
            batched_form.register(cls, steps_of)
            why_unknown.register(cls, reason)
        return handler

    return register


def patch_of(transform: Any) -> str | None:
    """The hook, instance attribute or patch that changes what calling it does, if there is one."""
    if isinstance(transform, torch.nn.Module) and not torch_internals.is_plain_call(transform):
        return f"{name_of(transform)} has a hook, or is compiled"
    methods = {name: vars(transform)[name] for name in _METHODS if name in vars(transform)}
    for cls in own_class(transform).__mro__:
        if cls is not torch.nn.Module:
            methods |= {f"{cls.__name__}.{n}": vars(cls)[n] for n in _METHODS if n in vars(cls)}
    module = v2.functional if isinstance(transform, v2.Transform) else v1.functional
    names, read = _CALLED[module]
    name = _first_patched(tuple(methods), tuple(methods.values())) or _first_patched(names, read())
    return name and f"{name_of(transform)} runs on each sample, as {name} is patched"


def _called_from(module: Any) -> tuple[tuple[str, ...], Callable[[], tuple[Any, ...]]]:
    """The names of all that the transforms of a version call, and what looks those up."""
    owners = {module: _FUNCTIONS[module].split()} | {k: v.split() for k, v in _KERNELS.items()}
    names = *chain.from_iterable(owners.values()), *(f"Image.{name}" for name in _PILLOWS)
    readers = [
        partial(attrgetter(*its), it) for it, its in (owners | {Image.Image: _PILLOWS}).items()
    ]
    return names, lambda: tuple(chain.from_iterable(map(call, readers)))


_CALLED = {module: _called_from(module) for module in _FUNCTIONS}
_as_shipped: set[object] = set()  # functions that have been looked at, which takes a while


def _first_patched(names: Sequence[str], functions: Sequence[Any]) -> str | None:
    with suppress(TypeError):
        if _as_shipped.issuperset(zip(names, functions, strict=True)):
            return None
    for name, function in zip(names, functions, strict=True):
        if not is_as_shipped(function, name):
            return name
        _as_shipped.add((name, function))
    return None


def is_as_shipped(function: Any, name: str) -> bool:
    """Whether it is the function of that qualified name as its library ships it."""
    # A patch can copy a function's name, but not that of its code.
    function = getattr(function, "__func__", function)
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return bool(home.startswith(_HOMES) and function.__code__.co_qualname == name)


@parts_of.register(v1.Compose)
@parts_of.register(v2.Compose)
def _parts_of_compose(transform: Any) -> Sequence[Any] | None:
    is_plain = type(transform) in (v1.Compose, v2.Compose) and not patch_of(transform)
    return (
        transform.transforms if is_plain and type(transform.transforms) in (list, tuple) else None
    )


@why_unknown.register(v1.Compose)
@why_unknown.register(v2.Compose)
def _why_compose_is_unknown(transform: Any) -> str | None:
    is_exact = type(transform) in (v1.Compose, v2.Compose)
    return (is_exact and patch_of(transform)) or why_unknown.registry[object](transform)


@finds_its_image.register(v2.Transform)
def _v2_finds_its_image(transform: Any) -> bool:
    return not is_users(transform)


@column_of.register(Image.Image)
def _column_of_picture(picture: Image.Image) -> Column | None:
    shape = {"L": 1, "RGB": 3}.get(picture.mode, 0), picture.height, picture.width
    is_pils = type(picture).__module__.startswith("PIL.")
    return Column(Image.Image, shape, _BYTE) if all(shape) and is_pils else None


@as_row.register(Image.Image)
def _picture_as_row(picture: Image.Image) -> tuple[Column, NDArray[Any]] | None:
    if (column := _column_of_picture(picture)) is None:
        return None
    # PIL takes the channels apart several times faster than numpy does.
    channels = b"".join([picture.tobytes("raw", band) for band in picture.mode])
    return column, np.ndarray(column.row_shape, _BYTE, channels)


@as_row.register(tv_tensors.Image)
def _image_as_row(image: tv_tensors.Image) -> tuple[Column, NDArray[Any]] | None:
    found = as_row(image.as_subclass(torch.Tensor)) if type(image) is tv_tensors.Image else None
    return found and (steps.retype(found[0], tv_tensors.Image).column, found[1])


@variant_of.register(Image.Image)
def _darker_picture(picture: Image.Image) -> Image.Image:
    return picture.point(lambda value: value // 2)


@variant_of.register(tv_tensors.Image)
def _darker_image(image: tv_tensors.Image) -> tv_tensors.Image:
    return tv_tensors.Image(image // 2)


@_form_of(v1.ToTensor, v2.ToTensor)
def _to_tensor(transform: Any, column: Column) -> list[Step]:
    first = _as_tensor(transform, column, torch.Tensor)
    return (
        [first, steps.to_float(first.column, np.divide, 255)] if column.dtype == _BYTE else [first]
    )


@_form_of(v1.PILToTensor, v2.PILToTensor)
def _pil_to_tensor(transform: Any, column: Column) -> list[Step]:
    _require(transform, column.row_type is Image.Image, "is not given a PIL image")
    return [steps.retype(column, torch.Tensor)]


@_form_of(v2.ToImage)
def _to_image(transform: Any, column: Column) -> list[Step]:
    if column.row_type in _TENSORS and len(column.row_shape) == 3:
        return [steps.retype(column, tv_tensors.Image)]
    return [_as_tensor(transform, column, tv_tensors.Image)]


@_form_of(v2.ToPureTensor)
def _to_pure_tensor(transform: Any, column: Column) -> list[Step]:
    _require_images(transform, column, _TENSORS)
    return [steps.retype(column, torch.Tensor)]


@_form_of(v1.ConvertImageDtype, v2.ConvertImageDtype, v2.ToDtype)
def _to_dtype(transform: Any, column: Column) -> list[Step]:
    _require_images(transform, column, _TENSORS)
    dtype, is_v2 = transform.dtype, isinstance(transform, v2.Transform)
    if isinstance(dtype, dict):
        dtype = dtype.get(column.row_type, dtype.get("others"))
    _require(transform, isinstance(dtype, torch.dtype), "has no dtype for its input")
    scale = getattr(transform, "scale", True)
    if scale and dtype is torch.float32 and column.dtype == _BYTE and column.view_dtype is None:
        step = steps.to_float(column, *((np.multiply, 1 / 255) if is_v2 else (np.divide, 255)))
    elif is_v2:
        step = _elementwise(transform, v2.ToDtype(dtype, scale), column)
    else:
        step = _elementwise(transform, transform, column)
    return [step, steps.retype(step.column, column.row_type if is_v2 else torch.Tensor)]


@_form_of(v1.Normalize, v2.Normalize)
def _normalize(transform: Any, column: Column) -> list[Step]:
    _require_images(transform, column, _TENSORS)
    if column.dtype != FLOAT or column.view_dtype is not None:
        step = _elementwise(transform, transform, column)
    else:
        try:
            given = transform.mean, transform.std
            mean, std = (_as_numbers(each) for each in given)
        except (RuntimeError, TypeError, ValueError):
            mean = std = np.empty(0)
        shapes = {(), (1,), column.row_shape[:1]}
        is_usual = mean.shape in shapes and std.shape in shapes and bool(std.all())
        _require(transform, is_usual, "has a mean or std that is not one number for each channel")
        step = steps.normalize(column, mean, std, any(isinstance(each, _ARRAYS) for each in given))
    return [step, _result_type(transform, step.column, column)]


@_form_of(v1.Pad, v2.Pad)
def _pad(transform: Any, column: Column) -> list[Step]:
    _require_images(transform, column)
    return _padded(transform, [_result_type(transform, column, column)], _sides(transform))


@_form_of(v1.CenterCrop, v2.CenterCrop)
def _center_crop(transform: Any, column: Column) -> list[Step]:
    _require_images(transform, column)
    size, found = _size(transform), [_result_type(transform, column, column)]
    tall, wide = (max(0, a - b) for a, b in zip(size, column.row_shape[1:], strict=True))
    if tall or wide:
        sides = wide // 2, tall // 2, (wide + 1) // 2, (tall + 1) // 2
        found.append(steps.pad(found[-1].column, sides, "constant", np.zeros((), column.dtype)))
    column = found[-1].column
    top, left = (round((a - b) / 2) for a, b in zip(column.row_shape[1:], size, strict=True))
    return [*found, steps.crop(column, top, left, *size)]


@_form_of(v1.RandomCrop, v2.RandomCrop)
def _random_crop(transform: Any, column: Column) -> list[Step]:
    _require_images(transform, column)
    (height, width), is_v2 = _size(transform), isinstance(transform, v2.Transform)
    left, top, right, bottom = (0, 0, 0, 0) if transform.padding is None else _sides(transform)
    if is_v2:
        top, right = right, top  # it keeps its padding in another order
    tall = max(0, height - top - column.row_shape[1] - bottom)
    wide = max(0, width - left - column.row_shape[2] - right)
    _require(transform, transform.pad_if_needed or not (tall or wide), "is larger than its input")
    found = [_result_type(transform, column, column)]
    if is_v2:
        found = _padded(transform, found, (left + wide, top + tall, right + wide, bottom + tall))
    else:  # in turns, which shows in a reflection
        for sides in ((left, top, right, bottom), (wide, 0, wide, 0), (0, tall, 0, tall)):
            found = _padded(transform, found, sides)
    column = found[-1].column
    draws = column.row_shape[1] > height, column.row_shape[2] > width
    if not any(draws):
        return found
    return [*found, steps.random_crop(column, height, width, draws if is_v2 else (True, True))]


@_form_of(v1.RandomHorizontalFlip, v2.RandomHorizontalFlip)
@_form_of(v1.RandomVerticalFlip, v2.RandomVerticalFlip)
def _random_flip(transform: Any, column: Column) -> list[Step]:
    _require_images(transform, column)
    _require(transform, type(transform.p) in (int, float), "has a p that is no plain number")
    typed = _result_type(transform, column, column)
    axis = -1 if "Horizontal" in type(transform).__name__ else -2
    return [typed, steps.random_flip(typed.column, axis, transform.p)]


def _as_tensor(transform: Any, column: Column, row_type: type) -> Step:
    if column.row_type is Image.Image:
        return steps.retype(column, row_type)
    is_array = issubclass(column.row_type, np.ndarray) and len(column.row_shape) in (2, 3)
    _require(transform, is_array, "is not given a PIL image or an array")
    return steps.channels_first(column, row_type)


def _as_numbers(given: Any) -> NDArray[Any]:
    """A mean or std. An array or a tensor is not copied, so that a change in place shows."""
    is_array = isinstance(given, _ARRAYS)
    return torch.as_tensor(given, dtype=None if is_array else torch.float32).numpy()


def _elementwise(transform: Any, function: Any, column: Column) -> Step:
    """For the rarer dtypes: torchvision's own code, on the whole batch."""
    return opaque_step(function, column, name_of(transform))


def _result_type(transform: Any, result: Column, given: Column) -> Step:
    """A step that gives the result the type of the input. v1 makes no promise for an `Image`."""
    is_mixed = given.row_type is tv_tensors.Image and not isinstance(transform, v2.Transform)
    return steps.retype(result, torch.Tensor if is_mixed else given.row_type)


def _padded(transform: Any, found: list[Step], sides: tuple[int, int, int, int]) -> list[Step]:
    if not any(sides):
        return found
    column, mode = found[-1].column, transform.padding_mode
    channels, height, width = column.row_shape
    fits = max(sides[0::2]) < width and max(sides[1::2]) < height
    _require(transform, mode in ("constant", "edge") or fits, "pads by more than it can reflect")
    fill = fill_of(transform, column.row_type)
    values = fill if isinstance(fill, list | tuple) else [0 if fill is None else fill]
    is_usual = len(values) in (1, channels) and all(isinstance(each, Real) for each in values)
    if is_usual and column.dtype.kind != "f":
        is_usual = column.view_dtype is None and all(each in range(256) for each in values)
    _require(transform, is_usual, "has an unusual fill")
    return [
        *found,
        steps.pad(column, sides, mode, np.array(values, column.dtype).reshape(-1, 1, 1)),
    ]


def _sides(transform: Any) -> tuple[int, int, int, int]:
    """Its padding at the left, top, right and bottom."""
    padding = _integers(transform, transform.padding, (1, 2, 4))
    left, top, right, bottom = padding * (4 // len(padding))
    return left, top, right, bottom


def _size(transform: Any) -> tuple[int, int]:
    size = _integers(transform, transform.size, (1, 2))
    _require(transform, all(size), "has a size of 0")
    return size[0], size[-1]


def _integers(transform: Any, given: Any, counts: tuple[int, ...]) -> list[int]:
    values = list(given) if isinstance(given, list | tuple) else [given]
    is_usual = len(values) in counts and all(is_integer(each) and each >= 0 for each in values)
    _require(transform, is_usual, "has a size or padding that is negative or not whole")
    return list(map(int, values))


def _require_images(transform: Any, column: Column, types: tuple[type, ...] = _IMAGES) -> None:
    is_image = column.row_type in types and len(column.row_shape) == 3
    _require(transform, is_image, "is not given an image of a kind that it can batch")


def _require(transform: Any, condition: bool, otherwise: str) -> None:
    if not condition:
        raise NotATable(f"{name_of(transform)} {otherwise}")
