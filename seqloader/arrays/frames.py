"""DataFrames and Arrow tables in memory, as the columns of an `ArrayDataset`.

pandas and polars both hand their columns over as Arrow, mostly without a copy. None of the three
libraries is imported here: their objects are known by their classes' names.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from seqloader.arrays.arrow_rows import ArrowTable, Piece, Visit, nested, whole_column
from seqloader.arrays.columns import Source
from seqloader.arrays.table_options import TableOptions
from seqloader.base.messages import import_extra
from seqloader.base.stored import Fields, derived, stored_as
from seqloader.batches.memory import HEAP
from seqloader.reading.fields import check_columns, stored_column, stored_zone
from seqloader.reading.picks import Picks
from seqloader.reading.tables import Rows, Table, array_table

if TYPE_CHECKING:
    import pyarrow as pa

_KINDS = {
    **dict.fromkeys(["pandas.DataFrame", "polars.DataFrame", "polars.LazyFrame"], "table"),
    **dict.fromkeys(["pyarrow.Table", "pyarrow.RecordBatch", "pyarrow._Tabular"], "table"),
    **dict.fromkeys(["pandas.Series", "polars.Series"], "column"),
    **dict.fromkeys(["pyarrow.Array", "pyarrow.ChunkedArray"], "column"),
    "geopandas.GeoDataFrame": "table",
}


def is_table(value: object) -> bool:
    return is_table_type(type(value))


def is_table_type(cls: type) -> bool:
    return origin_of(cls)[1] == "table"


def is_column(value: object) -> bool:
    return origin_of(type(value))[1] == "column"


def origin_of(cls: type) -> tuple[str, str]:
    """The library of a class, and its kind. A subclass that is indexed in its own way has none."""
    for base in cls.__mro__:
        library = str(base.__module__).partition(".")[0]
        if kind := _KINDS.get(f"{library}.{base.__name__}"):
            return library.removeprefix("geo"), kind
        if "__getitem__" in vars(base):
            break
    return "", ""


def columns_of(
    table: Any, wanted: tuple[str, ...] | None, options: TableOptions
) -> dict[str, "TableColumn"]:
    """A table's columns by name. The levels of a pandas index count, if they have names."""
    if type(table).__name__ == "LazyFrame":
        raise TypeError("A LazyFrame has no rows yet. Pass its .collect(), or open_shards(files).")
    found: list[tuple[str, Any]] = []
    if (library := origin_of(type(table))[0]) == "pandas":
        levels = [name for name in table.index.names if name is not None and name not in table]
        found = [(str(name), table.index.get_level_values(name)) for name in levels]
        found += [(str(name), column) for name, column in table.items()]
    elif library == "polars":
        found = [(column.name, column) for column in table.get_columns()]
    else:
        found = list(zip(table.schema.names, table.columns, strict=True))
    names, by_name = [name for name, _ in found], dict(found)
    if not names or any(names.count(name) > 1 for name in wanted or by_name):
        raise ValueError(f"A table needs columns with names of their own, and these are {names}.")
    if unknown := [name for name in wanted or () if name not in by_name]:
        raise ValueError(f"columns names {unknown[0]!r}, and the table has {names}.")
    for argument, given in zip(options._fields[:3], options, strict=False):
        kept = getattr(options.only(wanted or names), argument)
        if unknown := [name for name in given if name not in kept]:
            raise ValueError(
                f"{argument} names {unknown[0]!r}, and the columns are {wanted or names}."
            )
    described = {field.name: field for field in table.schema} if library == "pyarrow" else {}
    return {
        name: TableColumn(name, by_name[name], options.only([name]), described.get(name))
        for name in wanted or names
    }


