"""The progress of an epoch under a sampler that has to be pulled."""

import copy
import threading
import zlib
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from itertools import islice, repeat
from operator import call, length_hint
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler

from seqloader.loader.chain import EpochPlan, SamplerStart
from seqloader.loader.config import LoaderConfig
from seqloader.loader.position import Position, State, make_position
from seqloader.loader.progress import Progress, Start
from seqloader.reports import type_name, warn
from seqloader.samplers.inspection import layers_of, rng_snapshot_for
from seqloader.seeding import ITER, Seeds
from seqloader.stages.streamed import is_stateful
from seqloader.workers.scheduler import snapshot

_NO_KEYS: Any = object()


@dataclass(slots=True)
class _Pull:
    """One batch's keys. Each links to the next, so a position keeps all that came after it."""

    keys: Any
    next: "_Pull | None" = None


class SampledProgress(Progress):
    """An epoch whose keys are pulled from the sampler as torch would pull them.

    A sampler without state methods resumes by being replayed. One with them runs ahead of the
    deliveries. To spare copying its state at every pull, a position takes that state as it is when
    asked for, together with the keys that have been pulled since the position.
    """

    def __init__(self, config: LoaderConfig, start: Start, seeds: Seeds | None) -> None:
        self._sampler = config.index_sampler
        super().__init__(config, start, rng_snapshot_for(self._sampler, seeds, start.saved))
        self._is_batched = config.batched
        self._is_eager = bool(seeds or start.saved)
        self._stateful = stateful_layer(self._sampler)
        self._keys: Iterator[Any] | None = None
        self._has_run_out = False
        self._pulled = self._requested = self._delivered = _Pull(_NO_KEYS)  # the last of each
        self._taken = self._requests = self._requested_samples = 0
        self._lock = threading.RLock()  # a wrapper may be pulling on a thread of its own
        if self._stateful is not None and "sampler" in start.saved:
            self._stateful.load_state_dict(start.saved["sampler"])

    def open(self) -> None:
        if not self.start.saved.get("has_run_out"):
            self._keys = self.rng.run(ITER, lambda: iter(self._sampler))

    def reopen_later(self) -> None:
        if self.start.saved.keys().isdisjoint(("batches", "sampler")):  # or it might rewind
            self._keys = None

    def plan(self, pipe_seed: int | None) -> EpochPlan:
        return EpochPlan(self.start.epoch, SamplerStart(self._sampler, self._pulls, self.first))

    def position(self, taken: int = 0) -> Position:
        while self._taken < taken and self._delivered.next is not None:
            self._taken, self._delivered = self._taken + 1, self._delivered.next
        return make_position((self.start.epoch, self.first + taken, (self, self._delivered)))

    def details(self, batches: int, checkpoint: _Pull) -> State:
        with self._lock:
            if not self._requests:
                self._peek()
            delivered = [] if checkpoint.keys is _NO_KEYS else [checkpoint.keys]
            if self._stateful is None:
                return {"last_keys": _digest(delivered[0]) if delivered else None}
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

    def _pulls(self, on_skipped: Callable[[Any], object]) -> Iterator[Any]:
        saved = self.start.saved
        if self._keys is None:  # never twice: a sampler may be its own iterator, and rewind
            self.open()
        keys = iter(()) if self._keys is None else self._keys
        if "pending" in saved:
            for pending in saved["pending"]:
                self._append(pending)
            self._has_run_out = saved["has_run_out"]
            self._keys = self.rng.watching(keys, self.first + len(saved["pending"]))
            return map(call, repeat(self._next_keys))
        self._keys = self.rng.watching(keys)
        if self.first:
            self._replay(self._keys, on_skipped)
        elif self._stateful is not None and self.start.follows_resume and not self._peek():
            # Loaded with the state of a finished epoch, it has only now moved on from that.
            self.open()
            self._keys, self._has_run_out = self.rng.watching(self._keys), False
        if self._is_eager:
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
        try:
            return self._append(snapshot(next(self._keys)))
        except StopIteration:
            self._has_run_out = True
            raise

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

    def _replay(self, keys: Iterator[Any], on_skipped: Callable[[Any], object]) -> None:
        for skipped in islice(keys, self.first):
            on_skipped(skipped)
            self._delivered.keys = snapshot(skipped)
        last = self._delivered.keys
        saved_digest = self.start.saved.get("last_keys")
        if saved_digest is not None and (last is _NO_KEYS or _digest(last) != saved_digest):
            warn(
                f"Replaying this {type_name(layers_of(self._sampler)[-1])} did not give "
                "the order that it had, so the rest of this epoch may repeat or miss samples. Give "
                "it state_dict() and load_state_dict(), or let it draw from the global generators "
                "and pass seed= to the loader."
            )


def stateful_layer(sampler: Any) -> Any:
    """The outermost layer of a sampler that has state methods, or None."""
    return next(filter(is_stateful, layers_of(sampler)), None)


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
