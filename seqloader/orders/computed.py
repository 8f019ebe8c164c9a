"""Indices that are worked out when they are asked for, as there are too many to store."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.compat.tags import stored_as

Integers = NDArray[np.int64]

# Up to this many indices are stored. Changing it changes users' orders.
MAX_STORED = 1 << 24
BLOCK = 1 << 14


@stored_as("ComputedIndices")
class ComputedIndices:
    """A lazy array of indices, whose item i is `lookup` of `positions[i]`."""

    def __init__(self, lookup: Callable[[Integers], Integers], positions: range) -> None:
        self._lookup = lookup
        self._positions = positions
        self._window = 0, np.empty(0, np.int64)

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
            # A block costs little more than a batch does, and the next batches will need it.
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
