"""Resuming an epoch on another number of ranks.

The ranks together go through one order from its start, a step at a time. So a description of that
order and one count say what is left, and any number of ranks can share that out.
"""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from seqloader.base.stored import stored_as
from seqloader.orders.order import ComputedIndices, Indices, Integers, pick
from seqloader.orders.seeded import shuffled
from seqloader.samplers import by_length
from seqloader.samplers.blocks import fetched_sources, shuffle_of
from seqloader.samplers.by_length import SortishSampler, TokenBatchSampler
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.layers import Layer, Sampling, is_ordinary
from seqloader.samplers.phases import has_schedule, shuffle_in_phases
from seqloader.samplers.shuffling import (
    BlockRandomSampler,
    Dealt,
    SeededRandomSampler,
    SeededSequentialSampler,
    ShardSampler,
    shuffled_data,
    turn_back,
)

# These orders take each sample once, and can be made again without the sampler that made them.
_PLAIN = ("range", "shuffled", "random")
# So can these, from the phases or the blocks of its dataset.
IN_PHASES = _SHUFFLED_PHASES, _RANDOM_PHASES = "shuffled in phases", "random in phases"
_SHUFFLED_BLOCKS, _RANDOM_BLOCKS = "shuffled in blocks", "random in blocks"
IN_BLOCKS = (_SHUFFLED_BLOCKS, _RANDOM_BLOCKS, *IN_PHASES)
_DRAWN = ("random", _RANDOM_BLOCKS, _RANDOM_PHASES)
_DRAWING_SAMPLERS = (WeightedRandomSampler.__name__, SubsetRandomSampler.__name__)


class WholeOrder(NamedTuple):
    """A description of the order that all ranks go through together in one epoch."""

    kind: str  # one of those, or the name and the settings of the sampler that makes it
    length: int  # in batches for a `TokenBatchSampler`, and otherwise in samples
    seed: int = 0
    epoch: int = 0
    ranks: int = 1  # the number for which its lanes, or a sampler by length, arranged it
    permutation: int | None = None  # the seed of a `randperm` that is applied on top

    @property
    def is_drawn(self) -> bool:
        """Whether it comes from a generator, and not from a seed and an epoch."""
        return self.kind in _DRAWN or self.kind.startswith(_DRAWING_SAMPLERS)

    def can_replace(self, other: "WholeOrder") -> bool:
        """Whether the two are of the same samples, and that one's sampler can make this one."""
        if {self.kind, other.kind} <= {*_PLAIN, *IN_BLOCKS}:
            return self.length == other.length
        return self.kind == other.kind and (
            self.length == other.length or self.ranks != other.ranks
        )


class Sharing(NamedTuple):
    """How a loader's sampler gives each rank its share of one order."""

    source: Any  # the innermost sampler
    ranks: int
    rank: int
    batch_size: int  # of one rank. It is 1 for a source that yields whole batches.
    drop_last: bool
    tail: str  # as for `ShardSampler`, or "even": pad only to give every rank as many steps

    def steps_left(self, order: WholeOrder, taken: int) -> int:
        """How many batches this rank has of what is left after `taken`."""
        steps, rest = divmod(self._share_size(order.length - taken), self.batch_size)
        return steps + (rest > 0 and not self.drop_last)

    def share(self, order: Indices, taken: int, has_lanes: bool, has_phases: bool) -> Indices:
        """This rank's samples of what is left: whole batches in turn, and then single samples.

        An order in lanes or phases is shared out in single samples, so that each rank keeps to some
        lanes, and all to one phase.
        """
        left = max(0, len(order) - taken)
        if has_phases:
            positions = range(taken + self.rank, sys.maxsize, self.ranks)[: self._share_size(left)]
            return pick(order, ComputedIndices(partial(turn_back, len(order)), positions))
        in_batches = 0 if has_lanes else left // (self.batch_size * self.ranks) * self.batch_size
        place = partial(_place, len(order), taken, in_batches, *self[1:4])
        return pick(order, ComputedIndices(place, range(self._share_size(left))))

    def share_of_batches(self, order: WholeOrder, left: Integers) -> list[Integers]:
        """This rank's batches of those at `left`. The last few are split to give each rank one."""
        spans = self.source._spans(order.epoch, order.ranks)[left]
        spans, last = np.split(spans, [len(spans) - len(spans) % self.ranks])
        if len(last):
            last = np.resize(by_length.halved(last, self.ranks - len(last)), (self.ranks, 2))
        samples = self.source._sorted(order.epoch, order.ranks)
        ours = np.concatenate([spans, last])[self.rank :: self.ranks]
        return [samples[start:stop] for start, stop in ours.tolist()]

    def _share_size(self, left: int) -> int:
        steps, rest = divmod(max(0, left), self.batch_size * self.ranks)
        total = {
            "pad": rest + -rest % self.ranks,
            "drop": rest - rest % self.ranks,
            "even": by_length.evened_out(rest, self.ranks, self.batch_size),
        }.get(self.tail, rest)
        return steps * self.batch_size + len(range(self.rank, total, self.ranks))


