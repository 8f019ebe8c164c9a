"""The shuffle of a mix whose weights follow a schedule. Users rely on it never changing.

A shuffle of the whole would blend the schedule's phases, so each phase is shuffled in its place.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from torch.utils.data import Subset

from seqloader.base.stdlib import attributes_of
from seqloader.orders.mixture import in_phases
from seqloader.orders.order import Indices, as_array, from_start
from seqloader.reading.composites import (
    MANY_PARTS,
    Composite,
    Routed,
    label_of,
    sources_of,
    structure_of,
    types_in,
    unwrapped,
    walk,
)
from seqloader.samplers.blocks import blocks_of, shuffle_of


class Scheduled(ABC):
    """A sequence that may go through phases, which have to come in their order."""

    @abstractmethod
    def phase_starts(self) -> list[int] | None:
        """The positions at which a later phase starts in any epoch, or None if nothing may move."""


def has_schedule(dataset: object) -> bool:
    """Whether it is a mix with a schedule, is made of one, or has one as an attribute."""
    unvisited, seen = [dataset], set[int]()
    while unvisited:
        if id(part := unvisited.pop()) not in seen:
            seen.add(id(part))
            if isinstance(part, Scheduled) and part.phase_starts() != []:
                return True
            inner = _inner(part)
            if len(inner) <= MANY_PARTS or any(Scheduled in t.__mro__ for t in types_in(part)):
                unvisited += inner
    return False


def would_lose_schedule(culprit: str, cure: str) -> ValueError:
    return ValueError(f"{culprit} would put the phases of this mix's schedule out of order. {cure}")


def check_subsets(dataset: object) -> None:
    """Refuse a `Subset` that takes the phases out of order, as those of `random_split` do."""
    for part in walk(dataset):
        if isinstance(part, Subset) and has_schedule(part):
            _cuts(part)


def shuffle_in_phases(dataset: Sized, seed: int, epoch: int, ranks: int = 1) -> Indices:
    """`shuffle_of`, but no sample leaves its phase if the dataset has a schedule."""
    if not has_schedule(dataset):
        return shuffle_of(dataset, seed, epoch, ranks)
    cuts, blocks = _cuts(dataset), blocks_of(dataset)
    if cuts is None or not len(dataset) or (blocks and not blocks.is_shuffled):
        return range(len(dataset))  # which the mix has shuffled
    return in_phases(len(dataset), cuts, blocks, seed, epoch, ranks)


def _inner(dataset: object) -> Sequence[Any]:
    """A composite's sources, or else the sequences among the attributes of a user's dataset."""
    return sources_of(dataset) or [
        each
        for each in attributes_of(dataset).values()
        if hasattr(type(each), "__getitem__") and type(each).__dictoffset__
    ]


def _cuts(dataset: Any) -> list[int] | None:
    """Where the phases start in a dataset that has a schedule, or None if there is no telling."""
    if isinstance(dataset := unwrapped(dataset), Scheduled):
        return dataset.phase_starts()
    found = [(each, _cuts(each)) for each in _inner(dataset) if has_schedule(each)]
    if any(cuts is None for _, cuts in found):
        return None
    cuts = sorted(cut for _, its in found for cut in its or ())
    structure = structure_of(dataset)
    if isinstance(structure, Routed):
        first, *others = structure.route_rows(None)
        if first.positions is not None:
            return _gathered_cuts(dataset, cuts, first.positions, len(structure.sources[0]))
        if first.places is None or not others:  # no source comes after another
            return cuts
    elif type(structure) is Composite and len(structure.sources) == 1:
        return None  # such as batches, which keep order
    elif structure is None and all(len(each) == len(dataset) for each, _ in found):
        return cuts
    cure = "Make the mix the last step, or do not shuffle: the mix is shuffled already."
    raise would_lose_schedule(f"Shuffling this {label_of(dataset)}", cure)


def _gathered_cuts(dataset: object, cuts: list[int], indices: Any, length: int) -> list[int]:
    """Where the phases start among some indices into a source of that length."""
    if isinstance(indices, range) and indices.step > 0 and indices.start >= 0:
        return [bisect_left(indices, cut) for cut in cuts]
    if not len(indices):
        return []
    steps = np.diff(np.searchsorted(cuts, from_start(as_array(indices), length), "right"))
    if (steps < 0).any():
        cure = "Split the sources before you mix them, or sort the indices."
        raise would_lose_schedule(f"The indices of this {label_of(dataset)}", cure)
    return list(map(int, steps.nonzero()[0] + 1))
