"""Storage options as users pass them: those of aiohttp, and tokens that were read carelessly."""

import base64
import json
import ssl
import traceback
from contextlib import nullcontext
from functools import partial
from urllib.parse import quote

import aiohttp
import pytest

from seqloader.shards.urls import without_secrets
from tests.shards import stores
from tests.shards.files import SECRET, ids
from tests.shards.stores import Reply, ScriptedServer, certificate, range_of

LINES = b'{"id": 0}\n{"id": 1}\n'
BASIC = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()


@pytest.fixture
def web():
    with ScriptedServer(partial(range_of, LINES)) as running:
        yield running


@pytest.mark.parametrize("store", ["http", "hub", "s3", "s3 from the environment"])
def test_a_token_with_a_newline_is_refused_unseen(store, web, open_shards, monkeypatch, caplog):
    token, files = f"{SECRET}\n", {"a.jsonl": LINES}
    url, options = "s3://box/data/", {"endpoint_url": web.url}
    web.answer = partial(stores.hub if store == "hub" else stores.s3, files)
    if store == "http":
        url, options = f"{web.url}/a.jsonl", {"headers": {"Authorization": f"Bearer {token}"}}
    elif store == "hub":
        url, options = "hf://datasets/me/box/data/", {"token": token, "endpoint": web.url}
    elif store == "s3":
        options |= {"key": "dummy", "secret": "dummy", "token": token}
    else:
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        monkeypatch.setenv("AWS_SESSION_TOKEN", token)
    monkeypatch.setenv("SEQLOADER_RETRY_SECONDS", "1")
    with pytest.raises(OSError, match=r"line break.*\.strip\(\)") as caught:
        open_shards(url, storage_options=options)
    assert type(caught.value) is OSError  # a fault that was tried again is a ConnectionError
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize(
    "escape", [repr, ascii, json.dumps, quote, lambda s: repr(repr(s.encode()))]
)
@pytest.mark.parametrize("secret", ["Sesame1234\n", "Sesame1234/é'\\Sesame5678 "])
def test_a_secret_is_hidden_however_it_is_escaped(secret, escape, monkeypatch):
    text = f"refused {escape(secret)}"
    for given in (secret, secret.encode()):
        assert "Sesame" not in without_secrets(text, "s3://box", {"token": given})
    monkeypatch.setenv("HF_TOKEN", secret)
    assert "Sesame" not in (hidden := without_secrets(text, "hf://box", {}))
    assert hidden.startswith("refused ")


def test_a_cookie_that_a_redirect_sets_goes_back_to_its_host_alone(web, open_shards):
    def answer(request):
        if request.headers["Cookie"] == "mine=1; its=2":
            return Reply(302, {"Location": web.url.replace("127.0.0.1", "localhost") + "/a.jsonl"})
        return Reply(302, {"Location": request.path, "Set-Cookie": "its=2; Path=/"})

    with ScriptedServer(answer) as gate:
        shards = open_shards(f"{gate.url}/a.jsonl", storage_options={"cookies": {"mine": 1}})
        assert ids(shards) == [0, 1]
    assert {request.headers["Cookie"] for request in web.requests} == {None}


@pytest.mark.parametrize(
    ("host", "options", "sent"),
    [
        ("127.0.0.1", {"client_kwargs": {"trust_env": True}}, BASIC),
        ("127.0.0.1", {"trust_env": True, "headers": {"authorization": "mine"}}, "mine"),
        ("127.0.0.1", {}, None),
        ("localhost", {"trust_env": True}, None),
    ],
)
def test_netrc_is_used_if_asked_for(host, options, sent, web, open_shards, tmp_path, monkeypatch):
    (path := tmp_path / "netrc").write_text(f"machine {host} login me password {SECRET}\n")
    monkeypatch.setenv("NETRC", str(path))
    assert ids(open_shards(f"{web.url}/a.jsonl", storage_options=options)) == [0, 1]
    assert {request.headers["Authorization"] for request in web.requests} == {sent}


def test_options_of_a_proxy_and_of_redirects(web, open_shards):
    def answer(request):
        if request.path.count("x") < 15:
            return Reply(302, {"Location": request.path + "x"})
        return range_of(LINES, request)

    options = {"max_redirects": 20, "client_kwargs": {"read_bufsize": 2**20, "connector": None}}
    with ScriptedServer(answer) as proxy:
        options |= {"proxy": proxy.url, "proxy_auth": ("me", SECRET), "proxy_headers": {"A": "b"}}
        options["timeout"] = aiohttp.ClientTimeout(9)
        assert ids(open_shards(f"{web.url}/a.jsonl?q", storage_options=options)) == [0, 1]
    sent = {(each.headers["Proxy-Authorization"], each.headers["A"]) for each in proxy.requests}
    assert sent == {(BASIC, "b")}


def test_the_older_names_of_ssl(open_shards, tmp_path):
    context, path = certificate(tmp_path)
    trusting = {"ssl_context": ssl.create_default_context(cafile=path)}
    with ScriptedServer(partial(range_of, LINES), context) as web:
        for options in ({"verify_ssl": False}, trusting):
            with nullcontext() if options is trusting else pytest.warns(match="Unverified"):
                assert ids(open_shards(f"{web.url}/a.jsonl", storage_options=options)) == [0, 1]
        with pytest.raises(OSError, match="mismatch"):
            open_shards(web.url, storage_options=trusting | {"server_hostname": "other"})
