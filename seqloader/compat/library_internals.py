"""The private names of torchvision and `datasets` that we use. Neither is imported here."""

from typing import Any


def fill_of(transform: Any, cls: type) -> Any:
    """What a padding transform of either version fills an input of that type with."""
    by_type = getattr(transform, "_fill", None)
    return transform.fill if by_type is None else by_type.get(cls, by_type.get("others", ...))


def row_numbers_of(dataset: Any) -> Any:
    """The Arrow column that says which rows of its table a `Dataset` has, or None for all."""
    return None if dataset._indices is None else dataset._indices.table.column(0)
