"""The arguments of `open_shards` that say how CSV and TSV files are written."""

import codecs
from collections.abc import Sequence
from typing import Any, NamedTuple

from seqloader.base.arguments import integer


class CsvOptions(NamedTuple):
    """`open_shards` says what each means. These are the values of those that it is not given."""

    delimiter: str | None = None
    quote: str = '"'
    encoding: str = "utf-8"
    skip_lines: int | None = None
    names: Sequence[str] | None = None
    decimal: str = "."
    thousands: str = ""
    date_format: str | None = None


def checked_csv_options(**arguments: Any) -> dict[str, Any]:
    """The arguments that were given, each in one spelling, since an index is kept by them."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for name, value in given.items():
        if name == "skip_lines":
            given[name] = integer(name, value, 0)
        elif name == "names":
            given[name] = _names(value)
        elif not isinstance(value, str):
            raise TypeError(f"{name} must be a string, not {value!r}")
        elif name == "encoding":
            given[name] = _encoding(value)
        elif name == "date_format":
            if "%" not in value or "%f" in value:
                raise ValueError(
                    f'date_format must be such as "%d/%m/%Y %H:%M", with no %f, not {value!r}'
                )
        elif (name, value) != ("quote", "") and not _is_mark(value, name != "thousands"):
            raise ValueError(f"{name} must be one character, such as a comma, not {value!r}")
    options = CsvOptions(**given)
    for one, other in (("delimiter", "quote"), ("decimal", "thousands")):
        if (mark := getattr(options, one)) == getattr(options, other):
            raise ValueError(f"{one} and {other} are both {mark!r}. Pass another for one of them.")
    return given


def _is_mark(text: str, must_be_ascii: bool) -> bool:
    is_one = len(text) == 1 and not text.isalnum() and text not in "\r\n\0"
    return is_one and (text.isascii() or not must_be_ascii)


def _names(value: Any) -> list[str]:
    names = list(value) if hasattr(value, "__iter__") and not isinstance(value, str | set) else []
    if not names or not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"names must be a list with a name for each column, not {value!r}")
    if len(set(names)) < len(names):
        raise ValueError(f"names must all differ, and are {names}")
    return list(map(str, names))


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f'encoding must be such as "cp1252" or "utf-16", not {name!r}') from None
    return codecs.lookup(name).name.removesuffix("-sig")
