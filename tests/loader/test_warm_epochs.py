"""With a seed and persistent workers, an epoch's first batches are made as the last one ends."""

import multiprocessing
import os
import time
import types

import pytest
import torch
from torch.utils import data

from seqloader import DataLoader, ShardSampler
from tests.support import Computed, assert_same, flatten, random_draws, random_states, wait_until

WARM = {"seed": 0, "num_workers": 2, "persistent_workers": True}


class Logged:
    """It notes each read in a file, since a shared counter would switch warm epochs off."""

    def __init__(self, path, length=12):
        self.path, self.length = path, length
        path.touch()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        with self.path.open("a") as file:
            file.write(".")
        return random_draws(index)

    def reads(self):
        return self.path.stat().st_size


@pytest.mark.parametrize(
    "sampling",
    [
        lambda: {"shuffle": True},
        lambda: {"sampler": data.DistributedSampler(range(24), 2, 1)},
        lambda: {"sampler": ShardSampler(range(24), 2, 1)},
        lambda: {"sampler": data.WeightedRandomSampler([1] * 20, 12)},
    ],
)
def test_the_first_batches_are_made_early_and_once(tmp_path, sampling):
    here = DataLoader(Computed(random_draws, 12), 2, seed=0, **sampling())
    dataset, before = Logged(tmp_path / "log"), random_states()
    with DataLoader(dataset, 2, **sampling(), **WARM) as loader:
        for epoch in range(1, 4):
            assert_same(list(loader), list(here))
            assert loader.state_dict() == here.state_dict()
            wait_until(lambda: dataset.reads() >= 12 * epoch + 8)  # noqa: B023
    assert dataset.reads() == 3 * 12 + 8
    assert_same(random_states(), before)


def load_the_middle(loader):
    other = DataLoader(range(12), 2, sampler=loader.sampler, seed=0)
    other.set_epoch(1)
    next(iter(other))
    loader.load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda loader: loader.set_epoch(0),
        lambda loader: loader.sampler.set_epoch(7),
        lambda loader: setattr(loader.sampler, "seed", 9),
        lambda loader: setattr(loader.batch_sampler, "batch_size", 3),
        load_the_middle,
    ],
)
def test_a_wrong_guess_is_dropped(change):
    runs = []
    for options in (WARM, {"seed": 0}):
        sampler = data.DistributedSampler(range(12), 1, 0)
        with DataLoader(Computed(random_draws, 12), 2, sampler=sampler, **options) as loader:
            runs.append([list(loader)])
            change(loader)
            runs[-1] += [list(loader), list(loader)]
    assert_same(*runs)


class Troubled:
    """Its sample is the epochs that it has been set to. Epoch 1 goes wrong."""

    def __init__(self, trouble):
        self.trouble, self.epochs = trouble, []

    def __len__(self):
        return 6

    def set_epoch(self, epoch):
        self.epochs.append(epoch)
        if epoch == 1 and self.trouble == "set_epoch":
            raise IndexError("no such epoch")

    def __getitem__(self, index):
        if self.epochs[-1] == 1:
            {"raises": lambda: 1 / 0, "dies": lambda: os._exit(3), "hangs": hang}[self.trouble]()
        time.sleep(0.1 * (index == 5))  # so that the trouble comes before this epoch has ended
        return sum(10**epoch for epoch in self.epochs)


def hang():
    time.sleep(60)


@pytest.mark.parametrize("trouble", ["raises", "dies", "hangs", "set_epoch"])
def test_the_troubles_of_an_epoch_that_is_skipped_are_never_seen(trouble):
    with DataLoader(Troubled(trouble), **WARM) as loader:
        assert flatten(loader) == [1] * 6
        loader.set_epoch(2)
        assert flatten(loader) == [101] * 6


@pytest.mark.parametrize(
    ("trouble", "error"),
    [("raises", ZeroDivisionError), ("dies", RuntimeError), ("set_epoch", IndexError)],
)
def test_those_of_an_epoch_that_is_asked_for_are(trouble, error):
    with DataLoader(Troubled(trouble), **WARM) as loader:
        list(loader)
        with pytest.raises(error):
            list(loader)


def test_workers_outlive_a_wrong_guess_unless_they_are_stuck_in_it(tmp_path):
    def read(index):
        if index == 9:
            (tmp_path / "stuck").touch()
            hang()
        return os.getpid()

    sampler = data.SubsetRandomSampler([0] * 9)
    with DataLoader(Computed(read, 10), sampler=sampler, **WARM | {"num_workers": 1}) as loader:
        first = flatten(loader)
        loader.set_epoch(5)
        assert flatten(loader) == first
        batches = iter(loader)
        sampler.indices = [9] * 9  # too late for this epoch, and in time for the guess
        list(batches)
        wait_until((tmp_path / "stuck").exists)
        sampler.indices = [0] * 9
        assert flatten(loader) != first


@pytest.mark.parametrize("share", [multiprocessing.Array, None])
def test_a_dataset_with_shared_state_starts_cold(share):
    scale = share("i", 1) if share else torch.zeros(1).share_memory_()
    with DataLoader(Computed(lambda _: int(scale[0]), 4), **WARM) as loader:
        for value in range(3):
            scale[0] = value
            assert flatten(loader) == [value] * 4
            time.sleep(0.02)
        assert "scale is a shared" in loader.explain()


def test_shared_state_is_found_through_a_module_of_the_users(tmp_path):
    config = types.ModuleType("config")
    config.__file__, config.scale = str(tmp_path / "config.py"), multiprocessing.Value("i", 0)
    with DataLoader(Computed(lambda _: config.scale.value, 4), **WARM) as loader:
        for config.scale.value in range(3):
            assert flatten(loader) == [config.scale.value] * 4
            time.sleep(0.02)
        assert "config.scale is a shared" in loader.explain()
