"""Datasets that are long, in many parts or in chunks: memory for orders, and CPU time."""

import resource
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import psutil
import torch
from torch.utils.data import ConcatDataset, TensorDataset

from benchmarks.isolation import in_isolation, prepare_to_fork
from benchmarks.report import describe_machine, judge
from benchmarks.timing import in_turns
from seqloader import ArrayDataset, ChunkSampler, DataLoader, ShardSampler

TorchLoader = torch.utils.data.DataLoader
LONG = range(100_000_000)
IMAGES, TABLE = (8192, 3, 32, 32), (200_000, 32)
HDF5_LAYOUTS = {
    "a chunk for each image": (IMAGES, (1, 3, 32, 32), None),
    "64 images a chunk, lzf": (IMAGES, (64, 3, 32, 32), "lzf"),
    "images in h5py's own chunks": (IMAGES, True, None),
    "1,000 rows of a table a chunk, gzip": (TABLE, (1000, 32), "gzip"),
}


def peak_bytes_a_sample(sampler, num_workers=0):
    """How far the first batch raises the memory of a new process."""

    def measure():
        before = psutil.Process().memory_info().rss
        next(iter(DataLoader(LONG, 256, sampler=sampler, num_workers=num_workers)))
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before

    return in_isolation(measure) / len(LONG)


def cpu_ratio(work, ours, theirs, rounds):
    """Our median CPU time for `work(loader)` ÷ torch's."""
    seconds = {ours: [], theirs: []}
    for loader in in_turns(seconds, rounds):
        start = time.process_time()
        result = work(loader)
        seconds[loader].append(time.process_time() - start)
        del result  # stopping an iterator's workers is not timed
    return statistics.median(seconds[ours]) / statistics.median(seconds[theirs])


def first_batch(loader):
    next(batches := iter(loader))
    return batches


def concat_start(dataset, num_workers, seed=None):
    options = {"batch_size": 64, "shuffle": True, "num_workers": num_workers}
    ours = DataLoader(dataset, seed=seed, **options)
    return cpu_ratio(first_batch, ours, TorchLoader(dataset, **options), rounds=15)


def start_of_ten_billion():
    """The milliseconds to the first batch of a seeded, shuffled epoch."""
    start = time.perf_counter()
    batches = first_batch(DataLoader(range(10**10), 64, shuffle=True, num_workers=2, seed=0))
    seconds = time.perf_counter() - start
    del batches
    return 1000 * seconds


def hdf5_reading(shape, chunks, compression, batch_size):
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := Path(folder, "data.h5"), "w") as file:
            data = random.integers(0, 64, shape, np.uint8)
            file.create_dataset("x", data=data, chunks=chunks, compression=compression)
        with h5py.File(path) as file:
            x, order = file["x"], random.permutation(shape[0])[:1024].tolist()
            ours = DataLoader(ArrayDataset(x), batch_size, sampler=order)
            theirs = TorchLoader(x, batch_size, sampler=order)
            torch.testing.assert_close([batch for [batch] in ours], list(theirs))
            return cpu_ratio(list, ours, theirs, rounds=7)


def main():
    print(describe_machine())
    prepare_to_fork()
    in_bytes = partial(judge, unit=" bytes a sample")
    chunked = peak_bytes_a_sample(ChunkSampler(LONG, 10_000))
    shares = [peak_bytes_a_sample(ShardSampler(LONG, n, 0)) for n in (1, 4, 8, 64, 1024, 16384)]
    parts = ConcatDataset(TensorDataset(torch.zeros(5, 4), torch.zeros(5)) for _ in range(20_000))
    verdicts = [
        judge("first batch of ten billion", start_of_ten_billion(), at_most=1000, unit=" ms"),
        in_bytes("ChunkSampler's peak", chunked, at_most=16),
        in_bytes("ShardSampler's highest peak on 1 to 16,384 ranks", max(shares), at_most=0.25),
        *(
            judge(f"first batch of 20,000 parts, {name}", concat_start(parts, *options), at_most=2)
            for name, options in {"0 workers": [0], "2 workers": [2], "2, seeded": [2, 0]}.items()
        ),
        *(
            judge(f"HDF5, {name}, batch {size}", hdf5_reading(*layout, size), at_most=1.1)
            for name, layout in HDF5_LAYOUTS.items()
            for size in (4, 64)
        ),
    ]
    shared = peak_bytes_a_sample(ChunkSampler(LONG, 10_000), num_workers=2)
    print(f"  ChunkSampler's peak as its order is copied for workers: {shared:.2f} bytes a sample")
    print(f"  first batch of 20,000 parts, 0 workers, seeded: {concat_start(parts, 0, 0):.2f}×")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
