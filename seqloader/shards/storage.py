"""Access to files that tries again after a passing fault, and names the file after any other.

A long run on object storage is sure to meet timeouts and errors of the server. So every request
goes through `Storage._attempt`, which also keeps credentials out of the errors that it raises.
"""

import hashlib
import logging
import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from seqloader.base.messages import import_extra
from seqloader.base.stored import stored_as
from seqloader.shards.faults import Fault, fault_of, is_bad_header
from seqloader.shards.file_systems import Disk, Entry, File, Remote, file_from
from seqloader.shards.threads import check_cancelled
from seqloader.shards.urls import is_http, server_of, shown, without_secrets

Result = TypeVar("Result")

DEADLINE_VARIABLE = "SEQLOADER_RETRY_SECONDS"
_DEADLINE_SECONDS = 120
_ASKED_SECONDS = 600  # more, if the server asks for them. The Hub counts calls over five minutes.
_HASHED_BYTES = 8_000_000  # in one request
_QUIET_SECONDS = 5  # after which the retries are logged
_CURES = {
    FileNotFoundError: "Check its name.",
    PermissionError: "Check its permissions, and the credentials in storage_options.",
}
_BAD_HEADER = (
    "a token, a key or a header holds a line break or another character that cannot be sent. Call "
    ".strip() on what you read from a file, and check storage_options and the environment"
)
_logger = logging.getLogger("seqloader")
_held_until: dict[str, float] = {}  # by server, for all of this process's datasets and threads


class Storage:
    """The file systems of one dataset.

    Each process connects for itself, as fsspec's asynchronous file systems do not survive a fork.
    """

    def __init__(self, options: Mapping[str, Any], max_seconds: float = float("inf")) -> None:
        self.options = options
        self._max_seconds = max_seconds
        self._systems: dict[tuple[int, str], Disk] = {}
        self._locks: dict[int, threading.Lock] = {}
        self._has_worked: set[str] = set()  # servers

    def retrying_for(self, seconds: float) -> "Storage":
        """The same connections, for a caller that gives up sooner."""
        other = Storage(self.options, seconds)
        other._systems, other._locks = self._systems, self._locks
        other._has_worked = self._has_worked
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

        self._has_worked.add(server_of(file.url))  # for whichever process found the file
        return self._attempt(file.url, read_all) if stop > start else b""

    def write(self, url: str, data: bytes) -> None:
        self._attempt(url, lambda system: system.write(url, data), "write")

    def check_unchanged(self, file: File) -> None:
        """Raise if a file has changed under its reads. It is free where replies tell versions."""
        _check_same(file, self._attempt(file.url, lambda system: system.current(file)))

    def _attempt(self, url: str, action: Callable[[Disk], Result], verb: str = "read") -> Result:
        server, patience = server_of(url), _Patience(server_of(url), self._max_seconds)
        fault, cause = Fault(), "its server is busy"
        while patience.wait(lambda: f"Cannot {verb} {shown(url)} ({cause})."):  # noqa: B023
            try:
                result = action(self._system_for(url))
            except (ChangedFileError, ImportError):
                raise
            except Exception as error:
                fault = fault_of(error, server in self._has_worked) if server else _on_disk(error)
                cause = without_secrets(f"{type(error).__name__}: {error}", url, self.options)
                cause = " ".join(cause.split()).removesuffix(":")
                cause = _BAD_HEADER if is_bad_header(error) else cause
            else:
                self._has_worked.add(server)
                return result
            if not fault.is_passing:
                break
            if fault.needs_credentials:  # a client looks for them only once
                self._systems.pop((os.getpid(), server), None)
            patience.note(fault)
        # Raised out here, the error does not carry the original, which may hold credentials.
        cure = _CURES.get(fault.kind, "") if fault.kind is not ConnectionError else patience.cure()
        raise fault.kind(f"Cannot {verb} {shown(url)} ({cause}). {cure}".strip())

    def _system_for(self, url: str) -> Disk:
        key = os.getpid(), server_of(url)
        if (system := self._systems.get(key)) is None:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if (system := self._systems.get(key)) is None:
                    system = self._systems[key] = _connect(url, self.options)
        return system


class _Patience:
    """When to make each attempt at one request, and when to give up."""

    def __init__(self, server: str, max_seconds: float) -> None:
        self._server, self._max_seconds = server, max_seconds
        self._began = time.monotonic()
        self._pause = self._asked = 0.0  # the latter is how long the server has made it wait
        self._has_logged = False

    def note(self, fault: Fault) -> None:
        self._pause = min(2 * self._pause or 0.05, 5)
        if fault.wait > self._hold():
            _held_until[self._server] = time.monotonic() + fault.wait

    def wait(self, failure: Callable[[], str]) -> bool:
        """Wait until the next attempt is due. Return False if it would be too late."""
        if not (self._pause or self._hold()):
            return True
        given = os.environ.get(DEADLINE_VARIABLE)
        most = float(given or _DEADLINE_SECONDS + _ASKED_SECONDS)
        waited = time.monotonic() - self._began
        trying = min(float(given or _DEADLINE_SECONDS), self._max_seconds)
        left = min(trying + self._asked, most) - waited
        due = time.monotonic() + min(left, self._pause * random.SystemRandom().uniform(0.5, 1.5))
        while left > 0 and time.monotonic() + (hold := self._hold()) < self._began + most + 1:
            if waited + hold > _QUIET_SECONDS and not self._has_logged:
                self._has_logged = True
                how_long = f"in {hold:.0f} seconds" if hold else f"for up to {left:.0f} seconds"
                _logger.warning("%s Trying again %s.", failure(), how_long)
            if (step := min(0.1, max(hold, due - time.monotonic()))) <= 0:
                return True
            check_cancelled()
            time.sleep(step)
            self._asked += min(step, hold)
        return False

    def cure(self) -> str:
        if (hold := self._hold()) >= 1:
            why = f"The server asks for a pause of {hold:.0f} seconds. Try later"
        else:
            waited = time.monotonic() - self._began
            why = f"It has failed for {waited:.0f} seconds. Check the server and the network"
        return f"{why}, or set {DEADLINE_VARIABLE} to try for longer."

    def _hold(self) -> float:
        return max(0, _held_until.get(self._server, 0) - time.monotonic())


def _connect(url: str, options: Mapping[str, Any]) -> Disk:
    if not server_of(url):
        return Disk()
    if not is_http(url) and not url.startswith("hf://"):
        return Remote(url, options)
    import_extra("urllib3", "shards", "Reading over HTTP")
    if is_http(url):
        from seqloader.shards.web import Web

        return Web(options)
    from seqloader.shards.hub import Hub

    return Hub(url, options)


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


def _on_disk(error: Exception) -> Fault:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return Fault(FileNotFoundError)
    return Fault(PermissionError if isinstance(error, PermissionError) else OSError)
