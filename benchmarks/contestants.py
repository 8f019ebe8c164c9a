"""Everyone in the race. Each is a context manager that gives a function to start an epoch.

A peer gets whole batches as its unit of work wherever it allows that, and keeps its workers from
one epoch to the next if it can.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice

import numpy as np
import seqtools
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import BatchSampler, RandomSampler, default_collate

import seqloader

WORKERS = 2
FORK = multiprocessing.get_context("fork")
SETTINGS = {
    "0 workers": {},
    "2 workers": {"num_workers": WORKERS},
    "2 persistent": {"num_workers": WORKERS, "persistent_workers": True},
}


@contextmanager
def a_loader(loader_class, options, dataset, size):
    loader = loader_class(dataset, size, shuffle=True, **options)
    yield lambda: loader


def index_batches(dataset, size):
    return BatchSampler(RandomSampler(dataset), size, drop_last=False)


def fetch(dataset, indices, collate=default_collate):
    if hasattr(dataset, "__getitems__"):  # as torch's loader would call it
        return collate(dataset.__getitems__(list(indices)))
    return collate([dataset[index] for index in indices])


def collate_to_numpy(samples):
    """Some peers' shared memory carries no tensors, and small arrays pickle faster for all."""
    return tree_map_only(torch.Tensor, torch.Tensor.numpy, default_collate(samples))


def one_thread(*_):
    torch.set_num_threads(1)  # as torch's own workers do


def adopt_dataset(dataset):
    global _dataset
    _dataset = dataset
    one_thread()


def fetch_adopted(collate, indices):
    return fetch(_dataset, indices, collate)


def spdl_epoch(dataset, size, function, executor=None):
    from spdl.pipeline import PipelineBuilder

    pipeline = (
        PipelineBuilder()
        .add_source(index_batches(dataset, size))
        .pipe(function, concurrency=WORKERS * (2 if executor else 1), executor=executor)
        .add_sink(2 * WORKERS)
        .build(num_threads=WORKERS)
    )
    with pipeline.auto_stop():
        yield from pipeline.get_iterator()


@contextmanager
def spdl_threads(dataset, size):
    yield partial(spdl_epoch, dataset, size, partial(fetch, dataset))


@contextmanager
def spdl_processes(collate, dataset, size):
    with ProcessPoolExecutor(WORKERS, FORK, adopt_dataset, (dataset,)) as pool:
        pool.submit(int).result()  # it forks now, before SPDL has started any thread
        yield partial(spdl_epoch, dataset, size, partial(fetch_adopted, collate), pool)


@contextmanager
def grain_with(threads, processes, dataset, size):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(dataset[0]))
    batches = grain.MapDataset.source(dataset).shuffle(seed=0)
    batches = batches.batch(size, batch_fn=collate_to_numpy if has_tensors else None)
    reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    stream = batches.repeat().to_iter_dataset(reading)
    if processes:
        options = grain.MultiprocessingOptions(processes, per_worker_buffer_size=2)
        stream = stream.mp_prefetch(options, worker_init_fn=one_thread)
    iterator = iter(stream)
    yield lambda: islice(iterator, len(batches))
    iterator.close()


@contextmanager
def torchdata_nodes(method, collate, dataset, size):
    from torchdata import nodes

    def fetch_in_a_process(indices):
        one_thread()
        return fetch(dataset, indices, collate)

    # It forks while its sampler runs on a thread, and torch's first calls hold locks.
    fetch(dataset, next(iter(index_batches(dataset, size))))
    function = fetch_in_a_process if method == "process" else partial(fetch, dataset)
    source = nodes.SamplerWrapper(index_batches(dataset, size))
    options = {"method": method, "multiprocessing_context": "fork"}
    mapped = (
        nodes.ParallelMapper(source, function, WORKERS, **options)
        if method
        else nodes.Mapper(source, function)
    )
    loader = nodes.Loader(mapped)
    yield lambda: loader


