"""The real client of each store, against a server that stands in for the store."""

import json
import pickle
import shutil
import socket
import sys
from functools import partial

import fsspec
import pytest

import seqloader
from tests.shards import stores
from tests.shards.files import SECRET, ids, ids_in, write
from tests.shards.stores import Reply, ScriptedServer

pytestmark = pytest.mark.usefixtures("small_blocks")
CLIENTS = {"s3": "s3fs", "gcs": "gcsfs", "azure": "adlfs", "hub": "huggingface_hub"}


@pytest.fixture
def store(request, folder, open_shards, monkeypatch, tmp_path):
    """A store with two Parquet files, which first gives any replies that are in `faults`."""
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # which would use gRPC
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")  # which would ask Google's metadata server
    client = pytest.importorskip(CLIENTS[name := request.param])
    if name == "gcs":  # even if it was imported before
        fsspec.register_implementation("gs", client.core.GCSFileSystem, clobber=True)
    monkeypatch.setenv("SEQLOADER_RETRY_SECONDS", "20")

    def loopback_only(host, *arguments, resolve=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(f"a client has asked for {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("https_proxy", "")

    def answer(request):
        return server.fault(request) or getattr(stores, name)(server.files, request)

    def put(file, numbers, text="x"):
        write(folder / file, numbers, text)
        server.files[file] = (folder / file).read_bytes()

    with ScriptedServer(answer) as server:
        if name == "hub":  # as HF_ENDPOINT would, had it been set before the import
            template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
            monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        azure = f"AccountName=me;AccountKey=ZHVtbXk=;BlobEndpoint={server.url}/me"
        root, server.options = {
            "s3": ("s3://box", {"key": "dummy", "secret": SECRET, "endpoint_url": server.url}),
            "gcs": ("gs://box", {"token": "anon", "project": "me", "endpoint_url": server.url}),
            "azure": ("az://box", {"connection_string": azure}),
            "hub": ("hf://datasets/me/box", {"token": SECRET, "endpoint": server.url}),
        }[name]
        server.files, server.fault, server.put = {}, lambda request: None, put
        server.open = lambda name="", **more: open_shards(
            f"{root}/data/{name}", storage_options=server.options, **more
        )
        put("0.parquet", range(50))
        put("1.parquet", range(50, 100))
        yield server


def s3_error(status, code, **headers):
    return Reply(status, headers, f"<Error><Code>{code}</Code><Message>No.</Message></Error>")


def gcs_error(status, message):
    return Reply(status, {}, {"error": {"code": status, "message": message}})


def once(reply):
    replies = [reply]
    return lambda request: replies.pop() if replies else None


@pytest.mark.parametrize("store", CLIENTS, indirect=True)
def test_a_store_is_read_and_a_change_is_seen(store, capsys):
    shards = store.open()
    capsys.readouterr()
    assert ids(store.open("0.parquet")) == list(range(50))
    assert "Indexing" not in capsys.readouterr().err
    assert shards[50]["id"] == 50
    store.put("1.parquet", range(50, 100), "y")
    with pytest.raises(seqloader.ChangedFileError, match=r"1\.parquet"):
        shards[99]
    with pytest.raises(FileNotFoundError, match=r"SlowDown\.parquet"):
        store.open("SlowDown.parquet")


@pytest.mark.parametrize(
    ("store", "refusal"),
    [
        ("s3", s3_error(403, "InvalidAccessKeyId")),
        ("gcs", gcs_error(401, "Login Required.")),
        ("gcs", gcs_error(403, "me does not have storage.objects.get access")),
        ("azure", Reply(403, {"x-ms-error-code": "AuthenticationFailed"})),
        ("azure", Reply(401, {"x-ms-error-code": "InvalidAuthenticationInfo"})),
        ("hub", Reply(401, {"X-Error-Code": "GatedRepo"})),
        ("hub", Reply(403, {"X-Error-Code": "GatedRepo"})),
        ("hub", Reply(401, {"X-Error-Code": "RepoNotFound"})),
    ],
    indirect=["store"],
)
def test_a_refusal_is_raised_at_once(store, refusal):
    shards = store.open()
    store.fault = lambda request: refusal
    for action in (partial(store.open, "0.parquet"), partial(shards.__getitem__, 0)):
        store.requests.clear()
        with pytest.raises(PermissionError, match=r"box/data.*credentials") as caught:
            action()
        assert len(store.requests) <= 4
        assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    ("store", "fault"),
    [
        ("s3", s3_error(403, "RequestLimitExceeded")),
        ("s3", s3_error(400, "ExpiredToken")),
        ("gcs", gcs_error(403, "The project exceeded the rate limit")),
        ("gcs", gcs_error(401, "Anonymous caller does not have storage.objects.get access")),
        ("azure", Reply(429, {"x-ms-error-code": "TooManyRequests"})),
        ("hub", Reply(502)),
    ],
    indirect=["store"],
)
def test_a_passing_fault_is_tried_again(store, fault):
    shards = store.open("0.parquet")
    store.fault = once(fault)
    assert shards[0]["id"] == 0


@pytest.mark.parametrize(
    ("store", "status"), [("s3", 503), ("azure", 429), ("hub", 429)], indirect=["store"]
)
def test_retry_after_is_obeyed(store, status):
    store.fault = once(s3_error(status, "SlowDown", **{"Retry-After": 1}))
    assert len(store.open("0.parquet")) == 50
    assert store.requests[1].time - store.requests[0].time >= 1


@pytest.mark.posix
@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_credentials_that_are_missing_or_fail_to_come(store, tmp_path, monkeypatch):
    for name in ("ACCESS_KEY_ID", "PROFILE", "WEB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(f"AWS_{name}", raising=False)
    for name in ("RELATIVE", "FULL"):
        monkeypatch.delenv(f"AWS_CONTAINER_CREDENTIALS_{name}_URI", raising=False)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    store.options = {"endpoint_url": store.url}
    with pytest.raises(PermissionError, match="NoCredentials"):
        store.open()
    keys = json.dumps({"Version": 1, "AccessKeyId": "dummy", "SecretAccessKey": "dummy"})
    busy, script = tmp_path / "busy", tmp_path / "keys.sh"
    script.write_text(f"rm {busy} && exit 1; echo '{keys}'")
    (tmp_path / "AWS_CONFIG_FILE").write_text(f"[default]\ncredential_process = sh {script}")
    shards = store.open()
    busy.touch()
    loader = seqloader.DataLoader(shards, 50, num_workers=1, multiprocessing_context="fork")
    assert (ids_in(loader), busy.exists()) == (list(range(100)), False)


@pytest.mark.parametrize("store", ["hub"], indirect=True)
@pytest.mark.parametrize("name", ["", "*.parquet", "{0..19}.parquet"])
def test_the_hub_lists_a_folder_once(name, store):
    def calls():
        paths, store.requests = [request.path for request in store.requests], []
        return [path.partition("?")[0].rpartition("/")[2] for path in paths if "/api/" in path]

    for number in range(2, 20):
        store.put(f"{number}.parquet", [98 + number])
    shards = store.open(name)
    assert calls() == ["box", *["box", "main"] * (not name), "data"]
    assert shards[0]["id"] == 0
    assert {request.headers["Authorization"] for request in store.requests} == {f"Bearer {SECRET}"}
    assert calls() == []
    if sys.platform == "linux":
        loader = seqloader.DataLoader(shards, 10, num_workers=1, multiprocessing_context="fork")
        assert sorted(ids_in(loader)) == list(range(118))
        assert calls() == ["box"]


@pytest.mark.parametrize("store", ["hub"], indirect=True)
def test_the_hub_sends_no_more_than_is_needed(store, folder):
    write(folder / "a.jsonl", range(2000))
    store.files["a.jsonl"] = data = (folder / "a.jsonl").read_bytes()
    shards = store.open("a.jsonl")
    store.bytes_sent = 0
    assert ids(shards) == list(range(2000))
    assert store.bytes_sent == len(data)


@pytest.mark.parametrize("store", ["azure"], indirect=True)
def test_an_etag_without_quotes_matches(store, tmp_path, monkeypatch):
    import adlfs

    async def unquoted(self, *arguments, ls=adlfs.AzureBlobFileSystem._ls, **options):
        found = await ls(self, *arguments, **options)  # as its releases before 2026.5 give it
        return [each | {"etag": each["etag"].strip('"')} for each in found]

    stored = pickle.dumps(store.open())
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(adlfs.AzureBlobFileSystem, "_ls", unquoted)
    assert ids(store.open()) == ids(pickle.loads(stored)) == list(range(100))
