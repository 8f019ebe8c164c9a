"""A cache over shards maps only the files that are new or have changed."""

import gc
import json
import logging
import os
import pickle
import signal
from collections import Counter
from functools import partial
from multiprocessing import get_context

import numpy as np
import pytest
import torch

import seqloader
from seqloader import Pipeline, open_cache
from tests.support import assert_same

ROWS, BATCH = 24, 8


class Corpus:
    """A folder of shards, and the caches that are made of it."""

    def __init__(self, root):
        self.root, self.folder, self.directory = root, root / "corpus", root / "cache"
        self.folder.mkdir()

    def write(self, name, word="word", rows=ROWS):
        lines = (json.dumps({"text": f"{name} {word} {n}"}) + "\n" for n in range(rows))
        (path := self.folder / f"{name}.jsonl").write_text("".join(lines))
        return path

    def shards(self):
        return seqloader.open_shards(self.folder, cache_dir=self.root / "blocks")

    def build(self, function=None, name="cache", **options):
        calls.files.clear()
        options = {"batch_size": BATCH, "progress": False} | options
        function = Recorded(function or tokenise)
        return seqloader.map_to_cache(function, self.shards(), self.root / name, **options)

    def grow(self, function=None, **options):
        """The files that are mapped again, once the result is seen to be that of a fresh build."""
        grown, mapped = self.build(function, **options), dict(Counter(calls.files))
        fresh = self.build(function, f"fresh-{len(list(self.root.iterdir()))}", **options)
        assert_same(list(grown), list(fresh))
        assert grown._manifest["schema"] == fresh._manifest["schema"]
        assert grown._manifest["files"] == fresh._manifest["files"]  # with their checksums
        assert grown._manifest["replaced"] == fresh._manifest["replaced"]
        return mapped

    def builds(self):
        return len(list(self.directory.glob("seqloader-*")))


calls = logging.getLogger(__name__)  # whose attributes no fingerprint looks at
calls.files, calls.action = [], None


class Recorded:
    """A function that notes the file of each call that is no mere trial."""

    def __init__(self, function):
        self.function = function

    def __call__(self, rows):
        if len(rows) > 4:
            calls.files.append(rows[0].get("text", "?")[0])
        if calls.action:
            calls.action(rows)
        return self.function(rows)


def tokenise(rows):
    return {"input_ids": [list(row["text"].encode()) for row in rows]}


def joined(rows):
    ids = list("".join(row["text"] for row in rows).encode())
    return [ids[n : n + 7] for n in range(0, len(ids) - 6, 7)]


def varied(rows):
    for row in rows:
        name, _, number = row["text"].split()
        n = int(number) + ord(name)
        grid, fixed = np.full((n % 3, 2), n), torch.full((2, 2), n, dtype=torch.bfloat16)
        odd = [None, name, 1.5, {"a": [name] * (n % 2)}, np.array(n), (n, b"x")][n % 6]
        if int(number) // BATCH != 1:
            yield {"grid": grid, "fixed": fixed, "odd": odd, "pair": [name] * 2, "none": np.ones(0)}


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "action", None)
    corpus = Corpus(tmp_path)
    for name in "bd":
        corpus.write(name)
    return corpus


@pytest.mark.parametrize("function", [tokenise, joined, varied])
def test_only_new_and_changed_files_are_mapped(corpus, function):
    corpus.build(function)
    corpus.write("a", rows=13)
    corpus.write("c")
    corpus.write("e", rows=0)
    assert corpus.grow(function) == {"a": 2, "c": 3}
    corpus.write("b", "other")
    (corpus.folder / "a.jsonl").unlink()
    assert corpus.grow(function) == {"b": 3}
    (corpus.folder / "c.jsonl").unlink()
    assert corpus.grow(function) == {}
    assert corpus.builds() == 1


def test_places_and_lengths_follow_the_files(corpus):
    corpus.build()
    corpus.write("a", rows=5)
    grown = corpus.build(num_workers=2)
    assert grown.place_of(5 + ROWS + 9) == f"{corpus.folder / 'd.jsonl'}, line 10"
    assert grown.lengths("input_ids").tolist() == [len(row["text"]) for row in corpus.shards()]


@pytest.mark.parametrize("change", [{"function": joined}, {"dtype": np.int64}, {"key": "v2"}])
def test_any_other_change_redoes_all(corpus, change):
    corpus.build()
    corpus.write("a")
    assert corpus.grow(**change) == {"a": 3, "b": 3, "d": 3}


