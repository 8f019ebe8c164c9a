import os
from functools import partial

import pytest

import seqloader
from benchmarks.file_server import FileServer
from seqloader.orders import lanes
from seqloader.shards import parquet, records
from tests.shards.files import SECRET


@pytest.fixture(autouse=True)
def nothing_but_loopback(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setattr("seqloader.shards.storage._held_until", {})  # since ports are used again


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks and windows of a thousandth of their size, so that little data has many."""
    for module in (records, parquet):
        monkeypatch.setattr(module, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(lanes, "WINDOW_BYTES", 20_000)
    monkeypatch.setattr("seqloader.shards.dataset._OVERHEAD_BYTES", 16)


@pytest.fixture
def folder(tmp_path):
    os.mkdir(tmp_path / "data")
    return tmp_path / "data"


@pytest.fixture
def server(folder):
    with FileServer(folder) as running:
        yield running


@pytest.fixture
def open_shards(tmp_path):
    return partial(seqloader.open_shards, cache_dir=tmp_path / "cache")


@pytest.fixture
def s3():
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    client = boto3.client(
        "s3", "us-east-1", endpoint_url=url, aws_access_key_id="dummy", aws_secret_access_key=SECRET
    )
    client.create_bucket(Bucket="bucket")
    yield client, {"key": "dummy", "secret": SECRET, "endpoint_url": url}
    client.close()
    server.stop()
