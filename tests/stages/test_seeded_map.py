"""A map under global generators that are seeded for each sample."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from seqloader import Pipeline
from seqloader.base.generators import BackgroundThread
from tests.support import assert_same, random_states


def draws(item):
    return item, random.random(), np.random.random(), torch.rand(()).item()


NOISY = Pipeline(range(6)).seeded_map(draws)


def test_draws_depend_on_the_seed_the_epoch_and_the_sample_alone():
    before, first = random_states(), list(NOISY)
    assert_same(random_states(), before)
    draws(0)
    assert sorted(Pipeline(range(6)).shuffle().seeded_map(draws)) == first
    assert list(pickle.loads(pickle.dumps(NOISY))) == first
    others = NOISY.epoch(1), Pipeline(range(6)).seeded_map(draws, seed=1), NOISY.seeded_map(draws)
    assert len({x for each in (first, *others) for item in each for x in item[1:]}) == 4 * 6 * 3


def test_the_generators_are_put_back_after_an_error():
    before = random_states()
    with pytest.raises(ZeroDivisionError):
        Pipeline([0]).seeded_map(lambda n: random.random() / n)[0]
    assert_same(random_states(), before)


def test_threads_are_refused_or_warned_of():
    with pytest.raises(RuntimeError, match="cannot run on a worker thread"):
        list(NOISY.prefetch(2, "thread"))
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="off the main thread"):
        assert pool.submit(NOISY.__getitem__, 1).result() == NOISY[1]


def test_processes_that_one_of_our_threads_starts_are_not_threads():
    found = []
    with NOISY.prefetch(1) as ahead:
        (thread := BackgroundThread(target=lambda: found.extend(ahead))).start()
        thread.join()
    assert found == list(NOISY)
