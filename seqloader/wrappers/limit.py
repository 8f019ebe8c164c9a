"""`BatchLimit`: epochs of fewer batches."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral, Real
from typing import Any, Literal, Self

from seqloader.wrappers.base import LoaderWrapper, is_count

_MODES = ("first", "repeat", "continue")


class BatchLimit(LoaderWrapper):
    """Any iterable of batches, limited to `n` of them. Other attributes are the loader's.

    >>> short = BatchLimit(range(5), 2, mode="continue")
    >>> list(short), list(short), list(short)
    ([0, 1], [2, 3], [4, 0])

    Args:
        n: a count, or as a float a fraction of the loader's length, but at least one batch.
        mode: `"first"` ends each epoch after `n` batches. `"repeat"` cycles through copies of the
            same `n` for as long as the loader's epoch would last. `"continue"` gives epochs of
            exactly `n` that each go on where the last stopped, into the loader's next if need be.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        n: float,
        mode: Literal["first", "repeat", "continue"] = "first",
    ) -> None:
        super().__init__(loader)
        is_fraction = isinstance(n, Real) and not isinstance(n, Integral) and 0 < float(n) <= 1
        if not (is_count(n) or is_fraction):
            raise ValueError(f"n must be a positive integer, or a fraction up to 1.0, not {n!r}")
        if mode not in _MODES:
            raise ValueError(f'mode must be "first", "repeat" or "continue", not {mode!r}')
        self.n = n
        self.mode = mode
        if (is_fraction or mode == "repeat") and self._full_length() is None:
            raise ValueError(
                f"{f'n={n}' if is_fraction else f'mode={mode!r}'} needs a loader with a length, "
                f"and this {type(loader).__name__} has none."
            )
        self._ongoing: Iterator[Any] | None = None  # the loader's epoch, when it outlasts ours
        self._kept: list[Any] = []

    def __len__(self) -> int:
        if self.mode == "continue":
            return self._count() if self._full_length() != 0 else 0
        return len(self.loader) if self.mode == "repeat" else min(self._count(), len(self.loader))

    def __iter__(self) -> Iterator[Any]:
        if self.mode == "first":
            batches = iter(self.loader)
            return _Epoch(lambda _: next(batches), self._count())
        return _Epoch(self._repeat if self.mode == "repeat" else self._continue, len(self))

    def close(self) -> None:
        self._ongoing = None
        super().close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ongoing": None}

    def _full_length(self) -> int | None:
        try:
            return len(self.loader)
        except TypeError:
            return None

    def _count(self) -> int:
        if is_count(self.n):
            return int(self.n)
        return max(1, math.floor(round(self.n * len(self.loader), 6)))  # 0.29 × 100 is 28.99…

    def _continue(self, position: int) -> Any:
        if self._ongoing is not None:
            try:
                return next(self._ongoing)
            except StopIteration:
                pass
        self._ongoing = iter(self.loader)
        return next(self._ongoing)

    def _repeat(self, position: int) -> Any:
        count = min(self._count(), len(self.loader))
        while len(self._kept) <= position % count:
            self._kept.append(self._continue(position))
        if len(self._kept) == count:
            self._ongoing = None
        # A copy, or whatever the loop does to a batch in place would pile up.
        return copy.deepcopy(self._kept[position % count])


class _Epoch:
    """Unlike a generator, it goes on after an error, which counts as its batch."""

    def __init__(self, fetch: Callable[[int], Any], length: int) -> None:
        self._fetch: Callable[[int], Any] | None = fetch
        self._length = length
        self.position = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._fetch is None or self.position >= self._length:
            self._fetch = None  # which lets go of the loader's workers
            raise StopIteration
        self.position += 1
        return self._fetch(self.position - 1)
