import numpy as np
import pytest
import seqtools
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import seqloader
from seqloader import default_collate, take
from seqloader.reading.take import as_table
from tests.support import (
    Computed,
    assert_epochs_match_torch,
    assert_matches_torch,
    assert_same,
    flatten,
    numbers,
)

LENGTH = 6


def noisy(index):
    return index + torch.rand(())


class NoisyBulk(Computed):
    def __getitems__(self, indices):
        return [self[index] - 100 for index in reversed(indices)][::-1]


ARRAYS = st.sampled_from(
    [
        np.arange(LENGTH),
        np.arange(LENGTH, dtype=np.float32),
        np.arange(LENGTH * 3, dtype=np.uint8).reshape(LENGTH, 3),
        np.asfortranarray(np.arange(LENGTH * 4.0).reshape(LENGTH, 2, 2)),
        np.arange(LENGTH * 2)[::2] % 2 == 0,
        torch.arange(LENGTH),
        torch.arange(LENGTH * 2).reshape(2, LENGTH).T,
        torch.arange(LENGTH * 2).reshape(LENGTH, 2).bfloat16(),
        data.TensorDataset(torch.arange(LENGTH * 2.0).reshape(LENGTH, 2), torch.arange(LENGTH)),
    ]
)
USER_CODE = st.sampled_from([Computed(noisy, LENGTH), NoisyBulk(noisy, LENGTH)])
INDICES = st.lists(st.integers(-LENGTH, LENGTH - 1), min_size=LENGTH, max_size=LENGTH)


def joined(join):
    return lambda source, i: join([data.Subset(source, i[:2]), data.Subset(source, i[2:])])


def composites(inner):
    pairs = st.tuples(inner, inner)
    return st.one_of(
        st.builds(data.Subset, inner, INDICES),
        st.builds(seqtools.gather, inner, INDICES.map(np.array)),
        st.builds(joined(data.ConcatDataset), inner, INDICES),
        st.builds(joined(seqtools.concatenate), inner, INDICES),
        pairs.map(lambda pair: data.StackDataset(*pair)),
        pairs.map(lambda pair: data.StackDataset(b=pair[0], a=pair[1])),
        pairs.map(seqtools.collate),
    )


def composites_and_maps(inner):
    return st.one_of(
        composites(inner),
        inner.map(lambda source: seqtools.smap(lambda x: (x, torch.rand(())), source)),
        st.builds(lambda a, b: seqtools.smap(lambda *x: [*x, torch.rand(())], a, b), inner, inner),
    )


@settings(max_examples=200)
@given(st.recursive(ARRAYS, composites, max_leaves=4), INDICES)
def test_compositions_of_arrays_are_read_by_column(source, indices):
    assert as_table(source) is not None
    expected = [source[index] for index in indices]
    samples = take(source, indices)
    assert_same(list(samples), expected)
    assert_same(list(samples[1:3]), expected[1:3])
    assert_same(default_collate(samples), data.default_collate(expected))


@pytest.mark.usefixtures("quick_smap")
@settings(max_examples=200)
@given(st.recursive(USER_CODE | ARRAYS, composites_and_maps, max_leaves=4), INDICES)
def test_user_code_gets_torchs_calls_in_torchs_order(source, indices):
    batches = [indices, [index % LENGTH for index in indices]]
    assert_epochs_match_torch(source, 1, batch_sampler=batches)


@settings(max_examples=15)
@given(st.recursive(ARRAYS, composites, max_leaves=3), INDICES)
def test_columns_are_read_straight_into_a_slot(source, indices):
    options = {"num_workers": 1, "worker_init_fn": lambda _: None}
    [batch] = seqloader.DataLoader(source, batch_sampler=[indices], **options)
    assert_same(batch, data.default_collate([source[index] for index in indices]))


