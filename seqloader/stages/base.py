"""What all our stages share: indexing as a list does, and iterators that survive an error."""

import operator
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self

from seqloader.samplers.orders import Order
from seqloader.sources.seqtools_views import GatherView, MapView


class Stage(Sequence[Any]):
    """A lazy sequence. It comes before a seqtools class among the bases, to correct its slicing."""

    @abstractmethod
    def item(self, position: int) -> Any:
        """The item at a position that is known to be in range."""

    def __getitem__(self, key: Any) -> Any:
        positions = range(len(self))
        if isinstance(key, slice):
            return Gather(self, positions[key])
        try:
            position = positions[operator.index(key)]
        except IndexError:
            raise IndexError(f"index {key} is out of range for {len(self)} items") from None
        return self.item(position)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError("A stage is read-only. Change the data under it instead.")

    def __iter__(self) -> Iterator[Any]:
        return _Applying(self.item, iter(range(len(self))))


class Gather(Stage, GatherView):
    """Item i is `sequence[indexes[i]]`.

    sequence:  a b c d
    indexes:   2 0 3
    items:     c a d
    """

    indexes: Order | range

    def __len__(self) -> int:
        return len(self.indexes)

    def item(self, position: int) -> Any:
        return self.sequence[self.indexes[position]]


class Map(Stage, MapView):
    """Item i is `function(sequence[i])`. Iterating it iterates `sequence`, which may read ahead."""

    def __len__(self) -> int:
        return len(self.sequence)

    def item(self, position: int) -> Any:
        return next(_Applying(self.function, iter([self.sequence[position]])))

    def __iter__(self) -> Iterator[Any]:
        return _Applying(self.function, iter(self.sequence))


def stray_stop(source: str) -> RuntimeError:
    return RuntimeError(
        f"{source} raised StopIteration, which would have ended the epoch early without a word. "
        "Look for a next() on an iterator that has run out."
    )


class _Applying:
    """Like `map`, but a StopIteration from the function does not pass for the end."""

    def __init__(self, function: Callable[[Any], Any], items: Iterator[Any]) -> None:
        self._function = function
        self._items = items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        item = next(self._items)
        try:
            return self._function(item)
        except StopIteration as error:
            raise stray_stop("A stage's function") from error
