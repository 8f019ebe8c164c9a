"""Tables as entries of the cache: converted and written a piece at a time, and then mapped.

Each piece is an Arrow stream of one batch. Its single numbers lie together in records, since a
shuffle takes a few rows from each of many blocks, and would else pay for each column of each.
Only one piece is in memory at a time, so an entry's size is not known until its last is written.
"""

import logging
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from seqloader.arrays.arrow_rows import Piece, records_for
from seqloader.base.messages import format_bytes, import_extra
from seqloader.orders.lanes import LANES, WINDOW_BYTES
from seqloader.orders.order import Integers
from seqloader.reading.arrow import numbers_of
from seqloader.reading.picks import Picks
from seqloader.shards.blocks import BLOCK_BYTES, Block, OpenBlock, damaged
from seqloader.shards.cache import CacheFullError, Create
from seqloader.shards.threads import check_cancelled
from seqloader.shards.urls import split_name

if TYPE_CHECKING:
    import pyarrow as pa

    from seqloader.arrays.arrow_fields import Field

PIECE_BYTES = 16_000_000
_RECORDS, _INCOMPLETE = "records", "incomplete "
_EXCESS_BYTES = 256_000_000  # over twice the estimate, after which the rows so far are believed
_logger = logging.getLogger("seqloader")


def library(module: str = "pyarrow") -> Any:
    return import_extra(module, "shards", "Reading a table")


def write_entry(
    batches: Iterable["pa.RecordBatch"],
    fields: Sequence["Field"],
    block: Block,
    create: Create,
    estimate: int,
    limit: int,
) -> None:
    """Write a block's rows, or refuse them as soon as it is clear that `limit` is too low.

    The batches have one schema. Room is taken for the `estimate` at once, so that several writers
    do not each hold a part of what they need.
    """
    pyarrow, rows, size = library(), 0, 0
    for batch in _pieces(batches):
        try:
            piece = _stored(batch, fields)
        except ValueError as error:
            raise ValueError(f"{block.file.name} cannot be read. {error}") from None
        _write(piece, counted := pyarrow.MockOutputStream())
        is_first, size, rows = not size, size + counted.size(), rows + piece.num_rows
        whole = size * block.length // rows
        if (whole if size > 2 * estimate + _EXCESS_BYTES else size) > limit:
            raise CacheFullError(
                f"A block of {block.file.name} takes about {format_bytes(whole)} once it is "
                f"decoded, and the cache_limit is {format_bytes(limit)}. Raise that to "
                f"{format_bytes(2 * whole)} or more, leave some columns out, or write the file "
                "with smaller row groups."
            )
        entry = create(max(size, estimate) if rows < block.length else size)
        if is_first:
            entry.restart()
        # Each write waits for the GIL, so the small ones are joined.
        sink = pyarrow.BufferedOutputStream(pyarrow.PythonFile(entry, mode="w"), 1 << 16)
        _write(piece, sink)
        sink.detach()
    if rows != block.length:
        raise damaged(block.file)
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


def _pieces(batches: Iterable["pa.RecordBatch"]) -> Iterator["pa.RecordBatch"]:
    """The batches, with small ones joined, since a reader pays for each piece that it opens."""
    join, held, size = library().Table.from_batches, list["pa.RecordBatch"](), 0
    for batch in filter(len, batches):
        check_cancelled()
        size += (own := batch.get_total_buffer_size())
        if held and (size > PIECE_BYTES or batch.schema != held[0].schema):
            yield from join(held).combine_chunks().to_batches()
            held, size = [], own
        held.append(batch)
    if held:
        yield from join(held).combine_chunks().to_batches()


def _write(piece: "pa.RecordBatch", sink: "pa.NativeFile") -> None:
    with library().ipc.new_stream(sink, piece.schema) as writer:
        writer.write_batch(piece)


