"""Turning a chunk of samples into flat arrays, field by field."""

import json
import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.batches.containers import path_step, transpose
from seqloader.batches.memory import NUMPY_DTYPES, integers_like
from seqloader.caching.kinds import (
    BY_TYPE,
    MAX_DEPTH,
    PICKLE,
    SCALARS,
    Kind,
    UnstorableError,
    kind_of,
)

MAX_KINDS = 64
_MAX_RECORD_LENGTH = 32


class Field(NamedTuple):
    """The values that lie at one path in some samples, sorted by kind."""

    path: str
    tags: NDArray[np.uint8]  # for each value, the number of its variant
    variants: list["Variant"]


class Variant(NamedTuple):
    """The values of a field that are of one kind."""

    kind: dict[str, Any]
    size: int
    values: NDArray[Any] | None = None  # end to end
    shapes: NDArray[np.int64] | None = None  # a row for each value
    fields: Sequence[Field] = ()


class Encoder:
    """Turns samples into a `Field`. With `may_pickle`, it pickles what has no other form."""

    def __init__(self, may_pickle: bool = False) -> None:
        self.classes: dict[str, type] = {}  # those that its kinds name
        self._may_pickle = may_pickle

    def encode(self, values: Sequence[Any], path: str = "", depth: int = 0) -> Field:
        try:
            groups = self._group(values, depth)
        except UnstorableError as error:
            raise unstorable_error(path, str(error)) from None
        tags, variants = np.zeros(len(values), np.uint8), []
        for tag, (kind, places) in enumerate(groups.items()):
            alike = values
            if len(groups) > 1:
                tags[places], alike = tag, [values[place] for place in places]
            variants.append(self._variant(kind, alike, path, depth + 1))
        return Field(path, tags, variants)

    def _group(self, values: Sequence[Any], depth: int) -> dict[Kind, Any]:
        types = set(map(type, values))
        try:
            if depth > MAX_DEPTH:
                raise UnstorableError("nested too deeply, or holds itself. Flatten it")
            if len(types) == 1 and (kind := BY_TYPE.get(types.pop())):
                return {kind: ...}
            groups = defaultdict(list)
            # Kinds with one description share their files, so their values must be one group.
            first_like: dict[Kind, Kind] = {}
            by_description: dict[str, Kind] = {}
            for place, kind in enumerate(map(kind_of, values)):
                if (first := first_like.get(kind)) is None:
                    description = json.dumps(self._describe(kind))
                    first = first_like[kind] = by_description.setdefault(description, kind)
                groups[first].append(place)
            if len(groups) > MAX_KINDS:
                raise UnstorableError(TOO_MANY_KINDS)
        except UnstorableError:
            if not self._may_pickle:
                raise
            return {PICKLE: ...}
        return groups

    def _describe(self, kind: Kind) -> dict[str, Any]:
        described = kind.as_json()
        if kind.cls is not None:
            # A file knows a class only by its name. In memory, two of one name can be told apart.
            while self._may_pickle and _differ(self.classes.get(described["class"]), kind.cls):
                described["class"] += "'"
            self.classes[described["class"]] = kind.cls
        return described

    def _variant(self, kind: Kind, values: Sequence[Any], path: str, depth: int) -> Variant:
        if kind.form == "sequence" and _is_record(values):
            kind = kind._replace(form="record", keys=tuple(range(len(values[0]))))
        variant = Variant(self._describe(kind), len(values))
        match kind.form:
            case "scalar":
                try:
                    return variant._replace(values=_scalars(values, kind))
                except OverflowError:
                    if self._may_pickle:
                        return self._variant(PICKLE, values, path, depth)
                    raise unstorable_error(
                        path, "an int beyond 64 bits. Return it as a string"
                    ) from None
            case "text" | "pickle":
                texts: Any = [_pickled(each, path) for each in values] if kind is PICKLE else values
                if isinstance(texts[0], str):
                    texts = [text.encode(errors="surrogatepass") for text in texts]
                flat = np.frombuffer(b"".join(texts), np.uint8)
                return variant._replace(values=flat, shapes=_lengths(texts))
            case "array":
                arrays = list(map(_as_numpy, values))
                shapes = np.array([array.shape for array in arrays], np.int64)
                flat = np.concatenate(arrays, axis=None, dtype=arrays[0].dtype)
                return variant._replace(values=flat, shapes=shapes)
            case "record":
                fields = [
                    self.encode(group, path + path_step(values[0], key), depth)
                    for key, group in (transpose(values) or {}).items()
                ]
                return variant._replace(fields=fields)
            case "sequence":
                items = self.encode(list(chain.from_iterable(values)), f"{path}[...]", depth)
                return variant._replace(shapes=_lengths(values), fields=[items])
            case "object":
                parts = self.encode([value.parts for value in values], path, depth)
                return variant._replace(fields=[parts])
        return variant


TOO_MANY_KINDS = (
    f"of more than {MAX_KINDS} kinds, counting each dtype and each set of dict keys. Give all "
    "samples the same structure"
)


def unstorable_error(path: str, reason: str) -> UnstorableError:
    return UnstorableError(
        f"Cannot store {f'field {path}' if path else 'a sample'}: it is {reason}."
    )


def variants_in(field: Field) -> Iterator[tuple[str, Variant]]:
    """The variants at every depth, each with its path."""
    for variant in field.variants:
        yield field.path, variant
        for inner in variant.fields:
            yield from variants_in(inner)


def _differ(known: Any, cls: Any) -> bool:
    """Whether one class cannot stand for another. Each `itertuples()` makes a bare namedtuple."""
    if known is None or known is cls:
        return False
    return not (known.__bases__ == cls.__bases__ == (tuple,) and known._fields == cls._fields)


def _is_record(sequences: Sequence[Any]) -> bool:
    """Whether each position means something of its own, as in `(image, label)`."""
    first = sequences[0]
    if not 0 < len(first) <= _MAX_RECORD_LENGTH or len(set(map(len, sequences))) > 1:
        return False
    is_alike = type(first) is list and len(set(map(type, first))) == 1
    return not is_alike or isinstance(first[0], np.ndarray | torch.Tensor)


def _scalars(values: Sequence[Any], kind: Kind) -> NDArray[Any]:
    return np.array(values, SCALARS[kind.type] if kind.dtype is None else kind.dtype)


def _lengths(values: Sequence[Any]) -> NDArray[np.int64]:
    return np.fromiter(map(len, values), np.int64, len(values))[:, None]


def _as_numpy(array: Any) -> Any:
    if not isinstance(array, torch.Tensor):
        return array
    known = array if array.dtype in NUMPY_DTYPES else array.view(integers_like(array.dtype))
    return known.numpy(force=True)


def _pickled(value: Any, path: str) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        name = type(value).__qualname__
        raise unstorable_error(path, f"a {name} that will not pickle ({error})") from error
