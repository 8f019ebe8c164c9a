"""The files that a dataset reads: finding them from its strings, and noticing that they change.

A dataset rarely says which files it opens, so any string that names a file or a folder is taken to
be a source. Their sizes and times of modification go into the fingerprint, and `SourceFiles`
watches for what those miss.
"""

import os
import re
import stat
import sys
import time
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from seqloader.base.file_stamps import Doubt, FileStamp, are_unchanged, digests_of, seconds_to_read
from seqloader.base.systems import mapped_for_writing
from seqloader.caching.directory import (
    LOCK,
    MANIFEST,
    STAMPS,
    begun_at,
    is_build,
    write_if_possible,
)

_MAX_PATH = 4096
_PLACEHOLDER = re.compile(r"[{*?[%]")
_NOT_DATA = re.compile("/(proc|sys)(/.*)?|/dev")
# Windows drops the spaces at the end of a path, so to it ". " is the working directory.
_SEPARATING = "./\\ " if os.name == "nt" else "./"
_LOCK_ENDINGS = ("-lock", ".lock", "-shm")
_FILE_URL = re.compile(
    r"(?:(?:sqlite|duckdb)(?:\+\w+)?:///(?:file:)?|file:(?://(?:localhost)?)?)([^?#]+)"
)
_DIGEST_SECONDS, _DIGEST_SHARE = 1, 0.25  # what digests may take: so long, and so much of a build
_PAGE_BYTES = 512  # a database's size is a multiple of this


class Found(NamedTuple):
    """A file that a string has led to."""

    folder: str  # the directory that led to it, if it was not named itself
    text: bytes  # its name, size and time of modification, for the fingerprint
    is_lock: bool


class FileFinder:
    """Finds the files that strings name, and notes each in `sources`.

    A dataset that holds a directory may read any file under it, so those all count. Each directory
    is walked only once, however many strings lead to it.
    """

    def __init__(self) -> None:
        self.writable: set[str] = set()  # those whose time cannot be trusted
        self._mapped = {
            (status.st_dev, status.st_ino): path
            for path in mapped_for_writing()
            if (status := _status(path))
        }
        self._walked: set[tuple[int, int | str, str]] = set()
        self._listings: dict[tuple[int, int | str], list[str]] = {}
        self.sources = SourceFiles()

    def files_at(self, text: str) -> Iterator[Found]:
        """One for each file that `text` leads to."""
        if len(text) > _MAX_PATH:
            return
        if url := _FILE_URL.match(text):
            text = unquote(url[1])
        folder, prefix, status = text, "", _status(text)
        # Such as "images/{}.png", "images/*" or "images/a_".
        if status is None and ("/" in text or os.sep in text):
            folder, prefix = os.path.split(_PLACEHOLDER.split(text, 1)[0])
            status = _status(folder)
        # Dots and slashes alone are separators, far more often than they are a dataset's root.
        if status is None or not folder.strip(_SEPARATING):
            return
        root = os.path.expanduser(folder)
        if stat.S_ISREG(status.st_mode):
            yield self._found("", "", root, status)
            # What has been committed to a database may so far be only in its write-ahead log.
            for ending in ("-wal", ".wal") if status.st_size % _PAGE_BYTES == 0 else ():
                if (log := _status(path := os.path.realpath(root) + ending)) and log.st_size:
                    yield self._found("", ending, path, log)
        elif stat.S_ISDIR(status.st_mode) and not _NOT_DATA.fullmatch(os.path.realpath(folder)):
            for name, inner in self._under(root, "", status, prefix):
                yield self._found(folder, name, os.path.join(root, name), inner)

    def _found(self, folder: str, name: str, path: str, status: os.stat_result) -> Found:
        numbers = f"{status.st_size} {status.st_mtime_ns}"
        # A mere reader makes an empty write-ahead log.
        is_lock = _is_lock(path) or (path.endswith("-wal") and not status.st_size)
        if not is_lock:
            # SQLite sets its log's owner at each connection, which moves the ctime.
            stamp = FileStamp.of(status)
            is_log = path.endswith("-wal")
            self.sources.add(path, stamp._replace(ctime=stamp.mtime) if is_log else stamp)
            if mapped := self._mapped.get((status.st_dev, status.st_ino)):
                self.writable.add(mapped)
        return Found(folder, os.fsencode(f"{name} {numbers},"), is_lock)

    def _under(
        self, root: str, folder: str, status: os.stat_result, prefix: str = ""
    ) -> Iterator[tuple[str, os.stat_result]]:
        # Some of Windows's network drives give every folder the number 0.
        inode = status.st_dev, status.st_ino or os.path.realpath(os.path.join(root, folder))
        if (*inode, prefix) in self._walked:
            return
        self._walked.add((*inode, prefix))
        if inode not in self._listings:
            self._listings[inode] = _listing(os.path.join(root, folder))
        names = self._listings[inode]
        for name in names[bisect_left(names, prefix) : bisect_left(names, prefix + chr(0x10FFFF))]:
            path = os.path.join(folder, name)
            if (inner := _status(os.path.join(root, path))) is None:
                continue
            if stat.S_ISDIR(inner.st_mode):
                yield from self._under(root, path, inner)
            elif stat.S_ISREG(inner.st_mode):
                yield path, inner


