"""HTTP as RFC 9110 has it, against servers that bend it as real ones do."""

import base64
import pickle
import ssl
import threading
import time
from contextlib import nullcontext
from email.utils import formatdate
from functools import partial

import aiohttp
import pytest

import seqloader
from benchmarks.file_server import FileServer
from seqloader.shards import storage, threads
from seqloader.shards.cache import Cache
from seqloader.shards.index import decode_index, encode_index
from seqloader.shards.urls import key_of
from tests.shards.files import FORMATS, SECRET, ids, ids_in, write, write_many
from tests.shards.stores import Reply, ScriptedServer, certificate, range_of

pytestmark = pytest.mark.usefixtures("small_blocks")
LINES = b'{"id": 0}\n{"id": 1}\n'
BASIC = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()


@pytest.fixture
def web():
    with ScriptedServer(lambda request: range_of(LINES, request)) as running:
        yield running


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("/d%3d1/a%7E.jsonl?x=a%3B%20b%2fc+d&y=[1]&Signature=e~_%3D", None),
        ("/día 1/100%.jsonl", "/d%C3%ADa%201/100%25.jsonl"),
    ],
)
@pytest.mark.parametrize("is_redirected", [False, True])
def test_a_url_goes_out_as_given(given, sent, is_redirected, web, open_shards, caplog):
    def answer(request):
        if request.path == "/moved.jsonl":
            return Reply(302, {"Location": given.encode().decode("latin-1")})
        return range_of(LINES, request) if request.path == (sent or given) else Reply(403)

    web.answer = answer
    caplog.set_level("DEBUG")
    assert ids(open_shards(web.url + ("/moved.jsonl" if is_redirected else given))) == [0, 1]
    assert "Signature" not in caplog.text


