"""Each progress bar says what is being done, to what, and in which unit."""

import numpy as np
import pytest
from PIL import Image

import seqloader
from seqloader.base import progress
from tests.shards.files import SECRET, write, write_many


class Photos:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return np.arange(1 + range(5)[index])


def doubled(batch):
    return batch * 2


@pytest.fixture
def last_bar(capsys):
    return lambda: capsys.readouterr().err.splitlines()[-1]


def test_a_cache_names_the_source_under_its_stages(tmp_path, last_bar):
    seqloader.cache(seqloader.Pipeline(Photos()).map(len)[1:], tmp_path)
    assert (bar := last_bar()).startswith("Caching Photos: 100%")
    assert "4/4" in bar
    assert "sample" in bar


def test_map_to_cache_and_filter_name_their_functions(tmp_path, last_bar):
    seqloader.map_to_cache(doubled, Photos(), tmp_path)
    assert last_bar().startswith("Mapping Photos with doubled: 100%")
    seqloader.Pipeline(Photos()).filter(any)
    assert last_bar().startswith("Filtering Photos with any: 100%")


def test_progress_false_shows_none(tmp_path, capsys):
    seqloader.cache(
        seqloader.Pipeline(Photos()).filter(any, progress=False), tmp_path, progress=False
    )
    assert capsys.readouterr().err == ""


def test_the_image_cache_counts_images(tmp_path, last_bar):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg")
    seqloader.vision.cache_images([tmp_path / "a.jpg"], tmp_path / "cache")
    assert (bar := last_bar()).startswith("Caching decoded images: 100%")
    assert "image" in bar.partition("1/1")[2]


def test_a_scan_names_its_shards_without_credentials(folder, server, open_shards, last_bar):
    write_many(folder, "jsonl", 2)
    signed = server.url.replace("://", f"://user:{SECRET}@") + "/{000..001}.jsonl?sig=" + SECRET
    open_shards(signed)
    assert last_bar().startswith(f"Indexing 2 shards of {server.url}/00*: 100%")


def test_a_long_path_leaves_room_for_the_numbers(folder, open_shards, last_bar):
    write(path := folder / f"{'long-' * 30}name.jsonl", range(3))
    open_shards(path)
    title, _, numbers = last_bar().rpartition(": ")
    assert (title[:9], title[-10:], len(title), numbers[:4]) == (
        "Indexing ",
        "name.jsonl",
        64,
        "100%",
    )


def test_bars_that_wait_for_a_slow_job(folder, open_shards, capsys, last_bar, monkeypatch):
    seqloader.pack_sequences(Photos(), 8)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0)
    seqloader.pack_sequences(Photos(), 8)
    assert last_bar().startswith("Reading the lengths of Photos: 100%")
    (folder / "a.csv").write_text("city,name\nOslo,Ann\nRome,Bruno\n")
    shards = open_shards(folder, categories=["city"])
    assert last_bar().startswith("Finding the categories of 'city': 100%")
    shards.lengths("name")
    assert last_bar().startswith("Reading the lengths of 'name': 100%")
