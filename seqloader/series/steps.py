"""The steps of many series, end to end: found in a list of arrays or in a table, and checked."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqloader.arrays.columns import Records, Source
from seqloader.base.arguments import is_integer
from seqloader.base.messages import type_name
from seqloader.batches.memory import TORCH_DTYPES, native
from seqloader.orders.order import Integers
from seqloader.reading.composites import reads_like, walk
from seqloader.reading.fields import stored_zone, values_of
from seqloader.reading.mapped_files import by_reference, is_mapped

Array = NDArray[Any]
Names = list[Any]  # of a table's columns, or the numbers of an array's
_UTC = ("UTC", "Etc/UTC", "+00:00")
_GAP = 1.5  # times the shortest step, which months and changes of the clocks stay under


class Roles(NamedTuple):
    """The columns that the user has named."""

    id: str | None
    time: str | None
    targets: Names
    past: Names
    future: Names
    static: Names

    def check(self) -> None:
        timed = [] if self.time is None or self.time in self.future else [self.time]
        named = [*timed, *self.targets, *self.past, *self.future, *self.static]
        if repeated := [name for name in named if named.count(name) > 1]:
            raise ValueError(
                f"The column {repeated[0]!r} is named twice. Give it one role, as that decides "
                "whether the future holds it."
            )


class Steps(NamedTuple):
    """Series end to end, each in the order of its times."""

    ids: Array
    bounds: Integers  # 0, and the step after each series' last
    # A table has one array for each name. A list has an array for each series, under None.
    columns: dict[str | None, list[Array]]
    orders: dict[str | None, Integers]  # the row of each step, for columns left in their files
    static: dict[str, Array]  # with a value for each series
    times: Array | None

    def owners(self, steps: Integers) -> Integers:
        return self.bounds.searchsorted(steps, "right") - 1

    def place_of(self, step: int) -> str:
        series = f"series {self.ids.item(self.owners(np.array([step]))[0])!r}"
        return series if self.times is None else f"{series} at {self.times[step]}"

    def neighbours(self, is_found: Array) -> Integers:
        """The steps for which a test of each with the next one holds, if that is in its series."""
        steps = is_found.nonzero()[0]
        return steps.compress(self.owners(steps) == self.owners(steps + 1))

    def after_gaps(self) -> Integers:
        """The steps that come much longer after the one before than the closest two do."""
        if self.times is None or len(self.times) == len(self.ids):
            return np.empty(0, np.int64)
        times = self.times
        lapses = np.diff(times if times.dtype.kind == "f" else times.astype(np.int64)).astype(float)
        lapses[self.bounds[1:-1] - 1] = np.nan
        return np.flatnonzero(lapses > _GAP * np.nanmin(lapses)) + 1

    def first_from(self, name: str, time: Any) -> Integers:
        """Each series' first step at that time or later. With no times, it is as in a slice."""
        starts, lengths = self.bounds[:-1], np.diff(self.bounds)
        if self.times is None:
            if not is_integer(time):
                raise TypeError(f"With no time column, {name} must count steps, not be {time!r}")
            return np.asarray(starts + np.clip(time if time >= 0 else lengths + time, 0, lengths))
        given = _as_time(time, self.times.dtype.kind)
        if given is None or given != given:
            raise TypeError(f"{name} must be a time like {self.times[0]}, not {time!r}")
        return starts + np.add.reduceat(self.times < given, starts, dtype=np.int64)


