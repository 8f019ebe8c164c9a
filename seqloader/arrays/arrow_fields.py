"""What each field of a table becomes in a batch, decided once from its Arrow type.

A field is a column, or a member of a struct. Numbers, dates, tensors and lists of those become
numpy arrays of one dtype, with their nulls filled. Anything else stays in Arrow, and is read as
Python's objects. As the type decides and the values do not, every batch is alike.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from seqloader.arrays.table_options import TableOptions
from seqloader.reading.arrow import dtype_of, is_number, nulls_of, numbers_of

Mask = NDArray[np.bool_] | None  # of the missing values, or None if there are none

_CODE = np.dtype(np.int64)
_MISSING = {"f": np.nan, "M": "NaT", "m": "NaT"}
_HF_ARRAY = "datasets.features.features.Array"  # the start of the names of its Array2D to Array5D


class Ragged(NamedTuple):
    """Lists of numbers, end to end."""

    values: NDArray[Any]
    offsets: NDArray[np.int64]


class Converted(NamedTuple):
    """Some rows of a field."""

    values: "NDArray[Any] | Ragged | pa.Array[Any]"
    incomplete: "pa.Array[Any] | None" = None  # the same in Arrow, if any is null and has no fill


@dataclass(frozen=True)
class Field:
    """One leaf of a table's rows."""

    path: tuple[str, ...]
    dtype: np.dtype[Any] | None = None  # None for objects
    shape: tuple[int, ...] = ()  # as it is stored, of a row or of each item of a ragged one
    is_ragged: bool = False
    axes: tuple[int, ...] = ()  # the order in which a tensor's stored axes are meant
    wanted: "pa.DataType | None" = None  # the type that the user has asked for
    fill: Any = None
    categories: list[Any] | None = None
    zone: str | None = None  # of times, which are read in UTC

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes) or self.shape

    @property
    def needs_fill(self) -> bool:
        """Whether it has no way to hold a missing value."""
        return self.dtype is not None and self.dtype.kind not in _MISSING and self.fill is None

    def missing(self) -> ValueError:
        what = "values" if self.categories is not None or self.dtype == bool else "integers"
        cure = "a code of their own" if self.categories is not None else "a value"
        as_floats = f", dtypes={{{self.name!r}: 'float32'}} to get NaN,"
        return ValueError(
            f"The column {self.name!r} has missing {what}, which a tensor of {self.dtype} cannot "
            f"hold. Give open_shards() or ArrayDataset(table) {cure} for them, as in "
            f"fill={{{self.name!r}: {len(self._codes)}}}{as_floats * (self.categories is None)} or "
            "columns= that leave it out."
        )

    def convert(self, batch: "pa.RecordBatch") -> Converted:
        array = self._array_in(batch)
        try:
            if self.dtype is None:
                return Converted(self._objects(array))
            lists = _unpacked(array) if self.is_ragged else None
            values, mask = self._numbers(array if lists is None else _items(lists), self.shape)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            holder = "'int64'" if types.is_timestamp(array.type) else "str"
            raise ValueError(
                f"The column {self.name!r} of {array.type} does not fit {self.dtype or self.wanted}"
                f" ({error}). Give it a type that holds it: dtypes={{{self.name!r}: {holder}}}."
            ) from None
        if self.axes:
            axes = 0, *(axis + 1 for axis in self.axes)
            mask = mask if mask is None else mask.reshape(values.shape).transpose(axes)
            values = np.ascontiguousarray(values.transpose(axes))
        incomplete = (
            _with_nulls(values, mask, lists) if mask is not None and self.needs_fill else None
        )
        return Converted(values if lists is None else Ragged(values, _offsets(lists)), incomplete)

    def distinct(self, batch: "pa.RecordBatch") -> list[Any]:
        """The values that it has in some rows, for its categories."""
        array = self._array_in(batch)
        for _ in range(self.is_ragged + len(self.shape)):
            array = _items(_unpacked(array))
        return list(self._cast(_unpacked(array)).unique().drop_null().to_pylist())

    @cached_property
    def _codes(self) -> dict[Any, int]:
        return {value: code for code, value in enumerate(self.categories or ())}

    def _array_in(self, batch: "pa.RecordBatch") -> Any:
        """Its values, which are null in a file that lacks it."""
        array, names = batch, batch.schema.names
        for name in self.path:
            if name not in names:
                return pa.nulls(len(batch))
            array = array.column(name) if array is batch else array.flatten()[names.index(name)]
            array = getattr(array, "storage", array)
            names = [field.name for field in array.type] if types.is_struct(array.type) else []
        return array

    def _objects(self, array: Any) -> Any:
        is_coded = types.is_dictionary(array.type) and self.wanted in (None, array.type.value_type)
        if not is_coded or (array.null_count and self.fill is not None):
            array = self._cast(_unpacked(array))
        if array.null_count and self.fill is not None:
            return (
                pa.nulls(len(array), "string") if types.is_null(array.type) else array
            ).fill_null(self.fill)
        return array

    def _cast(self, array: Any) -> Any:
        if self.wanted is None or self.wanted == array.type:
            return array
        # Floats and times are rounded, since the user has asked for them.
        rounds = types.is_floating(self.wanted) or types.is_temporal(self.wanted)
        return array.cast(self.wanted, safe=not rounds)

    def _numbers(self, array: Any, shape: tuple[int, ...]) -> tuple[NDArray[Any], Mask]:
        """The values in that shape, filled, and which of them were missing."""
        if not shape:
            values, mask = self._scalars(array)
            if self.fill is not None and values.dtype.kind == "f":
                mask = np.isnan(values) if mask is None else mask | np.isnan(values)
            return values if mask is None else np.where(mask, self._filler, values), mask
        array = _unpacked(array)
        nulls, count = nulls_of(array), len(array) - array.null_count
        if not hasattr(array.type, "list_size") and count:
            lengths = np.diff(_offsets(array))[slice(None) if nulls is None else ~nulls]
            if (lengths != shape[0]).any():
                raise ValueError(f"A row of the column {self.name!r} is not of shape {self.shape}.")
        values, mask = self._numbers(_items(array), shape[1:])
        values, mask = (
            values.reshape(count, *shape),
            mask if mask is None else mask.reshape(count, *shape),
        )
        if nulls is None:
            return values, mask
        whole = np.full((len(array), *shape), self._filler)
        missing = np.ones(whole.shape, bool)
        whole[~nulls], missing[~nulls] = values, False if mask is None else mask
        return whole, missing

    def _scalars(self, array: Any) -> tuple[NDArray[Any], Mask]:
        assert self.dtype is not None
        if types.is_null(array.type):
            return np.zeros(len(array), self.dtype), nulls_of(array)
        array = self._cast(_unpacked(array))
        if self.categories is not None:
            return self._encoded(array.dictionary_encode())
        if _dtype_for(array.type) != self.dtype or types.is_decimal(array.type):
            array = array.cast(arrow_type(self.dtype))
        if self.dtype.kind not in "mM":
            return numbers_of(array), nulls_of(array)
        counts = numbers_of(array, np.dtype(f"i{array.type.bit_width // 8}"))
        return counts.astype(np.int64, copy=False).view(self.dtype), nulls_of(array)

    def _encoded(self, array: Any) -> tuple[NDArray[Any], Mask]:
        found = array.dictionary.to_pylist()
        unknown = [value for value in found if value not in self._codes]
        if unknown and self.fill is None:
            raise self.unknown(unknown[0])
        codes = np.array([*(self._codes.get(value, self.fill) for value in found), 0], _CODE)
        return codes.take(numbers_of(array.indices), mode="clip"), nulls_of(array)

    def unknown(self, value: object) -> ValueError:
        return ValueError(
            f"The column {self.name!r} has the value {value!r}, which is not among its categories. "
            f"Add it, or give such values a code, as in fill={{{self.name!r}: {len(self._codes)}}}."
        )

    @cached_property
    def _filler(self) -> NDArray[Any]:
        assert self.dtype is not None
        return np.array(
            _MISSING.get(self.dtype.kind, 0) if self.fill is None else self.fill, self.dtype
        )


