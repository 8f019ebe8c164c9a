"""The size and modification time of whatever files a string names."""

import errno
import hashlib
import os
import re
import stat
import sys
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from seqloader.base.systems import mapped_for_writing
from seqloader.caching.directory import LOCK, MANIFEST, STAMPS, is_build

_MAX_PATH = 4096
_PLACEHOLDER = re.compile(r"[{*?[%]")
_NOT_DATA = re.compile("/(proc|sys)(/.*)?|/dev")
# Windows drops the spaces at the end of a path, so to it ". " is the working directory.
_SEPARATING = "./\\ " if os.name == "nt" else "./"
_LOCK_ENDINGS = ("-lock", ".lock", "-shm")
_FILE_URL = re.compile(
    r"(?:(?:sqlite|duckdb)(?:\+\w+)?:///(?:file:)?|file:(?://(?:localhost)?)?)([^?#]+)"
)
_PAGE_BYTES = 512  # a database's size is a multiple of this

_BLOCK_BYTES = 1 << 20


class Stamp(NamedTuple):
    """A file's size and modification time."""

    folder: str  # the directory that led to it, if it was not named itself
    text: bytes
    is_lock: bool


class FileStamper:
    """Finds the files that strings name, and gives each one's size and modification time.

    Any string may be a path, and a dataset that holds a directory may read any file under it.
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
        self._log = bytearray()  # every stamp, to tell later which file has changed

    def stamps(self, text: str) -> Iterator[Stamp]:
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
            yield self._stamp("", "", root, status)
            # What has been committed to a database may so far be only in its write-ahead log.
            for ending in ("-wal", ".wal") if status.st_size % _PAGE_BYTES == 0 else ():
                if (log := _status(path := os.path.realpath(root) + ending)) and log.st_size:
                    yield self._stamp("", ending, path, log)
        elif stat.S_ISDIR(status.st_mode) and not _NOT_DATA.fullmatch(os.path.realpath(folder)):
            for name, inner in self._under(root, "", status, prefix):
                yield self._stamp(folder, name, os.path.join(root, name), inner)

    def has_seen(self, ending: str) -> bool:
        """Whether it has stamped a file whose name ends so."""
        return os.fsencode(f"{ending}\0") in self._log

    def save(self, build: Path) -> None:
        if self._log:
            (build / STAMPS).write_bytes(zlib.compress(self._log, 1))

    def changes_since(self, build: Path) -> list[str]:
        """In words, the files whose stamps differ from those that were saved in a build."""
        with suppress(OSError, ValueError, zlib.error):
            old, new = _by_path(zlib.decompress((build / STAMPS).read_bytes())), _by_path(self._log)
            edited = [path for path in new if old.get(path, new[path]) != new[path]]
            return [
                *(f"{path} has changed" for path in edited),
                *(f"{path} is new" for path in new if path not in old),
                *(f"{path} is gone" for path in old if path not in new),
            ]
        return []

    def _stamp(self, folder: str, name: str, path: str, status: os.stat_result) -> Stamp:
        numbers = f"{status.st_size} {status.st_mtime_ns}"
        # A mere reader makes an empty write-ahead log.
        is_lock = _is_lock(path) or (path.endswith("-wal") and not status.st_size)
        if not is_lock:
            self._log += os.fsencode(f"{path}\0{numbers}\0")
            if mapped := self._mapped.get((status.st_dev, status.st_ino)):
                self.writable.add(mapped)
        return Stamp(folder, os.fsencode(f"{name} {numbers},"), is_lock)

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


def _by_path(log: bytes | bytearray) -> dict[str, str]:
    items = os.fsdecode(bytes(log)).split("\0")[:-1]
    return dict(zip(items[::2], items[1::2], strict=True))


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


def digest_of(path: str) -> str | None:
    """A digest of a file's contents. It skips holes, as a mapped file may be terabytes of them."""
    digest, position = hashlib.sha256(), 0
    try:
        with open(path, "rb", buffering=0) as file:
            while (position := _next_data(file, position)) >= 0:
                file.seek(position)
                if not (block := file.read(_BLOCK_BYTES)):
                    break
                if block != bytes(len(block)):  # a hole that has been read may be one no longer
                    digest.update(b"%d:" % position + block)
                position += _BLOCK_BYTES
    except OSError:
        return None
    return digest.hexdigest()[:16]


def _next_data(file: FileIO, position: int) -> int:
    """Where the next block that is not a hole begins, or -1 if there is none."""
    try:
        return file.seek(position, os.SEEK_DATA) // _BLOCK_BYTES * _BLOCK_BYTES
    except (AttributeError, OSError) as error:  # Windows and some of macOS's disks do not tell
        return -1 if getattr(error, "errno", None) == errno.ENXIO else position
