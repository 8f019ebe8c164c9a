"""State methods for an iterable that has none."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Self

from torch.utils.data import DataLoader

from seqloader.reports import warn
from seqloader.resuming.versions import VERSION, check_version


class Replayed:
    """It counts the items, and resumes by reading that many again."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self._iterable = iterable
        self._count = [0]
        self._to_skip = 0

    def __iter__(self) -> Iterator[Any]:
        items, self._count, self._to_skip = iter(self._iterable), [self._to_skip], 0
        if self._count[0]:
            next(islice(items, self._count[0] - 1, None), None)
        return _Counting(items, self._count)

    def state_dict(self) -> dict[str, Any]:
        return {"version": VERSION, "replayed": self._count[0]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state == {}:
            return
        check_version(state, f"wrapper around a {type(self._iterable).__name__}", ["replayed"])
        self._to_skip = state["replayed"]
        self._count = [self._to_skip]
        if self._to_skip and isinstance(self._iterable, DataLoader):
            warn(
                "torch's DataLoader has no state, so it is read again up to the saved count. If it "
                "shuffles, samples will be repeated and missed. Use seqloader's DataLoader."
            )


class _Counting:
    def __init__(self, items: Iterator[Any], count: list[int]) -> None:
        self._items = items
        self._count = count

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            item = next(self._items)
        except StopIteration:
            self._end_epoch()
            raise
        self._count[0] += 1
        return item

    def _end_epoch(self) -> None:
        self._count[0] = 0
