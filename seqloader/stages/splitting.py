"""Which part of a split each item goes to, when labels are to be spread or groups kept whole."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from seqloader.base.messages import type_name
from seqloader.base.seeding import SeedStream
from seqloader.orders.computed import Integers
from seqloader.orders.seeded import permutation
from seqloader.reading.fields import samples_of, values_of


def assign_parts(
    sequence: Any, counts: list[int], shares: list[float], seed: int, stratify: Any, group: Any
) -> Integers:
    """The number of each item's part, by `stratify=`, `group=` or both."""
    labels, groups = _codes("stratify", stratify, sequence), _codes("group", group, sequence)
    if groups is None:
        assert labels is not None
        return _spread(_by_label(labels, seed), counts)
    sizes = np.bincount(groups)
    if len(sizes) < (needed := np.count_nonzero(shares)):
        raise ValueError(
            f"There are only {len(sizes)} groups for {needed} parts. Ask for fewer parts, or "
            "group by something finer."
        )
    strata = np.zeros(len(sizes), np.int64) if labels is None else _rarest(labels, groups)
    return _deal(_by_label(strata, seed), sizes, shares)[groups]


def _by_label(labels: Integers, seed: int) -> Integers:
    """The positions with those of each label together, and otherwise in a random order."""
    turns = permutation(int(labels.max(initial=0)) + 1, SeedStream.SPLIT, seed, 1)
    order = permutation(len(labels), SeedStream.SPLIT, seed, 2)
    return order[turns[labels[order]].argsort(kind="stable")]


def _spread(order: Integers, counts: Sequence[int]) -> Integers:
    """Each part, the smallest first, takes evenly spaced items of what is left of the order."""
    parts = np.empty(len(order), np.int64)
    for part in np.argsort(counts, kind="stable"):
        if count := counts[part]:
            places = (2 * np.arange(count) + 1) * len(order) // (2 * count)
            parts[order[places]] = part
            order = np.delete(order, places)
    return parts


def _deal(order: Integers, sizes: Integers, shares: Sequence[float]) -> Integers:
    """Each group in turn goes to the part that is furthest behind its share.

    The choice does not depend on the group's own size, so no part is given the large ones.
    """
    queue, dealt = [(0.0, part) for part, share in enumerate(shares) if share], []
    for size in sizes[order].tolist():
        progress, part = queue[0]
        heapq.heapreplace(queue, (progress + size / shares[part], part))
        dealt.append(part)
    parts = np.empty(len(order), np.int64)
    parts[order] = dealt
    return parts


def _rarest(labels: Integers, groups: Integers) -> Integers:
    """For each group, whichever of its labels is rarest overall, as a rank."""
    ranks = np.bincount(labels).argsort(kind="stable").argsort()
    rarest = np.full(int(groups.max()) + 1, len(ranks), np.int64)
    np.minimum.at(rarest, groups, ranks[labels])
    return rarest


def _codes(name: str, given: Any, sequence: Any) -> Integers | None:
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
    numbers: dict[Any, int] = {}
    try:
        values = given.tolist() if hasattr(given, "tolist") else given
        codes = np.fromiter((numbers.setdefault(_key(v), len(numbers)) for v in values), np.int64)
    except TypeError as error:
        if "unhashable" not in str(error):
            raise
        raise TypeError(
            f"{name} needs one label for each item, such as a number, a string or a tuple: {error}"
        ) from error
    if len(codes) != len(sequence):
        raise ValueError(f"{name} has {len(codes)} labels for {len(sequence)} items.")
    for label in numbers:
        if isinstance(label, float) and (label != label or (name == "stratify" and label % 1)):
            raise ValueError(
                f"{name} has the label {label}. Fill in missing labels, and put continuous ones "
                "into bins, as np.digitize does."
            )
    return codes


def _key(label: Any) -> Any:
    """A label that is equal to others by value, as a tensor is not."""
    if type(label) is tuple:
        return tuple(map(_key, label))
    return label.tolist() if hasattr(label, "tolist") else label
