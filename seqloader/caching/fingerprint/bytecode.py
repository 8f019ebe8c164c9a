"""What a function reads from modules and from the environment, going by its bytecode.

A setting such as `config.MAX_LENGTH` must be in the fingerprint, but hashing all of `config` would
rebuild the cache for every unrelated edit. The bytecode shows which attributes follow each
variable, and which modules the function imports for itself.
"""

import dis
import importlib.util
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise, takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from seqloader.base.generators import random_state_kept
from seqloader.reading.reachable import LIBRARIES, variables_used

Chain = tuple[str, ...]  # the attributes that follow a variable: ("b", "c") for `a.b.c`

_LOADS_VARIABLE = re.compile("LOAD_(GLOBAL|NAME|DEREF|CLASSDEREF|FAST|FROM_DICT)")
_IMPORTS_BY_STRING = {"import_module", "__import__", "modules"}
# Ranks share one cache, so these may not tell their fingerprints apart.
_NAMES_A_RANK = re.compile("RANK|PROCID|LOCALID")


class _Import(NamedTuple):
    """An import statement inside a function, for one of the variables that it sets."""

    module: str
    level: int
    names: tuple[str, ...] | None  # those after `from module import`
    chain: Chain  # from what `__import__` returns to the variable's value
    variable: str


class Usage(NamedTuple):
    """What some code mentions, with the functions that are nested in it."""

    chains: defaultdict[str, set[Chain]]  # by variable
    imports: list[_Import]
    names: set[str]
    strings: set[str]


def is_users_module(value: Any) -> bool:
    """Whether it is a module, and neither Python's nor part of an installed package."""
    if not issubclass(type(value), ModuleType):
        return False
    # The top package decides, as libraries make up submodules that have no file.
    top = value.__name__.partition(".")[0]
    package = vars(sys.modules.get(top) or value)
    return _is_users(top, package.get("__file__"), *package.get("__path__", ()))


