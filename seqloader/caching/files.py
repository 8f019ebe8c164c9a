"""The `.npy` files of a build, which grow a chunk at a time and get their headers last."""

import math
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from seqloader.caching.joining import Json

_BLOCK_BYTES = 1 << 22
_PAGE = 4096


class FileStore:
    """A `Store` on disk. It reads and writes without mapping, so a full disk is an `OSError`."""

    def __init__(self, build: Path, state: dict[str, Json] | None = None) -> None:
        self._build = build
        self.state = state or {}  # for each array: its dtype, and its data's start, size and CRC
        self.finished: dict[str, Json] = {}  # the manifest's entry for each file

    def append(self, name: str, values: NDArray[Any]) -> None:
        if name not in self.state:
            descr = repr(npy.dtype_to_descr(values.dtype)).encode("ascii", "backslashreplace")
            # Enough room for any shape, in whole pages so that rows straddle as few as can be.
            start = math.ceil((len(descr) + 2048) / _PAGE) * _PAGE
            self.state[name] = {"descr": descr.decode(), "start": start, "size": 0, "crc32": 0}
            self._path(name).write_bytes(bytes(start))
        entry, data = self.state[name], np.ascontiguousarray(values).view(np.uint8).data
        with open(self._path(name), "r+b") as file:
            file.seek(entry["start"] + entry["size"])
            file.write(data)
        entry.update(size=entry["size"] + len(data), crc32=zlib.crc32(data, entry["crc32"]))

    def blocks(self, name: str, multiple_of: int) -> Iterator[NDArray[Any]]:
        entry = self.state[name]
        dtype = np.dtype(entry["descr"].strip("'"))
        step = _BLOCK_BYTES // 8 // multiple_of * multiple_of * dtype.itemsize
        for data in read_blocks(self._path(name), entry["start"], entry["size"], step):
            yield np.frombuffer(data, dtype)

    def finish(self, name: str, shape: tuple[int, ...]) -> str:
        entry, path = self.state[name], self._path(name)
        text = f"{{'descr': {entry['descr']}, 'fortran_order': False, 'shape': {shape}, }}"
        room = entry["start"] - npy.MAGIC_LEN - 4
        header = npy.magic(2, 0) + struct.pack("<I", room) + f"{text:{room - 1}}\n".encode()
        with open(path, "r+b") as file:
            file.write(header)
            file.truncate(entry["start"] + entry["size"])
            file.flush()
            os.fsync(file.fileno())
        self.finished[path.name] = {
            "header_bytes": entry["start"],
            "header_crc32": zlib.crc32(header),
            "data_bytes": entry["size"],
            "data_crc32": entry["crc32"],
        }
        return path.name

    def have_reached(self, later: dict[str, Json]) -> bool:
        """Whether the files on disk hold all that was appended between our state and `later`."""
        for name, entry in later.items():
            known = self.state.get(name, {"size": 0, "crc32": 0})
            start, size = entry["start"] + known["size"], entry["size"] - known["size"]
            if checksum(self._path(name), start, size, known["crc32"]) != entry["crc32"]:
                return False
        return True

    def _path(self, name: str) -> Path:
        return self._build / f"{name}.npy"


def read_blocks(path: Path, start: int, size: int, step: int = _BLOCK_BYTES) -> Iterator[bytes]:
    with open(path, "rb") as file:
        file.seek(start)
        for done in range(0, size, step):
            yield file.read(min(step, size - done))


def checksum(path: Path, start: int, size: int, crc: int = 0) -> int | None:
    """The CRC-32 of part of a file, or None if the file lacks that part."""
    if not path.is_file() or path.stat().st_size < start + size:
        return None
    for data in read_blocks(path, start, size):
        crc = zlib.crc32(data, crc)
    return crc
