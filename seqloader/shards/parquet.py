"""Parquet: a block is a row group, or several small ones, and is cached as mapped Arrow.

A scan reads only the footer. Fetching a block requests just the chosen columns, and decodes them
once for the whole machine, into an Arrow file that each worker maps.
"""

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from seqloader.arrays.table_options import TableOptions
from seqloader.shards.arrow_entries import library
from seqloader.shards.blocks import (
    BLOCK_BYTES,
    MAX_SAMPLE_BYTES,
    Block,
    Boundary,
    Columns,
    FileIndex,
    Progress,
    damaged,
    too_large,
)
from seqloader.shards.cache import Cache, Create
from seqloader.shards.file_systems import File
from seqloader.shards.row_groups import RowGroups, leaves_of, stored_size
from seqloader.shards.storage import ChangedFileError, Storage
from seqloader.shards.table_format import Decode, Summary, TableFormat, Unreadable, twice
from seqloader.shards.urls import key_of

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

_MAGIC, _ENCRYPTED_MAGIC = b"PAR1", b"PARE"
_WRAPPERS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bzip2", b"\xfd7zXZ": "xz"}
_USUAL_FOOTER_BYTES = 1 << 14
_FOOTERS_KEPT_BYTES = 16_000_000  # in each process
_footers: dict[tuple[File, int], bytes] = {}  # by file and checksum
_SIGNATURE_BYTES = 28  # after the footer of a file with encrypted columns
# pyarrow raises OSError for most things, so only its words tell them apart.
_NO_MEMORY = re.compile(r"alloc of size|bad_alloc|out of memory|allocation error", re.IGNORECASE)
_DAMAGE = re.compile(
    r"corrupt|checksum|deserialize thrift(?!.*size limit)|end of stream|inflate failed"
    r"|decompress\w* failed",
    re.IGNORECASE,
)


class Parquet(TableFormat):
    """The format of `.parquet` files. Even those on disk go through the cache, to be decoded."""

    name = "Parquet"

    def __init__(self, options: TableOptions) -> None:
        super().__init__(options)
        library("pyarrow.parquet")  # now, or each forked worker would import it for itself

    def scan(self, file: File, storage: Storage, cache: Cache, progress: Progress) -> FileIndex:
        footer, metadata = twice(partial(_read_footer, file, storage))
        with _naming(file):
            owners, shares = [leaf.owner for leaf in leaves_of(metadata)], Counter[str]()
            if len(set(names := metadata.schema.to_arrow_schema().names)) < len(names):
                raise ValueError(f"{file.name} has two columns of one name. Rename one: {names}")
            boundaries = [Boundary(crc=zlib.crc32(footer))] * 2
            for group in map(metadata.row_group, range(metadata.num_row_groups)):
                sizes = [stored_size(group.column(number)) for number in range(len(owners))]
                if sum(sizes) > MAX_SAMPLE_BYTES * max(1, group.num_rows):
                    raise too_large(f"A row of {file.name}")
                for owner, size in zip(owners, sizes, strict=True):
                    shares[owner] += size
                (start, end), size = boundaries[-2:], sum(sizes)
                if end.samples > start.samples and end.offset - start.offset + size > BLOCK_BYTES:
                    boundaries.append(end)
                rows, offset = end.samples + group.num_rows, end.offset + size
                boundaries[-1] = Boundary(rows, offset, end.crc, end.part + 1)
            summary = Summary(metadata.schema.to_arrow_schema(), list(_incomplete(metadata)))
            summary = summary.with_index(metadata.num_rows)
        progress(file.size)
        total = max(1, shares.total())
        columns = json.dumps({name: round(shares[name] / total, 3) for name in owners})
        if boundaries[-1].samples == boundaries[-2].samples:  # its last row groups are empty
            boundaries.pop()
        return FileIndex.of(file, boundaries[1:], columns, summary.encode())

    def share_of(self, file: File, index: FileIndex, columns: Columns) -> float:
        if columns is None:
            return 1.0
        shares = _shares(index.columns)
        return max(0.001, sum(shares.get(name, 0) for name in columns))

    def estimate(self, block: Block, summary: Summary, schema: "pa.Schema") -> int:
        share = self.share_of(block.file, self._indexes[block.file], schema.names)
        return int((block.end.offset - block.start.offset) * share)

    def decoder(
        self, block: Block, summary: Summary, schema: "pa.Schema", storage: Storage, cache: Cache
    ) -> Decode:
        metadata = _metadata_of(block, storage, cache)

        def batches() -> Iterator["pa.RecordBatch"]:
            groups = RowGroups(metadata, range(block.start.part, block.end.part), schema.names)
            with _unchanged(block, storage):
                source = groups.source(block.file, storage)
                try:
                    with _naming(block.file):
                        yield from groups.batches(source)
                except Exception as error:
                    raise (source.failure or error) from None

        return batches


