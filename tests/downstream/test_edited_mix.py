"""A mix can be edited under the frameworks, which shuffle it and load its state by themselves."""

import warnings
from collections import Counter

import numpy as np
import pytest

import seqloader
from tests.downstream import loops
from tests.downstream.ranks import on_ranks

SOURCES = [range(1000 * n, 1000 * n + 500) for n in range(3)]


def sample(index):
    return {"index": index, "noise": np.float32(0)}


def train(loop, weights, length, ranks, folder, cut, run_length):
    def make():
        options = {"length": length, "continuous": True, "run_length": run_length}
        mixed = seqloader.mix(SOURCES[: len(weights)], weights, **options).map(sample)
        return seqloader.DataLoader(mixed, 6 // ranks, shuffle=True)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The mix has been edited")
        return [batch for epoch in loop(make, folder, cut) for batch in epoch]


def steps_of(loop, weights, length, ranks, *rest):
    by_rank, _ = on_ranks(ranks, train, loop, weights, length, ranks, *rest)
    return [[index for batch in step for index, _ in batch] for step in zip(*by_rank, strict=True)]


@pytest.mark.parametrize(
    ("loop", "before", "after", "run"),
    [
        (loops.lightning_loop, 2, 1, 1),
        (loops.accelerate_loop, 1, 2, 6),
        (loops.trainer_loop, 2, 1, 1),
    ],
)
def test_each_source_goes_on_from_where_it_was(tmp_path, loop, before, after, run):
    steps = steps_of(loop, [3, 1], 48, before, tmp_path, None, run)[:11]
    steps += steps_of(loop, [1, 1, 2], 96, after, tmp_path, "middle", run)
    assert len(steps) == 8 + 3 * 16
    assert run == 1 or all(len({index // 1000 for index in step}) == 1 for step in steps)
    for number, weights in enumerate(np.eye(3)):
        read = [index for step in steps for index in step if index // 1000 == number]
        series = seqloader.mix(SOURCES, weights, length=len(read), continuous=True)
        assert read
        assert Counter(read) == Counter(series)


def test_lightning_stops_at_a_change_that_is_no_edit(tmp_path):
    steps_of(loops.lightning_loop, [3, 1], 48, 1, tmp_path, None, 1)
    with pytest.raises(ValueError, match="source"):
        train(loops.lightning_loop, [1], 48, 1, tmp_path, "middle", 1)
