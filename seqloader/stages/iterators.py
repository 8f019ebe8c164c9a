"""Iterators that, unlike generators, go on after an error, and never just end after Ctrl-C.

A generator that has raised is finished, so a loop that skips a bad item would lose the rest of its
epoch without a word. These go on with the next item, as torch's loader does. An interrupt may have
left a stage half way through an item, so after one they raise on every call.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from seqloader.workers.jobs import INTERRUPTED


class Applying(Iterator[Any]):
    """Like `map`, but a StopIteration from the function is an error rather than the end."""

    def __init__(self, function: Callable[[Any], Any], items: Iterator[Any]) -> None:
        self._function = function
        self._items = items

    def __next__(self) -> Any:
        try:
            item = next(self._items)
            try:
                return self._function(item)
            except StopIteration as error:
                raise stray_stop("Computing an item") from error
        except Exception:
            raise
        except BaseException:
            self._items = INTERRUPTED
            raise


def pull_each(iterators: Iterable[Iterator[Any]]) -> list[Any]:
    """The next item of each. All advance even if one raises, so that they stay in step."""
    items, remaining = [], iter(iterators)
    try:
        for iterator in remaining:
            items.append(next(iterator))
    except Exception:
        for iterator in remaining:
            try:  # noqa: SIM105  # the first error is the one to report
                next(iterator)
            except Exception:
                pass
        raise
    return items


def stray_stop(source: str) -> RuntimeError:
    """The error to raise in place of a StopIteration from the user's code."""
    return RuntimeError(
        f"{source} raised StopIteration, which would have ended the epoch early without a word. "
        "Look for a next() on an iterator that has run out."
    )
