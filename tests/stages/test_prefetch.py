import itertools
import multiprocessing
import os
import pickle
import signal
import threading

import numpy as np
import pytest
import seqtools
import torch

import seqloader
from seqloader import Pipeline, prefetch
from tests.support import Computed, assert_same, flatten, image, numbers, pid, wait_until

METHODS = pytest.mark.parametrize("method", ["sharedmem", "thread"])


def workers():
    threads = [t for t in threading.enumerate() if t.name.startswith("seqloader")]
    return {*multiprocessing.active_children(), *threads}


@METHODS
def test_it_starts_nothing_until_iterated_and_stops_when_closed(method):
    ahead = prefetch(numbers(9), 2, method, persistent_workers=True)
    assert (len(ahead), ahead[3], "prefetch" in repr(ahead), workers()) == (9, 3, True, set())
    assert list(ahead) == list(range(9))
    assert len(workers()) == 2
    ahead.close()
    assert not workers()
    assert list(ahead) == list(range(9))
    del ahead
    assert not workers()


@METHODS
@pytest.mark.parametrize("sequence", [[], "abc", [None, {"a": np.ones(3)}], torch.eye(3)])
def test_it_works_on_any_sequence(method, sequence):
    assert_same(list(prefetch(sequence, 2, method)), list(sequence))


@METHODS
def test_epochs_run_on_the_same_workers(method):
    plain = Pipeline(Computed(image, 20)).random_map(lambda x, r: x + r.random()).shuffle().batch(3)
    with plain.prefetch(2, method, persistent_workers=True).tensors() as pipeline:
        pools = []
        for number, epoch in enumerate(pipeline.epochs(3)):
            assert_same(
                list(itertools.islice(epoch, 2 + 9 * number)),
                list(plain.epoch(number)[: 2 + 9 * number]),
            )
            pools.append(workers())
        assert pools == [pools[0]] * 3
        assert len(pools[0]) == 2
        assert_same(list(pipeline), list(plain))


@METHODS
def test_each_iteration_sees_the_data_as_it_is_by_then(method):
    labels = np.zeros(6, int)
    with Pipeline(labels).map(int).prefetch(2, method) as pipeline:
        for labels[:] in range(3):
            assert list(pipeline) == labels.tolist()


def test_two_iterators_are_independent():
    with Pipeline(numbers(30)).prefetch(2) as pipeline:
        assert list(zip(pipeline, pipeline[::-1], strict=True)) == [(n, 29 - n) for n in range(30)]


@pytest.mark.parametrize(
    "later",
    [
        lambda p: p[1:],
        lambda p: p.shuffle(),
        lambda p: p.batch(2).map(max)[1:].map(int),
        lambda p: p.concat(p[:2]),
        lambda p: p.zip(p).starmap(max),
        lambda p: p.pipe(seqtools.smap, int),
        lambda p: p.filter(bool, progress=False),
    ],
)
def test_later_stages_still_read_ahead(later):
    with later(Pipeline(Computed(pid, 8)).prefetch(2)) as pipeline:
        made_by = set(pipeline)
    assert made_by
    assert os.getpid() not in made_by


@METHODS
def test_max_buffered_and_start_hook(method):
    reads, starts = multiprocessing.Value("i"), multiprocessing.Value("i")

    def count(counter):
        with counter.get_lock():
            counter.value += 1

    dataset = Computed(lambda _: count(reads), 50)
    ahead = prefetch(dataset, 2, method, max_buffered=5, start_hook=lambda: count(starts))
    iterator = iter(ahead)
    wait_until(lambda: reads.value >= 5)
    ahead.close()
    assert (reads.value, starts.value) == (5, 2)
    with pytest.raises(RuntimeError, match="stopped"):
        next(iterator)


def test_workers_draw_different_random_numbers():
    assert len(set(prefetch(Computed(lambda _: np.random.rand(), 8), 2))) == 8


@pytest.mark.posix
def test_it_recovers_from_a_dead_worker():
    with Pipeline(Computed(pid, 2)).prefetch(2, persistent_workers=True) as pipeline:
        first = list(pipeline)
        os.kill(first[0], signal.SIGKILL)
        wait_until(lambda: len(workers()) == 1)
        assert len({*first, *pipeline}) == 4


def test_batches_of_arrays_in_memory_need_no_workers():
    pipeline = Pipeline(np.arange(9)).shuffle().batch(2).prefetch(2)
    assert sorted(flatten(pipeline)) == list(range(9))
    assert not workers()


def test_a_used_pipeline_pickles_and_can_be_a_loaders_dataset():
    with Pipeline(range(-4, 0)).map(abs).shuffle().batch(2).prefetch(1) as pipeline:
        expected = flatten(pipeline)
        with pickle.loads(pickle.dumps(pipeline)) as twin:
            assert flatten(twin) == expected
        assert flatten(seqloader.DataLoader(pipeline, None, num_workers=2)) == expected


@pytest.mark.parametrize("function", [prefetch, seqloader.stages.prefetch, Pipeline.prefetch])
def test_it_takes_the_loaders_spellings(function):
    def label(*args, **options):
        return repr(function(Pipeline(range(3)), *args, **options))

    assert label(num_workers=2) == label(2, worker_method="multiprocessing") == label(2)
    assert label(num_workers=2, worker_method="thread") == label(2, "thread") != label(2)
    assert label(0, "thread", num_workers=0, worker_method="thread") == label(0, "thread")
    for options, error, message in [
        ({}, TypeError, "Pass nworkers or num_workers"),
        ({"num_workers": -1}, ValueError, "num_workers must be at least 0"),
        ({"nworkers": 0, "num_workers": 2}, ValueError, "two names for one setting"),
        (
            {"nworkers": 1, "method": "sharedmem", "worker_method": "thread"},
            ValueError,
            "two names",
        ),
        ({"nworkers": 1, "worker_method": "sharedmem"}, ValueError, "worker_method must be"),
    ]:
        with pytest.raises(error, match=message):
            label(**options)
