"""A Hugging Face `Dataset` in the torch or numpy format, read straight from its Arrow table.

Under the default collate it is read by the batch, if its lists are of one length. Otherwise each
column is still read once for each batch, and cut into the samples that `datasets` would give.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from seqloader.base import versions
from seqloader.batches.collate import default_collate
from seqloader.batches.memory import HEAP, Memory
from seqloader.batches.padding import LABELS
from seqloader.integrations.library_internals import row_numbers_of
from seqloader.reading.arrow import ArrowColumn, is_list, is_text
from seqloader.reading.composites import reads_like
from seqloader.reading.fields import stored_column
from seqloader.reading.recognition import Recognition, quicker_copy, spread_rows
from seqloader.reading.tables import (
    OBJECTS,
    Column,
    Drawn,
    NotATable,
    Rows,
    Table,
    as_rows,
    check_collates,
    within,
)
from seqloader.reading.take import table_of
from seqloader.reading.verification import verify
from seqloader.text.documents import TOKENS, viewed

_NAME = "the Hugging Face Dataset"
# What both formats cast to, by numpy's kind.
_DTYPES = {"i": np.int64, "u": np.int64, "f": np.float32, "b": np.bool_, "O": object}
if _reason := versions.why_too_old("datasets", "reading from Arrow"):
    raise ImportError(_reason)
_LISTS = (
    datasets.LargeList,
    datasets.Sequence if versions.is_older("datasets", "4.0") else datasets.List,
)


class _Reader:
    """The columns of a dataset's format, for rows of the dataset rather than of its table."""

    def __init__(self, dataset: datasets.Dataset) -> None:
        form = dataset.format
        if not _is_plain(dataset):
            raise NotATable(f"{type(dataset).__name__} is a subclass of Dataset, or is patched")
        if form["type"] not in ("torch", "numpy"):
            found = "has a transform" if form["type"] == "custom" else "is in another format"
            raise NotATable(f'{_NAME} {found}; with_format("torch") is read by the batch')
        names = [name for name in dataset.column_names if name in form["columns"]]
        has_others = form["output_all_columns"] and names != dataset.column_names
        if form["format_kwargs"] or has_others:
            raise NotATable(f"the format of {_NAME} has options")
        if not (names and len(dataset)):
            raise NotATable(f"{_NAME} is empty")
        self.dataset, self.length, self.is_torch = dataset, len(dataset), form["type"] == "torch"
        self.columns = {name: _column(dataset, name) for name in names}
        numbers = row_numbers_of(dataset)
        self._row_numbers = None if numbers is None else ArrowColumn(numbers)

    def read(self, rows: Rows) -> dict[str, tuple[Any, Any]]:
        """For each column, what `ArrowColumn.read` gives."""
        rows = within(rows, self.length)
        if self._row_numbers is not None:
            rows = self._row_numbers.read(self._row_numbers.locate(rows))[0].astype(np.intp)
        found: dict[str, tuple[Any, Any]] = {}
        starts = None
        for name, column in self.columns.items():
            if column.chunking != starts:  # columns are usually cut at the same rows
                starts, places = column.chunking, column.locate(rows)
            values, lengths = column.read(places)
            found[name] = self._texts(values) if values.dtype == OBJECTS else values, lengths
        return found

    def _texts(self, strings: NDArray[Any]) -> NDArray[Any]:
        """Strings as both formats leave them, which is without the NULs at their ends."""
        cls = str if self.is_torch else np.str_
        return np.fromiter((cls(each.rstrip("\0")) for each in strings), OBJECTS, len(strings))


class _ArrowTable(Table):
    """The batches of a dataset whose lists are each of one length. Any other batch is refused."""

    is_cheap = False

    def __init__(self, reader: _Reader) -> None:
        self._reader = reader
        self.length = reader.length
        self.layout = {}
        for name, (values, lengths) in reader.read(np.zeros(1, np.intp)).items():
            dtype = np.dtype(_DTYPES[reader.columns[name].dtype.kind])
            shape = () if lengths is None else (lengths[0],)
            if shape == (0,):
                raise NotATable(f"the column {name!r} has empty lists")
            row_type = torch.Tensor if reader.is_torch else np.ndarray if shape else dtype.type
            self.layout[name] = Column(str if dtype == OBJECTS else row_type, shape, dtype)
            # A single read in the numpy format leaves a number's dtype as it is.
            self.is_composable &= reader.is_torch or bool(shape) or values.dtype == dtype

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        arrays = []
        for name, (values, lengths) in self._reader.read(rows).items():
            column = self.layout[name]
            if lengths is not None and set(lengths) != set(column.row_shape):
                raise NotATable(f"the lists in the column {name!r} differ in length")
            out = memory.array((len(rows), *column.row_shape), column.dtype)
            out.reshape(-1)[:] = values
            arrays.append(out)
        return arrays


class _ObjectTable(Table):
    """A dataset in the plain Python format, for a trace. The library reads each batch at once."""

    is_cheap = False

    def __init__(self, dataset: datasets.Dataset) -> None:
        self._dataset = dataset
        self.length = len(dataset)
        for name in dataset.column_names:
            _check_feature(dataset, name)
        self.layout = dict.fromkeys(dataset[:0], Column(object, (), OBJECTS))

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        columns = self._dataset[within(rows, self.length).tolist()]
        return [np.fromiter(columns[name], OBJECTS, len(rows)) for name in self.layout]