def test_it_grows_under_a_key_unless_the_samples_differ(corpus):
    corpus.build(key="v1")
    corpus.write("a")
    assert corpus.grow(key="v1") == {"a": 3}
    corpus.write("c")
    assert set(corpus.grow(joined, key="v1")) == set("abcd")


def with_total(shards, rows):
    return [len(shards) > 3 * ROWS or row["text"] for row in rows]


def test_a_function_that_holds_the_corpus_redoes_all(corpus):
    for name in "ae":
        corpus.write(name, rows=BATCH)
        shards = corpus.shards()
        function = Recorded(partial(with_total, shards))
        calls.files.clear()
        seqloader.map_to_cache(function, shards, corpus.directory, progress=False)
    assert calls.files == list("abde")


def test_a_file_replaced_at_its_size_and_time_is_redone_and_a_chmod_is_not(corpus):
    corpus.build()
    corpus.write("a")
    corpus.build()
    before = (corpus.folder / "b.jsonl").stat()
    os.utime(corpus.write("b", "WORD"), ns=(before.st_atime_ns, before.st_mtime_ns))
    for name in "ad":
        (corpus.folder / f"{name}.jsonl").chmod(0o600)
    assert corpus.grow() == {"b": 3}


def test_damage_is_not_copied(corpus, monkeypatch):
    monkeypatch.setattr("seqloader.caching.cached._ALWAYS_CHECKED_BYTES", 0)
    corpus.build()
    [path] = corpus.directory.glob("*/*input_ids.values.npy")
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    corpus.write("a")
    assert set(corpus.grow()) == set("abd")


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("was_built", [False, True])
@pytest.mark.parametrize("added", [{}, {"a": 3}])
def test_a_killed_build_loses_nothing_even_if_a_file_is_added(corpus, was_built, added):
    def die(rows):
        if len(rows) == BATCH and rows[0]["text"] == f"c word {2 * BATCH}":
            os.kill(os.getpid(), signal.SIGKILL)

    if was_built:
        corpus.build()
    corpus.write("c")
    calls.action = die
    (process := get_context("fork").Process(target=corpus.build)).start()
    process.join()
    calls.action = None
    assert process.exitcode == -signal.SIGKILL
    if was_built:
        assert len(open_cache(corpus.directory)) == 2 * ROWS
    for name in added:
        corpus.write(name)
    assert corpus.grow() == {"c": 1, **added, **({} if was_built else {"d": 3})}
    assert corpus.builds() == 1


@pytest.mark.posix
def test_the_old_cache_lasts_while_it_is_open(corpus):
    old = corpus.build()
    samples, pickled = list(old), pickle.dumps(old)
    for name in "ac":
        corpus.write(name)
        assert len(corpus.build()) > len(old)
    assert corpus.builds() == 2
    assert_same(list(pickle.loads(pickled)), samples)  # as a worker that starts now gets it
    del old
    gc.collect()
    corpus.build()
    assert corpus.builds() == 1


def test_tables_grow_unless_a_new_file_changes_a_type(corpus):
    pytest.importorskip("pyarrow")
    for path in list(corpus.folder.iterdir()):
        path.unlink()
    for name, number, expected in [("b", 1, "b"), ("a", 2, "a"), ("c", 0.5, "abc")]:
        (corpus.folder / f"{name}.csv").write_text("text,n\n" + f"{name},{number}\n" * BATCH)
        assert set(corpus.grow(list)) == set(expected)


def test_a_map_over_shards_grows_and_one_by_position_does_not(corpus):
    def build(stage):
        seen = []
        calls.action = lambda rows: seen.append(rows[0]["text"][0])
        function = Recorded(tokenise)
        pipeline = stage(Pipeline(corpus.shards())).map(lambda row: function([row]))
        cached = pipeline.cache(corpus.directory, progress=False)
        count = Counter(seen)
        assert_same(list(cached), list(pipeline))
        return {name for name in count if count[name] >= 100}

    for name in "bd":
        corpus.write(name, rows=100)
    assert build(Pipeline) == {"b", "d"}
    corpus.write("a", rows=100)
    assert build(Pipeline) == {"a"}
    build(lambda shards: shards[::-1])
    corpus.write("c", rows=100)
    assert build(lambda shards: shards[::-1]) == set("abcd")


