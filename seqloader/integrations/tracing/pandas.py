"""pandas' frames and series in traced code, by `iloc`, `loc`, `iat`, `at` and `[]`.

Each batch reads the frame afresh through pandas' public methods, so an edit shows at once. Which
columns a key chooses is seen by applying it to a series of the columns' numbers.
"""

import operator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from seqloader.reading.tables import Column, NotATable
from seqloader.reading.tracing.arrays import (
    batched,
    column_for,
    constant,
    example_of,
    is_per_row,
    methods,
    outline,
    rows_like,
    settled,
    shared,
    to_numpy,
)
from seqloader.reading.tracing.containers import items_from, objects_of
from seqloader.reading.tracing.conversions import converted
from seqloader.reading.tracing.graph import Array, Node
from seqloader.reading.tracing.indexing import positions, window
from seqloader.reading.tracing.shapes import ask
from seqloader.reading.tracing.stacking import check_range, stacked
from seqloader.reading.tracing.stand_ins import exposed, perform
from seqloader.reading.tracing.values import (
    MAX_LENGTH,
    Held,
    PerRow,
    Shared,
    Stacked,
    Trace,
    Value,
    operation,
    size_in_memory,
    stop,
)

_TABLES = (pd.DataFrame, pd.Series)
_BY_POSITION = {"iloc": True, "iat": True, "loc": False, "at": False}
_ALL = slice(None)
_LEAST_ROWS = 4  # pandas takes longer over a batch's call than over a few single ones


@outline.register(pd.DataFrame)
def _outline_of_frame(frame: pd.DataFrame) -> object:
    is_usual = type(frame) is pd.DataFrame and frame.columns.nlevels == frame.index.nlevels == 1
    return (len(frame), frame.columns.tolist()) if is_usual else None


@outline.register(pd.Series)
def _outline_of_series(series: pd.Series) -> object:
    is_usual = type(series) is pd.Series and series.index.nlevels == 1
    return (len(series), series.dtype) if is_usual else None


@size_in_memory.register(pd.DataFrame)
@size_in_memory.register(pd.Series)
def _size_of_table(table: Any) -> float:
    return float(table.size * 16)  # some cells are text


class _Indexer(Value):
    """A table's `iloc` or the like."""

    def __init__(self, table: Value, name: str) -> None:
        super().__init__(table.trace, getattr(table.example, name))
        self.table = table
        self.name = name


class _Cells(Stacked):
    """Some columns of a sample's row, or of its window of rows. They are read when needed.

    `chosen` is a series of the columns' numbers by label, or one number, or None for a series.
    """

    is_borrowed = True

    def __init__(self, example: Any, table: Shared, rows: Node, chosen: Any, length: int) -> None:
        column = Column(type(example), example.shape, to_numpy(example).dtype)
        super().__init__(table.trace, example, column, self._read)
        self.table, self.rows, self.chosen = table, rows, chosen
        self.length = length  # of the window, or 0 for one row
        graph = self.trace.graph
        graph.once(_check_rows, table.node, rows)
        if isinstance(chosen, pd.Series):  # a row has the dtype that all the columns fit in
            graph.once(_check_dtypes, table.node, tuple(table.example.dtypes))

    def _read(self) -> Node:
        graph, table, dtype = self.trace.graph, self.table, self.dtype
        if not isinstance(self.chosen, pd.Series):
            return graph.add(_column_reader(table.example, self.chosen), table.node, self.rows)
        numbers, shape = self.chosen.tolist(), self.shape
        is_whole = numbers == list(range(table.example.shape[1]))

        def read(frame: pd.DataFrame, rows: Array) -> Array:
            block = frame.take(rows.ravel())
            block = block if is_whole else block.take(numbers, axis=1)
            return block.to_numpy(dtype).reshape(len(rows), *shape)  # type: ignore[no-any-return]

        return graph.add(read, table.node, self.rows)


def _check_rows(table: Any, rows: Array) -> None:
    if not -len(table) <= rows.min() <= rows.max() < len(table):
        raise NotATable("an index is out of range, or a window runs past the end")


def _check_dtypes(frame: pd.DataFrame, expected: tuple[object, ...]) -> None:
    if tuple(frame.dtypes) != expected:
        raise NotATable("a column has another dtype")


def _column_reader(table: Any, number: int | None) -> Any:
    """A function from a table and some rows to the values of one column, or of a series, there."""
    pick = (lambda each: each) if number is None else operator.itemgetter(table.columns[number])
    expected = pick(table).dtype

    def read(found: Any, rows: Array) -> Array:
        if (series := pick(found)).dtype != expected:
            raise NotATable("a column has another dtype")
        if isinstance(expected, np.dtype):
            return series.to_numpy().take(rows)  # type: ignore[no-any-return]
        taken = series.array.take(rows.ravel())
        if taken.isna().any():
            raise NotATable("a value is missing")
        return np.asarray(taken).reshape(rows.shape)

    return read


