import signal
import sys

import numpy as np
import pytest

from seqloader import BatchLimit, DataLoader, DevicePrefetch, Pipeline
from seqloader.loader.position import MAX_LOOKBACK
from seqloader.wrappers.resuming import deferred_state
from tests.resuming.runs import resumed
from tests.resuming.test_map_style import SAMPLINGS, Counting, maker
from tests.resuming.test_streams import Resetting, Shuffled
from tests.support import assert_same, flatten, numbers

LOADERS = {
    **{name: maker(name, seed=1) for name in SAMPLINGS},
    "stateful, on workers": maker("stateful", seed=1, num_workers=2),
    "stream": lambda: DataLoader(Shuffled(), seed=0),
    "stateful stream": lambda: DataLoader(Resetting(), 2, seed=0, num_workers=2),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_the_state_as_of_a_few_batches_ago_resumes_from_there(make):
    loader, epoch, states = make(), [], []
    for batch in loader:
        epoch.append(batch)
        for ago in range(min(len(epoch), MAX_LOOKBACK) + 1):
            states.append((len(epoch) - ago, deferred_state(loader, ago)))
    states.append((len(epoch), deferred_state(loader, 1)))  # the end counts as a call
    for delivered, state in states:
        assert_same(resumed(make, state(), 1)[0][:-1], epoch[delivered:])


def test_a_position_that_is_no_longer_kept_is_refused():
    with pytest.raises(ValueError, match="Only the last"):
        deferred_state(DataLoader(range(9)), MAX_LOOKBACK + 1)


def test_device_prefetch_takes_the_samplers_state_only_once_an_epoch():
    class Watched(Counting):
        taken = 0

        def state_dict(self):
            self.taken += 1
            return super().state_dict()

    wrapper = DevicePrefetch(DataLoader(np.arange(7), sampler=(sampler := Watched())), "cpu")
    assert (len(list(wrapper)), sampler.taken) == (7, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(numbers(6), 2, shuffle=True, seed=0),
        lambda: BatchLimit(Pipeline(range(6)).shuffle().batch(2), 3),
    ],
    ids=["loader", "pipeline"],
)
def test_a_state_from_any_line_of_next_is_that_before_or_after_the_batch(make):
    batches = iter(loader := make())
    next(batches)
    before, seen = loader.state_dict(), []

    def trace(*_):
        seen.append(loader.state_dict())
        return trace

    sys.settrace(trace)
    try:
        next(batches)
    finally:
        sys.settrace(None)
    states = [state.get("loader", state) for state in (before, loader.state_dict(), *seen)]
    assert len(seen) > 20
    assert all(state in states[:2] for state in states)


def test_an_interrupt_in_iter_uses_no_loaded_state_up():
    class Interrupting(list):
        is_armed = False

        def __iter__(self):
            if self.is_armed:
                self.is_armed = False
                signal.raise_signal(signal.SIGINT)
            return super().__iter__()

    loader = DataLoader(range(6), 2, sampler=(sampler := Interrupting(range(6))), seed=0)
    next(iter(loader))
    loader.load_state_dict(state := loader.state_dict())
    sampler.is_armed = True
    with pytest.raises(KeyboardInterrupt):
        iter(loader)
    assert loader.state_dict() == state
    assert flatten(loader) == [2, 3, 4, 5]
