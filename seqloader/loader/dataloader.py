"""The drop-in `DataLoader`."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, Self, TypeVar, cast

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

from seqloader.arguments import integer
from seqloader.compat import torch_internals
from seqloader.compat.tags import stored_as
from seqloader.loader import states
from seqloader.loader.bad_samples import BadSample, without_account
from seqloader.loader.chain import check_options, compose, executor_for, should_pin
from seqloader.loader.conversion import arguments_of
from seqloader.loader.insight import explain_loader, profile_loader
from seqloader.loader.iterator import LoaderIterator
from seqloader.loader.recipes import MapRecipe, recipe_for
from seqloader.loader.runtime import Runtime
from seqloader.loader.stats import Stats
from seqloader.loader.timeline import Timeline
from seqloader.pipeline.profiling import Profile
from seqloader.resuming.lightning import finish_spent_epoch
from seqloader.samplers.shuffling import seeded_sampler
from seqloader.samplers.stock import unshuffled_plan
from seqloader.stages.streamed import StreamStart

T_co = TypeVar("T_co", covariant=True)

_CURES = {"epoch": "Call set_epoch().", "seed": "Make a new loader."}


class _Overridable(Generic[T_co]):
    """A property that gives way, as a subclass written for torch may use its name for its own."""

    def __init__(self, compute: Callable[[Any], T_co]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, loader: object, owner: type | None = None) -> T_co:
        return self._compute(loader) if loader is not None else cast(T_co, self)


@stored_as("DataLoader")
class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's `DataLoader`, with the same arguments and the same batches, on a faster engine.

    >>> [batch.tolist() for batch in DataLoader(range(5), batch_size=2)]
    [[0, 1], [2, 3], [4]]

    Args:
        worker_method: `"thread"` runs the workers as threads, for map-style datasets that wait on
            I/O or release the GIL. Threads share the global random generators.
        max_errors: how many samples may fail to read in one epoch. Each is logged, listed in
            `errors` and replaced by another. One more raises.
        seed: makes the order, and the dataset's draws from the global generators, depend only on
            this, the epoch, the rank and the batch's number. Your own random state is left alone.
            A sampler or a stage that has a seed of its own keeps to that one.
    """

    def __init__(
        self,
        dataset: Dataset[T_co] | Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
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
    ) -> None:
        # Lightning rebuilds a loader from the public attributes that match this signature.
        self.worker_method = worker_method
        self.max_errors = max_errors
        if seed is not None:
            seed = integer("seed", seed, 0)
            if batch_sampler is None and not isinstance(dataset, IterableDataset):
                ours = seeded_sampler(dataset, shuffle, sampler, seed)
                shuffle, sampler = (shuffle, sampler) if ours is None else (None, ours)
        if seed is not None or not hasattr(self, "seed"):  # a subclass may have one of its own
            self.seed = seed
        self._runtime = Runtime()
        self._timeline = Timeline(seed)
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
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
            in_order=in_order,
        )
        check_options(self)

    @classmethod
    def from_torch(cls, loader: torch.utils.data.DataLoader[Any], **options: Any) -> Self:
        """A loader with the dataset, sampler and settings of one that some library built.

        `options` are constructor arguments that replace or add to those.

        >>> theirs = torch.utils.data.DataLoader(range(5), batch_size=2)
        >>> len(DataLoader.from_torch(theirs, num_workers=1))
        3
        """
        return cls(**arguments_of(loader, options))

    def __iter__(self) -> LoaderIterator:
        if not (self.persistent_workers and self.num_workers):
            return self._get_iterator()
        # Lightning releases persistent workers by setting `_iterator` to None.
        if not (isinstance(self._iterator, LoaderIterator) and self._iterator.rewind(self)):
            self._iterator = self._get_iterator()
        return self._iterator

    @_Overridable
    def epoch(self) -> int:
        """The number of the epoch that is under way, or else of the next one."""
        return states.current_epoch(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch, also for the samplers and datasets that have a `set_epoch`."""
        self._timeline.set_epoch(self, integer("epoch", epoch, 0))
        self._timeline.tell_datasets(self, epoch)
        if self._runtime.course is not None:
            self._runtime.course.set_aside()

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
        return states.save(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from a state. An empty one changes nothing.

        Under Lightning, a state from after an epoch's last batch goes on with the next epoch.
        """
        if state_dict != {}:
            states.load(self, state_dict)
            self._runtime.course = None
            finish_spent_epoch(self, state_dict["position"].get("batches", 0))

    @_Overridable
    def pipeline(self) -> Sequence[Any]:
        """The latest epoch (unshuffled before the first) as a lazy sequence of batches.

        Indexing computes one batch in the caller. Neither that nor iterating advances the sampler.

        >>> DataLoader(range(5), batch_size=2).pipeline[-2]
        tensor([2, 3])
        """
        recipe = recipe_for(self)
        course = self._runtime.course
        epoch, base_seed = (
            (course.start.epoch, course.seeds[0]) if course else (self._timeline.next_epoch, 0)
        )
        if isinstance(recipe, MapRecipe):
            sampler = torch_internals.index_sampler(self)
            plan = (course and course.plan) or unshuffled_plan(sampler, recipe.batched)
            batches = recipe((plan, epoch), sampler)
        else:
            batches = recipe(StreamStart(epoch))
        executor = executor_for(self, recipe, base_seed, None, persistent=False)
        return compose(
            batches,
            executor,
            without_account if self.max_errors else None,
            should_pin(self, complain=False),
        )

    @_Overridable
    def errors(self) -> list[BadSample]:
        """The latest epoch's bad samples, as `(index, error)` with attributes of those names."""
        return list(self._runtime.errors)

    def stats(self) -> Stats:
        """The latest epoch so far: its rate, and the share of its time spent waiting."""
        return self._runtime.meter.stats()

    def explain(self) -> str:
        """Which fast paths apply to this loader, and what switched the others off."""
        return explain_loader(self)

    def profile(self, n: int = 20) -> Profile:
        """Time each stage over up to `n` batches, on a forked copy, and name the bottleneck."""
        return profile_loader(self, n)

    def close(self) -> None:
        """Stop the workers and free their memory. Batches stay valid, and `iter()` starts anew."""
        self._runtime.roster.close()
        self._iterator = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __setattr__(self, name: str, value: Any) -> None:
        # Without a seed this may be a program for torch, which is free to use these names.
        is_seeded = name in _CURES and "_timeline" in vars(self) and self._timeline.seed is not None
        if is_seeded and type(self) is DataLoader:
            raise ValueError(f"Assigning to {name} would change nothing. {_CURES[name]}")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_iterator": None,
            "_runtime": None,
            "_timeline": copy.copy(self._timeline),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _runtime=Runtime())

    def check_worker_number_rationality(self) -> None:
        # Having more threads than cores is the point of using threads.
        if self.worker_method != "thread":
            super().check_worker_number_rationality()

    def _get_iterator(self) -> LoaderIterator:
        self.check_worker_number_rationality()
        return LoaderIterator(self)
