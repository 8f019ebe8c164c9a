"""Giving a forked worker its own position in each file that the training process is reading.

A fork shares one position among all the processes, so their seeks and reads would interleave and
return the wrong records. Only Linux can reopen a file from its descriptor.
"""

import os
import stat
from contextlib import suppress
from typing import NamedTuple

from seqloader.base.messages import warn

_DESCRIPTORS = "/proc/self/fd"
# How a file was opened, which would make opening it again fail.
_OPENING_FLAGS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_TMPFILE", 0)


class OpenFile(NamedTuple):
    """A file that is open for reading, and its position."""

    descriptor: int
    flags: int
    offset: int
    identity: os.stat_result

    def may_be_a_log(self) -> bool:
        """Whether workers may write at its end, which takes one position for them all."""
        is_for_update = self.flags & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR
        return is_for_update and self.offset >= self.identity.st_size


def files_being_read() -> list[OpenFile]:
    """The regular files that this process has open for reading, or for reading and writing.

    Call this just before the fork: this process may move on before the worker runs.
    """
    import fcntl  # Windows has none

    found = []
    names = os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else []
    for descriptor in map(int, names):
        with suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if flags & os.O_ACCMODE == os.O_WRONLY:
                continue
            # The size comes first, so that a log which is growing is still seen to be at its end.
            if stat.S_ISREG((identity := os.fstat(descriptor)).st_mode):
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                found.append(OpenFile(descriptor, flags, offset, identity))
    return found


def reopen(files: list[OpenFile]) -> None:
    """Open each file but the logs again under the same descriptor, at its recorded position."""
    for file in files:
        descriptor, flags, offset, identity = file
        with suppress(OSError):
            if file.may_be_a_log() or not os.path.samestat(os.fstat(descriptor), identity):
                continue
            own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags & ~_OPENING_FLAGS)
            try:
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
            finally:
                os.close(own)


def warn_of_shared_reads(logs: list[OpenFile]) -> None:
    """Warn of each supposed log that someone has sought into, and take it out of `logs`."""
    for log in logs.copy():
        if (name := _name_if_rewound(log)) is not None:
            warn(
                f"The file {name} was open for update, at its end, when the DataLoader's workers "
                "were forked, so they share one position in it. That has moved back. If the "
                'dataset reads this file, it may get wrong records: open it with "rb", or in '
                "worker_init_fn.",
                RuntimeWarning,
            )
            logs.remove(log)


def _name_if_rewound(log: OpenFile) -> str | None:
    descriptor, _, offset, identity = log
    try:  # `suppress` would add three calls to every batch
        if os.lseek(descriptor, 0, os.SEEK_CUR) != offset:
            now = os.fstat(descriptor)
            is_inside = os.lseek(descriptor, 0, os.SEEK_CUR) < now.st_size
            if is_inside and os.path.samestat(now, identity):
                return os.readlink(f"{_DESCRIPTORS}/{descriptor}")
    except OSError:
        pass
    return None
