"""Hypothesis strategies for samples. Each draws a function from an index to a sample."""

import random
from collections import OrderedDict, UserList, namedtuple

import numpy as np
import torch
from hypothesis import strategies as st

Pair = namedtuple("Pair", "left right")

SHAPES = st.sampled_from([(), (1,), (3,), (2, 3), (0,), (2, 0), (40, 120)])
NUMPY_DTYPES = st.sampled_from(
    ["bool", "uint8", "int16", "int64", "float16", "float32", "complex64"]
)
TORCH_DTYPES = st.sampled_from([torch.bool, torch.int32, torch.bfloat16, torch.float64])


def _array(shape, dtype, transposed):
    def make(index):
        array = np.asarray(np.random.random(shape) * 9 + index).astype(dtype)
        return array.T if transposed else array

    return make


def _tensor(shape, dtype):
    return lambda index: (torch.rand(shape) * 9 + index).to(dtype)


LEAVES = st.one_of(
    st.builds(_array, SHAPES, NUMPY_DTYPES, st.booleans()),
    st.builds(_tensor, SHAPES, TORCH_DTYPES),
    st.sampled_from(
        [
            lambda index: index,
            lambda index: index + random.random(),
            lambda index: index % 2 == 0,
            lambda index: index if index % 2 else index + 0.5,
            lambda index: True if index % 2 else index,
            lambda index: f"sample {index}",
            lambda index: bytes([index % 256]),
            lambda index: np.float32(index),
            lambda index: np.float64(index) if index % 2 else np.int8(index % 9),
            lambda index: np.uint8(index % 256),
            lambda index: range(index, index + 2),
        ]
    ),
)

CONTAINERS = [
    tuple,
    list,
    UserList,
    lambda parts: Pair(parts[0], parts[-1]),
    lambda parts: {f"key{n}": part for n, part in enumerate(parts)},
    lambda parts: OrderedDict(reversed(list(enumerate(parts)))),
]


def _contain(container, makers):
    return lambda index: container([make(index) for make in makers])


SAMPLES = st.recursive(
    LEAVES,
    lambda inner: st.builds(
        _contain, st.sampled_from(CONTAINERS), st.lists(inner, min_size=1, max_size=3)
    ),
    max_leaves=6,
)
