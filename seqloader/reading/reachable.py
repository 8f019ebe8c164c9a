"""Finding the objects that a dataset or a function holds.

`instances_in` is the search. It finds every object of a class, wherever it is held, and is what a
loader with a seed finds generators with. `reachable` decides nothing about what is found. It lists
the nearest objects with a path to each, for a message to name one, and for generators to be
numbered in an order that users' seeds depend on.
"""

import dis
import io
import os
import site
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, compress, islice, repeat
from operator import attrgetter
from pathlib import Path, PurePath
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch

from seqloader.base.generators import is_generator, is_generator_class
from seqloader.base.stdlib import attributes_of
from seqloader.batches.containers import children
from seqloader.reading.composites import (
    Node,
    Wrapper,
    label_of,
    sources_of,
)

PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
# Where the files of code that is not the user's begin.
LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    *(path for path in sys.path if os.path.basename(path) == "site-packages"),  # as in an overlay
    PACKAGE,
    "<frozen",
)
_LEAVES = (type, ModuleType, str, bytes, int, float, type(None), torch.Tensor, np.ndarray)
# Where `reachable` stops. Generators are numbered in its order, so users' seeds depend on these.
_MAX_OBJECTS = 20_000
_MAX_ITEMS = 100
_DATA = (str, bytes, int, float, type(None), np.generic, torch.Tensor, PurePath, ModuleType)
_COLLECTIONS = (list, tuple, dict, set, frozenset, deque)
# What these hold is in neither a `__dict__` nor `__slots__`.
_MEMBERS: dict[type, tuple[str, ...]] = {
    partial: ("func", "args", "keywords"),
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    FunctionType: ("__defaults__", "__kwdefaults__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
_GLANCE = 32  # values for each record, on average
_PIECE = 8192  # values that are gone over together, while they are in the processor's cache
_flat = chain.from_iterable


def instances_in(roots: Iterable[object], is_wanted: Callable[[type], bool]) -> list[Any]:
    """All that the roots are or hold whose class is wanted, each once.

    It goes down a level at a time, and takes all the objects of one class together. So it makes no
    Python call for each item of a list, and costs two passes in C over plain records.
    """
    found: list[object] = []
    seen: dict[int, object] = {}  # which keeps their ids from being used again
    level, met = list(roots), set[type]()
    while level:
        groups = _by_class(level)
        level = [cls for cls in groups if cls not in met]
        met.update(groups)
        for cls, alike in groups.items():
            with suppress(Exception):  # a proxy may raise anything when it is looked at
                new = dict(zip(map(id, alike), alike, strict=True))
                deque(map(new.pop, new.keys() & seen.keys()), 0)
                seen |= new
                alike = list(new.values())
                found += alike if is_wanted(cls) else ()
                values = _contents(cls, alike)
                while piece := list(islice(values, _PIECE)):
                    level += _worth_a_look(piece, is_wanted)
    return found


def reachable(**roots: Any) -> Iterator[tuple[str, Any]]:
    """What the roots hold outside their long containers, nearest first, with a path to each.

    It is for naming and ordering things. To be sure of finding one, use `instances_in`.
    """
    return _nearest_first(roots, lambda path, value: _held_by(path, value, _worth_visiting))


def nearest(count: int, **roots: object) -> list[object]:
    """The nearest objects, slots and properties too, in a time that does not grow with the data."""

    def held_by(path: str, value: object) -> list[tuple[str, Any]]:
        if isinstance(value, FunctionType) and _is_users(value):  # as `dis` is slow
            names = sorted(_names_in(value.__code__) & value.__globals__.keys())
            used = [*variables_used(value, False).values(), *map(value.__globals__.get, names)]
            return [(path, each) for each in used]
        members = [(path, getattr(value, name, None)) for name in _members_of(type(value))]
        return _held_by(path, value, lambda parts: parts[:_MAX_ITEMS]) + members

    return [value for _, value in islice(_nearest_first(roots, held_by), count)]


def _nearest_first(
    roots: dict[str, Any], held_by: Callable[[str, Any], list[tuple[str, Any]]]
) -> Iterator[tuple[str, Any]]:
    queue, seen = deque(roots.items()), dict[int, Any]()
    classes: set[type] = set()
    while queue and len(seen) < _MAX_OBJECTS:
        path, value = queue.popleft()
        if id(value) in seen or issubclass(type(value), _LEAVES):
            continue
        seen[id(value)] = value
        yield path, value
        with suppress(Exception):  # a proxy may raise anything when it is looked at
            queue += held_by(path, value)
        for cls in type(value).__mro__:
            if cls not in classes:
                classes.add(cls)
                queue += _held_by_class(path, cls)


def steps_into(value: Any) -> list[tuple[str, Any]]:
    """What an object holds, each with the piece of a path that leads to it."""
    if isinstance(value, dict | list | tuple):
        return [(f"[{key!r}]", child) for key, child in (children(value) or {}).items()]
    if isinstance(value, FunctionType):
        return [(f" -> {name}", child) for name, child in variables_used(value).items()]
    if isinstance(value, partial | MethodType):
        names = ("func", "args", "keywords", "__self__")
        return [(f".{name}", getattr(value, name)) for name in names if hasattr(value, name)]
    if isinstance(value, io.IOBase):
        return []
    return [(f".{name}", child) for name, child in attributes_of(value).items()]


def variables_used(function: FunctionType, with_globals: bool = True) -> dict[str, Any]:
    """The closure variables and the globals that a function reads, by name."""
    code, namespace = function.__code__, function.__globals__
    names = _globals_read(code) if with_globals else ()
    used = {name: namespace[name] for name in names if name in namespace}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            used[name] = cell.cell_contents
    return used


def classes_compared(function: FunctionType) -> set[str]:
    """The names in a user's function that asks for exact classes, and so may compare with them."""
    names = _names_in(function.__code__) if _is_users(function) else set()
    return names if names & {"type", "__class__"} else set()


def _held_by(
    path: str, value: Any, some_of: Callable[[Sequence[Any]], Sequence[Any]]
) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict) and len(value) > _MAX_ITEMS:
        return []
    if isinstance(value, FunctionType) and not _is_users(value):
        return [(f"{path} -> {name}", part) for name, part in variables_used(value, False).items()]
    parts = sources_of(value)
    sources = [(label_of(part), part) for part in some_of(parts)]
    if isinstance(value, Node | Wrapper):  # its attributes are ours, and would mean nothing
        return sources + [
            (label_of(value), part) for part in vars(value).values() if callable(part)
        ]
    steps = [(path + step, part) for step, part in steps_into(value)]
    return steps + (sources if len(parts) > _MAX_ITEMS else [])


def _worth_visiting(parts: Sequence[Any]) -> Sequence[Any]:
    """Of many datasets, just one of each type if the others add no generator."""
    if len(parts) <= _MAX_ITEMS:
        return parts
    firsts = [alike[0] for alike in _by_class(parts).values()]
    some, every = (len(instances_in(each, is_generator_class)) for each in (firsts, parts))
    return firsts if some == every else parts


def _by_class(values: Sequence[object]) -> dict[type, list[object]]:
    groups: dict[type, list[object]] = defaultdict(list)
    deque(map(list.append, map(groups.__getitem__, map(type, values)), values), 0)
    return groups


def _other_than_data(values: list[object]) -> dict[type, list[object]]:
    """The values that may hold something, by class."""
    classes = set(map(type, values))
    if not (others := {cls for cls in classes if not issubclass(cls, _DATA)}):
        return {}
    if len(classes) == 1:
        return {others.pop(): values}
    return _by_class(list(compress(values, map(others.__contains__, map(type, values)))))


def _worth_a_look(values: list[object], is_wanted: Callable[[type], bool]) -> list[object]:
    """The values without data. Of records that hold only data, one is left, for its class."""
    kept: list[object] = []
    for cls, alike in _other_than_data(values).items():
        are_data = False
        with suppress(Exception):  # a proxy must not hide the others
            may_be = len(alike) > 1 and not is_wanted(cls)
            are_data = may_be and _hold_only_data(cls, alike, _GLANCE * len(alike))
        kept += alike[:1] if are_data else alike
    return kept


def _hold_only_data(cls: type, alike: Sequence[object], most: int, depth: int = 3) -> bool:
    """Whether a bounded look finds only data in them, which spares noting each as seen."""
    if not depth or issubclass(cls, type | FunctionType | Node | Wrapper):
        return False
    if len(values := list(islice(_contents(cls, alike), most + 1))) > most:
        return False
    return all(
        inner in (*_COLLECTIONS, np.ndarray) and _hold_only_data(inner, its, most, depth - 1)
        for inner, its in _other_than_data(values).items()
    )


def _contents(cls: type, alike: Sequence[object]) -> Iterator[object]:
    """What some objects of one class hold."""
    if cls in _COLLECTIONS:
        items: Any = alike
        return _flat(chain(items, map(dict.values, items)) if cls is dict else items)
    if issubclass(cls, type):
        return _flat(map(_inherited_or_own, alike))
    if issubclass(cls, Node | Wrapper):  # whose other attributes are ours, such as the workers
        attributes = _flat(map(dict.values, map(vars, alike)))
        return chain(_flat(map(sources_of, alike)), filter(callable, attributes))
    if issubclass(cls, np.ndarray):
        return _flat(map(attrgetter("flat"), filter(attrgetter("dtype.hasobject"), alike)))
    # The built-in classes' own methods, as those of a subclass may do anything.
    readers: list[Callable[[Any], Iterable[object]]]
    readers = [base.__iter__ for base in _COLLECTIONS if issubclass(cls, base)]
    readers += [dict.values] * issubclass(cls, dict)
    readers += [_held_by_function] * (cls is FunctionType)
    parts: list[Iterator[object]] = [_flat(map(read, alike)) for read in readers]
    parts += [map(getattr, alike, repeat(name), repeat(None)) for name in _members_of(cls)]
    if cls.__dictoffset__:
        parts.append(_flat(map(dict.values, map(vars, alike))))
    return _flat(parts)


def _members_of(cls: type) -> Iterator[str]:
    for base in cls.__mro__:
        yield from _MEMBERS.get(base, ())
        if "__slots__" in (held := vars(base)):
            yield from (name for name in held if type(held[name]) is MemberDescriptorType)


def _held_by_function(function: Any) -> Iterator[object]:
    """Its closure and, if it is the user's, its globals and what it names in the user's modules."""
    for value in variables_used(function, _is_users(function)).values():
        yield value
        if _is_users_module(value):
            yield from map(vars(value).get, sorted(_names_in(function.__code__)))


def _inherited_or_own(cls: Any) -> list[object]:
    return [*cls.__bases__, *(part for _, part in _held_by_class("", cls))]


def _held_by_class(path: str, cls: type) -> list[tuple[str, Any]]:
    """A class's generators, and all that a user's holds: methods too, for the globals they use."""
    source = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    is_users = cls.__module__ not in sys.builtin_module_names and not source.startswith(LIBRARIES)
    return [
        (f"{path}.{name}", part)
        for name, part in vars(cls).items()
        if (
            _is_users(part) and name != "__init__"
            if type(part) is FunctionType
            else is_generator(part) or (is_users and not name.startswith("__"))
        )
    ]


def _is_users(function: FunctionType) -> bool:
    return not function.__code__.co_filename.startswith(LIBRARIES)


def _is_users_module(value: Any) -> bool:
    source = vars(value).get("__file__") if type(value) is ModuleType else None
    return isinstance(source, str) and not source.startswith(LIBRARIES)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


@lru_cache(maxsize=1024)
def _globals_read(code: CodeType) -> tuple[str, ...]:
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append(instruction.argval)
        elif isinstance(instruction.argval, CodeType):
            names += _globals_read(instruction.argval)
    return tuple(names)
