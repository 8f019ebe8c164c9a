"""Decompressing a file to its very end, through all the streams that it has."""

import os
import sys
from collections.abc import Callable
from typing import Protocol

from seqloader.base.messages import import_extra

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
DECOMPRESSORS = {".gz": "gzip", ".tgz": "gzip", ".zst": _ZSTD, ".zstd": _ZSTD}
DECOMPRESSORS |= {".bz2": "bz2", ".xz": "lzma"}
_CLASSES = {"bz2": "BZ2Decompressor", "lzma": "LZMADecompressor", _ZSTD: "ZstdDecompressor"}
_INPUT_BYTES = 1 << 16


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


def decompressed(source: Readable, module: str, name: str) -> Readable:
    library = import_extra(module, "shards", f"Reading {name}")
    if module == "gzip":
        return library.open(source)  # type: ignore[no-any-return]
    return _Streams(source, getattr(library, _CLASSES[module]), b"\0" if module == "lzma" else b"")


class _Streams:
    """Streams that follow one another, perhaps with padding, as pbzip2 and `cat` write them.

    `bz2.open` and `lzma.open` take padding, or a later stream that starts badly, for the end.
    """

    def __init__(self, source: Readable, new: Callable[[], _Decompressor], padding: bytes) -> None:
        self._source, self._new, self._padding = source, new, padding
        self._stream = new()

    def read(self, size: int) -> bytes:
        pieces = []
        while size:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data.lstrip(self._padding)
                while not data and (more := self._source.read(_INPUT_BYTES)):
                    data = more.lstrip(self._padding)
                if not data:
                    break
                self._stream = self._new()
            elif self._stream.needs_input and not (data := self._source.read(_INPUT_BYTES)):
                raise EOFError("it ends in the middle of a stream")
            pieces.append(self._stream.decompress(data, size))
            size -= len(pieces[-1])
        return b"".join(pieces)
