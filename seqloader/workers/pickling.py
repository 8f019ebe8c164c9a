"""What the pickles between the training process and its workers need beyond Python's own.

An object can be left out of a pickle and sent beside it, as a batch's tensors are. A class that no
import reaches, such as a notebook's, is named by its id in the training process, so a batch comes
back with the very class that the dataset used. And if something will not pickle, the error can name
the part.
"""

import copyreg
import io
import pickle
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

from seqloader.base import stdlib
from seqloader.reading.reachable import steps_into

# Returns what `__reduce__` would, or NotImplemented to leave the object to pickle.
Reducer = Callable[[Any], Any]
Buffer = bytes | bytearray | memoryview

# In the training process: the classes and functions that workers may name by their id here.
_definitions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# In a worker that was not forked: for each one that came by value, the original's id.
_original_ids: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class OutOfBand:
    """A placeholder in a pickle, for the object of that number among those sent beside it."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return OutOfBand, (self.number,)


def out_of_band(value: Any, objects: list[Any]) -> OutOfBand:
    """Add an object to those that are sent beside the pickle, and return its placeholder."""
    objects.append(value)
    return OutOfBand(len(objects) - 1)


def reduce_out_of_band(value: Any, objects: list[Any]) -> tuple[Any, ...]:
    return out_of_band(value, objects).__reduce__()


class _Pickler(pickle.Pickler):
    reducer_override: Reducer


class _Unpickler(pickle.Unpickler):
    """Unpickles, with the object that was sent beside the pickle for each `OutOfBand`."""

    objects: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == "OutOfBand" and module == __name__:
            return self.objects.__getitem__
        return super().find_class(module, name)


def dumps(value: object, reduce: Reducer) -> bytes:
    stream = io.BytesIO()
    pickler = _Pickler(stream, pickle.HIGHEST_PROTOCOL)
    pickler.reducer_override = reduce
    pickler.dump(value)
    return stream.getvalue()


def unpickler(
    data: Buffer, objects: Sequence[Any], buffers: Sequence[Buffer] = ()
) -> pickle.Unpickler:
    result = _Unpickler(io.BytesIO(data), buffers=buffers)
    result.objects = objects
    return result


def loads(data: Buffer, objects: Sequence[Any] = ()) -> Any:
    return unpickler(data, objects).load() if objects else pickle.loads(data)


def forking_reducer(cls: type) -> Reducer | None:
    """What a user has registered with multiprocessing for `cls`, as torch's loader would use it."""
    reducer = stdlib.registered_reducer(cls)
    is_stock = reducer is None or reducer.__module__.startswith(("multiprocessing.", "torch."))
    return None if is_stock else reducer


def is_definition(value: object) -> bool:
    return isinstance(value, type | FunctionType)


def is_importable(definition: Any) -> bool:
    """Whether a class's or function's own name leads back to it in this process."""
    found: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def reduce_by_identity(value: Any) -> Any:
    """Name a local or notebook class by the original's id, so that it comes back as itself.

    Sending it by value would make another class, or overwrite the methods of the original.
    """
    if not is_definition(value) or type(value) in copyreg.dispatch_table:
        return NotImplemented
    if _original_ids and value in _original_ids:
        return _find_definition, (_original_ids[value], value.__name__)
    if isinstance(value, type) and value.__module__ != "builtins" and not is_importable(value):
        return _find_definition, (id(value), value.__name__)
    return NotImplemented


def remember_originals(definitions: Sequence[Any]) -> dict[Any, int]:
    """Record the definitions that a spawned worker gets copies of, for its `learn_originals`."""
    _definitions.update({id(definition): definition for definition in definitions})
    return {definition: id(definition) for definition in definitions}


def learn_originals(original_ids: Mapping[Any, int]) -> None:
    """In a worker, note which original definition each copy stands for."""
    _original_ids.update(original_ids)


def _find_definition(identity: int, name: str) -> Any:
    found = _definitions.get(identity) or _find_class(identity)
    if found is None or found.__name__ != name:
        raise pickle.UnpicklingError(
            f"The class {name} exists only in the process that sent it. Define it at the top level "
            "of a module, or before the workers start."
        )
    _definitions[identity] = found
    return found


def _find_class(identity: int) -> type | None:
    # A forked worker's classes have the ids that they have here.
    seen, unvisited = set(), [object]
    while unvisited:
        cls = unvisited.pop()
        if id(cls) == identity:
            return cls
        if id(cls) not in seen:
            seen.add(id(cls))
            unvisited += type.__subclasses__(cls)
    return None


def name_unpicklable(value: Any, path: str, dump: Callable[[Any], object]) -> str:
    """A remark such as ` (dataset.db is a Connection)`, which extends `path` down to the fault."""

    def fails(part: Any) -> bool:
        with suppress(Exception):
            dump(part)
            return False
        return True

    visited = {id(value)}
    while True:
        steps = (s for s in steps_into(value) if id(s[1]) not in visited and fails(s[1]))
        if (step := next(steps, None)) is None:
            return f" ({path.lstrip('.')} is a {type(value).__qualname__})" if path else ""
        path, value = path + step[0], step[1]
        visited.add(id(value))
