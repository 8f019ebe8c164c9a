"""A dataset's fingerprint: digests of its data and its code, the same in every process."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from seqloader.caching.file_stamps import FileStamper
from seqloader.caching.hashing import PLAIN, Aliases, HiddenFile, MappedFile, parts_of
from seqloader.caching.mapped_edits import write_back
from seqloader.compat.tags import retired_parts
from seqloader.reports import add_note
from seqloader.seeding import is_generator

Parts = dict[str, str]  # a digest of each part of a dataset, by a name its author would know

_MAX_PATH_LENGTH = 120


class Fingerprint(NamedTuple):
    """A dataset's digests, and the files and generators that were met in taking them."""

    parts: Parts
    of_files: Parts  # the parts that are files, with their lock files as version 1 had them
    files: FileStamper
    generators: list[Any]
    hidden: dict[str, list[str]]  # the files behind handles, by their part's name


def fingerprint(dataset: Any) -> Fingerprint:
    hashes: defaultdict[str, Any] = defaultdict(hashlib.sha256)
    of_files: defaultdict[str, Any] = defaultdict(hashlib.sha256)
    mapped: set[MappedFile] = set()
    hidden: defaultdict[str, list[str]] = defaultdict(list)
    seen: dict[int, tuple[str, Any]] = {}  # holding the objects keeps their ids from being reused
    counts: Counter[str] = Counter()
    stamper, aliases = FileStamper(), Aliases()
    unvisited: list[Iterator[tuple[str, Any]]] = [iter([("dataset", dataset)])]
    while unvisited:  # without recursion, as datasets can nest deep
        for path, value in unvisited[-1]:
            cls = type(value)
            if cls is str:
                hashes[path].update(f"{aliases.get(value, value)!r},".encode())
                for folder, stamp, is_lock in stamper.stamps(value):
                    name = f"the files under {folder!r}" if folder else f"a file that {path} names"
                    of_files[name].update(stamp)
                    if not is_lock:
                        hashes[name].update(stamp)
            elif cls in PLAIN:
                hashes[path].update(f"{value!r},".encode())
            elif cls is Aliases:
                aliases.update(value)
            elif cls is MappedFile:
                mapped.add(value)
            elif cls is HiddenFile:
                hidden[f"the file that {path} has open"].append(value.path)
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
    for name, paths in hidden.items():
        for _, stamp, _ in chain.from_iterable(map(stamper.stamps, paths)):
            hashes[name].update(stamp)
            of_files[name].update(stamp)
    stamper.writable.update(file.path for file in mapped if file.is_writable)
    for file_path in {file.path for file in mapped}:
        write_back(file_path)
    generators = [value for _, value in seen.values() if is_generator(value)]
    return Fingerprint(_digests(hashes), _digests(of_files), stamper, generators, hidden)


def changed_parts(old: Parts, new: Parts) -> list[str]:
    """The names of the parts that differ, with those that both have first."""
    edited = [path for path in new if old.get(path, new[path]) != new[path]]
    gone = {path for path in old.keys() - new.keys() if path.partition("[")[0] not in retired_parts}
    return edited + sorted(gone | (new.keys() - old.keys()))


def _digests(hashes: dict[str, Any]) -> Parts:
    return {path: digest.hexdigest()[:16] for path, digest in hashes.items()}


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
