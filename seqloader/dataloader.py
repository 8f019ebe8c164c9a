"""The drop-in `DataLoader`.

It is a facade: it keeps torch's attributes, which users and frameworks may assign to, and hands a
survey of them to `loader/` whenever it is used.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, cast

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

from seqloader.arrays.dataset import as_dataset, holds_polars
from seqloader.base import torch_internals
from seqloader.base.arguments import integer, non_negative
from seqloader.base.generators import draw_seed
from seqloader.base.messages import warn
from seqloader.base.stored import stored_as
from seqloader.batches.pad_collate import is_ours
from seqloader.compat.loaders import upgraded_loader
from seqloader.loader import framework_checks
from seqloader.loader.clock import LoaderClock
from seqloader.loader.config import AUTO, LoaderConfig, auto_workers, is_auto
from seqloader.loader.conversion import arguments_of, check_iteration
from seqloader.loader.epoch import Epoch
from seqloader.loader.position import Clock, Resumable, State, length_of
from seqloader.loader.preview import preview
from seqloader.loader.state import count_batches_left, fitted, state_at
from seqloader.loader.stats import Stats
from seqloader.loader.survey import Survey
from seqloader.loader.workers import chosen_workers
from seqloader.reading.tracing.reuse import KeptTraces
from seqloader.samplers.by_length import Pooling
from seqloader.samplers.layers import own_ranks, samplers_in
from seqloader.samplers.ranks import RankedSampler, stated_rank, world_size_and_rank
from seqloader.samplers.shuffling import (
    SeededRandomSampler,
    SeededSequentialSampler,
    block_sampler,
    seeded_sampler,
)
from seqloader.stages.generators import FirstStates
from seqloader.stages.replacement import BadSample
from seqloader.workers.cluster import Cluster, refuse_workers_beside_client
from seqloader.workers.executor import PoolRegistry

if TYPE_CHECKING:  # the reports are imported by the methods that make them
    from seqloader.diagnostics.profile import Profile
    from seqloader.diagnostics.samples import Samples

T_co = TypeVar("T_co", covariant=True)

_CURES = {"epoch": "Call set_epoch().", "seed": "Make a new loader."}


class _Overridable(Generic[T_co]):
    """A property that gives way, as a subclass written for torch may use its name for its own."""

    def __init__(self, compute: Callable[[Any], T_co]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, loader: object, owner: type | None = None) -> T_co:
        return self._compute(loader) if loader is not None else cast(T_co, self)


class _Runtime:
    """What a loader keeps from one epoch to the next. A copy has its position, but no workers.

    It is one attribute of the loader, as a subclass written for torch may use any other name.
    """

    def __init__(
        self, seed: int | None, automatic: frozenset[str], cluster: Cluster | None
    ) -> None:
        self.seed = seed
        self.automatic = automatic
        self.cluster = cluster
        self.is_sole_reader = False
        self.clock = LoaderClock()
        self.pools = PoolRegistry()
        self.first_states: FirstStates = {}  # of the generators of a stream that we read ourselves
        self.traces = KeptTraces()

    def saved(self) -> State:
        names = "seed", "automatic", "cluster", "is_sole_reader"
        return {name: getattr(self, name) for name in names} | {"clock": self.clock.saved()}

    @classmethod
    def restored(cls, saved: State) -> Self:
        runtime = cls(saved["seed"], saved["automatic"], saved["cluster"])
        runtime.is_sole_reader = saved["is_sole_reader"]
        runtime.clock.restore(saved["clock"])
        return runtime


@stored_as("DataLoader")
class DataLoader(torch.utils.data.DataLoader[T_co], Resumable):
    """torch's `DataLoader`, with the same arguments and the same batches, on a faster engine.

    >>> [batch.tolist() for batch in DataLoader(range(5), batch_size=2)]
    [[0, 1], [2, 3], [4]]

    Args:
        num_workers: `"auto"` uses the fewest that keep the training loop from waiting, and adjusts
            that as it runs. It implies a seed, which is drawn from torch's generator if need be.
        prefetch_factor: how many batches each worker makes ahead, as in torch. To copy batches to
            a GPU ahead of time, put a `DevicePrefetch` around the loader.
        worker_method: `"thread"` runs the workers as threads, for map-style datasets that wait on
            I/O or release the GIL. Threads share the global random generators.
        max_errors: how many samples may fail to read in one epoch. Each is logged, listed in
            `errors` and replaced by another. One more raises.
        drop_errors: leave those samples out in place of replacing them, as evaluation needs. A
            batch that has no other is skipped, so there may be fewer than `len(loader)`.
        seed: makes the order, and the dataset's draws from any generator, depend only on
            this, the epoch, the rank and the batch's number. Your own random state is left alone.
            A sampler or a stage that has a seed of its own keeps to that one.
        vectorize: with False, the dataset is read by sample, and transformed by its own code, even
            if it could be read by the batch.
        client: a `dask.distributed.Client`, whose workers make the batches of a map-style dataset
            in place of `num_workers`. It implies a seed, as `"auto"` does.
        automatic: only for frameworks, which build a loader again from its attributes. It names
            those of `num_workers` and `seed` whose values the first loader chose for itself.
    """

    drop_errors = False  # for a loader that was pickled before there was such an argument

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
        drop_errors: bool = False,
        seed: int | None = None,
        vectorize: bool = True,
        client: Any = None,
        automatic: Collection[str] = (),
    ) -> None:
        framework_checks.warn_if_imported_too_late()
        # Lightning rebuilds a loader from the public attributes that match this signature.
        self.worker_method = worker_method
        self.max_errors = max_errors
        self.drop_errors = drop_errors
        self.vectorize = vectorize
        self.in_order = in_order
        non_negative("max_errors", max_errors)
        seed = None if seed is None else integer("seed", seed, 0)
        # torch's loader hands the rows of a polars frame to a collate of the user's as frames.
        is_collated = collate_fn is None or is_ours(collate_fn)
        is_batched = batch_size is not None or batch_sampler is not None
        if (is_collated and is_batched) or not holds_polars(dataset):
            dataset = as_dataset(dataset)
        chosen, cluster = set(automatic), None
        if is_auto(num_workers):
            chosen.add("num_workers")
        if client is not None:
            self.client = client.client if isinstance(client, Cluster) else client
            cluster = Cluster(self.client)
            refuse_workers_beside_client(0 if "num_workers" in chosen else cast(int, num_workers))
            chosen.add("num_workers")
        if "num_workers" in chosen:
            # With a cluster it is 1, with which torch accepts the arguments that need workers.
            num_workers = 1 if cluster else auto_workers(dataset)
            if seed is None:
                seed, chosen = draw_seed(generator), chosen | {"seed"}
        if batch_sampler is None and not isinstance(dataset, IterableDataset):
            ours = None if seed is None else seeded_sampler(dataset, shuffle, sampler, seed)
            ours = block_sampler(dataset, shuffle, sampler, generator) if ours is None else ours
            shuffle, sampler = (shuffle, sampler) if ours is None else (None, ours)
        # A subclass may have a seed of its own, and a `__getattr__` that does not work yet.
        if seed is not None or not ("seed" in vars(self) or hasattr(type(self), "seed")):
            self.seed = seed
        self._seqloader = _Runtime(seed, frozenset(), cluster)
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
        _set_automatic(self, chosen)
        config_of(self).check()
        for layer in samplers_in(sampler if batch_sampler is None else batch_sampler):
            if isinstance(layer, Pooling):
                layer._follow(dataset)
            if batch_sampler is not None and isinstance(layer, RankedSampler):
                # Lightning looks here to see if the epoch is shared out, and to set the epoch.
                vars(self)["sampler"] = layer
        if "seed" in chosen and (processes := world_size_and_rank()[0]) > 1:
            _warn_if_batches_are_shared(self, processes)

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

    def __iter__(self) -> Epoch:
        if not (self.persistent_workers and self.num_workers):
            return self._get_iterator()
        # Lightning releases persistent workers by setting `_iterator` to None.
        iterator = self._iterator
        if not (isinstance(iterator, Epoch) and iterator.rewind(config_of(self))):
            self._iterator = self._get_iterator()
        return cast(Epoch, self._iterator)

    @_Overridable
    def epoch(self) -> int:
        """The number of the epoch that is under way, or else of the next one."""
        clock = self._seqloader.clock
        if (position := clock.position) is not clock.upcoming:
            return position.epoch
        return clock.next_epoch(survey_of(self))

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch, also for the samplers and datasets that have a `set_epoch`."""
        self._seqloader.clock.choose(survey_of(self), integer("epoch", epoch, 0), tells_all=True)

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
        framework_checks.warn_if_lightning_lacks_callback()
        return state_at(survey_of(self), clock := self._seqloader.clock, clock.position)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from a state. An empty one changes nothing."""
        if state_dict == {}:
            return
        framework_checks.warn_if_lightning_lacks_callback()
        ours = self._seqloader.seed
        theirs = state_dict.get("seed") if isinstance(state_dict, Mapping) else None
        if "seed" in self._seqloader.automatic and isinstance(theirs, int) and theirs != ours:
            replace_drawn_seed(self, theirs)
        try:
            self._seqloader.clock.resume(survey := survey_of(self), fitted(survey, state_dict))
        except Exception:
            if ours is not None and self._seqloader.seed != ours:
                replace_drawn_seed(self, ours)
            raise

    @_Overridable
    def pipeline(self) -> Sequence[Any]:
        """The latest epoch as a lazy sequence of batches, or the next if it is the first or is set.

        Without a seed, an order that has yet to be drawn is shown unshuffled.
        Indexing computes one batch in this process. Neither that nor iterating moves the sampler.

        >>> DataLoader(range(5), batch_size=2).pipeline[-2]
        tensor([2, 3])
        """
        return preview(survey_of(self), self._seqloader.clock, self._seqloader.pools)

    @_Overridable
    def errors(self) -> list[BadSample]:
        """The latest epoch's bad samples, as `(index, error)` with attributes of those names."""
        latest = self._seqloader.clock.latest
        return list(latest.budget.errors) if latest and latest.budget else []

    def stats(self) -> Stats:
        """How the latest epoch has gone so far: its rate, its time spent waiting, its workers.

        It only reports what was counted anyway. To find what is slow, call `profile()`.
        """
        if (latest := self._seqloader.clock.latest) is None:
            return Stats()
        count, reason = chosen_workers(latest.config, self._seqloader.pools)
        return replace(latest.stats.summary(latest.samples()), num_workers=count, reason=reason)

    def explain(self) -> str:
        """Which fast paths apply, and what switched the others off. For times, see `profile()`."""
        from seqloader.diagnostics.explain import explain_loader

        latest = self._seqloader.clock.latest
        refusals = None if latest is None else latest.refusals
        return explain_loader(survey_of(self), self._seqloader.pools, refusals)

    def profile(self, n: int = 20) -> "Profile":
        """Time each stage over up to `n` batches, on a forked copy, and name the bottleneck.

        To compare numbers of workers and other settings, use `seqloader.diagnose`.
        """
        from seqloader.diagnostics.profile import profile_loader

        count, _ = chosen_workers(config := config_of(self), self._seqloader.pools)
        return profile_loader(config._replace(num_workers=count), integer("n", n, 1))

    def samples_at(
        self,
        step: int,
        *,
        epoch: int | None = None,
        rank: int | None = None,
        num_replicas: int | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> "Samples":
        """Where the samples of a step are from. It reads none of them, and moves nothing.

        The list prints as a table. Each entry has the `rank` and the `row` of its batch, the name
        of its `source` in a mix, the index of its `document` in the innermost dataset, the `span`
        of that which packing or a window has taken, and its `file`. What does not apply is None.

        >>> [each.document for each in DataLoader(range(9), batch_size=2).samples_at(3)]
        [6, 7]

        Args:
            step: the number of a batch, counted from 0 at the start of its epoch.
            epoch: by default the loader's, or the state's.
            rank: by default all of them.
            num_replicas: how many ranks the sampler has in the run, if it has another number here.
            state: ask about the run that saved this, on its ranks, in place of this loader's.
        """
        from seqloader.diagnostics.samples import samples_at

        clock = self._seqloader.clock
        return samples_at(survey_of(self), clock, step, epoch, rank, num_replicas, state)

    def close(self) -> None:
        """Stop the workers and free their memory. Batches stay valid, and `iter()` starts anew."""
        self._seqloader.pools.close()
        self._seqloader.traces.keep({})
        if self._seqloader.cluster is not None:
            self._seqloader.cluster.close()
        self._iterator = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __setattr__(self, name: str, value: Any) -> None:
        runtime: _Runtime | None = vars(self).get("_seqloader")
        seed, cluster = (runtime.seed, runtime.cluster) if runtime else (None, None)
        # Without a seed this may be a program for torch, which is free to use these names.
        if name in _CURES and seed is not None and type(self) is DataLoader:
            raise ValueError(f"Assigning to {name} would change nothing. {_CURES[name]}")
        if name == "client" and cluster is not None:
            raise ValueError("Assigning to client would change nothing. Make a new loader.")
        if name == "num_workers" and runtime is not None:
            chosen = runtime.automatic - {name}
            if is_auto(value):
                if seed is None:
                    raise ValueError('num_workers="auto" needs a seed. Pass it to the constructor.')
                value, self.prefetch_factor = auto_workers(self.dataset), self.prefetch_factor or 2
                chosen |= {name}
            _set_automatic(self, chosen)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """torch's attributes, which are the arguments, and our position as plain data."""
        if "_seqloader" not in vars(self):  # a subclass that wraps a loader may skip `__init__`
            return vars(self)
        state = {**vars(self), "_iterator": None, "_seqloader": self._seqloader.saved()}
        # Unlike a client, a `Cluster` can be copied, and says why it cannot be pickled.
        return state | ({"client": cluster} if (cluster := self._seqloader.cluster) else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state := upgraded_loader(state))
        if "_seqloader" in state:
            vars(self)["_seqloader"] = _Runtime.restored(state["_seqloader"])

    @property
    def _epoch_clock(self) -> Clock:
        return self._seqloader.clock

    def _follow_epoch(self, epoch: int) -> None:
        self._seqloader.clock.choose(survey_of(self), epoch, tells_all=False)

    def _take_outside_epoch(self) -> int | None:
        return self._seqloader.clock.take_outside_epoch(survey_of(self))

    def _count_batches_left(self) -> int | None:
        length, clock = length_of(self), self._seqloader.clock
        return None if length is None else count_batches_left(survey_of(self), clock, length)

    def _abandon_epoch(self, delivered: int) -> None:
        self._seqloader.clock.abandon(delivered)

    @_Overridable
    def _is_accelerate_prepared(self) -> bool:
        """False. An `Accelerator` that has not been adopted asks, before it deals out batches."""
        has_drawn_seed = "seed" in own_options(self).get("automatic", ())
        framework_checks.check_for_plain_accelerate(self, has_drawn_seed)
        return False

    def check_worker_number_rationality(self) -> None:
        # Having more threads than cores is the point of using threads.
        if self.worker_method != "thread":
            super().check_worker_number_rationality()

    def _get_iterator(self) -> Epoch:
        self.check_worker_number_rationality()
        runtime = self._seqloader
        return Epoch(
            survey_of(self), runtime.clock, runtime.pools, runtime.first_states, runtime.traces
        )


@stored_as("new_launched_loader")
def new_launched_loader() -> DataLoader[Any]:
    """What pickle fills in for a loader of the launcher's, whose class it has if that is in use."""
    cls: type = torch.utils.data.DataLoader
    return object.__new__(cls if issubclass(cls, DataLoader) else DataLoader)


def config_of(loader: DataLoader[Any]) -> LoaderConfig:
    """A loader's arguments as they are now."""
    own = loader._seqloader
    is_chosen = "num_workers" in own.automatic
    return LoaderConfig.of(loader, own.seed, is_chosen, own.cluster, own.is_sole_reader)


def survey_of(loader: DataLoader[Any]) -> Survey:
    return Survey.of(config_of(loader))


def own_options(loader: object) -> dict[str, Any]:
    """The arguments that torch's loader lacks, or would not keep, if this loader has them."""
    names = "worker_method", "max_errors", "drop_errors", "vectorize"
    options = {name: getattr(loader, name) for name in names if hasattr(loader, name)}
    if not isinstance(loader, DataLoader):  # another library's `seed` may mean anything
        return options
    if (runtime := vars(loader).get("_seqloader")) is None:
        return options | {"seed": None}
    if "num_workers" in runtime.automatic:
        options["num_workers"] = AUTO
        options |= {"client": runtime.cluster.client} if runtime.cluster else {}
    if "seed" in runtime.automatic:
        options["automatic"] = frozenset(["seed"])
    return options | {"seed": runtime.seed}


def replace_drawn_seed(loader: DataLoader[Any], seed: int) -> None:
    """Give a loader and its sampler another seed in place of the one that it drew."""
    loader.close()  # persistent workers have the old one
    if vars(loader).get("seed") == loader._seqloader.seed:
        vars(loader)["seed"] = seed
    loader._seqloader.seed = seed
    for sampler in samplers_in(loader):
        if type(sampler) in (SeededRandomSampler, SeededSequentialSampler):
            sampler.seed = seed


def _set_automatic(loader: DataLoader[Any], names: Iterable[str]) -> None:
    had, loader._seqloader.automatic = loader._seqloader.automatic, frozenset(names)
    if had != loader._seqloader.automatic:
        vars(loader)["automatic"] = loader._seqloader.automatic


def _warn_if_batches_are_shared(loader: DataLoader[Any], processes: int) -> None:
    """Processes cannot compare their drawn seeds, since some may never make this loader."""
    if 0 < own_ranks(loader) < processes or stated_rank(loader.dataset) is not None:
        warn(
            "This loader has drawn its seed from torch's generator. Ranks that share a batch draw "
            "alike for it only if that was in the same state on each. Pass seed= to be sure."
        )
