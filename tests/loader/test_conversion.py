import pytest
import torch
from torch.utils import data

import seqloader
from seqloader import DataLoader
from tests.support import Computed, TorchLoader, assert_matches_torch, flatten, random_draws


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "shuffle": True, "drop_last": True},
        {"batch_size": None, "sampler": [3, 1]},
        {"batch_sampler": [[1], [4, 2]], "collate_fn": repr},
        {"num_workers": 2, "persistent_workers": True, "worker_init_fn": torch.manual_seed},
    ],
)
def test_a_converted_loader_gives_the_same_batches(options):
    def scenario(loader_class):
        loader = TorchLoader(Computed(random_draws, 8), generator=torch.Generator(), **options)
        if loader_class is DataLoader:
            loader = DataLoader.from_torch(loader)
        assert type(loader) is loader_class
        return list(loader), list(loader)

    assert_matches_torch(scenario)


def test_an_iterable_dataset():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

    assert flatten(DataLoader.from_torch(TorchLoader(Stream(), 2, drop_last=True))) == [0, 1, 2, 3]


def test_options_replace_what_they_rule_out():
    original = TorchLoader(range(6), 2, True, num_workers=2, multiprocessing_context="spawn")
    assert flatten(DataLoader.from_torch(original, num_workers=0, shuffle=False)) == list(range(6))
    threaded = DataLoader.from_torch(original, worker_method="thread", max_errors=2)
    assert sorted(flatten(threaded)) == list(range(6))
    assert DataLoader.from_torch(threaded).max_errors == 2


def test_a_subclass_that_iterates_its_own_way_is_refused():
    class Endless(TorchLoader):
        def __iter__(self):
            while True:
                yield from super().__iter__()

    with pytest.raises(TypeError, match="Endless has an __iter__"):
        DataLoader.from_torch(Endless(range(3)))


def test_other_things_are_refused():
    with pytest.raises(TypeError, match="not a list"):
        DataLoader.from_torch([1])
    with pytest.raises(TypeError, match="from_torch"):
        seqloader.adopt(TorchLoader(range(3)))


def test_options_reach_what_depends_on_them():
    original = TorchLoader(range(20), 2, shuffle=True)
    seeded = [DataLoader.from_torch(original, generator=torch.Generator()) for _ in range(2)]
    assert flatten(seeded[0]) == flatten(seeded[1])
    assert sorted(DataLoader.from_torch(original, batch_size=None)) == list(range(20))
    original.batch_sampler.batch_size = 5
    assert len(DataLoader.from_torch(original)) == 4
    with pytest.raises(TypeError, match="keeps the dataset"):
        DataLoader.from_torch(original, dataset=range(3))


def test_a_loader_that_needs_its_own_iterator_is_refused_or_warned_of():
    class _RepeatSampler:
        def __init__(self, sampler):
            self.sampler = sampler

    class OwnIterator(TorchLoader):
        def _get_iterator(self):
            return map(str, super()._get_iterator())

    timms, pygs = TorchLoader(range(4), 2), OwnIterator(range(4), 2)
    vars(timms)["batch_sampler"] = _RepeatSampler(timms.batch_sampler)
    with pytest.raises(TypeError, match="persistent_workers=True"):
        seqloader.DataLoader.from_torch(timms)
    with pytest.raises(TypeError, match="iterator of its own"):
        seqloader.DataLoader.from_torch(pygs)
    pygs.filter_per_worker = False
    with pytest.raises(TypeError, match="filter_per_worker=True"):
        seqloader.DataLoader.from_torch(pygs)
