"""The progress of an epoch over an iterable dataset."""

import pickle
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
import torch

from seqloader.base.messages import warn
from seqloader.base.seeding import ALL_GLOBALS, ITER, RngSnapshot
from seqloader.batches.collate import is_default_collate
from seqloader.batches.containers import children
from seqloader.loader.chain import EpochPlan
from seqloader.loader.config import LoaderConfig
from seqloader.loader.position import Position, State, check_fields, make_position, refuse_inexact
from seqloader.loader.progress import Progress, Start
from seqloader.stages.base import Stage
from seqloader.stages.streamed import StreamCheckpoint, StreamStart, WithCheckpoint, has_whole_state
from seqloader.workers.executor import Run

# What version 1 of a state calls the checkpoints, and the fields of each.
CHECKPOINTS_KEY = "bookmarks"
EARLIER_KEY = "earlier_bookmarks"
_CHECKPOINT_KEYS = ("batches", "samples", "has_ended", "state", "behind", "is_spent")
_DIGESTED = 1024  # about how many items of an array or a container go into a digest


class _Checkpoints(NamedTuple):
    """Where each worker's copy of the dataset stood at a position."""

    by_worker: tuple[StreamCheckpoint | None, ...]
    next_worker: int
    # The same places, each as the checkpoint before and a count of the batches since.
    earlier: tuple[StreamCheckpoint | None, ...]


class StreamProgress(Progress):
    """The progress of a stream's epoch, which resumes by state methods or by being read again."""

    def __init__(self, config: LoaderConfig, start: Start, previous: Progress | None) -> None:
        watched = ALL_GLOBALS if config.seed is None and not config.num_workers else ()
        super().__init__(config, start, RngSnapshot([], watched, None, start.saved))
        self._is_stateful = has_whole_state(config.dataset)
        saved = start.saved.get(CHECKPOINTS_KEY, []) if self._is_stateful else []
        workers = max(1, config.num_workers)  # between epochs, their number may change
        self._to_load = tuple(
            map(_from_state, saved if len(saved) == workers else [None] * workers)
        )
        self._digests: dict[int, int] = {}  # of a few batches, to tell whether a replay is the same
        self._workers = workers
        # These copies of the dataset live on. Until one delivers, its last checkpoint still holds.
        known = self._to_load
        if isinstance(previous, StreamProgress) and config.keeps_its_datasets and not start.saved:
            known = previous._finished()
            if previous._may_hold_loaded_state():
                self._to_load = known
        earlier = tuple(
            map(_from_state, (saved and start.saved.get(EARLIER_KEY)) or [None] * workers)
        )
        next_worker = start.saved.get("next_worker", 0) if saved else 0
        self._checkpoints = _Checkpoints(known, next_worker, earlier)
        self._to_replay = 0 if saved else self.first
        self.first -= self._to_replay  # they are counted again as they go by
        self._is_stacked = config.batch_size is not None and is_default_collate(config.collate_fn)
        self._stacked_samples = 0

    def plan(self, pipe_seed: int | None) -> EpochPlan:
        start, first_worker = self.start, self._checkpoints.next_worker
        may_be_finished = (
            "batches" not in start.saved and start.follows_resume and self._is_stateful
        )
        to_load = self._to_load if self._is_stateful else ()
        return self._plan_from(StreamStart(pipe_seed, to_load, first_worker, may_be_finished))

    def recorder(self) -> Callable[[Any], Any] | None:
        return self._record if self._is_stateful else None

    def iterate(self, chain: Stage) -> tuple[Run, Iterator[Any]]:
        run: Any = self.rng.run(ITER, partial(iter, chain))  # which opens the stream
        batches = self.rng.watching(run)
        self._run = weakref.proxy(run)
        while (taken := run.taken) < self._to_replay:
            try:
                self._note(next(batches))
            except StopIteration:
                raise ValueError(
                    f"The state was saved after {self._to_replay} batches, but the dataset now "
                    f"ends after {taken}. Use loader.set_epoch(n) instead of loading it."
                ) from None
            except Exception:
                if run.taken == taken:  # otherwise the batch itself failed, and the loop went on
                    raise
        self._check_replay()
        return run, map(self._count, batches)

    def position(self, taken: int = 0) -> Position:
        batches = self.first + max(taken, self._to_replay)
        return make_position((self.start.epoch, batches, (self, self._checkpoints)))

    def details(self, batches: int, checkpoint: _Checkpoints) -> State:
        details: State = {"seeds": list(self.worker_seeds)}
        if self._is_stateful and not any(c and c.state is None for c in checkpoint.by_worker):
            details[CHECKPOINTS_KEY] = _as_state(checkpoint.by_worker)
            details["next_worker"] = checkpoint.next_worker
            if self.config.keeps_its_datasets:
                details[EARLIER_KEY] = _as_state(checkpoint.earlier)
        elif self._is_stateful:
            warn(
                "Could not take the dataset's state_dict(), or pickle it, so resuming from this "
                "state will read the epoch again from its start."
            )
        else:
            details["digests"] = [
                [n, digest] for n, digest in list(self._digests.items()) if n <= batches
            ]
        return details

    def final_checkpoints(self) -> list[State | None]:
        """Where each copy of the dataset stood when the epoch ended, as part of a state."""
        return _as_state(self._finished())

    def samples(self) -> int:
        return self._stacked_samples or super().samples()

    def _finished(self) -> tuple[StreamCheckpoint | None, ...]:
        """The checkpoints from which to begin the next epoch.

        A stream that was cut off may start over when it is next opened, unless it has just been
        loaded. So it is loaded a little earlier, and read up to where it was.
        """
        last, _, earlier = self._checkpoints
        if not self.has_ended:
            pairs = zip(last, earlier, strict=False)
            last = tuple(one if not one or one.behind else before or one for one, before in pairs)
        return tuple(each and each._replace(is_finished=True) for each in last)

    def _may_hold_loaded_state(self) -> bool:
        """Whether the caller's copy of the dataset was loaded, and then never read."""
        is_unread = not (self.stats.batches or self.has_ended or self.config.num_workers)
        return is_unread and any(self._to_load)

    def _record(self, item: WithCheckpoint) -> Any:
        by_worker, earlier = list(self._checkpoints.by_worker), list(self._checkpoints.earlier)
        last, new = by_worker[item.worker], item.checkpoint
        if isinstance(new, StreamCheckpoint):
            by_worker[item.worker] = new
            if last is not None and not last.is_finished:
                earlier[item.worker] = last._replace(behind=new.batches - last.batches)
        elif last is not None:
            by_worker[item.worker] = last._replace(behind=new)
        next_worker = (item.worker + 1) % len(by_worker)
        self._checkpoints = _Checkpoints(tuple(by_worker), next_worker, tuple(earlier))
        return item.batch

    def _note(self, batch: Any) -> None:
        """Keep a digest of each worker's first batch, and of ever fewer of the later ones."""
        number = self.first + self._run.taken
        if number <= self._workers or not number & (number - 1):
            with suppress(Exception):  # it is some kind of tensor that has no plain values
                self._digests[number] = _digest(batch)

    def _check_replay(self) -> None:
        saved = self.start.saved
        is_same = all(
            self._digests.get(n, digest) == digest for n, digest in saved.get("digests", ())
        )
        if not is_same and not saved.get("is_approximate"):
            refuse_inexact(
                saved,
                "Reading this stream again did not give the batches that it gave before. Give it "
                "state_dict() and load_state_dict(), or make its order depend only on set_epoch(), "
                "and pass seed=.",
            )

    def _count(self, batch: Any) -> Any:
        """Count a batch's samples, and warn as torch does if there are more than were claimed."""
        if not self._is_stateful:
            self._note(batch)
        if self._is_stacked:
            self._stacked_samples += length_hint(_first_leaf(batch), self.config.batch_size or 1)
        claimed, fetched = self.config.reported_length, self.stats.batches + 1
        if claimed is not None and fetched > claimed:
            warn(
                f"Length of IterableDataset {self.config.dataset} was reported to be {claimed}, "
                f"but {fetched} batches have been fetched. With workers, check that the dataset "
                "uses get_worker_info() to split its samples."
            )
        return batch


