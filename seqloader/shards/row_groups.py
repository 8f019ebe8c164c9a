"""Fetching and decoding some of a Parquet file's row groups, in bounded memory.

The footer says how large a column is as it is stored. Text that repeats is stored once, and may be
any number of times larger when it is written out. So where it can be, it is kept as codes into a
dictionary, which makes its entry in the cache about as large as the index says. Where it cannot, it
is decoded a few rows at a time.
"""

import io
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from seqloader.reading.arrow import is_bytes_or_text
from seqloader.shards.arrow_entries import PIECE_BYTES, library
from seqloader.shards.file_systems import File
from seqloader.shards.storage import Storage
from seqloader.shards.threads import check_cancelled

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

Span = tuple[int, int]

_HELD_BYTES = 32_000_000  # of small columns, which are fetched whole. Buffers for the rest match.
_BUFFER_BYTES = 1 << 18, 1 << 23  # the least and the most, for each of the rest
_GAP_BYTES = 1 << 12  # one up to this size is fetched, to spare a request
_DICTIONARY_BYTES = 2_000_000  # writers give up on a dictionary at about half of this
_FIRST_ROWS, _MOST_ROWS = 16, 1024  # in a batch, if the footer does not bound its size
# In Thrift's compact protocol: the page's type, two sizes, perhaps a checksum, and its entries.
_DICTIONARY_PAGE = re.compile(
    rb"\x15\x04(?:\x15[\x80-\xff]*[\0-\x7f]){2,3}[\x3c\x4c]\x15([\x80-\xff]*[\0-\x7f])"
)
_WIDTHS = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8, "BYTE_ARRAY": 4}


class Leaf(NamedTuple):
    """One of Parquet's columns. A struct has one for each of its fields."""

    number: int
    owner: str  # the field of a sample that it is part of
    kind: "pa.DataType"


def leaves_of(metadata: "pq.FileMetaData") -> list[Leaf]:
    fields = metadata.schema.to_arrow_schema()
    found = [(field.name, kind) for field in fields for kind in _kinds_in(field.type)]
    return [Leaf(number, *each) for number, each in enumerate(found)]


def _kinds_in(kind: Any) -> list["pa.DataType"]:
    if hasattr(kind, "storage_type"):  # an extension, whose parts must keep their types
        return [kind] * len(_kinds_in(kind.storage_type))
    parts = [kind.field(number).type for number in range(kind.num_fields)]
    return [inner for part in parts for inner in _kinds_in(part)] or [kind]


def stored_size(chunk: "pq.ColumnChunkMetaData") -> int:
    """The bytes of a column, with each repeat as a code. Blocks, and so orders, depend on this."""
    return int(
        max(chunk.total_uncompressed_size, chunk.num_values * _WIDTHS.get(chunk.physical_type, 0))
    )


