"""Pinning ahead on a thread. All but the `gpu` tests use a stand-in for the accelerator."""

import multiprocessing
import os
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset

from seqloader import DataLoader, DevicePrefetch, Pipeline, into_tensors
from seqloader.base import accelerators
from seqloader.stages import functions
from seqloader.workers.pool import WorkerPool
from tests.support import (
    Computed,
    TorchLoader,
    assert_same,
    flatten,
    image,
    numbers,
    random_draws,
    random_states,
    seed_everything,
    wait_until,
)

PIN_THREAD = "seqloader-pin"
KINDS = {
    "processes": (numbers(12), {}),
    "threads": (numbers(12), {"worker_method": "thread"}),
    "arrays": (np.arange(12), {}),
    "persistent": (numbers(12), {"persistent_workers": True}),
}
each_kind = pytest.mark.parametrize(("dataset", "options"), KINDS.values(), ids=KINDS)


def pin_threads():
    return [thread for thread in threading.enumerate() if thread.name == PIN_THREAD]


def pinning(dataset, batch_size=1, **options):
    return DataLoader(dataset, batch_size, **{"num_workers": 2, "pin_memory": True, **options})


@pytest.fixture
def pins(monkeypatch):
    """A stand-in accelerator. `threads` has each pin's thread, and `before` is called first."""
    pins, local = SimpleNamespace(threads=[], before=lambda tensor: None), threading.local()
    pins.device = lambda: getattr(local, "index", 0)
    pins.set_device = lambda index: setattr(local, "index", index)

    def pin_memory(tensor):
        pins.before(tensor)
        pins.threads.append(threading.current_thread().name)
        return tensor.clone()

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(accelerators, "available", lambda: torch.device("cuda"))
    monkeypatch.setattr(accelerators, "loader_pins", lambda device: True)
    monkeypatch.setattr(torch.cuda, "current_device", pins.device)
    monkeypatch.setattr(torch.cuda, "set_device", pins.set_device)
    if hasattr(torch, "accelerator"):
        monkeypatch.setattr(torch.accelerator, "current_device_index", pins.device)
        monkeypatch.setattr(torch.accelerator, "set_device_index", pins.set_device)
    functions._can_pin.cache_clear()
    yield pins
    functions._can_pin.cache_clear()
    assert not pin_threads()


@each_kind
def test_batches_are_pinned_before_they_are_asked_for(pins, dataset, options):
    with pinning(dataset, prefetch_factor=1, **options) as loader:
        for _ in range(2):
            pins.threads.clear()
            batches = iter(loader)
            for taken in range(12):
                wait_until(lambda taken=taken: len(pins.threads) == min(12, taken + 2))
                assert next(batches) == taken
            assert list(batches) == []
            assert (pins.threads, pin_threads()) == ([PIN_THREAD] * 12, [])


def test_without_workers_the_caller_pins(pins):
    assert flatten(pinning(numbers(3), num_workers=0)) == [0, 1, 2]
    assert pins.threads == ["MainThread"] * 3


def test_the_thread_has_one_core_and_the_callers_device(pins):
    seen, later, count = set(), [], torch.get_num_threads()
    pins.before = lambda _: seen.add((torch.get_num_threads(), pins.device()))
    pins.set_device(3)
    torch.set_num_threads(2)
    try:
        list(pinning(np.arange(2)))
        thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
        thread.start()
        thread.join()
        assert (seen, torch.get_num_threads(), later) == ({(1, 3)}, 2, [2])
    finally:
        torch.set_num_threads(count)


@pytest.mark.parametrize(
    "dataset", [Computed(random_draws, 9), np.arange(9)], ids=["drawn", "array"]
)
def test_batches_draws_and_pulls_are_torchs(pins, dataset):
    def run(loader_class, **options):
        class Sampler:
            def __iter__(self):
                for _ in range(9):
                    events.append(threading.current_thread().name)
                    yield int(torch.randint(9, ()))

        seed_everything(0)
        events = []
        for batch in loader_class(dataset, 2, sampler=Sampler(), num_workers=1, **options):
            events.append([batch, torch.rand(())])
        return events, random_states()

    assert_same(run(DataLoader, pin_memory=True), run(TorchLoader))
    assert set(pins.threads) == {PIN_THREAD}