def steps_of_arrays(series: Sequence[Any], roles: Roles) -> Steps:
    if roles.id is not None or roles.time is not None or roles.static:
        raise ValueError(
            "id, time and static_covariates name the columns of a table. The id of an array is "
            "its place in the list, by which you can look up whatever is static."
        )
    arrays = [_array_of(series[number], number) for number in range(len(series))]
    first = next(filter(len, arrays), arrays[0])
    _check_steps(first, "The series")
    for number, array in enumerate(arrays):
        if len(array) and (array.dtype, array.shape[1:]) != (first.dtype, first.shape[1:]):
            raise ValueError(
                f"Series {number} has steps of dtype {array.dtype} and shape {array.shape[1:]}, "
                f"and the first has {first.dtype} and {first.shape[1:]}. Make them all alike."
            )
    width = first.shape[1] if first.ndim > 1 else 0
    for column in (*roles.targets, *roles.past, *roles.future):
        if not (is_integer(column) and 0 <= column < width):
            raise ValueError(
                f"The series are arrays of {width} columns, numbered from 0, and so have no "
                f"column {column!r}."
            )
    parts = [array if len(array) else first[:0] for array in arrays]
    bounds = np.cumsum([0, *map(len, arrays)])
    return Steps(np.arange(len(arrays)), bounds, {None: parts}, {}, {}, None)


def steps_of_table(table: Any, roles: Roles) -> Steps:
    if not roles.targets:
        raise ValueError("Name the columns to forecast, as in targets='sales'.")
    ids = np.zeros(len(table), np.int64) if roles.id is None else _key(table, roles.id)
    times = None if roles.time is None else _key(table, roles.time)
    if times is not None and times.dtype.kind not in "iufmM":
        raise TypeError(
            f"The time column {roles.time!r} has values such as {times[0]!r}, which may not sort "
            "by time. Make them dates or numbers."
        )
    ids, codes = _numbered(ids)
    order = _order_of(codes, times)
    bounds = np.append(0, np.bincount(codes).cumsum())
    steps = Steps(ids, bounds, {}, {}, {}, None if times is None else _sorted(times, order))
    if (times := steps.times) is not None:
        if len(repeats := steps.neighbours(times[1:] == times[:-1])):
            cure = "Drop or merge the repeats" + ("." if roles.id else ", or pass the id column.")
            raise ValueError(
                f"The column {roles.time!r} repeats a time: {steps.place_of(repeats[0])}. {cure}"
            )
        steps.columns[roles.time] = [times]
    for name in (*roles.targets, *roles.past, *roles.future):
        if name != roles.time:
            _check_steps(values := _column(table, name), f"The column {name!r}")
            if order is not None and is_mapped(values):
                steps.orders[name] = order
            steps.columns[name] = [values if name in steps.orders else _sorted(values, order)]
    for name in roles.static:
        steps.static[name] = _static(steps, name, _sorted(_column(table, name), order))
    return steps


def check_zones(table: Any, column: str, limits: Mapping[str, object]) -> None:
    """Refuse a time with no zone for a column that has one, as it may mean UTC or that zone."""
    zones = (stored_zone(part, column) for part in walk(table))
    zone = next(filter(None, zones), getattr(table[0].get(column), "tzinfo", None))
    for name, time in limits.items() if zone and str(zone) not in _UTC else ():
        if time is not None and getattr(time, "tzinfo", None) is None:
            raise ValueError(
                f"The column {column!r} has the time zone {zone}, and {name} has none. Give it "
                f"one, as in {name}=pandas.Timestamp({str(time)!r}, tz={str(zone)!r})."
            )


def _array_of(series: Any, number: int) -> Array:
    if hasattr(series, "columns") or not (array := _plain(series, f"Series {number}")).ndim:
        raise TypeError(
            f"Series {number} is a {type_name(series)}, not an array. Pass a list of arrays, such "
            "as [values] for one series, or one table with an id column."
        )
    return array


def _plain(values: Any, name: str) -> Array:
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked values, and a batch has no mask. Fill them.")
    return by_reference(np.asarray(values))


def _check_steps(values: Array, name: str) -> None:
    if native(values.dtype) not in TORCH_DTYPES and values.dtype.kind not in "mM":
        raise TypeError(
            f"{name} must hold numbers or dates, not values of dtype {values.dtype}. Fill any "
            "that are missing, and give categories as codes."
        )


