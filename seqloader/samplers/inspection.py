"""Looking into a loader's sampler: its layers, its epoch, and whether its order is known ahead."""

import copy
import inspect
import operator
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

from seqloader.base.generators import draw_seed
from seqloader.base.messages import is_ours
from seqloader.base.seeding import ALL_GLOBALS, RngSnapshot, Seeds
from seqloader.compat.tags import tag_of
from seqloader.integrations.library_internals import sampler_in_wrapper
from seqloader.orders.order import Indices, Order, Plan
from seqloader.samplers.by_length import ByLength, settings_by_length
from seqloader.samplers.epochs import EpochSampler, begin_epoch, peek_order
from seqloader.samplers.phases import check_subsets, has_schedule, would_lose_schedule
from seqloader.samplers.ranks import world_size_and_rank
from seqloader.samplers.shuffling import (
    BlockRandomSampler,
    ChunkSampler,
    SeededRandomSampler,
    ShardSampler,
    order_in_blocks,
    shuffled_data,
)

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
        if is_frameworks(sampler, "DistributedSamplerWrapper"):
            inner = sampler_in_wrapper(sampler)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner
    return layers


def is_frameworks(value: Any, name: str) -> bool:
    """Whether its class is Accelerate's or Lightning's of that name. Neither is imported."""
    cls = type(value)
    return cls.__name__ == name and cls.__module__.startswith(("accelerate.", "lightning"))


def without_skipping(sampler: Any) -> tuple[Any, int]:
    """The sampler inside Accelerate's `SkipBatchSampler`, and how many batches it skips."""
    skipped = 0
    while is_frameworks(sampler, "SkipBatchSampler"):
        sampler, skipped = sampler.batch_sampler, skipped + sampler.skip_batches
    return sampler, skipped


def epochs_of(sampler: Any) -> list[int | None]:
    """The epoch that each layer has been set to, if it shows one."""
    return [
        epoch_shown_by(layer) if hasattr(layer, "set_epoch") else None
        for layer in layers_of(sampler)
    ]


def generators_of(sampler: Any) -> list[torch.Generator]:
    """The torch generators that a sampler's layers hold, each once."""
    generators = (getattr(layer, "generator", None) for layer in layers_of(sampler))
    return list(
        {id(each): each for each in generators if isinstance(each, torch.Generator)}.values()
    )


def stateful_layer(sampler: Any) -> Any:
    """The outermost layer of a sampler that has state methods, or None."""
    return next(filter(is_stateful, layers_of(sampler)), None)


def is_stateful(value: Any) -> bool:
    """Whether a value has `state_dict()` and `load_state_dict(state)`, with no other arguments."""
    try:
        inspect.signature(value.state_dict).bind()
        inspect.signature(value.load_state_dict).bind({})
    except Exception:  # a `__getattr__` may raise anything
        return False
    return True


def settings_of(sampler: Any) -> dict[str, Any]:
    """What must be the same for a position in the sampler's order to mean the same."""
    layers = layers_of(sampler)
    settings: dict[str, Any] = {"sampler": name_of_sampler(layers[-1])}
    for layer in layers:
        is_stock = type(layer) in _STOCK or is_frameworks(layer, "DistributedSamplerWrapper")
        if is_stock or isinstance(layer, EpochSampler):
            names = [name for name in _SETTINGS if hasattr(layer, name)]
            settings |= {f"sampler.{name}": int(getattr(layer, name)) for name in names}
            if isinstance(layer, ByLength):
                settings |= settings_by_length(layer)
        elif isinstance(ranks := getattr(layer, "num_processes", None), int):  # Accelerate's
            settings["sampler.num_processes"] = ranks
    return settings


def samples_per_batch(index_sampler: Any, batched: bool) -> int:
    """By how much each batch of a planned order moves the count that `next_plan` starts at."""
    shard = shard_sampler_in(index_sampler)
    size: int = getattr(index_sampler, "batch_size", 1) or 1 if batched else 1
    return size * (1 if shard is None else shard.num_replicas)


