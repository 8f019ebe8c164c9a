"""From what a user names to a list of files: folders, globs, brace ranges and lists."""

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from seqloader.base.messages import type_name
from seqloader.shards.searching import check_count, search
from seqloader.shards.storage import Storage
from seqloader.shards.threads import map_in_threads
from seqloader.shards.urls import is_http, server_of, split_name, split_query
from seqloader.shards.versions import File

_WORTH_A_LISTING = (
    100  # files of one folder on object storage, which are otherwise asked for singly
)
_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{},]*(?:,[^{},]*)+)\}")
_WILDCARD = re.compile(r"[*?\[]")


def as_urls(paths: Any) -> list[str]:
    """What was given as `paths`, with the local ones made absolute."""
    is_one = isinstance(paths, str | bytes | os.PathLike | Mapping) or not isinstance(
        paths, Iterable
    )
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


def list_files(urls: Sequence[str], storage: Storage, cache: Path, is_strict: bool) -> list[File]:
    """The files in the order in which they are named. Those of a folder or a glob are sorted."""

    def files_at(url: str) -> list[File]:
        found = _file_or_pattern(url, storage)
        return [found] if isinstance(found, File) else search(*found, storage, cache, is_strict)

    expanded = map_in_threads(lambda url: _expanded(url, storage), urls, is_remote(urls))
    names = list(itertools.chain.from_iterable(expanded))
    known = _listed_at_once(names, storage)
    unknown = [name for name in dict.fromkeys(names) if name not in known]
    found = map_in_threads(files_at, unknown, is_remote(urls))
    known.update(zip(unknown, found, strict=True))
    files = [file for name in names for file in known[name]]
    check_count(len(files))
    return map_in_threads(storage.with_version, files, not all(file.version for file in files))


def is_remote(urls: Iterable[str]) -> bool:
    return any(map(server_of, urls))


def _expanded(url: str, storage: Storage) -> list[str]:
    parts = _BRACES.split(url)
    if len(parts) == 1:
        return [url]
    with suppress(OSError):
        storage.retrying_for(5).stat(url)
        return [url]
    choices = [_choices(part) if number % 2 else [part] for number, part in enumerate(parts)]
    check_count(math.prod(map(len, choices)))
    return list(map("".join, itertools.product(*choices)))


def _choices(inside: str) -> list[str]:
    if "," in inside:
        return inside.split(",")
    bounds = inside.split("..")
    first, last = map(int, bounds)
    check_count(abs(last - first))
    width = max(map(len, bounds)) if any(each[0] == "0" and each != "0" for each in bounds) else 0
    step = 1 if last >= first else -1
    return [str(number).zfill(width) for number in range(first, last + step, step)]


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
