"""`take`: reading many samples at once, through every composite down to the data.

A dataset that turns out to be arrays is read by the batch, as a `Table`. Any other is read by
sample: the positions pass through each composite once, and end in a `__getitems__` or in a loop.

Outside our stages we make only the calls that torch makes, in its order, so the parts of a
`ConcatDataset` are indexed. A read of a stage has `in_bulk`, and so uses any `__getitems__` below.
"""

from collections.abc import Iterator, MutableSequence, Sequence
from contextlib import suppress
from functools import singledispatch
from operator import itemgetter
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset, TensorDataset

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
from seqloader.reading.composite_tables import (
    GatheredTable,
    LazyJoinedTable,
    joined_table,
    zipped_table,
)
from seqloader.reading.composites import (
    MANY_PARTS,
    Forwarded,
    Gathered,
    Joined,
    Mapped,
    Node,
    Regrouped,
    Routed,
    Wrapper,
    Zipped,
    label_of,
    may_be_composite,
    reads_like,
    structure_of,
    unwrapped,
)
from seqloader.reading.mapped_files import ARRAYS
from seqloader.reading.tables import (
    NotATable,
    Rows,
    Table,
    array_table,
    as_rows,
    check_collates,
    tensor_table,
)
from seqloader.reading.verification import Watcher

# One cell, holding the position in its batch of the sample that is being read.
Cursor = MutableSequence[int]
NO_SAMPLE = -1
# By id, the datasets whose `__getitems__` has been seen to return samples, and something else.
_give_samples: WeakValueDictionary[int, Any] = WeakValueDictionary()
_give_batches: WeakValueDictionary[int, Any] = WeakValueDictionary()


@extension_point
@singledispatch
def take(source: Any, indices: Sequence[Any]) -> Sequence[Any]:
    """Read the samples at `indices`, as one sequence.

    The read passes through stages, seqtools views and torch's composite datasets, to whatever has
    a `__getitems__`. If it finds only arrays there, the result is a lazy view, which
    `default_collate` stacks with one copy per column. Register a type with `@take.register(cls)`
    to read many of its samples in one call, wherever it occurs.

    >>> take("abcd", [3, 0])
    ['d', 'a']
    """
    table = as_table(source)
    rows = None if table is None else as_rows(indices)
    if table is None or rows is None or rows.min() < -table.length or rows.max() >= table.length:
        samples: Sequence[Any] = read_samples(source, indices, [NO_SAMPLE], in_bulk=True)
        return samples
    return _TableRows(source, table, rows.copy())


@singledispatch
def table_of(dataset: Any, found: "TableBuilder") -> Table | None:
    """A dataset that is not a composite, as a table. Ours and other libraries' register here.

    It gives None for a dataset that it does not know, and raises `NotATable` for one that will not
    do. `found` is the builder that asks. A handler calls its `watch` with each object whose
    attributes the table relies on, and its `build` for a dataset inside this one.
    """
    return None


@singledispatch
def is_plain_data(dataset: object) -> bool:
    """Whether reading it runs none of the user's code, so that nobody can tell how it is read."""
    return type(dataset) is torch.Tensor or type(dataset) in ARRAYS


@singledispatch
def lends_batched_read(owner: object, dataset: object) -> bool:
    """Whether `owner`'s `__getitems__` is to be called for `dataset`, which has or forwards it."""
    return True


@table_of.register(np.ndarray)
@table_of.register(torch.Tensor)
def _table_of_array(array: Any, found: "TableBuilder") -> Table | None:
    if not is_plain_data(array):
        return table_of.dispatch(object)(array, found)
    is_tensor = isinstance(array, torch.Tensor)
    return table_or_refusal(array, tensor_table(array) if is_tensor else array_table(array))


def table_or_refusal(data: object, table: Table | None) -> Table:
    """The table that some plain data has given. If it gave none, this raises `NotATable`."""
    if table is None:
        raise NotATable(
            f"{label_of(data)} is empty, needs gradients, or is not numbers or text of one shape "
            "in CPU memory"
        )
    return table


