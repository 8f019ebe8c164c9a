"""What a cache records of its dataset, in order to recognise it later."""

import hashlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from seqloader.caching.directory import without_credentials
from seqloader.caching.file_stamps import FileStamper
from seqloader.caching.fingerprints import Fingerprint, Parts, changed_parts, fingerprint
from seqloader.caching.joining import Json
from seqloader.caching.mapped_edits import digest_of
from seqloader.caching.probing import Probe

_MAX_NAMED = 3


class Identity:
    """A dataset's length, its key or fingerprint, and the digests of a few samples.

    Reading a dataset may change it, as when a tokenizer keeps its last settings. So a cache has the
    fingerprint from before any read, and those from after the probe and after the build.
    """

    def __init__(
        self, dataset: Any, key: str | int | None, length: int | None, settings: Json | None = None
    ) -> None:
        """Take the fingerprint. `settings` are the arguments that count even with a key."""
        self._length = length
        self._key = _stored_key(key)
        self._settings = settings or {}
        nothing = Fingerprint({}, {}, FileStamper(), [], {}, [], [])
        self._first = fingerprint(dataset) if key is None else nothing
        _refuse([*self._first.remote, *self._first.opaque])
        self._contents = {path: digest_of(path) for path in sorted(self._first.files.writable)}
        self.files, self.generators = self._first.files, self._first.generators
        self.head: int | None = None  # the checksum of a stream's first inputs

    def probe_with(self, dataset: Any, samples: Any = None, max_errors: int = 0) -> None:
        """Read a few samples of the dataset, or of a sequence that stands for it."""
        self._probed = dataset
        self.probe = Probe(dataset if samples is None else samples, self.generators, max_errors)

    @property
    def maker(self) -> str:
        """The name of the function that builds such a cache."""
        return "map_to_cache" if self._settings else "cache"

    def as_json(self) -> Json:
        return {
            "length": self._length,
            "key": self._key,
            "fingerprint": self._first.parts,
            "after_use": list(self._after_probe),
            "is_local": self._key is None,
            "contents": self._contents,
            "samples": self.probe.digests,
            "random": self.probe.is_random,
            **({"settings": self._settings, "head": self.head} if self._settings else {}),
        }

    def after_use(self, must_be_local: bool = False) -> list[Parts]:
        """The fingerprint as it is now, if reading has changed it and it is still the dataset's."""
        now = first = self._first
        if self._key is None:
            with suppress(Exception):  # what it has opened may have no fingerprint
                now = fingerprint(self._probed)
        if must_be_local:
            _refuse(now.remote)
        # Otherwise a file was edited meanwhile, or the dataset has swapped a path for a handle.
        has_its_files = all(now.parts.get(name) == first.parts.get(name) for name in first.of_files)
        return [now.parts] if has_its_files and now.parts != first.parts else []

    def mismatch_with(self, recorded: Any, build: Path) -> str | None:
        """How the identity of a build differs from this one, in words, or None if they match."""
        if not isinstance(recorded, dict) or not {"length", "key"} < recorded.keys():
            return "it does not say what it was built from"
        if (key := _stored_key(recorded["key"])) != self._key:
            return f"the key has changed from {key!r} to {self._key!r}"
        settings = recorded.get("settings", {})
        if bool(settings) != bool(self._settings):
            return f"it was not built by {self.maker}()"
        if recorded["length"] != self._length:
            return f"the dataset's length has changed from {recorded['length']} to {self._length}"
        if changed := self._changed_parts(recorded, build):
            has_files = any(name in self._first.of_files for name in changed)
            files = self.files.changes_since(build) if has_files else []
            which = f": {_some_of(files)}" if files else ""
            return (
                f"the fingerprint has changed in {_some_of(changed)}{which}. If that is no matter, "
                "pass key="
            )
        for path, digest in recorded.get("contents", {}).items():
            if digest != (self._contents.get(path) or digest_of(path)):
                return f"{path} has been edited through a memory map"
        if recorded.get("head") != self.head:
            # To rebuild from what is left of a used iterator would lose samples unnoticed.
            raise ValueError(
                f"These inputs do not begin as did those of the cache in {build.parent}. If they "
                "are an iterator that has been read from, make a new one. If they are shuffled or "
                "differ between ranks, do that after the cache. If the data has changed, pass "
                "another key= or delete the cache."
            )
        for name, value in self._settings.items():
            if settings.get(name) != value:
                return f"{name} has changed from {settings.get(name)!r} to {value!r}"
        if where := self.probe.difference_from(recorded.get("samples", {})):
            return f"{where} now comes out differently"
        return None

    @cached_property
    def _after_probe(self) -> list[Parts]:
        return self.after_use(must_be_local=True)  # many datasets connect at their first read

    def _changed_parts(self, recorded: Json, build: Path) -> list[str]:
        """What differs between the closest two of its fingerprints and ours."""
        theirs, ours = [recorded.get("fingerprint", {})], [self._first.parts]
        if "after_use" in recorded:
            theirs += recorded["after_use"]
        else:  # version 1, which knew nothing of the files behind handles
            parts = self._first.parts | self._first.of_files
            unchanged = {n for n, paths in self._first.hidden.items() if _are_older(paths, build)}
            ours.append({name: part for name, part in parts.items() if name not in unchanged})

        def closest() -> list[str]:
            return min((changed_parts(old, new) for old in theirs for new in ours), key=len)

        # Only then is it worth taking a second fingerprint.
        if closest() or not recorded.get("is_local"):
            ours += self._after_probe
        return closest()


def check_key(key: Any) -> None:
    if key is not None and not isinstance(key, str | int):
        raise TypeError(f"key must be a string or an integer, not {key!r}")


def _stored_key(key: str | int | None) -> str | int | None:
    """A key as the manifest has it. A digest stands for the credentials of a URL in it."""
    if not isinstance(key, str) or (shown := without_credentials(key)) == key:
        return key
    return f"{shown} {hashlib.sha256(key.encode()).hexdigest()[:16]}"


def _refuse(uncovered: list[str]) -> None:
    if uncovered:
        raise TypeError(
            f"{uncovered[0]}, which has no fingerprint, so a later call could not tell whether the "
            'data has changed. Pass a key, such as key="v1", and change it whenever the data or '
            "the code does."
        )


def _are_older(paths: list[str], build: Path) -> bool:
    files = [path for path in map(Path, paths) if path.exists()]
    return build.exists() and all(each.stat().st_mtime <= build.stat().st_mtime for each in files)


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