@pytest.mark.parametrize("index", [LENGTH, -LENGTH - 1])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "worker_init_fn": lambda _: None}])
@pytest.mark.parametrize(
    "source",
    [
        np.arange(LENGTH),
        data.Subset(np.arange(99), range(LENGTH)),
        seqtools.concatenate([np.arange(3), np.arange(3)]),
        seqtools.smap(abs, numbers(LENGTH)),
    ],
)
def test_an_index_out_of_range_is_an_error_not_a_clipped_row(source, options, index):
    with pytest.raises(IndexError):
        list(seqloader.DataLoader(source, batch_sampler=[[0, index]], **options))
    with pytest.raises(IndexError):
        take(source, [0, index])


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * part for part in super().__getitem__(index))


class Negated(data.Subset):
    def __getitems__(self, indices):
        return [-sample for sample in super().__getitems__(indices)]


@pytest.mark.parametrize(
    "source",
    [
        Doubled(torch.arange(4)),
        data.Subset(Doubled(torch.arange(4)), [3, 1]),
        Negated(torch.arange(4), [3, 1]),
        data.ConcatDataset([np.ones((3, 2), "f4"), np.ones((3, 2), "f8")]),
        data.TensorDataset(torch.ones(4, requires_grad=True)),
    ],
)
def test_arrays_with_anything_unusual_are_read_sample_by_sample(source):
    assert as_table(source) is None
    assert_epochs_match_torch(source, batch_size=2)


def test_a_batch_of_arrays_is_a_copy():
    source = torch.zeros(4, 2)
    for batch in seqloader.DataLoader(source, 2, num_workers=1):
        batch += 1
    assert not source.any()


def test_a_tensor_may_move_to_shared_memory_in_the_middle_of_an_epoch():
    def scenario(loader_class):
        source = torch.arange(2_000_000.0).reshape(4, -1)
        iterator = iter(loader_class(source))
        first = next(iterator)
        source.share_memory_().add_(1)
        return [first, *iterator]

    assert_matches_torch(scenario)


def test_a_gather_by_tensor_over_a_view():
    source = seqtools.gather(seqtools.smap(abs, [0, -1, -2]), torch.tensor([2, 0, 1]))
    assert flatten(seqloader.DataLoader(source, 2)) == [2, 0, 1]


def test_a_registered_reader_gets_whole_batches_wherever_it_is(make_loader):
    class Database(data.TensorDataset):
        pass

    take.register(Database, lambda _, indices: [(index, len(indices)) for index in indices])
    database = Database(torch.zeros(6))
    for source in (
        database,
        data.Subset(database, range(6)),
        seqtools.smap(tuple, database),
        data.ConcatDataset([database]),
    ):
        batches = [[column.tolist() for column in batch] for batch in make_loader(source, 3)]
        assert batches == [[[0, 1, 2], [3, 3, 3]], [[3, 4, 5], [3, 3, 3]]]


def test_a_reader_that_loses_samples_inside_a_view_is_an_error():
    class Lossy(list):
        pass

    take.register(Lossy, lambda source, indices: source[:1])
    with pytest.raises(ValueError, match="returned 1 samples for 2 indices"):
        take(seqtools.smap(abs, Lossy([1, 2])), [0, 1])


def test_no_indices():
    assert take(np.arange(3), []) == take(seqtools.smap(abs, [1]), []) == []


@pytest.mark.parametrize("keys", [torch.arange(4), np.arange(4)])
def test_torchs_composites_pass_keys_on_as_they_are(keys):
    dataset = data.ConcatDataset([Computed(repr, 2), Computed(repr, 2)])
    assert_epochs_match_torch(dataset, batch_size=2, sampler=keys)


def test_subset_indices_that_are_not_looked_up_by_position():
    class ByLabel:
        def __len__(self):
            return 3

        def __getitem__(self, label):
            return label

        def __array__(self, dtype=None, copy=None):
            return np.array([2, 1, 0])

    assert flatten(seqloader.DataLoader(data.Subset(torch.arange(3), ByLabel()), 2)) == [0, 1, 2]


@pytest.mark.parametrize("part", [data.TensorDataset(torch.arange(2)), data.Subset([5, 6], [1, 0])])
def test_datasets_added_together_hundreds_of_times(part):
    dataset = part
    for _ in range(400):
        dataset += part
    assert_epochs_match_torch(dataset, 1, batch_size=100, shuffle=True)
