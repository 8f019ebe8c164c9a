"""Keys that are pulled: a sampler that we do not know gives them one batch at a time.

It may be endless, or adapt to the training, so it is pulled exactly when torch would pull it. Each
job carries its keys, which can be anything, and gather and batch are one stage.
"""

import copy
import pickle
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice, repeat
from numbers import Integral
from operator import call, length_hint
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.utils.data import BatchSampler

from seqloader.base.messages import type_name
from seqloader.base.seeding import Seeds
from seqloader.base.stored import derived, fields, stored_as
from seqloader.loader.chain import BatchesFactory
from seqloader.loader.draws import ITER, Draws
from seqloader.loader.keys import Keys, Start
from seqloader.loader.position import Position, State, make_position, refuse_inexact
from seqloader.loader.survey import Survey
from seqloader.orders.order import Integers
from seqloader.reading.take import Cursor, read_samples
from seqloader.samplers.elastic import may_be_pulled_early
from seqloader.stages.batching import BatchOptions, MapStyleBatch
from seqloader.stages.fetching import FetchAhead, Wanted, some_of
from seqloader.workers.jobs import WorkerContext, snapshot

_MAX_SPARES = 32
_MAX_KEYS_AHEAD = 1 << 15
_NO_KEYS: Any = object()

# Starts pulling an epoch's keys. It passes its argument those that it skips in order to resume.
Pulls = Callable[[Callable[[Any], object]], Iterator[Any]]


@dataclass(frozen=True)
class PulledStart:
    """Where an epoch's keys come from."""

    sampler: Any = None
    pulls: Pulls | None = None
    first: int = 0  # the number of the first batch
    is_fixed: bool = False  # whether pulling keys early changes nothing

    def stage(self, factory: BatchesFactory, epoch: int) -> "SampledBatch":
        dataset, options = factory.dataset_at(epoch), factory.options(epoch, self.first)
        stage = SampledBatch(dataset, factory.collate_fn, options, self.sampler, self.pulls)
        stage._may_look_ahead = self.is_fixed
        return stage

    def __getstate__(self) -> None:
        return None  # a worker gets the keys with each job, and never the sampler


@dataclass(slots=True)
class _Pull:
    """One batch's keys. Each links to the next, so a position keeps all that came after it."""

    keys: Any
    next: "_Pull | None" = None