def sharing_of(sampling: Sampling) -> Sharing | None:
    """How a sampler shares out an epoch, or None unless all its layers are ones that we know."""
    sharers = [(layer, share) for layer in sampling.layers if (share := layer.share)]
    sharers.sort(key=lambda each: -each[1][0])
    sharer, (ranks, rank) = sharers[0] if sharers else (None, (1, 0))
    (*outer, innermost), source = sampling.layers, sampling.source
    if any(others > 1 for _, (others, _) in sharers[1:]) or not _is_known(innermost):
        return None
    size, drop_last, divisor = 1, False, 1
    if outer and (dealing := outer[0].dealing):
        outer, divisor = outer[1:], ranks if dealing.splits_batches else 1
    if sampling.is_batched and outer and type(batcher := outer[0].sampler) is BatchSampler:
        outer, size, drop_last = outer[1:], batcher.batch_size // divisor, batcher.drop_last
    elif sampling.is_batched != (type(source) is TokenBatchSampler):
        return None
    if outer and sampling.is_batched and outer[0].shares_inner:
        outer.pop(0)
    # Batches of another size would not line up with the steps of all ranks.
    if outer or (ranks > 1 and sharer is innermost and getattr(source, "batch_size", size) != size):
        return None
    return Sharing(source, ranks, rank, size, drop_last, _tail_of(sharer))


def population_of(sampling: Sampling) -> int:
    """n if the ranks are known to share out the indices below n and no others, or else 0."""
    if sharing_of(sampling) is None:
        return 0
    if isinstance(source := sampling.source, by_length.ByLength):
        return len(source._shortfalls)
    return 0 if (data := data_of(source)) is None else len(data)


def may_be_pulled_early(sampling: Sampling) -> bool:
    """Whether it gives batches of indices, and nobody could tell that they were pulled ahead."""
    kinds = EpochSampler, BlockRandomSampler, SequentialSampler, DistributedSampler
    is_known = sampling.is_batched and isinstance(sampling.source, kinds) and sharing_of(sampling)
    return bool(is_known) and sampling.stateful() is None


def describe(sampling: Sampling, epochs: list[int | None]) -> WholeOrder:
    """The order of a sampler that `sharing_of` knows, with its layers at those epochs."""
    *outer, source = sampling.samplers
    # torch's sampler is read in blocks only where the loader does not have to pull it.
    is_pulled = type(source) is DistributedSampler and set(map(type, outer)) - {BatchSampler}
    in_phases = has_schedule(data := shuffled_data(source))
    dealt_to = source._dealt_to[0] if isinstance(source, Dealt) else 1
    if is_pulled or not (in_phases or fetched_sources(data)):
        order = _describe_source(sampling.layers[-1], epochs[-1] or 0)
    elif type(source) is BlockRandomSampler:
        kind = _RANDOM_PHASES if in_phases else _RANDOM_BLOCKS
        order = WholeOrder(kind, len(data), ranks=dealt_to)
    else:
        ranks = getattr(source, "num_replicas", 1) * dealt_to
        kind = _SHUFFLED_PHASES if in_phases else _SHUFFLED_BLOCKS
        order = WholeOrder(kind, len(data), source.seed, epochs[-1] or 0, ranks)
    for layer, epoch in zip(sampling.layers, epochs, strict=True):
        is_plain = type(layer.sampler) is DistributedSampler and order.kind not in IN_BLOCKS
        if (layer.shares_inner or is_plain) and layer.sampler.shuffle:
            order = order._replace(permutation=int(layer.sampler.seed) + (epoch or 0))
    return order


