"""Looking into a loader's sampler, which may wrap others."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

from seqloader.samplers.epochs import EpochSampler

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


def layers_of(sampler: Any) -> Iterator[Any]:
    """A sampler and those inside it, from the outside in."""
    seen = set()
    while sampler is not None and id(sampler) not in seen:
        seen.add(id(sampler))
        yield sampler
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner


def epochs_of(sampler: Any) -> list[int | None]:
    """The epoch that each layer has been set to, if it shows one."""
    epochs = (
        getattr(each, "epoch", None) if hasattr(each, "set_epoch") else None
        for each in layers_of(sampler)
    )
    return [int(epoch) if hasattr(epoch, "__index__") else None for epoch in epochs]  # type: ignore[arg-type]


def generators_of(sampler: Any) -> list[torch.Generator]:
    generators = (getattr(layer, "generator", None) for layer in layers_of(sampler))
    return list(
        {id(each): each for each in generators if isinstance(each, torch.Generator)}.values()
    )


def settings_of(sampler: Any) -> dict[str, Any]:
    """What must be the same for a position in the sampler's order to mean the same."""
    layers = list(layers_of(sampler))
    settings: dict[str, Any] = {"sampler": type(layers[-1]).__name__}
    for layer in layers:
        if isinstance(layer, EpochSampler) or type(layer) in _STOCK:
            names = [name for name in _SETTINGS if hasattr(layer, name)]
            settings |= {f"sampler.{name}": int(getattr(layer, name)) for name in names}
        elif isinstance(ranks := getattr(layer, "num_processes", None), int):  # Accelerate's
            settings["sampler.num_processes"] = ranks
    return settings
