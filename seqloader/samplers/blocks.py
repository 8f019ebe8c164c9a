"""Datasets that are fetched a block at a time, and where their blocks lie in a composite.

A plain shuffle would fetch each block again and again, so the shuffles ask here for the blocks, and
keep to a few at a time. `orders/lanes.py` has that order, and says what a lane is.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence, Sized
from itertools import pairwise
from typing import Any, cast

import numpy as np
from torch.utils.data import Subset

from seqloader.base.messages import format_bytes, warn
from seqloader.orders.lanes import LANES, Blocks, Chained, Serial, in_lanes, lanes_for, working_set
from seqloader.orders.order import MAX_STORED, Indices, Integers, as_array, from_start, spans
from seqloader.orders.seeded import shuffled
from seqloader.reading.composites import (
    Joined,
    Routed,
    fold_joins,
    structure_of,
    types_in,
    unwrapped,
    walk,
)

_POSITIONS_SAMPLED = 2048


class BlockSource(ABC):
    """A dataset that is read in blocks, which may have to be fetched into a cache."""

    blocks: Blocks
    ends: Integers  # the index after each block's last sample
    is_fetched: bool  # if not, every sample is as near as any other
    cache_limit: int
    layout: str  # tells its files' order and its blocks from any others

    @abstractmethod
    def fetch_ahead(self, numbers: Sequence[int]) -> None:
        """Start fetching the blocks that are read next, in that order, and let go of others."""

    @abstractmethod
    def check_room(self, lanes: int, others: Sequence["BlockSource"]) -> None:
        """Raise unless its cache can hold a shuffle in that many lanes, beside those of others.

        It is itself among `others` once for each further shuffle of it.
        """

    @abstractmethod
    def reduce_for_worker(self, is_near: bool = True) -> tuple[Any, ...]:
        """`__reduce__` with the credentials. `is_near` says that the worker is on this machine."""

    @abstractmethod
    def findings(self) -> list[tuple[str, bool, str]]:
        """Its lines in `explain()`."""

    @abstractmethod
    def place_of(self, index: int) -> str:
        """A sample's file, and its key, line or row in that. Nothing is fetched to find it."""


class Runs(Sized):
    """A stage whose items are each made of a run of its source's, in order, as batches are."""

    sequence: Any
    shows_blocks = True  # if not, there is no telling where the blocks of its source are

    @abstractmethod
    def runs(self, positions: Integers) -> tuple[Integers, Integers]:
        """The first of the source's items that each of these is made of, and how many."""

    @abstractmethod
    def count_before(self, positions: Integers) -> Integers:
        """How many of its items begin before each of these positions in the source."""


def has_fetched_runs(dataset: Any) -> bool:
    """Whether it has a `Runs` stage over something that is fetched."""
    return any(isinstance(part, Runs) and fetched_sources(part) for part in walk(dataset))


def fetched_sources(dataset: Any) -> list[BlockSource]:
    """The parts of a dataset that have to be fetched, each once."""
    return [source for source in _block_sources(dataset) if source.is_fetched]


def describe_blocks(dataset: Any) -> str:
    """What a state checks in order to tell that its indices and its shuffle mean the same."""
    return "; ".join(source.layout for source in _block_sources(dataset))


def _block_sources(dataset: Any) -> list[BlockSource]:
    if not any(BlockSource in cls.__mro__ for cls in types_in(dataset)):
        return []
    parts = (part for part in walk(dataset) if isinstance(part, BlockSource))
    return list({id(part): part for part in parts}.values())


def blocks_of(dataset: Any, is_frozen: bool = False) -> Blocks | None:
    """A dataset's blocks, or None if it has none to fetch or there is no telling where they are."""
    return _blocks_of(dataset, is_frozen) if fetched_sources(dataset) else None


def reads_of(dataset: Any, positions: Integers) -> Iterator[tuple[BlockSource, Integers]]:
    """The indices that reading these positions would ask of each fetched part, in their order."""
    dataset = unwrapped(dataset)
    if not len(positions):
        return
    if isinstance(dataset, BlockSource) and dataset.is_fetched:
        yield dataset, from_start(positions, int(dataset.ends[-1]))
    if isinstance(dataset, Runs) and dataset.shows_blocks:
        read = spans(*dataset.runs(from_start(positions, len(dataset))))
        firsts = np.unique(read, return_index=True)[1]  # windows overlap
        yield from reads_of(dataset.sequence, read[np.sort(firsts)])
    if isinstance(structure := structure_of(dataset), Routed):
        for number, its, _ in structure.route_rows(from_start(positions, len(dataset))):
            yield from reads_of(structure.sources[number], np.asarray(its))


