"""A dataset's fingerprint: digests of its data and its code, the same in every process."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from seqloader.caching.file_stamps import FileStamper
from seqloader.caching.hashing import PLAIN, Aliases, parts_of
from seqloader.compat.tags import retired_parts
from seqloader.reports import add_note
from seqloader.seeding import is_generator

_MAX_PATH_LENGTH = 120


def fingerprint(dataset: Any) -> tuple[dict[str, str], list[Any]]:
    """A digest of each part of a dataset, by a name its author would know, and its generators."""
    hashes: defaultdict[str, Any] = defaultdict(hashlib.sha256)
    seen: dict[int, tuple[str, Any]] = {}  # holding the objects keeps their ids from being reused
    counts: Counter[str] = Counter()
    stamper, aliases = FileStamper(), Aliases()
    unvisited: list[Iterator[tuple[str, Any]]] = [iter([("dataset", dataset)])]
    while unvisited:  # without recursion, as datasets can nest deep
        for path, value in unvisited[-1]:
            cls = type(value)
            if cls is str:
                hashes[path].update(f"{aliases.get(value, value)!r},".encode())
                for folder, stamp in stamper.stamps(value):
                    name = f"the files under {folder!r}" if folder else f"a file that {path} names"
                    hashes[name].update(stamp)
            elif cls in PLAIN:
                hashes[path].update(f"{value!r},".encode())
            elif cls is Aliases:
                aliases.update(value)
            elif cls in (bytes, memoryview):
                hashes[path].update(b"%d:" % len(value))
                hashes[path].update(value)
            elif id(value) in seen:
                hashes[path].update(seen[id(value)][0].encode(errors="replace"))
            else:
                if cls is not tuple:  # whether equal ones are one object is an accident
                    counts[path] += 1
                    seen[id(value)] = f"{path} {counts[path]}", value
                unvisited.append(_with_paths(path, value))
                break
        else:
            unvisited.pop()
    generators = [value for _, value in seen.values() if is_generator(value)]
    return {path: digest.hexdigest()[:16] for path, digest in hashes.items()}, generators


def changed_parts(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """The names of the parts that differ, with those that both have first."""
    edited = [path for path in new if old.get(path, new[path]) != new[path]]
    gone = {path for path in old.keys() - new.keys() if path.partition("[")[0] not in retired_parts}
    return edited + sorted(gone | (new.keys() - old.keys()))


def _with_paths(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    try:
        for step, part in parts_of(value):
            if step and not step.startswith((".", "[")):
                yield step, part
            else:
                yield path + step if len(path) < _MAX_PATH_LENGTH else path, part
    except Exception as error:
        add_note(error, f"Raised while taking the fingerprint of {path}. Pass key= to do without.")
        raise
