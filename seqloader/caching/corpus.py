"""The files of a dataset whose every item comes of one input in one file, so its cache can grow."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import singledispatch
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

from seqloader.reading.composites import Forwarded, Mapped, structure_of, unwrapped

# Gives the samples for a row of a file, from the positions of that file's inputs and the row.
Trial = Callable[[range, int], Any]


class CorpusFile(NamedTuple):
    """One of those files."""

    path: str
    digest: str  # of all that decides its inputs
    length: int


@singledispatch
def corpus_files(dataset: Any, is_watched: bool) -> list[CorpusFile]:
    """The files in their order, or none if an item may depend on its position or on other items.

    Shards register for themselves. `is_watched` says that a fingerprint watches files on disk for
    a replacement at the same size and time, so that their digests need not.
    """
    structure = structure_of(unwrapped(dataset))
    is_plain_map = isinstance(structure, Mapped) and structure.function is not None
    is_by_item = is_plain_map or isinstance(structure, Forwarded)
    if structure and is_by_item and len(structure.sources) == 1:
        return corpus_files(unwrapped(structure.sources[0]), is_watched)
    return []


def spans_of(lengths: Iterable[int]) -> list[range]:
    """The positions of the inputs of each file."""
    return list(starmap(range, pairwise(accumulate(lengths, initial=0))))


class Spots:
    """What a few rows of some files give, as a dataset for a `Probe`.

    Unlike the samples at some indices, these stay the same when other files come and go.
    """

    def __init__(self, trial: Trial, spots: Sequence[tuple[range, int]]) -> None:
        self._trial, self._spots = trial, spots

    def __len__(self) -> int:
        return len(self._spots)

    def __getitem__(self, index: int) -> Any:
        spot = self._spots[index]
        with suppress(Exception):  # which the build itself reports
            return self._trial(*spot)
        return None