class PulledKeys(Keys):
    """An epoch whose keys are pulled from the sampler as torch would pull them.

    A sampler without state methods resumes by being replayed. One with them runs ahead of the
    deliveries. To spare copying its state at every pull, a position takes that state as it is when
    asked for, together with the keys that have been pulled since the position. In the middle of a
    pull that state means nothing, so the position is then a replay from the epoch's start.
    """

    def __init__(self, survey: Survey, start: Start, seeds: Seeds | None) -> None:
        super().__init__(survey, start, Draws.of(survey.sampling, seeds, start.saved))
        self._sampler, self._is_batched = survey.sampling.outer, survey.sampling.is_batched
        self._is_eager = bool(seeds or start.saved)
        self._stateful = survey.sampling.stateful()
        self._keys: Iterator[Any] | None = None
        self._has_run_out = self._is_pulling = False
        self._pulled = self._requested = self._delivered = _Pull(_NO_KEYS)  # the last of each
        self._taken = self._requests = self._requested_samples = 0
        self._lock = threading.RLock()  # a wrapper may be pulling on a thread of its own
        if self._stateful is not None and "sampler" in start.saved:
            self._stateful.load_state_dict(copy.deepcopy(start.saved["sampler"]))

    def open(self) -> None:
        if not self.start.saved.get("has_run_out"):
            self._keys = self.draws.run(ITER, lambda: iter(self._sampler))

    def reopen_later(self) -> None:
        if self.start.saved.keys().isdisjoint(("batches", "sampler")):  # or it might rewind
            self._keys = None

    def stage_start(self, pipe_seed: int | None) -> PulledStart:
        is_fixed = may_be_pulled_early(self.survey.sampling)
        return PulledStart(self._sampler, self._pulls, self.first, is_fixed)

    def position(self, taken: int = 0) -> Position:
        while self._taken < taken and self._delivered.next is not None:
            self._taken, self._delivered = self._taken + 1, self._delivered.next
        return make_position((self.start.epoch, self.first + taken, (self, self._delivered)))

    def details(self, batches: int, checkpoint: _Pull) -> State:
        with self._lock:
            is_sampler_usable = not (self._is_pulling or self.is_superseded)
            if is_sampler_usable and not self._requests:
                self._peek()
            delivered = [] if checkpoint.keys is _NO_KEYS else [checkpoint.keys]
            if self._stateful is None or not is_sampler_usable:
                last = _digest(delivered[0]) if delivered else None
                return {"last_keys": last, **self._replay_from_start(batches)}
            pending = list(_keys_after(checkpoint))
            # A BatchSampler gives its short batch only after its sampler has ended, and may reset.
            is_cut_short = type(self._sampler) is BatchSampler and any(
                length_hint(keys) < self._sampler.batch_size for keys in delivered + pending
            )
            return {
                "sampler": copy.deepcopy(self._stateful.state_dict()),
                "pending": _plain(pending),
                "has_run_out": self._has_run_out or is_cut_short,
            }

    def samples(self) -> int:
        # Exact once the epoch has ended.
        return round(self.stats.batches * self._requested_samples / max(1, self._requests))

    def _replay_from_start(self, batches: int) -> State:
        """The sampler's state as this process began the epoch, if it has one."""
        saved = self.start.saved
        if self.start.sampler_state is not None:
            return {"sampler": pickle.loads(self.start.sampler_state)}
        details = {key: saved[key] for key in saved.keys() & {"sampler", "pending", "has_run_out"}}
        if "pending" in saved:
            details["replayed"] = saved.get("replayed", 0) + batches - self.first
        return copy.deepcopy(details)

    def _pulls(self, on_skipped: Callable[[Any], object]) -> Iterator[Any]:
        saved = self.start.saved
        if self._keys is None:  # never twice: a sampler may be its own iterator, and rewind
            self.open()
        keys = iter(()) if self._keys is None else self._keys
        replayed = saved.get("replayed", 0) if "pending" in saved else self.first
        for pending in saved.get("pending", ()):
            self._append(pending)
        self._has_run_out = saved.get("has_run_out", False)
        self._keys = self.draws.watching(
            keys, self.first - replayed + len(saved.get("pending", ()))
        )
        may_be_finished = self._stateful is not None and self.start.follows_resume
        if may_be_finished and "pending" not in saved and not self._peek():
            # Loaded with the state of a finished epoch, it has only now moved on from that.
            self.open()
            self._keys, self._has_run_out = self.draws.watching(self._keys), False
        self._replay(replayed, on_skipped)
        if self._is_eager and "pending" not in saved:
            self._peek()
        return map(call, repeat(self._next_keys))

    def _next_keys(self) -> Any:
        with self._lock:
            self._requested = pull = self._requested.next or self._pull()
        self._requests += 1
        self._requested_samples += length_hint(pull.keys, 1) if self._is_batched else 1
        return pull.keys

    def _pull(self) -> _Pull:
        assert self._keys is not None
        self._is_pulling = True  # and it stays so after an interrupt, which loses part of a batch
        try:
            pull = self._append(snapshot(next(self._keys)))
        except StopIteration:
            self._has_run_out, self._is_pulling = True, False
            raise
        self._is_pulling = False
        return pull

    def _append(self, keys: Any) -> _Pull:
        self._pulled.next = self._pulled = _Pull(keys)
        return self._pulled

    def _peek(self) -> bool:
        """Pull the next keys early, and return whether there are any."""
        try:
            return bool(self._requested.next or self._pull())
        except StopIteration:
            self._keys = iter(())
            return False

    def _replay(self, count: int, on_skipped: Callable[[Any], object]) -> None:
        for _ in range(count):
            if not self._peek() or self._requested.next is None:
                break
            self._requested = self._delivered = self._requested.next
            on_skipped(self._delivered.keys)
        last = self._delivered.keys
        saved_digest = self.start.saved.get("last_keys")
        if saved_digest is not None and (last is _NO_KEYS or _digest(last) != saved_digest):
            refuse_inexact(
                self.start.saved,
                f"Replaying this {type_name(self.survey.sampling.source)} did not give the order "
                "that it had. Give it state_dict() and load_state_dict(), or let it draw from the "
                "global generators and pass seed= to the loader.",
            )


