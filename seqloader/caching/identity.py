"""What a cache records of its dataset, in order to recognise it later.

There are two lines of defence against a stale cache. The fingerprint, or a key that the user gives
in its place, covers the data and the code. And a `Probe` computes a few samples again at every
call, which catches most changes that the first cannot see.
"""

import copy
import hashlib
import math
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from seqloader.base.file_stamps import digest_of
from seqloader.base.generators import GLOBAL_GENERATORS, random_state_kept, seed_generator, state_of
from seqloader.base.seeding import Seeds, SeedStream
from seqloader.caching.chunks import is_readable, read_chunk
from seqloader.caching.corpus import CorpusFile, Spots, Trial, spans_of
from seqloader.caching.directory import without_credentials
from seqloader.caching.fingerprint.digests import Fingerprint, Parts, changed_parts, fingerprint
from seqloader.caching.fingerprint.files import FileFinder
from seqloader.caching.storage.encoding import Encoder, Json, variants_in
from seqloader.compat.caches import upgraded_identity
from seqloader.reading.composites import sources_of, walk, with_sources
from seqloader.stages.base import Movement, Stage
from seqloader.stages.mapping import RandomMap

_MAX_NAMED = 3

Digests = dict[str, str]  # of one sample, by field

_SAMPLES = 6
_MAX_NESTING = 6
_REREADS = 8
_CHUNK_BYTES = 8_000_000
_CHUNK_SECONDS = 2.0
_MAX_CHUNK_SIZE = 4096


