"""Looking into a loader's sampler: its layers, its epoch, and whether its order is known ahead."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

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

from seqloader.compat.tags import tag_of
from seqloader.samplers.by_length import ByLength, checksum_of_lengths
from seqloader.samplers.chunked import ChunkSampler
from seqloader.samplers.computed import Indices
from seqloader.samplers.epochs import EpochSampler, begin_epoch, peek_order
from seqloader.samplers.orders import Order, Plan
from seqloader.samplers.ranks import RankedSampler, world_size_and_rank
from seqloader.samplers.shuffling import ShardSampler
from seqloader.seeding import ALL_GLOBALS, RngSnapshot, Seeds, draw_seed

_MAX_LAYERS = 8  # in case one refers to itself
_NEVER_DRAW = (BatchSampler, SequentialSampler, DistributedSampler, list, range, tuple, np.ndarray)
_STOCK = (DistributedSampler, RandomSampler, WeightedRandomSampler)
# What decides the order of one of those or of ours, besides the epoch.
_SETTINGS = (
    "seed",
    "shuffle",
    "num_replicas",
    "batch_size",
    "max_tokens",
    "multiple_of",
    "replacement",
    "chunk_size",
    "run_length",
)


def layers_of(sampler: Any) -> list[Any]:
    """A sampler and those inside it, from the outside in."""
    layers: list[Any] = []
    while sampler is not None and len(layers) < _MAX_LAYERS:
        layers.append(sampler)
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner
    return layers


def epochs_of(sampler: Any) -> list[int | None]:
    """The epoch that each layer has been set to, if it shows one."""
    return [
        _epoch_of(layer) if hasattr(layer, "set_epoch") else None for layer in layers_of(sampler)
    ]


def generators_of(sampler: Any) -> list[torch.Generator]:
    """The torch generators that a sampler's layers hold, each once."""
    generators = (getattr(layer, "generator", None) for layer in layers_of(sampler))
    return list(
        {id(each): each for each in generators if isinstance(each, torch.Generator)}.values()
    )


def settings_of(sampler: Any) -> dict[str, Any]:
    """What must be the same for a position in the sampler's order to mean the same."""
    layers = layers_of(sampler)
    settings: dict[str, Any] = {"sampler": name_of_sampler(layers[-1])}
    for layer in layers:
        if isinstance(layer, EpochSampler) or type(layer) in _STOCK:
            names = [name for name in _SETTINGS if hasattr(layer, name)]
            settings |= {f"sampler.{name}": int(getattr(layer, name)) for name in names}
            if isinstance(layer, ByLength):
                settings["checksum of the sampler's lengths"] = checksum_of_lengths(layer)
        elif isinstance(ranks := getattr(layer, "num_processes", None), int):  # Accelerate's
            settings["sampler.num_processes"] = ranks
    return settings


def rng_snapshot_for(sampler: Any, seeds: Seeds | None, saved: dict[str, Any]) -> RngSnapshot:
    """A snapshot that watches each generator from which the sampler may draw."""
    watched: tuple[str, ...] = ()
    for cls in map(type, layers_of(sampler)):
        if cls in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler):
            watched = watched or ("torch",)
        elif not (cls in _NEVER_DRAW or cls.__module__.startswith("seqloader.")):
            watched = ALL_GLOBALS
    return RngSnapshot(generators_of(sampler), watched, seeds, saved)


def name_of_sampler(sampler: Any) -> str:
    """What states and messages call a sampler: the tag of one of ours, or else its class's name."""
    return tag_of(type(sampler)) or type(sampler).__name__


def is_ordinary(sampler: Any) -> bool:
    """Whether a sampler is one of ours that yields single indices, and keeps our `__iter__`."""
    return isinstance(sampler, EpochSampler) and type(sampler).__iter__ is EpochSampler.__iter__


def shard_sampler_in(index_sampler: Any) -> ShardSampler | None:
    """The sampler, if it is one whose position counts the samples of all ranks."""
    sampler = index_sampler.sampler if type(index_sampler) is BatchSampler else index_sampler
    return sampler if isinstance(sampler, ShardSampler) and is_ordinary(sampler) else None


def rank_of(sampler: Any) -> int:
    """The sampler's rank, or else the process's.

    The sampler's comes first, since ranks that each hold part of one model must draw alike.
    """
    for layer in layers_of(sampler):
        if isinstance(layer, DistributedSampler | RankedSampler):
            return int(getattr(layer, "rank", None) or 0)
    return world_size_and_rank()[1]


