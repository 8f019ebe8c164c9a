"""`PadCollate`, a collate for samples that differ in length.

This file walks a sample, and works out which options apply to each field. `padding` then pads the
field, and whatever cannot be padded is left to the default collate.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.base.arguments import is_count, is_integer
from seqloader.base.messages import add_note
from seqloader.base.stored import stored_as
from seqloader.batches.collate import (
    Cell,
    ColumnBacked,
    collate_into,
    has_own_rule,
    is_default_collate,
    regroup,
)
from seqloader.batches.containers import is_namedtuple, path_step, transpose
from seqloader.batches.memory import HEAP, STAY_IN_NUMPY, Memory
from seqloader.batches.padding import IGNORED, LABELS, LOSS_MASKS, Padding, cast, torch_dtype


@stored_as("PadCollate")
@dataclass(frozen=True)
class PadCollate:
    """Like `default_collate`, but pads arrays, tensors and lists of numbers to one size.

    Each argument is one value for all fields, or a dict or tuple in the shape of a sample that sets
    it field by field. Fields that a dict leaves out get the default.

    >>> PadCollate(pad_value=(0, -100))([([5, 6], [1, 1]), ([7], [2])])
    [tensor([[5, 6],
            [7, 0]]), tensor([[   1,    1],
            [   2, -100]])]

    Args:
        pad_value: what fills the gaps. The field's dtype must be able to hold it. Unless they have
            values of their own, `labels` get -100, which losses ignore, and an `attention_mask`,
            `completion_mask` or `assistant_masks` gets 0. A negative value holds for `labels` too.
        side: which end of a short sequence is padded, `"right"` or `"left"`.
        batch_first: whether a padded field is (batch, time, ...) rather than (time, batch, ...).
        multiple_of: the padded length is rounded up to a multiple of this.
        lengths: whether to add the lengths before padding. In a dict they go under the field's key
            plus `"_lengths"`, or under the string given here. Any other padded field becomes the
            tuple `(padded, lengths)`.
        mask: the same for a mask that is true where the data is real. It comes after the lengths.
        axis: which axis of a field is padded, such as -1 for audio of shape (1, T). A tuple of
            integers is several axes, as (1, 2) is for images, so set it per field with a dict or
            a list. The lengths and the mask cover only these axes.
        dtype: what a padded field is converted to, if not None. Floats may be rounded to other
            floats. Any other change of a value is an error.
    """

    pad_value: Any = 0
    side: Any = "right"
    batch_first: Any = True
    multiple_of: Any = 1
    _: KW_ONLY
    lengths: Any = False
    mask: Any = False
    axis: Any = 0
    dtype: Any = None

    def __post_init__(self) -> None:
        for name, (is_valid, expected) in _RULES.items():
            _check(name, getattr(self, name), is_valid, expected)

    def __getstate__(self) -> dict[str, Any]:
        # Caches hash this, and those from before there were these two must stay valid.
        unset = {"axis": self.axis == 0, "dtype": self.dtype is None}
        return {name: value for name, value in vars(self).items() if not unset.get(name)}

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self.collate_into(samples, HEAP)

    def collate_into(self, samples: Sequence[Any], memory: Memory) -> Any:
        """The same batch as calling it gives, with the padded fields placed in `memory`."""
        return _alone(_collate(_Options(**vars(self)), samples, memory))


class Stacked(ColumnBacked):
    """The numbers or dates of one field, which were stacked as they were read."""

    def __init__(self, values: NDArray[Any]) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, key: Any) -> Any:
        return self._values[key]

    def collated(self, memory: Memory) -> Any:
        values = self._values
        return values if values.dtype.kind in STAY_IN_NUMPY else torch.from_numpy(values)


class ByField(Sequence[dict[str, Any]]):
    """Samples that are dicts, given as each field's values, so that no dict is made for each."""

    def __init__(self, groups: dict[str, Sequence[Any]]) -> None:
        self.groups = groups

    def __len__(self) -> int:
        return len(next(iter(self.groups.values())))

    def __getitem__(self, key: Any) -> Any:
        return {name: values[key] for name, values in self.groups.items()}


