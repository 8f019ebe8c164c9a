"""The columns that Hive, Spark and pyarrow keep in the names of folders, such as `year=2024/`."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

from seqloader.shards.file_systems import File
from seqloader.shards.urls import is_http

Partition = dict[str, int | str | None]

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?\d{1,18}")


def partitions_of(files: Sequence[File], as_text: Iterable[str] = ()) -> dict[File, Partition]:
    """The values of the `name=value` folders right above each file that has any.

    A column is of integers if all its values are different ones, unless it is wanted `as_text`.
    """
    found = {
        file: texts
        for file in files
        if "=" in file.url or "%3" in file.url
        if (texts := _texts(file))
    }
    pairs = {pair for texts in found.values() for pair in texts.items()}
    are_text = {name for name, text in pairs if text is not None and not _INTEGER.fullmatch(text)}
    numbers = Counter((n, int(text)) for n, text in pairs if text is not None and n not in are_text)
    are_text |= {*as_text, *(name for (name, _), count in numbers.items() if count > 1)}
    return {
        file: {n: text if text is None or n in are_text else int(text) for n, text in texts.items()}
        for file, texts in found.items()
    }


def _texts(file: File) -> dict[str, str | None]:
    pairs = []
    for folder in reversed(re.split(r"[/\\]", file.name)[:-1]):
        name, mark, text = (unquote(folder) if is_http(file.url) else folder).partition("=")
        if not (name and mark):
            break
        pairs.append((unquote(name), None if text == _NULL else unquote(text)))
    return dict(reversed(pairs))
