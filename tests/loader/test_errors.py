"""What the user gets when their own code fails."""

import dataclasses
import errno
import json
import pickle
import sys
import threading
import traceback

import numpy as np
import pytest
import seqtools
import torch
from torch.utils import data

import seqloader
from tests.structures import Pair
from tests.support import Computed, flatten, numbers


@pytest.fixture(
    params=[{}, {"num_workers": 2}, {"num_workers": 2, "worker_method": "thread"}],
    ids=["in caller", "processes", "threads"],
)
def options(request):
    return request.param


def failing_at(bad, error, length=12):
    def faulty_read(index):
        if index == bad:
            raise error
        return index

    return Computed(faulty_read, length)


def shown(error):
    """The message and the notes."""
    return "".join(traceback.format_exception_only(error))


def error_from(dataset, *args, **options):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        list(seqloader.DataLoader(dataset, *args, **options))
    return caught.value


@pytest.mark.parametrize(
    "wrap",
    [
        lambda dataset: dataset,
        lambda dataset: data.Subset(dataset, range(12)),
        lambda dataset: data.ConcatDataset([dataset]),
        lambda dataset: seqtools.smap(int, dataset),
        lambda dataset: seqtools.smap(dataset.function, range(12))[:],
        lambda dataset: seqtools.starmap(max, data.StackDataset(dataset, range(12))),
    ],
)
@pytest.mark.parametrize("cls", [ValueError, IndexError, KeyError])
def test_the_type_the_traceback_and_the_index_arrive_and_the_epoch_goes_on(options, wrap, cls):
    iterator = iter(seqloader.DataLoader(wrap(failing_at(7, cls("rotten"))), 3, **options))
    assert flatten([next(iterator), next(iterator)]) == list(range(6))
    with pytest.raises(cls, match="rotten") as caught:
        next(iterator)
    assert "dataset index 7." in shown(caught.value)
    assert "in faulty_read\n" in "".join(traceback.format_exception(caught.value))
    assert flatten(iterator) == [9, 10, 11]


def test_as_in_torch_the_message_itself_holds_the_worker_and_its_traceback():
    message = str(error_from(failing_at(1, ValueError("rotten")), num_workers=2))
    assert message.startswith("Caught ValueError in DataLoader worker process 1.\nOriginal Trace")
    assert "faulty_read" in message


def test_without_workers_the_very_exception_propagates():
    error = ValueError("rotten")
    assert error_from(failing_at(1, error)) is error


@pytest.mark.parametrize(
    ("settings", "where"),
    [
        ({"batch_size": 4, "shuffle": True}, "dataset index 7."),
        ({"batch_size": None, "shuffle": True}, "dataset index 7."),
        ({"batch_sampler": [torch.tensor([1, 7])]}, "dataset index 7."),
    ],
)
def test_the_index_is_the_datasets_not_the_position(options, settings, where):
    assert where in shown(error_from(failing_at(7, OSError()), **settings, **options))


def test_a_bulk_read_that_fails_names_its_indices(options):
    class Bulk(Computed):
        def __getitems__(self, indices):
            return [1 / (index - 3) for index in indices]

    assert "dataset indices 2, 3." in shown(error_from(Bulk(int, 6), 2, **options))


class TwoArguments(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path}:{line}")
        self.line = line


class OwnText(Exception):
    def __str__(self):
        return f"code {self.args[0]:d}"


class HoldsALock(Exception):
    def __init__(self):
        super().__init__("locked", threading.Lock())
        self.lock, self.owner = threading.Lock(), "me"


class WillNotUnpickle:
    def __reduce__(self):
        return int, ("not a number",)


@dataclasses.dataclass
class Detailed(Exception):
    detail: object
    code: int = 5


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


