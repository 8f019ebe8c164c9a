import json
import os
import pickle
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqloader
from seqloader import Pipeline, open_cache
from tests.storage.samples import (
    Doubling,
    arrays_of,
    exactly,
    lists_of,
    plain_leaves,
    registered,
    registered_leaves,
    varied,
)
from tests.support import Computed, TorchLoader, assert_same, pid
from tests.versions import needs_torch

FIXTURE = Path(__file__).parent / "version_1"


def check_round_trip(items, chunk_size):
    with tempfile.TemporaryDirectory() as directory:
        seqloader.cache(items, directory, chunk_size=chunk_size, progress=False)
        assert exactly(list(open_cache(directory))) == exactly(items)


@settings(max_examples=60)
@given(lists_of(plain_leaves | registered_leaves), st.integers(1, 8))
def test_it_holds_the_samples(items, chunk_size):
    check_round_trip(items, chunk_size)


@settings(max_examples=20)
@given(st.data(), st.integers(1, 4))
def test_it_holds_dtypes_that_numpy_lacks(data, chunk_size):
    added = pytest.importorskip("ml_dtypes")
    dtypes = [added.bfloat16, added.float8_e4m3fn, added.float8_e5m2, added.int4, "V2", "u2"]
    items = data.draw(st.lists(arrays_of(dtypes), min_size=1, max_size=5))
    check_round_trip(items, chunk_size)
    assert exactly(list(seqloader.pack(items))) == exactly(items)


def test_a_namedtuples_constructor_does_not_run_twice():
    check_round_trip([Doubling(1, 2)], 1)


def test_a_dataset_may_refill_one_record(cache):
    record = np.zeros(1, "i4,i4")
    cached = cache(Computed(lambda n: record.fill(n) or record[0], 4), chunk_size=4)
    assert [each["f1"] for each in cached] == [0, 1, 2, 3]


def test_workers_build_it_under_a_progress_bar(directory, capsys):
    dataset = Computed(lambda n: (varied(n), pid(n)), 23)
    cached = seqloader.cache(dataset, directory, num_workers=2, chunk_size=4)
    assert_same([sample for sample, _ in cached], [varied(n) for n in range(23)])
    assert len({worker for _, worker in cached} - {os.getpid()}) == 2
    assert "23/23" in capsys.readouterr().err


def test_workers_do_not_inherit_what_the_first_reads_open(cache):
    class Lazy(Computed):
        opener = None

        def __getitem__(self, index):
            self.opener = self.opener or os.getpid()
            return self.opener == os.getpid()

    class Outer(Computed):
        def __getitem__(self, index):
            return self.function[index]

    assert all(cache(Pipeline(Outer(Lazy(None, 4), 4)).map(bool), num_workers=1))


def test_a_dataset_may_refill_one_buffer(cache):
    sample = {"array": np.zeros(1), "tensor": torch.zeros(1), "list": [0]}

    def refill(index):
        for field in sample.values():
            field[0] = index
        return sample

    cached = cache(Computed(refill, 20), chunk_size=8)
    assert [[field[0] for field in each.values()] for each in cached] == [
        [n] * 3 for n in range(20)
    ]


def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    seqloader.cache([1], "~/cache", progress=False)
    assert list(open_cache(tmp_path / "cache")) == list(open_cache("~/cache")) == [1]


def test_it_takes_the_fast_path_and_travels_by_path(cache, make_loader):
    items = [{"x": torch.full((500,), n), "y": (n, f"n{n}")} for n in range(10)]
    pickled = pickle.dumps(cache(items))
    assert len(pickled) < 500
    loader = make_loader(pickle.loads(pickled), 4)
    assert "one copy per column" in loader.explain()
    assert_same(list(loader), list(TorchLoader(items, 4)))
    cache(items[1:])
    assert len(pickle.loads(pickled)) == 10  # as the loader has it open
    pickled = pickle.dumps(cache(items[2:]))
    cache(items[3:])
    with pytest.raises(ValueError, match="has been rebuilt"):
        pickle.loads(pickled)


