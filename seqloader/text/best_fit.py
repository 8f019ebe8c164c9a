"""Best-fit-decreasing packing, worked out on the histogram of the sizes."""

from bisect import bisect_left, insort
from collections.abc import Iterator

import numpy as np

from seqloader.compat.tags import stored_as
from seqloader.orders.computed import Integers
from seqloader.orders.order import spans


@stored_as("BestFit")
class BestFit:
    """Which items share a row. An item goes by its rank, from the largest to the smallest.

    Rows with the same contents are filled together, so the time and the memory depend on the number
    of distinct sizes rather than of items. A step gives each of a run of rows some items of a size.
    """

    def __init__(self, sizes: Integers, capacity: int) -> None:
        steps = np.array(list(_steps(np.bincount(sizes), capacity)), np.int64).reshape(-1, 3)
        self._first_rows, rows, self._each = steps.T.copy()
        self._first_ranks = (rows * self._each).cumsum() - rows * self._each
        # Between two of these bounds, all rows have had the same steps.
        self._bounds = np.unique([0, *self._first_rows, *(self._first_rows + rows)])
        firsts = self._bounds.searchsorted(self._first_rows)
        counts = self._bounds.searchsorted(self._first_rows + rows) - firsts
        runs, numbers = spans(firsts, counts), np.arange(len(steps)).repeat(counts)
        self._steps = numbers[np.lexsort((-numbers, runs))]
        self._offsets = np.append(0, np.bincount(runs).cumsum())

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def ranks_in(self, rows: Integers) -> tuple[Integers, Integers]:
        """The items of each row in turn, smallest first, and the place in `rows` of each's row."""
        runs = self._bounds.searchsorted(rows, side="right") - 1
        counts = self._offsets[runs + 1] - self._offsets[runs]
        steps = self._steps[spans(self._offsets[runs], counts)]
        places, each = np.arange(len(rows)).repeat(counts), self._each[steps]
        firsts = self._first_ranks[steps] + (rows[places] - self._first_rows[steps]) * each
        return spans(firsts, each), places.repeat(each)


def _steps(histogram: Integers, capacity: int) -> Iterator[tuple[int, int, int]]:
    """For each step, its first row, its number of rows, and how many items each of those gets."""
    # Runs of rows by their free space, with a first row and a count. The last has the unused rows.
    runs = [(capacity, 0, int(histogram.sum()))]
    for size in histogram.nonzero()[0][::-1].tolist():
        left = int(histogram[size])
        while left:
            space, first, count = runs.pop(bisect_left(runs, (size,)))
            # A row that fits best still does after it has taken an item, until no more will fit.
            each = min(space // size, left)
            rows = min(count, left // each)
            left -= rows * each
            if rows < count:
                insort(runs, (space, first + rows, count - rows))
            if space > each * size:
                insort(runs, (space - each * size, first, rows))
            yield first, rows, each
