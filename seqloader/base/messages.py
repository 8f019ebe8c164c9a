"""Text for a person to read: names, notes on errors, warnings, and tables.

A lazy stage fails long after the line that made it, and a warning's cause is often found deep in
the package. So these helpers find the user's own line, and name things as the user knows them.
"""

import importlib
import linecache
import sys
import warnings
from collections.abc import Sequence
from html import escape
from types import FrameType
from typing import Any, Self

from seqloader.base import stdlib
from seqloader.base.stored import stored_as

Row = Sequence[str]


@stored_as("Report")
class Report(str):
    """A table as a string, which shows as itself at the REPL and as HTML in Jupyter.

    Columns whose name starts with > align right.
    """

    _table: tuple[str, Row, Sequence[Row], Sequence[str]]

    def __new__(
        cls, title: str, columns: Row, rows: Sequence[Row], remarks: Sequence[str] = ()
    ) -> Self:
        table = [[name.lstrip(">") for name in columns], *rows] if rows else []
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(
                cell.rjust(width) if name.startswith(">") else cell.ljust(width)
                for cell, width, name in zip(row, widths, columns, strict=True)
            )
            for row in table
        ]
        text = "\n".join([title, *(f"  {line}".rstrip() for line in lines), *remarks])
        report = super().__new__(cls, text)
        report._table = title, columns, rows, remarks
        return report

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self._table

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_table"}

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        title, columns, rows, remarks = self._table

        def html_row(tag: str, row: Row) -> str:
            cells = (
                f'<{tag} style="text-align:{"right" if name.startswith(">") else "left"};'
                f'white-space:pre-wrap">{escape(cell)}</{tag}>'
                for cell, name in zip(row, columns, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        head = html_row("th", [name.lstrip(">") for name in columns])
        body = "".join(html_row("td", row) for row in rows)
        after = "".join(f"<p>{escape(remark)}</p>" for remark in remarks)
        # The classes keep MathJax from typesetting whatever lies between two dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(title)}</b></p>'
            f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{after}</div>"
        )


def name_of(function: Any) -> str:
    """A short name for a callable, which never calls its `repr`."""
    while not hasattr(function, "__name__") and hasattr(function, "func"):  # a partial
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def type_name(value: object) -> str:
    """The name of a value's class for a message. A private class of ours goes by its kind."""
    cls = type(value)
    if not is_ours(cls) or cls.__name__ in sys.modules["seqloader"].__all__:
        return cls.__name__
    if hasattr(cls, "__next__"):
        return "running iterator"
    if cls.__module__.startswith("seqloader.stages."):
        return "stage"
    return next(base.__name__ for base in cls.__mro__ if not is_ours(base))


def is_ours(cls: type) -> bool:
    """Whether a class is defined in this package."""
    return str(cls.__module__).startswith("seqloader.")


def name_stage(label: str, made_at: str) -> str:
    """A stage as an error names it, with the `calling_line` that made it if that is known."""
    return f"the stage {label}" + (f" (made at {made_at})" if made_at else "")


def add_note(error: BaseException, note: str) -> None:
    """Like `error.add_note`, but it also works on a frozen dataclass, and adds a note only once."""
    notes = vars(error).setdefault("__notes__", [])
    if isinstance(notes, list) and note not in notes:
        notes.append(note)


def callers_frame() -> tuple[FrameType, int]:
    """The innermost frame outside this package, and how many calls away it is."""
    frame, distance = stdlib.current_frame(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("seqloader."):
        frame, distance = frame.f_back, distance + 1
    return frame, distance


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning at the user's line, however deep in the package the cause is found."""
    warnings.warn(message, category, stacklevel=callers_frame()[1])


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1 row" and "1,200 processes"."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


def calling_line() -> str:
    """The file, line and text of the user's call. `inspect.stack()` is a hundred times slower."""
    frame, _ = callers_frame()
    file, number = frame.f_code.co_filename, frame.f_lineno
    text = linecache.getline(file, number).strip()
    return f"{file}, line {number}" + (f": `{text}`" if text else "")


def import_extra(module: str, extra: str, feature: str) -> Any:
    """Import an optional module, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{feature} needs {module}. Install it with: pip install "seqloader[{extra}]"'
        ) from error