class RowGroups:
    """Some columns of consecutive row groups."""

    def __init__(self, metadata: "pq.FileMetaData", numbers: range, columns: list[str]) -> None:
        self._metadata, self._numbers, self._columns = metadata, numbers, columns
        self._leaves = [leaf for leaf in leaves_of(metadata) if leaf.owner in columns]
        groups = map(metadata.row_group, numbers)
        self._chunks = [
            (leaf, group.column(leaf.number))
            for group in groups
            if group.num_rows
            for leaf in self._leaves
        ]
        self.estimate = sum(stored_size(chunk) for _, chunk in self._chunks)
        self._is_small = self.estimate <= 2 * PIECE_BYTES
        self._coded = {leaf for leaf, chunk in self._chunks if self._is_kept_coded(leaf, chunk)}
        self._coded -= {leaf for leaf, chunk in self._chunks if _has_deltas(chunk)}
        self._distinct: set[Leaf] = set()  # whose dictionaries show that nothing repeats

    def source(self, file: File, storage: Storage) -> "Source":
        return Source(file, storage, [_span(chunk) for _, chunk in self._chunks])

    def batches(self, source: "Source") -> Iterator["pa.RecordBatch"]:
        if self._is_small:  # so all of it has been fetched
            coded = [pair for pair in self._chunks if pair[0] in self._coded]
            self._distinct = self._coded - {leaf for leaf, it in coded if _may_repeat(it, source)}
            self._coded -= self._distinct  # pyarrow would hash and copy each value once more
        reader = library("pyarrow.parquet").ParquetFile(
            source,
            metadata=self._metadata,
            read_dictionary=[leaf.number for leaf in self._coded],
            buffer_size=source.buffer_bytes,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        leaves = [leaf.number for leaf in self._leaves]
        # One group at a time, since pyarrow cannot change a struct's dictionary within a batch.
        for number in self._numbers:
            for batch in self._decode(reader.reader, number, leaves):
                yield batch.select(self._columns)

    def _decode(self, reader: Any, number: int, leaves: list[int]) -> Iterator["pa.RecordBatch"]:
        group = self._metadata.row_group(number)
        shared, own, is_bounded = 0, 1, True  # each batch has its own copy of what is shared
        for leaf in self._leaves:
            chunk = group.column(leaf.number)
            if leaf in self._coded or library().types.is_dictionary(leaf.kind):
                shared, own = shared + chunk.total_uncompressed_size, own + 4 * chunk.num_values
                continue
            width = self._metadata.schema.column(leaf.number).length
            own += max(stored_size(chunk), chunk.num_values * (width or 0))
            if chunk.physical_type == "BYTE_ARRAY" and leaf not in self._distinct:
                is_bounded &= self._is_small and not (_has_codes(chunk) or _has_deltas(chunk))
        most = max(1, group.num_rows * 2 * PIECE_BYTES // own)
        rows = most
        if not is_bounded:
            rows, most = min(_FIRST_ROWS, most), min(max(_MOST_ROWS, shared // 1000), most)
        for batch in reader.iter_batches(
            min(rows, group.num_rows or 1), [number], column_indices=leaves, use_threads=False
        ):
            size = max(1, batch.get_total_buffer_size() - shared)
            rows = max(1, min(4 * rows, most, len(batch) * PIECE_BYTES // size))
            reader.set_batch_size(rows)
            yield batch

    def _is_kept_coded(self, leaf: Leaf, chunk: "pq.ColumnChunkMetaData") -> bool:
        """Not if its writer may have given up on the dictionary, to which pyarrow adds the rest."""
        is_short = chunk.total_uncompressed_size <= _DICTIONARY_BYTES + 2 * chunk.num_values
        return is_bytes_or_text(leaf.kind) and _has_codes(chunk) and (self._is_small or is_short)


def _has_codes(chunk: "pq.ColumnChunkMetaData") -> bool:
    return not {"PLAIN_DICTIONARY", "RLE_DICTIONARY"}.isdisjoint(chunk.encodings)


def _may_repeat(chunk: "pq.ColumnChunkMetaData", source: "Source") -> bool:
    """False if the header of its dictionary's page counts as many entries as it has values."""
    source.seek(_span(chunk)[0])
    header = _DICTIONARY_PAGE.match(source.read(min(32, chunk.total_compressed_size)))
    zigzag = sum((byte & 127) << 7 * n for n, byte in enumerate(header[1] if header else b""))
    return bool(zigzag >> 1 != chunk.num_values)


def _has_deltas(chunk: "pq.ColumnChunkMetaData") -> bool:
    return not {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}.isdisjoint(chunk.encodings)


def _span(chunk: "pq.ColumnChunkMetaData") -> Span:
    start = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)
    return start, start + chunk.total_compressed_size


def _merged(spans: list[Span]) -> list[Span]:
    merged = spans[:1]
    for start, stop in spans[1:]:
        if start - merged[-1][1] <= _GAP_BYTES:
            start = merged.pop()[0]
        merged.append((start, stop))
    return merged


class Source(io.RawIOBase):
    """A file for pyarrow. The smallest spans are fetched at once, and others as they are read."""

    failure: BaseException | None = None  # of a request. pyarrow may report it as one of its own.

    def __init__(self, file: File, storage: Storage, spans: list[Span]) -> None:
        self._fetch: Callable[[int, int], bytes] = partial(storage.read, file)
        self._size, self._position = file.size, 0
        spans = sorted(spans, key=lambda span: span[1] - span[0])
        count = bisect_right(list(accumulate(stop - start for start, stop in spans)), _HELD_BYTES)
        held = _merged(sorted(spans[:count]))
        self._starts = [start for start, _ in held]
        self._held = [memoryview(self._fetch(start, min(stop, file.size))) for start, stop in held]
        (least, most), others = _BUFFER_BYTES, len(spans) - count
        self.buffer_bytes = others and min(max(least, _HELD_BYTES // others), most)

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        """Bytes, or a view of them, which pyarrow takes without a copy."""
        start = self._position
        stop = self._position = self._size if size < 0 else min(self._size, start + size)
        if (number := bisect_right(self._starts, start) - 1) >= 0:
            first, data = self._starts[number], self._held[number]
            if stop <= first + len(data):
                return data[start - first : stop - first]
        try:
            check_cancelled()
            return self._fetch(start, stop)
        except BaseException as error:
            self.failure = error
            raise