def _blocks_of(dataset: Any, is_frozen: bool) -> Blocks | None:
    """`is_frozen` says that the stages' orders stay as they are now, as under a `Subset`."""
    dataset = unwrapped(dataset)
    if isinstance(dataset, BlockSource):
        return dataset.blocks if dataset.is_fetched else None
    if isinstance(dataset, Runs):
        return _of_runs(dataset) if dataset.shows_blocks and len(dataset) else None
    structure, is_frozen = structure_of(dataset), is_frozen or isinstance(dataset, Subset)
    if not isinstance(structure, Routed):
        return None
    if not is_frozen and getattr(dataset, "is_shuffled_in_lanes", False):
        if not dataset.item_bytes:
            return _shuffled(len(dataset))
        return (Serial if dataset.is_serial else Chained).shuffled(len(dataset), dataset.item_bytes)
    parts = [_blocks_of(source, is_frozen) for source in structure.sources]
    if isinstance(structure, Joined):
        if structure.nesting:
            return cast(Blocks | None, fold_joins(structure.nesting, parts, _joined))
        return _joined(parts, structure.bounds.tolist())
    if (first := next(filter(None, parts), None)) is None:
        return None
    if (indices := structure.route_rows(None)[0].positions) is None:
        return first
    if not first.is_shuffled:
        return _gathered(first, indices)
    # Of a frozen chain, only serial items are shuffled, and a list may have them in any order.
    is_scattered = is_frozen and not isinstance(indices, range)
    return None if is_scattered else first._replace(counts=np.array([len(dataset)]))


def _of_runs(stage: Runs) -> Blocks | None:
    """An item counts as in the block where it begins."""
    # Even if it is frozen, a shuffle below has put the source in lanes.
    if (inner := _blocks_of(stage.sequence, is_frozen=False)) is None:
        return None
    if inner.is_shuffled:
        sources = [
            source for source in fetched_sources(stage.sequence) if source.blocks.counts.any()
        ]
        each = max(its.blocks.sizes.sum() / its.blocks.counts.sum() for its in sources)
        each = inner.item_bytes if isinstance(inner, Chained) else each
        return Serial.shuffled(len(stage), int(each * len(stage.sequence) / len(stage)))
    if inner.members is not None and (np.diff(inner.members) < 0).any():
        return None
    counts = np.diff(stage.count_before(inner.counts.cumsum()), prepend=0)
    used = counts.nonzero()[0]
    return Chained(counts[used], np.add.reduceat(inner.sizes * (inner.counts > 0), used))


def _shuffled(length: int) -> Blocks:
    return Blocks(np.array([length]), np.zeros(1, np.int64), is_shuffled=True)