class TableBuilder(Watcher):
    """Makes a table of plain data and of composites of it. `Recognition` knows of more."""

    is_tracing = False  # whether the dataset that it asks about lies inside one that is traced

    def build(self, dataset: Any) -> Table:
        """A table whose batches are what the default collate would make, or raise `NotATable`."""
        table = self._of(dataset)
        check_collates(table.layout)
        return table

    def part(self, dataset: Any, key: object) -> Table | None:
        """The table of a dataset that a trace indexes by keys like `key`. None is to follow it."""
        return self._of(dataset)

    def _of(self, dataset: Any) -> Table:
        dataset = unwrapped(dataset)
        if has_registered_reader(dataset):
            raise NotATable(f"{label_of(dataset)} has a reader registered with take, which is used")
        if isinstance(dataset, TensorDataset) and reads_like(dataset, TensorDataset):
            tables = [self._of(tensor) for tensor in dataset.tensors]
            self.watch(dataset)
            return zipped_table(tables, None, len(dataset), label_of(dataset))
        if isinstance(structure := structure_of(dataset), Regrouped):
            return cast(Table, structure.table())
        if not isinstance(structure, Routed):
            return self._of_leaf(dataset)
        table = self._of_composite(dataset, structure)
        if isinstance(dataset, Subset | ConcatDataset | StackDataset):
            live = [structure.indexes] if isinstance(structure, Gathered) else []
            if isinstance(structure, Joined) and isinstance(table, LazyJoinedTable):
                live = [structure.sources, structure.ends]
            self.watch(dataset, live=live)
        return table

    def _of_composite(self, dataset: Any, structure: Routed) -> Table:
        if isinstance(structure, Joined) and len(structure.sources) > MANY_PARTS:
            with suppress(NotATable):  # unless the first is arrays, each is looked at below
                return LazyJoinedTable(structure, TableBuilder._of_part)
        if isinstance(structure, Mapped):
            return self._of_map(dataset)
        tables, key_type = self._of_sources(dataset, structure)
        label = label_of(dataset)
        if isinstance(dataset, Subset):  # torch indexes a stage, but passes other reads on
            forwards_reads = not isinstance(dataset.dataset, Node | Wrapper)
        else:
            is_selection = isinstance(structure, Forwarded | Gathered)
            forwards_reads = is_selection and isinstance(dataset, Node)
        if not (forwards_reads or all(table.is_composable for table in tables)):
            raise NotATable(f"{label} takes single rows, whose dtypes differ in the numpy format")
        match structure:
            case Gathered():
                return GatheredTable(structure, tables[0], label, key_type)
            case Zipped():
                return zipped_table(tables, structure.names, len(dataset), label)
            case Joined():
                return joined_table(structure, tables, label)
        return tables[0]

    def _of_sources(self, dataset: Any, structure: Routed) -> tuple[list[Table], type | None]:
        """The tables of its sources, and the type of the indices that they rely on it to give."""
        return [self._of(source) for source in structure.sources], None

    @staticmethod
    def _of_part(dataset: Any) -> tuple[Table, Watcher]:
        builder = TableBuilder()
        return builder._of(dataset), builder

    def _of_leaf(self, dataset: Any) -> Table:
        if (table := self._registered(dataset)) is not None:
            return table
        if _has_batched_read(dataset):
            raise NotATable(f"{label_of(dataset)} has a __getitems__ of its own, which is used")
        return self._of_other(dataset)

    def _registered(self, dataset: Any) -> Table | None:
        if str(type(dataset).__module__).startswith(tuple(PLUGINS)):
            import_plugin(type(dataset))  # even if we have no use for it, forked workers will
        return table_of(dataset, self) if self._may_be_table(dataset) else None

    def _of_other(self, dataset: Any) -> Table:
        raise NotATable(
            f"{label_of(dataset)} is not an array, so its __getitem__ runs for each sample"
        )

    def _may_be_table(self, dataset: object) -> bool:
        return is_plain_data(dataset)  # the others' tables read samples as they are made

    def _of_map(self, dataset: Any) -> Table:
        raise NotATable(f"{label_of(dataset)} runs on each sample")


def as_table(dataset: Any) -> Table | None:
    """A dataset as a table, if it is nothing but arrays."""
    try:
        return TableBuilder().build(dataset)
    except NotATable:
        return None


