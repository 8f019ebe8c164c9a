"""`open_shards`, which checks a user's arguments and makes the dataset."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from seqloader.arrays.table_options import Categories, TableOptions, as_names
from seqloader.base.arguments import integer, is_count, local_folder
from seqloader.base.messages import type_name
from seqloader.shards.csv_options import checked_csv_options
from seqloader.shards.dataset import Arguments, Shards
from seqloader.shards.listing import as_urls
from seqloader.shards.urls import Access

_SIZE = re.compile(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def open_shards(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    columns: Iterable[str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_limit: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    max_errors: int = 0,
    dtypes: Mapping[str, Any] | None = None,
    fill: Mapping[str, Any] | None = None,
    categories: Categories = None,
    delimiter: str | None = None,
    quote: str | None = None,
    encoding: str | None = None,
    skip_lines: int | None = None,
    names: Iterable[str] | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    date_format: str | None = None,
) -> Shards:
    """Open tar, Parquet, Arrow, CSV or JSON files, on disk or in a store, as a sequence of dicts.

    The first call scans the files for their index. Shuffling then keeps to a few blocks at a time,
    which are fetched ahead into a cache.

    Args:
        paths: a file, a folder, a glob or a brace range such as `{000..127}.tar`, as a path or a
            URL, or a list of those.
        columns: the only columns, fields or suffixes that a sample is to have.
        cache_dir: where the index and the fetched blocks are kept. By default `seqloader/shards`
            in `$XDG_CACHE_HOME` or `~/.cache`. If it does not exist, it is made private.
        cache_limit: the most that the cache may hold, in bytes or as a string such as `"20GB"`,
            which is the default unless a shuffle needs more. Of the datasets that are open on one
            cache, in any process, the highest limit holds.
        storage_options: passed to fsspec's file system, for credentials and the like. A pickle
            of the dataset leaves the credentials out.
        max_errors: how many files may be left out because the scan cannot read them. Each is
            logged, and listed in the result's `errors`.
        dtypes: by column of a table, the type that it is to have: `str`, or numpy's or torch's.
        fill: by column, what stands for a missing value. Integers need it, and floats get NaN.
        categories: the columns that are to come as codes. Their values are numbered in sorted
            order, or a dict lists each column's, as another dataset's `categories` does.
        delimiter: the character between fields: by default a comma, or a tab in `.tsv`. This and
            the rest are only for CSV and TSV.
        quote: the character around a field, by default a double quote, or `""` for none.
        encoding: that of the text, by default UTF-8.
        skip_lines: how many lines to leave out at the top of each file, such as a title.
        names: the columns of files that have no header.
        decimal: the decimal mark, by default a point.
        thousands: the mark between a number's groups of three digits, if there is one.
        date_format: how dates are written if not as in ISO 8601, such as `"%d/%m/%Y"`.
    """
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"storage_options must be a dict, not a {type_name(storage_options)}")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "seqloader", "shards")
    folder = os.path.abspath(local_folder("cache_dir", default if cache_dir is None else cache_dir))
    limit = None if cache_limit is None else _as_bytes(cache_limit)
    access = Access(as_urls(paths), dict(storage_options or {}))
    text = checked_csv_options(
        delimiter=delimiter,
        quote=quote,
        encoding=encoding,
        skip_lines=skip_lines,
        names=names,
        decimal=decimal,
        thousands=thousands,
        date_format=date_format,
    )
    options = TableOptions.checked(dtypes, fill, categories)._replace(text=text)
    most = integer("max_errors", max_errors, 0)
    shards = Shards(Arguments(access, as_names("columns", columns), folder, limit, most, options))
    shards._cache.trim()
    return shards


def _as_bytes(limit: Any) -> int:
    size = int(limit) if isinstance(limit, float) and np.isfinite(limit) else limit
    if isinstance(limit, str) and (found := _SIZE.fullmatch(limit)):
        power = " kmgt".index((found[2] or " ").lower())
        size = int(float(found[1]) * (1024 if found[3] else 1000) ** power)
    if not is_count(size):
        raise ValueError(f'cache_limit must be bytes, or a string such as "20GB", not {limit!r}')
    return int(size)
