import copy
import multiprocessing
import pickle
from itertools import count

import pytest
import torch

from seqloader import BatchLimit, DataLoader, DevicePrefetch, Pipeline
from tests.support import Computed, numbers


@pytest.mark.parametrize(
    ("length", "n", "mode", "epochs"),
    [
        (5, 2, "first", [[0, 1], [0, 1]]),
        (2, 9, "first", [[0, 1], [0, 1]]),
        (5, 0.01, "first", [[0]]),
        (100, 0.29, "first", [list(range(29))]),
        (3, 1.0, "first", [[0, 1, 2]]),
        (5, 2, "repeat", [[0, 1, 0, 1, 0], [0, 1, 0, 1, 0]]),
        (2, 9, "repeat", [[0, 1], [0, 1]]),
        (5, 0.4, "continue", [[0, 1], [2, 3], [4, 0]]),
        (2, 3, "continue", [[0, 1, 0], [1, 0, 1]]),
        *[(0, 0.5, mode, [[], []]) for mode in ("first", "repeat", "continue")],
    ],
)
def test_epochs_and_their_length(length, n, mode, epochs):
    limited = BatchLimit(range(length), n, mode)
    assert [list(limited) for _ in epochs] == epochs
    assert len(limited) == len(epochs[0])


def test_it_reads_no_batch_beyond_the_limit():
    stream = count()
    assert list(BatchLimit(stream, 2)) == [0, 1]
    assert next(stream) == 2
    assert len(BatchLimit(stream, 3, "continue")) == 3


def test_it_lets_the_workers_go():
    for mode in ("first", "repeat"):
        batches = iter(BatchLimit(DataLoader(numbers(9), num_workers=1), 2, mode))
        assert len(list(batches)) >= 2
        assert not multiprocessing.active_children()


def test_repeated_batches_survive_shuffling_and_changes_in_place():
    limited = BatchLimit(DataLoader(range(100), 25, shuffle=True), 1, "repeat")
    seen = {tuple(batch.add_(1).tolist()) for _ in range(2) for batch in limited}
    assert len(seen) == 1


def test_an_error_takes_its_batchs_place():
    batches = iter(BatchLimit(DataLoader(Computed(lambda n: 6 // (n - 1), 9)), 3))
    assert next(batches) == -6
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [6]


def test_wrappers_nest_and_forward_attributes():
    loader = DataLoader(range(10), 2)
    with DevicePrefetch(BatchLimit(DevicePrefetch(loader), 2, "continue")) as nested:
        assert (nested.dataset, nested.batch_size, len(nested)) == (range(10), 2, 2)
        assert nested.sampler is loader.sampler
        assert [torch.cat(list(nested)).tolist() for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
        with pytest.raises(AttributeError, match="'DevicePrefetch' object has no attribute 'nope'"):
            _ = nested.nope
        for clone in (copy.deepcopy(nested), pickle.loads(pickle.dumps(nested))):
            assert len(list(clone)) == 2


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        *[(([1], n), "n must") for n in (0, -1, 1.5, 0.0, float("nan"), True, "3", None)],
        (([1], 1, "last"), "mode"),
        ((iter([1]), 0.5), "n=0.5 needs a loader with a length"),
        ((iter([1]), 1, "repeat"), "mode='repeat' needs"),
        ((5, 1), "loader"),
    ],
)
def test_bad_arguments_are_named(arguments, name):
    with pytest.raises(ValueError, match=name):
        BatchLimit(*arguments)


WRAPPERS = [
    lambda source: BatchLimit(source, 1.0),
    lambda source: BatchLimit(source, 1.0, "continue"),
    lambda source: DevicePrefetch(source, "cpu"),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapper_moves_a_pipeline_on_from_its_epoch(wrap):
    pipeline = Pipeline(range(20)).shuffle()
    wrapped = wrap(pipeline.epoch(2))
    assert [list(wrapped), list(wrapped)] == [list(pipeline.epoch(n)) for n in (2, 3)]
    wrapped.set_epoch(0)
    batches = iter(wrapped)
    first, resumed = next(batches), wrap(pipeline.epoch(2))
    resumed.load_state_dict(wrapped.state_dict())
    assert [first, *resumed] == [first, *batches] == list(pipeline)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_pipelines_methods_are_not_forwarded_since_they_would_shed_the_wrapper(wrap):
    with pytest.raises(AttributeError, match="would not be wrapped"):
        wrap(Pipeline(range(4))).epochs(2)


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("epoch", [-1, "1", 1.5])
def test_a_bad_epoch_is_refused(wrap, epoch):
    with pytest.raises(ValueError, match="epoch must"):
        wrap(range(4)).set_epoch(epoch)


@pytest.mark.parametrize("told", ["wrapper", "sampler"])
def test_epochs_that_span_several_passes_repeat_none(told):
    loader = DataLoader(range(50), 25, shuffle=True, seed=0)
    limit, batches = BatchLimit(loader, 5, "continue"), []
    for epoch in range(4):
        (limit if told == "wrapper" else loader.sampler).set_epoch(epoch)
        batches += [tuple(batch.tolist()) for batch in limit]
    assert len(set(batches)) == 20


@pytest.mark.parametrize("wrap", [lambda loader: BatchLimit(loader, 2), DevicePrefetch])
def test_around_a_loader_it_passes_for_one_and_writes_to_it(wrap):
    wrapper = wrap(wrap(loader := DataLoader(range(4))))
    assert isinstance(wrapper, torch.utils.data.DataLoader)
    assert not isinstance(wrap([1]), torch.utils.data.DataLoader)
    wrapper.num_workers, wrapper.note = 1, "mine"
    assert (loader.num_workers, hasattr(loader, "note")) == (1, False)
    assert type(pickle.loads(pickle.dumps(wrapper))) is type(wrapper)
    with pytest.raises(TypeError, match="no argument 'batch_size'"):
        BatchLimit(loader, 2, batch_size=2)


def test_a_dict_of_loaders_is_refused():
    with pytest.raises(ValueError, match="only its keys"):
        BatchLimit({"web": range(3), "code": range(3)}, 2)
