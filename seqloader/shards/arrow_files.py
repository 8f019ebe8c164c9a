"""Arrow's IPC files and streams, and Feather: a block is a record batch, or several small ones.

A scan reads every batch, since no footer says how many rows or nulls each has. In the index, a
block's size and checksum are those of its decoded buffers. Its part is where the next one starts:
a batch's number in a file, and a byte in a stream.
"""

import io
import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from zlib_ng.zlib_ng import crc32

from seqloader.base.messages import format_bytes
from seqloader.shards.arrow_entries import PIECE_BYTES, library
from seqloader.shards.blocks import (
    BLOCK_BYTES,
    MAX_SAMPLE_BYTES,
    Block,
    Boundary,
    FileIndex,
    Progress,
    damaged,
)
from seqloader.shards.cache import Cache
from seqloader.shards.compression import decompressor_of
from seqloader.shards.file_systems import File
from seqloader.shards.storage import Storage
from seqloader.shards.table_format import Decode, Summary, TableFormat
from seqloader.shards.threads import check_cancelled
from seqloader.shards.urls import shown, split_name

if TYPE_CHECKING:
    import pyarrow as pa

_MAGIC = b"ARROW1"
_FILE, _STREAM, _CHANGING_STREAM = "file", "stream", "stream whose dictionaries change"
_SCAN_REQUEST_BYTES, _REQUEST_BYTES = 4_000_000, 1 << 16  # at least


class ArrowFiles(TableFormat):
    """The format of `.arrow`, `.arrows`, `.feather` and `.ipc` files, which may each be either."""

    name = "Arrow"

    def scan(self, file: File, storage: Storage, cache: Cache, progress: Progress) -> FileIndex:
        if decompressor_of(file.name):
            raise ValueError(
                f"{file.name} is compressed as a whole, so no part of it can be read alone. "
                "Decompress it first: Arrow can compress its own batches."
            )
        layout = _FILE if storage.read(file, 0, min(file.size, len(_MAGIC))) == _MAGIC else _STREAM
        boundaries, incomplete = [Boundary()] * 2, set[str]()
        with _opened(file, storage, layout, _SCAN_REQUEST_BYTES) as (reader, source):
            dictionaries = None
            for batch, part in _batches(reader, source, layout, 0):
                batch.validate(full=True)  # or a bad offset would crash whoever reads it
                incomplete.update(*map(with_nulls, batch.schema.names, batch.columns))
                (start, end), size = boundaries[-2:], batch.get_total_buffer_size()
                is_full = end.offset - start.offset + size > BLOCK_BYTES
                if is_full and len(batch) and end.samples > start.samples:
                    boundaries.append(end)
                crc = _checksum(batch, end.crc)
                boundaries[-1] = Boundary(end.samples + len(batch), end.offset + size, crc, part)
                if layout != _FILE:
                    so_far = reader.stats.num_dictionary_batches
                    layout = layout if dictionaries in (None, so_far) else _CHANGING_STREAM
                    dictionaries = so_far
            if layout != _FILE and source.read(1):
                raise ValueError(f"{file.name} goes on after its stream ends. Keep one in a file.")
        progress(file.size)
        found = boundaries[-1 if layout == _CHANGING_STREAM else 1 :] if boundaries[-1][0] else []
        summary = Summary(reader.schema, sorted(incomplete), self.settings, layout)
        return FileIndex.of(file, found, summary=summary.with_index(boundaries[-1][0]).encode())

    def decoder(
        self, block: Block, summary: Summary, schema: "pa.Schema", storage: Storage, cache: Cache
    ) -> Decode:
        return partial(_decode, block, summary.extra, schema.names, storage)


def not_saved(files: Collection[File], storage: Storage) -> Iterator[File]:
    """What lies in folders of Hugging Face's `save_to_disk`, and holds none of their rows.

    That is the list of their files, what `map` has cached there, and what an earlier save has left.
    """
    folders: dict[str, dict[str, File]] = defaultdict(dict)
    for file in files:
        if file.name.endswith((".arrow", "state.json")):
            folder, name = split_name(file.name)
            folders[folder][name] = file
    saved_in: dict[str, list[str]] = defaultdict(list)
    for named in folders.values():
        state = named.get("state.json")
        if state is None or len(named) == 1 or state.size > _SCAN_REQUEST_BYTES:
            continue
        try:
            saved = json.loads(storage.read(state, 0, state.size))["_data_files"]
            listed = {each["filename"] for each in saved}
        except (ValueError, LookupError, TypeError):
            continue
        if missing := listed - named.keys():
            raise FileNotFoundError(
                f"{state.name} lists {min(missing)}, which is missing. Copy it."
            )
        yield state
        yield from (
            file
            for name, file in named.items()
            if name.startswith(("cache-", "data-")) and name not in listed
        )
        parent, split = split_name(split_name(state.url)[0])
        saved_in[parent].append(split)
    for parent, splits in saved_in.items():
        if len(splits) > 1 and any(e.name == "dataset_dict.json" for e in storage.entries(parent)):
            raise ValueError(  # or its test rows would be trained on
                f"{shown(parent)} holds a DatasetDict with the splits {sorted(splits)}. Name the "
                "folder of one, or list those that you want."
            )


