import dataclasses
from collections import UserDict
from collections.abc import Mapping, MutableMapping

import numpy as np
import pytest
import torch

from seqloader import DevicePrefetch, into_tensors, pin_memory, to_device, to_numpy
from tests.storage.samples import Box
from tests.structures import Pair
from tests.support import assert_same


@dataclasses.dataclass
class Holder:
    content: object


def nest(leaf):
    return {"a": (leaf, "text", None), "b": [Pair(leaf, 3)], "c": Holder(leaf)}


def test_into_tensors_keeps_containers_and_shares_memory():
    array = np.arange(3)
    converted = into_tensors(nest(array))
    array[0] = 9
    assert_same(converted, nest(torch.tensor([9, 1, 2])))


@pytest.mark.parametrize(
    "array",
    [np.arange(3.0)[::-1], np.array([2, 1, 0], ">f8"), np.broadcast_to(np.array([2.0, 1, 0]), 3)],
    ids=["flipped", "big-endian", "read-only"],
)
def test_into_tensors_copies_what_torch_cannot_share(array):
    assert_same(into_tensors(array), torch.tensor([2.0, 1.0, 0.0], dtype=torch.float64))


def test_into_tensors_on_scalars_records_and_text():
    assert_same(into_tensors(np.float32(2)), torch.tensor(2.0))
    records = np.array([(1, 2.0), (3, 4.0)], [("id", "u1"), ("score", "f4")])
    expected = {"id": torch.tensor([1, 3], dtype=torch.uint8), "score": torch.tensor([2.0, 4.0])}
    assert_same(into_tensors(records), expected)
    for leaf in (np.array(["a"]), np.str_("a"), np.array([None]), np.datetime64("2020")):
        assert into_tensors(leaf) is leaf


def test_the_loader_converts_registered_types_and_no_others(make_loader):
    class Mask:
        def __init__(self, bits):
            self.bits = bits

    into_tensors.register(Mask, lambda mask: into_tensors(mask.bits))
    [batch] = make_loader(range(2), 2, collate_fn=lambda s: (Mask(np.array(s)), np.array(s)))
    assert_same(batch, (torch.tensor([0, 1]), np.array([0, 1])))


def test_pin_memory_asks_objects_to_pin_themselves():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    class Foreign:
        pass

    pin_memory.register(Foreign, lambda _: "registered")
    assert_same(pin_memory(nest(Pinnable())), nest("pinned"))
    assert_same(pin_memory(nest(Foreign())), nest("registered"))


@pytest.mark.gpu
def test_pin_memory_pins_tensors():
    assert pin_memory(nest(torch.ones(2)))["c"].content.is_pinned()


def test_to_device_casts_only_floating_leaves_and_keeps_containers():
    records = np.array([(1, 2.5)], [("id", ">i4"), ("score", "f8")])
    batch = Pair(Box(np.ones(1, "f4"), torch.ones(1, dtype=torch.complex64)), (records, "a", 0.5))
    fields = {"id": torch.tensor([1], dtype=torch.int32), "score": torch.tensor([2.5]).half()}
    expected = Pair(Box(torch.ones(1).half(), batch.left.label), (fields, "a", 0.5))
    assert_same(to_device(batch, "cpu", torch.half), expected)
    assert to_device(batch, "meta").right[0]["id"].is_meta


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)], enforce_sorted=False)
    moved = to_device(packed, "meta", torch.half)
    assert [part.is_meta for part in moved] == [True, False, True, True]
    assert moved.data.dtype is torch.half


def test_to_numpy():
    batch = Pair(torch.ones(1, requires_grad=True), [torch.ones(1).bfloat16(), None])
    assert_same(to_numpy(batch), Pair(np.ones(1, "f4"), [np.ones(1, "f4"), None]))


def test_users_add_their_own_types():
    class Graph:
        pass

    to_device.register(Graph, lambda graph, device: device)
    to_numpy.register(Graph, lambda graph: "converted")
    assert list(DevicePrefetch([[Graph()]], "meta")) == [[torch.device("meta")]]
    assert to_numpy([Graph()]) == ["converted"]


