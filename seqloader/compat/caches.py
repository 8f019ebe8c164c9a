"""Upgrading the caches of format versions 1 and 2, which bd31887 and 3346460 built.

Their arrays are stored as today's are. Their manifests record less, and version 1's fingerprints
took in slightly other things. Nothing is written back, as a cache may be read-only or shared.
"""

from pathlib import Path
from typing import Any

Json = dict[str, Any]
Parts = dict[str, str]

# Its fingerprints also hashed the code of these functions of ours.
_HASHED_CODE = "Adviser.of", "into_tensors", "pin_memory", "take", "to_device", "to_numpy"
_RETIRED = {f"{part} of {name}" for part in ("the code", "a default") for name in _HASHED_CODE}


def is_first_version(manifest: Json) -> bool:
    """Whether it is of version 1. One with a checksum is a later one, with a damaged version."""
    return manifest["version"] == 1 and "checksum" not in manifest


def upgraded_manifest(manifest: Json) -> Json:
    """A manifest of any version in today's form.

    Version 1 does not know its dataset's `targets` and `classes`. And its samples are to be
    compared with the dataset's, as it could mix up those of two classes with one name. Version 2
    does not know where its samples came from.
    """
    if manifest["version"] == 1:
        manifest = manifest | {"version": 2, "attributes": None, "is_unverified": True}
    if manifest["version"] == 2:
        manifest = manifest | {"version": 3, "origins": None}
    return manifest


def upgraded_identity(
    identity: Json, parts: Parts, with_locks: Parts, hidden: dict[str, list[str]], build: Path
) -> Json:
    """What a build records of its dataset, with its fingerprint as it would be taken today.

    Args:
        parts: the dataset's fingerprint now.
        with_locks: the parts of that which are files, counting lock files as version 1 did.
        hidden: by part, the files behind handles. Version 1 knew nothing of them, so they count as
            unchanged if they are older than the build.
    """
    if "after_use" in identity:
        return identity
    recorded = {
        name: digest
        for name, digest in identity.get("fingerprint", {}).items()
        if name in parts or name.partition("[")[0] not in _RETIRED
    }
    same = {name for name, digest in recorded.items() if digest == with_locks.get(name)}
    same |= {name for name in hidden if name not in recorded and _are_older(hidden[name], build)}
    today = {name: digest for name, digest in recorded.items() if name not in same}
    today |= {name: parts[name] for name in same & parts.keys()}
    return identity | {"fingerprint": today, "after_use": [recorded]}


def _are_older(paths: list[str], build: Path) -> bool:
    files = [path for path in map(Path, paths) if path.exists()]
    return build.exists() and all(each.stat().st_mtime <= build.stat().st_mtime for each in files)


def spans_files(manifest: Json | None, length: int) -> bool:
    """Whether a cache of that many inputs was mapped in batches that went on across files.

    Version 2 did so. A function that joins its inputs would give other samples by file, and a run
    under way would resume on those. So it is rebuilt as it was, until its corpus grows or shrinks.
    """
    identity = (manifest or {}).get("identity")
    if not isinstance(identity, dict) or "corpus" in identity:
        return False
    return "settings" in identity and identity.get("length") == length
