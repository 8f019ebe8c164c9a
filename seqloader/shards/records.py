"""The formats in which each sample is one stretch of bytes: tar and JSON Lines.

A block's entry in the cache is its bytes, and then where each sample starts. An uncompressed file
on disk is read in place, so its entries have only the starts. A compressed file cannot be read from
the middle, so it is one block.
"""

import io
import os
import sys
import zlib
from abc import abstractmethod
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, Protocol

import numpy as np

from seqloader.base.file_stamps import FileStamp
from seqloader.base.messages import import_extra
from seqloader.shards.blocks import (
    BLOCK_BYTES,
    Block,
    Boundary,
    Columns,
    FileIndex,
    Format,
    Progress,
    ReadRow,
    damaged,
)
from seqloader.shards.cache import Cache, Create, EntryWriter
from seqloader.shards.file_systems import File, local_file
from seqloader.shards.storage import Storage, changed
from seqloader.shards.threads import check_cancelled
from seqloader.shards.urls import server_of

CHUNK_BYTES = 1 << 20  # the most that a scan reads at once, and that it may find a start behind

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
DECOMPRESSORS = {".gz": "gzip", ".tgz": "gzip", ".zst": _ZSTD, ".zstd": _ZSTD}
DECOMPRESSORS |= {".bz2": "bz2", ".xz": "lzma"}
_CLASSES = {"bz2": "BZ2Decompressor", "lzma": "LZMADecompressor", _ZSTD: "ZstdDecompressor"}
_INPUT_BYTES = 1 << 16


