"""Reading a loader's constructor arguments back from its attributes.

`DataLoader.from_torch` needs that for a loader that some library has built, and the integrations
for the one that a framework has put in place of ours.
"""

import copy
from typing import Any

from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    default_collate,
    default_convert,
)

from seqloader.base import torch_internals
from seqloader.base.torch_internals import iterator_module
from seqloader.loader.config import is_auto
from seqloader.samplers.layers import samplers_in
from seqloader.samplers.shuffling import BlockRandomSampler, unseeded_sampler

_UNDERSTOOD_MODULES = (
    DataLoader.__module__,
    "seqloader.dataloader",
    "torchdata.stateful_dataloader.stateful_dataloader",
)
_FOR_WORKERS_ONLY = ("multiprocessing_context", "persistent_workers", "prefetch_factor", "timeout")
_ALWAYS = (
    *("dataset", "num_workers", "collate_fn", "pin_memory", "pin_memory_device"),
    *("worker_init_fn", "generator"),
)


def arguments_of(loader: Any, own: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Arguments that make the same loader, but for `overrides` and what those rule out."""
    check_convertible(loader)
    arguments = {name: getattr(loader, name) for name in _ALWAYS} | own
    arguments["in_order"] = torch_internals.in_order_of(loader)
    if "seed" in overrides:
        arguments.pop("automatic", None)
    if "dataset" in overrides:
        raise TypeError("from_torch() keeps the dataset, since the sampler was made for it.")
    if "batch_sampler" not in overrides:
        arguments |= _sampling(loader, overrides)
    if loader.collate_fn in (default_collate, default_convert):
        is_batched = {**arguments, **overrides}.get("batch_size", 1) is not None
        if is_batched != (loader.batch_sampler is not None):
            arguments["collate_fn"] = None
    if overrides.get("num_workers", loader.num_workers):
        arguments |= {name: getattr(loader, name) for name in _FOR_WORKERS_ONLY}
    if overrides.get("client") is not None:
        arguments["num_workers"] = 0
    elif not is_auto(overrides.get("num_workers", "auto")):
        arguments.pop("client", None)
    if overrides.get("worker_method") == "thread":
        arguments["multiprocessing_context"] = None
    return arguments | overrides


def _sampling(loader: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    batcher = loader.batch_sampler
    if batcher is not None and loader.batch_size is None:
        return {"batch_sampler": batcher}
    # Libraries change the batch sampler's attributes, and those are the ones in use.
    in_use = loader if batcher is None else batcher
    arguments = {"batch_size": in_use.batch_size, "drop_last": in_use.drop_last}
    if isinstance(loader.dataset, IterableDataset) or "shuffle" in overrides:
        return arguments
    sampler = unseeded_sampler(in_use.sampler)
    if "generator" in overrides and type(sampler) in (RandomSampler, BlockRandomSampler):
        sampler = copy.copy(sampler)
        sampler.generator = overrides["generator"]
    return arguments | {"sampler": sampler}


def check_convertible(loader: Any) -> None:
    """Refuse a loader whose batches would be others on ours."""
    # Accelerate's wrapper and ours lie about their `__class__`, so `isinstance` will not do.
    cls = type(loader)
    if not issubclass(cls, DataLoader):
        advice = (
            " Pass its .loader." if hasattr(loader, "loader") else " Build one from its dataset."
        )
        advice = " Pass it to seqloader.adopt()." if hasattr(loader, "base_dataloader") else advice
        raise TypeError(f"from_torch() takes a torch DataLoader, not a {cls.__name__}.{advice}")
    if any(type(each).__name__ == "_RepeatSampler" for each in samplers_in(loader)):
        raise TypeError(
            f"A {cls.__name__} repeats its sampler for ever, to keep its workers. Build the loader "
            "with use_multi_epochs_loader=False, and pass persistent_workers=True instead."
        )
    if getattr(loader, "filter_per_worker", None) is False:
        raise TypeError(
            f"This {cls.__name__} finishes each batch in an iterator of its own, which the new "
            "loader would not run. Build it with filter_per_worker=True."
        )


def check_iteration(loader: Any) -> None:
    """Refuse a loader whose class iterates in a way of its own, which ours would leave out."""
    check_convertible(loader)
    cls = type(loader)
    is_plain = iterator_module(cls) in _UNDERSTOOD_MODULES or hasattr(loader, "filter_per_worker")
    if not is_plain or cls.__iter__.__module__ not in _UNDERSTOOD_MODULES:
        raise TypeError(
            f"{cls.__name__} has an __iter__ or an iterator of its own, which the new loader would "
            "not run. Derive it from seqloader.DataLoader, or build that from its dataset."
        )
