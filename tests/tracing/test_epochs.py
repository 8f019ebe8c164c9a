"""A trace is kept for later epochs while it holds, and never keeps much data from being freed."""

import copy
import gc
import pickle
import tracemalloc
import weakref

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, SubsetRandomSampler
from torchvision import transforms

import seqloader
from seqloader.reading.tracing import reuse
from tests.support import assert_matches_torch, assert_same
from tests.tracing.checks import assert_reads_like_torch, assert_traced, dataset_of, is_traced


class Rows:
    def __init__(self, x, transform=None):
        self.x, self.transform = x, transform

    def __len__(self):
        return 12

    def __getitem__(self, i):
        return self.transform(self.x[i]) if self.transform else self.x[i]


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], reuse.traced_table
    monkeypatch.setattr(reuse, "traced_table", lambda *a: made.append(1) or trace(*a))
    return made


@pytest.mark.parametrize("transform", [None, np.sort], ids=["traced", "stopped"])
@pytest.mark.parametrize(
    "batches", [seqloader.DataLoader, lambda d, n: seqloader.Pipeline(d).batch(n)]
)
def test_a_small_dataset_is_traced_once(batches, transform, traces):
    epochs = batches(Rows(np.ones((12, 3)), transform), 4)
    for _ in range(3):
        list(epochs)
    assert len(traces) == 1


def test_a_copy_of_a_loader_reads_its_own_dataset():
    list(loader := seqloader.DataLoader(Rows(np.zeros(12)), 12))
    for clone in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        clone.dataset.x += 1
        assert_same(list(clone), [torch.ones(12, dtype=torch.float64)])


def test_large_data_that_the_dataset_drops_is_freed():
    dataset = Rows(np.zeros((12, 10_000_000), np.uint8), lambda row: row[:2])
    list(loader := seqloader.DataLoader(dataset, 4))
    data, dataset.x = weakref.ref(dataset.x), None
    assert data() is None
    assert len(loader) == 3


def test_a_dropped_hdf5_file_can_be_written_again(tmp_path):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file["x"] = np.arange(12)
    list(loader := seqloader.DataLoader(Rows(h5py.File(path)["x"]), 4))
    loader.dataset.x = None
    with h5py.File(path, "w") as file:
        assert not file.keys()


@pytest.mark.parametrize("transform", [None, np.sort], ids=["traced", "stopped"])
@pytest.mark.parametrize("batch_size", [4, 12])
def test_a_dataset_goes_with_its_loader(transform, batch_size):
    gc.disable()
    try:
        list(loader := seqloader.DataLoader(Rows(np.ones((12, 3)), transform), batch_size))
        dataset = weakref.ref(loader.dataset)
        del loader
        assert dataset() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "patch",
    [
        lambda d, m: m.setattr(
            transforms.ToTensor, "__call__", lambda _, x: torch.tensor(x[None]).float()
        ),
        lambda d, m: m.setattr(torch.Tensor, "div_", torch.Tensor.mul_),
        lambda d, m: m.setattr(torch.Tensor, "double", torch.Tensor.float),
        lambda d, m: d.transform.transforms[1].register_forward_hook(lambda *given: -given[2]),
    ],
)
def test_a_patch_between_epochs_shows(patch):
    def scenario(loader_class):
        steps = [transforms.ToTensor(), transforms.Normalize([0.2], [0.3]), lambda x: x.double()]
        pixels = np.arange(12 * 4, dtype=np.uint8).reshape(12, 2, 2)
        loader = loader_class(Rows(pixels, transforms.Compose(steps)), 4)
        before = list(loader)
        with pytest.MonkeyPatch.context() as monkeypatch:
            patch(loader.dataset, monkeypatch)
            return before, list(loader)

    assert_matches_torch(scenario)


def test_a_file_that_the_first_batch_opens_is_then_read_by_the_batch(tmp_path, monkeypatch):
    np.save(path := tmp_path / "x.npy", np.arange(12))

    def getitem(self, i):
        if self.file is None:
            self.file = np.load(path)
        return self.file[i]

    next(batches := iter(seqloader.DataLoader(dataset_of(getitem, 12, file=None), 4)))
    monkeypatch.delattr(seqloader.stages.collator.Collator, "collate")
    assert [batch.tolist() for batch in batches] == [[4, 5, 6, 7], [8, 9, 10, 11]]


def test_a_dataset_whose_length_raises_is_read_by_its_sampler():
    dataset = dataset_of(lambda self, i: i, None)
    assert [batch.tolist() for batch in seqloader.DataLoader(dataset, 2, sampler=[3, 1])] == [
        [3, 1]
    ]


def by_type_of_index(self, i):
    return self.x[i] * i, i / 2, int(isinstance(i, int))


KEYS = {"int": [5, 1, 9, 3], "numpy": np.array([5, 1, 9, 3]), "tensor": torch.tensor([5, 1, 9, 3])}


@pytest.mark.parametrize(
    "keys",
    [*KEYS.values(), [5, np.int64(1), 9, 3], np.int32([5, 1, 9, 3])],
    ids=[*KEYS, "mixed", "int32"],
)
@pytest.mark.parametrize(
    "way", ["sampler", "random sampler", "Subset", "Subset of a concatenation"]
)
def test_the_type_of_the_index_is_the_samplers(keys, way):
    def build():
        dataset = dataset_of(by_type_of_index, 12, x=torch.ones(12, 2, dtype=torch.int16))
        dataset = ConcatDataset([dataset, dataset]) if "concat" in way else dataset
        return Subset(dataset, keys) if "Subset" in way else dataset

    sampler = {"sampler": keys, "random sampler": SubsetRandomSampler(keys)}.get(way)
    assert_reads_like_torch(build, batch_size=1, sampler=sampler)


@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
def test_a_subset_is_traced_whatever_holds_its_indices(keys):
    list(loader := seqloader.DataLoader(Subset(Rows(np.ones((12, 3))), keys), 2))
    assert_traced(loader)


def test_many_parts_are_not_traced_one_by_one(traces):
    loader = seqloader.DataLoader(ConcatDataset(Rows(np.ones(12)) for _ in range(300)), 4)
    assert len(list(loader)) == 900
    assert not traces
    assert not is_traced(loader)


def test_a_large_dataset_is_not_traced_for_each_of_many_quick_looks(traces, monkeypatch):
    monkeypatch.setattr(reuse, "_QUICK_SECONDS", 60)
    loader = seqloader.DataLoader(Rows(np.zeros((12, 10_000_000), np.uint8), lambda x: x[:2]), 4)
    for _ in range(10):
        next(iter(loader))
    assert len(traces) == 3


@pytest.mark.parametrize(("batch_size", "expected"), [(8, False), (16, True)])
def test_parts_are_traced_only_if_a_batch_takes_enough_rows_of_each(batch_size, expected):
    dataset = ConcatDataset(Rows(np.ones(12)) for _ in range(4))
    assert is_traced(seqloader.DataLoader(dataset, batch_size)) == expected


@pytest.mark.parametrize("part", [lambda x: x[5:7], lambda x: torch.from_numpy(x).T[0, 5:7]])
def test_the_large_arrays_of_a_list_are_not_copied_for_a_small_part(part):
    loader = seqloader.DataLoader(Rows([np.zeros((500_000, 1))] * 12, part), 12)
    tracemalloc.start()
    try:
        list(loader)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