def test_a_mapping_that_wraps_a_dict_is_left_as_it_was():
    class Record(MutableMapping):
        def __init__(self, **fields):
            self.fields = fields

        def __getitem__(self, key):
            return self.fields[key]

        def __setitem__(self, key, value):
            self.fields[key] = value

        def __delitem__(self, key):
            del self.fields[key]

        def __iter__(self):
            return iter(self.fields)

        def __len__(self):
            return len(self.fields)

    converted = into_tensors(record := Record(x=np.ones(2)))
    assert (type(converted), type(converted["x"])) == (Record, torch.Tensor)
    assert type(record["x"]) is np.ndarray


class MovesInPlace:
    """Like PyG's `Batch`: its tensors lie in a store, and its `to` takes no dtype."""

    def __init__(self):
        self.store = {"x": torch.ones(1), "edges": torch.arange(2)}
        self.owner = self

    def to(self, device):
        self.store.update({name: value.to(device) for name, value in self.store.items()})
        return self


def test_an_object_moves_itself_and_is_cast_on_a_copy():
    graph = MovesInPlace()
    [moved] = DevicePrefetch([nest(graph)], "meta", dtype=torch.half)
    kinds = [(value.device.type, value.dtype) for value in moved["c"].content.store.values()]
    assert kinds == [("meta", torch.half), ("meta", torch.int64)]
    assert_same(graph.store, MovesInPlace().store)


def test_a_containers_own_to_decides_where_its_tensors_go():
    class Padded(Pair):
        def to(self, device):
            return Padded(self.left.to(device), self.right)

    moved = to_device(Padded(torch.ones(1), [torch.ones(1), np.ones(1)]), "meta")
    assert [each.is_meta for each in (moved.left, *moved.right)] == [True, False, True]
    assert to_device(Mail("someone"), "meta") == Mail("someone")


@dataclasses.dataclass
class Mail:
    to: str = ""


def test_a_to_that_fails_says_what_to_do():
    class Length:
        def to(self, unit):
            raise KeyError(unit)

    with pytest.raises(KeyError, match=r"to_device\.register"):
        to_device(Length(), "meta")


class IteratesValues(UserDict):
    def __iter__(self):
        return iter(self.data.values())

    def __copy__(self):
        return type(self)(self.data)


class WithKeys(IteratesValues):
    def keys(self):
        return self.data.keys()


class WithItems(IteratesValues):
    def items(self):
        return self.data.items()


class OnADevice(UserDict):
    """Like a `TensorDict`, which moves whatever is put in it to its own device."""

    device = "cpu"

    def __setitem__(self, key, value):
        self.data[key] = torch.empty_like(value, device=self.device)

    def to(self, device):
        moved = OnADevice()
        moved.device = device
        moved.update(self)
        return moved


@pytest.mark.parametrize("cls", [WithKeys, WithItems, OnADevice])
def test_any_mapping_is_moved(cls):
    moved = to_device(batch := cls({"x": torch.ones(2)}), "meta", torch.half)
    assert (type(moved), moved["x"].is_meta, moved["x"].dtype) == (cls, True, torch.half)
    assert batch["x"].is_cpu


def test_a_mapping_that_is_made_from_fields_becomes_a_dict():
    class Fields(Mapping):
        def __init__(self, x=None, y=None):
            self.x, self.y = x, y

        def __getitem__(self, key):
            return vars(self)[key]

        def __iter__(self):
            return iter("xy")

        def __len__(self):
            return 2

    moved = to_device(Fields(torch.ones(1), torch.ones(2)), "meta")
    assert [(len(each), each.is_meta) for each in moved.values()] == [(1, True), (2, True)]


def test_a_dict_whose_items_are_its_attributes_is_moved_as_both():
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    moved = to_device(batch := Attributes(x=torch.ones(1)), "meta")
    assert moved.x is moved["x"]
    assert (moved.x.is_meta, batch.x.is_meta) == (True, False)


def test_a_mapping_with_slots_is_left_as_it_was():
    class Slotted(UserDict):
        __slots__ = ("data",)

        def __copy__(self):
            clone = Slotted()
            clone.data = self.data
            return clone

    moved = to_device(batch := Slotted(x=torch.ones(1)), "meta")
    assert (moved["x"].is_meta, batch["x"].is_meta) == (True, False)
