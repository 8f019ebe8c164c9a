"""Python's lists, tuples, dicts and strings in traced code.

One that the dataset holds and indexes by the sample is data, and is read afresh for each batch,
item by item. One that is looped over or indexed by a constant is a setting, and is checked for each
batch. Items go through the very operation that the traced code applies, so only their types have
to be checked: an item of another type could take another branch, or run the user's code.
"""

import collections.abc
import enum
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch

from seqloader.batches.containers import is_namedtuple
from seqloader.reading.tables import NotATable
from seqloader.reading.tracing.functions import call_unknown, natively
from seqloader.reading.tracing.graph import Node
from seqloader.reading.tracing.stand_ins import StandIn, exposed, held, perform, value_of
from seqloader.reading.tracing.values import (
    MAX_LENGTH,
    MISSING,
    NUMPY_SCALARS,
    PYTHON_DTYPES,
    Held,
    Items,
    PerRow,
    Stacked,
    Trace,
    Value,
    is_plain,
    operation,
    seen_as,
    stop,
)

_SEQUENCES: tuple[Any, ...] = (list, tuple, range, str, bytes)


def items_from(trace: Trace, example: object, read: Callable[..., Any], *inputs: Node) -> Any:
    """The objects that `read` gives as a list, which must all be of the example's type."""
    cls = type(example)
    if cls is StandIn or example is MISSING:
        stop("looks up something that is not data")

    def checked(*arguments: object) -> list[Any]:
        items: list[Any] = read(*arguments)
        if operator.countOf(map(type, items), cls) < len(items):
            odd = next(each for each in items if type(each) is not cls)
            found = "missing" if odd is MISSING else f"of type {type(odd).__name__}"
            raise NotATable(f"an item is {found}, and not of type {cls.__name__}")
        return items

    node = trace.graph.add(checked, *inputs)
    return None if example is None else Items(trace, example, node)


def by_row(trace: Trace, function: Callable[..., Any], *arguments: object) -> Any:
    """`function` of each sample's own objects. It must change nothing and run no user's code."""
    example = function(*map(seen_as, arguments))
    columns = [_column(trace, each) for each in arguments]
    return items_from(trace, example, lambda *lists: list(map(function, *lists)), *columns)


def _column(trace: Trace, argument: object) -> Node:
    if isinstance(argument, PerRow):
        return objects_of(argument)
    if isinstance(argument, Value) and not isinstance(argument, Held):
        stop(f"mixes the items of a list with {type(argument.example).__name__}")
    return trace.graph.constant(repeat(seen_as(argument)))


def objects_of(value: PerRow) -> Node:
    """A list of each sample's own object."""
    if isinstance(value, Items):
        return value.node
    assert isinstance(value, Stacked)
    if type(value.example) in PYTHON_DTYPES:
        return value.trace.graph.once(_to_list, value.node)
    if type(value.example) not in NUMPY_SCALARS:
        stop(f"mixes the items of a list with {type(value.example).__name__}")
    return value.trace.graph.once(list, value.node)


_to_list = operator.methodcaller("tolist")


def as_key(key: object) -> Any:
    """An index or a key, if hashing and comparing it runs none of the user's code."""
    key = value_of(key)
    if isinstance(key, PerRow) and type(key.example) is torch.Tensor and not key.example.ndim:
        stop("looks a tensor up in a dict")
    if type(key) is tuple and all(map(is_plain, key)):
        return key
    if not (is_plain(seen_as(key)) or isinstance(seen_as(key), type | enum.Enum)):
        stop(f"uses {type(seen_as(key)).__name__} as a key")
    return key


def opened(value: Any) -> Any:
    """A held list, tuple or dict of settings as one that the traced code might have made."""
    if not isinstance(value, Held):
        return value
    trace, found = value.trace, value.example
    if type(found) is dict:
        return dict(zip(_keys(trace, value), _contents(value, dict.values), strict=True))
    if is_namedtuple(found):
        return tuple.__new__(type(found), _contents(value, tuple.__iter__))
    return type(found)(_contents(value, iter)) if type(found) in (list, tuple) else value


