"""Data for language models: packing's padding and time, windows' rate, and a mix's memory."""

import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import psutil
import pyarrow as pa
import torch
from trl import pack_dataset

import seqloader
from benchmarks.isolation import in_isolation
from benchmarks.report import describe_machine, judge
from benchmarks.timing import best_against_best

ROW_LENGTH = 2048


def log_normal_lengths(count, median):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 1, count)
    return lengths.round().clip(1, ROW_LENGTH).astype(np.int64)


def arrow_documents(lengths):
    """Tokens of one byte each, so that ten million documents fit in memory."""
    offsets = np.append(0, lengths.cumsum())
    column = pa.LargeListArray.from_arrays(offsets, np.ones(offsets[-1], np.int8))
    return datasets.Dataset(pa.table({"input_ids": column}), fingerprint="documents")


def padding_percent(rows, lengths):
    return 100 - 100 * lengths.sum() / (len(rows) * ROW_LENGTH)


def judge_padding(median):
    lengths = log_normal_lengths(100_000, median)
    rows = seqloader.pack_sequences(arrow_documents(lengths), ROW_LENGTH)
    label = f"padding, median length {median}"
    return judge(label, padding_percent(rows, lengths), at_most=0.5, unit="%")


def pack_with_seqloader(documents):
    rows = seqloader.pack_sequences(documents, ROW_LENGTH)
    rows[0]  # the first read gives each document its place in the epoch
    return rows


def judge_plan(count):
    """Both start from one Arrow dataset. TRL packs 1,000 at a time, and also copies the tokens."""
    lengths = log_normal_lengths(count, 40)
    documents, seconds = arrow_documents(lengths), {}
    packers = {
        "seqloader": pack_with_seqloader,
        "TRL": partial(pack_dataset, seq_length=ROW_LENGTH),
    }
    for name, pack in packers.items():
        start = time.perf_counter()
        rows = pack(documents)
        seconds[name] = time.perf_counter() - start
        padding = padding_percent(rows, lengths)
        print(f"  {count:,} documents, {name}: {seconds[name]:.2f} s, {padding:.3f}% padding")
    speed_up = seconds["TRL"] / seconds["seqloader"]
    return judge(f"packing {count:,} documents against TRL", speed_up, at_least=1)


class Slices(torch.utils.data.Dataset):
    """Windows as people write them, over a mapped file."""

    def __init__(self, tokens, length):
        self.tokens, self.length = tokens, length

    def __len__(self):
        return len(self.tokens) // self.length

    def __getitem__(self, index):
        start = index * self.length
        return torch.from_numpy(self.tokens[start : start + self.length].astype(np.int64))


def windows_speed_up(path, length, batch_size):
    tokens = np.memmap(path, np.uint16, "r")
    ours = partial(seqloader.DataLoader, seqloader.windows(tokens, length), batch_size)
    theirs = partial(torch.utils.data.DataLoader, Slices(tokens, length), batch_size)
    torch.testing.assert_close(next(iter(ours())), next(iter(theirs())))
    return best_against_best(partial(ours, shuffle=True), partial(theirs, shuffle=True), epochs=3)


def judge_windows():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "tokens.bin")
        np.random.default_rng(0).integers(50_000, size=10_000_000, dtype=np.uint16).tofile(path)
        return [
            judge(
                f"windows of {length} in batches of {size}, against slices",
                windows_speed_up(path, length, size),
                at_least=10,
            )
            # The longer a window, the more of both sides' time goes to copying its tokens.
            for length, size in [(128, 256), (256, 64), (1024, 32)]
        ]


def judge_mix():
    """What a mix of a billion items adds to a new process, by its first batch."""

    def measure():
        before, start = psutil.Process().memory_info().rss, time.perf_counter()
        sources = [range(700_000_000), range(250_000_000), range(1_000_000)]
        blend = seqloader.mix(sources, [6, 3, 1], length=10**9, continuous=True)
        next(iter(seqloader.DataLoader(blend, 256)))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return peak - before, time.perf_counter() - start

    gained, seconds = in_isolation(measure)
    label = f"a mix of a billion items, which starts in {seconds * 1000:.0f} ms"
    return judge(label, gained / 1e6, at_most=100, unit=" MB")


def main():
    print(describe_machine())
    datasets.disable_progress_bars()
    verdicts = [
        judge_mix(),
        *map(judge_padding, [100, 400]),
        *judge_windows(),
        *map(judge_plan, [1_000_000, 10_000_000]),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
