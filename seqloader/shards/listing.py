"""From what a user names to a list of files, and from their names to their format.

Users name files, folders, globs and brace ranges. A list that lacked some files would lose samples
unnoticed, so the result is whole, or else an error is raised. The `glob` and `walk` of Python and
of fsspec pass over a folder that they fail to list, so this lists one folder at a time.
"""

import itertools
import os
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from seqloader.arrays.table_options import TableOptions
from seqloader.base.messages import type_name
from seqloader.shards.arrow_files import ArrowFiles, not_saved
from seqloader.shards.blocks import Format, is_not_data
from seqloader.shards.compression import DECOMPRESSORS
from seqloader.shards.csv_files import Csv
from seqloader.shards.file_systems import Entry, File
from seqloader.shards.json_array import JsonArray, holds_arrays
from seqloader.shards.json_lines import JsonLines
from seqloader.shards.parquet import Parquet
from seqloader.shards.storage import Storage
from seqloader.shards.table_format import TableFormat
from seqloader.shards.tar import Tar
from seqloader.shards.threads import map_in_threads
from seqloader.shards.urls import (
    is_http,
    is_remote,
    join_name,
    server_of,
    shown,
    split_name,
    split_query,
)

Pattern = tuple[str, ...]  # a glob, split at its slashes

# So many files of one folder on object storage are listed, rather than asked for singly.
_WORTH_A_LISTING = 100
_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{},]*(?:,[^{},]*)+)\}")
_JSON = re.compile(r"\.json(\.\w+)?$", re.IGNORECASE)
_WILDCARD = re.compile(r"[*?\[]")

_MAX_FILES = 1_000_000
_MAX_CHARACTERS = 500_000_000  # in all the names that braces give
_MAX_DIGITS = 20
_SEPARATOR = re.compile(r"[/\\]+" if os.sep == "\\" else "/+")
_NOT_DATA_FOLDERS = "_temporary", "_spark_metadata", "__MACOSX", "__pycache__", "lost+found"

_COMPRESSIBLE: dict[str, type[Format]] = {".tar": Tar, ".csv": Csv, ".tsv": Csv}
_COMPRESSIBLE |= dict.fromkeys([".jsonl", ".ndjson", ".json"], JsonLines)
_TABLES: dict[str, type[Format]] = dict.fromkeys([".parquet", ".parq", ".pq"], Parquet)
_TABLES |= dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], ArrowFiles)
_WHOLE: dict[str, type[Format]] = {**_COMPRESSIBLE, **_TABLES, ".tgz": Tar, ".zst": JsonLines}
# After .parquet, such a suffix names the codec of the pages inside the file.
_CODECS = {*DECOMPRESSORS, ".gzip", ".snappy", ".sz", ".brotli", ".br", ".lz4"}
_SUFFIXES_IN_WORDS = (
    "a shard's name ends in .tar, .tgz, .parquet, .arrow, .feather, .csv, .tsv, .json, .jsonl or "
    ".ndjson, and perhaps then in .gz, .zst, .bz2 or .xz"
)


def as_urls(paths: Any) -> list[str]:
    """What was given as `paths`, with the local ones made absolute."""
    is_one = isinstance(paths, str | bytes | os.PathLike | Mapping) or not isinstance(
        paths, Iterable
    )
    urls: list[str] = []
    for path in [paths] if is_one else sorted(paths) if isinstance(paths, set) else paths:
        _check_count(len(urls) + 1)
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                f"paths must be a path, a URL or a list of them, not a {type_name(path)}"
            )
        url = (str(path) if server_of(str(path)) else os.fsdecode(path)).removeprefix("file://")
        if re.match(r"\w+(://.*)?::.*://", url):
            raise ValueError(
                "A chain of URLs with :: cannot be opened. Give the last of them alone."
            )
        urls.append(url if server_of(url) else os.path.abspath(os.path.expanduser(url)))
    if not urls:
        raise ValueError("paths is empty. Give at least one file, folder or pattern.")
    return urls


