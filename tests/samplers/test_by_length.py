from collections import Counter

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler

import seqloader
from seqloader import Pipeline, SortishSampler, SortSampler, TokenBatchSampler
from seqloader.arrays.columns import Records
from seqloader.caching.storage.columns import Ragged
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


@given(any_lengths, st.integers(20, 60), st.sampled_from([0.1, 0.5, 100]))
def test_a_tolerance_keeps_the_budget_and_the_number_of_batches(lengths, budget, tolerance):
    sampler = TokenBatchSampler(lengths, budget, tolerance=tolerance)
    for batches in (list(sampler), list(sampler)):
        assert len(batches) == len(sampler)
        assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
        widths = [max(lengths[n] for n in batch) for batch in batches]
        assert all(w * len(batch) <= budget for w, batch in zip(widths, batches, strict=True))
        assert widths[:1] == sorted(widths)[-1:]


def test_a_tolerance_varies_the_batches_for_little_padding():
    def repeats_and_padding(tolerance):
        sampler = TokenBatchSampler(lengths, 40_000, tolerance=tolerance)
        first, second = ({frozenset(batch) for batch in sampler} for _ in range(2))
        padded = sum(len(batch) * lengths[list(batch)].max() for batch in first)
        return len(first & second) / len(first), padded / lengths.sum() - 1

    lengths = np.random.default_rng(0).integers(1, 10_000, 2_000)
    assert repeats_and_padding(0)[0] > 0.7
    repeats, padding = repeats_and_padding(0.1)
    assert repeats < 0.02
    assert padding < 0.1


@pytest.mark.parametrize("other", [{"max_tokens": 9.7}, {"tolerance": 0.1}])
def test_a_state_is_refused_under_other_fractions(other):
    def make(**changes):
        sampler = TokenBatchSampler([1.5, 2.5, 9.0], **{"max_tokens": 9.2, **changes})
        return seqloader.DataLoader(range(3), batch_sampler=sampler)

    next(iter(first := make()))
    with pytest.raises(ValueError, match=next(iter(other))):
        make(**other).load_state_dict(first.state_dict())


@given(st.lists(st.floats(0, 9.5), max_size=40), st.floats(9.5, 30))
def test_durations_stay_within_a_budget_in_seconds(seconds, budget):
    batches = list(TokenBatchSampler(seconds, budget))
    assert sorted(index for batch in batches for index in batch) == list(range(len(seconds)))
    assert all(len(b) * (max(seconds[n] for n in b) - 1e-6) <= budget for b in batches)
    assert (np.diff([seconds[index] for index in SortSampler(seconds)]) <= 1.001e-3).all()


def test_the_error_in_a_float_costs_no_room():
    assert list(map(len, TokenBatchSampler(np.full(6, 0.1, "f4"), 0.3))) == [3, 3]


ROWS = [{"ids": np.ones(n, "i4"), "length": n, "seconds": n / 4} for n in (3, 1, 5, 2, 4)]
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}
HOLDERS = {
    "list": lambda path: ROWS,
    "cache": lambda path: seqloader.cache(ROWS, path, progress=False),
    "pack": lambda path: seqloader.pack(ROWS),
    "arrays": lambda path: seqloader.ArrayDataset(
        **COLUMNS | {"length": torch.tensor(COLUMNS["length"])}
    ),
    "arrow": lambda path: datasets.Dataset.from_list(ROWS[::-1]).select([4, 3, 2, 1, 0]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_key_names_a_field_whose_column_is_used(holder, tmp_path, monkeypatch):
    dataset = HOLDERS[holder](tmp_path)
    joined = torch.utils.data.Subset(Pipeline(dataset)[3:].concat(dataset), [0, 1, 2, 3, -3])
    for cls, name in [(Records, "read_rows"), (Records, "_item"), (datasets.Dataset, "_getitem")]:
        monkeypatch.setattr(cls, name, None)
    for key in ("length", "seconds", "ids"):
        assert list(SortSampler(dataset, key=key)) == [2, 4, 0, 3, 1]
        assert list(SortSampler(joined, key=key)) == [4, 1, 2, 0, 3]
    if holder == "cache":
        monkeypatch.setattr(Ragged, "read_rows", None)
        assert list(TokenBatchSampler(dataset, 99, key="ids")) == [[2, 4, 0, 3, 1]]


def test_a_column_is_not_used_where_a_function_may_have_changed_it():
    rows = datasets.Dataset.from_list(ROWS)
    mapped = Pipeline(rows).map(lambda row: {"length": 9 - row["length"]})
    changed = rows.with_transform(lambda batch: {"length": [9 - n for n in batch["length"]]})
    for dataset in (mapped, changed):
        assert list(SortSampler(dataset, key="length")) == [1, 3, 0, 4, 2]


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
        (lambda: SortSampler([1.5, np.nan]), "nan for sample 1"),
        (lambda: TokenBatchSampler([1.5], 1.25), "length of 1.5.*max_tokens=1.25"),
        (lambda: TokenBatchSampler([1.5], 9, multiple_of=2), "needs whole lengths"),
        (lambda: TokenBatchSampler([1], 9, tolerance=-1), "tolerance"),
        (lambda: SortSampler([{"a": 1}], key="length"), r"no field 'length'.*\['a'\]"),
        (lambda: SortSampler([{"a": None}], key="a"), "not of numbers"),
        (lambda: SortSampler([[1], [1, 2]]), "lengths.*key="),
        (lambda: SortSampler(len), "lengths.*key="),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loader_class", [seqloader.DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize(
    ("argument", "make"),
    [
        ("sampler", lambda **ranks: seqloader.ShardSampler(range(4), **ranks)),
        ("sampler", lambda **ranks: SortishSampler([1] * 4, 1, **ranks)),
        ("batch_sampler", lambda **ranks: TokenBatchSampler([1] * 4, 1, **ranks)),
    ],
)
@pytest.mark.parametrize(
    "name", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]
)
def test_several_processes_with_no_group_are_refused(
    monkeypatch, name, loader_class, argument, make
):
    monkeypatch.setenv(name, "2")
    loader = loader_class(range(4), **{argument: make()})
    assert len(loader) == 4  # the group may yet be made
    with pytest.raises(ValueError, match=f"{name}.*init_process_group"):
        list(loader)
    assert len(list(loader_class(range(4), **{argument: make(num_replicas=1)}))) == 4
    assert len(list(loader_class(range(4), **{argument: make(num_replicas=2, rank=1)}))) == 2


def test_resuming_a_state_of_several_ranks_with_no_group_is_refused(monkeypatch):
    def make(**ranks):
        return seqloader.DataLoader(range(8), sampler=SortishSampler([1] * 8, 1, **ranks))

    next(iter(before := make(num_replicas=2, rank=0)))
    monkeypatch.setenv("WORLD_SIZE", "2")
    (after := make()).load_state_dict(before.state_dict())
    with pytest.raises(ValueError, match="init_process_group"):
        list(after)


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, {"SLURM_STEP_NUM_TASKS": "4", "WORLD_SIZE": "1"}],
    ids=["sbatch without srun", "a torchrun of one in each task"],
)
def test_a_single_process_needs_no_group(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert sorted(seqloader.ShardSampler(range(4))) == [0, 1, 2, 3]
