"""The drop-in `DataLoader`."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, Literal, Self, TypeVar, cast

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

from seqloader.base import torch_internals
from seqloader.base.arguments import integer, non_negative
from seqloader.base.messages import warn
from seqloader.compat.tags import stored_as
from seqloader.diagnostics.explain import explain_loader
from seqloader.diagnostics.profile import Profile, profile_loader
from seqloader.integrations.entry_points import warn_if_lightning_lacks_callback
from seqloader.loader import checkpoints
from seqloader.loader.automatic import AutoWorkers, DrawnSeed, auto_workers, implied_seed, is_auto
from seqloader.loader.config import LoaderConfig
from seqloader.loader.conversion import arguments_of, check_iteration
from seqloader.loader.epochs import LoaderEpochs
from seqloader.loader.iterator import LoaderIterator
from seqloader.loader.preview import preview
from seqloader.loader.progress import Stats
from seqloader.loader.workers import chosen_workers
from seqloader.samplers.inspection import layers_of, sharding_layers
from seqloader.samplers.ranks import RankedSampler, world_size_and_rank
from seqloader.samplers.shuffling import (
    SeededRandomSampler,
    SeededSequentialSampler,
    block_sampler,
    seeded_sampler,
)
from seqloader.stages.replacement import BadSample
from seqloader.workers.cluster import Cluster, refuse_workers_beside_client
from seqloader.workers.executor import PoolRegistry

T_co = TypeVar("T_co", covariant=True)

_CURES = {"epoch": "Call set_epoch().", "seed": "Make a new loader."}


class _Overridable(Generic[T_co]):
    """A property that gives way, as a subclass written for torch may use its name for its own."""

    def __init__(self, compute: Callable[[Any], T_co]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, loader: object, owner: type | None = None) -> T_co:
        return self._compute(loader) if loader is not None else cast(T_co, self)


@stored_as("LoaderRuntime")
class _Runtime:
    """What a loader keeps from one epoch to the next. A copy has its position, but no workers."""

    def __init__(self, epochs: LoaderEpochs, cluster: Cluster | None = None) -> None:
        self.epochs = epochs
        self.cluster = cluster
        self.pools = PoolRegistry()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runtime, (copy.copy(self.epochs), *([self.cluster] if self.cluster else []))


@stored_as("DataLoader")
class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's `DataLoader`, with the same arguments and the same batches, on a faster engine.

    >>> [batch.tolist() for batch in DataLoader(range(5), batch_size=2)]
    [[0, 1], [2, 3], [4]]

    Args:
        num_workers: `"auto"` uses the fewest that keep the training loop from waiting, and adjusts
            that as it runs. It implies a seed, which is drawn from torch's generator if need be.
        worker_method: `"thread"` runs the workers as threads, for map-style datasets that wait on
            I/O or release the GIL. Threads share the global random generators.
        max_errors: how many samples may fail to read in one epoch. Each is logged, listed in
            `errors` and replaced by another. One more raises.
        seed: makes the order, and the dataset's draws from any generator, depend only on
            this, the epoch, the rank and the batch's number. Your own random state is left alone.
            A sampler or a stage that has a seed of its own keeps to that one.
        vectorize: with False, every sample is read and transformed by the dataset's own code, even
            if it could be done for a whole batch at once.
        client: a `dask.distributed.Client`, whose workers make the batches of a map-style dataset
            in place of `num_workers`. It implies a seed, as `"auto"` does.
    """

    def __init__(
        self,
        dataset: Dataset[T_co] | Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        worker_method: Literal["multiprocessing", "thread"] = "multiprocessing",
        max_errors: int = 0,
        seed: int | None = None,
        vectorize: bool = True,
        client: Any = None,
    ) -> None:
        # Lightning rebuilds a loader from the public attributes that match this signature.
        self.worker_method = worker_method
        self.max_errors = max_errors
        self.vectorize = vectorize
        self.in_order = in_order
        non_negative("max_errors", max_errors)
        if seed is not None and not isinstance(seed, DrawnSeed):
            seed = integer("seed", seed, 0)
        cluster = None
        if client is not None:
            self.client = client.client if isinstance(client, Cluster) else client
            cluster = Cluster(self.client)
            refuse_workers_beside_client(0 if is_auto(num_workers) else cast(int, num_workers))
        if cluster or is_auto(num_workers):
            num_workers = AutoWorkers(1) if cluster else auto_workers(dataset)
            seed = implied_seed(generator) if seed is None else seed
        if batch_sampler is None and not isinstance(dataset, IterableDataset):
            ours = None if seed is None else seeded_sampler(dataset, shuffle, sampler, seed)
            ours = block_sampler(dataset, shuffle, sampler, generator) if ours is None else ours
            shuffle, sampler = (shuffle, sampler) if ours is None else (None, ours)
        # A subclass may have a seed of its own, and a `__getattr__` that does not work yet.
        if seed is not None or not ("seed" in vars(self) or hasattr(type(self), "seed")):
            self.seed = seed
        self._seqloader = _Runtime(LoaderEpochs(seed), cluster)
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=cast(int, num_workers),
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **torch_internals.in_order_argument(in_order),
        )
        config_of(self).check()
        for layer in layers_of(batch_sampler):
            if isinstance(layer, RankedSampler):
                # Lightning looks here to see if the data is sharded, and to set the epoch.
                vars(self)["sampler"] = layer

    @classmethod
    def from_torch(cls, loader: torch.utils.data.DataLoader[Any], **options: Any) -> Self:
        """A loader with the dataset, sampler and settings of one that some library built.

        `options` are constructor arguments that replace or add to those.

        >>> theirs = torch.utils.data.DataLoader(range(5), batch_size=2)
        >>> len(DataLoader.from_torch(theirs, num_workers=1))
        3
        """
        check_iteration(loader)
        return cls(**arguments_of(loader, own_options(loader), options))

    def __iter__(self) -> LoaderIterator:
        if not (self.persistent_workers and self.num_workers):
            return self._get_iterator()
        # Lightning releases persistent workers by setting `_iterator` to None.
        iterator = self._iterator
        if not (isinstance(iterator, LoaderIterator) and iterator.rewind(config_of(self))):
            self._iterator = self._get_iterator()
        return cast(LoaderIterator, self._iterator)

    @_Overridable
    def epoch(self) -> int:
        """The number of the epoch that is under way, or else of the next one."""
        epochs = self._seqloader.epochs
        if (position := epochs.tracker.position) is not epochs.tracker.upcoming:
            return position.epoch
        return epochs.upcoming(config_of(self))

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch, also for the samplers and datasets that have a `set_epoch`."""
        self._seqloader.epochs.set_epoch(config_of(self), integer("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands after the batches that it has delivered.

        >>> loader = DataLoader(range(6), 2, shuffle=True, seed=0)
        >>> batches = iter(loader)
        >>> first, state = next(batches), loader.state_dict()
        >>> resumed = DataLoader(range(6), 2, shuffle=True, seed=0)
        >>> resumed.load_state_dict(state)
        >>> torch.equal(torch.cat(list(resumed)), torch.cat(list(batches)))
        True
        """
        epochs = self._seqloader.epochs
        warn_if_lightning_lacks_callback()
        return checkpoints.save(config_of(self), epochs, epochs.tracker.position)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from a state. An empty one changes nothing."""
        if state_dict == {}:
            return
        warn_if_lightning_lacks_callback()
        ours = _seed_of(self)
        theirs = state_dict.get("seed") if isinstance(state_dict, Mapping) else None
        if isinstance(ours, DrawnSeed) and isinstance(theirs, int) and theirs != ours:
            replace_drawn_seed(self, theirs)
        try:
            checkpoints.load(config_of(self), self._seqloader.epochs, state_dict)
        except Exception:
            if ours is not None and _seed_of(self) != ours:
                replace_drawn_seed(self, ours)
            raise

    @_Overridable
    def pipeline(self) -> Sequence[Any]:
        """The latest epoch as a lazy sequence of batches, or the next if it is the first or is set.

        Without a seed, an order that has yet to be drawn is shown unshuffled.
        Indexing computes one batch in the caller. Neither that nor iterating advances the sampler.

        >>> DataLoader(range(5), batch_size=2).pipeline[-2]
        tensor([2, 3])
        """
        return preview(config_of(self), self._seqloader.epochs, self._seqloader.pools)

    @_Overridable
    def errors(self) -> list[BadSample]:
        """The latest epoch's bad samples, as `(index, error)` with attributes of those names."""
        latest = self._seqloader.epochs.latest
        return list(latest.budget.errors) if latest and latest.budget else []

    def stats(self) -> Stats:
        """The latest epoch so far: its rate, the share of its time spent waiting, its workers."""
        if (latest := self._seqloader.epochs.latest) is None:
            return Stats()
        count, reason = chosen_workers(latest.config, self._seqloader.pools)
        return replace(latest.stats.summary(latest.samples()), num_workers=count, reason=reason)

    def explain(self) -> str:
        """Which fast paths apply to this loader, and what switched the others off."""
        return explain_loader(config_of(self), self._seqloader.pools)

    def profile(self, n: int = 20) -> Profile:
        """Time each stage over up to `n` batches, on a forked copy, and name the bottleneck."""
        count, _ = chosen_workers(config := config_of(self), self._seqloader.pools)
        return profile_loader(config._replace(num_workers=count), integer("n", n, 1))

    def close(self) -> None:
        """Stop the workers and free their memory. Batches stay valid, and `iter()` starts anew."""
        self._seqloader.pools.close()
        if self._seqloader.cluster is not None:
            self._seqloader.cluster.close()
        self._iterator = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __setattr__(self, name: str, value: Any) -> None:
        # Without a seed this may be a program for torch, which is free to use these names.
        is_seeded = name in _CURES and _seed_of(self) is not None
        if is_seeded and type(self) is DataLoader:
            raise ValueError(f"Assigning to {name} would change nothing. {_CURES[name]}")
        if name == "client" and _cluster_of(self) is not None:
            raise ValueError("Assigning to client would change nothing. Make a new loader.")
        if name == "num_workers" and isinstance(value, str) and is_auto(value):
            if _seed_of(self) is None:
                raise ValueError('num_workers="auto" needs a seed. Pass it to the constructor.')
            value, self.prefetch_factor = auto_workers(self.dataset), self.prefetch_factor or 2
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        if "_seqloader" not in vars(self):  # a subclass that wraps a loader may skip `__init__`
            return vars(self)
        state = {**vars(self), "_iterator": None, "_seqloader": copy.copy(self._seqloader)}
        # Unlike a client, a `Cluster` can be copied, and says why it cannot be pickled.
        return state | ({"client": cluster} if (cluster := _cluster_of(self)) else {})

    @_Overridable
    def _is_accelerate_prepared(self) -> bool:
        """False. An `Accelerator` that has not been adopted asks, before it shards the loader."""
        sharding = [layer for layer, ranks, _ in sharding_layers(self) if ranks > 1]
        if sharding:
            message = (
                "This loader's sampler shards the data already. If Accelerate shards it again, "
                "most samples are never read. Call seqloader.adopt(accelerator) before prepare()."
            )
            if any(isinstance(layer, RankedSampler) for layer in sharding):
                raise ValueError(message)
            warn(message)  # torch's loader would do the same with torch's sampler
        elif isinstance(_seed_of(self), DrawnSeed) and world_size_and_rank()[0] > 1:
            raise ValueError(
                'Each rank has drawn a seed for num_workers="auto", so Accelerate would repeat '
                "and miss samples. Pass seed=, or call seqloader.adopt(accelerator)."
            )
        return False

    def check_worker_number_rationality(self) -> None:
        # Having more threads than cores is the point of using threads.
        if self.worker_method != "thread":
            super().check_worker_number_rationality()

    def _get_iterator(self) -> LoaderIterator:
        self.check_worker_number_rationality()
        runtime = self._seqloader
        return LoaderIterator(config_of(self), runtime.epochs, runtime.pools)


