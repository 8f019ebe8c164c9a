"""Which epoch a loader is at, and who has been told so."""

from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from torch.utils.data import DistributedSampler

from seqloader.compat import torch_internals
from seqloader.loader.recipes import innermost_sampler, set_datasets_epoch
from seqloader.reports import warn
from seqloader.resuming import draws
from seqloader.resuming.courses import Course, Start, State
from seqloader.resuming.samplers import epochs_of, generators_of, layers_of
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.stock import goes_by_index
from seqloader.stages.reshuffling import moves_with_the_epoch

if TYPE_CHECKING:
    from seqloader.loader.dataloader import DataLoader


class Timeline:
    """What a loader knows of its epochs. A copy of the loader keeps it."""

    def __init__(self, seed: int | None) -> None:
        self.seed = seed
        self.next_epoch = 0
        self.loaded: State | None = None  # until the next `iter()`
        self.was_resumed = False
        self.datasets_epoch: int | None = None  # the last that was passed on without a seed
        self._last_seen: list[tuple[int | None, int]] = []  # so that we notice a change
        self._has_warned = False
        self.epochs_at_start: list[int | None] = []  # theirs, as the latest epoch began

    def set_epoch(self, loader: "DataLoader[Any]", epoch: int) -> None:
        if self.loaded is not None and self.loaded["epoch"] != epoch:
            self.loaded = None
        self.next_epoch = epoch
        self.tell_samplers(loader, [epoch] * len(_epochs(loader)))

    def tell_datasets(self, loader: "DataLoader[Any]", epoch: int | None) -> None:
        """With a seed, they are told as each epoch begins instead."""
        if self.seed is None and epoch is not None:
            self.datasets_epoch = epoch
            set_datasets_epoch(loader.dataset, epoch)

    def tell_samplers(self, loader: "DataLoader[Any]", epochs: list[int | None]) -> None:
        for layer, epoch in zip(layers_of(_sampler(loader)), epochs, strict=False):
            if epoch is not None and hasattr(layer, "set_epoch"):
                layer.set_epoch(epoch)
        self.note_samplers(loader)

    def note_samplers(self, loader: "DataLoader[Any]") -> None:
        if self.seed is not None:
            self._last_seen = _epoch_marks(loader)

    def told_epoch(self, loader: "DataLoader[Any]") -> int | None:
        """With a seed, whoever sets the sampler's epoch, as frameworks do, sets the loader's."""
        marks = _epoch_marks(loader) if self.seed is not None else []
        pairs = zip_longest(marks, self._last_seen[: len(marks)], fillvalue=(0, 0))
        return next((now[0] for now, then in pairs if now != then and now[0] is not None), None)

    def upcoming_epoch(self, loader: "DataLoader[Any]") -> int:
        if (told := self.told_epoch(loader)) is None:
            return self.next_epoch
        return told if self.loaded is None else max(told, self.next_epoch)

    def begin(self, loader: "DataLoader[Any]", previous: Course | None) -> Start:
        if self.seed is not None:
            self.set_epoch(loader, self.upcoming_epoch(loader))
        elif (
            self.loaded is None
            and previous is not None
            and any(e is not None for e in self.epochs_at_start)
        ):
            self._warn_if_unchanged(loader, previous)
        if previous is None:
            _warn_of_moving_samples(loader)
        loaded, self.loaded = self.loaded, None
        start = Start(self.next_epoch, {}, loaded is not None or self.was_resumed)
        if loaded is not None:
            start = start._replace(saved=loaded["position"])
            draws.restore(start.saved.get("generators", {}), generators_of(_sampler(loader)))
            if self.seed is None and "batches" in start.saved:
                self.tell_samplers(loader, start.saved["sampler_epochs"])
        self.next_epoch, self.was_resumed = self.next_epoch + 1, "batches" in start.saved
        self.epochs_at_start = _epochs(loader)
        return start

    def _warn_if_unchanged(self, loader: "DataLoader[Any]", previous: Course) -> None:
        was_a_peek = previous.taken < 2 and not previous.has_ended
        if self._has_warned or was_a_peek or _epochs(loader) != self.epochs_at_start:
            return
        for layer in layers_of(_sampler(loader)):
            is_stuck = isinstance(layer, DistributedSampler) and not isinstance(layer, EpochSampler)
            if is_stuck and getattr(layer, "shuffle", False):
                self._has_warned = True
                warn(
                    "This DistributedSampler is starting another epoch in the same order as the "
                    "last. Call loader.set_epoch(n) before each epoch, or give the loader a seed."
                )
                return


def _warn_of_moving_samples(loader: "DataLoader[Any]") -> None:
    sampler = innermost_sampler(loader)
    if goes_by_index(sampler) is None and moves_with_the_epoch(loader.dataset):
        warn(
            "This pipeline's shuffle or mix puts other samples at its indices in each epoch. If "
            f"the {type(sampler).__name__} that picks them goes by their weights, lengths or "
            "classes, take the shuffle out, or hold the order still with "
            "torch.utils.data.Subset(pipeline, range(len(pipeline)))."
        )


def _sampler(loader: "DataLoader[Any]") -> Any:
    return torch_internals.index_sampler(loader)


def _epochs(loader: "DataLoader[Any]") -> list[int | None]:
    return epochs_of(_sampler(loader))


def _epoch_marks(loader: "DataLoader[Any]") -> list[tuple[int | None, int]]:
    times_set = (getattr(layer, "_times_set", 0) for layer in layers_of(_sampler(loader)))
    return list(zip(_epochs(loader), times_set, strict=True))