def _epoch_of(layer: Any) -> int | None:
    epoch: Any = getattr(layer, "epoch", None)
    return int(epoch) if hasattr(epoch, "__index__") else None


def next_plan(index_sampler: Any, batched: bool, start: int = 0) -> Plan | None:
    """The sampler's next epoch after `start` samples, not yet drawn. None if it must be pulled."""
    return _plan(index_sampler, batched, partial(_next_order, start=start))


def works_in_iter(index_sampler: Any) -> bool:
    """Whether a sampler fixes its order in `iter()`. A batch sampler waits for the first pull."""
    return type(index_sampler) in (SequentialSampler, DistributedSampler)


def is_planned(index_sampler: Any, batched: bool) -> bool:
    """Whether the sampler's whole order can be drawn ahead, rather than pulled batch by batch."""
    return next_plan(index_sampler, batched) is not None


def goes_by_index(sampler: Any) -> bool | None:
    """Whether a sampler needs each index to mean the same sample every epoch. None if unknown."""
    if isinstance(sampler, SubsetRandomSampler | WeightedRandomSampler | ByLength):
        return True
    ignores_samples = isinstance(
        sampler, SequentialSampler | RandomSampler | ShardSampler | ChunkSampler
    )
    return False if ignores_samples or type(sampler) is DistributedSampler else None


def unshuffled_plan(index_sampler: Any, batched: bool) -> Plan | None:
    """A plan like the next one, for which nothing is drawn."""
    return _plan(index_sampler, batched, _unshuffled_order)


def _plan(sampler: Any, batched: bool, order_of: Callable[[Any], Order]) -> Plan | None:
    size, drop_last = 1, False
    if batched:
        if type(sampler) is not BatchSampler:
            return None
        sampler, size, drop_last = sampler.sampler, sampler.batch_size, sampler.drop_last
    return Plan(order_of(sampler), size, drop_last) if _decides_all_at_once(sampler) else None


def _decides_all_at_once(sampler: Any) -> bool:
    # Exact types only: a subclass may be adaptive, and must not be read ahead.
    if type(sampler) is RandomSampler:
        return not sampler.replacement and 0 < len(sampler) <= len(sampler.data_source)
    if type(sampler) is SubsetRandomSampler:
        indices = sampler.indices
        return isinstance(indices, list | tuple | range) and set(map(type, indices)) <= {int}
    return is_ordinary(sampler) or type(sampler) in (
        SequentialSampler,
        WeightedRandomSampler,
        DistributedSampler,
    )


def _next_order(sampler: Any, start: int) -> Order:
    if isinstance(sampler, EpochSampler):
        return Order(partial(begin_epoch, sampler, start))
    if type(sampler) is RandomSampler:
        return _permutation(sampler, start)
    if type(sampler) is SequentialSampler:
        return Order(lambda: range(start, len(sampler)))
    return Order(lambda: np.fromiter(sampler, np.int64)[start:])


def _unshuffled_order(sampler: Any) -> Order:
    if isinstance(sampler, EpochSampler) and not isinstance(sampler, RandomSampler):
        return Order(partial(peek_order, copy.copy(sampler)))
    if type(sampler) is SubsetRandomSampler:
        return Order.of(np.array(sampler.indices, np.int64))
    if type(sampler) is WeightedRandomSampler:
        return Order.of(np.arange(len(sampler), dtype=np.int64) % len(sampler.weights))
    if type(sampler) is DistributedSampler:
        in_order = copy.copy(sampler)
        in_order.shuffle = False
        return Order.of(np.fromiter(in_order, np.int64))
    return Order.of(range(len(sampler)))


def _permutation(sampler: RandomSampler, start: int) -> Order:
    """What `RandomSampler` yields, without the Python list."""

    def draw() -> Indices:
        generator = sampler.generator or torch.Generator().manual_seed(draw_seed(None))
        order = torch.randperm(len(sampler.data_source), generator=generator)
        return order[start : len(sampler)].cpu().numpy()

    def run_out() -> None:
        # torch draws a second permutation and discards it, which shows in a user's generator.
        if sampler.generator is not None and len(sampler) == len(sampler.data_source):
            draw()

    return Order(draw, run_out)