def with_nulls(name: str, array: Any) -> Iterator[str]:
    """The names of those fields of a column that have nulls, themselves or in their lists."""
    array = getattr(array, "storage", array)
    if library().types.is_struct(array.type):
        for field, member in zip(array.type, array.flatten(), strict=True):
            yield from with_nulls(f"{name}.{field.name}", member)
    elif array.null_count:
        yield name
    elif "list" in str(array.type).partition("<")[0]:
        yield from with_nulls(name, array.flatten())


def _decode(
    block: Block, layout: str, names: list[str], storage: Storage
) -> Iterator["pa.RecordBatch"]:
    file, start, end = block
    crc = start.crc
    request = _REQUEST_BYTES if layout == _FILE else min(end.part - start.part, BLOCK_BYTES)
    try:
        with _opened(file, storage, layout, _REQUEST_BYTES) as (reader, source):
            if layout != _FILE and start.part:
                if any(map(_has_dictionary, reader.schema.types)):
                    reader.read_next_batch()  # they come with the first
                source.seek(start.part)
            source.request_bytes = request
            for batch, part in _batches(reader, source, layout, start.part):
                batch.validate(full=True)
                crc = _checksum(batch, crc)
                step = max(1, len(batch) * PIECE_BYTES // max(1, batch.get_total_buffer_size()))
                for row in range(0, len(batch), step):
                    yield batch.select(names).slice(row, step)
                if part >= end.part:
                    break
    except (ValueError, KeyError, StopIteration):  # its scan found nothing wrong
        crc = -1
    if crc != end.crc:
        storage.check_unchanged(file)
        raise damaged(file)


def _batches(
    reader: Any, source: "_Source", layout: str, first: int
) -> Iterator[tuple["pa.RecordBatch", int]]:
    """Each batch, with where the next starts."""
    if layout == _FILE:
        return ((reader.get_batch(n), n + 1) for n in range(first, reader.num_record_batches))
    return ((batch, source.tell()) for batch in reader)


def _has_dictionary(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return library().types.is_dictionary(kind) or any(map(_has_dictionary, inner))


def _checksum(batch: "pa.RecordBatch", crc: int) -> int:
    for column in batch.columns:
        for buffer in filter(None, column.buffers()):
            crc = crc32(buffer, crc)
    return crc


@contextmanager
def _opened(
    file: File, storage: Storage, layout: str, request_bytes: int
) -> Iterator[tuple[Any, "_Source"]]:
    """pyarrow's reader, with errors that name the file and the true cause."""
    pyarrow, source = library(), _Source(file, storage, request_bytes)
    open_reader = pyarrow.ipc.open_file if layout == _FILE else pyarrow.ipc.open_stream
    try:
        reader = open_reader(source, options=pyarrow.ipc.IpcReadOptions(use_threads=False))
        if len(set(names := reader.schema.names)) < len(names):
            raise ValueError(f"{file.name} has two columns of one name. Rename one: {names}")
        yield reader, source
    except MemoryError:
        raise
    except Exception as error:
        if source.failure or not isinstance(error, pyarrow.ArrowException | OSError):
            raise (source.failure or error) from None
        raise ValueError(
            f"{file.name} cannot be read as Arrow ({error}). It is cut short, damaged or something "
            "else, such as a Git LFS pointer or version 1 of Feather. Copy or write it again."
        ) from None


class _Source(io.RawIOBase):
    """A file for pyarrow, whose many small reads are served from larger requests."""

    failure: Exception | None = None

    def __init__(self, file: File, storage: Storage, request_bytes: int) -> None:
        self._file, self._storage, self.request_bytes = file, storage, request_bytes
        self._position, self._held_at, self._held = 0, 0, b""

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, self._file.size
        stop = max(start, min(end, start + size))
        try:
            check_cancelled()
            if stop - start > MAX_SAMPLE_BYTES:
                raise ValueError(
                    f"{self._file.name} has a record batch of over "
                    f"{format_bytes(MAX_SAMPLE_BYTES)}, which is the most. If it is not damaged, "
                    "write it in smaller ones, as pyarrow.feather.write_feather does."
                )
            if not self._held_at <= start <= stop <= self._held_at + len(self._held):
                further = min(end, max(stop, start + self.request_bytes))
                self._held_at, self._held = start, self._storage.read(self._file, start, further)
        except Exception as error:
            self.failure = error
            raise
        self._position = stop
        return self._held[start - self._held_at : stop - self._held_at]
