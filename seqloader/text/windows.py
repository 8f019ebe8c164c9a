"""The stage that cuts a series, or documents joined end to end, into windows.

Nothing is joined or copied beforehand. The stage works out what its source is, and reads through
the table that suits it: strided views of one array, slices of several, or single steps.
"""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.arrays.array_files import open_array
from seqloader.arrays.columns import Source
from seqloader.base.arguments import integer, is_integer
from seqloader.base.messages import add_note, type_name
from seqloader.base.stored import Field, fields, stored_as
from seqloader.batches.memory import HEAP, is_plain_array
from seqloader.batches.packed import POSITIONS
from seqloader.batches.padding import LABELS
from seqloader.orders.order import Integers, spans
from seqloader.reading.composites import (
    PASSING,
    Piece,
    reads_like,
    sources_of,
    structure_of,
    unwrapped,
    walk,
)
from seqloader.reading.mapped_files import by_reference
from seqloader.reading.tables import ArrayTable, Column, NotATable, Rows, Table
from seqloader.reading.take import has_registered_reader
from seqloader.samplers.blocks import Runs
from seqloader.text.base import TokenStage
from seqloader.text.documents import DocumentLengths, DocumentReader, is_sequence, tokens_of
from seqloader.text.window_rows import WindowRows
from seqloader.text.window_tables import (
    DocumentWindows,
    Refusing,
    SeriesWindows,
    array_windows,
    column_like,
    stacked,
)


