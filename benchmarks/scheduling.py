"""Measure balanced workers, `num_workers="auto"` and a Dask cluster.

Except in the race, samples sleep, so that the number of cores does not matter.
"""

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
from distributed import Client, LocalCluster

import seqloader
from benchmarks.contestants import SETTINGS
from benchmarks.isolation import in_isolation, prepare_to_fork
from benchmarks.report import describe_machine, judge
from benchmarks.timing import in_turns, median_seconds, time_epoch
from benchmarks.workloads import WORKLOADS

AUTO = {
    "auto, persistent": {"num_workers": "auto", "persistent_workers": True},
    "auto": {"num_workers": "auto"},
}


class Sleeping:
    """Sample i is i, after a sleep. The sleeps go round."""

    def __init__(self, length, *seconds):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds[index % len(self.seconds)])
        return index


def check_order(loader):
    if [batch.item() for batch in loader] != list(range(len(loader))):
        sys.exit("the batches are not in order")


def train(loader, step):
    """The share of one epoch's time that the loop was busy."""
    start, busy = time.perf_counter(), 0.0
    for _ in loader:
        got_at = time.perf_counter()
        time.sleep(step)
        busy += time.perf_counter() - got_at
    return busy / (time.perf_counter() - start)


def skew(arguments):
    print("Every fourth batch takes 120 ms and the others 5 ms; 4 workers, prefetch_factor=4")
    dataset = Sleeping(128, 0.005, 0.005, 0.005, 0.12)
    options = {"num_workers": 4, "prefetch_factor": 4, "persistent_workers": True}
    with seqloader.DataLoader(dataset, seed=0, **options) as ours:
        loaders = {"ours": ours, "torch": torch.utils.data.DataLoader(dataset, **options)}
        for loader in loaders.values():
            check_order(loader)
        seconds = median_seconds(loaders, arguments.rounds)
    return [judge("our rate against torch's", seconds["torch"] / seconds["ours"], at_least=2.8)]


def busy(arguments):
    print("A batch takes 100 ms and a step 20 ms, which takes five workers; 60 batches an epoch")
    verdicts = []
    for name, options in AUTO.items():
        shares, counts = [], []
        for _ in range(arguments.rounds):
            with seqloader.DataLoader(Sleeping(60, 0.1), shuffle=True, **options) as loader:
                train(loader, 0.02)
                shares.append(train(loader, 0.02))
                counts.append(loader.stats().num_workers)
        label = f"{name}, on {counts} workers, busy in the second epoch"
        verdicts.append(judge(label, 100 * statistics.median(shares), at_least=80, unit="%"))
    return verdicts


def race(arguments):
    print("Samples per second with no training step, all with a seed; auto is timed after 2 s")
    verdicts = []
    for name in arguments.workloads:
        rates, counts = race_on(WORKLOADS[name], arguments.rounds)
        print(f"  {name}:", "; ".join(f"{setting} {rate:,.0f}" for setting, rate in rates.items()))
        # Each is compared with the settings that keep their workers no longer than it does.
        for auto, options in AUTO.items():
            rivals = [s for s in SETTINGS if "persistent_workers" in options or "persist" not in s]
            label = f"  {auto}, on {counts[auto]} workers, against the best fixed setting"
            verdicts.append(judge(label, rates[auto] / max(map(rates.get, rivals)), at_least=0.85))
    return verdicts


def race_on(workload, rounds):
    def epochs_for(seconds, loader):
        times = []
        while sum(times) < seconds:
            times.append(time_epoch(loader))
        return statistics.mean(times)

    def take_turns():
        seconds = defaultdict(list)
        loaders = {
            name: seqloader.DataLoader(dataset, workload.batch_size, True, seed=0, **options)
            for name, options in (SETTINGS | AUTO).items()
        }
        for name, loader in loaders.items():
            epochs_for(2 if name in AUTO else 0.1, loader)
        for name in in_turns(loaders, rounds):
            seconds[name].append(epochs_for(0.3, loaders[name]))
        rates = {name: len(dataset) / statistics.median(seconds[name]) for name in loaders}
        return rates, {name: loaders[name].stats().num_workers for name in AUTO}

    with tempfile.TemporaryDirectory() as directory:
        dataset = workload.make(Path(directory))
        return in_isolation(take_turns, patience=120 * rounds) or sys.exit("A loader hung.")


def cluster(arguments):
    print("A batch takes 100 ms; Dask workers of one thread each, which are kept between epochs")
    rates = {}
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=0, **options) as workers, Client(workers) as client:
        for count in (1, 8):
            workers.scale(count)
            client.wait_for_workers(count)
            dataset = Sleeping(24 * count, 0.1)
            options = {"seed": 0, "client": client, "persistent_workers": True}
            with seqloader.DataLoader(dataset, **options) as loader:
                check_order(loader)
                seconds = median_seconds({count: loader}, arguments.rounds)[count]
            rates[count] = len(dataset) / seconds
            print(f"  {count} worker(s): {rates[count]:.1f} batches per second")
    return [judge("eight workers against one", rates[8] / rates[1], at_least=6)]


PARTS = {"skew": skew, "busy": busy, "race": race, "cluster": cluster}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(describe_machine())
    warnings.filterwarnings("ignore", "This DataLoader will create")
    prepare_to_fork()
    verdicts = [met for name in arguments.only for met in PARTS[name](arguments)]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
