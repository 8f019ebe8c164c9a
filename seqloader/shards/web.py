"""Files on a web server, which are read by ranges and listed by the links of a folder's page."""

import html
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urljoin, urlsplit

from seqloader.base.messages import format_bytes
from seqloader.shards.file_systems import Disk, Entry, File, file_from
from seqloader.shards.http_client import Client, Reply, encoded
from seqloader.shards.urls import shown, split_query

# A server that ignores Range sends the start of a file again for each block of it.
_MAX_SIZE_WITHOUT_RANGE = 64_000_000
_LINK = re.compile(r"""<a\s(?:[^<>]*?\s)?href=["']([^"']+)|(https?://[-\w@:%+.~#?&/=]+)""", re.I)


class Web(Disk):
    """A web server. Each reply tells the version that it is from, so none need be asked for."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._client = Client(options)
        self._doubted: set[File] = set()

    def stat(self, url: str) -> File | None:
        # Not HEAD, for which a signed URL is not signed.
        with self._client.get(url, {"Range": "bytes=0-0"}) as reply:
            if reply.response.status == 416:
                return file_from(url, 0, {})
            if _is_page(reply) and urlsplit(reply.url).path[-1:] in "/":
                return None
            if (size := size_in(reply)) is None:
                raise ValueError("its server does not say how long it is. Download it instead")
            return _file_in(reply, url, size)

    def current(self, file: File) -> File | None:
        return self.stat(file.url) if file in self._doubted else file

    def entries(self, folder: str) -> Iterator[Entry]:
        root = split_query(folder)[0].rstrip("/")
        for path in sorted(self._links_in(root) or self._links_in(f"{root}/")):
            name = "/".join(filter(None, path.split("/")))
            yield Entry(name, "folder" if path.endswith("/") else "file")

    def read(self, file: File, start: int, stop: int) -> bytes:
        pieces = []
        while start < stop and (piece := self._read_some(file, start, stop)):
            pieces.append(piece)
            start += len(piece)
        return b"".join(pieces)

    def write(self, url: str, data: bytes) -> None:
        raise ValueError(
            "a web server cannot be written to. Open the folder that it serves, and publish there"
        )

    def _read_some(self, file: File, start: int, stop: int) -> bytes:
        """As much of a range as one reply holds."""
        with self._client.get(self._address(file), {"Range": f"bytes={start}-{stop - 1}"}) as reply:
            response = reply.response
            self._check_version(file, reply)
            if response.status == 416:
                return b""
            sent = re.match(r"bytes (\d+)-(\d+)", response.headers.get("Content-Range", ""), re.I)
            first, end = (int(sent[1]), int(sent[2]) + 1) if sent else (0, stop)
            if first > start or (not sent and file.size > _MAX_SIZE_WITHOUT_RANGE):
                raise ValueError(
                    "its server ignores Range requests, which files over "
                    f"{format_bytes(_MAX_SIZE_WITHOUT_RANGE)} need. Use another server, or "
                    "download the file"
                )
            if response.status == 206 and not sent:
                raise OSError("a partial reply does not say which part it is")
            return response.read(max(0, min(end, stop) - first))[start - first :]

    def _address(self, file: File) -> str:
        return file.url

    def _check_version(self, file: File, reply: Reply) -> None:
        """Note a reply from another version. Its bytes may still be right, as checksums tell."""
        size = size_in(reply)
        if not file.is_still(_file_in(reply, file.url, file.size if size is None else size)):
            self._doubted.add(file)
            if (now := self.stat(file.url)) and file.is_still(now):
                raise OSError("a reply was not from this version of the file")

    def _links_in(self, url: str) -> set[str]:
        """The paths below a folder that its page links to."""
        with self._client.get(url, {}) as reply:
            is_page = _is_page(reply) or "Content-Type" not in reply.response.headers
            page = reply.response.read(decode_content=True) if is_page else b""
        root, paths = shown(url).rstrip("/") + "/", set()
        for href, bare in _LINK.findall(page.decode(errors="ignore")):
            link = re.split("[?#]", urljoin(root, html.unescape(href or bare)))[0]
            for spelling in (root, encoded(root.encode())):
                if link.startswith(spelling) and link[len(spelling) :].strip("/"):
                    paths.add(link[len(spelling) :])
        return paths


def size_in(reply: Reply) -> int | None:
    """The size of the whole file, if a reply tells it."""
    headers = reply.response.headers
    size = headers.get("Content-Range", "").rpartition("/")[2]
    if not size and reply.response.status == 200:
        size = headers.get("Content-Length", "")
    return int(size) if size.isdecimal() else None


def _file_in(reply: Reply, url: str, size: int) -> File:
    tag, time = map(reply.response.headers.get, ("ETag", "Last-Modified"))
    return file_from(url, size, {"ETag": tag, "last_modified": time})


def _is_page(reply: Reply) -> bool:
    return reply.response.headers.get("Content-Type", "").lower().startswith("text/html")
