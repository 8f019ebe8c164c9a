"""HDF5 files in traced code. A batch's whole rows take as few calls as an `ArrayDataset`'s do."""

import math
import operator
from dataclasses import replace
from typing import Any

import h5py

from seqloader.arrays.foreign import ForeignRows
from seqloader.batches.memory import TORCH_DTYPES, native
from seqloader.reading.tables import within
from seqloader.reading.tracing.arrays import column_for, is_long, settled
from seqloader.reading.tracing.graph import Array, filled
from seqloader.reading.tracing.indexing import indexed_by_row, positions
from seqloader.reading.tracing.values import (
    Held,
    PerRow,
    Stacked,
    Trace,
    Value,
    is_plain,
    operation,
    size_in_memory,
    stop,
)

_ALL = slice(None)


size_in_memory.register(h5py.HLObject, lambda member: math.inf)  # its file is held open


def _held(value: Value, *classes: type) -> Any:
    if not (isinstance(value, Held) and type(value.example) in classes):
        stop(f"reads from a {type(value.example).__name__} of the sample's, or from a subclass")
    return value.example


@operation(h5py.Group.__getitem__, h5py.Group.get)
def _member(trace: Trace, group: Value, name: object) -> Any:
    if type(name) is not str:
        stop("looks up a member of an HDF5 file that differs from sample to sample")
    found = _held(group, h5py.Group, h5py.File)
    return trace.hold(trace.rely_on(operator.getitem, found, name, equal=True))


for _name in ("shape", "dtype", "ndim"):
    operation(vars(h5py.Dataset)[_name])(
        lambda trace, value, name=_name: trace.rely_on(
            getattr, _held(value, h5py.Dataset), name, equal=True
        )
    )


@operation(h5py.Dataset.__len__, h5py.Dataset.len)
def _length(trace: Trace, value: Value) -> Any:
    return trace.rely_on(len, _held(value, h5py.Dataset), equal=True)


@operation(h5py.Dataset.__getitem__)
def _read(trace: Trace, value: Value, key: object) -> Any:
    dataset, key = _held(value, h5py.Dataset), settled(key)
    first, *others = key if type(key) is tuple and key else [key]
    is_numbers = native(dataset.dtype) in TORCH_DTYPES
    is_row = isinstance(first, PerRow) and is_long(first.example) and is_plain(first.example)
    if not (is_numbers and is_row and all(each is ... or each == _ALL for each in others)):
        found = indexed_by_row(value, [first, *others])  # so that no more is read than is kept
        found.is_borrowed = False
        return found
    trace.rely_on(getattr, dataset, "shape", equal=True)
    reader, length = ForeignRows(dataset), len(dataset)
    example = dataset[(first.example, *others)]

    def read(rows: Array, out: Array | None) -> Array:
        return filled(out, reader.select_rows(within(rows, length)))

    column = replace(column_for(example), dtype=native(dataset.dtype))
    node = trace.graph.fill(read, positions(trace, first), column=column)
    return Stacked(trace, example, column, lambda: node)
