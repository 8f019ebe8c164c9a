"""GET requests with a user's options, the environment's proxies, and URLs exactly as they are.

The client is urllib3, which blocks and reads a reply straight into one buffer. aiohttp takes the
GIL for each piece of it, and two or three times the CPU. obstore takes no less CPU, and does not
hand over a failed reply's Retry-After.
"""

import os
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from http.cookiejar import CookieJar
from netrc import NetrcParseError, netrc
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode, urljoin, urlsplit
from urllib.request import Request, getproxies, proxy_bypass

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from seqloader.shards.urls import is_http, server_of, shown

_SILENCE_SECONDS = 15
_MAX_REDIRECTS = 10
_KEPT_CONNECTIONS = 32  # to each server
_DRAINED_BYTES = 65_536  # of a reply that is not wanted, in order to keep its connection
_TARGET = ":target"
_OPTIONS = (
    *("headers", "auth", "cookies", "params", "proxy", "proxy_auth", "proxy_headers", "ssl"),
    *("verify_ssl", "ssl_context", "server_hostname", "timeout", "max_redirects", "trust_env"),
)
# These tune fsspec's and aiohttp's own reading and listing, or ask for what is done anyway.
_IGNORED = (
    *("block_size", "cache_type", "cache_options", "simple_links", "same_scheme", "encoded"),
    *("use_listings_cache", "listings_expiry_time", "max_paths", "skip_instance_cache"),
    *("allow_redirects", "raise_for_status", "asynchronous", "loop", "batch_size", "version"),
    *("read_bufsize", "max_line_size", "max_field_size", "max_headers", "read_until_eof"),
    *("auto_decompress", "requote_redirect_url", "skip_auto_headers", "connector_owner"),
    *("read_timeout", "conn_timeout", "trace_configs", "trace_request_ctx"),
)


class StatusError(Exception):
    """A reply that tells of a failure."""

    def __init__(self, reply: urllib3.BaseHTTPResponse) -> None:
        said = reply.headers.get("X-Error-Message", reply.reason)
        super().__init__(f"{reply.status} {said}")
        self.status, self.headers = reply.status, reply.headers


class Reply(NamedTuple):
    """The reply to a request, after any redirects."""

    response: urllib3.BaseHTTPResponse
    url: str
    first_headers: Mapping[str, str]  # of the server that was asked


class _Connection(HTTPConnection):
    """Takes its target from a header, since urllib3 would respell it and log its signature."""

    def request(  # type: ignore[override]
        self, method: str, url: str, *, headers: Mapping[str, str], **options: Any
    ) -> None:
        target = server_of(url) + (headers := dict(headers)).pop(_TARGET)
        super().request(method, target, headers=headers, **options)