class RecordFormat(Format):
    """The base of tar and JSON Lines."""

    bytes_per_sample = 8
    has_lines = False

    @abstractmethod
    def starts(self, stream: IO[bytes], name: str, doubts: list[str] | None) -> Iterator[int]:
        """Where each sample starts.

        A scan passes `doubts`. The file is then checked, and the list gets any reason why its
        samples may not be the ones that its author meant.
        """

    def starts_in(self, data: bytes) -> Iterator[int]:
        """`starts` for a block that is known to be as it was scanned."""
        return self.starts(io.BytesIO(data), "", None)

    @abstractmethod
    def parse(self, record: bytes | memoryview, columns: Columns, where: Callable[[], str]) -> Any:
        """The sample in the bytes from its start to the next one's. `where` names their place."""

    def scan(self, file: File, storage: Storage, progress: Progress) -> FileIndex:
        boundaries, count, cut_at = (
            [],
            0,
            float("inf") if decompressor_of(file.name) else BLOCK_BYTES,
        )
        doubts: list[str] = []
        with _reading(file, storage, progress) as stream:
            tally = _Tally(stream, self.has_lines)
            for count, start in enumerate(self.starts(tally.buffered(), file.name, doubts), 1):
                if start >= cut_at and count > 1:
                    boundaries.append(tally.up_to(start)._replace(samples=count - 1))
                    cut_at = start + BLOCK_BYTES
            if count:
                boundaries.append(tally.up_to(sys.maxsize)._replace(samples=count))
        rows = np.array(boundaries, np.int64).reshape(-1, 4)
        return FileIndex(file.size, file.version, rows, "".join(doubts[:1]))

    def is_read_in_place(self, file: File) -> bool:
        return not (server_of(file.url) or decompressor_of(file.name))

    def fetcher(
        self, block: Block, columns: Columns, storage: Storage, cache: Cache
    ) -> Callable[[Create], None]:
        return partial(self._fetch, block, storage)

    def open(self, entry: memoryview, block: Block, columns: Columns) -> ReadRow:
        data_bytes = len(entry) - 8 * (block.length + 1)
        starts = entry[data_bytes:].cast("q")

        def where(row: int) -> str:
            return self._place(block, lambda: bytes(entry[: starts[row]]))

        def read(row: int) -> Any:
            return self.parse(entry[starts[row] : starts[row + 1]], columns, partial(where, row))

        return read

    def open_in_place(self, entry: bytes, block: Block, columns: Columns) -> ReadRow:
        """`open` for a file on disk. It is opened for each read, so that a change shows."""
        starts, file, offset = memoryview(entry).cast("q"), block.file, block.start.offset
        checked: FileStamp | None = None

        def between(start: int, stop: int) -> bytes:
            nonlocal checked
            with open(file.url, "rb", buffering=0) as opened:
                opened.seek(offset + start)
                data, status = opened.read(stop - start), os.fstat(opened.fileno())
                if (seen := FileStamp.of(status)) != checked:
                    _check_in_place(block, local_file(file.url, status), opened)
                    checked = seen
            if len(data) != stop - start:
                raise changed(file)
            return data

        def where(row: int) -> str:
            return self._place(block, partial(between, 0, starts[row]))

        def read(row: int) -> Any:
            return self.parse(between(starts[row], starts[row + 1]), columns, partial(where, row))

        return read

    def _place(self, block: Block, before: Callable[[], bytes]) -> str:
        if not self.has_lines:
            return block.file.name
        line = block.start.part + before().count(b"\n") + 1
        return f"{block.file.name}, line {line}"

    def _fetch(self, block: Block, storage: Storage, create: Create) -> None:
        file, start, end = block
        size = end.offset - start.offset
        entry = create(size * (not self.is_read_in_place(file)) + 8 * (block.length + 1))
        copy = self._decompress if decompressor_of(file.name) else self._copy
        for _ in range(2):
            entry.restart(start.crc)
            with suppress(ValueError):  # its scan found nothing wrong, so these are other bytes
                if len(starts := copy(block, storage, entry)) == block.length:
                    entry.write((starts + array("q", [size])).tobytes())
                    return
            storage.check_unchanged(file)
        raise damaged(file)

    def _copy(self, block: Block, storage: Storage, entry: EntryWriter) -> "array[int]":
        """Write a block unless it is read in place. Return its starts, or none if it is wrong."""
        file, start, end = block
        data = storage.read(file, start.offset, end.offset)
        if self.is_read_in_place(file):
            crc = zlib.crc32(data, start.crc)
        else:
            entry.write(data)
            crc = entry.crc
        return array("q", self.starts_in(data) if crc == end.crc else ())

    def _decompress(self, block: Block, storage: Storage, entry: EntryWriter) -> "array[int]":
        """`_copy` for a compressed file, which is one block and may be too large for memory."""
        file, _, end = block
        with _reading(file, storage) as stream:
            tally = _Tally(stream, copy_to=entry.write, most=end.offset)
            starts = array("q", self.starts(tally.buffered(), file.name, None))
        return starts if tally.up_to(end.offset)[1:3] == end[1:3] else array("q")


def _check_in_place(block: Block, now: File, opened: IO[bytes]) -> None:
    """Raise if a file has changed. chmod and a new link also move ctime, so the bytes decide."""
    file, start, end = block
    if now != file:
        opened.seek(start.offset)
        is_like = (now.size, now.stamp) == (file.size, file.stamp)
        if not is_like or zlib.crc32(opened.read(end.offset - start.offset), start.crc) != end.crc:
            raise changed(file)


@contextmanager
def _reading(
    file: File, storage: Storage, progress: Progress = int
) -> Iterator[Callable[[int], bytes]]:
    """Gives a function that reads up to some number of bytes of a file, decompressed."""
    source = _Fetched(storage, file, progress)
    if (module := decompressor_of(file.name)) is None:
        yield source.read
        return
    if not file.size:  # which gzip would take for a file with no samples
        raise ValueError(f"{file.name} is empty, as no compressed file is. Copy it again.")
    stream = decompressed(source, module, file.name)

    def decompress(size: int) -> bytes:
        try:
            return stream.read(size)
        except Exception as error:
            if source.has_failed:
                raise
            raise ValueError(
                f"{file.name} is cut short, damaged or not compressed as its name says ({error}). "
                "Copy it again, or correct its suffix."
            ) from error

    yield decompress


