"""A listing is whole, or it raises."""

import os
import shutil

import pytest

from tests.shards.files import ids, write, write_many


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    "name", ["united_states.json", "b.jsonl.lz4", "b.jsonl.1", "sub/b", "_more/b.jsonl"]
)
def test_a_file_that_would_not_be_read_is_refused(name, is_remote, folder, server, open_shards):
    write(folder / "a.jsonl", [0])
    (folder / name).parent.mkdir(exist_ok=True)
    write(folder / name, [1])
    root = server.url if is_remote else folder
    with pytest.raises(ValueError, match=f"{name} .* globs"):
        open_shards(root)
    assert ids(open_shards(f"{root}/*.jsonl")) == [0]


def test_the_glob_that_a_refusal_suggests_reads_the_file(folder, open_shards):
    write_many(folder / "_more", "jsonl", 1, 1)
    with pytest.raises(ValueError, match="underscore") as refusal:
        open_shards(folder)
    assert ids(open_shards(str(refusal.value).rpartition(" or ")[2].rstrip("."))) == [0]


def test_a_glob_reaches_what_a_folder_does_not(folder, open_shards):
    write(folder / "a.jsonl", [0])
    write(folder / "state.json", [1])
    write_many(folder / "_more", "jsonl", 1, 1, first=2)
    write_many(folder / "table.jsonl", "jsonl", 1, 1, first=3)
    patterns = "*.json", "_*/*", "*.jsonl"
    assert ids(open_shards([folder / pattern for pattern in patterns])) == [1, 2, 0, 3]


def test_what_is_not_data_is_left_out(folder, open_shards):
    write(folder / "a.tar", [0])
    for name in ("LICENSE", "readme.txt", "a.tar.sha256", "MD5SUMS", "dataset_info.json", ".x"):
        (folder / name).write_text("no samples")
    (folder / "DONE").touch()
    write_many(folder / ".git", "tar", 1, 1)
    for _ in range(2):
        assert ids(open_shards(folder, cache_dir=folder / "cache")) == [0]


@pytest.mark.parametrize("pattern", ["", "*/*.jsonl", "**/*.jsonl"])
def test_a_subfolder_that_fails_is_tried_again_or_named(pattern, folder, server, open_shards):
    for number, name in enumerate("abc"):
        write_many(folder / name, "jsonl", 1, 1, first=number)
    faults = [503, 404, 503]
    server.fault = lambda request: faults.pop() if request.path == "/b/" and faults else None
    with pytest.raises(FileNotFoundError, match=r"Cannot list .*/b "):
        open_shards(f"{server.url}/{pattern}")
    assert ids(open_shards(f"{server.url}/{pattern}")) == [0, 1, 2]


@pytest.mark.posix
@pytest.mark.parametrize("pattern", ["", "*/*.jsonl", "**/*.jsonl"])
def test_links_are_followed_or_named(pattern, folder, open_shards, tmp_path):
    write_many(folder / "a", "jsonl", 1, 1)
    write_many(tmp_path / "mounted", "jsonl", 1, 1, first=1)
    (folder / "b").symlink_to(tmp_path / "mounted")
    assert ids(open_shards(folder / pattern)) == [0, 1]
    shutil.rmtree(tmp_path / "mounted")
    with pytest.raises(FileNotFoundError, match="data/b "):
        open_shards(folder / pattern)
    (tmp_path / "mounted").symlink_to(folder)
    with pytest.raises(ValueError, match="data/b is a link to a folder above it"):
        open_shards(folder / pattern)


@pytest.mark.posix
def test_an_unreadable_subfolder_is_named(folder, open_shards):
    write_many(folder / "a", "jsonl", 1, 1)
    (folder / "b").mkdir(0)
    if os.access(folder / "b", os.R_OK):
        pytest.skip("root can read any folder")
    with pytest.raises(PermissionError, match=r"Cannot list .*data/b "):
        open_shards(folder)
