"""Finding the part of an object that will not pickle, so that an error can name it."""

import dis
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from seqloader.batches.containers import children


def name_unpicklable(value: Any, path: str, dump: Callable[[Any], object]) -> str:
    """A remark such as ` (dataset.db is a Connection)`, which extends `path` down to the fault."""

    def fails(part: Any) -> bool:
        with suppress(Exception):
            dump(part)
            return False
        return True

    visited = {id(value)}
    while True:
        steps = (s for s in steps_into(value) if id(s[1]) not in visited and fails(s[1]))
        if (step := next(steps, None)) is None:
            return f" ({path.lstrip('.')} is a {type(value).__qualname__})" if path else ""
        path, value = path + step[0], step[1]
        visited.add(id(value))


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
    return [(f".{name}", child) for name, child in getattr(value, "__dict__", {}).items()]


def variables_used(function: FunctionType, with_globals: bool = True) -> dict[str, Any]:
    """The closure variables and the globals that a function reads, by name."""
    code, namespace = function.__code__, function.__globals__
    names = _globals_read(code) if with_globals else ()
    used = {name: namespace[name] for name in names if name in namespace}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            used[name] = cell.cell_contents
    return used


def _globals_read(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals_read(instruction.argval)
