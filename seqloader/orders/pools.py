"""The orders by length of a dataset that is fetched in blocks. Users rely on them never changing.

A sort of the whole would put samples of any blocks in a batch. So the blocks are dealt at random
into pools, each as large as one rank's windows in a shuffle, and samples are sorted within a pool.
The pools' batches are laid end to end, and each rank takes one stretch of them.
"""

import numpy as np

from seqloader.base.seeding import SeedStream
from seqloader.orders import lanes
from seqloader.orders.lanes import Blocks
from seqloader.orders.order import Integers
from seqloader.orders.seeded import permutation


def in_pools(
    blocks: Blocks, ranks: int, first: int, seed: int, *counters: int
) -> tuple[Integers, Integers]:
    """The turn of each sample's block, and the pool at each turn. Sample `first` has turn 0."""
    owners = np.arange(len(blocks.counts)).repeat(blocks.counts)
    if blocks.members is not None:
        owners[blocks.members] = owners.copy()
    used = lanes.shuffled_blocks(blocks, seed, *counters)
    used = np.roll(used, -int((used == owners[first]).argmax()))
    turns = np.zeros(len(blocks.counts), np.int64)
    turns[used] = np.arange(len(used))
    # A block that is larger than a window takes up one lane, as it does in a shuffle.
    weights = blocks.sizes[used].clip(1, lanes.WINDOW_BYTES)
    total, room = int(weights.sum()), lanes.WINDOW_BYTES * lanes.lanes_for(ranks) // ranks
    count = -(-total // room)
    pools = (weights.cumsum() - weights) // -(-total // count)
    return turns[owners], np.unique(pools, return_inverse=True)[1]


def shuffled_within(groups: Integers, seed: int, *counters: int) -> Integers:
    """The positions of each group in turn, in a random order."""
    return by_group(permutation(len(groups), SeedStream.LENGTHS, seed, *counters), groups)


def by_group(positions: Integers, groups: Integers) -> Integers:
    """The positions of each group in turn, in the order that they have."""
    small = groups.astype(np.min_scalar_type(groups.max(initial=0)))  # which numpy sorts by radix
    return positions[small[positions].argsort(kind="stable")]


def batch_turns(pools: Integers, ranks: int, seed: int, *counters: int) -> Integers:
    """The batches of all ranks in turn, given each one's pool. Batch 0, of pool 0, stays first."""
    order = shuffled_within(pools, seed, *counters)
    return in_stretches(np.concatenate([order[order == 0], order[order != 0]]), ranks)


def in_stretches(items: Integers, ranks: int) -> Integers:
    """The items in such an order that a rank which takes every nth gets one stretch of them."""
    dealt = np.empty_like(items)
    dealt[(np.arange(len(items)) % ranks).argsort(kind="stable")] = items
    return dealt
