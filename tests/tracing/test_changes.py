"""Whatever changes in the middle of an epoch shows when it would under torch's loader."""

import types

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils import data
from torchvision import transforms as T

import seqloader
from tests.support import TorchLoader, assert_matches_torch, assert_same
from tests.tracing.checks import (
    assert_reads_like_torch,
    assert_traced,
    epoch_of,
    is_traced,
    steps,
    used_up,
)

LENGTH = 24
# The changes come after two batches of two. Two workers have by then read six batches at most.
LATE = 20
PROGRAM = """
SCALE, TABLE = 2, np.arange(24.0)

def helper(value, by=2, *, plus=0):
    return value * by + plus

def closure(shift=1):
    def set_shift(value):
        nonlocal shift
        shift = value

    return lambda value: value + shift, set_shift

shifted, set_shift = closure()

class Base(data.Dataset):
    factor = 2

    def method(self, value):
        return value + 1

    @property
    def doubled(self):
        return self.n * 2

    def __len__(self):
        return 24

class Changing(Base):
    def __getitem__(self, i):
        return {expression}

class Other(Base):
    def __getitem__(self, i):
        return -i

self = Changing()
self.n, self.transform, self.train = 2, None, True
self.settings, self.options = types.SimpleNamespace(n=2), dict(n=2)
self.x, self.mean = np.arange(96.0).reshape(32, 3).copy(), np.ones(3)
self.t, self.weights = torch.arange(96.0).reshape(32, 3), torch.ones(3)
self.numbers, self.order = list(range(24)), list(range(24))
self.lists, self.tensors = self.x.tolist(), list(self.t.clone())
self.records = [dict(y=n) for n in range(24)]
self.fields = dict(a=self.x, b=self.t)
self.frame = pd.DataFrame(dict(a=np.arange(24.0), b=np.arange(24)))
self.images = np.arange(24 * 6, dtype=np.uint8).reshape(24, 2, 3)
self.recipe = T.Compose([T.ToTensor(), T.Normalize([0.5], [0.5])])
self.inner = data.Subset(data.TensorDataset(self.t), list(range(24)))
"""
# What `__getitem__` returns, and the changes that are each made to that dataset.
CHANGES = {
    "self.x[i] * self.n": [
        "self.n = 3",
        "self.n = 0.5",
        "del self.n",
        "self.x = -self.x",
        "self.x = self.x.astype(np.float32)",
        "self.x = self.t",
        "self.x = self.x[:9]",
        "self.x[LATE] = -1",
        "self.x.resize((48, 2), refcheck=False)",
        "self.x.resize((100_000, 3), refcheck=False); self.x[LATE] = -1",
        "Changing.__getitem__ = Other.__getitem__",
        "self.__class__ = Other",
        "self.__dict__ = {**vars(self), 'n': 3}",
        "Base.n = property(lambda self: 3)",
    ],
    # The new value equals the old one, but is not the same to arithmetic.
    "self.numbers[i] * self.n": ["self.n = 2.0", "self.n = torch.tensor(2.0)"],
    "self.x[i] * (self.n * 0.0), self.x[i] * self.mean": ["self.n = -2", "self.mean[0] = 5"],
    "self.x[i : i + self.n]": ["self.n = 3", "self.n = 12"],
    "self.x[i] / len(self.numbers)": ["self.numbers.append(0)"],
    "self.x[i] - self.mean[0]": ["self.mean[0] = 5"],
    "self.x[i] - (self.mean + 1)": ["self.mean *= 3"],
    "self.x[i] * self.settings.n * self.options['n']": [
        "self.settings.n = 3",
        "self.options['n'] = 3",
    ],
    "self.x[i] * getattr(self, 'extra', 1)": ["self.extra = 3"],
    "self.transform(self.x[i]) if self.transform else self.x[i]": ["self.transform = helper"],
    "(self.x[i], i) if self.train else self.x[i]": ["self.train = False"],
    "self.t[i], self.weights": [
        "self.t.mul_(2)",
        "self.t.numpy()[LATE] = -1",
        "self.t.data = -self.t",
        "self.t.set_(torch.ones(32, 2))",
        "self.t.unsqueeze_(1)",
        "self.t.resize_(48, 2)",
        "self.t.share_memory_(); self.t[LATE] = -1",
        "self.t.requires_grad_()",
        "self.weights[0] = 5",
    ],
    "helper(TABLE[i]) * SCALE": [
        "SCALE = 3",
        "del SCALE",
        "TABLE = -TABLE",
        "TABLE[LATE] = -1",
        "helper = lambda value: -value",
        "helper.__defaults__ = (3,)",
        "helper.__kwdefaults__['plus'] = 3",
        "helper.__code__ = (lambda value, by, *, plus: -value).__code__",
    ],
    "int(TABLE[i])": ["int = float"],
    "shifted(self.x[i])": ["set_shift(5)"],
    "self.method(self.x[i]) * self.factor * self.doubled": [
        "Base.factor = 3",
        "Changing.factor = 3",
        "self.factor = 3",
        "Base.method = lambda self, value: -value",
        "self.method = helper",
        "self.n = 3",
    ],
    "self.numbers[self.order[i]]": [
        "self.numbers[LATE] = -1",
        "self.numbers[LATE] = 0.5",
        "self.numbers[LATE] = None",
        "self.numbers = [-n for n in self.numbers]",
        "del self.numbers[LATE:]",
        "self.order.reverse()",
    ],
    "torch.tensor(self.lists[i]), self.tensors[i], self.records[i]": [
        "self.lists[LATE][0] = -1.0",
        "self.lists[LATE].append(0.0)",
        "self.tensors[LATE].neg_()",
        "self.records[LATE]['y'] = -1",
        "for each in self.records: each['z'] = 0",
        "torch.set_default_dtype(torch.float64)",
    ],
    "{name: column[i] for name, column in self.fields.items()}": [
        "self.fields['c'] = self.numbers",
        "self.fields['a'] = self.fields.pop('a')",
    ],
    "self.frame.iloc[i, 0], self.frame.loc[i, 'b'], self.frame.values[i]": [
        "self.frame.loc[LATE, 'b'] = -1",
        "self.frame['a'] = -self.frame['a']",
        "self.frame['b'] = self.frame['b'] / 2",
        "self.frame.insert(0, 'c', 7)",
        "self.frame.index = self.frame.index[::-1]",
        "self.frame.columns = ['b', 'a']",
        "self.frame.iloc[:, 0] = 7.0",
        "del self.frame['b']",
    ],
    "self.recipe(self.images[i])": [
        "self.recipe.transforms.pop()",
        "self.recipe.transforms[1].mean[0] = 0.1",
    ],
    "self.inner[i]": ["self.inner.indices.reverse()", "self.inner.dataset.tensors = (-self.t,)"],
}
CASES = [(expression, change) for expression, changes in CHANGES.items() for change in changes]
FOR_WORKERS = {
    "self.x = -self.x",
    "SCALE = 3",
    "self.lists[LATE][0] = -1.0",
    "self.t.share_memory_(); self.t[LATE] = -1",
    "self.frame.loc[LATE, 'b'] = -1",
}


