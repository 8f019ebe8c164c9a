"""The formats in which each sample is one stretch of bytes: tar and JSON Lines.

A block's entry in the cache is its bytes, perhaps a table of its samples, and where each starts. An
uncompressed file on disk is read in place, so its entries have only the starts. A compressed file
cannot be read from the middle, so it is one block.
"""

import io
import os
import sys
import time
from abc import abstractmethod
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from seqloader.base.file_stamps import FileStamp
from seqloader.reading.bad_shards import blame
from seqloader.shards.blocks import (
    BLOCK_BYTES,
    Block,
    Boundary,
    Columns,
    FileIndex,
    Format,
    OpenBlock,
    Progress,
    damaged,
)
from seqloader.shards.cache import Cache, Create, EntryWriter
from seqloader.shards.compression import contents_of, decompressor_of
from seqloader.shards.file_systems import File, local_file
from seqloader.shards.storage import Storage, changed
from seqloader.shards.urls import server_of

CHUNK_BYTES = 1 << 20  # the most that a scan reads at once, and that it may find a start behind

Record = memoryview  # from a sample's start to the next one's
Read = Callable[[Sequence[int], Sequence[int]], Sequence[Record]]  # from some starts, by row
Layout = tuple["array[int]", bytes]  # where a block's samples start, and perhaps a table of them


class BadRecord(Exception):
    """What is wrong with a sample, in words that follow its place."""


class RecordFormat(Format):
    """The base of tar and JSON Lines."""

    bytes_per_sample = 8
    has_lines = False

    @abstractmethod
    def starts(
        self, stream: IO[bytes], name: str, doubts: list[str] | None
    ) -> Iterator["array[int]"]:
        """Where the samples start, one or more at a time.

        A scan passes `doubts`. The file is then checked, and the list gets any reason why its
        samples may not be the ones that its author meant.
        """

    def layout_of(self, data: bytes) -> Layout:
        """The starts in a block that is as it was scanned, and any table for `reader`."""
        return _joined(self.starts(io.BytesIO(data), "", None)), b""

    def reader(self, data: Record, table: Record, columns: Columns) -> Callable[[int], Any]:
        """What gives the samples of a block whose table says that they are alike."""
        raise NotImplementedError

    @abstractmethod
    def parse(self, record: Record, columns: Columns) -> Any:
        """The sample in a record. It raises `BadRecord`."""

    @abstractmethod
    def labels(
        self, block: Block, read: Read, starts: Sequence[int], rows: Sequence[int]
    ) -> tuple[str, Sequence[int | str]]:
        """`OpenBlock.labels`, in time that does not grow with the bytes before those rows."""

    def scan(self, file: File, storage: Storage, cache: Cache, progress: Progress) -> FileIndex:
        doubts: list[str] = []
        boundaries, keeps, began = [], self.is_read_in_place(file), time.time()
        tally = _Tally(contents_of(file, storage, progress, cache.limit).read, self.has_lines)
        for block, starts in self._blocks(file, tally, doubts):
            boundaries.append(block.end)
            # Or else the first epoch would read the whole file once more, to find these again.
            keeps = keeps and _keep(block, starts, cache, began)
        return FileIndex.of(file, boundaries, "".join(doubts[:1]))

    def is_read_in_place(self, file: File) -> bool:
        return not (server_of(file.url) or decompressor_of(file.name))

    def fetcher(
        self, block: Block, columns: Columns, storage: Storage, cache: Cache
    ) -> Callable[[Create], None]:
        return partial(self._fetch, block, storage)

    def open(self, entry: memoryview, block: Block, columns: Columns) -> OpenBlock:
        if self.is_read_in_place(block.file):
            return _InPlace(self, entry, block, columns)
        opened = _Cached(self, entry, block, columns)
        if table := entry[block.end.offset - block.start.offset : -8 * (block.length + 1)]:
            with suppress(ValueError):  # as the samples are alike, all are right if one is
                opened(0)
                return _Alike(opened, self.reader(entry, table, columns))
        return opened

    def _blocks(
        self, file: File, tally: "_Tally", doubts: list[str]
    ) -> Iterator[tuple[Block, "array[int]"]]:
        """Cut a file into blocks, each with where its samples start. A compressed one has none."""
        last, found, count = Boundary(), array("q"), 0
        is_one_block = bool(decompressor_of(file.name))
        for starts in self.starts(tally.buffered(), file.name, doubts):
            count += len(starts)
            if is_one_block:
                continue
            found += starts
            while found[-1] >= last.offset + BLOCK_BYTES and len(found) > 1:
                cut = bisect_left(found, last.offset + BLOCK_BYTES, 1)
                end = tally.up_to(found[cut])._replace(samples=last.samples + cut)
                yield Block(file, last, end), found[:cut]
                last, found = end, found[cut:]
        if count:
            yield Block(file, last, tally.up_to(sys.maxsize)._replace(samples=count)), found

    def _fetch(self, block: Block, storage: Storage, create: Create) -> None:
        file, start, end = block
        size = end.offset - start.offset
        room = size * (not self.is_read_in_place(file)) + 8 * (block.length + 1)
        copy, entry = self._decompress if decompressor_of(file.name) else self._copy, create(room)
        for _ in range(2):
            entry.restart(start.crc)
            with suppress(ValueError):  # its scan found nothing wrong, so these are other bytes
                starts, table = copy(block, storage, entry)
                if len(starts) == block.length:
                    starts.append(size)
                    create(room + len(table)).write(table + starts.tobytes())
                    return
            storage.check_unchanged(file)
        raise damaged(file)

    def _copy(self, block: Block, storage: Storage, entry: EntryWriter) -> Layout:
        """Write a block unless it is read in place. Its layout has no starts if it is wrong."""
        file, start, end = block
        data = storage.read(file, start.offset, end.offset)
        if is_in_place := self.is_read_in_place(file):
            crc = crc32(data, start.crc)
        else:
            entry.write(data)
            crc = entry.crc
        starts, table = self.layout_of(data) if crc == end.crc else (array("q"), b"")
        return starts, b"" if is_in_place else table

    def _decompress(self, block: Block, storage: Storage, entry: EntryWriter) -> Layout:
        """`_copy` for a compressed file, which is one block and may be too large for memory."""
        file, _, end = block
        tally = _Tally(contents_of(file, storage).read, copy_to=entry.write, most=end.offset)
        starts = _joined(self.starts(tally.buffered(), file.name, None))
        return starts if tally.up_to(end.offset)[1:3] == end[1:3] else array("q"), b""


