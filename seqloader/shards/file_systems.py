"""Files and their versions, and one attempt at listing, examining or reading them.

There is a class for the disk and one for fsspec's file systems, beside `Web` and `Hub`. None of
them tries again after a fault, which is the job of `Storage`.

A file's version is all that its file system offers for telling a change, which HTTP calls
validators: tags that follow the contents, times and inodes. Indexes and cached blocks are valid for
one version only.
"""

import os
import stat
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from seqloader.base.file_stamps import FileStamp
from seqloader.base.messages import import_extra
from seqloader.shards.faults import reply_in
from seqloader.shards.urls import join_name, shown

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
_RIGHTS, _BESIDE_CTIME = frozenset({"rights"}), frozenset({"mtime", "inode"})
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

    def has_version(self, version: str, by_inode: bool) -> bool:
        """Whether a version agrees in each validator that both have. Listings give fewer."""
        keys = _VALIDATORS if by_inode else _TAGS | _TIMES
        if version == self.version or _agree(self.version, version, keys):
            return True
        return bare_tag(version) in self.tags()  # 0.1.0's indexes hold only that

    def tags(self) -> set[str]:
        return {value for name, value in _validators_in(self.version).items() if name in _TAGS}

    def on_disk(self) -> FileStamp:
        """The stamp of a local file."""
        found = _validators_in(self.version)
        return FileStamp(self.size, *(int(found.get(name, 0)) for name in FileStamp._fields[1:]))

    def has_new_rights(self, now: "File") -> bool:
        """Whether a `chmod`, a `chown` or a hard link accounts for all that differs."""
        keeps_the_rest = self.size == now.size and _agree(self.version, now.version, _BESIDE_CTIME)
        return bool(keeps_the_rest) and _agree(self.version, now.version, _RIGHTS) is False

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
    validators, stamps = _keys_in(tuple(info))
    lines, shows_change = [], False
    for name, key in validators:
        if value := info[key]:
            lines.append(f"{name}={value}")
            shows_change |= name not in _INODES
    stamp = next(filter(None, map(info.get, stamps)), "")
    return File(url, size, "\n".join(lines) if shows_change else "", str(stamp))


def bare_tag(tag: str) -> str:
    """An ETag without its quotes and its mark of weakness, which come and go for one file.

    Versions and stamps keep the form in which they came, since stored keys are made of them.
    """
    return tag.removeprefix("W/").strip('"')


def _validators_in(version: str) -> dict[str, str]:
    pairs = (line.partition("=") for line in version.split("\n"))
    return {name: bare_tag(value) for name, _, value in pairs}


@lru_cache
def _keys_in(keys: tuple[str, ...]) -> tuple[list[tuple[str, str]], list[str]]:
    """The keys that are validators, each after our name for it, and those that are stamps."""
    names = {key.lower().replace("_", "").replace("-", ""): key for key in keys}
    validators = sorted((name, key) for name, key in names.items() if name in _VALIDATORS)
    return validators, [key for key in _STAMPS if key in keys]


def _agree(first: str, second: str, keys: frozenset[str]) -> bool | None:
    """Whether two versions agree in those keys, or None if they have none of them in common."""
    ours, theirs = _validators_in(first), _validators_in(second)
    shared = keys & ours.keys() & theirs.keys()
    return all(ours[key] == theirs[key] for key in shared) if shared else None


class Entry(NamedTuple):
    """What the listing of a folder says of one name in it."""

    name: str
    kind: Literal["file", "folder", "link"]
    file: File | None = None  # if it gives the size and the version


def local_file(path: str, status: os.stat_result) -> File:
    """A file on disk. Its version is its `FileStamp`, and then what else moves its ctime."""
    size, mtime, ctime, inode = FileStamp.of(status)
    rights = f"{status.st_mode:o} {status.st_uid} {status.st_gid} {status.st_nlink}"
    return File(
        path, size, f"ctime={ctime}\ninode={inode}\nmtime={mtime}\nrights={rights}", str(mtime)
    )


class Disk:
    """The local file system. fsspec's does not follow links to folders."""

    def stat(self, url: str) -> File | None:
        """A file as it is now, or None for a folder."""
        status = os.stat(url)
        return None if stat.S_ISDIR(status.st_mode) else local_file(url, status)

    def current(self, file: File) -> File | None:
        """The version that the reads of a file so far may have come from."""
        return self.stat(file.url)

    def entries(self, folder: str) -> Iterator[Entry]:
        with os.scandir(folder) as found:
            for each in found:
                is_link = each.is_symlink()
                yield Entry(each.name, "link" if is_link else "folder" if each.is_dir() else "file")

    def read(self, file: File, start: int, stop: int) -> bytes:
        with open(file.url, "rb") as opened:
            opened.seek(start)
            return opened.read(stop - start)

    def write(self, url: str, data: bytes) -> None:
        with open(draft := f"{url}.{os.getpid()}.part", "wb") as opened:
            opened.write(data)
        os.replace(draft, url)


class Remote(Disk):
    """A file system of fsspec's."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._fsspec = import_extra("fsspec", "shards", "Reading from a URL")
        if is_s3 := url.startswith(("s3://", "s3a://")):  # its own retries ignore Retry-After
            config = {"retries": {"total_max_attempts": 1}, **(options.get("config_kwargs") or {})}
            options = {**options, "config_kwargs": config}
        # One from fsspec's cache would be finalised in a fork, and close its parent's sockets.
        self.system, _ = self._fsspec.core.url_to_fs(
            url, **{**options, "skip_instance_cache": True}
        )
        if is_s3:
            self.system.retries = 1

    def stat(self, url: str) -> File | None:
        path = self._fsspec.core.strip_protocol(url)
        for stale in (path, path.rpartition("/")[0]):  # adlfs would answer from a listing
            self.system.invalidate_cache(stale)
        info = self.system.info(url)
        return None if info["type"] == "directory" else file_from(url, int(info["size"]), info)

    def entries(self, folder: str) -> Iterator[Entry]:
        root = self._fsspec.core.strip_protocol(folder).rstrip("/")
        self.system.invalidate_cache(root)
        for info in self.system.ls(root or "/", detail=True):
            if (path := info["name"].strip("/")) == root.strip("/"):
                continue  # an object that marks the folder itself
            name = path.rpartition("/")[2]
            if info["type"] == "file":
                file = file_from(join_name(folder, name), int(info["size"]), info)
                yield Entry(name, "file", file)
            else:
                yield Entry(name, "folder" if info["type"] == "directory" else "link")

    def read(self, file: File, start: int, stop: int) -> bytes:
        try:
            return bytes(self.system.cat_file(file.url, start=start, end=stop))
        except Exception as error:
            if reply_in(error)[0] != 416:  # a range past the end
                raise
            return b""

    def write(self, url: str, data: bytes) -> None:
        self.system.pipe_file(url, data)