def drawing_sampler(order: WholeOrder, source: Any, data: Any, had_generator: bool) -> Any:
    """A sampler that makes an order when its draws are replayed, or None if it draws nothing."""
    if order.kind == "random":
        sampler = RandomSampler(range(order.length))
    elif order.kind in _DRAWN:
        sampler = BlockRandomSampler(data)
        sampler.keeps_phases, sampler._dealt_to = order.kind in IN_PHASES, (order.ranks, 1)
    elif order.kind not in (*_PLAIN, *IN_BLOCKS) and not isinstance(source, EpochSampler):
        sampler = copy.copy(source)
    else:
        return None
    ours = getattr(source, "generator", None)  # which later epochs carry on from
    sampler.generator = (ours or torch.Generator()) if had_generator else None
    return sampler


def indices_of(order: WholeOrder, source: Any, data: Any, draw: Callable[[], Indices]) -> Indices:
    """The samples of an order. `draw` gives those of its `drawing_sampler`."""
    indices: Indices
    if order.kind == "range":
        indices = range(order.length)
    elif order.kind == "shuffled":
        indices = shuffled(order.length, order.seed, order.epoch)
    elif order.kind in (_SHUFFLED_BLOCKS, _SHUFFLED_PHASES):
        shuffle = shuffle_in_phases if order.kind in IN_PHASES else shuffle_of
        indices = shuffle(data, order.seed, order.epoch, order.ranks)
    elif isinstance(source, SortishSampler):
        indices = source._order_of_all_ranks(order.epoch, order.ranks)
    elif order.kind not in _DRAWN and isinstance(source, EpochSampler):
        indices = source.peek_order(order.epoch)
    else:
        indices = draw()
    if order.permutation is None:
        return indices
    generator = torch.Generator().manual_seed(order.permutation)
    return pick(indices, torch.randperm(order.length, generator=generator).numpy())


def data_of(source: Any) -> Any:
    """The dataset of a sampler, if it has one."""
    return getattr(
        source, "dataset" if isinstance(source, DistributedSampler) else "data_source", None
    )


def _is_known(layer: Layer) -> bool:
    source = layer.sampler
    if type(source) is RandomSampler or layer.permutation_seed is not None:
        return not source.replacement and len(source) == len(source.data_source)
    return is_ordinary(source) or type(source) in (
        *(SequentialSampler, DistributedSampler, TokenBatchSampler),
        *(WeightedRandomSampler, SubsetRandomSampler, BlockRandomSampler),
    )


def _tail_of(layer: Layer | None) -> str:
    if layer is None or layer.dealing:
        return "pad" if layer and layer.dealing and layer.dealing.is_padded else "exact"
    if isinstance(layer.sampler, ShardSampler):
        return layer.sampler.tail
    if isinstance(layer.sampler, EpochSampler):
        return "even"
    return "drop" if layer.sampler.drop_last else "pad"


def _describe_source(layer: Layer, epoch: int) -> WholeOrder:
    source = layer.sampler
    length = len(vars(source)["dataset"] if type(source) is DistributedSampler else source)
    if isinstance(source, ShardSampler):
        kind = "shuffled" if source.shuffle else "range"
        return WholeOrder(kind, len(source.dataset), source.seed, epoch)  # type: ignore[arg-type]
    if type(source) is SeededRandomSampler:
        return WholeOrder("shuffled", length, source.seed, epoch)
    if type(source) in (SequentialSampler, SeededSequentialSampler, DistributedSampler):
        return WholeOrder("range", length, epoch=epoch)
    if type(source) is RandomSampler:
        return WholeOrder("random", length)
    if layer.permutation_seed is not None:
        return WholeOrder("range", length, epoch=epoch, permutation=layer.permutation_seed + epoch)
    settings = Sampling(source, is_batched=False).settings()
    ranks = int(settings.pop("sampler.num_replicas", 1))
    if isinstance(source, TokenBatchSampler):
        length = len(source._spans(epoch, ranks))
    elif isinstance(source, SortishSampler):
        length = len(source._shortfalls)
    return WholeOrder(" ".join(map(str, settings.values())), length, epoch=epoch, ranks=ranks)


@stored_as("place_in_order")
def _place(
    length: int, taken: int, in_batches: int, ranks: int, rank: int, size: int, places: Integers
) -> Integers:
    """Where in the whole order a rank's samples are. Padding wraps round to its start."""
    batched = (places // size * ranks + rank) * size + places % size
    found: Integers = taken + np.where(places < in_batches, batched, places * ranks + rank)
    return found % max(1, length)