def test_errors_come_at_their_batches(pins):
    def refuse(tensor):
        if tensor == 6:
            raise MemoryError
        if tensor == 3:
            raise StopIteration

    pins.before = refuse
    batches = iter(pinning(Computed(lambda n: 6 // (n - 1), 5)))
    assert next(batches) == -6
    with pytest.raises(ZeroDivisionError):
        next(batches)
    with pytest.raises(MemoryError, match=r"item 2 of .*pin"):
        next(batches)
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        next(batches)
    assert flatten(batches) == [2]


class Counting(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 6:
            self.position += 1
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("dataset", [numbers(12), np.arange(12), Counting()], ids=type)
def test_the_state_counts_only_deliveries(pins, dataset):
    batches = iter(loader := pinning(dataset, seed=0))
    next(batches)
    wait_until(lambda: len(pins.threads) == 5)
    resumed = pinning(dataset, seed=0)
    resumed.load_state_dict(loader.state_dict())
    rest = flatten(batches)
    assert (flatten(resumed), len(rest), set(pins.threads)) == (rest, 11, {PIN_THREAD})


def test_bad_samples_count_when_their_batch_is_delivered(pins):
    batches = iter(loader := pinning(Computed(lambda n: 6 // (n - 2), 4), 2, max_errors=1))
    next(batches)
    wait_until(lambda: pins.threads == [PIN_THREAD] * 2)
    assert loader.errors == []
    assert flatten(batches) == [6, 6]
    assert [error.index for error in loader.errors] == [2]


@each_kind
def test_closing_leaves_no_thread(pins, dataset, options):
    batches = iter(loader := pinning(dataset, **options))
    next(batches)
    loader.close()
    assert pin_threads() + multiprocessing.active_children() == []
    if isinstance(dataset, np.ndarray):  # it had no workers to stop
        assert flatten(batches) == list(range(1, 12))
    else:
        with pytest.raises(RuntimeError, match="were stopped"):
            next(batches)


def test_a_break_or_an_error_leaves_nothing_behind(pins):
    for _ in pinning(numbers(99)):
        break
    assert pin_threads() + multiprocessing.active_children() == []
    pins.before = lambda _: 1 / 0
    try:
        list(pinning(numbers(99)))
    except ZeroDivisionError:
        assert len(pin_threads()) == 1
    assert pin_threads() + multiprocessing.active_children() == []


def test_persistent_workers_outlive_an_abandoned_epoch(pins):
    with pinning(Computed(lambda n: (n, os.getpid()), 8), persistent_workers=True) as loader:
        _, worker = next(iter(loader))
        batches = list(loader)
    assert ([int(n) for n, _ in batches], batches[0][1]) == (list(range(8)), worker)


@pytest.mark.posix
@pytest.mark.posix
def test_ctrl_c_does_not_wait_for_a_stuck_pin(pins):
    release, asked = threading.Event(), threading.Event()
    pins.before = lambda _: (asked.wait(), os.kill(os.getpid(), signal.SIGINT), release.wait())
    batches = iter(loader := pinning(numbers(9)))
    with pytest.raises(KeyboardInterrupt):
        asked.set() or next(batches)
    [thread] = pin_threads()
    release.set()
    thread.join()
    del batches
    pins.before = lambda _: None
    resumed = pinning(numbers(9))
    resumed.load_state_dict(loader.state_dict())
    assert flatten(resumed) == list(range(9))


def test_a_death_that_the_thread_finds_is_raised_by_the_next_delivery(pins, monkeypatch):
    closers, close = [], WorkerPool.close

    def recorded(*arguments, **options):
        close(*arguments, **options)
        closers.append(threading.current_thread().name)

    monkeypatch.setattr(WorkerPool, "close", recorded)
    batches = iter(pinning(Computed(lambda n: os._exit(7), 4), num_workers=1))
    wait_until(lambda: PIN_THREAD in closers)
    with pytest.raises(RuntimeError, match="exit code 7"):
        next(batches)


def test_the_timeout_holds(pins):
    release = threading.Event()
    stuck = Computed(lambda n: release.wait(), 1)
    with pytest.raises(RuntimeError, match="timed out"):
        list(pinning(stuck, timeout=0.05, worker_method="thread"))
    release.set()


def test_a_pinned_batch_gives_its_slot_back(pins):
    loader = pinning(Computed(image, 40), 2)
    held = list(loader)
    assert torch.cat(held)[:, 0, 0].tolist() == list(range(40))
    assert loader._seqloader.pools.slots._held() == []


@pytest.mark.posix
@pytest.mark.posix
def test_a_forked_child_cannot_take_the_parents_batches(pins):
    def child():
        with pytest.raises(RuntimeError, match="another process"):
            next(batches)

    batches = iter(pinning(numbers(6)))
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert (process.exitcode, flatten(batches)) == (0, list(range(6)))


def test_out_of_order_and_under_device_prefetch(pins):
    loader = DevicePrefetch(pinning(numbers(20), in_order=False), "cpu")
    assert (sorted(flatten(loader)), pins.threads) == (list(range(20)), [PIN_THREAD] * 20)


@pytest.mark.parametrize(
    ("rest", "thread"),
    [
        (lambda p: p, PIN_THREAD),
        (lambda p: p.tensors().shuffle()[1:], PIN_THREAD),
        (lambda p: p.concat(p).prefetch(0), PIN_THREAD),
        (lambda p: p.map(lambda batch: batch + torch.rand(())), "MainThread"),
        (lambda p: p.concat([torch.ones(1)]), "MainThread"),
    ],
)
def test_a_pipeline_pins_ahead_unless_that_would_move_the_users_code(pins, rest, thread):
    with rest(Pipeline(numbers(8)).batch(2).prefetch(2, "thread")) as pipeline:
        seed_everything(0)
        expected = list(pipeline)
        seed_everything(0)
        assert_same(list(pipeline.pin()), expected)
        assert pins.threads == [thread] * len(expected)
        next(unfinished := iter(pipeline.pin()))
    assert not pin_threads()
    del unfinished


def test_registered_types_are_converted_before_they_are_pinned(pins):
    class Mask:
        def __init__(self, samples):
            [self.number] = samples

    into_tensors.register(Mask, lambda mask: torch.tensor([6 // mask.number]))
    batches = iter(pinning(numbers(3), collate_fn=Mask, worker_method="thread"))
    with pytest.raises(ZeroDivisionError, match=r"item 0 of .*tensors"):
        next(batches)
    assert (flatten(batches), pins.threads) == ([6, 3], [PIN_THREAD] * 2)


@pytest.mark.gpu
@pytest.mark.parametrize("in_memory", [False, True])
def test_pinned_batches_are_torchs_while_their_copies_are_in_flight(in_memory):
    dataset = Computed(lambda n: (image(n),), 256)
    if in_memory:
        dataset = TensorDataset(torch.from_numpy(np.stack([image(n) for n in range(256)])))
    copies = []
    for [batch] in pinning(dataset, 8):
        assert batch.is_pinned()
        torch.cuda._sleep(10_000_000)  # so that the batch is freed before it is copied
        copies.append(batch.cuda(non_blocking=True))
    assert_same([copy.cpu() for copy in copies], [batch for [batch] in TorchLoader(dataset, 8)])
    assert not pin_threads()


@pytest.mark.gpu
def test_the_thread_pins_on_the_current_gpu():
    class Batch:
        def __init__(self, samples):
            pass

        def pin_memory(self):
            return torch.cuda.current_device(), threading.current_thread().name

    with torch.cuda.device(last := torch.cuda.device_count() - 1):
        loader = pinning(numbers(1), collate_fn=Batch, worker_method="thread")
        assert list(loader) == [(last, PIN_THREAD)]


@pytest.mark.gpu
def test_a_pipeline_pins():
    with Pipeline(Computed(image, 8)).batch(2).prefetch(2).tensors().pin() as pipeline:
        assert [batch.is_pinned() for batch in pipeline] == [True] * 4