def test_a_pipeline_goes_on_from_its_cache(directory):
    squares = Pipeline(range(5)).map(np.square).cache(directory, progress=False)
    assert_same(list(squares.batch(5)), [torch.arange(5) ** 2])
    assert squares[1:3][1] == 4


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1}, "builtins.set. Register its class with seqloader.to_storable"),
        (Counter(), "or return dict"),
        (np.ma.masked_array([1]), "MaskedArray"),
        (np.zeros(1, "i2,f4")[["f1", "f0"]], "a .npy file cannot hold"),
        (2**64, "beyond 64 bits"),
        (np.array([{}]), "dtype object"),
        (torch.ones(1, requires_grad=True), "detach"),
        (torch.eye(2).to_sparse(), "sparse"),
    ],
)
def test_what_cannot_be_stored_is_named(cache, directory, value, message):
    dataset = [{"a": (0, value if n == 17 else 1)} for n in range(30)]
    with pytest.raises(TypeError, match=rf'field \["a"\]\[1\]: .*{message}.*index 17'):
        cache(dataset)
    with pytest.raises(FileNotFoundError, match="no complete cache"):
        open_cache(directory)


def test_endlessly_varied_structure_is_refused(cache):
    with pytest.raises(TypeError, match=r"field \[0\]: .*more than 64 kinds"):
        cache([({n: n},) for n in range(100)], chunk_size=10)


def test_to_dask_gives_the_fields_of_fixed_shape(cache):
    fields = cache([{**varied(n), "point": [n, 2]} for n in range(5)]).to_dask()
    assert list(fields) == ["image", 7, "point"]
    assert fields["image"].sum(axis=(1, 2)).compute().tolist() == [0, 6, 12, 18, 24]
    assert fields["point"].compute()[-1].tolist() == [4, 2]
    numbers, nothing = fields[7].right
    assert (numbers.compute().tolist(), nothing) == ([0, 1, 2, 3, 4], None)


def test_to_dask_names_its_extra(cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "dask.array", None)
    with pytest.raises(ImportError, match=r"seqloader\[dask\]"):
        cache([1]).to_dask()


def test_a_failed_bulk_read_names_no_single_sample(cache):
    class Store(list):
        pass

    seqloader.take.register(Store, lambda _, indices: [1 / (index - 2) for index in indices])
    with pytest.raises(ZeroDivisionError, match="dataset indices 0, 1, 2, 3"):
        cache(Store(range(100)), chunk_size=4)


def test_version_1_opens_whole():
    assert_same(list(open_cache(FIXTURE, verify=True)), [varied(n) for n in range(5)])


@pytest.mark.posix  # it holds a PosixPath
@needs_torch("2.8")  # its boxes have a `clamping_mode`
def test_version_2_opens_whole():
    cached = open_cache(FIXTURE.with_name("version_2"), verify=True)
    assert exactly(list(cached)) == exactly([registered(n) for n in (0, 2, 2)])
    assert (cached.targets, cached.classes) == ([5, 7, 7], ["cat", "dog"])
    assert [(bad.index, str(bad.error)) for bad in cached.errors] == [(1, "OSError: cut short")]


def test_no_changed_bit_of_the_manifest_goes_unnoticed(cache, directory):
    items = [{"x1": n, "label": -n} for n in range(9)]
    cache(items)
    manifest = directory / "manifest.json"
    text = manifest.read_bytes()
    for place in range(len(text)):
        manifest.write_bytes(text[:place] + bytes([text[place] ^ 1]) + text[place + 1 :])
        with pytest.raises(ValueError, match=r"damaged|not the manifest|newer"):
            open_cache(directory)
    manifest.write_bytes(text.replace(b'"x1"', b'"x0"').replace(b'"version": 3', b'"version": 1'))
    with pytest.raises(ValueError, match=r"manifest\.json does not match its checksum"):
        open_cache(directory)
    assert list(cache(items)) == items


