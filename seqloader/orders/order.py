"""An order of dataset indices, which is either stored in an array or computed on demand.

`Indices` is any of the forms that such a list takes: a range, an array, or `ComputedIndices` when
there are too many to store. `Order` puts off drawing them until they are first read, and can move
them into shared memory, so that all the workers use one copy.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqloader.base.stored import Field, Fields, Stored, derived, fields, stored_as

Integers = NDArray[np.int64]

# Up to this many indices are stored. Changing it changes users' orders.
MAX_STORED = 1 << 24
BLOCK = 1 << 14  # how many indices are computed at a time


@stored_as("ComputedIndices")
class ComputedIndices(Stored):
    """A lazy array of indices, whose item i is `lookup` of `positions[i]`.

    Looking up a block of positions costs little more than a batch of them. So when neighbouring
    ones are asked for, it computes a whole block, and keeps it for the batches that follow.
    """

    _stored = fields(lookup="_lookup", positions="_positions")
    _derived = derived("_window")

    def __init__(self, lookup: Callable[[Integers], Integers], positions: range) -> None:
        self._lookup = lookup
        self._positions = positions
        self._window = 0, np.empty(0, np.int64)  # the latest block: its start, and its indices

    def _from_fields(self, fields: Fields) -> None:
        ComputedIndices.__init__(self, fields["lookup"], fields["positions"])

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return ComputedIndices(self._lookup, self._positions[key])
        if isinstance(key, np.ndarray):
            return self._at(key)
        return self._at(np.array([range(len(self))[key]]))[0]

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self), BLOCK):
            yield from as_array(self[start : start + BLOCK]).tolist()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Integers:
        return self._lookup(as_array(self._positions))

    def _at(self, places: Integers) -> Integers:
        first, last = (int(places.min()), int(places.max())) if len(places) else (0, 0)
        start, window = self._window
        if not start <= first <= last < start + len(window):
            if len(places) < 2 or last - first >= BLOCK:
                return self._lookup(as_array(pick(self._positions, places)))
            start, window = self._window = first, as_array(self[first : first + BLOCK])
        return window[places - start]


Indices = range | Integers | ComputedIndices


def as_array(indices: Indices) -> Integers:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
    return np.asarray(indices)


def pick(indices: Indices, positions: Indices) -> Indices:
    """The indices at `positions`, which are in range. A huge order's share is not stored either."""
    is_huge = isinstance(indices, ComputedIndices) or (
        isinstance(indices, range) and len(indices) > MAX_STORED
    )
    most_stored = BLOCK if is_huge else MAX_STORED
    if len(positions) > most_stored and not isinstance(positions, np.ndarray):
        return ComputedIndices(partial(_pick_some, indices, positions), range(len(positions)))
    if isinstance(indices, range):
        return indices.start + indices.step * as_array(positions)
    return indices[as_array(positions)]


@stored_as("pick_indices")
def _pick_some(indices: Indices, positions: Indices, places: Integers) -> Integers:
    return as_array(pick(indices, pick(positions, places)))


class Order:
    """Dataset indices, drawn when they are first needed and never changed afterwards.

    Drawing late makes building a stage free, and lets a sampler draw just when torch's would.
    """

    def __init__(self, draw: Callable[[], Indices], run_out: Callable[[], object] = object) -> None:
        self._draw = draw
        self._drawn: Indices | None = None
        self.run_out = run_out  # what the sampler does when pulled beyond its last index
        self._occurrences: Integers | None = None

    @classmethod
    def of(cls, indices: Indices) -> "Order":
        """An order that is already drawn."""
        return cls(lambda: indices)

    @property
    def _indices(self) -> Indices:
        # Not `cached_property`: on Python 3.11 a fork can inherit its one lock while it is held.
        if self._drawn is None:
            self._drawn = self._draw()
        return self._drawn

    def __len__(self) -> int:
        return len(self._indices if self._drawn is None else self._drawn)

    def __getitem__(self, position: int) -> int:
        return int((self._indices if self._drawn is None else self._drawn)[position])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Integers:
        return as_array(self._indices)

    def block(self, start: int, stop: int) -> Integers:
        """The indices from position `start` up to `stop`, or to the end if that comes first."""
        if type(self._drawn) is np.ndarray:
            return self._drawn[start:stop]
        indices = self._indices
        if isinstance(indices, ComputedIndices):
            return as_array(pick(indices, range(len(indices))[start:stop]))
        return as_array(indices[start:stop])

    def at(self, positions: NDArray[np.intp]) -> Integers:
        """The indices at some positions. Negative ones count from the end, as in a list."""
        indices = self._indices
        if isinstance(indices, np.ndarray):
            return indices.take(positions)
        return as_array(pick(indices, from_start(positions, len(indices))))

    def select(self, positions: Indices | None) -> Indices:
        """The indices at `positions`, or all of them."""
        return self._indices if positions is None else pick(self._indices, positions)

    def occurrence(self, position: int) -> int:
        """How many times the index at `position` has come before."""
        if self._occurrences is None:
            self._occurrences = earlier_alike(as_array(self._indices))
        return int(self._occurrences[position])

    def move_to(self, buffer: Any) -> None:
        """Keep the indices, which must be an array, in `buffer` from now on."""
        moved = np.frombuffer(buffer, np.int64)
        moved[:] = self._indices
        self._drawn = moved
        self._draw = lambda: moved  # the old one may hold the array, which would double the memory

    def __reduce__(self) -> tuple[Any, ...]:
        return Order.of, (self._indices,)


def order_field(attribute: str) -> Field:
    """The field for an order, which is stored as its indices."""
    return Field(attribute, lambda order: order.select(None), Order.of)


class Plan(NamedTuple):
    """An order, cut into batches."""

    order: Order
    batch_size: int
    drop_last: bool
    first: int = 0  # the number of its first batch, if it is the rest of an epoch


def from_start(rows: NDArray[np.intp], length: int) -> NDArray[np.intp]:
    """The rows, with negative ones made positive. One that is out of range raises `IndexError`."""
    lowest = rows.item(rows.argmin())  # several times as quick as `min` on a batch's few
    if lowest < -length or rows.item(rows.argmax()) >= length:
        raise IndexError(f"index out of range for {length} rows")
    return rows if lowest >= 0 else np.where(rows < 0, rows + length, rows)


def spans(starts: Integers, lengths: Integers) -> Integers:
    """`range(start, start + length)` for each pair, end to end."""
    shifts: Integers = np.repeat(starts + lengths - lengths.cumsum(), lengths)
    return shifts + np.arange(len(shifts))


def earlier_alike(values: Integers) -> Integers:
    """For each value, how many equal ones come before it along the last axis."""
    order = values.argsort(kind="stable")
    steps = np.arange(values.shape[-1])
    is_first = np.diff(np.take_along_axis(values, order, -1), prepend=-1) != 0
    counts = np.empty_like(order)
    np.put_along_axis(counts, order, steps - np.maximum.accumulate(is_first * steps, -1), -1)
    return counts
