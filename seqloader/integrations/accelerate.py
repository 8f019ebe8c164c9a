"""Running Accelerate's prepared loaders on ours.

Left alone, Accelerate builds torch's loader in place of any that it is given. An adopted one does
that too, and `convert` then puts ours inside the result, so that Accelerate still shares out the
batches and moves them to the device. It also reads a batch ahead, which a state must leave out.
"""

import copy
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, IterableDataset

from seqloader.base import versions
from seqloader.base.generators import draw_seed
from seqloader.base.messages import type_name
from seqloader.base.stdlib import attributes_of
from seqloader.dataloader import DataLoader, own_options, replace_drawn_seed
from seqloader.integrations.checkpoints import loading, read_for_rank, save_for_rank
from seqloader.loader.config import is_auto
from seqloader.loader.conversion import check_convertible
from seqloader.loader.draws import has_own_generator
from seqloader.loader.position import (
    STATE_VERSION,
    Resumable,
    batches_left,
    check_version,
    clock_of,
    deferred_state,
    take_outside_epoch,
)
from seqloader.samplers.blocks import blocks_of, fetched_sources
from seqloader.samplers.layers import layers_of, own_ranks, samplers_in
from seqloader.samplers.phases import has_schedule
from seqloader.samplers.ranks import world_size_and_rank
from seqloader.samplers.shuffling import Dealt, ShardSampler, block_sampler, shuffled_data
from seqloader.wrappers.base import (
    IS_PREPARED,
    LoaderWrapper,
    innermost,
    joined,
    passing_for,
    rewrapped,
)
from seqloader.wrappers.limit import reads_whole_epochs

Options = dict[str, Any]
_HAS_NO_POSITION = "is_dispatched"  # a key of the state of a rank that is sent its batches


@dataclass
class _Progress:
    """Where a prepared loader stands. It is shared with the loaders that skip its first batches."""

    epoch: int
    state: Callable[[], Any]
    is_under_way: bool = False
    state_of_next: Callable[[], Any] = dict  # after the batch that has been read, but not delivered


class _OneItem(NamedTuple):
    """The `collate_fn` of a loader with `batch_size=None`, once its items come in lists of one."""

    collate_fn: Callable[[Any], Any]

    def __call__(self, items: Sequence[Any]) -> Any:
        return self.collate_fn(items[0])


