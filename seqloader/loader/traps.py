"""The mistakes that cost users their data or their memory without any error."""

import hashlib
import pickle
import random
import sys
import time
from collections import deque
from collections.abc import Iterator, Sized
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from seqloader import torch_internals
from seqloader.loader.recipes import MapRecipe, recipe_for
from seqloader.loader.trials import become_worker, in_a_fork
from seqloader.reports import format_bytes
from seqloader.workers.culprits import steps_into
from seqloader.workers.parcels import pack
from seqloader.workers.pickling import reduce_by_identity
from seqloader.workers.producers import Workspace
from seqloader.workers.seeding import seed_worker

_SAMPLES_COMPARED = 32
_LARGE_BYTES = 10_000_000
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def find_traps(loader: DataLoader[Any]) -> list[str]:
    """Each trap with its cure."""
    return [*_repeated_stream(loader), *_duplicated_generators(loader), *_large_lists(loader)]


def _repeated_stream(loader: DataLoader[Any]) -> Iterator[str]:
    if not isinstance(loader.dataset, IterableDataset):
        return

    def both(same_seed: bool) -> list[tuple[bytes, bool]]:
        return [in_a_fork(partial(_sample_stream, loader, w, same_seed)) for w in (0, 1)]

    # Workers that each shuffle the whole dataset their own way agree only when seeded alike. So do
    # those that make endless random data, which is no mistake.
    (first, is_finite), (second, _) = both(same_seed=True)
    if first and first == second and (is_finite or len(set(both(same_seed=False))) == 1):
        yield (
            "Every worker yields the whole iterable dataset, so each sample comes once per worker. "
            "In __iter__, use torch.utils.data.get_worker_info() to give each worker its own part."
        )


def _sample_stream(loader: DataLoader[Any], worker: int, same_seed: bool) -> tuple[bytes, bool]:
    """A digest of one worker's first samples, and whether its stream is seen to end."""
    become_worker(loader, worker, 2, base_seed=0)
    if same_seed:
        torch_internals.set_worker_info(worker, 2, seed_worker(0, 0), loader.dataset)
    samples = iter(loader.dataset)
    first = [
        pickle.dumps(pack(None, reduce_by_identity, s)) for s in islice(samples, _SAMPLES_COMPARED)
    ]
    digest = hashlib.sha256(b"".join(first)).digest() if first else b""
    if isinstance(loader.dataset, Sized) or not same_seed:
        return digest, True
    deadline = time.monotonic() + 0.5
    return digest, all(time.monotonic() < deadline for _ in samples)


def _duplicated_generators(loader: DataLoader[Any]) -> Iterator[str]:
    if not any(isinstance(value, _GENERATORS) for _, value in _reachable(loader)):
        return
    first, second = (in_a_fork(partial(_generators_used, loader, worker)) for worker in (0, 1))
    for path in first:
        if first[path] == second.get(path):
            yield (
                f"{path} is a random generator that each worker gets a copy of, so they all draw "
                "the same numbers. In worker_init_fn, seed it from get_worker_info().seed, or draw "
                "from the global generators, which are seeded for you."
            )


def _generators_used(loader: DataLoader[Any], worker: int) -> dict[str, bytes]:
    """The starting state of each generator that this worker draws from for its first batch."""
    become_worker(loader, worker, 2, base_seed=0)
    owned = {path: value for path, value in _reachable(loader) if isinstance(value, _GENERATORS)}
    before = {path: _state(generator) for path, generator in owned.items()}
    recipe = recipe_for(loader, 0)
    is_map = isinstance(recipe, MapRecipe)
    batches = recipe((None, 0)) if isinstance(recipe, MapRecipe) else recipe(None)
    batches.begin()
    for request in islice(torch_internals.index_sampler(loader), 1):
        before_reading = {path: _state(generator) for path, generator in owned.items()}
        try:
            batches.compute(request if is_map else None, Workspace())
        except StopIteration:
            break
        return {p: before[p] for p in owned if _state(owned[p]) != before_reading[p]}
    return {}


def _state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return b"" if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


def _large_lists(loader: DataLoader[Any]) -> Iterator[str]:
    for path, value in _reachable(loader):
        if isinstance(value, list | tuple | dict) and (size := _object_bytes(value)) > _LARGE_BYTES:
            yield (
                f"{path} is a Python {type(value).__name__} of {len(value):,} items. Reading an "
                f"item writes to its reference count, so each worker will copy about "
                f"{format_bytes(size)}. Keep the values in a numpy array instead."
            )


def _object_bytes(container: Any, depth: int = 2) -> float:
    """An estimate of the memory of the Python objects in a container, less any large buffers."""
    items = container.values() if isinstance(container, dict) else container
    some = list(islice(items, 0, None, max(1, len(container) // 100)))
    sizes = [min(sys.getsizeof(item), 4096) for item in some]
    inner = [item for item in some if depth and isinstance(item, list | tuple | dict)]
    total = sum(sizes) + sum(_object_bytes(item, depth - 1) for item in inner if len(item) < 1000)
    return total / max(1, len(some)) * len(container)


def _reachable(loader: DataLoader[Any]) -> Iterator[tuple[str, Any]]:
    """What the dataset and the collate hold, nearest first, with a path to each."""
    queue = deque([("dataset", loader.dataset), ("collate_fn", loader.collate_fn)])
    seen: dict[int, Any] = {}
    while queue and len(seen) < 20_000:
        path, value = queue.popleft()
        if id(value) in seen or isinstance(value, type | ModuleType | str | torch.Tensor):
            continue
        seen[id(value)] = value
        yield path, value
        if not (isinstance(value, list | tuple | dict) and len(value) > 100):
            queue += [(path + step, child) for step, child in steps_into(value)]
        for name in ("__getitem__", "__iter__", "__call__"):  # for the globals that they use
            if method := getattr(type(value), name, None):
                queue.append((f"{path}.{name}", method))