def check_checkpoints(details: State) -> None:
    """Refuse a position whose checkpoints lack a field."""
    for each in filter(None, details.get(CHECKPOINTS_KEY, ())):
        check_fields(each, "DataLoader", _CHECKPOINT_KEYS)


def _digest(value: Any, digest: int = 0) -> int:
    """A checksum of a batch's numbers and text, or of a sample of them if there are many."""
    if isinstance(value, torch.Tensor | np.ndarray) and value.dtype != object:
        flat = value.reshape(-1)
        value = str(flat[:: len(flat) // _DIGESTED | 1].tolist())
    if isinstance(value, str | bytes | int | float | np.generic):
        return zlib.crc32(repr(value).encode(), digest)
    for part in islice((children(value) or {}).values(), _DIGESTED):
        digest = _digest(part, digest)
    return digest


def _first_leaf(batch: Any) -> Any:
    while type(batch) is not torch.Tensor and (parts := children(batch)):
        if isinstance(first := next(iter(parts.values())), str | bytes):
            break  # a column of strings
        batch = first
    return batch


def _from_state(saved: State | None) -> StreamCheckpoint | None:
    if not saved:
        return None
    fields = {**saved, "state": pickle.dumps(saved["state"])}
    return StreamCheckpoint(*(fields[key] for key in _CHECKPOINT_KEYS))


def _as_state(checkpoints: Sequence[StreamCheckpoint | None]) -> list[State | None]:
    return [
        {**dict(zip(_CHECKPOINT_KEYS, each, strict=True)), "state": pickle.loads(each.state)}
        if each and each.state
        else None
        for each in checkpoints
    ]
