"""Finding the objects that a dataset or a function holds."""

import dis
import io
import site
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from seqloader.batches.containers import children
from seqloader.compat.library_internals import attributes_of
from seqloader.seeding import is_generator
from seqloader.sources.composites import Node, Wrapper, label_of, sources_of

PACKAGE = f"{Path(__file__).parents[1]}/"
# Where the files of code that is not the user's begin.
LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    PACKAGE,
    "<frozen",
)
_LEAVES = (type, ModuleType, str, bytes, int, float, type(None), torch.Tensor, np.ndarray)
_MAX_OBJECTS = 20_000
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
    sources = [(label_of(source), source) for source in sources_of(value)]
    if isinstance(value, Node | Wrapper):  # its attributes are ours, and would mean nothing
        return sources + [
            (label_of(value), part) for part in vars(value).values() if callable(part)
        ]
    steps = [(path + step, part) for step, part in steps_into(value)]
    return steps + (sources if len(sources) > _MAX_ITEMS else [])


def _held_by_class(path: str, cls: type) -> list[tuple[str, Any]]:
    """The generators of a class, and the user's methods, for the globals that they use."""
    return [
        (f"{path}.{name}", part)
        for name, part in vars(cls).items()
        if (
            _is_users(part) and name != "__init__"
            if type(part) is FunctionType
            else is_generator(part)
        )
    ]


def _is_users(function: FunctionType) -> bool:
    return not function.__code__.co_filename.startswith(LIBRARIES)


@lru_cache(maxsize=1024)
def _globals_read(code: CodeType) -> tuple[str, ...]:
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append(instruction.argval)
        elif isinstance(instruction.argval, CodeType):
            names += _globals_read(instruction.argval)
    return tuple(names)
