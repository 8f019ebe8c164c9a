"""The table that a trace becomes, or else the line that stopped the trace."""

from collections.abc import Iterator
from functools import partial
from os.path import basename
from traceback import walk_tb
from types import FunctionType
from typing import Any

import numpy as np
import torch

from seqloader.base.torch_internals import has_function_mode
from seqloader.batches.collate import default_collate
from seqloader.batches.containers import is_namedtuple
from seqloader.batches.memory import (
    HEAP,
    HELD_HEAP,
    STAY_IN_NUMPY,
    TORCH_DTYPES,
    Memory,
    held_tensor,
)
from seqloader.reading.composites import label_of
from seqloader.reading.tables import (
    OBJECTS,
    Column,
    Drawn,
    Layout,
    NotATable,
    Rows,
    Table,
    assemble,
    check_collates,
    draw_integers,
    holds_pictures,
    is_flat,
)
from seqloader.reading.tracing import edits, transforms  # noqa: F401  # for their operations
from seqloader.reading.tracing.arrays import DATA, is_long, rows_like, settled
from seqloader.reading.tracing.containers import opened
from seqloader.reading.tracing.datasets import sample_of
from seqloader.reading.tracing.functions import GuardedGlobals, StoppedAt, full_name, is_own
from seqloader.reading.tracing.graph import Array, Node, Program
from seqloader.reading.tracing.stacking import each_row, stacked
from seqloader.reading.tracing.stand_ins import value_of
from seqloader.reading.tracing.values import (
    NUMPY_SCALARS,
    PYTHON_DTYPES,
    Items,
    Stacked,
    Trace,
    seen_as,
    stop,
)
from seqloader.reading.verification import SAMPLES_COMPARED, verify

_MAX_REFUSALS = 16  # in a row, after which trying only wastes time


