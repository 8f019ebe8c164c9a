"""Tar files in WebDataset's convention: a sample is the adjacent members that share a key.

The headers are parsed here. `tarfile` takes ten times as long over one, which is most of the time
for small samples, and it passes over a truncated archive in silence.
"""

import re
import struct
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import IO, Any

from seqloader.shards import tar_layout
from seqloader.shards.blocks import (
    MAX_SAMPLE_BYTES,
    Block,
    Columns,
    FileIndex,
    is_not_data,
    too_large,
)
from seqloader.shards.file_systems import File
from seqloader.shards.records import CHUNK_BYTES, BadRecord, Layout, Read, Record, RecordFormat

_HEADER = tar_layout.HEADER
_END = bytes(_HEADER)
_USUAL_RECORD = 20 * _HEADER  # tar pads a file to a multiple of its record's size
_LARGEST_RECORD = 1 << 24
# The kinds of header.
_FILES, _LINKS_AND_SPARSE, _WITHOUT_DATA, _EXTENSIONS = b"0\x007", b"12S", b"3456", b"xXLKg"
_PAX_FIELD = re.compile(rb"(?:^|\n)\d+ (path|size|GNU\.sparse\.\w+)=([^\n]*)")
# A header's name, size and kind, and the first byte of the prefix to its name.
_unpack = struct.Struct("100s24x12s20xc188x?").unpack_from
_NUMBERED = re.compile(r"(^|\.)\d")
_DIGIT = re.compile(r"\d")
_MOST_VIEWS = 8  # such as `cam0` and `cam1`. More of them are likely to be samples.

Member = tuple[int, str, int]  # where its first header starts, its name and its size


class Tar(RecordFormat):
    """The format of tars. A scan refuses one whose samples would be split, merged or lost."""

    name = "tar"

    def starts(
        self, stream: IO[bytes], name: str, doubts: list[str] | None
    ) -> Iterator["array[int]"]:
        key, suffixes, sample_start, is_whole = None, set[str](), 0, doubts is not None
        earlier: dict[str | None, set[str]] = {}
        unnamed = ""
        for start, path, size in _members(stream, name, is_whole):
            its_key, suffix = _split(path)
            if suffix and its_key != key:
                _check_adjacent(name, key, suffixes, earlier if is_whole else {})
                key, suffixes, sample_start = its_key, set(), start
                yield array("q", [start])
            if start + size - sample_start > MAX_SAMPLE_BYTES:
                raise too_large(f"{path!r} in {name}")
            if suffix in suffixes:
                raise ValueError(
                    f"{name} has two members {path!r} in a row. Give each sample its own key."
                )
            if suffix:
                suffixes.add(suffix)
            elif suffix is not None and not is_not_data(path.rpartition("/")[2]):
                unnamed = unnamed or path
        _check_adjacent(name, key, suffixes, earlier)
        if doubts is not None:
            doubts += _merged_samples(earlier)
            if unnamed:
                doubts.append(
                    f"{unnamed!r} has no suffix, and so belongs to no sample. Give it one, or "
                    "leave it out by naming the suffixes that you want in columns="
                )

    def share_of(self, file: File, index: FileIndex, columns: Columns) -> float:
        if index.columns and columns is None:
            raise ValueError(f"In {file.name}, {index.columns}.")
        return 1.0

    def layout_of(self, data: bytes) -> Layout:
        return tar_layout.layout_of(data) or super().layout_of(data)

    def reader(self, data: Record, table: Record, columns: Columns) -> Callable[[int], Any]:
        return tar_layout.reader(data, table, _fields_for(columns).__getitem__)

    def parse(self, record: Record, columns: Columns) -> Any:
        sample: dict[str, Any] = {}
        extended: dict[bytes, bytes] = {}
        fields, offset, last = _fields_for(columns), 0, len(record) - _HEADER
        while offset <= last:
            path, digits, kind, has_prefix = _unpack(record, offset)
            start = offset + _HEADER
            if kind == b"0" and not (extended or has_prefix) and digits[0] == 48 > digits[11]:
                stop = start + int(digits[:11], 8)
            else:
                code, path, size = _fields(bytes(record[offset:start]), extended)
                stop, is_extension = start + size, code in _EXTENSIONS
                more = _extension(code, bytes(record[start:stop])) if is_extension else {}
                extended, path = extended | more if is_extension else {}, path * (code in _FILES)
            offset = stop + -stop % _HEADER
            path = path.partition(b"\0")[0]
            stem, _, suffix = path.rpartition(b"/")[2].partition(b".")
            if stem and suffix:
                if not sample:
                    sample["__key__"] = path[: -len(suffix) - 1].decode("utf-8", "surrogateescape")
                if field := fields[suffix]:
                    sample[field] = record[start:stop].tobytes()
        # An index that was published without this check may have merged them.
        if columns is None and len(sample) > 4 and _are_numbered(_views(list(sample)[1:])):
            raise BadRecord(f"is in doubt: {_merged(sample['__key__'], list(sample)[1:])}.")
        if columns and (missing := [c for c in columns if c not in sample and "*" not in c]):
            raise BadRecord(
                f"has no {missing[0]!r}. Ask in columns only for suffixes that every sample has."
            )
        return sample

    def labels(
        self, block: Block, read: Read, starts: Sequence[int], rows: Sequence[int]
    ) -> tuple[str, list[str]]:
        return "__key__", [self.parse(read(starts, [row])[0], ())["__key__"] for row in rows]


