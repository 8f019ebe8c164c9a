import functools
import importlib
import json
import mmap
import os
import random
import re
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import dask.array
import h5py
import numpy as np
import pytest
import seqtools
import torch
from torchvision import transforms

from seqloader import ArrayDataset, Pipeline, map_to_cache, open_array, pack
from seqloader.base import file_stamps
from seqloader.caching.fingerprint import files
from seqloader.caching.fingerprint.digests import fingerprint
from tests.support import Computed, assert_same, random_states, replace_keeping_time, run_script

SCRIPT = """
    import dataclasses, functools, logging, pathlib, re, sys
    import numpy as np, seqtools, torch, seqloader

    logging.basicConfig(stream=sys.stdout)
    ROOT, SCALE = pathlib.Path(sys.argv[1]), 2

    @dataclasses.dataclass
    class Sample:
        value: object

    @functools.lru_cache
    def scaled(n):
        return n * SCALE

    class Data(torch.utils.data.Dataset):
        words = {"a", "b", "c", "d", re.compile("e").pattern}

        def __init__(self):
            self.rows, self.random = seqloader.open_array(ROOT / "x.npy"), np.random.default_rng()
            self.model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
            self.model.weight.fill_(3)

        def __len__(self):
            return 50

        @torch.no_grad()
        def __getitem__(self, n):
            return self.model(torch.ones(1)) + scaled(n) + (n in {"x", "y", "z"})

    chain = seqloader.Pipeline(seqtools.smap(abs, Data())).split([40, 10])[0]
    cached = chain.map(lambda x: Sample(x)).cache(ROOT / "cache", progress=False)
    assert type(cached[0]) is Sample
    print(*ROOT.glob("cache/seqloader-*"))
"""


def test_a_new_process_finds_it_even_if_lines_have_moved(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(3))
    first = run_script(tmp_path, SCRIPT, tmp_path)
    assert run_script(tmp_path, "\n    # A comment\n" + SCRIPT, tmp_path) == first


def one_differs(value):
    """No spot check reads the sample that differs."""
    return np.where(np.arange(50) == 3, value, 0)


def code(value):
    return eval(f"lambda n: {value} * (n == 3)")


def with_global(value):
    return eval("lambda n: sum(K * (m == 3) for m in [n])", {"K": value})


def with_class_attribute(value):
    class Data(Computed):
        size = value

        def __getitem__(self, n):
            return self.size * (n == 3)

    return Data(None, 50)


def with_cached_method(value):
    return type(
        "Data", (Computed,), {"__getitem__": functools.cache(lambda _, n: value * (n == 3))}
    )(None, 50)


@pytest.mark.parametrize(
    ("make", "part"),
    [
        (one_differs, "dataset"),
        (lambda v: one_differs(v).tolist(), "dataset"),
        (lambda v: ArrayDataset(torch.tensor(one_differs(v)).bfloat16()), "dataset"),
        (lambda v: ArrayDataset(dask.array.from_array(one_differs(v))), "a Dask array"),
        (lambda v: pack(map(str, one_differs(v))), "dataset"),
        (lambda v: Pipeline(range(50)).map(code(v)), "the code of <lambda>"),
        (lambda v: seqtools.starmap(code(v), [(n,) for n in range(50)]), "the code of <lambda>"),
        (lambda v: Computed(with_global(v), 50), "variable K"),
        (lambda v: Computed(lambda n: v * (n == 3), 50), "variable v"),
        (lambda v: Computed(lambda n, k=v: k * (n == 3), 50), "a default of"),
        (lambda v: Computed(transforms.Compose([code(v)]), 50), "the code of"),
        (with_class_attribute, "Data.size"),
        (with_cached_method, "variable value"),
        (lambda v: Pipeline(range(50)).gather(one_differs(v)), "the stage gather"),
    ],
)
def test_a_change_to_data_or_code_is_named(why_rebuilt, make, part):
    assert why_rebuilt(make(1)) == why_rebuilt(make(1)) == ""
    assert part in why_rebuilt(make(2)).partition("because the fingerprint has changed in")[2]


class Rooted:
    def __init__(self, root):
        self.root = root

    def __len__(self):
        return 1

    def __getitem__(self, _):
        return np.load(next(Path(self.root).glob("*/x.npy")))


