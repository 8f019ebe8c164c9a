"""Everything that we know of seqtools' view classes, which seqtools does not export.

A user may put any of seqtools' views in a chain. To set the epoch under one, to hash it for a cache
or to read a batch through it, we have to take it apart and put it together again, and that needs
its attributes. `tests/test_upstream.py` pins them, so that an upgrade fails loudly.
"""

import copy
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import seqtools
from seqtools import EvaluationError
from seqtools.buffering import CachedSequence
from seqtools.evaluation import Prefetch, ThreadBackend
from seqtools.indexing import Case, Cycle, Gathering, Interleaving
from seqtools.mapping import Mapping
from seqtools.shape import BatchView, Collation, Concatenation, Unbatching

from seqloader.base import stdlib
from seqloader.base.messages import add_note, name_of, name_stage

# The views that our stages subclass. Each stage says which of seqtools' methods it keeps.
GatherView: TypeAlias = Gathering
MapView: TypeAlias = Mapping
BatchesView: TypeAlias = BatchView
ZipView: TypeAlias = Collation
ConcatView: TypeAlias = Concatenation
VIEW_TYPES = frozenset(
    cls
    for _, module in inspect.getmembers(seqtools, inspect.ismodule)
    for _, cls in inspect.getmembers(module, inspect.isclass)
    if cls.__module__.startswith("seqtools.")
)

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


def sources_of_view(view: Any) -> list[Any]:
    """The sequences that a view reads from. A prefetch on processes has none that we can reach."""
    if isinstance(view, Case):
        return [view.selector, *view.values]
    if isinstance(view, Prefetch):  # only its workers have the sequence
        is_threaded = isinstance(view.backend, ThreadBackend)
        return list(stdlib.arguments_of_thread(view.backend.workers[0])[:1]) if is_threaded else []
    held = vars(view)
    return [held["sequence"]] if "sequence" in held else list(held.get("sequences", ()))


def view_with_sources(view: Any, sources: Sequence[Any]) -> Any:
    """A copy of a view that reads from other sequences."""
    if isinstance(view, Case):
        return Case(*sources)
    if isinstance(view, Prefetch):  # whose threads cannot be given another sequence
        return sources[0]
    if isinstance(view, CachedSequence):  # it must not remember the old source's items
        return CachedSequence(sources[0], view.cache_size)
    clone = copy.copy(view)
    if "sequence" in vars(view):
        [clone.sequence] = sources
    else:
        clone.sequences = list(sources)
    return clone


def parameters_of_view(view: object) -> list[Any]:
    """What decides a view's items, other than its sources."""
    incidental = ("stack", "cache", "sequence", "sequences")
    if isinstance(view, Prefetch) and sources_of_view(view):
        return []
    return [value for name, value in vars(view).items() if name not in incidental]


def label_of_view(view: Any) -> str:
    """What to call a view in a report: the function of seqtools that makes it."""
    name = type(view).__name__
    if isinstance(view, Mapping):
        # `starmap` is an `smap` of a lambda that closes over the user's function.
        if getattr(view.f, "__qualname__", "").startswith("starmap.<locals>"):
            return f"seqtools.starmap({name_of(view.f.__closure__[0].cell_contents)})"
        return f"seqtools.smap({name_of(view.f)})"
    return f"seqtools.{_FUNCTION_NAMES.get(name, name.lower())}"


def iterates_its_sources(view: object) -> bool:
    """Whether iterating a view iterates what lies under it, rather than indexing that."""
    return type(view) in (Collation, Concatenation, Cycle, Interleaving, Mapping, Unbatching)


def is_prefetch_view(view: object) -> bool:
    return isinstance(view, Prefetch)


def is_batch_view(view: object) -> bool:
    return isinstance(view, BatchView)


def apply_map(view: Any, positions: Sequence[int], *inputs: Iterable[Any]) -> Iterator[Any]:
    """The items of an `smap` at `positions`, given those of its sources."""
    function = view.f
    for position, items in zip(positions, zip(*inputs, strict=True), strict=True):
        try:
            yield function(*items)
        except Exception as error:
            add_note(error, f"Raised while computing item {position} of {_name_map(view)}")
            raise


def original_error(error: Exception) -> Exception:
    """The user's own exception, which `smap` wraps in one of its own."""
    while isinstance(error, EvaluationError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    return error


def _name_map(view: Any) -> str:
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n(?:    (.*))?', view.stack)
    libraries = str(Path(seqtools.__file__).parent), str(Path(__file__).parents[1])
    users = [frame for frame in frames if not frame[0].startswith(libraries)]
    made_at = "{}, line {}: `{}`".format(*users[-1]) if users else ""
    return name_stage(label_of_view(view), made_at)
