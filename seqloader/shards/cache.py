"""The folder that holds fetched blocks and indexes, within one limit for all processes.

That limit is the highest of those that the running processes claim. An entry is written in a
`Lease` of its name, which is first given room and at last renamed. Its time says when it was last
wanted, and whoever has it mapped holds a shared lock, so that it is not deleted in use.

The processes share nothing but this folder, so any of them may die or be suspended at any time.
One file notes how much room is free, and each new process checks that note by counting the entries.
"""

import errno
import mmap
import os
import re
import struct
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Self

from zlib_ng.zlib_ng import crc32  # several times as quick as the standard one

from seqloader.base.messages import add_note, format_bytes
from seqloader.base.stored import stored_as
from seqloader.base.systems import try_lock
from seqloader.compat.released import add_old_names
from seqloader.shards.leases import (
    LAPSE_SECONDS,
    Claim,
    Lease,
    clear_if_abandoned,
    delete_unless_wanted,
    highest_claim,
    keep_fresh,
    set_time,
)

# After each entry's contents: the start and the end of their CRC-32, and when it was last right.
_TRAILER = struct.Struct("<IId")
TRAILER_BYTES = _TRAILER.size
_ENTRY = re.compile(r"[0-9a-f]{32}\.(block|index|[0-9a-f]{8}\.part)")
_LEASE = re.compile(r"[0-9a-f]{32}\.((block|index)\.part|scan)")
_ROOM, _ROOM_BYTES = "room", 64
_INDEX_SECONDS = 30 * 24 * 3600  # how far ahead an index is dated, so that it outlasts blocks
_OLD_PART_SECONDS = 3600  # for which an earlier release may be writing a `.part` among the entries
_WAIT_SECONDS = 120
_claims: weakref.WeakValueDictionary[tuple[Path, int], Claim] = weakref.WeakValueDictionary()


@stored_as("CacheFullError")
class CacheFullError(OSError):
    """Raised when a block of a shard does not fit within the `cache_limit` of `open_shards`."""


class EntryWriter:
    """Writes an entry, and keeps its checksum. That may go on from one of the bytes before it."""

    closed = False  # pyarrow asks

    def __init__(self, file: FileIO) -> None:
        self._file = file
        self._first_crc = self.crc = 0

    def restart(self, crc: int = 0) -> None:
        self._file.seek(0)
        self._first_crc = self.crc = crc

    def write(self, data: bytes | memoryview) -> None:
        self.crc = crc32(data, self.crc)
        self._put(data)

    def finish(self) -> None:
        self._put(_TRAILER.pack(self._first_crc, self.crc, time.time()))

    def _put(self, data: bytes | memoryview) -> None:
        rest = memoryview(data).cast("B") if len(data) else b""
        while rest:  # one call writes 2 GB at most, and less as a disk fills
            rest = rest[self._file.write(rest) :]


# Gives a place to write that many bytes to. Called again, it gives the same place at a new size.
Create = Callable[[int], EntryWriter]
Make = Callable[[Create], object]
LetGo = Callable[[], object]  # unmaps this process's blocks, so that they can be deleted


@dataclass
class _Room:
    """The bytes that are sure to be free under some limit."""

    limit: int = 0
    free: int = 0

    @classmethod
    def parse(cls, note: bytes) -> Self:
        with suppress(ValueError):
            limit, free = map(int, note.split())
            return cls(limit, free)
        return cls()


