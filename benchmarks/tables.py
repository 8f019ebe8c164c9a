"""Shuffled batches of a table against pyarrow's `take`, and memory at ten times the rows."""

import argparse
import statistics
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch

import seqloader
from benchmarks.isolation import in_isolation, prepare_to_fork
from benchmarks.report import describe_machine, judge
from benchmarks.timing import in_turns, time_epoch

BATCH, ROW_GROUP, FILE_ROWS = 4096, 100_000, 500_000
WIDTHS = {"22 columns": (13, 6), "7 columns": (2, 2)}  # of floats and of ids, beside three more


def clicks(rows, floats, ids, seed=0):
    """A recommender's log. A tenth of every other float is missing, and so of one id and date."""
    random = np.random.default_rng(seed)

    def column(values, has_nulls):
        return pa.array(values, mask=random.random(rows) < 0.1 if has_nulls else None)

    columns = {f"x{n}": column(random.random(rows, np.float32), n % 2) for n in range(floats)}
    columns |= {f"id{n}": column(random.integers(0, 2**62, rows), n == 1) for n in range(ids)}
    for name in ("seen", "joined"):
        seconds = random.integers(1_600_000_000, 1_700_000_000, rows)
        columns[name] = column(seconds.astype("M8[s]").astype("M8[ms]"), name == "joined")
    return pa.table(columns | {"label": random.integers(0, 2, rows, np.int8)})


def write(table, folder, form, first=0):
    (folder / form).mkdir(exist_ok=True)
    for start in range(0, len(table), FILE_ROWS):
        part, path = table[start:][:FILE_ROWS], folder / form / f"{first + start:09}.{form}"
        if form == "csv":
            pyarrow.csv.write_csv(part, path)
        else:
            pq.write_table(part, path, ROW_GROUP)


def loader_of(data, schema, **options):
    options |= {"fill": {"id1": -1}}
    if isinstance(data, Path):
        dtypes = {each.name: each.type for each in schema if each.name.startswith(("x", "label"))}
        dataset = seqloader.open_shards(data, cache_dir=data / ".cache", dtypes=dtypes, **options)
    else:
        dataset = seqloader.ArrayDataset(data, **options)
    return seqloader.DataLoader(dataset, BATCH, shuffle=True)


class Takes:
    """The yardstick. It leaves the nulls in, and makes no tensors."""

    def __init__(self, table):
        self.table, self.random = table.combine_chunks(), np.random.default_rng(0)

    def __iter__(self):
        order = self.random.permutation(len(self.table))
        for start in range(0, len(order), BATCH):
            yield self.table.take(order[start : start + BATCH])


def check_rates(name, rows, rounds):
    table = clicks(rows, *WIDTHS[name])
    with tempfile.TemporaryDirectory() as scratch:
        sources = {
            "pandas": table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get),
            "polars": pl.from_arrow(table),
        }
        for label, form in {"Parquet": "parquet", "CSV": "csv"}.items():
            write(table, Path(scratch), form)
            sources[label] = Path(scratch, form)
        loaders = {label: loader_of(data, table.schema) for label, data in sources.items()}
        loaders["take"] = Takes(table)
        firsts = {label: time_epoch(loader) for label, loader in loaders.items()}
        seconds = {label: [] for label in loaders}
        for label in in_turns(loaders, rounds):
            seconds[label].append(time_epoch(loaders[label]))
    theirs, met = statistics.median(seconds.pop("take")), []
    print(f"{rows:,} rows of {name}: pyarrow takes {rows / theirs / 1e6:.1f} million a second")
    for label, times in seconds.items():
        met.append(judge(f"{label} ÷ take", theirs / statistics.median(times), at_least=0.8))
        if isinstance(sources[label], Path):
            print(f"    in its first epoch, which decodes the files: {theirs / firsts[label]:.2f}×")
    return all(met)


def peak_megabytes(folder, schema):
    """How far opening the files and an epoch raise a process's memory, with what it maps."""
    process, done = psutil.Process(), threading.Event()
    seen = [before := process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    time_epoch(loader_of(folder, schema, cache_limit="500MB"))
    done.set()
    return (max(seen) - before) / 1e6


def write_log(folder, form, rows):
    for first in range(0, rows, FILE_ROWS):
        write(clicks(FILE_ROWS, *WIDTHS["22 columns"], first), folder, form, first)


def check_memory(form, rows):
    peaks, schema = [], clicks(1, *WIDTHS["22 columns"]).schema
    for count in (rows, 10 * rows):
        with tempfile.TemporaryDirectory() as scratch:
            in_isolation(lambda: write_log(Path(scratch), form, count), 900)  # noqa: B023
            peaks.append(in_isolation(lambda: peak_megabytes(Path(scratch, form), schema), 900))
        print(f"{form}, {count:,} rows: {peaks[-1]:,.0f} MB")
    return judge("memory at ten times the rows", peaks[1] / peaks[0], at_most=1.5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["memory", "rates"])
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(describe_machine())
    torch.set_num_threads(1)
    met = []
    if "memory" in options.parts:
        prepare_to_fork()
        met += [check_memory(form, options.rows) for form in ("parquet", "csv")]
    if "rates" in options.parts:
        met += [check_rates(name, options.rows, options.rounds) for name in WIDTHS]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
