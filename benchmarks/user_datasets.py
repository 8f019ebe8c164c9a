"""What changing only the import gains on datasets that people write themselves."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import seqloader
import seqloader.vision
from benchmarks.checks import summary_of_epoch
from benchmarks.contestants import SETTINGS
from benchmarks.isolation import isolated, prepare_to_fork
from benchmarks.report import describe_machine, judge
from benchmarks.timing import race
from benchmarks.user_workloads import NO_SLOWER, USER_WORKLOADS

SIDES = {"torch": torch.utils.data.DataLoader, "seqloader": seqloader.DataLoader}
ALONE, WITH_WORKERS = "0 workers", "2 persistent"
FAILED_TRACE_MS = 5


def measure(workload, dataset, epochs):
    """Each loader's samples per second, and whether ours reads by column.

    The epoch that is compared also starts the workers and warms the caches.
    """
    options = {"shuffle": True, "collate_fn": workload.collate_fn}
    loaders = {
        (side, setting): loader_class(dataset, workload.batch_size, **options, **SETTINGS[setting])
        for setting in (ALONE, WITH_WORKERS)
        for side, loader_class in SIDES.items()
    }
    for setting in (ALONE, WITH_WORKERS):
        theirs, ours = (summary_of_epoch(loaders[side, setting]) for side in SIDES)
        if ours != theirs:
            sys.exit(f"With {setting}, the batches differ from torch's.")
    rates = race(loaders, epochs)
    return rates, "read by the batch on" in " ".join(loaders["seqloader", ALONE].explain().split())


def seconds_to_try_tracing(workload, dataset):
    """What `vectorize=True` adds to a first batch, in a process that has traced nothing yet.

    The batch has one sample, so that the noise of reading it does not hide the difference.
    """

    def first_batch(vectorize):
        torch.manual_seed(0)
        start = time.perf_counter()
        loader = seqloader.DataLoader(dataset, collate_fn=workload.collate_fn, vectorize=vectorize)
        next(iter(loader))
        return time.perf_counter() - start

    *_, without = (first_batch(False) for _ in range(3))  # the first two warm everything else
    return first_batch(True) - without


def run(workload, scale, epochs):
    """Print one dataset's figures. It returns the two ratios, and whether all targets are met."""
    with tempfile.TemporaryDirectory() as directory:
        dataset = workload.make(max(2, round(workload.length * scale)), Path(directory))
        rates, is_by_column = isolated(measure, workload, dataset, epochs)
        turns = range(0 if is_by_column else epochs)
        costs = [isolated(seconds_to_try_tracing, workload, dataset) for _ in turns]
    print(f"  read by {'column' if is_by_column else 'sample'}")
    for (side, setting), rate in rates.items():
        print(f"  {side:<18}{setting:<20}{rate:>12,.0f}")
    theirs, ours = (max(rates[side, ALONE], rates[side, WITH_WORKERS]) for side in SIDES)
    best, alone = ours / theirs, rates["seqloader", ALONE] / rates["torch", ALONE]
    verdicts = [
        judge("our best against torch's", best, at_least=workload.best_target),
        judge(f"both at {ALONE}", alone, at_least=NO_SLOWER),
    ]
    if costs:
        cost = 1000 * statistics.median(costs)
        verdicts.append(judge("trying to trace it", cost, at_most=FAILED_TRACE_MS, unit=" ms"))
    return best, alone, all(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(USER_WORKLOADS)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--epochs", type=int, default=5, help="timed epochs for each loader")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each dataset's length")
    arguments = parser.parse_args()
    print(f"Samples per second, median of {arguments.epochs} epochs. {describe_machine()}")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive a fork either
    prepare_to_fork()
    seqloader.vision.Decode()  # waits for the kernels, which a machine compiles once
    results = []
    for name in arguments.only:
        print(f"\n{name}", flush=True)
        results.append(run(USER_WORKLOADS[name], arguments.scale, arguments.epochs))
    best, alone, verdicts = zip(*results, strict=True)
    print(f"\nOver {len(results)} datasets")
    for label, ratios in {"our best against torch's": best, f"both at {ALONE}": alone}.items():
        spread = f"from {min(ratios):.2f}× to {max(ratios):.2f}×"
        mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
        print(f"  {label}: geometric mean {mean:.2f}×, median {median:.2f}×, {spread}")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