@pytest.mark.parametrize(
    ("error", "kept"),
    [
        (Frozen(3), {"code": 3}),
        (TwoArguments("file", 3), {"line": 3}),
        (OwnText(3), {"args": (3,)}),
        (HoldsALock(), {"owner": "me"}),
        (Detailed(WillNotUnpickle()), {"code": 5}),
        (FileNotFoundError(errno.ENOENT, "gone", "a.jpg"), {"errno": 2, "filename": "a.jpg"}),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad byte"), {"reason": "bad byte"}),
        (json.JSONDecodeError("bad", "{", 1), {"pos": 1}),
        (ImportError("missing", name="cv2"), {"name": "cv2"}),
        (ExceptionGroup("several", [ValueError()]), {"message": "several"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_awkward_exceptions_keep_their_type_and_attributes(error, kept):
    arrived = error_from(failing_at(1, error), num_workers=1)
    assert type(arrived) is type(error)
    assert {name: getattr(arrived, name) for name in kept} == kept
    assert "faulty_read" in shown(arrived)
    assert "dataset index 1." in shown(arrived)


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize(
    "dataset",
    [
        failing_at(4, StopIteration()),
        seqtools.smap(failing_at(4, StopIteration()).function, range(9)),
    ],
)
def test_stop_iteration_is_an_error_not_a_short_epoch(options, dataset, batch_size):
    with pytest.raises(RuntimeError, match="dataset index 4 raised StopIteration"):
        list(seqloader.DataLoader(dataset, batch_size, **options))


def test_stop_iteration_from_any_other_user_code(options):
    def stop(*_):
        return next(iter([]))

    class Bulk(Computed):
        __getitems__ = stop

    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter([1])

    class Unconvertible:
        pass

    seqloader.into_tensors.register(Unconvertible, stop)
    errors = [
        error_from(Bulk(int, 3), **options),
        error_from(numbers(3), collate_fn=stop, **options),
        error_from(numbers(3), collate_fn=lambda _: Unconvertible(), **options),
        error_from(Stream(), collate_fn=stop),
        error_from(numbers(3), num_workers=1, worker_init_fn=stop),
    ]
    assert all(type(e) is RuntimeError and "StopIteration" in str(e) for e in errors)


@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
def test_sys_exit_in_a_worker_does_not_end_the_trainer(method):
    error = error_from(Computed(sys.exit, 2), num_workers=1, worker_method=method)
    assert (type(error), "SystemExit" in str(error)) == (RuntimeError, True)


@dataclasses.dataclass
class Clip:
    frames: object


@pytest.mark.parametrize(
    ("good", "bad", "cls", "expected"),
    [
        (
            {"audio": [np.ones(5)]},
            {"audio": [np.ones(3)]},
            RuntimeError,
            [
                'field ["audio"][0]',
                "(5,)",
                "(3,) and dtype float64 at dataset index 6",
                "PadCollate",
            ],
        ),
        (
            (torch.ones(3, 4), 0),
            (torch.ones(3, 5), 0),
            RuntimeError,
            ["field [0]", "(3, 4) and dtype torch.float32 at dataset indices 4, 5, 7", "(3, 5)"],
        ),
        (
            {"ids": [1, 2]},
            {"ids": [1]},
            RuntimeError,
            ["length 1 at dataset index 6", "PadCollate"],
        ),
        ({"y": torch.ones(1)}, {"y": None}, TypeError, ['field ["y"]', "None at dataset index 6"]),
        ({"x": 1, "y": 2}, {"x": 1}, KeyError, ["dict without 'y' at dataset index 6"]),
        ({"x": 1}, None, TypeError, ["the samples", "None at dataset index 6"]),
        (
            Pair(0, Clip(np.ones(2))),
            Pair(0, Clip(np.ones((2, 2)))),
            RuntimeError,
            [".right.frames"],
        ),
    ],
)
def test_samples_that_do_not_collate(options, good, bad, cls, expected):
    error = error_from(Computed(lambda i: bad if i == 6 else good, 8), 4, **options)
    assert type(error) is cls
    assert [part for part in expected if part not in str(error)] == []
    assert ("PadCollate" in str(error)) == ("PadCollate" in expected)


def test_a_custom_collate_that_fails_names_the_batch(options):
    error = error_from(numbers(4), 2, collate_fn=lambda samples: 1 / (samples[0] - 2), **options)
    assert type(error) is ZeroDivisionError
    assert "collating dataset indices 2, 3" in shown(error)


@pytest.mark.parametrize(
    ("bad", "cls", "cause"),
    [
        ({"meta": [threading.Lock()]}, TypeError, r"batch\['meta'\]\[0\] is a lock.*index 1"),
        (lambda: 0, (pickle.PicklingError, AttributeError), "batch is a function"),
        (WillNotUnpickle(), ValueError, "(?s)not a number.*Batch 1.*could not be unpickled"),
    ],
)
def test_a_batch_that_will_not_cross(bad, cls, cause):
    dataset = Computed(lambda index: bad if index == 1 else index, 4)
    iterator = iter(seqloader.DataLoader(dataset, None, num_workers=1))
    assert next(iterator) == 0
    with pytest.raises(cls, match=cause):
        next(iterator)
    assert list(iterator) == [2, 3]


@pytest.mark.parametrize(
    ("key", "cls"), [(threading.Lock(), TypeError), (WillNotUnpickle(), ValueError)]
)
def test_a_key_that_will_not_cross(key, cls):
    iterator = iter(seqloader.DataLoader(numbers(0), None, sampler=[0, key, 2], num_workers=1))
    assert next(iterator) == 0
    with pytest.raises(cls):
        next(iterator)
    assert list(iterator) == [2]


@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_worker_init_fn_that_raises(method, persistent):
    def connect(_):
        raise ConnectionError("no database")

    settings = {"worker_method": method, "persistent_workers": persistent}
    loader = seqloader.DataLoader(numbers(6), num_workers=2, worker_init_fn=connect, **settings)
    iterator = iter(loader)
    for _ in range(2):
        with pytest.raises(ConnectionError, match=r"(?s)in connect.*no database"):
            next(iterator)
    loader.worker_init_fn = None
    assert flatten(loader) == list(range(6))
