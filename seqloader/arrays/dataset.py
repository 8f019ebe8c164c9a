"""`ArrayDataset`: arrays side by side, wherever they are kept."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset

from seqloader.arrays.arrow_rows import categories_of
from seqloader.arrays.columns import (
    ArrayRows,
    HeldRows,
    Records,
    Source,
)
from seqloader.arrays.foreign import ForeignRows
from seqloader.arrays.frames import (
    TableColumn,
    columns_of,
    is_column,
    is_table,
    is_table_type,
    origin_of,
)
from seqloader.arrays.table_options import TableOptions, as_names
from seqloader.base.arguments import check_sequence
from seqloader.base.messages import type_name
from seqloader.base.stored import Fields, stored_as
from seqloader.reading.composites import sources_of, types_in, with_sources
from seqloader.reading.tables import Rows, arrangement


@stored_as("ArrayDataset")
class ArrayDataset(Records):
    """Sample i is row i of each column: as a tuple, or as a dict if the columns have names.

    A column is a numpy array, a tensor, a mapped file, a list, what `pack` returns, or any other
    array that can be indexed by row, such as h5py's, zarr's, netCDF4's or Dask's. It is read by the
    batch, unless a column is a list. `a + b` concatenates two datasets.

    >>> ArrayDataset(size=torch.tensor([5, 6]), name=["cat", "dog"])[1]
    {'size': tensor(6), 'name': 'dog'}

    `ArrayDataset(table)` takes the columns of a pandas or polars DataFrame, or of an Arrow table.
    Its keywords are then `columns`, `dtypes`, `fill` and `categories`, as for `open_shards`.
    """

    def __init__(self, /, *columns: Any, **named_columns: Any) -> None:
        if len(columns) == 1 and is_table(columns[0]):
            named_columns = _columns_of_table(columns[0], **named_columns)
            columns = ()
        if bool(columns) == bool(named_columns):
            raise ValueError(
                "ArrayDataset needs its columns either all by position, as in ArrayDataset(x, y), "
                "or all by name, as in ArrayDataset(image=x, label=y)."
            )
        given = named_columns or {f"column {n}": column for n, column in enumerate(columns)}
        sources = {name: _as_source(name, column) for name, column in given.items()}
        lengths = {name: len(source) for name, source in sources.items()}
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"{name} has {length} rows" for name, length in lengths.items())
            raise ValueError(f"The columns must be of one length, but {found}.")
        arrange = arrangement(list(named_columns) or None)
        super().__init__(list(sources.values()), arrange, max(lengths.values()))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} rows and {len(self._columns)} columns>"

    @property
    def categories(self) -> dict[str, list[Any]]:
        """For each column of a table that comes as codes, the values that those stand for."""
        fields = (f for each in self._columns if isinstance(each, TableColumn) for f in each.fields)
        return categories_of(fields)

    def select_rows(self, rows: Rows) -> Any:
        # As a TensorDataset does.
        return self.map_columns(lambda column: column.select_rows(rows))

    def _to_fields(self) -> Fields:
        sample = self._arrange(self._columns)
        names = list(sample) if isinstance(sample, dict) else None
        columns = [column._argument() for column in self._columns]
        return {"columns": columns, "names": names, "length": self._length}

    def _from_fields(self, fields: Fields) -> None:
        columns = [_as_source("column", column) for column in fields["columns"]]
        Records.__init__(self, columns, arrangement(fields["names"]), fields["length"])


def as_dataset(data: Any) -> Any:
    """The same data, with an `ArrayDataset` for each DataFrame or Arrow table in it."""
    if is_table(data):
        return ArrayDataset(data)
    if isinstance(data, Subset | ConcatDataset | StackDataset) and any(
        map(is_table_type, types_in(data))
    ):
        return with_sources(data, list(map(as_dataset, sources_of(data))))
    return data


def holds_polars(data: Any) -> bool:
    return ("polars", "table") in map(origin_of, types_in(data))


def _columns_of_table(table: Any, /, **given: Any) -> dict[str, Any]:
    if unknown := [name for name in given if name not in ("columns", *TableOptions._fields[:3])]:
        raise TypeError(
            f"ArrayDataset(table) takes columns, dtypes, fill and categories, not {unknown[0]}. "
            "Add any other column to the table."
        )
    wanted = as_names("columns", given.pop("columns", None))
    return columns_of(table, wanted, TableOptions.checked(**given))


def _as_source(name: str, column: Any) -> Source:
    if is_table(column):
        return ArrayDataset(column)
    if is_column(column):
        return TableColumn(name, column, TableOptions())
    is_array = all(hasattr(column, each) for each in ("shape", "dtype", "__getitem__"))
    if is_array and column.shape and not hasattr(column, "__len__"):
        return ForeignRows(column)  # as zarr's arrays are
    check_sequence(column, f"ArrayDataset's {name}")
    if isinstance(column, Source) and type(column).__getitem__ is Source.__getitem__:
        return column
    if isinstance(column, torch.Tensor | list | tuple | range):
        return HeldRows(column)
    if isinstance(column, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, and a batch has no mask. Pass its .filled().")
    if isinstance(column, np.ndarray):
        return ArrayRows(column)
    if is_array:
        return ForeignRows(column)
    raise TypeError(
        f"{name} is a {type_name(column)}, not an array. Map a file with open_array(), and "
        "put datasets side by side with Pipeline.zip()."
    )
