"""Calls in traced code: a known function has its operation, and a Python function is followed.

To follow a function is to call a copy of it whose globals, builtins, closure and defaults are
stand-ins. That needs no source text, and leaves the function itself alone.
"""

import operator
import sys
from functools import partial, singledispatch
from types import CellType, FunctionType, MethodType
from typing import Any

from seqloader.base.dispatch import TRACING_PLUGINS, import_plugin, import_plugin_for
from seqloader.base.messages import name_of
from seqloader.reading.reachable import LIBRARIES
from seqloader.reading.tables import NotATable
from seqloader.reading.tracing.bytecode import (
    IdentityTest,
    blind_spot,
    identity_tests,
    line_of_store,
)
from seqloader.reading.tracing.stand_ins import exposed, held, perform, value_of
from seqloader.reading.tracing.values import (
    MISSING,
    Held,
    Method,
    PerRow,
    Trace,
    Value,
    operation,
    operation_for,
    stop,
)

Arguments = tuple[object, ...]
Options = dict[str, object]


class StoppedAt(NotATable):
    """A stop at a line that was not running then, and so is in no traceback."""

    def __init__(self, function: FunctionType, line: int | None, what: str) -> None:
        super().__init__(f"it {what}")
        self.function = function
        self.line = line or function.__code__.co_firstlineno


class GuardedGlobals(dict[str, object]):
    """The globals of one call of a followed function. It stays empty, so it sees each lookup."""

    def __init__(self, trace: Trace, function: FunctionType, first: Arguments) -> None:
        super().__init__(__builtins__={"__import__": exposed(trace.hold(__import__))})
        self.function = function
        self._trace = trace
        self.first = first  # its first argument, if it has one

    def __missing__(self, name: str) -> object:
        self._trace.count_steps()
        if (found := self.lookup(name)) is MISSING:
            stop(f"uses {name}, which is not defined")
        return self._super if found is super else exposed(self._trace.hold(found))

    def lookup(self, name: str) -> object:
        for names in _NAMESPACES(self.function):
            if (found := self._trace.rely_on(dict.get, names, name, MISSING)) is not MISSING:
                break
        return found

    def _super(self, *arguments: object) -> object:
        if not arguments:
            cell = self.function.__code__.co_freevars.index("__class__")
            cls = (self.function.__closure__ or ())[cell].cell_contents
            arguments = self._trace.hold(cls), *self.first
        return exposed(perform(self._trace, super, *map(value_of, arguments)))


@operation(operator.call)
def call(trace: Trace, callee: Any, /, *arguments: object, **options: object) -> Any:
    """What traced code gets from a call."""
    if isinstance(callee, Method):
        return call(trace, callee.function, callee.receiver, *arguments, **options)
    if not isinstance(callee, Value):  # it was made by the traced code, and has the same globals
        return natively(callee, trace, *arguments, **options)
    if not isinstance(callee, Held):
        stop("calls an object that differs from sample to sample")
    function = callee.example
    if type(function) is FunctionType:
        import_plugin_for(str(function.__module__), TRACING_PLUGINS)
    elif type(function) is type:
        import_plugin(function)
    if (handler := operation_for(function)) is not None:
        return handler(trace, *arguments, **options)
    return call_unknown(function, trace, arguments, options)


def natively(function: Any, trace: Trace, /, *arguments: object, **options: object) -> Any:
    """Call something that can reach its arguments only through their stand-ins."""
    named = {name: exposed(each) for name, each in options.items()}
    return value_of(function(*map(exposed, arguments), **named))


@singledispatch
def call_unknown(function: Any, trace: Trace, arguments: Arguments, options: Options) -> Any:
    """Call something that has no operation of its own, in the way that suits its type.

    `transforms` registers the way for any object, since that may be a transform.
    """


def call_object(function: object, trace: Trace, arguments: Arguments, options: Options) -> Any:
    """Follow an object's `__call__`."""
    if type(getattr(type(function), "__call__", None)) is not FunctionType:  # noqa: B004
        stop(f"calls {full_name(function)}")
    method = perform(trace, getattr, trace.hold(type(function)), "__call__")
    return call(trace, method, trace.hold(function), *arguments, **options)


@call_unknown.register(MethodType)
def _call_method(method: MethodType, trace: Trace, arguments: Arguments, options: Options) -> Any:
    function, receiver = trace.hold(method.__func__), trace.hold(method.__self__)
    return call(trace, function, receiver, *arguments, **options)