def has_registered_reader(source: object) -> bool:
    """Whether a user has registered its class with `take`."""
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
        if isinstance(structure := structure_of(source), Gathered | Zipped):
            return _as_torchs_getitems(structure, keys, cursor, in_bulk)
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
    """One sample for each key. A `__getitems__` is called now, and a `__getitem__` only when due.

    So random draws keep their order. Generators, unlike `map`, turn a stray StopIteration into an
    error rather than a short batch.
    """
    source = unwrapped(source)
    if read := _registered_reader(source):
        samples: Sequence[Any] = _whole(read(source, list(keys)), keys, source)
        return iter(samples)
    stream = _through_composite(source, keys, in_bulk)
    if stream is None and in_bulk and _has_batched_read(source):
        stream = _read_batched(source, list(keys))
    return stream or (source[key] for key in keys)


def _registered_reader(source: object) -> Handler | None:
    reader = take.dispatch(type(source))
    return None if reader is take.registry[object] else reader


def _as_torchs_getitems(structure: Routed, keys: Any, cursor: Cursor, in_bulk: bool) -> Any:
    """What a `Subset` or a `StackDataset` gives, which reads each source's share whole."""
    shares, sources = structure.route(keys), structure.sources
    if isinstance(structure, Gathered):  # which hands on whatever its source gives
        return read_samples(sources[0], shares[0].positions, cursor, in_bulk)
    items = [
        iter(_whole(read_samples(sources[n], its, cursor, in_bulk), its, sources[n]))
        for n, its, _ in shares
    ]
    return list(structure.combine(keys, shares, items))


def _through_composite(source: Any, keys: Any, in_bulk: bool) -> Iterator[Any] | None:
    """`stream_samples` for a composite or for plain data, or None if it has to be indexed."""
    if (structure := structure_of(source)) is None:
        is_batched = hasattr(type(source), "__getitems__") and is_plain_data(source)
        return iter(source.__getitems__(keys)) if is_batched else None
    if not isinstance(structure, Routed | Regrouped):
        return None
    # torch's datasets pass a key on as it is. seqtools' views would refuse a tensor.
    if (positions := _positions(keys, len(source), not isinstance(source, Dataset))) is None:
        return None
    if isinstance(structure, Regrouped):
        return iter(structure.read(np.array(positions)))
    sources = structure.sources
    if isinstance(structure, Joined) and not in_bulk:  # a stream for each part would take longer
        owners, ends = structure.owners(positions), structure.ends
        if all(map(_is_only_indexed, set(map(type, map(sources.__getitem__, owners))))):
            pairs = zip(owners, positions, strict=True)
            return (sources[n][key - ends[n - 1] if n else key] for n, key in pairs)
    shares = structure.route(positions)
    items = [stream_samples(sources[n], its, in_bulk) for n, its, _ in shares]
    return structure.combine(positions, shares, items)


def _is_only_indexed(cls: type) -> bool:
    """Whether `stream_samples` would merely index a dataset of that class."""
    is_registered = any(f.dispatch(cls) is not f.registry[object] for f in (take, is_plain_data))
    return not (is_registered or may_be_composite(cls))


def _positions(keys: Any, length: int, convert: bool) -> list[int] | None:
    """The keys as plain integers, or None if the source itself has to judge one of them."""
    if set(map(type, keys)) != {int}:
        rows = as_rows(keys) if convert else None
        if rows is None:
            return None
        keys = rows.tolist()
    return list(keys) if min(keys) >= 0 and max(keys) < length else None


def _whole(samples: Any, keys: Sequence[Any], source: object) -> Any:
    if len(samples) != len(keys):
        raise ValueError(
            f"{type_name(source)} returned {len(samples)} samples for {len(keys)} indices. "
            "Inside another dataset, a read of several indices must return one sample per index."
        )
    return samples


def _has_batched_read(source: object) -> bool:
    read = getattr(source, "__getitems__", None)
    return bool(read) and lends_batched_read(getattr(read, "__self__", None), source)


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


def _read_batched(dataset: Any, keys: list[Any]) -> Iterator[Any] | None:
    """One sample for each key from a `__getitems__`, or None if the dataset has to be indexed.

    torch hands its result to `collate_fn` as it is, so some datasets return a ready batch there.
    """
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


def _goes_with_getitem(dataset: object) -> bool:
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