def list_files(urls: Sequence[str], storage: Storage, cache: Path, is_strict: bool) -> list[File]:
    """The files in the order in which they are named. Those of a folder or a glob are sorted."""
    names = _expanded(urls, storage)
    count, times, lock = len(names), Counter(names), threading.Lock()

    def files_at(url: str) -> list[File]:
        nonlocal count
        found = _file_or_pattern(url, storage)
        files = [found] if isinstance(found, File) else _search(*found, storage, cache, is_strict)
        with lock:
            _check_count(count := count + (len(files) - 1) * times[url])
        return files

    known = _listed_at_once(names, storage)
    unknown = [name for name in times if name not in known]
    found = map_in_threads(files_at, unknown, is_remote(urls))
    known.update(zip(unknown, found, strict=True))
    files = [file for name in names for file in known[name]]
    return map_in_threads(storage.with_version, files, not all(file.version for file in files))


def _expanded(urls: Sequence[str], storage: Storage) -> list[str]:
    """The names that braces give. They are counted before any is made."""
    times = Counter(filter(_BRACES.search, urls))
    count, characters, lock = len(urls), 0, threading.Lock()

    def parts_of(url: str) -> list[_Choices]:
        nonlocal count, characters
        parts = _BRACES.split(url)
        with suppress(OSError):
            storage.retrying_for(5).stat(url)
            return [_Choices([url])]
        choices = [_choices(part) if n % 2 else _Choices([part]) for n, part in enumerate(parts)]
        names = 1
        for each in choices:
            _check_count(names := names * len(each.values))
        with lock:
            _check_count(count := count + (names - 1) * times[url])
            characters += names * times[url] * sum(each.longest() for each in choices)
        if characters > _MAX_CHARACTERS:
            raise ValueError(
                f"The braces in paths give names of over {_MAX_CHARACTERS:,} characters in all. "
                "Name a folder or a glob."
            )
        return choices

    patterns = dict(zip(times, map_in_threads(parts_of, times, is_remote(times)), strict=True))
    names: list[str] = []
    for url in urls:
        texts = [each.texts() for each in patterns[url]] if url in patterns else [[url]]
        names += map("".join, itertools.product(*texts))
    return names


class _Choices(NamedTuple):
    """What one part of a pattern may stand for."""

    values: list[str] | range
    width: int = 0

    def texts(self) -> list[str]:
        return [str(value).zfill(self.width) for value in self.values]

    def longest(self) -> int:
        values = self.values
        ends = (values[0], values[-1]) if isinstance(values, range) else values
        return max(self.width, *(len(str(each)) for each in ends))


def _choices(inside: str) -> _Choices:
    if "," in inside:
        return _Choices(inside.split(","))
    bounds = inside.split("..")
    if (digits := max(map(len, bounds))) > _MAX_DIGITS:
        raise ValueError(
            f"A range in paths has a number of {digits:,} digits, and the most is {_MAX_DIGITS}."
        )
    first, last = map(int, bounds)
    _check_count(abs(last - first))
    step = 1 if last >= first else -1
    is_padded = any(each[0] == "0" and each != "0" for each in bounds)
    return _Choices(range(first, last + step, step), digits if is_padded else 0)


def _listed_at_once(urls: Sequence[str], storage: Storage) -> dict[str, list[File]]:
    folders = Counter(split_name(url)[0] for url in urls if server_of(url) and not is_http(url))
    known: dict[str, list[File]] = {}
    for folder in (folder for folder, count in folders.items() if count > _WORTH_A_LISTING):
        with suppress(PermissionError):  # reading may be allowed where listing is not
            known |= {file.url: [file] for _, _, file in storage.entries(folder) if file}
    return known


def _file_or_pattern(url: str, storage: Storage) -> File | tuple[str, str]:
    """The file of that name, or else a folder and the pattern to search it with."""
    path, query = split_query(url)
    try:
        return storage.stat(url) or (url, "**")
    except OSError:
        # A folder that exists is no pattern either.
        literal = server_of(url) or next(filter(os.path.isdir, map(str, Path(url).parents)), "")
        if (wildcard := _WILDCARD.search(path, len(literal))) is None:
            raise
        folder, _ = split_name(path[: wildcard.start()])
        return folder + query, path[len(folder) :].lstrip("/\\")