class Prepared(Resumable):
    """What `adopt` adds to a prepared loader: our epochs, and a state without the read-ahead."""

    base_dataloader: Any
    end_of_dataloader: bool
    skip_batches: int
    progress: _Progress
    is_saved = False  # whether `accelerator.save_state` covers it

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return passing_for(DataLoader, type(self))

    @property
    def is_dispatcher(self) -> bool:
        return "slice_fn" in vars(self)

    @property
    def iteration(self) -> int:
        """Accelerate's name for `epoch`."""
        return self.progress.epoch

    @iteration.setter
    def iteration(self, epoch: int) -> None:
        self.progress.epoch = epoch

    @property
    def epoch(self) -> int:
        return self.progress.epoch

    def __iter__(self) -> Iterator[Any]:
        clock, theirs = clock_of(self.base_dataloader), take_outside_epoch(self.base_dataloader)
        if clock and theirs is not None:
            self.iteration = clock.resolve(theirs)
        epoch = self.epoch
        for batch in super().__iter__():  # type: ignore[misc]
            if self.end_of_dataloader:
                self._stand_before(epoch + 1)
                if (inner := innermost(self.base_dataloader)).drop_errors and inner.errors:
                    self.remainder = 0  # this may not be the short batch that Accelerate expects
            else:
                self.progress.state = self.progress.state_of_next
            yield batch
        self._stand_before(epoch + 1)

    def __len__(self) -> int:
        length: int = super().__len__()  # type: ignore[misc]
        return length if _is_stream(self.base_dataloader) else max(0, length - self.skip_batches)

    def set_epoch(self, epoch: int) -> None:
        self.base_dataloader.set_epoch(epoch)
        dataset = self.base_dataloader.dataset
        if not hasattr(type(dataset), "set_epoch") and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)  # through a `__getattr__`, which Accelerate would have found
        self._stand_before(epoch)

    def state_dict(self) -> Any:
        if not self._reads():
            return {"version": STATE_VERSION, "epoch": self.epoch, _HAS_NO_POSITION: True}
        return self.progress.state()

    def load_state_dict(self, state: Any) -> None:
        if state == {}:
            return
        check_version(state, "DataLoader", ["epoch"])
        if not self._reads():
            self._stand_before(state["epoch"])
        elif _HAS_NO_POSITION in state:
            raise ValueError(
                "This state is from a rank that Accelerate sent its batches to, and so has no "
                "position. Save the state on rank 0."
            )
        else:
            _give_generator_back(self.base_dataloader, state)
            self.base_dataloader.load_state_dict(state)
            self._stand_before(self.base_dataloader.epoch)

    def begin(self) -> None:
        super().begin()  # type: ignore[misc]
        # Its last batch is not the one that Accelerate pads, so `gather_for_metrics` must cut none.
        # Nor may it cut whole batches to a count that is not of their samples.
        loader = self.base_dataloader
        has_items = isinstance(innermost(loader).collate_fn, _OneItem)
        if has_items or own_ranks(innermost(loader)) or not reads_whole_epochs(loader):
            self.remainder = 0

    def _update_state_dict(self) -> None:
        """Accelerate calls this before it reads ahead, and a dispatcher calls the next method."""
        if not self.is_dispatcher:
            self._before_reading_ahead()

    def _fetch_batches(self, iterator: Iterator[Any]) -> Any:
        self._before_reading_ahead()
        return super()._fetch_batches(iterator)  # type: ignore[misc]

    def _before_reading_ahead(self) -> None:
        progress, loader = self.progress, self.base_dataloader
        if not progress.is_under_way:  # only a dispatcher has read nothing yet
            progress.state = deferred_state(loader, 0 if self.is_dispatcher else 1)
        progress.state_of_next, progress.is_under_way = deferred_state(loader), True

    def batches_per_step(self) -> int:
        """How many of the loader's batches make one step of all ranks, on the rank that reads."""
        own = vars(self)
        is_one = not self.is_dispatcher or own["split_batches"] or own.get("submesh_tp")
        return 1 if is_one else int(own["state"].num_processes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_prepared, (type(self).__bases__[1],), vars(self)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)

    @property
    def _epoch_clock(self) -> None:
        return None  # Accelerate counts the epochs, and does not count one that was broken off

    def _follow_epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def _count_batches_left(self) -> int | None:
        left = batches_left(self.base_dataloader)
        return None if left is None else min(len(self), math.ceil(left / self.batches_per_step()))

    def _reads(self) -> bool:
        return not self.is_dispatcher or vars(self)["state"].process_index == 0

    def _stand_before(self, epoch: int) -> None:
        vars(self.progress).update(
            epoch=epoch, state=self.base_dataloader.state_dict, is_under_way=False
        )


def prepare(
    method: Any, accelerator: Any, options: Options, /, data_loader: Any, *args: Any, **kwargs: Any
) -> Any:
    """`Accelerator.prepare_data_loader`, which `method` is, for any loader and its wrappers."""
    loader = innermost(data_loader)
    if hasattr(loader, "base_dataloader"):
        if loader is data_loader:
            convert(method(accelerator, loader, *args, **kwargs), options)
        return data_loader
    check_convertible(loader)
    if accelerator.num_processes > 1 and _is_split_by_rank(loader.dataset):
        raise ValueError(
            "This stream is split by rank already, and Accelerate would split it again. Leave out "
            "split_dataset_by_node, or do not prepare the loader."
        )
    options = _kept(loader) | _with_shared_seed(loader, options)
    given = copy.copy(loader)
    vars(given)[IS_PREPARED] = False
    is_unbatched = loader.batch_sampler is None and not _is_stream(loader)
    is_dealt = accelerator.num_processes > 1 and not accelerator.dispatch_batches
    if is_unbatched and not is_dealt:  # Accelerate would drop this sampler, or fail on it
        vars(given)["sampler"] = None
    elif is_unbatched and not isinstance(loader.sampler, BatchSampler):
        _batch_by_one(given, accelerator.split_batches)
    no_generator = [
        each for each in samplers_in(loader)[1:] if getattr(each, "generator", 0) is None
    ]
    evens = accelerator.even_batches
    if own_ranks(loader):  # an older one would refuse batches of no fixed size
        accelerator.even_batches = False
    try:
        theirs = method(accelerator, given, *args, **kwargs)
    finally:
        accelerator.even_batches = evens
    if given.sampler is None:
        vars(getattr(theirs, "base_dataloader", theirs))["sampler"] = loader.sampler
    prepared = convert(theirs, options)
    if options.get("seed") is not None:
        for sampler in no_generator:  # Accelerate gives it one, whose seed is not ours
            sampler.generator = None
    if isinstance(prepared, Prepared):
        base = prepared.base_dataloader
        prepared.base_dataloader = rewrapped(data_loader, base, prepared.batches_per_step())
        prepared.progress.state = prepared.base_dataloader.state_dict
        prepared.is_saved = vars(prepared)["use_stateful_dataloader"]
        vars(prepared)["use_stateful_dataloader"] = False  # or all ranks would write one file
        if isinstance(loader, DataLoader) and loader._seqloader.clock.loaded:
            prepared.load_state_dict(data_loader.state_dict())
    return prepared


