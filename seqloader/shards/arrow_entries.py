"""Tables as entries of the cache: written in pieces as an Arrow stream, and then mapped.

A format says how it decodes a block. Only one piece at a time is in memory, so the entry's size is
not known until its last row has been written.
"""

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from seqloader.base.messages import format_bytes, import_extra
from seqloader.orders.lanes import LANES, WINDOW_BYTES
from seqloader.reading.arrow import ArrowArray
from seqloader.shards.blocks import BLOCK_BYTES, Block, OpenBlock, damaged
from seqloader.shards.cache import CacheFullError, Create
from seqloader.shards.threads import check_cancelled
from seqloader.shards.urls import split_name

if TYPE_CHECKING:
    import pyarrow as pa

PIECE_BYTES = 16_000_000
_END_BYTES = 8  # that mark the end of a stream
_EXCESS_BYTES = 256_000_000  # over twice the estimate, after which the rows so far are believed
_logger = logging.getLogger("seqloader")


def library(module: str = "pyarrow") -> Any:
    return import_extra(module, "shards", "Reading Parquet")


def write_entry(
    batches: Iterable["pa.RecordBatch"], block: Block, create: Create, estimate: int, limit: int
) -> None:
    """Write a block's rows, or refuse them as soon as it is clear that `limit` is too low.

    The batches have one schema. Room is taken for the `estimate` at once, so that several writers
    do not each hold a part of what they need.
    """
    pyarrow, rows, writer = library(), 0, None
    for piece in _pieces(batches):
        if writer is None:
            counter = pyarrow.ipc.new_stream(counted := pyarrow.MockOutputStream(), piece.schema)
        counter.write_table(piece)
        size, rows = counted.size() + _END_BYTES, rows + piece.num_rows
        whole = size * block.length // rows
        if (whole if size > 2 * estimate + _EXCESS_BYTES else size) > limit:
            raise CacheFullError(
                f"A block of {block.file.name} takes about {format_bytes(whole)} once it is "
                f"decoded, and the cache_limit is {format_bytes(limit)}. Raise that to "
                f"{format_bytes(2 * whole)} or more, leave some columns out, or write the file "
                "with smaller row groups."
            )
        entry = create(max(size, estimate) if rows < block.length else size)
        if writer is None:
            entry.restart()
            # Each write waits for the GIL, so the small ones are joined.
            sink = pyarrow.BufferedOutputStream(pyarrow.PythonFile(entry, mode="w"), 1 << 16)
            writer = pyarrow.ipc.new_stream(sink, piece.schema)
        writer.write_table(piece)
    if writer is None or rows != block.length:
        raise damaged(block.file)
    writer.close()
    sink.detach()
    # A shuffle's windows, and the check of the limit against them, go by the estimate.
    in_window = max(1, WINDOW_BYTES // max(estimate, BLOCK_BYTES))
    if size > 2 * estimate + PIECE_BYTES and (LANES + 2) * in_window * size > limit:
        _warn_once(
            f"Blocks in {split_name(block.file.name)[0]} are far larger once decoded than their "
            f"files say. The cache_limit of {format_bytes(limit)} may hold too few of them for a "
            "shuffle, which would then fetch each many times. If it is slow, raise cache_limit."
        )


@cache
def _warn_once(message: str) -> None:
    _logger.warning(message)


def _pieces(batches: Iterable["pa.RecordBatch"]) -> Iterator["pa.Table"]:
    """The batches, with small ones joined, since a reader pays for each piece that it opens."""
    join, held, size = library().Table.from_batches, list["pa.RecordBatch"](), 0
    for batch in filter(len, batches):
        check_cancelled()
        size += (own := batch.get_total_buffer_size())
        if held and size > PIECE_BYTES:
            yield join(held).combine_chunks()
            held, size = [], own
        held.append(batch)
    if held:
        yield join(held).combine_chunks()


class ArrowRows(OpenBlock):
    """An open entry. It gives a row as a dict, in which nothing refers to the mapped data."""

    def __init__(self, entry: memoryview) -> None:
        pyarrow = library()
        stream = pyarrow.ipc.open_stream(pyarrow.py_buffer(entry))
        self.pieces = list(map(Piece, stream))
        self._starts = list(accumulate((piece.length for piece in self.pieces), initial=0))

    def __call__(self, row: int) -> dict[str, Any]:
        number = bisect_right(self._starts, row) - 1
        row -= self._starts[number]
        return {name: read(row) for name, read in self.pieces[number].readers.items()}

    def within(self, block: int, row: int) -> tuple[tuple[int, int], int]:
        number = bisect_right(self._starts, row) - 1
        return (block, number), row - self._starts[number]

    def lengths(self, name: str) -> NDArray[np.integer[Any]] | None:
        """The length of each row of a column, if they are lists of numbers."""
        found = [piece.arrays[name].lengths() for piece in self.pieces]
        known = [lengths for lengths in found if lengths is not None]
        return np.concatenate(known) if len(known) == len(found) else None


class Piece:
    """Consecutive rows, in one array for each column. They are not looked at until one is read."""

    def __init__(self, batch: "pa.RecordBatch") -> None:
        self._batch, self.length = batch, len(batch)
        self.checked: dict[object, Any] = {}  # what each table has found, for as long as it is open

    @cached_property
    def arrays(self) -> dict[str, ArrowArray]:
        names, columns = self._batch.schema.names, self._batch.columns
        return dict(zip(names, map(ArrowArray, columns), strict=True))

    @cached_property
    def readers(self) -> dict[str, Callable[[int], Any]]:
        return {name: array.reader() for name, array in self.arrays.items()}
