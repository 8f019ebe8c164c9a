"""The private names of other libraries that we use. None of them is imported here."""

from typing import Any


def row_numbers_of(dataset: Any) -> Any:
    """The Arrow column that says which rows of its table a `Dataset` has, or None for all."""
    return None if dataset._indices is None else dataset._indices.table.column(0)
