"""Looking into a loader's sampler, which may wrap others."""

from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

from seqloader.samplers.by_length import ByLength
from seqloader.samplers.epochs import EpochSampler

_MAX_LAYERS = 8  # in case one refers to itself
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
    generators = (getattr(layer, "generator", None) for layer in layers_of(sampler))
    return list(
        {id(each): each for each in generators if isinstance(each, torch.Generator)}.values()
    )


def settings_of(sampler: Any) -> dict[str, Any]:
    """What must be the same for a position in the sampler's order to mean the same."""
    layers = layers_of(sampler)
    settings: dict[str, Any] = {"sampler": type(layers[-1]).__name__}
    for layer in layers:
        if isinstance(layer, EpochSampler) or type(layer) in _STOCK:
            names = [name for name in _SETTINGS if hasattr(layer, name)]
            settings |= {f"sampler.{name}": int(getattr(layer, name)) for name in names}
            if isinstance(layer, ByLength):
                settings["checksum of the sampler's lengths"] = layer._checksum
        elif isinstance(ranks := getattr(layer, "num_processes", None), int):  # Accelerate's
            settings["sampler.num_processes"] = ranks
    return settings


def _epoch_of(layer: Any) -> int | None:
    epoch: Any = getattr(layer, "epoch", None)
    return int(epoch) if hasattr(epoch, "__index__") else None