def test_an_open_archive_has_a_fingerprint(why_rebuilt, tmp_path):
    for value in (1, 2):
        np.savez(tmp_path / "x.npz", x=one_differs(value))
        with np.load(tmp_path / "x.npz") as archive:
            reason = why_rebuilt(Computed(lambda n: archive["x"][n], 50))
    assert "a file that" in reason


def from_hdf5(path):
    return h5py.File(path.with_suffix(".h5"))["x"]


@pytest.mark.parametrize(
    "make",
    [
        lambda path: ArrayDataset(open_array(path)),
        lambda path: ArrayDataset(dask.array.from_array(from_hdf5(path))),
        lambda path: ArrayDataset(from_hdf5(path)),
        lambda path: Pipeline([path]).map(np.load),
        lambda path: Pipeline([f"{path.parent}/{{}}.npy"]).map(lambda s: np.load(s.format("x"))),
        lambda path: Pipeline([f"{path.parent}/x"]).map(lambda stem: np.load(stem + ".npy")),
        lambda path: Rooted("."),
        lambda path: Rooted(Path()),
        lambda path: Pipeline(np.array([str(path)])).map(np.load),
        lambda path: Pipeline(pack([str(path)])).map(np.load),
        lambda path: Computed(lambda n, root=path.parents[1]: np.load(root / "data/x.npy"), 2),
    ],
)
def test_files_count_by_size_and_modification_time(why_rebuilt, tmp_path, monkeypatch, make):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "data/x.npy").parent.mkdir()
    np.save(path, np.arange(4))
    with h5py.File(path.with_suffix(".h5"), "w") as file:
        file["x"] = np.arange(4)
    assert why_rebuilt(make(path)) == why_rebuilt(make(path)) == ""
    for file in path.parent.iterdir():
        os.utime(file, (1, 1))
    assert re.search("in (a file that|the files under)", why_rebuilt(make(path)))


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def define(expression):
        (tmp_path / "library.py").write_text(f"import random\ndef f(n): return {expression}")
        importlib.invalidate_caches()
        monkeypatch.delitem(sys.modules, "library", raising=False)
        module = importlib.import_module("library")
        return Computed(lambda n: module.f(n), 50)

    return define


def test_an_edit_is_caught_under_one_key_if_the_first_samples_show_it(why_rebuilt, library):
    assert why_rebuilt(library("{'y': n}"), key=1) == ""
    reason = why_rebuilt(library("{'y': -n}"), key=1)
    assert 'field ["y"] of sample 9 now comes out differently' in reason


def test_a_key_replaces_the_fingerprint(why_rebuilt, cache):
    assert why_rebuilt(one_differs(1), key="v1") == ""
    assert cache(one_differs(2), key="v1")[3] == 1
    assert "key has changed from 'v1' to 2" in why_rebuilt(one_differs(2), key=2)
    assert "length has changed from 50 to 3" in why_rebuilt([1, 2, 3], key=2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Computed(lambda n: torch.rand(2), 20),
        lambda: Computed(lambda n: (n, np.random.rand() < 0.1), 20),
        lambda: Computed(lambda n, own=random.Random(): own.random() < 0.1, 20),  # noqa: B008
        lambda: Computed(lambda n: (n, os.urandom(8)), 20),
        lambda: Pipeline(range(20)).shuffle(),
        lambda: Pipeline(range(20)).random_map(lambda n, random: random.random()),
    ],
)
def test_random_samples_are_frozen_with_a_warning(cache, caplog, make):
    before, runs = random_states(), []
    for _ in range(2):
        with pytest.warns(UserWarning, match="freezes"):
            runs.append(list(cache(make(), num_workers=1)))
    assert_same(*runs)
    assert_same(random_states(), before)
    assert not caplog.text


@pytest.mark.filterwarnings("ignore:.*freezes")
def test_an_edit_is_caught_in_random_samples_too(cache, library):
    cache(library("random.random()"), key=1)
    assert min(cache(library("random.random() + 10"), key=1)) >= 10


def test_samples_that_seed_themselves_are_not_random(why_rebuilt):
    assert why_rebuilt(Computed(lambda n: np.random.seed(n) or np.random.rand(), 9)) == ""