def is_ours(collate_fn: object) -> bool:
    """Whether it is the default collate or a `PadCollate`, whose needs are known."""
    return is_default_collate(collate_fn) or type(collate_fn) is PadCollate


class _Options(NamedTuple):
    """A `PadCollate`'s arguments, as they apply to one part of a sample."""

    pad_value: Any = 0
    side: Any = "right"
    batch_first: Any = True
    multiple_of: Any = 1
    lengths: Any = False
    mask: Any = False
    axis: Any = 0
    dtype: Any = None

    def per_field(self) -> list[str]:
        if _SINGLE_OPTIONS.issuperset(map(type, self)):
            return []
        return [name for name, each in self._asdict().items() if _is_per_field(name, each)]


class _Padded(NamedTuple):
    values: torch.Tensor
    extras: list[tuple[str, str | bool, torch.Tensor]]  # each option's name, value and result


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "pad_value": (lambda value: isinstance(value, Real | np.bool_), "a number"),
    "side": (
        lambda value: isinstance(value, str) and value in ("left", "right"),
        '"left" or "right"',
    ),
    "batch_first": (lambda value: isinstance(value, bool), "True or False"),
    "multiple_of": (is_count, "a positive integer"),
    "lengths": (lambda value: isinstance(value, bool | str), "True, False or a key"),
    "mask": (lambda value: isinstance(value, bool | str), "True, False or a key"),
    "axis": (lambda value: is_integer(value) or _are_axes(value), "an integer or a tuple of them"),
    "dtype": (
        lambda value: value is None or torch_dtype(value) is not None,
        "a dtype of torch's or numpy's, such as torch.int64",
    ),
}
_LEAVES = {bool, int, float, str}
_SINGLE_OPTIONS = {*_LEAVES, type(None), torch.dtype}


def _are_axes(given: Any) -> bool:
    return isinstance(given, tuple) and bool(given) and all(map(is_integer, given))


def _is_per_field(name: str, given: Any) -> bool:
    return isinstance(given, dict | list | tuple) and not (name == "axis" and _are_axes(given))


def _collate(options: _Options, values: Sequence[Any], memory: Memory) -> Any:
    first = values[0]
    per_field = options.per_field()
    if type(first) is Cell or type(values) is Cell:
        return list(values)
    if not per_field and (padded := _pad(options, values, memory)) is not None:
        return padded
    if type(first) is list and len(set(map(length_hint, values))) > 1:
        raise RuntimeError(
            "PadCollate cannot pad these lists of different lengths. It pads "
            "arrays, tensors, and lists of numbers. Convert the field to one of those, or drop it."
        )
    groups: dict[Any, Sequence[Any]] | None = None
    if not (type(first) in _LEAVES or has_own_rule(type(first))):
        groups = values.groups if isinstance(values, ByField) else transpose(values)
    if groups is None and per_field:
        raise ValueError(f"{per_field[0]} is set per field, but a {type(first).__name__} has none.")
    if groups is None:
        return collate_into(values, memory)
    fields = {}
    for key, inner in _split(options, per_field, first, groups).items():
        try:
            fields[key] = _collate(inner, groups[key], memory)
            if "dtype" in per_field and isinstance(fields[key], torch.Tensor):
                fields[key] = cast(fields[key], torch_dtype(inner.dtype))  # named, if not padded
        except Exception as error:
            add_note(error, f"Raised in field {path_step(first, key)}.")
            raise
    if isinstance(first, Mapping):
        return regroup(first, _side_by_side(fields))
    return regroup(first, {key: _alone(field) for key, field in fields.items()})


