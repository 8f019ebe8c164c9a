"""`windows`, against slices of the whole series."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import seqloader
from seqloader import DataLoader, Pipeline, windows
from tests.support import AFRESH, Computed, assert_same
from tests.text.documents import Counting, documents_of, some_documents


def sliced(series, length, stride):
    return [series[start : start + length] for start in range(0, len(series) - length + 1, stride)]


def assert_windows(found, expected):
    """The same by item, by column and by one read of samples."""
    assert_same(list(found), expected)
    batches = [seqloader.default_collate(expected[n : n + 3]) for n in range(0, len(expected), 3)]
    assert_same(list(DataLoader(found, 3)), batches)
    assert_same(list(DataLoader(found, 3, vectorize=False)), batches)


TOKENS = np.arange(23)
SERIES = np.random.default_rng(0).random((23, 2), np.float32)
HALVES = torch.from_numpy(SERIES).bfloat16()


@pytest.mark.parametrize(
    ("source", "whole"),
    [
        (TOKENS, TOKENS),
        (TOKENS.astype(np.uint16), TOKENS),
        (TOKENS.astype(">i4")[::-2], TOKENS[::-2]),
        (torch.arange(23, dtype=torch.int16), torch.arange(23)),
        (TOKENS.tolist(), TOKENS),
        (range(23), TOKENS),
        ([1, 2.5, 3, 4], np.array([1, 2.5, 3, 4])),
        (TOKENS[:0], TOKENS[:0]),
        ([], TOKENS[:0]),
        (SERIES, SERIES),
        (np.asfortranarray(SERIES), SERIES),
        (HALVES, HALVES),
        (Pipeline(HALVES[:9]).concat(HALVES[9:]), HALVES),
        (Pipeline(SERIES)[3:20], SERIES[3:20]),
        (Pipeline(SERIES)[::2], SERIES[::2]),
        (Pipeline(SERIES).map(np.negative), -SERIES),
        (Subset(TOKENS, [4, 2, 9, 1, 1]), TOKENS[[4, 2, 9, 1, 1]]),
        (Pipeline(ConcatDataset([TOKENS[:7].astype("u1"), TOKENS[7:]]))[2:-1], TOKENS[2:-1]),
        ([SERIES[:7], SERIES[7:]], SERIES),
    ],
)
def test_the_windows_of_a_series(source, whole):
    for length, stride in [(1, 1), (4, None), (4, 1), (3, 5), (23, 2), (24, 1)]:
        assert_windows(windows(source, length, stride), sliced(whole, length, stride or length))


@pytest.mark.parametrize("separator", [None, 0])
def test_the_windows_of_documents(separator):
    random = np.random.default_rng(0)
    for _ in range(60):
        documents = documents_of(random.integers(0, 9, random.integers(1, 9)))
        ending = [] if separator is None else [separator]
        whole = np.array([token for each in documents for token in each + ending], np.int64)
        length, stride = random.integers(1, 12, 2).tolist()
        found = windows(documents, length, stride, separator=separator)
        assert_windows(found, sliced(whole, length, stride))


def test_documents_in_a_cache_are_read_by_column(tmp_path):
    documents = some_documents()
    records = [{"input_ids": np.array(each, np.uint16), "text": "a"} for each in documents]
    found = Pipeline(records).cache(tmp_path, progress=False).windows(8, separator=0)
    assert_windows(found, list(windows(documents, 8, separator=0)))
    assert "one copy per column" in DataLoader(found, 2).explain()


def test_a_batch_is_one_read_of_its_documents():
    dataset = Counting(documents := some_documents())
    loader = DataLoader(windows(dataset, 8, lengths=list(map(len, documents))), 4, shuffle=True)
    dataset.reads.clear()
    assert len(list(loader)) == len(dataset.reads)


def test_shuffled_documents_are_joined_afresh_in_each_epoch():
    shuffled = Pipeline(some_documents()).shuffle()
    loader = DataLoader(shuffled.windows(8), 100, num_workers=1, persistent_workers=True)
    for epoch in range(2):
        whole = np.concatenate(list(shuffled.epoch(epoch)))
        assert next(iter(loader)).tolist() == np.array(sliced(whole, 8, 8)).tolist()


def test_a_mapped_file_is_never_copied(tmp_path):
    np.save(path := tmp_path / "tokens.npy", tokens := np.arange(2_000_000).astype(np.uint16))
    mapped = seqloader.open_array(path)
    tracemalloc.start()
    try:
        for source in (path, str(path), np.asarray(mapped), Pipeline(mapped)[:-1], [mapped] * 2):
            found = pickle.loads(pickle.dumps(windows(source, 16, 1)))
            assert next(iter(DataLoader(found, 2)))[1].tolist() == tokens[1:17].tolist()
        assert tracemalloc.get_traced_memory()[1] < tokens.nbytes / 2
    finally:
        tracemalloc.stop()


def file_under(dataset):
    return dataset._wrapped.sequence.filename


def check_is_mapped(_):
    assert file_under(seqloader.get_worker_info().dataset)


@pytest.mark.programs
def test_a_worker_started_afresh_maps_the_file_too(tmp_path):
    TOKENS.astype(np.uint16).tofile(tmp_path / "tokens")
    found = windows(np.memmap(tmp_path / "tokens", np.uint16, "r"), 4, 2)
    options = {"multiprocessing_context": AFRESH, "worker_init_fn": check_is_mapped}
    expected = list(DataLoader(found, 3))
    assert_same(list(DataLoader(found, 3, num_workers=1, **options)), expected)


def test_a_tensor_may_move_to_shared_memory():
    found = windows(tokens := torch.arange(100_000), 4)
    assert found[1].tolist() == [4, 5, 6, 7]
    tokens.share_memory_().add_(1)
    assert found[1].tolist() == [5, 6, 7, 8]


def test_another_librarys_array_is_a_series(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "series.h5", "w") as file:
        stored = file.create_dataset("series", data=SERIES)
        assert_windows(windows(stored, 4, 3), sliced(SERIES, 4, 3))
        assert_windows(Pipeline(stored)[:9].windows(4), sliced(SERIES[:9], 4, 4))


def test_a_window_is_a_copy():
    windows(tokens := np.arange(8), 4)[0][:] = 9
    assert tokens.tolist() == list(range(8))


def test_a_state_needs_the_same_windows():
    loader = DataLoader(windows(TOKENS, 5), 1)
    next(batches := iter(loader))
    state = loader.state_dict()
    (again := DataLoader(windows(TOKENS, 5), 1)).load_state_dict(state)
    assert_same(list(again), list(batches))
    with pytest.raises(ValueError, match=r"windows\(5, stride=5\)"):
        DataLoader(windows(TOKENS, 5, 6), 1).load_state_dict(state)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (TOKENS, {"stride": 0}, "stride must be at least 1"),
        (SERIES, {"separator": 0}, "this is one series"),
        ([[1, 2]], {"separator": 0.5}, "one token's id"),
        ([[1, 2]], {"separator": [1]}, "one token's id"),
        ([[1, 2], [0.5, 1]], {}, "Document 1: values of dtype float64"),
        ([SERIES, SERIES[:, :1]], {}, r"Document 1: .* shape \(1,\)"),
        (Computed([1, 2.5].__getitem__, 2), {}, "Steps 0 to 1: values of dtype float64"),
        ([[1, 2, 3]], {"lengths": [2]}, "Document 0 has 3 tokens"),
        (np.array([2**63, 1], np.uint64), {}, "does not fit int64"),
        (["some text"], {}, "Tokenise"),
        ("some text", {}, "tokenised first"),
        (np.array(["a", "b"]), {}, "needs numbers"),
        (torch.ones(4, requires_grad=True), {}, "without gradients"),
        (Pipeline([[1], [2]]).shuffle()[:1], {}, "Cannot cut windows after"),
    ],
)
def test_bad_input_is_refused(source, options, message):
    with pytest.raises((OSError, OverflowError, TypeError, ValueError), match=message):
        list(DataLoader(windows(source, 2, **options), 2))


def test_a_tokenizers_single_row_is_refused():
    with pytest.raises(ValueError, match=r"shape \(1, 50\).*tokens\[0\]"):
        seqloader.windows(np.zeros((1, 50), int), 8)
