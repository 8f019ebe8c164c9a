"""What differs between the versions of torch and numpy that we support."""

import inspect
from typing import Any

from torch.utils.data import DataLoader

_HAS_IN_ORDER = "in_order" in inspect.signature(DataLoader).parameters  # since torch 2.6


def in_order_argument(in_order: bool) -> dict[str, Any]:
    """`in_order` as a keyword argument of torch's loader, if that takes it."""
    return {"in_order": in_order} if _HAS_IN_ORDER else {}


def in_order_of(loader: Any) -> bool:
    return getattr(loader, "in_order", True)


def is_scalar_wanted(array: Any, return_scalar: bool | None) -> bool:
    """What `__array_wrap__` should return. numpy 1 does not say."""
    return array.ndim == 0 if return_scalar is None else return_scalar