class SourceFiles:
    """The stamps of the files that a dataset reads, which a build keeps in `stamps.zlib`.

    The fingerprint has each file's size and time of modification. This notices one that has been
    replaced with both kept. To tell that from a `chmod` it needs a digest of the old bytes, which a
    build takes once it has run for long enough to be worth it. A dataset may name far more files
    than it reads, and then building again is quicker than reading them all.

    The stored form is each path and its stamp, all ended by NUL, and then the digests.
    """

    def __init__(self) -> None:
        self._log = bytearray()  # a fraction of a dict's size, for millions of files
        self._digests: bytes = b""  # in the order of the paths, each followed by a comma
        self._seconds_to_read = 0.0
        self._inherited: dict[str, str] = {}  # digests by path

    def add(self, path: str, stamp: FileStamp) -> None:
        self._log += os.fsencode(f"{path}\0{stamp}\0")
        self._seconds_to_read += seconds_to_read([stamp.size])

    def has_name_ending(self, ending: str) -> bool:
        return os.fsencode(f"{ending}\0") in self._log

    def save(self, build: Path) -> None:
        if self._log:
            (build / STAMPS).write_bytes(self._stored_form())

    def add_digests(self, build: Path, began: float) -> None:
        """Take and save the digests, if that is quick beside the build so far."""
        allowed = _DIGEST_SECONDS + _DIGEST_SHARE * (time.monotonic() - began)
        if self._digests or not self._log or self._seconds_to_read > allowed:
            return
        stamps = _by_path(self._log)
        taken = digests_of([path for path in stamps if path not in self._inherited])
        found = (self._inherited.get(path) or next(taken) for path in stamps)
        digests = (
            digest if (status := _status(path)) and FileStamp.of(status) == stamps[path] else ""
            for path, digest in zip(stamps, found, strict=True)
        )
        self._digests = "".join(f"{digest}," for digest in digests).encode()
        write_if_possible(build / STAMPS, self._stored_form())

    def inherit_digests(self, build: Path, replaced: set[str]) -> None:
        """Take over an earlier build's digests, so that only new files are read for theirs."""
        (log, digests), stamps = _saved_in(build), _by_path(self._log)
        for path, digest in zip(_by_path(log), digests.decode().split(","), strict=False):
            if digest and path not in replaced:
                self._inherited[path] = digest
        sizes = [stamp.size for path, stamp in stamps.items() if path not in self._inherited]
        self._digests, self._seconds_to_read = b"", seconds_to_read(sizes)

    def changes_since(self, build: Path) -> list[str]:
        """In words, the files that are new or gone, or have another size or time."""
        old, new = _by_path(_saved_in(build)[0]), _by_path(self._log)
        if not old:
            return []
        return [
            *(
                f"{path} has changed"
                for path in new
                if old.get(path, new[path])[:2] != new[path][:2]
            ),
            *(f"{path} is new" for path in new if path not in old),
            *(f"{path} is gone" for path in old if path not in new),
        ]

    def replaced_since(self, build: Path) -> list[str]:
        """The files that may have other bytes, of a build whose fingerprint matches.

        If there are none, the build gets their new stamps, so that they are read only once.
        """
        log, saved_digests = _saved_in(build)
        if log == self._log:
            self._digests = saved_digests
            return []
        old, new, began = _by_path(log), _by_path(self._log), begun_at(build)
        digests = dict(zip(old, saved_digests.decode().split(","), strict=False))
        replaced, doubts = [], []
        for path, now in new.items():
            if path not in old or not old[path].ctime:  # so the build's own time must do
                replaced += [path] if now.ctime > began else []
            elif old[path] != now:
                doubts.append(Doubt(path, old[path], now, digests.get(path, "")))
        verdicts = zip(doubts, are_unchanged(doubts), strict=True)
        replaced += [doubt.path for doubt, is_unchanged in verdicts if not is_unchanged]
        if not replaced and new.keys() >= old.keys():
            if saved_digests:
                self._digests = "".join(f"{digests.get(path, '')}," for path in new).encode()
            write_if_possible(build / STAMPS, self._stored_form())
        return replaced

    def _stored_form(self) -> bytes:
        return zlib.compress(self._log + self._digests, 1)


def _saved_in(build: Path) -> tuple[bytes, bytes]:
    """The stamps and the digests that a build has."""
    try:
        log, end, digests = zlib.decompress((build / STAMPS).read_bytes()).rpartition(b"\0")
    except (OSError, zlib.error):
        return b"", b""
    return log + end, digests


def _by_path(log: bytes | bytearray) -> dict[str, FileStamp]:
    items = os.fsdecode(bytes(log)).split("\0")[:-1]
    return dict(zip(items[::2], map(FileStamp.parse, items[1::2]), strict=True))


def names_here() -> set[str]:
    """What the working directory holds, in lower case, as some file systems ignore case."""
    with suppress(OSError):
        return {name.casefold() for name in os.listdir()}
    return set()


def _is_lock(path: str) -> bool:
    """Whether it is a file that mere readers write to, as LMDB's, SQLite's and filelock's do."""
    if path.endswith(_LOCK_ENDINGS):
        return any(os.path.exists(path[: -len(end)]) for end in _LOCK_ENDINGS if path.endswith(end))
    return path.endswith(("/lock.mdb", f"{os.sep}lock.mdb"))


def _listing(folder: str) -> list[str]:
    """A folder's sorted names, without code, hidden files or a cache's own."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return []
    ignored = {LOCK, "__pycache__", *([MANIFEST] if any(map(is_build, names)) else [])}
    return [
        name
        for name in names
        if not (name in ignored or name.startswith(".") or name.endswith(".py") or is_build(name))
    ]


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(os.path.expanduser(path) if path[:2] in ("~/", f"~{os.sep}") else path)
    except (OSError, ValueError):
        return None


def write_back(path: str) -> None:
    """Flush a file, so that the next edit through any process's map changes its time.

    The kernel sets the time only when a clean page is written to.
    """
    mode = "r+b" if sys.platform == "win32" else "rb"  # Windows flushes only for a writer
    with suppress(OSError), open(path, mode) as file:
        os.fsync(file.fileno())
