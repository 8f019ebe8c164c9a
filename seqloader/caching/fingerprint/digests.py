"""The walk over a dataset that gives its fingerprint.

There is a digest for each part, under a name such as `dataset.transform`, so that a rebuild can say
what has changed. `parts_of` takes each object apart. Beside values to hash it gives markers, such
as `Rest` and `HiddenFile`, which tell the walk how to treat them.
"""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from seqloader.base.generators import is_generator
from seqloader.base.messages import add_note
from seqloader.caching.directory import without_credentials
from seqloader.caching.fingerprint.bytecode import environment_read
from seqloader.caching.fingerprint.files import FileFinder, names_here, write_back
from seqloader.caching.fingerprint.handles import is_within_lmdb
from seqloader.caching.fingerprint.parts import (
    PLAIN,
    Aliases,
    HiddenFile,
    Keys,
    MappedFile,
    OpenedFile,
    Rest,
    Uncovered,
    Word,
    parts_of,
)
from seqloader.caching.fingerprint.servers import Urls, remote_calls, users_functions

Parts = dict[str, str]  # a digest of each part of a dataset, by a name its author would know

_MAX_PATH_LENGTH = 120
_BARE_WORD = re.compile(r"[^./\\:]{1,255}")
_COLLECTIONS = {list, tuple, dict, set, frozenset, np.ndarray, Keys}


class Fingerprint(NamedTuple):
    """A dataset's digests, and the files and generators that were met in taking them."""

    parts: Parts
    of_files: Parts  # the parts that are files, counting their lock files too
    files: FileFinder
    generators: list[Any]
    hidden: dict[str, list[str]]  # the files behind handles, by their part's name
    remote: list[str]  # in words, what reads from a server
    opaque: list[str]  # and what else it could not look into
    recipe: Parts  # `parts` without the list of the corpus's files


@dataclass(slots=True)
class _Whole:
    """An object whose parts are being hashed, with what its `Rest` markers have said of them."""

    parts: Iterator[tuple[str, Any]]
    collection: object = None  # stands for the collection of data that they are in
    are_words: bool = False
    is_accounted_for: bool = False
    keys_of: str = ""  # a dict's keys are weighed together, as is a column of other rows
    is_corpus: bool = False

    def enter(self, path: str, value: Any) -> "_Whole":
        is_code = issubclass(type(value), type | FunctionType)
        return _Whole(
            _with_paths(path, value),
            self.collection if type(value) in _COLLECTIONS else None,
            self.are_words and not is_code,
            self.is_accounted_for,
            f"the keys of {path}" if type(value) is Keys else "",
        )


class _Words:
    """A collection's strings that have no dot or slash, which may be folders here or mere words.

    They are folders if at least half of them exist: `["cats", "dogs"]`, but not a vocabulary.
    """

    def __init__(self, here: set[str]) -> None:
        self._here = here
        self._present: dict[str, None] = {}
        self._absent: set[str] = set()

    def add(self, word: str) -> None:
        if word.casefold() in self._here:
            self._present[word] = None
        elif len(self._absent) <= len(self._here):  # enough to outnumber the others
            self._absent.add(word)

    def paths(self) -> list[str]:
        return list(self._present) if len(self._present) >= len(self._absent) else []


class _Fork:
    """A hash, and beside it the one that there would be without some bytes."""

    def __init__(self, whole: "hashlib._Hash") -> None:
        self.whole, self.without = whole, whole.copy()

    def update(self, data: bytes) -> None:
        self.whole.update(data)
        self.without.update(data)

    def hexdigest(self) -> str:
        return self.whole.hexdigest()


