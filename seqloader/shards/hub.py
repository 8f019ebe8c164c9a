"""Files on the Hugging Face Hub, which allows only some hundred calls of its API in five minutes.

Its file system lists a whole folder to examine one file, and reads megabytes ahead. So it is used
to list each folder once, and the files are read as those of any web server.
"""

import hashlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from huggingface_hub import hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from seqloader.shards.file_systems import Entry, File, Remote, bare_tag
from seqloader.shards.http_client import Reply
from seqloader.shards.urls import split_name
from seqloader.shards.web import Web, size_in


class Hub(Web):
    """The Hub. A folder is listed again only if a reply hints that one of its files has changed."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._api = Remote(url, options)
        super().__init__({"headers": build_hf_headers(token=self._api.system.token)})
        self._listings: dict[str, dict[str, Entry]] = {}
        self._looked_up: set[tuple[File, str, int | None]] = set()
        self._lock = threading.RLock()  # or each thread would make the same call

    def stat(self, url: str) -> File | None:
        place = self._resolved(url)
        if not (place.path if hasattr(place, "bucket_id") else place.path_in_repo):
            return None
        folder, name = split_name(url.rstrip("/"))
        if (entry := self._listing(folder).get(name)) is None:
            raise FileNotFoundError("there is no such file")
        return entry.file and entry.file._replace(url=url)

    def entries(self, folder: str) -> Iterator[Entry]:
        return iter(self._listing(folder).values())

    def write(self, url: str, data: bytes) -> None:
        self._api.write(url, data)
        self._listings.pop(split_name(url)[0], None)

    def _listing(self, folder: str) -> dict[str, Entry]:
        with self._lock:
            if (folder := folder.rstrip("/")) not in self._listings:
                self._listings[folder] = {each.name: each for each in self._api.entries(folder)}
            return self._listings[folder]

    def _resolved(self, url: str) -> Any:
        with self._lock:  # the first for each repository asks whether it exists
            return self._api.system.resolve_path(url)

    def _address(self, file: File) -> str:
        place, endpoint = self._resolved(file.url), self._api.system.endpoint
        if hasattr(place, "bucket_id"):
            return f"{endpoint}/buckets/{place.bucket_id}/resolve/{quote(place.path)}"
        return hf_hub_url(
            place.repo_id,
            place.path_in_repo,
            repo_type=place.repo_type,
            revision=place.revision,
            endpoint=endpoint,
        )

    def _check_version(self, file: File, reply: Reply) -> None:
        headers, size = reply.first_headers, size_in(reply)
        tag = bare_tag(headers.get("X-Linked-ETag") or headers.get("ETag", ""))
        names = {tag, _pointer_id(tag, file.size), headers.get("X-Xet-Hash")}
        if size in (None, file.size) and (not tag or names & file.tags()):
            return
        with self._lock:
            if (file, tag, size) not in self._looked_up:
                self._listings.pop(split_name(file.url)[0], None)
                self._doubted.add(file)
                self._looked_up.add((file, tag, size))


def _pointer_id(sha256: str, size: int) -> str:
    """Git's name for a large file's pointer. A listing gives that, and a reply the file's hash."""
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n"
    blob = f"blob {len(pointer)}\0{pointer}".encode()
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest()
