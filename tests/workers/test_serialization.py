"""Any picklable batch crosses from a worker."""

import enum
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from PIL import Image

import seqloader
from tests.support import Computed, assert_same, proc_file
from tests.versions import STRING_DTYPES


def cross(make):
    [batch] = seqloader.DataLoader(Computed(int, 1), num_workers=1, collate_fn=lambda _: make())
    return batch


def is_in_a_slot(address):
    maps = proc_file("self/maps").splitlines()
    spans = [line.split()[0].split("-") for line in maps if "memfd:seqloader" in line]
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


class Tagged(torch.Tensor):
    pass


BIG = torch.arange(60_000.0).reshape(2, 3, 100, 100)


@pytest.mark.parametrize(
    "value",
    [
        BIG.bfloat16(),
        BIG.to(torch.float8_e5m2),
        BIG[:, 1, ::2],
        BIG[0, 0, 0].expand(3, 100),
        BIG[1, 2, 3],
        (BIG * 1j).conj(),
        (BIG * 1j).conj().imag,
        torch.empty(0, 3, dtype=torch.int8),
        torch.empty(0, dtype=torch.uint16),
        torch.tensor(True),
        torch.ones(3, requires_grad=True) * 2,
        torch.nn.Parameter(torch.ones(3)),
        BIG.as_subclass(Tagged),
        BIG.numpy()[:, ::-1, ::3],
        BIG.numpy().astype(">f8"),
        np.array(3.5),
        np.empty((0, 2)),
        np.array(["a", "bc"]),
        *(np.array(["a", "bc" * 20], dtype) for dtype in STRING_DTYPES),
        np.array([{"a": 1}, None]),
        np.array([(1, 2.0)], [("id", "u1"), ("score", "f8")]),
        np.arange(3).astype("M8[s]"),
        np.ma.masked_equal([1, 2], 2),
        [f"sentence {n}" for n in range(20_000)],
        None,
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_arrive_unchanged(value):
    assert_same(cross(lambda: {"value": value}), {"value": value})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_tensors(layout):
    batch = cross(lambda: torch.eye(4).to_sparse(layout=layout))
    assert batch.layout == layout
    assert_same(batch.to_dense(), torch.eye(4))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    parts = [torch.ones(2, 3), torch.zeros(1, 3)]
    batch = cross(lambda: torch.nested.nested_tensor(parts, layout=layout))
    assert_same(list(batch.unbind()), parts)


def test_memory_layouts_are_kept():
    last = BIG.contiguous(memory_format=torch.channels_last)
    tensor, array = cross(lambda: (last, BIG.numpy().T))
    assert tensor.stride() == last.stride()
    assert array.flags.f_contiguous
    assert_same((tensor, array), (last, BIG.numpy().T))


def test_one_object_in_two_places_is_still_one():
    batch = cross(lambda: {"inputs": BIG, "labels": BIG})
    assert batch["inputs"] is batch["labels"]


def test_pil_images():
    picture = Image.effect_noise((300, 300), 50)
    assert cross(lambda: picture).tobytes() == picture.tobytes()


def test_large_leaves_inside_a_users_object_travel_through_the_slot():
    class Kind(enum.Enum):
        CAT = 1

    class Record:
        def __init__(self):
            self.kind, self.tensor, self.array = Kind.CAT, BIG.as_subclass(Tagged), BIG.numpy()
            self.tensor.tag = "kept"

    record = cross(Record)
    assert (type(record), record.kind, record.tensor.tag) == (Record, Kind.CAT, "kept")
    assert is_in_a_slot(record.tensor.data_ptr())
    assert is_in_a_slot(record.array.ctypes.data)
    assert_same(record.array, BIG.numpy())


def test_an_instance_of_a_class_that_has_since_been_redefined(monkeypatch):
    old = Tagged
    monkeypatch.setattr(sys.modules[__name__], "Tagged", type("Tagged", (), {}))
    assert type(cross(lambda: BIG.as_subclass(old))) is old


def test_a_view_of_a_huge_tensor_costs_only_its_own_bytes():
    assert cross(lambda: BIG[0, 0, 0].as_subclass(Tagged)).untyped_storage().nbytes() == 400


def test_a_reducer_registered_with_multiprocessing(monkeypatch):
    class Handle:
        def __reduce__(self):
            raise TypeError("only multiprocessing can send this")

    monkeypatch.setitem(ForkingPickler._extra_reducers, Handle, lambda _: (str, ("reduced",)))
    assert cross(Handle) == "reduced"
