"""What the parent and a worker process say to each other."""

from typing import Any, NamedTuple

from seqloader.segments import Segment
from seqloader.workers.failures import Failure
from seqloader.workers.serialization import SerializedBatch
from seqloader.workers.spawning import PickledConfig

# Each worker's cursor is an int64 with a cache line to itself.
CURSOR_STRIDE = 64


class Setup(NamedTuple):
    """The first message. A forked worker already has its start-up object and needs no pickled."""

    cursors: Segment | None
    pickled: PickledConfig | None


class BeginEpoch(NamedTuple):
    epoch_state: Any


# These two go with every batch, and plain tuples are several times quicker to pickle.
# The request; the slot, or its token if the worker has it mapped, or None if it is empty; and the
# tokens of slots that are no more.
JobMessage = tuple[int | SerializedBatch | None, Segment | bytes | None, list[bytes]]
# A batch's fields, or None once a stream is exhausted; and the slot's new memory, if it has grown.
Reply = tuple[tuple[Any, ...] | Failure | None, Segment | None]


class Fatal(NamedTuple):
    """The worker could not start, or could not start the epoch."""

    failure: Failure


def cursor_of(cursors: Segment, worker: int) -> memoryview:
    start = worker * CURSOR_STRIDE
    return memoryview(cursors.buffer)[start : start + 8].cast("q")
