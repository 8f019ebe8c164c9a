"""A batch's rows in data that lies in chunks, as Arrow's does, or in the blocks of shards.

A small batch has a row or two in each chunk, and is read row by row. A large one is sorted first,
so that numpy copies each chunk's rows in one call, and is then put back in its order.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from seqloader.reading.tables import Rows

Value = TypeVar("Value")

_ROWS_WORTH_SORTING = 256
_ROWS_WORTH_A_CALL = 8  # in a chunk


class Picks:
    """Some rows, each as the number of its chunk and its place in that.

    `starts` has the first row of each chunk. Every result comes in the order of `indices`.
    """

    def __init__(self, indices: Rows, starts: Rows) -> None:
        self._restoring: Rows | None = None
        if len(indices) >= _ROWS_WORTH_SORTING and len(starts) > 1:
            # Sorting each index with its place in its low bits is quicker than `argsort`.
            places, bits = np.arange(len(indices)), len(indices).bit_length()
            (keys := indices << bits | places).sort()
            indices, self._restoring = keys >> bits, np.empty_like(places)
            self._restoring[keys & (1 << bits) - 1] = places
        self._indices = indices
        self.locate(starts)

    def __len__(self) -> int:
        return len(self._indices)

    def locate(self, starts: Rows) -> None:
        """Take the chunks to start there. That is how a block's pieces come to stand for it."""
        self._pairs: list[tuple[int, int]] | None = None
        self._cuts: list[int] | None = None
        self.owners = owners = starts.searchsorted(self._indices, "right") - 1
        self._rows = self._indices - starts.take(owners)
        if self._restoring is None and len(starts) > 1:
            self.chunks: list[int] = list(dict.fromkeys(owners.tolist()))
        else:
            firsts = np.append(0, np.flatnonzero(owners[1:] != owners[:-1]) + 1)[: len(owners)]
            self.chunks, self._cuts = owners[firsts].tolist(), [*firsts.tolist(), len(owners)]

    def each(self, readers: Mapping[int, Callable[[int], Value]]) -> list[Value]:
        """What its chunk's reader gives for each row."""
        if self._pairs is None:
            self._pairs = list(zip(self.owners.tolist(), self._rows.tolist(), strict=True))
        values = [readers[number](row) for number, row in self._pairs]
        if self._restoring is None:
            return values
        return list(itemgetter(*self._restoring.tolist())(values))

    def stack(self, arrays: Mapping[int, NDArray[Any]], out: NDArray[Any]) -> None:
        """Fill `out` with each row of its chunk's array. They all have its dtype and row shape."""
        if self._cuts is None or len(self) < _ROWS_WORTH_A_CALL * len(self.chunks):
            if out.ndim > 1 or out.dtype.kind in "mM":
                out[:] = self.each({number: array.__getitem__ for number, array in arrays.items()})
                return
            items = self.each({number: array.item for number, array in arrays.items()})
            out[:] = np.frombuffer(b"".join(items), out.dtype) if out.dtype.kind == "V" else items
            return
        rows, in_order = self._rows, out if self._restoring is None else np.empty_like(out)
        for number, (start, stop) in zip(self.chunks, pairwise(self._cuts), strict=True):
            # The default mode would check the bounds, by way of a temporary.
            arrays[number].take(rows[start:stop], 0, in_order[start:stop], "clip")
        if self._restoring is not None:
            in_order.take(self._restoring, 0, out, "clip")

    def by_chunk(self) -> dict[int, list[int]]:
        """For each chunk, the places in the batch of its rows."""
        owners = self.owners if self._restoring is None else self.owners[self._restoring]
        places: dict[int, list[int]] = {number: [] for number in self.chunks}
        for place, number in enumerate(owners.tolist()):
            places[number].append(place)
        return places