def _contents(container: Held, parts: Callable[[Any], Any]) -> list[object]:
    trace, found = container.trace, container.example
    if _size(found) > MAX_LENGTH:
        stop(f"goes through a {type(found).__name__} of more than {MAX_LENGTH} items")
    kept = list(parts(found))
    if not isinstance(found, tuple | range | frozenset):
        trace.rely_on(_is_still, found, parts, kept)
    return [exposed(held(trace, each)) for each in kept]


def _size(container: Any) -> int:
    kinds = (list, tuple, dict, range, set, frozenset)
    base: Any = next(cls for cls in kinds if isinstance(container, cls))
    return int(base.__len__(container))


def _is_still(container: object, parts: Callable[[Any], Any], kept: list[object]) -> bool:
    now = list(parts(container))
    return len(now) == len(kept) and all(map(operator.is_, now, kept))


def _entry(cls: Any, trace: Trace, sequence: Value, key: Any) -> Any:
    """`sequence[key]`."""
    read = cls.__getitem__
    if type(key) is slice:
        bounds = [_position(each) for each in (key.start, key.stop, key.step)]
        if isinstance(sequence, Held) and not any(isinstance(each, Value) for each in bounds):
            return opened(sequence)[slice(*bounds)]
        return by_row(trace, lambda items, *ends: read(items, slice(*ends)), sequence, *bounds)
    key = _position(key)
    if isinstance(sequence, Held) and not isinstance(key, Value):
        return held(trace, trace.rely_on(read, sequence.example, key, equal=cls is range))
    if isinstance(sequence, Held) and type(data := sequence.example) is cls:
        return items_from(trace, data[key.example], partial(_pick, data), objects_of(key))
    return by_row(trace, read, sequence, key)


def _pick(data: Sequence[object], positions: list[int]) -> list[object]:
    if len(positions) == 1:
        return [data[positions[0]]]
    return list(operator.itemgetter(*positions)(data))  # in C, the cache misses overlap


def _position(key: object) -> Any:
    key = value_of(key)
    if isinstance(key, Value) and type(key.example) is not int:
        return perform(key.trace, operator.index, key)
    return as_key(key)


def _length(cls: Any, trace: Trace, container: Value) -> Any:
    length = cls.__len__
    if isinstance(container, Held):
        return trace.rely_on(length, container.example, equal=True)
    found = by_row(trace, length, container)
    found.is_testable = True
    return found


def _iterate(cls: Any, trace: Trace, sequence: Value) -> Iterator[object]:
    if isinstance(sequence, Held):
        return iter(_contents(sequence, cls.__iter__))
    if cls not in _SEQUENCES:
        stop(f"goes through a {cls.__name__} of the sample's")
    count = trace.assume(_length(cls, trace, sequence))
    trace.count_steps(count)
    return (exposed(_entry(cls, trace, sequence, place)) for place in range(count))


def _contains(cls: Any, trace: Trace, container: Value, key: object) -> Any:
    contains, key = cls.__contains__, as_key(key)
    if isinstance(container, Held) and cls in (list, tuple):
        return natively(operator.contains, trace, _contents(container, cls.__iter__), key)
    if isinstance(container, Held) and not isinstance(key, PerRow):
        return trace.rely_on(contains, container.example, seen_as(key))
    if cls is not dict or isinstance(key, PerRow):
        stop("tests a value that differs from sample to sample")
    found = by_row(trace, contains, container, key)
    found.is_testable = True  # as a dict's keys are its structure
    return found


_cls: Any
for _cls in (*_SEQUENCES, dict, set, frozenset):
    operation(_cls.__len__)(partial(_length, _cls))
    operation(_cls.__contains__)(partial(_contains, _cls))
    operation(_cls.__iter__)(partial(_iterate, _cls))
for _cls in _SEQUENCES:
    operation(_cls.__getitem__)(partial(_entry, _cls))


@operation(dict.__getitem__)
def _lookup(trace: Trace, mapping: Value, key: object) -> Any:
    # By `get`, since a `__missing__` may write.
    if (found := _get(trace, mapping, key, MISSING)) is MISSING:
        stop("looks up a key that is missing")
    return found


