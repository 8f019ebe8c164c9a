import collections
import gc
import logging
import multiprocessing
import pickle
import time
import traceback

import pytest

import seqloader
from seqloader.shards import http_client, web
from tests.shards.files import FORMATS, SECRET, bytes_in, ids, ids_in, write, write_many
from tests.support import wait_until

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.mark.parametrize("form", ["tar", "parquet"])
@pytest.mark.parametrize("fault", [500, 503, 429, 408, "reset", "short", "stall"])
def test_passing_faults_are_retried(form, fault, folder, server, open_shards, monkeypatch):
    monkeypatch.setattr(http_client, "_SILENCE_SECONDS", 0.1 if fault == "stall" else 15)
    numbers, asked = write_many(folder, form, 1, 3), collections.Counter()

    def every_other(request):
        asked[key := (request.path, request.headers["Range"])] += 1
        return fault if asked[key] in (1, 3) else None

    server.fault = every_other
    assert ids(open_shards(f"{server.url}/000.{form}")) == numbers


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (404, FileNotFoundError, "Check its name"),
        (403, PermissionError, "credentials"),
        (503, ConnectionError, "503.*SEQLOADER_RETRY_SECONDS"),
        ("corrupt", OSError, "does not hold the bytes"),
    ],
)
def test_lasting_faults_name_the_file_and_no_secret(
    fault, kind, message, folder, server, open_shards, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("SEQLOADER_RETRY_SECONDS", "0.2")
    caplog.set_level(logging.INFO)
    numbers = write_many(folder, "jsonl", 2)
    url = server.url.replace("//", f"//me:{SECRET}@") + f"/{{000..001}}.jsonl?sig={SECRET}"
    shards = open_shards(url, storage_options={"headers": {"X-Key": SECRET}})
    loader = seqloader.DataLoader(shards, 10, shuffle=True, seed=0)
    server.fault = lambda request: fault
    with pytest.raises(kind, match=rf"001\.jsonl.*{message}") as caught:
        shards[60]
    server.fault = lambda request: None if request.headers["X-Key"] == SECRET else 401
    assert sorted(ids_in(loader)) == numbers
    next(iter(loader)), pickle.dumps(shards)
    shown = traceback.format_exception(caught.value), caught.value.__context__, caplog.text
    shown += shards, shards.files, loader.explain(), loader.state_dict()
    stored = [path.read_bytes() for path in (tmp_path / "cache").glob("*.*")]
    assert SECRET not in repr([shown, stored])


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("count", [50, 5])
def test_a_file_that_is_replaced_in_a_run(form, is_remote, count, folder, server, open_shards):
    write_many(folder, form, 1)
    shards = open_shards(server.url if is_remote else folder)
    shards[0]
    write(folder / f"000.{form}", range(count), text="y")
    with pytest.raises(OSError, match=f"000.{form} has been changed or replaced"):
        shards[49]


@pytest.mark.parametrize("form", FORMATS)
def test_a_server_that_ignores_range(form, folder, server, open_shards, monkeypatch):
    numbers = write_many(folder, form, 2)
    server.fault = lambda request: "no range"
    assert ids(open_shards(server.url)) == numbers
    monkeypatch.setattr(web, "_MAX_SIZE_WITHOUT_RANGE", 1000)
    write(folder / f"001.{form}", range(40))
    with pytest.raises(OSError, match=f"001.{form}.*ignores Range"):
        open_shards(server.url)


@pytest.mark.parametrize("form", ["tar", "parquet"])
def test_spoilt_entries_are_fetched_again(form, folder, server, open_shards, tmp_path):
    numbers = write_many(folder, form, 1)
    expected = list(open_shards(server.url))
    for number, path in enumerate((tmp_path / "cache").glob("*.*")):
        data = path.read_bytes()
        path.write_bytes([data[:-200] + bytes(99) + data[-101:], bytes(len(data)), b""][number % 3])
    assert repr(list(open_shards(server.url))) == repr(expected)
    assert ids(expected) == numbers


@pytest.mark.posix
def test_a_killed_fetch_leaves_nothing_in_the_way(folder, server, open_shards, tmp_path):
    (folder / "a.jsonl").write_text(f'{{"id": 1, "pad": "{"." * 100_000}"}}')
    shards, cache = open_shards(server.url, cache_limit=201_000), tmp_path / "cache"
    server.fault = lambda request: "stall"
    process = multiprocessing.get_context("fork").Process(target=shards.__getitem__, args=[0])
    process.start()
    wait_until(lambda: any(path.stat().st_size for path in cache.rglob("*.part")))
    process.kill()
    process.join()
    server.fault = lambda request: None
    assert (shards[0]["id"], list(cache.rglob("*.part"))) == (1, [])


def test_only_our_files_are_deleted(folder, server, open_shards, tmp_path):
    write_many(folder, "tar")
    list(open_shards(server.url)[::-1])
    (mine := tmp_path / "cache" / "mine.block").write_text("!")
    gc.collect()  # which ends that dataset's claim
    time.sleep(0.6)  # for what has been read to be let go
    assert len(open_shards(server.url, cache_limit=50_000)) == 200
    assert (bytes_in(tmp_path / "cache") <= 50_000, mine.read_text()) == (True, "!")


def test_s3(s3, folder, open_shards, tmp_path, capsys):
    client, options = s3
    for form in FORMATS:
        numbers = write_many(folder / form, form, 2, 10)
        for path in (folder / form).iterdir():
            client.upload_file(str(path), "bucket", f"{form}/{path.name}")
    for url in (
        "s3://bucket/tar",
        "s3://bucket/*/*.jsonl",
        "s3://bucket/parquet/{000..001}.parquet",
    ):
        shards = open_shards(url, storage_options=options)
        loader = seqloader.DataLoader(shards, 4, shuffle=True, num_workers=2 * ("tar" in url))
        assert sorted(ids_in(loader)) == numbers
    assert shards.publish_index() == ["s3://bucket/parquet/seqloader-index.npz"]
    capsys.readouterr()
    other = open_shards("s3://bucket/parquet/", storage_options=options, cache_dir=tmp_path / "b")
    assert (ids(other[:2]), "Indexing" in capsys.readouterr().err) == ([0, 1], False)
    client.upload_file(str(folder / "parquet" / "000.parquet"), "bucket", "parquet/001.parquet")
    with pytest.raises(OSError, match=r"s3://bucket/parquet/001\.parquet has been changed"):
        other[15]
    signed = client.generate_presigned_url("get_object", {"Bucket": "bucket", "Key": "tar/001.tar"})
    assert ids(open_shards(signed)) == numbers[10:]
    with pytest.raises(FileNotFoundError, match=r"s3://bucket/none\.tar"):
        open_shards("s3://bucket/none.tar", storage_options=options)
