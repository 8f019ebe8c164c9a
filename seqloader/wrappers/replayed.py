"""State methods for an iterable that has none."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

from torch.utils.data import DataLoader

from seqloader.compat.tags import stored_as
from seqloader.pipeline.pipeline import Pipeline
from seqloader.reports import warn
from seqloader.resuming.samplers import layers_of
from seqloader.resuming.versions import VERSION, check_version


@dataclass
class Place:
    epoch: int = 0  # the one under way, or else the next
    position: int = 0  # in it, after the last delivery
    has_begun: bool = False

    def for_next_pass(self) -> "Place":
        """The same if it has only been loaded or set, and otherwise the start of the next epoch."""
        epoch, position = (self.epoch + 1, 0) if self.has_begun else (self.epoch, self.position)
        return Place(epoch, position, has_begun=True)

    def set_to(self, epoch: int) -> "Place":
        return self if epoch == self.epoch and not self.has_begun else Place(epoch)

    def end(self) -> None:
        if self.has_begun:
            self.epoch, self.position, self.has_begun = self.epoch + 1, 0, False


@stored_as("Replayed")
class Replayed:
    """It counts the items, and resumes by reading that many again. It moves a pipeline on."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self._iterable = iterable
        self._first_epoch = (iterable._epoch or 0) if isinstance(iterable, Pipeline) else 0
        self._place = Place(self._first_epoch)

    def __iter__(self) -> Iterator[Any]:
        iterable, place = self._iterable, self._place.for_next_pass()
        if isinstance(iterable, Pipeline) and place.epoch != self._first_epoch:
            iterable = iterable.epoch(place.epoch)
        items, self._place = iter(iterable), place
        if self._place.position:
            next(islice(items, self._place.position - 1, None), None)
        return _Counting(items, self._place)

    @property
    def epoch(self) -> int:
        return self._place.epoch

    def set_epoch(self, epoch: int) -> None:
        self._place = self._place.set_to(epoch)
        pass_epoch_on(self._iterable, epoch)

    def state_dict(self) -> dict[str, Any]:
        return {"version": VERSION, "epoch": self.epoch, "replayed": self._place.position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state == {}:
            return
        check_version(state, f"wrapper around a {type(self._iterable).__name__}", ["replayed"])
        self._place = Place(state["epoch"], state["replayed"])
        if state["replayed"] and isinstance(self._iterable, DataLoader):
            warn(
                "torch's DataLoader has no state, so it is read again up to the saved count. If it "
                "shuffles, samples will be repeated and missed. Use seqloader's DataLoader."
            )


def pass_epoch_on(loader: Any, epoch: int) -> None:
    """To the outermost that takes it: the loader, its batch sampler or its sampler."""
    if layer := [each for each in layers_of(loader) if hasattr(each, "set_epoch")]:
        layer[0].set_epoch(epoch)


class _Counting:
    def __init__(self, items: Iterator[Any], place: Place) -> None:
        self._items = items
        self._place = place

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            item = next(self._items)
        except StopIteration:
            self._end_epoch()
            raise
        self._place.position += 1
        return item

    def _end_epoch(self) -> bool:
        self._place.end()
        return True
