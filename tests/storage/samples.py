"""Samples of every kind that can be stored."""

import dataclasses
import enum
from collections import OrderedDict, namedtuple
from pathlib import Path, PureWindowsPath

import numpy as np
import torch
from hypothesis import strategies as st
from PIL import Image
from torchvision import tv_tensors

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


class Side(enum.StrEnum):
    LEFT = "left"


def registered(index):
    """The fixture of format version 2 holds these."""
    return {
        "picture": Image.new("RGB", (2, 1), (index, 0, 9)),
        "boxes": boxes(index),
        "path": Path(f"{index}.jpg"),
        "by side": {Side.LEFT: torch.Size([index])},
    }


def boxes(count, format="XYWH"):
    corners = torch.arange(count * 4).reshape(count, 4)
    return tv_tensors.BoundingBoxes(corners, format=format, canvas_size=(20, 30 + count))


def exactly(value):
    """All that can be known of a value, but for a class only its name. It is fit for `==`."""
    name = type(value).__qualname__
    if isinstance(value, Image.Image):
        pixels = value.convert("RGBA").tobytes() if value.palette else None
        return value.tobytes(), value.mode, value.size, pixels, exactly(value.info)
    if isinstance(value, torch.Tensor):
        return name, value.dtype, value.shape, repr(value.tolist()), exactly(vars(value))
    if isinstance(value, np.ndarray | np.generic):
        parts = [exactly(value[field]) for field in value.dtype.names or ()]
        return name, str(value.dtype), value.shape, parts or value.tobytes()
    if isinstance(value, dict):
        return name, exactly(list(value.items()))
    if isinstance(value, list | tuple):
        return name, getattr(value, "_fields", None), list(map(exactly, value))
    return name, exactly(vars(value)) if dataclasses.is_dataclass(value) else repr(value)


def row_class(*fields):
    """A new class each time, as `DataFrame.itertuples()` makes."""
    return namedtuple("Row", fields)


class Doubling(Pair):
    def __new__(cls, left, right):
        return super().__new__(cls, [left, left], right)


ROWS = [row_class("x"), row_class("x"), row_class("y")]
TWINS = [dataclasses.make_dataclass("Twin", ["x"]) for _ in range(2)]
KEYS = ["a", "b", 1, True, 1.0, 0.0, -0.0, None]
DTYPES = ["u1", ">f4", "c8", "U2", "S2", "V3", "M8[s]", "m8[ms]", "i2,f4", np.dtype("u1,i4", True)]

shapes = st.lists(st.integers(0, 2), max_size=2).map(tuple)


def arrays_of(dtypes):
    """Arrays and scalars with any bits."""
    return st.sampled_from(list(map(np.dtype, dtypes))).flatmap(
        lambda dtype: st.builds(
            lambda shape, seed, as_scalar: _noise(dtype, shape, seed)[() if as_scalar else ...].T,
            shapes,
            st.integers(0, 9),
            st.booleans(),
        )
    )


def _noise(dtype, shape, seed):
    bits = np.random.default_rng(seed).integers(1, 100, (*shape, dtype.itemsize), np.uint8)
    return bits[..., 0].astype(dtype) if dtype.kind == "U" else bits.view(dtype)[..., 0]


plain_leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    st.complex_numbers(),
    st.text(st.characters(), max_size=3),
    st.binary(max_size=3),
    st.sampled_from([np.float16(2), np.bool_(1), np.str_("a"), np.datetime64("2020-02-02")]),
    arrays_of(DTYPES),
    st.builds(torch.ones, shapes, dtype=st.sampled_from([torch.bool, torch.bfloat16, torch.half])),
)
registered_leaves = st.one_of(
    st.sampled_from([Path("a/b"), PureWindowsPath("c:/d"), Side.LEFT, torch.Size([1, 2])]),
    st.builds(boxes, st.integers(0, 2), st.sampled_from(["XYXY", "XYWH"])),
    st.builds(torch.ones, shapes).map(tv_tensors.Mask),
    st.builds(Image.new, st.sampled_from(["1", "L", "RGBA", "I;16"]), st.just((3, 2)), st.just(1)),
    st.dictionaries(st.sampled_from([(1, 2), Side.LEFT, np.int8(1), np.nan]), st.integers(0, 9)),
)


def containers_of(inner):
    return st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(st.sampled_from(KEYS), inner, max_size=2),
        st.dictionaries(st.sampled_from("ab"), inner).map(OrderedDict),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner, inner),
        st.builds(lambda cls, value: cls(value), st.sampled_from(ROWS + TWINS), inner),
    )


def lists_of(leaves):
    """Any samples, or many of a few kinds that look alike, which is how values change places."""
    numbers = st.integers(0, 99)
    alike = st.one_of(
        st.lists(st.builds(lambda cls, n: cls(n), st.sampled_from(classes), numbers), min_size=4)
        for classes in (ROWS, TWINS, [lambda n, key=key: {key: n} for key in KEYS])
    )
    return st.lists(st.recursive(leaves, containers_of, max_leaves=6), max_size=7) | alike
