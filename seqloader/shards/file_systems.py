"""One attempt at listing, examining or reading files: on disk, through fsspec, or over HTTP."""

import errno
import glob
import os
import re
import stat
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from seqloader.extras import import_extra
from seqloader.reports import format_bytes
from seqloader.shards.urls import is_http, server_of, shown, split_query

# What tells one version of a file from the next, in the words of the various file systems.
_VERSION_FIELDS = (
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
    version: str

    @property
    def name(self) -> str:
        return shown(self.url)

    def __repr__(self) -> str:
        return f"<{self.name}>"


class Disk:
    """The local file system. fsspec's does not follow links to folders."""

    def stat(self, url: str) -> File | None:
        """A file as it is now, or None for a folder."""
        status = os.stat(url)
        is_folder = stat.S_ISDIR(status.st_mode)
        return None if is_folder else File(url, status.st_size, str(status.st_mtime_ns))

    def find(self, folder: str, pattern: str) -> Iterator[tuple[str, File | None]]:
        """The files that match a pattern under a folder, with what the listing says of each."""
        for path in glob.iglob(os.path.join(glob.escape(folder), pattern), recursive=True):
            if not os.path.isdir(path):
                yield path, None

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
        return None if info["type"] == "directory" else self._file(url, info)

    def find(self, folder: str, pattern: str) -> Iterator[tuple[str, File | None]]:
        self._system.invalidate_cache()
        folder, query = split_query(folder)
        root = self._fsspec.core.strip_protocol(folder).rstrip("/")
        for path, info in self._system.glob(f"{root}/{pattern}", detail=True).items():
            if info["type"] != "directory":
                url = folder.rstrip("/") + path[len(root) :] + query
                yield url, None if is_http(url) else self._file(url, info)

    def read(self, file: File, start: int, stop: int) -> bytes:
        try:
            return bytes(self._system.cat_file(file.url, start=start, end=stop))
        except OSError as error:
            if error.errno != errno.EINVAL:  # which s3fs raises for a range past the end
                raise
            return b""

    def write(self, url: str, data: bytes) -> None:
        self._system.pipe_file(url, data)

    def _file(self, url: str, info: Mapping[str, Any]) -> File:
        version = next(filter(None, map(info.get, _VERSION_FIELDS)), "")
        return File(url, int(info["size"]), str(version))


class Http(Remote):
    """A web server. fsspec reads whole replies, and takes any failure for a missing file."""

    def stat(self, url: str) -> File | None:
        found: File | None = self._run(self._stat, url)
        return found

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
                return File(url, 0, "")
            reply.raise_for_status()
            if reply.content_type == "text/html" and reply.url.path.endswith("/"):
                return None
            size = reply.headers.get("Content-Length", "")
            if reply.status == 206:
                size = reply.headers.get("Content-Range", "").rpartition("/")[2]
                await reply.read()  # which keeps the connection
            if not size.isdigit():
                raise ValueError("its server does not say how long it is. Download it instead")
            version = reply.headers.get("ETag") or reply.headers.get("Last-Modified", "")
            return File(url, int(size), version)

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
