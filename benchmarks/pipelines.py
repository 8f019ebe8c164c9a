"""What a pipeline costs, against the code that a person would write by hand."""

import statistics
import sys
import timeit

import numpy as np
import seqtools
import torch

import seqloader
from benchmarks.report import describe_machine, judge
from benchmarks.timing import race
from benchmarks.workloads import Digits, normalise
from seqloader import Pipeline

BATCH_SIZE = 256


class ByHand:
    """A numpy loop over a fresh permutation, which reads each batch with `read`."""

    def __init__(self, features, labels, read):
        self.dataset, self.labels, self.read = features, labels, read

    def __iter__(self):
        order = np.random.default_rng(0).permutation(len(self.labels))
        for start in range(0, len(order), BATCH_SIZE):
            rows = order[start : start + BATCH_SIZE]
            yield self.read(self.dataset, rows), self.read(self.labels, rows)


class ByPipeline:
    """Built anew for each epoch, so that it too pays for its permutation."""

    def __init__(self, features, labels):
        self.dataset, self.labels = features, labels

    def __iter__(self):
        return iter(Pipeline(self.dataset).zip(self.labels).shuffle(seed=0).batch(BATCH_SIZE))


def against_numpy():
    arrays = np.random.default_rng(0).random((200_000, 32), np.float32), np.arange(200_000)
    contestants = {
        "pipeline": ByPipeline(*arrays),
        "index": ByHand(*arrays, lambda array, rows: torch.from_numpy(array[rows])),
        "take": ByHand(*arrays, lambda array, rows: torch.from_numpy(array.take(rows, 0))),
    }
    rates = race(contestants, epochs=41)
    return [
        judge(f"time against a loop with {how}", rates[name] / rates["pipeline"], at_most=1.5)
        for name, how in [("index", "x[rows]"), ("take", "np.take")]
    ]


def building():
    p = Pipeline(np.ones((1_000_000, 2))).map(abs)
    builders = {
        "map": lambda: p.map(abs),
        "starmap": lambda: p.starmap(max),
        "random_map": lambda: p.random_map(max),
        "gather": lambda: p.gather([3, 1]),
        "zip": lambda: p.zip(p),
        "concat": lambda: p.concat(p),
        "shuffle": p.shuffle,
        "shard": lambda: p.shard(2, 0),
        "split": lambda: p.split([0.9, 0.1]),
        "mix": lambda: seqloader.mix([p, p], [1, 2]),
        "batch": lambda: p.batch(2),
        "prefetch": lambda: p.prefetch(2),
        "tensors": p.tensors,
        "pin": p.pin,
    }
    seconds = {
        n: statistics.median(timeit.repeat(b, number=1, repeat=101)) for n, b in builders.items()
    }
    slowest = max(seconds, key=seconds.get)
    label = f"building the slowest stage, {slowest}"
    return [judge(label, seconds[slowest] * 1000, at_most=0.2, unit=" ms")]


def seqtools_chain():
    by_hand = Digits(30_000)
    pairs = seqtools.collate([by_hand.pixels, range(len(by_hand))])
    chain = seqtools.starmap(lambda pixels, label: (normalise(pixels), label), pairs)
    verdicts = []
    for workers in (0, 2):
        options = {"batch_size": 64, "shuffle": True, "num_workers": workers}
        loaders = {
            "ours": seqloader.DataLoader(chain, **options),
            "torch": torch.utils.data.DataLoader(by_hand, **options),
        }
        rates = race(loaders, epochs=7)
        label = f"a seqtools chain against a Dataset in torch's loader, {workers} workers"
        verdicts.append(judge(label, rates["ours"] / rates["torch"], at_least=1))
    return verdicts


def main():
    print(describe_machine())
    sys.exit(not all([*against_numpy(), *building(), *seqtools_chain()]))


if __name__ == "__main__":
    main()
