"""The course of an epoch under a sampler that has to be pulled."""

import copy
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, islice
from operator import length_hint
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import BatchSampler

from seqloader.reports import warn
from seqloader.resuming.courses import Course, Start, State
from seqloader.resuming.draws import ITER, Draws
from seqloader.resuming.samplers import layers_of
from seqloader.seeding import Seeds
from seqloader.stages.batches import Batches
from seqloader.stages.sampled import SampledBatches
from seqloader.stages.streamed import is_stateful
from seqloader.workers.jobs import snapshot


class PulledCourse(Course):
    """A sampler without state methods is replayed.

    One with them is pulled ahead of the deliveries. To spare copying its state at every pull,
    the position has its state as it is now, and the keys that are pulled but not yet delivered.
    """

    def __init__(self, start: Start, seeds: Seeds | None, sampler: Any) -> None:
        super().__init__(start, Draws.of_sampler(sampler, seeds, start.saved))
        self.requested_samples = self.pulled = 0
        self._sampler = sampler
        self._is_eager = bool(seeds or start.saved)
        self._stateful = stateful_layer(sampler)
        self._recent: deque[Any] = deque()  # the keys of the last delivery, and of those to come
        self._early: deque[Any] = deque()  # pulled, but not yet requested
        self._has_run_out = False
        self._keys: Iterator[Any] | None = None
        if self._stateful is not None and "sampler" in start.saved:
            self._stateful.load_state_dict(start.saved["sampler"])

    def open(self) -> None:
        if not self.start.saved.get("has_run_out"):
            self._keys = self.draws.run(ITER, lambda: iter(self._sampler))

    def reopen_later(self) -> None:
        if self.start.saved.keys().isdisjoint(("batches", "sampler")):  # or it might rewind
            self._keys = None

    def samples_in(self, batches: int) -> int:
        return round(batches * self.requested_samples / max(1, self.pulled))  # exact at the end

    def launch(self, recipe: Any, pipe_seed: int | None) -> tuple[Batches, Iterable[Any]]:
        batches = recipe((None, self.start.epoch), self._sampler)
        return batches, _Requests(self, batches)

    def begin_pulling(self, batches: SampledBatches, spares: deque[Any]) -> None:
        saved = self.start.saved
        if self._keys is None:  # never twice: a sampler may be its own iterator, and rewind
            self.open()
        if "pending" in saved:
            self._early += saved["pending"]
            self._has_run_out = saved["has_run_out"]
            keys = iter(()) if self._keys is None else self._keys
            self._keys = self.draws.watching(keys, self.first + len(self._early))
            return
        assert self._keys is not None
        self._keys = self.draws.watching(self._keys)
        if self.first:
            self._replay(batches, spares)
        elif self._stateful is not None and self.start.follows_resume and not self._peek():
            # Loaded with the state of a finished epoch, it has only now moved on from that.
            self.open()
            self._keys, self._has_run_out = self.draws.watching(self._keys), False
        if self._is_eager:
            self._peek()

    def next_keys(self) -> Any:
        keys = self._early.popleft() if self._early else self._pull()
        self.pulled += 1
        self._recent.append(keys)
        if len(self._recent) > self.pulled - self.taken + 1:
            self._recent.popleft()
        return keys

    def _pull(self) -> Any:
        assert self._keys is not None
        try:
            return snapshot(next(self._keys))
        except StopIteration:
            self._has_run_out = True
            raise

    def _peek(self) -> bool:
        if not self._early:
            try:
                self._early.append(self._pull())
            except StopIteration:
                self._keys = iter(())
        return bool(self._early)

    def _replay(self, batches: SampledBatches, spares: deque[Any]) -> None:
        assert self._keys is not None
        for keys in islice(self._keys, self.first):
            batches.request_with(keys, spares, 0)
            self._recent = deque([snapshot(keys)])
        expected = self.start.saved.get("last_keys")
        if expected not in (None, _digest(self._recent[0]) if self._recent else ""):
            warn(
                f"Replaying this {type(layers_of(self._sampler)[-1]).__name__} did not give "
                "the order that it had, so the rest of this epoch may repeat or miss samples. Give "
                "it state_dict() and load_state_dict(), or let it draw from the global generators "
                "and pass seed= to the loader."
            )

    def _details(self) -> State:
        if not self.pulled:
            self._peek()
        undelivered = self.pulled - self.taken
        if self._stateful is None:
            delivered = len(self._recent) - undelivered
            return {"last_keys": _digest(self._recent[delivered - 1]) if delivered > 0 else None}
        pending = [*islice(self._recent, len(self._recent) - undelivered, None), *self._early]
        # A BatchSampler gives its short batch only after its sampler has ended, and perhaps reset.
        is_cut_short = type(self._sampler) is BatchSampler and any(
            length_hint(keys) < self._sampler.batch_size
            for keys in chain(self._recent, self._early)
        )
        return {
            "sampler": copy.deepcopy(self._stateful.state_dict()),
            "pending": _plain(pending),
            "has_run_out": self._has_run_out or is_cut_short,
        }


class _Requests:
    def __init__(self, course: PulledCourse, batches: SampledBatches) -> None:
        self._course = course
        self._batches = batches
        self._spares = batches.keys_before(0)
        self._has_begun = False

    def __iter__(self) -> Self:
        if not self._has_begun:
            self._has_begun = True
            self._course.begin_pulling(self._batches, self._spares)
        return self

    def __next__(self) -> Any:
        course = self._course
        keys = course.next_keys()
        course.requested_samples += length_hint(keys, 1) if self._batches.fetcher.batched else 1
        return self._batches.request_with(keys, self._spares, course.first + course.pulled - 1)


def stateful_layer(sampler: Any) -> Any:
    return next(filter(is_stateful, layers_of(sampler)), None)


def _plain(keys: Any) -> Any:
    """Without numpy, which `torch.load(weights_only=True)` refuses."""
    if isinstance(keys, np.ndarray | np.generic):
        return keys.tolist()
    return type(keys)(map(_plain, keys)) if type(keys) in (list, tuple) else keys


def _digest(keys: Any) -> int | None:
    """None for keys whose text may be different in another process."""
    keys = _plain(keys.numpy(force=True) if isinstance(keys, torch.Tensor) else keys)
    text = repr(keys) if isinstance(keys, Sized | int) else " at 0x"
    return None if " at 0x" in text else zlib.crc32(text.encode())
