"""Files and their versions, and one attempt at listing, examining or reading them.

There is a class for the disk, one for fsspec's file systems and one for HTTP. None of them tries
again after a fault, which is the job of `Storage`.

A file's version is all that its file system offers for telling a change, which HTTP calls
validators: tags that follow the contents, times and inodes. Indexes and cached blocks are valid for
one version only.
"""

import errno
import os
import re
import stat
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from seqloader.base.file_stamps import FileStamp
from seqloader.base.messages import format_bytes, import_extra
from seqloader.shards.urls import is_http, join_name, server_of, shown, split_query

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

_SILENCE_SECONDS = 15
# A server that ignores Range sends the start of a file again for each block of it.
_MAX_SIZE_WITHOUT_RANGE = 64_000_000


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

    def has_version(self, version: str, by_inode: bool = True) -> bool:
        """Whether a version agrees in each validator that both have. Listings give fewer."""
        keys = _VALIDATORS if by_inode else _TAGS | _TIMES
        return version == self.version or _agree(self.version, version, keys) is True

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


def _validators_in(version: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in version.split("\n"))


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
        # One from fsspec's cache would be finalised in a fork, and close its parent's sockets.
        self._system, _ = self._fsspec.core.url_to_fs(
            url, **{**options, "skip_instance_cache": True}
        )

    def stat(self, url: str) -> File | None:
        self._system.invalidate_cache(self._fsspec.core.strip_protocol(url))
        info = self._system.info(url)
        return None if info["type"] == "directory" else file_from(url, int(info["size"]), info)

    def entries(self, folder: str) -> Iterator[Entry]:
        root = self._fsspec.core.strip_protocol(folder).rstrip("/")
        self._system.invalidate_cache(root)
        for info in self._system.ls(root or "/", detail=True):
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
            return bytes(self._system.cat_file(file.url, start=start, end=stop))
        except OSError as error:
            if error.errno != errno.EINVAL:  # which s3fs raises for a range past the end
                raise
            return b""

    def write(self, url: str, data: bytes) -> None:
        self._system.pipe_file(url, data)


class Http(Remote):
    """A web server. fsspec reads whole replies, and takes any failure for a missing file."""

    def stat(self, url: str) -> File | None:
        found: File | None = self._run(self._stat, url)
        return found

    def entries(self, folder: str) -> Iterator[Entry]:
        root = split_query(folder)[0].rstrip("/")
        for link in self._system.ls(root, detail=False):
            path = re.split("[?#]", link[len(root) :])[0]
            if name := "/".join(part for part in path.split("/") if part not in ("", ".")):
                yield Entry(name, "folder" if path.endswith("/") else "file")

    def read(self, file: File, start: int, stop: int) -> bytes:
        data: bytes = self._run(self._read, file, start, stop)
        return data

    def write(self, url: str, data: bytes) -> None:
        raise ValueError(
            "a web server cannot be written to. Open the folder that it serves, and publish there"
        )

    def _run(self, request: Any, *arguments: Any) -> Any:
        return self._fsspec.asyn.sync(self._system.loop, request, *arguments)

    async def _get(self, url: str, start: int, stop: int) -> Any:
        aiohttp = import_extra("aiohttp", "shards", "Reading over HTTP")
        timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
        options = {"timeout": timeout, **self._system.kwargs, "auto_decompress": False}
        ours = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        options["headers"] = {**options.get("headers", {}), **ours}
        session = await self._system.set_session()
        return await session.get(self._system.encode_url(url), **options)

    async def _stat(self, url: str) -> File | None:
        # Not HEAD, for which a signed URL is not signed.
        async with await self._get(url, 0, 1) as reply:
            if reply.status == 416:
                return file_from(url, 0, {})
            reply.raise_for_status()
            if reply.content_type == "text/html" and reply.url.path.endswith("/"):
                return None
            size = reply.headers.get("Content-Length", "")
            if reply.status == 206:
                size = reply.headers.get("Content-Range", "").rpartition("/")[2]
                await reply.read()  # which keeps the connection
            if not size.isdigit():
                raise ValueError("its server does not say how long it is. Download it instead")
            tag, time = map(reply.headers.get, ("ETag", "Last-Modified"))
            return file_from(url, int(size), {"ETag": tag, "last_modified": time})

    async def _read(self, file: File, start: int, stop: int) -> bytes:
        async with await self._get(file.url, start, stop) as reply:
            if reply.status == 416:
                return b""
            reply.raise_for_status()
            sent = re.match(r"bytes (\d+)-", reply.headers.get("Content-Range", ""))
            first = int(sent[1]) if sent else 0
            if first > start or (reply.status != 206 and file.size > _MAX_SIZE_WITHOUT_RANGE):
                raise ValueError(
                    "its server ignores Range requests, which files over "
                    f"{format_bytes(_MAX_SIZE_WITHOUT_RANGE)} need. Use another server, or "
                    "download the file"
                )
            pieces, left = [], stop - first
            while left and (piece := await reply.content.read(left)):
                pieces.append(piece)
                left -= len(piece)
            return b"".join(pieces)[start - first :]


def file_system_for(url: str, options: Mapping[str, Any]) -> Disk:
    if not server_of(url):
        return Disk()
    return (Http if is_http(url) else Remote)(url, options)
