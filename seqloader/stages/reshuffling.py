"""The stages whose order can change with the epoch."""

import copy
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Subset

from seqloader.base.seeding import SeedStream
from seqloader.compat.tags import stored_as
from seqloader.orders.order import Order
from seqloader.orders.seeded import permutation, shuffled
from seqloader.reading.composites import Wrapper, label_of, sources_of, walk
from seqloader.samplers.blocks import Blocks, blocks_of
from seqloader.samplers.lanes import LANES, check_room, check_room_to_mix, in_lanes
from seqloader.stages.base import Identity, Reordering, Stage
from seqloader.stages.joining import Concat
from seqloader.stages.mapping import Map

Names = tuple[Hashable, ...]  # of a mix's sources, if they were given as a dict


class _PerEpoch(Reordering):
    """A reordering for each epoch, worked out at the first read so that building it is free."""

    def __init__(self, sequence: Any, length: int, label: str) -> None:
        self.sequence = sequence
        self.label = label
        self._length = length
        self.indexes = self._order(0)

    def __len__(self) -> int:
        return self._length

    def parameters(self) -> Sequence[Any]:
        return self.label, self._length, self.indexes

    def for_epoch(self, epoch: int) -> Self:
        clone = copy.copy(self)
        clone.indexes = self._order(epoch)
        return clone

    @abstractmethod
    def _order(self, epoch: int) -> Order: ...


@stored_as("Shuffle")
class Shuffle(_PerEpoch):
    """All the items, in an order that depends on the seed and the epoch."""

    reshuffles = True
    _blocks: Blocks | None = None

    def __init__(self, sequence: Any, seed: int) -> None:
        self.seed = seed
        if (blocks := blocks_of(sequence)) is not None:
            check_room(sequence)
            self._blocks, self.is_shuffled_in_lanes = blocks, True
        super().__init__(sequence, len(sequence), f"shuffle(seed={seed})")

    def parameters(self) -> Sequence[Any]:
        return self.seed, *super().parameters()

    def _order(self, epoch: int) -> Order:
        if self._blocks is not None:
            return Order(partial(in_lanes, self._blocks, LANES, self.seed, epoch))
        return Order(partial(shuffled, len(self), self.seed, epoch))


@stored_as("Mix")
class Mix(_PerEpoch):
    """`counts[n]` items of source n, all in a random order."""

    distinct = False
    reshuffles = True
    names: Names = ()

    def __init__(self, sources: Concat, counts: Sequence[int], seed: int, names: Names) -> None:
        self.seed, self.names = seed, names
        self._draw = partial(_mix_order, sources.starts, counts, seed)
        if any(blocks := list(map(blocks_of, sources.sources))):
            check_room_to_mix(sources.sources)
            self._draw, self.is_shuffled_in_lanes = partial(self._draw, blocks=blocks), True
        shares = map("{}: {:,}".format, names, counts) if names else map("{:,}".format, counts)
        super().__init__(sources, sum(counts), f"mix({', '.join(shares)}; seed={seed})")

    def parameters(self) -> Sequence[Any]:
        return self.seed, self._draw, *super().parameters()

    def _order(self, epoch: int) -> Order:
        return Order(partial(self._draw, epoch))


@stored_as("Selection")
class Selection(_PerEpoch):
    """The items that are now at `positions`. It keeps those very items when their order changes."""

    def __init__(self, sequence: Any, positions: Order, count: int, label: str) -> None:
        self._kept = Order(partial(_identities_at, positions, sequence))
        super().__init__(sequence, count, label)

    def parameters(self) -> Sequence[Any]:
        return self._kept, *super().parameters()

    def for_epoch(self, epoch: int) -> Self:
        # Staying the same object lets a cache that comes after it keep its contents.
        return super().for_epoch(epoch) if _is_reshuffled(self.sequence) else self

    def _order(self, epoch: int) -> Order:
        return Order(partial(_places_of, self._kept, self.sequence))


def check_selectable(sequence: Any, verb: str) -> None:
    """Refuse to select from a sequence that holds other items in each epoch."""
    while _is_reshuffled(sequence):
        if not _keeps_its_items(sequence):
            raise ValueError(
                f"Cannot {verb} after {label_of(sequence)}, which holds other items in each epoch. "
                f"{verb.capitalize()} before the shuffle, the mix or the packing."
            )
        [sequence] = sources_of(sequence)


def shuffling_seeds(sequence: Any) -> list[int]:
    return [part.seed for part in walk(sequence) if isinstance(part, Shuffle | Mix)]


def stage_settings(sequence: Any) -> str:
    stages = (part for part in walk(sequence) if isinstance(part, Stage))
    return "; ".join(filter(None, (stage.settings() for stage in stages)))


def mixed_counts(sequence: Any) -> list[tuple[int, int]]:
    """For each source of each mix, how many items an epoch takes of it, and how many it has."""
    mixes = (part._draw.args for part in walk(sequence) if isinstance(part, Mix))
    return [
        (int(count), stop - start)
        for starts, counts, _ in mixes
        for count, (start, stop) in zip(counts, pairwise(starts), strict=True)
    ]


def moves_with_the_epoch(sequence: Any) -> bool:
    """Whether `at_epoch` puts other samples at its indices."""
    return _is_reshuffled(sequence, stop_at=Subset)


def _is_reshuffled(sequence: Any, stop_at: type | tuple[()] = ()) -> bool:
    return any(isinstance(part, Stage) and part.reshuffles for part in walk(sequence, stop_at))


def _keeps_its_items(stage: Any) -> bool:
    if isinstance(stage, Shuffle | Selection | Identity | Wrapper):
        return True
    return isinstance(stage, Map) and len(stage.sources) == 1


def identities(sequence: Any) -> NDArray[np.int64]:
    """For each item, its position before any shuffle."""
    if not _is_reshuffled(sequence):
        return np.arange(len(sequence))
    inner = identities(sources_of(sequence)[0])
    return inner[np.asarray(sequence.indexes)] if isinstance(sequence, Reordering) else inner


def _identities_at(positions: Order, sequence: Any) -> NDArray[np.int64]:
    return identities(sequence)[np.asarray(positions)]


def _places_of(kept: Order, sequence: Any) -> NDArray[np.int64]:
    return np.isin(identities(sequence), kept, kind="table").nonzero()[0]


@stored_as("mix_order")
def _mix_order(
    starts: list[int],
    counts: Sequence[int],
    seed: int,
    epoch: int,
    blocks: Sequence[Blocks | None] = (),
) -> NDArray[np.int64]:
    shares = []
    for number, ((start, stop), count) in enumerate(zip(pairwise(starts), counts, strict=True)):
        if blocks and (its := blocks[number]):
            order = np.asarray(in_lanes(its, LANES, seed, epoch, number + 1)[:count], np.int64)
        else:
            order = permutation(stop - start, SeedStream.MIX, seed, epoch, number + 1)
        # Cycling through a permutation repeats no item of a source before all the others have come.
        shares.append(start + np.resize(order, count))
    blend: NDArray[np.int64] = np.concatenate(shares)
    if not blocks:
        return blend[permutation(len(blend), SeedStream.MIX, seed, epoch, 0)]
    # Only the sources' turns are shuffled, so that each keeps its order in each lane.
    for lane in range(LANES):
        items = blend[lane::LANES]
        owners = np.searchsorted(starts, items, "right")
        turns = owners[permutation(len(items), SeedStream.MIX, seed, epoch, 0, lane)]
        items[turns.argsort(kind="stable")] = items.copy()
    return blend