@stored_as("new_launched_loader")
def new_launched_loader() -> DataLoader[Any]:
    """What pickle fills in for a loader of the launcher's, whose class it has if that is in use."""
    cls: type = torch.utils.data.DataLoader
    return object.__new__(cls if issubclass(cls, DataLoader) else DataLoader)


def config_of(loader: DataLoader[Any]) -> LoaderConfig:
    """A loader's settings as they are now."""
    epochs = epochs_of(loader)
    return LoaderConfig.of(loader, epochs.seed, loader._seqloader.cluster, epochs.is_sole_reader)


def epochs_of(loader: DataLoader[Any]) -> LoaderEpochs:
    """The owner of a loader's epoch and position."""
    return loader._seqloader.epochs


def own_options(loader: Any) -> dict[str, Any]:
    """The arguments that torch's loader lacks, if this loader has them."""
    names = [name for name in ("worker_method", "max_errors", "vectorize") if hasattr(loader, name)]
    options = {name: getattr(loader, name) for name in names}
    if not isinstance(loader, DataLoader):  # another library's `seed` may mean anything
        return options
    if (cluster := _cluster_of(loader)) and is_auto(loader.num_workers):
        options["client"] = cluster.client
    return options | {"seed": _seed_of(loader)}


def _cluster_of(loader: DataLoader[Any]) -> Cluster | None:
    runtime: _Runtime | None = vars(loader).get("_seqloader")
    return None if runtime is None else runtime.cluster


def _seed_of(loader: DataLoader[Any]) -> int | None:
    runtime: _Runtime | None = vars(loader).get("_seqloader")
    return None if runtime is None else runtime.epochs.seed


def replace_drawn_seed(loader: DataLoader[Any], seed: int) -> None:
    """Give a loader and its sampler another seed in place of the one that it drew."""
    loader.close()  # persistent workers have the old one
    loader._seqloader.epochs.seed = drawn = DrawnSeed(seed)
    if isinstance(vars(loader).get("seed"), DrawnSeed):
        vars(loader)["seed"] = drawn
    for layer in layers_of(config_of(loader).index_sampler):
        if type(layer) in (SeededRandomSampler, SeededSequentialSampler):
            layer.seed = int(seed)
