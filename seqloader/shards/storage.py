"""Access to files that tries again after a passing fault, and names the file after any other.

A long run on object storage is sure to meet timeouts and errors of the server. So every request
goes through `Storage._attempt`, which also keeps credentials out of the errors that it raises.
"""

import errno
import hashlib
import logging
import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from seqloader.base.stored import stored_as
from seqloader.shards.file_systems import Disk, Entry, File, file_from, file_system_for
from seqloader.shards.threads import check_cancelled
from seqloader.shards.urls import server_of, shown, without_secrets

Result = TypeVar("Result")

DEADLINE_VARIABLE = "SEQLOADER_RETRY_SECONDS"
_DEADLINE_SECONDS = 120
_HASHED_BYTES = 8_000_000  # in one request
_QUIET_SECONDS = 5  # after which the retries are logged
_BY_STATUS = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
_CURES = {
    FileNotFoundError: "Check its name.",
    PermissionError: "Check its permissions, and the credentials in storage_options.",
}
_logger = logging.getLogger("seqloader")


class Storage:
    """The file systems of one dataset.

    Each process connects for itself, as fsspec's asynchronous file systems do not survive a fork.
    """

    def __init__(self, options: Mapping[str, Any], max_seconds: float = float("inf")) -> None:
        self.options = options
        self._max_seconds = max_seconds
        self._systems: dict[tuple[int, str], Disk] = {}
        self._locks: dict[int, threading.Lock] = {}

    def retrying_for(self, seconds: float) -> "Storage":
        """The same connections, for a caller that gives up sooner."""
        other = Storage(self.options, seconds)
        other._systems, other._locks = self._systems, self._locks
        return other

    def stat(self, url: str) -> File | None:
        """A file as it is now, or None for a folder."""
        return self._attempt(url, lambda system: system.stat(url))

    def entries(self, folder: str) -> list[Entry]:
        return self._attempt(folder, lambda system: list(system.entries(folder)), "list")

    def with_version(self, file: File) -> File:
        """The file, with a hash of all its bytes as its version if its store gives none."""
        if file.version:
            return file
        digest = hashlib.sha256()
        for start in range(0, file.size, _HASHED_BYTES):
            check_cancelled()
            digest.update(self.read(file, start, min(file.size, start + _HASHED_BYTES)))
        hashed = file_from(file.url, file.size, {"sha256": digest.hexdigest()})
        return file._replace(version=hashed.version)

    def read(self, file: File, start: int, stop: int) -> bytes:
        def read_all(system: Disk) -> bytes:
            data = system.read(file, start, stop)
            if len(data) == file.size != stop - start:  # the range was ignored
                data = data[start:stop]
            if len(data) != stop - start:
                _check_same(file, system.stat(file.url))
                raise OSError(f"{len(data):,} of {stop - start:,} bytes came")
            return data

        return self._attempt(file.url, read_all) if stop > start else b""

    def write(self, url: str, data: bytes) -> None:
        self._attempt(url, lambda system: system.write(url, data), "write")

    def check_unchanged(self, file: File) -> None:
        _check_same(file, self.stat(file.url))

    def _attempt(self, url: str, action: Callable[[Disk], Result], verb: str = "read") -> Result:
        began, pause, has_logged = time.monotonic(), 0.05, False
        while True:
            try:
                return action(self._system_for(url))
            except (ChangedFileError, ImportError):
                raise
            except Exception as error:
                kind = _lasting_kind(error) or (None if server_of(url) else OSError)
                cause = without_secrets(f"{type(error).__name__}: {error}", url, self.options)
            # Raised out here, the error does not carry the original, which may hold credentials.
            failure = f"Cannot {verb} {shown(url)} ({cause.removesuffix(': ')})."
            if kind is not None:
                raise kind(f"{failure} {_CURES.get(kind, '')}".strip())
            waited = time.monotonic() - began
            deadline = float(os.environ.get(DEADLINE_VARIABLE, _DEADLINE_SECONDS))
            if (left := min(deadline, self._max_seconds) - waited) <= 0:
                raise ConnectionError(
                    f"{failure} It has failed for {waited:.0f} seconds. Check the server and the "
                    f"network, or set {DEADLINE_VARIABLE} to try for longer."
                )
            if waited > _QUIET_SECONDS and not has_logged:
                has_logged = True
                _logger.warning("%s Trying again for up to %.0f seconds.", failure, left)
            time.sleep(min(left, pause * random.SystemRandom().uniform(0.5, 1.5)))
            pause = min(2 * pause, 5)

    def _system_for(self, url: str) -> Disk:
        key = os.getpid(), server_of(url)
        if key not in self._systems:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if key not in self._systems:
                    self._systems[key] = file_system_for(url, self.options)
        return self._systems[key]


@stored_as("ChangedFileError")
class ChangedFileError(OSError):
    """Raised for a shard that has changed since `open_shards` indexed it."""


def _check_same(file: File, now: File | None) -> None:
    if now is None or not file.is_still(now):
        raise changed(file)


def changed(file: File) -> ChangedFileError:
    return ChangedFileError(
        f"{file.name} has been changed or replaced since it was opened. Call open_shards() again."
    )


def _lasting_kind(error: Exception) -> type[OSError] | None:
    """The class to raise for an error that trying again would not cure, or else None."""
    if isinstance(status := getattr(error, "status", None), int):  # aiohttp's
        return None if status >= 500 or status in (408, 429) else _BY_STATUS.get(status, OSError)
    name = type(error).__name__
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return FileNotFoundError
    if isinstance(error, PermissionError) or "Credential" in name:
        return PermissionError
    is_misuse = isinstance(error, ValueError | TypeError | LookupError | NotImplementedError)
    is_refused = getattr(error, "errno", None) == errno.EINVAL or "Validation" in name
    return OSError if is_misuse or is_refused else None
