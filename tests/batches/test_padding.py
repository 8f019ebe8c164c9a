from collections import namedtuple
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from seqloader import PadCollate, default_collate
from seqloader.workers.serialization import Arena
from seqloader.workers.shared_memory import Segment
from tests.storage.samples import Pair
from tests.support import TorchLoader, assert_same
from tests.versions import needs_torch


@needs_torch("2.5")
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


def test_vectors_are_read_by_value_whatever_their_layout():
    vectors = [np.arange(2), np.arange(6)[::2], np.arange(2, dtype=">i8")]
    for pair in permutations(vectors, 2):
        expected = pad_sequence([torch.tensor(each.tolist()) for each in pair], batch_first=True)
        assert_same(PadCollate()(pair), expected)
    with pytest.raises(RuntimeError, match="pads only the first axis"):
        PadCollate()([np.ones(2), np.ones((2, 1))])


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


@pytest.mark.parametrize("make", [torch.ones, lambda *shape: np.ones(shape, ">f4")])
def test_long_sequences_are_padded_alike(make):
    padded = PadCollate(7, "left", False)([make(5000, 2), make(4999, 2)])
    assert_same(padded[:2], torch.tensor([[[1.0, 1], [7, 7]], [[1, 1], [1, 1]]]))


def test_gradients_and_odd_dtypes_are_kept():
    weights = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    PadCollate()([weights, weights[:1]]).sum().backward()
    assert weights.grad.tolist() == [2, 1]


def test_an_empty_list_may_stand_for_an_array():
    assert PadCollate()([[], np.ones((1, 2), "i1")]).tolist() == [[[0, 0]], [[1, 1]]]
    assert PadCollate(mask=True)([[], []])[1].shape == (2, 0)


def test_options_for_each_field(make_loader):
    samples = [{"in": Pair([1, 2], [3, 4]), "out": [5, 6]}, {"in": Pair([1], [3]), "out": [5]}]
    collate = PadCollate(
        pad_value={"out": -100},
        side={"in": {"right": "left"}},
        batch_first={"in": (False, True)},
    )
    expected = {
        "in": Pair(torch.tensor([[1, 1], [2, 0]]), torch.tensor([[3, 4], [0, 3]])),
        "out": torch.tensor([[5, 6], [5, -100]]),
    }
    assert_same(list(make_loader(samples, 2, collate_fn=collate)), [expected])


def test_lengths_and_masks():
    padded, lengths = torch.tensor([[5, 6], [0, 7]]), torch.tensor([2, 1])
    both = PadCollate(side="left", lengths=True, mask=True)
    assert_same(both([([5, 6], 2), ([7], 1)]), [(padded, lengths, padded > 0), lengths])
    samples = [{"ids": [5, 6], "n": 2}, {"ids": [7], "n": 1}]
    expected = {"ids": padded, "ids_lengths": lengths, "ids_mask": padded > 0, "n": lengths}
    assert_same(both(samples), expected)
    named = PadCollate(batch_first=False, multiple_of=3, mask={"ids": "attention_mask"})(samples)
    assert named["attention_mask"].tolist() == [[True, True], [True, False], [False, False]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_value": {"lables": -100}}, r"'lables'.* fields are \['ids', 'labels'\]"),
        ({"side": ("left",)}, "does not match"),
        ({"pad_value": {"ids": {"inner": 1}}}, r'(?s)pad_value.*field \["ids"\]'),
        ({"mask": {"ids": "labels"}}, "is taken"),
        ({"pad_value": -1e9}, r'(?s)does not fit.*float16.*field \["ids"\]'),
    ],
)
def test_options_that_do_not_suit_the_sample(options, message):
    with pytest.raises(ValueError, match=message):
        PadCollate(**options)([{"ids": np.ones(1, "f2"), "labels": [1]}])


@pytest.mark.parametrize("length", [3, 30_000])
@pytest.mark.parametrize("make", [torch.ones, np.ones, lambda n: [1] * n])
def test_it_writes_straight_into_the_slot(make, length):
    arena = Arena(Segment.create(1 << 20))
    [padded] = PadCollate().collate_into([(make(length),), (make(1),)], arena)
    assert padded.data_ptr() == arena.segment.address
    assert padded.sum() == length + 1


@pytest.mark.parametrize("dtypes", list(permutations([torch.int32, torch.int64, torch.float32], 2)))
def test_dtypes_are_never_mixed(dtypes):
    with pytest.raises(RuntimeError, match="dtype of a field must agree"):
        PadCollate()([torch.ones(2, dtype=dtype) for dtype in dtypes])


def test_lists_that_it_cannot_pad_are_named():
    with pytest.raises(RuntimeError, match=r'(?s)lists of numbers.*field \["words"\]'):
        PadCollate()([{"words": ["a"]}, {"words": ["a", "b"]}])
    assert PadCollate()([[1], np.array([1, 2])]).tolist() == [[1, 0], [1, 2]]


def test_dates_and_rows_of_strings_are_stacked_beside_what_is_padded():
    days, words = np.arange(2).astype("M8[D]"), np.array(["a", "bc"])
    padded, *stacked = PadCollate()([([1], days, words), ([2, 3], days, words)])
    assert padded.tolist() == [[1, 0], [2, 3]]
    assert [each.tolist() for each in stacked] == [[days.tolist()] * 2, [["a", "bc"]] * 2]


