"""The text of a CSV file: where its header and its rows end, and its fields as strings.

pyarrow parses the rows, but does not say where they end, and passes over a quote that is never
closed. So a regular expression finds the ends, and checks the quotes on its way.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from seqloader.base.messages import format_bytes
from seqloader.shards.arrow_entries import library
from seqloader.shards.compression import Readable

if TYPE_CHECKING:
    import pyarrow as pa

MAX_ROW_BYTES = 64_000_000
LINE = re.compile(rb"[^\r\n]*+(?:\r\n?|\n|\Z)")
# In these, a byte that looks like a delimiter, a quote or a line break always is one.
_LIKE_ASCII = re.compile(r"utf-8|ascii|iso8859-\d+|cp125\d|cp437|cp85\d|mac-\w+|koi8-\w")
_QUOTE_CURE = 'Correct the line or, if quotes are ordinary characters in this file, pass quote="".'


class Stretch(NamedTuple):
    """Some whole rows, as they are in the file."""

    data: bytes
    line: int  # how many lines are above them


def is_like_ascii(encoding: str) -> bool:
    return _LIKE_ASCII.fullmatch(encoding) is not None


def count_lines(data: bytes) -> int:
    returns = data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
    return data.count(b"\n") + returns


def _not_in(encoding: str, place: str, error: UnicodeError) -> ValueError:
    found = error.object[error.start : error.end] if isinstance(error, UnicodeDecodeError) else b""
    return ValueError(
        f"{place} is not text in {encoding} ({repr(found) if found else error}). Pass the file's "
        'encoding=, such as "cp1252" for one from Excel on Windows.'
    )


class Recoded:
    """Text in an encoding such as UTF-16, as UTF-8. A read gives about as much as is asked for."""

    def __init__(self, source: Readable, encoding: str, name: str) -> None:
        self._source, self._encoding, self._name = source, encoding, name
        self._decoder = codecs.getincrementaldecoder(encoding)()

    def read(self, size: int) -> bytes:
        try:
            while data := self._source.read(size):
                if text := self._decoder.decode(data):
                    return text.encode()
            return self._decoder.decode(b"", True).encode()
        except UnicodeError as error:
            raise _not_in(self._encoding, self._name, error) from None


class Dialect:
    """How one file writes its rows, in an encoding that is like ASCII."""

    def __init__(self, name: str, delimiter: str, quote: str, encoding: str) -> None:
        self.name, self.delimiter, self._quote, self._encoding = name, delimiter, quote, encoding
        if delimiter == quote:
            raise ValueError(f"The delimiter of {name} is {quote!r}, so pass another quote=.")
        d, q = re.escape(delimiter), re.escape(quote)
        quoted = f"{q}[^{q}]*+(?:{q}{q}[^{q}]*+)*+{q}"
        # A quote opens a field only at its start. Elsewhere it is an inch mark or the like.
        fields = rf"(?:[^{q}\r\n]++|(?<=[^{d}\r\n]){q}|{quoted}(?= *[{d}\r\n]))*+"
        fields = fields if quote else r"[^\r\n]*+"
        self.row = re.compile(rf"{fields}(?:\r\n?|\n)".encode())
        self._rows = re.compile(b"(?:%b)*+" % self.row.pattern)
        self._misquoted = re.compile(f"({fields}){quoted}(?= *[^ ])".encode()) if quote else None
        self._blank = f" \t\r\n{delimiter}{quote}"

    def is_blank(self, row: bytes) -> bool:
        return not row.strip(self._blank.encode())

    def stretches(self, data: bytes, source: Readable, line: int, size: int) -> Iterator[Stretch]:
        """The rows in `data` and in the rest of `source`, about `size` bytes at a time."""
        most, has_ended = size, False
        while data or not has_ended:
            while len(data) <= most and not has_ended:
                data += (more := source.read(most + 1 - len(data)))
                has_ended = not more
            if is_last := len(data) <= most:
                end = min(len(data), self._end_of_rows(data + b"\n", len(data) + 1))
            else:
                end = self._end_of_rows(data, most + (data[most - 1 : most + 1] == b"\r\n"))
            if end:
                yield Stretch(rows := data[:end], line)
                data, line, most = data[end:], line + count_lines(rows), size
            elif data:
                if is_last or most >= MAX_ROW_BYTES or self._is_misquoted(data):
                    raise self.unended(Stretch(data, line))
                most = min(2 * most, MAX_ROW_BYTES)

    def unended(self, rest: Stretch) -> ValueError:
        """Why no row ends in some text."""
        place = f"{self.name}, line {rest.line + 1}"
        if found := self._is_misquoted(rest.data):
            return ValueError(
                f"{place} has a field that starts with a quote, and goes on after the quote that "
                f"closes it on line {rest.line + count_lines(found[0]) + 1}. The file may have "
                f"another delimiter= than {self.delimiter!r}. If not, a quote is missing or is "
                f"not doubled. {_QUOTE_CURE}"
            )
        if len(rest.data) < MAX_ROW_BYTES:
            return ValueError(f"{place} has a quote that is never closed. {_QUOTE_CURE}")
        return ValueError(
            f"{place} starts a row of over {format_bytes(MAX_ROW_BYTES)}, which is the most. It "
            f"may have a quote that is never closed. {_QUOTE_CURE}"
        )

    def fields(self, row: Stretch) -> list[str]:
        """The fields of one row, however many there are."""
        count = row.data.count(self.delimiter.encode()) + 1
        table = self._parse(row, [f"f{number}" for number in range(count)], None)
        return [column[0].as_py() for column in table.columns]

    def table(self, rows: Stretch, names: Sequence[str], wanted: Sequence[str]) -> "pa.Table":
        """Some columns as strings, without the rows in which every field is blank."""
        compute, misfits = library("pyarrow.compute"), []

        def on_misfit(row: Any) -> str:
            if not row.text.strip(self._blank):
                return "skip"
            misfits.append(row)
            return "error"

        try:
            table = self._parse(rows, names, on_misfit)
        except library().ArrowInvalid:
            if not misfits:
                raise
            raise self._misfit(rows, misfits[0]) from None
        if len(names) == 1:  # where "" is how a missing value is written
            return table.select(wanted)
        blanks: list[Any] = []
        for column in table.columns:
            blanks.append(compute.equal(compute.ascii_trim(column, " \t"), ""))
            blanks = [reduce(compute.and_, blanks)]
            if not compute.any(blanks[0]).as_py():
                return table.select(wanted)
        return table.select(wanted).filter(compute.invert(blanks[0]))

    def line_of(self, rows: Stretch, number: int, width: int) -> int:
        """The line on which a row of `table` starts."""
        found = self.row.finditer(rows.data + b"\n")
        kept = (
            r for r in found if (r[0].strip(b"\r\n") if width == 1 else not self.is_blank(r[0]))
        )
        row = next(islice(kept, number, None), None)
        return rows.line + count_lines(rows.data[: row.start() if row else None]) + 1

    def _is_misquoted(self, data: bytes) -> "re.Match[bytes] | None":
        return self._misquoted.match(data) if self._misquoted else None

    def _end_of_rows(self, data: bytes, stop: int) -> int:
        if not self._quote or data.find(self._quote.encode(), 0, stop) < 0:
            return max(data.rfind(b"\n", 0, stop), data.rfind(b"\r", 0, stop)) + 1
        found = self._rows.match(data, 0, stop)
        return found.end() if found else 0

    def _parse(self, rows: Stretch, names: Sequence[str], on_misfit: Any) -> "pa.Table":
        pyarrow, csv = library(), library("pyarrow.csv")
        # Copied, since a thread of pyarrow's that frees a Python object can hang an exit.
        text = pyarrow.BufferOutputStream()
        text.writelines([b"\n", self._in_utf8(rows), b"\n"])
        return csv.read_csv(
            pyarrow.BufferReader(buffer := text.getvalue()),
            csv.ReadOptions(
                use_threads=False,
                block_size=buffer.size + 1,
                column_names=names if on_misfit else [],
                autogenerate_column_names=not on_misfit,
            ),
            csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char=self._quote or False,
                newlines_in_values=True,
                invalid_row_handler=on_misfit,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pyarrow.string()), check_utf8=False
            ),
        )

    def _in_utf8(self, rows: Stretch) -> bytes:
        try:
            return rows.data if rows.data.isascii() else rows.data.decode(self._encoding).encode()
        except UnicodeDecodeError as error:
            line = rows.line + count_lines(rows.data[: error.start]) + 1
            raise _not_in(self._encoding, f"{self.name}, line {line}", error) from None

    def _misfit(self, rows: Stretch, row: Any) -> ValueError:
        text = row.text.encode(self._encoding)
        found = self.row.finditer(rows.data + b"\n")
        start = next((each.start() for each in found if each[0].rstrip(b"\r\n") == text), 0)
        return ValueError(
            f"{self.name}, line {rows.line + count_lines(rows.data[:start]) + 1} has "
            f"{row.actual_columns} field{'s' * (row.actual_columns != 1)} where "
            f"{row.expected_columns} {'is' if row.expected_columns == 1 else 'are'} named: "
            f"{row.text[:80]!r}. If a title is above the header, pass skip_lines=. If fields are "
            f"not divided by {self.delimiter!r}, pass delimiter=. Otherwise correct the line."
        )
