"""Finding and skipping steps in runs whose frameworks shard the data and hold the state."""

from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler

from seqloader import DataLoader, ShardSampler, adopt, skip_steps
from tests.downstream.test_manual import CHECKPOINTS, RECIPES, follow
from tests.downstream.witness import Witness
from tests.resuming.test_steps import check_told, on_ranks, run

FILES = {"accelerate": "dl_state_dict.bin*", "trainer": "seqloader_state.pt*"}


@pytest.mark.parametrize("name", ["lightning", "fabric", "accelerate", "trainer"])
def test_each_recipe_leaves_out_a_step_of_an_edited_checkpoint(name):
    recipe, saved = dict(zip(CHECKPOINTS, RECIPES, strict=True))[name], Path(CHECKPOINTS[name])
    seen = follow(recipe, None, stop_after=2)
    paths, size = list(saved.glob(FILES[name])) if name in FILES else [saved], len(seen) // 2
    for path in paths:
        state = skip_steps(torch.load(path), range(1, 2), epoch=1)
        torch.save(skip_steps(state, range(5, 7)) if name == "trainer" else state, path)
    seen += follow(recipe, str(saved))
    first = 96 - 2 * size * (name == "trainer")
    assert len(set(seen[:first])) == first
    assert len(set(seen[first:])) == len(seen[first:]) == 96 - size
    if name != "trainer":
        loader = DataLoader(Witness(96), size, shuffle=True, seed=0)
        skipped = [each.document for each in loader.samples_at(1, epoch=1)]
        assert sorted(seen[first:] + skipped) == list(range(96))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("even", [False, True])
@pytest.mark.parametrize("split", [False, True])
def test_batches_that_accelerate_deals_out_are_told_and_skipped(split, even, drop_last):
    def make(ranks, rank):
        batches = BatchSampler(ShardSampler(range(59), 1), 6, drop_last)
        dealt = BatchSamplerShard(batches, ranks, rank, split, even)
        return DataLoader(range(59), batch_sampler=dealt, collate_fn=list, seed=0)

    loaders = on_ranks(make, 3)
    state, steps = loaders[0].state_dict(), run(loaders)
    check_told(loaders[2], steps, epoch=0)
    loaders = on_ranks(make, 3, skip_steps(state, range(1, 2)))
    assert run(loaders) == [steps[0], *steps[2:]]


@pytest.mark.parametrize("is_seedable", [False, True])
def test_a_prepared_loader_tells_its_steps(is_seedable):
    config = DataLoaderConfiguration(use_seedable_sampler=is_seedable)
    accelerator = adopt(Accelerator(cpu=True, dataloader_config=config), seed=0)
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(20), 3, shuffle=True))
    state = loader.state_dict()
    for epoch in range(2):
        steps = [[batch.tolist()] for batch in loader]
        check_told(loader, steps, epoch=epoch)
        check_told(loader, steps, epoch=epoch, state=state)
