"""JSON Lines: a sample for each line that is not blank.

A scan only finds where the lines start, with numpy. A line is parsed when it is read, so one that
is not JSON is one bad sample rather than a bad file.
"""

import codecs
import json
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import IO, Any

import numpy as np

from seqloader.shards.blocks import (
    MAX_SAMPLE_BYTES,
    Block,
    Columns,
    FileIndex,
    OpenBlock,
    too_large,
)
from seqloader.shards.cache import Cache
from seqloader.shards.file_systems import File
from seqloader.shards.partitions import Partition, partitions_of
from seqloader.shards.records import CHUNK_BYTES, BadRecord, Read, Record, RecordFormat
from seqloader.shards.storage import Storage

_IS_INK = bytes(code not in b" \t\r\n" for code in range(256))
_MISTAKES = {
    rb"\xff\xfe|\xfe\xff": "is in UTF-16. Save it as UTF-8",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd": "is compressed. Add .gz or .zst to its name",
    rb"\s*[\[{][ \t\r]*\n": "holds one JSON value over many lines. Save each sample on one line, "
    "or an array of them in a .json file",
    rb"[^\r\n]+\r[\[{]": "ends its lines with CR alone. Save it with LF or CRLF",
}


class JsonLines(RecordFormat):
    """The format of `.jsonl` and `.ndjson` files. A scan names the usual mistakes in saving one."""

    name = "JSON Lines"
    has_lines = True

    def __init__(self, partition: Partition | None = None) -> None:
        self._partition = partition  # which it adds to each sample that is a dict
        self._partitions: dict[File, Partition] = {}

    def prepare(
        self, indexes: Mapping[File, FileIndex], columns: Columns, storage: Storage, cache: Cache
    ) -> None:
        self._partitions = partitions_of(list(indexes))

    def open(self, entry: memoryview, block: Block, columns: Columns) -> OpenBlock:
        if partition := self._partitions.get(block.file):
            return JsonLines(partition).open(entry, block, columns)
        return super().open(entry, block, columns)

    def starts(
        self, stream: IO[bytes], name: str, doubts: list[str] | None
    ) -> Iterator["array[int]"]:
        offset = last_start = lines = last_line = 0
        is_in_sample = False  # whether the line that a chunk begins in has had its start
        while chunk := stream.read(CHUNK_BYTES):
            if not offset:
                chunk = _checked_start(chunk, None if doubts is None else name)
            data = np.frombuffer(chunk, np.uint8)
            begins = np.flatnonzero(data == ord("\n")) + 1
            found = begins if is_in_sample else np.append(0, begins)
            found = found[found < len(data)]
            if (data[found] <= ord(" ")).any():  # so some lines may be blank
                is_ink = np.frombuffer(chunk.translate(_IS_INK), bool)
                found = found[np.logical_or.reduceat(is_ink, found)]
            if offset + (found[0] if len(found) else len(data)) - last_start > MAX_SAMPLE_BYTES:
                raise too_large(f"{name}, line {last_line + 1}")
            if len(found):
                last_start = offset + int(found[-1])
                last_line = lines + int(begins.searchsorted(found[-1], "right"))
            lines += len(begins)
            is_in_sample = (is_in_sample or len(found) > 0) and last_line == lines
            if len(found):
                yield array("q", (found + offset).astype(np.int64).tobytes())
            offset += len(data)

    def parse(self, record: Record, columns: Columns) -> Any:
        try:
            sample = json.loads(bytes(record))
        except (ValueError, RecursionError) as error:
            cause = str(error)
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
            raise BadRecord(
                f"is not JSON in UTF-8 ({cause}). Correct the line. With max_errors=, "
                "a DataLoader or cache() replaces it instead, and map_to_cache() leaves it out."
            ) from None
        if self._partition and isinstance(sample, dict):
            sample |= {name: each for name, each in self._partition.items() if name not in sample}
        if columns is None:
            return sample
        try:
            return {name: sample[name] for name in columns}
        except (KeyError, TypeError):
            has = list(sample) if isinstance(sample, dict) else []
            raise BadRecord(
                f"has the fields {has}, and columns asks for {list(columns)}. Ask only "
                "for fields that every line has."
            ) from None

    def labels(
        self, block: Block, read: Read, starts: Sequence[int], rows: Sequence[int]
    ) -> tuple[str, list[int]]:
        first, size = block.start.part + 1, starts[-1]
        is_open_ended = bytes(read([size - 1, size], [0])[0]) != b"\n"
        if block.end.part - block.start.part + is_open_ended == block.length:  # none is blank
            return "line", [first + row for row in rows]
        if not (kept := _line_numbers(block)):
            cuts, offsets = [*range(0, size, CHUNK_BYTES), size], np.asarray(starts)
            pieces = (np.frombuffer(read(cuts, [n])[0], np.uint8) for n in range(len(cuts) - 1))
            ends = [np.flatnonzero(p == ord("\n")) + n for n, p in zip(cuts, pieces, strict=False)]
            kept.append(first + np.concatenate(ends).searchsorted(offsets))
        return "line", kept[0][list(rows)].tolist()


@lru_cache(maxsize=16)
def _line_numbers(block: Block) -> list[Any]:
    """Holds the line numbers of a block with blank lines, so that they are counted only once."""
    return []


def _checked_start(chunk: bytes, name: str | None) -> bytes:
    """The first chunk with its BOM blanked out. With a name, a mistaken file is refused."""
    chunk = b"   " + chunk[3:] if chunk.startswith(codecs.BOM_UTF8) else chunk
    for pattern, mistake in _MISTAKES.items() if name else ():
        if re.match(pattern, chunk):
            raise ValueError(f"{name} {mistake}.")
    is_json = name and re.search(r"\.json(\.\w+)?$", name)
    if is_json and re.match(rb"\s*\[\s*\{[^\n]*\s*\Z", chunk):
        raise ValueError(
            f"{name} holds one JSON array, and other files are JSON Lines. Open one kind at a time."
        )
    if is_json and re.match(rb'\{"[^"]*":\{"0":.*\s*\Z', chunk):
        raise ValueError(f'{name} holds a table by column. Save it with to_json(orient="records").')
    return chunk
