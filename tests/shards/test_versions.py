"""A file that has been replaced is never served from a cache or by an old index."""

import os
import pickle
import shutil

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import seqloader
from tests.shards.files import FORMATS, ids, write

pytestmark = pytest.mark.usefixtures("small_blocks")


def write_at_one_time(path, numbers, text="x"):
    write(path, numbers, text)
    os.utime(path, (1_700_000_000,) * 2)


@pytest.mark.posix
@pytest.mark.parametrize("form", FORMATS)
def test_a_file_replaced_at_the_same_size_and_time(form, folder, open_shards, tmp_path):
    def cached():
        return seqloader.cache(open_shards(folder), tmp_path / "samples", progress=False)

    write_at_one_time(path := folder / f"a.{form}", range(50))
    before, size = open_shards(folder), path.stat().st_size
    before.publish_index()
    assert "0x" in str(cached()[0]["txt"])
    shutil.rmtree(tmp_path / "cache")
    before[0]
    write_at_one_time(path, range(50), "y")
    with pytest.raises(OSError, match="has been changed or replaced"):
        before[49]
    assert path.stat().st_size == size
    assert "0y" in str(open_shards(folder)[0]["txt"])
    assert "0y" in str(cached()[0]["txt"])


@pytest.mark.posix
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("change", ["chmod", "link"])
def test_chmod_stops_no_run_and_rebuilds_no_cache(
    change, form, folder, open_shards, tmp_path, caplog
):
    write(path := folder / f"a.{form}", range(3))
    seqloader.cache(open_shards(folder), tmp_path / "samples", progress=False)
    shutil.rmtree(tmp_path / "cache")
    shards = open_shards(folder)
    path.chmod(0o400) if change == "chmod" else os.link(path, tmp_path / "link")
    assert ids(shards) == ids(pickle.loads(pickle.dumps(shards))) == [0, 1, 2]
    seqloader.cache(open_shards(folder), tmp_path / "samples", progress=False)
    assert not caplog.text


@pytest.mark.posix
@pytest.mark.parametrize(("count", "is_copy"), [(1, False), (0, True)])
def test_a_published_index_hides_no_new_samples(count, is_copy, folder, open_shards, tmp_path):
    write_at_one_time(folder / "a.tar", range(count))
    open_shards(folder).publish_index()
    folder = shutil.copytree(folder, tmp_path / "copy") if is_copy else folder
    written = (folder / "seqloader-index.npz").stat().st_ctime_ns
    while (folder / "a.tar").stat().st_ctime_ns <= written or count < 3:  # the clock is coarse
        write_at_one_time(folder / "a.tar", range(count := 3))
    assert ids(open_shards(folder, cache_dir=tmp_path / "other")) == [0, 1, 2]


class Store(fsspec.AbstractFileSystem):
    """Local files, with one validator under the key that it is given."""

    protocol, root_marker = "validated", "/"

    def __init__(self, key):
        super().__init__()
        self.key = key

    def ls(self, path, detail=True):
        found = LocalFileSystem().ls(path, detail=True)
        return [
            {"name": each["name"], "size": each["size"], "type": each["type"], "created": 1}
            | {self.key: each["mtime"]}
            for each in found
        ]

    def _open(self, path, mode, **options):
        return open(path, mode)


@pytest.mark.posix
@pytest.mark.parametrize("form", ["tar", "parquet"])
@pytest.mark.parametrize("key", ["md5Hash", "content_hash", "updated", "modificationTime", "none"])
def test_any_validator_or_none_shows_a_change(key, form, folder, open_shards, tmp_path, capsys):
    def first_text():
        return str(open_shards(f"validated://{folder}", storage_options={"key": key})[0]["txt"])

    fsspec.register_implementation("validated", Store, clobber=True)
    write_at_one_time(folder / f"a.{form}", range(3))
    assert "0x" in first_text()
    held, _ = set((tmp_path / "cache").iterdir()), capsys.readouterr()
    assert "0x" in first_text()
    assert (set((tmp_path / "cache").iterdir()), capsys.readouterr().err) == (held, "")
    write(folder / f"a.{form}", range(3), "y")
    assert "0y" in first_text()
