"""Replacing the samples of a batch that fail to read, for `max_errors`."""

import logging
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle, islice
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np

from seqloader.base.messages import add_note
from seqloader.base.stored import stored_as
from seqloader.reading.composites import (
    Forwarded,
    Gathered,
    Joined,
    Mapped,
    Zipped,
    structure_of,
    unwrapped,
)
from seqloader.reading.take import NO_SAMPLE, Cursor
from seqloader.samplers.blocks import BlockSource
from seqloader.workers.failures import Failure

_logger = logging.getLogger("seqloader")
_MAX_SUMMARY = 300  # characters


class Replacement(NamedTuple):
    """A sample that failed to read, and the one that took its place."""

    key: Any
    substitute: Any
    failure: Failure
    cause: str  # the error, in one line
    file: str | None = None


class WithReplacements(NamedTuple):
    """A batch in which some samples have been replaced."""

    batch: Any
    replacements: list[Replacement]


@stored_as("BadSample")
class BadSample(NamedTuple):
    """A sample that failed to read, and was replaced."""

    index: Any
    error: Exception


class Replacer(NamedTuple):
    """Reads a failed batch again, key by key, with other samples for the bad ones."""

    read: Callable[[list[Any]], Any]
    cursor: Cursor
    max_errors: int

    def replace(
        self, keys: list[Any], error: Exception, spares: Iterator[Any], bulk: bool
    ) -> tuple[list[Any], Any, list[Replacement]]:
        """New keys, their samples and what changed, for a read that raised `error` at the cursor.

        Substitutes come from the same batch if any of it is good: the sampler chose those, so they
        are never another rank's or another split's. Otherwise they come from `spares`.
        """
        reads: dict[int, Any] = {}
        errors = {self.cursor[0]: error} if 0 <= self.cursor[0] < len(keys) else {}
        for place, key in enumerate(keys):
            self.cursor[0] = place
            try:
                if place not in errors:
                    reads[place] = self.read([key])
            except Exception as its_error:
                errors[place] = its_error
        self.cursor[0] = NO_SAMPLE
        good = [keys[place] for place in reads]
        candidates = cycle(good or spares)
        replacements = []
        for place in sorted(errors):
            substitute, reads[place] = self._first_readable(candidates, error)
            failure = Failure.capture(errors[place], "in the dataset")
            replacements.append(
                Replacement(keys[place], substitute, failure, _summary(errors[place]))
            )
            keys[place] = substitute
        samples = self.read(keys) if bulk else [reads[place][0] for place in range(len(keys))]
        return keys, samples, replacements

    def _first_readable(self, candidates: Iterator[Any], error: Exception) -> tuple[Any, Any]:
        # If this many fail as well, the epoch is over its limit anyway.
        for key in islice(candidates, self.max_errors + 1):
            with suppress(Exception):
                return key, self.read([key])
        add_note(error, f"No sample could stand in for it within max_errors={self.max_errors}.")
        raise error


def _summary(error: Exception) -> str:
    text = type(error).__name__
    with suppress(Exception):  # its `__str__` may be at fault too
        text = f"{text}: {error}".removesuffix(": ")
    text = " ".join(text.split())
    return text if len(text) <= _MAX_SUMMARY else f"{text[:_MAX_SUMMARY]}..."


class ErrorBudget:
    """Counts an epoch's bad samples against `max_errors`.

    It counts them as their batches are delivered, so that every run counts alike.
    """

    def __init__(self, max_errors: int) -> None:
        self.max_errors = max_errors
        self.errors: list[BadSample] = []

    def record(self, item: Any) -> Any:
        """The batch, once its bad samples are listed. The first beyond the limit is raised."""
        if not isinstance(item, WithReplacements):
            return item
        for index, substitute, failure, cause, file in item.replacements:
            named = f" ({file})" if file else ""
            if len(self.errors) >= self.max_errors:
                excess = (
                    f"This is one bad sample{named} more than max_errors={self.max_errors} allows."
                )
                failure._replace(message=f"{failure.message}\n{excess}").reraise()
            self.errors.append(BadSample(index, failure.rebuild()))
            _logger.warning(
                "Sample %s stands in for the bad one at index %s%s. %s",
                substitute,
                index,
                named,
                cause,
            )
        return item.batch


@stored_as("without_replacements")
def without_replacements(item: Any) -> Any:
    """The batch alone, for a look at an epoch whose bad samples have been counted already."""
    return item.batch if isinstance(item, WithReplacements) else item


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
