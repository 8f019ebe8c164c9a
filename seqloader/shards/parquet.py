"""Parquet: a block is a row group, or several small ones, and is cached as mapped Arrow.

A scan reads only the footer. Fetching a block requests just the chosen columns, and decodes them
once for the whole machine, into an Arrow file that each worker maps.
"""

import io
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np

from seqloader.base.messages import import_extra
from seqloader.shards.blocks import (
    BLOCK_BYTES,
    MAX_SAMPLE_BYTES,
    Block,
    Boundary,
    Columns,
    FileIndex,
    Format,
    Progress,
    ReadRow,
    damaged,
    too_large,
)
from seqloader.shards.cache import Cache, Create
from seqloader.shards.file_systems import File
from seqloader.shards.storage import Storage, changed
from seqloader.shards.table import ArrowRows
from seqloader.shards.threads import check_cancelled
from seqloader.shards.urls import key_of

_MAGIC = b"PAR1"
_USUAL_FOOTER_BYTES = 1 << 14
_GAP_BYTES = 1 << 12  # one up to this size is fetched, to spare a request
_WIDTHS = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8, "BYTE_ARRAY": 4}


class Parquet(Format):
    """The format of `.parquet` files. Even those on disk go through the cache, to be decoded."""

    name = "Parquet"

    def scan(self, file: File, storage: Storage, progress: Progress) -> FileIndex:
        footer = _fetch_footer(file, storage)
        with _naming(file):
            metadata = _metadata(footer)
            owners, shares = _top_level_names(metadata), Counter[str]()
            if len(set(names := metadata.schema.to_arrow_schema().names)) < len(names):
                raise ValueError(f"{file.name} has two columns of one name. Rename one: {names}")
            boundaries = [Boundary(crc=zlib.crc32(footer))] * 2
            for group in map(metadata.row_group, range(metadata.num_row_groups)):
                sizes = [_decoded_size(group.column(number)) for number in range(len(owners))]
                if sum(sizes) > MAX_SAMPLE_BYTES * max(1, group.num_rows):
                    raise too_large(f"A row of {file.name}")
                for owner, size in zip(owners, sizes, strict=True):
                    shares[owner] += size
                (start, end), size = boundaries[-2:], sum(sizes)
                if end.samples > start.samples and end.offset - start.offset + size > BLOCK_BYTES:
                    boundaries.append(end)
                rows, offset = end.samples + group.num_rows, end.offset + size
                boundaries[-1] = Boundary(rows, offset, end.crc, end.part + 1)
        progress(file.size)
        total = max(1, shares.total())
        columns = json.dumps({name: round(shares[name] / total, 3) for name in owners})
        found = (
            boundaries[1:] if boundaries[-1].samples > boundaries[-2].samples else boundaries[1:-1]
        )
        return FileIndex(file.size, file.version, np.array(found, np.int64).reshape(-1, 4), columns)

    def share_of(self, file: File, index: FileIndex, columns: Columns) -> float:
        if columns is None:
            return 1.0
        shares = _shares(index.columns)
        if missing := [name for name in columns if name not in shares]:
            raise ValueError(f"{file.name} has no column {missing[0]!r}. It has {list(shares)}.")
        return max(0.001, sum(shares[name] for name in columns))

    def fetcher(
        self, block: Block, columns: Columns, storage: Storage, cache: Cache
    ) -> Callable[[Create], None]:
        return partial(_fetch, block, columns, storage, _footer_of(block, storage, cache))

    def fields(
        self, block: Block, columns: Columns, storage: Storage, cache: Cache
    ) -> dict[str, tuple[Any, float]]:
        """Each column's type, and how many values a row has on average, as the footer says."""
        metadata = _metadata(_footer_of(block, storage, cache))
        schema, owners = metadata.schema.to_arrow_schema(), _top_level_names(metadata)
        group = metadata.row_group(block.start.part)
        counts = {owner: group.column(leaf).num_values for leaf, owner in enumerate(owners)}
        return {
            name: (schema.field(name).type, counts[name] / max(1, group.num_rows))
            for name in columns or counts
        }

    def open(self, entry: memoryview, block: Block, columns: Columns) -> ReadRow:
        pyarrow = _library("pyarrow")
        return ArrowRows(pyarrow.ipc.open_stream(pyarrow.py_buffer(entry)).read_all())


