"""From the strings of a CSV column to values, and which types can hold them.

pyarrow would choose a type from the first rows, and round a long id. Here a scan keeps the types
that hold every value so far, and the column gets the first that is left after all of the files.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from seqloader.shards.arrow_entries import library
from seqloader.shards.csv_options import CsvOptions
from seqloader.shards.text_format import DOUBT

if TYPE_CHECKING:
    import pyarrow as pa

_EXACT_BELOW = 2**53  # in a float64
_TRIED_FIRST = 32  # values, since a cast is slow to fail
_SPELT_NUMBER = r"^[-+]?(\d+([.,]\d+)?|\d{1,3}([,.'’\pZ]\d{3})+([.,]\d+)?)$"  # noqa: RUF001


@cache
def kinds() -> dict[str, "pa.DataType"]:
    """The types that a column can be found to have, by name. The earlier is preferred."""
    pyarrow = library()
    times = [pyarrow.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("s", "us", "ns")]
    numbers = pyarrow.int64(), pyarrow.uint64(), pyarrow.float64(), pyarrow.bool_()
    return {str(kind): kind for kind in (*numbers, pyarrow.date32(), *times)}


def is_text(kind: "pa.DataType") -> bool:
    return kind in (library().string(), library().binary())


def first_refused(values: Any, convert: Callable[[Any], object]) -> int:
    """The place of the first value that makes a conversion of them all raise."""
    start, stop = 0, len(values)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            convert(values[start:middle])
            start = middle
        except (ValueError, TypeError, OverflowError):
            stop = middle
    return start


class Values:
    """Reads numbers and dates as some options spell them."""

    def __init__(self, options: CsvOptions) -> None:
        self._options, self._compute = options, library("pyarrow.compute")
        self._missing = library().array(library("pyarrow.csv").ConvertOptions().null_values)

    def cleaned(self, text: "pa.Array") -> "pa.Array":
        """Without spaces around them, and with a null for each that is empty or such as NA."""
        text = self._compute.ascii_trim_whitespace(text)
        is_missing = self._compute.is_in(text, self._missing)
        return self._compute.if_else(is_missing, None, text) if is_missing.true_count else text

    def convert(self, text: "pa.Array", kind: "pa.DataType", has_fill: bool = False) -> "pa.Array":
        """Raises `ValueError` if a value does not fit. Empty text is missing if it has a fill."""
        if is_text(kind):
            compute = self._compute
            return compute.if_else(compute.equal(text, ""), None, text) if has_fill else text
        text, types = self.cleaned(text), library().types
        if types.is_integer(kind):
            with suppress(ValueError):
                return self._probed(text, kind)
            # pandas writes 3.0 in a column of integers that has gaps.
            point = f"[{self._options.decimal}]0*$"
            text = self._compute.replace_substring_regex(text, point, "")
        if types.is_timestamp(kind) and kind.tz is None:
            with suppress(ValueError):
                return self._probed(text, kind)
            kind = library().timestamp(kind.unit, "UTC")  # numpy's dtypes name no zone
        return self._probed(text, kind)

    def preferred(self) -> list[str]:
        """The names of the `kinds`. What fits a date_format such as %Y%m%d is no integer."""
        is_date = library().types.is_temporal
        return sorted(
            kinds(), key=lambda n: not (self._options.date_format and is_date(kinds()[n]))
        )

    def misdated(self, cleaned: "pa.Array") -> int | None:
        """The place of the first value that is no date, if they start as the date_format says."""
        if not (form := self._options.date_format):
            return None
        dates = self._compute.strptime(cleaned, form, "s", error_is_null=True)
        are_dates = dates.is_valid().filter(cleaned.is_valid())
        if not (are_dates[0].as_py() and are_dates.false_count):
            return None
        is_other = self._compute.and_(dates.is_null(), cleaned.is_valid())
        return int(self._compute.index(is_other, True).as_py())

    def fitting(self, cleaned: "pa.Array", names: Iterable[str]) -> list[str]:
        """Those of some `kinds` that hold each value exactly."""
        return [name for name in names if self._holds(cleaned, kinds()[name])]

    def are_spelt_numbers(self, cleaned: "pa.Array") -> bool:
        """Whether all would be numbers with some decimal mark and some mark for thousands."""
        return all(
            self._compute.match_substring_regex(part, _SPELT_NUMBER).false_count == 0
            for part in (cleaned[:_TRIED_FIRST], cleaned)
        )

    def misspelt(self, cleaned: "pa.Array") -> int | None:
        """The place of the first value that is not a number as the options spell one."""
        double = library().float64()
        try:
            self._probed(cleaned, double)
        except ValueError:
            return first_refused(cleaned, lambda part: self._cast(part, double))
        return None

    def _holds(self, text: "pa.Array", kind: "pa.DataType") -> bool:
        compute = self._compute
        try:
            values = self._probed(text, kind)
        except ValueError:
            return False
        if library().types.is_floating(kind):
            large = text.filter(compute.greater_equal(compute.abs(values), float(_EXACT_BELOW)))
            return not compute.match_substring_regex(self._plain(large), r"^[-+]?\d+$").true_count
        return True

    def _probed(self, text: "pa.Array", kind: "pa.DataType") -> "pa.Array":
        if len(text) > _TRIED_FIRST:
            self._cast(text[:_TRIED_FIRST], kind)
        return self._cast(text, kind)

    def _cast(self, text: "pa.Array", kind: "pa.DataType") -> "pa.Array":
        pyarrow, compute, types = library(), self._compute, library().types
        if types.is_integer(kind):
            if any(compute.starts_with(text, start).true_count for start in ("0x", "0X")):
                raise ValueError("pyarrow would read a hash as a number, and wrap it around")
            if compute.starts_with(text, "+").true_count:
                text = compute.replace_substring_regex(text, r"^\+(\d)", r"\1")
            return self._plain(text).cast(kind)
        if types.is_floating(kind):
            exact = self._plain(text).cast(pyarrow.float64())
            values = exact.cast(kind)
            if values is not exact and self._infinities(values) > self._infinities(exact):
                raise ValueError("a number is too large")
            return values
        if self._options.date_format and (types.is_timestamp(kind) or types.is_date(kind)):
            dates = compute.strptime(text, self._options.date_format, "s", error_is_null=True)
            if "%Y" in self._options.date_format:  # pyarrow would take 24 for the year 24
                dates = compute.if_else(compute.match_substring_regex(text, r"\d{4}"), dates, None)
            others = compute.if_else(dates.is_null(), text, None).cast(kind)
            if not (values := dates.cast(kind)).cast(dates.type).equals(dates):
                raise ValueError("a date has a time")
            return compute.coalesce(values, others)
        return text.cast(kind)

    def _infinities(self, values: "pa.Array") -> int:
        return int(self._compute.is_inf(values.cast("float64")).true_count)

    def _plain(self, text: "pa.Array") -> "pa.Array":
        """Numbers as pyarrow reads them."""
        compute, decimal, thousands = self._compute, self._options.decimal, self._options.thousands
        if thousands:
            grouped = text.filter(compute.match_substring(text, thousands))
            pattern = rf"^[-+]?\d{{1,3}}(\Q{thousands}\E\d{{3}})+(\Q{decimal}\E\d*)?$"
            if compute.match_substring_regex(grouped, pattern).false_count:
                raise ValueError("a mark for thousands is out of place")
            text = compute.replace_substring(text, thousands, "")
        if decimal != ".":
            if compute.match_substring(text, ".").true_count:
                raise ValueError("a number has another decimal mark")
            text = compute.replace_substring(text, decimal, ".")
        return text


class Findings:
    """What a scan has seen of one column of a file."""

    has_values = has_gaps = False
    _is_spelt = True  # whether all its values are numbers, as someone might write them
    _doubt = _date_doubt = ""

    def __init__(self, name: str, values: Values) -> None:
        self.name, self._values, self._kinds = name, values, values.preferred()

    def add(self, text: "pa.Array", place: Callable[[int], str]) -> None:
        if not (self._kinds or self._is_spelt):
            return
        cleaned = self._values.cleaned(text)
        self.has_gaps |= cleaned.null_count > 0
        if cleaned.null_count == len(cleaned):
            return
        self.has_values, had_kinds = True, bool(self._kinds)
        self._kinds = self._values.fitting(cleaned, self._kinds)
        if had_kinds and not self._kinds and (row := self._values.misdated(cleaned)) is not None:
            self._date_doubt = (
                f"{place(row)} has {text[row].as_py()[:80]!r} in the column {self.name!r}, which "
                f"does not fit date_format=. Correct one, or pass dtypes={{{self.name!r}: str}}."
            )
        if "double" not in self._kinds:
            self._is_spelt = self._is_spelt and self._values.are_spelt_numbers(cleaned)
        is_open = self._is_spelt and not (self._kinds or self._doubt)
        if is_open and (row := self._values.misspelt(cleaned)) is not None:
            self._doubt = (
                f"{place(row)} has {text[row].as_py()!r} in the column {self.name!r}. Say how "
                'numbers are written, as with decimal="," or thousands=",", or pass '
                f"dtypes={{{self.name!r}: str}} if they are text."
            )

    def field(self) -> "pa.Field":
        """The column, with what `common_kind` must know of it."""
        doubt = self._date_doubt or (self._doubt if self._is_spelt else "")
        notes = {b"kinds": ";".join(self._kinds), DOUBT: doubt}
        kind = kinds()[self._kinds[0]] if self._kinds else library().string()
        return library().field(self.name, kind if self.has_values else "null", metadata=notes)


def common_kind(fields: Sequence["pa.Field"]) -> "pa.DataType":
    """The first type that holds a column in all of the files."""
    pyarrow, listed = library(), [field.metadata[b"kinds"].decode().split(";") for field in fields]
    left = [name for name in listed[0] if name and all(name in names for names in listed)]
    if all(field.type == pyarrow.null() for field in fields):
        return pyarrow.float64()
    return kinds()[left[0]] if left else pyarrow.string()