def _split(path: str) -> tuple[str, str | None]:
    """A member's key and its suffix, which is None for a hidden file such as macOS's `._` ones."""
    base = path.rfind("/") + 1
    if (dot := path.find(".", base)) < 0:
        return path, ""
    return path[:dot], None if dot == base else path[dot + 1 :].lower()


def _views(suffixes: Collection[str]) -> Counter[str]:
    """How many members each middle part has, as `seg` in `a.seg.png`. Empty if one has none."""
    views = Counter[str]()
    for suffix in suffixes:
        if not (view := suffix.removesuffix(".gz").rpartition(".")[0]):
            return Counter()
        views[view] += 1
    return views


class _Fields(dict[bytes, str]):
    """What a sample calls the member with each suffix, or "" if it is not among the columns."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    def __missing__(self, suffix: bytes) -> str:
        name, columns = suffix.decode("utf-8", "surrogateescape").lower(), self._columns
        patterns = (each for each in columns or () if "*" in each)
        if not (columns is None or name in columns or any(fnmatchcase(name, p) for p in patterns)):
            name = ""
        return self.setdefault(suffix, name) if len(self) < 4096 else name


_fields_for = lru_cache(_Fields)


def _are_numbered(views: Counter[str]) -> bool:
    """Whether they look like a series of samples: numbered pairs, or many with a number."""
    pairs = sum(count > 1 and bool(_NUMBERED.search(view)) for view, count in views.items())
    return pairs > 1 or sum(map(bool, map(_DIGIT.search, views))) > _MOST_VIEWS


def _merged_samples(samples: dict[str | None, set[str]]) -> list[str]:
    """Describe the first sample that may be several, whose names have a dot of their own.

    The fields of true samples recur from one to the next, and the rest of a name does not.
    """
    uses = Counter(suffix for suffixes in samples.values() for suffix in suffixes)
    for key, suffixes in samples.items():
        if len(views := _views(suffixes)) > 1:
            is_alone = all(uses[suffix] == 1 for suffix in suffixes)
            may_be_many = len(views) > _MOST_VIEWS or (len(samples) > 1 and min(views.values()) > 1)
            if _are_numbered(views) or (is_alone and may_be_many):
                return [_merged(key, suffixes)]
    return []


def _merged(key: str | None, suffixes: Collection[str]) -> str:
    return (
        f"{len(suffixes):,} members from '{key}.{min(suffixes)}' to '{key}.{max(suffixes)}' would "
        "be one sample, since a key ends at the first dot. If they are several, make the file "
        "again with _ for the dots in their keys. If they are one, as a video's frames are, "
        'name its fields in columns=, or pass columns=["*"]'
    )


def _check_adjacent(
    name: str, key: str | None, suffixes: set[str], earlier: dict[str | None, set[str]]
) -> None:
    """Refuse a sample that looks like the rest of an earlier one. A whole key may come twice."""
    if key is not None and earlier.setdefault(key, suffixes).isdisjoint(suffixes):
        raise ValueError(
            f"The members of the sample {key!r} are not next to each other in {name}. Make the "
            "file again with `tar --sort=name`."
        )


def _members(stream: IO[bytes], name: str, is_whole: bool) -> Iterator[Member]:
    """The files in a stream, each before its data is read. It goes on past an end mark."""
    start = offset = zeros = 0
    extended: dict[bytes, bytes] = {}
    header = last = data = b""
    while len(header := stream.read(_HEADER)) == _HEADER:
        last, offset = header, offset + _HEADER
        if header == _END:
            start, zeros = offset, zeros + _HEADER
            if is_whole and zeros > 2 * _HEADER + _LARGEST_RECORD:
                raise _hole(name, zeros, offset)
            continue
        if zeros and is_whole:
            _check_padding(name, zeros, offset - _HEADER, may_be_cut=True)
        zeros = 0
        kind, path, size = _checked(header, extended, name, offset - _HEADER)
        padded = size + -size % _HEADER
        if kind in _EXTENSIONS:
            extended |= _extension(kind, stream.read(padded)[:size])
            offset += padded
            continue
        if kind in _FILES and not path.endswith("/"):
            yield start, path, size
        for done in range(0, padded, CHUNK_BYTES):
            if not (data := stream.read(min(CHUNK_BYTES, padded - done))):
                break
        start = offset = offset + padded
        extended = {}
    if is_whole and (last != _END or header.strip(b"\0")):
        raise ValueError(f"{name} is cut short: it has no tar's end mark. Copy it again.")
    if is_whole:
        # Zeros that begin inside a member are a cut, unless the length shows an unusual record.
        may_be_cut = zeros == offset or (data.endswith(_END) and offset % _USUAL_RECORD == 0)
        _check_padding(name, zeros, offset, may_be_cut)


def _check_padding(name: str, zeros: int, end: int, may_be_cut: bool) -> None:
    """Refuse more zeros than an end mark and the rest of a record, as a broken download has.

    A tar does not say how long its records are, but they divide its length. Where there is another
    sign of a cut, only the usual size and powers of two are believed.
    """
    least = zeros - 2 * _HEADER
    if least <= max(_USUAL_RECORD, min(end & -end, CHUNK_BYTES)):
        return
    if may_be_cut or all(end % size for size in range(least, _LARGEST_RECORD + 1, _HEADER)):
        raise _hole(name, zeros, end)


def _hole(name: str, zeros: int, end: int) -> ValueError:
    return ValueError(
        f"{name} has {zeros:,} zeros from byte {end - zeros:,}, where samples are likely to be "
        "missing. Copy it again. If they are only padding, make it again with `tar -b 20`."
    )


def _checked(
    header: bytes, extended: dict[bytes, bytes], name: str, offset: int
) -> tuple[int, str, int]:
    """`_fields` of a header that may be damaged, or of a kind that we cannot read."""
    try:
        # Adler-32 holds the sum of the bytes, modulo 65521, and is many times quicker than `sum`.
        total = zlib.adler32(header[156:], zlib.adler32(header[:148])) % 65536 - 1 + 8 * ord(" ")
        is_intact = (total - _number(header[148:156])) % 65521 == 0
        kind, raw, size = _fields(header, extended)
        path = raw.decode("utf-8", "surrogateescape")
    except ValueError:
        is_intact = False
    if not is_intact or size < 0 or (kind in _EXTENSIONS and size > CHUNK_BYTES // 4):
        raise ValueError(
            f"{name} has no tar header at byte {offset:,}. It is damaged, or is not what its "
            "suffix says."
        )
    if size > MAX_SAMPLE_BYTES:
        raise too_large(f"{path!r} in {name}")
    is_sparse = extended and any(field.startswith(b"GNU") for field in extended)
    if (is_sparse or kind in _LINKS_AND_SPARSE) and _split(path)[1] is not None:
        raise ValueError(
            f"{path!r} in {name} is a link or a sparse file. Make the shard again with `tar "
            "--dereference --hard-dereference`, and without --sparse."
        )
    return kind, path, size


def _fields(header: bytes, extended: dict[bytes, bytes]) -> tuple[int, bytes, int]:
    """A header's kind, name and size, with what the extensions before it say."""
    kind, size = header[156], _number(header[124:136])
    if kind in _EXTENSIONS:
        return kind, b"", size
    path = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        path = header[345:500].partition(b"\0")[0] + b"/" + path
    if extended:
        path, size = extended.get(b"path", path), int(extended.get(b"size", size))
    return kind, path, 0 if kind in _WITHOUT_DATA else size


def _extension(kind: int, data: bytes) -> dict[bytes, bytes]:
    if kind == ord("L"):
        return {b"path": data.partition(b"\0")[0]}
    return dict(_PAX_FIELD.findall(data)) if kind in b"xX" else {}


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:]) if field[0] == 0x80 else int(field.strip(b" \0") or b"0", 8)
