"""What must hold on every system, on its own transport and on Linux also on Windows's.

Nothing here needs fork or POSIX signals. On Windows each worker takes seconds, so tests do a lot.
"""

import ctypes
import faulthandler
import itertools
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import seqloader
from seqloader.workers import executor, signals
from seqloader.workers.portable import PortableChannel, PortablePool, connected_pair
from seqloader.workers.shared_memory import Segment
from tests.support import (
    Computed,
    assert_epochs_match_torch,
    assert_same,
    flatten,
    image,
    is_running,
    numbers,
    pid,
    random_draws,
    resource,
    start_script,
    wait_until,
)

pytestmark = [
    pytest.mark.timeout(60 if os.name == "posix" else 300),
    pytest.mark.filterwarnings("ignore:DataLoader has spent"),  # on imports, on a busy machine
]
PORTABLE = pytest.mark.skipif(sys.platform == "darwin", reason="needs Windows, or /proc")


@pytest.fixture(autouse=True)
def transport(monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setattr(executor, "PROCESS_POOL", PortablePool)
        monkeypatch.setenv("SEQLOADER_TEST_PORTABLE", "1")


def drawn_image(index):
    return image(index), *random_draws(index)


@pytest.mark.parametrize("persistent", [False, True])
def test_the_batches_and_the_random_draws_are_torchs(persistent):
    options = {"batch_size": 3, "shuffle": True, "num_workers": 2, "persistent_workers": persistent}
    assert_epochs_match_torch(Computed(drawn_image, 50), **options)


def test_a_seeded_epoch_resumes_exactly_on_spawned_workers():
    def make(**options):
        return seqloader.DataLoader(Computed(drawn_image, 40), 4, True, seed=3, **options)

    with make(num_workers=2) as first:
        begun = list(itertools.islice(iter(first), 3))
        state = first.state_dict()
    with make(num_workers=1, multiprocessing_context="spawn") as second:
        second.load_state_dict(state)
        assert_same([*begun, *second], list(make()))


def test_a_worker_keeps_its_changes_to_the_dataset_to_itself():
    counts = np.zeros(100_000)

    def count(_):
        counts[-1] += 1
        return counts[-1]

    assert flatten(seqloader.DataLoader(Computed(count, 6), num_workers=2)) == [1, 1, 2, 2, 3, 3]


def test_slots_grow_are_reused_and_serve_later_workers():
    dataset = Computed(lambda index: np.full(5000 * (1 + index // 10), index), 60)
    loader = seqloader.DataLoader(dataset, num_workers=2)
    assert [set(batch[0].tolist()) for batch in list(loader)] == [{n} for n in range(60)]
    seen = [(batch.data_ptr(), batch[0, -1].item()) for batch in loader]
    assert [value for _, value in seen] == list(range(60))
    assert len({address for address, _ in seen}) < 40


def test_large_jobs_and_large_replies_do_not_deadlock():
    keys = [bytes([n]) * 6_000_000 for n in b"ab"]

    def refuse(key):
        raise ValueError(key.decode())

    loader = seqloader.DataLoader(Computed(refuse, 2), None, sampler=keys, num_workers=1)
    iterator = iter(loader)
    for key in keys:
        with pytest.raises(ValueError, match="Caught") as caught:
            next(iterator)
        assert key.decode() in str(caught.value)


def test_persistent_workers_are_kept_after_a_break_and_replaced_after_a_death():
    options = {"shuffle": True, "num_workers": 2, "persistent_workers": True}
    with seqloader.DataLoader(Computed(pid, 8), **options) as loader:
        first = set(flatten(loader))
        next(iter(loader))
        assert set(flatten(loader)) == first
        psutil.Process(min(first)).kill()
        wait_until(lambda: len(multiprocessing.active_children()) == 1)
        assert len(first | set(flatten(loader))) == 4


def test_a_worker_that_has_no_job_may_start_after_its_epoch_is_over():
    options = {"shuffle": True, "num_workers": 2, "persistent_workers": True}
    dataset = Computed(pid, 2)
    with seqloader.DataLoader(dataset, 2, worker_init_fn=time.sleep, **options) as loader:
        epochs = [flatten(loader) for _ in range(3)]
        dataset.length = 4
        assert len(set(flatten(loader))) == 2
    assert epochs == epochs[:1] * 3


def segfault():
    if resource is not None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler._read_null()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: os._exit(3), "exit code 3.*dataset index 13 "),
        (segfault, "(?s)(SIGSEGV|0xC0000005).*dataset index 13 .*risky_read"),
    ],
    ids=["exit", "crash"],
)
def test_a_death_names_its_sample_though_earlier_replies_are_unread(fault, message):
    def risky_read(index):
        return fault() if index == 13 else image(index)

    iterator = iter(
        seqloader.DataLoader(Computed(risky_read, 40), 4, num_workers=1, prefetch_factor=8)
    )
    wait_until(lambda: not multiprocessing.active_children(), 200)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=message):
            list(iterator)