def fields_of(schema: "pa.Schema", options: TableOptions) -> list[Field]:
    """A table's fields. Those whose categories are still to be found have an empty list."""
    typed = options._replace(dtypes=options.all_dtypes())
    fields = [leaf for column in schema for leaf in _leaves(column, (), typed)]
    names = {field.name for field in fields}
    for argument, given in zip(options._fields[:3], options, strict=False):
        if unknown := [name for name in given if name not in names]:
            raise ValueError(
                f"{argument} names {unknown[0]!r}, and the columns are {[f.name for f in fields]}."
            )
    return fields


def with_categories(field: Field, given: list[Any] | None, found: Iterable[Any]) -> Field:
    """A field with the values that it has, sorted. If they are `given`, it may have no others."""
    if given is None:
        return replace(field, categories=sorted(set(found)))
    if unknown := set(found).difference(given):
        raise field.unknown(min(unknown))
    return field


def arrow_type(dtype: np.dtype[Any]) -> "pa.DataType":
    if dtype.kind in "US":
        return pa.string() if dtype.kind == "U" else pa.binary()
    return pa.date32() if dtype == "M8[D]" else pa.from_numpy_dtype(dtype)


def plain_type(kind: "pa.DataType") -> "pa.DataType":
    """The type of the values, however they are packed."""
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return plain_type(kind.value_type)
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(kind), kind)


