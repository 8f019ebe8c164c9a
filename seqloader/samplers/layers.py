"""Looking into a loader's sampler.

A sampler often wraps another: a `BatchSampler` wraps a `RandomSampler`, and frameworks add layers
that share out or skip. `Sampling` walks those layers once, and answers what the loader needs to
know of them. A framework's own classes are described by handlers of `layer_of`.
"""

import inspect
import operator
from functools import singledispatch
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from seqloader.base.dispatch import import_plugin
from seqloader.samplers.by_length import ByLength, settings_by_length
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.ranks import RankedSampler, world_size_and_rank
from seqloader.samplers.shuffling import (
    BlockRandomSampler,
    ChunkSampler,
    SeededRandomSampler,
    SeededSequentialSampler,
    ShardSampler,
)

_MAX_LAYERS = 8  # in case one refers to itself
_STOCK = (DistributedSampler, RandomSampler, WeightedRandomSampler)
# What decides the order of one of those or of ours, besides the epoch.
_SETTINGS = (
    *("seed", "shuffle", "num_replicas", "batch_size", "max_tokens", "multiple_of"),
    *("replacement", "chunk_size", "run_length"),
)
_NAMES: dict[type, str] = {
    SeededRandomSampler: "shuffle=True",
    SeededSequentialSampler: "shuffle=False",
}


class Dealing(NamedTuple):
    """How a layer deals out the batches of the one inside it to the ranks."""

    ranks: int
    rank: int
    splits_batches: bool  # whether each rank gets a part of every batch, rather than whole ones
    is_padded: bool  # whether it repeats samples to give all ranks as many


class Layer(NamedTuple):
    """One sampler in a stack of them. The defaults describe one that we know nothing more of."""

    sampler: Any
    inner: Any = None
    skips: int | None = None  # it leaves out this many of the inner one's batches
    dealing: Dealing | None = None
    shares_inner: bool = False  # it is a `DistributedSampler` over the inner one's indices
    permutation_seed: int | None = None  # its order is `randperm` under this plus its epoch
    goes_by_length: bool = False

    @property
    def share(self) -> tuple[int, int] | None:
        """The number of ranks and this one, if the layer gives each rank its share."""
        if isinstance(self.sampler, DistributedSampler | RankedSampler):
            ranks, rank = (getattr(self.sampler, name, None) for name in ("num_replicas", "rank"))
            return int(ranks or 1), int(rank or 0)
        return self.dealing and self.dealing[:2]

    @property
    def goes_by_index(self) -> bool | None:
        """Whether it needs each index to mean the same sample in every epoch. None if unknown."""
        sampler = self.sampler
        by_index = SubsetRandomSampler | WeightedRandomSampler | ByLength
        if self.goes_by_length or isinstance(sampler, by_index):
            return True
        blind = SequentialSampler | RandomSampler | ShardSampler | ChunkSampler
        return False if isinstance(sampler, blind) or type(sampler) is DistributedSampler else None


@singledispatch
def layer_of(sampler: Any) -> Layer:
    """Describe a sampler. By torch's convention, it keeps the one that it wraps by these names."""
    inner = getattr(sampler, "batch_sampler", None)
    return Layer(sampler, getattr(sampler, "sampler", None) if inner is None else inner)


def layers_of(outermost: object) -> list[Layer]:
    """A sampler, or a loader, and the samplers inside it, from the outside in."""
    layers: list[Layer] = []
    while outermost is not None and len(layers) < _MAX_LAYERS:
        import_plugin(type(outermost))
        layers.append(layer_of.dispatch(type(outermost))(outermost))
        outermost = layers[-1].inner
    return layers


def samplers_in(outermost: object) -> list[Any]:
    """The objects of `layers_of`."""
    return [layer.sampler for layer in layers_of(outermost)]


def own_ranks(loader: object) -> int:
    """Among how many ranks a loader's own sampler shares out an epoch, or 0 if it does not."""
    shares = (layer.share for layer in layers_of(loader) if not layer.dealing)
    return next((share[0] for share in shares if share and share[0] > 1), 0)


