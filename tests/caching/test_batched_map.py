"""`map_to_cache`: what it stores, when it is a hit, and how it carries on."""

import json
import os
import signal
from collections import UserDict
from functools import partial
from multiprocessing import get_context

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import seqloader
from seqloader import Pipeline, open_cache
from tests.support import assert_same

TEXTS = [" ".join(map(str, range(n, n + n % 4))) for n in range(100)]


def tokenize(texts):
    """No sample for an empty text, and two for a long one."""
    ids = [list(map(int, text.split())) for text in texts]
    ids = [each[start : start + 2] for each in ids for start in range(0, len(each), 2)]
    return UserDict(input_ids=ids, attention_mask=[[1] * len(each) for each in ids])


EXPECTED = tokenize(TEXTS)["input_ids"]


def ids_in(cached):
    return [sample["input_ids"].tolist() for sample in cached]


class Stream(IterableDataset):
    def __init__(self, texts):
        self.texts = texts

    def __iter__(self):
        return iter(self.texts)


class Shards:
    """It can be read only in bulk."""

    def __len__(self):
        return len(TEXTS)

    def __getitem__(self, index):
        raise AssertionError

    def __getitems__(self, indices):
        return [TEXTS[index] for index in indices]


class Counted:
    """`tokenize`, which counts its inputs, and is in trouble at text 57."""

    def __init__(self, trouble=None):
        self.count, self.trouble = 0, trouble

    def __call__(self, texts):
        self.count += len(texts)
        if self.trouble and TEXTS[57] in texts:
            self.trouble()
        return tokenize(texts)


@pytest.fixture
def build(directory):
    return partial(seqloader.map_to_cache, directory=directory, batch_size=10, progress=False)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("inputs", [TEXTS, Shards(), Stream(TEXTS)], ids=type)
def test_an_input_gives_any_number_of_samples(build, directory, inputs, workers, caplog):
    cached = build(tokenize, inputs, num_workers=workers)
    assert ids_in(cached) == ids_in(open_cache(directory)) == EXPECTED
    assert cached.lengths("input_ids").tolist() == list(map(len, EXPECTED))
    assert [each.dtype for each in cached[0].values()] == [np.int32, np.int8]
    assert ids_in(build(tokenize, inputs)) == EXPECTED
    assert not caplog.text


def test_a_hit_reads_almost_nothing(build):
    for inputs, key in [(lambda: TEXTS * 20, 1), (lambda: iter(TEXTS * 20), 2)]:
        build(tokenize, inputs(), key=key, batch_size=100)
        cached = build(function := Counted(), given := inputs(), key=key, batch_size=100)
        assert len(cached) == 20 * len(EXPECTED)
        assert function.count <= 24
    assert len(list(given)) == 1900


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda batch: [], []),
        (lambda batch: {"n": [n for n in batch if n == 11]}, [{"n": 11}]),
        (lambda batch: (str(n) for n in batch if n % 6 == 0), ["0", "6"]),
        (lambda batch: torch.tensor([batch[:1]]), [torch.tensor([0]), torch.tensor([10])]),
        (lambda batch: [[batch[0]], []], [np.array(x, "i4") for x in ([0], [], [10], [])]),
        (lambda batch: [(batch[:1], 1.5)], [(np.array([n], "i4"), 1.5) for n in (0, 10)]),
        (lambda batch: {"x": [[0.5]], "y": [["a"]]}, [{"x": [0.5], "y": ["a"]}] * 2),
        (lambda batch: {"labels": [[-100]]}, [{"labels": np.array([-100])}] * 2),
    ],
)
def test_what_a_function_may_return(build, function, expected):
    assert_same(list(build(function, range(12))), expected)