@pytest.mark.filterwarnings("ignore:.*freezes")
def test_the_datasets_own_generators_are_left_as_they_were(cache):
    ours, theirs = np.random.default_rng(0), torch.Generator().manual_seed(0)
    cache(Computed(lambda n: ours.random() + torch.rand((), generator=theirs), 9))
    assert ours.random() == np.random.default_rng(0).random()
    assert_same(theirs.get_state(), torch.Generator().manual_seed(0).get_state())


@pytest.mark.parametrize(
    "make",
    [
        lambda labels: Pipeline(labels[1:]).map(int),
        lambda labels: Pipeline(np.memmap(labels.filename, np.int64, "r")).map(int),
        lambda labels: Computed(lambda n, path=labels.filename: np.fromfile(path, "i8")[n], 50),
    ],
)
@pytest.mark.linux
def test_an_edit_through_a_writable_map_is_noticed(why_rebuilt, tmp_path, make):
    labels = np.memmap(path := tmp_path / "labels.bin", np.int64, "w+", shape=(50,))
    labels[:] = 1
    os.utime(path, (1, 1))
    assert why_rebuilt(make(labels)) == why_rebuilt(make(labels)) == ""
    labels[3] = 2
    os.utime(path, (1, 1))  # as the kernel may leave it
    assert f"{path} has been edited through a memory map" in why_rebuilt(make(labels))


@pytest.mark.posix  # Windows sets no time on a mapped file
def test_an_edit_through_a_map_is_noticed_where_holes_cannot_be_found(
    why_rebuilt, tmp_path, monkeypatch
):
    labels = np.memmap(path := tmp_path / "labels.bin", np.int64, "w+", shape=(500_000,))
    dataset = Pipeline(labels[::10_000]).map(int)
    os.utime(path, (1, 1))
    monkeypatch.setattr(os, "SEEK_DATA", 99, raising=False)  # refused, as on some of macOS's disks
    assert why_rebuilt(dataset) == ""
    monkeypatch.delattr(os, "SEEK_DATA")  # as on Windows
    assert why_rebuilt(dataset) == ""
    labels[-1] = 2
    os.utime(path, (1, 1))
    assert "edited through a memory map" in why_rebuilt(dataset)


@pytest.mark.linux
def test_an_edit_is_noticed_after_its_map_is_closed(why_rebuilt, tmp_path):
    with open(path := tmp_path / "sparse.bin", "w+b") as file:
        file.truncate(1 << 34)
        os.utime(path, (1, 1))
        dataset = Computed(lambda n: np.fromfile(path, "u1", 1, offset=n << 28), 50)
        with mmap.mmap(file.fileno(), 0) as writable:
            assert why_rebuilt(dataset) == why_rebuilt(dataset) == ""
            writable[3 << 28] = 1
    os.utime(path, (1, 1))
    assert "edited through a memory map" in why_rebuilt(dataset)


@pytest.mark.parametrize("make", [lambda labels: labels, ArrayDataset])
def test_an_edit_that_hdf5_holds_back_is_noticed(why_rebuilt, tmp_path, make):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        labels = file.create_dataset("x", data=np.zeros(50), chunks=(10,))
        labels[3] = 1
        file.flush()
        os.utime(path, (1, 1))
        assert why_rebuilt(make(labels)) == why_rebuilt(make(labels)) == ""
        labels[3] = 2
        assert "x.h5 has changed" in why_rebuilt(make(labels))


class Tokenizer:
    """Like a fast tokenizer it keeps its last settings, and like a slow one its results."""

    def __init__(self, offset=0, remembers=False):
        self.offset, self.limit, self.memo = offset, None, {} if remembers else None

    def __call__(self, number, limit=99):
        self.limit = limit
        if self.memo is not None:
            self.memo[number] = True
        return min(limit, number + self.offset * (number == 3))


def test_what_use_changes_causes_no_rebuild(why_rebuilt):
    def tokenized(**options):
        return Computed(Tokenizer(**options), 50)

    for remembers in (True, False):
        used = tokenized(remembers=remembers)
        why_rebuilt(used)
        assert why_rebuilt(used) == why_rebuilt(used) == ""
        assert why_rebuilt(tokenized(remembers=remembers)) == ""
    used.function(1, limit=2)
    assert why_rebuilt(used) == ""
    used.function.offset = 1
    assert "changed in dataset.function.offset. If" in why_rebuilt(used)
    assert why_rebuilt(tokenized(offset=1)) == ""


