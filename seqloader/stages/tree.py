"""A chain as a tree of sequences, be they our stages, seqtools' views or torch's datasets."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset

from seqloader.reports import Report
from seqloader.sources import seqtools_views


class Node:
    """One of our stages. Unless it says otherwise, it reads from one `sequence`."""

    label: str
    sequence: Any

    @property
    def sources(self) -> Sequence[Any]:
        return [self.sequence]

    def with_sources(self, sources: Sequence[Any]) -> Self:
        """A copy that reads from other sequences, of the same lengths."""
        clone = copy.copy(self)
        [clone.sequence] = sources
        return clone

    def for_epoch(self, epoch: int) -> Self:
        """This node with that epoch's order or randomness. Its sources already have theirs."""
        return self


def sources_of(sequence: Any) -> Sequence[Any]:
    if isinstance(sequence, Node):
        return sequence.sources
    name = _source_attribute(sequence)
    held = getattr(sequence, name) if name else []
    if name in ("dataset", "sequence"):
        return [held]
    return list(held.values() if isinstance(held, dict) else held)


def with_sources(sequence: Any, sources: Sequence[Any]) -> Any:
    """`sequence` reading from `sources`: itself if it already does, or else a copy."""
    if all(new is old for new, old in zip(sources, sources_of(sequence), strict=True)):
        return sequence
    if isinstance(sequence, Node):
        return sequence.with_sources(sources)
    name = _source_attribute(sequence)
    assert name is not None
    held = getattr(sequence, name)
    clone = (
        seqtools_views.copy_view(sequence)
        if seqtools_views.is_view(sequence)
        else copy.copy(sequence)
    )
    if name in ("dataset", "sequence"):
        setattr(clone, name, sources[0])
    elif isinstance(held, dict):
        setattr(clone, name, dict(zip(held, sources, strict=True)))
    else:
        setattr(clone, name, list(sources))
    return clone


def at_epoch(sequence: Any, epoch: int) -> Any:
    """The chain with every seeded stage set to `epoch`. Whatever has none is shared, not copied."""
    if not any(isinstance(part, Node) for part in walk(sequence)):
        return sequence
    rebuilt = with_sources(sequence, [at_epoch(source, epoch) for source in sources_of(sequence)])
    return rebuilt.for_epoch(epoch) if isinstance(rebuilt, Node) else rebuilt


def walk(sequence: Any) -> Iterator[Any]:
    """Each sequence before its sources. It does not recurse, as torch's datasets can nest deep."""
    unvisited = [sequence]
    while unvisited:
        yield (part := unvisited.pop())
        unvisited += reversed(sources_of(part))


def in_reading_order(sequence: Any, depth: int = 0) -> Iterator[tuple[int, Any]]:
    """Each sequence after its sources, with its depth: one more inside the branches of a join."""
    sources = sources_of(sequence)
    for source in sources:
        yield from in_reading_order(source, depth + (len(sources) > 1))
    if label_of(sequence):
        yield depth, sequence


def label_of(sequence: Any) -> str:
    """What to call a sequence, without reading from it. Empty for a mere wrapper."""
    if isinstance(sequence, Node):
        return sequence.label
    if seqtools_views.is_view(sequence):
        return seqtools_views.label_of_view(sequence)
    name = type(sequence).__name__
    if isinstance(sequence, np.ndarray | torch.Tensor):
        return f"{name} {tuple(sequence.shape)} {str(sequence.dtype).removeprefix('torch.')}"
    return name


def outline(sequence: Any) -> Report:
    rows = [
        ("  " * depth + label_of(part), _length(part)) for depth, part in in_reading_order(sequence)
    ]
    return Report(f"Pipeline of {_length(sequence)} items", ["stage", ">length"], rows)


def _length(sequence: Any) -> str:
    try:
        return f"{len(sequence):,}"
    except TypeError:
        return "?"


def _source_attribute(sequence: Any) -> str | None:
    if isinstance(sequence, Subset | ConcatDataset | StackDataset):
        name = "dataset" if isinstance(sequence, Subset) else "datasets"
        return name if name in vars(sequence) else None
    return seqtools_views.source_attribute(sequence)