class Dataset:
    """A dataset whose `__getitems__` gives the same samples, as slices of one read per column.

    It goes by the name of the class that it is read in place of, as reports show that name.
    """

    def __init__(self, reader: _Reader) -> None:
        self._reader = reader

    def __len__(self) -> int:
        return self._reader.length

    def __getitem__(self, key: Any) -> Any:
        return self._reader.dataset[key]

    def __getitems__(self, keys: Sequence[Any]) -> Any:
        if type(keys) is list and (rows := as_rows(keys)) is not None:
            try:
                found = self._reader.read(rows)
            except NotATable:
                pass
            else:
                columns = [self._split(*column) for column in found.values()]
                return [dict(zip(found, row, strict=True)) for row in zip(*columns, strict=True)]
        return self._reader.dataset.__getitems__(keys)

    def _split(self, values: NDArray[Any], lengths: list[int] | None) -> Any:
        values = values.astype(_DTYPES[values.dtype.kind], copy=False)
        if values.dtype == OBJECTS or not self._reader.is_torch:
            return (
                values if lengths is None else np.split(values, np.cumsum(lengths[:-1], dtype=int))
            )
        tensor = torch.from_numpy(values)
        return tensor.unbind() if lengths is None else tensor.split_with_sizes(lengths)


@table_of.register(datasets.Dataset)
def _table_of_dataset(dataset: datasets.Dataset, found: Recognition) -> Table:
    found.watch(dataset)
    if found.is_tracing and dataset.format["type"] is None and _is_plain(dataset):
        return _ObjectTable(dataset)
    reader = _Reader(dataset)
    try:
        table, rows = _ArrowTable(reader), spread_rows(len(dataset))
        table.read(rows, HEAP)
    except NotATable as error:
        raise NotATable(f"in {_NAME}, {error}") from None
    check_collates(table.layout)
    theirs = partial(dataset.__getitems__, rows.tolist())
    verify(partial(table.batch, rows, HEAP), lambda: default_collate(theirs()), _NAME, None)
    return table


@quicker_copy.register(datasets.Dataset)
def _with_quick_rows(dataset: datasets.Dataset, found: Recognition, may_defer: bool) -> Any:
    found.watch(dataset)
    try:
        quick, keys = Dataset(_Reader(dataset)), spread_rows(len(dataset)).tolist()
        verify(partial(quick.__getitems__, keys), partial(dataset.__getitems__, keys), _NAME, None)
    except NotATable as obstacle:
        found.remarks["rows straight from Arrow"] = False, str(obstacle)
        return dataset
    found.remarks["rows straight from Arrow"] = True, "each column is read once for each batch"
    return quick


@stored_column.register(datasets.Dataset)
def _stored_column(
    dataset: datasets.Dataset, name: str | None, as_lengths: bool
) -> NDArray[Any] | None:
    if not _is_plain(dataset) or name not in dataset.column_names:
        return None
    if dataset.format["type"] == "custom" and name in dataset[0]:
        return None
    column = dataset.data.column(name)
    has_lengths = is_list(kind := column.type) or is_text(kind)
    if column.null_count or not (has_lengths or pa.types.is_primitive(kind)):
        return None
    if as_lengths and has_lengths:
        column = pc.call_function("list_value_length" if is_list(kind) else "utf8_length", [column])
    values: NDArray[Any] = column.to_numpy()
    numbers = row_numbers_of(dataset)
    return values if numbers is None else values[numbers.to_numpy()]


@viewed.register(datasets.Dataset)
def _viewed_dataset(dataset: datasets.Dataset) -> Any:
    kinds = _lists_of_numbers(dataset)
    has_nulls = any(dataset.data.table.column(name).null_count for name in kinds)
    has_odd_labels = LABELS in dataset.column_names and LABELS not in kinds
    if TOKENS not in kinds or has_nulls or has_odd_labels or pa.float64() in kinds.values():
        return dataset  # the numpy format would round those doubles
    try:
        return Dataset(_Reader(dataset.with_format("numpy", columns=list(kinds))))
    except NotATable:
        return dataset


def _lists_of_numbers(dataset: datasets.Dataset) -> dict[str, Any]:
    """The type of the numbers in each such column that a row has, unless a user's code makes it."""
    form = dataset.format
    if (
        not _is_plain(dataset)
        or form["type"] not in (None, "torch", "numpy")
        or form["format_kwargs"]
    ):
        return {}
    names = dataset.column_names if form["output_all_columns"] else form["columns"]
    kinds = {f.name: getattr(f.type, "value_type", None) for f in dataset.data.table.schema}
    return {
        name: kind
        for name, kind in kinds.items()
        if name in names and kind is not None and pa.types.is_primitive(kind)
    }


def _is_plain(dataset: datasets.Dataset) -> bool:
    return type(dataset) is datasets.Dataset and reads_like(dataset, datasets.Dataset)


def _check_feature(dataset: datasets.Dataset, name: str) -> None:
    feature = dataset.features[name]
    inner = feature.feature if type(feature) in _LISTS else feature
    if type(inner) is list and inner is feature:  # before datasets 4, `[feature]` is a list too
        [inner] = inner
    if type(inner) not in (datasets.Value, datasets.ClassLabel):
        raise NotATable(f"the column {name!r} of {_NAME} is nested, or has to be decoded")


def _column(dataset: datasets.Dataset, name: str) -> ArrowColumn:
    _check_feature(dataset, name)
    try:
        return ArrowColumn(dataset.data.table.column(name))
    except TypeError as error:
        raise NotATable(f"the column {name!r} of {_NAME} {error}") from None