@pytest.mark.parametrize("length", [2, 30_000])
@pytest.mark.parametrize("dtype", [torch.int64, np.int32, torch.float32, torch.bfloat16])
def test_a_dtype_is_applied_before_the_pad_value(dtype, length):
    samples = [np.full(length, 200, "u2"), np.array([7], "u1")]
    padded = PadCollate(-100, dtype=dtype)(samples)
    assert padded.dtype == (torch.int32 if dtype is np.int32 else dtype)
    assert padded[:, :2].tolist() == [[200, 200], [7, -100]]
    assert PadCollate(dtype=dtype)([[1, 2], []]).dtype == padded.dtype


def test_a_dtype_for_each_field():
    samples = [{"ids": np.ones(n, "u2"), "wave": np.ones(n), "y": np.int8(n)} for n in (1, 2)]
    batch = PadCollate(dtype={"ids": torch.int64, "y": torch.int64})(samples)
    assert [each.dtype for each in batch.values()] == [torch.int64, torch.float64, torch.int64]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([300], torch.uint8),
        (np.array([-1], "i2"), torch.uint16),
        (np.array([2**63], "u8"), torch.int64),
        ([30_001], torch.float16),
        ([2], torch.bool),
        ([1.0], torch.int64),
        (np.ones(1, "c8"), torch.float64),
    ],
)
def test_a_dtype_that_would_change_a_value(values, dtype):
    with pytest.raises(ValueError, match="cannot hold"):
        PadCollate(dtype=dtype)([values])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("axis", "shapes"),
    [
        (-1, [(1, 3), (1, 5), (1, 0)]),
        (1, [(2, 3, 2), (2, 1, 2)]),
        (-2, [(3, 2), (1, 2)]),
        ((1, 2), [(3, 2, 5), (3, 3, 1)]),
        ((0, 1), [(2, 5, 3), (3, 1, 3)]),
        ((0,), [(2,), (3,)]),
    ],
)
def test_other_axes_are_padded_as_numpy_would(axis, shapes, side):
    arrays = [np.arange(1, 1 + np.prod(shape)).reshape(shape) for shape in shapes]
    axes = np.atleast_1d(axis) % len(shapes[0])
    whole = np.max(shapes, axis=0)
    whole[axes] += whole[axes] % 2
    gaps = [[(n, 0) if side == "left" else (0, n) for n in whole - shape] for shape in shapes]
    expected = torch.tensor(np.stack(list(map(np.pad, arrays, gaps))))
    collate = PadCollate(0, side, multiple_of=2, axis=axis, lengths=True, mask=True)
    padded, lengths, mask = collate.collate_into(arrays, Arena(Segment.create(1 << 16)))
    assert_same(padded, expected)
    assert lengths.tolist() == np.take(shapes, axis, axis=1).tolist()
    others = tuple(n + 1 for n in range(len(whole)) if n not in axes)
    assert mask.tolist() == (expected.numpy() > 0).any(axis=others).tolist()


def test_a_tuple_of_axes_is_for_every_field_and_a_list_for_each():
    samples = [(torch.ones(3, n, 4 - n), torch.ones(n, 4 - n)) for n in (1, 2)]
    assert [x.shape for x in PadCollate(axis=(-2, -1))(samples)] == [(2, 3, 2, 3), (2, 2, 3)]
    samples = [(torch.ones(1, n), [1] * n) for n in (1, 2)]
    assert [x.shape for x in PadCollate(axis=[1, 0])(samples)] == [(2, 1, 2), (2, 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": 2}, "does not suit a field of shape"),
        ({"axis": (1, -1)}, "once each"),
        ({"axis": 1, "batch_first": False}, "batch_first=False"),
        ({"axis": "last"}, "axis must be"),
        ({"dtype": "long"}, "dtype must be"),
    ],
)
def test_axes_and_dtypes_that_make_no_sense(options, message):
    with pytest.raises(ValueError, match=message):
        PadCollate(**options)([np.ones((1, 2))])


@pytest.mark.parametrize("name", ["attention_mask", "decoder_attention_mask", "completion_mask"])
def test_a_value_for_all_fields_does_not_fill_a_mask(name):
    samples = [{"input_ids": [5] * n, name: [1] * n} for n in (1, 2)]
    for collate in (PadCollate(), PadCollate(1), PadCollate({"input_ids": 1})):
        assert collate(samples)[name].tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("pad_value", "expected"),
    [(0, -100), (3, -100), ({"ids": 3}, -100), (-1, -1), ({"labels": 0}, 0), ((3, 4), 4)],
)
def test_labels_are_padded_to_be_ignored_unless_a_value_is_chosen(pad_value, expected):
    sample = namedtuple("Sample", "ids labels")([5], [6])
    collate = PadCollate(pad_value, multiple_of=2)
    assert collate([sample]).labels.tolist() == [[6, expected]]
    if not isinstance(pad_value, tuple):
        assert collate([sample._asdict()])["labels"].tolist() == [[6, expected]]


@pytest.mark.parametrize(
    "labels", [np.ones(1, np.uint16), torch.ones(1, dtype=torch.uint8), [True]]
)
def test_labels_that_cannot_hold_the_padding_are_widened(labels):
    assert_same(
        PadCollate(multiple_of=2)([{"labels": labels}]), {"labels": torch.tensor([[1, -100]])}
    )
    with pytest.raises(ValueError, match="-100 does not fit"):
        PadCollate(dtype=torch.uint8)([{"labels": labels}])


def test_what_lies_within_labels_is_padded_as_usual():
    for wrap in (lambda boxes: {"boxes": boxes}, lambda boxes: [{"boxes": boxes}]):
        batch = PadCollate(multiple_of=2)([{"labels": wrap([7])}])
        assert_same(batch, {"labels": wrap(torch.tensor([[7, 0]]))})
