"""Credentials reach workers and copies, and nothing that is stored."""

import copy
import pickle

import cloudpickle
import pytest
import yaml

import seqloader
from seqloader.shards import dataset
from tests.shards.files import SECRET, ids, ids_in, write_many
from tests.support import LOOPBACK, TorchLoader

NUMBERS = list(range(6))


@pytest.fixture
def open_private(folder, server, open_shards):
    write_many(folder, "jsonl", 2, 3)
    server.fault = lambda request: None if request.headers["X-Key"] == SECRET else 401
    return lambda: open_shards(server.url, storage_options={"headers": {"X-Key": SECRET}})


def as_in_a_new_process(value):
    data = pickle.dumps(value)
    dataset._opened_with.clear()
    return pickle.loads(data)


@pytest.mark.parametrize("place", ["option", "nested", "login", "query"])
def test_nothing_that_is_stored_has_them(place, folder, server, open_shards):
    write_many(folder, "jsonl", 1)
    url, options = {
        "option": (server.url, {"headers": {"Authorization": SECRET}}),
        "nested": (server.url, {"client_kwargs": {"cookies": {"host": SECRET}}}),
        "login": (server.url.replace("//", f"//me:{SECRET}@"), {}),
        "query": (f"{server.url}/000.jsonl?sig={SECRET}", {}),
    }[place]
    shards = open_shards(url, storage_options=options)
    loader = seqloader.DataLoader(seqloader.Pipeline(shards).map(len))
    stored = pickle.dumps(loader), cloudpickle.dumps(shards), yaml.dump(shards), vars(shards)
    assert SECRET not in repr(stored)
    with pytest.raises(PermissionError, match="holds no credentials"):
        as_in_a_new_process(shards)[0]


def test_a_pickle_waits_for_them(open_private, server):
    loader = seqloader.DataLoader(seqloader.Pipeline(open_private()).map(dict), 2, shuffle=True)
    asked, check = [], server.fault
    server.fault = lambda request: asked.append(request.path) or check(request)
    loaded = as_in_a_new_process(copy.deepcopy(as_in_a_new_process(loader)))
    with pytest.raises(PermissionError, match=r"First call open_shards\(\)"):
        list(loaded)
    assert not asked
    open_private()
    assert sorted(ids_in(loaded)) == NUMBERS


def test_a_pickle_keeps_to_its_endpoint(s3, open_shards, monkeypatch):
    client, options = s3
    client.put_object(Bucket="bucket", Key="a.jsonl", Body=b'{"id": 1}')
    loaded = as_in_a_new_process(open_shards("s3://bucket/a.jsonl", storage_options=options))
    other = {"endpoint_url": options["endpoint_url"].replace("127.0.0.1", "localhost")}
    open_shards("s3://bucket/a.jsonl", storage_options=options | other)
    with pytest.raises(PermissionError, match="endpoint"):
        loaded[0]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    public = {"client_kwargs": {"endpoint_url": options["endpoint_url"]}, "anon": False}
    shards = open_shards("s3://bucket/a.jsonl", storage_options=public)
    assert ids(loaded) == ids(as_in_a_new_process(shards)) == [1]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies_have_them(duplicate, open_private):
    shards = open_private()
    dataset._opened_with.clear()
    assert ids(duplicate(shards)) == NUMBERS


@pytest.mark.parametrize("loader", [seqloader.DataLoader, TorchLoader])
@pytest.mark.programs
def test_spawned_workers_have_them(loader, open_private):
    batches = loader(open_private(), 2, num_workers=1, multiprocessing_context="spawn")
    assert ids_in(batches) == NUMBERS


def test_dask_workers_have_them(open_private):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=1, processes=False, **LOOPBACK) as cluster:
        shards = open_private()
        dataset._opened_with.clear()
        with cluster.get_client() as client, seqloader.DataLoader(shards, client=client) as loader:
            assert ids_in(loader) == NUMBERS
