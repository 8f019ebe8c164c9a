"""A dataset's fingerprint: digests of its data and its code, the same in every process."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from seqloader.caching.file_stamps import Stamper
from seqloader.caching.ingredients import PLAIN, ingredients

_MAX_PATH_LENGTH = 120


def fingerprint(dataset: Any) -> dict[str, str]:
    """A digest for each part of the dataset, under a name that its author would recognise."""
    hashes: defaultdict[str, Any] = defaultdict(hashlib.sha256)
    seen: dict[int, tuple[str, Any]] = {}  # holding the objects keeps their ids from being reused
    counts: Counter[str] = Counter()
    stamper = Stamper()
    unvisited: list[Iterator[tuple[str, Any]]] = [iter([("dataset", dataset)])]
    while unvisited:  # without recursion, as datasets can nest deep
        for path, value in unvisited[-1]:
            cls = type(value)
            if cls is str or cls in PLAIN:
                hashes[path].update(f"{value!r},".encode())
                for stamp in stamper.stamps(value) if cls is str else ():
                    hashes[f"a file that {path} names"].update(stamp)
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
    return {path: digest.hexdigest()[:16] for path, digest in hashes.items()}


def changed_parts(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """The names of the parts that differ, with those that both have first."""
    edited = [path for path in new if old.get(path, new[path]) != new[path]]
    return edited + sorted(old.keys() ^ new.keys())


def _with_paths(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    for step, part in ingredients(value):
        if step[:1] not in ".[":
            yield step, part
        else:
            yield path + step if len(path) < _MAX_PATH_LENGTH else path, part
