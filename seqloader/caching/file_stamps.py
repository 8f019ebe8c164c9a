"""The size and modification time of whatever files a string names."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress

from seqloader.caching.directory import LOCK, MANIFEST, is_build

_MAX_PATH = 4096
_NOT_DATA = re.compile("/(proc|sys)(/.*)?|/dev")


class Stamper:
    """Any string may be a path. A dataset that holds a directory may read any file under it."""

    def __init__(self) -> None:
        self._walked: set[tuple[int, int]] = set()

    def stamps(self, text: str) -> Iterator[bytes]:
        # Dots and slashes alone are separators, far more often than they are a dataset's root.
        if len(text) > _MAX_PATH or not text.strip("./") or (status := _status(text)) is None:
            return
        if stat.S_ISREG(status.st_mode):
            yield _stamp("", status)
        elif stat.S_ISDIR(status.st_mode) and not _NOT_DATA.fullmatch(os.path.realpath(text)):
            yield from self._under(os.path.expanduser(text), "", status)

    def _under(self, root: str, folder: str, status: os.stat_result) -> Iterator[bytes]:
        if (status.st_dev, status.st_ino) in self._walked:
            return
        self._walked.add((status.st_dev, status.st_ino))
        names: list[str] = []
        with suppress(OSError):
            names = sorted(os.listdir(os.path.join(root, folder)))
        ignored = {LOCK, "__pycache__", *([MANIFEST] if any(map(is_build, names)) else [])}
        for name in names:
            if name in ignored or name.startswith(".") or name.endswith(".py") or is_build(name):
                continue
            path = os.path.join(folder, name)
            if (inner := _status(os.path.join(root, path))) is None:
                continue
            if stat.S_ISDIR(inner.st_mode):
                yield from self._under(root, path, inner)
            elif stat.S_ISREG(inner.st_mode):
                yield _stamp(path, inner)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(os.path.expanduser(path) if path.startswith("~/") else path)
    except (OSError, ValueError):
        return None


def _stamp(path: str, status: os.stat_result) -> bytes:
    return os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns},")
