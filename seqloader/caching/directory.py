"""What lies where in a cache's directory, and which of it is ours to delete.

The directory has a manifest, a lock, and a folder for each build. The manifest names the one
finished build, so replacing it switches caches in a single step. Users may keep files of their own
there, so only names that match ours are ever deleted.

A build that has been replaced stays for as long as any process has it open, with a copy of its
manifest, so that the workers of a running job can still open it.
"""

import json
import os
import re
import secrets
import sys
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from seqloader.base.stored import stored_as
from seqloader.base.systems import try_lock, when_not_in_use
from seqloader.compat.caches import is_first_version, upgraded_manifest

FORMAT, VERSION = "seqloader-cache", 3
MANIFEST, LOCK, JOURNAL = "manifest.json", "seqloader.lock", "journal.jsonl"
STAMPS = "stamps.zlib"

_BUILD = re.compile("seqloader-[0-9a-f]{12}")
_OUR_FILE = re.compile(
    r"\d+[\w-]*\.(values|shapes|offsets|tags|places)\.npy|[0-9a-f]{16}\.part"
    r"|journal\.jsonl|stamps\.zlib|manifest\.json"
)
_LOGIN_OR_QUERY = re.compile(r"(://)(?:[^/\s]*@)?([^\s?'\"]*)(?:\?[^\s'\"]*)?")


@stored_as("DamagedCacheError")
class DamagedCacheError(ValueError):
    """Raised for a cache of ours that cannot be read, and so may be built again."""

    def __init__(self, directory: Path, reason: str) -> None:
        super().__init__(directory, reason)
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"The cache in {self.args[0]} is damaged: {self.reason}. Copy it again, or call "
            "seqloader.cache() to rebuild it."
        )


def read_manifest(directory: Path) -> dict[str, Any] | None:
    """The manifest, or None if there is none. Another program's or a later release's raises."""
    path = directory / MANIFEST
    try:
        manifest = json.loads(when_not_in_use(path.read_bytes))
    except FileNotFoundError:
        return None
    except ValueError:
        if builds_in(directory):
            raise DamagedCacheError(directory, f"{MANIFEST} is not valid JSON") from None
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(
            f"{path} is not the manifest of a seqloader cache. Give the cache a directory of its "
            "own."
        )
    check_version(directory, manifest.get("version"))
    if not (is_first_version(manifest) or is_intact(manifest)):
        raise DamagedCacheError(directory, f"{MANIFEST} does not match its checksum")
    return upgraded_manifest(manifest)


def without_credentials(text: str) -> str:
    """Text that a manifest may hold: its URLs lose their logins, and their queries' signatures."""
    return _LOGIN_OR_QUERY.sub(r"\1\2", text)


def with_checksum(entry: dict[str, Any]) -> dict[str, Any]:
    """A manifest or a journal's line, with the CRC-32 of its other items as compact JSON."""
    items = {name: value for name, value in entry.items() if name != "checksum"}
    return {**items, "checksum": zlib.crc32(json.dumps(items, separators=(",", ":")).encode())}


def is_intact(entry: object) -> bool:
    return isinstance(entry, dict) and entry.get("checksum") == with_checksum(entry)["checksum"]


def check_version(directory: Path, version: Any) -> None:
    if type(version) is not int or version < 1:
        raise DamagedCacheError(directory, f"its format version is {version!r}")
    if version > VERSION:
        raise ValueError(
            f"The cache in {directory} has format version {version}, which is newer than the "
            f"version {VERSION} that this seqloader reads. Upgrade seqloader."
        )


