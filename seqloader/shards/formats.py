"""Telling a file's format by its name."""

import os
from collections.abc import Sequence

from seqloader.shards.blocks import Format
from seqloader.shards.compression import DECOMPRESSORS
from seqloader.shards.json_lines import JsonLines
from seqloader.shards.parquet import Parquet
from seqloader.shards.tar import Tar
from seqloader.shards.versions import File

_TAR, _LINES, _PARQUET = Tar(), JsonLines(), Parquet()
_RECORDS: dict[str, Format] = {".tar": _TAR, ".jsonl": _LINES, ".ndjson": _LINES, ".json": _LINES}
_WHOLE = {**_RECORDS, ".parquet": _PARQUET, ".pq": _PARQUET, ".tgz": _TAR, ".zst": _LINES}
SUFFIXES_IN_WORDS = (
    "a shard's name ends in .tar, .tgz, .parquet, .jsonl or .ndjson, and perhaps then in .gz, "
    ".zst, .bz2 or .xz"
)


def format_of(name: str) -> Format | None:
    stem, suffix = os.path.splitext(name.lower())
    inner = _RECORDS.get(os.path.splitext(stem)[1]) if suffix in DECOMPRESSORS else None
    return inner or _WHOLE.get(suffix)


def common_format(files: Sequence[File]) -> Format:
    examples = {format_of(name): name for name in (file.name for file in reversed(files))}
    if None in examples:
        raise ValueError(
            f"The name of {examples[None]} does not say what it is: {SUFFIXES_IN_WORDS}."
        )
    if len(examples) > 1:
        raise ValueError(
            f"These shards are of several formats: {' and '.join(sorted(examples.values()))}. Open "
            "one kind at a time, with a pattern such as *.tar."
        )
    return next(filter(None, examples))