def spoil(path, line, text):
    lines = path.read_text().splitlines()
    lines[line - 1] = text
    path.write_text("\n".join(lines))


@pytest.mark.parametrize("num_workers", [0, 2])
def test_bad_inputs_are_left_out_and_one_more_raises(corpus, caplog, num_workers):
    spoil(b := corpus.folder / "b.jsonl", 1, '{"text": "cut')
    spoil(d := corpus.folder / "d.jsonl", 11, '{"other": "d"}')
    with pytest.raises(ValueError, match=r"line 1 is not JSON.*map_to_cache\(\) leaves it out"):
        corpus.build()
    with pytest.raises(KeyError) as raised:
        corpus.build(max_errors=1, num_workers=num_workers)
    assert "more than max_errors=1" in str(raised.getrepr(style="short"))
    assert f"{d}, line 11" in str(raised.getrepr(style="short"))
    cached = corpus.build(max_errors=2, num_workers=num_workers)
    assert [bad.index for bad in cached.errors] == [0, ROWS + 10]
    for bad, place in zip(cached.errors, [f"{b}, line 1 ", f"{d}, line 11"], strict=True):
        assert place in str(bad.error)
        assert place in caplog.text
    assert len(cached) == 2 * ROWS - 2
    for index, sample in enumerate(cached):
        name, _, number = bytes(sample["input_ids"].tolist()).decode().split()
        assert cached.place_of(index).endswith(f"{name}.jsonl, line {int(number) + 1}")
    with pytest.raises(ValueError, match=r"max_errors"):
        corpus.build(max_errors=1)


def test_bad_inputs_stay_listed_as_it_grows_until_they_are_corrected(corpus):
    spoil(corpus.folder / "d.jsonl", 2, "{")
    corpus.build(max_errors=1)
    corpus.write("a")
    assert corpus.grow(max_errors=1) == {"a": 3}
    assert [bad.index for bad in open_cache(corpus.directory).errors] == [2 * ROWS + 1]
    corpus.write("d")
    assert corpus.grow() == {"d": 3}


def test_an_input_that_failed_in_passing_is_tried_again(corpus):
    def fail(rows):
        if any(row["text"] == "d word 12" for row in rows):
            raise TimeoutError

    calls.action = fail
    assert len(corpus.build(max_errors=1)) == 2 * ROWS - 1
    calls.action = None
    assert corpus.grow() == {"d": 1}


def inverses(numbers):
    if not (kept := [number for number in numbers if number != 1]):
        raise IndexError("as a tokenizer that is given no texts")
    yield [12 // number for number in kept]


@pytest.mark.parametrize("make", [list, iter])
def test_the_good_inputs_of_a_batch_are_mapped_together(directory, make):
    options = {"batch_size": 6, "key": 1, "progress": False, "max_errors": 3}
    for _ in range(2):
        cached = seqloader.map_to_cache(inverses, make([2, 0, 3, 1, 0, 4, 0]), directory, **options)
        assert [sample.tolist() for sample in cached] == [[6, 4, 3]]
        assert [bad.index for bad in cached.errors] == [1, 4, 6]


@pytest.mark.parametrize(
    ("function", "error"),
    [(tuple, TypeError), (lambda rows: [1 // (len(rows) - 6)], ZeroDivisionError)],
)
def test_what_is_no_fault_of_one_input_raises(directory, function, error):
    with pytest.raises(error):
        seqloader.map_to_cache(function, range(6), directory, progress=False, max_errors=9)


def test_a_file_that_cannot_be_read_is_not_so_many_bad_inputs(corpus):
    shards = corpus.shards()
    (corpus.folder / "d.jsonl").unlink()
    with pytest.raises(FileNotFoundError):
        seqloader.map_to_cache(tokenise, shards, corpus.directory, max_errors=99)


def test_a_cache_whose_batches_span_files_is_rebuilt_with_those(tmp_path):
    def sizes(rows):
        return [len(rows)]

    def build(inputs):
        return list(seqloader.map_to_cache(sizes, inputs, corpus.directory, batch_size=10))

    corpus = Corpus(tmp_path)
    corpus.write("a"), corpus.write("b")
    assert build(corpus.shards()[:]) == [10, 10, 10, 10, 8]  # as the last release cut them
    assert build(corpus.shards()) == [10, 10, 10, 10, 8]
    corpus.write("c")
    assert build(corpus.shards()) == [10, 10, 4] * 3
