"""Threads on a dataset that waits, and what a mapped file costs a spawned worker."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import seqloader
from benchmarks.report import describe_machine, judge
from benchmarks.timing import race


class Waiting:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(0.01)
        return np.full(16, index)


def thread_speed_up():
    threads = {"num_workers": 32, "worker_method": "thread"}
    loaders = {
        "none": seqloader.DataLoader(Waiting(128), 4),
        "threads": seqloader.DataLoader(Waiting(128 * 32), 4, **threads),
    }
    rates = race(loaders, epochs=3)
    return rates["threads"] / rates["none"]


class ReadsEverything:
    def __init__(self, rows):
        self.rows = rows

    def __getitem__(self, _):
        self.rows.sum()
        memory = psutil.Process().memory_info()
        return (memory.rss - memory.shared) / 1e6  # leaving out the page cache, which all share


def private_megabytes(path, megabytes):
    np.save(path, np.ones((megabytes, 1_000_000), np.uint8))
    dataset = ReadsEverything(np.load(path, mmap_mode="r")[1:])
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    [private] = seqloader.DataLoader(dataset, None, sampler=[0], **options)
    return private


def main():
    print(describe_machine())
    with tempfile.TemporaryDirectory() as directory:
        small, large = (private_megabytes(Path(directory, f"{n}.npy"), n) for n in (2, 202))
    verdicts = [
        judge("32 threads against none, 10 ms per sample", thread_speed_up(), at_least=25),
        judge("200 MB more of file adds to a worker", large - small, at_most=20, unit=" MB"),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