@stored_as("Windows")
class Windows(TokenStage, Runs):
    """Item i is the `length` steps from step `i * stride`. Steps that fill no window are left out.

    tokens:   a b c d e f
    windows:  (a b c) (c d e), for a length of 3 and a stride of 2
    """

    _names: tuple[str, ...] = ()  # the fields that an item has beside its tokens, if it is a dict
    _stored = fields(
        names="_names",
        stride="_stride",
        count="_count",
        separator="_separator",
        column=Field("_column", astuple, lambda stored: Column(*stored)),
    )

    def __init__(
        self,
        tokens: Any,
        length: int,
        stride: int | None,
        separator: Any,
        lengths: Any,
        labels: bool = False,
        position_ids: bool = False,
    ) -> None:
        for name, is_wanted in {LABELS: labels, POSITIONS: position_ids}.items():
            if not isinstance(is_wanted, bool):
                raise TypeError(f"{name} must be True or False, not a {type_name(is_wanted)}")
            if is_wanted:
                self._names += (name,)
        length = integer("length", length, 1)
        self._stride = length if stride is None else integer("stride", stride, 1)
        self._lengths = None
        if _is_series(tokens):
            if (separator is not None and not position_ids) or lengths is not None:
                raise ValueError(
                    "separator= and lengths= are for documents, and this is one series, along its "
                    "first axis. If its rows are documents, pass list(array)."
                )
            if type(tokens) in (list, tuple):  # whose first number does not tell the others' type
                tokens = stacked(list(tokens))
            steps = len(tokens)
            first = tokens[:1] if _is_array(tokens) else stacked([tokens[0] if steps else 0])
        else:
            self._lengths = DocumentLengths.of(tokens, lengths, "cut windows")
            lengths = self._lengths.in_order_of(tokens)
            steps = int(lengths.sum()) + (0 if separator is None else len(lengths))
            number = int((lengths > 0).argmax()) if lengths.any() else None
            first = [0] if number is None else tokens_of(tokens[number], number)
        self.sequence = by_reference(tokens)
        self._column = column_like(first, length)
        shape = self._column.row_shape
        if steps == 1 < length and self._column.dtype == np.int64 and shape[1:] >= (length,):
            raise ValueError(
                f"An array of shape {(1, *shape[1:])} has one step along its first axis, and so no "
                "windows. For a tokenizer's single row, pass tokens[0]."
            )
        if self._names and (self._column.dtype != np.int64 or len(shape) > 1):
            raise ValueError(
                f"{self._names[0]}=True is for token ids, with one integer at each step. These "
                f"windows have {self._column.view_dtype or self._column.dtype} and shape {shape}."
            )
        self._count = max(0, (steps - length) // self._stride + 1)
        has_floats = self._column.dtype.kind == "f" or self._column.view_dtype is not None
        is_number = is_integer(separator) or (has_floats and isinstance(separator, Real))
        if not (separator is None or is_number):
            raise TypeError(f"separator must be one token's id, not {separator!r}")
        self._separator = separator
        options = "" if separator is None else f", separator={separator}"
        options += "".join(f", {name}=True" for name in self._names)
        self.label = f"windows({length}, stride={self._stride}{options})"

    def __len__(self) -> int:
        return self._count

    def parameters(self) -> Sequence[Any]:
        return (self.settings(),)

    def settings(self) -> str:
        if self._lengths is None:
            return self.label
        return f"{self.label} of lengths with checksum {self._lengths.checksum:08x}"

    def settings_of_start(self, count: int) -> str | None:
        if self._lengths is None or self._lengths.are_shuffled:
            return None
        start = self._lengths.values[:count]
        # If both end alike, the new documents may as well have been put in before the end.
        if np.array_equal(start[-4:], self._lengths.values[-len(start[-4:]) :]):
            return None
        whole, part = self._lengths.checksum, zlib.crc32(start.data)
        return self.settings().replace(f"{whole:08x}", f"{part:08x}")

    def table(self) -> Table:
        if not self._count:
            raise NotATable(f"{self.label} is empty")
        # A user's code may draw random numbers, which only the read by sample seeds.
        if not all(map(_runs_no_users_code, walk(self.sequence))):
            raise NotATable(f"{self.label} builds a batch's windows from one read of its source")
        table: Table = self._as_rows() if self._names else self._opened()
        return table if isinstance(table, ArrayTable) else Refusing(table)

    def read(self, rows: Rows) -> list[Any]:
        if self._names:
            return self._as_rows().items(rows)
        table = self._opened()
        is_tensor = self._column.row_type is torch.Tensor
        return list(table.batch(rows, HEAP) if is_tensor else table.read(rows, HEAP)[0])

    def runs(self, positions: Integers) -> tuple[Integers, Integers]:
        starts, length = positions * self._stride, self._column.row_shape[0]
        if self._lengths is None:
            return starts, np.full(len(starts), length)
        bounds = self._opened().bounds
        firsts = bounds.searchsorted(starts, side="right") - 1
        return firsts, bounds.searchsorted(starts + length) - firsts

    def pieces(self, position: int) -> list[Piece]:
        start, length = position * self._stride, self._column.row_shape[0]
        if self._lengths is None:
            return [Piece(None, range(start, start + length), 0)]
        [first], [count] = self.runs(np.array([position]))
        bounds = (self._opened().bounds[first : first + count + 1] - start).tolist()
        gap = self._separator is not None
        return [
            Piece(int(first) + n, range(max(0, -a), min(b - gap, length) - a), max(0, a))
            for n, (a, b) in enumerate(pairwise(bounds))
        ]

    def count_before(self, positions: Integers) -> Integers:
        steps = positions if self._lengths is None else self._opened().bounds[positions]
        return np.minimum(-(-steps // self._stride), self._count)

    def _as_rows(self) -> WindowRows:
        return WindowRows(self._opened(), self._names, self._document_starts)

    def _document_starts(self, rows: Rows, tokens: Integers) -> NDArray[np.bool_]:
        """Which tokens of some windows begin a document. In a series, those after a separator."""
        is_start = np.zeros(tokens.shape, bool)
        if self._lengths is not None:
            bounds, starts = self._opened().bounds, rows * self._stride
            firsts = bounds.searchsorted(starts)
            counts = bounds.searchsorted(starts + tokens.shape[1]) - firsts
            places = np.arange(len(rows)).repeat(counts)
            is_start[places, bounds[spans(firsts, counts)] - starts[places]] = True
        elif self._separator is not None:
            is_start[:, 1:] = tokens[:, :-1] == self._separator
        return is_start

    def _new_reader(self) -> Table:
        layout = self._column, self._stride, self._count
        if self._lengths is not None:
            reader = DocumentReader(self.sequence, self._lengths.in_order_of(self.sequence))
            return DocumentWindows(reader, *layout, self._separator)
        if (arrays := _arrays_in(self.sequence)) is None:
            if not _axes(self.sequence):
                return SeriesWindows(self.sequence, *layout)
            arrays = [self.sequence]  # such as an HDF5 dataset, which is best read by slices
        elif len(arrays) == 1:
            return array_windows(arrays[0], self._column, self._stride)
        reader = DocumentReader(arrays, np.array(list(map(len, arrays))))
        return DocumentWindows(reader, *layout, None)


def mapped_if_path(tokens: Any) -> Any:
    if not isinstance(tokens, str | os.PathLike):
        return tokens
    try:
        return open_array(tokens)
    except (OSError, ValueError) as error:
        add_note(
            error,
            "windows takes a string as the path of a .npy file. For a raw file, pass it "
            "seqloader.open_array(path, dtype=...). Text has to be tokenised first.",
        )
        raise


def _is_series(tokens: Any) -> bool:
    """Whether each item is one step: a number, or a row of an array."""
    if _is_array(tokens):
        return True
    if not len(tokens) or isinstance(first := tokens[0], str | bytes | Mapping):
        return False
    leaves = (part for part in walk(tokens) if not sources_of(part))
    return not is_sequence(first) or all(
        _axes(leaf) == getattr(first, "ndim", 1) + 1 for leaf in leaves
    )


def _axes(value: Any) -> int:
    """How many axes an array of any library has, or 0 for anything else."""
    return getattr(value, "ndim", 0) if hasattr(value, "dtype") else 0


def _is_array(value: Any) -> bool:
    if is_plain_array(type(value)):
        return not value.dtype.hasobject
    return type(value) is torch.Tensor


def _arrays_in(series: Any) -> list[Any] | None:
    """The arrays that a series is made of, end to end, if it only slices and joins some."""
    if has_registered_reader(series := unwrapped(series)):
        return None
    if _is_array(series):
        return [series]
    if not isinstance(structure := structure_of(series), PASSING):
        return None
    parts = list(map(_arrays_in, structure.sources))
    if any(part is None for part in parts):
        return None
    arrays = [array for part in parts for array in part or () if len(array)]
    if not arrays or (kept := structure.route_rows(None)[0].positions) is None:
        return arrays
    if not isinstance(kept, range) or kept.step != 1 or kept.start < 0:
        return None
    starts = np.cumsum([0, *map(len, arrays)]).tolist()
    slices = (
        array[max(0, kept.start - start) : max(0, kept.stop - start)]
        for array, start in zip(arrays, starts, strict=False)
    )
    return [array for array in slices if len(array)]


def _runs_no_users_code(part: Any) -> bool:
    is_data = type(part) in (list, tuple) or _is_array(part) or reads_like(part, Source)
    is_plain = is_data or isinstance(structure_of(part), PASSING) or unwrapped(part) is not part
    return is_plain and not has_registered_reader(part)
