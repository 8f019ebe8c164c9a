"""What changing only the import gains over torch's loader, and what other loaders gain."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

import seqloader.vision
from benchmarks.checks import first_epoch
from benchmarks.contestants import LOADERS, PEERS, import_peers
from benchmarks.isolation import in_isolation, isolated, prepare_to_fork
from benchmarks.report import describe_machine, judge
from benchmarks.timing import in_turns, time_epoch
from benchmarks.workloads import LIBRARY_WORKLOADS, NO_SLOWER, USER_WORKLOADS, WORKLOADS

GROUPS = {"Datasets that people write": USER_WORKLOADS, "Library datasets": LIBRARY_WORKLOADS}
ALONE, WITH_WORKERS = "0 workers", "2 persistent"
LEAST_SECONDS_PER_TURN = 0.4
PEER_ROUNDS = 2  # at most, and after the first only at its best, as peers take most of the time
PEER_PATIENCE = 45


def turn(enter, length):
    """The median seconds of an epoch, after one that starts the workers and is counted."""
    with enter() as epoch:
        delivered, seconds = sum(len(tree_leaves(batch)[0]) for batch in epoch()), []
        if delivered != length:
            sys.exit(f"An epoch had {delivered} samples rather than {length}.")
        while sum(seconds) < LEAST_SECONDS_PER_TURN:
            seconds.append(time_epoch(epoch()))
    return statistics.median(seconds)


def peer_turn(name, enter, length):
    """None if the peer hangs or cannot take this dataset, as when it cannot be pickled."""

    def attempt():
        try:
            return turn(enter, length)
        except Exception as error:
            return repr(error)[:100]

    if isinstance(outcome := in_isolation(attempt, PEER_PATIENCE), float):
        return outcome
    print(f"  {', '.join(name)} loses a turn: {outcome or 'it hung'}")
    return None


def deserves_a_turn(peer, seconds, turns):
    if not turns[peer]:
        return True
    tried = [name for name in PEERS if name[0] == peer[0] and seconds[name]]
    best = min(tried, key=lambda name: statistics.median(seconds[name]), default=None)
    return peer == best and turns[peer] < PEER_ROUNDS


def measure(workload, dataset, rounds, peers):
    """Samples per second, by loader and setting."""
    raced = {name: LOADERS[name] for name in LOADERS if name[1] in (ALONE, WITH_WORKERS)} | peers
    job = dataset, workload.batch_size, workload.collate_fn or default_collate
    entries = {name: partial(enter, *job) for name, enter in raced.items()}
    for setting in (ALONE, WITH_WORKERS):
        theirs, ours = (isolated(first_epoch, entries[s, setting]) for s in ("torch", "seqloader"))
        if ours != theirs:
            sys.exit(f"With {setting}, the batches differ from torch's.")
    seconds, turns = defaultdict(list), defaultdict(int)
    for name in in_turns(entries, rounds):
        if name not in peers:
            seconds[name].append(isolated(turn, entries[name], len(dataset)))
        elif deserves_a_turn(name, seconds, turns):
            turns[name] += 1
            if taken := peer_turn(name, entries[name], len(dataset)):
                seconds[name].append(taken)
    return {n: len(dataset) / statistics.median(seconds[n]) for n in entries if seconds[n]}


def report(workload, rates):
    """Print the rates. It returns each loader's best ÷ torch's, and whether we met our targets."""
    best = defaultdict(float)
    for (side, setting), rate in rates.items():
        print(f"  {side:<18}{setting:<20}{rate:>12,.0f}")
        best[side] = max(best[side], rate)
    gains = {side: rate / best["torch"] for side, rate in best.items() if side != "torch"}
    alone = rates["seqloader", ALONE] / rates["torch", ALONE]
    verdicts = [
        judge("our best against torch's", gains["seqloader"], at_least=workload.target),
        judge(f"both at {ALONE}", alone, at_least=NO_SLOWER),
    ]
    for peer in gains.keys() - {"seqloader"}:
        ratio = best["seqloader"] / best[peer]
        verdicts.append(judge(f"our best against {peer}'s", ratio, at_least=NO_SLOWER))
    return gains, all(verdicts)


def summarise(group, gains_by_workload):
    print(f"\n{group}: {len(gains_by_workload)}")
    for side in dict.fromkeys(side for gains in gains_by_workload.values() for side in gains):
        ratios = [gains[side] for gains in gains_by_workload.values() if side in gains]
        spread = f"from {min(ratios):.2f}× to {max(ratios):.2f}×"
        print(f"  {side}: median {statistics.median(ratios):.2f}×, {spread}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contestant")
    parser.add_argument("--no-peers", action="store_true", help="race only torch")
    parser.add_argument("--save", type=Path, help="a JSON file of the gains, for the chart")
    arguments = parser.parse_args()
    print(f"Samples per second, median of {arguments.rounds} turns. {describe_machine()}")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive a fork either
    prepare_to_fork()
    seqloader.vision.Decode()  # waits for the kernels, which a machine compiles once
    if peers := {} if arguments.no_peers else PEERS:
        import_peers()
    results, verdicts = defaultdict(dict), []
    for group, workloads in GROUPS.items():
        for name in filter(arguments.only.__contains__, workloads):
            print(f"\n{name}", flush=True)
            with tempfile.TemporaryDirectory() as directory:
                dataset = workloads[name].make(workloads[name].length, Path(directory))
                rates = measure(workloads[name], dataset, arguments.rounds, peers)
            results[group][name], is_met = report(workloads[name], rates)
            verdicts.append(is_met)
            if arguments.save:
                arguments.save.write_text(json.dumps(results, indent=1))
    for group, gains in results.items():
        summarise(group, gains)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
