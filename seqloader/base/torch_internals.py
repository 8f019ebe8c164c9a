"""The private names of torch that we use, and the arguments that only some of its versions take.

To stand in for torch's loader we must set its worker info, follow its collate map and subclass its
iterator, none of which is public. `tests/test_upstream.py` pins them, so an upgrade fails loudly.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import collate, worker

# Lightning leaves an iterator out of a pickled Trainer only if it derives from this class.
BaseIterator = dataloader._BaseDataLoaderIter

_HAS_IN_ORDER = "in_order" in inspect.signature(DataLoader).parameters  # since torch 2.6

collate_map = collate.default_collate_fn_map
STOCK_COLLATE_MAP: dict[Any, Callable[..., Any]] = {
    torch.Tensor: collate.collate_tensor_fn,
    np.ndarray: collate.collate_numpy_array_fn,
    (np.bool_, np.number, np.object_): collate.collate_numpy_scalar_fn,
    float: collate.collate_float_fn,
    int: collate.collate_int_fn,
    str: collate.collate_str_fn,
    bytes: collate.collate_str_fn,
}


def index_sampler(loader: DataLoader[Any]) -> Iterable[Any]:
    """The batch sampler, or the sampler of a loader that does not batch."""
    sampler: Iterable[Any] = loader._index_sampler
    return sampler


def iterator_module(cls: type[DataLoader[Any]]) -> str:
    """The module whose code makes the iterators of a class of loader."""
    return cls._get_iterator.__module__


def reported_length(loader: DataLoader[Any]) -> int | None:
    """The length that an iterable dataset claimed when `len(loader)` was last called."""
    return loader._IterableDataset_len_called


def set_worker_info(worker_id: int, num_workers: int, seed: int, dataset: Any) -> None:
    """Set what `torch.utils.data.get_worker_info()` returns in this process."""
    worker._worker_info = worker.WorkerInfo(
        id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset
    )


def clear_worker_info() -> None:
    worker._worker_info = None


def share_seed(generator: torch.Generator | None, group: Any) -> int:
    """Draw the seed of a DataPipe's epoch, and agree on it across the ranks of `group`."""
    seed: int = dataloader._share_dist_seed(generator, group)
    return seed


def has_function_mode() -> bool:
    """Whether something like `torch.set_default_device` is changing how tensors are made."""
    return torch._C._len_torch_function_stack() > 0


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def is_plain_call(module: torch.nn.Module) -> bool:
    """Whether calling a module does nothing but call its `forward`: no hook, and not compiled."""
    shared = torch.nn.modules.module
    hooks = shared._global_forward_hooks, shared._global_forward_pre_hooks
    own = module._forward_hooks, module._forward_pre_hooks, module._compiled_call_impl
    return not any((*hooks, *own))


def stored_count(sparse: torch.Tensor) -> int:
    return sparse._nnz()


def coo_parts(sparse: torch.Tensor) -> list[torch.Tensor]:
    """A sparse tensor's indices and values, which the public methods give only once coalesced."""
    return [sparse._indices(), sparse._values()]


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """Like `storage.untyped()`, without its deprecation warning."""
    result: torch.UntypedStorage = storage._untyped_storage
    return result


def typed(storage: Any, dtype: torch.dtype) -> torch.TypedStorage:
    storage = untyped(storage) if isinstance(storage, torch.TypedStorage) else storage
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def in_order_argument(in_order: bool) -> dict[str, Any]:
    """`in_order` as a keyword argument of torch's loader, if that takes it."""
    return {"in_order": in_order} if _HAS_IN_ORDER else {}


def in_order_of(loader: object) -> bool:
    return getattr(loader, "in_order", True)
