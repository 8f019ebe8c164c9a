"""Reading a loader's constructor arguments back from its attributes."""

import warnings
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

_OWN_OPTIONS = ("worker_method", "max_errors")
_FOR_WORKERS_ONLY = ("multiprocessing_context", "persistent_workers", "prefetch_factor", "timeout")
_ALWAYS = (
    *("dataset", "num_workers", "collate_fn", "pin_memory", "pin_memory_device"),
    *("worker_init_fn", "generator", "in_order"),
)


def own_options(loader: Any) -> dict[str, Any]:
    """The arguments that torch's loader lacks, if this loader has them."""
    return {name: getattr(loader, name) for name in _OWN_OPTIONS if hasattr(loader, name)}


def arguments_of(loader: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    """Arguments that make the same loader, but for `overrides` and what those rule out."""
    _check_convertible(loader)
    arguments = {name: getattr(loader, name) for name in _ALWAYS} | own_options(loader)
    if loader.batch_sampler is not None and loader.batch_size is None:
        arguments["batch_sampler"] = loader.batch_sampler
    elif "batch_sampler" not in overrides:
        arguments |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        if not isinstance(loader.dataset, IterableDataset) and "shuffle" not in overrides:
            # Libraries swap the sampler inside the batch sampler, and that is the one in use.
            holder = loader if loader.batch_sampler is None else loader.batch_sampler
            arguments["sampler"] = holder.sampler
    if overrides.get("num_workers", loader.num_workers):
        arguments |= {name: getattr(loader, name) for name in _FOR_WORKERS_ONLY}
    if overrides.get("worker_method") == "thread":
        arguments["multiprocessing_context"] = None
    return arguments | overrides


def _check_convertible(loader: Any) -> None:
    # Accelerate's wrapper lies about its `__class__`, so `isinstance` will not do.
    cls = type(loader)
    if not issubclass(cls, DataLoader):
        advice = " Pass it to seqloader.adopt()." if hasattr(loader, "base_dataloader") else ""
        raise TypeError(f"from_torch() takes a torch DataLoader, not a {cls.__name__}.{advice}")
    if cls.__iter__.__module__ not in (DataLoader.__module__, "seqloader.loader.dataloader"):
        warnings.warn(
            f"{cls.__name__} has an __iter__ of its own, which the new loader will not run.",
            stacklevel=4,
        )
