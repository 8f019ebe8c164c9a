"""Everything we know of seqtools' view classes. Tests pin it, so an upgrade fails loudly."""

from collections.abc import Callable, Sized
from typing import Any

from seqtools import EvaluationError
from seqtools.indexing import Gathering
from seqtools.mapping import Mapping
from seqtools.shape import BatchView, Collation, Concatenation

from seqloader.sources.composites import Composite, Gathered, Joined, Mapped, Zipped, reads_like


def dissect_view(source: Any) -> Composite | None:
    """The parts of a seqtools view, or None for anything else."""
    if isinstance(source, GatherView) or reads_like(source, Gathering):
        parts: Composite = Gathered(source.sequence, source.indexes)
    elif reads_like(source, Mapping):
        parts = Mapped(source.f, source.sequences)
    elif reads_like(source, Collation):
        parts = Zipped(source.sequences)
    elif reads_like(source, Concatenation):
        parts = Joined(source.sequences, source.offsets[1:])
    else:
        return None
    try:
        len(source)
    except TypeError:  # a view of something endless
        return None
    return parts


def original_error(error: Exception) -> Exception:
    """The user's own exception, which `smap` wraps in one of its own."""
    while isinstance(error, EvaluationError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    return error


class GatherView(Gathering):
    """seqtools' `gather`, except that it never copies the indexes."""

    def __init__(self, sequence: Any, indexes: Any) -> None:
        self.sequence = sequence
        self.indexes = indexes


class MapView(Mapping):
    """seqtools' `smap` of one sequence, without the 7 ms that it takes to record the stack."""

    def __init__(self, function: Callable[[Any], Any], sequence: Any) -> None:
        self.f = self.function = function
        self.sequences = (sequence,)
        self.sequence = sequence
        self.stack = ""


class BatchesView(BatchView):
    """seqtools' `batch`, without padding."""

    def __init__(self, sequence: Sized, size: int, drop_last: bool, collate_fn: Any) -> None:
        super().__init__(sequence, size, drop_last, None, collate_fn)
