"""A loader's arguments, frozen as they are when an epoch starts."""

from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from operator import attrgetter
from typing import Any, NamedTuple, Self

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from seqloader.base import accelerators, resources, torch_internals
from seqloader.base.arguments import non_negative
from seqloader.base.messages import type_name, warn
from seqloader.samplers.by_length import TokenBatchSampler
from seqloader.samplers.layers import is_ordinary
from seqloader.workers.cluster import Cluster

AUTO = "auto"


class LoaderConfig(NamedTuple):
    """The arguments of `DataLoader`.

    Frameworks and users assign to a loader's attributes, so this is made anew at each `iter()`.
    An epoch holds it in place of the loader, which can therefore be dropped while the epoch runs.
    """

    dataset: Any
    sampler: Iterable[Any]
    batch_sampler: Iterable[Any] | None
    batch_size: int | None
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    generator: torch.Generator | None
    num_workers: int
    worker_method: str
    prefetch_factor: int | None
    persistent_workers: bool
    in_order: bool
    timeout: float
    worker_init_fn: Callable[[int], object] | None
    multiprocessing_context: BaseContext | None
    pin_memory: bool
    pin_memory_device: str
    max_errors: int
    drop_errors: bool
    vectorize: bool
    seed: int | None
    is_auto: bool  # whether `num_workers` only stands in for "auto" or for a cluster
    cluster: Cluster | None  # whose workers make the batches
    is_sole_reader: bool  # whether it reads for all ranks, as under Accelerate's dispatcher
    index_sampler: Iterable[Any]  # the batch sampler, or the sampler if it does not batch
    reported_length: int | None  # what an iterable dataset claimed at the last `len(loader)`

    @classmethod
    def of(
        cls,
        loader: DataLoader[Any],
        seed: int | None,
        is_auto: bool,
        cluster: Cluster | None,
        is_sole_reader: bool,
    ) -> Self:
        own = seed, is_auto, cluster if is_auto else None, is_sole_reader
        torchs = torch_internals.index_sampler(loader), torch_internals.reported_length(loader)
        return cls._make([*_public_attributes(loader), *own, *torchs])

    @property
    def batched(self) -> bool:
        return self.batch_sampler is not None

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_datapipe(self) -> bool:
        return isinstance(self.dataset, IterDataPipe | MapDataPipe)

    @property
    def has_threads(self) -> bool:
        return self.worker_method == "thread" and self.num_workers > 0

    @property
    def suits_any_worker(self) -> bool:
        """Whether a batch is the same whichever worker makes it."""
        return self.seed is not None and not (self.is_stream or self.is_datapipe)

    @property
    def is_tuned(self) -> bool:
        """Whether the number of workers follows what is measured as the loader runs."""
        return self.is_auto and self.suits_any_worker and self.cluster is None

    @property
    def keeps_its_datasets(self) -> bool:
        """Whether the next epoch reads the same copies of the dataset, rather than new ones."""
        return self.persistent_workers or not self.num_workers

    def should_pin(self) -> bool:
        return self.pin_memory and accelerators.loader_pins(self.pin_memory_device)

    def check(self) -> None:
        """Refuse bad values of the options that torch's loader does not have."""
        method = self.worker_method
        if method not in ("multiprocessing", "thread"):
            raise ValueError(f'worker_method must be "multiprocessing" or "thread", not {method!r}')
        if method == "thread" and self.multiprocessing_context is not None:
            raise ValueError(
                'worker_method="thread" starts no processes. Drop multiprocessing_context.'
            )
        if self.cluster is not None and (self.is_stream or self.is_datapipe):
            raise ValueError(
                "client needs a map-style dataset, since any worker of a cluster must be able to "
                "make any batch. Pass num_workers instead, or put the stream in a cache first."
            )
        if self.has_threads and (self.is_stream or self.is_datapipe):
            raise ValueError(
                'worker_method="thread" cannot read an iterable dataset or a DataPipe: torch keeps '
                "one get_worker_info() per process, so every thread would yield the same samples. "
                'Pass worker_method="multiprocessing" or num_workers=0.'
            )
        if self.max_errors != 0 and non_negative("max_errors", self.max_errors) and self.is_stream:
            raise ValueError(
                "max_errors needs a map-style dataset, since a stream cannot go on past an error. "
                "Catch the error inside the dataset's __iter__ instead."
            )
        for name in ("drop_errors", "vectorize"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {value!r}")
        if self.drop_errors and not self.max_errors:
            raise ValueError("drop_errors needs max_errors, which says how many may be dropped.")
        if is_ordinary(self.batch_sampler):
            name = type_name(self.batch_sampler)
            raise ValueError(
                f"A {name} yields single indices. Pass it as sampler=, with a batch_size."
            )
        if isinstance(self.sampler, TokenBatchSampler) and self.batch_size is not None:
            raise ValueError("A TokenBatchSampler yields whole batches. Pass it as batch_sampler=.")

    def check_at_iter(self) -> None:
        """`check`, and then the warnings and errors that torch's loader keeps for `iter()`."""
        self.check()
        # These start as torch's warnings do, so that users' filters for those still match.
        if self.pin_memory and self.pin_memory_device and accelerators.IGNORES_PIN_MEMORY_DEVICE:
            warn(f"pin_memory_device is deprecated, so {self.pin_memory_device!r} is ignored.")
        # With a device named, an old torch raises an error instead.
        may_warn = accelerators.WARNS_IF_NOT_PINNING or self.pin_memory_device
        if self.pin_memory and may_warn and (obstacle := accelerators.why_not_pin()):
            warn(f"'pin_memory' argument is set as true but {obstacle}, so batches are not pinned.")
        if self.timeout and not self.num_workers:
            raise AssertionError(
                "timeout needs workers. Pass num_workers > 0, or leave timeout at 0."
            )
        if self.num_workers and (self.prefetch_factor or 0) <= 0:
            raise AssertionError(
                f"prefetch_factor must be greater than 0 with workers, not {self.prefetch_factor}"
            )


_public_attributes = attrgetter(*LoaderConfig._fields[: LoaderConfig._fields.index("seed")])


def is_auto(num_workers: object) -> bool:
    if isinstance(num_workers, str) and num_workers != AUTO:
        raise ValueError(f'num_workers must be an integer or "auto", not {num_workers!r}')
    return isinstance(num_workers, str)


def auto_workers(dataset: object) -> int:
    """The integer that frameworks find in `num_workers` under "auto": the usable cores.

    Only with one worker does a stream give what it gives with none.
    """
    is_split = isinstance(dataset, IterableDataset | MapDataPipe)
    return 1 if is_split else max(1, int(resources.usable_cores().share))
