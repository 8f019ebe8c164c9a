"""Loaders with `batch_size=None`, whose sampler Accelerate leaves out unless it deals batches."""

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import BatchSampler, RandomSampler

import seqloader
from seqloader import adopt
from tests.support import TorchLoader

ROWS = torch.arange(24).reshape(12, 2)
LOADERS = {
    "seeded": lambda: seqloader.DataLoader(ROWS, None, shuffle=True, seed=3),
    "torch's": lambda: TorchLoader(
        ROWS, None, sampler=RandomSampler(ROWS, generator=torch.Generator().manual_seed(3))
    ),
    "a list": lambda: seqloader.DataLoader(ROWS, None, sampler=[7, 2, 9, 4]),
    "batches": lambda: TorchLoader(ROWS, None, sampler=BatchSampler([7, 2, 9, 4, 1, 0], 2, False)),
}


def listed(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("dispatches", [False, True])
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_one_rank_keeps_the_sampler(make, dispatches):
    config = DataLoaderConfiguration(dispatch_batches=dispatches)
    accelerator = adopt(Accelerator(cpu=True, dataloader_config=config))
    plain, prepared = make(), accelerator.prepare(make())
    epochs = [listed(plain), listed(plain)]
    assert [listed(prepared), listed(prepared)] == epochs

    skipping = accelerator.skip_first_batches(accelerator.prepare(make()), 2)
    assert listed(skipping) == epochs[0][2:]

    stopped, resumed = accelerator.prepare(make()), accelerator.prepare(make())
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    assert listed(resumed) == epochs[0][1:]