def rng_snapshot_for(sampler: Any, seeds: Seeds | None, saved: dict[str, Any]) -> RngSnapshot:
    """A snapshot that watches each generator from which the sampler may draw."""
    watched: tuple[str, ...] = ()
    for cls in map(type, layers_of(sampler)):
        if cls in (RandomSampler, BlockRandomSampler, SubsetRandomSampler, WeightedRandomSampler):
            watched = watched or ("torch",)
        elif not (cls in _NEVER_DRAW or is_ours(cls)):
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


def sharding_layers(sampler: Any) -> list[tuple[Any, int, int]]:
    """Each layer that gives a rank its part, with the number of ranks and this one."""
    found = []
    for layer in layers_of(sampler):
        if isinstance(layer, DistributedSampler):
            ranks, rank = getattr(layer, "num_replicas", None), getattr(layer, "rank", None)
            found.append((layer, int(ranks or 1), int(rank or 0)))
        elif is_frameworks(layer, "BatchSamplerShard"):
            found.append((layer, layer.num_processes, layer.process_index))
    return found


def ranks_of(sampler: Any) -> tuple[int, int]:
    """The number of ranks and this one, by the sampler, or else by `torch.distributed`.

    The sampler comes first, since ranks that each hold part of one model must draw alike.
    """
    found = sharding_layers(sampler)
    return max(found, key=lambda each: each[1])[1:] if found else world_size_and_rank()


def epoch_shown_by(value: Any) -> int | None:
    """The `epoch` attribute of a sampler or a dataset, if it has one that is a number."""
    try:
        return operator.index(value.epoch)
    except Exception:  # a `__getattr__` may raise anything
        return None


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


def check_keeps_phases(dataset: object, index_sampler: object, batched: bool) -> None:
    """Refuse a sampler that is known to reorder a mix with no regard for its schedule."""
    if not has_schedule(dataset):
        return
    check_subsets(dataset)
    for layer in layers_of(index_sampler):
        if type(layer) in (SeededRandomSampler, BlockRandomSampler, ShardSampler):
            is_kept = not getattr(layer, "shuffle", True) or has_schedule(shuffled_data(layer))
        elif type(layer) is DistributedSampler and is_planned(index_sampler, batched):
            is_kept = not layer.shuffle or has_schedule(layer.dataset)
        else:
            is_kept = isinstance(layer, ShardSampler) or not (
                isinstance(layer, RandomSampler | ChunkSampler)
                or goes_by_index(layer)
                or getattr(layer, "shuffle", None) is True
                or type(layer).__module__.startswith("transformers.")  # which all go by length
            )
        if not is_kept:
            raise would_lose_schedule(
                f"This {type(layer).__name__}",
                "Use shuffle=True or ShardSampler(the_mix), or make a mix with plain weights and a "
                "loader for each phase.",
            )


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
        BlockRandomSampler,
    )


def _next_order(sampler: Any, start: int) -> Order:
    if isinstance(sampler, EpochSampler):
        return Order(partial(begin_epoch, sampler, start))
    if type(sampler) is RandomSampler:
        return _permutation(sampler, start)
    if type(sampler) is SequentialSampler:
        return Order(lambda: range(start, len(sampler)))
    return Order(lambda: drawn(sampler)[start:])


def drawn(sampler: Any) -> Indices:
    """The indices of a pass over a sampler."""
    if type(sampler) is BlockRandomSampler:
        return sampler.draw()
    in_blocks = order_in_blocks(sampler) if type(sampler) is DistributedSampler else None
    return np.fromiter(sampler, np.int64) if in_blocks is None else in_blocks


def _unshuffled_order(sampler: Any) -> Order:
    if isinstance(sampler, EpochSampler) and not isinstance(sampler, RandomSampler):
        return Order(partial(peek_order, copy.copy(sampler)))
    if type(sampler) is SubsetRandomSampler:
        return Order.of(np.array(sampler.indices, np.int64))
    if type(sampler) is WeightedRandomSampler:
        return Order.of(np.arange(len(sampler), dtype=np.int64) % len(sampler.weights))
    if type(sampler) is DistributedSampler:
        return Order(partial(drawn, copy.copy(sampler)))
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
