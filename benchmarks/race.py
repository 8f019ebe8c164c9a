"""Race seqloader against torch's loader, its peers, and the limit of each workload."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.contestants import LOADERS, ON_ARRAYS, PEERS, SETTINGS, bare_reads, take_loop
from benchmarks.isolation import in_isolation, prepare_to_fork
from benchmarks.report import describe_machine, judge
from benchmarks.timing import in_turns
from benchmarks.workloads import WORKLOADS

LIMIT = "limit", "by hand"
LEAST_SECONDS_PER_TURN = 0.5
LONG_EPOCH_SECONDS = 4  # one that long is timed as it is checked, from its first batch
PEER_ROUNDS = 3  # at most, and after the first only at its best, as peers take most of the time


def entrants(workload, dataset, with_peers):
    size = workload.batch_size
    on_dataset = {**LOADERS, **(PEERS if with_peers else {})}
    if workload.two_worker_target is not None:
        on_dataset[LIMIT] = take_loop if workload is WORKLOADS["tabular"] else bare_reads
    entries = {name: partial(enter, dataset, size) for name, enter in on_dataset.items()}
    if with_peers and workload.columns_of is not None:
        columns = workload.columns_of(dataset)
        entries |= {name: partial(enter, columns, size) for name, enter in ON_ARRAYS.items()}
    return entries


def check_epoch(name, batches, workload, dataset):
    """Every sample comes once, and a sample of each batch is what the dataset has.

    It returns the seconds from the first batch to the last, in which nothing is compared.
    """
    seen, last_rows, start = [], {}, None
    for batch in batches:
        start = start or time.perf_counter()
        if name == LIMIT and isinstance(batch, list):
            seen += batch
            continue
        fields = [batch[key] for key in batch.keys()] if hasattr(batch, "keys") else batch  # noqa: SIM118
        seen += workload.indices_of(fields).tolist()
        last_rows[seen[-1]] = [np.asarray(field[-1]).copy() for field in fields]
    seconds = time.perf_counter() - start
    for index, row in last_rows.items():
        expected = sample.values() if isinstance(sample := dataset[index], dict) else sample
        for ours, value in zip(row, expected, strict=True):
            if not (
                np.array_equal(ours, value) if workload.repeats else ours.shape == np.shape(value)
            ):
                sys.exit(f"{name} delivered something else as sample {index}")
    if sorted(seen) != list(range(len(dataset))):
        sys.exit(f"{name} did not deliver every sample exactly once")
    return seconds


def timed_epochs(epoch):
    seconds = []
    while sum(seconds) < LEAST_SECONDS_PER_TURN:
        start = time.perf_counter()
        for _ in epoch():
            pass
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def deserves_a_turn(peer, seconds):
    if not seconds[peer]:
        return True
    tried = [name for name in PEERS if name[0] == peer[0] and seconds[name]]
    best = min(tried, key=lambda name: statistics.median(seconds[name]))
    return peer == best and len(seconds[peer]) < PEER_ROUNDS


def measure(workload, rounds, with_peers):
    """Samples per second. A turn is one checked epoch and then the timed ones."""

    def turn(name):
        with entries[name]() as epoch:
            seconds = check_epoch(name, epoch(), workload, dataset)
            return seconds if seconds > LONG_EPOCH_SECONDS else timed_epochs(epoch)

    with tempfile.TemporaryDirectory() as directory:
        dataset = workload.make(Path(directory))
        entries, seconds = entrants(workload, dataset, with_peers), defaultdict(list)
        for name in in_turns(entries, rounds):
            if name not in PEERS or deserves_a_turn(name, seconds):
                if (median := in_isolation(partial(turn, name))) is not None:
                    seconds[name].append(median)
                elif name in PEERS:
                    print(f"  {name} hung, and loses a turn")
                else:
                    sys.exit(f"{name} hung")
        return {n: len(dataset) / statistics.median(seconds[n]) for n in entries if seconds[n]}


def report(workload, rates):
    best = defaultdict(float)
    for (side, setting), rate in rates.items():
        print(f"  {side:<18}{setting:<20}{rate:>12,.0f}")
        best[side] = max(best[side], rate)
    ours = best["seqloader"]
    verdicts = [
        judge("our best against torch's", ours / best["torch"], at_least=workload.best_target)
    ]
    for setting in SETTINGS:
        targets = {"0 workers": workload.no_worker_target, "2 workers": workload.two_worker_target}
        ratio = rates["seqloader", setting] / rates["torch", setting]
        verdicts.append(judge(f"both at {setting}", ratio, at_least=targets.get(setting) or 1))
    if workload is WORKLOADS["tabular"]:
        verdicts.append(judge("the limit against ours", best["limit"] / ours, at_most=1.1))
    elif "limit" in best:
        print(f"  the limit against ours: {best['limit'] / ours:.2f}×")
    for peer in dict.fromkeys(side for side, _ in PEERS if side in best):
        verdicts.append(judge(f"our best against {peer}'s", ours / best[peer], at_least=1))
    if "tensordict" in best:
        ratio = best["ArrayDataset"] / best["tensordict"]
        verdicts.append(judge("ArrayDataset against tensordict", ratio, at_least=1))
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contestant")
    parser.add_argument("--no-peers", action="store_true", help="race only torch and the limit")
    parser.add_argument(
        "--save", type=Path, help="a JSON file for the rates, to draw the chart from"
    )
    arguments = parser.parse_args()
    print(f"Samples per second, median of {arguments.rounds} turns. {describe_machine()}")
    prepare_to_fork()
    verdicts, results = [], {}
    for name in arguments.only:
        print(f"\n{name}")
        rates = measure(WORKLOADS[name], arguments.rounds, not arguments.no_peers)
        verdicts += report(WORKLOADS[name], rates)
        results[name] = {", ".join(key): round(rate) for key, rate in rates.items()}
        if arguments.save:
            arguments.save.write_text(json.dumps(results, indent=1))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