class Cache:
    """A folder of entries, each called by 32 hex digits and `.block` or `.index`.

    A block's name is a hash of its file's URL and version and of its range, so an entry never goes
    out of date: it only stops being asked for.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self._leases = folder, os.path.join(folder, "locks")
        self._opened_at = time.time()
        self._has_counted = False
        self._oldest: list[tuple[float, str]] = []  # by the last count, with the next to go last
        try:
            self.limit = limit
        except OSError as error:
            add_note(error, f"The cache in {folder} cannot be written. Pass another cache_dir.")
            raise

    @property
    def limit(self) -> int:
        """What this object claims. While it lives, no other holds the folder to less."""
        return self._limit

    @limit.setter
    def limit(self, limit: int) -> None:
        claim = _claims.get((self.folder, limit))
        if claim is None or not os.path.exists(claim.path):
            with self._room_lease():  # or it could be seen before it is locked
                claim = _claims[self.folder, limit] = Claim(self._leases, limit)
        self._limit, self._claim = limit, claim

    def view(self, name: str) -> memoryview | None:
        """An entry's contents, or None if it is missing. The view lasts even if the entry goes."""
        try:
            with FileIO(os.path.join(self.folder, name), "r+") as file:
                try_lock(file, shared=True)  # if that fails it is being deleted, but is still right
                whole = self._mapped(name, file)
                size = len(whole) - TRAILER_BYTES
                first, crc, checked_at = _TRAILER.unpack(whole[size:])
                if self._opened_at <= checked_at <= time.time():
                    return whole[:size]
                # Nothing is synced, so a loss of power may have spoilt an earlier run's entry.
                if crc32(whole[:size], first) == crc and checked_at:
                    file.seek(size)
                    file.write(_TRAILER.pack(first, crc, time.time()))
                    self.touch(name)  # as the write has undone an index's dating ahead
                    return whole[:size]
        except FileNotFoundError:
            return None
        except (ValueError, struct.error):  # it is cut short
            pass
        whole = memoryview(b"")  # Windows deletes no file that is mapped
        self.drop(name)
        return None

    def touch(self, name: str) -> bool:
        """Mark an entry as wanted now, and return whether it is there."""
        ahead = _INDEX_SECONDS if name.endswith(".index") else 0
        return set_time(os.path.join(self.folder, name), time.time() + ahead)

    def get(self, name: str, make: Make, let_go: LetGo = object) -> memoryview:
        """An entry, which one process makes if need be. `let_go` is called if room is short."""
        while (view := self.view(name)) is None:
            with self.lease(f"{name}.part", f"fetch a block into {self.folder}") as part:
                if not self.touch(name):
                    self._write(part, make, let_go=let_go)
                    if sys.platform != "win32":  # which renames no file that is mapped
                        view = self._mapped(name, part.file)[:-TRAILER_BYTES]
                    self._install(part, name)
            if view is not None:
                break
        return view

    def add_ahead(self, name: str, make: Make, wanted_at: float) -> None:
        """Make an entry unless another process is, or one that was wanted since then must go."""
        if part := Lease.if_free(os.path.join(self._leases, f"{name}.part")):
            with part:
                if not self.touch(name):
                    self._write(part, make, older_than=wanted_at)
                    self._install(part, name)

    def update(self, name: str, change: Callable[[bytes | None], bytes]) -> None:
        """Replace an entry by a function of it, which may be called more than once."""

        def make(create: Create) -> None:
            data = change(self.read(name))
            create(len(data)).write(data)

        while True:
            with self.lease(f"{name}.part", f"write an index in {self.folder}") as part:
                self._write(part, make)
                if self._install(part, name):
                    return

    def read(self, name: str) -> bytes | None:
        view = self.view(name) if self.touch(name) else None
        return None if view is None else bytes(view)

    def drop(self, name: str) -> None:
        """Delete an entry that has turned out to be wrong."""
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self.folder, name))

    def trim(self) -> int:
        """Come within the limit, which may have been higher before, and return the bytes held."""
        with self._room() as room:
            self._count(room, 0)
            self._free_up(room, 0, float("inf"))
            return room.limit - room.free

    def lease(self, name: str, purpose: str) -> Lease:
        return Lease.wait_for(os.path.join(self._leases, name), purpose)

    def _mapped(self, name: str, file: FileIO) -> memoryview:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if name.endswith(".block"):
            keep_fresh(os.path.join(self.folder, name), mapping)
        return memoryview(mapping)

    def _write(
        self, part: Lease, make: Make, older_than: float | None = None, let_go: LetGo = object
    ) -> None:
        writer, reserved = EntryWriter(part.file), 0

        def create(size: int) -> EntryWriter:
            nonlocal reserved
            if (size := size + TRAILER_BYTES) != reserved:
                self._reserve(part, size, reserved, older_than, let_go)
                reserved = size
            return writer

        try:
            make(create)
            writer.finish()
        except BaseException as error:
            self._has_counted &= not reserved  # so that its room is found before any entry goes
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                add_note(error, f"The disk of {self.folder} is full. Pass a lower cache_limit.")
            raise

    def _install(self, part: Lease, name: str) -> bool:
        return part.rename(os.path.join(self.folder, name)) and self.touch(name)

    def _reserve(
        self, part: Lease, size: int, reserved: int, older_than: float | None, let_go: LetGo
    ) -> None:
        """Give a file that size, once there is room. With `older_than`, it does not wait."""
        more = size - reserved
        waited = 0.0  # not by the clock, which runs on while this process is suspended
        while size + _ROOM_BYTES <= self.limit:
            # Another job may keep the whole cache mapped for as long as it runs.
            rule = older_than or float("inf"), waited > LAPSE_SECONDS
            with self._room() as room:
                if not (self._can_trust(room) and self._free_up(room, more, *rule)):
                    self._count(room, size)
                if self._free_up(room, more, *rule):
                    part.file.truncate(size)
                    room.free -= more
                    return
            if older_than is not None or waited > _WAIT_SECONDS:
                break
            let_go()
            time.sleep(pause := min(0.1, 0.01 + waited / 16))
            waited += pause
        raise CacheFullError(
            f"There is no room for {format_bytes(size)} in {self.folder}, beside what is being "
            f"read. Pass a cache_limit higher than {format_bytes(max(self.limit, 2 * size))}."
        )

    def _room_lease(self) -> Lease:
        return self.lease(_ROOM, f"make room in {self.folder}")

    @contextmanager
    def _room(self) -> Iterator[_Room]:
        """The note, which no other process reads or changes meanwhile."""
        with self._room_lease() as lease:
            note = os.open(os.path.join(self.folder, _ROOM), os.O_RDWR | os.O_CREAT, 0o666)
            try:
                yield (room := _Room.parse(os.read(note, _ROOM_BYTES)))
                os.lseek(note, 0, os.SEEK_SET)
                # If the lease has lapsed, others have taken room since, and must count again.
                text = "" if lease.is_lost() else f"{room.limit} {room.free}"
                os.write(note, text.encode().ljust(_ROOM_BYTES))
            finally:
                os.close(note)

    def _can_trust(self, room: _Room) -> bool:
        """Whether the note is for the limit that holds now, and not for an ended job's."""
        return self._has_counted and (room.limit == self.limit or room.limit == self._highest())

    def _highest(self) -> int:
        return max(self.limit, highest_claim(self._leases))

    def _count(self, room: _Room, size: int) -> None:
        """Find the free room, and the entries that may go to make room for one of that size."""
        held, entries = _ROOM_BYTES, []
        for entry in list(os.scandir(self._leases)):  # first, so that none is missed as it moves
            with suppress(FileNotFoundError):
                if _LEASE.fullmatch(entry.name) and not clear_if_abandoned(entry.path):
                    held += os.stat(entry.path).st_size
        for entry in list(os.scandir(self.folder)):
            with suppress(FileNotFoundError):
                if _ENTRY.fullmatch(entry.name):
                    status, ahead = entry.stat(), _OLD_PART_SECONDS * entry.name.endswith(".part")
                    entries.append((status.st_mtime + ahead, status.st_size, entry.path))
        room.limit, now = self._highest(), time.time()
        room.free = room.limit - held - sum(its_size for _, its_size, _ in entries)
        in_indexes = sum(its_size for wanted_at, its_size, _ in entries if wanted_at > now)
        latest = now if in_indexes + size + _ROOM_BYTES <= room.limit else float("inf")
        oldest = ((wanted_at, path) for wanted_at, _, path in entries if wanted_at <= latest)
        self._oldest, self._has_counted = sorted(oldest, reverse=True), True

    def _free_up(
        self, room: _Room, size: int, older_than: float, even_if_mapped: bool = False
    ) -> bool:
        """Delete entries, the oldest first, until there is that much room. Return whether there is.

        One count serves until its entries have all gone, or been wanted again.
        """
        oldest = self._oldest
        while room.free < size and oldest and oldest[-1][0] < older_than:
            wanted_at, path = oldest.pop()
            since = float("inf") if even_if_mapped else wanted_at
            room.free += delete_unless_wanted(path, since, even_if_mapped)
        return room.free >= size


add_old_names(__name__)
