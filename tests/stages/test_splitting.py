"""Splits that are stratified, or that keep groups whole."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqloader import ArrayDataset, Pipeline, stages

fractions = st.sampled_from([[0.5, 0.5], [0.9, 0.1], [0.7, 0.2, 0.1], [0.6, 0, 0.4]])


def indices(count, sizes, **options):
    parts = [list(part) for part in stages.split(range(count), sizes, **options)]
    assert sorted(index for part in parts for index in part) == list(range(count))
    return parts


@given(st.lists(st.integers(0, 5), max_size=80), fractions, st.integers(0, 9))
def test_each_part_has_its_size_and_its_share_of_each_label(labels, sizes, seed):
    parts = indices(len(labels), sizes, seed=seed, stratify=labels)
    assert list(map(len, parts)) == list(map(len, indices(len(labels), sizes)))
    for part in parts:
        for label in set(labels):
            share = labels.count(label) * len(part) / len(labels)
            assert abs(sum(labels[n] == label for n in part) - share) < len(sizes) - 1


@given(st.lists(st.integers(0, 15), max_size=80), fractions, st.booleans())
def test_groups_stay_whole_and_no_part_is_left_empty(groups, sizes, is_stratified):
    groups = [0, 1, 2, *groups]
    labels = [n % 3 for n in range(len(groups))] if is_stratified else None
    parts = indices(len(groups), sizes, group=groups, stratify=labels)
    assert sum(len({groups[n] for n in part}) for part in parts) == len(set(groups))
    for part, size in zip(parts, sizes, strict=True):
        assert bool(part) == bool(size)
        assert len(part) <= size * len(groups) + np.bincount(groups).max()


def test_a_rare_label_is_spread_over_whole_groups():
    groups = np.arange(1000) // 5
    labels = np.arange(1000) % 50 == 0
    for seed in range(10):
        parts = indices(1000, [0.8, 0.2], seed=seed, group=groups, stratify=labels)
        assert len(parts[1]) == 200
        assert abs(labels[parts[1]].sum() - 4) <= 1


@pytest.mark.parametrize("option", ["stratify", "group"])
def test_labels_in_any_form_give_the_split_of_their_seed(option):
    labels = np.arange(40) % 8
    dataset = Pipeline(ArrayDataset(n=np.arange(40), y=torch.tensor(labels)))

    def held_out(given, seed=0, dataset=dataset):
        return [int(row["n"]) for row in dataset.split([30, 10], seed=seed, **{option: given})[1]]

    forms = [torch.tensor(labels), [f"c{9 - n}" for n in labels], "y", lambda row: (row["y"], 0)]
    assert all(held_out(form) == held_out(labels) for form in forms)
    assert held_out("y", dataset=dataset.map(dict)) == held_out(labels) != held_out(labels, seed=1)


def test_the_parts_keep_their_items_after_a_shuffle_and_in_a_pickle():
    _, part = Pipeline(range(40)).shuffle().split([0.75, 0.25], group=lambda n: n // 5)
    assert len({n // 5 for n in part}) == 2
    assert sorted(pickle.loads(pickle.dumps(part)).epoch(1)) == sorted(part) != list(part.epoch(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stratify": [0, 1]}, "2 labels for 4 items"),
        ({"stratify": [0.5, 1, 1, 1]}, "into bins"),
        ({"group": np.array([np.nan, 1, 2, 3])}, "missing labels"),
        ({"stratify": np.eye(4)}, "one label for each item"),
        ({"stratify": True}, "stratify must be"),
        ({"group": "patient"}, "no field 'patient'"),
        ({"group": [1, 1, 1, 1]}, "only 1 groups for 2 parts"),
    ],
)
def test_labels_that_will_not_do(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stages.split(range(4), [2, 2], **options)