class _NumberedRequest(NamedTuple):
    """A request for a loader with a seed, `max_errors` or shards. Any other's is just the keys."""

    keys: Any
    spares: list[Any]
    number: int
    wanted: Wanted | None = None


@stored_as("SampledBatch")
class SampledBatch(MapStyleBatch):
    """Gather and batch in one. Each request carries a sampler's keys, which can be anything."""

    _pulls: Pulls | None = None
    _may_look_ahead = False
    _stored = fields("sampler")
    _derived = derived("_pulls", "_may_look_ahead")

    def __init__(
        self, data: Any, collate_fn: Any, options: BatchOptions, sampler: Any, pulls: Pulls | None
    ) -> None:
        self.sequence = data
        self.collate_fn = collate_fn
        self.options = options
        self.sampler = sampler
        self._pulls = pulls

    def __len__(self) -> int:
        if not isinstance(self._key_source, Sized):
            self._refuse_indexing()
        return len(self.sampler)

    @property
    def label(self) -> str:  # type: ignore[override]
        return self._label("by sampler")

    def compute(self, request: Any, context: WorkerContext) -> Any:
        is_numbered = type(request) is _NumberedRequest
        keys, spares, number, wanted = request if is_numbered else (request, (), 0, None)
        if wanted is not None and self._fetch_ahead is not None:
            self._fetch_ahead.fetch(wanted)
        if not self.options.batched:
            keys = [keys]
        elif type(keys) is not list and not isinstance(keys, Sized):
            keys = list(keys)
        return self.make_batch(keys, number, context, spares)

    def locate(self, request: Any, position: int) -> str:
        keys = request.keys if type(request) is _NumberedRequest else request
        return self._name(self._listed(keys), position)

    def requests(self) -> Iterable[Any]:
        return super().requests() if self._pulls is None else _Deferred(self._pulled_requests)

    def request_for(self, number: int) -> Any:
        if not self._is_indexable:
            self._refuse_indexing()
        return self._request(self._keys_before(number), self._keys_of(number), number)

    def _pulled_requests(self) -> Iterator[Any]:
        assert self._pulls is not None
        recent = self._keys_before(0)
        pulled = self._pulls(lambda skipped: self._request(recent, skipped, 0))
        numbers = count(self.options.first)
        if self._may_look_ahead and (ahead := FetchAhead.of(self.sequence)):
            upcoming = _Upcoming(pulled, ahead)
            return map(partial(self._request_with_blocks, recent), upcoming, numbers)
        if not self.options.max_errors and self.options.seeds is None:
            return pulled
        return map(partial(self._request, recent), pulled, numbers)

    def _request_with_blocks(
        self, recent: deque[Any], upcoming: tuple[Any, Wanted], number: int
    ) -> _NumberedRequest:
        keys, wanted = upcoming
        if type(request := self._request(recent, keys, number)) is not _NumberedRequest:
            return _NumberedRequest(keys, [], number, wanted)
        return _NumberedRequest(*request[:3], wanted)

    def _request(self, recent: deque[Any], keys: Any, number: int) -> Any:
        """With `max_errors`, it carries the sampler's latest keys, in case all of these are bad."""
        if not self.options.max_errors:
            return keys if self.options.seeds is None else _NumberedRequest(keys, [], number)
        keys = snapshot(keys) if isinstance(keys, Sized) or not self.options.batched else list(keys)
        request = _NumberedRequest(keys, list(reversed(recent)), number)
        recent.extend(self._listed(keys))
        return request

    def _keys_before(self, number: int) -> deque[Any]:
        """The keys that lead up to a batch, counting round from the end, as far as is known."""
        limit = min(self.options.max_errors + 1, _MAX_SPARES)
        recent: deque[Any] = deque(maxlen=limit)
        if self.options.max_errors and self._is_indexable and (length := len(self)):
            for earlier in range(number - limit, number):
                recent.extend(self._listed(self._keys_of(earlier % length)))
        return recent

    def _spares_for(self, keys: Any) -> Iterator[int]:
        """The indices after the first key, for a sampler that cannot be asked for more."""
        first, dataset = next(iter(keys)), self.sequence
        if isinstance(first, Integral) and isinstance(dataset, Sized):
            length = self.options.population or len(dataset)
            for step in range(1, length):
                if (index := (int(first) + step) % length) not in keys:
                    yield index

    def _take(self, sequence: Any, keys: Any, cursor: Cursor) -> Any:
        if self.options.batched:
            return read_samples(sequence, keys, cursor)
        return [sequence[keys[0]]]

    def _listed(self, keys: Any) -> Any:
        return keys if self.options.batched else [keys]

    def _keys_of(self, number: int) -> Any:
        keys = self._key_source
        if keys is self.sampler:
            return keys[number]
        size = self.sampler.batch_size
        return [keys[i] for i in range(len(keys))[number * size : (number + 1) * size]]

    @property
    def _is_indexable(self) -> bool:
        return isinstance(self._key_source, Sequence | np.ndarray | torch.Tensor)

    @property
    def _key_source(self) -> Any:
        return self.sampler.sampler if type(self.sampler) is BatchSampler else self.sampler

    def _refuse_indexing(self) -> NoReturn:
        raise TypeError(
            f"This pipeline cannot be indexed, because its {type_name(self._key_source)} gives "
            "indices only by being iterated. Iterate the loader instead, or use shuffle= or a list "
            "as the sampler."
        )


