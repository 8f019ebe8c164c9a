"""What a user may say of a table's columns, the same for a DataFrame as for files."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch

from seqloader.base.messages import type_name
from seqloader.batches.memory import NUMPY_DTYPES

Names = Iterable[str] | None
Categories = Iterable[str] | Mapping[str, Iterable[Any] | None] | None

_NULLABLE = "In", "UI", "Fl"


class TableOptions(NamedTuple):
    """The checked arguments, as plain data, since pickles hold them."""

    dtypes: Mapping[str, np.dtype[Any]] = {}
    fill: Mapping[str, Any] = {}
    categories: Mapping[str, list[Any] | None] = {}  # with None, they are found in the data
    text: Mapping[str, Any] = {}  # how delimited text is written

    @classmethod
    def checked(
        cls,
        dtypes: Mapping[str, Any] | None = None,
        fill: Mapping[str, Any] | None = None,
        categories: Categories = None,
    ) -> Self:
        if not (categories is None or isinstance(categories, Mapping)):
            categories = dict.fromkeys(as_names("categories", categories) or ())
        return cls(
            {name: _as_dtype(name, each) for name, each in _by_column("dtypes", dtypes)},
            {name: _plain(each) for name, each in _by_column("fill", fill)},
            {name: _as_listed(name, each) for name, each in _by_column("categories", categories)},
        )

    def all_dtypes(self) -> dict[str, np.dtype[Any]]:
        """With the type of each column's given categories, which other data may show otherwise."""
        implied: dict[str, np.dtype[Any]] = {}
        for name, values in self.categories.items():
            if values and (types := set(map(type, values))) in ({str}, {int}):
                implied[name] = np.dtype(
                    str if types == {str} else "u8" if max(values) >> 63 > 0 else "i8"
                )
        return implied | dict(self.dtypes)

    def only(self, names: Iterable[str]) -> Self:
        """The options for those columns and their fields."""
        kept = set(names)
        dtypes, fill, categories = (
            {key: each for key, each in part.items() if {key, key.partition(".")[0]} & kept}
            for part in cast(list[Mapping[str, Any]], self[:3])
        )
        return type(self)(dtypes, fill, categories, self.text)


def as_names(argument: str, given: Names) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = [] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a list of one or more names, not {given!r}")
    return tuple(dict.fromkeys(sorted(names) if isinstance(given, set) else names))


def _by_column(argument: str, given: Mapping[str, Any] | None) -> list[tuple[str, Any]]:
    if not (given is None or isinstance(given, Mapping)):
        raise TypeError(f"{argument} must be a dict by column, not a {type_name(given)}")
    return sorted(((str(name), each) for name, each in (given or {}).items()), key=lambda p: p[0])


def _as_dtype(name: str, given: Any) -> np.dtype[Any]:
    try:
        if hasattr(given, "num_fields"):  # Arrow's
            given = str if "string" in str(given) else given.to_pandas_dtype()
        if isinstance(given, str):  # pandas also has "Int64" and "string"
            given = (
                "str" if given == "string" else given.lower() if given[:2] in _NULLABLE else given
            )
        dtype = np.dtype(NUMPY_DTYPES[given] if isinstance(given, torch.dtype) else given)
    except (TypeError, KeyError, NotImplementedError):
        dtype = np.dtype(object)
    if dtype.base.kind not in "biufmMUS":
        raise TypeError(
            f"dtypes gives {given!r} for {name!r}. Give str, or a dtype of numpy's or torch's such "
            'as "float32" or "datetime64[s]". For codes, name the column in categories=.'
        )
    is_bare = dtype.kind in "mM" and np.datetime_data(dtype)[0] == "generic"
    return np.dtype(f"{dtype.kind}8[us]") if is_bare else dtype


def _as_listed(name: str, given: Iterable[Any] | None) -> list[Any] | None:
    if given is None:
        return None
    if isinstance(given, str | set | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"The categories of {name!r} must be a list, in the order of their codes")
    if len(set(values := list(map(_plain, given)))) < len(values):
        raise ValueError(f"The categories of {name!r} hold a value twice. List each once.")
    return values


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.number | np.str_ | np.bool_) else value
