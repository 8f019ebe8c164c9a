"""The states, caches and pickles that a release's fixture holds. Only public names make them.

The cached ones use no function of this file, as bytecode differs between Python versions.
"""

import operator
from fractions import Fraction
from functools import partial
from itertools import islice

import numpy as np
import seqtools
import torch
from torch.utils import data

import seqloader
from seqloader import ArrayDataset, BatchLimit, DataLoader, DevicePrefetch, PadCollate, Pipeline
from tests.resuming.test_map_style import LENGTHS, Counting
from tests.resuming.test_streams import Staying
from tests.storage.samples import varied

SAMPLERS = {
    "ChunkSampler": lambda: seqloader.ChunkSampler(range(7), 4, 2, seed=1),
    "ShardSampler": lambda: seqloader.ShardSampler(range(7), 1, 0, seed=2),
    "SortSampler": lambda: seqloader.SortSampler(LENGTHS),
    "SortishSampler": lambda: seqloader.SortishSampler(LENGTHS, 2, seed=3),
}


def sampled_by(make):
    return lambda: DataLoader(np.arange(7), 2, sampler=make(), seed=1)


def shuffled():
    return DataLoader(np.arange(7), 2, shuffle=True, seed=1)


def numbers():
    return Pipeline(np.arange(-3, 4))


LOADERS = {
    "shuffle": shuffled,
    "in order": lambda: DataLoader(np.arange(7), 2, seed=1),
    **{name: sampled_by(make) for name, make in SAMPLERS.items()},
    "TokenBatchSampler": lambda: DataLoader(
        np.arange(7), batch_sampler=seqloader.TokenBatchSampler(LENGTHS, 8), seed=1
    ),
    "weighted": sampled_by(lambda: data.WeightedRandomSampler(LENGTHS, 7)),
    "distributed": sampled_by(lambda: data.DistributedSampler(range(7), 1, 0)),
    "stateful sampler": sampled_by(Counting),
    "generator": lambda: DataLoader(
        np.arange(7), 2, shuffle=True, generator=torch.Generator().manual_seed(5)
    ),
    "stream": lambda: DataLoader(Staying(), 2, seed=1),
    "mix": lambda: DataLoader(seqloader.mix([range(3), range(9, 13)], [1, 2]), 2, seed=1),
    **{
        f"BatchLimit {mode}": lambda mode=mode: BatchLimit(shuffled(), 3, mode)
        for mode in ("first", "repeat", "continue")
    },
    "DevicePrefetch": lambda: DevicePrefetch(DataLoader(np.arange(7), 2, num_workers=1), "cpu"),
    "limited pipeline": lambda: BatchLimit(numbers().shuffle().batch(2).epoch(2), 3),
    "prefetched pipeline": lambda: DevicePrefetch(numbers().shuffle().batch(2), "cpu"),
}

DATASETS = {
    "ArrayDataset": lambda: ArrayDataset(np.arange(8.0).reshape(4, 2), torch.arange(4)),
    "named ArrayDataset": lambda: ArrayDataset(
        x=np.arange(3), name=["a", "bb", ""], packed=seqloader.pack([[1], [2, 3], []])
    ),
    "Subset": lambda: data.Subset(ArrayDataset(np.arange(4)), [3, 1]),
    "pack": lambda: seqloader.pack(
        [{"text": "ab", "ids": np.arange(n), "n": None} for n in (1, 2)]
    ),
    "map": lambda: numbers().map(abs).zip(torch.arange(7)).starmap(operator.add),
    "random_map": lambda: numbers().random_map(operator.is_not, seed=4).epoch(2),
    "selections": lambda: numbers()[1:].gather([4, 0, 0, 2]).concat([5, 6]).shard(2, 1),
    "split": lambda: numbers().shuffle(seed=1).split([4, 3], seed=2)[1],
    "filter": lambda: numbers().filter(bool, progress=False),
    "mixed": lambda: seqloader.mix([numbers(), numbers().map(abs)], [1, 3], seed=2).epoch(1),
    "batch": lambda: numbers().batch(3).tensors(),
    "padded": lambda: Pipeline([[1], [2, 3], [4]]).batch(2, collate_fn=PadCollate(mask=True)),
    "prefetch": lambda: numbers().batch(3, drop_last=True).prefetch(1, "thread").map(sum),
    "seqtools": lambda: numbers().pipe(seqtools.smap, abs).pipe(seqtools.cycle, 9),
    "to_device": lambda: numbers().map(partial(seqloader.to_device, device="cpu")),
    "stages": lambda: seqloader.stages.smap(abs, seqloader.stages.shuffle(range(-3, 0))),
}


def used(loader):
    """It has finished one epoch, and been broken off in the next."""
    list(loader)
    list(islice(loader, 1))
    return loader


def loaded(make):
    (loader := make()).load_state_dict(used(make()).state_dict())
    return loader


def at_epoch(sampler):
    sampler.set_epoch(3)
    return sampler


def mapped(directory):
    np.save(directory / "array.npy", np.arange(12).reshape(6, 2))
    return seqloader.open_array(directory / "array.npy")


def objects(directory):
    """What is pickled. Each can be iterated."""
    samplers = {**SAMPLERS, "TokenBatchSampler": lambda: seqloader.TokenBatchSampler(LENGTHS, 8)}
    return {
        **{name: make() for name, make in DATASETS.items()},
        **{name: at_epoch(make()) for name, make in samplers.items()},
        **{f"used {name}": used(make()) for name, make in LOADERS.items()},
        **{f"loaded {name}": loaded(make) for name, make in LOADERS.items()},
        "varied pack": seqloader.pack([*map(varied, range(4)), Fraction(1, 3)]),
        "open_array": (array := mapped(directory)),
        "a view of open_array": ArrayDataset(array[1::2]),
        "CachedDataset": seqloader.cache(list(range(4)), directory / "cache", progress=False),
        "loader.pipeline": used(shuffled()).pipeline,
        "loader.pipeline with max_errors": DataLoader(range(4), 2, max_errors=1).pipeline,
        "huge shuffle": Pipeline(range(10**9)).shuffle()[:3],
    }


def contents(iterable):
    """Two passes, as text."""
    torch.manual_seed(0)
    if hasattr(iterable, "__iter__"):
        return repr([list(iterable), list(iterable)])
    return repr([iterable[index] for index in range(len(iterable))])
