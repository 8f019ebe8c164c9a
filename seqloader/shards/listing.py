"""From what a user names to a list of files: folders, globs, brace ranges and lists."""

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from seqloader.reports import type_name, warn
from seqloader.shards.file_systems import File
from seqloader.shards.formats import KNOWN_SUFFIXES, format_of
from seqloader.shards.json_lines import JsonLines
from seqloader.shards.storage import Storage
from seqloader.shards.threads import map_in_threads
from seqloader.shards.urls import is_http, server_of, shown, split_query

MAX_FILES = 1_000_000
_WORTH_A_LISTING = (
    100  # files of one folder on object storage, which are otherwise asked for singly
)
_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{},]*(?:,[^{},]*)+)\}")
_METADATA = re.compile("info|meta|index|stat|config|manifest|schema", re.IGNORECASE)
_WILDCARD = re.compile(r"[*?\[]")
_SEPARATOR = re.compile(r"[/\\]" if os.sep == "\\" else "/")


def as_urls(paths: Any) -> list[str]:
    """What was given as `paths`, with the local ones made absolute."""
    is_one = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    urls = []
    for path in [paths] if is_one else sorted(paths) if isinstance(paths, set) else paths:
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


def list_files(urls: Sequence[str], storage: Storage) -> list[File]:
    """The files in the order in which they are named. Those of a folder or a glob are sorted."""
    expanded = map_in_threads(lambda url: _expanded(url, storage), urls, is_remote(urls))
    names = list(itertools.chain.from_iterable(expanded))
    known = _listed_at_once(names, storage)
    unknown = [name for name in dict.fromkeys(names) if name not in known]
    found = map_in_threads(lambda url: _files_at(url, storage), unknown, is_remote(urls))
    known.update(zip(unknown, found, strict=True))
    files = [file for name in names for file in known[name]]
    _check_count(len(files))
    return files


def is_remote(urls: Iterable[str]) -> bool:
    return any(map(server_of, urls))


def split_name(url: str) -> tuple[str, str]:
    """The URL of a file's folder, which keeps the query, and its name in that."""
    path, query = split_query(url)
    folder, name = path.rsplit("/", 1) if server_of(url) and "/" in path else os.path.split(path)
    return folder + query, name


def join_name(folder: str, name: str) -> str:
    path, query = split_query(folder)
    return f"{path}/{name}{query}" if server_of(folder) else os.path.join(path, name)


def _expanded(url: str, storage: Storage) -> list[str]:
    parts = _BRACES.split(url)
    if len(parts) == 1:
        return [url]
    with suppress(OSError):
        storage.retrying_for(5).stat(url)
        return [url]
    choices = [_choices(part) if number % 2 else [part] for number, part in enumerate(parts)]
    _check_count(math.prod(map(len, choices)))
    return list(map("".join, itertools.product(*choices)))


def _choices(inside: str) -> list[str]:
    if "," in inside:
        return inside.split(",")
    bounds = inside.split("..")
    first, last = map(int, bounds)
    _check_count(abs(last - first))
    width = max(map(len, bounds)) if any(each[0] == "0" and each != "0" for each in bounds) else 0
    step = 1 if last >= first else -1
    return [str(number).zfill(width) for number in range(first, last + step, step)]


def _check_count(count: int) -> None:
    if count > MAX_FILES:
        raise ValueError(f"paths names {count:,} files, and the most is {MAX_FILES:,}. Join some.")


def _listed_at_once(urls: Sequence[str], storage: Storage) -> dict[str, list[File]]:
    folders = Counter(split_name(url)[0] for url in urls if server_of(url) and not is_http(url))
    known: dict[str, list[File]] = {}
    for folder in (folder for folder, count in folders.items() if count > _WORTH_A_LISTING):
        with suppress(PermissionError):  # reading may be allowed where listing is not
            known |= {url: [file] for url, file in storage.find(folder, "*") if file}
    return known


def _files_at(url: str, storage: Storage) -> list[File]:
    path, query = split_query(url)
    try:
        if (file := storage.stat(url)) is not None:
            return [file]
        folder, pattern = path, "**"
    except OSError:
        # A folder that exists is no pattern either.
        literal = server_of(url) or next(filter(os.path.isdir, map(str, Path(url).parents)), "")
        if (wildcard := _WILDCARD.search(path, len(literal))) is None:
            raise
        folder, _ = split_name(path[: wildcard.start()])
        pattern = path[len(folder) :].lstrip("/\\")
    found = dict(storage.find(folder + query, pattern))
    if not _SEPARATOR.split(pattern)[-1].endswith(("**", *KNOWN_SUFFIXES)):
        found.update(storage.find(folder + query, f"{pattern.rstrip('/')}/**"))
    names = {each: split_query(each)[0][len(folder) :] for each in sorted(found)}
    urls = [each for each, name in names.items() if _may_be_a_shard(name)]
    if not pattern.endswith(".json"):
        urls = _without_metadata({each: names[each] for each in urls})
    if not urls:
        other = f" There are others, such as {shown(min(found))}." if found else ""
        raise FileNotFoundError(
            f"There are no tar, Parquet or JSON Lines files at {shown(url)}.{other} "
            "Check the path. JSON Lines in files called .json need a pattern such as *.json."
        )
    unknown = [each for each in urls if found[each] is None]
    found.update(zip(unknown, map_in_threads(storage.stat, unknown, is_remote([url])), strict=True))
    return list(filter(None, map(found.get, urls)))


def _without_metadata(names: dict[str, str]) -> list[str]:
    """The URLs but for those of bare `.json` files, with a warning if one may hold samples."""
    kept = [url for url, name in names.items() if not name.endswith(".json")]
    if kept and isinstance(format_of(names[kept[0]]), JsonLines):
        for url, name in names.items():
            if name.endswith(".json") and not _METADATA.search(_SEPARATOR.split(name)[-1]):
                warn(
                    f"{shown(url)} is left out, since files that end in .json are taken for "
                    "metadata. Name the files that you want with patterns such as *.jsonl and "
                    "*.json."
                )
                break
    return kept


def _may_be_a_shard(path: str) -> bool:
    """Whether a file that was found has a format, and is not one that tools hide beside data."""
    *folders, name = _SEPARATOR.split(path)
    is_hidden = name.startswith(".") or any(each.startswith((".", "_")) for each in folders)
    return not is_hidden and format_of(name) is not None
