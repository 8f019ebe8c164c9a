"""The one description of a dataset that is made of others: our stage, seqtools' view or torch's.

`structure_of` says which of a few kinds a dataset is, so that nothing else has to know the three
families of classes. Setting the epoch, hashing and the reports need only its `sources`. Most kinds
are also `Routed`: they say which positions of which sources some of their own positions come from.
Reading by sample, tables, single fields, the fetching of blocks and file names all loop over that.
"""

import copy
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise, repeat, starmap
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, StackDataset, Subset

from seqloader.base import seqtools_views as views
from seqloader.base.messages import type_name
from seqloader.orders.order import Order

MANY_PARTS = 100  # with more, looking at each one would delay the start of an epoch
_READ_METHODS = ("__getitem__", "__getitems__", "__len__")
_VIEWS = (views.GatherView, views.MapView, views.ZipView, views.ConcatView)

# Joins within joins, each after its parts: None for the next source, and for a join its offsets.
Nesting = Sequence[list[int] | None]
RowView = Callable[[int], NDArray[Any]]  # a row of a table's one column, with no copy


@dataclass(slots=True)
class Composite:
    """A dataset made of `sources`. Unless a subclass says how, it has to be read by indexing."""

    sources: Sequence[Any]
    rebuild: Callable[[Sequence[Any]], Any]  # a copy over other sources, of the same lengths


class Share(NamedTuple):
    """What one source of a composite is asked for."""

    source: int  # its number
    positions: Any  # in that source, or None for all of it in order
    places: Any = None  # from `route_rows` of a join: which of the rows those are


@dataclass(slots=True)
class Routed(Composite):
    """A composite whose every item is made of single items of its sources.

    Unless a subclass says otherwise, item i needs item i of each source.
    """

    def route(self, keys: Sequence[Any]) -> list[Share]:
        """The shares of some keys, with the very keys that indexing would hand to each source."""
        return [Share(number, keys) for number in range(len(self.sources))]

    def route_rows(self, rows: NDArray[np.intp] | None) -> list[Share]:
        """The shares of an array of positions that are in range, or with None of all in order."""
        return [Share(number, rows) for number in range(len(self.sources))]

    def combine(
        self, keys: Sequence[Any], shares: list[Share], items: list[Iterator[Any]]
    ) -> Iterator[Any]:
        """The items at `keys`, given each share's. It pulls those in the order of single reads."""
        return items[0]


@dataclass(slots=True)
class Forwarded(Routed):
    """Item i is item i of the one source."""


@dataclass(slots=True)
class Gathered(Routed):
    """Item i is item `indexes[i]` of the one source.

    A user's indexes are never copied, as they may edit them at any time.
    """

    indexes: Any

    def route(self, keys: Sequence[Any]) -> list[Share]:
        if isinstance(indexes := self.indexes, Order):
            return [Share(0, indexes.at(np.array(keys)).tolist())]
        return [Share(0, [indexes[key] for key in keys])]

    def route_rows(self, rows: NDArray[np.intp] | None) -> list[Share]:
        if rows is not None:
            return [Share(0, self.indexes_at(rows))]
        indexes = self.indexes
        return [Share(0, indexes.select(None) if isinstance(indexes, Order) else indexes)]

    def indexes_at(self, rows: NDArray[np.intp]) -> Any:
        """The indexes at some positions, in an array, a tensor or a list."""
        if isinstance(indexes := self.indexes, Order):
            return indexes.at(rows)
        if isinstance(indexes, np.ndarray | torch.Tensor):
            return indexes[rows]
        if len(rows) < 2:
            return [indexes[row] for row in rows.tolist()]
        picked = itemgetter(*rows.tolist())(indexes)  # in C, the cache misses overlap
        try:  # three times as quick as numpy, which looks at each item's type first
            return np.frombuffer(struct.pack(f"{len(rows)}n", *picked), np.intp)
        except (struct.error, TypeError):
            return list(picked)