def test_a_version_1_cache_of_other_samples_is_rebuilt(copied, cache, caplog):
    items, key = (
        [varied(n) for n in range(5)],
        json.loads((copied / "manifest.json").read_text())["identity"]["key"],
    )
    with pytest.raises(AttributeError, match="does not record them"):
        _ = cache(items, key=key).targets
    assert not caplog.text
    edit(copied, '"image",', '"imagf",')
    assert_same(list(cache(items, key=key)), items)
    assert "other samples than it was given" in caplog.text


def test_the_files_are_plain_npy(cache, directory):
    cache([{"image": np.full(3, n)} for n in range(4)], chunk_size=3)
    manifest = json.loads((directory / "manifest.json").read_text())
    [file] = (directory / manifest["folder"]).iterdir()
    assert file.name == manifest["schema"]["fields"][0]["values"]
    assert np.load(file, allow_pickle=False)[:, 0].tolist() == [0, 1, 2, 3]


@pytest.fixture
def copied(directory):
    return shutil.copytree(FIXTURE, directory)


def edit(directory, old, new):
    manifest = directory / "manifest.json"
    assert old in manifest.read_text()
    manifest.write_text(manifest.read_text().replace(old, new))


def test_a_class_that_is_not_imported_gets_a_substitute(copied):
    edit(copied, "tests.storage.samples:", "antigravity:")
    sample = open_cache(copied)[1]
    assert "antigravity" not in sys.modules
    assert (sample[7].left, sample["boxes"][0].corners) == (True, [0, 1])


def overwrite(position):
    def damage(directory):
        with open(next(directory.glob("*/*-image.values.npy")), "r+b") as file:
            file.seek(position, os.SEEK_END if position < 0 else os.SEEK_SET)
            file.write(b"7")

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: next(d.glob("*/*-name.offsets.npy")).unlink(), "name.offsets.npy is missing"),
        (lambda d: os.truncate(next(d.glob("*/*-image.*")), 9), "has 9 bytes rather than"),
        (overwrite(-1), "does not match its checksum"),
        (overwrite(30), "changed header"),
        (lambda d: os.truncate(d / "manifest.json", 50), "not valid JSON"),
        (lambda d: edit(d, '"length": 5', '"length": 6'), "hold 5 samples"),
        (lambda d: edit(d, '"form": "text"', '"form": "pickle"'), "'pickle' cannot be read"),
        (lambda d: edit(d, '"schema"', '"other"'), "does not describe it"),
    ],
)
def test_damage_is_reported_and_then_repaired(copied, cache, damage, message):
    damage(copied)
    with pytest.raises(ValueError, match=f"is damaged: .*{message}.*rebuild"):
        open_cache(copied)
    items = [varied(n) for n in range(5)]
    assert_same(list(cache(items, key="varied")), items)


def test_a_newer_version_is_refused_and_left_alone(copied, cache):
    edit(copied, '"version": 1', '"version": 99')
    for attempt in (lambda: open_cache(copied), lambda: cache([1])):
        with pytest.raises(ValueError, match=r"version 99.*Upgrade seqloader"):
            attempt()
    assert len(list(copied.rglob("*"))) == len(list(FIXTURE.rglob("*")))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dataset": iter([])}, TypeError, r"cache\(\) needs a sequence"),
        ({"num_workers": -1}, ValueError, "num_workers"),
        ({"chunk_size": 0}, ValueError, "chunk_size"),
        ({"key": object()}, TypeError, "key must be"),
        ({"client": "tcp://scheduler"}, TypeError, "client must be"),
    ],
)
def test_bad_arguments_are_named(cache, options, error, message):
    with pytest.raises(error, match=message):
        cache(**{"dataset": [1], **options})