def test_dtypes_are_chosen_and_never_overflow(build):
    assert build(tokenize, TEXTS, dtype=torch.uint16)[0]["input_ids"].dtype == np.uint16
    sample = build(tokenize, TEXTS, dtype={"attention_mask": "i8"})[0]
    assert [each.dtype for each in sample.values()] == [np.int32, np.int64]
    with pytest.raises(OverflowError, match="'ids' holds -1, which does not fit uint16"):
        build(lambda batch: {"ids": [[-1]]}, TEXTS, dtype=np.uint16)
    assert build(lambda batch: [[2**63]], TEXTS, dtype="u8")[0].tolist() == [2**63]


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (lambda batch: None, TEXTS, "returned a NoneType"),
        (lambda batch: (batch, batch), TEXTS, "returned a tuple"),
        (lambda batch: {"a": "text"}, TEXTS, "a str as the column 'a'"),
        (lambda batch: {"a": [1], "b": []}, TEXTS, "'a' has 1, 'b' has 0"),
        (lambda batch: batch["text"], TEXTS, "A batch is a list"),
        (lambda batch: [next(iter(()))], TEXTS, "StopIteration"),
        (lambda batch: [object() for n in batch if n == 35], range(99), "inputs 30 to 39"),
        (list, "corpus.txt", "not a str"),
        (list, {"train": TEXTS}, "one split"),
        (list, (text for text in TEXTS), "inputs is a generator.*Pass a key"),
        (list, Stream(iter(TEXTS)), "inputs.texts is a list_iterator.*Pass a key"),
        (list, Stream([]), "gave no inputs"),
    ],
)
def test_mistakes_are_named(build, function, inputs, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        build(function, inputs)


def test_a_function_may_edit_its_inputs_or_need_a_whole_batch(build, caplog):
    def joined(rows):
        assert len(rows) == 10
        return ["".join(row.pop("text") for row in rows)]

    rows = [{"text": str(n % 10)} for n in range(20)]
    for _ in range(2):
        assert list(build(joined, rows)) == ["0123456789"] * 2
    assert not caplog.text
    assert list(build(joined, iter(rows), key=1)) == ["0123456789"] * 2


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({}, {"inputs": [*TEXTS[:50], "7", *TEXTS[51:]]}, "the fingerprint has changed"),
        ({}, {"function": lambda texts: tokenize(texts)}, "the fingerprint has changed"),
        ({"key": 1}, {"batch_size": 7}, "batch_size has changed from 10 to 7"),
        ({"key": 1}, {"dtype": np.int64}, "dtype has changed"),
        ({"key": 1}, {"function": lambda texts: texts}, "now comes out differently"),
    ],
)
def test_a_change_rebuilds_it(build, first, second, reason, caplog):
    arguments = {"function": tokenize, "inputs": TEXTS, **first}
    build(**arguments)
    build(**arguments | second)
    assert reason in caplog.text


def test_it_is_not_taken_for_a_plain_cache(build, cache, caplog):
    build(list, range(5), key=1)
    assert list(cache(range(5), key=1)) == list(range(5))
    assert "not built by cache()" in caplog.text


def test_a_used_iterator_never_replaces_the_cache(build, directory):
    build(tokenize, iter(TEXTS), key=1)
    build(tokenize, texts := iter(TEXTS), key=1)
    with pytest.raises(ValueError, match="make a new one"):
        build(tokenize, texts, key=1, batch_size=5)
    assert ids_in(open_cache(directory)) == EXPECTED


@pytest.mark.posix
@pytest.mark.parametrize("make", [list, iter])
def test_a_killed_build_is_resumed(build, make, caplog):
    dying = Counted(lambda: os.kill(os.getpid(), signal.SIGKILL))
    child = get_context("fork").Process(target=lambda: build(dying, make(TEXTS[:77]), key=1))
    child.start()
    child.join()
    cached = build(function := Counted(), make(TEXTS[:77]), key=1)
    assert ids_in(cached) == tokenize(TEXTS[:77])["input_ids"]
    assert "Resuming" in caplog.text
    assert function.count <= 27 + 24


@pytest.mark.parametrize("changed", [[*TEXTS[:20], *TEXTS[21:]], TEXTS[:30]])
def test_a_stream_that_has_changed_is_not_resumed(build, changed):
    with pytest.raises(ZeroDivisionError, match="mapping inputs 50 to 59"):
        build(Counted(lambda: 1 / 0), iter(TEXTS), key=1)
    with pytest.raises(ValueError, match="first 50 inputs are no longer"):
        build(tokenize, iter(changed), key=1)
    assert ids_in(build(tokenize, iter(changed), key=1)) == tokenize(changed)["input_ids"]


def test_a_hugging_face_stream_is_known_by_its_files(build, tmp_path, caplog, monkeypatch):
    def run():
        options = {"data_files": str(file), "cache_dir": str(downloads), "split": "train"}
        stream = datasets.load_dataset("json", streaming=True, **options)
        return ids_in(build(lambda rows: tokenize([row["text"] for row in rows]), stream))

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    file, downloads = tmp_path / "texts.jsonl", tmp_path / "downloads"
    file.write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    downloads.mkdir()
    assert run() == EXPECTED
    (downloads / "another dataset").touch()
    assert run() == EXPECTED
    assert "Rebuilding" not in caplog.text
    file.write_text(json.dumps({"text": "5"}))
    assert run() == [[5]]


def test_a_function_that_remembers_earlier_batches_is_refused(build):
    def unseen(batch):
        new = [n for n in batch if n not in seen]
        seen.update(new)
        return new

    seen = set()
    with pytest.raises(ValueError, match="keeps nothing between calls"):
        build(unseen, range(30))


def test_a_pipeline_goes_on_from_it_and_a_frozen_shuffle_is_warned_of(directory):
    with pytest.warns(UserWarning, match="samples are random"):
        cached = Pipeline(TEXTS).shuffle().map_to_cache(tokenize, directory, progress=False)
    assert sorted(cached.map(lambda sample: sample["input_ids"].tolist())) == sorted(EXPECTED)