@call_unknown.register(partial)
def _call_partial(bound: Any, trace: Trace, arguments: Arguments, options: Options) -> Any:
    if type(bound) is not partial:
        stop(f"calls {full_name(bound)}")
    named = natively(dict, trace, trace.hold(bound.keywords))
    options = {name: value_of(each) for name, each in named.items()} | options
    return call(trace, trace.hold(bound.func), *map(trace.hold, bound.args), *arguments, **options)


@call_unknown.register(type)
def _call_class(cls: type, trace: Trace, arguments: Arguments, options: Options) -> Any:
    is_namedtuple = str(getattr(cls.__new__, "__module__", "")).startswith("namedtuple_")
    if not (is_namedtuple and type(cls) is type and cls.__init__ is object.__init__):  # type: ignore[misc]
        stop(f"calls {full_name(cls)}")
    return trace.hold(natively(cls, trace, *arguments, **options))  # its methods are the user's


@call_unknown.register(FunctionType)
def _follow(function: FunctionType, trace: Trace, arguments: Arguments, options: Options) -> Any:
    code, defaults = trace.rely_on(_DEFINITION, function, equal=True)[0], function.__defaults__
    if trace.first_function is None and is_own(function):
        trace.first_function = function
    if spot := blind_spot(code):
        raise StoppedAt(function, *spot)
    names, cells = GuardedGlobals(trace, function, arguments[:1]), function.__closure__ or ()
    contents = [exposed(held(trace, trace.rely_on(_CONTENTS, cell))) for cell in cells]
    copy = FunctionType(code, names, None, None, tuple(map(CellType, contents)))
    if defaults:
        copy.__defaults__ = tuple(exposed(trace.hold(each)) for each in defaults)
    if function.__kwdefaults__:
        copy.__kwdefaults__ = natively(dict, trace, trace.hold(function.__kwdefaults__))
    trace.at_end.append(partial(_check_unseen, trace, copy, names, contents))
    return natively(copy, trace, *arguments, **options)


_DEFINITION = operator.attrgetter("__code__", "__defaults__")
_NAMESPACES = operator.attrgetter("__globals__", "__builtins__")
_CONTENTS = operator.attrgetter("cell_contents")


def _check_unseen(
    trace: Trace, copy: FunctionType, names: GuardedGlobals, contents: list[object]
) -> None:
    """Stop at what a call has done without a stand-in's help. Its writes went to our copies."""
    function, code = names.function, copy.__code__
    for name in names.keys() - {"__builtins__"}:
        raise StoppedAt(function, line_of_store(code, name), f"assigns to the global {name}")
    for name, cell, before in zip(code.co_freevars, copy.__closure__ or (), contents, strict=True):
        if cell.cell_contents is not before:
            raise StoppedAt(function, line_of_store(code, name), f"assigns to the nonlocal {name}")
    for test in identity_tests(code):
        # No value of a sample's can be an object of another type, whatever its stand-in is.
        other, sampled = (
            _right_side(test, names),
            (v for v in trace.values if isinstance(v, PerRow)),
        )
        if other is MISSING or any(type(each.example) is type(other) for each in sampled):
            raise StoppedAt(function, test.line, "uses `is` where a sample's value could decide")


def _right_side(test: IdentityTest, names: GuardedGlobals) -> object:
    if not test.names:
        return test.constant[0] if test.constant else MISSING
    found = names.lookup(test.names[0])
    for name in test.names[1:]:
        is_namespace = isinstance(found, type | type(sys))
        found = vars(found).get(name, MISSING) if is_namespace else MISSING
    return found


@operation(__import__)
def _import(trace: Trace, name: str, *where: object) -> Any:
    """An `import` inside a function, of a module that is loaded already."""
    _, _, wanted, level = where
    if level or trace.rely_on(dict.get, sys.modules, name) is None:
        stop(f"imports {name}")
    return trace.hold(sys.modules[name if wanted else name.partition(".")[0]])


def is_own(function: FunctionType) -> bool:
    """Whether its lines mean something to the user, as a dataset's do and a library's do not."""
    is_datasets = str(function.__module__).startswith("torchvision.datasets.")
    return is_datasets or not function.__code__.co_filename.startswith(LIBRARIES)


def full_name(function: object) -> str:
    """A callable's name as its user knows it: with its class, or else with its module."""
    name = str(getattr(function, "__qualname__", type(function).__name__))
    name = name.rpartition("<locals>.")[2].removesuffix(".forward").removesuffix(".__call__")
    module = getattr(function, "__module__", None) if hasattr(function, "__name__") else None
    name = name.removeprefix("_VariableFunctionsClass.").replace("TensorBase.", "Tensor.")
    is_clear = "." in name or name != name_of(function) or module in (None, "builtins", "__main__")
    return name if is_clear else f"{module}.{name}"
