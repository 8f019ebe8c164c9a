"""`num_workers="auto"` and `client=` under Lightning and Accelerate."""

import os

import lightning
import pytest
from accelerate import Accelerator
from distributed import Client
from torch.utils.data import SubsetRandomSampler

import seqloader
from seqloader import adopt
from tests.downstream.ranks import on_ranks
from tests.downstream.test_accelerate import read_a_shard
from tests.downstream.test_lightning import Model, make_trainer
from tests.support import (
    LOOPBACK,
    Computed,
    TorchLoader,
    assert_same,
    flatten,
    numbers,
    pid,
    random_draws,
)


def augmented(**options):
    return seqloader.DataLoader(Computed(random_draws, 12), 2, shuffle=True, **options)


@pytest.mark.parametrize("is_persistent", [False, True])
def test_lightning_trains_on_the_batches_of_no_workers(is_persistent):
    runs = []
    for options in ({"num_workers": "auto", "persistent_workers": is_persistent}, {}):
        make_trainer(max_epochs=3).fit(model := Model(), augmented(seed=1, **options))
        runs.append(model.seen)
    assert_same(*runs)


def test_lightning_resumes_with_the_seed_that_was_drawn():
    whole, trainer = Model(), make_trainer(max_epochs=1)
    trainer.fit(Model(), loader := augmented(num_workers="auto"))
    trainer.save_checkpoint("first.ckpt")
    make_trainer(max_epochs=2).fit(whole, augmented(seed=int(loader.seed)))
    resumed = Model()
    make_trainer(max_epochs=2).fit(resumed, augmented(num_workers="auto"), ckpt_path="first.ckpt")
    assert_same(resumed.seen, whole.seen[6:])


def test_a_loader_that_is_rebuilt_still_chooses():
    loader, trainer = seqloader.DataLoader(numbers(6), 2, num_workers="auto"), make_trainer()
    assert flatten(trainer.predict(Model(), loader)) == list(range(6))
    prepared = adopt(Accelerator(cpu=True)).prepare(loader)
    assert flatten(prepared) == list(range(6))
    for rebuilt in (trainer.predict_dataloaders, prepared.base_dataloader):
        assert rebuilt is not loader
        assert rebuilt.stats().reason


def shuffled():
    return seqloader.DataLoader(numbers(40), 2, shuffle=True, num_workers="auto")


def adopted_with_a_seed():
    return flatten(adopt(Accelerator(cpu=True), seed=4).prepare(shuffled()))


def adopted_late():
    loader = TorchLoader(numbers(40), 2, sampler=SubsetRandomSampler(range(40)))
    return flatten(adopt(Accelerator(cpu=True).prepare(loader), num_workers="auto"))


def refusal_without_adopt():
    accelerator, data = Accelerator(cpu=True), numbers(40)
    messages = ""
    for loader in (shuffled(), seqloader.DataLoader(data, sampler=seqloader.ShardSampler(data))):
        with pytest.raises(ValueError, match="adopt") as caught:
            accelerator.prepare(loader)
        messages += str(caught.value)
    return messages


def test_ranks_that_drew_different_seeds_have_each_sample_once():
    (gathered, _), warned = on_ranks(2, read_a_shard, shuffled)
    assert (sorted(gathered), warned) == (list(range(40)), [])
    for read in (adopted_with_a_seed, adopted_late):
        (first, second), _ = on_ranks(2, read)
        assert sorted(first + second) == list(range(40))
    refusals, _ = on_ranks(2, refusal_without_adopt)
    assert all("drawn a seed" in each and "its share already" in each for each in refusals)


def test_a_loader_that_is_rebuilt_keeps_its_cluster():
    with Client(processes=False, **LOOPBACK) as client:
        loader, trainer = seqloader.DataLoader(Computed(pid, 4), client=client), make_trainer()
        assert os.getpid() not in flatten(trainer.predict(Model(), loader))
        fabric = lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)
        prepared = adopt(Accelerator(cpu=True)).prepare(loader)
        assert os.getpid() not in flatten(fabric) + flatten(prepared)
        for rebuilt in (trainer.predict_dataloaders, prepared.base_dataloader):
            assert "Dask cluster" in rebuilt.explain()
