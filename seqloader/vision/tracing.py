"""What traced code may call in torchvision, beside the transforms that it holds."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from seqloader.reading.tracing.arrays import constant, example_of, settled
from seqloader.reading.tracing.containers import opened
from seqloader.reading.tracing.functions import Arguments, Options, call, call_unknown
from seqloader.reading.tracing.pictures import from_array
from seqloader.reading.tracing.stand_ins import exposed, value_of
from seqloader.reading.tracing.transforms import call_transform
from seqloader.reading.tracing.values import Held, Trace, operation, stop
from seqloader.vision.torchvision_internals import FROM_ARRAY
from seqloader.vision.transforms import KNOWN, patch_of


def _made(cls: type, trace: Trace, /, *arguments: object, **options: object) -> Any:
    """A transform that `__getitem__` makes for itself. Its constructor only checks and stores."""
    given, named = settled(arguments), {name: settled(each) for name, each in options.items()}
    constant(*given, *named.values())
    return trace.hold(cls(*given, **named))


def _composed(cls: type, trace: Trace, transforms: object) -> Any:
    parts = [value_of(each) for each in opened(transforms)]
    if not all(isinstance(each, Held) for each in parts):
        stop("composes a function that it has just made")
    return trace.hold(cls([each.example for each in parts]))


def _function(cls: type, trace: Trace, image: object, /, *others: object, **options: object) -> Any:
    """A function that does what a transform of that class does."""
    return call(trace, _made(cls, trace, *others, **options), image)


@operation(v1.functional.to_pil_image)
def _to_picture(trace: Trace, image: object, mode: str | None = None) -> Any:
    pixels = exposed(image)
    if is_tensor := isinstance(example_of(image), torch.Tensor):
        pixels = pixels.numpy()
    if pixels.ndim == 3:
        pixels = pixels.transpose(1, 2, 0) if is_tensor else pixels
        pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    if pixels.dtype.kind == "f" and mode != "F":
        pixels = (pixels * 255).astype(np.dtype(np.uint8))
    return from_array(trace, value_of(pixels), mode)


@call_unknown.register(v2.ToPILImage)
def _call_to_picture(transform: Any, trace: Trace, arguments: Arguments, options: Options) -> Any:
    is_usual = type(transform) is v2.ToPILImage and len(arguments) == 1 and not options
    if not is_usual or trace.for_each_epoch.watch_call(partial(patch_of, transform)):
        return call_transform(transform, trace, arguments, options)
    return _to_picture(trace, arguments[0], trace.rely_on(getattr, transform, "mode"))


for _cls in (v1.Compose, v2.Compose):
    operation(_cls)(partial(_composed, _cls))
for _cls in KNOWN - {v2.ToTensor} | {v1.ToPILImage}:  # v2's ToTensor warns when it is made
    operation(_cls)(partial(_made, _cls))
for _each, _cls in (
    (v1.functional.to_tensor, v1.ToTensor),
    (v1.functional.pil_to_tensor, v1.PILToTensor),
    (v1.functional.normalize, v1.Normalize),
    (v1.functional.center_crop, v1.CenterCrop),
    (v2.functional.to_image, v2.ToImage),
    (v2.functional.to_dtype, v2.ToDtype),
    (v2.functional.normalize, v2.Normalize),
):
    operation(_each)(partial(_function, _cls))
if FROM_ARRAY is not None:
    operation(FROM_ARRAY)(from_array)
