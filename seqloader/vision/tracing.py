"""What traced code may call in torchvision, beside the transforms that it holds."""

from functools import partial
from typing import Any

from torchvision import transforms as v1
from torchvision.transforms import v2

from seqloader.reading.tracing.arrays import constant, settled
from seqloader.reading.tracing.containers import opened
from seqloader.reading.tracing.functions import call
from seqloader.reading.tracing.pictures import from_array
from seqloader.reading.tracing.stand_ins import value_of
from seqloader.reading.tracing.values import Held, Trace, operation, stop
from seqloader.vision.torchvision_internals import FROM_ARRAY
from seqloader.vision.transforms import KNOWN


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


for _cls in (v1.Compose, v2.Compose):
    operation(_cls)(partial(_composed, _cls))
for _cls in KNOWN - {v2.ToTensor}:  # which warns when it is made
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