def fingerprint(dataset: Any, corpus: object = None) -> Fingerprint:
    """Hash everything that can be reached from a dataset, each object once.

    `corpus` is the shards in it, if its cache may grow. The one `bytes` among their own parts is
    the digest of their files.
    """
    forks: dict[str, _Fork] = {}
    is_corpus_shared = False  # as with a function that holds it, and so may read any of it
    hashes: defaultdict[str, Any] = defaultdict(hashlib.sha256)
    of_files: defaultdict[str, Any] = defaultdict(hashlib.sha256)
    mapped: set[MappedFile] = set()
    hidden: defaultdict[str, list[str]] = defaultdict(list)
    uncovered: dict[Uncovered, str] = {}
    seen: dict[int, tuple[str, Any]] = {}  # holding the objects keeps their ids from being reused
    counts: Counter[str] = Counter()
    finder, aliases, here = FileFinder(), Aliases(), names_here()
    words: defaultdict[tuple[str, object], _Words] = defaultdict(lambda: _Words(here))
    urls = Urls()
    strings: set[tuple[str, str]] = set()  # those that are neither data nor keys, by path

    def stamp_files(path: str, text: str) -> None:
        for folder, stamp, is_lock in finder.files_at(text):
            name = f"the files under {folder!r}" if folder else f"a file that {path} names"
            of_files[name].update(stamp)
            if not is_lock:
                hashes[name].update(stamp)

    unvisited = [_Whole(iter([("dataset", dataset)]))]
    while unvisited:  # without recursion, as datasets can nest deep
        for path, value in (whole := unvisited[-1]).parts:
            cls = type(value)
            if cls is str or cls is Word:
                hashes[path].update(f"{aliases.get(value, value)!r},".encode())
                if whole.collection is None and not (whole.keys_of or whole.are_words):
                    strings.add((path, value))
                if cls is Word or whole.are_words:
                    continue
                urls.add(path, value, is_data=whole.collection is not None)
                if whole.collection is not None and _BARE_WORD.fullmatch(value):
                    words[whole.keys_of or path, whole.collection].add(value)
                else:
                    stamp_files(path, value)
            elif cls in PLAIN:
                hashes[path].update(f"{value!r},".encode())
            elif cls is Rest:
                whole.are_words |= value is Rest.WORDS
                whole.is_accounted_for |= value is Rest.ACCOUNTED_FOR
                if value is Rest.DATA and whole.collection is None:
                    whole.collection = object()
            elif cls is Uncovered:
                if not whole.is_accounted_for:
                    uncovered.setdefault(value, f"{path} is a {value.cls.__name__}")
            elif cls is Aliases:
                aliases.update(value)
            elif cls is MappedFile:
                mapped.add(value)
            elif cls is OpenedFile:
                finder.sources.add(*value)
            elif cls is HiddenFile:
                hidden[f"the file that {path} has open"].append(value.path)
            elif cls is bytes and whole.is_corpus:
                hashes[path] = forks[path] = _Fork(hashes[path])
                forks[path].whole.update(b"%d:" % len(value) + value)
            elif cls in (bytes, memoryview):
                hashes[path].update(b"%d:" % len(value))
                hashes[path].update(value)
            elif id(value) in seen:
                is_corpus_shared |= value is corpus
                hashes[path].update(seen[id(value)][0].encode(errors="replace"))
            else:
                if cls is not tuple:  # whether equal ones are one object is an accident
                    counts[path] += 1
                    seen[id(value)] = f"{path} {counts[path]}", value
                unvisited.append(whole.enter(path, value))
                unvisited[-1].is_corpus = value is corpus
                break
        else:
            unvisited.pop()
    for (path, _), group in words.items():
        for text in group.paths():
            stamp_files(path, text)
    for name, paths in hidden.items():
        for _, stamp, _ in chain.from_iterable(map(finder.files_at, paths)):
            hashes[name].update(stamp)
            of_files[name].update(stamp)
    finder.writable.update(file.path for file in mapped if file.is_writable)
    for file_path in {file.path for file in mapped}:
        write_back(file_path)
    found = [value for _, value in seen.values()]
    for name in environment_read(users_functions(found), {text for _, text in strings}):
        hashes[f"the environment variable {name}"].update(os.fsencode(os.environ[name]))
    calls = remote_calls(found, urls, strings)
    has_lmdb = bool(hidden) or finder.sources.has_name_ending("mdb")
    apart = {} if is_corpus_shared else {path: fork.without for path, fork in forks.items()}
    return Fingerprint(
        parts := _digests(hashes),
        _digests(of_files),
        finder,
        list(filter(is_generator, found)),
        hidden,
        [*(text for each, text in uncovered.items() if each.is_remote), *calls],
        [text for each, text in uncovered.items() if not (has_lmdb and is_within_lmdb(each.cls))],
        parts | _digests(apart) if apart else parts,
    )


def changed_parts(old: Parts, new: Parts) -> list[str]:
    """The names of the parts that differ, with those that both have first."""
    edited = [path for path in new if old.get(path, new[path]) != new[path]]
    return edited + sorted(old.keys() ^ new.keys())


def _digests(hashes: dict[str, Any]) -> Parts:
    return {path: digest.hexdigest()[:16] for path, digest in hashes.items()}


def _with_paths(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    try:
        for step, part in parts_of(value):
            if "://" in step:  # a key of a dict, which the manifest would show
                step = without_credentials(step)
            if step and not step.startswith((".", "[")):
                yield step, part
            else:
                yield path + step if len(path) < _MAX_PATH_LENGTH else path, part
    except Exception as error:
        add_note(error, f"Raised while taking the fingerprint of {path}. Pass key= to do without.")
        raise
