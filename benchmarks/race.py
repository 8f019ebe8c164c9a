"""Race seqloader against torch's loader, and exit with an error if a target is missed."""

import argparse
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import seqloader
from benchmarks.report import describe_machine, judge
from benchmarks.workloads import WORKLOADS

SIDES = {"torch": torch.utils.data.DataLoader, "seqloader": seqloader.DataLoader}
SETTINGS = {
    "0 workers": {},
    "2 workers": {"num_workers": 2},
    "2 persistent": {"num_workers": 2, "persistent_workers": True},
}


def check_epoch(loader, workload):
    """Run the untimed first epoch, and check that it has every sample once."""
    seen = sorted(index for batch in loader for index in workload.indices_of(batch).tolist())
    if seen != list(range(len(loader.dataset))):
        sys.exit(f"{type(loader).__module__} did not deliver every sample exactly once")


def time_epoch(loader):
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def race(loaders, epochs):
    """Each loader's median rate in samples per second. They take turns, in a shuffled order."""
    seconds = {name: [] for name in loaders}
    turns = random.Random(0)
    for _ in range(epochs):
        for name in turns.sample(list(loaders), len(loaders)):
            seconds[name].append(time_epoch(loaders[name]))
    return {name: len(loaders[name].dataset) / statistics.median(seconds[name]) for name in loaders}


def best_against_best(ours, theirs, epochs):
    """Each side is a function from a setting's options to a loader."""
    sides = {"ours": ours, "theirs": theirs}
    loaders = {(s, name): make(**SETTINGS[name]) for s, make in sides.items() for name in SETTINGS}
    rates = race(loaders, epochs)
    best = {side: max(rates[side, name] for name in SETTINGS) for side in sides}
    return best["ours"] / best["theirs"]


def measure(workload, epochs):
    with tempfile.TemporaryDirectory() as directory:
        dataset = workload.make(Path(directory))
        loaders = {
            (side, setting): loader_class(dataset, workload.batch_size, shuffle=True, **options)
            for side, loader_class in SIDES.items()
            for setting, options in SETTINGS.items()
        }
        for loader in loaders.values():
            check_epoch(loader, workload)
        return race(loaders, epochs)


def report(name, workload, rates):
    print(f"\n{name:<12}" + "".join(f"{setting:>14}" for setting in SETTINGS))
    for side in SIDES:
        print(f"  {side:<10}" + "".join(f"{rates[side, s]:>14,.0f}" for s in SETTINGS))
    best = {side: max(rates[side, setting] for setting in SETTINGS) for side in SIDES}
    at_two = rates["seqloader", "2 workers"] / rates["torch", "2 workers"]
    return [
        judge(
            "best against best", best["seqloader"] / best["torch"], at_least=workload.best_target
        ),
        judge("both at 2 workers", at_two, at_least=workload.two_worker_target),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--epochs", type=int, default=9, help="timed epochs per contestant")
    arguments = parser.parse_args()
    print(f"Samples per second, median of {arguments.epochs} epochs. {describe_machine()}")
    verdicts = []
    for name in arguments.only:
        verdicts += report(name, WORKLOADS[name], measure(WORKLOADS[name], arguments.epochs))
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
