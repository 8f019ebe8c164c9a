"""The size and modification time of whatever files a string names."""

import os
import re
import stat
from bisect import bisect_left
from collections.abc import Iterator

from seqloader.caching.directory import LOCK, MANIFEST, is_build

_MAX_PATH = 4096
_PLACEHOLDER = re.compile(r"[{*?[%]")
_NOT_DATA = re.compile("/(proc|sys)(/.*)?|/dev")


class FileStamper:
    """Finds the files that strings name, and gives each one's size and modification time.

    Any string may be a path, and a dataset that holds a directory may read any file under it.
    """

    def __init__(self) -> None:
        self._walked: set[tuple[int, int, str]] = set()
        self._listings: dict[tuple[int, int], list[str]] = {}

    def stamps(self, text: str) -> Iterator[tuple[str, bytes]]:
        """`(directory, stamp)` for each file that `text` leads to, or `("", stamp)` for a file."""
        if len(text) > _MAX_PATH:
            return
        folder, prefix, status = text, "", _status(text)
        if status is None and "/" in text:  # such as "images/{}.png", "images/*" or "images/a_"
            folder, prefix = os.path.split(_PLACEHOLDER.split(text, 1)[0])
            status = _status(folder)
        # Dots and slashes alone are separators, far more often than they are a dataset's root.
        if status is None or not folder.strip("./"):
            return
        if stat.S_ISREG(status.st_mode):
            yield "", _stamp("", status)
        elif stat.S_ISDIR(status.st_mode) and not _NOT_DATA.fullmatch(os.path.realpath(folder)):
            found = self._under(os.path.expanduser(folder), "", status, prefix)
            yield from ((folder, stamp) for stamp in found)

    def _under(
        self, root: str, folder: str, status: os.stat_result, prefix: str = ""
    ) -> Iterator[bytes]:
        inode = status.st_dev, status.st_ino
        if (*inode, prefix) in self._walked:
            return
        self._walked.add((*inode, prefix))
        if inode not in self._listings:
            self._listings[inode] = _listing(os.path.join(root, folder))
        names = self._listings[inode]
        for name in names[bisect_left(names, prefix) : bisect_left(names, prefix + chr(0x10FFFF))]:
            path = os.path.join(folder, name)
            if (inner := _status(os.path.join(root, path))) is None:
                continue
            if stat.S_ISDIR(inner.st_mode):
                yield from self._under(root, path, inner)
            elif stat.S_ISREG(inner.st_mode):
                yield _stamp(path, inner)


def _listing(folder: str) -> list[str]:
    """A folder's sorted names, without code, hidden files or a cache's own."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return []
    ignored = {LOCK, "__pycache__", *([MANIFEST] if any(map(is_build, names)) else [])}
    return [
        name
        for name in names
        if not (name in ignored or name.startswith(".") or name.endswith(".py") or is_build(name))
    ]


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(os.path.expanduser(path) if path.startswith("~/") else path)
    except (OSError, ValueError):
        return None


def _stamp(path: str, status: os.stat_result) -> bytes:
    return os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns},")