def skip(
    method: Any, owner: Any, options: Options, /, dataloader: Any, num_batches: int = 0
) -> Any:
    """`skip_first_batches`, which `method` is or calls, with our loader and its wrappers kept."""
    if isinstance(dataloader, LoaderWrapper):
        raise TypeError(
            f"Accelerate would drop this {type_name(dataloader)} in skipping its first batches. "
            "Pass what accelerator.prepare() returned for it."
        )
    base = getattr(dataloader, "base_dataloader", dataloader)
    is_ours = isinstance(dataloader, Prepared)
    if is_ours and (
        dataloader.is_dispatcher
        or isinstance(base, LoaderWrapper)
        or _is_stream(base)
        or (base.batch_sampler is None and not isinstance(base.sampler, BatchSampler))
    ):
        skipping = copy.copy(dataloader)  # which reads them, and throws them away
        skipping.skip_batches += num_batches
        return skipping
    skipping = convert(method(owner, dataloader, num_batches), _kept(base) | options)
    if is_ours:
        skipping.progress = dataloader.progress
    return skipping


def convert(loader: Any, options: Options) -> Any:
    """Make a prepared loader run on ours, or return ours in place of a plain one."""
    if not hasattr(loader, "base_dataloader"):
        return DataLoader.from_torch(loader, **options)
    inner = innermost(loader.base_dataloader)
    if isinstance(loader, Prepared) and _has_options(inner, options):
        return loader
    if "seed" not in options and _kept(inner).get("seed") is None:
        options = _with_shared_seed(inner, options)
    if not isinstance(loader, Prepared):
        hook = "_fetch_batches" if "slice_fn" in vars(loader) else "_update_state_dict"
        versions.require("accelerate", "adopt()", type(loader), [hook, "begin"])
        _share_out_once(loader)
        _use_our_shuffle(inner, options.get("seed"))
        _deal_in_lanes(inner)
        # Accelerate's class hides `__class__`.
        vars(object)["__class__"].__set__(loader, _prepared_class(type(loader)))
    epoch = loader.epoch if "progress" in vars(loader) else vars(loader).get("iteration", 0)
    ours: DataLoader[Any] = DataLoader.from_torch(inner, **options)
    if ours.drop_errors and world_size_and_rank()[0] > 1:
        raise ValueError(
            "Accelerate can gather only batches of one size, and drop_errors shortens some. Leave "
            'it out, or evaluate on a loader with ShardSampler(tail="exact") that is not prepared.'
        )
    ours._seqloader.is_sole_reader = loader.is_dispatcher
    loader.base_dataloader = rewrapped(loader.base_dataloader, ours)
    loader.progress = _Progress(epoch, loader.base_dataloader.state_dict)
    vars(loader)[IS_PREPARED] = True
    return loader


def save_states(accelerator: Any, models: Any, weights: Any, directory: str) -> None:
    """The hook with which `save_state` writes the loaders' states, each rank its own."""
    for loader, path in _saved_loaders(accelerator, directory):
        ranks, rank = accelerator.num_processes, accelerator.process_index
        save_for_rank(path, loader.state_dict(), ranks, rank)


def load_states(accelerator: Any, models: Any, directory: str) -> None:
    """The hook with which `load_state` reads them."""
    for loader, path in _saved_loaders(accelerator, directory):
        with loading(path):
            state = read_for_rank(path, accelerator.num_processes, accelerator.process_index)
            loader.load_state_dict(state or {})


def _saved_loaders(accelerator: Any, directory: str) -> Iterator[tuple[Prepared, Path]]:
    for number, loader in enumerate(accelerator._dataloaders):
        if isinstance(loader, Prepared) and loader.is_saved:
            yield loader, Path(directory, f"dl_state_dict{f'_{number}' if number else ''}.bin")


def _batch_by_one(loader: Any, splits_batches: bool) -> None:
    """Give a loader with `batch_size=None` a batch sampler, as Accelerate deals out only those."""
    if splits_batches:
        raise ValueError(
            "With batch_size=None each item is a whole batch, which Accelerate cannot split among "
            "the ranks. Leave out split_batches, and make the batches of the size for one rank."
        )
    batcher = BatchSampler(loader.sampler, 1, drop_last=False)
    vars(loader).update(batch_size=1, batch_sampler=batcher, collate_fn=_OneItem(loader.collate_fn))


