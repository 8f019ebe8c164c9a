import multiprocessing
import os
import pickle
import shutil
from pathlib import Path

import pytest

import seqloader
from seqloader.shards import index
from tests.shards.files import FORMATS, ids, ids_in, write, write_many

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.mark.parametrize("is_remote", [False, True])
def test_every_way_to_name_files(is_remote, folder, server, open_shards):
    write_many(folder / "a", "jsonl", 11, 1)
    write_many(folder / "b.jsonl", "jsonl", 2, 1, first=20)
    for name in ("_SUCCESS", "._000.jsonl", "info.json", "README.md"):
        (folder / "a" / name).write_text("{")
    write_many(folder / "a" / "_temporary", "jsonl", 1)
    root = server.url if is_remote else folder
    expected = {
        "": [*range(11), 20, 21],
        "a": list(range(11)),
        "b.jsonl": [20, 21],
        "*/001.jsonl": [1, 21],
        "a/01*": [10],
        "b*": [20, 21],
        "a/{010..008}.jsonl": [10, 9, 8],
        "{b.jsonl,a}/00{0..1}.jsonl": [20, 21, 0, 1],
    }
    for name, numbers in expected.items():
        assert ids(open_shards(f"{root}/{name}")) == numbers, name
    assert ids(open_shards([f"{root}/a/005.jsonl", folder / "b.jsonl"])) == [5, 20, 21]


def test_an_existing_name_is_no_pattern(folder, open_shards):
    for number, name in enumerate(["[ab].tar", "{1..2}.tar", "a.tar", "1.tar", "2.tar"]):
        write(folder / name, [number])
    write_many(folder / "[x]", "tar", 1, 1, first=9)
    names = ["[ab].tar", "{1..2}.tar", "[x]", "[x]/*.tar"]
    assert ids(open_shards([folder / name for name in names])) == [0, 1, 9, 9]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("{0..1}.tar", {}, r"1\.tar.*Check its name"),
        ("*.parquet", {}, "no tar, Parquet, Arrow, CSV or JSON files at"),
        ("0.*", {}, "several formats"),
        ("a.txt", {}, "a.txt does not say what it is"),
        ("{0..99999}{0..99999}.tar", {}, "the most is 1,000,000"),
        ("0.tar", {"cache_limit": "lots"}, "such as"),
        ("0.tar", {"cache_limit": 0}, "such as"),
        ("0.tar", {"cache_limit": 10}, "needs a cache_limit of at least"),
        ("0.tar", {"columns": "id"}, "a list of one or more"),
        ("0.tar", {"cache_dir": "s3://bucket/cache"}, "cache_dir must be a folder"),
        ("0.tar", {"storage_options": "anon"}, "must be a dict"),
    ],
)
def test_bad_arguments(name, options, message, folder, open_shards):
    for each in ("0.tar", "0.jsonl", "a.txt"):
        write(folder / each, [0])
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        open_shards(folder / name, **options)


def test_the_keys_of_a_dict_are_not_taken_for_paths(folder, open_shards):
    write(folder / "a.tar", [0])
    with pytest.raises(TypeError, match="not a dict"):
        open_shards({str(folder): "b.tar"})


@pytest.mark.parametrize(
    ("limit", "size"), [("20GB", 2e10), ("1.5 mb", 15e5), ("1MiB", 2**20), (1e6, 1e6)]
)
def test_limits(limit, size, folder, open_shards):
    write(folder / "a.tar", [0])
    assert open_shards(folder, cache_limit=limit).cache_limit == size


def scanned(server):
    """The files of which more than the first byte was asked for since the last call."""
    found = {Path(path).name for path, _, count in server.sent if count > 1}
    server.sent.clear()
    return sorted(found)


@pytest.mark.parametrize("form", FORMATS)
def test_only_new_and_changed_files_are_scanned(form, folder, server, open_shards, capsys):
    write_many(folder, form, 3)
    assert ids(open_shards(f"{server.url}/{{000..001}}.{form}"))[50] == 50
    assert "Indexing" in capsys.readouterr().err
    scanned(server)
    write(folder / f"001.{form}", range(50, 100), text="y")
    shards = open_shards(server.url)
    assert scanned(server) == [f"001.{form}", f"002.{form}"]
    assert "50y" in str(shards[50]["txt"])
    scanned(server), capsys.readouterr()
    assert (len(open_shards(server.url)), scanned(server), capsys.readouterr().err) == (150, [], "")
    assert len(os.listdir(folder)) == 3


