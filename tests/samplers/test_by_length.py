from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler

from seqloader import SortishSampler, SortSampler, TokenBatchSampler
from tests.support import assert_matches_torch, numbers

any_lengths = st.lists(st.integers(0, 20), max_size=50)
MANY = np.random.default_rng(0).integers(1, 500, 2_003)


@given(any_lengths)
def test_sort_sampler_is_a_stable_sort(lengths):
    expected = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    for given_as in (lengths, np.array(lengths, np.uint8), torch.tensor(lengths)):
        assert list(SortSampler(given_as)) == expected
    assert list(SortSampler(["x" * length for length in lengths], key=len)) == expected


@given(any_lengths | st.just(MANY), st.integers(1, 8), st.integers(0, 3))
def test_sortish_gives_each_index_once_and_the_longest_first(lengths, size, seed):
    sampler = SortishSampler(lengths, size, seed=seed)
    order = list(sampler)
    assert sorted(order) == list(range(len(sampler))) == list(range(len(lengths)))
    assert [lengths[index] for index in order[:1]] == sorted(lengths)[-1:]


def test_sortish_batches_stay_aligned_despite_a_short_one():
    batches = list(BatchSampler(SortishSampler(MANY, 8), 8, False))
    assert max(np.ptp(MANY[batch]) for batch in batches) < 30
    longest = [MANY[batch].max() for batch in batches]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.2


@given(any_lengths, st.integers(24, 60), st.integers(1, 8))
def test_token_batches_are_full_and_within_the_budget(lengths, budget, multiple):
    budget += multiple
    sampler = TokenBatchSampler(lengths, budget, multiple_of=multiple)
    batches = list(sampler)
    assert len(batches) == len(sampler)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    widths = [
        max(1, -(-max(lengths[n] for n in batch) // multiple) * multiple) for batch in batches
    ]
    room = [budget // width - len(batch) for width, batch in zip(widths, batches, strict=True)]
    assert set(sorted(room)[:-1]) <= {0}
    assert min(room, default=0) >= 0
    assert widths[:1] == sorted(widths)[-1:]


def shares(make, ranks):
    return [make(num_replicas=ranks, rank=rank) for rank in range(ranks)]


@given(any_lengths, st.integers(1, 6), st.integers(2, 4), st.booleans())
def test_sortish_ranks_take_the_same_number_of_steps(lengths, size, ranks, drop_last):
    samplers = shares(lambda **place: SortishSampler(lengths, size, **place), ranks)
    assert len({len(list(BatchSampler(each, size, drop_last))) for each in samplers}) == 1
    orders = [list(sampler) for sampler in samplers]
    assert list(map(len, orders)) == list(map(len, samplers))
    seen = Counter(index for order in orders for index in order)
    assert sorted(seen) == list(range(len(lengths)))
    is_avoidable = ranks <= len(lengths) % (size * ranks) <= (size - 1) * ranks
    assert seen.total() - len(lengths) < (1 if is_avoidable else ranks)


@given(any_lengths, st.integers(20, 60), st.integers(2, 4))
def test_token_ranks_take_the_same_number_of_steps(lengths, budget, ranks):
    samplers = shares(lambda **place: TokenBatchSampler(lengths, budget, **place), ranks)
    epochs = [list(sampler) for sampler in samplers]
    [steps] = {*map(len, epochs), *map(len, samplers)}
    seen = Counter(index for epoch in epochs for batch in epoch for index in batch)
    assert sorted(seen) == list(range(len(lengths)))
    assert seen.total() == max(len(lengths), steps * ranks)
    assert all(
        len(b) > 0 and len(b) * max(lengths[n] for n in b) <= budget for e in epochs for b in e
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda **seed: {"batch_size": 8, "sampler": SortishSampler(MANY[:99], 8, **seed)},
        lambda **seed: {"batch_sampler": TokenBatchSampler(MANY[:99], 2000, **seed)},
    ],
)
def test_both_loaders_follow_the_seed_and_the_epoch(make):
    def epochs(**seed):
        def scenario(loader_class):
            loader = loader_class(numbers(99), num_workers=1, **make(**seed))
            return [[batch.tolist() for batch in loader] for _ in range(2)]

        return assert_matches_torch(scenario)

    first, second = epochs()
    assert first != second != epochs(seed=1)[0] != first


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TokenBatchSampler([3, 12, 15], 10), "Sample 1 has a length of 12.*to 15"),
        (lambda: TokenBatchSampler([9], 10, multiple_of=8), "padded length of 16"),
        (lambda: TokenBatchSampler([1], 0), "max_tokens"),
        (lambda: SortishSampler([1], 0), "batch_size"),
        (lambda: SortishSampler([1], 1, num_replicas=2, rank=2), "rank must be less"),
        (lambda: len(SortishSampler([1], 1, num_replicas=2)), "needs a rank"),
        (lambda: SortSampler([1, -2]), "-2 for sample 1"),
        (lambda: SortSampler([1.5]), "1.5 for sample 0"),
        (lambda: SortSampler([[1], [1, 2]]), "lengths.*key="),
        (lambda: SortSampler(len), "lengths.*key="),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
