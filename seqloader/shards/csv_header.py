"""The header of a CSV file, and the signs that a line which was taken for one is not.

Nothing here chooses how a file is read. A sign only leads to a refusal that names the argument.
"""

import codecs
import re
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from seqloader.shards.arrow_entries import library
from seqloader.shards.csv_options import CsvOptions
from seqloader.shards.csv_text import LINE, Dialect, Stretch, count_lines
from seqloader.shards.csv_values import Values, kinds

if TYPE_CHECKING:
    import pyarrow as pa

HEAD_BYTES = 4_000_000  # within which the header ends
_DELIMITERS = ",;\t|"
_EXCEL_LINE = re.compile(rb'"?sep=([^\w"\r\n\x80-\xff])"?[,;\t]*(?:\r\n?|\n)')
_OTHER_FILES = {
    rb"\xff\xfe|\xfe\xff": 'is in UTF-16. Pass encoding="utf-16"',
    rb"[^\0]\0[^\0]\0": 'seems to be in UTF-16. Pass encoding="utf-16-le"',
    rb"\0[^\0]\0[^\0]": 'seems to be in UTF-16. Pass encoding="utf-16-be"',
    rb"\x1f\x8b|\x28\xb5\x2f\xfd": "is compressed. Add .gz or .zst to its name",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "is a workbook or an archive. Save or extract it as CSV",
    rb"version https://git-lfs": "is a Git LFS pointer. Fetch the file itself",
}
_NAMES_CURE = "If it has no header, pass names=. To replace its header, pass skip_lines=1 as well."


class Header(NamedTuple):
    """What is above a file's rows."""

    delimiter: str
    names: list[str]  # with a made-up one for each that is blank
    end: int  # in bytes
    lines: int


def unnamed(number: int) -> str:
    return f"Unnamed: {number}"  # as in pandas


def read_header(head: bytes, name: str, options: CsvOptions, encoding: str) -> Header:
    """The header in the first bytes of a file, which are in `encoding`."""
    for pattern, mistake in _OTHER_FILES.items():
        if re.match(pattern, head):
            raise ValueError(f"{name} {mistake}.")
    at = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    if at and encoding != "utf-8":
        raise ValueError(f"{name} says that it is in UTF-8. Leave out encoding={encoding!r}.")
    for _ in range(options.skip_lines or 0):
        if not (line := LINE.match(head, at)) or not line[0]:
            break
        at = line.end()
    delimiter = "\t" if re.search(r"\.tsv(\.\w+)?$", name, re.IGNORECASE) else ","
    if declared := _EXCEL_LINE.match(head, at):
        at, delimiter = declared.end(), declared[1].decode()
    dialect = Dialect(name, delimiter := options.delimiter or delimiter, options.quote, encoding)
    if options.names and at < HEAD_BYTES:
        return Header(delimiter, list(options.names), at, count_lines(head[:at]))
    text = head + b"\n" * (len(head) < HEAD_BYTES)
    while (row := dialect.row.match(text, at)) and dialect.is_blank(row[0]):
        at = row.end()
    above = count_lines(head[:at])
    if at >= len(head):
        raise ValueError(f"{name} has no header. It is empty, or skip_lines= is too high.")
    if row is None:
        raise dialect.unended(Stretch(text[at:], above))
    names = [field.strip() for field in dialect.fields(Stretch(row[0], above))]
    place = f"The header of {name}, on line {above + 1},"
    if len(names) == 1 and (others := [d for d in _DELIMITERS if d in names[0] and d != delimiter]):
        raise ValueError(
            f"{place} is the one name {names[0][:80]!r}. Pass delimiter="
            f"{max(others, key=names[0].count)!r}, or skip_lines= if that line is a title. If the "
            f"file does have one column, pass names= and skip_lines={above + 1}."
        )
    names = [each or unnamed(number) for number, each in enumerate(names)]
    if repeated := [each for each, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{place} has {repeated[0]!r} more than once. {_NAMES_CURE}")
    end = min(row.end(), len(head))
    return Header(delimiter, names, end, count_lines(head[:end]))


def check_first_rows(rows: "pa.Table", header: Header, name: str, options: CsvOptions) -> None:
    """Refuse a file whose first rows show that its header is a row, a title or all one field."""
    if options.names:
        return
    if len(header.names) == 1 or options.delimiter is None:
        _check_delimiter(rows, header, name)
    if options.skip_lines is not None:
        return
    values = Values(options)

    def are_typed(texts: list[str]) -> bool:
        cleaned = values.cleaned(library().array(texts, "string"))
        return cleaned.null_count < len(texts) and bool(values.fitting(cleaned, kinds()))

    columns = [
        (own, texts)
        for number, (own, texts) in enumerate(rows.to_pydict().items())
        if own != unnamed(number)
    ]
    typed = [[own, *texts] for own, texts in columns if are_typed(texts)]
    sure = f"If that line is the header, pass skip_lines={header.lines - 1}."
    place = f"Line {header.lines} of {name}, {header.names[:5]},"
    if typed and all(map(are_typed, typed)):
        raise ValueError(
            f"{place} has numbers or dates where the rows do. If the file has no header, pass "
            f"names=. {sure}"
        )
    is_titled = not typed and len(rows) > 2 and any(are_typed(texts[1:]) for _, texts in columns)
    if is_titled and len(header.names) > 1:
        raise ValueError(
            f"{place} may be a title, as the next row has words above the numbers. If so, pass "
            f"skip_lines={header.lines}. {sure}"
        )


def _check_delimiter(rows: "pa.Table", header: Header, name: str) -> None:
    """Refuse rows that another character divides evenly."""
    is_one = len(header.names) == 1
    lines = [header.delimiter.join(row) for row in zip(*rows.to_pydict().values(), strict=True)]
    for mark in (f"{_DELIMITERS} " if is_one else ";\t").replace(header.delimiter, ""):
        usual, times = Counter(line.strip(" ").count(mark) for line in lines).most_common(1)[0]
        if is_one and mark != " ":  # the header may be a title, which has none
            is_divided = times > max(1, len(lines) / 2)
        else:
            is_divided = times == len(lines) > 1 and "".join(header.names).count(mark) == usual
        if usual and is_divided:
            sure = f"names= and skip_lines={header.lines}"
            raise ValueError(
                f"{name} would have the columns {header.names[:5]}, and rows such as "
                f"{lines[-1][:80]!r}. Pass delimiter={mark!r}, and skip_lines= if a title is above "
                f"the header. If those are its columns, pass {sure}."
            )


def unnamed_column(name: str, header: Header, number: int) -> ValueError:
    return ValueError(
        f"The header of {name}, on line {header.lines}, has no name for column {number + 1}, which "
        f"has values. If that line is a title, pass skip_lines={header.lines}, or more if the "
        f"header is further down. {_NAMES_CURE}"
    )