def _joined(runs: Iterator["array[int]"]) -> "array[int]":
    whole = array("q")
    for run in runs:
        whole += run
    return whole


def _keep(block: Block, starts: "array[int]", cache: Cache, began: float) -> bool:
    """Write the entry of a block that is read in place. Return whether there was room for it."""
    data = (np.append(starts, block.end.offset) - block.start.offset).tobytes()
    try:
        cache.add_ahead(block.entry_name(), lambda create: create(len(data)).write(data), began)
    except OSError:
        return False
    return True


class _Cached(OpenBlock):
    """A block whose entry in the cache is mapped."""

    def __init__(
        self, form: RecordFormat, entry: memoryview, block: Block, columns: Columns
    ) -> None:
        self._format, self._entry, self._block, self._columns = form, entry, block, columns
        self._parse = form.parse
        self._starts = entry[len(entry) - 8 * (block.length + 1) :].cast("q")

    def __call__(self, row: int) -> Any:
        starts = self._starts
        try:
            return self._parse(self._entry[starts[row] : starts[row + 1]], self._columns)
        except BadRecord as error:
            raise self._naming(row, error) from None

    def _naming(self, row: int, error: BadRecord) -> ValueError:
        unit, [label] = self.labels([row])
        return ValueError(f"{self._block.file.name}, {unit} {label!r} {error}")

    def labels(self, rows: Sequence[int]) -> tuple[str, Sequence[int | str]]:
        return self._format.labels(self._block, self._records, self._starts, rows)

    def _records(self, starts: Sequence[int], rows: Sequence[int]) -> Sequence[Record]:
        return [self._entry[starts[row] : starts[row + 1]] for row in rows]


class _Alike(OpenBlock):
    """A mapped block whose samples all have the same fields, and are read with no parsing."""

    def __init__(self, parsed: _Cached, read: Callable[[int], Any]) -> None:
        self._parsed, self._read = parsed, read

    def __call__(self, row: int) -> Any:
        return self._read(row)

    def labels(self, rows: Sequence[int]) -> tuple[str, Sequence[int | str]]:
        return self._parsed.labels(rows)


class _InPlace(_Cached):
    """A block of a file on disk. That is opened for each batch, so that a change shows."""

    _checked: FileStamp | None = None

    def __init__(
        self, form: RecordFormat, entry: memoryview, block: Block, columns: Columns
    ) -> None:
        super().__init__(form, memoryview(bytes(entry)), block, columns)  # which frees the entry

    def __call__(self, row: int) -> Any:
        return self.take([row])[0]

    def take(self, rows: Sequence[int]) -> list[Any]:
        samples = []
        try:
            for record in self._records(self._starts, rows):
                samples.append(self._parse(record, self._columns))
        except BadRecord as error:
            raise self._naming(rows[len(samples)], error) from None
        return samples

    def _records(self, starts: Sequence[int], rows: Sequence[int]) -> Sequence[Record]:
        try:
            return self._read(starts, rows)
        except OSError as error:
            blame(error, self._block.file.name)
            raise

    def _read(self, starts: Sequence[int], rows: Sequence[int]) -> list[Record]:
        (file, first, _), records = self._block, []
        with open(file.url, "rb", buffering=0) as opened:
            for row in rows:
                opened.seek(first.offset + starts[row])
                records.append(memoryview(opened.read(size := starts[row + 1] - starts[row])))
                if len(records[-1]) != size:
                    raise changed(file)
            if (seen := FileStamp.of(status := os.fstat(opened.fileno()))) != self._checked:
                _check_in_place(self._block, local_file(file.url, status), opened)
                self._checked = seen
        return records


def _check_in_place(block: Block, now: File, opened: IO[bytes]) -> None:
    """Raise if a file has changed. chmod and a new link also move ctime, so the bytes decide."""
    file, start, end = block
    if now != file:
        opened.seek(start.offset)
        is_like = (now.size, now.stamp) == (file.size, file.stamp)
        if not is_like or crc32(opened.read(end.offset - start.offset), start.crc) != end.crc:
            raise changed(file)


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
            offset, crc = offset + len(chunk), crc32(chunk, crc)
            lines += chunk.count(b"\n") if self._has_lines else 0
        self._total = Boundary(0, offset, crc, lines)
        return self._total
