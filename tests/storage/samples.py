"""Samples of every kind that can be stored."""

import dataclasses
from collections import OrderedDict, namedtuple

import numpy as np
import torch
from hypothesis import strategies as st

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    corners: object
    label: object


def varied(index):
    """The fixture of format version 1 holds five of these, so they must not change."""
    return {
        "image": np.full((2, 3), index, np.uint8),
        "half": torch.full((2,), index, dtype=torch.bfloat16),
        "tokens": torch.arange(index % 3),
        "grid": np.ones((index % 2, index % 3), ">f4"),
        "name": "é" * index,
        "raw": b"\0" * index,
        "maybe": None if index % 2 else index / 2,
        "boxes": [Box([n, n + 1], np.int16(n)) for n in range(index % 3)],
        7: Pair(bool(index % 2), (index, None)),
    }


shapes = st.lists(st.integers(0, 2), max_size=2).map(tuple)
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.complex_numbers(allow_nan=False),
    st.text(st.characters(), max_size=3),
    st.binary(max_size=3),
    st.sampled_from([np.float16(2), np.bool_(1), np.str_("a"), np.datetime64("2020-02-02")]),
    st.builds(np.ones, shapes, st.sampled_from(["u1", ">f4", "U2", "M8[s]", "i2,f4"])),
    st.builds(torch.ones, shapes, dtype=st.sampled_from([torch.bool, torch.bfloat16, torch.half])),
)
samples = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(st.sampled_from(["a", "b", 1, None]), inner, max_size=2),
        st.dictionaries(st.sampled_from("ab"), inner).map(OrderedDict),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner, inner),
    ),
    max_leaves=6,
)