def _leaves(column: Any, above: tuple[str, ...], options: TableOptions) -> Iterator[Field]:
    path, kind = (
        (*above, column.name),
        plain_type(getattr(column.type, "storage_type", column.type)),
    )
    if types.is_struct(kind) and 0 < len({each.name for each in kind}) == kind.num_fields:
        for member in kind:
            yield from _leaves(member, path, options)
        return
    name, sizes, item = ".".join(path), list[int | None](), kind
    while _is_list(item):
        sizes.append(getattr(item, "list_size", None))
        item = plain_type(item.value_type)
    asked, fill = options.dtypes.get(name), options.fill.get(name)
    shape, axes = _declared_shape(column) or (sizes, ())
    wanted = None if asked is None else arrow_type(asked.base)
    if asked is not None and asked.shape:
        shape = list(asked.shape)
    # Arrow's tensors are one flat list each, whatever their shape.
    nesting = shape if len(shape) == len(sizes) else None
    is_ragged = shape[:1] == [None]
    dtype = _dtype_for(wanted or item)
    categories = (options.categories[name] or []) if name in options.categories else None
    if categories is not None:
        if not _is_label(wanted or item):
            is_float = types.is_floating(wanted or item)
            cure = f"If it has whole numbers, pass dtypes={{{name!r}: 'int64'}}"
            raise ValueError(
                f"Categories are text or integers, and {name!r} is of {wanted or item}. "
                f"{cure if is_float else 'Convert it to one of those first'}."
            )
        dtype = _CODE
    if dtype is None or None in shape[1:]:
        if categories is not None or (wanted is not None and sizes):
            raise ValueError(f"The column {name!r} is of {kind}, which cannot be converted.")
        field = Field(path, wanted=wanted, fill=fill)
    else:
        fixed = tuple(size for size in shape if size is not None)
        zone = getattr(item, "tz", None)
        field = Field(path, dtype, fixed, is_ragged, axes, wanted, fill, categories, zone)
        if nesting is None:
            field = _Flat(**vars(field))
    _check_fill(field, wanted or kind)
    yield field