def _fetch(block: Block, columns: Columns, storage: Storage, footer: bytes, create: Create) -> None:
    pyarrow, file, metadata = _library("pyarrow"), block.file, _metadata(footer)
    groups, owners = range(block.start.part, block.end.part), _top_level_names(metadata)
    leaves = [number for number, owner in enumerate(owners) if columns is None or owner in columns]
    chunks = [metadata.row_group(group).column(leaf) for group in groups for leaf in leaves]
    try:
        source = _PartlyFetched(file, storage, _merged(sorted(map(_span, chunks))))
    finally:
        _check_unchanged(block, storage)
    check_cancelled()
    with _naming(file):
        reader = _library("pyarrow.parquet").ParquetFile(
            source, metadata=metadata, pre_buffer=False, page_checksum_verification=True
        )
        table = reader.read_row_groups(groups, columns and list(columns), use_threads=False)
        table = (table if columns is None else table.select(list(columns))).combine_chunks()
    if table.num_rows != block.length:
        raise damaged(file)
    _write(table, counter := pyarrow.MockOutputStream())
    _write(table, pyarrow.PythonFile(create(counter.size()), mode="w"))


def _check_unchanged(block: Block, storage: Storage) -> None:
    """Raise if a block's file has changed.

    A scan reads only the footer, so the index has no checksum of the rest. Where only the file's
    rights or links have moved its ctime, the footer decides: it has each chunk's size and range.
    """
    file = block.file
    if (now := storage.stat(file.url)) is None:
        raise changed(file)
    if file.is_still(now):
        return
    if not file.has_new_rights(now) or zlib.crc32(_fetch_footer(now, storage)) != block.end.crc:
        raise changed(file)


def _write(table: Any, sink: Any) -> None:
    with _library("pyarrow").ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def _footer_of(block: Block, storage: Storage, cache: Cache) -> bytes:
    def store(create: Create) -> None:
        try:
            footer = _fetch_footer(block.file, storage)
        finally:
            _check_unchanged(block, storage)
        create(len(footer)).write(footer)

    footer = bytes(cache.get(f"{key_of(*block.file, 'footer')}.block", store))
    if zlib.crc32(footer) != block.end.crc:
        raise damaged(block.file)
    return footer


def _fetch_footer(file: File, storage: Storage) -> bytes:
    tail = storage.read(file, max(0, file.size - _USUAL_FOOTER_BYTES), file.size)
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(_MAGIC) or size > min(file.size, MAX_SAMPLE_BYTES):
        raise ValueError(
            f"{file.name} does not end as a Parquet file does. It is cut short, encrypted or "
            "something else, such as a Git LFS pointer. Copy it again."
        )
    return storage.read(file, file.size - size, file.size - len(tail)) + tail[-size:]


def _metadata(footer: bytes) -> Any:
    source = _library("pyarrow").BufferReader(_MAGIC + footer)
    return _library("pyarrow.parquet").read_metadata(source)


def _top_level_names(metadata: Any) -> list[str]:
    """For each of Parquet's columns, the field of a sample that it is part of."""
    fields = metadata.schema.to_arrow_schema()
    return [field.name for field in fields for _ in range(_leaves_in(field.type))]


def _leaves_in(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaves_in(kind.field(number).type) for number in range(kind.num_fields)) or 1


def _decoded_size(chunk: Any) -> int:
    """An estimate. It is too low for long strings that repeat, which Parquet stores once."""
    return int(
        max(chunk.total_uncompressed_size, chunk.num_values * _WIDTHS.get(chunk.physical_type, 0))
    )


def _span(chunk: Any) -> tuple[int, int]:
    start = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)
    return start, start + chunk.total_compressed_size


def _merged(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged = spans[:1]
    for start, stop in spans[1:]:
        if start - merged[-1][1] <= _GAP_BYTES:
            start = merged.pop()[0]
        merged.append((start, stop))
    return merged


@lru_cache(maxsize=256)
def _shares(columns: str) -> dict[str, float]:
    return dict(json.loads(columns))


def _library(module: str) -> Any:
    return import_extra(module, "shards", "Reading Parquet")


@contextmanager
def _naming(file: File) -> Iterator[None]:
    try:
        yield
    except (_library("pyarrow").ArrowException, OSError) as error:
        if file.name in str(error):  # it is ours
            raise
        raise ValueError(f"{file.name} is damaged ({str(error).strip()}). Copy it again.") from None


class _PartlyFetched(io.RawIOBase):
    """A file of which some spans are fetched at once. Only an old file needs any more."""

    def __init__(self, file: File, storage: Storage, spans: list[tuple[int, int]]) -> None:
        self._fetch, self._size, self._position = partial(storage.read, file), file.size, 0
        self._spans = [(start, self._fetch(start, min(stop, file.size))) for start, stop in spans]

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._position = self._size if size < 0 else min(self._size, start + size)
        for first, data in self._spans:
            if first <= start and stop <= first + len(data):
                return data[start - first : stop - first]
        return self._fetch(start, stop)
