"""Using a dataset's `__getitems__` in place of single reads, where that is sure to be the same.

torch hands its result to `collate_fn` as it is, so some datasets return a ready batch there.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from seqloader.base.generators import (
    GLOBAL_GENERATORS,
    global_states,
    random_state_kept,
    restore_state,
)

# By id, the datasets whose `__getitems__` has been seen to return samples, and something else.
_give_samples: WeakValueDictionary[int, Any] = WeakValueDictionary()
_give_batches: WeakValueDictionary[int, Any] = WeakValueDictionary()


def read_batched(dataset: Any, keys: list[Any]) -> Iterator[Any] | None:
    """One sample for each key, or None if they have to be read one by one."""
    if id(dataset) in _give_batches or not _goes_with_getitem(dataset):
        return None
    is_known = id(dataset) in _give_samples
    states = [] if is_known else global_states()
    try:
        result = dataset.__getitems__(keys)
    except NotImplementedError:
        result = None
    is_samples = isinstance(result, list) and len(result) == len(keys)
    if is_samples and not is_known and all(_is_column(each, len(keys)) for each in result):
        # `[images, labels]` of two samples looks like two samples. Another count tells them apart.
        others = keys[:1] if len(keys) > 1 else keys * 2
        with random_state_kept():
            is_samples = len(dataset.__getitems__(others)) == len(others)
    with suppress(TypeError):  # one that cannot be referred to weakly is judged each time
        (_give_samples if is_samples else _give_batches)[id(dataset)] = dataset
    if is_samples:
        return iter(list(result))
    for generator, state in zip(GLOBAL_GENERATORS.values(), states, strict=False):
        restore_state(generator, state)
    return None


def _goes_with_getitem(dataset: Any) -> bool:
    """Whether its `__getitems__` is its own, and no subclass has overridden only `__getitem__`."""
    for holder in (dataset, *type(dataset).__mro__):
        names = getattr(holder, "__dict__", {})
        if "__getitems__" in names or "__getitem__" in names:
            return "__getitems__" in names
    return False


def _is_column(value: Any, length: int) -> bool:
    if isinstance(value, dict):
        return all(_is_column(part, length) for part in value.values())
    return (isinstance(value, list) or getattr(value, "ndim", 0) > 0) and len(value) == length
