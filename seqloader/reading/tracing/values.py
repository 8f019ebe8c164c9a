"""What the tracer knows of each object that traced code handles, and the list of operations.

Numbers, strings and dtypes that are the same for every sample are *plain*, and the code gets them
as they are. It also keeps the lists, dicts and functions that it makes itself. Anything else is a
`Value`, which carries the real object for one real index, so types and shapes are seen and never
worked out.
"""

import math
from collections.abc import Callable, Hashable
from functools import cached_property, partial, singledispatch
from types import FunctionType
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch

from seqloader.base.dispatch import TRACING_PLUGINS, import_plugin_for
from seqloader.batches.memory import TORCH_DTYPES
from seqloader.reading.mapped_files import is_mapped
from seqloader.reading.tables import Column, NotATable
from seqloader.reading.take import TableBuilder
from seqloader.reading.tracing.graph import Graph, Node
from seqloader.reading.verification import Watcher

Operation = Callable[..., Any]  # of the `Trace`, and then of the arguments
Handler = TypeVar("Handler", bound=Callable[..., Any])

NUMPY_SCALARS = frozenset(cls for cls in np.sctypeDict.values() if np.dtype(cls) in TORCH_DTYPES)
PYTHON_DTYPES = {bool: np.dtype(np.bool_), int: np.dtype(np.int64), float: np.dtype(np.float64)}
_PLAIN = frozenset(
    (
        *(type(None), type(...), bool, int, float, complex, str, bytes, np.str_, *NUMPY_SCALARS),
        *(torch.dtype, torch.device, torch.Size, torch.memory_format),
    )
)
# Beyond this many, tracing takes too long for a dataset that may turn out not to be traceable.
_MAX_STEPS = 600
MAX_LENGTH = 1024  # of a loop, and of a list of settings that is compared for each batch
_BYTES_PER_ITEM = 1024
MISSING: Any = object()

_operations: dict[int, tuple[object, Operation]] = {}


def operation(*functions: object) -> Callable[[Handler], Handler]:
    """Register what the tracer does in place of some functions, methods or properties.

    A function is known by its identity, as singledispatch could tell only its type. So an override
    or a patch is never taken for the original.
    """

    def register(handler: Handler) -> Handler:
        _operations.update({id(each): (each, handler) for each in functions})
        return handler

    return register


def operation_for(function: object) -> Operation | None:
    found = _operations.get(id(function))
    return None if found is None else found[1]


def is_plain(value: object) -> bool:
    """Whether it is immutable and leads to nothing that is not, so that it needs no stand-in."""
    return type(value) in _PLAIN or issubclass(type(value), np.dtype)


@singledispatch
def size_in_memory(held: object) -> float:
    """A rough count of the bytes of an object of the program's, if it is data."""
    return len(held) * _BYTES_PER_ITEM if type(held) in (list, tuple, dict) else 0  # type: ignore[arg-type]


@size_in_memory.register(np.ndarray)
def _size_of_array(array: Any) -> float:
    return math.inf if is_mapped(array) else array.nbytes  # a mapped file is held open


@size_in_memory.register(torch.Tensor)
def _size_of_tensor(tensor: torch.Tensor) -> float:
    return tensor.numel() * tensor.element_size()


def stop(what: str) -> NoReturn:
    """End the trace. `what` completes "it ...", as in "it assigns to an attribute"."""
    raise NotATable(f"it {what}")


class Value:
    """An object that traced code handles through a stand-in."""

    stand_in: object = None
    # Whether it follows from the index or a length alone. A test of such a value, as in `assert i
    # < len(self)`, is taken to go as it did for the example, and that is checked for each batch.
    is_testable = False
    is_borrowed = False  # whether its memory may be the dataset's, so that it must not be edited
    is_stale = False  # once another view of its memory has been edited

    def __init__(self, trace: "Trace", example: Any) -> None:
        self.trace = trace
        self.example = example
        trace.values.append(self)
        import_plugin_for(str(type(example).__module__), TRACING_PLUGINS)


def seen_as(value: object) -> Any:
    """The real object that a value stands for. Anything else is itself."""
    return value.example if isinstance(value, Value) else value


class Shared(Value):
    """The same object for every sample of a batch. `node` gives it."""

    def __init__(self, trace: "Trace", example: Any, node: Node) -> None:
        super().__init__(trace, example)
        self.node = node


class Held(Shared):
    """An object of the user's program, which is its own example."""

    is_borrowed = True

    def __init__(self, trace: "Trace", example: object) -> None:
        super().__init__(trace, example, trace.graph.constant(example))


class PerRow(Value):
    """Another object for each sample, always of the example's type."""


