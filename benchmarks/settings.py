"""Which setting suits which dataset: numbers of workers, `"auto"`, a seed and threads."""

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch

import seqloader
from benchmarks.contestants import SETTINGS
from benchmarks.isolation import isolated, prepare_to_fork
from benchmarks.report import describe_machine, judge
from benchmarks.timing import median_seconds, race
from benchmarks.workloads import WORKLOADS

COMPARED = SETTINGS | {
    "auto": {"num_workers": "auto"},
    "0 workers, seed": {"seed": 0},
    "2 persistent, seed": SETTINGS["2 persistent"] | {"seed": 0},
}
# One dataset of each kind, and how many times its usual length: "auto" needs epochs of seconds.
SCALES = {"cast_rows": 10, "negative_draws": 10, "point_files": 8, "pillow_files": 8}


class Sleeping:
    """Sample i is i, after a sleep. The sleeps go round. The number of cores does not matter."""

    def __init__(self, length, *seconds):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds[index % len(self.seconds)])
        return index


def rates_by_setting(dataset, batch_size, rounds):
    loaders = {
        name: seqloader.DataLoader(dataset, batch_size, shuffle=True, **options)
        for name, options in COMPARED.items()
    }
    race(loaders, epochs=1)  # which starts the workers, and lets "auto" choose
    return race(loaders, rounds)


def workers(rounds):
    print("Samples per second with no training step")
    for name, scale in SCALES.items():
        workload = WORKLOADS[name]
        with tempfile.TemporaryDirectory() as directory:
            dataset = workload.make(scale * workload.length, Path(directory))
            rates = isolated(rates_by_setting, dataset, workload.batch_size, rounds)
        print(f"  {name}:", "; ".join(f"{setting} {rate:,.0f}" for setting, rate in rates.items()))
        # "auto" starts its workers anew in each epoch.
        best = max(rates["0 workers"], rates["2 workers"])
        yield judge("  auto against the better of 0 and 2", rates["auto"] / best, at_least=0.85)


def skew(rounds):
    print("Every fourth batch takes 120 ms and the others 5 ms; 4 workers, prefetch_factor=4")
    dataset = Sleeping(128, 0.005, 0.005, 0.005, 0.12)
    options = {"num_workers": 4, "prefetch_factor": 4, "persistent_workers": True}
    with seqloader.DataLoader(dataset, seed=0, **options) as ours:
        loaders = {"ours": ours, "torch": torch.utils.data.DataLoader(dataset, **options)}
        for loader in loaders.values():
            if [batch.item() for batch in loader] != list(range(len(loader))):
                sys.exit("The batches are not in order.")
        seconds = median_seconds(loaders, rounds)
    yield judge("with a seed, against torch", seconds["torch"] / seconds["ours"], at_least=2.8)


def busy_share(loader, step):
    start, busy = time.perf_counter(), 0.0
    for _ in loader:
        got_at = time.perf_counter()
        time.sleep(step)
        busy += time.perf_counter() - got_at
    return busy / (time.perf_counter() - start)


def auto(rounds):
    print("A batch takes 100 ms and a step 20 ms, which takes five workers; 60 batches an epoch")
    found = defaultdict(list)
    for _ in range(rounds):
        with seqloader.DataLoader(Sleeping(60, 0.1), shuffle=True, num_workers="auto") as loader:
            busy_share(loader, 0.02)
            found["shares"].append(100 * busy_share(loader, 0.02))
            found["workers"].append(loader.stats().num_workers)
    label = f"auto chose {found['workers']} workers, and kept the second epoch busy"
    yield judge(label, statistics.median(found["shares"]), at_least=80, unit="%")


def threads(rounds):
    print("Each sample waits 10 ms")
    many = {"num_workers": 32, "worker_method": "thread"}
    loaders = {
        "none": seqloader.DataLoader(Sleeping(128, 0.01), 4),
        "threads": seqloader.DataLoader(Sleeping(128 * 32, 0.01), 4, **many),
    }
    rates = race(loaders, rounds)
    yield judge("32 threads against no workers", rates["threads"] / rates["none"], at_least=25)


PARTS = {"workers": workers, "skew": skew, "auto": auto, "threads": threads}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(describe_machine())
    warnings.filterwarnings("ignore", "This DataLoader will create")
    prepare_to_fork()
    verdicts = [met for name in arguments.only for met in PARTS[name](arguments.rounds)]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