@pytest.mark.posix
def test_one_process_scans(folder, server, open_shards):
    write_many(folder, "tar")
    server.latency = 0.02
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=open_shards, args=[server.url]) for _ in range(3)]
    for act in ("start", "join"):
        for rank in ranks:
            getattr(rank, act)()
    assert [rank.exitcode for rank in ranks] == [0] * 3
    assert 1 <= server.bytes_sent() / sum(map(os.path.getsize, folder.iterdir())) < 1.01


@pytest.mark.parametrize("form", FORMATS)
def test_a_published_index_spares_the_scan(form, folder, server, open_shards, tmp_path, caplog):
    numbers = write_many(folder, form)
    [index] = open_shards(folder).publish_index()
    shards = open_shards(server.url)
    assert (scanned(server), ids(shards)) == (["seqloader-index.npz"], numbers)
    with pytest.raises(OSError, match="cannot be written to"):
        shards.publish_index()
    write(folder / f"003.{form}", range(7))
    assert len(open_shards(server.url)) == 157
    Path(index).write_bytes(Path(index).read_bytes()[:-30])
    assert len(open_shards(server.url, cache_dir=tmp_path / "other")) == 157
    assert "cannot be used" in caplog.text


def test_a_published_index_that_is_out_of_date_is_noticed(folder, server, open_shards, tmp_path):
    write(folder / "a.tar", range(2))
    open_shards(folder).publish_index()
    write(folder / "a.tar", range(3))  # which has the same size
    assert len(open_shards(folder, cache_dir=tmp_path / "other")) == 3
    with pytest.raises(OSError, match=r"a\.tar does not hold .* out of date"):
        open_shards(server.url)[0]


def test_the_index_of_format_1_is_read(folder, open_shards, capsys):
    shutil.copytree(Path(__file__).parent / "version_1", folder, dirs_exist_ok=True)
    assert ids(open_shards(folder / "*.tgz")) == [0, 1, 2]
    assert "Indexing" not in capsys.readouterr().err
    # It has no types of columns, for which a footer is read again. The blocks stay the same.
    _, old = index.decode_index((folder / index.PUBLISHED_NAME).read_bytes())
    shards = open_shards(folder / "*.parquet")
    assert ids(shards) == [0, 1, 2]
    shards.publish_index()
    _, new = index.decode_index((folder / index.PUBLISHED_NAME).read_bytes())
    assert new["a.parquet"].boundaries.tolist() == old["a.parquet"].boundaries.tolist()


def test_it_is_pickled_by_reference(folder, server, open_shards, tmp_path):
    numbers = write_many(folder, "tar", 30, 2)
    data = pickle.dumps(open_shards(server.url))
    assert len(data) < 600
    shutil.rmtree(tmp_path / "cache")
    (folder / "notes.csv").write_text("which came later")
    assert ids(pickle.loads(data)) == numbers
    write(folder / "000.tar", [1])
    loaded = pickle.loads(data)  # as the checkpoint around it must
    with pytest.raises(ValueError, match="have changed since"):
        loaded[0]


@pytest.mark.posix
def test_a_new_cache_is_private_and_the_users_own_keeps_its_mode(folder, open_shards, tmp_path):
    write(folder / "a.parquet", [0])
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o775)
    for cache, mode in {tmp_path / "new" / "cache": 0o700, shared: 0o775}.items():
        assert ids(open_shards(folder, cache_dir=cache)) == [0]
        assert cache.stat().st_mode & 0o777 == mode


@pytest.mark.parametrize(
    "workers", [{"multiprocessing_context": "spawn"}, {"worker_method": "thread"}]
)
def test_other_kinds_of_worker(workers, folder, server, open_shards):
    write_many(folder, "parquet")
    shards = open_shards(server.url, columns=["id"])
    sampler = seqloader.ShardSampler(shards)
    batches = ids_in(seqloader.DataLoader(shards, 9, sampler=sampler, num_workers=1, **workers))
    assert batches == list(seqloader.ShardSampler(shards))


def test_a_cache_of_shards_follows_their_files(folder, server, open_shards, tmp_path, caplog):
    def cached():
        return ids(seqloader.cache(open_shards(server.url), tmp_path / "c", progress=False))

    numbers = write_many(folder, "jsonl")
    assert cached() == cached() == numbers
    assert "Rebuilding" not in caplog.text
    write(folder / "002.jsonl", reversed(range(100, 150)))
    assert cached()[100] == 149
