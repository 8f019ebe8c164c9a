"""The phases of a mix's schedule come in order, or whatever would reorder them is refused."""

import pickle
from itertools import islice

import numpy as np
import pytest
from torch.utils import data

import seqloader
from seqloader import DataLoader, Pipeline, ShardSampler
from tests.resuming.runs import assert_resumes_everywhere
from tests.support import flatten


def scheduled(length=120, starts=(48, 84)):
    """Its items' thousands are their phases."""
    sources = [range(1000 * phase, 1000 * phase + 500) for phase in range(3)]
    schedule = dict(zip((0, *starts), np.eye(3), strict=True))
    return seqloader.mix(sources, schedule, length=length, continuous=True)


def assert_shuffled_in_phases(items, mixed):
    assert [item // 1000 for item in items] == [item // 1000 for item in mixed]
    assert sorted(items) == sorted(mixed)
    assert items != list(mixed)


def in_steps(loaders):
    return [item for step in zip(*map(flatten, loaders), strict=True) for item in step]


class Holder(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


ON_RANKS = {
    "ShardSampler": ShardSampler,
    "DistributedSampler": data.DistributedSampler,
}
WRAPPED = {
    "alone": lambda mixed: mixed,
    "map": lambda mixed: mixed.map(int),
    "zip": lambda mixed: mixed.zip(range(len(mixed))).starmap(max),
    "slice": lambda mixed: mixed[7:][::2],
    "Subset": lambda mixed: data.Subset(mixed, list(range(5, 100))),
    "a user's": lambda mixed: Holder(Holder(mixed)),
}


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("wrap", WRAPPED.values(), ids=WRAPPED)
def test_a_loader_shuffles_each_phase_in_its_place(wrap, seed):
    dataset = wrap(scheduled())
    loader = DataLoader(dataset, 7, shuffle=True, seed=seed)
    assert_shuffled_in_phases(flatten(loader), list(Pipeline(dataset)))


@pytest.mark.parametrize("sampler", ON_RANKS.values(), ids=ON_RANKS)
def test_ranks_keep_the_phases_that_start_in_later_epochs(sampler):
    mixed = scheduled(60, starts=(20, 100))
    loaders = [DataLoader(mixed, 4, sampler=sampler(mixed, 3, rank), seed=0) for rank in range(3)]
    for epoch in mixed.epochs(3):
        assert_shuffled_in_phases(in_steps(loaders), epoch)


@pytest.mark.parametrize("sampler", ON_RANKS.values(), ids=ON_RANKS)
def test_ranks_are_evened_out_with_samples_of_the_last_phase(sampler):
    mixed = scheduled(121)
    loaders = [DataLoader(mixed, 4, sampler=sampler(mixed, 3, rank), seed=0) for rank in range(3)]
    next(iter(alone := DataLoader(mixed, 6, shuffle=True, seed=0)))
    assert [item // 1000 for item in in_steps(loaders)[120:]] == [2, 2, 2]
    for loader in loaders:
        loader.load_state_dict(alone.state_dict())
    assert [item // 1000 for item in in_steps(loaders)[114:]] == [2, 2, 2]


def test_our_sampler_keeps_them_in_torchs_loader():
    sampler = pickle.loads(pickle.dumps(ShardSampler(mixed := scheduled())))
    assert_shuffled_in_phases(flatten(data.DataLoader(mixed, 7, sampler=sampler)), mixed)


def test_batches_stay_in_order():
    loader = DataLoader(scheduled().batch(7), None, shuffle=True)
    assert flatten(loader) == list(scheduled())


def test_a_huge_mix_is_shuffled_without_storing_its_order():
    sampler = ShardSampler(scheduled(10**12, starts=(10**6, 10**9)), 2, 1)
    assert 1000 < max(islice(sampler, 100)) < 10**6


def test_it_resumes():
    assert_resumes_everywhere(lambda: DataLoader(scheduled(), 20, shuffle=True, seed=0), step=2)


@pytest.mark.parametrize("sampler", ON_RANKS.values(), ids=ON_RANKS)
@pytest.mark.parametrize("before", [{"shuffle": True}, {"shuffle": True, "seed": 0}, {}, 2])
def test_it_resumes_on_more_ranks(sampler, before):
    mixed = scheduled()

    def on_ranks(ranks, size, seed=None):
        samplers = (sampler(mixed, ranks, rank) for rank in range(ranks))
        return [DataLoader(mixed, size, sampler=each, seed=seed) for each in samplers]

    loaders = on_ranks(2, 3) if before == 2 else [DataLoader(mixed, 6, **before)]
    first = in_steps([islice(loader, 5) for loader in loaders])
    after = on_ranks(3, 2, loaders[0].seed)
    for loader in after:
        loader.load_state_dict(loaders[0].state_dict())
    items = first + in_steps(after)
    assert [item // 1000 for item in items] == [item // 1000 for item in mixed]
    assert sorted(items) == sorted(mixed)


def sampled(sampler, argument="sampler"):
    return lambda mixed: list(DataLoader(mixed, **{argument: sampler(mixed)}))


REFUSED = {
    "shuffle": Pipeline.shuffle,
    "mix": lambda mixed: mixed.mix(range(5), weights=[1, 1]),
    "packing": lambda mixed: seqloader.pack_sequences(Holder(mixed.map(lambda n: [n])), 4),
    "random_split": lambda mixed: list(DataLoader(data.random_split(mixed, [0.5, 0.5])[0])),
    "concat": lambda mixed: list(DataLoader(mixed.concat(range(5)), shuffle=True)),
    "chunks": lambda mixed: seqloader.ChunkSampler(mixed, 10),
    "chunks of a range": sampled(lambda _: seqloader.ChunkSampler(range(120), 10)),
    "shards of a range": sampled(lambda _: ShardSampler(range(120))),
    "sortish": sampled(lambda _: seqloader.SortishSampler([1] * 120, 1)),
    "tokens": sampled(lambda _: seqloader.TokenBatchSampler([1] * 120, 4), "batch_sampler"),
    "weights": sampled(lambda _: data.WeightedRandomSampler([1] * 120, 120)),
    "replacement": sampled(lambda mixed: data.RandomSampler(mixed, replacement=True)),
    "batch sampler": sampled(
        lambda mixed: data.BatchSampler(data.RandomSampler(mixed), 4, False), "batch_sampler"
    ),
}


@pytest.mark.parametrize("reorder", REFUSED.values(), ids=REFUSED)
def test_what_cannot_keep_them_is_refused(reorder):
    with pytest.raises(ValueError, match="schedule out of order"):
        reorder(scheduled())
