"""`drop_errors`: each good sample comes once, and nothing stands in for a bad one."""

import json
import pickle

import pytest
import torch

import seqloader
from seqloader import DataLoader, ShardSampler

BAD = [1, 3, 4, 5, 9]
KEPT = [[0, 2], [6, 7, 8]]  # of 10 samples in threes, with a batch lost in the middle and the last
DROPPING = {"max_errors": len(BAD), "drop_errors": True}


class Numbers:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        if index in BAD:
            raise OSError(f"no {index}")
        return index


class InBulk(Numbers):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Pulled:
    def __len__(self):
        return 10

    def __iter__(self):
        return iter(range(10))


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("dataset", [Numbers(), InBulk(), seqloader.Pipeline(Numbers()).map(int)])
@pytest.mark.parametrize(
    "options",
    [{}, {"sampler": Pulled()}, {"num_workers": 2}, {"num_workers": 2, "worker_method": "thread"}],
)
def test_bad_samples_and_wholly_bad_batches_are_left_out(dataset, options):
    with DataLoader(dataset, 3, **DROPPING, **options) as loader:
        assert lists(loader) == KEPT
        assert [bad.index for bad in loader.errors] == BAD
        assert (len(loader), loader.epoch) == (4, 1)


def test_a_shuffle_names_the_datasets_indices(caplog):
    loader = DataLoader(Numbers(), None, shuffle=True, seed=0, **DROPPING)
    assert sorted(loader) == [0, 2, 6, 7, 8]
    assert sorted(bad.index for bad in loader.errors) == BAD
    assert "The bad sample at index 9 is dropped. OSError: no 9" in caplog.text


def test_a_batch_that_is_none_is_still_delivered():
    assert list(DataLoader(Numbers(), 3, collate_fn=lambda _: None, **DROPPING)) == [None, None]


def test_the_limit_holds():
    with pytest.raises(OSError, match="more than max_errors=4"):
        list(DataLoader(Numbers(), 3, max_errors=4, drop_errors=True))


def test_a_table_drops_the_rows_that_it_lacks():
    loader = DataLoader(torch.arange(4), batch_sampler=[[0, 1], [7], [9, 2]], **DROPPING)
    assert lists(loader) == [[0, 1], [2]]


def test_a_lost_shard_is_one_error(tmp_path, caplog):
    for n in range(3):
        lines = (json.dumps({"id": 5 * n + k}) for k in range(5))
        (tmp_path / f"{n}.jsonl").write_text("\n".join(lines))
    shards = seqloader.open_shards(tmp_path / "*.jsonl", cache_dir=tmp_path / "cache")
    (tmp_path / "1.jsonl").unlink()
    loader = DataLoader(shards, 2, max_errors=1, drop_errors=True)
    assert [batch["id"].tolist() for batch in loader] == [
        [0, 1],
        [2, 3],
        [4],
        [10, 11],
        [12, 13],
        [14],
    ]
    assert len(loader.errors) == 1
    assert "1.jsonl are dropped" in caplog.text


@pytest.mark.parametrize("taken", range(6))
@pytest.mark.parametrize("sampler", [None, Pulled()])
@pytest.mark.parametrize(
    "wrap", [lambda loader: loader, lambda x: seqloader.DevicePrefetch(x, "cpu")]
)
def test_a_state_counts_the_skipped_batches(wrap, sampler, taken):
    first, second = (wrap(DataLoader(Numbers(), sampler=sampler, **DROPPING)) for _ in range(2))
    batches = iter(first)
    before = [next(batches) for _ in range(taken)]
    second.load_state_dict(first.state_dict())
    assert lists([*before, *second]) == [[0], [2], [6], [7], [8]]


def test_copies_drop_too_and_the_pipeline_keeps_its_length():
    loader = DataLoader(Numbers(), 3, **DROPPING)
    assert lists(pickle.loads(pickle.dumps(loader))) == lists(DataLoader.from_torch(loader)) == KEPT
    assert [batch is None for batch in loader.pipeline] == [False, True, False, True]


def on_rank(rank, size, tail):
    sampler = ShardSampler(Numbers(), 2, rank, shuffle=False, tail=tail)
    return DataLoader(Numbers(), size, sampler=sampler, **DROPPING)


def test_ranks_stay_in_step_unless_their_sampler_says_that_they_need_not():
    assert lists(on_rank(0, 3, "pad")) == [[0, 2], [6, 8]]
    with pytest.raises(OSError, match=r'(?s)no 1.*a step short.*tail="exact"'):
        list(on_rank(1, 3, "pad"))
    assert lists(on_rank(1, 3, "exact")) == [[7]]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"drop_errors": True}, "needs max_errors"), ({"drop_errors": 3}, "True or False")],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        DataLoader(Numbers(), **options)
