"""Finding the file that a sample comes from, for a message, without reading the sample."""

import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from operator import length_hint
from typing import Any

import numpy as np

from seqloader.reading.composites import (
    Forwarded,
    Gathered,
    Joined,
    Mapped,
    Zipped,
    structure_of,
    unwrapped,
)
from seqloader.samplers.blocks import BlockSource

# What torchvision's datasets, and people's own, call a list with an entry for each sample.
_LIST_NAME = re.compile("path|file|name|sample|im(g|age)|item|data")
_FILE_NAME = re.compile(r".*\w\.[A-Za-z]\w{0,7}")
# Indexing any other sequence might read the sample.
_LISTS = (list, tuple, np.ndarray)


def file_of(dataset: Any, index: Any) -> str | None:
    """The name of a sample's file, if the dataset or one inside it has a list of them."""
    with suppress(Exception):  # the index may be what was wrong
        return ", ".join(_files_of(dataset, index)) or None
    return None


def _files_of(dataset: Any, index: Any) -> Iterator[str]:
    dataset = unwrapped(dataset)
    index, structure = range(len(dataset))[index], structure_of(dataset)
    if isinstance(structure, Gathered):
        yield from _files_of(structure.sources[0], structure.indexes[index])
    elif isinstance(structure, Joined):
        part = bisect_right(structure.ends, index)
        yield from _files_of(structure.sources[part], index - structure.ends[part])
    elif isinstance(structure, Forwarded | Mapped | Zipped):
        for source in structure.sources:
            yield from _files_of(source, index)
    elif isinstance(dataset, BlockSource):
        yield dataset.file_of(index)
    elif structure is None:
        yield from _listed_files(dataset, index)


def _listed_files(dataset: Any, index: int) -> list[str]:
    """The files in the first of the dataset's lists that has any for that index."""
    attributes = getattr(dataset, "__dict__", {})
    lists = [each for name, each in attributes.items() if _LIST_NAME.search(name)]
    for entries in [dataset] if type(dataset) in _LISTS else lists:
        if type(entries) in _LISTS and length_hint(entries) == len(dataset):
            entry = entries[index]
            fields = entry.values() if isinstance(entry, dict) else entry
            fields = fields if isinstance(entry, dict | tuple | list) else [entry]
            if files := [os.fsdecode(field) for field in fields if _is_file(field)]:
                return files
    return []


def _is_file(value: Any) -> bool:
    return isinstance(value, os.PathLike) or bool(
        isinstance(value, str) and _FILE_NAME.fullmatch(value)
    )
