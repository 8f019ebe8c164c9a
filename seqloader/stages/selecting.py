"""The stage behind `split` and `filter`, which keeps the same samples in every epoch.

A gather keeps positions, so after a shuffle it would hold other samples in each epoch, and a
validation set would leak into training. A selection remembers its samples by their identities,
which are their positions before any shuffle, and looks up where each epoch has put them.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from seqloader.base.messages import type_name
from seqloader.base.stored import fields, stored_as
from seqloader.orders.order import Integers, Order, order_field
from seqloader.reading.composites import Wrapper, label_of, sources_of
from seqloader.reading.fields import samples_of, values_of
from seqloader.stages.base import Identity, Reordering
from seqloader.stages.epochs import is_reshuffled
from seqloader.stages.mapping import Map
from seqloader.stages.shuffling import PerEpoch, Shuffle


@stored_as("Selection")
class Selection(PerEpoch):
    """The items that are now at `positions`. It keeps those very items when their order changes."""

    _stored = fields(kept=order_field("_kept"))

    def __init__(self, sequence: Any, positions: Order, count: int, label: str) -> None:
        self._kept = Order(partial(_identities_at, positions, sequence))
        super().__init__(sequence, count, label)

    def parameters(self) -> Sequence[Any]:
        return self._kept, *super().parameters()

    def for_epoch(self, epoch: int) -> Self:
        # Staying the same object lets a cache that comes after it keep its contents.
        return super().for_epoch(epoch) if is_reshuffled(self.sequence) else self

    def _order(self, epoch: int) -> Order:
        return Order(partial(_places_of, self._kept, self.sequence))


def check_selectable(sequence: Any, verb: str) -> None:
    """Refuse to select from a sequence that holds other items in each epoch."""
    while is_reshuffled(sequence):
        if not _keeps_its_items(sequence):
            raise ValueError(
                f"Cannot {verb} after {label_of(sequence)}, which holds other items in each epoch. "
                f"{verb.capitalize()} before the shuffle, the mix or the packing."
            )
        [sequence] = sources_of(sequence)


def _keeps_its_items(stage: Any) -> bool:
    if isinstance(stage, Shuffle | Selection | Identity | Wrapper):
        return True
    return isinstance(stage, Map) and len(stage.sources) == 1


def identities(sequence: Any) -> NDArray[np.int64]:
    """For each item, its position before any shuffle."""
    if not is_reshuffled(sequence):
        return np.arange(len(sequence))
    inner = identities(sources_of(sequence)[0])
    return inner[np.asarray(sequence.indexes)] if isinstance(sequence, Reordering) else inner


def _identities_at(positions: Order, sequence: Any) -> NDArray[np.int64]:
    return identities(sequence)[np.asarray(positions)]


def _places_of(kept: Order, sequence: Any) -> NDArray[np.int64]:
    return np.isin(identities(sequence), kept, kind="table").nonzero()[0]


def label_codes(name: str, given: Any, sequence: Any) -> Integers | None:
    """A number for each item's label, counting the labels as they first appear."""
    if given is None:
        return None
    if isinstance(given, str):
        given = values_of(sequence, given)
    elif callable(given):
        given = map(given, samples_of(sequence))
    if isinstance(given, Mapping | set) or not isinstance(given, Iterable):
        raise TypeError(
            f"{name} must be a label for each item, a field's name or a function of an item, not "
            f"a {type_name(given)}"
        )
    numbers: dict[Hashable, int] = {}
    values = given.tolist() if hasattr(given, "tolist") else given
    codes = np.fromiter(_numbered(name, values, numbers), np.int64)
    if len(codes) != len(sequence):
        raise ValueError(f"{name} has {len(codes)} labels for {len(sequence)} items.")
    for label in numbers:
        if isinstance(label, float) and (label != label or (name == "stratify" and label % 1)):
            raise ValueError(
                f"{name} has the label {label}. Fill in missing labels, and put continuous ones "
                "into bins, as np.digitize does."
            )
    return codes


def _numbered(name: str, labels: Iterable[Any], numbers: dict[Hashable, int]) -> Iterator[int]:
    for label in labels:
        try:
            yield numbers.setdefault(_key(label), len(numbers))
        except TypeError as error:
            raise TypeError(
                f"{name} needs one label for each item, such as a number, a string or a tuple: "
                f"{error}"
            ) from error


def _key(label: Any) -> Any:
    """A label that is equal to others by value, as a tensor is not."""
    if type(label) is tuple:
        return tuple(map(_key, label))
    return label.tolist() if hasattr(label, "tolist") else label
