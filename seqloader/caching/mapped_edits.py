"""Noticing edits through a writable map, which need not change a file's modification time."""

import errno
import hashlib
import os
import sys
from contextlib import suppress
from io import FileIO

_BLOCK_BYTES = 1 << 20


def write_back(path: str) -> None:
    """Flush a file, so that the next edit through any process's map changes its time.

    The kernel sets the time only when a clean page is written to.
    """
    mode = "r+b" if sys.platform == "win32" else "rb"  # Windows flushes only for a writer
    with suppress(OSError), open(path, mode) as file:
        os.fsync(file.fileno())


def digest_of(path: str) -> str | None:
    """A digest of a file's contents. It skips holes, as a mapped file may be terabytes of them."""
    digest, position = hashlib.sha256(), 0
    try:
        with open(path, "rb", buffering=0) as file:
            while (position := _next_data(file, position)) >= 0:
                file.seek(position)
                if not (block := file.read(_BLOCK_BYTES)):
                    break
                if block != bytes(len(block)):  # a hole that has been read may be one no longer
                    digest.update(b"%d:" % position + block)
                position += _BLOCK_BYTES
    except OSError:
        return None
    return digest.hexdigest()[:16]


def _next_data(file: FileIO, position: int) -> int:
    """Where the next block that is not a hole begins, or -1 if there is none."""
    try:
        return file.seek(position, os.SEEK_DATA) // _BLOCK_BYTES * _BLOCK_BYTES
    except (AttributeError, OSError) as error:  # Windows and some of macOS's disks do not tell
        return -1 if getattr(error, "errno", None) == errno.ENXIO else position