class Sampling:
    """What a loader's sampler is made of, from one walk of its layers.

    Layers that only skip the first batches are left out, since the loader jumps over those itself.
    """

    def __init__(self, index_sampler: Any, is_batched: bool) -> None:
        self.is_batched = is_batched
        self.layers = layers = layers_of(index_sampler)
        self.skipped = 0
        while layers[0].skips is not None:
            self.skipped += layers.pop(0).skips or 0
        self.samplers = [layer.sampler for layer in layers]
        self.outer, self.source = self.samplers[0], self.samplers[-1]
        # What yields single indices, unless some batch sampler that we do not know hides it.
        is_plain = type(self.outer) is BatchSampler
        self.single: Any = (self.outer.sampler if is_plain else None) if is_batched else self.outer

    def is_planned(self) -> bool:
        """Whether a whole epoch's order can be drawn ahead, rather than pulled batch by batch."""
        sampler = self.single  # by exact type: a subclass may adapt as it is pulled
        if type(sampler) is RandomSampler:
            return not sampler.replacement and 0 < len(sampler) <= len(sampler.data_source)
        if type(sampler) is SubsetRandomSampler:
            indices = sampler.indices
            return isinstance(indices, list | tuple | range) and set(map(type, indices)) <= {int}
        stock = SequentialSampler, WeightedRandomSampler, DistributedSampler, BlockRandomSampler
        return is_ordinary(sampler) or type(sampler) in stock

    def counts_all_ranks(self) -> bool:
        """Whether a position in its order counts the samples of all ranks, and so suits any."""
        return isinstance(self.single, ShardSampler) and is_ordinary(self.single)

    def ranks(self) -> tuple[int, int]:
        """The number of ranks and this one, by the sampler, or else by `torch.distributed`.

        The sampler comes first, since ranks that each hold part of one model must draw alike.
        """
        shares = [share for layer in self.layers if (share := layer.share)]
        return max(shares, key=operator.itemgetter(0)) if shares else world_size_and_rank()

    def epochs(self) -> list[int | None]:
        """The epoch that each layer has been set to, if it shows one."""
        return [epoch_of(each) if hasattr(each, "set_epoch") else None for each in self.samplers]

    def generators(self) -> list[torch.Generator]:
        """The torch generators that the layers hold, each once."""
        held = (getattr(each, "generator", None) for each in self.samplers)
        return list({id(each): each for each in held if isinstance(each, torch.Generator)}.values())

    def stateful(self) -> Any:
        """The outermost sampler that has state methods, or None."""
        return next(filter(is_stateful, self.samplers), None)

    def settings(self) -> dict[str, int | str]:
        """What must be the same for a position in the order to mean the same."""
        settings: dict[str, int | str] = {"sampler": name_of_sampler(self.source)}
        for layer in self.layers:
            sampler = layer.sampler
            if type(sampler) in _STOCK or layer.shares_inner or isinstance(sampler, EpochSampler):
                names = [name for name in _SETTINGS if hasattr(sampler, name)]
                settings |= {f"sampler.{name}": int(getattr(sampler, name)) for name in names}
                if isinstance(sampler, ByLength):
                    settings |= settings_by_length(sampler)
            elif isinstance(ranks := getattr(sampler, "num_processes", None), int):
                settings["sampler.num_processes"] = ranks
        return settings


def name_of_sampler(sampler: object) -> str:
    """What states and messages call a sampler."""
    return _NAMES.get(type(sampler), type(sampler).__name__)


def is_ordinary(sampler: object) -> bool:
    """Whether a sampler is one of ours that yields single indices, and keeps our `__iter__`."""
    return isinstance(sampler, EpochSampler) and type(sampler).__iter__ is EpochSampler.__iter__


def is_stateful(value: Any) -> bool:
    """Whether a value has `state_dict()` and `load_state_dict(state)`, with no other arguments."""
    try:
        state_dict, load_state_dict = value.state_dict, value.load_state_dict
        inspect.signature(state_dict).bind()
        inspect.signature(load_state_dict).bind({})
    except Exception:  # a `__getattr__` may raise anything
        return False
    return True


def epoch_of(value: Any) -> int | None:
    """The `epoch` attribute of a sampler or a dataset, if it has one that is a number."""
    try:
        return operator.index(value.epoch)
    except Exception:  # a `__getattr__` may raise anything
        return None
