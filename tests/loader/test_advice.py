"""The row of `explain()` that names the next best step."""

import itertools
import os
import random
import socket
import threading
import time
from collections import UserList

import numpy as np
import pytest
import torch
from torch.utils import data

from seqloader import DataLoader, Pipeline, vectorized
from seqloader.diagnostics import advice, trials
from tests.support import Computed, assert_same, random_states

X = np.arange(44.0).reshape(11, 4)
MARK = "@seqloader.vectorized, if Computed treats each index on its own"
CACHE = "seqloader.cache, as Computed's samples are slow to make and draw nothing"
WORKERS = "set num_workers, so that Computed is read while the model trains"
MOVE = "move what stopped the trace to __init__ or the training loop"
CONDITIONS = (
    "@seqloader.vectorized if Computed also takes an array of indices, or else seqloader.cache if "
    "Computed's samples are slow to make and draw nothing, or else workers"
)


@pytest.fixture(autouse=True)
def room_for_a_busy_machine(monkeypatch):
    monkeypatch.setattr(advice, "_PATIENCE", 30)
    monkeypatch.setattr(advice, "_CACHE_SECONDS", 0.005)


def step_for(chain):
    name, _, step = chain.explain().splitlines()[-1].strip().partition("  ")
    return step.strip() if name == "next best step" else None


def sorted_rows(index):
    return np.sort(X[index], axis=-1)


def scaled_row(index):
    """For an array of indices it gives the right shape, but other values."""
    return X[index] / np.median(X[index])


def slowly(read):
    return lambda index: time.sleep(0.006) or read(index)


def after(draw):
    """The draw leaves no trace in the sample, as a rare augmentation seldom does."""
    return slowly(lambda index: (draw(), sorted_rows(index))[1])


@vectorized
class Marked(Computed):
    pass


class WithEpochs(Computed):
    def set_epoch(self, epoch):
        self.epoch = epoch


@pytest.mark.posix
@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (sorted_rows, MARK),
        (slowly(sorted_rows), MARK),
        (slowly(scaled_row), CACHE),
        (scaled_row, f"{MOVE}, or else {WORKERS}"),
        (after(random.random), WORKERS),
        (after(lambda: np.random.rand()), WORKERS),
        (after(lambda: torch.rand(())), WORKERS),
        (after(np.random.default_rng(0).random), WORKERS),
        (slowly(lambda _: np.random.default_rng().random()), WORKERS),
        (slowly(lambda _, count=itertools.count(): next(count)), WORKERS),  # noqa: B008
        (lambda _: 1 / 0, CONDITIONS),
        (lambda _: os._exit(1), CONDITIONS),
    ],
    ids=[
        *("takes arrays", "takes arrays slowly", "slow", "quick", "random", "numpy", "torch"),
        *("own generator", "new generator", "counter", "raises", "dies"),
    ],
)
def test_the_step_suits_the_dataset(read, expected):
    assert step_for(DataLoader(Computed(read, 11), 4)) == expected


def test_a_marked_class_is_named():
    @vectorized
    class Sorted(data.Dataset):
        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            return sorted_rows(index)

    assert "Sorted is marked @vectorized" in DataLoader(Sorted(), 4).explain()


@pytest.mark.posix
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda dataset: DataLoader(data.Subset(dataset, [3, 1, 2]), 2, num_workers=1), MARK),
        (lambda dataset: Pipeline(dataset).shuffle().zip(X).batch(2), MARK),
        (lambda dataset: DataLoader(dataset, 2, collate_fn=list), WORKERS),
        (lambda dataset: DataLoader(dataset, None), WORKERS),
        (lambda dataset: Pipeline(dataset).map(np.median).batch(2), f"{MOVE}, or else {WORKERS}"),
        (lambda dataset: Pipeline(dataset).map(np.median).batch(2).prefetch(1), MOVE),
        (lambda dataset: DataLoader(dataset, 2, collate_fn=list, num_workers="auto"), None),
    ],
    ids=["Subset", "pipeline", "collate_fn", "unbatched", "map", "prefetch", "has workers"],
)
def test_it_advises_only_what_would_change_something(make, expected):
    assert step_for(make(Computed(sorted_rows, 11))) == expected


@pytest.mark.posix
def test_a_dataset_with_epochs_is_not_to_be_cached():
    assert step_for(DataLoader(WithEpochs(slowly(scaled_row), 11), 4)).startswith("set num_workers")


@pytest.mark.posix
def test_a_dataset_is_not_blamed_for_the_map_after_it():
    assert step_for(Pipeline(Marked(sorted_rows, 11)).map(np.median).batch(2)) is None


@pytest.mark.parametrize(
    "chain",
    [
        DataLoader(range(4), 2),
        DataLoader([{"a": None}], 2),
        DataLoader(UserList("ab"), 2),
        DataLoader(X, 2, collate_fn=list),
        Pipeline(range(4)).map(str).batch(2),
        DataLoader(Marked(sorted_rows, 11), 2),
        DataLoader(Computed(sorted_rows, 11), 2, vectorize=False),
    ],
    ids=["range", "list", "UserList", "array", "pipeline", "marked", "vectorize=False"],
)
def test_no_step_for_these(chain):
    assert "next best step" not in chain.explain()


@pytest.mark.posix
def test_a_dataset_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(advice, "_PATIENCE", 0.1)
    assert step_for(DataLoader(Computed(lambda _: threading.Event().wait(), 11), 4)) == CONDITIONS


def test_without_fork_nothing_is_read(monkeypatch):
    monkeypatch.setattr(trials, "can_fork", lambda: False)
    dataset = Computed((reads := []).append, 11)
    assert step_for(DataLoader(dataset, 4)) == CONDITIONS
    with_both = DataLoader(dataset, 4, num_workers=1, collate_fn=list)
    assert step_for(with_both) == CONDITIONS.split(", or else ")[1]
    assert not reads


@pytest.mark.posix
def test_the_program_is_left_as_it_was():
    reads, before = [], random_states()
    loader = DataLoader(Computed(lambda i: reads.append(i) or sorted_rows(i), 11), 4)
    assert step_for(loader) == MARK
    assert step_for(DataLoader(Computed(after(random.random), 11), 4)) == WORKERS
    assert not reads
    assert_same(random_states(), before)
    list(loader)
    assert reads == [*range(11)]  # so the class has no mark


@pytest.mark.posix
def test_a_connection_of_the_programs_is_not_used():
    client, server = socket.socketpair()
    with client, server:
        assert step_for(DataLoader(Computed(lambda _: client.send(b"read"), 11), 4)) == CONDITIONS
        client.send(b"first")
        assert server.recv(100) == b"first"


class Guarded(Computed):
    def __getitem__(self, index):
        row = np.sort(self.function[index])
        return np.zeros_like(row) if np.isnan(row).any() else row


class Counting(Computed):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return self.function[index]


class Squeezing(Computed):
    def __getitem__(self, index):
        return np.sort(self.function[index]).squeeze()


@pytest.mark.parametrize("cls", [Guarded, Counting, Squeezing])
def test_the_mark_is_not_advised_where_it_would_pass_on_a_few_samples_and_then_go_wrong(cls):
    report = DataLoader(cls(np.ones((20, 3)), 20), 4).explain()
    assert "next best step" in report
    assert "vectorized" not in report