class TracedTable(Table):
    """A dataset whose batches are made by the program that its trace has recorded."""

    is_cheap = False  # workers must go on seeing the dataset as it was when they started

    def __init__(self, dataset: Any, trace: Trace, sample: object) -> None:
        outputs: list[tuple[Node, Column]] = []
        self.layout = _layout(trace, sample, outputs)
        for finish in trace.at_end:
            finish()
        self.ranges = tuple(trace.ranges)
        self.transforms, self.least_rows = trace.transforms, trace.least_rows
        self._dataset = dataset
        self._program = Program(trace.graph, outputs)
        if self._program.is_wasteful:
            stop("keeps only a small part of an array that a batch would have to copy whole")
        self._is_flat = is_flat(self.layout)
        self.refusals = 0  # in a row

    @property
    def length(self) -> int:  # type: ignore[override]
        return len(self._dataset)

    def batch(self, rows: Rows, memory: Memory) -> Any:
        if self.refusals >= _MAX_REFUSALS:
            raise NotATable("too many batches in a row have not fitted the trace")
        drawn = draw_integers(len(rows), self.ranges) if self.ranges else None
        self.refusals += 1
        arrays = self._program.run(rows, drawn, memory)
        self.refusals = 0
        if not self._is_flat:
            return assemble(self.layout, iter(arrays), memory)
        tensors = map(held_tensor if memory is HELD_HEAP else torch.from_numpy, arrays)
        layout = self.layout
        return list(tensors) if type(layout) is tuple else dict(zip(layout, tensors, strict=True))

    def rows_to_compare(self, count: int) -> Rows:
        """Some rows from all over that fit the trace. It raises `NotATable` unless most do."""
        rows = np.unique(np.arange(1, 2 * count, 2) * self.length // (2 * count))
        if self._refusal(rows) is None:
            return rows
        refusals = [self._refusal(row) for row in rows[:, None]]
        if 2 * refusals.count(None) <= len(rows):
            why = next(filter(None, refusals))
            raise NotATable(f"the samples of {label_of(self._dataset)} are not alike, as {why}")
        return rows[[each is None for each in refusals]]

    def _refusal(self, rows: Rows) -> str | None:
        try:
            self.read(rows, HEAP, np.zeros((len(rows), len(self.ranges)), np.int64))
        except NotATable as refusal:
            return str(refusal)
        return None

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[Array]:
        found = self._program.run(rows, drawn, memory)
        return [np.fromiter(e, OBJECTS, len(e)) if type(e) is list else e for e in found]


def traced_table(dataset: Any, key: object, trace: Trace) -> TracedTable:
    """A dataset as a table, for indices of the type of `key`. It may raise `NotATable`."""
    label = label_of(dataset)
    try:
        length = len(dataset)
    except Exception:  # with a sampler of its own, a dataset needs none
        length = 0
    if not (length and is_long(key)):
        raise NotATable(f"{label} has no length, or its indices are not 64-bit integers")
    example = _like(key, length // 2)  # a window at either end may be cut short
    trace.rely_on(torch.get_default_dtype)
    trace.rely_on(has_function_mode)
    if type(dataset).__dictoffset__:
        trace.rely_on_entry(dataset, "__getitems__")
    try:
        with np.errstate(divide="raise", over="raise", invalid="raise"):
            sample = sample_of(trace, dataset, rows_like(trace, example, trace.graph.rows))
            table = TracedTable(dataset, trace, sample)
    except Exception as error:  # by the stand-ins, or the user's own, which a sample will raise
        raise NotATable(f"tracing {label} stopped{_cause(error, trace.first_function)}") from None
    if not holds_pictures(table.layout):  # which are of use only to another trace
        keys = [_like(key, row) for row in table.rows_to_compare(SAMPLES_COMPARED).tolist()]
        draws = table.ranges if table.ranges or trace.may_hide_draws else None
        compare = partial(_compare, table, dataset, draws)
        compare(keys)
        if table.transforms:  # whose library may be patched in ways that no guard sees
            trace.for_each_epoch.watch_result(partial(compare, keys[:1]), None, equal=True)
    return table


def _compare(table: Table, dataset: Any, draws: tuple[int, ...] | None, keys: list[Any]) -> None:
    """Raise `NotATable` unless the table's batch for some keys is that of the dataset's samples."""
    check_collates(table.layout)
    fast = partial(table.batch, np.array(list(map(int, keys)), np.intp), HEAP)
    verify(fast, lambda: default_collate([dataset[key] for key in keys]), label_of(dataset), draws)


def _like(key: Any, row: int) -> object:
    """A row's number as an index of the same type as `key`."""
    return torch.tensor(row) if isinstance(key, torch.Tensor) else type(key)(row)


def _layout(trace: Trace, sample: Any, outputs: list[tuple[Node, Column]]) -> Layout:
    """The layout of what traced code has returned. Each leaf joins `outputs`."""
    sample = opened(value_of(sample))
    if isinstance(sample, dict):
        parts = sample.copy()
        parts.update({name: _layout(trace, part, outputs) for name, part in sample.items()})
        return parts
    if isinstance(sample, tuple | list):
        cls: Any = type(sample)
        items = [_layout(trace, part, outputs) for part in sample]
        return tuple.__new__(cls, items) if is_namedtuple(sample) else cls(items)
    outputs.append(_output(trace, sample))
    return outputs[-1][1]


def _output(trace: Trace, leaf: object) -> tuple[Node, Column]:
    graph, example = trace.graph, seen_as(leaf)
    is_number = type(example) in PYTHON_DTYPES or type(example) in NUMPY_SCALARS
    if isinstance(leaf, Items) and not (is_number or (leaf.as_array and type(example) in DATA)):
        return graph.add(list, leaf.node), Column(type(example), (), OBJECTS)  # for the collate
    if type(example) in (str, bytes):
        node = graph.add(lambda rows: [example] * len(rows), graph.rows)
        return node, Column(type(example), (), OBJECTS)
    if not (isinstance(leaf, Stacked) or is_number or type(example) in DATA):
        stop(f"returns {type(example).__name__}, which the default collate does not take")
    value = stacked(trace, settled(leaf))
    column = value.column
    is_collated = column.dtype in TORCH_DTYPES or column.dtype.kind in STAY_IN_NUMPY
    is_array = is_number or isinstance(example, np.ndarray | np.generic | torch.Tensor)
    if not (is_collated and (is_array or holds_pictures(column))):
        stop(f"returns {type(example).__name__} of dtype {column.dtype}")
    if (
        torch.is_tensor(example)
        and example.ndim in (4, 5)
        and not torch.stack([example] * 2).is_contiguous()
    ):
        stop("returns a tensor whose channels come last in memory, which torch's batch would keep")
    return graph.copy(each_row(value), column), column


def _cause(error: BaseException, first: FunctionType | None) -> str:
    """Where the user's own code was when the trace stopped, and what it did there."""
    calls = list(_calls(error))
    while isinstance(error, TypeError) and error.__context__ and any(_calls(error.__context__)):
        error = error.__context__  # the stand-ins that an `except` names have caused the other
        calls[-1:] = _calls(error)
    what = str(error) if isinstance(error, NotATable) else f"it raises {error!r}"
    if not any(is_own(function) for function, _ in calls):
        if first is None:
            if calls and calls[0][0].__name__ != "__getitem__":  # a library's function, mapped
                what = f"it calls {full_name(calls[0][0])}"
            return f", as {what}"
        calls.insert(0, (first, first.__code__.co_firstlineno))  # it has returned by now
    last = max(place for place, (function, _) in enumerate(calls) if is_own(function))
    (function, line), *deeper = calls[last:]
    what = f"it calls {full_name(deeper[0][0])}" if deeper else what
    return f" at {basename(function.__code__.co_filename)}:{line}, as {what}"


def _calls(error: BaseException) -> Iterator[tuple[FunctionType, int]]:
    """Each followed function that the error has come through, and its line."""
    for frame, line in walk_tb(error.__traceback__):
        if isinstance(names := frame.f_globals, GuardedGlobals):
            yield names.function, line
    if isinstance(error, StoppedAt):
        yield error.function, error.line
