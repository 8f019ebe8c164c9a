"""How our objects are pickled, so that the code behind them stays free to change.

Users keep pickles for years, inside checkpoints. Python's own would name each object's module,
class and attributes, and none of those could then be renamed. Ours name a class by its *tag*, and
hold its arguments and state as *fields* of plain data and other such objects. Tags and fields are
the file format. So is the name of this module, through which pickles find their tags.

Pickles from before there were fields are upgraded by `compat.pickles` as they are loaded.
"""

import copyreg
import importlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self, SupportsIndex, TypeVar

from seqloader.compat.pickles import upgrade

Definition = TypeVar("Definition")
Fields = dict[str, Any]

# The module that defines each tag that `import seqloader` does not.
FEATURE_TAGS: dict[str, str] = {}

_FIELDS = "_seqloader_fields"  # their key in a pickled state, beside the user's own attributes
_definitions: dict[str, Any] = {}
_tags: dict[object, str] = {}


def stored_as(tag: str) -> Callable[[Definition], Definition]:
    """Give a class or a private function the name that pickles know it by. It must never change.

    Unless the class is `Stored`, its attributes are pickled as they are, and should be public.
    """

    def register(definition: Any) -> Any:
        _definitions[tag], _tags[definition] = definition, tag
        if isinstance(definition, type):
            copyreg.pickle(definition, _reduce_by_tag)
        else:  # pickle asks a function for nothing but its name
            definition.__module__, definition.__qualname__ = __name__, tag
        return definition

    return register


def tag_of(definition: object) -> str | None:
    return _tags.get(definition)


def definition_of(tag: str) -> Any:
    if tag not in _definitions and tag in FEATURE_TAGS:
        importlib.import_module(FEATURE_TAGS[tag])
    if tag not in _definitions:
        raise AttributeError(f"This seqloader has no {tag}. If a newer one stored it, upgrade.")
    return _definitions[tag]


def new(tag: str, *arguments: Any) -> Any:
    """An instance of the class with this tag, for pickle to fill in."""
    cls = definition_of(tag)
    return cls.__new__(cls, *arguments)


def make(tag: str, *arguments: Any) -> Any:
    """Call the class with this tag."""
    return definition_of(tag)(*arguments)


def _reduce_by_tag(value: Any) -> Any:
    function, arguments, *state = value.__reduce_ex__(4)
    if function is type(value):
        return make, (_tags[function], *arguments), *state
    if arguments and arguments[0] is type(value):
        return new, (_tags[type(value)], *arguments[1:]), *state
    return function, arguments, *state


def _unchanged(value: Any) -> Any:
    return value


class Field(NamedTuple):
    """The attribute that holds a field, and how its value becomes plain data and comes back."""

    attribute: str
    store: Callable[[Any], Any] = _unchanged
    restore: Callable[[Any], Any] = _unchanged

    @classmethod
    def of_tuple(cls, attribute: str, record: Callable[..., object]) -> Self:
        """A field for a named tuple or None, which is stored as a plain tuple."""
        return cls(attribute, lambda held: held and tuple(held), lambda row: row and record(*row))


def fields(*same: str, **held_in: str | Field) -> dict[str, Field]:
    """A class's fields: those whose attributes have the same names, and where the others are."""
    given = {name: name for name in same} | held_in
    return {name: Field(each) if isinstance(each, str) else each for name, each in given.items()}


def derived(*attributes: str) -> tuple[str, ...]:
    """The attributes that a class leaves out of its pickles."""
    return attributes


class Stored:
    """A base for the classes that are pickled as fields, and not as their attributes.

    A class lists its fields in `_stored`, and in `_derived` the attributes that it can do without
    or sets in `_from_fields`. Both add to its bases' lists. Any other attribute is taken to be
    public or the user's, and is pickled under its own name. A subclass that has pickling methods of
    its own gets the attributes, as those methods expect.
    """

    _stored: ClassVar[dict[str, Field]] = {}
    _derived: ClassVar[tuple[str, ...]] = ()

    def _to_fields(self) -> Fields:
        held, stored = vars(self), _layout_for(self).fields.items()
        return {name: f.store(held[f.attribute]) for name, f in stored if f.attribute in held}

    def _from_fields(self, fields: Fields) -> None:
        """Set the attributes. It must not look into a dataset or a function among the fields.

        That may be half unpickled, if it refers back to this object, or lie on another machine.
        """
        stored = _layout_for(self).fields.items()
        vars(self).update({f.attribute: f.restore(fields[n]) for n, f in stored if n in fields})

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._reduced(None if _layout_for(self).has_own_pickling else self._to_fields())

    def __copy__(self) -> Self:
        # A shallow copy shares what fields would make anew, such as a prefetch's workers.
        function, arguments, *state = self._reduced(None)
        clone: Self = function(*arguments)
        if state and state[0] is not None:
            clone.__setstate__(state[0])
        return clone

    def __setstate__(self, state: Any) -> None:
        state, slots = state if isinstance(state, tuple) else (state, {})
        if _FIELDS in (attributes := dict(state or {})):
            stored = attributes.pop(_FIELDS)
        else:
            tag = next(filter(None, map(tag_of, type(self).__mro__)), "")
            stored, attributes = upgrade(tag, attributes)
        if stored is not None:
            self._from_fields(stored)
        getattr(super(), "__setstate__", vars(self).update)(attributes)  # a user's other base
        for name, value in slots.items():
            setattr(self, name, value)

    def _reduced(self, stored: Fields | None) -> tuple[Any, ...]:
        """What Python would pickle, with `stored` in place of our attributes unless it is None."""
        reduced: Any = super().__reduce_ex__(4)
        function, arguments, *rest = reduced
        state: Any = rest[0] if rest else None
        has_slots = isinstance(state, tuple) and type(self).__setstate__ is Stored.__setstate__
        if isinstance(attributes := state[0] if has_slots else state, dict):
            ours = () if stored is None else _layout_for(self).attributes
            attributes = {name: value for name, value in attributes.items() if name not in ours}
            attributes[_FIELDS] = stored
            state = (attributes, state[1]) if has_slots else attributes
        return function, arguments, state, *rest[1:]


class _Layout(NamedTuple):
    """What a `Stored` class and its bases have declared."""

    fields: dict[str, Field]
    attributes: frozenset[str]
    has_own_pickling: bool


def _layout_for(value: object) -> _Layout:
    cls: type = type(value)
    return _layout_of(cls)


# Kept off the classes, since a fingerprint hashes what a user's class holds.
@lru_cache(maxsize=256)
def _layout_of(cls: type) -> _Layout:
    ours = [base for base in cls.__mro__ if base.__module__.startswith("seqloader.")]
    found = {n: f for base in ours[::-1] for n, f in vars(base).get("_stored", {}).items()}
    left_out = [name for base in ours for name in vars(base).get("_derived", ())]
    has_own_pickling = any(
        name in vars(base)
        for base in cls.__mro__[:-1]
        if base not in ours
        for name in ("__getstate__", "__setstate__", "__reduce__")
    )
    attributes = frozenset([*left_out, *(field.attribute for field in found.values())])
    return _Layout(found, attributes, has_own_pickling)


__getattr__ = definition_of  # which is how pickle finds a tagged function