def test_an_error_in_worker_init_fn_arrives_as_itself():
    iterator = iter(seqloader.DataLoader(numbers(8), num_workers=1, worker_init_fn=lambda _: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        next(iterator)


def test_a_timeout_shows_the_stack_and_stopping_frees_the_workers_locks():
    lock, is_reading = multiprocessing.Lock(), multiprocessing.RawValue("b")

    def stuck_read(_):
        with lock:
            is_reading.value = 1
            time.sleep(600)

    with seqloader.DataLoader(Computed(stuck_read, 1), num_workers=1, timeout=0.2) as loader:
        iterator = iter(loader)
        wait_until(lambda: is_reading.value, 200)
        with pytest.raises(RuntimeError, match=r"(?s)timed out.*index 0 .*stuck_read"):
            next(iterator)
    assert lock.acquire(block=False)


def hold_the_gil():
    while True:
        ctypes.PyDLL(None).pause() if os.name == "posix" else ctypes.PyDLL("kernel32").Sleep(-1)


def test_a_worker_that_holds_the_gil_is_killed_when_stopped():
    dataset = Computed(lambda index: hold_the_gil() if index else os.getpid(), 2)
    with seqloader.DataLoader(dataset, num_workers=1) as loader:
        iterator = iter(loader)
        worker = next(iterator).item()
    assert not is_running(worker)


def test_ctrl_c_reaches_a_waiting_trainer_and_workers_disregard_it():
    def read(index):
        signal.raise_signal(signal.SIGINT)
        time.sleep(600 * index)
        return index

    with seqloader.DataLoader(Computed(read, 2), num_workers=1) as loader:
        iterator = iter(loader)
        assert next(iterator) == 0
        keyboard = threading.Timer(0.3, signals.interrupt_main_thread)
        with pytest.raises(KeyboardInterrupt):
            keyboard.start() or next(iterator)
        keyboard.join()
        assert not multiprocessing.active_children()
        with pytest.raises(RuntimeError, match="interrupt"):
            next(iterator)


STUCK_TRAINER = """
    import os, sys, time, seqloader, tests.setting
    from tests.support import Computed
    from tests.workers.test_transports import hold_the_gil

    def read(index):
        if index:  # on Windows the system itself kills the worker, which needs no GIL
            hold_the_gil() if os.name == "nt" else time.sleep(600)
        return os.getpid()

    if __name__ == "__main__":
        iterator = iter(seqloader.DataLoader(Computed(read, 2), num_workers=1))
        print(next(iterator).item(), flush=True)
        next(iterator)
"""


def test_a_busy_worker_ends_with_its_trainer(tmp_path):
    with start_script(tmp_path, STUCK_TRAINER) as trainer:
        try:
            worker = int(trainer.stdout.readline())
            assert is_running(worker)
        finally:
            trainer.kill()
        wait_until(lambda: not is_running(worker))


@PORTABLE
def test_a_segment_whose_sender_has_gone_is_not_taken_for_zeros():
    sender, receiver = (PortableChannel(end, blocking=True) for end in connected_pair())
    for value in b"\1\2":
        segment = Segment.create(64)
        segment.buffer[0] = value
        sender.send([segment])
        del segment
        if value == 1:
            [[arrived]] = receiver.receive()
            assert (arrived.buffer[0], sender.receive()) == (1, [])
    sender.close()
    with pytest.raises(EOFError):
        receiver.receive()
    receiver.close()


def test_a_stranger_who_connects_first_is_turned_away(monkeypatch):
    create_server, strangers = socket.create_server, []

    def listen_and_be_found(address):
        listener = create_server(address)
        strangers.append(socket.create_connection(listener.getsockname()))
        return listener

    monkeypatch.setattr(socket, "create_server", listen_and_be_found)
    ours, theirs = connected_pair()
    with ours, theirs, strangers[0]:
        assert ours.getpeername() == theirs.getsockname()