@contextmanager
def seqtools_prefetch(method, dataset, size):
    batch_bytes = sum(leaf.nbytes for leaf in tree_leaves(fetch(dataset, range(size))))
    in_processes = {"start_hook": one_thread, "shm_size": 16 * batch_bytes + (1 << 20)}

    def epoch():
        shuffled = seqtools.gather(dataset, np.random.permutation(len(dataset)).tolist())
        batches = seqtools.batch(shuffled, size, collate_fn=collate_to_numpy)
        options = in_processes if method == "process" else {}
        return seqtools.prefetch(batches, WORKERS, method, 2 * WORKERS, **options)

    yield epoch


@contextmanager
def tensordict_on(columns, size):
    from tensordict import TensorDict

    arrays = {name: torch.as_tensor(column) for name, column in columns.items()}
    table = TensorDict(arrays).auto_batch_size_(1)
    yield lambda: map(table.__getitem__, torch.randperm(len(table)).split(size))


def array_dataset_on(columns, size):
    return a_loader(seqloader.DataLoader, {}, seqloader.ArrayDataset(**columns), size)


@contextmanager
def take_loop(dataset, size):
    features, labels = (tensor.numpy() for tensor in dataset.tensors)

    def epoch():
        order = np.random.permutation(len(labels))
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            yield torch.from_numpy(features.take(rows, 0)), torch.from_numpy(labels.take(rows))

    yield epoch


def read_and_copy(size, indices):
    """No batch is delivered, so this returns only the indices that it has read."""
    read = _dataset.__getitem__
    leaves = (lambda s: s.values()) if isinstance(read(0), dict) else (lambda s: s[:-1])
    buffers = [np.empty((size, *leaf.shape), np.asarray(leaf).dtype) for leaf in leaves(read(0))]
    flat = [buffer.reshape(-1, *buffer.shape[2:]) for buffer in buffers]
    for start in range(0, len(indices), size):
        samples = [leaves(read(index)) for index in indices[start : start + size]]
        for out, column in zip(flat, zip(*samples, strict=True), strict=True):
            np.concatenate(column, out=out[: len(column) * len(column[0])])
    return indices


@contextmanager
def bare_reads(dataset, size):
    cores = multiprocessing.cpu_count()

    def epoch():
        shares = np.array_split(np.random.permutation(len(dataset)), cores)
        return pool.map(partial(read_and_copy, size), [share.tolist() for share in shares])

    with ProcessPoolExecutor(cores, FORK, adopt_dataset, (dataset,)) as pool:
        yield epoch


LOADERS = {
    (side, setting): partial(a_loader, loader_class, options)
    for side, loader_class in {
        "torch": torch.utils.data.DataLoader,
        "seqloader": seqloader.DataLoader,
    }.items()
    for setting, options in SETTINGS.items()
}
PEERS = {
    ("SPDL", "2 threads"): spdl_threads,
    ("SPDL", "2 processes"): partial(spdl_processes, default_collate),
    ("SPDL", "2 processes, numpy"): partial(spdl_processes, collate_to_numpy),
    ("Grain", "0 workers"): partial(grain_with, 0, 0),
    ("Grain", "2 threads"): partial(grain_with, WORKERS, 0),
    ("Grain", "2 processes"): partial(grain_with, 0, WORKERS),
    ("torchdata.nodes", "0 workers"): partial(torchdata_nodes, None, default_collate),
    ("torchdata.nodes", "2 threads"): partial(torchdata_nodes, "thread", default_collate),
    ("torchdata.nodes", "2 processes"): partial(torchdata_nodes, "process", default_collate),
    ("torchdata.nodes", "2 processes, numpy"): partial(
        torchdata_nodes, "process", collate_to_numpy
    ),
    ("seqtools.prefetch", "2 threads"): partial(seqtools_prefetch, "thread"),
    ("seqtools.prefetch", "2 processes"): partial(seqtools_prefetch, "process"),
}
# These take a workload's arrays rather than its dataset.
ON_ARRAYS = {("tensordict", "arrays"): tensordict_on, ("ArrayDataset", "arrays"): array_dataset_on}
