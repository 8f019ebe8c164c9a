import itertools
import os
import pickle

import numpy as np
import pytest
import seqtools
import torch
from torch.utils import data

import seqloader
from tests.support import Computed, assert_same, flatten, numbers, pid, random_draws, random_states


def test_it_is_unshuffled_before_the_first_epoch_and_draws_nothing(make_loader):
    before = random_states()
    pipeline = make_loader(numbers(10), 4, shuffle=True).pipeline
    assert flatten(pipeline[k] for k in range(len(pipeline))) == list(range(10))
    assert_same(random_states(), before)


@pytest.mark.parametrize("dataset", [numbers(30), torch.arange(30)], ids=["computed", "array"])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_it_is_the_latest_epoch(make_loader, dataset, batch_size):
    loader = make_loader(dataset, batch_size, shuffle=True, generator=torch.Generator())
    for _ in range(2):
        epoch = list(loader)
        before = random_states(loader.generator)
        assert_same([loader.pipeline[k] for k in range(len(loader))], epoch)
        assert_same(list(loader.pipeline), epoch)
        assert_same(random_states(loader.generator), before)


def test_looking_ahead_does_not_disturb_the_epoch(make_loader):
    loader = make_loader(numbers(30), 4, shuffle=True)
    iterator = iter(loader)
    assert_same([loader.pipeline[k] for k in range(8)], list(iterator))


def test_indexing_computes_in_the_caller_and_iterating_in_workers():
    pipeline = seqloader.DataLoader(Computed(pid, 4), num_workers=2).pipeline
    assert pipeline[1].item() == os.getpid()
    assert len(set(flatten(pipeline)) - {os.getpid()}) == 2


def test_it_is_a_chain_of_seqtools_views():
    dataset = numbers(10)
    loader = seqloader.DataLoader(dataset, 4, shuffle=True, num_workers=1)
    epoch = flatten(loader)
    assert isinstance(loader.pipeline, seqtools.mapping.Mapping)
    batches = loader.pipeline.sequences[0].sequence
    assert isinstance(batches, seqtools.shape.BatchView)
    assert isinstance(batches.sequence, seqtools.indexing.Gathering)
    assert batches.sequence.sequence is dataset
    assert list(batches.sequence) == epoch
    assert list(pickle.loads(pickle.dumps(batches.sequence))) == epoch


def test_seqtools_functions_accept_it(make_loader):
    pipeline = make_loader(numbers(6), 2).pipeline
    assert list(seqtools.smap(sum, pipeline)) == [1, 5, 9]
    assert flatten(seqtools.gather(pipeline, [2, 0])) == [4, 5, 0, 1]
    assert flatten(seqtools.gather(pipeline[1:], [1, 0])) == [4, 5, 2, 3]
    assert flatten(seqtools.concatenate([pipeline, pipeline[:1]])) == [0, 1, 2, 3, 4, 5, 0, 1]
    assert seqtools.unbatch(pipeline, 2)[3] == 3
    assert [len(pair) for pair in seqtools.batch(pipeline, 2)] == [2, 1]


def test_it_indexes_and_slices_as_a_list_does():
    pipeline, expected = seqloader.DataLoader(range(3), None).pipeline, [0, 1, 2]
    bounds = [None, -9, -1, 0, 2, 3, 9]
    for key in itertools.starmap(slice, itertools.product(bounds, bounds, [None, -1, 2])):
        assert list(pipeline[key]) == expected[key]
    assert [pipeline[k] for k in (-3, np.uint8(1), torch.tensor(2))] == expected
    for key in (3, -4):
        with pytest.raises(IndexError, match="out of range for 3"):
            pipeline[key]
    with pytest.raises(TypeError):
        pipeline[1.0]


def test_a_small_integer_type_does_not_overflow():
    assert seqloader.DataLoader(range(1000), 100).pipeline[np.uint8(3)][0] == 300


def test_its_iterator_survives_an_error(make_loader):
    iterator = iter(make_loader(Computed(lambda i: 6 // i, 3), None).pipeline)
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert list(iterator) == [6, 3]


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": [4, 2, 0], "batch_size": 2},
        {"sampler": np.array([4, 2, 0]), "batch_size": None},
        {"batch_sampler": [[4], [2, 0]]},
        {"sampler": data.SubsetRandomSampler([4, 2, 0]), "batch_size": 2},
        {"sampler": data.WeightedRandomSampler([1, 2, 3], 5), "batch_size": 2},
        {"sampler": data.DistributedSampler(range(6), 2, 0), "batch_size": 2},
    ],
)
def test_other_samplers_that_can_be_indexed(options):
    loader = seqloader.DataLoader(numbers(6), **options)
    assert len(list(loader.pipeline)) == len(loader)
    epoch = list(loader)
    assert_same([loader.pipeline[k] for k in range(len(loader))], epoch)


class Sized(data.Sampler):
    def __len__(self):
        return 6

    def __iter__(self):
        raise AssertionError("the sampler was advanced")


@pytest.mark.parametrize(
    "options", [{"sampler": Sized()}, {"sampler": itertools.count()}, {"batch_sampler": iter([])}]
)
@pytest.mark.parametrize("use", [lambda pipeline: pipeline[0], list])
def test_a_sampler_that_cannot_be_indexed(options, use):
    pipeline = seqloader.DataLoader(numbers(6), **options).pipeline
    with pytest.raises(TypeError, match=r"cannot be indexed.*Iterate the loader"):
        use(pipeline)


@pytest.mark.parametrize(
    "sampler",
    [seqloader.ShardSampler(range(8), 2, 1), seqloader.SortSampler([1, 5, 2, 0, 7, 7, 3, 4])],
)
def test_before_the_first_epoch_it_has_the_samples_that_our_sampler_will_choose(sampler):
    loader = seqloader.DataLoader(numbers(8), 2, sampler=sampler)
    assert flatten(loader.pipeline) == flatten(loader)


class Told(Computed):
    """Its samples depend on the epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return random_draws(index + 100 * self.epoch)


SAMPLINGS = {
    "shuffle": lambda: {"shuffle": True},
    "weights": lambda: {"sampler": data.WeightedRandomSampler(range(1, 21), 12)},
    "subset": lambda: {"sampler": data.SubsetRandomSampler(range(12))},
    "ranks": lambda: {"sampler": data.DistributedSampler(range(20), 2, 1)},
    "generator": lambda: {
        "sampler": data.RandomSampler(range(20), generator=torch.Generator().manual_seed(1))
    },
}


@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
def test_with_a_seed_it_is_the_epoch_that_will_run(sampling):
    def make():
        return seqloader.DataLoader(Told(None, 20), 3, seed=1, **sampling())

    def check(loader, unseen):
        before = random_states()
        shown = [loader.pipeline[k] for k in range(len(loader.pipeline))]
        assert_same(random_states(), before)
        assert_same(shown, list(loader))
        assert_same(shown, list(unseen))

    check(loader := make(), unseen := make())
    for each in (loader, unseen):
        each.set_epoch(5)
    check(loader, unseen)
    next(batches := iter(unseen))
    (resumed := make()).load_state_dict(unseen.state_dict())
    check(resumed, batches)


def test_a_distributed_sampler_shows_its_own_order_without_a_seed():
    loader = seqloader.DataLoader(numbers(20), 3, **SAMPLINGS["ranks"]())
    assert flatten(loader.pipeline) == flatten(loader)