class _SecureConnection(_Connection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection  # type: ignore[assignment]


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection  # type: ignore[assignment]


class Client:
    """The connections of one process, which its threads share."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        session = options.get("client_kwargs") or {}
        given = {**session, **options}
        self._options = options = {name: each for name, each in given.items() if each is not None}
        if unknown := options.keys() - {*_OPTIONS, *_IGNORED, "client_kwargs"}:
            raise ValueError(
                f"HTTP has no storage option {min(unknown)!r}, and is not read by aiohttp. Leave "
                f"it out, and say what it was for with these: {', '.join(_OPTIONS)}"
            )
        self._headers = urllib3.HTTPHeaderDict(session.get("headers") or {})
        self._headers.update(options.get("headers") or {})
        self._headers["Accept-Encoding"] = "identity"
        if auth := options.get("auth"):
            self._headers.update(urllib3.make_headers(basic_auth=f"{auth[0]}:{auth[1]}"))
        if cookies := {**(session.get("cookies") or {}), **dict(options.get("cookies") or {})}:
            self._headers["Cookie"] = "; ".join(f"{name}={cookies[name]}" for name in cookies)
        timeout = options.get("timeout")
        if not isinstance(timeout, int | float | None):  # aiohttp's ClientTimeout
            timeout = timeout.sock_read or timeout.total
        self._timeout = timeout or _SILENCE_SECONDS
        self._managers: dict[str, urllib3.PoolManager] = {}
        self._jar = CookieJar()  # for those that servers set

    @contextmanager
    def get(self, url: str, headers: Mapping[str, str]) -> Iterator[Reply]:
        """A reply whose body is yet to be read. A failure raises `StatusError`, but for a 416."""
        (sent := self._headers.copy()).update(headers)
        if params := self._options.get("params"):
            query = params if isinstance(params, str) else urlencode(params, doseq=True)
            url += "?&"["?" in url] + query
        first_headers = None
        for _ in range((most := self._options.get("max_redirects") or _MAX_REDIRECTS) + 1):
            if login := _login_in(url):
                sent.update(urllib3.make_headers(basic_auth=login))
            response = self._send(url, sent)
            first_headers = first_headers or response.headers
            try:
                if not (location := response.get_redirect_location()):
                    if response.status >= 300 and response.status != 416:
                        raise StatusError(response)
                    yield Reply(response, url, first_headers)
                    return
            finally:
                _release(response)
            # http.client has decoded the header's bytes as Latin-1.
            before, url = url, urljoin(url, encoded(location.encode("latin-1")))
            if not is_http(url):
                raise ValueError("it redirects to something other than HTTP")
            if server_of(shown(url)) != server_of(shown(before)):
                sent.discard("Authorization")
                sent.discard("Cookie")
        raise ValueError(f"it redirects more than {most} times")

    def _send(self, url: str, headers: urllib3.HTTPHeaderDict) -> urllib3.BaseHTTPResponse:
        server = server_of(shown(url))
        target = encoded(url[len(server_of(url)) :].partition("#")[0].encode())
        if server not in self._managers:
            self._managers.setdefault(server, self._manager_for(server))
        headers, request = headers.copy(), Request(shown(url))
        if "Authorization" not in headers:
            headers.update(urllib3.make_headers(basic_auth=self._netrc_login(server)))
        self._jar.add_cookie_header(request)
        if cookies := request.get_header("Cookie"):
            headers["Cookie"] = "; ".join([*headers.getlist("Cookie"), cookies])
        response = self._managers[server].urlopen(
            "GET",
            f"{server}/",
            headers={**headers, _TARGET: "/" + target.removeprefix("/")},
            redirect=False,
            retries=False,
            preload_content=False,
            decode_content=False,
        )
        self._jar.extract_cookies(response, request)  # type: ignore[arg-type]
        return response

    def _netrc_login(self, url: str) -> str | None:
        """Only if it is asked for, since a default login would spoil every signed URL."""
        with suppress(OSError, NetrcParseError):
            if self._options.get("trust_env"):
                found = netrc(os.environ.get("NETRC")).authenticators(urlsplit(url).hostname or "")
                return found and f"{found[0] or found[1]}:{found[2]}"
        return None

    def _manager_for(self, server: str) -> urllib3.PoolManager:
        settings: dict[str, Any] = {"maxsize": _KEPT_CONNECTIONS, "timeout": self._timeout}
        scheme, _, host = server.partition("://")
        if scheme == "https":
            settings["ssl_context"] = self._tls
            settings["cert_reqs"] = self._tls.verify_mode
            settings["server_hostname"] = self._options.get("server_hostname")
        proxy = self._options.get("proxy")
        if not proxy and self._options.get("trust_env", True) and not proxy_bypass(host):
            proxy = getproxies().get(scheme)
        if proxy:
            proxy = str(proxy) if "://" in str(proxy) else f"http://{proxy}"
            auth = self._options.get("proxy_auth")
            login = ":".join(auth[:2]) if auth else _login_in(proxy) or self._netrc_login(proxy)
            headers = urllib3.make_headers(proxy_basic_auth=login)
            headers.update(self._options.get("proxy_headers", {}))
            manager: urllib3.PoolManager = urllib3.ProxyManager(
                shown(proxy), proxy_headers=headers, **settings
            )
        else:
            manager = urllib3.PoolManager(**settings)
        manager.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}
        return manager

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        options = self._options
        given = options.get("ssl", options.get("ssl_context", options.get("verify_ssl")))
        if isinstance(given, ssl.SSLContext):
            return given
        if not isinstance(given, bool | None):
            raise TypeError("the storage option ssl must be False or an ssl.SSLContext")
        context = ssl.create_default_context()
        if given is False:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def encoded(url: bytes) -> str:
    """A URL with escapes for what cannot be sent. All else stays, since it may be signed."""
    return quote(re.sub(rb"%(?![0-9A-Fa-f]{2})", b"%25", url), safe="%/:?#[]@!$&'()*+,;=|")


def _login_in(url: str) -> str | None:
    parts = urlsplit(url)
    if parts.username is None:
        return None
    return unquote(f"{parts.username}:{parts.password or ''}", "latin-1")


def _release(response: urllib3.BaseHTTPResponse) -> None:
    if response.length_remaining is not None and response.length_remaining <= _DRAINED_BYTES:
        response.drain_conn()
    response.close()  # which closes its connection only if some of it is unread
    response.release_conn()
