import pickle

import dask.array
import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import StackDataset, Subset, TensorDataset

from seqloader import ArrayDataset, DataLoader, Pipeline, open_array, pack
from tests.support import TorchLoader, assert_epochs_match_torch, assert_same
from tests.versions import STRING_DTYPES

X, Y = np.arange(60, dtype=np.float32).reshape(20, 3), np.arange(20)
NAMES = [f"name {n}" for n in range(20)]


def reads_by_column(dataset):
    return "a batch is one copy per column" in DataLoader(dataset, 4).explain()


def test_samples_are_tuples_or_dicts_of_rows():
    assert_same(list(ArrayDataset(X, torch.tensor(Y))), list(StackDataset(X, torch.tensor(Y))))
    assert_same(ArrayDataset(image=X, name=NAMES)[-1], {"image": X[-1], "name": "name 19"})
    assert_same(ArrayDataset(X, torch.tensor(Y))[2:5], (X[2:5], torch.tensor(Y[2:5])))
    with pytest.raises(IndexError, match="20 is out of range"):
        list(DataLoader(ArrayDataset(X), 2, sampler=[0, 20]))


@pytest.fixture(params=["numpy", "tensor", "mapped", "dask", "h5py"])
def column(request, tmp_path):
    np.save(tmp_path / "x.npy", X)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = X
    with h5py.File(tmp_path / "x.h5") as file:
        yield {
            "numpy": X,
            "tensor": torch.tensor(X),
            "mapped": open_array(tmp_path / "x.npy"),
            "dask": dask.array.from_array(X, chunks=7),
            "h5py": file["x"],
        }[request.param]


def test_every_kind_of_column_gives_the_same_batches(column, make_loader):
    dataset, keys = ArrayDataset(x=column, name=pack(NAMES)), [5, 2, 5, -1, 7, 8, 9, 10, 0]
    expected = list(TorchLoader(StackDataset(x=X, name=NAMES), 4, sampler=keys))
    assert reads_by_column(dataset)
    assert_same(list(TorchLoader(dataset, 4, sampler=keys)), expected)
    assert_same(list(make_loader(pickle.loads(pickle.dumps(dataset)), 4, sampler=keys)), expected)


class Counting:
    shape, dtype = X.shape, X.dtype

    def __init__(self):
        self.reads = 0

    def __len__(self):
        return len(X)

    def __getitem__(self, key):
        self.reads += 1
        return X[key]


@pytest.mark.parametrize(
    "batches",
    [
        lambda dataset: DataLoader(dataset, 5, shuffle=True),
        lambda dataset: DataLoader(dataset + ArrayDataset(X[:0]), 5, collate_fn=list),
        lambda dataset: TorchLoader(Subset(dataset, range(20)), 5, shuffle=True),
        lambda dataset: Pipeline(dataset).shuffle().seeded_map(list).batch(5),
    ],
)
def test_a_column_is_read_once_per_batch(batches):
    column = Counting()
    assert len(list(batches(ArrayDataset(column)))) == column.reads == 4


def test_a_sum_keeps_the_fast_path(tmp_path):
    np.save(tmp_path / "x.npy", X.astype(">f4"))
    total = ArrayDataset(X, pack(NAMES)) + ArrayDataset(open_array(tmp_path / "x.npy"), pack(NAMES))
    assert reads_by_column(total)
    assert_epochs_match_torch(total, batch_size=6, shuffle=True)


@pytest.mark.parametrize("dtype", [*STRING_DTYPES, object])
def test_strings_of_any_length_are_batched(dtype, make_loader):
    rows = np.array([NAMES, NAMES[::-1]], dtype).T
    [batch] = make_loader(ArrayDataset(rows, rows[:, 0]), 20)
    assert_same(batch, [rows, tuple(NAMES)])


def test_a_subclass_keeps_its_own_getitem():
    class Noisy(ArrayDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] + torch.rand(())

    dataset = Noisy(torch.tensor(X))
    assert not reads_by_column(dataset)
    [batches] = assert_epochs_match_torch(dataset + dataset, 1, batch_size=40, shuffle=True)
    assert batches[0].frac().all()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ArrayDataset(X, Y[:7]), ValueError, "column 0 has 20 rows, column 1 has 7"),
        (lambda: ArrayDataset(image=X, label=Y[:7]), ValueError, "image has 20 rows, label has 7"),
        (ArrayDataset, ValueError, "all by position"),
        (lambda: ArrayDataset(X, label=Y), ValueError, "all by name"),
        (lambda: ArrayDataset(x="data.npy"), TypeError, "x is a str.*open_array"),
        (lambda: ArrayDataset({"x": X}), TypeError, "column 0 needs a sequence"),
        (lambda: ArrayDataset(np.array(3)), TypeError, "needs a length"),
        (lambda: ArrayDataset(np.ma.array(X)), TypeError, "masked"),
        (lambda: ArrayDataset(TensorDataset(torch.ones(2))), TypeError, "Pipeline.zip"),
    ],
)
def test_bad_columns_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