@dataclass(slots=True)
class Mapped(Routed):
    """Item i is computed from item i of each source."""

    apply: Callable[..., Iterator[Any]]  # from some positions, and each source's items there
    function: Callable[..., Any] | None  # if an item is just this function of those items

    def combine(
        self, keys: Sequence[Any], shares: list[Share], items: list[Iterator[Any]]
    ) -> Iterator[Any]:
        return self.apply(keys, *items)


@dataclass(slots=True)
class Zipped(Routed):
    """Item i is a tuple, or with `names` a dict, of item i of each source."""

    names: Sequence[str] | None = None

    def combine(
        self, keys: Sequence[Any], shares: list[Share], items: list[Iterator[Any]]
    ) -> Iterator[Any]:
        rows, names = zip(*items, strict=True), self.names
        return rows if names is None else (dict(zip(names, row, strict=True)) for row in rows)


@dataclass(slots=True)
class Joined(Routed):
    """The sources one after another, each ending at its entry in `ends`.

    Attributes:
        nesting: the joins that it stands for, if it has flattened some of ours.
        views: if its sources never change, where to keep their tables' views between epochs.
    """

    ends: Sequence[int]
    nesting: Nesting = ()
    views: dict[int, RowView] | None = None
    _bounds: NDArray[np.intp] | None = field(default=None, init=False)

    @property
    def bounds(self) -> NDArray[np.intp]:
        """0 and the ends, as they were when this was first asked for."""
        if self._bounds is None:
            self._bounds = np.array([0, *self.ends], np.intp)
        return self._bounds

    def owners(self, keys: Sequence[int]) -> list[int]:
        """The number of the source that each position lies in."""
        return list(map(bisect_right, repeat(self.ends), keys))

    def route(self, keys: Sequence[Any]) -> list[Share]:
        ends, shares = self.ends, defaultdict(list)
        for owner, key in zip(self.owners(keys), keys, strict=True):
            shares[owner].append(key - ends[owner - 1] if owner else key)
        return list(starmap(Share, shares.items()))

    def route_rows(self, rows: NDArray[np.intp] | None) -> list[Share]:
        bounds = self.bounds
        if rows is None:
            return [Share(n, None, range(*s)) for n, s in enumerate(pairwise(bounds.tolist()))]
        owners = bounds.searchsorted(rows, "right") - 1
        places = owners.argsort(kind="stable")
        positions, owners = (rows - bounds[owners])[places], owners[places]
        cuts = [0, *((owners[1:] != owners[:-1]).nonzero()[0] + 1).tolist(), len(rows)]
        return [Share(owners.item(a), positions[a:b], places[a:b]) for a, b in pairwise(cuts)]

    def combine(
        self, keys: Sequence[Any], shares: list[Share], items: list[Iterator[Any]]
    ) -> Iterator[Any]:
        streams = {share.source: its for share, its in zip(shares, items, strict=True)}
        return (next(streams[owner]) for owner in self.owners(keys))


class Piece(NamedTuple):
    """A stretch of one of the source's items, within an item that is cut or joined from those."""

    document: int | None  # its position in the source, or None if that is one series of steps
    span: range
    offset: int  # where in the item it lies


@dataclass(slots=True)
class Regrouped(Composite):
    """Each item is cut or joined from any items of the one source, as packed rows and windows are.

    There is no routing through it, so it brings its own way to read samples, and its own `Table`.
    """

    read: Callable[[Any], list[Any]]  # the items at an array of positions
    table: Callable[[], Any]  # the whole as a table, unless it raises `NotATable`
    pieces: Callable[[int], list[Piece]] | None = None  # what the item at a position is cut from


class Node:
    """A composite that describes itself, as our stages do.

    It has no `__getitems__`, as a dataset that forwards its attributes to one would then lose its
    own `__getitem__`.
    """

    label: str

    def structure(self) -> Composite:
        raise NotImplementedError