class _Flat(Field):
    """A tensor whose values are stored as one list."""

    def _numbers(self, array: Any, shape: tuple[int, ...]) -> tuple[NDArray[Any], Mask]:
        values, mask = super()._numbers(array, shape and (math.prod(shape),))
        return values.reshape(len(array), *shape), mask


def _declared_shape(column: Any) -> tuple[list[int | None], tuple[int, ...]] | None:
    """The shape and the axes of a tensor type of Arrow's or Hugging Face's, registered or not."""
    if isinstance(kind := column.type, pa.FixedShapeTensorType):
        return list(kind.shape), tuple(kind.permutation or ())
    if getattr(kind, "extension_name", "").startswith(_HF_ARRAY):
        return list(kind.shape), ()
    said: Mapping[bytes, bytes] = column.metadata or {}
    if said.get(b"ARROW:extension:name", b"").decode().startswith(_HF_ARRAY):
        return json.loads(said[b"ARROW:extension:metadata"])[0], ()
    return None


def _dtype_for(kind: "pa.DataType") -> np.dtype[Any] | None:
    if is_number(kind):
        return dtype_of(kind)
    if types.is_decimal(kind):  # databases export ids so
        return np.dtype(np.float64 if kind.scale else np.int64)
    if types.is_date(kind):
        return np.dtype("M8[D]" if types.is_date32(kind) else "M8[ms]")
    if types.is_timestamp(kind) or types.is_duration(kind) or types.is_time(kind):
        return np.dtype(f"{'M' if types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
    return None


def _check_fill(field: Field, kind: "pa.DataType") -> None:
    if (fill := field.fill) is None:
        return
    try:
        if field.dtype is None:
            fits = isinstance(fill, bytes if "binary" in str(kind) else str) and not kind.num_fields
        else:
            is_text = isinstance(fill, str) and field.dtype.kind != "M"
            fits = not is_text and (field._filler == fill or field.dtype.kind in "fMm")
    except (TypeError, ValueError, OverflowError):
        fits = False
    if not fits:
        what, cure = f"a value of {field.dtype or kind}", ""
        if field.categories is not None:
            what, cure = "a code", " The first free code is the number of its categories."
        raise ValueError(
            f"The fill of the column {field.name!r} must be {what}, not {fill!r}.{cure}"
        )


def _is_label(kind: "pa.DataType") -> bool:
    return "string" in str(kind) or types.is_integer(kind) or kind in (pa.bool_(), pa.null())


def _is_list(kind: "pa.DataType") -> bool:
    return kind.num_fields == 1 and hasattr(kind, "value_type") and not types.is_map(kind)


def _unpacked(array: Any) -> Any:
    """An array with its values written out."""
    if types.is_dictionary(kind := array.type):
        return _unpacked(array.dictionary).take(array.indices)
    if types.is_run_end_encoded(kind):
        import pyarrow.compute as pc

        return _unpacked(pc.run_end_decode(array))
    return array if plain_type(kind) == kind else array.cast(plain_type(kind))


def _items(lists: Any) -> Any:
    """The items of the lists that are not null, end to end."""
    return pa.nulls(0) if types.is_null(lists.type) else lists.flatten()


def _offsets(lists: Any) -> NDArray[np.int64]:
    """Where each list starts in `_items`, and where the last ends."""
    if types.is_null(lists.type):
        return np.zeros(len(lists) + 1, np.int64)
    is_view = hasattr(lists, "sizes")
    lengths = numbers_of(lists.sizes) if is_view else np.diff(numbers_of(lists.offsets))
    if (nulls := nulls_of(lists)) is not None:
        lengths = np.where(nulls, 0, lengths)
    return np.append(0, lengths.cumsum(dtype=np.int64))


def _with_nulls(values: NDArray[Any], mask: NDArray[np.bool_], lists: Any) -> Any:
    array = pa.array(values.ravel(), mask=mask.ravel())
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array if lists is None else pa.LargeListArray.from_arrays(_offsets(lists), array)
