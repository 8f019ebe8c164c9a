"""The mistakes that cost users their data or their memory without any error.

There are three: every worker yields the whole of a stream, every worker draws the same numbers from
a generator that the dataset holds, and every worker comes to copy a large Python list. The first
two are found by acting as two workers in forked processes, and comparing what they do.
"""

import hashlib
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from seqloader.base import torch_internals
from seqloader.base.generators import (
    GLOBAL_GENERATORS,
    is_generator,
    is_generator_class,
    seed_worker,
    state_of,
)
from seqloader.base.messages import format_bytes
from seqloader.batches.containers import children
from seqloader.diagnostics.trials import become_worker, in_a_fork
from seqloader.loader.chain import BatchesFactory, EpochPlan
from seqloader.loader.config import LoaderConfig
from seqloader.loader.pulled import PulledStart
from seqloader.loader.streamed import StreamStart
from seqloader.loader.survey import Survey
from seqloader.reading.reachable import instances_in, reachable
from seqloader.workers.jobs import WorkerContext
from seqloader.workers.pickling import reduce_by_identity
from seqloader.workers.serialization import serialize

_MIN_SAMPLES = 8
_PREVIEW_SECONDS = 0.5
_BATCHES_READ = 4
_LARGE_BYTES = 10_000_000


def find_traps(config: LoaderConfig) -> list[str]:
    """A message for each mistake that would show with worker processes, with its fix."""
    return [*_repeated_stream(config), *_duplicated_generators(config), *_large_lists(config)]


class _Preview(NamedTuple):
    """What one worker reads of a stream in a short time."""

    digests: list[bytes]  # of a stream's first samples
    ended: bool


def _repeated_stream(config: LoaderConfig) -> Iterator[str]:
    if isinstance(config.dataset, IterableDataset) and _workers_overlap(config):
        yield (
            "Every worker yields the whole iterable dataset, so each sample comes once per worker. "
            "In __iter__, use torch.utils.data.get_worker_info() to give each worker its share."
        )


def _workers_overlap(config: LoaderConfig) -> bool:
    """Whether two workers would yield the same samples of an iterable dataset."""
    first, second = (in_a_fork(partial(_preview, config, worker, False)) for worker in (0, 1))
    distinct = set(first.digests)
    if len(distinct) < 2:
        return False
    if first.ended and second.ended and sorted(first.digests) == sorted(second.digests):
        return True
    # Workers that each shuffle or augment the whole dataset agree when they are seeded alike. So
    # do those that make endless random data, which is no mistake.
    shared = len(distinct & set(second.digests)) / len(distinct)
    if not (first.ended or isinstance(config.dataset, Sized) or shared > 0.1):
        return False
    alike = [in_a_fork(partial(_preview, config, worker, True)).digests for worker in (0, 1)]
    return all(one == other for one, other in zip(*alike, strict=False)) and all(alike)


def _preview(config: LoaderConfig, worker: int, same_seed: bool) -> _Preview:
    become_worker(config, worker, 2, base_seed=0)
    if same_seed:
        torch_internals.set_worker_info(worker, 2, seed_worker(0, 0), config.dataset)
    digests, deadline = [], time.monotonic() + _PREVIEW_SECONDS
    for sample in config.dataset:
        digests.append(_digest(sample))
        if len(digests) >= _MIN_SAMPLES and time.monotonic() > deadline:
            return _Preview(digests, ended=False)
    return _Preview(digests, ended=True)


def _digest(sample: Any) -> bytes:
    try:
        data = pickle.dumps(serialize(None, reduce_by_identity, sample))
    except Exception:  # only batches have to pickle, so a sample may not
        parts = children(sample)
        data = b"" if parts is None else b"".join(map(_digest, parts.values()))
    return hashlib.sha256(data).digest()


