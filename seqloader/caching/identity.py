"""What a cache records of its dataset, in order to recognise it later."""

from typing import Any

from seqloader.caching.fingerprints import changed_parts, fingerprint
from seqloader.caching.probing import Probe, shallow_copies
from seqloader.storage.joining import Json

_MAX_NAMED = 3


class Identity:
    """A dataset's length, its key or fingerprint, and the digests of a few samples."""

    def __init__(self, dataset: Any, key: str | int | None, has_workers: bool) -> None:
        self._length = len(dataset)
        self._key = key
        # Taken first, since reading a dataset may change it.
        self._fingerprint, self.generators = fingerprint(dataset) if key is None else ({}, [])
        self.probe = Probe(shallow_copies(dataset) if has_workers else dataset, self.generators)

    def as_json(self) -> Json:
        return {
            "length": self._length,
            "key": self._key,
            "fingerprint": self._fingerprint,
            "samples": self.probe.digests,
            "random": self.probe.is_random(),
        }

    def mismatch_with(self, recorded: Any) -> str | None:
        """How a recorded identity differs from this one, in words, or None if they match."""
        if not isinstance(recorded, dict) or not {"length", "key"} < recorded.keys():
            return "it does not say what it was built from"
        if recorded["key"] != self._key:
            return f"the key has changed from {recorded['key']!r} to {self._key!r}"
        if recorded["length"] != self._length:
            return f"the dataset's length has changed from {recorded['length']} to {self._length}"
        if changed := changed_parts(recorded.get("fingerprint", {}), self._fingerprint):
            more = f" and {len(changed) - _MAX_NAMED} more" if len(changed) > _MAX_NAMED else ""
            parts = ", ".join(changed[:_MAX_NAMED]) + more
            return f"the fingerprint has changed in {parts}. If that is no matter, pass key="
        if where := self.probe.difference_from(recorded.get("samples", {})):
            return f"{where} now comes out differently"
        return None
