"""One build of a cache, with the journal from which another process can carry it on."""

import errno
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from seqloader.caching import directory
from seqloader.caching.chunks import Chunk, Replaced
from seqloader.caching.encoding import Field
from seqloader.caching.file_stamps import FileStamper
from seqloader.caching.files import FileStore
from seqloader.caching.joining import ChunkWriter, Json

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
    def begin(cls, cache: Path, identity: Json, stamps: FileStamper) -> Self:
        build = cls(directory.new_build(cache), identity)

        def write() -> None:
            build.path.mkdir(exist_ok=True)
            stamps.save(build.path)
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
        self._making_room(lambda: self._finish(attributes))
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
        self.inputs, self.checksum = chunk.inputs, chunk.checksum
        written = {"files": self._files.state, "fields": self._writer.state}
        self._record({**written, "replaced": replaced, "inputs": (self.inputs, self.checksum)})
        self.replaced += replaced

    def _finish(self, attributes: list[tuple[str, Field]]) -> None:
        manifest = {
            "length": len(self),
            "folder": self.path.name,
            "schema": self._writer.finish(),
            "attributes": {name: self._writer.write_apart(field) for name, field in attributes},
            "replaced": self.replaced,
            "files": self._files.finished,
            "identity": self.identity,
        }
        directory.write_manifest(self.path, manifest)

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