class _Fetched:
    """A file, which is requested in large pieces however it is read."""

    has_failed = False

    def __init__(self, storage: Storage, file: File, progress: Progress) -> None:
        self._read = partial(storage.read, file)
        self._position, self._stop, self._progress = 0, file.size, progress
        self._piece = io.BytesIO()

    def read(self, size: int) -> bytes:
        if not (data := self._piece.read(size)) and size:
            start, self.has_failed = self._position, True
            check_cancelled()
            self._position = min(self._stop, start + 2 * BLOCK_BYTES)
            self._piece = io.BytesIO(self._read(start, self._position))
            self._progress(self._position - start)
            data, self.has_failed = self._piece.read(size), False
        # gzip takes a short read in a header for the end.
        return data + self.read(size - len(data)) if 0 < len(data) < size else data


class _Tally(io.RawIOBase):
    """Passes chunks on, and can give the checksum and the lines up to any recent offset."""

    def __init__(
        self,
        next_chunk: Callable[[int], bytes],
        has_lines: bool = False,
        copy_to: Callable[[bytes], object] | None = None,
        most: int = sys.maxsize,
    ) -> None:
        self._next_chunk, self._has_lines, self._copy_to = next_chunk, has_lines, copy_to
        self._total, self._most, self._read = Boundary(), most, 0
        self._untallied: deque[bytes] = deque()

    def buffered(self) -> IO[bytes]:
        return io.BufferedReader(self, CHUNK_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._next_chunk(min(len(buffer), CHUNK_BYTES))
        self._read += len(chunk)
        if self._read > self._most:
            raise ValueError("there are more bytes than were indexed")
        if self._copy_to is not None:
            self._copy_to(chunk)
        self._untallied.append(chunk)
        self.up_to(self._read - 4 * CHUNK_BYTES)
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def up_to(self, wanted: int) -> Boundary:
        _, offset, crc, lines = self._total
        while offset < wanted and self._untallied:
            chunk = self._untallied.popleft()
            if len(chunk) > wanted - offset:
                self._untallied.appendleft(chunk[wanted - offset :])
                chunk = chunk[: wanted - offset]
            offset, crc = offset + len(chunk), zlib.crc32(chunk, crc)
            lines += chunk.count(b"\n") if self._has_lines else 0
        self._total = Boundary(0, offset, crc, lines)
        return self._total


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class _Decompressor(Protocol):
    eof: bool
    needs_input: bool
    unused_data: bytes

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def decompressor_of(name: str) -> str | None:
    """The module that decompresses a file of that name, if it is compressed."""
    return DECOMPRESSORS.get(os.path.splitext(name)[1].lower())


def decompressed(source: Readable, module: str, name: str) -> Readable:
    library = import_extra(module, "shards", f"Reading {name}")
    if module == "gzip":
        return library.open(source)  # type: ignore[no-any-return]
    return _Streams(source, getattr(library, _CLASSES[module]), b"\0" if module == "lzma" else b"")


class _Streams:
    """Streams that follow one another, perhaps with padding, as pbzip2 and `cat` write them.

    `bz2.open` and `lzma.open` take padding, or a later stream that starts badly, for the end.
    """

    def __init__(self, source: Readable, new: Callable[[], _Decompressor], padding: bytes) -> None:
        self._source, self._new, self._padding = source, new, padding
        self._stream = new()

    def read(self, size: int) -> bytes:
        pieces = []
        while size:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data.lstrip(self._padding)
                while not data and (more := self._source.read(_INPUT_BYTES)):
                    data = more.lstrip(self._padding)
                if not data:
                    break
                self._stream = self._new()
            elif self._stream.needs_input and not (data := self._source.read(_INPUT_BYTES)):
                raise EOFError("it ends in the middle of a stream")
            pieces.append(self._stream.decompress(data, size))
            size -= len(pieces[-1])
        return b"".join(pieces)
