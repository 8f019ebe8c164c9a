"""`pack_sequences`: its plan, its rows, and how they move with the epoch."""

import json
import pickle
from collections import UserDict

import numpy as np
import pytest
import seqtools
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, SubsetRandomSampler

import seqloader
from seqloader import DataLoader, PaddingFreeCollate, Pipeline, pack_sequences
from seqloader.text.documents import with_views
from seqloader.text.packing import BestFit
from tests.support import Computed, assert_same
from tests.text.documents import (
    Counting,
    all_pieces,
    contents,
    documents_of,
    rows_of,
    some_documents,
)

DOCUMENTS = some_documents()


def best_fit_one_by_one(sizes, capacity):
    spaces = []
    for size in sorted(sizes, reverse=True):
        space = min((each for each in spaces if each >= size), default=capacity)
        if space < capacity:
            spaces.remove(space)
        spaces.append(space - size)
    return sorted(spaces)


def test_the_plan_is_best_fit_decreasing():
    random = np.random.default_rng(0)
    for _ in range(200):
        capacity = int(random.integers(1, 40))
        sizes = random.integers(1, random.integers(1, capacity + 1) + 1, random.integers(1, 80))
        plan = BestFit(sizes, capacity)
        ranks, places = plan.ranks_in(np.arange(len(plan)))
        assert sorted(ranks) == list(range(len(sizes)))
        spaces = capacity - np.bincount(places, np.sort(sizes)[::-1][ranks])
        assert sorted(spaces) == best_fit_one_by_one(sizes.tolist(), capacity)


@pytest.mark.parametrize("overflow", ["truncate", "split"])
def test_each_token_comes_once_in_every_epoch(overflow):
    random = np.random.default_rng(1)
    for epoch in range(60):
        length = int(random.integers(1, 12))
        documents = documents_of(random.integers(0, 25, random.integers(0, 20)))
        rows = pack_sequences(documents, length, overflow=overflow).epoch(epoch)
        stop = None if overflow == "split" else 1
        pieces = [d[n : n + length] for d in documents for n in range(0, len(d), length)[:stop]]
        assert all_pieces(rows) == pieces
        assert contents(rows_of(rows.batch(3))) == contents(rows)


def as_arrays(row):
    return {name: np.asarray(field) for name, field in row.items()}


def test_a_row_keeps_labels_and_other_per_token_fields():
    first = {"input_ids": np.array([5, 6, 7], np.uint16), "labels": torch.tensor([-100, -100, 7])}
    first |= {"attention_mask": [1, 1, 1], "weights": np.ones(3, np.float32), "text": "abc"}
    second = UserDict(input_ids=[8, 9], weights=np.full(2, 0.5, np.float32), id=3, tags=["a", "b"])
    [row] = pack_sequences([first, second], 7, pad_value=1)
    expected = {
        "input_ids": np.array([8, 9, 5, 6, 7, 1, 1]),
        "labels": np.array([-100, 9, -100, -100, 7, -100, -100]),
        "weights": np.array([0.5, 0.5, 1, 1, 1, 0, 0], np.float32),
        "position_ids": np.array([0, 1, 0, 1, 2, 0, 1]),
        "use_cache": np.empty(0, bool),
    }
    assert_same(as_arrays(row), expected)


