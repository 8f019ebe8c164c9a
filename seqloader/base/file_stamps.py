"""Telling whether a file on disk still has the bytes that it had, without reading it if possible.

The sample cache, the image cache and the shards all keep a `FileStamp` of each of their files.
Another size or time of modification means that the file has changed. But `cp -p` and `rsync -t`
keep both, so a stamp also has the time of the last change of status (ctime), which no program can
set back, and the inode. Those two also move for harmless reasons, such as `chmod`, a new hard link
or a remount. So they only raise a doubt, which the file's bytes then settle.
"""

import errno
import hashlib
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import FileIO
from typing import NamedTuple, Self

_BLOCK_BYTES = 1 << 20
_THREADS, _FILES_AT_ONCE = 8, 1024
_BYTES_PER_SECOND, _FILES_PER_SECOND = 1e9, 20_000  # of taking digests on a local disk


class FileStamp(NamedTuple):
    """What `os.stat` says of a file's version. Times are in nanoseconds."""

    size: int
    mtime: int
    ctime: int = 0  # 0 in a cache that recorded only the first two
    inode: int = 0

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*map(int, text.replace(":", " ").split()))

    def __str__(self) -> str:
        return f"{self.size} {self.mtime}:{self.ctime}:{self.inode}"


class Doubt(NamedTuple):
    """A file whose stamp is not the one that was recorded."""

    path: str
    then: FileStamp
    now: FileStamp
    digest: str  # of the bytes that it had then, or "" if none was taken


def are_unchanged(doubts: Sequence[Doubt]) -> list[bool]:
    """Whether each file is known to have the bytes that it had."""
    do_inodes_count = inodes_count([doubt.now.size for doubt in doubts])

    def verdict(doubt: Doubt) -> bool | None:
        then, now = doubt.then, doubt.now
        if (then.size, then.mtime) != (now.size, now.mtime):
            return False
        if then.ctime == now.ctime and (then.inode == now.inode or not do_inodes_count):
            return True
        return None if doubt.digest else False

    verdicts = list(map(verdict, doubts))
    unsettled = [number for number, each in enumerate(verdicts) if each is None]
    digests = digests_of([doubts[number].path for number in unsettled])
    for number, digest in zip(unsettled, digests, strict=True):
        verdicts[number] = digest == doubts[number].digest
    return list(map(bool, verdicts))


def inodes_count(sizes: Collection[int]) -> bool:
    """Whether a new inode alone is a reason to read files of these sizes again.

    Many mounts hand out new inodes each time. Other files have the same ctime only if they were
    written in the same tick of the clock, as small ones may be and a large dataset cannot.
    Windows gives the time of creation as ctime, so there the inode is all that shows a replacement.
    """
    return sys.platform == "win32" or seconds_to_read(sizes) < 1


def seconds_to_read(sizes: Collection[int]) -> float:
    """An estimate of what the digests of files of these sizes cost."""
    return sum(sizes) / _BYTES_PER_SECOND + len(sizes) / _FILES_PER_SECOND


def digests_of(paths: Sequence[str]) -> Iterator[str]:
    """`digest_of` each file, with a few read side by side.

    A file that this process has locked gets none. Closing it would release the lock, by which a
    database such as SQLite keeps other processes from damaging it.
    """
    locked = _locked_inodes() if paths else set()

    def digest(path: str) -> str:
        with suppress(OSError):
            if not (locked and os.stat(path).st_ino in locked):
                return digest_of(path)
        return ""

    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(paths), _FILES_AT_ONCE):
            yield from pool.map(digest, paths[start : start + _FILES_AT_ONCE])


def digest_of(path: str) -> str:
    """A digest of a file's contents, or "" if it cannot be read.

    It skips holes, as a mapped file may be terabytes of them.
    """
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
        return ""
    return digest.hexdigest()[:16]


def _next_data(file: FileIO, position: int) -> int:
    """Where the next block that is not a hole begins, or -1 if there is none."""
    try:
        return file.seek(position, os.SEEK_DATA) // _BLOCK_BYTES * _BLOCK_BYTES
    except (AttributeError, OSError) as error:  # Windows and some of macOS's disks do not tell
        return -1 if getattr(error, "errno", None) == errno.ENXIO else position


def _locked_inodes() -> set[int]:
    """The files on which this process may hold a POSIX lock. Only Linux tells which it does."""
    with suppress(OSError), open("/proc/locks") as locks:
        rows = [line.split() for line in locks]
        ours = ["POSIX", str(os.getpid())]
        return {int(row[5].rpartition(":")[2]) for row in rows if [row[1], row[4]] == ours}
    opened = set()
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with suppress(OSError):
            opened.add(os.fstat(int(name)).st_ino)
    return opened
