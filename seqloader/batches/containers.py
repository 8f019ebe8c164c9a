"""The one walk over containers: mappings, tuples, namedtuples, other sequences and dataclasses.

The collates, the converters and the reports all take a sample apart and put it together again.
Doing that here means that they agree on what is a leaf, and that a batch keeps its samples' types.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

from seqloader.base.stdlib import attributes_of


def transpose(containers: Sequence[Any]) -> dict[Any, Sequence[Any]] | None:
    """Group the children of alike containers by key, or return None if the first is a leaf.

    The first container decides the keys. As in torch, a group is a list under a mapping and a
    tuple under a sequence, which shows when strings are collated.
    """
    first = containers[0]
    if isinstance(first, Mapping):
        return {key: [each[key] for each in containers] for key in first}
    if _is_sequence(first):
        if len(set(map(len, containers))) > 1:
            raise RuntimeError("each element in list of batch should be of equal size")
        return dict(enumerate(zip(*containers, strict=True)))
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in dataclasses.fields(first) if hasattr(first, field.name)]
        return {name: [getattr(each, name) for each in containers] for name in names}
    return None


def children(value: Any) -> dict[Any, Any] | None:
    """A container's children by key, or None for a leaf."""
    groups = transpose([value])
    return None if groups is None else {key: group[0] for key, group in groups.items()}


def contents(value: Any) -> dict[Any, Any] | None:
    """`children`, but a mapping's are all that its `keys` or `items` gives.

    torch's collate goes by `__iter__`, which in some mappings gives values or rows.
    """
    if not isinstance(value, Mapping):
        return children(value)
    has_own_keys = type(value).keys is not Mapping.keys
    return {key: value[key] for key in value.keys()} if has_own_keys else dict(value.items())  # noqa: SIM118


def rebuild(like: Any, new_children: dict[Any, Any]) -> Any:
    """A container of the same type as `like`, or a dict or list if that type cannot be made."""
    if type(like) is dict:
        return new_children
    if isinstance(like, Mapping):
        return _rebuild_mapping(like, new_children)
    if _is_sequence(like):
        return _rebuild_sequence(like, list(new_children.values()))
    # Copying skips __post_init__, whose checks are meant for one sample, and suits frozen classes.
    clone = copy.copy(like)
    for name, child in new_children.items():
        object.__setattr__(clone, name, child)
    return clone


def map_children(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each child. A leaf, or a container left unchanged, is returned as is."""
    old = contents(value)
    if old is None:
        return value
    new = {key: function(child) for key, child in old.items()}
    return value if all(new[key] is old[key] for key in old) else rebuild(value, new)


def path_step(container: Any, key: Any) -> str:
    """How a person would write the way to a child: `["name"]`, `[0]` or `.name`."""
    if is_namedtuple(container):
        return f".{container._fields[key]}"
    if not isinstance(container, Mapping | Sequence):
        return f".{key}"
    return f'["{key}"]' if isinstance(key, str) else f"[{key!r}]"


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _rebuild_mapping(like: Any, items: dict[Any, Any]) -> Any:
    try:
        if not isinstance(like, MutableMapping):
            return _made_from(like, items)
        clone = refillable_copy(like)
        clone.update(items)
    except TypeError:
        return items
    return clone


def _rebuild_sequence(like: Any, items: list[Any]) -> Any:
    if is_namedtuple(like):
        return type(like)(*items)
    try:
        if not isinstance(like, MutableSequence):
            return _made_from(like, items)
        clone = refillable_copy(like)
        for position, item in enumerate(items):
            clone[position] = item
    except TypeError:
        return items
    return clone


def _made_from(like: Any, items: Any) -> Any:
    """`items` in a read-only class, unless its constructor takes them for one of its fields."""
    made = type(like)(items)
    parts = () if type(like) is tuple else (contents(made) or {}).values()
    return items if any(part is items for part in parts) else made


def refillable_copy(container: Any) -> Any:
    """A copy of a container that can be refilled without changing the original.

    A plain copy of a class that wraps a dict or a list would share that with the original.
    """
    clone = copy.copy(container)
    if isinstance(container, dict):
        if attributes_of(container) is container:  # its items are its attributes
            object.__setattr__(clone, "__dict__", clone)
    elif not isinstance(container, list):
        state: Any = object.__getstate__(clone)
        for attributes in state if isinstance(state, tuple) else [state]:  # and those in slots
            for name, each in list((attributes or {}).items()):
                if isinstance(each, dict | list):
                    object.__setattr__(clone, name, copy.copy(each))
    return clone
