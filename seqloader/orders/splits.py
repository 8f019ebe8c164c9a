"""Which part of a split each item goes to, when labels are to be spread or groups kept whole.

Labels and groups come here as numbers, counted from 0 in the order in which they first appear.
"""

import heapq
import math
from collections.abc import Sequence

import numpy as np

from seqloader.base.seeding import SeedStream
from seqloader.orders.order import Integers
from seqloader.orders.seeded import permutation


def apportion(weights: Sequence[float], total: int) -> list[int]:
    """Whole shares that add up to `total`, with the largest remainders rounded up."""
    exact = np.asarray(weights, float) / math.fsum(weights) * total
    counts = np.floor(exact).astype(int)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return [int(count) for count in counts]


def assign_parts(
    labels: Integers | None,
    groups: Integers | None,
    counts: list[int],
    shares: list[float],
    seed: int,
) -> Integers:
    """The number of each item's part, given the numbers of its label, its group or both."""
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