def _gathered(inner: Blocks, indices: Any) -> Blocks | None:
    ends = inner.counts.cumsum()
    if isinstance(indices, range) and indices.step > 0 and inner.members is None:
        taken = np.clip(-((indices.start - ends) // indices.step), 0, len(indices))
        return inner._replace(counts=np.diff(taken, prepend=0))
    if not len(indices) or (len(indices) > MAX_STORED and not hasattr(indices, "__setitem__")):
        return None  # an order that is computed since it is too large to store
    places = from_start(as_array(indices).astype(np.int64), int(ends[-1]))
    if inner.members is not None:
        places = inner.members.argsort()[places]
    owners = ends.searchsorted(places, "right")
    counts = np.bincount(owners, minlength=len(ends))
    return inner._replace(counts=counts, members=owners.argsort(kind="stable"))


def _joined(parts: list[Blocks | None], offsets: list[int]) -> Blocks | None:
    """The blocks of several datasets. One that has none is cut like the first that has."""
    if (model := next(filter(None, parts), None)) is None:
        return None
    count, size = int(model.counts.max(initial=1)), int(model.sizes.max(initial=1))
    found, bounds = [], list(pairwise(offsets))
    for part, (start, stop) in zip(parts, bounds, strict=True):
        counts = np.diff(np.append(np.arange(start, stop, count), stop))
        found.append(part or Blocks(counts, counts * size // count))
    if any(part.is_shuffled for part in found):
        return None
    members = None
    if any(part.members is not None for part in found):
        members = np.arange(offsets[-1])
        for part, (start, stop) in zip(found, bounds, strict=True):
            if part.members is not None:
                members[start:stop] = start + part.members
    counts, sizes = (np.concatenate([part[field] for part in found]) for field in (0, 1))
    kind = Chained if Chained in map(type, found) else Blocks
    return kind(counts, sizes, members)


def shuffle_of(dataset: Any, seed: int, epoch: int, ranks: int = 1) -> Indices:
    """A dataset's shuffled order for that many ranks. It follows the blocks, if it has any."""
    if (blocks := blocks_of(dataset)) is None:
        return shuffled(len(dataset), seed, epoch)
    return in_lanes(blocks, lanes_for(ranks, blocks), seed, epoch)


def check_room(dataset: Any, ranks: int = 1, arranged_for: int | None = None) -> None:
    """Refuse to shuffle through a cache that is too small. A machine is taken to read 8 lanes."""
    if not (sources := fetched_sources(dataset)):
        return
    lanes = lanes_for(arranged_for or ranks, blocks := blocks_of(dataset))
    read_here = lanes // math.gcd(lanes, ranks)
    if isinstance(blocks, Serial):  # each of whose lanes is a stretch of a whole shuffle
        read_here *= LANES
        runs = [part.sequence for part in walk(dataset) if isinstance(part, Runs)]
        if read_here > LANES:  # or a mix of them has seen to it
            check_room_to_mix([each for each in runs if not has_fetched_runs(each)], read_here)
    else:
        read_here = max(read_here, lanes if lanes < 2 * LANES else LANES)
    for source in sources:
        source.check_room(read_here, ())
    if blocks is None:
        warn_of_blind_shuffle(dataset)


def check_room_to_mix(datasets: Sequence[Any], lanes: int = LANES) -> None:
    """The same for datasets that are each shuffled apart, and read at the same time."""
    parts: dict[BlockSource, list[Any]] = {}
    for dataset in datasets:
        for source in fetched_sources(dataset)[:1]:
            parts.setdefault(source, []).append(dataset)
    shuffles = [source for source in parts for _ in range(_count_shuffles(source, parts[source]))]
    for source in parts:
        (others := shuffles.copy()).remove(source)
        source.check_room(lanes, others)


def warn_of_blind_shuffle(dataset: Any) -> None:
    """For the shuffle of a dataset that has no `blocks_of`."""
    warn_if_scattered(dataset, "This shuffle", "Shuffle only once, after any concat")


def warn_if_scattered(dataset: Any, reader: str, cure: str) -> None:
    """For a reader that takes items from all over a dataset: warn unless the cache holds it."""
    for source, size in _bytes_under(dataset).items():
        if size > source.cache_limit:
            warn(
                f"{reader} cannot keep to the blocks of {source!r}, and the cache_limit of "
                f"{format_bytes(source.cache_limit)} does not hold them, so each will be fetched "
                f"many times. {cure}, or give the cache room for all of the data."
            )


def _count_shuffles(source: BlockSource, parts: Sequence[Any]) -> int:
    """How many whole shuffles' room those of some parts of one source take. Small ones add up."""
    if len(parts) == 1 or not (whole := working_set(source.blocks.sizes, LANES)):
        return 1
    return max(1, round(sum(min(1, _bytes_under(part)[source] / whole) for part in parts)))


def _bytes_under(dataset: Any) -> Counter[BlockSource]:
    """About how much of each fetched part a dataset lies in, judged by some of its items."""
    found = Counter[BlockSource]()
    length = len(dataset) if fetched_sources(dataset) else 0
    positions = np.linspace(0, length - 1, min(length, _POSITIONS_SAMPLED)).astype(np.int64)
    reads: dict[BlockSource, list[Integers]] = {}
    for source, indices in reads_of(dataset, positions):
        reads.setdefault(source, []).append(source.ends.searchsorted(indices, "right"))
    for source, its in reads.items():
        numbers, (counts, sizes) = np.concatenate(its), source.blocks[:2]
        used = (sizes[numbers] / counts[numbers]).sum() * length / len(positions)
        found[source] = int(min(sizes.sum(), max(used, sizes[np.unique(numbers)].sum())))
    return found
