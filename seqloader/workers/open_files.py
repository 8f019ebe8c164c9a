"""Giving a forked worker its own position in each file that its parent has open for reading.

A fork shares one position among all the processes, so their seeks and reads would interleave and
return the wrong records. Only Linux can reopen a file from its descriptor.
"""

import os
import stat
from contextlib import suppress
from typing import NamedTuple

_DESCRIPTORS = "/proc/self/fd"


class OpenFile(NamedTuple):
    """A file that is open for reading, and its position."""

    descriptor: int
    flags: int
    offset: int
    identity: os.stat_result


def files_being_read() -> list[OpenFile]:
    """The regular files that this process has open read-only.

    Call this just before the fork: the parent may move on before the worker runs.
    """
    import fcntl  # Windows has none

    found = []
    names = os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else []
    for descriptor in map(int, names):
        with suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if flags & os.O_ACCMODE != os.O_RDONLY:
                continue  # writers rely on the shared position
            if stat.S_ISREG((identity := os.fstat(descriptor)).st_mode):
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                found.append(OpenFile(descriptor, flags, offset, identity))
    return found


def reopen(files: list[OpenFile]) -> None:
    """Open each file again under the same descriptor, at its recorded position."""
    for descriptor, flags, offset, identity in files:
        with suppress(OSError):
            if not os.path.samestat(os.fstat(descriptor), identity):
                continue
            own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags & ~os.O_NOFOLLOW)
            try:
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
            finally:
                os.close(own)