class Wrapper:
    """A sequence that only adds methods to another one. Readers go straight to that other one."""

    _wrapped: Any

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in (*_READ_METHODS, "__iter__"):
            if name in vars(cls) and Wrapper not in cls.__bases__:
                raise TypeError(
                    f"{cls.__name__} cannot define {name}, as loaders and later stages would not "
                    "call it. Add a stage such as map(), or write a Dataset that holds a pipeline."
                )


PASSING = (Forwarded, Gathered, Joined)  # the composites that leave each item as it is
_COMPOSITES = (Node, Wrapper, Subset, StackDataset, ConcatDataset, *_VIEWS)


def fold_joins(
    nesting: Nesting, values: Sequence[Any], join: Callable[[list[Any], list[int]], Any]
) -> Any:
    """Combine a value for each source as the sources are joined, by `join(parts, offsets)`."""
    done, remaining = [], iter(values)
    for offsets in nesting:
        if offsets is None:
            done.append(next(remaining))
        else:
            first = len(done) - (len(offsets) - 1)
            done[first:] = [join(done[first:], offsets)]
    return done[0]


def unwrapped(dataset: Any) -> Any:
    """What a `Wrapper` such as a `Pipeline` holds, and anything else as it is."""
    return dataset._wrapped if isinstance(dataset, Wrapper) else dataset


def structure_of(dataset: Any) -> Composite | None:
    """What a dataset is made of, or None if it is not a composite that we know."""
    if isinstance(dataset, Node):
        return dataset.structure()
    if isinstance(dataset, Wrapper):
        return Composite([dataset._wrapped], partial(_with_source, dataset, "_wrapped"))
    if isinstance(dataset, (Subset, StackDataset, ConcatDataset)):
        return _structure_of_dataset(dataset)
    if isinstance(dataset, _VIEWS) or type(dataset) in views.VIEW_TYPES:
        return _structure_of_view(dataset)
    return None


def reads_like(dataset: object, cls: type) -> bool:
    """Whether it is a `cls` whose reading no subclass, attribute or patch has changed."""
    if not isinstance(dataset, cls):
        return False
    for name in _READ_METHODS:
        method, original = getattr(dataset, name, None), getattr(cls, name, None)
        if method is not None or original is not None:
            is_same = getattr(method, "__func__", None) is original
            if not (is_same and _library_of(original) == cls.__module__.partition(".")[0]):
                return False
    return True


def _library_of(function: object) -> str:
    # A patch can copy a function's name and module, but not its globals.
    name: str = getattr(function, "__globals__", {}).get("__name__", "")
    return name.partition(".")[0]


def sources_of(dataset: Any) -> Sequence[Any]:
    """The datasets that one is made of, which are none unless it is a composite."""
    structure = structure_of(dataset)
    return () if structure is None else structure.sources


def with_sources(dataset: Any, sources: Sequence[Any]) -> Any:
    """`dataset` reading from `sources`: itself if it already does, or else a copy."""
    structure = structure_of(dataset)
    if structure is None or all(a is b for a, b in zip(sources, structure.sources, strict=True)):
        return dataset
    return structure.rebuild(sources)


def walk(dataset: Any, stop_at: type | tuple[()] = ()) -> Iterator[Any]:
    """Each dataset before its sources. It does not recurse, as torch's datasets can nest deep."""
    unvisited = [dataset]
    while unvisited:
        yield (part := unvisited.pop())
        if not isinstance(part, stop_at):
            unvisited += reversed(sources_of(part))


def types_in(dataset: Any) -> set[type]:
    """The type of each part that `walk` would give, with no Python call for each of many parts."""
    found: set[type] = set()
    unvisited: list[Sequence[Any]] = [[dataset]]
    while unvisited:
        parts = unvisited.pop()
        found |= (types := set(map(type, parts)))
        for cls in filter(may_be_composite, types):
            alike: Any = parts if len(types) == 1 else [p for p in parts if type(p) is cls]
            if cls is Subset:
                unvisited.append([part.dataset for part in alike])
            else:
                unvisited += map(sources_of, alike)
    return found


def may_be_composite(cls: type) -> bool:
    return issubclass(cls, _COMPOSITES) or cls in views.VIEW_TYPES


