"""A dataset's `__getitems__` under our stages, and under torch's composites."""

import numpy as np
import pytest
import seqtools
import torch
from torch.utils import data

import seqloader
from seqloader import Pipeline
from tests.support import assert_epochs_match_torch, assert_same, flatten, seed_everything


class Logged(data.Dataset):
    def __init__(self, length=8, bad=()):
        self.length, self.bad, self.calls = length, bad, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.calls.append(index)
        return index

    def __getitems__(self, indices):
        self.calls.append(indices)
        if set(indices) & set(self.bad):
            raise OSError("unreadable")
        return list(indices)


CHAINS = {
    "map": lambda p: p.map(abs),
    "starmap": lambda p: p.zip(range(8)).starmap(max),
    "random_map": lambda p: p.random_map(lambda x, random: x + random.random()),
    "shuffle": lambda p: p.shuffle(),
    "concat": lambda p: p.concat(range(3), p),
    "mix": lambda p: seqloader.mix([p, range(50, 58)], [3, 1]),
    "slices": lambda p: p[1:].shard(1, 0).split([0.9, 0.1])[0].gather([1, 0, 1]),
    "prefetch": lambda p: p.prefetch(0).shuffle(),
    "seqtools": lambda p: p.pipe(seqtools.smap, abs).shuffle(),
    "torch": lambda p: Pipeline(data.ConcatDataset([data.Subset(p, range(8))])),
}
READERS = {
    "batch": lambda chain: flatten(chain.batch(4)),
    "loader": lambda chain: flatten(seqloader.DataLoader(chain, 4)),
    "take": lambda chain: list(seqloader.take(chain, range(len(chain)))),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("make", CHAINS.values(), ids=CHAINS)
def test_it_stays_batched_under_any_stage(make, read):
    chain = make(Pipeline(dataset := Logged()))
    expected = [chain[index] for index in range(len(chain))]
    dataset.calls.clear()
    assert read(chain) == expected
    assert set(map(type, dataset.calls)) == {list}
    assert max(map(len, dataset.calls)) > 1


@pytest.mark.parametrize(
    "compose",
    [
        lambda d: data.ConcatDataset([d, d]),
        lambda d: data.Subset(data.ConcatDataset([d]), [3, 1, 2]),
        lambda d: data.StackDataset(d, data.Subset(d, range(8))),
        lambda d: data.ConcatDataset([Pipeline(d).map(abs)]),
        lambda d: data.Subset(Pipeline(d).map(abs), [3, 1, 2]),
        lambda d: seqtools.smap(abs, d),
    ],
)
def test_under_a_loader_other_composites_make_torchs_calls(compose):
    calls = []
    for loader_class in (seqloader.DataLoader, data.DataLoader):
        list(loader_class(compose(dataset := Logged()), 3))
        calls.append(dataset.calls)
    assert calls[0] == calls[1]


@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize(
    "pack",
    [list, tuple, lambda c: dict(enumerate(c)), lambda c: [{"x": c[0]}, c[1]], lambda c: c[:1]],
)
def test_one_that_returns_a_ready_batch_is_not_taken_for_samples(pack, batch_size):
    class Columns(Logged):
        def __getitem__(self, index):
            return torch.tensor(index) + torch.rand(()), torch.tensor(-index)

        def __getitems__(self, indices):
            return pack([torch.tensor(indices) + torch.rand(len(indices)), -torch.tensor(indices)])

    chain = Pipeline(Columns()).shuffle()
    seed_everything(0)
    expected = [chain[index] for index in range(8)]
    seed_everything(0)
    batches = chain.batch(batch_size, collate_fn=list)
    assert_same([sample for batch in batches for sample in batch], expected)


class Scaled(Logged):
    def __getitem__(self, index):
        return 100 * index


class Forwarding(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return 100 * self.inner[index]

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Declining(Scaled):
    def __getitems__(self, indices):
        raise NotImplementedError


@pytest.mark.parametrize("dataset", [Scaled(), Forwarding(Logged()), Declining()])
def test_one_that_is_only_inherited_or_forwarded_does_not_replace_getitem(dataset):
    assert flatten(Pipeline(dataset).map(abs).batch(4)) == list(range(0, 800, 100))


def test_a_dataset_that_forwards_attributes_to_a_pipeline_keeps_its_getitem():
    assert flatten(seqloader.DataLoader(Forwarding(Pipeline([1, 2]).map(abs)), 2)) == [100, 200]


def test_max_errors_finds_the_sample_that_failed_a_batched_read(make_loader):
    loader = make_loader(Pipeline(Logged(bad=[2])).map(abs), 4, max_errors=1)
    assert flatten(loader) == [0, 1, 0, 3, 4, 5, 6, 7]
    assert [index for index, _ in loader.errors] == [2]


def test_a_failed_batched_read_names_no_single_sample():
    chain = Pipeline(Logged(bad=[3])).map(abs)
    with pytest.raises(OSError, match="dataset indices 0, 1, 2, 3"):
        list(seqloader.DataLoader(chain, 4))


@pytest.mark.parametrize(
    ("cls", "make"),
    [
        (data.TensorDataset, lambda: data.TensorDataset(torch.arange(4))),
        (data.ConcatDataset, lambda: data.ConcatDataset([np.ones((2, 1)), np.ones((2, 1))])),
        (seqloader.ArrayDataset, lambda: seqloader.ArrayDataset(np.arange(4))),
    ],
)
def test_a_patched_class_is_read_through_its_patch(monkeypatch, cls, make):
    original = cls.__getitem__
    monkeypatch.setattr(cls, "__getitem__", lambda self, index: original(self, index)[0] * 10)
    [[batch]] = assert_epochs_match_torch(make(), 1, batch_size=4)
    assert batch.max() >= 10
