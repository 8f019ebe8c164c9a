"""`place_of`: a cache says where each of its samples came from."""

import gzip
import io
import json
import tarfile
from functools import partial
from pathlib import Path

import pytest
from torch.utils.data import ConcatDataset, Subset

import seqloader
from seqloader import Pipeline, open_cache


@pytest.fixture
def mapped(directory):
    return partial(seqloader.map_to_cache, directory=directory, progress=False, batch_size=3)


@pytest.fixture
def shards(tmp_path):
    return partial(seqloader.open_shards, cache_dir=tmp_path / "blocks")


def places(cached):
    return [cached.place_of(index) for index in range(len(cached))]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("text", ["1\n2\n3\n4\n", "1\n2", "\n2\n3", "1\n\n \r\n4\r\n5\n6\n\n"])
def test_lines_are_those_that_an_editor_shows(tmp_path, mapped, shards, directory, name, text):
    path = tmp_path / name
    path.write_bytes((gzip.compress if name.endswith("gz") else bytes)(text.encode()))
    cached = mapped(list, shards(path))
    path.unlink()
    assert places(open_cache(directory)) == [f"{path}, line {number}" for number in cached]


def test_rows_and_keys(tmp_path, mapped, shards):
    pytest.importorskip("pyarrow")
    (table := tmp_path / "a.csv").write_text("n\n5\n6\n")
    assert places(mapped(list, shards(table))) == [f"{table}, row 0", f"{table}, row 1"]
    with tarfile.open(path := tmp_path / "a.tar", "w") as archive:
        for key in "xy":
            archive.addfile(tarfile.TarInfo(f"{key}.txt"), io.BytesIO())
    assert places(mapped(list, shards(path))) == [f"{path}, __key__ '{key}'" for key in "xy"]


def test_through_maps_joins_and_subsets(tmp_path, mapped, shards, cache):
    for name in "ab":
        path = tmp_path / f"{name}.jsonl"
        path.write_text("".join(json.dumps(f"{path}, line {n}") + "\n" for n in (1, 2, 3)))
    both = ConcatDataset([shards(tmp_path / "b.jsonl"), shards(tmp_path / "a.jsonl")])
    inputs = Pipeline(Subset(both, [4, 0, -1, 2, 3])).map(str)
    for make in (partial(mapped, list), cache):
        assert places(cached := make(inputs)) == list(cached)


def repeated(counts):
    return [count for count in counts for _ in range(count)]


def test_a_call_that_is_not_one_to_one_gives_its_range(mapped):
    expected = ["input 0", "input 1", "input 2", "inputs 3 to 5", "inputs 3 to 5"]
    assert places(mapped(repeated, [1, 1, 1, 1, 0, 1])) == expected
    # The first call's three samples are not one from each input.
    assert places(mapped(repeated, [0, 2, 1, 2])) == ["inputs 0 to 2"] * 3 + ["input 3"] * 2


def test_what_has_no_record_has_no_place(cache):
    assert open_cache(Path(__file__).parent / "version_2").place_of(0) is None
    assert cache([1]).place_of(-1) is None
    with pytest.raises(IndexError):
        cache([1]).place_of(1)


def test_version_3_opens_whole():
    cached = open_cache(Path(__file__).parent / "version_3", verify=True)
    assert list(cached) == [1, 4, 5, 6]
    assert [bad.index for bad in cached.errors] == [1]
    expected = ["a.jsonl, line 1", "a.jsonl, line 4", *["b.jsonl, lines 1 to 3"] * 2]
    assert places(cached) == [f"memory://corpus/{place}" for place in expected]
