"""The stage that packs whole documents into rows of one length.

`BestFit` plans the rows once, from the lengths. Each epoch keeps that plan, and so the number of
rows, but shuffles which document of each length takes which place. So rows hold other documents in
each epoch, and any row can be computed from its number alone.
"""

import copy
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np

from seqloader.base.arguments import integer
from seqloader.base.messages import counted
from seqloader.base.seeding import SeedStream
from seqloader.base.stored import Stored, fields, stored_as
from seqloader.batches.packed import POSITIONS, USE_CACHE, PackedRow, check_transformers
from seqloader.batches.padding import IGNORED, LABELS, LOSS_MASKS
from seqloader.orders.order import Integers, spans
from seqloader.orders.seeded import permutation
from seqloader.reading.composites import Piece
from seqloader.reading.tables import NotATable, Rows, Table
from seqloader.samplers.blocks import warn_if_scattered
from seqloader.samplers.phases import has_schedule, would_lose_schedule
from seqloader.stages.base import Finding, Movement
from seqloader.text.base import TokenStage
from seqloader.text.documents import (
    TOKENS,
    DocumentLengths,
    DocumentReader,
    Fields,
    fields_of,
    joined,
)

Overflow = Literal["error", "truncate", "split"]


class _Epoch(NamedTuple):
    """Where one epoch has its pieces. A piece is a document, or as much of one as fits a row."""

    documents: DocumentReader
    bounds: Integers  # the number of each document's first piece, and then the number of pieces
    pieces: Integers  # by rank in the plan
    rows: Integers  # the plan's row at each position


