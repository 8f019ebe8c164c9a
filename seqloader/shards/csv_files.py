"""CSV and TSV: a block is some megabytes of whole rows, and is cached as mapped Arrow.

A scan parses the whole file, so that a column's type suits its last row as well as its first. A
file that is compressed, or in an encoding such as UTF-16, cannot be read from the middle, so it is
one block. Its offsets and checksum are those of its text, once decompressed and in UTF-8.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from zlib_ng.zlib_ng import crc32

from seqloader.arrays.table_options import TableOptions
from seqloader.base.resources import ranks_on_this_machine, usable_cores
from seqloader.shards.arrow_entries import library
from seqloader.shards.blocks import (
    BLOCK_BYTES,
    Block,
    Boundary,
    Columns,
    FileIndex,
    Progress,
    damaged,
)
from seqloader.shards.cache import Cache
from seqloader.shards.compression import Fetched, Readable, contents_of, decompressor_of
from seqloader.shards.csv_header import (
    HEAD_BYTES,
    Header,
    check_first_rows,
    read_header,
    unnamed,
    unnamed_column,
)
from seqloader.shards.csv_options import CsvOptions
from seqloader.shards.csv_text import Dialect, Recoded, Stretch, is_like_ascii
from seqloader.shards.csv_values import Findings, Values, common_kind, first_refused, is_text
from seqloader.shards.file_systems import File
from seqloader.shards.storage import Storage
from seqloader.shards.table_format import Decode, Summary
from seqloader.shards.text_format import TextFormat
from seqloader.shards.threads import THREADS

if TYPE_CHECKING:
    import pyarrow as pa

    from seqloader.arrays.arrow_fields import Field

_FIRST_ROWS = 100  # against which the header is checked


class Csv(TextFormat):
    """The format of `.csv` and `.tsv` files."""

    name = "CSV"

    def __init__(self, options: TableOptions) -> None:
        super().__init__(options._replace(dtypes=options.all_dtypes()))
        self._csv = CsvOptions(**options.text)
        self._is_recoded = not is_like_ascii(self._csv.encoding)
        self._encoding = "utf-8" if self._is_recoded else self._csv.encoding

    def scans_at_once(self, is_remote: bool) -> int:
        # Parsing keeps a core busy, and takes some 50 MB. The other ranks are waiting for it.
        cores = math.ceil(usable_cores().share * ranks_on_this_machine())
        return THREADS if is_remote else min(THREADS, cores)

    def scan(self, file: File, storage: Storage, cache: Cache, progress: Progress) -> FileIndex:
        source, head = self._text(file, contents_of(file, storage, progress, cache.limit)), b""
        while len(head) < HEAD_BYTES and (more := source.read(HEAD_BYTES)):
            head += more
        header = read_header(head, file.name, self._csv, self._encoding)
        dialect, values = self._dialect(file, header), Values(self._csv)
        findings = {name: Findings(name, values) for name in header.names}
        end, boundaries = Boundary(0, header.end, crc32(head[: header.end]), header.lines), []
        for rows in dialect.stretches(head[header.end :], source, header.lines, BLOCK_BYTES):
            table = dialect.table(rows, header.names, header.names)
            if len(table) and not end.samples:
                check_first_rows(table[:_FIRST_ROWS], header, file.name, self._csv)
            place = partial(_place, dialect, rows, header)
            self._survey(file.name, table, header, findings, place)
            offset, crc = end.offset + len(rows.data), crc32(rows.data, end.crc)
            end = Boundary(end.samples + len(table), offset, crc, 0)
            if len(table):
                boundaries.append(end)
        if not self._can_be_cut(file):
            boundaries = [end] if boundaries else []
        # A spreadsheet may save columns that are blank from top to bottom.
        kept = [
            found
            for number, found in enumerate(findings.values())
            if found.has_values or found.name != unnamed(number)
        ]
        schema = library().schema([found.field() for found in kept])
        incomplete = [found.name for found in kept if found.has_gaps]
        summary = Summary(schema, incomplete, self.settings, json.dumps(header)).encode()
        return FileIndex.of(file, boundaries, summary=summary)

    def prepare(
        self, indexes: Mapping[File, FileIndex], columns: Columns, storage: Storage, cache: Cache
    ) -> None:
        examples = {index.summary: file for file, index in indexes.items()}
        self._schemas = {file: Summary.decode(text).schema for text, file in examples.items()}
        holders = {name: file for file, schema in self._schemas.items() for name in schema.names}
        for file, schema in self._schemas.items():
            if lacking := set(holders).intersection(columns or holders).difference(schema.names):
                raise ValueError(
                    f"{file.name} has no column {(name := min(lacking))!r}, and "
                    f"{holders[name].name} has. Make their headers alike, or name the columns that "
                    "they share in columns=."
                )
        super().prepare(indexes, columns, storage, cache)
        types = [kind for schema in self._schemas.values() for kind in schema.types]
        if self._csv.date_format and not any(map(library().types.is_temporal, types)):
            raise ValueError(
                f"No column of {next(iter(indexes)).name} fits date_format="
                f"{self._csv.date_format!r} in all of its rows. Correct it, or leave it out. To "
                'find the line at fault, pass dtypes= with "datetime64[s]" for the column.'
            )

    def common_field(self, name: str, fields: Mapping["pa.Field", File]) -> "pa.Field":
        found = [schema.field(name) for schema in self._schemas.values()]
        return library().field(name, self.dtypes.get(name) or common_kind(found))

    def incomplete(self) -> Iterator["Field"]:
        # A column of text keeps its blanks, and words such as NA.
        return (
            f
            for f in super().incomplete()
            if not is_text(self.schema.field(f.path[0]).type) or f.path[0] in self._partitioned
        )

    def estimate(self, block: Block, summary: Summary, schema: "pa.Schema") -> int:
        return max(super().estimate(block, summary, schema), 8 * len(schema) * block.length)

    def decoder(
        self, block: Block, summary: Summary, schema: "pa.Schema", storage: Storage, cache: Cache
    ) -> Decode:
        return partial(self._decode, block, Header(*json.loads(summary.extra)), schema, storage)

    def _survey(
        self,
        file_name: str,
        table: "pa.Table",
        header: Header,
        findings: dict[str, Findings],
        place: Callable[[int], str],
    ) -> None:
        """Note what each column holds in some rows, and refuse what has no name or does not fit."""
        compute, values = library("pyarrow.compute"), Values(self._csv)
        repeats = np.arange(len(table))
        for number, (name, found) in enumerate(findings.items()):
            text = table[name].combine_chunks()
            found.add(text, place)
            if number and found.has_values and name == unnamed(number):
                raise unnamed_column(file_name, header, number)
            if len(repeats) and name != unnamed(number):
                same = compute.equal(text.take(repeats) if number else text, name)
                repeats = repeats[same.to_numpy(zero_copy_only=False)]
        if len(repeats) and len(findings) > 1:
            raise ValueError(
                f"{place(int(repeats[0]))} has the names of the columns as its values. If files "
                "were joined, remove that line. With names=, pass skip_lines= to leave it out."
            )
        for name in filter(self.dtypes.__contains__, findings):
            text, kind = table[name].combine_chunks(), self.dtypes[name]
            try:
                values.convert(text, kind)
            except ValueError:
                row = first_refused(text, partial(values.convert, kind=kind))
                raise ValueError(
                    f"{place(row)} has {text[row].as_py()[:80]!r} in the column {name!r}, which is "
                    f"no {kind}. Correct the value, give the column another type in dtypes=, or "
                    "say how it is written with decimal=, thousands= or date_format=."
                ) from None
            except NotImplementedError:
                raise TypeError(
                    f"dtypes asks for {name!r} as {kind}, which CSV cannot hold. Read it as text."
                ) from None

    def _decode(
        self, block: Block, header: Header, schema: "pa.Schema", storage: Storage
    ) -> Iterator["pa.RecordBatch"]:
        file, start, end = block
        if self._can_be_cut(file):
            source: Readable = Fetched(storage, file, int, start.offset, end.offset)
        else:
            source = self._text(file, contents_of(file, storage))
        dialect, values, head = self._dialect(file, header), Values(self._csv), b""
        above, given = 0 if start.offset else header.end, self.options.categories
        filled = {name for name in self.options.fill if "" not in (given.get(name) or ())}
        try:
            while len(head) < above and (more := source.read(above - len(head))):
                head += more
            crc = crc32(head[:above], start.crc)
            for rows in dialect.stretches(head[above:], source, 0, BLOCK_BYTES):
                crc, table = crc32(rows.data, crc), dialect.table(rows, header.names, schema.names)
                columns = [
                    values.convert(table[f.name].combine_chunks(), f.type, f.name in filled)
                    for f in schema
                ]
                yield library().record_batch(columns, schema.names)
        except ValueError:  # its scan found nothing wrong, so these are other bytes
            crc = -1
        if crc != end.crc:
            storage.check_unchanged(file)
            raise damaged(file)

    def _can_be_cut(self, file: File) -> bool:
        return not (self._is_recoded or decompressor_of(file.name))

    def _text(self, file: File, contents: Readable) -> Readable:
        return Recoded(contents, self._csv.encoding, file.name) if self._is_recoded else contents

    def _dialect(self, file: File, header: Header) -> Dialect:
        return Dialect(file.name, header.delimiter, self._csv.quote, self._encoding)


def _place(dialect: Dialect, rows: Stretch, header: Header, row: int) -> str:
    return f"{dialect.name}, line {dialect.line_of(rows, row, len(header.names))}"
