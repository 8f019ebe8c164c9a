"""Making the transforms that a dataset holds quicker while a batch is read, and no longer.

A `__getitem__` may do anything, and may keep its transforms anywhere, so it cannot be given a copy
that has others. Instead, for the length of one batch, each such transform is an instance of a
subclass of its class, whose `__call__` gives the same result sooner. It stays the same object with
the same attributes, wherever it is held. No class and no function of any library is changed.
"""

import sys
from collections.abc import Callable, Sequence
from functools import singledispatch
from types import FunctionType
from typing import Any, NamedTuple

from seqloader.base.dispatch import import_plugin
from seqloader.reading.reachable import classes_compared, nearest

KERNELS = "image kernels"  # the row of `explain()`
_OWN_CLASS = "_seqloader_own_class"
_LIBRARIES = ("torchvision.transforms.", "timm.data.", "seqloader.vision")
_MAX_OBJECTS = 400  # the nearest to the dataset, which takes about a millisecond


class Loan:
    """Some objects, and the class that each has inside a `with` block."""

    def __init__(self, pairs: Sequence[tuple[object, type]]) -> None:
        self._pairs = [(each, own_class(each), lent) for each, lent in pairs]

    def __enter__(self) -> None:
        for each, own, lent in self._pairs:
            if type(each) is own:
                object.__setattr__(each, "__class__", lent)

    def __exit__(self, *exception: object) -> None:
        # Another thread may still be reading. It then gets the same results, only later.
        for each, own, lent in self._pairs:
            if type(each) is lent:
                object.__setattr__(each, "__class__", own)


def lent_class(cls: type, call: Callable[..., Any]) -> type:
    """A subclass of the same name, with another `__call__`. Its copies are of `cls` itself."""

    def reduce(instance: object, protocol: int) -> tuple[object, ...]:
        return object.__new__, (cls,), instance.__getstate__()

    members = {
        "__call__": call,
        "__reduce_ex__": reduce,
        "__module__": cls.__module__,
        _OWN_CLASS: cls,
    }
    return type(cls.__name__, (cls,), members)


def own_class(value: object) -> type:
    """Its class, whether or not it has been lent another."""
    cls: type = vars(type(value)).get(_OWN_CLASS, type(value))
    return cls


def call_as_its_own(function: Any, /, *arguments: object, **options: object) -> Any:
    if (own := vars(type(function)).get(_OWN_CLASS)) is None:
        return function(*arguments, **options)
    return own.__call__(function, *arguments, **options)


class Holdings(NamedTuple):
    """The image transforms that some objects hold."""

    transforms: list[Any]
    obstacle: str | None  # to lending them another class

    @classmethod
    def of(cls, **roots: object) -> "Holdings":
        is_possible = "torchvision.transforms" in sys.modules
        found = nearest(_MAX_OBJECTS, **roots) if is_possible else []
        transforms = [
            each
            for each in filter(callable, found)
            if str(type(each).__module__).startswith(_LIBRARIES)
        ]
        for each in transforms:
            import_plugin(type(each))
        names = {type(each).__name__ for each in transforms}
        for code in found if names else ():
            if type(code) is FunctionType and names & classes_compared(code):
                return cls(transforms, f"{code.__qualname__} may ask for a transform's exact class")
        return cls(transforms, None)


@singledispatch
def loan_for(held: object, found: Any) -> Loan | None:
    """What makes some `Holdings` quicker, for a `Recognition`. `vision/` registers that."""
    return None


@singledispatch
def prepare(held: object) -> None:
    """Load what `loan_for` will need, and start any compiling. `vision/` registers that too."""