def write_manifest(build: Path, manifest: dict[str, Any]) -> None:
    """Write the manifest atomically, which is the one step that makes a cache complete."""
    with open(draft := scratch_file(build), "x", encoding="utf-8") as file:
        json.dump(with_checksum({"format": FORMAT, "version": VERSION, **manifest}), file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    if (old := finished_build(build.parent)) and is_build(old.name):
        write_if_possible(old / MANIFEST, (build.parent / MANIFEST).read_bytes())
    when_not_in_use(lambda: draft.replace(build.parent / MANIFEST))


def write_if_possible(path: Path, data: bytes) -> None:
    """Replace a file that only spares work, atomically. A cache may be read-only, or full."""
    draft = scratch_file(path.parent)
    with suppress(OSError):
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def begun_at(build: Path) -> int:
    """When the oldest file of a build was written, in nanoseconds, or 0 if it has gone."""
    with suppress(OSError, ValueError):
        return min(path.stat().st_mtime_ns for path in build.iterdir())
    return 0


def delete_manifest(directory: Path) -> None:
    when_not_in_use(lambda: (directory / MANIFEST).unlink(missing_ok=True))


def finished_build(directory: Path) -> Path | None:
    """The folder of the cache that a directory holds, if that has a sound manifest."""
    with suppress(DamagedCacheError):
        if manifest := read_manifest(directory):
            return directory / str(manifest.get("folder"))
    return None


def delete_all_but(build: Path) -> bool:
    """Delete the other builds of a cache that are not open, and return whether there were any."""
    others = [other for other in builds_in(build.parent) if other != build and not is_held(other)]
    if finished_build(build.parent) in (None, *others):
        delete_manifest(build.parent)
    for other in others:
        clear(other, keep=set())
    return bool(others)


def delete_replaced(directory: Path) -> None:
    """Delete the builds that outlived their replacement, once they are no longer open."""
    with suppress(OSError):  # a cache may be read-only
        for build in builds_in(directory):
            # In this order, as a build gets its copy of the manifest just before it is replaced.
            is_replaced = (build / MANIFEST).exists() and finished_build(directory) != build
            if is_replaced and not is_held(build):
                clear(build, keep=set())


def hold(file: Path, holder: object) -> Callable[[], object]:
    """Keep the build that has this file until `holder` goes, or until the result is called."""
    release = weakref.finalize(holder, os.close, descriptor := os.open(file, os.O_RDONLY))
    release.atexit = False
    with suppress(OSError):  # a file system without locks can still be read
        try_lock(descriptor, shared=True)
    return release


def is_held(build: Path) -> bool:
    for path in build.glob("*.npy"):
        with suppress(OSError), open(path, "r+b", buffering=0) as file:
            if not try_lock(file, shared=False):
                return True
    return False


def builds_in(directory: Path) -> list[Path]:
    """The folders of a cache's builds.

    Each build has one of its own, so that it overwrites neither users' files nor mapped ones.
    """
    found = directory.iterdir() if directory.is_dir() else ()
    return sorted(path for path in found if is_build(path.name) and not path.is_symlink())


def is_build(name: str) -> bool:
    return bool(_BUILD.fullmatch(name))


def new_build(directory: Path) -> Path:
    return directory / f"seqloader-{secrets.token_hex(6)}"


def scratch_file(build: Path) -> Path:
    return build / f"{secrets.token_hex(8)}.part"


def clear(build: Path, keep: set[str]) -> None:
    """Delete our files but those in `keep`, and the folder if that leaves it empty."""
    for path in build.glob("*"):  # which is empty if another process has deleted it
        if _OUR_FILE.fullmatch(path.name) and path.name not in keep:
            try:
                path.unlink(missing_ok=True)
            except PermissionError:
                if sys.platform != "win32":  # where a mapped file has to wait for the next rebuild
                    raise
    if not keep:
        with suppress(OSError):
            build.rmdir()


def delete(directory: Path) -> None:
    """Delete a cache's own files, and its directory if that leaves it empty."""
    delete_manifest(directory)
    for build in builds_in(directory):
        clear(build, keep=set())
    with suppress(OSError):
        (directory / LOCK).unlink(missing_ok=True)
        directory.rmdir()
