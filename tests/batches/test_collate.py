import dataclasses
from collections import UserDict, defaultdict, deque
from types import MappingProxyType

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

import seqloader
from seqloader import default_collate
from tests.structures import SAMPLES
from tests.support import Computed, assert_epochs_match_torch, assert_same
from tests.versions import STRING_DTYPES


@given(SAMPLES, st.integers(1, 5))
def test_any_structure_collates_as_in_torch(make_sample, count):
    samples = [make_sample(index) for index in range(count)]
    assert_same(default_collate(samples), data.default_collate(samples))


@pytest.mark.parametrize(
    "samples",
    [
        [1, 2.5],
        [2.5, 1],
        [True, 2],
        [np.uint16(1), np.uint16(2)],
        [np.float64(1), 2.0],
        [np.ones(2, "f4"), np.ones(2, "f8")],
        [np.ones(2, "i8"), np.ones(2, "f2")],
        [np.ones(2, "f8"), [1.0, 2.0]],
        [np.ones(2), torch.ones(2)],
        [np.array(1.5), np.array(2.5)],
        [np.ones(2, "i8"), np.ones(2, "f8")],
        [np.arange(2), np.arange(4)[::2]],
        [np.arange(4).reshape(2, 2), np.arange(4).reshape(2, 2).T],
        [np.ones((2, 0))] * 2,
        [np.arange(600), np.arange(600) + 1],
        [torch.ones(2, requires_grad=True)] * 2,
        [np.str_("a"), np.str_("b")],
        [{"a": 1}, {"a": 2, "extra": 3}],
        [defaultdict(list, a=1), defaultdict(list, a=2)],
        [UserDict(a=1), UserDict(a=2)],
        [MappingProxyType({"a": 1})] * 2,
        [deque([1, "x"]), deque([2, "y"])],
        [(), ()],
    ],
)
def test_edge_cases_collate_as_in_torch(samples):
    assert_same(default_collate(samples), data.default_collate(samples))


@pytest.mark.parametrize(
    "samples",
    [
        [None],
        [1j],
        [1, None],
        [2**70, 1],
        [np.array([None])],
        [np.ones(2), np.ones(3)],
        [np.ones(1), np.ones(3), np.ones(2)[:0]],
        [np.ones((2, 2)), np.ones((2, 3))],
        [np.ones(2), np.array(1.0)],
        [np.ones((2, 3)), np.ones((3, 2))],
        [np.ones(2), np.ones((2, 1))],
        [np.ones(2), np.ones(1), np.ones(3)],
        [[1], [1, 2]],
        [{"a": 1}, {"b": 1}],
        [torch.ones(2).to_sparse()],
    ],
)
def test_what_torch_refuses_is_refused_with_the_same_type(samples):
    with pytest.raises(Exception) as theirs:  # noqa: PT011
        data.default_collate(samples)
    with pytest.raises(theirs.type):
        default_collate(samples)


def test_flipped_arrays_collate():
    assert default_collate([np.arange(3)[::-1]] * 2).tolist() == [[2, 1, 0]] * 2


@dataclasses.dataclass(frozen=True)
class Example:
    pixels: np.ndarray
    name: str
    size: int = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "size", len(self.pixels))


def test_dataclasses(make_loader):
    [batch] = make_loader([Example(np.ones(3), "a"), Example(np.zeros(3), "b")], 2)
    assert type(batch) is Example
    assert (batch.pixels.shape, batch.name, batch.size.tolist()) == ((2, 3), ["a", "b"], [3, 3])


def test_a_registered_type_is_collated_at_any_depth(make_loader):
    class Box:
        def __init__(self, width):
            self.width = width

    default_collate.register(Box, lambda boxes: Box(default_collate([b.width for b in boxes])))
    [batch] = make_loader(Computed(lambda i: {"boxes": [Box(i)]}, 3), 3)
    assert type(batch["boxes"][0]) is Box
    assert batch["boxes"][0].width.tolist() == [0, 1, 2]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("key", [torch.Tensor, np.ndarray, int, tuple, np.int64, type(None)])
@pytest.mark.parametrize(
    "dataset",
    [
        data.TensorDataset(torch.ones(4, 2)),
        data.StackDataset(np.ones((4, 2)), np.arange(4)),
        Computed(lambda i: {"a": np.ones(2), "b": (i, True), "c": torch.ones(2)}, 4),
    ],
    ids=["tensors", "arrays", "computed"],
)
def test_torchs_collate_map_is_honoured(torch_collate_map, workers, key, dataset):
    torch_collate_map[key] = lambda batch, *, collate_fn_map: f"{len(batch)} of {type(batch[0])}"
    assert_epochs_match_torch(dataset, 1, batch_size=2, num_workers=workers)


def test_it_works_as_torchs_collate_fn():
    loader = data.DataLoader(range(4), 2, num_workers=1, collate_fn=seqloader.default_collate)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_dates_of_several_units_get_the_finest_or_an_error():
    days, moment = np.datetime64("2020-01-02"), np.datetime64(5, "ns")
    batch = default_collate([days, moment, np.datetime64("NaT", "D")])
    assert_same(batch, np.array([days, moment, "NaT"], "M8[ns]"))
    with pytest.raises(OverflowError, match=r"3000-01-01 does not fit|Overflow when converting"):
        default_collate([np.datetime64("3000-01-01"), moment])


@pytest.mark.parametrize("dtype", ["U", *STRING_DTYPES, object])
def test_rows_of_strings_are_stacked_whole(dtype):
    rows = [["a", "b"], ["longer", ""]]
    assert_same(default_collate([np.array(row, dtype) for row in rows]), np.array(rows, dtype))


@pytest.mark.parametrize(
    "samples",
    [
        [np.array(["a"]), np.array([1])],
        [np.timedelta64(1, "s"), 1],
        [np.ma.array(["a"], mask=True)] * 2,
    ],
)
def test_numpy_is_not_left_to_convert_what_it_stacks(samples):
    with pytest.raises(TypeError, match="plain arrays of one kind"):
        default_collate(samples)
