"""The folder that holds fetched blocks and indexes, within one limit for all processes.

An entry's room is reserved under a lock before it is fetched. It is written under another name, at
its full size, and then renamed. Its time says when it was last wanted, and whoever has it mapped
holds a shared lock, so that it is not deleted in use.

The processes share nothing but this folder, so any of them may die at any time. One file notes how
much room is free, and each new process checks that note by counting the entries.
"""

import errno
import mmap
import os
import re
import secrets
import struct
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import IO

from zlib_ng.zlib_ng import crc32  # several times as quick as the standard one

from seqloader.base.messages import add_note, format_bytes
from seqloader.base.stored import stored_as
from seqloader.base.systems import file_lock, make_private_folder, try_lock, when_not_in_use
from seqloader.compat.released import add_old_names

# After each entry's contents: the start and the end of their CRC-32, and when it was last right.
_TRAILER = struct.Struct("<IId")
TRAILER_BYTES = _TRAILER.size
_OUR_FILE = re.compile(r"[0-9a-f]{32}\.(block|index|[0-9a-f]{8}\.part)")
_ROOM, _ROOM_BYTES = "room", 64
_INDEX_SECONDS = 30 * 24 * 3600  # how far ahead an index is dated, so that it outlasts blocks
_WAIT_SECONDS = 120


@stored_as("CacheFullError")
class CacheFullError(OSError):
    """Raised when a block of a shard does not fit within the `cache_limit` of `open_shards`."""


class EntryWriter:
    """Writes an entry, and keeps its checksum. That may go on from one of the bytes before it."""

    closed = False  # pyarrow asks

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._first_crc = self.crc = 0

    def restart(self, crc: int = 0) -> None:
        self._file.seek(0)
        self._first_crc = self.crc = crc

    def write(self, data: bytes | memoryview) -> None:
        self.crc = crc32(data, self.crc)
        self._file.write(data)

    def finish(self) -> None:
        self._file.write(_TRAILER.pack(self._first_crc, self.crc, time.time()))


# Gives a place to write that many bytes to. Called again, it gives the same place at a new size.
Create = Callable[[int], EntryWriter]
LetGo = Callable[[], object]  # unmaps this process's blocks, so that they can be deleted


