import tracemalloc

import numpy as np
import pytest
import torch

from seqloader import DataLoader
from tests.support import Computed, TorchLoader, assert_same

SIDE = 1024  # two such samples of float32 make a batch that is large enough


def as_tensor(index):
    return torch.full((SIDE, SIDE), float(index))


def as_array(index):
    return np.full((SIDE, SIDE), index, np.float32)


def in_two_sizes(index):
    return as_tensor(index), torch.full((SIDE + 300 * (index // 4), SIDE), index, dtype=torch.int32)


def channels_last(index):
    return torch.arange(3 * SIDE * SIDE).view(SIDE, SIDE, 3).permute(2, 0, 1) + index


@pytest.mark.parametrize("sample", [as_tensor, as_array, in_two_sizes, channels_last])
def test_large_batches_are_torchs(sample):
    dataset = Computed(sample, 9)
    for ours, theirs in zip(DataLoader(dataset, 2), TorchLoader(dataset, 2), strict=True):
        assert_same(ours, theirs)
        assert ours[0].stride() == theirs[0].stride()


@pytest.mark.parametrize("sample", [as_tensor, as_array])
@pytest.mark.parametrize(
    "keep", [lambda x: x[1, 0], lambda x: x.numpy()[1, 0], lambda x: x.detach()[1, 0].numpy()]
)
def test_any_view_keeps_its_batch(sample, keep):
    kept = [keep(batch) for batch in DataLoader(Computed(sample, 24), 2)]
    assert [float(each[0]) for each in kept] == list(range(1, 24, 2))


def test_memory_is_kept_for_the_next_batch_and_no_longer_than_the_epoch():
    batches = iter(DataLoader(Computed(as_tensor, 8), 2))
    tracemalloc.start()  # which sees numpy's memory, and not torch's
    try:
        held = []
        for _ in range(5):
            next(batches, None)
            held.append(tracemalloc.get_traced_memory()[0] // (8 * SIDE * SIDE))
    finally:
        tracemalloc.stop()
    assert held == [1, 1, 1, 1, 0]
