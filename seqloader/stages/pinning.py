"""The pin stage, which works ahead on a thread wherever that changes nothing but the timing.

To do so it iterates a copy of the chain below it, whose prefetch hands each reply to the pin
thread. The conversions between the two stages move to that thread as well.
"""

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

from seqloader.base import accelerators
from seqloader.base.stored import stored_as
from seqloader.batches.convert import into_tensors
from seqloader.orders.order import Indices
from seqloader.reading.composites import sources_of, with_sources
from seqloader.stages.base import Identity, Reordering, Stage
from seqloader.stages.joining import Concat
from seqloader.stages.mapping import LoaderTensors, Map, Unpack, WithCheckpoint
from seqloader.stages.prefetching import Prefetch
from seqloader.stages.replacement import WithNotes
from seqloader.workers.background import Function, attempt
from seqloader.workers.jobs import Outcome


@stored_as("Pin")
class Pin(Map):
    """Each item in pinned memory.

    Over a prefetch it pins on a thread, unless a stage between the two runs the user's code.
    """

    def __init__(self, function: Function, sequence: Any, made_at: str = "") -> None:
        super().__init__(function, [sequence], "pin", made_at)

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        ahead = None if accelerators.why_not_pin() else _map_ahead(self, None)
        return (self.with_function(self.f) if ahead is None else ahead).iterate(positions)


def _ahead(stage: Any, function: Function) -> Stage | None:
    """A copy of a stage whose items go through `function` on the thread, if there can be one."""
    if isinstance(stage, Prefetch) and stage.reads_ahead and not stage.defers_to_source():
        return stage.with_pin_thread(function)
    if isinstance(stage, LoaderTensors) or (type(stage) is Map and stage.f is into_tensors):
        return _map_ahead(stage, function)
    if isinstance(stage, Unpack):
        function = partial(_on_batch, function)
    elif not isinstance(stage, Identity | Reordering | Concat):
        return None
    sources = [_ahead(source, function) for source in sources_of(stage)]
    return None if any(each is None for each in sources) else with_sources(stage, sources)


def _map_ahead(stage: Map, then: Function | None) -> Stage | None:
    """A map whose function runs on the thread. It stays in the chain to raise its own errors."""
    first, *others = stage.sources
    source = None if others else _ahead(first, partial(_outcome_of, stage.f, then))
    return None if source is None else stage.with_function(operator.call).with_sources([source])


def _outcome_of(function: Function, then: Function | None, item: Any) -> Outcome:
    return attempt(partial(function, item), then)


def _on_batch(function: Function, item: Any) -> Any:
    """Apply a function to a batch, and keep what came with it for the delivery."""
    if isinstance(item, WithNotes | WithCheckpoint):
        return item._replace(batch=function(item.batch))
    return function(item)