class Cache:
    """A folder of entries, each called by 32 hex digits and `.block` or `.index`.

    A block's name is a hash of its file's URL and version and of its range, so an entry never goes
    out of date: it only stops being asked for.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder
        self.limit = limit
        self._opened_at = time.time()
        self._has_counted = False

    def view(self, name: str) -> memoryview | None:
        """An entry's contents, or None if it is missing. It stays until the view is dropped."""
        path = os.path.join(self.folder, name)
        try:
            with open(path, "r+b", buffering=0) as file:
                if not try_lock(file, shared=True) or not os.fstat(file.fileno()).st_nlink:
                    return None
                if (size := file.seek(0, os.SEEK_END) - TRAILER_BYTES) >= 0:
                    whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
                    first, crc, checked_at = _TRAILER.unpack(whole[size:])
                    if self._opened_at <= checked_at <= time.time():
                        return whole[:size]
                    # Nothing is synced, so a loss of power may have spoilt an earlier run's entry.
                    if crc32(whole[:size], first) == crc and checked_at:
                        file.seek(size)
                        file.write(_TRAILER.pack(first, crc, time.time()))
                        return whole[:size]
                    del whole
            os.unlink(path)
        except FileNotFoundError:
            pass
        return None

    def touch(self, name: str) -> bool:
        """Mark an entry as wanted now, and return whether it is there."""
        now = time.time() + (_INDEX_SECONDS if name.endswith(".index") else 0)
        try:
            os.utime(os.path.join(self.folder, name), (now, now))
        except FileNotFoundError:
            return False
        return True

    def get(
        self, name: str, make: Callable[[Create], object], let_go: LetGo = object
    ) -> memoryview:
        """An entry, which one process makes if need be. `let_go` is called if room is short."""
        while (view := self.view(name)) is None:
            with self.locked(name[:2]):
                if not self.touch(name):
                    self._add(name, make, let_go=let_go)
        return view

    def add_ahead(self, name: str, make: Callable[[Create], object], wanted_at: float) -> None:
        """Make an entry unless another process is, or one that was wanted since then must go."""
        with self.locked(name[:2], timeout=0):
            if not self.touch(name):
                self._add(name, make, older_than=wanted_at)

    def update(self, name: str, change: Callable[[bytes | None], bytes]) -> None:
        """Replace an entry by a function of it."""
        with self.locked(name[:2]):
            data = change(self.read(name))
            self._add(name, lambda create: create(len(data)).write(data))

    def read(self, name: str) -> bytes | None:
        view = self.view(name) if self.touch(name) else None
        return None if view is None else bytes(view)

    def trim(self) -> int:
        """Come within the limit, which may have been higher before, and return the bytes held."""
        with self.locked(_ROOM):
            return self.limit - self._free_up(0, float("inf"))

    def locked(self, name: str, timeout: float = -1) -> AbstractContextManager[None]:
        """Hold a lock, or raise `TimeoutError`. It ends with its holder, however that ends."""
        if not os.path.isdir(folder := os.path.join(self.folder, "locks")):
            make_private_folder(self.folder)
            os.makedirs(folder, exist_ok=True)  # as open as the cache, for those who share it
        return file_lock(os.path.join(folder, name), timeout)

    def _add(
        self,
        name: str,
        make: Callable[[Create], object],
        older_than: float | None = None,
        let_go: LetGo = object,
    ) -> None:
        part = self.folder / f"{name[:32]}.{secrets.token_hex(4)}.part"
        try:
            with ExitStack() as stack:
                writer = None

                def create(size: int) -> EntryWriter:
                    nonlocal writer
                    self._reserve(part, size + TRAILER_BYTES, older_than, let_go)
                    if writer is None:
                        writer = EntryWriter(stack.enter_context(open(part, "r+b")))
                        stack.callback(writer.finish)
                    return writer

                make(create)
            with self.locked(_ROOM):  # or a count of the folder could miss both names
                when_not_in_use(lambda: part.replace(self.folder / name))
                self.touch(name)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                add_note(error, f"The disk of {self.folder} is full. Pass a lower cache_limit.")
            raise
        finally:
            part.unlink(missing_ok=True)

    def _reserve(self, part: Path, size: int, older_than: float | None, let_go: LetGo) -> None:
        """Give a file that size, once there is room. With `older_than`, it does not wait."""
        deadline = time.monotonic() + _WAIT_SECONDS
        more = max(0, size - part.stat().st_size) if part.exists() else size
        while size + _ROOM_BYTES <= self.limit:
            with self.locked(_ROOM):
                if (free := self._known_room()) < more:
                    free = self._free_up(more, older_than or float("inf"), part.name)
                if free >= more:
                    self._note_room(free - more)
                    with open(part, "ab") as file:
                        file.truncate(size)
                    return
            if older_than is not None or time.monotonic() > deadline:
                break
            let_go()
            time.sleep(0.01)
        raise CacheFullError(
            f"There is no room for {format_bytes(size)} in {self.folder}, beside what is being "
            f"read. Pass a cache_limit higher than {format_bytes(max(self.limit, 2 * size))}."
        )

    def _known_room(self) -> int:
        """Bytes that are sure to be free. The note is never raised but by counting the files."""
        with suppress(OSError, ValueError):
            limit, free = map(int, (self.folder / _ROOM).read_bytes().split())
            return free + min(0, self.limit - limit) if self._has_counted else 0
        return 0

    def _note_room(self, free: int) -> None:
        with open(os.open(self.folder / _ROOM, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(f"{self.limit} {free}".encode().ljust(_ROOM_BYTES))

    def _free_up(self, size: int, older_than: float, own_part: str = "") -> int:
        """Delete entries, the oldest first, until there is room. Return how much there is."""
        entries, now = [], time.time()
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                if _OUR_FILE.fullmatch(entry.name) and not self._was_abandoned(entry, own_part):
                    entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        free = self.limit - _ROOM_BYTES - sum(held for _, held, _ in entries)
        in_indexes = sum(held for wanted_at, held, _ in entries if wanted_at > now)
        if in_indexes + size + _ROOM_BYTES <= self.limit:
            older_than = min(older_than, now)
        # A little extra spares the cache from being counted for every block.
        wanted = size + self.limit // 16 if free < size else size
        for wanted_at, held, path in sorted(entries):
            if free < wanted and wanted_at < older_than and not path.endswith(".part"):
                free += held * _delete_if_unused(path)
        self._has_counted = True
        self._note_room(free)
        return free

    def _was_abandoned(self, entry: os.DirEntry[str], own_part: str) -> bool:
        """Whether it is the part of a writer that has died, in which case it is deleted."""
        if entry.name.endswith(".part") and entry.name != own_part:
            lock = entry.name[:2]
            with (
                suppress(TimeoutError),
                nullcontext() if lock == own_part[:2] else self.locked(lock, 0),
            ):
                os.unlink(entry.path)
                return True
        return False


def _delete_if_unused(path: str) -> bool:
    with suppress(FileNotFoundError, PermissionError):  # Windows refuses if it is mapped
        with open(path, "r+b") as file:
            if not try_lock(file, shared=False):
                return False
            if sys.platform != "win32":
                os.unlink(path)
                return True
        os.unlink(path)
        return True
    return False


add_old_names(__name__)
