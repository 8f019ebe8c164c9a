"""A chain as a tree of sequences, be they our stages, seqtools' views or torch's datasets."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset

from seqloader.reports import Report
from seqloader.sources import seqtools_views
from seqloader.sources.composites import Wrapper, unwrapped


class Node:
    """One of our stages. Unless it says otherwise, it reads from one `sequence`."""

    label: str
    sequence: Any
    reshuffles = False  # whether its order changes with the epoch

    @property
    def sources(self) -> Sequence[Any]:
        return [self.sequence]

    def with_sources(self, sources: Sequence[Any]) -> Self:
        """A copy that reads from other sequences, of the same lengths."""
        clone = copy.copy(self)
        [clone.sequence] = sources
        return clone

    def parameters(self) -> Sequence[Any]:
        """What decides its items, other than its sources. Caches hash it, so it must not change."""
        return ()

    def for_epoch(self, epoch: int) -> Self:
        """This node with that epoch's order or randomness. Its sources already have theirs."""
        return self

    def added_at(self, epoch: int) -> Self:
        """The same for a node that has just been made, whose sources may be at any epoch."""
        return self.for_epoch(epoch)


def sources_of(sequence: Any) -> Sequence[Any]:
    if isinstance(sequence, Node):
        return sequence.sources
    if isinstance(sequence, Wrapper):
        return [unwrapped(sequence)]
    if seqtools_views.is_view(sequence):
        return seqtools_views.sources_of_view(sequence)
    # A subclass may have skipped torch's `__init__`.
    if isinstance(sequence, Subset) and "dataset" in vars(sequence):
        return [sequence.dataset]
    if isinstance(sequence, ConcatDataset | StackDataset):
        held = vars(sequence).get("datasets", ())
        return list(held.values() if isinstance(held, dict) else held)
    return []


def with_sources(sequence: Any, sources: Sequence[Any]) -> Any:
    """`sequence` reading from `sources`: itself if it already does, or else a copy."""
    if all(new is old for new, old in zip(sources, sources_of(sequence), strict=True)):
        return sequence
    if isinstance(sequence, Node):
        return sequence.with_sources(sources)
    if seqtools_views.is_view(sequence):
        return seqtools_views.view_with_sources(sequence, sources)
    clone = copy.copy(sequence)
    if isinstance(sequence, Wrapper):
        [clone._wrapped] = sources
    elif isinstance(sequence, Subset):
        [clone.dataset] = sources
    elif isinstance(sequence.datasets, dict):
        clone.datasets = dict(zip(sequence.datasets, sources, strict=True))
    else:
        clone.datasets = list(sources)
    return clone


def at_epoch(sequence: Any, epoch: int, reshuffle: bool = True) -> Any:
    """The chain with every seeded stage set to `epoch`. Whatever has none is shared, not copied."""
    if not any(isinstance(part, Node) for part in walk(sequence)):
        return sequence
    # Reshuffling under the parts of a `random_split` would move samples from one to another.
    below = reshuffle and not isinstance(sequence, Subset)
    rebuilt = with_sources(
        sequence, [at_epoch(each, epoch, below) for each in sources_of(sequence)]
    )
    if isinstance(rebuilt, Node) and (reshuffle or not rebuilt.reshuffles):
        return rebuilt.for_epoch(epoch)
    return rebuilt


def added_at(sequence: Any, epoch: int, inputs: Iterable[Any]) -> Any:
    """The chain with `epoch` given only to the stages that have been added to `inputs`."""
    settled = {id(part) for each in inputs for part in walk(each)}

    def visit(part: Any) -> Any:
        if id(part) in settled or isinstance(part, Wrapper):
            return part
        rebuilt = with_sources(part, [visit(source) for source in sources_of(part)])
        return rebuilt.added_at(epoch) if isinstance(rebuilt, Node) else rebuilt

    return visit(sequence)


def walk(sequence: Any, stop_at: type | tuple[()] = ()) -> Iterator[Any]:
    """Each sequence before its sources. It does not recurse, as torch's datasets can nest deep."""
    unvisited = [sequence]
    while unvisited:
        yield (part := unvisited.pop())
        if not isinstance(part, stop_at):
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
    if isinstance(sequence, Wrapper):
        return ""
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
