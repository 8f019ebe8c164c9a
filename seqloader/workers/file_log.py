"""Noting the files that an epoch's early batches read, to tell later whether they still hold.

The log is in shared memory, since the trainer must read it while a worker is still in a job.
"""

import os
import struct
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from seqloader.compat.systems import mapped_for_writing
from seqloader.workers import open_files
from seqloader.workers.shared_memory import Segment

Stamp = tuple[int, int, int]  # a file's inode, size and time of change

_LOG_BYTES = 1 << 20  # for each worker
_MAX_FILES_UNDER = 1000  # of all the folders that a dataset names
_END = struct.Struct("q")  # where the entries end, or `_FULL`
_ENTRY = struct.Struct("QQQI")  # a stamp, and the length of the path that follows
_FULL = -1
_MISSING: Stamp = 0, 0, 0
_LISTINGS = "os.listdir", "os.scandir"
_NOT_DATA = "/proc/", "/sys/", "/dev/"


def stamp_of(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return _MISSING
    # A copy can keep the old modification time, and on Windows the other is that of creation.
    return status.st_ino % 2**64, status.st_size, (status.st_mtime_ns + status.st_ctime_ns) % 2**64


def _with_parts(paths: Iterable[str]) -> Iterator[str]:
    """The paths, with a database's write-ahead log, and the first files under the folders."""
    folders = []
    for path in paths:
        yield path
        if os.path.isfile(path):
            yield f"{path}-wal"
        elif os.path.isdir(path) and not os.path.join(path, "").startswith(_NOT_DATA):
            folders.append(path)
    for folder in folders:
        yield from islice(_under(folder), _MAX_FILES_UNDER // len(folders))


def _under(folder: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            yield entry.path
            if entry.is_dir(follow_symlinks=False):
                yield from _under(entry.path)


def _inodes_mapped() -> set[int]:
    """The inodes of the files that we may edit through a map, which need not change their times."""
    return {stamp_of(path)[0] for path in mapped_for_writing()} - {0}


class FilesRead:
    """The trainer's record of the files that one speculative epoch depends on."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._stamps = {path: stamp_of(path) for path in _with_parts(set(paths))}
        self._mapped = _inodes_mapped()
        self._logs: list[Segment] = []
        self._is_complete = True

    def new_log(self) -> Segment | None:
        """Memory in which one worker is to note what it opens."""
        try:
            log = Segment.create(_LOG_BYTES)
            _END.pack_into(log.buffer, 0, _END.size)
        except OSError:
            self._is_complete = False
            return None
        self._logs.append(log)
        return log

    def why_stale(self) -> str | None:
        """Why what was read may be out of date, or None if no file has changed."""
        ends = [_END.unpack_from(log.buffer)[0] for log in self._logs]
        if _FULL in ends or not self._is_complete:
            return "there was no room to note the files that the first batches read"
        logged = {each for pair in zip(self._logs, ends, strict=True) for each in _entries(*pair)}
        stamps = [*logged, *self._stamps.items()]
        mapped = self._mapped | _inodes_mapped() if any(stamp[0] for _, stamp in stamps) else ()
        for path, stamp in stamps:
            if stamp[0] in mapped:
                return f"{path} is mapped for writing, and so may change between epochs"
            if stamp_of(path) != stamp:
                return f"{path} has changed between epochs"
        return None


def _entries(log: Segment, end: int) -> Iterator[tuple[str, Stamp]]:
    place = _END.size
    while place < end:
        inode, size, time, length = _ENTRY.unpack_from(log.buffer, place)
        place += _ENTRY.size + length
        yield os.fsdecode(log.buffer[place - length : place]), (inode, size, time)


class FileLogger:
    """Notes the files and folders that a worker reads, for as long as it has a log."""

    def __init__(self) -> None:
        self._log: Segment | None = None
        self._noted: set[str] = set()
        self._lock = threading.RLock()  # the dataset may have threads
        self._is_hooked = False

    def write_to(self, log: Segment | None) -> None:
        with self._lock:
            self._log, self._noted = log, set()
        if log is None:
            return
        log.close_descriptor()
        for path in open_files.paths_being_read():
            self._note(path)
        if not self._is_hooked:
            self._is_hooked = True
            sys.addaudithook(self._on_event)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._log is None:
            return
        is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_read or event in _LISTINGS:
            with suppress(TypeError, OSError):  # a descriptor, or a working directory that is gone
                self._note(os.path.abspath(os.fsdecode(arguments[0] or ".")))

    def _note(self, path: str) -> None:
        with self._lock:
            if self._log is None or path in self._noted or path.startswith(_NOT_DATA):
                return
            self._noted.add(path)
            name, buffer = os.fsencode(path), self._log.buffer
            entry = _ENTRY.pack(*stamp_of(path), len(name)) + name
            (start,) = _END.unpack_from(buffer)
            if (end := start + len(entry)) > len(buffer):
                self._log, end = None, _FULL
            else:
                buffer[start:end] = entry
            _END.pack_into(buffer, 0, end)  # last, so that the trainer never reads half an entry
