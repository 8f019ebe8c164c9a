"""What gives access to shards, and the part of it that a stored pickle may hold."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from seqloader.shards.urls import shown

# Options are secret unless they are flags or are listed here, since each store has its own.
_PLACES = "endpoint_url", "endpoint", "account_name", "account_host", "host", "port"
_SETTINGS = (
    *("profile", "project", "region", "region_name", "addressing_style", "signature_version"),
    *("max_pool_connections", "connect_timeout", "read_timeout", "max_attempts", "timeout"),
    *("block_size", "default_block_size", "max_concurrency"),
)
_GROUPS = "client_kwargs", "config_kwargs", "s3", "retries"
_GCS_METHODS = "anon", "google_default", "cloud", "cache"  # which gcsfs takes as `token`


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
