"""What the parent and a worker process say to each other."""

from typing import Any, NamedTuple

from seqloader.segments import Segment
from seqloader.workers.failures import Failure
from seqloader.workers.parcels import Parcel
from seqloader.workers.shipping import Shipment

# Each worker's cursor is an int64 with a cache line to itself.
CURSOR_STRIDE = 64


class Welcome(NamedTuple):
    """The first message. A forked worker already has its start-up object and needs no shipment."""

    cursors: Segment | None
    shipment: Shipment | None


class Begin(NamedTuple):
    epoch_state: Any


# These two go with every batch, and plain tuples are several times quicker to pickle.
# The request; the slot, or its token if the worker has it mapped, or None if it is empty; and the
# tokens of slots that are no more.
Assignment = tuple[int | Parcel | None, Segment | bytes | None, list[bytes]]
# A parcel's fields, or None once a stream is exhausted; and the slot's new memory, if it has grown.
Reply = tuple[tuple[Any, ...] | Failure | None, Segment | None]


class Fatal(NamedTuple):
    """The worker could not start, or could not start the epoch."""

    failure: Failure


def cursor_of(cursors: Segment, worker: int) -> memoryview:
    start = worker * CURSOR_STRIDE
    return memoryview(cursors.buffer)[start : start + 8].cast("q")