def _pad(options: _Options, values: Sequence[Any], memory: Memory) -> _Padded | None:
    if not isinstance(values[0], torch.Tensor | np.ndarray | list):
        return None
    if isinstance(values[0], np.ndarray) and values[0].dtype.kind in STAY_IN_NUMPY:
        return None
    padding = Padding._make((*options[:4], options.axis, torch_dtype(options.dtype)))
    if (result := padding.pad(values, memory)) is None:
        return None
    padded, lengths = _Padded(result[0], []), result[1]
    if options.lengths:
        padded.extras.append(("lengths", options.lengths, torch.from_numpy(lengths)))
    if options.mask:
        padded.extras.append(("mask", options.mask, padding.mask(lengths)))
    return padded


def _for_name(name: Any, options: _Options, values: Sequence[Any]) -> _Options:
    """The options of a field that has no `pad_value` of its own.

    A value that is meant for tokens would be a real class in `labels`, and true in a mask.
    """
    if not (name == LABELS or name in LOSS_MASKS or str(name).endswith("attention_mask")):
        return options
    arrays = [each for each in values if isinstance(each, torch.Tensor | np.ndarray)]
    if not (arrays or isinstance(values[0], list)):
        return options
    if name != LABELS:
        return options._replace(pad_value=0)
    if not options.pad_value >= 0:
        return options
    items = arrays or [each[0] for each in values if each]
    if not all(isinstance(each, Real | np.bool_ | torch.Tensor | np.ndarray) for each in items):
        return options  # a list of records, such as a detector's
    dtype = torch_dtype(getattr(items[0], "dtype", np.dtype(type(items[0])))) if items else None
    if options.dtype is None and dtype is not None and not dtype.is_signed:
        options = options._replace(dtype=torch.int64)
    return options._replace(pad_value=IGNORED)


def _split(
    options: _Options, per_field: list[str], sample: Any, groups: dict[Any, Sequence[Any]]
) -> dict[Any, _Options]:
    """The options for each of a container's fields."""
    keys = list(groups)
    inner, have_values = dict.fromkeys(keys, options), set()
    names = dict(zip(sample._fields, keys, strict=True)) if is_namedtuple(sample) else {}
    for option in per_field:
        given = getattr(options, option)
        pairs = given.items() if isinstance(given, dict) else enumerate(given)
        chosen = {names.get(key, key): value for key, value in pairs}
        if not chosen.keys() <= set(keys) or not (
            isinstance(given, dict) or len(given) == len(keys)
        ):
            raise ValueError(
                f"{option}={given!r} does not match the sample, whose fields are "
                f"{list(names) or keys}."
            )
        default = _Options._field_defaults[option]
        inner = {key: inner[key]._replace(**{option: chosen.get(key, default)}) for key in keys}
        if option == "pad_value":
            have_values = set(chosen)
    for name, key in (names or dict(zip(keys, keys, strict=True))).items():
        if key not in have_values:
            inner[key] = _for_name(name, inner[key], groups[key])
    return inner


def _alone(field: Any) -> Any:
    if not isinstance(field, _Padded):
        return field
    return (field.values, *(extra[2] for extra in field.extras)) if field.extras else field.values


def _side_by_side(fields: dict[Any, Any]) -> dict[Any, Any]:
    batch = {}
    for key, field in fields.items():
        batch[key] = field.values if isinstance(field, _Padded) else field
        for option, wish, result in field.extras if isinstance(field, _Padded) else ():
            name = wish if isinstance(wish, str) else f"{key}_{option}"
            if name in fields or name in batch:
                raise ValueError(
                    f"The {option} of {key!r} cannot go under {name!r}, which is taken. Choose a "
                    f'key for each field, as in {option}={{{key!r}: "another_key"}}.'
                )
            batch[name] = result
    return batch


def _check(name: str, given: Any, is_valid: Callable[[Any], bool], expected: str) -> None:
    if _is_per_field(name, given):
        for inner in given.values() if isinstance(given, dict) else given:
            _check(name, inner, is_valid, expected)
    elif not is_valid(given):
        raise ValueError(f"{name} must be {expected}, not {given!r}")
