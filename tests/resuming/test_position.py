import copy
import functools
import operator
import signal
import sys

import numpy as np
import pytest

from seqloader import BatchLimit, DataLoader, DevicePrefetch, Pipeline
from seqloader.loader.position import MAX_LOOKBACK, deferred_state
from tests.resuming.runs import END, resumed, run
from tests.resuming.test_map_style import SAMPLINGS, Counting, maker
from tests.resuming.test_streams import Resetting, Shuffled, Staying
from tests.support import assert_same, flatten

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


def indexed(sampling, **options):
    return maker(sampling, range(7), seed=1, **options)


AT_ANY_LINE = {
    **{name: indexed(name) for name in ("shuffle", "tokens", "custom", "stateful", "flagged")},
    "unseeded": lambda: DataLoader(range(7), 3, sampler=Counting()),
    "pulled ahead": maker("stateful", np.arange(7), num_workers=1),
    "stream": lambda: DataLoader(Staying(), 2, seed=0),
    "pipeline": lambda: BatchLimit(Pipeline(range(6)).shuffle().batch(2), 3),
    "first": lambda: BatchLimit(indexed("shuffle")(), 2),
    "continue": lambda: BatchLimit(indexed("stateful")(), 4, "continue"),
}


@pytest.mark.parametrize("make", AT_ANY_LINE.values(), ids=AT_ANY_LINE)
def test_a_state_from_any_line_neither_loses_nor_repeats(make):
    """As a signal handler would take it. The batch that is on its way may count or not."""
    loader, delivered, states = make(), [], {}

    def trace(*_):
        state = loader.state_dict()
        states[len(delivered), repr(state)] = state
        return trace

    for _ in range(2):
        sys.settrace(trace)
        try:
            for batch in loader:
                delivered.append(batch)
        finally:
            sys.settrace(None)
    whole = [batch.tolist() for batch in run(make(), 4)[0] if batch is not END]
    assert [batch.tolist() for batch in delivered] == whole[: len(delivered)]
    for (count, _), state in states.items():
        rest = [batch.tolist() for batch in resumed(make, state, 2)[0] if batch is not END]
        assert rest in (whole[count:][: len(rest)], whole[count + 1 :][: len(rest)])
        assert rest


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("at", [1, 4, 6])
def test_an_interrupt_in_a_sampler_with_state_loses_no_sample(workers, at):
    class Interrupted(Counting):
        is_armed = False

        def __iter__(self):
            for number, index in enumerate(super().__iter__()):
                if number == at and self.is_armed:
                    signal.raise_signal(signal.SIGINT)
                yield index

    def make():
        return DataLoader(np.arange(7), 3, sampler=Interrupted(), num_workers=workers)

    seen, loader = [], make()
    loader.sampler.is_armed = True
    with pytest.raises(KeyboardInterrupt):
        seen.extend(loader)
    assert flatten(seen + resumed(make, loader.state_dict(), 1)[0][:-1]) == flatten(make())


def fields_of(part, path=()):
    for key, value in part.items() if isinstance(part, dict) else enumerate(part):
        if isinstance(part, dict):
            yield (*path, key)
        if key in ("position", "loader", "bookmarks", 0) and isinstance(value, dict | list):
            yield from fields_of(value, (*path, key))


@pytest.mark.parametrize("make", AT_ANY_LINE.values(), ids=AT_ANY_LINE)
def test_a_state_that_has_lost_any_field_is_refused(make):
    for state in run(make(), 1)[1][1::2]:
        for *path, last in fields_of(state):
            damaged = copy.deepcopy(state)
            del functools.reduce(operator.getitem, path, damaged)[last]
            with pytest.raises(ValueError, match="not a state of"):
                make().load_state_dict(damaged)


@pytest.mark.parametrize("name", ["shuffle", "stateful"])
def test_a_deferred_state_outlasts_its_epoch(name):
    batches = iter(loader := indexed(name)())
    next(batches)
    state, rest = deferred_state(loader), flatten(batches)
    next(iter(loader))
    assert flatten(resumed(indexed(name), state(), 1)[0][:-1]) == rest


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
