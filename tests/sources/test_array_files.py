import copy
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.lib import format as npy

from seqloader import ArrayDataset, ChunkSampler, DataLoader, PadCollate, open_array
from tests.support import Computed, TorchLoader, assert_same

VALUES = np.arange(30, dtype=np.float32).reshape(10, 3)
RECORDS = np.array(
    [(n, [n, -n], (n % 2,), f"n{n}") for n in range(10)],
    [("id", ">i4"), ("größe", "f8", 2), ("inner", [("odd", "?")]), ("名", "U3")],
)


def save(path, array, version=None):
    with open(path, "wb") as file:
        npy.write_array(file, array, version)
    return path


@pytest.mark.parametrize(
    ("array", "version"),
    [
        (VALUES, (1, 0)),
        (VALUES, (2, 0)),
        (VALUES, (3, 0)),
        (np.asfortranarray(VALUES), None),
        (VALUES.astype(">f4"), None),
        (np.arange(10, dtype=">i2"), None),
        (VALUES[:0], None),
    ],
    ids=["1.0", "2.0", "3.0", "Fortran", "big-endian", "one dimension", "no rows"],
)
def test_files_load_as_their_arrays_would(tmp_path, make_loader, array, version):
    path = save(tmp_path / "café data.npy", array, version)
    contents, mapped = path.read_bytes(), open_array(path)
    expected = list(TorchLoader(array.astype(array.dtype.newbyteorder("="), order="C"), 4))
    assert_same(list(make_loader(mapped, 4)), expected)
    assert_same(list(DataLoader(Computed(mapped.__getitem__, len(mapped)), 4)), expected)
    assert_same([x for [x] in TorchLoader(ArrayDataset(mapped), 4)], expected)
    for batch in DataLoader(mapped, 4):
        batch.zero_()
    assert path.read_bytes() == contents


def test_records_load_as_a_dict_of_fields(tmp_path):
    mapped = open_array(save(tmp_path / "records.npy", RECORDS, (3, 0)))
    expected = {
        "id": torch.tensor([8, 9], dtype=torch.int32),
        "größe": torch.tensor([[8, -8], [9, -9]], dtype=torch.float64),
        "inner": {"odd": torch.tensor([False, True])},
        "名": [np.str_("n8"), np.str_("n9")],
    }
    assert_same(list(DataLoader(mapped, 4))[-1], expected)
    assert_same(list(DataLoader(Computed(mapped.__getitem__, 10), 4))[-1], expected)
    assert_same(list(DataLoader(ArrayDataset(mapped), 4))[-1], [expected])
    assert_same(list(TorchLoader(ArrayDataset(mapped), 4))[-1], [expected])
    assert_same(list(DataLoader(mapped, 4, collate_fn=PadCollate()))[-1], expected)


def test_a_raw_file_is_known_by_its_contents(tmp_path):
    VALUES.tofile(path := tmp_path / "raw.npy")
    assert open_array(path, dtype="f4", shape=(-1, 3)).tolist() == VALUES.tolist()
    assert open_array(str(path), dtype=np.float32, shape=30).shape == (30,)
    assert open_array(path, dtype=np.float32).shape == (30,)
    path.write_bytes(b"PK\x03\x04")
    assert open_array(path, dtype="u1").tolist() == [80, 75, 3, 4]
    path.write_bytes(b"")
    assert open_array(path, dtype="f4", shape=(-1, 3)).shape == (0, 3)
    assert open_array(save(path, VALUES), dtype="f4", shape=(-1, 3)).tolist() == VALUES.tolist()


def cut_to(size):
    return lambda path: os.truncate(save(path, VALUES), size)


def save_archive(path):
    with open(path, "wb") as file:
        np.savez(file, x=VALUES)


@pytest.mark.parametrize(
    ("write", "options", "message"),
    [
        (cut_to(200), {}, "200 bytes.* take 248. It is truncated: copy"),
        (cut_to(40), {}, "header that is truncated.*Copy or save"),
        (cut_to(7), {}, "header that is truncated"),
        (cut_to(300), {}, "300 bytes.*several arrays"),
        (cut_to(0), {}, "is empty"),
        (cut_to(248), {"dtype": "f8"}, "a .npy file of dtype float32.*Leave out"),
        (VALUES.tofile, {}, "no .npy header.*dtype= and shape="),
        (VALUES.tofile, {"dtype": "f4", "shape": (9, 3)}, r"120 bytes, but shape \(9, 3\)"),
        (VALUES.tofile, {"dtype": "f4", "shape": (-1, 4)}, "not a whole number of rows"),
        (VALUES.tofile, {"dtype": "f4", "shape": (10, -1)}, "only the first may be -1"),
        (VALUES.tofile, {"dtype": object}, "fixed size"),
        (lambda path: np.save(path, np.array([{}])), {}, "object array.*pack"),
        (save_archive, {}, r"\.npz.*np\.save"),
        (save_archive, {"dtype": "u1"}, r"\.npz"),
    ],
)
def test_a_bad_file_gets_its_cause_and_cure(tmp_path, write, options, message):
    write(tmp_path / "bad.npy")
    with pytest.raises(ValueError, match=message):
        open_array(tmp_path / "bad.npy", **options)


def test_it_is_read_only_and_travels_by_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    array = np.asfortranarray(np.arange(100_000).reshape(-1, 4))
    mapped = open_array(save("large.npy", array))
    with pytest.raises(ValueError, match="read-only"):
        mapped[0] = 1
    monkeypatch.chdir("/")
    for key in (..., np.s_[100:], np.s_[::-2, 1]):
        twice = pickle.dumps(pickle.loads(pickle.dumps(mapped[key])))
        assert len(twice) < 1000
        assert np.array_equal(pickle.loads(twice), array[key])
    assert len(pickle.dumps(ArrayDataset(mapped, mapped[:, 0]))) < 2000
    assert np.shares_memory(copy.deepcopy(mapped), mapped)
    assert_same(pickle.loads(pickle.dumps(mapped[:3] + 1)), array[:3] + 1)


def test_a_pickle_never_reads_another_file_as_its_own(tmp_path):
    mapped = open_array(path := save(tmp_path / "x.npy", VALUES))
    pickled = pickle.dumps(mapped)
    save(tmp_path / "y.npy", VALUES.astype(np.int32)).replace(path)
    with pytest.raises(ValueError, match="has changed"):
        pickle.loads(pickled)
    assert_same(pickle.loads(pickle.dumps(mapped)), VALUES)


def advice_on(path):
    entry = Path("/proc/self/smaps").read_text().split(f"{path}\n")[1]
    return set(re.search("VmFlags:(.*)", entry)[1].split()) & {"rr", "sr"}


def test_the_kernel_is_told_how_a_huge_file_is_read(tmp_path):
    (path := tmp_path / "sparse.bin").touch()
    os.truncate(path, 1 << 40)
    dataset = ArrayDataset(open_array(path, dtype="u1", shape=(-1, 1 << 16))[:: 1 << 8])
    near = ChunkSampler(dataset, 16)
    for collate_fn in (None, list):
        for options, flags in [
            ({}, {"sr"}),
            ({"shuffle": True}, {"rr"}),
            ({"sampler": near}, set()),
        ]:
            torch.manual_seed(0)
            next(iter(DataLoader(dataset, 8, collate_fn=collate_fn, **options)))
            assert advice_on(path) == flags


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.save(tmp_path / "a.npy", [1, 2])
    assert open_array("~/a.npy").tolist() == [1, 2]
