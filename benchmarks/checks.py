"""Telling whether two loaders give the same batches."""

import random
import zlib

import numpy as np
import torch
from torch.utils._pytree import tree_flatten


def seed_all(seed):
    for function in (random.seed, np.random.seed, torch.manual_seed):
        function(seed)


def summary_of_epoch(loader):
    """The containers, dtypes, shapes, strides and checksums of a seeded epoch's batches."""
    seed_all(0)
    return [
        (
            containers,
            [(t.dtype, t.shape, t.stride(), zlib.crc32(t.numpy().copy())) for t in tensors],
        )
        for tensors, containers in map(tree_flatten, loader)
    ]


def first_epoch(contestant):
    with contestant() as epoch:
        return summary_of_epoch(epoch())