class Items(PerRow):
    """`node` gives the objects themselves, in a list."""

    is_borrowed = True
    as_array: "Stacked | None" = None  # once that has been needed

    def __init__(self, trace: "Trace", example: Any, node: Node) -> None:
        super().__init__(trace, example)
        self.node = node


class Stacked(PerRow):
    """`node` gives their numbers as one numpy array, each row as `np.array` would arrange it."""

    def __init__(
        self, trace: "Trace", example: Any, column: Column, make: Callable[[], Node]
    ) -> None:
        super().__init__(trace, example)
        self.column, self.dtype, self.shape = column, column.dtype, column.row_shape
        self._make = make
        self._node: Node | None = None

    @property
    def node(self) -> Node:
        """It is made when it is first needed, as a later operation may make it needless."""
        if self._node is None:
            self._node = self._make()
        return self._node

    def like(self, example: object, column: Column) -> "Stacked":
        """The same numbers as another type."""
        return Stacked(self.trace, example, column, lambda: self.node)


class Method(Value):
    """A function with its first argument."""

    def __init__(self, function: Held, receiver: object) -> None:
        super().__init__(function.trace, partial(function.example))
        self.function = function
        self.receiver = receiver


class Trace:
    """One run of a `__getitem__` on stand-ins: what it has computed, and what it has relied on."""

    def __init__(self, builder: TableBuilder) -> None:
        self.builder = builder
        self.graph = Graph()
        self.ranges: list[int] = []  # of the random integers that each row needs
        self.transforms: list[str] = []  # the names of those that run by the batch
        self.may_hide_draws = False  # in a transform of the user's, against its contract
        self.for_each_epoch = Watcher()  # of what takes too long to check for each batch
        self.may_be_kept = True
        self.least_rows = 1  # in a batch, below which reading by sample is quicker
        self.first_function: FunctionType | None = None  # that was followed
        self.values: list[Value] = []
        self.at_end: list[Callable[[], object]] = []
        self._steps = 0
        self._held: dict[int, Held] = {}
        self._relied_on: set[Hashable] = set()

    def hold(self, found: object) -> Any:
        """An object of the program as the tracer handles it."""
        if is_plain(found):
            return found
        if id(found) not in self._held:
            self._held[id(found)] = Held(self, found)
        return self._held[id(found)]

    def rely_on(self, function: Callable[..., Any], *arguments: object, equal: bool = False) -> Any:
        """`function` of the arguments, which must stay that object, or an `equal` one."""
        key = function, *(each if is_plain(each) else id(each) for each in arguments)
        if key in self._relied_on:
            return function(*arguments)
        self._relied_on.add(key)
        return self.builder.watch_call(partial(function, *arguments), equal)

    def rely_on_entry(self, owner: object, name: str) -> None:
        """Rely on what the `__dict__` of a class or an object has, or lacks, under a name."""
        if (key := (id(owner), name)) not in self._relied_on:
            self._relied_on.add(key)
            self.builder.watch_call(partial(vars(owner).get, name, MISSING))

    def size(self) -> float:
        """About how many bytes of data it refers to. An open file counts as endless."""
        return sum(size_in_memory(each.example) for each in self._held.values())

    def close(self) -> None:
        """Undo the cycles of references, so that the dataset is freed as soon as it is dropped."""
        for value in self.values:
            vars(value).clear()
        vars(self).clear()

    def count_steps(self, count: int = 1) -> None:
        self._steps += count
        if self._steps > _MAX_STEPS:
            stop(f"takes more than {_MAX_STEPS} steps")

    def draws(self, ranges: tuple[int, ...]) -> Node:
        """For each row, a random integer below each of `ranges`, drawn after those so far."""
        columns = slice(len(self.ranges), len(self.ranges) + len(ranges))
        self.ranges += ranges
        if not ranges:
            return self.graph.constant(None)
        return self.graph.add(lambda drawn: drawn[:, columns], self.graph.drawn)

    @cached_property
    def places(self) -> Node:
        """0, 1, 2 and so on, for the rows of a batch."""
        return self.graph.add(lambda rows: np.arange(len(rows)), self.graph.rows)

    def assume(self, value: Value) -> Any:
        """The example of a number or a truth, with a check that every sample has the same."""
        if not (value.is_testable and isinstance(value, Stacked | Items)):
            stop("tests a value that differs from sample to sample")
        expected = value.example

        def check(found: Any) -> None:
            if (found if type(found) is list else found.tolist()).count(expected) < len(found):
                raise NotATable("a sample has another length, or takes another branch")

        self.graph.add(check, value.node)
        return expected
