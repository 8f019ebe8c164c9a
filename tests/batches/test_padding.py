import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from seqloader import PadCollate, default_collate
from tests.support import TorchLoader, assert_same


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=4),
    st.sampled_from([(), (2,), (2, 3)]),
    st.sampled_from([torch.float32, torch.int16]),
    st.sampled_from(["left", "right"]),
    st.booleans(),
    st.booleans(),
)
def test_it_pads_as_pad_sequence_does(lengths, inner, dtype, side, batch_first, as_arrays):
    tensors = [(torch.rand(length, *inner) * 9).to(dtype) for length in lengths]
    samples = [tensor.numpy() for tensor in tensors] if as_arrays else tensors
    expected = pad_sequence(tensors, batch_first, -1, side)
    assert_same(PadCollate(-1, side, batch_first)(samples), expected)


def test_nested_fields_in_either_loader(make_loader):
    samples = [
        {"text": ([1, 2, 3], "a"), "audio": [np.ones(1, "f4")], "label": 0},
        {"text": ([], "b"), "audio": [np.array([])], "label": 1},
    ]
    expected = {
        "text": [torch.tensor([[1, 2, 3, 0], [0, 0, 0, 0]]), ("a", "b")],
        "audio": [torch.tensor([[1.0, 0], [0, 0]])],
        "label": torch.tensor([0, 1]),
    }
    for loader in (make_loader, TorchLoader):
        assert_same(list(loader(samples, 2, collate_fn=PadCollate(multiple_of=2))), [expected])


@pytest.mark.parametrize("other", [np.ones((3, 4)), np.ones((3, 2), "f4"), np.array(1.0)])
def test_only_the_first_axis_may_differ(other):
    with pytest.raises(RuntimeError, match="pads only the first axis"):
        PadCollate()([np.ones((1, 2)), other])


@pytest.mark.parametrize(("value", "dtype"), [(-100, "u1"), (0.5, "i8"), (2, "?"), (np.nan, "i4")])
def test_a_pad_value_that_the_dtype_would_distort(value, dtype):
    with pytest.raises(ValueError, match="does not fit"):
        PadCollate(value)([np.ones(1, dtype), np.ones(2, dtype)])


@pytest.mark.parametrize(
    "options", [{"pad_value": "0"}, {"side": "top"}, {"batch_first": 1}, {"multiple_of": 0}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PadCollate(**options)


def test_it_can_be_registered_for_one_type():
    class Tokens(list):
        pass

    default_collate.register(Tokens, PadCollate())
    assert default_collate([{"ids": Tokens([1])}, {"ids": Tokens([])}])["ids"].tolist() == [
        [1],
        [0],
    ]
