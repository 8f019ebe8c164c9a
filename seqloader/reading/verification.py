"""Making sure of a fast path, before it is trusted and while it is used.

`verify` compares a few of its samples with those that are read by sample. A `Watcher` then tells
whether the attributes that it was made from are still the same.
"""

import copy
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np
import torch

from seqloader.base.generators import BackgroundThread, global_states, random_state_kept
from seqloader.base.messages import name_of
from seqloader.base.stdlib import attributes_of
from seqloader.batches.containers import children, path_step
from seqloader.reading.tables import NotATable

Result = TypeVar("Result")
SAMPLES_COMPARED = 4  # before a fast path is trusted

# What has passed before. Other threads' draws would upset a comparison that is made beside them.
_passed: set[Hashable] = set()
_lock = threading.RLock()


class Watcher:
    """What a way of reading relies on: attributes, with copies, and calls, with their results."""

    def __init__(self) -> None:
        self.is_watching = False
        self._watched: list[Any] = []
        self._as_they_were: list[Any] = []
        # For results that must be the same object, and for those that must be equal.
        self._calls: tuple[list[Callable[[], object]], ...] = [], []
        self._results: tuple[list[object], ...] = [], []

    def is_current(self) -> bool:
        """Whether everything that is watched is still the same."""
        try:
            if self._watched != self._as_they_were:
                return False
            same, equal = self._calls
            if same and not all(map(operator.is_, map(operator.call, same), self._results[0])):
                return False
            return not equal or list(map(operator.call, equal)) == self._results[1]
        except Exception:  # as when an array has been replaced
            return False

    def watch_call(self, function: Callable[[], Result], equal: bool = False) -> Result:
        """Call a function, and rely on its giving that object again, or an `equal` one."""
        self.watch_result(function, result := function(), equal)
        return result

    def watch_result(
        self, function: Callable[[], object], result: object, equal: bool = False
    ) -> None:
        self._calls[equal].append(function)
        self._results[equal].append(result)
        self.is_watching = True

    def watch_also(self, other: "Watcher") -> None:
        """Rely on all that another does."""
        self._watched += other._watched
        self._as_they_were += other._as_they_were
        for own, theirs in zip(
            self._calls + self._results, other._calls + other._results, strict=True
        ):
            own += theirs
        self.is_watching |= other.is_watching

    def take_watched(self) -> "Watcher":
        """Another watcher of all that this one has, which then has nothing."""
        other = Watcher()
        vars(other).update({name: getattr(self, name) for name in vars(other)})
        Watcher.__init__(self)
        return other

    def watch(self, *objects: object, live: Sequence[object] = ()) -> None:
        """Rely on some objects' attributes, and on what is in those that are lists or dicts.

        The lists in `live` are left out, as each batch reads them afresh.
        """
        for each in objects:
            self.watch_attributes(each)
            held = [part for part in attributes_of(each).values() if type(part) in (list, dict)]
            self._keep([part for part in held if not any(part is other for other in live)])

    def watch_attributes(self, dataset: object) -> None:
        """Rely on the attributes of a dataset whose lists each batch reads afresh."""
        if hasattr(dataset, "__dict__"):
            self._keep([vars(dataset)])

    def _keep(self, containers: list[Any]) -> None:
        self._watched += containers
        self._as_they_were += map(copy.copy, containers)
        self.is_watching |= bool(containers)


def verify(fast: Callable[[], Any], slow: Callable[[], Any], name: str, draws: Hashable) -> None:
    """Raise `NotATable` unless both give the same batch and draw the same random numbers.

    That guards against a patch, or another version of a library. `draws` is what `fast` draws.
    It is None if neither can draw, and the generators are then left alone.
    """
    is_shared = bool(draws) and isinstance(threading.current_thread(), BackgroundThread)
    with _lock if is_shared else nullcontext():
        if is_shared and (name, draws) in _passed:
            return
        try:
            outcome = _outcome if draws is not None else lambda read: (read(), [])
            (ours, our_states), (theirs, their_states) = outcome(fast), outcome(slow)
        except NotATable:
            raise
        except Exception as error:  # reading by sample will raise it, at the right time
            raise NotATable(f"trying {name} on a few samples raised {error!r}") from None
        if difference := difference_between(ours, theirs):
            raise NotATable(f"{name} gave {difference}")
        if our_states != their_states:
            raise NotATable(f"{name} drew other random numbers by the batch than by sample")
        _passed.add((name, draws))


def on_a_copy(transforms: Sequence[Any], value: Any) -> Any:
    """Some transforms in turn, on a copy of `value`. It raises `NotATable` if they change that.

    In torch's loader they would change the dataset itself, which a batched form never does.
    """
    result = given = copy.deepcopy(value)
    for transform in transforms:
        result = transform(result)
    if _contents(given) != _contents(value):
        raise NotATable(f"{', '.join(map(name_of, transforms))} changes its input in place")
    return result


def difference_between(batch: Any, expected: Any, path: str = "") -> str | None:
    """How a batch differs from the one that was read by sample, or None if it does not."""
    parts, expected_parts = children(batch), children(expected)
    if type(batch) is type(expected) and parts and expected_parts and [*parts] == [*expected_parts]:
        found = (
            difference_between(part, expected_parts[key], path + path_step(batch, key))
            for key, part in parts.items()
        )
        return next(filter(None, found), None)
    ours, theirs, where = describe(batch), describe(expected), path and f" in field {path}"
    if ours != theirs:
        return f"{ours}{where} by the batch, but {theirs} by sample"
    if isinstance(batch, torch.Tensor):
        if batch.numel() and batch.stride() != expected.stride():
            return f"other strides{where} by the batch than by sample, both as {ours}"
        is_same = not batch.numel() or _bits(batch) == _bits(expected)
    elif isinstance(batch, np.ndarray | np.generic):
        is_same = batch.tobytes() == expected.tobytes()
    else:
        is_same = batch == expected
    return None if is_same else f"other values{where} by the batch than by sample, both as {ours}"


def describe(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, str):
        dtype = str(value.dtype).removeprefix("torch.")
        return f"{type(value).__name__} of shape {tuple(value.shape)} and dtype {dtype}"
    parts = children(value)
    return type(value).__name__ + ("" if parts is None else f" of length {len(parts)}")


def _outcome(read: Callable[[], Any]) -> tuple[Any, list[Any]]:
    with random_state_kept():
        return read(), global_states()


def _contents(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _bits(value)
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return [_contents(part) for part in (children(value) or {}).values()]


def _bits(tensor: torch.Tensor) -> bytes:
    flat = tensor.flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes()
