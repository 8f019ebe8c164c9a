"""A fast path that `explain()` reports makes the batches, and any that it refuses are counted."""

import datasets
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import seqtools
import torch
from torch.utils import data
from torchvision import datasets as vision
from torchvision import transforms

import seqloader
import seqloader.vision
from seqloader import ArrayDataset, DataLoader, Pipeline
from seqloader.reading import deferred, tables
from seqloader.stages.collator import Collator
from tests.support import Computed, assert_matches_torch, flatten
from tests.vision.data import IN_MEMORY, make, write_folder

X = np.arange(48, dtype=np.float32).reshape(12, 4)
RECORDS = [{"x": row, "y": n, "name": str(n)} for n, row in enumerate(X)]
Marked = seqloader.vectorized(type("Marked", (Computed,), {}))


class Doubling:
    def __call__(self, row):
        return row * 2


seqloader.transform_batch.register(Doubling, Doubling.__call__)


def mapped(folder):
    np.save(folder / "x.npy", X)
    return seqloader.open_array(folder / "x.npy")


def hdf5(folder):
    with h5py.File(folder / "x.h5", "w") as file:
        file["x"] = X
    return ArrayDataset(h5py.File(folder / "x.h5")["x"])


def parquet(folder, records=RECORDS):
    pq.write_table(pa.Table.from_pylist(records), folder / "0.parquet", 4)
    return seqloader.open_shards(folder / "0.parquet", cache_dir=folder / "cache")


def pictures(folder, *first):
    steps = [*first, transforms.RandomResizedCrop(8), transforms.ToTensor()]
    return vision.ImageFolder(write_folder(folder), transforms.Compose(steps))


def hugging_face(form, records=RECORDS):
    return datasets.Dataset.from_list(records).with_format(form)


def flipped():
    return transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ToTensor()])


TABLES = {
    "array": lambda _: X,
    "structured array": lambda _: np.zeros(12, [("a", "i4"), ("b", "U3")]),
    "tensor": lambda _: torch.tensor(X).bfloat16(),
    "mapped array": mapped,
    "TensorDataset": lambda _: data.TensorDataset(torch.tensor(X), torch.arange(12)),
    "ArrayDataset": lambda _: ArrayDataset(x=X, y=torch.arange(12)),
    "HDF5": hdf5,
    "packed list": lambda _: seqloader.pack(RECORDS),
    "cache": lambda folder: seqloader.cache(RECORDS, folder),
    "Subset": lambda _: data.Subset(X, [5, -1, 0, 5, 3]),
    "StackDataset": lambda _: data.StackDataset(a=X, b=X),
    "ConcatDataset": lambda _: data.ConcatDataset([X, X[:3], X]),
    "seqtools": lambda _: seqtools.collate([seqtools.concatenate([X[:5], X[5:]]), X]),
    "pipeline": lambda _: Pipeline(X).zip(X)[::-1][:10],
    "registered transform": lambda _: Pipeline(X).map(Doubling()),
    "vectorized": lambda _: Marked(lambda index: {"x": X[index]}, 12),
    "windows of an array": lambda _: seqloader.windows(np.arange(99, dtype=np.uint16), 8),
    "windows of documents": lambda _: seqloader.windows([[1, 2, 3], [4] * 40], 4, separator=0),
    "Parquet": parquet,
    "Hugging Face, torch": lambda _: hugging_face("torch"),
    "Hugging Face, numpy": lambda _: hugging_face("numpy").shuffle(seed=0),
    "traced": lambda _: Pipeline(RECORDS).map(lambda row: (row["x"] / 2, row["name"])),
    "target_transform": lambda _: make(vision.CIFAR10, flipped(), str),
    **{cls.__name__: lambda _, cls=cls: make(cls, flipped()) for cls in IN_MEMORY},
}


def report(loader):
    return " ".join(loader.explain().split())


@pytest.fixture
def no_samples(monkeypatch):
    """Every batch that is read by sample goes through a `Collator`."""
    monkeypatch.delattr(Collator, "collate")


@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": [4, 0, 1, 2, 3]}], ids=str)
@pytest.mark.parametrize("dataset", TABLES.values(), ids=TABLES)
def test_a_table_makes_every_batch(dataset, options, tmp_path, no_samples):
    loader = DataLoader(dataset(tmp_path), 3, **options)
    assert len(list(loader)) == len(loader) > 1
    assert "read by the batch on" in report(loader)
    assert "every batch" not in report(loader)


def test_many_parts_make_every_batch_that_takes_enough_of_each(no_samples):
    loader = DataLoader(data.ConcatDataset([np.arange(40)] * 150), 64)
    assert "read by the batch on" in report(loader)
    assert flatten(loader) == [*range(40)] * 150


