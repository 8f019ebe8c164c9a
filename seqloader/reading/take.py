"""`take`: reading many samples at once, through every composite down to the data.

A dataset that turns out to be arrays is read by column, as a table. Any other is read by sample.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, MutableSequence, Sequence
from contextlib import suppress
from functools import singledispatch
from operator import itemgetter
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from seqloader.arrays.columns import Source, table_of_source
from seqloader.base.dispatch import PLUGINS, Handler, extension_point, import_plugin
from seqloader.base.generators import (
    GLOBAL_GENERATORS,
    global_states,
    random_state_kept,
    restore_state,
)
from seqloader.base.messages import type_name
from seqloader.batches.collate import ColumnBacked, collate_into
from seqloader.batches.memory import Memory
from seqloader.orders.order import Order
from seqloader.reading.composites import (
    MANY_PARTS,
    Forwarded,
    Gathered,
    Joined,
    Mapped,
    Node,
    Regrouped,
    Wrapper,
    Zipped,
    label_of,
    may_be_composite,
    reads_like,
    structure_of,
    unwrapped,
)
from seqloader.reading.mapped_files import MappedArray
from seqloader.reading.tables import (
    LazyJoinedTable,
    NotATable,
    Rows,
    Table,
    arrangement,
    array_table,
    as_rows,
    check_collates,
    gathered_table,
    joined_table,
    tensor_table,
    zipped_table,
)

# One cell, holding the position in its batch of the sample that is being read.
Cursor = MutableSequence[int]
NO_SAMPLE = -1
READABLE = (Forwarded, Gathered, Mapped, Zipped, Joined)
_READ_IN_BULK = (*READABLE, Regrouped)


@extension_point
@singledispatch
def take(source: Any, indices: Sequence[Any]) -> Sequence[Any]:
    """Read the samples at `indices`, as one sequence.

    The read passes through stages, seqtools views and torch's composite datasets, to whatever has
    a `__getitems__`. If it finds only arrays there, the result is a lazy view, which
    `default_collate` stacks with one copy per column. Register a type with `@take.register(cls)`
    to read it in bulk wherever it occurs.

    >>> take("abcd", [3, 0])
    ['d', 'a']
    """
    table = as_table(source)
    rows = None if table is None else as_rows(indices)
    if table is None or rows is None or rows.min() < -table.length or rows.max() >= table.length:
        samples: Sequence[Any] = read_samples(source, indices, [NO_SAMPLE], in_bulk=True)
        return samples
    return _TableRows(source, table, rows.copy())


class TableBuilder:
    """Makes a table of a dataset that is nothing but arrays. A subclass may know of more."""

    def build(self, dataset: Any) -> Table:
        """A table whose batches are what the default collate would make, or raise `NotATable`."""
        table = self._of(dataset)
        check_collates(table.layout)
        return table

    def _of(self, dataset: Any) -> Table:
        dataset = unwrapped(dataset)
        if has_registered_reader(dataset):
            raise NotATable(f"{label_of(dataset)} has a reader registered with take, which is used")
        if isinstance(dataset, TensorDataset) and reads_like(dataset, TensorDataset):
            tables = [self._of(tensor) for tensor in dataset.tensors]
            return zipped_table(tables, None, len(dataset), label_of(dataset))
        if isinstance(structure := structure_of(dataset), Regrouped):
            return cast(Table, structure.table())
        if not isinstance(structure, READABLE):
            if str(type(dataset).__module__).startswith(tuple(PLUGINS)):
                import_plugin(type(dataset))  # even if we have no use for it, forked workers will
            return self._of_leaf(dataset)
        if isinstance(structure, Joined) and len(parts := structure.sources) > MANY_PARTS:
            with suppress(NotATable):  # unless the first is arrays, each is looked at below
                return LazyJoinedTable(lambda n: TableBuilder()._of(parts[n]), structure.ends)
        tables, label = [self._of(source) for source in structure.sources], label_of(dataset)
        if isinstance(dataset, Subset):  # torch indexes a stage, but passes other reads on
            forwards_reads = not isinstance(dataset.dataset, Node | Wrapper)
        else:
            forwards_reads = isinstance(dataset, Node) and isinstance(
                structure, Forwarded | Gathered
            )
        if not (forwards_reads or all(table.is_composable for table in tables)):
            raise NotATable(
                f"{label} reads its parts in turns, which matters to a target_transform, an "
                "ImageFolder or the numpy format"
            )
        match structure:
            case Gathered(_, _, indexes):
                return gathered_table(tables[0], indexes, label)
            case Mapped(_, _, _, function):
                return self._of_map(dataset, tables, function)
            case Zipped(_, _, names):
                return zipped_table(tables, names, len(dataset), label)
            case Joined(_, _, ends):
                return joined_table(tables, ends, label)
        return tables[0]

    def _of_leaf(self, dataset: Any) -> Table:
        if type(dataset) is torch.Tensor:
            table = tensor_table(dataset)
        elif type(dataset) in (np.ndarray, np.memmap, MappedArray):
            table = array_table(dataset)
        elif reads_like(dataset, Source):
            table = table_of_source(dataset)
        elif _has_batched_read(dataset):
            raise NotATable(f"{label_of(dataset)} has a batched read of its own, which is used")
        else:
            raise NotATable(
                f"{label_of(dataset)} is not an array, so its __getitem__ runs for each sample"
            )
        if table is None:
            raise NotATable(
                f"{label_of(dataset)} is empty, needs gradients, or is not numbers or text of one "
                "shape in CPU memory"
            )
        return table

    def _of_map(self, dataset: Any, tables: list[Table], function: Any) -> Table:
        raise NotATable(f"{label_of(dataset)} runs on each sample")


def as_table(dataset: Any) -> Table | None:
    """A dataset as a table, if it is nothing but arrays."""
    try:
        return TableBuilder().build(dataset)
    except NotATable:
        return None


def has_registered_reader(source: Any) -> bool:
    return _registered_reader(source) is not None


def read_samples(source: Any, keys: Any, cursor: Cursor, in_bulk: bool | None = None) -> Any:
    """What torch's loader would hand to `collate_fn` for these keys, by torch's calls in its order.

    With `in_bulk`, a `__getitems__` is used wherever it lies. That is the default for our stages.
    """
    if isinstance(source, (Node, Wrapper)):
        source, in_bulk = unwrapped(source), in_bulk is not False
    in_bulk = bool(in_bulk)
    if read := _registered_reader(source):
        return read(source, list(keys))
    if _has_batched_read(source):
        match structure_of(source):
            case Gathered([inner], _, indexes):
                return read_samples(inner, [indexes[key] for key in keys], cursor, in_bulk)
            case Zipped(sources, _, names):
                columns = [_whole(read_samples(s, keys, cursor, in_bulk), keys, s) for s in sources]
                return list(_zip_samples(columns, names))
        return source.__getitems__(keys)
    if type(source) is list and len(keys) > 1:
        try:  # `suppress` would take a tenth of the time
            return list(itemgetter(*keys)(source))  # in C, the cache misses overlap
        except (IndexError, TypeError):
            pass  # the loop below finds the key to blame
    samples: list[Any] = []
    stream = _through_composite(source, keys, in_bulk)  # a bulk read fails at no one sample
    cursor[0] = 0
    if stream is None:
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


def stream_samples(source: Any, keys: Any, in_bulk: bool = False) -> Iterator[Any]:
    """One sample for each key. Bulk reads are made now, and others only as each is asked for.

    So random draws keep their order. Generators, unlike `map`, turn a stray StopIteration into an
    error rather than a short batch.
    """
    source = unwrapped(source)
    if read := _registered_reader(source):
        samples: Sequence[Any] = _whole(read(source, list(keys)), keys, source)
        return iter(samples)
    stream = _through_composite(source, keys, in_bulk)
    if stream is None and in_bulk and _has_batched_read(source):
        stream = read_batched(source, list(keys))
    return stream or (source[key] for key in keys)


def _registered_reader(source: Any) -> Handler | None:
    reader = take.dispatch(type(source))
    return None if reader is take.registry[object] else reader


def _through_composite(source: Any, keys: Any, in_bulk: bool) -> Iterator[Any] | None:
    """`stream_samples` for a composite or one of our datasets, or None if it has to be indexed."""
    if reads_like(source, Source):
        return iter(Source.__getitems__(source, keys))
    if (structure := structure_of(source)) is None or not isinstance(structure, _READ_IN_BULK):
        return None
    # torch's datasets pass a key on as it is. seqtools' views would refuse a tensor.
    if (positions := _positions(keys, len(source), not isinstance(source, Dataset))) is None:
        return None
    match structure:
        case Forwarded([inner]):
            return stream_samples(inner, positions, in_bulk)
        case Gathered([inner], _, Order() as order):
            return stream_samples(inner, order.at(np.array(positions)).tolist(), in_bulk)
        case Gathered([inner], _, indexes):
            return stream_samples(inner, [indexes[position] for position in positions], in_bulk)
        case Regrouped(_, _, read):
            return iter(read(np.array(positions)))
        case Mapped(sources, _, apply):
            return apply(positions, *[stream_samples(each, positions, in_bulk) for each in sources])
        case Zipped(sources, _, names):
            return _zip_samples(
                [stream_samples(each, positions, in_bulk) for each in sources], names
            )
        case Joined(sources, _, ends):
            owners = [bisect_right(ends, position) for position in positions]
            places = [
                (owner, position - ends[owner - 1] if owner else position)
                for owner, position in zip(owners, positions, strict=True)
            ]
            if not in_bulk and all(map(_is_only_indexed, {type(sources[n]) for n in owners})):
                return (sources[owner][place] for owner, place in places)
            shares = defaultdict(list)
            for owner, place in places:
                shares[owner].append(place)
            streams = {n: stream_samples(sources[n], share, in_bulk) for n, share in shares.items()}
            return (next(streams[owner]) for owner in owners)
    return None


def _is_only_indexed(cls: type) -> bool:
    """Whether `stream_samples` would merely index it. A stream for each part takes longer."""
    is_registered = take.dispatch(cls) is not take.registry[object]
    return not (is_registered or issubclass(cls, Source) or may_be_composite(cls))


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
            f"{type_name(source)} returned {len(samples)} samples for {len(keys)} indices. "
            "Inside another dataset, a batched read must return one sample per index."
        )
    return samples


def _has_batched_read(source: Any) -> bool:
    """Whether it has a `__getitems__` to call. `Source`'s fits only `Source`'s `__getitem__`."""
    read = getattr(source, "__getitems__", None)
    if getattr(read, "__func__", None) is Source.__getitems__:
        return reads_like(source, Source)
    return bool(read)


class _TableRows(ColumnBacked):
    """Some rows of a table, which are read when they are indexed or collated."""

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
        return f"<{len(self)} rows of a {type_name(self._source)}, not yet read>"

    def collated(self, memory: Memory) -> Any:
        with suppress(NotATable):
            return self._table.batch(self._rows, memory)
        samples = read_samples(self._source, self._rows.tolist(), [NO_SAMPLE], in_bulk=True)
        return collate_into(samples, memory)


# By id, the datasets whose `__getitems__` has been seen to return samples, and something else.
_give_samples: WeakValueDictionary[int, Any] = WeakValueDictionary()
_give_batches: WeakValueDictionary[int, Any] = WeakValueDictionary()


def read_batched(dataset: Any, keys: list[Any]) -> Iterator[Any] | None:
    """One sample for each key, or None if they have to be read one by one."""
    if id(dataset) in _give_batches or not _goes_with_getitem(dataset):
        return None
    is_known = id(dataset) in _give_samples
    states = [] if is_known else global_states()
    try:
        result = dataset.__getitems__(keys)
    except NotImplementedError:
        result = None
    is_samples = isinstance(result, list) and len(result) == len(keys)
    if is_samples and not is_known and all(_is_column(each, len(keys)) for each in result):
        # `[images, labels]` of two samples looks like two samples. Another count tells them apart.
        others = keys[:1] if len(keys) > 1 else keys * 2
        with random_state_kept():
            is_samples = len(dataset.__getitems__(others)) == len(others)
    with suppress(TypeError):  # one that cannot be referred to weakly is judged each time
        (_give_samples if is_samples else _give_batches)[id(dataset)] = dataset
    if is_samples:
        return iter(list(result))
    for generator, state in zip(GLOBAL_GENERATORS.values(), states, strict=False):
        restore_state(generator, state)
    return None


def _goes_with_getitem(dataset: Any) -> bool:
    """Whether its `__getitems__` is its own, and no subclass has overridden only `__getitem__`."""
    for holder in (dataset, *type(dataset).__mro__):
        names = getattr(holder, "__dict__", {})
        if "__getitems__" in names or "__getitem__" in names:
            return "__getitems__" in names
    return False


def _is_column(value: Any, length: int) -> bool:
    if isinstance(value, dict):
        return all(_is_column(part, length) for part in value.values())
    return (isinstance(value, list) or getattr(value, "ndim", 0) > 0) and len(value) == length