def _duplicated_generators(config: LoaderConfig) -> Iterator[str]:
    if not any(is_generator(value) for _, value in _reachable(config)):
        return
    first, second = (in_a_fork(partial(_generators_used, config, worker)) for worker in (0, 1))
    for path in first.keys() & second.keys():
        (start, end), (other_start, other_end) = first[path], second[path]
        # One that ends in the same state despite the extra draw is reseeded as it is used.
        if start == other_start and end != other_end:
            yield (
                f"{path} is a random generator that each worker gets a copy of, so they all draw "
                "the same numbers. In worker_init_fn, seed it from get_worker_info().seed, or draw "
                "from the global generators, which are seeded for you."
            )


def _generators_used(config: LoaderConfig, worker: int) -> dict[str, tuple[Any, Any]]:
    """The first and last state of each generator that a few batches draw from.

    In worker 1, each is advanced by one draw before the reading.
    """
    reads = _first_reads(config, worker)
    owned = {path: value for path, value in _reachable(config) if is_generator(value)}
    starts = {path: state_of(generator) for path, generator in owned.items()}
    for generator in owned.values() if worker else ():
        _draw_once(generator)
    advanced = {path: state_of(generator) for path, generator in owned.items()}
    with suppress(StopIteration):
        for read in reads:
            read()
    ends = {path: state_of(generator) for path, generator in owned.items()}
    return {path: (starts[path], ends[path]) for path in owned if ends[path] != advanced[path]}


def _first_reads(config: LoaderConfig, worker: int) -> list[Callable[[], object]]:
    """Become a worker, and return a function that makes each of the first few batches."""
    requests = list(islice(config.index_sampler, _BATCHES_READ))
    become_worker(config, worker, 2, base_seed=0)
    start = StreamStart() if config.is_stream else PulledStart()
    batches = BatchesFactory.of(Survey.of(config))(EpochPlan(0, start))
    batches.begin(WorkerContext())
    return [partial(batches.compute, request, WorkerContext()) for request in requests]


def draws_at_random(config: LoaderConfig) -> bool:
    """Whether the first batches draw from a global generator, or from one that the dataset holds.

    The collate's draws count, and the sampler's do not, as workers never make those.
    """
    unseeded = config._replace(seed=None)  # a seeded batch puts the generators back
    return in_a_fork(partial(_reading_draws, unseeded))


def _reading_draws(config: LoaderConfig) -> bool:
    reads = _first_reads(config, 0)
    owned = instances_in([config.dataset, config.collate_fn], is_generator_class)
    generators = [*GLOBAL_GENERATORS.values(), *owned]
    before = list(map(state_of, generators))
    for read in reads:
        read()
        if list(map(state_of, generators)) != before:
            return True
    return False


def _draw_once(generator: Any) -> None:
    if isinstance(generator, torch.Generator):
        torch.rand(1, generator=generator)
    else:
        generator.random()


def _large_lists(config: LoaderConfig) -> Iterator[str]:
    for path, value in _reachable(config):
        if isinstance(value, list | tuple | dict) and (size := _object_bytes(value)) > _LARGE_BYTES:
            yield (
                f"{path} is a Python {type(value).__name__} of {len(value):,} items. Reading an "
                f"item writes to its reference count, so each worker will copy about "
                f"{format_bytes(size)}. Use a numpy array, or seqloader.pack() for a compact list."
            )


def _object_bytes(container: Any, depth: int = 2) -> float:
    """An estimate of the memory of the Python objects in a container, less any large buffers."""
    items = container.values() if isinstance(container, dict) else container
    some = list(islice(items, 0, None, max(1, len(container) // 100)))
    sizes = [min(sys.getsizeof(item), 4096) for item in some]
    inner = [item for item in some if depth and isinstance(item, list | tuple | dict)]
    total = sum(sizes) + sum(_object_bytes(item, depth - 1) for item in inner if len(item) < 1000)
    return total / max(1, len(some)) * len(container)


def _reachable(config: LoaderConfig) -> Iterator[tuple[str, Any]]:
    return reachable(dataset=config.dataset, collate_fn=config.collate_fn)