def _cells(result: Any, table: Shared, rows: Node, chosen: Any, length: int) -> Any:
    """The value for which pandas gives `result`."""
    trace = table.trace
    if length or isinstance(chosen, pd.Series):
        if type(result) not in _TABLES:
            stop("reads from a frame whose labels are not unique")
        return _Cells(result, table, rows, chosen, length)
    read = _column_reader(table.example, chosen)
    own = read(table.example, np.zeros(1, np.intp))
    if not (isinstance(result, np.number | np.bool_) and own.dtype.kind in "biuf"):
        return items_from(trace, result, lambda *given: list(read(*given)), table.node, rows)
    return converted(result, rows_like(trace, own[0], trace.graph.add(read, table.node, rows)))


def _numbered(table: Any) -> Any:
    is_frame = isinstance(table, pd.DataFrame)
    return pd.Series(np.arange(table.shape[1]), table.columns) if is_frame else None


def _chosen(columns: Any, key: Any, by_position: bool) -> Any:
    constant(key)
    if type(key) is slice and key == _ALL:
        return columns
    if not isinstance(columns, pd.Series):
        stop("takes a column of something that has only one")
    return (columns.iloc if by_position else columns.loc)[key]


def _by_label(table: Any, labels: list[Any]) -> Array:
    index = table.index
    if type(index) is pd.RangeIndex and type(labels[0]) is int:  # as `get_indexer` is slow
        return np.fromiter(map(range(index.start, index.stop, index.step).index, labels), np.intp)
    if (found := index.get_indexer(labels)).min() < 0:
        raise NotATable("a label is missing")
    return found  # type: ignore[no-any-return]


def _check_numbered(table: Any) -> None:
    if not table.index.equals(pd.RangeIndex(len(table))):
        raise NotATable("a slice of labels is taken from a table whose labels are not positions")


def _rows(table: Shared, key: Any, by_position: bool) -> tuple[Node, int]:
    """The positions that a sample's key chooses, and how many if it is a window."""
    trace, graph = table.trace, table.trace.graph
    if type(key) is slice:
        if not by_position:  # which includes its end
            graph.once(_check_numbered, table.node)
            key = slice(key.start, perform(trace, operator.add, key.stop, 1), key.step)
        base, scale, offset, length, step = window(trace, key)
        graph.once(check_range, base, 0, len(table.example))
        steps = np.arange(offset, offset + length, step)
        return graph.add(lambda starts: starts[:, None] * scale + steps, base), len(steps)
    if not (isinstance(key, PerRow) and isinstance(key.example, int | np.integer | str)):
        stop("takes several rows of a table, or takes one by something that is not an integer")
    if by_position:
        return positions(trace, key), 0
    return graph.once(_by_label, table.node, objects_of(key)), 0


def _select(table: Value, key: Any, by_position: bool, real: Any) -> Any:
    """`real(table, key)`, which indexes the rows and then perhaps the columns."""
    table, key = settled(table), settled(key)
    table.trace.least_rows = _LEAST_ROWS
    if not is_per_row([table, key]):
        return shared(table.trace, real, table, key)
    first, second = key if type(key) is tuple else (key, _ALL)
    if isinstance(table, Shared):
        rows, length = _rows(table, first, by_position)
        chosen = _chosen(_numbered(table.example), second, by_position)
        return _cells(real(table.example, example_of(key)), table, rows, chosen, length)
    if not isinstance(table, _Cells):
        stop("indexes a series or a frame that it has computed")
    constant(first)
    rows, length = table.rows, table.length
    if not length:
        second = first
    elif by_position and type(first) in (int, slice):
        rows = table.trace.graph.add(lambda all_rows: all_rows[:, first], rows)
        length = len(range(length)[first]) if type(first) is slice else 0
        if not length and type(key) is tuple and type(second) is not int:
            stop("takes some columns of one row of a window")
    elif type(first) is not slice or first != _ALL:
        stop("takes rows of a window by their labels")
    chosen = _chosen(table.chosen, second, by_position)
    return _cells(real(table.example, key), table.table, rows, chosen, length)


def _locate(trace: Trace, indexer: Value, key: object) -> Any:
    if not isinstance(indexer, _Indexer):
        stop("uses an indexer that was taken from a table beforehand")
    name = indexer.name
    return _select(indexer.table, key, _BY_POSITION[name], lambda each, it: getattr(each, name)[it])


