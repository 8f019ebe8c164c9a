"""Windows over 2,000 series, against a plain `Dataset` under torch's loader."""

import sys
from functools import partial

import numpy as np
import pandas as pd
import torch

import seqloader
from benchmarks.report import describe_machine, judge
from benchmarks.timing import best_against_best

SERIES, PAST, FUTURE, BATCH_SIZE = 2000, 24, 8, 256


class PlainWindows(torch.utils.data.Dataset):
    """Each window's series and first step are listed beforehand, so a sample is only slices."""

    def __init__(self, series):
        self.series = series
        counts = (len(each) - PAST - FUTURE + 1 for each in series)
        self.index = [(n, start) for n, count in enumerate(counts) for start in range(count)]

    def __len__(self):
        return len(self.index)

    def __getitem__(self, index):
        number, start = self.index[index]
        values, now = self.series[number], start + PAST
        return {"id": number, "past": values[start:now], "future": values[now : now + FUTURE]}


class PlainTableWindows(PlainWindows):
    """The frame is grouped once, into a tensor for each shop with all its columns."""

    def __init__(self, frame):
        groups = [group for _, group in frame.sort_values("day").groupby("shop")]
        columns = ["sales", "price", "visits"]
        super().__init__([torch.tensor(group[columns].to_numpy()) for group in groups])
        self.sizes = [torch.tensor(group["size"].iloc[0]) for group in groups]

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        sample["future"], sample["static"] = sample["future"][:, :2], self.sizes[sample["id"]]
        return sample


def as_frame(series):
    lengths = list(map(len, series))
    frame = pd.DataFrame(np.concatenate(series), columns=["sales", "price", "visits"])
    frame["shop"] = np.repeat(np.arange(SERIES), lengths)
    frame["day"] = np.datetime64("2024-01-01") + np.concatenate(list(map(np.arange, lengths)))
    frame["size"] = np.float32(frame["shop"] % 10)
    return frame.sort_values("day")


def judge_windows(label, ours, theirs):
    options = {"batch_size": BATCH_SIZE, "shuffle": True}
    ratio = best_against_best(
        partial(seqloader.DataLoader, ours, **options),
        partial(torch.utils.data.DataLoader, theirs, **options),
        epochs=3,
    )
    return judge(f"windows of {SERIES:,} series, from {label}", ratio, at_least=6)


def main():
    print(describe_machine())
    random = np.random.default_rng(0)
    series = [random.random((n, 3), np.float32) for n in random.integers(40, 120, SERIES)]
    frame = as_frame(series)
    from_list = seqloader.forecast_windows(series, PAST, FUTURE)
    from_frame = seqloader.forecast_windows(
        frame,
        PAST,
        FUTURE,
        id="shop",
        time="day",
        targets="sales",
        past_covariates="visits",
        future_covariates="price",
        static_covariates="size",
    )
    verdicts = [
        judge_windows("a list", from_list, PlainWindows(list(map(torch.from_numpy, series)))),
        judge_windows("a DataFrame", from_frame, PlainTableWindows(frame)),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
