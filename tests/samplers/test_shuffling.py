import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from seqloader import DataLoader, Pipeline, ShardSampler
from seqloader.orders.seeded import keyed_permutation
from tests.support import Computed, flatten, numbers

tails = st.sampled_from(["pad", "drop", "exact"])
HUGE = 10**10


@given(st.integers(0, 20), st.integers(1, 5), st.booleans())
def test_unshuffled_shards_are_torchs(length, ranks, drop_last):
    for rank in range(ranks):
        ours = ShardSampler(range(length), ranks, rank, False, tail="drop" if drop_last else "pad")
        theirs = DistributedSampler(range(length), ranks, rank, False, drop_last=drop_last)
        assert isinstance(ours, DistributedSampler)
        assert (list(ours), len(ours), ours.total_size) == (
            list(theirs),
            len(theirs),
            theirs.total_size,
        )


@given(
    st.integers(0, 30), tails, st.lists(st.tuples(*[st.integers(1, 4)] * 3), min_size=1, max_size=3)
)
def test_an_epoch_survives_any_changes_of_ranks_and_batch_size(length, tail, legs):
    state, seen = {}, Counter()
    for number, (ranks, batch_size, steps) in enumerate(legs, 1):
        samplers = [ShardSampler(range(length), ranks, rank, tail=tail) for rank in range(ranks)]
        loaders = [DataLoader(range(length), batch_size, sampler=each, seed=0) for each in samplers]
        taken = []
        for loader in loaders:
            loader.load_state_dict(state)
            limit = range(length + 1 if number == len(legs) else steps)
            taken.append([batch for _, batch in zip(limit, loader, strict=False)])
            seen.update(flatten(taken[-1]))
        assert tail == "exact" or len(set(map(len, taken))) == 1
        if (state := loaders[0].state_dict())["epoch"]:
            break
    missed, repeated = length - len(seen), seen.total() - len(seen)
    assert missed < (4 if tail == "drop" else 1)
    assert repeated < (4 if tail == "pad" else 1)


def test_a_bad_tail_is_named():
    with pytest.raises(ValueError, match="tail must be"):
        ShardSampler(range(3), tail="keep")


@pytest.mark.parametrize("length", [1, 2, 5, 1024, 1025, 100_003])
def test_the_keyed_permutation_is_a_bijection_however_it_is_read(length):
    permutation = keyed_permutation(length, seed=0, epoch=0)
    whole = np.asarray(permutation)
    assert np.array_equal(np.sort(whole), np.arange(length))
    assert list(permutation) == whole.tolist()
    assert list(permutation[::-3]) == whole[::-3].tolist()
    for places in (np.arange(length)[-50:], np.arange(length)[::7], np.arange(length)[:9]):
        assert np.array_equal(permutation[places], whole[places])
    assert permutation[-1] == whole[-1]


def assert_independent(one, other):
    """A chi-squared test on a 32×32 grid, passed within five standard deviations."""
    counts = np.histogram2d(one, other, 32, [(0, 1), (0, 1)])[0]
    assert abs(((counts - counts.mean()) ** 2 / counts.mean()).sum() - 1023) < 5 * 2046**0.5


@pytest.mark.parametrize("stride", [1, 1 << 16])
def test_the_keyed_permutation_is_well_mixed(stride):
    def values(seed, epoch):
        return np.asarray(keyed_permutation(HUGE, seed, epoch)[::stride][:100_000])

    first = values(0, 0)
    assert_independent(np.arange(100_000) / 100_000, first / HUGE)
    assert_independent(first[:-1] / HUGE, first[1:] / HUGE)
    assert_independent(first[:-1] % 32 / 32, first[1:] % 32 / 32)
    assert_independent(first / HUGE, values(1, 0) / HUGE)
    assert_independent(first / HUGE, values(0, 1) / HUGE)


def test_ten_billion_samples_are_never_listed(make_loader):
    dataset, array = Computed(int, HUGE), np.broadcast_to(np.int8(1), HUGE)
    shuffled = Pipeline(dataset).shuffle(seed=1)
    tracemalloc.start()
    try:
        first = next(iter(make_loader(dataset, 8, shuffle=True, seed=1))).tolist()
        shard = ShardSampler(dataset, 2, 1, seed=1)
        assert next(iter(make_loader(dataset, 4, sampler=shard))).tolist() == first[1::2]
        assert next(iter(shuffled.shard(2, 1).batch(4))).tolist() == first[1::2]
        assert next(iter(shuffled[1:])) == shuffled[1] == first[1]
        assert next(iter(Pipeline(array)[5:].concat(array).shuffle())) == 1
        assert next(iter(Pipeline(array)[5:].shuffle().batch(4))).sum() == 4
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_drop_last_is_taken_as_torch_takes_it():
    arguments = range(7), 2, 1, False, 0, True
    assert list(ShardSampler(*arguments)) == list(DistributedSampler(*arguments))
    with pytest.raises(ValueError, match="drop_last"):
        ShardSampler(*arguments, tail="exact")


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("ranks", [8, 100, 10_000])
def test_no_share_of_a_huge_order_is_stored(make_loader, ranks, shuffle):
    dataset = numbers(10**8)
    whole = keyed_permutation(len(dataset), seed=0, epoch=0) if shuffle else range(len(dataset))
    loader = make_loader(dataset, 4, sampler=ShardSampler(dataset, ranks, 3, shuffle))
    tracemalloc.start()
    try:
        assert next(iter(loader)).tolist() == list(whole[3::ranks][:4])
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()