def contents_of(module: str, namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """All that a module defines, for when there is no telling which of it is read."""
    for name, value in sorted(namespace.items()):
        if name == "__getattr__" or not name.startswith("__"):
            yield f"{module}.{name}", value


def reads_through(
    function: FunctionType, variable: str, name: str, value: Any
) -> Iterator[tuple[str, Any]]:
    """A variable's value or, of a user's module, the attributes that the function reads.

    So `config.MAX_LENGTH` counts, and the `config.OUTPUT_DIR` beside it does not.
    """
    if not is_users_module(value):
        yield name, value
        return
    for chain in sorted(usage_of(function.__code__).chains.get(variable, ())):
        yield _follow(name, value, chain)


def other_reads(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """What a function gets by its own imports and by `globals()`."""
    usage, namespace = usage_of(function.__code__), function.__globals__
    for each in usage.imports:
        if module := _users_module(each.module, each.names, each.level, namespace):
            yield from reads_through(
                function, each.variable, *_follow(module.__name__, module, each.chain)
            )
    if usage.names & _IMPORTS_BY_STRING:
        for name in sorted(usage.strings):
            if re.fullmatch(r"\w[\w.]*", name) and (module := _users_module(name, ("_",), 0, {})):
                yield name, module
    if "globals" in usage.chains:
        yield from contents_of(function.__module__, namespace)


def environment_read(functions: Iterable[FunctionType], strings: set[str]) -> list[str]:
    """The environment variables that some functions may read, if they are handed these strings.

    A helper may put a prefix of its own before a name, and turn that to upper case.
    """
    names: set[str] = set()
    for usage in (usage_of(function.__code__) for function in functions):
        if usage.names & {"environ", "getenv"}:
            given = strings | set(map(str.upper, strings if "upper" in usage.names else ()))
            for prefix in ("", *usage.strings):
                names.update(name for name in os.environ if name.removeprefix(prefix) in given)
    return sorted(name for name in names if not _NAMES_A_RANK.search(name) and name != "_")


def dotted_names(function: FunctionType) -> Iterator[str]:
    """The full names of what a function uses from modules, such as `requests.get`."""
    usage = usage_of(function.__code__)
    starts = [
        (each.variable, [each.module if each.names else each.module.partition(".")[0], *each.chain])
        for each in usage.imports
        if not each.level
    ]
    for variable, value in variables_used(function).items():
        if issubclass(type(value), ModuleType):
            starts.append((variable, [value.__name__]))
        elif issubclass(type(value), type | FunctionType):
            starts.append((variable, [str(value.__module__), value.__name__]))
    for variable, start in starts:
        yield from (".".join([*start, *chain]) for chain in sorted(usage.chains.get(variable, ())))


def subscripts_in(code: CodeType) -> set[str]:
    """The strings that some code uses only as in `row["output"]`, and so not as paths."""
    steps, subscripts, others = _instructions(code), set[str](), set[str]()
    for step, following in pairwise(steps):
        if step.opname == "LOAD_CONST" and type(step.argval) is str:
            is_subscript = following.opname.endswith("_SUBSCR") or following.argrepr == "[]"
            (subscripts if is_subscript else others).add(step.argval)
    return subscripts - others


@lru_cache(maxsize=1024)
def usage_of(code: CodeType) -> Usage:
    strings = {each for each in code.co_consts if type(each) is str}
    usage = Usage(defaultdict(set), [], {*code.co_names, *code.co_freevars}, strings)
    steps, cells = _instructions(code), {*code.co_cellvars, *code.co_freevars}
    importing: _Import | None = None
    for number, step in enumerate(steps):
        # Since Python 3.13, one instruction may store or load two variables.
        variables = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if step.opname == "IMPORT_NAME":
            level, names = steps[number - 2].argval, steps[number - 1].argval
            importing = _Import(step.argval, level, names, (), "")
        elif importing and step.opname == "IMPORT_FROM":
            before = () if importing.names else importing.chain
            importing = importing._replace(chain=(*before, step.argval))
        elif importing and step.opname.startswith("STORE_"):
            usage.imports.append(importing._replace(variable=variables[0]))
            importing = importing if steps[number + 1].opname == "IMPORT_FROM" else None
        is_closure = "FAST" in step.opname and variables[-1] in cells  # on its way to inner code
        if _LOADS_VARIABLE.search(step.opname) and not is_closure:
            later = map(steps.__getitem__, range(number + 1, len(steps)))
            loads = takewhile(lambda each: each.opname in ("LOAD_ATTR", "LOAD_METHOD"), later)
            usage.chains[variables[-1]].add(tuple(each.argval for each in loads))
            if len(variables) == 2 and step.opname.startswith("LOAD_"):
                usage.chains[variables[0]].add(())
    for inner in (usage_of(each) for each in code.co_consts if isinstance(each, CodeType)):
        for variable, chains in inner.chains.items():
            usage.chains[variable] |= chains
        usage.imports.extend(inner.imports)
        usage.names.update(inner.names)
        usage.strings.update(inner.strings)
    return usage


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _follow(name: str, value: Any, chain: Chain) -> tuple[str, Any]:
    for attribute in chain:
        if attribute == "__dict__" or not is_users_module(value):
            break
        if attribute in ("__file__", "__path__", "__spec__"):  # where its code is, not a setting
            return name, None
        name, value = f"{value.__name__}.{attribute}", getattr(value, attribute, None)
    return name, value


def _users_module(
    module: str, names: tuple[str, ...] | None, level: int, namespace: dict[str, Any]
) -> ModuleType | None:
    """Import a module if it is the user's: what it holds must count before the function's call."""
    with suppress(Exception):  # the function may never get to this import, or may catch its error
        if level or would_be_users(module.partition(".")[0]):
            with random_state_kept():
                return __import__(module, namespace, None, names or (), level)
    return None


def would_be_users(top: str) -> bool:
    """Whether the package of that name is the user's, even if it has yet to be imported."""
    if top in sys.modules:
        return is_users_module(sys.modules[top])
    spec = importlib.util.find_spec(top)
    return spec is not None and _is_users(top, spec.origin, *spec.submodule_search_locations or ())


def _is_users(top: str, *places: str | None) -> bool:
    if paths := [place for place in places if place and place not in ("built-in", "frozen")]:
        return not all(path.startswith(LIBRARIES) for path in paths)
    return top not in sys.stdlib_module_names
