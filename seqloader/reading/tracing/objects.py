"""Attributes and Python's built-in functions, in traced code.

An attribute or a special method is found as Python would find it, but by reading dictionaries, so
none of the user's code runs. Each entry that was read is checked again for every batch.
"""

import collections
import enum
import operator
import types
import typing
from collections.abc import Iterator, Sequence
from functools import partial, singledispatch
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch

from seqloader.reading.tracing.containers import by_row, on_text, opened
from seqloader.reading.tracing.functions import call, full_name, natively
from seqloader.reading.tracing.stand_ins import exposed, held, value_of
from seqloader.reading.tracing.values import (
    MAX_LENGTH,
    MISSING,
    Held,
    Items,
    Method,
    PerRow,
    Trace,
    Value,
    operation,
    operation_for,
    seen_as,
    stop,
)

_IMMUTABLE_TYPE = 1 << 8
# The classes whose `__getattribute__` is known to do no more than `object`'s.
_ORDINARY = (object, dict, list, tuple, set, frozenset, range, str, int, types.SimpleNamespace)
_FIELDS = (MemberDescriptorType, type(collections.namedtuple("Pair", "field").field))  # type: ignore[attr-defined]
_METHODS = (FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


class _Super(Value):
    """What `super()` gives: an object, and the classes that are left to look in."""

    def __init__(self, receiver: Value, classes: Sequence[type]) -> None:
        super().__init__(receiver.trace, super)
        self.receiver = receiver
        self.classes = classes


def in_classes(trace: Trace, classes: Sequence[type], name: str) -> Any:
    """The entry of the first class that has one, or `MISSING`."""
    for cls in classes:
        found = vars(cls).get(name, MISSING)
        if cls is torch.Tensor:  # which is asked often, and seldom patched
            trace.for_each_epoch.watch_call(partial(vars(cls).get, name))
        elif not cls.__flags__ & _IMMUTABLE_TYPE:
            trace.rely_on_entry(cls, name)
        if found is not MISSING:
            return found
    return MISSING


def special(value: Value, name: str) -> Method | None:
    """The method that Python would call for an operator or a built-in function."""
    found = in_classes(value.trace, _class_of(value).__mro__, name)
    if found is MISSING or found is None:
        return None
    if type(found) not in _METHODS and operation_for(found) is None:
        stop(f"needs the {name} of {type(value.example).__name__}")
    return Method(value.trace.hold(found), value)


def _class_of(value: Value) -> type:
    cls = type(value.example)
    if isinstance(value, Held) and not cls.__flags__ & _IMMUTABLE_TYPE and cls is not torch.Tensor:
        value.trace.rely_on(type, value.example)
    return cls


@operation(getattr)
def _getattr(trace: Trace, owner: Any, name: str, default: object = MISSING) -> Any:
    try:
        if not isinstance(owner, Value):
            return value_of(getattr(owner, name))
        if isinstance(owner, _Super):
            return _bound(in_classes(trace, owner.classes, name), owner.receiver, name)
        if isinstance(owner, Method):
            stop("looks inside a method")
        if name == "__class__":
            return trace.hold(_class_of(owner))
        return attribute_of(owner.example, owner, name)
    except AttributeError:
        if default is MISSING:
            raise
        return default


@singledispatch
def attribute_of(example: object, value: Value, name: str) -> Any:
    """An attribute of a value whose example is of this type. It may raise `AttributeError`."""
    trace, classes = value.trace, type(example).__mro__
    entry = next((vars(cls)[name] for cls in classes if name in vars(cls)), MISSING)
    if operation_for(entry) is None and not isinstance(example, np.generic | np.ndarray):
        finder = next(cls for cls in classes if "__getattribute__" in vars(cls))
        if finder not in _ORDINARY:
            stop(f"reads {name} from {type(example).__name__}, which has its own __getattribute__")
        has_own = bool(type(example).__dictoffset__) and not hasattr(type(entry), "__set__")
        if type(entry) in _FIELDS or (has_own and name in vars(example)):
            return _stored(value, name)
        if has_own and isinstance(value, Held):
            trace.rely_on(vars, example)
            trace.rely_on_entry(example, name)
        elif has_own and isinstance(value, Items) and not isinstance(example, torch.Tensor):
            stop(f"reads {name}, which the items of a list may or may not have of their own")
    entry = in_classes(trace, _class_of(value).__mro__, name)
    if entry is MISSING and (fallback := special(value, "__getattr__")):
        return call(trace, fallback, name)
    return _bound(entry, value, name)


def _stored(value: Value, name: str) -> Any:
    if isinstance(value, Held):
        return held(value.trace, value.trace.rely_on(object.__getattribute__, value.example, name))
    if not isinstance(value, Items):
        stop(f"reads {name} from {type(value.example).__name__}")
    return by_row(value.trace, object.__getattribute__, value, name)


def _bound(entry: Any, value: Value, name: str) -> Any:
    """What an entry of its class gives as an attribute of `value`."""
    trace = value.trace
    if entry is MISSING:
        raise AttributeError(f"{type(value.example).__name__} has no attribute {name!r}")
    if type(entry) in _METHODS:
        return Method(trace.hold(entry), value)
    if (handler := operation_for(entry)) is not None and hasattr(type(entry), "__get__"):
        return Method(trace.hold(entry), value) if callable(entry) else handler(trace, value)
    if type(entry) is property:
        return call(trace, trace.hold(entry.fget), value)
    if name == "__dict__" and isinstance(value, Held):
        return trace.hold(trace.rely_on(vars, value.example))
    return _unbound(trace, entry, type(value.example), name)


def _unbound(trace: Trace, entry: Any, cls: type, name: str) -> Any:
    if type(entry) is staticmethod:
        return trace.hold(entry.__func__)
    if type(entry) is classmethod:
        return Method(trace.hold(entry.__func__), trace.hold(cls))
    if hasattr(type(entry), "__get__") and type(entry) not in _METHODS:
        stop(f"reads {cls.__name__}.{name}")
    return trace.hold(entry)


@attribute_of.register(type)
def _attribute_of_class(cls: type, value: Value, name: str) -> Any:
    if not isinstance(value, Held):
        stop("reads from a class that differs from sample to sample")
    if name in ("__name__", "__qualname__"):
        return value.trace.rely_on(getattr, cls, name, equal=True)
    if isinstance(cls, enum.EnumType) and name in cls.__members__:
        return value.trace.hold(cls.__members__[name])
    if (entry := in_classes(value.trace, cls.__mro__, name)) is MISSING:
        stop(f"reads {cls.__name__}.{name}")
    return _unbound(value.trace, entry, cls, name)


@attribute_of.register(ModuleType)
def _attribute_of_module(module: ModuleType, value: Value, name: str) -> Any:
    found = value.trace.rely_on(dict.get, vars(module), name, MISSING)
    if found is MISSING or not isinstance(value, Held):
        stop(f"reads {module.__name__}.{name}")
    return value.trace.hold(found)


@attribute_of.register(enum.Enum)
def _attribute_of_member(member: enum.Enum, value: Value, name: str) -> Any:
    return attribute_of.dispatch(object)(member, value, _ENUM_FIELDS.get(name, name))


_ENUM_FIELDS = {"name": "_name_", "value": "_value_"}


@operation(super)
def _super(trace: Trace, cls: Held, receiver: Value) -> _Super:
    classes = _class_of(receiver).__mro__
    return _Super(receiver, classes[classes.index(cls.example) + 1 :])


@operation(hasattr)
def _hasattr(trace: Trace, owner: object, name: str) -> bool:
    return _getattr(trace, owner, name, _hasattr) is not _hasattr


@operation(type)
def _type(trace: Trace, value: object) -> Any:
    if isinstance(value, Method | _Super):
        stop("looks inside a method")
    return trace.hold(_class_of(value) if isinstance(value, Value) else type(value))


@operation(isinstance)
def _isinstance(trace: Trace, value: object, classes: object) -> bool:
    if isinstance(value, Value) and "__class__" in vars(type(value.example)):
        stop(f"asks what a {type(value.example).__name__} is, which may pose as something else")
    return _issubclass(trace, _type(trace, value), classes)


@operation(issubclass)
def _issubclass(trace: Trace, cls: Held, classes: Any) -> bool:
    if type(classes := opened(value_of(classes))) is tuple:
        return any(_issubclass(trace, cls, each) for each in classes)
    wanted = classes.example
    for each in typing.get_args(wanted) if isinstance(wanted, types.UnionType) else [wanted]:
        check = type(each).__instancecheck__
        is_usual = getattr(check, "__module__", None) in ("abc", "typing")
        if not (is_usual or check is vars(type)["__instancecheck__"]):
            stop(f"asks {full_name(each)} about a value")
    return issubclass(cls.example, wanted)


@operation(torch.is_tensor)
def _is_tensor(trace: Trace, value: object) -> bool:
    return _isinstance(trace, value, trace.hold(torch.Tensor))


@operation(callable)
def _callable(trace: Trace, value: object) -> bool:
    return callable(seen_as(value))


@operation(bool)
def truth(trace: Trace, value: object = False) -> Any:
    if not isinstance(value, Value):
        return bool(value)
    if method := special(value, "__bool__"):
        return call(trace, method)
    return truth(trace, call(trace, method)) if (method := special(value, "__len__")) else True


@operation(hash)
def _hash(trace: Trace, value: object) -> int:
    if isinstance(value, PerRow):
        stop("uses a sample's value as a key, in a dict or a set that it has made")
    if not (isinstance(value, Held) and isinstance(value.example, type | enum.Enum)):
        stop("hashes an object")
    return hash(value.example)


def _by_method(function: Any, name: str, trace: Trace, value: object, *others: object) -> Any:
    if not isinstance(value, Value):
        return natively(function, trace, value, *others)
    if function in (int, float) and isinstance(value.example, str):
        return on_text(function, trace, value, *others)
    if (method := special(value, name)) is None:
        stop(f"applies {function.__name__} to {type(value.example).__name__}")
    return call(trace, method, *others)


get_item = partial(_by_method, operator.getitem, "__getitem__")
_function: Any
for _function in (len, iter, int, float, operator.index, operator.contains, operator.setitem):
    operation(_function)(partial(_by_method, _function, f"__{_function.__name__}__"))


@operation(reversed)
def _reversed(trace: Trace, value: object) -> Iterator[object]:
    items: list[object] = list(exposed(value))
    return reversed(items)


@operation(range)
def _range(trace: Trace, *bounds: object) -> Any:
    if len(found := natively(range, trace, *bounds)) > MAX_LENGTH:
        stop(f"loops more than {MAX_LENGTH} times")
    return found


@operation(typing.cast)
def _cast(trace: Trace, cls: object, value: object) -> object:
    return value


for _function in (
    *(abs, all, any, dict, enumerate, filter, map, max, min, next, set, slice, sorted, sum, zip),
    *(collections.OrderedDict, collections.defaultdict),
):
    operation(_function)(partial(natively, _function))
