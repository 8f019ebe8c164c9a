"""Where each sample of a cache came from, which the cache keeps so as to tell without its inputs.

Each chunk has a row in one array and a note in another. The note lists the places of the chunk's
inputs as JSON. Lines or rows that follow each other are stored as a run, so it is a few bytes.
"""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property, singledispatch
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqloader.reading.composites import Joined, Routed, structure_of, unwrapped, walk
from seqloader.samplers.blocks import BlockSource

# The names of the two arrays in a build. Those of the samples' fields are numbered from 1.
CHUNKS, NOTES = "0-chunks.values", "0-notes.values"

Place = tuple[str, str, int | str]  # as ("a.jsonl", "line", 7), or with no file ("", "input", 6)
_NOWHERE: Place = "", "", 0


@singledispatch
def places_in(dataset: Any, positions: Sequence[int]) -> list[Place]:
    """The places of some items of a dataset. Shards register for themselves."""
    structure = structure_of(dataset := unwrapped(dataset))
    if not isinstance(structure, Routed):
        return [_NOWHERE] * len(positions)
    everything, sources = range(len(dataset)), structure.sources
    shares = structure.route(keys := [everything[position] for position in positions])
    if not isinstance(structure, Joined):
        return places_in(unwrapped(sources[shares[0].source]), shares[0].positions)
    found = [iter(places_in(unwrapped(sources[n]), its)) for n, its, _ in shares]
    return list(structure.combine(keys, shares, list(found)))


def has_shards(dataset: Any) -> bool:
    return any(isinstance(part, BlockSource) for part in walk(dataset))


def note_on(positions: Sequence[int], dataset: Any) -> bytes:
    """The stored form of some inputs' places. Those that are in no shard go by their positions."""
    found = [_NOWHERE] * len(positions)
    if dataset is not None and positions:
        found = places_in(dataset, positions)
    places = [p if p[0] else ("", "input", n) for n, p in zip(positions, found, strict=True)]
    runs = []
    for where, alike in groupby(places, itemgetter(0, 1)):
        first = (labels := [place[2] for place in alike])[0]
        is_run = isinstance(first, int) and labels == list(range(first, first + len(labels)))
        runs.append([*where, {"first": first, "count": len(labels)} if is_run else labels])
    return json.dumps(runs, separators=(",", ":")).encode()


class Span(NamedTuple):
    """What one chunk of a cache holds."""

    samples: range
    inputs: range
    note: bytes


class Origins:
    """A cache's two arrays. A row of `chunks` has where its samples, inputs and note end."""

    def __init__(self, chunks: NDArray[np.int64], notes: NDArray[np.uint8]) -> None:
        self._chunks, self._notes = np.asarray(chunks), notes

    def spans(self) -> Iterator[Span]:
        return map(self._span, range(len(self._chunks)))

    def place_of(self, index: int) -> str:
        span = self._span(int(self._ends.searchsorted(index, "right")))
        runs = [(file, unit, _labels(each)) for file, unit, each in json.loads(span.note)]
        if sum(len(labels) for *_, labels in runs) == len(span.samples) and not self._has_split:
            row = index - span.samples.start
            for file, unit, labels in runs:
                if row < len(labels):
                    return _in_words(file, unit, labels[row : row + 1])
                row -= len(labels)
        by_file: dict[tuple[str, str], list[Any]] = {}
        for file, unit, labels in runs:
            by_file.setdefault((file, unit), []).extend(labels)
        return "; ".join(_in_words(*where, labels) for where, labels in by_file.items())

    @cached_property
    def _ends(self) -> NDArray[np.int64]:
        return np.ascontiguousarray(self._chunks[:, 0])

    @cached_property
    def _has_split(self) -> bool:
        """Whether some input gave several samples, so that equal counts may be mere chance."""
        samples, inputs, _ = np.diff(self._chunks, axis=0, prepend=0).T
        return bool((samples > inputs).any())

    def _span(self, number: int) -> Span:
        starts = self._chunks[number - 1].tolist() if number else [0, 0, 0]
        samples, inputs, note = map(range, starts, self._chunks[number].tolist())
        return Span(samples, inputs, self._notes[note.start : note.stop].tobytes())


def _labels(stored: Any) -> Sequence[Any]:
    is_run = isinstance(stored, dict)
    return range(stored["first"], stored["first"] + stored["count"]) if is_run else list(stored)


def _in_words(file: str, unit: str, labels: Sequence[Any]) -> str:
    first, last = (min(labels), max(labels)) if unit != "__key__" else (labels[0], labels[-1])
    plural = unit if unit == "__key__" else f"{unit}s"
    which = f"{unit} {first!r}" if first == last else f"{plural} {first!r} to {last!r}"
    return f"{file}, {which}" if file else which
