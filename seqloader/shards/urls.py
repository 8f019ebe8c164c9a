"""Taking URLs apart, and keeping credentials out of whatever is shown or stored.

A secret may lie in a URL's login, in its query, or in any storage option. Messages, indexes and
pickles therefore get a URL by way of `shown`, and options by way of `Access.public`.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

_SERVER = re.compile(r"[A-Za-z][\w+.-]+://[^/?]*")
_LOGIN = re.compile(r"(?<=://)[^/:@\s]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*")
# Each way to sign a URL: the parameters that show it, and all of its own. None selects a file.
_SIGNATURES = [
    (frozenset(marks.split()), re.compile(own))
    for marks, own in {
        "x-amz-signature": "x-amz-(algorithm|credential|date|expires|signedheaders|signature"
        "|security-token|region-set)",
        "x-goog-signature": "x-goog-(algorithm|credential|date|expires|signedheaders|signature)",
        "x-oss-signature": "x-oss-(credential|date|expires|signature(-version)?|security-token)",
        "signature": "signature|expires|policy|key-pair-id|keyname|urlprefix|googleaccessid"
        "|(aws|oss)accesskeyid|(x-amz-)?security-token",
        "sig": "sig|expires",
        "sig sv": "s[vsrpeti]|srt|spr|sip|sk[tesv]|sk[ot]id|s[au]oid|scid|sdd",  # Azure's
    }.items()
]
_HARMLESS_OPTIONS = re.compile("endpoint|region|host|project|profile")
_SECRET_VARIABLES = re.compile(r"(TOKEN|SECRET|PASSWORD|KEY|KEY_ID|CONNECTION_STRING)$")
_PLAIN_RUN = re.compile(r"[\w.~-]{8,}", re.ASCII)  # which no way of escaping changes

# Options are secret unless they are flags or are listed here, since each store has its own.
_PLACES = "endpoint_url", "endpoint", "account_name", "account_host", "host", "port"
_SETTINGS = (
    *("profile", "project", "region", "region_name", "addressing_style", "signature_version"),
    *("max_pool_connections", "connect_timeout", "read_timeout", "max_attempts", "timeout"),
    *("block_size", "default_block_size", "max_concurrency"),
)
_GROUPS = "client_kwargs", "config_kwargs", "s3", "retries"
_GCS_METHODS = "anon", "google_default", "cloud", "cache"  # which gcsfs takes as `token`


def server_of(url: str) -> str:
    """The scheme, login and host of a URL. It is empty for a local path."""
    return found[0] if (found := _SERVER.match(url)) else ""


def is_remote(urls: Iterable[str]) -> bool:
    return any(map(server_of, urls))


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def split_query(url: str) -> tuple[str, str]:
    """A URL, and its query with the question mark. Only HTTP has one."""
    path, mark, query = url.partition("?") if is_http(url) else (url, "", "")
    return path, mark + query


def split_name(url: str) -> tuple[str, str]:
    """The URL of a file's folder, which keeps the query, and its name in that."""
    path, query = split_query(url)
    folder, name = path.rsplit("/", 1) if server_of(url) and "/" in path else os.path.split(path)
    return folder + query, name


def join_name(folder: str, name: str) -> str:
    path, query = split_query(folder)
    return (
        f"{path.removesuffix('/')}/{name}{query}" if server_of(folder) else os.path.join(path, name)
    )


def shown(url: str) -> str:
    """A URL or a path without its password and its query, which may hold a signature."""
    may_hold_secrets = ("@" in url or "?" in url) and server_of(url)
    return _LOGIN.sub("", split_query(url)[0], count=1) if may_hold_secrets else url


def key_of(url: str, *more: object) -> str:
    """A name for the cache, which tells nothing of the URL and outlasts its signature."""
    parts = shown(url), _unsigned(split_query(url)[1]), *more
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _unsigned(query: str) -> str:
    """A query without its signature. Any parameter that is not known may select the file."""
    if not query:
        return query
    named = [(part.partition("=")[0].lower(), part) for part in query[1:].split("&")]
    used = [own for marks, own in _SIGNATURES if marks <= dict(named).keys()]
    kept = [part for name, part in named if not any(own.fullmatch(name) for own in used)]
    return "?" + "&".join(kept) if kept else ""


def without_secrets(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Another library's message, without the secrets of a URL, the options or the environment."""
    text = _QUERY.sub(r"\1", _LOGIN.sub("", text))
    login = server_of(url).partition("://")[2].rpartition("@")[0]
    own = login.partition(":")[2], *re.findall(r"=([^&]{8,})", split_query(url)[1])
    variables = [value for name, value in os.environ.items() if _SECRET_VARIABLES.search(name)]
    secrets = {*own, *map(unquote, own), *_secrets_in([options, variables])}
    for form in sorted({form for each in secrets for form in _forms(each)}, key=len, reverse=True):
        text = text.replace(form, "***") if len(form) > 3 else text
    return text


def _forms(secret: str) -> Iterator[str]:
    """How a message may spell a secret, or what is left of it after any other escaping."""
    data = secret.encode(errors="replace")
    yield from (secret, secret.strip(), repr(secret)[1:-1], repr(data)[2:-1], quote(data, safe=""))
    yield from _PLAIN_RUN.findall(secret)


def _secrets_in(value: object) -> Iterator[str]:
    if isinstance(value, bytes):
        yield from _secrets_in(value.decode("latin-1"))
    elif isinstance(value, str):
        yield from (value, *value.split()[-1:])  # as in "Bearer ..."
    elif isinstance(value, Mapping):
        for name, part in value.items():
            yield from () if _HARMLESS_OPTIONS.search(str(name)) else _secrets_in(part)
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _secrets_in(part)


class Access(NamedTuple):
    """URLs, and the options for their file system."""

    urls: list[str]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return shown(self.urls[0])

    def __repr__(self) -> str:
        return f"<access to {self.name}>"

    def public(self) -> "Access":
        """The same without anything that may be a secret."""
        return Access(list(map(shown, self.urls)), _public(self.options))

    def has_secrets(self) -> bool:
        return any(url != shown(url) for url in self.urls) or not _are_public(self.options)

    def endpoint(self) -> str:
        """The options that say which server is meant."""
        return repr(sorted(_places(_public(self.options))))


def _are_public(options: Mapping[str, object]) -> bool:
    return all(_is_public(name, value) for name, value in options.items())


def _is_public(name: str, value: object) -> bool:
    if isinstance(value, Mapping):
        return (name in _GROUPS or not value) and _are_public(value)
    if isinstance(value, str) and ("@" in value or "?" in value):
        return False
    is_listed = name in _PLACES + _SETTINGS and isinstance(value, str | int | float)
    is_method = name == "token" and isinstance(value, str) and value in _GCS_METHODS
    return value is None or isinstance(value, bool) or is_listed or is_method


def _public(options: Mapping[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for name, value in options.items():
        if name in _GROUPS and isinstance(value, Mapping):
            kept[name] = _public(value)
        elif _is_public(name, each := shown(value) if isinstance(value, str) else value):
            kept[name] = each
    return kept


def _places(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _places(value)
        elif name in _PLACES and value is not None:
            yield f"{name}={value}"