def _column(table: Any, name: str) -> Array:
    """A whole column. Text is an array of Python's strings."""
    if name not in (names := list(table[0])):
        raise ValueError(f"The table has no column {name!r}. Its columns are {names}.")
    values = _mapped_column(table, name)
    values = values_of(table, name) if values is None else values
    if isinstance(values, list) or values.dtype.kind in "OUT":
        return _of_objects(list(values), name)
    return _plain(values, f"The column {name!r}")


def _mapped_column(table: Any, name: str) -> Array | None:
    """The array of an `ArrayDataset`'s column if it is mapped, which `values_of` would copy."""
    if not (isinstance(table, Records) and reads_like(table, Source)):
        return None
    columns = table.map_columns(lambda column: column._argument())
    held = columns.get(name) if isinstance(columns, dict) else None
    return held if isinstance(held, np.ndarray) and is_mapped(held) else None


def _of_objects(values: list[Any], name: str) -> Array:
    types = set(map(type, values))
    if all(issubclass(cls, str) for cls in types):
        return np.array(values if types == {str} else list(map(str, values)), object)
    if all(issubclass(cls, datetime.date) for cls in types):
        return np.array([_as_time(value, "M") for value in values])
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"The values of the column {name!r} differ in shape.") from None
    if types == {int} and array.dtype.kind == "f" and min(values) >= 0:
        return np.array(values, np.uint64)
    if array.dtype.kind in "OU" or (types == {int} and array.dtype.kind == "f"):
        found = ", ".join(sorted(cls.__name__ for cls in types))
        raise TypeError(
            f"The column {name!r} has values of type {found}. Make them all text, dates or "
            "numbers of up to 64 bits, and fill any that are missing."
        )
    return array


def _key(table: Any, name: str) -> Array:
    """The column of the ids or of the times."""
    if (values := _column(table, name)).ndim != 1:
        raise ValueError(f"The column {name!r} must have one value in each row.")
    if len(missing := np.flatnonzero(values != values)):
        raise ValueError(f"The column {name!r} has no value in row {missing[0]}. Drop or fill it.")
    return values


def _numbered(ids: Array) -> tuple[Array, Integers]:
    """The distinct ids in order, and each row's place among them."""
    if not ids.dtype.hasobject:
        return np.unique(np.asarray(ids), return_inverse=True)
    texts = ids.tolist()
    places = {text: place for place, text in enumerate(sorted(set(texts)))}
    return np.array(list(places), object), np.fromiter(map(places.__getitem__, texts), np.int64)


def _order_of(codes: Integers, times: Array | None) -> Integers | None:
    """The rows by series and then by time, or None if they are in that order."""
    is_rising = codes[1:] >= codes[:-1]
    if times is not None:
        is_rising &= (codes[1:] > codes[:-1]) | (times[1:] >= times[:-1])
    return None if is_rising.all() else np.lexsort([codes] if times is None else [times, codes])


def _sorted(values: Array, order: Integers | None) -> Array:
    return values if order is None else values[order]


def _static(steps: Steps, name: str, values: Array) -> Array:
    later, earlier = values[1:], values[:-1]
    differs = (later != earlier) & ((later == later) | (earlier == earlier))  # NaN is one value
    if len(changes := steps.neighbours(differs.any(tuple(range(1, values.ndim))))):
        raise ValueError(
            f"The static column {name!r} changes in {steps.place_of(changes[0] + 1)}. Name it in "
            "past_covariates or future_covariates instead."
        )
    return values[steps.bounds[:-1]]


def _as_time(time: Any, kind: str) -> Any:
    """A time as numpy compares it with a column of that kind, or None. Zones become UTC."""
    if kind not in "mM":
        return time if isinstance(time, int | float | np.integer | np.floating) else None
    if kind == "m":
        return (
            np.timedelta64(time) if isinstance(time, datetime.timedelta | np.timedelta64) else None
        )
    if isinstance(time, datetime.datetime) and time.tzinfo is not None:
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    if hasattr(time, "to_datetime64"):  # pandas' has nanoseconds
        return time.to_datetime64()
    return np.datetime64(time) if isinstance(time, str | datetime.date | np.datetime64) else None
