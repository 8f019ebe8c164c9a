"""Writing a cache: a build, its journal, its files and the attributes that it keeps.

Each chunk is appended straight to the final `.npy` files, so nothing is merged afterwards or held
in memory. The files get their headers at the end, when their shapes are known.
"""

import errno
import json
import logging
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from seqloader.caching import directory
from seqloader.caching.chunks import Chunk, Replaced
from seqloader.caching.fingerprint.files import SourceFiles
from seqloader.caching.origins import CHUNKS, NOTES
from seqloader.caching.storage.conversions import snapshot
from seqloader.caching.storage.encoding import ChunkWriter, Encoder, Field, Json
from seqloader.caching.storage.kinds import Converted

_BLOCK_BYTES = 1 << 22
_PAGE = 4096

_NAMES = "targets", "classes"
_logger = logging.getLogger("seqloader")


class Build:
    """A cache that is being written, and can be resumed after any chunk.

    The journal's first line is the dataset's identity, and each later one follows a chunk. Nothing
    is synced until the end. Instead the lines hold checksums, and a resumed build goes on from the
    last one that the files match, which also covers a loss of power.

    The cache that it replaces stays until the new manifest is written, or until the disk is full.
    """

    def __init__(self, path: Path, identity: Json) -> None:
        self.path = path
        self.identity = identity
        self._journal_size = 0
        self._start()

    def _start(self) -> None:
        self.replaced: list[Replaced] = []
        self.inputs = self.checksum = 0  # as its last chunk has them
        self._files = FileStore(self.path)
        self._writer = ChunkWriter(self._files)

    @classmethod
    def begin(cls, cache: Path, identity: Json, sources: SourceFiles) -> Self:
        build = cls(directory.new_build(cache), identity)

        def write() -> None:
            build.path.mkdir(exist_ok=True)
            sources.save(build.path)
            build._record({"version": directory.VERSION, "identity": identity})

        build._making_room(write)
        return build

    @classmethod
    def unfinished(cls, path: Path) -> Self | None:
        """The build that was begun at `path`, before its first chunk."""
        for line, end in _journal(path):
            directory.check_version(path.parent, line["version"])
            build = cls(path, line["identity"])
            build._journal_size = end
            return build
        return None

    def __len__(self) -> int:
        return self._writer.length

    def recover(self) -> None:
        """Skip past the chunks that were finished, and delete what was written after them."""
        self._start()
        lines = _journal(self.path)
        _, self._journal_size = next(lines)
        for line, end in lines:
            if not self._files.have_reached(line["files"]):
                break
            self._files = FileStore(self.path, line["files"])
            self._writer, self._journal_size = ChunkWriter(self._files, line["fields"]), end
            self.replaced += map(Replaced._make, line["replaced"])
            self.inputs, self.checksum = line.get("inputs", (len(self), 0))
        arrays = (f"{name}.npy" for name in self._files.state)
        directory.clear(self.path, {directory.JOURNAL, directory.STAMPS, *arrays})

    def add(self, chunk: Chunk, replaced: list[Replaced]) -> None:
        self._making_room(lambda: self._add(chunk, replaced))

    def finish(self, attributes: list[tuple[str, Field]]) -> None:
        self._making_room(lambda: directory.write_manifest(self.path, self.manifest(attributes)))
        directory.clear(self.path, keep={directory.STAMPS, *self._files.finished})
        directory.delete_all_but(self.path)

    def _making_room(self, write: Callable[[], None]) -> None:
        """Write. If the disk is full, give up the old cache and write again."""
        inputs = self.inputs
        try:
            write()
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            if not (is_full and directory.delete_all_but(self.path)):
                raise
            _logger.warning("Deleted the old cache in %s, to make room.", self.path.parent)
            if self._journal_size:
                self.recover()
            if self.inputs != inputs:  # the disk has lost an earlier chunk too
                raise
            write()

    def _add(self, chunk: Chunk, replaced: list[Replaced]) -> None:
        self._writer.add(chunk.samples)
        # A build that an earlier version began has no notes on its first chunks, so it gets none.
        if chunk.note is not None and (CHUNKS in self._files.state or not self.inputs):
            self._files.append(NOTES, np.frombuffer(chunk.note, np.uint8))
            ends = len(self), chunk.inputs, self._files.state[NOTES]["size"]
            self._files.append(CHUNKS, np.array(ends, np.int64))
        self.inputs, self.checksum = chunk.inputs, chunk.checksum
        written = {"files": self._files.state, "fields": self._writer.state}
        self._record({**written, "replaced": replaced, "inputs": (self.inputs, self.checksum)})
        self.replaced += replaced

    def manifest(self, attributes: list[tuple[str, Field]]) -> Json:
        """Make the files readable as they are now, and describe them. `recover` undoes it."""
        return {
            "length": len(self),
            "folder": self.path.name,
            "schema": self._writer.finish(),
            "attributes": {name: self._writer.write_apart(field) for name, field in attributes},
            "replaced": self.replaced,
            "origins": self._finish_origins(),
            "files": self._files.finished,
            "identity": self.identity,
        }

    def _finish_origins(self) -> list[str] | None:
        files = self._files
        if CHUNKS not in files.state:
            return None
        rows, size = files.state[CHUNKS]["size"] // (3 * 8), files.state[NOTES]["size"]
        return [files.finish(CHUNKS, (rows, 3)), files.finish(NOTES, (size,))]

    def _record(self, entry: Json) -> None:
        line = json.dumps(directory.with_checksum(entry)).encode() + b"\n"
        with open(self.path / directory.JOURNAL, "ab") as journal:
            journal.truncate(self._journal_size)  # a line may have been cut short
            journal.write(line)
        self._journal_size += len(line)


def _journal(build: Path) -> Iterator[tuple[Json, int]]:
    """The lines up to the first broken one, each with the position of its end."""
    with suppress(FileNotFoundError, ValueError), open(build / directory.JOURNAL, "rb") as journal:
        while (line := journal.readline()).endswith(b"\n"):
            if not directory.is_intact(entry := json.loads(line)):
                return
            yield entry, journal.tell()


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


def encode_attributes(dataset: Any, replaced: list[Replaced]) -> Iterator[tuple[str, Field]]:
    """Each of `targets` and `classes` that the dataset has, as a column of one value."""
    for name in _NAMES:
        try:
            if not hasattr(dataset, name):
                continue
            value = getattr(dataset, name)
            if isinstance(value, range) or hasattr(value, "to_numpy"):  # as a pandas Series has
                value = np.asarray(value)
                value = value.tolist() if value.dtype.hasobject else value
            if name == "targets" and replaced and value is not None:
                value = _with_substitutes(value, replaced)
            if type(value) is dict:  # or each class would get a file
                value = Converted(dict, list(value.items()))
            yield name, Encoder().encode([snapshot(value)], f".{name}")
        except Exception as error:  # not worth losing the samples over
            _logger.warning("The cache does not keep the dataset's %s. %s", name, error)


def lend_attributes(cached: Any, dataset: Any) -> None:
    """Give a cache that has no record of them those of the dataset that it was found for."""
    vars(cached).update({name: getattr(dataset, name) for name in _NAMES if hasattr(dataset, name)})


def _with_substitutes(targets: Any, replaced: list[Replaced]) -> Any:
    if isinstance(targets, dict):
        return targets | {bad.position: targets[bad.substitute] for bad in replaced}
    order = np.arange(len(targets))
    for bad in replaced:
        order[bad.position] = cast(int, bad.substitute)
    if isinstance(targets, list | tuple):
        return type(targets)(targets[index] for index in order.tolist())
    return targets[order]
