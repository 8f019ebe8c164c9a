"""Setting the epoch of a chain of stages."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import Subset

from seqloader.base.seqtools_views import (
    VIEW_TYPES,
    is_prefetch_view,
)
from seqloader.reading.composites import (
    Joined,
    Mapped,
    Wrapper,
    Zipped,
    sources_of,
    structure_of,
    types_in,
    walk,
    with_sources,
)
from seqloader.stages.base import Gather, Stage


def has_stages(sequence: Any) -> bool:
    return any(issubclass(cls, Stage) for cls in types_in(sequence))


def hides_its_source(sequence: Any) -> bool:
    """Whether part of it is a `seqtools.prefetch` on processes, which alone hold its source."""
    if types_in(sequence).isdisjoint(VIEW_TYPES):
        return False
    return any(is_prefetch_view(part) and not sources_of(part) for part in walk(sequence))


def at_epoch(sequence: Any, epoch: int, reshuffle: bool = True, regroup: bool = True) -> Any:
    """The chain with every seeded stage set to `epoch`. Whatever has none is shared, not copied."""
    if _has_fixed_epoch(sequence) or not has_stages(sequence):
        return sequence
    reshuffle = reshuffle and (regroup or not _regroups(sequence))
    # Reshuffling under the parts of a `random_split` would move samples from one to another.
    below = reshuffle and not isinstance(sequence, Subset)
    # So would regrouping under two slices.
    is_held = _may_take_a_part(sequence) and any(map(_regroups, walk(sequence)))
    if isinstance(sequence, Stage) and sequence.holds_its_sources:
        below, is_held = False, True
    sources = [
        at_epoch(source, epoch, below, regroup and not is_held) for source in sources_of(sequence)
    ]
    rebuilt = with_sources(sequence, sources)
    if isinstance(rebuilt, Stage) and (reshuffle or not rebuilt.reshuffles):
        # The workers of a prefetch would not know to hold the stages below it still.
        return rebuilt.for_epoch(epoch) if regroup else rebuilt.added_at(epoch)
    return rebuilt


def added_at(sequence: Any, epoch: int, inputs: Iterable[Any]) -> Any:
    """The chain with `epoch` given only to the stages that have been added to `inputs`."""
    settled = {id(part) for given in inputs for part in walk(given)}

    def visit(part: Any) -> Any:
        if id(part) in settled or isinstance(part, Wrapper) or _has_fixed_epoch(part):
            return part
        rebuilt = with_sources(part, [visit(source) for source in sources_of(part)])
        return rebuilt.added_at(epoch) if isinstance(rebuilt, Stage) else rebuilt

    return visit(sequence)


def moves_with_the_epoch(sequence: Any) -> bool:
    """Whether `at_epoch` puts other samples at its indices."""
    return is_reshuffled(sequence, stop_at=Subset)


def is_reshuffled(sequence: Any, stop_at: type | tuple[()] = ()) -> bool:
    return any(isinstance(part, Stage) and part.reshuffles for part in walk(sequence, stop_at))


def _has_fixed_epoch(sequence: Any) -> bool:
    return isinstance(sequence, Stage) and sequence.has_fixed_epoch


def _regroups(sequence: Any) -> bool:
    return isinstance(sequence, Stage) and sequence.regroups


def _may_take_a_part(sequence: Any) -> bool:
    """Whether it is a slice or the like. Shards are not: together they are read as one epoch."""
    if isinstance(sequence, Gather):
        return not sequence.label.startswith("shard(")
    if is_prefetch_view(sequence):
        return False
    return type(sequence) in VIEW_TYPES and not isinstance(
        structure_of(sequence), Mapped | Zipped | Joined
    )
