"""Files by which the processes that share a cache tell each other what they are doing.

A process keeps such a file open and locked, so the others see at once when it has died. A plain
lock would leave them waiting for one that is suspended, so a thread also keeps the file's time
fresh. Once that is a few seconds old, anybody may delete the file and take its holder's place.
Whoever holds a lease must therefore do no harm if it wakes up without it.
"""

import logging
import os
import secrets
import sys
import threading
import time
import weakref
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Self

from seqloader.base.generators import BackgroundThread
from seqloader.base.systems import make_private_folder, try_lock, when_not_in_use

LAPSE_SECONDS = 3.0
_RENEW_SECONDS = 0.5
_LOCKING_SECONDS = 0.2  # for which a new file may not be locked yet
_QUIET_SECONDS = 5  # after which a wait is logged
_CAN_CHANGE_OPEN_FILES = sys.platform != "win32"
_logger = logging.getLogger("seqloader")


class Lease:
    """A file that one process has made and holds. It is deleted or renamed at the end."""

    def __init__(self, path: str) -> None:
        self.path, self.file = path, _create(path)
        keep_fresh(path, self)

    @classmethod
    def if_free(cls, path: str) -> Self | None:
        while path not in _renewer.held:
            with suppress(FileExistsError):
                return cls(path)
            if not clear_if_abandoned(path):
                break
        return None

    @classmethod
    def wait_for(cls, path: str, purpose: str) -> Self:
        """Take a lease as soon as it is free. `purpose` is what its holder is trying to do."""
        waited = 0.0  # not by the clock, which runs on while this process is suspended
        while (lease := cls.if_free(path)) is None:
            if waited > _QUIET_SECONDS and purpose not in _renewer.announced:
                _renewer.announced.add(purpose)
                _logger.warning("Waiting for another process or thread to %s.", purpose)
            time.sleep(pause := min(0.1, 0.001 + waited / 16))
            waited += pause
        return lease

    def is_lost(self) -> bool:
        return not os.fstat(self.file.fileno()).st_nlink

    def rename(self, path: str) -> bool:
        """End the lease by giving its file another name, unless it is lost."""
        if self.is_lost():
            return False
        try:
            if not _CAN_CHANGE_OPEN_FILES:
                self.file.close()
            when_not_in_use(lambda: os.replace(self.path, path))
        except FileNotFoundError:
            return False
        self.file.close()
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        _renewer.forget(self.path, self)
        if not self.file.closed:
            with self.file:
                if not self.is_lost():
                    _delete(self.path, self.file)


class Claim:
    """A file whose name holds a number, for as long as this object lives in any process.

    It does not lapse, since a job that is suspended will want its blocks when it goes on.
    """

    def __init__(self, folder: str, number: int) -> None:
        self.path = os.path.join(folder, f"{number}.{secrets.token_hex(8)}.claim")
        with _create(self.path) as file:
            weakref.finalize(self, os.close, os.dup(file.fileno()))


def highest_claim(folder: str) -> int:
    """The highest number that is claimed. The claims that have ended are deleted."""
    names = [name for name in os.listdir(folder) if name.endswith(".claim")]
    alive = [name for name in names if not _has_ended(os.path.join(folder, name))]
    return max((int(name.partition(".")[0]) for name in alive), default=0)


def _has_ended(path: str) -> bool:
    try:
        with open(path, "r+b", buffering=0) as file:
            return try_lock(file, shared=False) and _delete(path, file)
    except PermissionError:
        return False
    except FileNotFoundError:
        return True


def clear_if_abandoned(path: str) -> bool:
    """Delete a lease whose holder has died or is suspended, and return whether it is gone."""
    try:
        with open(path, "r+b", buffering=0) as file:
            status = os.fstat(file.fileno())
            age = abs(time.time() - status.st_mtime)
            if age > LAPSE_SECONDS or (age > _LOCKING_SECONDS and try_lock(file, shared=False)):
                return os.path.samestat(status, os.stat(path)) and _delete(path, file)
    except FileNotFoundError:
        return True
    return False


def delete_unless_wanted(path: str, since: float, even_if_mapped: bool) -> int:
    """Delete an entry that nobody has wanted since some time, and return the bytes that it held.

    One that a running process has mapped is spared, as its room on the disk would not come free.
    """
    with suppress(FileNotFoundError, PermissionError), open(path, "r+b", buffering=0) as file:
        is_unused = try_lock(file, shared=False)
        status = os.fstat(file.fileno())
        may_go = is_unused or even_if_mapped or time.time() - status.st_mtime > LAPSE_SECONDS
        if may_go and status.st_mtime <= since and status.st_nlink and _delete(path, file):
            return status.st_size
    return 0


def set_time(path: str, seconds: float) -> bool:
    """Set a file's time, and return whether it is there."""
    try:
        try:
            os.utime(path, (seconds, seconds))
        except PermissionError:  # another user's file can only be set to now
            os.utime(path)
    except FileNotFoundError:
        return False
    return True


def keep_fresh(path: str, holder: object) -> None:
    """Keep a file's time at now, while an object lives and this process runs."""
    _renewer.add(path, holder)


def _create(path: str) -> FileIO:
    try:
        file = when_not_in_use(lambda: FileIO(path, "x+"))
    except FileNotFoundError:
        make_private_folder((folder := Path(path).parent).parent)
        folder.mkdir(exist_ok=True)  # as open as the cache, for those who share it
        file = FileIO(path, "x+")
    try_lock(file, shared=True)
    return file


def _delete(path: str, file: FileIO) -> bool:
    """Delete a file that we have open. Windows refuses if anybody else has."""
    if not _CAN_CHANGE_OPEN_FILES:
        file.close()
    try:
        os.unlink(path)
    except (FileNotFoundError, PermissionError):
        return False
    return True


class _Renewer:
    """The thread that keeps this process's files fresh. It ends when there are none."""

    def __init__(self) -> None:
        self.held: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()
        self.announced: set[str] = set()
        self._lock = threading.Lock()
        self._is_running = False

    def add(self, path: str, holder: object) -> None:
        with self._lock:
            self.held[path] = holder
            if not self._is_running:
                BackgroundThread(target=self._run, name="seqloader-leases", daemon=True).start()
                self._is_running = True

    def forget(self, path: str, holder: object) -> None:
        with self._lock:
            if self.held.get(path) is holder:
                del self.held[path]

    def _run(self) -> None:
        while True:
            time.sleep(_RENEW_SECONDS)
            with self._lock:
                if not (paths := list(self.held)):
                    self._is_running = False
                    return
            for path in paths:
                with suppress(OSError):
                    set_time(path, time.time())


_renewer = _Renewer()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: vars(_renewer).update(vars(_Renewer())))