class _Match(NamedTuple):
    """A file or a folder that the pattern matches, at least so far."""

    url: str
    entry: Entry
    places: frozenset[int]  # the parts of the pattern that the next name may match
    aside: str = ""  # the name of a folder above it that starts with "_"
    is_wanted: bool = False  # if it is a file


def _search(
    folder: str, pattern: str, storage: Storage, cache: Path, is_strict: bool
) -> list[File]:
    """The shards that a pattern matches, or that lie in a folder which it matches, sorted.

    A file that might hold samples and would not be read is refused. Without `is_strict` it is left
    out, for a caller that checks the result against an earlier one.
    """
    shards = {}
    parts = tuple(_SEPARATOR.split(pattern.rstrip("/")))
    found: dict[File, _Match] = {}
    for match, file in _walk(folder, parts, storage, str(cache)):
        found[file] = match
        _check_count(len(found))
    for file in list(not_saved(found, storage)):
        del found[file]
    doubts = {file: _doubt(match, pattern) for file, match in found.items()}
    # Labels and notes are often kept in such tables, beside the shards themselves.
    forms = {file: format_of(file.name) for file in found if doubts[file] is None}
    if not {Csv, ArrowFiles}.issuperset(forms.values()):
        tables = (file for file, form in forms.items() if form in (Csv, ArrowFiles))
        doubts |= dict.fromkeys(tables, "is of another format than the shards beside it")
    for file, match in found.items():
        if (doubt := doubts[file]) is None:
            shards[file.url] = file
        elif is_strict and file.size:
            own = f"{split_name(file.name)[0].rstrip('/')}/*"  # no wildcard leads into that folder
            raise ValueError(
                f"{file.name} {doubt}. So that no samples are lost, move it away, or name the "
                "files that you want with a list of globs, such as *.tar or "
                f"{own if match.aside else '**/*.jsonl'}."
            )
    if not shards:
        raise FileNotFoundError(
            "There are no tar, Parquet, Arrow, CSV or JSON files at "
            f"{shown(join_name(folder, pattern))}. Check the path."
        )
    return [shards[url] for url in sorted(shards)]


def _check_count(count: int) -> None:
    if count > _MAX_FILES:
        raise ValueError(f"paths names too many files: the most is {_MAX_FILES:,}. Join some.")


def _doubt(match: _Match, pattern: str) -> str | None:
    """Why a file that was found is not read, or None for a shard."""
    name = split_query(match.url)[0]
    if match.aside:
        return f"is in the folder {match.aside}, whose underscore may mean that it is not data"
    if format_of(name) is None:
        return f"has a suffix that cannot be read ({_SUFFIXES_IN_WORDS})"
    if name.endswith(".json") and not pattern.endswith(".json"):
        return "may be metadata, or samples that the glob *.json would read"
    return None


def _walk(root: str, parts: Pattern, storage: Storage, cache: str) -> Iterator[tuple[_Match, File]]:
    """Each file that matches, a level of folders at a time."""
    is_far = is_remote([root])

    def matches_in(folder: _Match) -> list[_Match]:
        entries = storage.entries(folder.url)
        return [m for each in entries if (m := _step(folder, each, parts)) and m.url != cache]

    def file_at(match: _Match) -> File | None:
        file = match.entry.file or storage.stat(match.url)
        if file is None and not is_far:
            holder = Path(match.url).parent.resolve()
            if holder.is_relative_to(os.path.realpath(match.url)):
                raise ValueError(f"{match.url} is a link to a folder above it. Remove the link.")
        return file

    folders = [_Match(root, Entry("", "folder"), _with_skips({0}, parts))]
    while folders:
        listed = map_in_threads(matches_in, folders, is_far)
        matches = [match for some in listed for match in some]
        folders = [match for match in matches if match.entry.kind == "folder"]
        others = [match for match in matches if match.entry.kind != "folder"]
        must_ask = is_far and not all(match.entry.file for match in others)
        for match, file in zip(others, map_in_threads(file_at, others, must_ask), strict=True):
            if file is None:
                folders.append(match)
            elif match.is_wanted:
                yield match, file