for _name in _BY_POSITION:
    operation(getattr(pd.DataFrame, _name))(lambda trace, table, it=_name: _Indexer(table, it))
    operation(type(getattr(pd.Series([0]), _name)).__getitem__)(_locate)


@operation(pd.DataFrame.__getitem__, pd.Series.__getitem__)
def _get_item(trace: Trace, table: Value, key: object) -> Any:
    key = settled(key)
    if type(key) is tuple:
        stop("indexes a table by a tuple")
    if type(key) is slice:
        by_position = not any(isinstance(each, str) for each in example_of([key.start, key.stop]))
        return _select(table, key, by_position, operator.getitem)
    if isinstance(table.example, pd.Series):
        return _select(table, key, False, operator.getitem)
    constant(key)
    return _select(table, (_ALL, key), False, lambda frame, both: frame[both[1]])


@operation(pd.DataFrame.__getattr__)
def _get_attribute(trace: Trace, table: Value, name: str) -> Any:
    labels = table.example.columns if table.example.ndim > 1 else table.example.index
    if name.startswith("_") or name not in labels:
        stop(f"reads {name} from a {type(table.example).__name__}")
    return _get_item(trace, table, name)


@batched(pd.Series.drop, pd.DataFrame.drop)
def _drop(
    result: Any, cells: Value, labels: Any = None, *, axis: Any = 0, columns: Any = None
) -> Any:
    constant(labels, axis, columns)
    is_of_columns = (labels is None) != (axis in (1, "columns"))
    if not isinstance(cells, _Cells) or bool(cells.length) != is_of_columns:
        stop("drops rows from a window")
    chosen = cells.chosen.drop(columns if labels is None else labels)
    return _cells(result, cells.table, cells.rows, chosen, cells.length)


@batched(*methods("values to_numpy astype", *_TABLES))
def _numbers(result: Any, table: Value, /, dtype: object = None, *, copy: object = None) -> Any:
    constant(dtype, copy)
    kinds = {each.kind for each in table.example.dtypes} if table.example.ndim > 1 else set()
    if type(result) not in (np.ndarray, *_TABLES) or (result.ndim > 1 and type(dtype) is dict):
        stop("takes values of one of pandas' own dtypes")
    if len(kinds) > 1 and to_numpy(result).dtype.kind in "iu":
        stop("casts columns of several kinds to integers")
    found = converted(array := to_numpy(result), table)
    found = found.like(result, replace(column_for(array), row_type=type(result)))
    found.is_borrowed = True
    return found


def _each(trace: Trace, row: Value, as_python: bool) -> list[Any]:
    """A row's values in turn. Numbers come as Python's, unless they lie among other objects."""
    if not isinstance(row, _Cells) or row.length:
        stop("goes through a column")
    values = [_select(row, n, True, lambda each, n: each.iloc[n]) for n in range(row.shape[0])]
    as_python |= row.dtype != object
    for place, value in enumerate(values):
        trace.count_steps()
        if as_python and isinstance(value, Stacked):
            values[place] = converted(value.example.item(), value)
    return list(map(exposed, values))


operation(pd.Series.__iter__)(lambda trace, row: iter(_each(trace, row, as_python=False)))
operation(pd.Series.to_dict)(
    lambda trace, row: dict(zip(row.example.index, _each(trace, row, as_python=True), strict=True))
)


@batched(pd.Series.tolist)
def _to_list(result: list[object], series: Value, /) -> Any:
    found = stacked(series.trace, series)
    if found.dtype.kind not in "biuf":
        stop("makes a list of a series that holds more than numbers")
    return items_from(series.trace, result, np.ndarray.tolist, found.node)


@operation(pd.DataFrame.columns)
def _columns(trace: Trace, frame: Value) -> Any:
    """The labels, which `settled` has made a guard of."""
    if not isinstance(frame := settled(frame), Shared):
        stop("reads the columns of a sample's window")
    return trace.hold(frame.example.columns)


def _of_labels(method: Any, trace: Trace, labels: Value, *arguments: Any) -> Any:
    """An index never changes, so what its methods give for constants is constant."""
    constant(arguments := settled(arguments))
    if not isinstance(labels, Held) or len(labels.example) > MAX_LENGTH:
        stop("reads from a long index")
    found = method(labels.example, *arguments)
    if method is pd.Index.__iter__:
        return map(exposed, map(trace.hold, found))
    return trace.hold(found)


for _method in methods("__iter__ __len__ __getitem__ __contains__ get_loc tolist", pd.Index):
    operation(_method)(partial(_of_labels, _method))
for _question in methods("shape ndim size __len__", *_TABLES):
    operation(_question)(partial(ask, _question))
