"""Telling one version of a file from the next, by the validators that its file system gives."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from seqloader.shards.urls import shown

# The keys of fsspec's `info`, in lower case and without "_" or "-". A tag follows the contents.
_TAGS = frozenset({
    *("etag", "generation", "versionid", "rev", "commit", "lastcommit", "blobid", "oid", "cid"),
    *("sha", "sha1", "sha256", "hex", "hash", "xethash", "contenthash", "checksum", "crc32c"),
    *("md5", "md5hash", "md5checksum", "contentmd5"),
})  # fmt: skip
# Times of creation and of access are left out, since neither says when a file was written.
_TIMES = frozenset({
    *("mtime", "ctime", "lastmodified", "lastmodifiedtime", "modified", "modify", "modifiedat"),
    *("modifiedtime", "modificationtime", "servermodified", "updated", "updatedat"),
})  # fmt: skip
_INODES = frozenset({"ino", "inode", "fileid"})
_VALIDATORS = _TAGS | _TIMES | _INODES
# Published indexes and pickles hold the first of these, so the list is part of their formats.
_STAMPS = (
    *("ETag", "etag", "generation", "blob_id"),
    *("LastModified", "last_modified", "mtime", "created"),
)


class File(NamedTuple):
    """One version of a file."""

    url: str  # or an absolute path. It may hold credentials.
    size: int
    version: str  # a line of name=value for each validator, or "" if none would show a change
    stamp: str  # its main validator, which is the same from any machine

    @property
    def name(self) -> str:
        return shown(self.url)

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def has_version(self, version: str) -> bool:
        """Whether a version agrees in each validator that both have. Listings give fewer."""
        return version == self.version or _agree(self.version, version, _VALIDATORS) is True

    def is_still(self, now: "File") -> bool:
        """Whether it can still be read in this run.

        Tags decide where there are any, since replicas differ in times. Inodes are left out, since
        a mounted bucket hands out new ones as it goes.
        """
        by_tags = _agree(self.version, now.version, _TAGS)
        is_same = _agree(self.version, now.version, _TIMES) if by_tags is None else by_tags
        return now.size == self.size and is_same is not False


def file_from(url: str, size: int, info: Mapping[str, object]) -> File:
    """A file, from what its file system says of it."""
    found = [(name, info[key]) for name, key in _validator_keys(tuple(info)) if info[key]]
    shows_change = any(name not in _INODES for name, _ in found)
    version = "\n".join([f"{name}={value}" for name, value in found]) if shows_change else ""
    return File(url, size, version, str(next(filter(None, map(info.get, _STAMPS)), "")))


def validators_in(version: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in version.split("\n"))


@lru_cache
def _validator_keys(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """The keys that are validators, each after our name for it."""
    names = {key.lower().replace("_", "").replace("-", ""): key for key in keys}
    return sorted((name, key) for name, key in names.items() if name in _VALIDATORS)


def _agree(first: str, second: str, keys: frozenset[str]) -> bool | None:
    """Whether two versions agree in those keys, or None if they have none of them in common."""
    ours, theirs = validators_in(first), validators_in(second)
    shared = keys & ours.keys() & theirs.keys()
    return all(ours[key] == theirs[key] for key in shared) if shared else None
