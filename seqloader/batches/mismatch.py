"""Explaining why samples would not collate: which field, which samples, and how they differ.

torch's error gives two shapes and no index. This runs only after a collate has failed, so it can
afford to collate each field again in order to find the one at fault.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from seqloader.base.messages import type_name
from seqloader.batches.collate import default_collate
from seqloader.batches.containers import children, path_step, transpose

_MAX_KINDS = 4
_MAX_INDICES = 8


def explain_mismatch(
    samples: Sequence[Any], keys: Sequence[Any], key_name: str, file_at: Callable[[int], str | None]
) -> str:
    """Describe the first field that fails. `keys` and `file_at` say where each sample came from."""
    path, values = _failing_field(samples)
    field = f"field {path}" if path else "the samples"
    places = defaultdict(list)
    for place, description in enumerate(_describe_all(values)):
        places[description].append(place)
    lines: list[str] = []
    for text, found in places.items():
        file = file_at(found[0]) if len(lines) < _MAX_KINDS else None
        source = f" ({'the first is ' * (len(found) > 1)}from {file})" if file else ""
        lines.append(f"  {text} at {name_keys(key_name, [keys[n] for n in found])}{source}")
    if len(lines) > _MAX_KINDS:
        lines[_MAX_KINDS:] = [f"  and {len(lines) - _MAX_KINDS} more kinds"]
    if _differ_only_in_length(values):
        lines.append("To pad them to one length, pass collate_fn=seqloader.PadCollate().")
    return "\n".join([f"Cannot collate {field}. Found:", *lines])


def name_keys(key_name: str, keys: Sequence[Any], most: int = _MAX_INDICES) -> str:
    """Keys as a message gives them: `dataset index 3`, or `dataset indices 3, 7 and 20 more`."""
    plain = [key.tolist() if isinstance(key, np.generic | torch.Tensor) else key for key in keys]
    if len(plain) == 1:
        return f"{key_name} {plain[0]!r}"
    rest = f" and {len(plain) - most} more" if len(plain) > most else ""
    plural = key_name.replace("index", "indices") if "index" in key_name else f"{key_name}s"
    return f"{plural} {', '.join(map(repr, plain[:most]))}{rest}"


def _failing_field(values: Sequence[Any], path: str = "") -> tuple[str, Sequence[Any]]:
    groups = None
    with suppress(Exception):
        groups = transpose(values)
    for key, group in (groups or {}).items():
        try:
            default_collate(group)
        except Exception:
            return _failing_field(group, path + path_step(values[0], key))
    return path, values


def _describe_all(values: Sequence[Any]) -> list[str]:
    wanted = list(values[0]) if isinstance(values[0], Mapping) else []
    uneven_keys = [k for k in wanted if any(isinstance(v, Mapping) and k not in v for v in values)]
    return [_describe(value, uneven_keys) for value in values]


def _describe(value: Any, uneven_keys: list[Any]) -> str:
    name = type_name(value)
    if value is None:
        return "None"
    if isinstance(value, torch.Tensor) and value.is_nested:
        return f"nested {name}"
    if isinstance(value, np.ndarray | torch.Tensor):
        return f"{name} of shape {tuple(value.shape)} and dtype {value.dtype}"
    if isinstance(value, Mapping) and uneven_keys:
        missing = [key for key in uneven_keys if key not in value]
        verb, keys = ("without", missing) if missing else ("with", uneven_keys)
        return f"{name} {verb} {', '.join(map(repr, keys))}"
    if isinstance(value, Sequence) and children(value) is not None:
        return f"{name} of length {len(value)}"
    return name


def _differ_only_in_length(values: Sequence[Any]) -> bool:
    with suppress(Exception):
        shapes = {tuple(v.shape) if hasattr(v, "shape") else np.shape(v) for v in values}
        return len(shapes) > 1 and () not in shapes and len({s[1:] for s in shapes}) == 1
    return False