def test_a_dataset_used_after_workers_built_it_causes_no_rebuild(why_rebuilt):
    dataset = Computed(Tokenizer(), 50)
    assert why_rebuilt(dataset, num_workers=1) == why_rebuilt(dataset, num_workers=1) == ""


class Connecting:
    """It swaps its path for a connection."""

    def __init__(self, path):
        self.source = str(path)

    def __call__(self, number):
        if isinstance(self.source, str):
            self.source = sqlite3.connect(self.source)
        return self.source.execute("pragma user_version").fetchone()[0] * (number == 3)


def test_datasets_that_are_alike_only_once_used_are_told_apart(why_rebuilt, tmp_path):
    for version in (1, 2):
        with closing(sqlite3.connect(path := tmp_path / f"{version}.db")) as database:
            database.execute(f"pragma user_version = {version}")
        reason = why_rebuilt(Computed(reader := Connecting(path), 50))
        reader.source.close()
    assert "dataset.function.source" in reason


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name in ("data.mdb", "other"):
        (folder / name).write_text("1")
    return folder


def test_a_file_edited_during_the_build_is_noticed(cache, caplog, data):
    def read(number):
        if number == 30:
            (data / "other").write_text("22")
        return number

    cache(Computed(read, 50))
    cache(Computed(read, 50))
    assert "other has changed" in caplog.text


@pytest.mark.parametrize("name", ["lock.mdb", "data.mdb-lock", "other.lock", "other-shm"])
def test_a_lock_file_causes_no_rebuild(why_rebuilt, data, name):
    def read(number):
        with open(data / name, "a") as lock:
            return lock.write("x")

    assert why_rebuilt(Computed(read, 9)) == why_rebuilt(Computed(read, 9)) == ""


def test_version_1_counted_lock_files_and_is_still_a_hit(why_rebuilt, directory, data):
    (data / "lock.mdb").touch()
    why_rebuilt([data])
    manifest, taken = json.loads((directory / "manifest.json").read_text()), fingerprint([data])
    del manifest["checksum"], manifest["identity"]["after_use"], manifest["identity"]["salt"]
    old = taken.parts | taken.of_files
    assert manifest["identity"]["fingerprint"] != old
    manifest["version"], manifest["identity"]["fingerprint"] = 1, old
    (directory / "manifest.json").write_text(json.dumps(manifest))
    assert why_rebuilt([data]) == ""


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: (data / "other").write_text("22"), "other has changed"),
        (lambda data: (data / "door-lock").touch(), "door-lock is new"),
        (lambda data: (data / "other").unlink(), "other is gone"),
    ],
)
def test_the_file_that_changed_is_named(why_rebuilt, data, change, words):
    why_rebuilt([data])
    change(data)
    assert f": {data / words}. If" in why_rebuilt([data])


def reader_of(path):
    return Computed(lambda n: path.read_text() * (n == 3), 50)


@pytest.mark.posix
@pytest.mark.parametrize("has_digests", [True, False])
def test_a_file_replaced_at_the_same_size_and_time(why_rebuilt, data, monkeypatch, has_digests):
    monkeypatch.setattr(files, "_DIGEST_SECONDS", 1 if has_digests else -99)
    why_rebuilt(reader_of(data / "other"))
    replace_keeping_time(data / "other", b"2")
    assert "other may have been replaced" in why_rebuilt(reader_of(data / "other"))
    assert why_rebuilt(reader_of(data / "other")) == ""


@pytest.mark.posix
def test_the_same_bytes_are_a_hit_and_are_read_once(why_rebuilt, data, monkeypatch):
    why_rebuilt(dataset := reader_of(path := data / "other"))
    for change in (
        lambda: path.chmod(0o600),
        lambda: os.link(path, data / "link"),
        lambda: os.replace(shutil.copy2(path, data / "copy"), path),
    ):
        change()
        assert why_rebuilt(dataset) == ""
    with monkeypatch.context() as patch:
        patch.setattr(file_stamps, "digest_of", None)
        assert why_rebuilt(dataset) == ""
    replace_keeping_time(path, b"2")
    assert "may have been replaced" in why_rebuilt(dataset)


