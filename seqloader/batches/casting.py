"""Converting a padded field to the dtype that was asked for, unless that would change it."""

from typing import Any

import numpy as np
import torch

from seqloader.batches.memory import TORCH_DTYPES


def torch_dtype(given: Any) -> torch.dtype | None:
    """A dtype of torch's or numpy's as torch's, or None for anything else."""
    if isinstance(given, np.dtype) or (isinstance(given, type) and issubclass(given, np.generic)):
        return TORCH_DTYPES.get(np.dtype(given))
    return given if isinstance(given, torch.dtype) else None


def cast(values: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """The values in that dtype. Floats may be rounded to other floats, and nothing else changes."""
    if dtype is None or dtype is (old := values.dtype):
        return values
    if values.numel() and _rank(old) > _rank(dtype):
        raise _refusal(f"a field of {old}", dtype)
    result = values.to(dtype)
    always_fits = not _rank(dtype) and dtype.is_signed and dtype.itemsize > old.itemsize
    if not (_rank(old) or always_fits):
        wide = torch.complex128 if dtype.is_complex else torch.float64
        if (is_changed := result.to(wide) != values.to(wide)).any():
            raise _refusal(f"the value {values.to(torch.float64)[is_changed][0]:.0f}", dtype)
    return result


def _rank(dtype: torch.dtype) -> int:
    return 2 if dtype.is_complex else int(dtype.is_floating_point)


def _refusal(what: str, dtype: torch.dtype) -> ValueError:
    return ValueError(
        f"dtype={dtype} cannot hold {what}. Choose a dtype that can, or set it for each field, as "
        'in dtype={"input_ids": torch.int64}.'
    )