@pytest.mark.parametrize("form", FORMATS)
def test_a_short_206_is_continued(form, folder, web, open_shards, monkeypatch):
    monkeypatch.setenv("SEQLOADER_RETRY_SECONDS", "0")
    write(path := folder / f"a.{form}", range(9))
    web.answer = partial(range_of, path.read_bytes(), most=path.stat().st_size // 7)
    assert ids(open_shards(f"{web.url}/a.{form}")) == list(range(9))


def test_the_forms_of_an_etag_match(folder, web, open_shards, capsys):
    write(path := folder / "a.parquet", range(50))
    web.answer = partial(range_of, path.read_bytes(), tag='"v1"')
    shards = open_shards(url := f"{web.url}/a.parquet")
    web.answer = partial(range_of, path.read_bytes(), tag='W/"v1"')
    capsys.readouterr()
    loaded = pickle.loads(pickle.dumps(shards))
    assert ids(shards) == ids(loaded) == ids(open_shards(url)) == list(range(50))
    assert "Indexing" not in capsys.readouterr().err


@pytest.mark.parametrize(("tag", "is_scanned"), [('W/"v1"', False), ('"v0"', True)])
def test_an_index_that_holds_only_an_etag(tag, is_scanned, web, open_shards, tmp_path, capsys):
    open_shards(url := f"{web.url}/a.jsonl")

    def as_in_the_first_release(data):
        place, found = decode_index(data)
        return encode_index(place, {"a.jsonl": found["a.jsonl"]._replace(version=tag)})

    Cache(tmp_path / "cache", 10**6).update(f"{key_of(web.url)}.index", as_in_the_first_release)
    capsys.readouterr()
    assert ids(open_shards(url)) == [0, 1]
    assert ("Indexing" in capsys.readouterr().err) == is_scanned


def test_replies_tell_the_version_so_nobody_asks(folder, server, open_shards):
    numbers = write_many(folder, "parquet", 1)
    shards = open_shards(server.url)
    server.sent.clear()
    assert ids(shards) == numbers
    assert min(count for _, _, count in server.sent) > 1


def test_one_reply_from_another_version_is_not_used(folder, web, open_shards):
    write(path := folder / "a.parquet", range(3))
    web.answer = right = partial(range_of, data := path.read_bytes())
    shards = open_shards(f"{web.url}/a.parquet")
    wrong = [partial(range_of, bytes(len(data)), tag='"stale"')]
    web.answer = lambda request: (wrong.pop() if wrong else right)(request)
    assert (ids(shards), wrong) == ([0, 1, 2], [])


def test_a_tar_that_is_uploaded_again_unchanged_is_still_read(folder, server, open_shards):
    numbers = write_many(folder, "tar", 1)
    shards = open_shards(server.url)
    (folder / "000.tar").touch()
    assert ids(shards) == numbers


@pytest.mark.parametrize(
    "query",
    [
        "versionId=7&X-Amz-Credential={0}&X-Amz-Date={0}&X-Amz-Signature={0}",
        "X-Goog-Date={0}&X-Goog-Signature={0}",
        "AWSAccessKeyId={0}&Expires={0}&Signature={0}",
        "Policy={0}&Key-Pair-Id={0}&Signature={0}",
        "sv=2024&st={0}&se={0}&sp=r&skoid={0}&sig={0}",
    ],
)
def test_a_new_signature_fetches_nothing_again(query, folder, server, open_shards, tmp_path):
    numbers = write_many(folder, "jsonl", 3, 2)
    for run in range(2):
        server.sent.clear()
        urls = [f"{server.url}/00{n}.jsonl?{query.format(10 * run + n)}" for n in range(3)]
        assert ids(open_shards(urls)) == numbers
    assert server.bytes_sent() == 3
    assert len(list((tmp_path / "cache").glob("*.index"))) == 1


@pytest.mark.parametrize(
    "query", ["id={}", "versionId={}&X-Amz-Signature=a", "sp={}&sig=a", "Expires={}", "token={}"]
)
def test_a_query_that_selects_a_file_shares_nothing(query, web, open_shards):
    web.answer = lambda request: range_of(b'{"id": %d}' % ("=1" in request.path), request)
    urls = [f"{web.url}/a.jsonl?{query.format(number)}" for number in range(2)]
    assert ids(open_shards(urls[0])) + ids(open_shards(urls[1])) == ids(open_shards(urls)) == [0, 1]


@pytest.mark.parametrize("how", ["variable", "option", "no_proxy"])
def test_a_proxy_is_used(how, web, open_shards, monkeypatch):
    with ScriptedServer(web.answer) as proxy:
        address = proxy.url.replace("//", f"//me:{SECRET}@")
        monkeypatch.setenv("no_proxy", "127.0.0.1" if how == "no_proxy" else "")
        monkeypatch.setenv("http_proxy", "" if how == "option" else address)
        options = {"proxy": address} if how == "option" else {}
        assert ids(open_shards(url := f"{web.url}/a%3d.jsonl?b", storage_options=options)) == [0, 1]
    assert not (proxy if how == "no_proxy" else web).requests
    for first in proxy.requests[:1]:
        assert (first.path, first.headers["Proxy-Authorization"]) == (url, BASIC)


def test_tls_is_verified_also_through_a_proxy(open_shards, tmp_path, monkeypatch):
    context, path = certificate(tmp_path)
    with ScriptedServer(partial(range_of, LINES), context) as web, ScriptedServer(None) as proxy:
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED") as caught:
            open_shards(url := f"{web.url}/a.jsonl")
        assert not isinstance(caught.value, ConnectionError)
        for trust in (False, ssl.create_default_context(cafile=path)):
            with nullcontext() if trust else pytest.warns(match="Unverified"):
                assert ids(open_shards(url, storage_options={"ssl": trust})) == [0, 1]
        for name, value in {
            "SSL_CERT_FILE": path,
            "https_proxy": proxy.url,
            "no_proxy": "",
        }.items():
            monkeypatch.setenv(name, str(value))
        assert ids(open_shards(url)) == [0, 1]
        assert proxy.requests[0].command == "CONNECT"


@pytest.mark.parametrize(
    ("options", "header", "value"),
    [
        ({"auth": ("me", SECRET), "timeout": 5, "block_size": 0}, "Authorization", BASIC),
        ({"client_kwargs": {"headers": {"Authorization": BASIC}}}, "Authorization", BASIC),
        ({"cookies": {"a": "b"}, "timeout": aiohttp.ClientTimeout(9)}, "Cookie", "a=b"),
    ],
)
def test_credentials_go_to_their_server_alone(options, header, value, web, open_shards):
    with ScriptedServer(lambda request: Reply(302, {"Location": web.url + request.path})) as first:
        assert ids(open_shards(f"{first.url}/a.jsonl", storage_options=options)) == [0, 1]
    assert {request.headers[header] for request in first.requests} == {value}
    assert {request.headers[header] for request in web.requests} == {None}


def test_an_unknown_option_and_a_loop_are_refused(web, open_shards):
    with pytest.raises(OSError, match=r"no storage option 'connector'.* Leave it out"):
        open_shards(f"{web.url}/a.jsonl", storage_options={"client_kwargs": {"connector": 1}})
    web.answer = lambda request: Reply(302, {"Location": request.path})
    with pytest.raises(OSError, match="redirects more than"):
        open_shards(f"{web.url}/a.jsonl")


@pytest.mark.posix
def test_connections_are_kept_and_not_shared_with_a_fork(folder, open_shards):
    numbers, ports = write_many(folder, "tar", 1), []
    with FileServer(folder) as server:
        server.fault = lambda r: ports.append(r.client_address[1]) if "tar" in r.path else None
        shards = open_shards(f"{server.url}/000.tar")
        ports.clear()
        assert ids([shards[0], shards[49]]) == [0, 49]
        assert len(ports) > len(set(ports)) == 1
        parents, ports[:] = set(ports), []
        loader = seqloader.DataLoader(shards, 10, num_workers=1, multiprocessing_context="fork")
        assert ids_in(loader) == numbers
    assert set(ports) - parents
    assert not set(ports) & parents


@pytest.mark.parametrize("form", ["seconds", "date", "403", "RateLimit"])
def test_retry_after_holds_back_every_thread(form, web, open_shards):
    headers = {
        "date": {"Date": formatdate(1e9, usegmt=True), "Retry-After": formatdate(1e9 + 1)},
        "RateLimit": {"RateLimit": '"resolvers";r=0;t=1'},
    }.get(form, {"Retry-After": 1})
    replies, answer = [Reply(403 if form == "403" else 429, headers)], web.answer
    web.answer = lambda request: replies.pop() if replies else answer(request)
    (other := threading.Thread(target=open_shards, args=[f"{web.url}/a.jsonl"])).start()
    while not storage._held_until:
        time.sleep(0.01)
    assert ids(open_shards(f"{web.url}/b.jsonl")) == [0, 1]
    other.join()
    assert web.requests[1].time - web.requests[0].time >= 1


def test_a_long_wait_is_refused_or_cancelled(web, open_shards):
    web.answer = lambda request: Reply(503, {"Retry-After": 86400})
    with pytest.raises(ConnectionError, match="asks for a pause of 86"):
        open_shards(f"{web.url}/a.jsonl")
    storage._held_until.clear()
    web.answer = lambda request: Reply(503, {"Retry-After": 300})

    def fail():
        while not storage._held_until:
            time.sleep(0.01)
        raise KeyError

    before = set(threading.enumerate())
    with pytest.raises(KeyError):
        threads.map_in_threads(lambda job: job(), [partial(open_shards, web.url), fail])
    for thread in set(threading.enumerate()) - before:
        if thread.name == "seqloader-shards":
            thread.join()
    assert len(web.requests) == 2
