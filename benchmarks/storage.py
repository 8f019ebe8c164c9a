"""Mapped files, compact lists and the sample cache."""

import multiprocessing
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

import seqloader
from benchmarks.report import describe_machine, judge
from benchmarks.timing import best_against_best
from benchmarks.user_datasets import photographs

TorchLoader = torch.utils.data.DataLoader


class MemmapRows(torch.utils.data.Dataset):
    def __init__(self, *paths):
        self.features, self.targets = (np.load(path, mmap_mode="r") for path in paths)

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        features, targets = self.features[index].copy(), self.targets[index].copy()
        return torch.from_numpy(features), torch.from_numpy(targets)


def mapped_speed_up(folder):
    paths = folder / "features.npy", folder / "targets.npy"
    for path, width in zip(paths, (5, 3), strict=True):
        np.save(path, np.random.default_rng(0).random((100_000, width), np.float32))
    ours, theirs = seqloader.ArrayDataset(*map(seqloader.open_array, paths)), MemmapRows(*paths)
    return best_against_best(
        lambda **options: seqloader.DataLoader(ours, 512, shuffle=True, **options),
        lambda **options: TorchLoader(theirs, 512, shuffle=True, **options),
        epochs=5,
    )


def decode(path):
    with Image.open(path) as image:
        return np.array(image.convert("RGB"))


def cached_speed_up(folder):
    decoded = seqloader.Pipeline(photographs(folder, 1024)).map(decode)
    cached = decoded.cache(folder / "cache", num_workers=2, progress=False)
    return best_against_best(
        lambda **options: seqloader.DataLoader(cached, 32, shuffle=True, **options),
        lambda **options: seqloader.DataLoader(decoded, 32, shuffle=True, **options),
        epochs=5,
    )


def private_megabytes():
    """Of this process and its workers, leaving out the page cache."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children()):
        try:
            memory = process.memory_info()
        except psutil.NoSuchProcess:
            continue
        total += memory.rss - memory.shared
    return total / 1e6


def peak_during(work):
    peaks, done = [], threading.Event()

    def watch():
        while not done.wait(0.02):
            peaks.append(private_megabytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return max(peaks)


def sample(index):
    return np.full(100_000, index % 256, np.uint8), f"sample {index}"


def peaks_for_a_cache(count):
    with tempfile.TemporaryDirectory() as folder:
        data = seqloader.Pipeline(range(count)).map(sample)
        building = peak_during(lambda: data.cache(folder, num_workers=2, progress=False))
        options = {"shuffle": True, "num_workers": 2}
        loader = seqloader.DataLoader(seqloader.open_cache(folder), 64, **options)
        return building, peak_during(lambda: sum(1 for _ in loader))


def memory_growth():
    """Each size gets a new process, so that neither inherits the other's heap."""
    context = multiprocessing.get_context("spawn")
    options = {"initializer": multiprocessing.set_start_method, "initargs": ("fork", True)}
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1, **options) as pool:
        small, large = pool.map(peaks_for_a_cache, (5_000, 50_000))
    print(f"  peak private MB while building and reading: {np.round([small, large]).tolist()}")
    return [after / before for before, after in zip(small, large, strict=True)]


class ReadsEveryPath:
    def __init__(self, paths):
        self.paths = paths

    def __getitem__(self, _):
        before = psutil.Process().memory_full_info().uss
        for index in range(len(self.paths)):
            self.paths[index]
        return (psutil.Process().memory_full_info().uss - before) / 1e6


def copied_by_a_worker(paths):
    [megabytes] = seqloader.DataLoader(ReadsEveryPath(paths), None, sampler=[0], num_workers=1)
    return megabytes


class SumsEverything:
    def __init__(self, rows):
        self.rows = rows

    def __getitem__(self, _):
        self.rows.sum()
        return private_megabytes()


def spawned_with_a_memmap(path, megabytes):
    np.save(path, np.ones((megabytes, 1_000_000), np.uint8))
    dataset = SumsEverything(np.load(path, mmap_mode="r")[1:])
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    [private] = seqloader.DataLoader(dataset, None, sampler=[0], **options)
    return private


def main():
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        mapped, cached = mapped_speed_up(Path(folder)), cached_speed_up(Path(folder))
        small, large = (spawned_with_a_memmap(Path(folder, f"{n}.npy"), n) for n in (2, 202))
    building, reading = memory_growth()
    paths = [f"/data/images/{index:083}.jpg" for index in range(1_000_000)]
    print(f"  a worker copies {copied_by_a_worker(paths):.0f} MB of a list of 100 MB of paths")
    packed = copied_by_a_worker(seqloader.pack(paths))
    verdicts = [
        judge("and of a compact list of them", packed, at_most=10, unit=" MB"),
        judge("200 MB more of a memmap in a spawned worker", large - small, at_most=20, unit=" MB"),
        judge("mapped files against torch's per-row memmap", mapped, at_least=30),
        judge("cached JPEGs against decoding them", cached, at_least=10),
        judge("private memory to build 5 GB ÷ 0.5 GB", building, at_most=1.1),
        judge("private memory to read 5 GB ÷ 0.5 GB", reading, at_most=1.1),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
