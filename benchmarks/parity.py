"""With the same arguments as torch's loader: awkward cases, and the other costs of an epoch."""

import gc
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import psutil
import torch
from torch.utils.data import (
    Dataset,
    IterableDataset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

import seqloader
from benchmarks.contestants import SETTINGS
from benchmarks.isolation import isolated, prepare_to_fork
from benchmarks.report import describe_machine, judge
from benchmarks.timing import in_turns, median_seconds, race, time_epoch
from benchmarks.workloads import WORKLOADS

SIDES = {"ours": seqloader.DataLoader, "torch": torch.utils.data.DataLoader}
NOISE = 0.1


class Digits(Dataset):
    def __init__(self, count):
        self.pixels = np.random.default_rng(0).integers(0, 256, (count, 28, 28), np.uint8)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return (self.pixels[index].astype(np.float32) / 255 - 0.1307) / 0.3081, index


class Images(Dataset):
    def __init__(self, count):
        self.images = torch.rand(count, 3, 224, 224)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], index


def tabular(count):
    return TensorDataset(torch.rand(count, 32), torch.arange(count))


class Stream(IterableDataset):
    def __init__(self, count):
        self.digits = Digits(count)

    def __iter__(self):
        info = get_worker_info()
        first, step = (0, 1) if info is None else (info.id, info.num_workers)
        return map(self.digits.__getitem__, range(first, len(self.digits), step))


class Repeated:
    """Many epochs as one, for those too short to time."""

    def __init__(self, loader, times):
        self.loader, self.times = loader, times

    def __iter__(self):
        for _ in range(self.times):
            yield from self.loader


def custom_collate(samples):
    images, labels = zip(*samples, strict=True)
    return torch.from_numpy(np.stack(images)), torch.tensor(labels)


def collate_and_flip(samples):
    images, labels = default_collate(samples)
    return images.flip(-1), labels


def cases():
    rows = {"ids": np.random.default_rng(0).integers(0, 999, (4_000, 32)), "label": range(4_000)}
    table = datasets.Dataset.from_dict(rows).with_format("torch")
    digits, shuffled = Digits(10_000), {"batch_size": 64, "shuffle": True}
    return {
        "batch_size=1": (Digits(1_000), {"batch_size": 1, "shuffle": True}),
        "batch_size=None": (Digits(1_000), {"batch_size": None, "shuffle": True}),
        "a custom collate": (digits, {**shuffled, "collate_fn": custom_collate}),
        "a collate that calls torch's": (digits, {**shuffled, "collate_fn": collate_and_flip}),
        "strings": ([f"sample number {n}" for n in range(50_000)], shuffled),
        "an iterable dataset": (Stream(10_000), {"batch_size": 64}),
        "a Hugging Face dataset": (table, shuffled),
        "tiny epochs": (Digits(16), {"batch_size": 8, "shuffle": True}),
    }


def judge_cases():
    for name, (dataset, arguments) in cases().items():
        for setting, options in SETTINGS.items():
            loaders = {s: cls(dataset, **arguments, **options) for s, cls in SIDES.items()}
            slowest = max(time_epoch(loader) for loader in [*loaders.values()] * 2)
            times = max(1, round(0.2 / min(slowest, time_epoch(loaders["torch"]))))
            seconds = median_seconds({s: Repeated(loaders[s], times) for s in SIDES}, epochs=7)
            yield judge(
                f"{name}, {setting}", seconds["torch"] / seconds["ours"], at_least=1 - NOISE
            )


def proportional_megabytes():
    processes = psutil.Process(), *psutil.Process().children()
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def costs_of(loader):
    gc.collect()
    start, cpu = time.perf_counter(), time.process_time()
    next(batches := iter(loader))
    first = time.perf_counter() - start
    for number, _ in enumerate(batches):
        if number == len(loader) // 2:
            before = time.process_time()
            memory = proportional_megabytes()
            cpu += time.process_time() - before
    return {"time to the first batch": first, "CPU time": time.process_time() - cpu, "PSS": memory}


def judge_costs():
    workloads = {
        "tabular": (tabular(50_000), 256),
        "digits": (Digits(20_000), 64),
        "images": (Images(1_024), 64),
    }
    for name, (dataset, size) in workloads.items():
        for workers in (0, 2):
            costs = {side: [] for side in SIDES}
            for side in in_turns(SIDES, 7):
                loader = SIDES[side](dataset, size, True, num_workers=workers)
                costs[side].append(costs_of(loader))
            for measure in costs["ours"][0]:
                ours, theirs = (statistics.median(c[measure] for c in costs[s]) for s in SIDES)
                yield judge(
                    f"{measure}, {name}, {workers} workers", ours / theirs, at_most=1 + NOISE
                )


def judge_scaling():
    for name, make, count, size in (
        ("tabular", tabular, 200_000, 256),
        ("digits", Digits, 20_000, 64),
    ):
        loaders = {n: seqloader.DataLoader(make(n), size, True) for n in (count, 10 * count)}
        small, large = race(loaders, epochs=7).values()
        yield judge(f"time per sample at ten times the {name}", small / large, at_most=1.25)


def seconds_to_try_tracing(dataset):
    """What `vectorize=True` adds to a first batch of one sample, in a process that is new to it."""

    def first_batch(vectorize):
        torch.manual_seed(0)
        start = time.perf_counter()
        next(iter(seqloader.DataLoader(dataset, vectorize=vectorize)))
        return time.perf_counter() - start

    *_, without = (first_batch(False) for _ in range(3))  # the first two warm everything else
    return first_batch(True) - without


def judge_failed_traces():
    for name in ("audio_files", "negative_draws", "point_files"):
        with tempfile.TemporaryDirectory() as directory:
            dataset = WORKLOADS[name].make(16, Path(directory))
            cost = statistics.median(isolated(seconds_to_try_tracing, dataset) for _ in range(5))
        yield judge(f"trying to trace {name}", 1000 * cost, at_most=5, unit=" ms")


def seconds_added_by_the_import():
    script = "import time, torch; t = time.time(); import seqloader; print(time.time() - t)"
    return statistics.median(
        float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)
    )


def main():
    print(describe_machine())
    threads = torch.get_num_threads()
    prepare_to_fork()
    verdicts = list(judge_failed_traces())
    torch.set_num_threads(threads)
    print("Our rate against torch's:")
    verdicts += judge_cases()
    print("Our cost against torch's:")
    verdicts += [*judge_costs(), *judge_scaling()]
    added = seconds_added_by_the_import()
    verdicts.append(judge("importing seqloader after torch", added, at_most=0.3, unit=" s"))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