@stored_as("TableColumn")
class TableColumn(Source):
    """One column of a table, with the type that it has in every batch."""

    _derived = derived("_table", "_options", "fields", "_pieces", "_starts")

    def __init__(
        self, name: str, column: Any, options: TableOptions, described: "pa.Field | None" = None
    ) -> None:
        pyarrow = import_extra("pyarrow", "tables", "Reading a DataFrame")
        from seqloader.arrays.arrow_fields import fields_of, with_categories

        chunks = _in_arrow(name, column)
        schema = pyarrow.schema([described or pyarrow.field(name, chunks.type)])
        self._table, self._options = pyarrow.Table.from_arrays([chunks], schema=schema), options
        self._length, batches = len(chunks), list(filter(len, self._table.to_batches()))
        self.fields = fields_of(schema, options)
        for place, field in enumerate(self.fields):
            if options.categories.get(field.name, ()) is not None:
                continue
            if getattr(chunks.type, "ordered", False) and field.wanted is None:
                ranked = (value for each in chunks.chunks for value in each.dictionary.to_pylist())
                self.fields[place] = replace(field, categories=list(dict.fromkeys(ranked)))
            else:
                found = (value for batch in batches for value in field.distinct(batch))
                self.fields[place] = with_categories(field, None, found)
        self._pieces = [Piece(len(b), [field.convert(b) for field in self.fields]) for b in batches]
        self._starts = np.array(list(accumulate(map(len, batches[:-1]), initial=0)))

    def read_rows(self, rows: Rows) -> list[Any]:
        [(pieces, picks, _)] = self._visit(rows)
        values = [
            picks.each({number: piece.readers[place] for number, piece in pieces.items()})
            for place in range(len(self.fields))
        ]
        is_plain = len(self.fields[0].path) == 1
        return values[0] if is_plain else list(map(self._arrange, zip(*values, strict=True)))

    def _item(self, position: int) -> Any:
        number = int(self._starts.searchsorted(position, "right")) - 1
        row = position - int(self._starts[number])
        return self._arrange([read(row) for read in self._pieces[number].readers])

    def select_rows(self, rows: Rows) -> Any:
        is_array = all(field.dtype is not None and not field.is_ragged for field in self.fields)
        if is_array and len(rows) and (table := self.as_table()):
            return self._arrange(table.read(rows, HEAP))
        return self.read_rows(rows)

    def as_table(self) -> Table | None:
        if not self._pieces or any(piece.incomplete for piece in self._pieces):
            return None
        is_one_array = len(self._pieces) == 1 == len(self.fields[0].path)
        if is_one_array and (matrix := self._pieces[0].matrices[0]) is not None:
            return array_table(matrix)
        is_cheap = len(self._pieces) == 1 and all(f.dtype is not None for f in self.fields)
        return ArrowTable(self.fields, self._length, self._visit, self._arrange, is_cheap)

    def _visit(self, rows: Rows) -> Iterator[Visit]:
        picks = Picks(rows, self._starts)
        yield {number: self._pieces[number] for number in picks.chunks}, picks, None

    def _arrange(self, values: Iterable[Any]) -> Any:
        [value] = nested(self.fields, values).values()
        return value

    def _to_fields(self) -> Fields:
        return {"table": self._table, "options": tuple(self._options)}

    def _from_fields(self, fields: Fields) -> None:
        table, options = fields["table"], TableOptions(*fields["options"])
        TableColumn.__init__(self, table.field(0).name, table.column(0), options, table.field(0))


@check_columns.register(TableColumn)
def _check_columns(*columns: TableColumn) -> None:
    for column in columns:
        for piece in column._pieces:
            for place in piece.incomplete:
                raise column.fields[place].missing()


@stored_zone.register(TableColumn)
def _stored_zone(column: TableColumn, name: str) -> str | None:
    return column.fields[0].zone


@stored_column.register(TableColumn)
def _stored_column(column: TableColumn, name: str | None, as_lengths: bool) -> Any:
    is_plain = name is None and len(column.fields[0].path) == 1
    return whole_column(column.fields, column._pieces, as_lengths) if is_plain else None


def _in_arrow(name: str, column: Any) -> "pa.ChunkedArray[Any]":
    """A column in one chunk, which is quickest to read, unless it is mapped from a file."""
    import pyarrow as pa

    is_mapped = False
    try:
        if isinstance(column, pa.Array | pa.ChunkedArray):
            chunks = getattr(column, "chunks", [column])
            is_mapped = any(not b.is_mutable for each in chunks[:1] for b in each.buffers() if b)
        elif origin_of(type(column))[0] == "polars":
            if str(column.dtype) == "Object":
                raise TypeError("it holds Python's objects")
            column = column.to_arrow()
        elif column.dtype == object and len(column) and getattr(column.array[0], "ndim", 0) > 1:
            column = pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(column.to_numpy()))
        else:
            column = pa.array(column, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"The column {name!r} has no one type that a table can hold ({error}). Convert it, or "
            "leave it out with ArrayDataset(table, columns=[...])."
        ) from None
    whole = pa.table([column], names=[name])
    return (whole if is_mapped else whole.combine_chunks()).column(0)
