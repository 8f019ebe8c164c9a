"""Refusing a sampler that draws from Python's global generator beside a Dask client.

A loader with a client is seeded, and so it seeds the global generators around each pull of a
sampler. But the client's threads draw from Python's for many of their messages, at any time. A
sampler that shares it with them would get another order in each run and on each rank. Dask leaves
numpy's and torch's generators alone.

Watching the generator cannot tell the sampler's draws from Dask's, so this reads the sampler's
code: its `__iter__`, and the functions, methods and attributes that this names, and so on.
"""

import dis
import random
import sys
from collections.abc import Iterator
from functools import lru_cache, partial
from inspect import getattr_static
from itertools import pairwise
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType

from seqloader.base.messages import type_name
from seqloader.reading.reachable import variables_used

_GLOBAL_GENERATOR = getattr(random.random, "__self__")  # noqa: B009  # the stubs lack it
# What iterating an object may call without naming it.
_IMPLICIT = frozenset({"__iter__", "__next__", "__call__"})
# Reading these libraries would take long, and their samplers have no use for that generator.
_TRUSTED = sys.stdlib_module_names | {"numpy", "seqloader", "torch"}


def refuse_global_draws(sampler: object) -> None:
    if (drawer := _drawer_in(sampler)) is not None:
        raise ValueError(
            f"This loader's sampler, a {type_name(sampler)}, uses {drawer}. The threads of the "
            "Dask client draw from that generator too, so its order could not be repeated or "
            "resumed. Let it draw from a generator of its own, such as "
            "random.Random(int(torch.randint(2**31, ()))), or from numpy's or torch's."
        )


def _drawer_in(sampler: object) -> str | None:
    """What the sampler's code names that draws from the global generator, if anything."""
    seen: dict[int, object] = {}
    looked_up: dict[int, set[str]] = {}  # for each object or class, the names tried on it
    names, found = set(_IMPLICIT), [sampler]
    while new := {id(value): value for value in found if id(value) not in seen}:
        seen |= new
        found = []
        for value in new.values():
            cls = type(value)
            if value is random:
                return "the random module"
            if cls in (MethodType, BuiltinMethodType):
                if getattr(value, "__self__", None) is _GLOBAL_GENERATOR:
                    return f"random.{getattr(value, '__name__', '')}"
                found += [getattr(value, part, None) for part in ("__self__", "__func__")]
            elif type(value) is FunctionType:
                names.update(_names_in(value.__code__))
                found += () if _is_trusted(value) else _used_by(value)
            elif isinstance(value, list | tuple | dict):  # such as the samplers of a mixture
                found += set(map(type, value.values() if isinstance(value, dict) else value))
            elif cls in (staticmethod, classmethod, property, partial):
                found += [getattr(value, part, None) for part in ("__func__", "fget", "func")]
            elif cls is not ModuleType:
                looked_up[id(value)] = set()
                found += cls.__mro__  # an override may pass the call on with `super()`
        for key, tried in looked_up.items():
            found += [getattr_static(seen[key], name, None) for name in names - tried]
            tried |= names
    return None


def _is_trusted(function: FunctionType) -> bool:
    return str(function.__module__).partition(".")[0] in _TRUSTED


def _used_by(function: FunctionType) -> Iterator[object]:
    """Its globals and closure. Of a module, only the attributes that it takes."""
    variables = variables_used(function)
    yield from (value for value in variables.values() if type(value) is not ModuleType)
    for variable, attribute in _attributes_taken(function.__code__):
        # A name that is neither global nor in the closure may have been imported in the function.
        imported = sys.modules.get(variable) if variable in function.__code__.co_names else None
        if type(module := variables.get(variable, imported)) is ModuleType:
            yield vars(module).get(attribute)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _names_in(code: CodeType) -> set[str]:
    return {name for each in _with_inner(code) for name in each.co_names}


@lru_cache(maxsize=1024)
def _attributes_taken(code: CodeType) -> list[tuple[str, str]]:
    """Each `variable.attribute` in some code, and each `from module import attribute`."""
    taken, module = [], ""
    for each in _with_inner(code):
        for first, second in pairwise(dis.get_instructions(each)):
            if first.opname == "IMPORT_NAME":
                module = first.argval
            if second.opname == "IMPORT_FROM":
                taken.append((module, second.argval))
            elif second.opname in ("LOAD_ATTR", "LOAD_METHOD") and first.opname != "LOAD_ATTR":
                # From Python 3.13, one instruction may store or load two variables.
                variable = first.argval[-1:] if type(first.argval) is tuple else [first.argval]
                taken += [(name, second.argval) for name in variable if type(name) is str]
    return taken