def _with_shared_seed(loader: Any, options: Options) -> Options:
    """The options, with rank 0's seed for one that each rank draws: all must share one order."""
    own = _kept(loader)
    seed, is_drawn = (
        options.get("seed", own.get("seed")),
        "automatic" in own and "seed" not in options,
    )
    workers = options.get("num_workers", own.get("num_workers"))
    if seed is None and (options.get("client") or is_auto(workers)):
        seed, is_drawn = draw_seed(loader.generator), True
    if is_drawn and world_size_and_rank()[0] > 1:
        [seed] = importlib.import_module("accelerate.utils").broadcast_object_list([seed])
    if seed is None:
        return options
    if "automatic" in own and seed != own["seed"]:
        replace_drawn_seed(loader, seed)  # its sampler is passed on as it is
    return options | {"seed": seed, "automatic": frozenset(["seed"] * is_drawn)}


def _give_generator_back(loader: Any, state: Any) -> None:
    """A seeded state may have the generator that Accelerate had given the sampler."""
    details, sampler = state.get("position"), samplers_in(loader)[-1]
    if isinstance(details, dict):
        drawn = details.get("generators", {}), *details.get("draws", {}).values()
        if has_own_generator(drawn) and getattr(sampler, "generator", 0) is None:
            sampler.generator = torch.Generator()


def _is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def _has_options(loader: Any, options: Options) -> bool:
    return options.items() <= ({"automatic": frozenset()} | own_options(loader)).items()


def _kept(loader: Any) -> Options:
    return own_options(loader) if isinstance(loader, DataLoader) else {}


def _is_split_by_rank(stream: object) -> bool:
    """Whether it is a Hugging Face stream that `split_dataset_by_node` has made one rank's."""
    return getattr(attributes_of(stream).get("_distributed"), "world_size", 1) > 1


def _share_out_once(prepared: Any) -> None:
    """Take Accelerate's layer off a sampler that shares out the epoch itself, or else refuse."""
    loader = prepared.base_dataloader
    ranks, layers = own_ranks(innermost(loader)), layers_of(loader)
    cure = "Give the sampler num_replicas=1, and Accelerate gives each rank its share."
    if ranks and "slice_fn" in vars(prepared):
        raise ValueError(f"With dispatch_batches, only rank 0's share would be read. {cure}")
    for (holder, *_), inner in zip(layers, layers[1:] if ranks else (), strict=False):
        if inner.dealing:
            layer = inner.sampler
            if layer.split_batches or layer.num_processes != ranks:
                raise ValueError(
                    f"This sampler gives whole batches to {ranks} ranks, but Accelerate has "
                    f"{layer.num_processes} and split_batches={layer.split_batches}. {cure}"
                )
            name = "batch_sampler" if holder.batch_sampler is layer else "sampler"
            vars(holder)[name] = layer.batch_sampler


def _use_our_shuffle(loader: Any, seed: int | None) -> None:
    """Put it in place of Accelerate's or torch's, if the dataset has a schedule or blocks."""
    *_, (holder, *_), source = layers_of(loader)
    sampler, is_seedable = source.sampler, source.permutation_seed is not None
    is_blind = not isinstance(sampler, Dealt) and fetched_sources(loader.dataset)
    if not (is_blind or has_schedule(loader.dataset)):
        return
    if is_seedable and not sampler.replacement and len(sampler) == len(loader.dataset):
        ours = ShardSampler(loader.dataset, 1, seed=sampler.initial_seed)
    elif ours := block_sampler(loader.dataset, None, sampler, None):
        ours = ours if seed is None else ShardSampler(loader.dataset, 1, seed=int(seed))
    else:
        return
    vars(holder)["sampler"] = ours


def _deal_in_lanes(loader: Any) -> None:
    """Tell our shuffle how Accelerate deals out its batches, so that no two ranks share a block."""
    layers = layers_of(loader)
    if not isinstance(source := layers[-1].sampler, Dealt) or not blocks_of(shuffled_data(source)):
        return
    for outer, inner in pairwise(layers):
        if (dealing := outer.dealing) and type(inner.sampler) is BatchSampler:
            parts = dealing.ranks if dealing.splits_batches else 1
            source._dealt_to = dealing.ranks, inner.sampler.batch_size // parts


def _prepared_class(theirs: type) -> type:
    return joined(theirs.__name__, Prepared, theirs)


def _new_prepared(theirs: type) -> Any:
    return object.__new__(_prepared_class(theirs))