def _incomplete(metadata: "pq.FileMetaData") -> Iterator[str]:
    """The fields whose statistics count nulls. Those of a list would count empty lists too."""
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    for number in range(metadata.num_columns):
        if not (column := metadata.schema.column(number)).max_repetition_level:
            counts = (group.column(number).statistics for group in groups)
            if any(each is not None and each.has_null_count and each.null_count for each in counts):
                yield column.path


@contextmanager
def _unchanged(block: Block, storage: Storage) -> Iterator[None]:
    """Raise if a block's file has changed by the end of some reads, or explains their failure."""
    try:
        yield
    except ValueError:
        _check_unchanged(block, storage)
        raise
    _check_unchanged(block, storage)


def _check_unchanged(block: Block, storage: Storage) -> None:
    """A scan reads only the footer, so the index has no checksum of the rest.

    Where only the file's rights or links have moved its ctime, the footer decides: it has each
    column chunk's size and range.
    """
    try:
        storage.check_unchanged(file := block.file)
    except ChangedFileError:
        now = storage.stat(file.url)
        if not (now and file.has_new_rights(now)):
            raise
        if zlib.crc32(_fetch_footer(now, storage)) != block.end.crc:
            raise


def _metadata_of(block: Block, storage: Storage, cache: Cache) -> "pq.FileMetaData":
    """A file's footer. A shuffle comes back to a file only after the cache has let that go."""
    if (footer := _footers.get(key := (block.file, block.end.crc))) is None:
        footer = _footer_of(block, storage, cache)
        if len(footer) * len(_footers) > _FOOTERS_KEPT_BYTES:
            _footers.clear()
        _footers[key] = footer
    return _parsed(footer)


def _footer_of(block: Block, storage: Storage, cache: Cache) -> bytes:
    def store(create: Create) -> None:
        for _ in range(2):
            with suppress(Unreadable), _unchanged(block, storage):
                if zlib.crc32(footer := _fetch_footer(block.file, storage)) == block.end.crc:
                    create(len(footer)).write(footer)
                    return
        raise damaged(block.file)

    name = f"{key_of(*block.file, 'footer')}.block"
    while zlib.crc32(footer := bytes(cache.get(name, store))) != block.end.crc:
        cache.drop(name)  # it was kept unchecked by an earlier release, or for another index
    return footer


def _read_footer(file: File, storage: Storage) -> tuple[bytes, "pq.FileMetaData"]:
    footer = _fetch_footer(file, storage)
    with _naming(file):
        metadata = _parsed(footer)
    # pyarrow aborts the process if it is asked about an encrypted column.
    if metadata.serialized_size + _SIGNATURE_BYTES + 8 == len(footer):
        raise _encrypted(file)
    return footer, metadata


def _fetch_footer(file: File, storage: Storage) -> bytes:
    tail = storage.read(file, max(0, file.size - _USUAL_FOOTER_BYTES), file.size)
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if tail.endswith(_ENCRYPTED_MAGIC):
        raise _encrypted(file)
    if tail.endswith(_MAGIC) and size <= min(file.size, MAX_SAMPLE_BYTES):
        return storage.read(file, file.size - size, file.size - len(tail)) + tail[-size:]
    head = storage.read(file, 0, min(8, file.size))
    for magic, name in _WRAPPERS.items():
        if head.startswith(magic):
            raise ValueError(
                f"{file.name} is compressed as a whole with {name}, so no part of it can be read "
                "alone. Decompress it first: Parquet compresses its own pages."
            )
    raise Unreadable(
        f"{file.name} does not end as a Parquet file does. It is cut short, or something else, "
        "such as a Git LFS pointer. Copy it again."
    )


def _encrypted(file: File) -> ValueError:
    return ValueError(f"{file.name} is encrypted, and cannot be read. Write a copy that is not.")


@lru_cache(maxsize=8)  # a footer grows with its file's blocks, each of which needs it
def _parsed(footer: bytes) -> Any:
    return library("pyarrow.parquet").read_metadata(library().BufferReader(_MAGIC + footer))


@lru_cache(maxsize=256)
def _shares(columns: str) -> dict[str, float]:
    return dict(json.loads(columns))


@contextmanager
def _naming(file: File) -> Iterator[None]:
    """Give an error of pyarrow's the file's name and a cure."""
    pyarrow = library()
    try:
        yield
    except (pyarrow.ArrowException, OSError, MemoryError) as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        if isinstance(error, MemoryError) or _NO_MEMORY.search(cause):
            raise MemoryError(
                f"There is too little memory to decode {file.name} ({cause}). Use fewer workers, "
                "or leave some columns out."
            ) from None
        if _DAMAGE.search(cause):
            raise Unreadable(f"{file.name} is damaged ({cause}). Copy it again.") from None
        raise Unreadable(
            f"pyarrow {pyarrow.__version__} cannot read {file.name} ({cause}). If other programs "
            "can, upgrade pyarrow, or write the file with another codec or other types. If none "
            "can, copy it again."
        ) from None
