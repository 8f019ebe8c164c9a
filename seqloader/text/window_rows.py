"""Windows of tokens as a language model's arguments: with `labels`, `position_ids` or both.

With positions they are packed rows, whose documents a model keeps apart. Unlike the rows of
`pack_sequences` they have no padding, and a window's edge may cut a document in two.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.batches.memory import HEAP, Memory
from seqloader.batches.packed import POSITIONS, USE_CACHE, PackedRow
from seqloader.batches.padding import IGNORED, LABELS
from seqloader.orders.order import Integers, from_start
from seqloader.reading.tables import Column, Drawn, Rows, Table
from seqloader.text.documents import TOKENS

# Given some windows' numbers and their tokens, it marks the tokens that begin a document.
FindStarts = Callable[[Rows, Integers], NDArray[np.bool_]]


class WindowRows(Table):
    """A table of windows as `input_ids`, with the named fields beside them."""

    def __init__(self, tokens: Table, names: Sequence[str], find_starts: FindStarts) -> None:
        self._tokens, self._find_starts = tokens, find_starts
        self.length, self.is_cheap = tokens.length, tokens.is_cheap
        column = Column(np.ndarray, tokens.layout.row_shape, tokens.layout.dtype)
        self.layout = dict.fromkeys([TOKENS, *names], column)
        if POSITIONS in names:
            self.layout[USE_CACHE] = Column(np.ndarray, (0,), np.dtype(bool))

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        [tokens] = self._tokens.read(rows, memory)
        fields = {TOKENS: tokens}
        if LABELS in self.layout:
            fields[LABELS] = memory.array(tokens.shape, tokens.dtype)
            fields[LABELS][...] = tokens
        if POSITIONS in self.layout:
            is_start = self._find_starts(from_start(rows, self.length), tokens)
            steps = np.arange(tokens.shape[1])
            fields[POSITIONS] = memory.array(tokens.shape, tokens.dtype)
            np.subtract(steps, np.maximum.accumulate(steps * is_start, 1), out=fields[POSITIONS])
            if LABELS in fields:
                fields[LABELS][fields[POSITIONS] == 0] = IGNORED
            fields[USE_CACHE] = np.empty((len(rows), 0), bool)
        return [fields[name] for name in self.layout]

    def items(self, rows: Rows) -> list[dict[str, Any]]:
        """The same windows, each as a dict."""
        cls = PackedRow if POSITIONS in self.layout else dict
        columns = self.read(rows, HEAP)
        return [cls(zip(self.layout, row, strict=True)) for row in zip(*columns, strict=True)]