@pytest.fixture(autouse=True)
def default_dtype_restored():
    yield
    torch.set_default_dtype(torch.float32)


def program(expression):
    """The globals of a new run of `PROGRAM`. Its dataset is called `self`, inside and outside."""
    torch.set_default_dtype(torch.float32)
    names = {"np": np, "pd": pd, "torch": torch, "data": data, "T": T, "types": types}
    names.update(__name__="changing", LATE=LATE)
    exec(PROGRAM.format(expression=expression), names)
    return names


def size_for(expression):
    return 4 if "frame" in expression else 2  # a frame's smaller batches are read by sample


def assert_change_shows_alike(expression, change, before="", **options):
    """Two epochs with a change in the first. It returns their steps."""

    def scenario(loader_class):
        exec(before, names := program(expression))
        iterator = iter(loader := loader_class(names["self"], size_for(expression), **options))
        batches = steps(iterator, 2)
        exec(change, names)
        return used_up([batches + steps(iterator, len(loader) - 1), epoch_of(loader)])

    return assert_matches_torch(scenario)


@pytest.mark.parametrize(("expression", "change"), CASES, ids=[change for _, change in CASES])
def test_a_change_shows_at_the_next_batch(expression, change):
    changed = assert_change_shows_alike(expression, change)
    unchanged = TorchLoader(program(expression)["self"], size_for(expression))
    with pytest.raises((AssertionError, ValueError)):
        assert_same(changed, used_up([epoch_of(unchanged), epoch_of(unchanged)]))


@pytest.mark.parametrize("expression", CHANGES)
def test_those_datasets_are_traced(expression):
    loader, errors = assert_reads_like_torch(
        lambda: program(expression)["self"], batch_size=size_for(expression)
    )
    assert errors == []
    assert_traced(loader)


@pytest.mark.posix
@pytest.mark.parametrize(("expression", "change"), [c for c in CASES if c[1] in FOR_WORKERS])
def test_workers_see_a_change_at_the_next_epoch(expression, change):
    assert_change_shows_alike(expression, change, num_workers=2)


@pytest.mark.posix
def test_persistent_workers_never_see_a_change():
    options = {"num_workers": 2, "persistent_workers": True}
    assert_change_shows_alike("self.x[i] * self.n", "self.n = 3; self.x[LATE] = -1", **options)


@pytest.mark.posix
def test_workers_see_a_change_to_shared_memory_at_once():
    expression, change = "self.t[i] * self.weights", "self.t[LATE] = -1"
    *_, values = assert_change_shows_alike(
        expression, change, "self.t.share_memory_()", num_workers=2
    )
    assert values[LATE // 2][0].tolist() == [-1, -1, -1]


@pytest.mark.posix
def test_what_worker_init_fn_changes_shows_in_that_worker():
    def initialise(worker):
        data.get_worker_info().dataset.n = 10 + worker

    options = {"batch_size": 2, "num_workers": 2, "worker_init_fn": initialise}
    loader, _ = assert_reads_like_torch(lambda: program("self.x[i] * self.n")["self"], **options)
    assert_traced(loader)


def test_an_attribute_that_changes_at_every_batch():
    def scenario(loader_class):
        dataset, batches = program("self.x[i] * self.n")["self"], []
        for batch in loader_class(dataset, 1):
            batches.append(batch)
            dataset.n += 1
        return batches

    assert len(assert_matches_torch(scenario)) == LENGTH


def test_a_dataset_is_traced_again_once_its_obstacle_has_gone():
    dataset = program("self.x[i] + np.random.rand() if self.train else self.x[i]")["self"]
    loader = seqloader.DataLoader(dataset, 2)
    list(loader)
    assert not is_traced(loader)
    dataset.train = False
    assert_same(list(loader), list(TorchLoader(dataset, 2)))
    assert_traced(loader)
