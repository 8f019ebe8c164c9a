"""The stand-in, which is all that traced code ever holds of a `Value`.

Whatever the code does to one becomes a call of an ordinary function, such as `operator.getitem` for
`a[b]`, and that is looked up in the list of operations.
"""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from seqloader.reading.tracing.values import Trace, Value, operation_for, stop

BINARY = [*"add sub mul truediv floordiv mod pow matmul lshift rshift xor".split(), "and_", "or_"]  # noqa: SIM905
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


class StandIn:
    """Hands each use of itself to the tracer. Python's own error ends any that is not here."""

    __slots__ = ("value",)
    __array_ufunc__ = None  # so that numpy's scalars leave their arithmetic to us

    def __getattribute__(self, name: str) -> Any:
        return _perform(getattr, self, name)

    def __call__(self, /, *arguments: object, **options: object) -> Any:
        return _perform(operator.call, self, *arguments, **options)

    def __len__(self) -> Any:
        length = value_of(_perform(len, self))
        return length.trace.assume(length) if isinstance(length, Value) else length

    def __setattr__(self, name: str, value: object) -> NoReturn:
        stop(f"assigns to the attribute {name!r}")

    def __delattr__(self, name: str) -> NoReturn:
        stop(f"deletes the attribute {name!r}")

    def __delitem__(self, key: object) -> NoReturn:
        stop("deletes an item")

    def __repr__(self) -> NoReturn:
        stop("puts a value into text")

    def __format__(self, spec: str) -> NoReturn:
        stop("puts a value into text")


_VALUE: Any = vars(StandIn)["value"]  # the way to the slot that goes round `__getattribute__`


def exposed(value: object) -> Any:
    """What traced code is given for something of the tracer's."""
    if not issubclass(type(value), Value):
        return value
    assert isinstance(value, Value)
    if value.stand_in is None:
        rebind(StandIn(), value)
    return value.stand_in


def value_of(found: object) -> Any:
    """What the tracer works with for something that traced code holds."""
    if type(found) is not StandIn:
        return found
    value: Value = _VALUE.__get__(found)
    if value.is_stale:
        stop("uses an array after changing another view of it")
    return value


def held(trace: Trace, found: object) -> Any:
    """`Trace.hold` of what lies in a held object, which the traced code may have made itself."""
    return value_of(found) if type(found) is StandIn else trace.hold(found)


def rebind(stand_in: object, value: Value) -> None:
    value.stand_in = stand_in
    _VALUE.__set__(stand_in, value)


def perform(trace: Trace, function: object, /, *arguments: object, **options: object) -> Any:
    """What the tracer does for one of Python's own functions, on its own kind of arguments."""
    if (handler := operation_for(function)) is None:
        stop(f"applies {getattr(function, '__name__', '')} to a value")
    return handler(trace, *arguments, **options)


def _perform(function: object, /, *arguments: object, **options: object) -> Any:
    values = list(map(value_of, arguments))
    trace = next(each for each in values if isinstance(each, Value)).trace
    trace.count_steps()
    named = {name: value_of(each) for name, each in options.items()}
    return exposed(perform(trace, function, *values, **named))


def _forward(function: object) -> Callable[..., Any]:
    return lambda *arguments: _perform(function, *arguments)


def _reflected(function: object) -> Callable[..., Any]:
    return lambda right, left: _perform(function, left, right)


def _concrete(function: object) -> Callable[..., Any]:
    """A method from which Python takes only a real result."""

    def method(*arguments: object) -> Any:
        result = value_of(_perform(function, *arguments))
        if not isinstance(result, Value):
            return result
        if type(result.example) is not bool:
            stop("needs a value of the sample's as a plain Python object")
        return result.trace.assume(result)

    return method


for _name in BINARY:
    _stem = _name.rstrip("_")
    setattr(StandIn, f"__{_stem}__", _forward(getattr(operator, _name)))
    setattr(StandIn, f"__r{_stem}__", _reflected(getattr(operator, _name)))
    setattr(StandIn, f"__i{_stem}__", _forward(getattr(operator, f"i{_stem}")))
for _name in (*COMPARISONS, "getitem", "setitem", "neg", "pos", "abs", "invert"):
    setattr(StandIn, f"__{_name}__", _forward(getattr(operator, _name)))
_function: Any
for _function in (iter, reversed, divmod, round):
    setattr(StandIn, f"__{_function.__name__}__", _forward(_function))
for _function in (bool, int, float, hash, operator.index, operator.contains):
    setattr(StandIn, f"__{_function.__name__}__", _concrete(_function))
