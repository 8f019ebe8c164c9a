"""Wherever an epoch is set, it is the one that runs."""

import pytest
from torch.utils import data

import seqloader
from seqloader import BatchLimit, DataLoader, DevicePrefetch, Pipeline
from tests.support import flatten


class Epochal:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return 100 * self.epoch + index


class Secretive(Epochal):
    """It has no `epoch` to look at."""

    epoch, number = None, 0

    def set_epoch(self, epoch):
        self.number = epoch

    def __getitem__(self, index):
        return 100 * self.number + index


PERSISTENT = {"num_workers": 1, "persistent_workers": True}


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=["inline", "persistent"])
@pytest.mark.parametrize("where", ["loader", "limit", "prefetch", "sampler", "dataset"])
@pytest.mark.filterwarnings("ignore:.*only the order")
def test_it_reaches_a_pipeline(where, options, seed):
    pipeline = seqloader.mix([dataset := Epochal(), range(6)], [1, 1])
    sampler = seqloader.ShardSampler(pipeline, shuffle=False)
    loader = DataLoader(pipeline, 4, sampler=sampler, seed=seed, **options)
    wrappers = {"limit": BatchLimit(loader, 9), "prefetch": DevicePrefetch(loader, "cpu")}
    target = {"loader": loader, "sampler": sampler, "dataset": dataset, **wrappers}[where]
    for epoch in (3, 7, 2):
        target.set_epoch(epoch)
        assert loader.epoch == epoch
        assert flatten(wrappers.get(where, loader)) == list(pipeline.epoch(epoch))
        # Without a seed, a sampler's epoch stays away from the dataset, as it does in torch.
        assert dataset.epoch == (0 if (where, seed) == ("sampler", None) else epoch)


@pytest.mark.parametrize("seed", [None, 0])
def test_it_reaches_a_dataset_in_persistent_workers(seed):
    loader = DataLoader(Secretive(), 6, seed=seed, **PERSISTENT)
    for epoch in (0, 4, 1):
        loader.set_epoch(epoch)
        assert flatten(loader)[0] == 100 * epoch


@pytest.mark.parametrize("seed", [None, 0])
def test_each_dataset_keeps_an_epoch_of_its_own(seed):
    both = data.ConcatDataset(parts := [Epochal(), Epochal()])
    loader = DataLoader(both, 6, seed=seed, **PERSISTENT)
    for epoch in (1, 2):
        loader.set_epoch(epoch)
        parts[1].set_epoch(epoch + 5)
        assert flatten(loader)[::6] == [100 * epoch, 100 * epoch + 500]


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("saved_at", [1, 2])
def test_a_count_that_starts_again_from_0_goes_on_from_a_loaded_state(seed, saved_at):
    def epochs(state, count):
        pipeline = Pipeline(range(9)).shuffle()
        loader = DataLoader(pipeline, sampler=data.DistributedSampler(pipeline, 1, 0), seed=seed)
        loader.load_state_dict(state)
        for epoch in range(count):
            loader.sampler.set_epoch(epoch)
            yield flatten(loader), loader.state_dict()

    whole = list(epochs({}, 5))
    rest = epochs(whole[saved_at - 1][1], 5 - saved_at)
    assert [order for order, _ in rest] == [order for order, _ in whole[saved_at:]]


def test_a_mix_that_cannot_move_on_is_refused():
    thinned = seqloader.mix([range(100), range(5)], [1, 1], length=10)
    with pytest.raises(ValueError, match="never be read"):
        iter(DataLoader(thinned, sampler=seqloader.SortishSampler([1] * 10, 1)))
    held = data.Subset(thinned.epoch(1), range(10))
    batches = DataLoader(held, sampler=seqloader.SortishSampler([1] * 10, 1))
    assert sorted(flatten(batches)) == sorted(thinned.epoch(1))


class OwnSampler(data.DistributedSampler):
    """It has to be pulled."""


