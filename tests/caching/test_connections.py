"""A local database is part of the fingerprint. What cannot be needs a key."""

import gzip
import logging
import mmap
import os
import queue
import socket
import sqlite3
import struct
import sys
import threading
import urllib.request
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import boto3
import datasets
import fsspec
import lmdb
import pandas as pd
import pytest
import requests

from seqloader import Pipeline, map_to_cache
from tests.support import Computed

QUERY = "select y from labels where i = ?"


def fill(connection, table="labels"):
    connection.execute(f"create table {table}(i integer primary key, y)")
    connection.executemany("insert into labels values(?, 0)", [(n,) for n in range(50)])
    connection.commit()


def reading(handle):
    return Computed(lambda n: handle.execute(QUERY, (n,)).fetchone()[0], 50)


def connecting(source):
    def read(number):
        uri = source.replace("sqlite:///", "file:")
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            return connection.execute(QUERY, (number,)).fetchone()[0]

    return Computed(read, 50)


def attached(connection, path):
    connection.execute("attach ? as other", (str(path),))
    return reading(connection)


@pytest.mark.parametrize("mode", ["wal", "delete"])
@pytest.mark.parametrize(
    "make",
    [
        lambda connect, path: connecting(str(path)),
        lambda connect, path: connecting(f"file:{path}?mode=ro"),
        lambda connect, path: connecting(f"sqlite:///{path}"),
        lambda connect, path: reading(connect(path)),
        lambda connect, path: reading(connect(path).cursor()),
        lambda connect, path: attached(connect(":memory:"), path),
    ],
)
def test_an_edit_to_a_database_rebuilds(why_rebuilt, tmp_path, request, mode, make):
    def connect(path):
        request.addfinalizer((connection := sqlite3.connect(path)).close)
        return connection

    tool = connect(path := tmp_path / "labels.db")
    tool.execute(f"pragma journal_mode = {mode}")
    fill(tool)
    assert why_rebuilt(make(connect, path)) == why_rebuilt(make(connect, path)) == ""
    tool.execute("update labels set y = 1 where i = 3")
    tool.commit()
    assert "labels.db" in why_rebuilt(make(connect, path))


@pytest.mark.parametrize(
    ("name", "table"), [(":memory:", "labels"), ("a.db", "temp.labels"), ("a.db", "labels")]
)
def test_rows_that_no_file_has_count(why_rebuilt, tmp_path, monkeypatch, name, table):
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect(name)) as connection:
        fill(connection, table)
        dataset = reading(connection)
        assert why_rebuilt(dataset) == why_rebuilt(dataset) == ""
        for label in (1, 2):
            connection.execute("update labels set y = ? where i = 3", (label,))
            assert "Rebuilding" in why_rebuilt(dataset)


def test_a_mere_reader_causes_no_rebuild(why_rebuilt, tmp_path):
    (folder := tmp_path / "data").mkdir()
    with closing(sqlite3.connect(path := folder / "labels.db")) as tool:
        tool.execute("pragma journal_mode = wal")
        fill(tool)
    dataset = holding([folder, path])
    why_rebuilt(dataset)
    with closing(sqlite3.connect(path)) as reader:
        reader.execute(QUERY, (0,))
        assert why_rebuilt(dataset) == ""


def holding(value):
    return Computed(lambda n, _=value: n, 9)


def s3_client():
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    return boto3.client("s3", "us-east-1", endpoint_url="http://127.0.0.1:9", **keys)


@pytest.mark.parametrize(
    "make", [socket.socket, requests.Session, s3_client, lambda: (n for n in "a")]
)
def test_what_has_no_fingerprint_needs_a_key(cache, directory, make):
    with closing(make()) as held:
        with pytest.raises(TypeError, match=rf"is a {type(held).__name__}, which has no .*key="):
            cache(holding(held))
        assert not directory.exists()
        assert list(cache(holding(held), key="v1")) == list(range(9))


def test_only_a_local_file_system_has_a_fingerprint(cache):
    assert len(cache(holding(fsspec.filesystem("file")))) == 9
    with pytest.raises(TypeError, match="MemoryFileSystem, which has no fingerprint"):
        cache(holding(fsspec.filesystem("memory")))


class Lazy(Computed):
    def __getitem__(self, index):
        self.session = self.function[0]()
        return index


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_connection_made_at_the_first_read_needs_a_key(cache, num_workers):
    with pytest.raises(TypeError, match=r"dataset\.session is a Session"):
        cache(Lazy([requests.Session], 9), num_workers=num_workers)


class Downloaded:
    def __init__(self, url):
        self.url, self.text = url, self.fetch(url)

    def fetch(self, url):
        with urllib.request.urlopen(url) as response:
            return response.read()

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.text


class Downloading(Downloaded):
    def __getitem__(self, index):
        return self.fetch(self.url)


