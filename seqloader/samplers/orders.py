"""An epoch's order of dataset indices, held once for all the workers."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqloader.segments import Segment

Indices = range | NDArray[np.int64]


class Order:
    """Dataset indices, drawn when they are first needed and never changed afterwards."""

    def __init__(self, draw: Callable[[], Indices], run_out: Callable[[], object] = object) -> None:
        self._draw = draw
        self.run_out = run_out  # what the sampler does when pulled beyond its last index
        self._segment: Segment | None = None

    @classmethod
    def of(cls, stored: Indices | Segment | bytes) -> "Order":
        """An order that is already drawn."""
        if isinstance(stored, Segment):
            stored = np.frombuffer(stored.buffer, np.int64)
        indices = np.frombuffer(stored, np.int64) if isinstance(stored, bytes) else stored
        return cls(lambda: indices)

    @cached_property
    def _indices(self) -> Indices:
        return self._draw()

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> int:
        return int(self._indices[position])

    def block(self, start: int, stop: int) -> NDArray[np.int64]:
        block = self._indices[start:stop]
        return np.arange(block.start, block.stop) if isinstance(block, range) else block

    def publish(self) -> None:
        """Move the indices to shared memory. If there is none, each worker will get a copy."""
        indices = self._indices
        if self._segment is None and isinstance(indices, np.ndarray) and len(indices):
            with suppress(OSError):
                segment = Segment.create(indices.nbytes)
                shared = np.frombuffer(segment.buffer, np.int64)
                shared[:] = indices
                self._indices, self._segment = shared, segment

    def __reduce__(self) -> tuple[Any, ...]:
        return Order.of, (self._segment or self._indices,)


class Plan(NamedTuple):
    """An order, cut into batches."""

    order: Order
    batch_size: int
    drop_last: bool

    def batch_numbers(self) -> Iterator[int]:
        """Count the batches, making the sampler's draws at the same pulls as torch would."""
        full, remainder = divmod(len(self.order), self.batch_size)
        yield from range(full)
        self.order.run_out()
        if remainder and not self.drop_last:
            yield full
