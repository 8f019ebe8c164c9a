"""What a seed and a saved state cost, and the start of an epoch of ten billion samples."""

import sys
import time
import timeit
import tracemalloc

import seqloader
from benchmarks.report import describe_machine, judge
from benchmarks.timing import race
from benchmarks.workloads import Digits


def percent_cost_of_a_seed(dataset, **options):
    loaders = {
        seed: seqloader.DataLoader(dataset, 64, shuffle=True, seed=seed, **options)
        for seed in (None, 0)
    }
    rates = race(loaders, epochs=21)
    return 100 * (rates[None] / rates[0] - 1)


def microseconds_per_state(dataset):
    loader = seqloader.DataLoader(dataset, 64, shuffle=True, seed=0)
    next(iter(loader))
    return min(timeit.repeat(loader.state_dict, number=1000, repeat=5)) * 1000


def first_batch(make):
    """Its seconds and its megabytes, in two runs since tracing slows one down."""
    start = time.perf_counter()
    next(batches := iter(make()))
    seconds = time.perf_counter() - start
    del batches
    tracemalloc.start()
    next(iter(make()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak / 1e6


def main():
    print(describe_machine())
    digits, huge = Digits(60_000), range(10**10)
    cost = percent_cost_of_a_seed(digits, num_workers=2, persistent_workers=True)
    verdicts = [judge("a seed on digits with 2 workers", cost, at_most=15, unit="%")]
    cost = percent_cost_of_a_seed(digits)
    verdicts.append(judge("and without workers", cost, at_most=10, unit="%"))
    print(f"  state_dict(): {microseconds_per_state(digits):.0f} µs")
    for name, make in {
        "DataLoader": lambda: seqloader.DataLoader(huge, 64, True, num_workers=2, seed=0),
        "ShardSampler": lambda: seqloader.DataLoader(
            huge, 64, sampler=seqloader.ShardSampler(huge, 8, 3)
        ),
        "Pipeline.shuffle": lambda: seqloader.Pipeline(huge).shuffle().batch(64),
    }.items():
        seconds, megabytes = first_batch(make)
        verdicts += [
            judge(f"first of ten billion, {name}", seconds * 1000, at_most=1000, unit=" ms"),
            judge("and its memory", megabytes, at_most=100, unit=" MB"),
        ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
