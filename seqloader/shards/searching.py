"""Searching a folder for shards. The result is whole, or else an error is raised.

The `glob` and `walk` of Python and of fsspec pass over a folder that they fail to list, so this
lists one folder at a time.
"""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from seqloader.shards.file_systems import Entry
from seqloader.shards.formats import SUFFIXES_IN_WORDS, format_of
from seqloader.shards.not_data import is_not_data
from seqloader.shards.storage import Storage
from seqloader.shards.threads import map_in_threads
from seqloader.shards.urls import join_name, server_of, shown, split_query
from seqloader.shards.versions import File

MAX_FILES = 1_000_000
_SEPARATOR = re.compile(r"[/\\]+" if os.sep == "\\" else "/+")
_NOT_DATA_FOLDERS = "_temporary", "_spark_metadata", "__MACOSX", "__pycache__", "lost+found"


class _Match(NamedTuple):
    """A file or a folder that the pattern matches, at least so far."""

    url: str
    entry: Entry
    places: frozenset[int]  # the parts of the pattern that the next name may match
    aside: str = ""  # the name of a folder above it that starts with "_"
    is_wanted: bool = False  # if it is a file


def search(folder: str, pattern: str, storage: Storage, cache: Path, is_strict: bool) -> list[File]:
    """The shards that a pattern matches, or that lie in a folder which it matches, sorted.

    A file that might hold samples and would not be read is refused. Without `is_strict` it is left
    out, for a caller that checks the result against an earlier one.
    """
    shards = {}
    for match, file in _walk(folder, _SEPARATOR.split(pattern.rstrip("/")), storage, str(cache)):
        if (doubt := _doubt(match, pattern)) is None:
            shards[file.url] = file
            check_count(len(shards))
        elif is_strict and file.size:
            raise ValueError(
                f"{file.name} {doubt}. So that no samples are lost, move it away, or name the "
                "files that you want with globs, such as *.tar or **/*.jsonl."
            )
    if not shards:
        raise FileNotFoundError(
            "There are no tar, Parquet or JSON Lines files at "
            f"{shown(join_name(folder, pattern))}. Check the path."
        )
    return [shards[url] for url in sorted(shards)]


def check_count(count: int) -> None:
    if count > MAX_FILES:
        raise ValueError(f"paths names {count:,} files, and the most is {MAX_FILES:,}. Join some.")


def _doubt(match: _Match, pattern: str) -> str | None:
    """Why a file that was found is not read, or None for a shard."""
    name = split_query(match.url)[0]
    if match.aside:
        return f"is in the folder {match.aside}, whose underscore may mean that it is not data"
    if format_of(name) is None:
        return f"has a suffix that cannot be read ({SUFFIXES_IN_WORDS})"
    if name.endswith(".json") and not pattern.endswith(".json"):
        return "may be metadata, or JSON Lines that the glob *.json would read"
    return None


def _walk(
    root: str, parts: Sequence[str], storage: Storage, cache: str
) -> Iterator[tuple[_Match, File]]:
    """Each file that matches, a level of folders at a time."""
    is_remote = bool(server_of(root))

    def matches_in(folder: _Match) -> list[_Match]:
        entries = storage.entries(folder.url)
        return [m for each in entries if (m := _step(folder, each, parts)) and m.url != cache]

    def file_at(match: _Match) -> File | None:
        file = match.entry.file or storage.stat(match.url)
        if file is None and not is_remote:
            holder = Path(match.url).parent.resolve()
            if holder.is_relative_to(os.path.realpath(match.url)):
                raise ValueError(f"{match.url} is a link to a folder above it. Remove the link.")
        return file

    folders = [_Match(root, Entry("", "folder"), _with_skips({0}, parts))]
    while folders:
        listed = map_in_threads(matches_in, folders, is_remote)
        matches = [match for some in listed for match in some]
        folders = [match for match in matches if match.entry.kind == "folder"]
        others = [match for match in matches if match.entry.kind != "folder"]
        must_ask = is_remote and not all(match.entry.file for match in others)
        for match, file in zip(others, map_in_threads(file_at, others, must_ask), strict=True):
            if file is None:
                folders.append(match)
            elif match.is_wanted:
                yield match, file


def _step(folder: _Match, entry: Entry, parts: Sequence[str]) -> _Match | None:
    """What an entry of a folder makes of the match, or None if it can hold no data."""
    places, aside = folder.places, folder.aside
    above, _, _ = entry.name.rpartition("/")
    if above:  # a web page may link to what is deeper
        parent = _step(folder, Entry(above, "folder"), parts)
        if parent is None:
            return None
        places, aside = parent.places, parent.aside
    name = entry.name.rpartition("/")[2]
    matched = {n for n in places if n < len(parts) and fnmatchcase(name, parts[n])}
    # As in a shell, a part of the pattern reaches such a name by starting as it does.
    is_named = any(parts[n][:1] == name[0] for n in matched)
    if not is_named and (name[0] == "." or name in _NOT_DATA_FOLDERS):
        return None
    after = {n + (parts[n] != "**") for n in matched} | (places & {len(parts)})
    places = _with_skips(after, parts)
    is_wanted = len(parts) in places and not _is_left_out(name, parts)
    if entry.kind == "file" and not is_wanted:
        return None
    url = entry.file.url if entry.file else join_name(folder.url, entry.name)
    if name[0] == "_" and not is_named and not aside and entry.kind != "file":
        aside = "" if entry.kind == "link" and format_of(name) else name
    return _Match(url, entry, places, aside, is_wanted) if places else None


def _with_skips(places: set[int], parts: Sequence[str]) -> frozenset[int]:
    """Those places, and the ones that follow if `**` matches nothing."""
    for number, part in enumerate(parts):
        if part == "**" and number in places:
            places.add(number + 1)
    return frozenset(places)


def _is_left_out(name: str, parts: Sequence[str]) -> bool:
    is_asked_for = name.endswith(".json") and parts[-1].endswith(".json")
    return is_not_data(name) and not is_asked_for