@pytest.mark.filterwarnings("ignore:.*only the order")
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("wrap", [None, DevicePrefetch])
@pytest.mark.parametrize("where", ["sampler", "dataset"])
def test_an_epoch_that_is_set_after_a_peek_is_the_one_that_runs(where, wrap, seed):
    """One rank alone may have peeked, and must still agree with the others."""
    pipeline = Pipeline(dataset := Epochal()).shuffle()
    sampler = data.DistributedSampler(pipeline, 1, 0, shuffle=False)
    loader = DataLoader(pipeline, 1, sampler=sampler, seed=seed)
    loader = wrap(loader, "cpu") if wrap else loader
    next(iter(loader))
    for epoch in (0, 1, 300, 2):
        (sampler if where == "sampler" else dataset).set_epoch(epoch)
        assert flatten(loader) == list(pipeline.epoch(epoch))
        assert dataset.epoch == (0 if (where, seed) == ("sampler", None) else epoch)


@pytest.mark.parametrize("kind", [data.DistributedSampler, seqloader.ShardSampler, OwnSampler])
def test_a_sampler_that_is_set_to_its_own_epoch_runs_it_again(kind):
    sampler, alone = kind(range(30), 1, 0), kind(range(30), 1, 0)
    next(iter(loader := DataLoader(range(30), 6, sampler=sampler, seed=0)))
    for epoch in (0, 1) if kind is OwnSampler else (0, 1, 1, 300, 300):
        sampler.set_epoch(epoch), alone.set_epoch(epoch)
        assert flatten(loader) == list(alone)


@pytest.mark.parametrize(
    "kind", [None, data.DistributedSampler, seqloader.ShardSampler, OwnSampler]
)
def test_each_peek_gives_a_new_batch(kind):
    sampling = {"sampler": kind(range(99), 1, 0)} if kind else {"shuffle": True}
    loader = DataLoader(range(99), 6, seed=0, **sampling)
    peeks = [tuple(next(iter(loader)).tolist()) for _ in range(6)]
    # Only a sampler that would show no `set_epoch(0)` has its first one twice.
    assert len(set(peeks[kind is OwnSampler :])) == 6 - (kind is OwnSampler)


def test_loaders_that_share_torchs_sampler_stay_in_step():
    sampler = data.DistributedSampler(range(30), 1, 0)
    first, second = (DataLoader(range(30), 6, sampler=sampler, seed=0) for _ in range(2))
    for epoch in (0, 1, 2, 7):
        sampler.set_epoch(epoch)
        assert flatten(first) == flatten(second)
        assert first.epoch == epoch + 1


def test_another_loader_over_the_same_dataset_does_not_set_the_epoch():
    training, validation = (DataLoader(each, 6, seed=0) for each in [Epochal()] * 2)
    for epoch in range(3):
        assert flatten(training)[0] == 100 * epoch
        list(validation), list(validation)


def test_a_mix_that_a_class_would_hold_at_its_first_epoch_is_refused():
    class Holder(data.Dataset):
        def __init__(self, pipeline):
            self.pipeline = pipeline

        def __len__(self):
            return len(self.pipeline)

        def __getitem__(self, index):
            return self.pipeline[index]

    blend = seqloader.mix([range(100), range(100, 200)], [1, 1], length=8, continuous=True)
    loader = DataLoader(data.Subset(Holder(blend), range(8)))
    assert flatten(loader) == list(blend)
    with pytest.raises(ValueError, match=r"inside this Holder.*set_epoch"):
        iter(loader)
    held = DataLoader(Holder(blend.epoch(0)))
    assert flatten(held) == flatten(held) == list(blend)


def test_a_dataset_that_is_set_after_its_loader_keeps_that_epoch():
    list(first := DataLoader(Epochal(), 6, seed=0))
    resumed, told = DataLoader(Epochal(), 6, seed=0), DataLoader(Epochal(), 6, seed=0)
    resumed.load_state_dict(first.state_dict())
    told.set_epoch(4)
    for loader in (resumed, told):
        loader.dataset.set_epoch(0)
        assert flatten(loader)[0] == 0


def test_a_dataset_is_told_of_each_epoch_once():
    class Counting(Epochal):
        def set_epoch(self, epoch):
            told.append(epoch)
            super().set_epoch(epoch)

    told, loader = [], DataLoader(Counting(), 6, seed=0)
    for epoch in (0, 3, 3):
        loader.set_epoch(epoch)
        list(loader)
    list(loader)
    assert told == [0, 3, 3, 4]