@stored_as("PackedRows")
class PackedRows(TokenStage):
    """Rows of documents, by one plan in which pieces of equal length trade places in each epoch.

    documents:  aaa b cc dd eeee
    rows:       baaa ccdd eeee
    """

    movement = Movement.REGROUPS
    _stored = fields(
        length="_length",
        overflow="_overflow",
        pad_value="_pad_value",
        seed="_seed",
        epoch="_epoch",
        plan="_plan",
        tokens="_tokens",
    )

    def __init__(
        self, documents: Any, length: int, lengths: Any, overflow: str, pad_value: int, seed: int
    ) -> None:
        if overflow not in get_args(Overflow):
            raise ValueError(f"overflow must be one of {get_args(Overflow)}, not {overflow!r}")
        check_transformers()  # a spawned worker may not have imported it
        if has_schedule(documents):
            raise would_lose_schedule("Packing", "Pack each source, and mix the rows.")
        warn_if_scattered(documents, "Packing", "Use windows(), pack a cache() of the documents")
        self.sequence = documents
        self._length, self._overflow = integer("length", length, 1), overflow
        self._pad_value = integer("pad_value", pad_value, np.iinfo(np.int64).min)
        self._seed, self._epoch = integer("seed", seed, 0), 0
        self.label = f"pack_sequences({length}, seed={seed})"
        self._lengths = DocumentLengths.of(documents, lengths, "pack")
        lengths = self._lengths.in_order_of(documents)
        if overflow == "error" and len(too_long := (lengths > length).nonzero()[0]):
            raise ValueError(
                f"{len(too_long):,} document(s) do not fit a row of {length:,} tokens. The first "
                f"is document {too_long[0]}, and the longest has {lengths.max():,}. Pass "
                'overflow="split" or overflow="truncate", or a greater length.'
            )
        sizes, _ = self._pieces(lengths)
        self._plan, self._tokens = BestFit(sizes, self._length), int(sizes.sum())

    def __len__(self) -> int:
        return len(self._plan)

    def parameters(self) -> Sequence[Any]:
        return self.settings(), self._pad_value, self._epoch, LOSS_MASKS

    def settings(self) -> str:
        return (
            f"pack_sequences({self._length}, overflow={self._overflow}, seed={self._seed}) of "
            f"lengths with checksum {self._lengths.checksum:08x}"
        )

    def findings(self) -> Sequence[Finding]:
        padding = 1 - self._tokens / (len(self) * self._length) if len(self) else 0
        summary = f"{counted(len(self.sequence), 'document')} in {counted(len(self), 'row')}"
        summary += f", {padding:.2%} padding"
        if lost := int(self._lengths.values.sum()) - self._tokens:
            summary += f", {counted(lost, 'token')} truncated"
        findings = [("packing", True, summary)]
        if self._lengths.were_read:
            why = "every document was read for its length; cache them, or pass lengths="
            findings.append(("stored lengths", False, why))
        return findings

    def for_epoch(self, epoch: int) -> Self:
        if epoch == self._epoch:
            return self
        clone = copy.copy(self)
        clone._epoch = epoch
        return clone

    def table(self) -> Table:
        raise NotATable(f"{self.label} builds a batch's rows from one read of their documents")

    def pieces(self, position: int) -> list[Piece]:
        numbers, starts, sizes, _ = self._contents(np.array([position]))
        spans = map(range, starts.tolist(), (starts + sizes).tolist())
        return list(map(Piece, numbers.tolist(), spans, (sizes.cumsum() - sizes).tolist()))

    def _contents(self, rows: Rows) -> tuple[Integers, Integers, Integers, Integers]:
        """For each piece of these rows: its document, start and size, and its row's place."""
        epoch: _Epoch = self._opened()
        ranks, places = self._plan.ranks_in(epoch.rows[rows])
        pieces = epoch.pieces[ranks]
        numbers = epoch.bounds.searchsorted(pieces, side="right") - 1
        starts = (pieces - epoch.bounds[numbers]) * self._length
        sizes = np.minimum(epoch.documents.lengths[numbers] - starts, self._length)
        return numbers, starts, sizes, places

    def read(self, rows: Rows) -> list[PackedRow]:
        numbers, starts, sizes, places = self._contents(rows)
        found = self._opened().documents.read(numbers)
        documents = {n: _fields(each, n) for n, each in found.items()}
        parts = [
            {name: values[start : start + self._length] for name, values in documents[n].items()}
            for n, start in zip(numbers.tolist(), starts.tolist(), strict=True)
        ]
        fields = joined(parts, numbers.tolist())
        fields[LABELS][sizes.cumsum() - sizes] = IGNORED
        fields[POSITIONS] = spans(np.zeros_like(sizes), sizes)
        return self._padded(fields, np.bincount(places, sizes).astype(np.int64))

    def _padded(self, fields: Fields, used: Integers) -> list[PackedRow]:
        """Rows of so many tokens each. To a model, the padding is one more document."""
        into_padding = np.arange(self._length) - used[:, None]
        is_used = into_padding < 0
        fills = {TOKENS: self._pad_value, LABELS: IGNORED, POSITIONS: into_padding}
        blocks = {}
        for name, values in fields.items():
            blocks[name] = np.full(is_used.shape, fills.get(name, 0), values.dtype)
            blocks[name][is_used] = values
        blocks[USE_CACHE] = np.empty((len(used), 0), bool)
        rows = zip(*blocks.values(), strict=True)
        return [PackedRow(zip(blocks, row, strict=True)) for row in rows]

    def _pieces(self, lengths: Integers) -> tuple[Integers, Integers]:
        """The size of each piece, and the number of each document's first piece."""
        if self._overflow != "split":
            counts = lengths > 0
            return np.minimum(lengths[counts], self._length), np.append(0, counts.cumsum())
        bounds = np.append(0, (-(-lengths // self._length)).cumsum())
        sizes, rests = np.full(bounds[-1], self._length), lengths % self._length
        sizes[bounds[1:][rests > 0] - 1] = rests[rests > 0]
        return sizes, bounds

    def _new_reader(self) -> _Epoch:
        lengths = self._lengths.in_order_of(self.sequence)
        sizes, bounds = self._pieces(lengths)
        draws = SeedStream.PACKING, self._seed, self._epoch
        pieces = permutation(len(sizes), *draws, 0)
        # numpy sorts integers of up to 16 bits by radix, which is several times quicker.
        keys = (self._length - sizes).astype(np.min_scalar_type(self._length))[pieces]
        pieces = pieces[keys.argsort(kind="stable")]
        rows = permutation(len(self), *draws, 1)
        return _Epoch(DocumentReader(self.sequence, lengths), bounds, pieces, rows)


def _fields(document: Any, number: int) -> Fields:
    fields = fields_of(document, number)
    if (own := fields.pop(POSITIONS, None)) is not None and (own != np.arange(len(own))).any():
        raise ValueError(
            f"Document {number} has {POSITIONS} that do not count up from 0, and packing would "
            "replace them. Remove that field. Rows that are packed cannot be packed again."
        )
    return fields


@stored_as("BestFit")
class BestFit(Stored):
    """Which items share a row. An item goes by its rank, from the largest to the smallest.

    Rows with the same contents are filled together, so the time and the memory depend on the number
    of distinct sizes rather than of items. A step gives each of a run of rows some items of a size.
    """

    _stored = fields(
        first_rows="_first_rows",
        each="_each",
        first_ranks="_first_ranks",
        bounds="_bounds",
        steps="_steps",
        offsets="_offsets",
    )

    def __init__(self, sizes: Integers, capacity: int) -> None:
        steps = np.array(list(_steps(np.bincount(sizes), capacity)), np.int64).reshape(-1, 3)
        self._first_rows, rows, self._each = steps.T.copy()
        self._first_ranks = (rows * self._each).cumsum() - rows * self._each
        # Between two of these bounds, all rows have had the same steps.
        self._bounds = np.unique([0, *self._first_rows, *(self._first_rows + rows)])
        firsts = self._bounds.searchsorted(self._first_rows)
        counts = self._bounds.searchsorted(self._first_rows + rows) - firsts
        runs, numbers = spans(firsts, counts), np.arange(len(steps)).repeat(counts)
        self._steps = numbers[np.lexsort((-numbers, runs))]
        self._offsets = np.append(0, np.bincount(runs).cumsum())

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def ranks_in(self, rows: Integers) -> tuple[Integers, Integers]:
        """The items of each row in turn, smallest first, and the place in `rows` of each's row."""
        runs = self._bounds.searchsorted(rows, side="right") - 1
        counts = self._offsets[runs + 1] - self._offsets[runs]
        steps = self._steps[spans(self._offsets[runs], counts)]
        places, each = np.arange(len(rows)).repeat(counts), self._each[steps]
        firsts = self._first_ranks[steps] + (rows[places] - self._first_rows[steps]) * each
        return spans(firsts, each), places.repeat(each)


def _steps(histogram: Integers, capacity: int) -> Iterator[tuple[int, int, int]]:
    """For each step, its first row, its number of rows, and how many items each of those gets."""
    # Runs of rows by their free space, with a first row and a count. The last has the unused rows.
    runs = [(capacity, 0, int(histogram.sum()))]
    for size in histogram.nonzero()[0][::-1].tolist():
        left = int(histogram[size])
        while left:
            space, first, count = runs.pop(bisect_left(runs, (size,)))
            # A row that fits best still does after it has taken an item, until no more will fit.
            each = min(space // size, left)
            rows = min(count, left // each)
            left -= rows * each
            if rows < count:
                insort(runs, (space, first + rows, count - rows))
            if space > each * size:
                insort(runs, (space - each * size, first, rows))
            yield first, rows, each
