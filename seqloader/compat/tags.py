"""Stable tags for the classes and functions that pickles and cache fingerprints refer to.

A tag never changes, so the code behind it may be renamed or moved. Pickles find their tags through
this module, which therefore must keep its name.
"""

import copyreg
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch

Definition = TypeVar("Definition")

_definitions: dict[str, Any] = {}
_tags: dict[Any, str] = {}
# The module and name that stand for a definition in a fingerprint, if not its tag.
hashed_names: dict[Any, tuple[str, str]] = {}
# What earlier releases' fingerprints had, and is no longer hashed.
retired_parts: set[str] = set()
# Today's tags for the samplers that earlier releases' states call something else.
renamed_samplers: dict[Any, str] = {}


def stored_as(tag: str) -> Callable[[Definition], Definition]:
    """Give a class or a private function its tag. A class's attributes are then a format too."""

    def register(definition: Any) -> Any:
        _definitions[tag], _tags[definition] = definition, tag
        if isinstance(definition, type):
            copyreg.pickle(definition, _reduce)
        else:  # pickle asks a function for nothing but its name
            definition.__module__, definition.__qualname__ = __name__, tag
        return definition

    return register


def tag_of(definition: Any) -> str | None:
    return _tags.get(definition)


def hashed_name(definition: Any) -> tuple[str, str]:
    """The module and name that stand for a class or function in a fingerprint."""
    if definition in hashed_names:
        return hashed_names[definition]
    tag = tag_of(definition)
    return ("seqloader", tag) if tag else (definition.__module__, definition.__qualname__)


def __getattr__(tag: str) -> Any:
    if tag not in _definitions:
        raise AttributeError(f"This seqloader has no {tag}. If a newer one stored it, upgrade.")
    return _definitions[tag]


def new(tag: str, *arguments: Any) -> Any:
    """An instance of the class with this tag, for pickle to fill in."""
    cls = __getattr__(tag)
    return cls.__new__(cls, *arguments)


def call(tag: str, method: str, *arguments: Any) -> Any:
    """The result of a class method of the class with this tag."""
    return getattr(__getattr__(tag), method)(*arguments)


def _reduce(value: Any) -> Any:
    function, arguments, *state = value.__reduce_ex__(4)
    tag = _tags[type(value)]
    if isinstance(function, MethodType):
        return call, (tag, function.__name__, *arguments), *state
    if function is type(value):
        return call, (tag, "__call__", *arguments), *state
    if arguments and arguments[0] is type(value):
        return new, (tag, *arguments[1:]), *state
    return function, arguments, *state


# `torch.load(weights_only=True)` still fills in only the classes that the user has allowed.
torch.serialization.add_safe_globals([new])