def _stored(batch: "pa.RecordBatch", fields: Sequence["Field"]) -> "pa.RecordBatch":
    """Some rows as they are cached. A column is called by its field's place."""
    pyarrow, records = library(), np.zeros(len(batch), records_for(fields))
    columns = {}
    for place, field in enumerate(fields):
        (values, incomplete), name = field.convert(batch), str(place)
        if incomplete is not None:
            columns[f"{_INCOMPLETE}{name}"] = incomplete
        if name in (records.dtype.names or ()):
            records[name] = values
        elif isinstance(values, tuple):
            items, buffers = _as_bytes(values[0]), [None, pyarrow.py_buffer(values[1])]
            kind = pyarrow.large_list(items.type)
            columns[name] = pyarrow.Array.from_buffers(kind, len(batch), buffers, children=[items])
        else:
            columns[name] = _as_bytes(values) if isinstance(values, np.ndarray) else values
    return pyarrow.RecordBatch.from_arrays(
        [_as_bytes(records), *columns.values()], [_RECORDS, *columns]
    )


def _as_bytes(rows: NDArray[Any]) -> "pa.Array[Any]":
    pyarrow, width = library(), rows.itemsize * math.prod(rows.shape[1:])
    data = np.ascontiguousarray(rows).reshape(-1).view(np.uint8) if width else b""
    return pyarrow.Array.from_buffers(
        pyarrow.binary(width), len(rows), [None, pyarrow.py_buffer(data)]
    )


def _loaded(piece: "pa.RecordBatch", fields: Sequence["Field"]) -> Piece:
    """The inverse of `_stored`, in views of the mapping."""
    from seqloader.arrays.arrow_fields import Converted, Ragged

    def rows_of(
        array: "pa.Array[Any]", dtype: np.dtype[Any], shape: tuple[int, ...]
    ) -> NDArray[Any]:
        data = array.buffers()[1] or b""
        return np.frombuffer(data, dtype, len(array) * math.prod(shape)).reshape(len(array), *shape)

    columns, record = dict(zip(piece.schema.names, piece.columns, strict=True)), records_for(fields)
    records = rows_of(columns[_RECORDS], record, ()) if record.itemsize else None
    converted = []
    for place, field in enumerate(fields):
        values = columns.get(name := str(place))
        if values is None:
            assert records is not None
            values = records[name]
        elif field.dtype is not None and field.is_ragged:
            values = Ragged(
                rows_of(values.values, field.dtype, field.shape), numbers_of(values.offsets)
            )
        elif field.dtype is not None:
            values = rows_of(values, field.dtype, field.row_shape)
        converted.append(Converted(values, columns.get(f"{_INCOMPLETE}{name}")))
    return Piece(
        len(piece), converted, records if records is None else records.view(f"V{record.itemsize}")
    )


class ArrowRows(OpenBlock):
    """An open entry. It gives a row as a dict, in which nothing refers to the mapped data."""

    def __init__(
        self,
        entry: memoryview,
        fields: Sequence["Field"],
        arrange: Callable[[Iterable[Any]], dict[str, Any]],
    ) -> None:
        pyarrow, self.pieces, self._arrange = library(), list[Piece](), arrange
        source = pyarrow.BufferReader(pyarrow.py_buffer(entry))
        while source.tell() < len(entry):
            self.pieces += [_loaded(piece, fields) for piece in pyarrow.ipc.open_stream(source)]
        self.starts = list(accumulate((piece.length for piece in self.pieces[:-1]), initial=0))

    def __call__(self, row: int) -> dict[str, Any]:
        number = bisect_right(self.starts, row) - 1
        row -= self.starts[number]
        return self._arrange([read(row) for read in self.pieces[number].readers])


def pieces_in(blocks: Mapping[int, OpenBlock], starts: Integers, picks: Picks) -> dict[int, Piece]:
    """The pieces that some rows of those blocks lie in. `picks` then goes by the pieces."""
    opened = cast(Mapping[int, ArrowRows], blocks)
    if all(len(block.pieces) == 1 for block in opened.values()):
        return {number: block.pieces[0] for number, block in opened.items()}
    numbers = sorted(opened)
    picks.locate(np.array([starts.item(n) + start for n in numbers for start in opened[n].starts]))
    pieces = [piece for number in numbers for piece in opened[number].pieces]
    return {number: pieces[number] for number in picks.chunks}
