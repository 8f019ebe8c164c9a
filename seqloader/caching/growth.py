"""Copying the chunks of a corpus's unchanged files from earlier builds, in place of computing them.

No chunk of a corpus has inputs from two files, so a chunk is the same wherever its file comes. The
new build is an ordinary one: a few flat arrays, however many files there are.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from seqloader.caching.building import Build
from seqloader.caching.cached import CachedDataset
from seqloader.caching.chunks import Chunk, Replaced
from seqloader.caching.corpus import spans_of
from seqloader.caching.identity import Identity
from seqloader.caching.origins import Span
from seqloader.caching.storage.encoding import Json
from seqloader.caching.storage.slicing import sliced
from seqloader.workers.failures import Failure


class Donor(NamedTuple):
    """An earlier build, and the digests of the files whose samples in it still hold."""

    cached: CachedDataset
    files: set[str]


class _Copy(NamedTuple):
    """A donor's chunk, with the positions that its inputs have now."""

    inputs: range
    bad: list[Replaced]
    cached: CachedDataset
    span: Span

    def chunk(self) -> Chunk:
        cached = self.cached
        samples = sliced(cached._manifest["schema"], cached._arrays.__getitem__, self.span.samples)
        bad = [(each, Failure.capture(ValueError(each.error), "earlier")) for each in self.bad]
        return Chunk(samples, bad, self.inputs.stop, note=self.span.note)


class Plan:
    """Which of the chunks that a build lacks are copied, and which are computed."""

    def __init__(self, build: Build, identity: Identity, donors: list[Donor]) -> None:
        self._start, self._donors = build.inputs, donors
        files = _files_in(build.identity)
        self._ends = [span.stop for _, span in files]
        offered = [copy for donor in donors for copy in _copies(donor, files)]
        bad = sorted({each.position for copy in offered for each in copy.bad})
        is_repaired = identity.probe.repaired(bad) is not None
        self._copies: list[_Copy] = []
        end = self._start
        for copy in sorted(offered, key=lambda copy: copy.inputs.start):
            # A substitute may be of the next file, which may now be another.
            is_stale = any(is_repaired or each.substitute is not None for each in copy.bad)
            if copy.inputs.start >= end and not is_stale:
                self._copies.append(copy)
                end = copy.inputs.stop

    @property
    def copied_inputs(self) -> int:
        return sum(len(copy.inputs) for copy in self._copies)

    def to_compute(self, length: int, size: int) -> Iterator[range]:
        """The inputs of each chunk that is not copied: up to `size`, all from one file."""
        copied = {copy.inputs.start: copy.inputs.stop for copy in self._copies}
        cuts, start = sorted({*self._ends, *copied, length}), self._start
        while start < length:
            if (stop := copied.get(start)) is None:
                stop = min(start + size, cuts[bisect_right(cuts, start)])
                yield range(start, stop)
            start = stop

    def in_order(self, computed: Iterator[Chunk]) -> Iterator[Chunk]:
        """The computed chunks, with the copied ones between them."""
        start = self._start
        for copy in self._copies:
            while start < copy.inputs.start:
                yield (chunk := next(computed))
                start = chunk.inputs
            yield copy.chunk()
            start = copy.inputs.stop
        yield from computed

    def close(self) -> None:
        """Let go of the donors, so that they can be deleted."""
        self._copies.clear()
        while self._donors:
            self._donors.pop().cached._release()


def _files_in(identity: Json) -> list[tuple[str, range]]:
    files = identity.get("corpus", {}).get("files", [])
    spans = spans_of(length for _, length in files)
    return [(digest, span) for (digest, _), span in zip(files, spans, strict=True)]


def _copies(donor: Donor, files: list[tuple[str, range]]) -> Iterator[_Copy]:
    cached, start_of = donor.cached, attrgetter("inputs.start")
    before = dict(_files_in(cached._manifest["identity"]))
    spans = list(cached._origins.spans()) if cached._origins else []
    errors = list(map(Replaced._make, cached._manifest["replaced"]))
    positions = [each.position for each in errors]
    for digest, now in files:
        if digest not in donor.files or (then := before[digest]).stop - then.start != len(now):
            continue
        first, last = (bisect_left(spans, n, key=start_of) for n in (then.start, then.stop))
        shift = now.start - then.start
        for span in spans[first:last]:
            start, stop = span.inputs.start, span.inputs.stop
            own = errors[bisect_left(positions, start) : bisect_left(positions, stop)]
            bad = [each._replace(position=each.position + shift) for each in own]
            yield _Copy(range(start + shift, stop + shift), bad, cached, span)
