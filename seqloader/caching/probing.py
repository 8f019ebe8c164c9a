"""Reading a few samples, to learn whether they are random and whether a cache still holds."""

import copy
import hashlib
import math
import time
from contextlib import suppress
from functools import cached_property
from typing import Any

from seqloader.base.generators import GLOBAL_GENERATORS, random_state_kept, seed_generator, state_of
from seqloader.base.seeding import Seeds, SeedStream
from seqloader.caching.chunks import is_readable, read_chunk
from seqloader.caching.encoding import Encoder, variants_in
from seqloader.caching.fingerprints import fingerprint
from seqloader.reading.composites import sources_of, walk, with_sources
from seqloader.stages.base import Stage
from seqloader.stages.mapping import RandomMap

Digests = dict[str, str]  # of one sample, by field

_SAMPLES = 6
_MAX_NESTING = 6
_REREADS = 8
_CHUNK_BYTES = 8_000_000
_CHUNK_SECONDS = 2.0
_MAX_CHUNK_SIZE = 4096


class Probe:
    """Reads a few samples, to record their digests and to measure their size and cost.

    It seeds the generators for each read, so that most random samples repeat too.
    """

    def __init__(self, dataset: Any, generators: list[Any], max_errors: int) -> None:
        self._max_errors = max_errors
        self._generators = generators  # the dataset's own
        self._dataset = dataset
        self._encoder = Encoder()
        self._bytes, self._seconds, self._reads, self._has_drawn = 0, 0.0, 0, False
        self.classes = self._encoder.classes
        count = min(_SAMPLES, len(dataset))
        indices = [n * (len(dataset) - 1) // max(1, count - 1) for n in range(count)]
        self.digests = {str(index): self._read(index) for index in indices}

    @cached_property
    def is_random(self) -> bool:
        """Whether the dataset gives other samples at another read, or in another epoch."""
        stages = [part for part in walk(self._dataset) if isinstance(part, Stage)]
        if any(stage.reshuffles or isinstance(stage, RandomMap) for stage in stages):
            return True
        # A draw may only seldom change the sample, or never if the dataset seeds each one itself.
        return any(
            self._read(int(index), attempt) != digests
            for attempt in range(1, 1 + (_REREADS if self._has_drawn else 1))
            for index, digests in self.digests.items()
        )

    def is_changed_by_reading(self) -> bool:
        """Whether samples fail to repeat, not by chance but as reads leave something behind."""
        if all(self._read(int(index)) == digests for index, digests in self.digests.items()):
            return False
        with suppress(Exception):  # under a key, it need not have a fingerprint
            before = fingerprint(self._dataset)
            if len(before.generators) > len(self._generators):  # they have not been seeded
                return False
            for index in map(int, self.digests):
                self._read(index // 2 + len(self._dataset) // 4)  # mostly those not yet read
            return fingerprint(self._dataset).parts != before.parts
        return False

    def difference_from(self, recorded: dict[str, Digests]) -> str | None:
        """Where the samples differ from those recorded, other than by chance."""
        for index, digests in self.digests.items():
            changed = _differing(digests, recorded.get(index, {}))
            for _ in range(_REREADS):
                if changed:
                    changed -= _differing(digests, self._read(int(index)))
            if changed:
                path = max(changed)
                return f"field {path} of sample {index}" if path else f"sample {index}"
        return None

    def disagrees_with(self, stored: Any) -> bool:
        """Whether a cache holds other samples than these, although they drew no random number."""
        return not self._has_drawn and Probe(stored, [], 0).digests != self.digests

    def repaired(self, bad: list[int]) -> int | None:
        """One of a few samples that failed to read before, if it reads now."""
        with random_state_kept(self._generators):
            return next((n for n in bad[:_SAMPLES] if is_readable(self._dataset, n)), None)

    def chunk_size(self, workers: int) -> int:
        """A chunk size that is little to hold or to lose, and gives each worker several chunks."""
        limits = (
            _CHUNK_BYTES * self._reads / max(1, self._bytes),
            _CHUNK_SECONDS * self._reads / max(1e-9, self._seconds),
            len(self._dataset) / (8 * max(1, workers)),
        )
        return max(1, math.ceil(min(_MAX_CHUNK_SIZE, *limits)))

    def _random_states(self) -> list[Any]:
        return list(map(state_of, (*GLOBAL_GENERATORS.values(), *self._generators)))

    def _read(self, index: int, attempt: int = 0) -> Digests:
        with random_state_kept(self._generators):
            seeds = Seeds(attempt, epoch=0, rank=0)
            seeds.apply(SeedStream.SAMPLE, index)
            for number, generator in enumerate(self._generators):
                seed_generator(generator, seeds.number(SeedStream.SAMPLE, index, number))
            before, start = self._random_states(), time.perf_counter()
            one = range(index, index + 1)
            sample = read_chunk(self._dataset, one, self._encoder, self._max_errors).samples
            self._seconds += time.perf_counter() - start
            self._has_drawn |= self._random_states() != before
        self._reads += 1
        hashes: dict[str, Any] = {}
        for path, variant in variants_in(sample):
            digest = hashes.setdefault(path, hashlib.sha256())
            digest.update(repr(variant.kind).encode())
            for array in (variant.values, variant.shapes, *(f.tags for f in variant.fields)):
                if array is not None:
                    digest.update(array.tobytes())
                    self._bytes += array.nbytes
        return {path: digest.hexdigest()[:16] for path, digest in hashes.items()}


def shallow_copies(dataset: Any, depth: int = 0) -> Any:
    """Shallow copies of a dataset and those in it, so that no worker inherits what they open."""
    if depth > _MAX_NESTING:
        return dataset
    if sources := sources_of(dataset):
        return with_sources(dataset, [shallow_copies(source, depth + 1) for source in sources])
    cls = type(dataset)
    with suppress(Exception):
        if hasattr(cls, "__getitem__") and not (hasattr(cls, "shape") or hasattr(cls, "__del__")):
            inner = {name: shallow_copies(part, depth + 1) for name, part in vars(dataset).items()}
            clone = copy.copy(dataset)
            vars(clone).update(
                {name: inner[name] for name in inner if inner[name] is not vars(dataset)[name]}
            )
            return clone
    return dataset


def _differing(one: Digests, other: Digests) -> set[str]:
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}
