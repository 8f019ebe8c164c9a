"""Everyone in the race. Each is a context manager that gives a function to start an epoch.

A peer gets whole batches as its unit of work wherever it allows that, and keeps its workers from
one epoch to the next if it can.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import islice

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
def a_loader(loader_class, options, dataset, size, collate=default_collate):
    loader = loader_class(dataset, size, shuffle=True, collate_fn=collate, **options)
    yield lambda: loader


def index_batches(dataset, size):
    return BatchSampler(RandomSampler(dataset), size, drop_last=False)


def fetch(dataset, collate, indices):
    if hasattr(dataset, "__getitems__"):  # as torch's loader would call it
        return collate(dataset.__getitems__(list(indices)))
    return collate([dataset[index] for index in indices])


def collate_to_numpy(collate, samples):
    """Some peers' shared memory carries no tensors, and small arrays pickle faster for all."""
    return tree_map_only(torch.Tensor, torch.Tensor.numpy, collate(samples))


def with_numpy(peer, dataset, size, collate):
    return peer(dataset, size, partial(collate_to_numpy, collate))


def one_thread(*_):
    torch.set_num_threads(1)  # as torch's own workers do


def adopt_dataset(dataset):
    global _dataset
    _dataset = dataset
    one_thread()


def fetch_adopted(collate, indices):
    return fetch(_dataset, collate, indices)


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
def spdl_threads(dataset, size, collate):
    yield partial(spdl_epoch, dataset, size, partial(fetch, dataset, collate))


@contextmanager
def spdl_processes(dataset, size, collate):
    with ProcessPoolExecutor(WORKERS, FORK, adopt_dataset, (dataset,)) as pool:
        pool.submit(int).result()  # it forks now, before SPDL has started any thread
        yield partial(spdl_epoch, dataset, size, partial(fetch_adopted, collate), pool)


@contextmanager
def grain_with(threads, processes, dataset, size, collate):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(dataset[0]))
    batches = grain.MapDataset.source(dataset).shuffle(seed=0)
    batches = batches.batch(
        size, batch_fn=partial(collate_to_numpy, collate) if has_tensors else None
    )
    reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    stream = batches.repeat().to_iter_dataset(reading)
    if processes:
        options = grain.MultiprocessingOptions(processes, per_worker_buffer_size=2)
        stream = stream.mp_prefetch(options, worker_init_fn=one_thread)
    iterator = iter(stream)
    yield lambda: islice(iterator, len(batches))
    iterator.close()


@contextmanager
def torchdata_nodes(method, dataset, size, collate):
    from torchdata import nodes

    def fetch_in_a_process(indices):
        one_thread()
        return fetch(dataset, collate, indices)

    # It forks while its sampler runs on a thread, and torch's first calls hold locks.
    fetch(dataset, collate, next(iter(index_batches(dataset, size))))
    function = fetch_in_a_process if method == "process" else partial(fetch, dataset, collate)
    source = nodes.SamplerWrapper(index_batches(dataset, size))
    options = {"method": method, "multiprocessing_context": "fork"}
    mapped = (
        nodes.ParallelMapper(source, function, WORKERS, **options)
        if method
        else nodes.Mapper(source, function)
    )
    loader = nodes.Loader(mapped)
    yield lambda: loader


def import_peers():
    """Once, so that no turn spends its time on it."""
    for name in ("grain", "spdl.pipeline", "torchdata.nodes"):
        import_module(name)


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
    ("SPDL", "2 processes"): spdl_processes,
    ("SPDL", "2 processes, numpy"): partial(with_numpy, spdl_processes),
    ("Grain", "0 workers"): partial(grain_with, 0, 0),
    ("Grain", "2 threads"): partial(grain_with, WORKERS, 0),
    ("Grain", "2 processes"): partial(grain_with, 0, WORKERS),
    ("torchdata.nodes", "0 workers"): partial(torchdata_nodes, None),
    ("torchdata.nodes", "2 threads"): partial(torchdata_nodes, "thread"),
    ("torchdata.nodes", "2 processes"): partial(torchdata_nodes, "process"),
    ("torchdata.nodes", "2 processes, numpy"): partial(
        with_numpy, partial(torchdata_nodes, "process")
    ),
}