def in_reading_order(dataset: Any, depth: int = 0) -> Iterator[tuple[int, Any]]:
    """Each dataset after its sources, with its depth: one more inside the branches of a join."""
    sources = sources_of(dataset)
    for source in sources:
        yield from in_reading_order(source, depth + (len(sources) > 1))
    if label_of(dataset):
        yield depth, dataset


def label_of(dataset: Any) -> str:
    """What to call a dataset, without reading from it. Empty for a mere wrapper."""
    if isinstance(dataset, Node):
        return dataset.label
    if isinstance(dataset, Wrapper):
        return ""
    name = type(dataset).__name__
    if isinstance(dataset, np.ndarray | torch.Tensor):
        return f"{name} {tuple(dataset.shape)} {str(dataset.dtype).removeprefix('torch.')}"
    return views.label_of_view(dataset) if type(dataset) in views.VIEW_TYPES else name


def source_name(dataset: Any) -> str:
    """What a progress bar calls a dataset: the class of the first source under all its stages."""
    return type_name(next(part for part in walk(dataset) if not sources_of(part)))


def _structure_of_dataset(dataset: Any) -> Composite | None:
    if isinstance(dataset, Subset):
        if "dataset" not in vars(dataset):  # a subclass may have skipped torch's `__init__`
            return None
        parts = [dataset.dataset], partial(_with_source, dataset, "dataset")
        return (
            Gathered(*parts, dataset.indices) if reads_like(dataset, Subset) else Composite(*parts)
        )
    held = vars(dataset).get("datasets", ())
    names, sources = (list(held), list(held.values())) if isinstance(held, dict) else (None, held)
    if reads_like(dataset, ConcatDataset):
        sources, ends = _unchained(sources, dataset.cumulative_sizes)
        return Joined(sources, partial(_with_datasets, dataset, None, cumulative_sizes=ends), ends)
    rebuild = partial(_with_datasets, dataset, names)
    if reads_like(dataset, StackDataset):
        return Zipped(sources, rebuild, names)
    return Composite(list(sources), rebuild)


def _structure_of_view(view: Any) -> Composite:
    sources, rebuild = views.sources_of_view(view), partial(views.view_with_sources, view)
    try:
        len(view)
    except TypeError:  # a view of something endless
        return Composite(sources, rebuild)
    if reads_like(view, views.MapView):
        return Mapped(sources, rebuild, partial(views.apply_map, view), view.f)
    if reads_like(view, views.GatherView):
        return Gathered(sources, rebuild, view.indexes)
    if reads_like(view, views.ZipView):
        return Zipped(sources, rebuild)
    if reads_like(view, views.ConcatView):
        return Joined(sources, rebuild, view.offsets[1:])
    return Composite(sources, rebuild)


def _unchained(sources: Any, ends: Any) -> tuple[Any, Any]:
    """A `ConcatDataset`'s parts. Repeating `a += b` nests them deeper than a read could follow."""
    if not (type(sources[0]) is ConcatDataset and reads_like(sources[0], ConcatDataset)):
        return sources, ends
    later_sources, later_ends = [], []
    while (
        type(first := sources[0]) is ConcatDataset
        and vars(first).keys().isdisjoint(_READ_METHODS)
        and first.cumulative_sizes[-1] == ends[0]
    ):
        later_sources += sources[:0:-1]
        later_ends += ends[:0:-1]
        sources, ends = first.datasets, first.cumulative_sizes
    return [*sources, *later_sources[::-1]], [*ends, *later_ends[::-1]]


def _with_source(dataset: Any, name: str, sources: Sequence[Any]) -> Any:
    clone = copy.copy(dataset)
    [vars(clone)[name]] = sources
    return clone


def _with_datasets(
    dataset: Any, names: Sequence[str] | None, sources: Sequence[Any], **attributes: Any
) -> Any:
    clone = copy.copy(dataset)
    clone.datasets = list(sources) if names is None else dict(zip(names, sources, strict=True))
    vars(clone).update(attributes)
    return clone
