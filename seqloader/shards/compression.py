"""Reading a file from its start to its end, decompressed if its name says that it is compressed.

A few megabytes can expand to more than any disk holds, so a scan gives up on a file as soon as it
is plain that it could not fit in the cache.
"""

import io
import math
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Protocol

from seqloader.base.messages import format_bytes, import_extra
from seqloader.shards.blocks import Progress
from seqloader.shards.file_systems import File
from seqloader.shards.storage import Storage
from seqloader.shards.threads import check_cancelled

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
DECOMPRESSORS = {".gz": "gzip", ".tgz": "gzip", ".zst": _ZSTD, ".zstd": _ZSTD}
DECOMPRESSORS |= {".bz2": "bz2", ".xz": "lzma"}

_REQUEST_BYTES = 8_000_000
_INPUT_BYTES = 1 << 16
_LONGEST_WINDOW = 31  # as a power of two, which `zstd --long=31` uses
# A file's size is foretold once this much of it, or the cache's limit, has been read. It is refused
# at this many times the limit.
_FORETOLD_FROM_BYTES, _FAR_BEYOND = 1_000_000_000, 4


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class _Decompressor(Protocol):
    eof: bool
    needs_input: bool
    unused_data: bytes

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def decompressor_of(name: str) -> str | None:
    """The module that decompresses a file of that name, if it is compressed."""
    return DECOMPRESSORS.get(os.path.splitext(name)[1].lower())


def contents_of(
    file: File,
    storage: Storage,
    progress: Progress = int,
    cache_limit: float = math.inf,
    request_bytes: int = _REQUEST_BYTES,
) -> Readable:
    """A file's bytes, decompressed. They are refused if they are far beyond `cache_limit`."""
    source = Fetched(storage, file, progress)
    source.request_bytes = request_bytes
    if (module := decompressor_of(file.name)) is None:
        return source
    if not file.size:  # which gzip would take for a file with no samples
        raise ValueError(f"{file.name} is empty, as no compressed file is. Copy it again.")
    # A small file is taken in small steps, so that it shows early how far it expands.
    step = min(_INPUT_BYTES, 256 + file.size // 1000)
    return _Expanded(file, source, _decompressed(source, module, file.name, step), cache_limit)


def head_of(file: File, storage: Storage, size: int) -> bytes:
    """A file's first bytes, decompressed, for which little more than those is fetched."""
    return contents_of(file, storage, request_bytes=max(size, _INPUT_BYTES)).read(size)


def _decompressed(source: Readable, module: str, name: str, step: int) -> Readable:
    library = import_extra(module, "shards", f"Reading {name}")
    if module == "gzip":
        return library.open(source)  # type: ignore[no-any-return]
    if module == _ZSTD:
        options = {library.DecompressionParameter.window_log_max: _LONGEST_WINDOW}
        return _Streams(source, partial(library.ZstdDecompressor, options=options), step)
    new = library.BZ2Decompressor if module == "bz2" else library.LZMADecompressor
    return _Streams(source, new, step)


class Fetched:
    """A file, or a range of one, which is requested in large pieces however it is read."""

    has_failed = False
    request_bytes = _REQUEST_BYTES

    def __init__(
        self, storage: Storage, file: File, progress: Progress, start: int = 0, stop: int = 0
    ) -> None:
        self._read = partial(storage.read, file)
        self.given, self._stop, self._progress = start, stop or file.size, progress
        self._piece = io.BytesIO()

    def read(self, size: int) -> bytes:
        if not (data := self._piece.read(size)) and size:
            stop, self.has_failed = min(self._stop, self.given + self.request_bytes), True
            check_cancelled()
            self._piece = io.BytesIO(self._read(self.given, stop))
            self._progress(stop - self.given)
            data, self.has_failed = self._piece.read(size), False
        self.given += len(data)
        # gzip takes a short read in a header for the end.
        return data + self.read(size - len(data)) if 0 < len(data) < size else data


class _Expanded:
    """A compressed file's contents, with errors that name the file and the true cause."""

    def __init__(self, file: File, source: Fetched, stream: Readable, cache_limit: float) -> None:
        self._file, self._source, self._stream = file, source, stream
        self._cache_limit, self._given = cache_limit, 0

    def read(self, size: int) -> bytes:
        check_cancelled()
        try:
            data = self._stream.read(size)
        except Exception as error:
            if self._source.has_failed:
                raise
            raise self._explained(error) from error
        self._given += len(data)
        if self._given > min(_FORETOLD_FROM_BYTES, max(self._cache_limit, _REQUEST_BYTES)):
            self._check_size(self._given * self._file.size // self._source.given)
        return data

    def _check_size(self, foretold: int) -> None:
        if foretold > _FAR_BEYOND * self._cache_limit:
            raise ValueError(
                f"{self._file.name} would expand to {format_bytes(foretold)} or more, to judge by "
                f"its start, and the cache_limit is {format_bytes(self._cache_limit)}. A "
                "compressed file is cached whole. Split it, decompress it, or pass a cache_limit "
                "of twice that size."
            )

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, MemoryError) or "memory" in str(error):  # zstd has one class of error
            return MemoryError(
                f"There is not enough memory to decompress {self._file.name}, whose window may "
                "take up to 2 GB. Free some, or compress the file again with a shorter window."
            )
        return ValueError(
            f"{self._file.name} is cut short, damaged or not compressed as its name says "
            f"({error}). Copy it again, or correct its suffix."
        )


class _Streams:
    """Streams that follow one another, as pbzip2 and `cat` write them, perhaps padded with zeros.

    `bz2.open` and `lzma.open` take padding, or a later stream that starts badly, for the end.
    """

    def __init__(self, source: Readable, new: Callable[[], _Decompressor], step: int) -> None:
        self._more, self._new = partial(source.read, step), new
        self._stream = new()

    def read(self, size: int) -> bytes:
        pieces = []
        while size:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data.lstrip(b"\0")
                while not data and (more := self._more()):
                    data = more.lstrip(b"\0")
                if not data:
                    break
                self._stream = self._new()
            elif self._stream.needs_input and not (data := self._more()):
                raise EOFError("it ends in the middle of a stream")
            pieces.append(self._stream.decompress(data, size))
            size -= len(pieces[-1])
        return b"".join(pieces)