@pytest.mark.posix
def test_a_cache_without_stamps_goes_by_its_own_time(why_rebuilt, data, directory):
    for is_replaced in (False, True):
        why_rebuilt(dataset := reader_of(data / "other"))
        next(directory.glob("*/stamps.zlib")).unlink()
        if is_replaced:
            replace_keeping_time(data / "other", b"2")
        assert bool(why_rebuilt(dataset)) == is_replaced


@pytest.mark.posix
def test_new_inodes_alone_have_only_small_files_read():
    def is_unchanged(size):
        then, now = (file_stamps.FileStamp(size, 1, 2, inode) for inode in (3, 4))
        return file_stamps.are_unchanged([file_stamps.Doubt("gone", then, now, "digest")])

    assert is_unchanged(10) + is_unchanged(10**12) == [False, True]


def test_two_manifests_share_no_digest_of_a_password(cache, tmp_path):
    def digests(name):
        cache(Computed(lambda n, password="hunter2": n, 3), directory=tmp_path / name)
        identity = json.loads((tmp_path / name / "manifest.json").read_text())["identity"]
        return set(identity["fingerprint"].values())

    assert digests("a").isdisjoint(digests("b"))


WORDS = ["output", *(f"word{number}" for number in range(40))]


@pytest.mark.parametrize(
    "held",
    [
        {"a": 0, "b": 1, "output": 2},
        WORDS,
        set(WORDS),
        np.array(WORDS),
        pack(WORDS),
        dict(enumerate(WORDS)),
        [[word, "the"] for word in WORDS],
        [{"instruction": "a", "input": "b", "output": "c"}] * 40,
        lambda row: row["output"],
    ],
)
def test_a_word_is_not_taken_for_a_folder(why_rebuilt, tmp_path, monkeypatch, held):
    monkeypatch.chdir(tmp_path)
    why_rebuilt(dataset := Computed(lambda n, _=held: n, 9))
    (tmp_path / "output").mkdir()
    (tmp_path / "output/checkpoint").touch()
    assert why_rebuilt(dataset) == ""


@pytest.mark.parametrize(
    "held",
    [
        ["data", "train", "en"],
        {"data": 0, "cats": 1},
        dict.fromkeys(WORDS, "data"),
        [("data", word) for word in WORDS],
        [*WORDS, "data/other"],
        [*(Rooted(word) for word in WORDS), Rooted("data")],
        lambda: os.listdir("data"),
    ],
)
def test_a_folder_among_words_still_counts(why_rebuilt, data, monkeypatch, held):
    monkeypatch.chdir(data.parent)
    why_rebuilt(dataset := Computed(lambda n, _=held: n, 9))
    (data / "other").write_text("22")
    assert "other has changed" in why_rebuilt(dataset)


def test_the_manifest_holds_no_credentials(cache, directory, caplog):
    url = "https://me:hunter2@host/a?signature=hunter2"
    by_url = {url: "text"}

    def read(number, _=by_url):
        if number == 3:
            raise OSError(f"Cannot read {url}")

    for key in (None, url, url.replace("2", "3")):
        caplog.clear()
        cache(Computed(read, 9), key=key, max_errors=1)
        assert "hunter" not in (directory / "manifest.json").read_text() + caplog.text
    assert "the key has changed" in caplog.text


@pytest.mark.parametrize("key", [None, "v1"])
def test_samples_that_depend_on_earlier_reads_are_refused(cache, directory, key):
    rows, seen = np.ones((50, 2)), set()

    def distinct(texts):
        return [text for text in texts if not (text in seen or seen.add(text))]

    with pytest.raises(ValueError, match=r"depend on what was read before.* in place"):
        cache(Computed(lambda n: np.multiply(rows[n], 2, out=rows[n]), 50), key=key)
    with pytest.raises(ValueError, match="keeps nothing between calls"):
        map_to_cache(distinct, list(map(str, range(500))), directory, batch_size=50, key=key)


def test_random_samples_beside_a_memo_are_only_random(cache):
    memo = {}
    dataset = Computed(lambda n: (memo.setdefault(n, n), np.random.default_rng().random()), 40)
    with pytest.warns(UserWarning, match="freezes"):
        assert [number for number, _ in cache(dataset)] == list(range(40))
