"""`take`: reading many samples at once, with the calls that torch would make, in its order."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, MutableSequence, Sequence
from functools import singledispatch
from operator import itemgetter
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from seqloader.batches.collate import ColumnBacked
from seqloader.batches.dispatch import Handler, extension_point, user_handler
from seqloader.batches.memory import Memory
from seqloader.reports import add_note
from seqloader.samplers.orders import Order
from seqloader.sources.columns import Source
from seqloader.sources.composites import (
    Gathered,
    Joined,
    Mapped,
    Zipped,
    dissect_dataset,
    reads_like,
    unwrapped,
)
from seqloader.sources.recognition import as_rows, dissect, recognise_table
from seqloader.sources.tables import Rows, Table, arrangement

# One cell, holding the position in its batch of the sample that is being read.
Cursor = MutableSequence[int]
NO_SAMPLE = -1


@extension_point
@singledispatch
def take(source: Any, indices: Sequence[Any]) -> Sequence[Any]:
    """Read the samples at `indices`, as one sequence.

    The read is pushed down through seqtools views and torch's composite datasets. If it finds
    only arrays there, the result is a lazy view, which `default_collate` stacks with one copy per
    column. Register a type with `@take.register(cls)` to read it in bulk wherever it occurs.

    >>> take("abcd", [3, 0])
    ['d', 'a']
    """
    table = as_table(source)
    rows = None if table is None else as_rows(indices)
    if table is None or rows is None or rows.min() < -table.length or rows.max() >= table.length:
        samples: Sequence[Any] = read_samples(source, indices, [NO_SAMPLE])
        return samples
    return _TableRows(source, table, rows.copy())


def as_table(source: Any) -> Table | None:
    """`source` as a table, if neither reading it nor collating it would run any user code."""
    return recognise_table(source, _registered_reader)


def read_samples(source: Any, keys: Any, cursor: Cursor) -> Any:
    """What torch's loader would hand to `collate_fn` for these keys."""
    source = unwrapped(source)
    if read := _registered_reader(source):
        return read(source, list(keys))
    if _has_batched_read(source):
        match dissect_dataset(source):
            case Gathered(inner, indexes):
                return read_samples(inner, [indexes[key] for key in keys], cursor)
            case Zipped(sources, names):
                columns = [_whole(read_samples(s, keys, cursor), keys, s) for s in sources]
                return list(_zip_samples(columns, names))
        return source.__getitems__(keys)
    if type(source) is list and len(keys) > 1:
        try:  # `suppress` would take a tenth of the time
            return list(itemgetter(*keys)(source))  # in C, the cache misses overlap
        except (IndexError, TypeError):
            pass  # the loop below finds the key to blame
    samples: list[Any] = []
    cursor[0] = 0
    if (stream := _pushed_down(source, keys)) is None:
        for key in keys:
            samples.append(source[key])
            cursor[0] = len(samples)
    else:
        for sample in stream:
            samples.append(sample)
            cursor[0] = len(samples)
    cursor[0] = NO_SAMPLE
    return samples


def reads_in_bulk(source: Any) -> bool:
    """Whether `read_samples` may return something other than a list of separate samples."""
    source = unwrapped(source)
    return bool(_registered_reader(source) or _has_batched_read(source))


def stream_samples(source: Any, keys: Any) -> Iterator[Any]:
    """The samples one by one, each read only when asked for, so that random draws keep their order.

    Generators, unlike `map`, turn a stray StopIteration into an error rather than a short batch.
    """
    source = unwrapped(source)
    if read := _registered_reader(source):
        samples: Sequence[Any] = _whole(read(source, list(keys)), keys, source)
        return iter(samples)
    return _pushed_down(source, keys) or (source[key] for key in keys)


def _pushed_down(source: Any, keys: Any) -> Iterator[Any] | None:
    """`stream_samples`, if it can do better than to index `source`."""
    if reads_like(source, Source):
        return iter(Source.__getitems__(source, keys))
    parts = dissect(source)
    # torch's datasets pass a key on as it is. seqtools' views would refuse a tensor.
    convert = not isinstance(source, Dataset)
    positions = None if parts is None else _positions(keys, len(source), convert)
    if parts is None or positions is None:
        return None
    match parts:
        case Gathered(inner, indexes):
            if isinstance(indexes, Order):
                return stream_samples(
                    inner, np.asarray(indexes.select(np.array(positions))).tolist()
                )
            return stream_samples(inner, [indexes[position] for position in positions])
        case Mapped(_, sources):
            return _apply(parts, positions, [stream_samples(inner, positions) for inner in sources])
        case Zipped(sources, names):
            return _zip_samples([stream_samples(inner, positions) for inner in sources], names)
        case Joined(sources, ends):
            owners = [bisect_right(ends, position) for position in positions]
            shares = defaultdict(list)
            for owner, position in zip(owners, positions, strict=True):
                shares[owner].append(position - ends[owner - 1] if owner else position)
            by_owner = {
                owner: stream_samples(sources[owner], share) for owner, share in shares.items()
            }
            return (next(by_owner[owner]) for owner in owners)


def _apply(mapped: Mapped, positions: list[int], streams: list[Iterator[Any]]) -> Iterator[Any]:
    function = mapped.function
    for position, samples in zip(positions, zip(*streams, strict=True), strict=True):
        try:
            yield function(*samples)
        except Exception as error:
            if mapped.name is not None:
                add_note(error, f"Raised while computing item {position} of {mapped.name()}")
            raise


def _positions(keys: Any, length: int, convert: bool) -> list[int] | None:
    """The keys as plain integers, or None if the source itself has to judge one of them."""
    if set(map(type, keys)) != {int}:
        rows = as_rows(keys) if convert else None
        if rows is None:
            return None
        keys = rows.tolist()
    return list(keys) if min(keys) >= 0 and max(keys) < length else None


def _zip_samples(columns: Sequence[Any], names: Sequence[str] | None) -> Iterator[Any]:
    rows = zip(*columns, strict=True)
    return rows if names is None else map(arrangement(names), rows)


def _whole(samples: Any, keys: Any, source: Any) -> Any:
    if len(samples) != len(keys):
        raise ValueError(
            f"{type(source).__name__} returned {len(samples)} samples for {len(keys)} indices. "
            "Inside another dataset, a batched read must return one sample per index."
        )
    return samples


def _has_batched_read(source: Any) -> bool:
    # A subclass of ours that changes `__getitem__` inherits a batched read that only loops.
    read = getattr(source, "__getitems__", None)
    if getattr(read, "__func__", None) is Source.__getitems__:
        return reads_like(source, Source)
    return bool(read)


def _registered_reader(source: Any) -> Handler | None:
    return user_handler(take, type(source))


class _TableRows(ColumnBacked):
    def __init__(self, source: Any, table: Table, rows: Rows) -> None:
        self._source = source
        self._table = table
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return take(self._source, self._rows[key].tolist())
        return next(stream_samples(self._source, [int(self._rows[key])]))

    def __repr__(self) -> str:
        return f"<{len(self)} rows of a {type(self._source).__name__}, not yet read>"

    def collated(self, memory: Memory | None) -> Any:
        return self._table.batch(self._rows, memory)
