import gc
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from seqloader import ArrayDataset, DataLoader, Pipeline, default_collate, take
from tests.support import Computed, assert_epochs_match_torch, assert_same


def tensors(number, length=20):
    return TensorDataset(torch.arange(length) + 100.0 * number)


class Noisy(Dataset):
    def __init__(self, generator=None):
        self.generator = generator

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return (torch.rand((), generator=self.generator),)


SHARED = tensors(0)
PARTS = {
    "TensorDataset": tensors,
    "ArrayDataset": lambda number: ArrayDataset(x=np.full(20, number)),
    "Subset": lambda number: Subset(SHARED, [number % 20]),
    "a user's": lambda _: Noisy(),
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_batches_are_torchs(part, shuffle):
    dataset = ConcatDataset(map(part, range(150)))
    assert_epochs_match_torch(dataset, 1, batch_size=64, shuffle=shuffle)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_starting_makes_no_call_for_each_part(part, seed):
    def calls(count):
        loader, events = DataLoader(ConcatDataset(map(part, range(count))), 8, seed=seed), []
        gc.disable()  # a collection calls other libraries' callbacks
        sys.setprofile(lambda _, event, __: events.append(event))
        try:
            next(iter(loader))
        finally:
            sys.setprofile(None)
            gc.enable()
        return events.count("call")

    calls(200)  # fills the caches of each type
    assert calls(2000) < calls(200) + 200


@pytest.mark.parametrize(
    ("odd", "num_workers"),
    [
        (TensorDataset(torch.full((90,), 0.1, dtype=torch.float64)), 0),
        (Computed(lambda _: (torch.rand(()),), 90), 2),
    ],
    ids=["another dtype", "random"],
)
def test_a_late_part_may_be_unlike_the_first(odd, num_workers):
    dataset = ConcatDataset([*map(tensors, range(150)), odd, tensors(0)])
    assert_epochs_match_torch(dataset, 1, batch_size=64, num_workers=num_workers)


def test_take_reads_scattered_rows():
    dataset, keys = ConcatDataset(map(tensors, range(150))), [2999, 0, -700, 45]
    assert_same(default_collate(take(dataset, keys)), default_collate([dataset[k] for k in keys]))


def test_a_part_that_is_swapped_in_is_noticed():
    class Epochal(Noisy):
        def set_epoch(self, epoch):
            self.epoch = epoch

    dataset = ConcatDataset(tensors(number, 2) for number in range(150))
    loader = DataLoader(dataset, 300, seed=0)
    list(loader)
    dataset.datasets[140] = Subset(inner := Epochal(), [0, 1])
    [[batch]] = loader
    assert inner.epoch == 1
    assert batch[280] < 1


def test_a_late_pipeline_moves_with_the_epoch():
    loader = DataLoader(ConcatDataset([*[range(1)] * 150, Pipeline(range(50)).shuffle()]), 200)
    assert next(iter(loader)).tolist() != next(iter(loader)).tolist()


@pytest.mark.parametrize("wrap", [lambda part: part, lambda part: ConcatDataset([part] * 150)])
def test_a_late_parts_generator_is_seeded(wrap):
    def last_batch(state):
        parts = [*(Noisy() for _ in range(150)), Noisy(torch.Generator().manual_seed(state))]
        dataset = ConcatDataset(map(wrap, parts))
        return list(DataLoader(dataset, 2, sampler=[len(dataset) - 1], seed=0))

    assert_same(last_batch(1), last_batch(2))
