"""One build of a cache, with the journal from which another process can carry it on."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from seqloader.caching import directory
from seqloader.caching.chunks import Chunk, Replaced
from seqloader.caching.files import FileStore
from seqloader.storage.encoding import Field
from seqloader.storage.joining import ChunkWriter, Json


class Build:
    """A cache that is being written, and can be resumed after any chunk.

    The journal's first line is the dataset's identity, and each later one follows a chunk. Nothing
    is synced until the end. Instead the lines hold checksums, and a resumed build goes on from the
    last one that the files match, which also covers a loss of power.
    """

    def __init__(self, path: Path, identity: Json) -> None:
        self.path = path
        self.identity = identity
        self.replaced: list[Replaced] = []
        self.inputs = self.checksum = 0  # as its last chunk has them
        self._files = FileStore(path)
        self._writer = ChunkWriter(self._files)
        self._journal_size = 0

    @classmethod
    def begin(cls, cache: Path, identity: Json) -> Self:
        build = cls(directory.new_build(cache), identity)
        build._record({"version": directory.VERSION, "identity": identity})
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
        lines = _journal(self.path)
        next(lines)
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
        self._writer.add(chunk.samples)
        self.inputs, self.checksum = chunk.inputs, chunk.checksum
        written = {"files": self._files.state, "fields": self._writer.state}
        self._record({**written, "replaced": replaced, "inputs": (self.inputs, self.checksum)})
        self.replaced += replaced

    def finish(self, attributes: Iterable[tuple[str, Field]]) -> None:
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
        directory.clear(self.path, keep={directory.STAMPS, *self._files.finished})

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
