"""One dataset inside another.

A dataset with a `__getitem__` in Python is followed like any function. Our stages and seqtools'
views say what they are made of, so the trace passes through them to their functions and sources.
One that has a table of its own, such as a `ConcatDataset` or an `ArrayDataset`, is read by that.
"""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset

from seqloader.base.stdlib import attributes_of
from seqloader.batches.containers import children, rebuild
from seqloader.batches.memory import HEAP
from seqloader.orders.order import Order
from seqloader.reading.composites import (
    Forwarded,
    Gathered,
    Mapped,
    Node,
    Zipped,
    label_of,
    structure_of,
    unwrapped,
)
from seqloader.reading.tables import OBJECTS, Column, Layout, Table
from seqloader.reading.take import has_registered_reader, reads_in_bulk
from seqloader.reading.tracing import graph
from seqloader.reading.tracing.arrays import DATA, example_for, is_long, rows_like
from seqloader.reading.tracing.containers import items_from
from seqloader.reading.tracing.functions import call
from seqloader.reading.tracing.indexing import positions
from seqloader.reading.tracing.objects import get_item
from seqloader.reading.tracing.stacking import check_range
from seqloader.reading.tracing.stand_ins import exposed
from seqloader.reading.tracing.values import Held, PerRow, Stacked, Trace, operation, stop

_CONTAINERS = (*DATA, list, tuple, dict, range)


@operation(operator.getitem)
def _get_item(trace: Trace, container: object, key: object) -> Any:
    is_dataset = isinstance(container, Held) and type(container.example) not in _CONTAINERS
    if not (is_dataset and isinstance(key, PerRow) and is_long(key.example)):
        return get_item(trace, container, key)
    assert isinstance(container, Held)
    key.is_testable = True  # it is that dataset's index
    dataset = unwrapped(container.example)
    if structure_of(dataset) and (isinstance(dataset, ConcatDataset) or _is_view(dataset)):
        return sample_of(trace, dataset, key)
    found = _from_table(trace, dataset, key)
    return get_item(trace, container, key) if found is None else found


def _is_view(dataset: object) -> bool:
    return isinstance(dataset, Node) or not isinstance(dataset, Dataset)


def sample_of(trace: Trace, dataset: Any, key: Any) -> Any:
    """A dataset's sample as a batch stage would read it."""
    dataset = unwrapped(dataset)
    if has_registered_reader(dataset):
        stop(f"reads {label_of(dataset)}, which has a reader registered with take")
    if not (isinstance(key, PerRow) and is_long(key.example)):
        stop(f"gives {label_of(dataset)} an index that is not an integer")
    key.is_testable, structure = True, structure_of(dataset)
    if not isinstance(structure, Forwarded | Gathered | Mapped | Zipped):
        if (found := _from_table(trace, dataset, key)) is not None:
            return found
        if reads_in_bulk(dataset):
            stop(f"reads {label_of(dataset)}, which has a __getitems__ of its own")
        return get_item(trace, trace.hold(dataset), key)
    if not isinstance(dataset, Node):  # which never changes
        for name in list(attributes_of(dataset)):
            trace.rely_on(getattr, dataset, name)
    if _is_view(dataset):  # which hands on Python's integers, counted from the start
        rows = positions(trace, key)
        trace.graph.once(check_range, rows, 0, len(dataset) - 1)
        key = rows_like(trace, int(key.example), rows)
    if isinstance(structure, Gathered):
        key = _gathered(trace, structure.indexes, key)
    if isinstance(structure, Mapped) and structure.function is None:
        stop(f"reads through {label_of(dataset)}, which runs on each sample")
    items = [sample_of(trace, source, key) for source in structure.sources]
    if isinstance(structure, Mapped):
        return call(trace, trace.hold(structure.function), *items)
    if not isinstance(structure, Zipped):
        return items[0]
    fields = tuple(map(exposed, items))
    return fields if structure.names is None else dict(zip(structure.names, fields, strict=True))


def _gathered(trace: Trace, indexes: object, key: PerRow) -> Any:
    if not isinstance(indexes, Order):
        return get_item(trace, trace.hold(indexes), key)
    node = trace.graph.add(indexes.at, positions(trace, key))
    return rows_like(trace, indexes[int(key.example)], node)


def _from_table(trace: Trace, dataset: object, key: PerRow) -> Any:
    """The sample of a dataset that has a table of its own. It is None for any other."""
    if type(dataset) in _CONTAINERS or (table := trace.builder.part(dataset, key.example)) is None:
        return None
    trace.may_be_kept = False  # a table holds for one epoch
    if not table.is_composable:
        stop(f"reads {label_of(dataset)}, whose single samples differ from its batches")
    rows, drawn = positions(trace, key), trace.draws(table.ranges)
    arrays = trace.graph.add(lambda rows, drawn: table.read(rows, HEAP, drawn), rows, drawn)
    return _sample(trace, table.layout, arrays, enumerate(_one_row(table, int(key.example))))


def _one_row(table: Table, row: int) -> list[graph.Array]:
    drawn = np.zeros((1, len(table.ranges)), np.int64) if table.ranges else None
    return table.read(np.array([row]), HEAP, drawn)


def _sample(
    trace: Trace, layout: Layout, arrays: graph.Node, examples: Iterator[tuple[int, graph.Array]]
) -> Any:
    if not isinstance(layout, Column):
        if type(layout) not in (tuple, list, dict):
            stop(f"reads samples of type {type(layout).__name__} from another dataset")
        parts = (children(layout) or {}).items()
        return rebuild(layout, {k: exposed(_sample(trace, v, arrays, examples)) for k, v in parts})
    number, array = next(examples)
    node = trace.graph.add(operator.itemgetter(number), arrays)
    if layout.dtype is OBJECTS:
        return items_from(trace, array[0], list, node)
    found = Stacked(trace, example_for(layout, array[0]), layout, lambda: node)
    found.is_borrowed = True
    return found