def _step(folder: _Match, entry: Entry, parts: Pattern) -> _Match | None:
    """What an entry of a folder makes of the match, or None if it can hold no data."""
    places, aside = folder.places, folder.aside
    above, _, _ = entry.name.rpartition("/")
    if above:  # a web page may link to what is deeper
        parent = _step(folder, Entry(above, "folder"), parts)
        if parent is None:
            return None
        places, aside = parent.places, parent.aside
    name = entry.name.rpartition("/")[2]
    matched = tuple([n for n in places if n < len(parts) and fnmatchcase(name, parts[n])])
    # As in a shell, a part of the pattern reaches a hidden name by starting as it does.
    is_named = name[0] in [parts[n][:1] for n in matched]
    if not is_named and (name[0] == "." or name in _NOT_DATA_FOLDERS):
        return None
    places = _places_after(matched, len(parts) in places, parts)
    is_wanted = len(parts) in places and not _is_left_out(name, parts)
    if entry.kind == "file" and not is_wanted:
        return None
    url = entry.file.url if entry.file else join_name(folder.url, entry.name)
    if name[0] == "_" and not is_named and not aside and entry.kind != "file":
        aside = "" if entry.kind == "link" and format_of(name) else name
    return _Match(url, entry, places, aside, is_wanted) if places else None


@lru_cache
def _places_after(matched: tuple[int, ...], has_ended: bool, parts: Pattern) -> frozenset[int]:
    """Where the pattern goes on once a name has matched those parts. All below its end matches."""
    after = {n + (parts[n] != "**") for n in matched}
    return _with_skips(after | {len(parts)} if has_ended else after, parts)


def _with_skips(places: set[int], parts: Pattern) -> frozenset[int]:
    """Those places, and the ones that follow if `**` matches nothing."""
    for number, part in enumerate(parts):
        if part == "**" and number in places:
            places.add(number + 1)
    return frozenset(places)


def _is_left_out(name: str, parts: Pattern) -> bool:
    is_asked_for = name.endswith(".json") and parts[-1].endswith(".json")
    return is_not_data(name) and not is_asked_for


def format_of(name: str) -> type[Format] | None:
    """The format that a file's suffixes name, if any."""
    stem, dot, last = name.lower().rpartition(".")  # several times quicker than `splitext`
    before, suffix = stem[stem.rfind(".") :], dot + last
    if before in _TABLES and suffix in _CODECS:
        return _TABLES[before]
    return (_COMPRESSIBLE.get(before) if suffix in DECOMPRESSORS else None) or _WHOLE.get(suffix)


def common_format(files: Sequence[File], options: TableOptions, storage: Storage) -> Format:
    examples = {format_of(name): name for name in (file.name for file in reversed(files))}
    if None in examples:
        raise ValueError(
            f"The name of {examples[None]} does not say what it is: {_SUFFIXES_IN_WORDS}."
        )
    if len(examples) > 1:
        raise ValueError(
            f"These shards are of several formats: {' and '.join(sorted(examples.values()))}. Open "
            "one kind at a time, with a pattern such as *.tar."
        )
    form = next(filter(None, examples))
    may_be_arrays = form is JsonLines and all(_JSON.search(file.name) for file in files)
    if may_be_arrays and holds_arrays(files, storage):
        form = JsonArray
    if options.text and form is not Csv:
        raise ValueError(
            f"{next(iter(options.text))}= is for CSV and TSV, and {files[0].name} is {form.name}. "
            "Leave it out."
        )
    if issubclass(form, TableFormat):
        return form(options)
    if given := [name for name, each in options._asdict().items() if each]:
        raise ValueError(
            f"{given[0]}= is for the columns of a table, and {files[0].name} is {form.name}, whose "
            "samples come as they are. Convert them with Pipeline.map()."
        )
    return form()
