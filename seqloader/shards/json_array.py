"""A JSON array of objects, as a table. Python's `json` parses it whole, so a file is one block."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from zlib_ng.zlib_ng import crc32

from seqloader.base.messages import format_bytes
from seqloader.shards.arrow_entries import library
from seqloader.shards.arrow_files import with_nulls
from seqloader.shards.blocks import Block, Boundary, FileIndex, Progress, damaged
from seqloader.shards.cache import Cache
from seqloader.shards.compression import contents_of, decompressor_of, head_of
from seqloader.shards.csv_values import is_text
from seqloader.shards.file_systems import File
from seqloader.shards.storage import Storage
from seqloader.shards.table_format import Decode, Summary
from seqloader.shards.text_format import DOUBT, TextFormat

if TYPE_CHECKING:
    import pyarrow as pa

MAX_ARRAY_BYTES = 100_000_000  # which take about ten times as much memory as Python's objects
_CELLS_PER_BYTE, _FEW_CELLS = 4, 1_000_000
_HEAD_BYTES, _LINE_BYTES = 256, 1 << 20
_Objects = list[dict[str, Any]]
_ERRORS = ValueError, TypeError, OverflowError, NotImplementedError


def holds_arrays(files: Sequence[File], storage: Storage) -> bool:
    """Whether `.json` files are arrays, and not JSON Lines. The first that has samples decides."""
    has_empty_array = False
    for file in files:
        with suppress(ValueError):  # its scan will say what is wrong
            head = head_of(file, storage, _HEAD_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
            if re.fullmatch(rb"(\[\s*\]\s*)?", head):
                has_empty_array |= bool(head)
                continue
            if not re.match(rb"\[\s*(\{|\Z)|\[[ \t\r]*\n", head):
                return False
            line, _, rest = head_of(file, storage, _LINE_BYTES).strip().partition(b"\n")
            try:
                json.loads(line if rest else "")
            except (ValueError, RecursionError):
                return True
            return False  # each line is a list
    return has_empty_array


class JsonArray(TextFormat):
    """The format of `.json` files that hold one array. A key that an object lacks is a null."""

    name = "JSON"

    def scans_at_once(self, is_remote: bool) -> int:
        return 1  # `json` holds the GIL, so more would only take more memory

    def scan(self, file: File, storage: Storage, cache: Cache, progress: Progress) -> FileIndex:
        pyarrow, fields, incomplete = library(), [], []
        objects = _objects(file, data := _read(file, storage, progress))
        names = dict.fromkeys(name for each in objects for name in each)
        if objects and not names:
            raise ValueError(f"The objects in {file.name} are all empty. Write it again.")
        if len(names) * len(objects) > max(_FEW_CELLS, _CELLS_PER_BYTE * len(data)):
            raise ValueError(
                f"{file.name} is no table: its objects have {len(names):,} different keys, "
                "and each has few of them. Save it as JSON Lines."
            )
        for name in names:
            values = [each.get(name) for each in objects]
            if name in self.dtypes:
                try:
                    _column(values, self.dtypes[name])
                except _ERRORS:
                    raise ValueError(_misfit(file, name, values, self.dtypes[name])) from None
            try:
                column = _column(values, None)
            except _ERRORS:
                doubt = {DOUBT: _misfit(file, name, values, None)}
                fields.append(pyarrow.field(name, pyarrow.string(), metadata=doubt))
                incomplete += [name] * (None in values)
            else:
                fields.append(pyarrow.field(name, column.type))
                incomplete += with_nulls(name, column)
        blocks = [Boundary(len(objects), len(data), crc32(data))] if objects else []
        summary = Summary(pyarrow.schema(fields), incomplete, self.settings).encode()
        return FileIndex.of(file, blocks, summary=summary)

    def common_field(self, name: str, fields: Mapping["pa.Field", File]) -> "pa.Field":
        if name in self.dtypes and is_text(self.dtypes[name]):
            return library().field(name, self.dtypes[name])
        return super().common_field(name, fields)

    def decoder(
        self, block: Block, summary: Summary, schema: "pa.Schema", storage: Storage, cache: Cache
    ) -> Decode:
        return partial(self._decode, block, schema.names, storage)

    def _decode(
        self, block: Block, names: list[str], storage: Storage
    ) -> Iterator["pa.RecordBatch"]:
        if crc32(data := _read(block.file, storage, int)) != block.end.crc:
            storage.check_unchanged(block.file)
            raise damaged(block.file)
        objects = _objects(block.file, data)
        columns = [_column([o.get(n) for o in objects], self.dtypes.get(n)) for n in names]
        yield library().record_batch(columns, names)


def _read(file: File, storage: Storage, progress: Progress) -> bytes:
    if decompressor_of(file.name) or file.size <= MAX_ARRAY_BYTES:
        source, pieces, size = contents_of(file, storage, progress), [], 0
        while size <= MAX_ARRAY_BYTES and (piece := source.read(1 << 22)):
            pieces.append(piece)
            size += len(piece)
        if size <= MAX_ARRAY_BYTES:
            return b"".join(pieces)
    raise ValueError(
        f"{file.name} is a JSON array of over {format_bytes(MAX_ARRAY_BYTES)}, which is the most, "
        "since one is parsed whole. Split it, or save it as JSON Lines, which has no limit."
    )


def _objects(file: File, data: bytes) -> _Objects:
    try:
        found = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{file.name} is not one JSON array in UTF-8 ({error}). Correct it or, if it is JSON "
            "Lines, end its name in .jsonl."
        ) from None
    if not isinstance(found, list):
        raise ValueError(f"{file.name} is no JSON array, as others are. Open one kind at a time.")
    for number, item in enumerate(found):
        if not isinstance(item, dict):
            raise ValueError(
                f"Item {number} of {file.name} is {json.dumps(item)[:80]}, and not an object. Save "
                'each row as one, as pandas does with orient="records".'
            )
    return found


def _column(values: list[Any], kind: "pa.DataType | None") -> "pa.Array":
    pyarrow = library()
    if kind is not None and is_text(kind):
        texts = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
        return pyarrow.array(texts, pyarrow.string())
    if bool in (classes := set(map(type, values))) and classes & {int, float}:
        raise TypeError("pyarrow would take true for 1.0")
    try:
        column = pyarrow.array(values)
    except OverflowError:
        if float in classes:
            raise
        column = pyarrow.array(values, pyarrow.uint64())
    if kind is None or column.type.num_fields:
        return column
    return column.cast(kind, safe=not pyarrow.types.is_floating(kind))


def _misfit(file: File, name: str, values: list[Any], kind: "pa.DataType | None") -> str:
    """Why a column cannot be made: the first value with which those above it fail."""
    low, high = 0, len(values)
    while high - low > 1:
        try:
            _column(values[: (middle := (low + high) // 2)], kind)
            low = middle
        except _ERRORS:
            high = middle
    why = f"is no {kind}" if kind else "shares no type with the values above it"
    return (
        f"Item {low} of {file.name} has {json.dumps(values[low])[:80]} for {name!r}, which {why}. "
        f"Correct it, leave the column out with columns=, or pass dtypes={{{name!r}: str}}."
    )
