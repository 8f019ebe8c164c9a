"""Documents whose tokens say which document they are from, and ways of finding them again."""

import numpy as np

from tests.support import Computed

STEP = 1000


def documents_of(lengths):
    return [list(range(STEP * n + 1, STEP * n + 1 + length)) for n, length in enumerate(lengths)]


def some_documents(count=60, longest=6):
    return documents_of(np.random.default_rng(0).integers(1, longest + 1, count))


def pieces_in(row):
    """The sequences of a packed row, without its padding."""
    tokens, positions = np.asarray(row["input_ids"]), np.asarray(row["position_ids"])
    pieces = np.split(tokens, (positions == 0).nonzero()[0][1:])
    return [piece.tolist() for piece in pieces if piece[0]]


def contents(rows):
    return [pieces_in(row) for row in rows]


def all_pieces(rows):
    return sorted(piece for row in contents(rows) for piece in row)


def rows_of(batches):
    return [
        {"input_ids": tokens, "position_ids": positions}
        for batch in batches
        for tokens, positions in zip(batch["input_ids"], batch["position_ids"], strict=True)
    ]


class Counting(Computed):
    """A dataset with a batched read, which records the indices of each of its reads."""

    def __init__(self, items):
        super().__init__(items.__getitem__, len(items))
        self.reads = []

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, indices):
        self.reads.append(list(indices))
        return list(map(self.function, indices))