def test_a_batch_of_rows_carries_the_models_arguments(tmp_path):
    rows = pack_sequences([[1, 2, 3], [4, 5], [6, 7]], 4)[:]
    with pytest.warns(UserWarning, match="random"):
        cached = seqloader.cache(pack_sequences([[1, 2, 3], [4, 5], [6, 7]], 4), tmp_path)
    [expected] = DataLoader(rows, 2)
    assert expected["input_ids"].tolist() == [[1, 2, 3, 0], [4, 5, 6, 7]]
    bounds = torch.tensor([0, 3, 4, 6, 8], dtype=torch.int32)
    arguments = {
        "use_cache": False,
        "seq_idx": torch.tensor([[0, 0, 0, 1], [0, 0, 1, 1]], dtype=torch.int32),
        **{f"cu_seq_lens_{side}": bounds for side in "qk"},
        **{f"max_length_{side}": 3 for side in "qk"},
    }
    assert_same(dict(list(expected.items())[3:]), arguments)
    for [batch] in (
        DataLoader(rows, 2, num_workers=1),
        DataLoader(rows.map(lambda row: {**row}), 2),
        DataLoader(rows, 2, collate_fn=seqloader.PadCollate()),
        DataLoader(cached, 2),
        DataLoader(seqloader.pack(list(rows.map(dict))), 2),
        rows.batch(2),
        seqloader.DevicePrefetch(DataLoader(rows, 2), "cpu"),
        torch.utils.data.DataLoader(rows, 2, num_workers=1),
        torch.utils.data.DataLoader(cached, 2),
    ):
        assert_same(dict(seqloader.to_device(batch, "cpu", torch.half)), expected)


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks"])
@pytest.mark.parametrize(
    ("own", "labels"),
    [({}, [-100, -100, 7, 8]), ({"labels": [1, 2, 3, -100]}, [-100, -100, 3, -100])],
)
def test_a_prompt_is_not_trained_on(mask, own, labels):
    document = {"input_ids": np.array([5, 6, 7, 8], np.uint16), mask: [0, 0, 1, 1], **own}
    assert pack_sequences([document], 4)[0]["labels"].tolist() == labels
    assert PaddingFreeCollate()([document])["labels"].tolist() == [labels]
    with pytest.raises(ValueError, match=f"'{mask}' of document 0.*Use pack_sequences"):
        seqloader.windows([document], 4)[0]


