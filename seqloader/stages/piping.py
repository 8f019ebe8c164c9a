"""Where a pipeline goes among the arguments of a function that it is piped into."""

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import seqtools

from seqloader.stages.functions import prefetch


def call_with(
    sequence: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call `function` with `sequence` in place of `...`, or else where its signature suggests."""
    function = _seqtools_prefetch if function is seqtools.prefetch else function
    if not any(map(_has_placeholder, (*args, *kwargs.values()))):
        first = _first_parameter(function)
        if first in ("f", "function", "predicate"):
            args = (*args[:1], ..., *args[1:])
        else:
            args = ([..., *args],) if first == "sequences" else (..., *args)

    def fill(argument: Any) -> Any:
        if argument is ...:
            return sequence
        return [fill(each) for each in argument] if _has_placeholder(argument) else argument

    return function(*map(fill, args), **{name: fill(value) for name, value in kwargs.items()})


def _has_placeholder(argument: Any) -> bool:
    return argument is ... or (type(argument) in (list, tuple) and any(e is ... for e in argument))


def _first_parameter(function: Callable[..., Any]) -> str | None:
    with suppress(ValueError, StopIteration):  # some builtins have no signature
        first = next(iter(inspect.signature(function).parameters.values()))
        return None if first.kind is first.VAR_POSITIONAL else first.name
    return None


def _seqtools_prefetch(
    sequence: Any, nworkers: int = 0, method: str = "thread", max_buffered: int = 10, **rest: Any
) -> Any:
    """Our `prefetch`, with seqtools' defaults. Theirs starts at once, and stays at one epoch."""
    nworkers = nworkers if nworkers > 0 else max(1, (os.cpu_count() or 1) + nworkers)
    ours: Any = "sharedmem" if method == "process" else method
    return prefetch(sequence, nworkers, ours, max_buffered=max(nworkers, max_buffered), **rest)