@pytest.mark.parametrize(
    "dataset",
    [
        lambda folder: pictures(folder, transforms.RandomInvert()),
        lambda folder: seqloader.vision.ImageFolder(folder, pictures(folder).transform),
        lambda _: Pipeline(X).map(np.sort).map(Doubling()),
    ],
    ids=["torchvision's ImageFolder", "ours", "pipeline"],
)
def test_deferred_transforms_run_once_for_each_batch(dataset, tmp_path, monkeypatch):
    loader, sizes, run = DataLoader(dataset(tmp_path), 4), [], deferred._run
    assert "transforms by the batch on" in report(loader) or "kernels on" in report(loader)
    monkeypatch.setattr(deferred, "_run", lambda *a: sizes.append(len(a[0])) or run(*a))
    list(loader)
    assert sizes.count(4) == len(loader)


def test_rows_straight_from_arrow_are_not_asked_of_the_library():
    dataset = hugging_face("torch", [{"ids": [n] * n} for n in range(1, 13)])
    loader = DataLoader(dataset, 4, collate_fn=list)
    assert "rows straight from Arrow on" in report(loader)
    next(batches := iter(loader))
    dataset._data.fast_gather = dataset._data.fast_slice = None
    assert [len(sample["ids"]) for batch in batches for sample in batch] == [*range(5, 13)]
    with pytest.raises(TypeError, match="not callable"):
        dataset.__getitems__([3, 0])


def only_singly_at_five(index):
    if np.ndim(index) and index[0] == 5:
        raise KeyError(5)
    return index


def test_a_refused_batch_is_counted_for_the_latest_epoch(make_loader):
    loader = make_loader(Marked(only_singly_at_five, 12), 5)
    for _ in range(2):
        assert flatten(loader) == flatten(loader.pipeline) == [*range(12)]
        assert (
            "every batch off 1 read by sample, the first because Marked raised KeyError"
            in report(loader)
        )


@pytest.mark.parametrize("workers", [0, 1])
def test_a_pipeline_counts_them_too(workers):
    with Pipeline(Marked(only_singly_at_five, 12)).batch(5).prefetch(workers) as pipeline:
        assert flatten(pipeline) + flatten(pipeline) == [*range(12)] * 2
        assert "2 read by sample" in report(pipeline)


def test_batches_are_counted_once_a_dataset_has_changed_too_often():
    loader = DataLoader(dataset := data.TensorDataset(torch.zeros(20)))
    for step, [batch] in enumerate(loader):
        assert batch == step
        dataset.tensors = (dataset.tensors[0] + 1,)
    assert "12 read by sample, the first because the dataset keeps changing" in report(loader)


def test_a_batch_may_be_both_refused_and_repaired(make_loader):
    loader = make_loader(Marked(X.__getitem__, 12), batch_sampler=[[0, 12], [1]], max_errors=1)
    assert [batch[:, 0].tolist() for batch in loader] == [[0, 0], [4]]
    assert [index for index, _ in loader.errors] == [12]
    assert "1 read by sample" in report(loader)


@pytest.mark.parametrize("dataset", TABLES.values(), ids=TABLES)
def test_a_bad_index_is_named(dataset, tmp_path):
    with pytest.raises(IndexError) as caught:
        list(DataLoader(dataset(tmp_path), batch_sampler=[[0, 999]]))
    [note] = caught.value.__notes__
    assert "999" in note
    assert "by the batch" not in note


def test_parquet_with_a_null_is_refused(tmp_path):
    loader = DataLoader(parquet(tmp_path, [{"y": 1}] * 7 + [{"y": None}]), 1)
    with pytest.raises(ValueError, match="'y' has missing integers"):
        next(iter(loader))


def test_a_fault_in_a_table_is_not_hidden(monkeypatch):
    monkeypatch.setattr(tables.ArrayTable, "read", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="dataset indices 0, 1 by the batch"):
        list(DataLoader(X, 2, max_errors=5))


@pytest.mark.parametrize("count", [3, 70, 150])
@pytest.mark.parametrize(
    "change",
    [
        lambda whole: whole.datasets.__setitem__(2, data.TensorDataset(-torch.arange(32))),
        lambda whole: setattr(whole.datasets[2], "tensors", (-torch.arange(32),)),
    ],
    ids=["a part", "its tensors"],
)
def test_an_edit_shows_however_many_parts_there_are(count, change):
    def scenario(loader_class):
        whole = data.ConcatDataset(data.TensorDataset(torch.arange(32)) for _ in range(count))
        first = next(batches := iter(loader_class(whole, 32, sampler=[*range(64, 96)] * 2)))
        change(whole)
        return [first, *batches]

    assert_matches_torch(scenario)


@pytest.mark.parametrize("channels", [3, 100])
def test_an_edit_to_a_transforms_list_shows_however_long_that_is(channels):
    def scenario(loader_class):
        normalize = transforms.Normalize([0.0] * channels, [1.0] * channels)
        images = seqtools.smap(normalize, torch.ones(4, channels, 2, 2))
        first = next(batches := iter(loader_class(images, 2)))
        normalize.mean[1] = 5.0
        return [first, *batches]

    assert_matches_torch(scenario)
