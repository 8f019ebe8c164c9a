"""An epoch's order of dataset indices, held once for all the workers."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqloader.compat.tags import stored_as
from seqloader.samplers.computed import Computed, Indices, as_array, pick
from seqloader.segments import Segment


@stored_as("Order")
class Order:
    """Dataset indices, drawn when they are first needed and never changed afterwards."""

    def __init__(self, draw: Callable[[], Indices], run_out: Callable[[], object] = object) -> None:
        self._draw = draw
        self._drawn: Indices | None = None
        self.run_out = run_out  # what the sampler does when pulled beyond its last index
        self._segment: Segment | None = None
        self._occurrences: NDArray[np.intp] | None = None

    @classmethod
    def of(cls, stored: Indices | Segment | bytes) -> "Order":
        """An order that is already drawn."""
        if isinstance(stored, Segment):
            stored = np.frombuffer(stored.buffer, np.int64)
        indices = np.frombuffer(stored, np.int64) if isinstance(stored, bytes) else stored
        return cls(lambda: indices)

    @property
    def _indices(self) -> Indices:
        # Not `cached_property`: on Python 3.11 a fork can inherit its one lock while it is held.
        if self._drawn is None:
            self._drawn = self._draw()
        return self._drawn

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> int:
        return int(self._indices[position])

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[np.int64]:
        return as_array(self._indices)

    def block(self, start: int, stop: int) -> NDArray[np.int64]:
        if type(self._drawn) is np.ndarray:
            return self._drawn[start:stop]
        indices = self._indices
        if isinstance(indices, Computed):
            return as_array(pick(indices, range(len(indices))[start:stop]))
        return as_array(indices[start:stop])

    def rest(self, start: int) -> Indices:
        return self._indices[start:]

    def select(self, positions: Indices | None) -> Indices:
        """The indices at `positions`, or all of them."""
        return self._indices if positions is None else pick(self._indices, positions)

    def occurrence(self, position: int) -> int:
        """How many times the index at `position` has come before."""
        if self._occurrences is None:
            indices = as_array(self._indices)
            by_value = indices.argsort(kind="stable")
            in_order = indices[by_value]
            occurrences = np.empty_like(by_value)
            occurrences[by_value] = np.arange(len(indices)) - in_order.searchsorted(in_order)
            self._occurrences = occurrences
        return int(self._occurrences[position])

    def published(self) -> "Order":
        """Move the indices to shared memory, and return a twin that passes that on when sent.

        If there is no shared memory to be had, each worker gets a copy.
        """
        indices = self._indices
        if isinstance(indices, np.ndarray) and len(indices):
            with suppress(OSError):
                segment = Segment.create(indices.nbytes)
                shared = np.frombuffer(segment.buffer, np.int64)
                shared[:] = indices
                self._drawn = shared
                twin = Order.of(shared)
                twin._segment = segment
                return twin
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Order.of, (self._segment or self._indices,)


@stored_as("Plan")
class Plan(NamedTuple):
    """An order, cut into batches."""

    order: Order
    batch_size: int
    drop_last: bool
    first: int = 0  # the number of its first batch, if it is the rest of an epoch

    def batch_numbers(self) -> Iterator[int]:
        """Count the batches, making the sampler's draws at the same pulls as torch would."""
        full, remainder = divmod(len(self.order), self.batch_size)
        yield from range(full)
        self.order.run_out()
        if remainder and not self.drop_last:
            yield full


def spans(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """`range(start, start + length)` for each pair, end to end."""
    shifts: NDArray[np.int64] = np.repeat(starts + lengths - lengths.cumsum(), lengths)
    return shifts + np.arange(len(shifts))