def test_fetching_samples_needs_a_key_and_fetching_beforehand_does_not(cache):
    assert list(cache(Downloaded("data:,a"))) == [b"a"]
    with pytest.raises(TypeError, match=r"Downloaded\.fetch uses urllib\.request\.urlopen, .*key="):
        cache(Downloading("data:,a"))


URLS = [f"http://127.0.0.1:9/{n}.csv" for n in range(40)]
RECORDS = [{"url": url, "text": "see " + url} for url in URLS]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Pipeline(URLS).map(lambda url: fsspec.open(url).open().read()),
        lambda: Pipeline(URLS[:2]).map(pd.read_csv),
        lambda: Pipeline(range(9)).map(lambda n: pd.read_csv(f"http://127.0.0.1:9/{n}.csv")),
        lambda: Pipeline(RECORDS).map(lambda row: pd.read_csv(row["url"])),
        lambda: Pipeline(datasets.Dataset.from_list(RECORDS)).map(lambda r: pd.read_csv(r["url"])),
        lambda: Computed(lambda n, t=pd.DataFrame(RECORDS): pd.read_csv(t.url[n]), 9),  # noqa: B008
    ],
)
def test_urls_need_a_key_whichever_library_reads_them(cache, make):
    with pytest.raises(TypeError, match=r"holds a URL that (fsspec|pandas)\S+ may fetch.*key="):
        cache(make())


@pytest.mark.parametrize(
    "make",
    [
        lambda: Pipeline(RECORDS).map(lambda row: urllib.parse.urlsplit(row["url"]).path),
        lambda: Pipeline(RECORDS).map(lambda row: row | {"is_empty": pd.isna(row["text"])}),
        lambda: Pipeline(datasets.Dataset.from_list(RECORDS)).map(lambda r: pd.isna(r["text"])),
        lambda: Pipeline([URLS[0], *["some text"] * 39]).map(lambda text: pd.isna(text)),
    ],
)
def test_urls_that_are_not_fetched_need_none(cache, make):
    assert list(cache(make())) == list(make())


def test_locks_loggers_and_open_files_need_no_key(why_rebuilt, tmp_path):
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(b"text"))
    with gzip.open(path, "rt") as file, ThreadPoolExecutor(1) as pool:
        held = [file, pool, sys.stderr, logging.getLogger("a"), queue.Queue(), threading.local()]
        held += [threading.Lock(), threading.RLock(), threading.Event(), zlib.crc32]
        assert why_rebuilt(holding(held)) == why_rebuilt(holding(held)) == ""


def mapping(data):
    (memory := mmap.mmap(-1, len(data))).write(data)
    return memory


@pytest.mark.parametrize(
    "make",
    [lambda text: {text: 0}.keys(), struct.Struct, lambda text: mapping(text.encode())],
)
def test_what_pickle_refuses_counts_by_its_contents(why_rebuilt, make):
    assert why_rebuilt(holding(make("i"))) == why_rebuilt(holding(make("i"))) == ""
    assert "Rebuilding" in why_rebuilt(holding(make("f")))


def test_what_a_weak_reference_leads_to_counts(why_rebuilt):
    why_rebuilt(dataset := holding(weakref.ref(labels := {1})))
    labels.add(2)
    assert "Rebuilding" in why_rebuilt(dataset)


@pytest.mark.linux
def test_a_map_counts_by_its_file(why_rebuilt, tmp_path):
    for text in (b"a", b"bb"):
        (tmp_path / "a.bin").write_bytes(text)
        with (
            open(tmp_path / "a.bin") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as m,
        ):
            reason = why_rebuilt(holding(m))
    assert "a.bin has changed" in reason


def test_a_transaction_needs_its_environment_or_path(cache, tmp_path):
    with lmdb.open(path := str(tmp_path / "db")) as environment, environment.begin() as transaction:
        assert len(cache(holding([transaction, environment]))) == 9
        assert len(cache(holding([transaction, path]))) == 9
        with pytest.raises(TypeError, match="Transaction, which has no fingerprint"):
            cache(holding(transaction))


def test_a_hugging_face_stream_from_a_server_needs_a_key(directory):
    def rows(files):
        yield from files

    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"files": ["s3://b/a.json"]})
    with pytest.raises(TypeError, match="has no fingerprint"):
        map_to_cache(list, stream, directory)


@pytest.mark.linux
def test_a_build_leaves_a_database_locked(cache, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "live.db")) as database:
        database.executescript("pragma journal_mode = wal; create table t (x); select * from t")
        cache([str(path)])
        locks = [line.split()[4:6] for line in Path("/proc/locks").read_text().splitlines()]
        held = {int(file.rpartition(":")[2]) for pid, file in locks if pid == str(os.getpid())}
        assert path.stat().st_ino in held
