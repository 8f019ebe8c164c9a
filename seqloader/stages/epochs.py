"""Setting the epoch of a chain of stages.

Stages are immutable, so the path down to each seeded stage is copied, and the rest is shared. That
needs only the epoch's number, so a worker is sent that and computes the shuffles for itself.

Some stages must not move their samples, because something above them has chosen by position. If
the dataset under the parts of a `random_split` were reshuffled, they would trade samples. Such
stages are held as they are, while random transforms still follow the epoch.
"""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import Subset

from seqloader.base.seqtools_views import VIEW_TYPES, is_prefetch_view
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
from seqloader.stages.base import Gather, Movement, Stage


def at_epoch(sequence: Any, epoch: int, reshuffle: bool = True, regroup: bool = True) -> Any:
    """The chain with every seeded stage set to `epoch`.

    Args:
        reshuffle: if false, every stage that moves samples is held.
        regroup: if false, each stage that regroups samples is held, with all that lies under it.
    """
    if _has_fixed_epoch(sequence) or not has_stages(sequence):
        return sequence
    movement = _movement_of(sequence)
    if movement is Movement.REGROUPS and not regroup:
        reshuffle = False
    holds_orders = movement is Movement.CONTINUES or isinstance(sequence, Subset)
    holds_groups = movement is Movement.CONTINUES or _takes_part_of_groups(sequence)
    below = reshuffle and not holds_orders, regroup and not holds_groups
    sources = [at_epoch(source, epoch, *below) for source in sources_of(sequence)]
    rebuilt = with_sources(sequence, sources)
    if not isinstance(rebuilt, Stage) or (movement is not Movement.NONE and not reshuffle):
        return rebuilt
    # The workers of a prefetch would not know to hold the stages below it.
    return rebuilt.for_epoch(epoch) if regroup else rebuilt.added_at(epoch)


def added_at(sequence: Any, epoch: int, inputs: Iterable[Any]) -> Any:
    """The chain with `epoch` given only to the stages that have been added to `inputs`."""
    settled = {id(part) for given in inputs for part in walk(given)}

    def visit(part: Any) -> Any:
        if id(part) in settled or isinstance(part, Wrapper) or _has_fixed_epoch(part):
            return part
        rebuilt = with_sources(part, [visit(source) for source in sources_of(part)])
        return rebuilt.added_at(epoch) if isinstance(rebuilt, Stage) else rebuilt

    return visit(sequence)


def has_stages(sequence: object) -> bool:
    return any(issubclass(cls, Stage) for cls in types_in(sequence))


def hides_its_source(sequence: Any) -> bool:
    """Whether part of it is a `seqtools.prefetch` on processes, which alone hold its source."""
    if types_in(sequence).isdisjoint(VIEW_TYPES):
        return False
    return any(is_prefetch_view(part) and not sources_of(part) for part in walk(sequence))


def is_reshuffled(sequence: object) -> bool:
    """Whether any of its stages moves samples with the epoch, even one that is held."""
    return any(_movement_of(part) is not Movement.NONE for part in walk(sequence))


def moves_with_the_epoch(sequence: object) -> bool:
    """Whether `at_epoch` puts other samples at its indices."""
    return any(_movement_of(part) is not Movement.NONE for part in walk(sequence, Subset))


def _has_fixed_epoch(sequence: object) -> bool:
    return isinstance(sequence, Stage) and sequence.has_fixed_epoch


def _movement_of(sequence: object) -> Movement:
    return sequence.movement if isinstance(sequence, Stage) else Movement.NONE


def _takes_part_of_groups(sequence: object) -> bool:
    """Whether it is a slice or the like of packed rows, which must then keep their documents."""
    if isinstance(sequence, Gather):
        takes_part = not sequence.is_shard
    elif type(sequence) in VIEW_TYPES and not is_prefetch_view(sequence):
        takes_part = not isinstance(structure_of(sequence), Mapped | Zipped | Joined)
    else:
        takes_part = False
    return takes_part and Movement.REGROUPS in map(_movement_of, walk(sequence))
