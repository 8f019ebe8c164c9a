"""`vectorized` datasets, and batched forms of one's own."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data

import seqloader
from seqloader import Pipeline, transform_batch, vectorized
from seqloader.integrations import diagnose as diagnosis
from tests.storage.samples import Pair
from tests.support import Computed, assert_same
from tests.vision.data import assert_same_epochs, explained

X = np.arange(44.0).reshape(11, 4)
Y = torch.arange(11)
NAMES = np.array(list("abcdefghijk"))


@vectorized
class Marked(Computed):
    def __getitem__(self, index):
        self.calls = [*getattr(self, "calls", []), index]
        return self.function(index)


@pytest.mark.parametrize(
    "read",
    [
        lambda i: (X[i], Y[i]),
        lambda i: X[i, ::-1].T.copy().T,
        lambda i: {"x": Y[i].bfloat16(), "name": NAMES[i], "more": [X[i, 0] > 9, (i, NAMES[i])]},
        lambda i: Pair(torch.as_tensor(X[i]).float(), i / 2),
    ],
)
def test_each_batch_is_one_call(read):
    dataset = Marked(read, 11)
    for composite in (dataset, data.Subset(dataset, [3, 10, 3]), data.ConcatDataset([dataset] * 2)):
        assert "read by the batch on" in explained(composite)
        assert_same_epochs(composite)
    assert_same_epochs(dataset, num_workers=2)
    dataset.calls = []
    list(seqloader.DataLoader(dataset, 6))
    assert [list(call) for call in dataset.calls[-2:]] == [[*range(6)], [*range(6, 11)]]


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda i: X[i].ravel(), r"shape \(16,\) and dtype float64.*shape \(4, 4\)"),
        (lambda i: {"x": X[i][:2]}, r'shape \(2, 4\).*field \["x"\].*shape \(4, 2\)'),
        (lambda i: X[i] / X[i].max(), r"other values.*shape \(4, 4\)"),
        (lambda i: X[i].T, "other values"),
        (lambda i: (X[i], int(Y[i])), "raised .* for an array of indices"),
        (lambda i: X[i] + random.random(), "draws random numbers"),
    ],
)
def test_a_mismatch_is_an_error_that_shows_both_shapes(make_loader, read, message):
    with pytest.raises(ValueError, match=f"Marked is marked @seqloader.vectorized.*{message}"):
        list(make_loader(Marked(read, 11), 3, max_errors=5))


def test_every_batch_is_checked_for_its_shape():
    with pytest.raises(ValueError, match=r"shape \(4,\).*shape \(1, 4\)"):
        list(seqloader.DataLoader(Marked(lambda i: X[i].squeeze(), 11), 5))


def test_a_failing_sample_is_named_and_replaced():
    def read(index):
        if np.any(np.asarray(index) == 0):
            raise OSError("unreadable")
        return X[index]

    with pytest.raises(OSError, match="dataset index 0"):
        list(seqloader.DataLoader(Marked(read, 11), 4))
    list(loader := seqloader.DataLoader(Marked(read, 11), 4, max_errors=1))
    assert [index for index, _ in loader.errors] == [0]


def test_an_override_is_not_covered_by_the_mark():
    class Overriding(Marked):
        def __getitem__(self, index):
            return int(index)

    class WithBatchedRead(Marked):
        def __getitems__(self, indices):
            return [-index for index in indices]

    assert_same_epochs(WithBatchedRead(np.array, 11))
    assert "Overriding was traced" in explained(Overriding(None, 11))
    assert "read by the batch off" in explained(Marked(X.__getitem__, 11), vectorize=False)
    with pytest.raises(TypeError, match="goes on a dataset class"):
        vectorized(Marked(None, 1))


def test_a_batch_is_no_view_of_the_data():
    whole = np.zeros((4, 2))
    [batch] = seqloader.DataLoader(Marked(lambda i: whole if np.ndim(i) else whole[i], 4), 4)
    batch += 1
    assert not whole.any()


def test_a_buffer_that_is_filled_again_is_copied():
    buffer = np.empty((4, 4))
    dataset = Marked(lambda i: (X.take(i, 0, buffer if np.ndim(i) else None), i), 8)
    assert_same_epochs(dataset)


@pytest.mark.parametrize(
    ("dataset", "is_suggested"),
    [
        (data.Subset(Computed(lambda i: (np.sort(X[i]), Y[i]), 11), range(9)), True),
        (Computed(lambda i: X[i] / X[i].max(), 11), False),
        (Marked(X.__getitem__, 11), False),
        (data.TensorDataset(Y), False),
    ],
)
def test_diagnose_suggests_the_mark(dataset, is_suggested, monkeypatch):
    monkeypatch.setattr(diagnosis, "_TRIAL_SECONDS", 0.05)
    report = seqloader.diagnose(data.DataLoader(dataset, 2))
    assert ("Put @seqloader.vectorized on the class" in report) == is_suggested


def registered(by_sample, by_batch):
    class Own:
        calls = 0

        def __call__(self, row):
            self.calls += 1
            return by_sample(row)

    transform_batch.register(Own, lambda _, batch: by_batch(batch))
    return Own()


@pytest.mark.parametrize("rows", [X, torch.tensor(X), list(X)], ids=["array", "tensor", "list"])
def test_a_registered_form_is_used(rows):
    own = registered(lambda row: row[1:] * 2, lambda batch: batch[:, 1:] * 2)
    chain = Pipeline(rows).map(own)
    assert "by the batch on Own" in explained(chain)
    assert_same_epochs(chain, num_workers=1)
    own.calls = 0
    list(chain.batch(3))
    assert own.calls <= 5  # of 11, for the comparisons
    assert_same(transform_batch(own, X), X[:, 1:] * 2)


@pytest.mark.parametrize("rows", [X, list(X)], ids=["array", "list"])
@pytest.mark.parametrize(
    ("by_sample", "by_batch", "report"),
    [
        (lambda x: x / x.max(), lambda x: x / x.max(), "gave other values"),
        (lambda x: x + random.random(), lambda x: x + random.random(), "draws random numbers"),
        (lambda x: (random.random(), x)[1], lambda x: x, "drew other random numbers"),
        (lambda x: x, lambda x: x[0], "gives no tensor with a row for each sample"),
        (lambda x: x, lambda x: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_wrong_form_is_not_used_and_explain_says_why(rows, by_sample, by_batch, report):
    chain = Pipeline(rows).map(registered(by_sample, by_batch))
    assert report in explained(chain)
    assert_same_epochs(chain)


def test_without_a_form_it_goes_row_by_row():
    assert transform_batch(sum, torch.ones(2, 3)).tolist() == [3, 3]
