"""The module through which the pickles of 3346460 find our classes and functions, by their tags.

It must keep its name, and those of its functions.
"""

from typing import Any

from seqloader.compat import released


def __getattr__(tag: str) -> Any:
    return released.find(tag)


def new(tag: str, *arguments: Any) -> Any:
    """An instance of the class with this tag, for pickle to fill in."""
    cls = released.find(tag)
    return cls.__new__(cls, *arguments)


def call(tag: str, method: str, *arguments: Any) -> Any:
    """The result of a class method of the class with this tag."""
    return getattr(released.find(tag), method)(*arguments)
