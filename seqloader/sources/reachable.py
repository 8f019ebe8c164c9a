"""Finding the objects that a dataset or a function holds."""

import dis
import gc
import io
import os
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from seqloader.batches.containers import children
from seqloader.compat.library_internals import attributes_of
from seqloader.seeding import is_generator
from seqloader.sources.columns import Source
from seqloader.sources.composites import (
    Node,
    Wrapper,
    label_of,
    may_be_composite,
    reads_like,
    sources_of,
)

PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
# Where the files of code that is not the user's begin.
LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    PACKAGE,
    "<frozen",
)
_LEAVES = (type, ModuleType, str, bytes, int, float, type(None), torch.Tensor, np.ndarray)
_CONTAINERS = {list, tuple, dict}
_MAX_OBJECTS = 20_000
_MAX_DEPTH = 12
_MAX_ITEMS = 100  # a longer container holds data


def reachable(**roots: Any) -> Iterator[tuple[str, Any]]:
    """What the roots hold, nearest first, with a path to each."""
    queue, seen = deque(roots.items()), dict[int, Any]()
    classes: set[type] = set()
    while queue and len(seen) < _MAX_OBJECTS:
        path, value = queue.popleft()
        if id(value) in seen or issubclass(type(value), _LEAVES):
            continue
        seen[id(value)] = value
        yield path, value
        with suppress(Exception):  # a proxy may raise anything when it is looked at
            queue += _held_by(path, value)
        for cls in type(value).__mro__:
            if cls not in classes:
                classes.add(cls)
                queue += _held_by_class(path, cls)


def reachable_values(**roots: Any) -> Iterator[tuple[str, Any]]:
    """`reachable` with the leaves, and with what functions read from the user's own modules."""
    in_modules: dict[str, Any] = {}
    for its_roots in (roots, in_modules):  # the first pass fills the second's
        yield from list(its_roots.items())
        for path, value in reachable(**its_roots):
            yield path, value
            is_data = isinstance(value, list | tuple | dict) and len(value) > _MAX_ITEMS
            for step, part in [] if is_data else steps_into(value):
                yield path + step, part
                if isinstance(value, FunctionType) and _is_users_module(part):
                    names = sorted(vars(part).keys() & _names_in(value.__code__))
                    in_modules |= {f"{path}{step}.{name}": vars(part)[name] for name in names}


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


def _held_by(path: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict) and len(value) > _MAX_ITEMS:
        return []
    if isinstance(value, FunctionType) and not _is_users(value):
        return [(f"{path} -> {name}", part) for name, part in variables_used(value, False).items()]
    parts = sources_of(value)
    sources = [(label_of(part), part) for part in _worth_visiting(parts)]
    if isinstance(value, Node | Wrapper):  # its attributes are ours, and would mean nothing
        return sources + [
            (label_of(value), part) for part in vars(value).values() if callable(part)
        ]
    steps = [(path + step, part) for step, part in steps_into(value)]
    return steps + (sources if len(parts) > _MAX_ITEMS else [])


def _worth_visiting(parts: Sequence[Any]) -> Sequence[Any]:
    """Of many datasets, just one of each type if the others add nothing but data."""
    if len(parts) <= _MAX_ITEMS:
        return parts
    types = list(map(type, parts))
    firsts = [parts[number] for number in sorted(map(types.index, set(types)))]
    if all(reads_like(each, TensorDataset) or reads_like(each, Source) for each in firsts):
        return firsts  # these run none of the user's code
    expected = _other_than_data(firsts)
    return firsts if expected is not None and _other_than_data(parts) == expected else parts


def _other_than_data(level: Sequence[Any]) -> set[int] | None:
    """The ids of the classes and other objects in some datasets, or None if those hold too much.

    The garbage collector lists what a whole level holds in one call.
    """
    found, limit = set[int](), len(level) * _MAX_DEPTH
    for _ in range(_MAX_DEPTH):
        types = {cls for cls in set(map(type, level)) if not issubclass(cls, _LEAVES)}
        if not types:
            return found
        inner = set(filter(_is_looked_into, types))
        found |= set(map(id, types))
        if others := types - inner:
            found |= {id(each) for each in level if type(each) in others}
        held = [
            each
            for each in level
            if (len(each) <= _MAX_ITEMS if type(each) in _CONTAINERS else type(each) in inner)
        ]
        if len(held) > limit:  # what the parts share is listed for each of them
            return None
        level = gc.get_referents(*held)
    return None


def _is_looked_into(cls: type) -> bool:
    if issubclass(cls, Dataset):
        return cls is Subset or not may_be_composite(cls)  # whose long lists are not data
    return cls in _CONTAINERS or cls is partial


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
