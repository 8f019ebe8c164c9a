"""The batched operations that a trace has recorded, and the one program that runs them.

Every operation runs, even if no field needs its result, since a sample would fail if it did.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.batches.memory import HEAPS, MIN_BYTES, Memory
from seqloader.reading.tables import OBJECTS, Column, Drawn, NotATable, Rows

Array = NDArray[Any]
Kernel = Callable[..., Any]

# A batch whose temporaries are larger is made in pieces, which stay in the processor's cache.
_PIECE_BYTES = 1 << 20
_SMALL_ROW = 1 << 13  # bytes, which take no longer to copy than a sample's own overhead
# The first places in a program's list of values.
_NOWHERE, _ROWS, _DRAWN = range(3)


@dataclass(slots=True, eq=False)
class Node:
    """One operation, which is `kernel` of the values of `inputs`, or else a constant."""

    kernel: Kernel | None
    inputs: tuple["Node", ...] = ()
    is_per_row: bool = False  # or else it runs once, however many pieces the batch has
    constant: Any = None
    # If not None, the kernel takes one more argument: an array to fill, or None to make a new one.
    row_bytes: int | None = None
    scratch: "Node | None" = None  # an input that would do as that array, if nobody else needs it

    @property
    def is_constant(self) -> bool:
        return self.kernel is None and not self.is_per_row


class Graph:
    """Nodes in the order in which they run. `rows` and `drawn` are what each batch is given."""

    def __init__(self) -> None:
        self.rows = Node(None, is_per_row=True)
        self.drawn = Node(None, is_per_row=True)
        self.nodes: list[Node] = []
        self._known: dict[Hashable, Node] = {}

    def constant(self, value: object) -> Node:
        self.nodes.append(node := Node(None, constant=value))
        return node

    def add(self, kernel: Kernel, *inputs: Node) -> Node:
        """A node whose result may be anything, a view of an input included."""
        self.nodes.append(node := Node(kernel, inputs, any(each.is_per_row for each in inputs)))
        return node

    def once(self, kernel: Kernel, *arguments: Hashable) -> Node:
        """`add`, unless it is there already. Arguments that are not nodes become constants."""
        if (key := (kernel, *arguments)) not in self._known:
            inputs = [each if type(each) is Node else self.constant(each) for each in arguments]
            self._known[key] = self.add(kernel, *inputs)
        return self._known[key]

    def view(self, kernel: Callable[[Array], Array], source: Node) -> Node:
        """A view of an array. That of a constant is taken now, and still shows edits to it."""
        if source.is_constant:
            return self.constant(kernel(source.constant))
        return self.add(kernel, source)

    def fill(
        self, kernel: Kernel, *inputs: Node, column: Column, scratch: Node | None = None
    ) -> Node:
        """A node that makes a new array of that column, or fills one that it is given."""
        node = self.add(kernel, *inputs)
        node.row_bytes = prod(column.row_shape) * column.dtype.itemsize
        node.scratch = scratch if scratch is not None and scratch.is_per_row else None
        return node

    def copy(self, source: Node, column: Column) -> Node:
        """An array that nothing else reads. It costs nothing if `source` is already that."""
        return self.fill(_copy, source, column=column, scratch=source)


class Program:
    """A graph, ready to make batches. Each output is a `Graph.copy`, or a list of objects."""

    def __init__(self, graph: Graph, outputs: Sequence[tuple[Node, Column]]) -> None:
        uses = Counter(each for node in graph.nodes for each in node.inputs)
        slots = {graph.rows: _ROWS, graph.drawn: _DRAWN}
        self._values: list[Any] = [None, None, None]
        steps: dict[int, tuple[Node, int]] = {}  # by slot: the node, and the slot that it may fill
        for node in graph.nodes:
            scratch = node.scratch
            is_free = scratch is not None and scratch.row_bytes is not None and uses[scratch] == 1
            spare = slots[scratch] if scratch is not None and is_free else _NOWHERE
            if node.kernel is _copy and spare:
                slots[node] = spare
                continue
            slots[node] = len(self._values)
            self._values.append(node.constant)
            if node.kernel is not None:
                steps[slots[node]] = node, spare

        def compiled(is_per_row: bool, targets: dict[int, int]) -> list[tuple[int, Kernel, Kernel]]:
            found: list[tuple[int, Kernel, Kernel]] = []
            for slot, (node, spare) in steps.items():
                if node.is_per_row is is_per_row and node.kernel is not None:
                    target = [] if node.row_bytes is None else [targets.get(slot, spare)]
                    found.append(
                        (slot, node.kernel, _getter([*map(slots.get, node.inputs), *target]))
                    )
            return found

        self._outputs = [slots[node] for node, _ in outputs]
        self._columns = [column for _, column in outputs]
        self._shared = compiled(False, {})
        self._steps = self._shared + compiled(True, {})
        # The same, but each output fills the array that it finds in its own slot.
        self._filling = compiled(True, {slot: slot for slot in self._outputs})
        sizes = {slot: node.row_bytes or 0 for slot, (node, _) in steps.items()}
        largest = max((sizes.pop(slot, 0) for slot in self._outputs), default=0)
        temporary = sum(size for slot, size in sizes.items() if not steps[slot][1])
        # Indexing copies nothing for a sample, so a batch must not copy much more than it keeps.
        kept = sum(prod(each.row_shape) * each.dtype.itemsize for each in self._columns)
        self.is_wasteful = max(sizes.values(), default=0) > max(_SMALL_ROW, 8 * kept)
        self._piece = max(1, _PIECE_BYTES // max(1, temporary))
        self._most_at_once = min(self._piece, MIN_BYTES // max(1, largest))

    def run(self, rows: Rows, drawn: Drawn, memory: Memory) -> list[Any]:
        """For each output, a new contiguous array in `memory`, or a list."""
        values = self._values.copy()
        try:
            # Where a sample would get numpy's warning or Python's error, it has to be read itself.
            with np.errstate(divide="raise", over="raise", invalid="raise"):
                if memory not in HEAPS or len(rows) > self._most_at_once:
                    return self._in_pieces(values, rows, drawn, memory)
                values[_ROWS], values[_DRAWN] = rows, drawn
                for slot, kernel, arguments in self._steps:
                    values[slot] = kernel(*arguments(values))
        except NotATable:
            raise
        except Exception as error:  # each kernel does what the user's code does, on their data
            raise NotATable.after("one of its operations", error) from error
        results = []
        for slot in self._outputs:
            result = values[slot]
            # numpy leaves an axis of length 1 any stride, and calls that contiguous.
            if type(result) is not list and (not result.flags.c_contiguous or 1 in result.shape):
                result = result.ravel().reshape(result.shape)
            results.append(result)
        return results

    def _in_pieces(self, values: list[Any], rows: Rows, drawn: Drawn, memory: Memory) -> list[Any]:
        results: list[Any] = [
            [] if each.dtype is OBJECTS else memory.array((len(rows), *each.row_shape), each.dtype)
            for each in self._columns
        ]
        for slot, kernel, arguments in self._shared:
            values[slot] = kernel(*arguments(values))
        for start in range(0, len(rows), self._piece):
            piece = slice(start, start + self._piece)
            values[_ROWS], values[_DRAWN] = rows[piece], None if drawn is None else drawn[piece]
            for slot, result in zip(self._outputs, results, strict=True):
                values[slot] = result[piece]
            for slot, kernel, arguments in self._filling:
                values[slot] = kernel(*arguments(values))
            for slot, result in zip(self._outputs, results, strict=True):
                if type(result) is list:
                    result += values[slot]
        return results


def filled(out: Array | None, result: Array) -> Array:
    """For a kernel that has made a new array though it may have been given one to fill."""
    return result if out is None else _copy(result, out)


def _copy(array: Array, out: Array | None) -> Array:
    if out is None:
        return array.copy()
    np.copyto(out, array, casting="no")
    return out


def _getter(slots: Sequence[Any]) -> Kernel:
    """A function from a program's values to the sequence of those in some slots."""
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))
