"""Everything we know of seqtools' view classes. Tests pin it, so an upgrade fails loudly."""

import copy
from collections.abc import Callable, Sequence, Sized
from typing import Any

from seqtools import EvaluationError
from seqtools.buffering import CachedSequence
from seqtools.indexing import Gathering
from seqtools.mapping import Mapping
from seqtools.shape import BatchView, Collation, Concatenation

from seqloader.reports import name_of
from seqloader.sources.composites import Composite, Gathered, Joined, Mapped, Zipped, reads_like


def dissect_view(source: Any) -> Composite | None:
    """The parts of a seqtools view, or None for anything else."""
    if reads_like(source, Gathering):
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


def is_view(sequence: Any) -> bool:
    return type(sequence).__module__.startswith("seqtools.")


def source_attribute(sequence: Any) -> str | None:
    """Where a view keeps the sequence, or the sequences, that it reads."""
    names = ("sequence", "sequences", "values") if is_view(sequence) else ()
    return next((name for name in names if name in vars(sequence)), None)


def copy_view(view: Any) -> Any:
    """A copy that may be given other sources, and so remembers nothing of the old ones."""
    if isinstance(view, CachedSequence):
        return CachedSequence(view.sequence, view.cache_size)
    return copy.copy(view)


def label_of_view(view: Any) -> str:
    name = type(view).__name__
    if isinstance(view, Mapping):
        # `starmap` is an `smap` of a lambda that closes over the user's function.
        if getattr(view.f, "__qualname__", "").startswith("starmap.<locals>"):
            return f"seqtools.starmap({name_of(view.f.__closure__[0].cell_contents)})"
        return f"seqtools.smap({name_of(view.f)})"
    return f"seqtools.{_FUNCTION_NAMES.get(name, name.lower())}"


_FUNCTION_NAMES = {
    "BatchView": "batch",
    "CachedSequence": "add_cache",
    "Collation": "collate",
    "Concatenation": "concatenate",
    "Gathering": "gather",
    "Interleaving": "interleave",
    "Repetition": "repeat",
    "SeqSlice": "slice",
    "Unbatching": "unbatch",
}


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
    """seqtools' `smap`, without the 7 ms that it takes to record the stack."""

    def __init__(self, function: Callable[..., Any], sequences: Sequence[Any]) -> None:
        self.f = self.function = function
        self.sequences = tuple(sequences)
        self.stack = ""


class BatchesView(BatchView):
    """seqtools' `batch`, without padding."""

    def __init__(self, sequence: Sized, size: int, drop_last: bool, collate_fn: Any) -> None:
        super().__init__(sequence, size, drop_last, None, collate_fn)
