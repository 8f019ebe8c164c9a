"""Length-aware batching: how much is padding, and how fast it is ordered and padded."""

import sys
import time
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, RandomSampler

import seqloader
from benchmarks.report import describe_machine, judge
from benchmarks.timing import best_against_best
from seqloader import PadCollate, SortishSampler, SortSampler, TokenBatchSampler

BATCH_SIZE = 64


def log_normal_lengths(count):
    lengths = np.random.default_rng(0).lognormal(np.log(60), 0.8, count)
    return lengths.round().clip(1, 512).astype(np.int64)


def token_budget(lengths):
    return round(BATCH_SIZE * lengths.mean())


def padding_percent(lengths, batches):
    return 100 - 100 * lengths.sum() / sum(len(b) * lengths[b].max() for b in batches)


def report_variety():
    """How many batches come again in the next epoch, for clips of 1 to 30 s in batches of 120 s."""
    seconds = np.random.default_rng(0).uniform(1, 30, 2000)
    for tolerance in (0, 0.02, 0.1):
        sampler = TokenBatchSampler(seconds, 120, tolerance=tolerance)
        first, second = ({tuple(sorted(batch)) for batch in sampler} for _ in range(2))
        padding = padding_percent(seconds, list(map(list, first)))
        print(
            f"  tolerance={tolerance}: {len(first & second)} of {len(first)} batches come again, "
            f"with {padding:.1f}% padding"
        )


def pad_with_torch(samples, convert=None):
    tokens, labels = zip(*samples, strict=True)
    tokens = tokens if convert is None else list(map(convert, tokens))
    return [pad_sequence(tokens, batch_first=True), torch.tensor(labels)]


# How a dataset may hold its sequences, and the quickest way from that to what pad_sequence takes.
FORMS = {
    "tensors": (torch.from_numpy, None),
    "arrays": (np.asarray, torch.from_numpy),
    "lists": (np.ndarray.tolist, torch.tensor),
}


def padding_speed_up(lengths, store, convert):
    random = np.random.default_rng(0)
    dataset = [(store(random.integers(30_000, size=n)), label) for label, n in enumerate(lengths)]

    def side(loader_class, collate_fn):
        return lambda **options: loader_class(
            dataset,
            BATCH_SIZE,
            sampler=SortishSampler(lengths, BATCH_SIZE),
            collate_fn=collate_fn,
            **options,
        )

    ours = side(seqloader.DataLoader, PadCollate())
    theirs = side(torch.utils.data.DataLoader, partial(pad_with_torch, convert=convert))
    for our_batch, their_batch in zip(ours(), theirs(), strict=True):
        torch.testing.assert_close(our_batch, their_batch)
    return best_against_best(ours, theirs, epochs=5)


def seconds_to_order(make_sampler):
    start = time.perf_counter()
    for _ in make_sampler():
        pass
    return time.perf_counter() - start


def main():
    print(describe_machine())
    lengths, many = log_normal_lengths(100_000), log_normal_lengths(10_000_000)
    shuffled = padding_percent(lengths, BatchSampler(RandomSampler(lengths), BATCH_SIZE, False))
    print(f"  padding under plain shuffling: {shuffled:.1f}%")
    report_variety()
    batchings = {
        "SortishSampler": BatchSampler(SortishSampler(lengths, BATCH_SIZE), BATCH_SIZE, False),
        "TokenBatchSampler": TokenBatchSampler(lengths, token_budget(lengths)),
    }
    samplers = {
        "SortSampler": lambda: SortSampler(many),
        "SortishSampler": lambda: SortishSampler(many, BATCH_SIZE),
        "TokenBatchSampler": lambda: TokenBatchSampler(many, token_budget(many)),
    }
    verdicts = [
        *(
            judge(f"padding under {name}", padding_percent(lengths, batches), at_most=10, unit="%")
            for name, batches in batchings.items()
        ),
        *(
            judge(
                f"PadCollate against pad_sequence, {name}",
                padding_speed_up(lengths, *form),
                at_least=2,
            )
            for name, form in FORMS.items()
        ),
        *(
            judge(f"ten million lengths, {name}", seconds_to_order(make), at_most=5, unit=" s")
            for name, make in samplers.items()
        ),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
