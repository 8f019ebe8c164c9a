"""The progress of an epoch under a sampler that has to be pulled."""

import copy
import pickle
import threading
import zlib
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from itertools import repeat
from operator import call, length_hint
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler

from seqloader.base.messages import type_name
from seqloader.base.seeding import ITER, Seeds
from seqloader.loader.chain import EpochPlan, SamplerStart
from seqloader.loader.config import LoaderConfig
from seqloader.loader.position import Position, State, make_position, refuse_inexact
from seqloader.loader.progress import Progress, Start
from seqloader.samplers.inspection import layers_of, rng_snapshot_for, stateful_layer
from seqloader.workers.jobs import snapshot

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
    asked for, together with the keys that have been pulled since the position. In the middle of a
    pull that state means nothing, so the position is then a replay from the epoch's start.
    """

    def __init__(self, config: LoaderConfig, start: Start, seeds: Seeds | None) -> None:
        self._sampler = config.index_sampler
        super().__init__(config, start, rng_snapshot_for(self._sampler, seeds, start.saved))
        self._is_batched = config.batched
        self._is_eager = bool(seeds or start.saved)
        self._stateful = stateful_layer(self._sampler)
        self._keys: Iterator[Any] | None = None
        self._has_run_out = self._is_pulling = False
        self._pulled = self._requested = self._delivered = _Pull(_NO_KEYS)  # the last of each
        self._taken = self._requests = self._requested_samples = 0
        self._lock = threading.RLock()  # a wrapper may be pulling on a thread of its own
        if self._stateful is not None and "sampler" in start.saved:
            self._stateful.load_state_dict(copy.deepcopy(start.saved["sampler"]))

    def open(self) -> None:
        if not self.start.saved.get("has_run_out"):
            self._keys = self.rng.run(ITER, lambda: iter(self._sampler))

    def reopen_later(self) -> None:
        if self.start.saved.keys().isdisjoint(("batches", "sampler")):  # or it might rewind
            self._keys = None

    def plan(self, pipe_seed: int | None) -> EpochPlan:
        return self._plan_from(SamplerStart(self._sampler, self._pulls, self.first))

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
        self._keys = self.rng.watching(keys, self.first - replayed + len(saved.get("pending", ())))
        may_be_finished = self._stateful is not None and self.start.follows_resume
        if may_be_finished and "pending" not in saved and not self._peek():
            # Loaded with the state of a finished epoch, it has only now moved on from that.
            self.open()
            self._keys, self._has_run_out = self.rng.watching(self._keys), False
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
                f"Replaying this {type_name(layers_of(self._sampler)[-1])} did not give the order "
                "that it had. Give it state_dict() and load_state_dict(), or let it draw from the "
                "global generators and pass seed= to the loader.",
            )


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