def test_it_leaves_the_documents_as_they_were():
    documents = [np.arange(1, 5)]
    assert pack_sequences(documents, 4)[0]["labels"].tolist() == [-100, 2, 3, 4]
    assert documents[0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("documents", "options", "message"),
    [
        ([[1], [1] * 9], {}, r"1 document.* first is document 1.*overflow="),
        ([[1]], {"overflow": "wrap"}, "overflow must be one of"),
        ([[1]], {"pad_value": None}, "pad_value must be an integer"),
        (["some text"], {}, "Document 0 is a str.*Tokenise"),
        (np.arange(5), {}, "not a sequence of tokens"),
        ([{"text": "a"}], {}, r"\['text'\], and no 'input_ids'"),
        ([[0.5]], {}, "Make them integers"),
        ([torch.ones(1, 3, dtype=int)], {}, "return_tensors"),
        ([{"input_ids": [1, 2], "labels": 1}], {}, "'labels' of document 0 have shape"),
        ([{"input_ids": [1, 2], "mask": [1]}], {}, "'mask' of document 0 have shape"),
        ([{"input_ids": [1, 0], "attention_mask": [1, 0]}], {}, "without padding"),
        ([{"input_ids": [1, 2], "position_ids": [0, 0]}], {}, "cannot be packed again"),
        ([{"input_ids": [1], "mask": [1]}, [2]], {}, r"Only one of .* has \['mask'\]"),
        ([[1, 2]], {"lengths": [1]}, "Document 0 has 2 tokens, but"),
        ([[1], [1, 2]], {"lengths": [1, 0]}, "Document 1 has 2 tokens, but"),
        ([[1]], {"lengths": [1, 1]}, "2 lengths for 1 documents"),
        ([[1]], {"lengths": [-1]}, "-1 for document 0"),
        ([[1]], {"lengths": [0.5]}, "not of integers"),
        (seqloader.mix([DOCUMENTS, DOCUMENTS], [1, 2]), {}, "Cannot pack after mix"),
    ],
)
def test_bad_input_is_refused(documents, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(pack_sequences(documents, 8, **options))


def test_a_batch_is_one_read_of_its_documents():
    dataset = Counting(DOCUMENTS)
    rows = pack_sequences(dataset, 16, lengths=list(map(len, DOCUMENTS)))
    assert dataset.reads == []
    for source in (rows, rows.shuffle().map(dict), Subset(rows, range(len(rows)))):
        dataset.reads.clear()
        assert all_pieces(rows_of(loader := DataLoader(source, 4))) == DOCUMENTS
        assert len(dataset.reads) == len(loader)


def records(documents):
    return [{"input_ids": each, "labels": each[::-1], "text": "a"} for each in documents]


@pytest.mark.parametrize(
    "documents", [DOCUMENTS, list(map(np.array, DOCUMENTS)), records(DOCUMENTS), [[1, 2]] * 60]
)
def test_a_cache_gives_its_lengths_through_composites(tmp_path, documents):
    def chosen(source):
        joined = ConcatDataset([Subset(source, [-1, 3]), Pipeline(source)[10:].concat(source)])
        return Pipeline(joined).gather(range(0, 100, 2)).split([0.8, 0.2])[0]

    rows = pack_sequences(chosen(seqloader.cache(documents, tmp_path, progress=False)), 16)
    assert "stored lengths" not in rows.explain()
    assert_same(list(rows), list(pack_sequences(list(chosen(documents)), 16)))
    assert_same(list(pickle.loads(pickle.dumps(rows.epoch(2)))), list(rows.epoch(2)))


def test_other_holders_of_documents():
    expected = list(pack_sequences(records(DOCUMENTS), 16))
    stack = StackDataset(input_ids=DOCUMENTS, labels=[each[::-1] for each in DOCUMENTS])
    for documents in (stack, seqloader.pack(records(DOCUMENTS)), Counting(records(DOCUMENTS))):
        assert_same(list(pack_sequences(documents, 16)), expected)


def test_an_arrow_dataset_gives_its_lengths_and_tokens_without_python_rows(monkeypatch):
    datasets = pytest.importorskip("datasets")
    halves = [datasets.Dataset.from_list(records(each)) for each in (DOCUMENTS[:9], DOCUMENTS[9:])]
    dataset = datasets.concatenate_datasets(halves).shuffle(seed=0).select(range(5, 50))
    expected = list(pack_sequences(list(dataset), 16))
    shorter = dataset.with_transform(lambda batch: {"input_ids": [[1] for _ in batch["labels"]]})
    assert len(pack_sequences(shorter, 16)) == 3
    assert with_views(shorter) is shorter
    monkeypatch.setattr(datasets.Dataset, "_getitem", None)
    for each in (dataset, dataset.with_format("torch")):
        assert_same(list(pack_sequences(each, 16)), expected)


def test_explain_gives_the_share_of_padding():
    rows = pack_sequences(Computed(lambda n: [1] * (3, 12)[n], 2), 10, overflow="truncate")
    for report in (rows.batch(2).explain(), DataLoader(rows, 2).explain()):
        assert "2 documents in 2 rows, 35.00% padding, 2 tokens truncated" in report
        assert "every document was read for its length" in report


@pytest.mark.parametrize("shuffled", [False, True])
def test_companions_follow_the_seed_and_the_epoch(shuffled):
    source = Pipeline(DOCUMENTS).shuffle().split([0.9, 0.1])[0] if shuffled else DOCUMENTS
    rows = pack_sequences(source, 16)
    packings = [rows, rows.epoch(1), rows.epoch(2), pack_sequences(source, 16, seed=1)]
    assert len({str(sorted(contents(each))) for each in packings}) == 4
    assert all(all_pieces(each) == sorted(source) for each in packings)
    assert contents(rows.epoch(1).epoch(0)) == contents(rows)
    assert contents(Pipeline(source).epoch(2).pack_sequences(16)) == contents(rows.epoch(2))
    assert "pack_sequences(16, seed=0)" in rows.batch(2).profile(2)


def test_a_seed_always_gives_the_same_rows():
    rows = pack_sequences([[1], [2], [3], [4], [5], [6]], 2, seed=3).epoch(1)
    assert [row["input_ids"].tolist() for row in rows] == [[2, 1], [4, 5], [6, 3]]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_loader_moves_the_packing_on(options):
    rows = pack_sequences(DOCUMENTS, 16)
    loader = DataLoader(rows, 4, **options)
    for epoch in range(3):
        assert contents(rows_of(loader)) == contents(rows.epoch(epoch))


def test_prefetch_and_shards_move_it_on():
    rows = pack_sequences(DOCUMENTS, 16)
    assert contents(rows.shard(2, 1).epoch(1)) == contents(rows.epoch(1))[1::2]
    with rows.batch(4).prefetch(1) as batches:
        assert contents(rows_of(batches.epoch(1))) == contents(rows.epoch(1))
        assert contents(rows_of(batches[:2].epoch(1))) == contents(rows)[:8]


@pytest.mark.parametrize(
    "part",
    [
        lambda rows: DataLoader(rows[:8], 4),
        lambda rows: DataLoader(rows.map(dict).gather(range(8)).shuffle(), 4),
        lambda rows: DataLoader(seqtools.gather(rows, range(8)), 4),
        lambda rows: DataLoader(Subset(rows, range(8)), 4),
        lambda rows: DataLoader(rows, 4, sampler=SubsetRandomSampler(range(8))),
    ],
)
def test_a_part_of_the_rows_keeps_its_documents(part):
    rows = Pipeline(DOCUMENTS).shuffle().pack_sequences(16)
    loader = part(rows)
    assert [all_pieces(rows_of(loader)) for _ in range(3)] == [all_pieces(list(rows)[:8])] * 3


def test_the_rows_cannot_be_split():
    with pytest.raises(ValueError, match=r"Cannot split after pack_sequences.*the packing"):
        pack_sequences(DOCUMENTS, 16).shuffle().split([0.5, 0.5])


def stopped_in_the_second_epoch(make):
    list(loader := make())
    next(batches := iter(loader))
    return json.loads(json.dumps(loader.state_dict())), list(batches)


def test_it_resumes_exactly_and_only_with_the_same_rows():
    def make(documents=DOCUMENTS, num_workers=0, **options):
        rows = pack_sequences(documents, 16, **options)
        return DataLoader(rows, 4, shuffle=True, seed=1, num_workers=num_workers)

    state, rest = stopped_in_the_second_epoch(make)
    (loader := make(num_workers=1)).load_state_dict(state)
    assert_same(list(loader), rest)
    for other in (make(seed=1), make(DOCUMENTS[::-1]), make(overflow="split")):
        with pytest.raises(ValueError, match="way of making rows was 'pack_sequences"):
            other.load_state_dict(state)


def test_it_resumes_on_another_number_of_ranks():
    def make(ranks, rank, seed=0):
        rows = pack_sequences(documents_of([4] * 64), 16, seed=seed)
        return DataLoader(rows, 2, sampler=torch.utils.data.DistributedSampler(rows, ranks, rank))

    def make_seeded(*arguments):
        (loader := make(*arguments)).set_epoch(1)
        return loader

    loaders = [make_seeded(2, rank) for rank in range(2)]
    iterators = list(map(iter, loaders))
    batches, state = list(map(next, iterators)), loaders[0].state_dict()
    for rank in range(3):
        (loader := make(3, rank)).load_state_dict(state)
        batches += loader
    assert all_pieces(rows_of(batches)) == documents_of([4] * 64)
    with pytest.raises(ValueError, match="way of making rows"):
        make(3, 0, seed=1).load_state_dict(state)


def test_a_cache_of_the_rows_tells_packings_apart(tmp_path):
    for options in ({}, {"seed": 1}, {"seed": 1, "pad_value": 9}):
        rows = pack_sequences(DOCUMENTS, 16, **options)
        with pytest.warns(UserWarning, match="random"):
            assert_same(
                list(rows.cache(tmp_path, progress=False)), [type(r)(as_arrays(r)) for r in rows]
            )


def test_the_padding_free_collate_joins_documents():
    samples = [{"input_ids": [5, 6, 7], "labels": [5, -100, 7], "attention_mask": [1] * 3}, [], [8]]
    expected = {
        "input_ids": torch.tensor([[5, 6, 7, 8]]),
        "labels": torch.tensor([[-100, -100, 7, -100]]),
        "position_ids": torch.tensor([[0, 1, 2, 0]]),
        "use_cache": False,
        "seq_idx": torch.tensor([[0, 0, 0, 1]], dtype=torch.int32),
        **{f"cu_seq_lens_{side}": torch.tensor([0, 3, 4], dtype=torch.int32) for side in "qk"},
        **{f"max_length_{side}": 3 for side in "qk"},
    }
    assert_same(PaddingFreeCollate()(samples), expected)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_the_padding_free_collate_drops_only_padding(num_workers):
    documents = some_documents(20)
    rows = pack_sequences(documents, 7, pad_value=1)
    found = []
    for batch in DataLoader(rows, 3, collate_fn=PaddingFreeCollate(), num_workers=num_workers):
        found += batch["input_ids"][0].split(batch["cu_seq_lens_q"].diff().tolist())
    assert sorted(each.tolist() for each in found) == documents


@pytest.mark.parametrize(
    ("samples", "message"),
    [([[]], "no tokens"), ([{"input_ids": [1, 2], "position_ids": [2, 3]}], "count up from 0")],
)
def test_the_padding_free_collate_refuses_bad_input(samples, message):
    with pytest.raises(ValueError, match=message):
        PaddingFreeCollate()(samples)