@operation(dict.get)
def _get(trace: Trace, mapping: Value, key: object, default: object = None) -> Any:
    key = as_key(key)
    if isinstance(mapping, Held) and not isinstance(key, PerRow):
        found = trace.rely_on(dict.get, mapping.example, seen_as(key), MISSING)
        return default if found is MISSING else held(trace, found)
    if not (default is MISSING or is_plain(seen_as(default))):
        stop("looks up a key with a default that is not a number or text")
    return by_row(trace, dict.get, mapping, key, default)


@operation(dict.keys, OrderedDict.keys)
def _keys(trace: Trace, mapping: Value) -> Any:
    cls = OrderedDict if isinstance(mapping.example, OrderedDict) else dict
    if isinstance(mapping, Held):
        return dict.fromkeys(_contents(mapping, cls.keys)).keys()
    assert isinstance(mapping, Items)
    expected = [as_key(key) for key in cls.keys(mapping.example)]

    def check(found: list[dict[object, object]]) -> None:
        if list(map(list, map(cls.keys, found))).count(expected) < len(found):
            raise NotATable("a dict has other keys")

    trace.graph.add(check, mapping.node)
    return dict.fromkeys(expected).keys()


@operation(dict.copy)
def _copy(trace: Trace, mapping: Value) -> dict[object, object]:
    return {key: exposed(_lookup(trace, mapping, key)) for key in _keys(trace, mapping)}


operation(dict.__iter__, OrderedDict.__iter__)(lambda trace, each: iter(_keys(trace, each)))
operation(dict.items, OrderedDict.items)(lambda trace, each: _copy(trace, each).items())
operation(dict.values, OrderedDict.values)(lambda trace, each: _copy(trace, each).values())


def _view(name: str, trace: Trace, mapping: Value) -> Any:
    """The `keys()`, `values()` or `items()` of a mapping that is written in Python."""
    stand_in = exposed(mapping)
    return getattr({key: stand_in[key] for key in stand_in}, name)()


for _name in ("keys", "values", "items"):
    operation(getattr(collections.abc.Mapping, _name))(partial(_view, _name))


def _as_sequence(cls: Any, trace: Trace, *source: object) -> Any:
    if source and isinstance(source[0], Items) and type(source[0].example) in (list, tuple):
        return by_row(trace, cls, *source)  # which takes one step, and any length
    return natively(cls, trace, *source)


operation(list)(partial(_as_sequence, list))
operation(tuple)(partial(_as_sequence, tuple))
operation(list.copy)(partial(_as_sequence, list))


def on_text(function: Any, trace: Trace, *arguments: object) -> Any:
    if not all(is_plain(seen_as(each)) for each in arguments):
        stop(f"gives {function.__name__} something that is not a number or text")
    if any(isinstance(each, PerRow) for each in arguments):
        return by_row(trace, function, *arguments)
    return function(*arguments)


for _name in "lower upper strip lstrip rstrip replace split startswith endswith decode".split():  # noqa: SIM905
    for _method in filter(None, (vars(cls).get(_name) for cls in (str, bytes))):
        operation(_method)(partial(on_text, _method))
operation(str)(partial(on_text, str))
operation(ord)(partial(on_text, ord))


def _index_in(cls: Any, trace: Trace, sequence: Value, item: object) -> Any:
    """`self.classes.index(name)`."""
    names = opened(sequence)
    if not (type(names) is cls and all(map(is_plain, names))):
        stop("searches a list that is not one of numbers or text")
    return on_text(names.index, trace, item)


operation(list.index)(partial(_index_in, list))
operation(tuple.index)(partial(_index_in, tuple))


@call_unknown.register(operator.itemgetter)
def _call_itemgetter(getter: Any, trace: Trace, arguments: tuple[object], options: object) -> Any:
    if not all(map(is_plain, getter.__reduce__()[1])):
        stop("calls an itemgetter of something that is not a number or text")
    return natively(getter, trace, *arguments)
