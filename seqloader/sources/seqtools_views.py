"""Everything we know of seqtools' view classes. Tests pin it, so an upgrade fails loudly."""

import copy
import os
import re
from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import Any

import seqtools
from seqtools import EvaluationError
from seqtools.buffering import CachedSequence
from seqtools.indexing import Case, Cycle, Gathering, Interleaving
from seqtools.mapping import Mapping
from seqtools.shape import BatchView, Collation, Concatenation, Unbatching

from seqloader import reports
from seqloader.reports import name_of, name_stage
from seqloader.sources.composites import Composite, Gathered, Joined, Mapped, Zipped, reads_like

COMPOSITE_VIEWS = Gathering, Mapping, Collation, Concatenation


def dissect_view(source: Any) -> Composite | None:
    """The parts of a seqtools view, or None for anything else."""
    if reads_like(source, Gathering):
        parts: Composite = Gathered(source.sequence, source.indexes)
    elif reads_like(source, Mapping):
        parts = Mapped(source.f, source.sequences, partial(_name_mapping, source))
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


def sources_of_view(view: Any) -> list[Any]:
    if isinstance(view, Case):
        return [view.selector, *view.values]
    return [view.sequence] if "sequence" in vars(view) else list(vars(view).get("sequences", ()))


def view_with_sources(view: Any, sources: Sequence[Any]) -> Any:
    if isinstance(view, Case):
        return Case(*sources)
    if isinstance(view, CachedSequence):  # it must not remember the old source's items
        return CachedSequence(sources[0], view.cache_size)
    clone = copy.copy(view)
    if "sequence" in vars(view):
        [clone.sequence] = sources
    else:
        clone.sequences = list(sources)
    return clone


def parameters_of_view(view: Any) -> list[Any]:
    """What decides a view's items, other than its sources."""
    incidental = ("stack", "cache", "sequence", "sequences")
    return [value for name, value in vars(view).items() if name not in incidental]


def iterates_its_sources(view: Any) -> bool:
    """Whether iterating a view iterates what lies under it, rather than indexing that."""
    return type(view) in (Collation, Concatenation, Cycle, Interleaving, Mapping, Unbatching)


def is_batch_view(view: Any) -> bool:
    return isinstance(view, BatchView)


def _name_mapping(view: Any) -> str:
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n(?:    (.*))?', view.stack)
    libraries = tuple(os.path.dirname(file) for file in (seqtools.__file__, reports.__file__))
    users = [frame for frame in frames if not frame[0].startswith(libraries)]
    made_at = "{}, line {}: `{}`".format(*users[-1]) if users else ""
    return name_stage(label_of_view(view), made_at)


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
        self.f = function
        self.sequences = tuple(sequences)
        self.stack = ""


class BatchesView(BatchView):
    """seqtools' `batch`, without padding."""

    def __init__(self, sequence: Sized, size: int, drop_last: bool, collate_fn: Any) -> None:
        super().__init__(sequence, size, drop_last, None, collate_fn)
