import copy
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.lib import format as npy
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from seqloader import ArrayDataset, ChunkSampler, DataLoader, PadCollate, open_array
from seqloader.reading.mapped_files import is_mapped, mirrored_map, reduce_to_file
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
        (save_archive, {"dtype": "u1"}, r"\.npz.*Leave out"),
        (
            lambda path: (save_archive(path), os.truncate(path, 300)),
            {},
            "archive that is truncated",
        ),
        (lambda path: torch.save([], path), {}, "archive with no arrays"),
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


@pytest.mark.posix  # Windows lets no mapped file be replaced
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


@pytest.mark.linux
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
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    np.save(tmp_path / "a.npy", [1, 2])
    assert open_array("~/a.npy").tolist() == [1, 2]


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_an_archive_gives_its_arrays_by_name(tmp_path, make_loader, write):
    arrays = {"odd": np.arange(10, dtype="u1"), "x": VALUES, "größe": np.asfortranarray(VALUES)}
    write(path := tmp_path / "data.npz", **arrays, empty=VALUES[:0], settings=np.array([{}]))
    archive = pickle.loads(pickle.dumps(open_array(path)))
    assert list(archive) == [*arrays, "empty", "settings"]
    assert archive["empty"].shape == (0, 3)
    dataset = pickle.loads(pickle.dumps(ArrayDataset(**{name: archive[name] for name in arrays})))
    assert_same(list(make_loader(dataset, 4)), list(TorchLoader(ArrayDataset(**arrays), 4)))
    assert is_mapped(pickle.loads(pickle.dumps(archive["x"]))) == (write is np.savez)
    assert not archive["x"].flags.writeable
    with pytest.raises(ValueError, match=r"settings\.npy in .* is an object array"):
        archive["settings"]
    with pytest.raises(KeyError, match=r"no array 'y'.*'odd', 'x'"):
        archive["y"]


def test_a_member_far_into_an_archive_notices_a_new_file(tmp_path):
    np.savez(path := tmp_path / "data.npz", first=np.zeros(1 << 19), x=VALUES)
    pickled = pickle.dumps(open_array(path)["x"])
    assert pickle.loads(pickled).tolist() == VALUES.tolist()
    np.savez(path, first=np.zeros(1 << 19), x=VALUES + 1)
    with pytest.raises(ValueError, match="has changed"):
        pickle.loads(pickled)


def test_a_damaged_compressed_member_is_refused(tmp_path):
    np.savez_compressed(path := tmp_path / "data.npz", x=np.random.default_rng(0).random(9000))
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)
    with pytest.raises(ValueError, match="damaged"):
        open_array(path)["x"]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: sliding_window_view(x, 129)[::128],
        lambda x: sliding_window_view(x[5:], 129, subok=True)[::-3, ::2],
        lambda x: sliding_window_view(sliding_window_view(x, 4), 2, 0),
        lambda x: as_strided(x[1:], (900, 3), (4, 6)),
        lambda x: np.broadcast_to(x, (2, len(x))),
        lambda x: np.frombuffer(x, np.uint8),
        lambda x: np.asarray(x).reshape(-1, 4).T,
    ],
)
def test_any_view_travels_by_path(tmp_path, view):
    tokens = np.arange(10_000, dtype=np.int16)
    path, expected = save(tmp_path / "tokens.npy", tokens), view(tokens)
    pickled = pickle.dumps(pickle.loads(pickle.dumps(ArrayDataset(view(open_array(path))))))
    assert len(pickled) < 1000
    assert_same(pickle.loads(pickled)[:][0], expected)
    rebuild, arguments = reduce_to_file(view(np.load(path, mmap_mode="r")))  # as under spawn
    assert np.array_equal(rebuild(*arguments), expected)


def test_a_cache_hashes_windows_by_content_as_the_first_release_did(tmp_path):
    mapped = open_array(save(tmp_path / "x.npy", VALUES))
    assert mirrored_map(mapped[::2]) is mapped
    assert mirrored_map(sliding_window_view(mapped, 2, 0)) is None


@pytest.mark.parametrize(
    "array",
    [
        np.array([1, 2, "NaT", 4], "M8[D]"),
        np.arange(8).astype(">m8[s]").reshape(4, 2),
        np.arange(4).astype("m8[ns]"),
        np.array([["a", "bcd"], ["é", ""]] * 2),
        np.array([[b"a", b"bc"]] * 4),
    ],
    ids=["dates", "rows of durations", "durations", "rows of text", "rows of bytes"],
)
@pytest.mark.parametrize("vectorize", [True, False])
def test_what_no_tensor_holds_is_batched_in_numpy(tmp_path, make_loader, array, vectorize):
    records = np.zeros(4, [("value", array.dtype, array.shape[1:]), ("price", "f4")])
    records["value"] = array
    plain, records = (
        open_array(save(tmp_path / f"{n}", a)) for n, a in enumerate([array, records])
    )
    [batch] = make_loader(ArrayDataset(plain, records), 4, vectorize=vectorize)
    expected = array.astype(array.dtype.newbyteorder("="))
    assert_same(batch, [expected, {"value": expected, "price": torch.zeros(4)}])
