"""`describe`: a table of the fields of one item, with their shapes, dtypes and bytes.

It walks the item as the collate would, so its rows are the fields that a batch will have.
"""

import sys
from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

from seqloader.base import torch_internals
from seqloader.base.messages import Report, format_bytes
from seqloader.batches.containers import children, path_step

_MAX_CHILDREN = 20


class _Field(NamedTuple):
    """One row of the table."""

    path: str
    kind: str
    shape: str
    dtype: str
    size: int


def describe(item: Any, index: int) -> Report:
    fields = list(_fields(item, "item"))
    rows = [(*field[:4], format_bytes(field.size)) for field in fields]
    title = f"Item {index}: {format_bytes(fields[0].size)}"
    return Report(title, ["field", "type", "shape", "dtype", ">bytes"], rows)


def size_of(item: object) -> int:
    """The bytes of all its fields."""
    return next(_fields(item, "")).size


def is_pil_image(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")  # if it was never imported, this is not one
    return module is not None and isinstance(value, module.Image)


def _fields(value: Any, path: str) -> Iterator[_Field]:
    parts = children(value)
    if parts is None:
        yield _Field(path, type(value).__name__, *_measure(value))
        return
    inner = [list(_fields(part, path + path_step(value, key))) for key, part in parts.items()]
    total = sum(fields[0].size for fields in inner)
    kinds = {type(part) for part in parts.values()}
    # A list of numbers or strings is one field to a reader, not one for each element.
    is_flat = isinstance(value, Sequence) and len(kinds) == 1 and len(parts) > 2
    is_flat = is_flat and issubclass(next(iter(kinds)), Number | str | bytes)
    dtype = kinds.pop().__name__ if is_flat else ""
    yield _Field(path, type(value).__name__, f"({len(parts)},)", dtype, total)
    if not is_flat:
        for fields in inner[:_MAX_CHILDREN]:
            yield from fields
        if rest := inner[_MAX_CHILDREN:]:
            yield _Field(f"and {len(rest)} more", "", "", "", sum(each[0].size for each in rest))


def _measure(leaf: Any) -> tuple[str, str, int]:
    if isinstance(leaf, torch.Tensor):
        shape = "nested" if leaf.is_nested else str(tuple(leaf.shape))
        count = torch_internals.stored_count(leaf) if "sparse" in str(leaf.layout) else leaf.numel()
        return shape, str(leaf.dtype).removeprefix("torch."), count * leaf.element_size()
    if isinstance(leaf, np.ndarray | np.generic):
        return str(leaf.shape), str(leaf.dtype), leaf.nbytes
    if is_pil_image(leaf):
        return _measure(np.asarray(leaf))
    if isinstance(leaf, str | bytes):
        size = len(leaf.encode(errors="replace") if isinstance(leaf, str) else leaf)
        return f"({len(leaf)},)", "", size
    return "", "", sys.getsizeof(leaf)
