import tracemalloc
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqloader import ChunkSampler, DataLoader
from seqloader.base.seeding import SeedStream
from seqloader.orders.seeded import permutation
from tests.support import assert_matches_torch, flatten, numbers


@given(st.integers(0, 60), st.integers(1, 70), st.integers(1, 12))
def test_each_index_comes_once_within_its_chunk_and_run(length, chunk_size, run_length):
    sampler = ChunkSampler(range(length), chunk_size, run_length)
    order = list(sampler)
    assert sorted(order) == list(range(len(sampler))) == list(range(length))
    assert len(list(groupby(order, lambda n: n // chunk_size))) == -(-length // chunk_size)
    for position, index in enumerate(order):
        if index % chunk_size % run_length:
            assert order[position - 1] == index - 1


def test_the_order_follows_the_seed_and_the_epoch():
    sampler = ChunkSampler(range(100), 10)
    first, second = list(sampler), list(sampler)
    assert first != second != list(ChunkSampler(range(100), 10, seed=1))
    assert first[:10] != sorted(first[:10])
    sampler.set_epoch(0)
    assert list(sampler) == first


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "batch_size": None}]
)
def test_both_loaders_take_one_epoch_per_pass(options):
    def scenario(loader_class):
        loader = loader_class(numbers(20), sampler=ChunkSampler(range(20), 6), **options)
        return [list(loader) for _ in range(2)]

    _, second = assert_matches_torch(scenario)
    sampler = ChunkSampler(range(20), 6)
    sampler.set_epoch(1)
    assert list(map(int, second)) == flatten(DataLoader(range(20), 7, sampler=sampler))


@pytest.mark.parametrize("name", ["chunk_size", "run_length", "seed"])
def test_bad_arguments_are_named(name):
    with pytest.raises(ValueError, match=name):
        ChunkSampler(range(4), **{"chunk_size": 2, name: -1})


@given(
    st.sampled_from([1, 7, 256, 40_001]),
    st.sampled_from([1, 2, 7, 256, 20_000, 50_000]),
    st.sampled_from([1, 2, 3, 17_000]),
)
def test_the_order_is_that_of_the_first_release(length, size, run_length):
    chunk, place = np.divmod(np.arange(length), size)
    run = (place % run_length == 0).cumsum() - 1
    chunk_ranks, run_ranks = (
        permutation(each[-1] + 1, SeedStream.CHUNKS, 3, 0, number)[each]
        for number, each in enumerate([chunk, run])
    )
    expected = np.lexsort([run_ranks, chunk_ranks]).tolist()
    assert list(ChunkSampler(range(length), size, run_length, seed=3)) == expected


@pytest.mark.parametrize(("size", "run_length"), [(1, 1), (1000, 1), (1000, 7), (10**7, 1)])
def test_it_peaks_under_sixteen_bytes_a_sample(size, run_length):
    sampler = ChunkSampler(range(10**6), size, run_length)
    tracemalloc.start()
    try:
        next(iter(sampler))
        assert tracemalloc.get_traced_memory()[1] < 16 * len(sampler)
    finally:
        tracemalloc.stop()


def test_an_order_that_workers_share_is_held_once():
    data = numbers(10**6)
    loader = DataLoader(data, 4, sampler=ChunkSampler(data, 1000), num_workers=1)
    tracemalloc.start()
    try:
        next(batches := iter(loader))
        assert tracemalloc.get_traced_memory()[0] < 4 * len(data)
    finally:
        tracemalloc.stop()
    assert len(next(batches)) == 4