class Identity:
    """A dataset's length, its key or fingerprint, and the digests of a few samples.

    Reading a dataset may change it, as when a tokenizer keeps its last settings. So a cache has the
    fingerprint from before any read, and those from after the probe and after the build. Any of
    them is a match. Call `probe_with` before anything else.
    """

    def __init__(
        self,
        dataset: Any,
        key: str | int | None,
        length: int | None,
        settings: Json | None = None,
        files: Sequence[CorpusFile] = (),
    ) -> None:
        """Take the fingerprint. `settings` are the arguments that count even with a key."""
        self._files = files
        self._length = length
        self._key = key
        self._settings = settings or {}
        nothing = Fingerprint({}, {}, FileFinder(), [], {}, [], [], {})
        self._first = self._fingerprint(dataset) if key is None else nothing
        _refuse([*self._first.remote, *self._first.opaque])
        self._contents = {path: digest_of(path) for path in sorted(self._first.files.writable)}
        self.sources, self.generators = self._first.files.sources, self._first.generators
        self.head: int | None = None  # the checksum of a stream's first inputs

    def probe_with(
        self, dataset: Any, samples: Any = None, max_errors: int = 0, trial: Trial | None = None
    ) -> None:
        """Read a few samples of the dataset, or of a sequence that stands for it."""
        self._probed = dataset
        self._trial = trial or (lambda span, row: dataset[span[row]])
        self.probe = Probe(dataset if samples is None else samples, self.generators, max_errors)

    @property
    def maker(self) -> str:
        """The name of the function that builds such a cache."""
        return "map_to_cache" if self._settings else "cache"

    def as_json(self) -> Json:
        salt = secrets.token_hex(8)
        return {
            "length": self._length,
            "salt": salt,
            "key": _stored_key(self._key, salt),
            "fingerprint": _salted(self._first.parts, salt),
            "after_use": [_salted(each.parts, salt) for each in self._after_probe],
            "is_local": self._key is None,
            "contents": self._contents,
            "samples": self.probe.digests,
            "random": self.probe.is_random,
            **({"settings": self._settings, "head": self.head} if self._settings else {}),
            **({"corpus": self._corpus_as_json(salt)} if self._files else {}),
        }

    def add_after_use(self, recorded: Json) -> None:
        """Add the fingerprint from after a build to what `as_json` gave before it."""
        used, salt = self._after_use(), recorded.get("salt", "")
        recorded["after_use"] += [_salted(each.parts, salt) for each in used]
        if "corpus" in recorded:
            recorded["corpus"]["recipes"] += _recipes(used, salt)

    def unchanged_files(self, recorded: object, build: Path) -> set[str]:
        """The digests of the corpus's files whose samples in an earlier build are what they'd be.

        There are none unless all else is as it was, and a few of their rows give the same again.
        """
        if not (self._files and isinstance(recorded, dict) and "corpus" in recorded):
            return set()
        corpus, salt = recorded["corpus"], recorded["salt"]
        if (
            recorded["random"]
            or recorded["key"] != _stored_key(self._key, salt)
            or recorded.get("settings", {}) != self._settings
            or recorded["contents"]
            != {path: self._contents_of(path) for path in recorded["contents"]}
            or set(corpus["recipes"]).isdisjoint(_recipes([self._first, *self._after_probe], salt))
        ):
            return set()
        replaced = set(self.sources.replaced_since(build))
        if replaced - {file.path for file in self._files}:
            return set()
        self.sources.inherit_digests(build, replaced)
        kept = {file.digest for file in self._files if file.path not in replaced}
        kept &= {digest for digest, _ in corpus["files"]}
        spots = [spot for spot in corpus["spots"] if spot[0] in kept]
        before = {str(number): digests for number, (*_, digests) in enumerate(spots)}
        return kept if spots and not self._probe_at(spots).difference_from(before) else set()

    def _corpus_as_json(self, salt: str) -> Json:
        files = [file for file in self._files if file.length]
        spots: dict[tuple[str, int], None] = {}
        for n in range(_SAMPLES if files else 0):  # by file, so that some outlast the largest
            file = files[n * len(files) // _SAMPLES]
            spots[file.digest, n * (file.length - 1) // (_SAMPLES - 1)] = None
        found = self._probe_at(list(spots)).digests.values()
        return {
            "files": [[file.digest, file.length] for file in self._files],
            "recipes": _recipes([self._first, *self._after_probe], salt),
            "spots": [[*spot, digests] for spot, digests in zip(spots, found, strict=True)],
        }

    def _probe_at(self, spots: Sequence[Sequence[Any]]) -> "Probe":
        """A probe of some rows, each given as its file's digest and its number in that."""
        spans = spans_of(file.length for file in self._files)
        by_digest = {file.digest: span for file, span in zip(self._files, spans, strict=True)}
        rows = [(by_digest[digest], row) for digest, row, *_ in spots]
        return Probe(Spots(self._trial, rows), self.generators, 0)

    def _fingerprint(self, dataset: Any) -> Fingerprint:
        return fingerprint(dataset, list(walk(dataset))[-1] if self._files else None)

    def _contents_of(self, path: str) -> str:
        return self._contents.get(path) or digest_of(path)

    def _after_use(self, must_be_local: bool = False) -> list[Fingerprint]:
        """The fingerprint as it is now, if reading has changed it and it is still the dataset's."""
        now = first = self._first
        if self._key is None:
            with suppress(Exception):  # what it has opened may have no fingerprint
                now = self._fingerprint(self._probed)
        if must_be_local:
            _refuse(now.remote)
        # Otherwise a file was edited meanwhile, or the dataset has swapped a path for a handle.
        has_its_files = all(now.parts.get(name) == first.parts.get(name) for name in first.of_files)
        return [now] if has_its_files and now.parts != first.parts else []

    def mismatch_with(self, recorded: object, build: Path) -> str | None:
        """How the identity of a build differs from this one, in words, or None if they match."""
        if not isinstance(recorded, dict) or not {"length", "key"} < recorded.keys():
            return "it does not say what it was built from"
        old, new = (_stored_key(k, recorded.get("salt", "")) for k in (recorded["key"], self._key))
        if old != new:
            return f"the key has changed from {old!r} to {new!r}"
        settings = recorded.get("settings", {})
        if bool(settings) != bool(self._settings):
            return f"it was not built by {self.maker}()"
        if recorded["length"] != self._length:
            return f"the dataset's length has changed from {recorded['length']} to {self._length}"
        if changed := self._changed_parts(recorded, build):
            has_files = any(name in self._first.of_files for name in changed)
            files = self.sources.changes_since(build) if has_files else []
            which = f": {_some_of(files)}" if files else ""
            return (
                f"the fingerprint has changed in {_some_of(changed)}{which}. If that is no matter, "
                "pass key="
            )
        for path, digest in recorded.get("contents", {}).items():
            if digest != self._contents_of(path):
                return f"{path} has been edited through a memory map"
        if replaced := self.sources.replaced_since(build):
            return f"{_some_of(replaced)} may have been replaced, at the same size and time"
        if recorded.get("head") != self.head:
            # To rebuild from what is left of a used iterator would lose samples unnoticed.
            raise ValueError(
                f"These inputs do not begin as did those of the cache in {build.parent}. If they "
                "are an iterator that has been read from, make a new one. If they are shuffled or "
                "differ between ranks, do that after the cache. If the data has changed, pass "
                "another key= or delete the cache."
            )
        for name, value in self._settings.items():
            if settings.get(name) != value:
                return f"{name} has changed from {settings.get(name)!r} to {value!r}"
        if where := self.probe.difference_from(recorded.get("samples", {})):
            return f"{where} now comes out differently"
        return None

    @cached_property
    def _after_probe(self) -> list[Fingerprint]:
        return self._after_use(must_be_local=True)  # many datasets connect at their first read

    def _changed_parts(self, recorded: Json, build: Path) -> list[str]:
        """What differs between the closest two of its fingerprints and ours."""
        first = self._first
        recorded = upgraded_identity(recorded, first.parts, first.of_files, first.hidden, build)
        theirs, ours = [recorded.get("fingerprint", {}), *recorded["after_use"]], [first.parts]

        def closest() -> list[str]:
            salted = [_salted(parts, recorded.get("salt", "")) for parts in ours]
            return min((changed_parts(old, new) for old in theirs for new in salted), key=len)

        # Only then is it worth taking a second fingerprint.
        if closest() or not recorded.get("is_local"):
            ours += [each.parts for each in self._after_probe]
        return closest()


def check_key(key: object) -> None:
    if key is not None and not isinstance(key, str | int):
        raise TypeError(f"key must be a string or an integer, not {key!r}")


def _stored_key(key: str | int | None, salt: str) -> str | int | None:
    """A key as the manifest has it. A digest stands for the credentials of a URL in it."""
    if not isinstance(key, str) or (shown := without_credentials(key)) == key:
        return key
    return f"{shown} {_digest(salt + key)}"


def _salted(parts: Parts, salt: str) -> Parts:
    """A part may be a password, whose plain digest could be looked up in a table."""
    return {name: _digest(salt + digest) for name, digest in parts.items()} if salt else parts


def _recipes(fingerprints: list[Fingerprint], salt: str) -> list[str]:
    return [_digest(salt + repr(sorted(each.recipe.items()))) for each in fingerprints]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _refuse(uncovered: list[str]) -> None:
    if uncovered:
        raise TypeError(
            f"{uncovered[0]}, which has no fingerprint, so a later call could not tell whether the "
            'data has changed. Pass a key, such as key="v1", and change it whenever the data or '
            "the code does."
        )


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more


class Probe:
    """Reads a few samples, to record their digests and to measure their size and cost.

    It seeds the generators for each read, so that most random samples repeat too.
    """

    def __init__(self, dataset: Any, generators: list[Any], max_errors: int) -> None:
        self._max_errors = max_errors
        self._generators = generators  # the dataset's own
        self._dataset = dataset
        self.is_good: Callable[[int], bool] = partial(is_readable, dataset)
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
        if any(
            stage.movement is not Movement.NONE or isinstance(stage, RandomMap) for stage in stages
        ):
            return True
        # A draw may only seldom change the sample, or never if the dataset seeds each one itself.
        return any(
            self._read(int(index), attempt) != digests
            for attempt in range(1, 1 + (_REREADS if self._has_drawn else 1))
            for index, digests in self.digests.items()
        )

    def is_changed_by_reading(self) -> bool:
        """Whether samples fail to repeat, not by chance but as reads leave something behind.

        A memo also grows with first reads. So either further reads must go on changing the
        dataset, or it must be just the first read of a sample that comes out differently.
        """

        def reread() -> dict[str, Digests]:
            return {index: self._read(int(index)) for index in self.digests}

        if (second := reread()) == self.digests:
            return False
        with suppress(Exception):  # under a key, it need not have a fingerprint
            before = fingerprint(self._dataset)
            if len(before.generators) > len(self._generators):  # they have not been seeded
                return False
            if all(reread() == second for _ in range(_REREADS)):
                unread = (int(index) // 2 + len(self._dataset) // 4 for index in self.digests)
                if all(self._read(index) == self._read(index) for index in unread):
                    return False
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
            return next((n for n in bad[:_SAMPLES] if self.is_good(n)), None)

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
        hashes: dict[str, hashlib._Hash] = {}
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