class _Upcoming(Iterator[Any]):
    """Gives each batch of indices with the blocks to fetch by then, by pulling later ones early."""

    def __init__(self, batches: Iterator[list[int]], ahead: FetchAhead) -> None:
        self._batches, self._ahead = batches, ahead
        self._held: deque[list[int]] = deque()
        self._start = self._stop = 0  # the positions in the pass of those that are held

    def __next__(self) -> tuple[list[int], Wanted]:
        self._pull_to(self._start + 1)
        if not self._held:
            raise StopIteration
        size = len(self._held[0])
        wanted = self._ahead.wanted(self._start, size, self._indices, _MAX_KEYS_AHEAD)
        self._start += size
        return self._held.popleft(), wanted

    def _indices(self, ahead: range) -> Integers:
        self._pull_to(ahead.stop)
        indices = np.fromiter(islice(chain.from_iterable(self._held), len(ahead)), np.int64)
        return indices[some_of(range(len(indices)))]

    def _pull_to(self, stop: int) -> None:
        while self._stop < stop and (batch := next(self._batches, None)) is not None:
            self._held.append(batch)
            self._stop += len(batch)


class _Deferred:
    """An iterable that starts only when iterated, which is after the workers have, as in torch."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return self._start()


def _keys_after(pull: _Pull) -> Iterator[Any]:
    while pull.next is not None:
        pull = pull.next
        yield pull.keys


def _plain(keys: Any) -> Any:
    """The keys without numpy, which `torch.load(weights_only=True)` refuses."""
    if isinstance(keys, np.ndarray | np.generic):
        return keys.tolist()
    return type(keys)(map(_plain, keys)) if type(keys) in (list, tuple) else keys


def _digest(keys: Any) -> int | None:
    """A checksum of some keys, or None if their text may be different in another process."""
    keys = _plain(keys.numpy(force=True) if isinstance(keys, torch.Tensor) else keys)
    text = repr(keys) if isinstance(keys, Sized | int) else " at 0x"
    return None if " at 0x" in text else zlib.crc32(text.encode())
