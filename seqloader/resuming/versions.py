"""The format version that every saved state carries."""

from collections.abc import Iterable, Mapping
from typing import Any

VERSION = 1


def check_version(state: Any, owner: str, keys: Iterable[str]) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"This state has version {version}, which is newer than the version {VERSION} that "
            "this seqloader reads. Upgrade seqloader."
        )
    if version != VERSION or not set(keys) <= state.keys():
        raise ValueError(
            f"This is not a state of seqloader's {owner}. Pass what its state_dict() returned, "
            "with the same wrappers around the loader as there were then."
        )
