"""What the stages of this package share."""

from abc import abstractmethod
from typing import Any

import numpy as np

from seqloader.base.stored import Field, derived, fields
from seqloader.reading.composites import Composite, Piece, Regrouped
from seqloader.reading.tables import Rows, Table
from seqloader.stages.base import Stage
from seqloader.text.documents import DocumentLengths


class TokenStage(Stage):
    """A stage that cuts and joins its source's items into rows, and reads many rows at a time."""

    _reader: Any = None
    _stored = fields("label", lengths=Field.of_tuple("_lengths", DocumentLengths))
    _derived = derived("_reader")

    @abstractmethod
    def read(self, rows: Rows) -> list[Any]:
        """The items at some positions that are known to be in range."""

    @abstractmethod
    def table(self) -> Table:
        """The stage as a table, or raise `NotATable`."""

    @abstractmethod
    def pieces(self, position: int) -> list[Piece]:
        """What an item is cut from, going by the lengths alone."""

    @abstractmethod
    def _new_reader(self) -> Any:
        """What it reads with, which holds views and so is made again for each copy."""

    def structure(self) -> Composite:
        return Regrouped([self.sequence], self.with_sources, self.read, self.table, self.pieces)

    def item(self, position: int) -> Any:
        return self.read(np.array([position]))[0]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}

    def _opened(self) -> Any:
        if self._reader is None:
            self._reader = self._new_reader()
        return self._reader
