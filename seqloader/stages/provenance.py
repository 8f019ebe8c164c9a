"""Where an item of a dataset is from: its source in a mix, its documents and their files.

It follows the dataset's structure down to the innermost ones, and reads no sample. One of those
names a sample's file by its `place_of(index)`, or else by a list of files that it has.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import takewhile
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np

from seqloader.reading.composites import Regrouped, Routed, structure_of, unwrapped
from seqloader.samplers.blocks import Runs
from seqloader.stages.base import Gather
from seqloader.stages.mixing import ContinuousMix, Mix

# What torchvision's datasets, and people's own, call a list with an entry for each sample.
_LIST_NAME = re.compile("path|file|name|sample|im(g|age)|item|data")
_FILE_NAME = re.compile(r".*\w\.[A-Za-z]\w{0,7}")
# Indexing any other sequence might read the sample.
_LISTS = (list, tuple, np.ndarray)


class Part(NamedTuple):
    """What an item has of one sample of an innermost dataset."""

    rows: tuple[int, ...] = ()  # its place in each batch on the way there
    sources: tuple[Hashable, ...] = ()  # its source in each mix, by name or else by number
    span: range | None = None  # of its tokens, if they have been cut
    document: int | None = None  # its index, or None for a span of one long series
    file: str | None = None


def file_of(dataset: Any, index: Any) -> str | None:
    """The file of a single sample, if the dataset or one inside it can name that."""
    with suppress(Exception):  # the index may be what was wrong
        parts = takewhile(lambda part: not (part.rows or part.span), parts_of(dataset, index))
        return ", ".join(part.file for part in parts if part.file) or None
    return None


def parts_of(dataset: Any, index: Any, part: Part = Part()) -> Iterator[Part]:  # noqa: B008
    """What the item at an index is made of, in its order. `part` has what is known from above."""
    dataset = unwrapped(dataset)
    index, structure = range(len(dataset))[index], structure_of(dataset)
    if isinstance(structure, Routed):
        found: list[list[Part]] = []
        for number, [position], _ in structure.route([index]):
            if isinstance(dataset, Mix | ContinuousMix):
                owner = bisect_right(dataset.sequence.offsets, position) - 1
                name = dataset.names[owner] if dataset.names else owner
                part = part._replace(sources=(*part.sources, name))
            source = structure.sources[number]
            if found and isinstance(source, Gather) and len(source.sequence) == 1:
                continue  # a constant beside each item, such as the number of a mix's source
            # The columns of a zip would each say the same.
            if (its := list(parts_of(source, position, part))) not in found:
                found.append(its)
                yield from its
    elif isinstance(structure, Regrouped) and structure.pieces is not None:
        for document, span, offset in structure.pieces(index):
            if part.span is not None:  # a later stage has cut this item again
                span = span[max(0, part.span.start - offset) : max(0, part.span.stop - offset)]
            if span and document is None:
                yield part._replace(span=span)
            elif span:
                yield from parts_of(structure.sources[0], document, part._replace(span=span))
    elif isinstance(dataset, Runs):
        [first], [count] = dataset.runs(np.array([index]))
        for row in range(count):
            in_row = part._replace(rows=(*part.rows, row))
            yield from parts_of(dataset.sequence, first + row, in_row)
    else:
        yield part._replace(document=index, file=None if structure else _place_of(dataset, index))


def _place_of(dataset: Any, index: int) -> str | None:
    # By its type: a dataset that forwards its attributes may have indices of its own.
    if callable(getattr(type(dataset), "place_of", None)):
        place: str | None = dataset.place_of(index)
        return place
    return ", ".join(_listed_files(dataset, index)) or None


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
