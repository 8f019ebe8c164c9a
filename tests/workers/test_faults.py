"""Workers that die, stall or starve. `benchmarks/faults.py` measures how soon we react."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import seqloader
from seqloader.workers import scheduler
from tests.setting import IS_PORTABLE
from tests.support import (
    ROOT,
    Computed,
    finish,
    flatten,
    image,
    mapped_segment_bytes,
    numbers,
    pid,
    resource,
    wait_until,
)

pytestmark = pytest.mark.posix  # test_transports.py has the faults that need no fork

PERSISTENT = pytest.mark.parametrize("persistent", [False, True])
METHODS = pytest.mark.parametrize("method", ["multiprocessing", "thread"])


def once_at(bad, fault, length=40):
    """A dataset whose first read of index `bad`, in any process, calls `fault`."""
    armed = multiprocessing.RawValue("b", 1)

    def risky_read(index):
        if index == bad and armed.value:
            armed.value = 0
            fault()
        return index

    return Computed(risky_read, length)


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hold_the_gil():
    ctypes.PyDLL(None).pause()
    hold_the_gil()


@PERSISTENT
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda: os.kill(os.getpid(), signal.SIGUSR2), "SIGUSR2"),
        (segfault, "SIGSEGV"),
        (lambda: os._exit(3), "exit code 3"),
    ],
)
def test_a_worker_that_dies(fault, cause, persistent):
    options = {"num_workers": 2, "persistent_workers": persistent}
    loader = seqloader.DataLoader(once_at(17, fault), 4, shuffle=True, **options)
    iterator = iter(loader)
    for _ in range(2):  # the epoch never looks finished
        with pytest.raises(RuntimeError, match=f"{cause}.*dataset index 17 ") as caught:
            list(iterator)
    assert ("risky_read" in str(caught.value)) == (fault is segfault)
    assert not multiprocessing.active_children()
    assert sorted(flatten(loader)) == list(range(40))


def test_a_death_is_noticed_while_waiting_for_another_worker():
    dataset = Computed(lambda index: os._exit(1) if index else time.sleep(600), 4)
    with pytest.raises(RuntimeError, match=r"worker 1 .*dataset index 1 "):
        list(seqloader.DataLoader(dataset, num_workers=2))


def test_a_death_is_noticed_though_the_workers_child_holds_its_socket():
    wait, release = os.pipe()

    def die_leaving_a_child():
        if os.fork() == 0:
            os.close(release)
            os.read(wait, 1)
        os._exit(1)

    try:
        with pytest.raises(RuntimeError, match="dataset index 2 "):
            list(seqloader.DataLoader(once_at(2, die_leaving_a_child), num_workers=1))
    finally:
        os.close(release)
        os.close(wait)


def test_persistent_workers_that_die_between_epochs_are_replaced():
    loader = seqloader.DataLoader(Computed(pid, 2), num_workers=2, persistent_workers=True)
    first = flatten(loader)
    os.kill(first[0], signal.SIGKILL)
    wait_until(lambda: len(multiprocessing.active_children()) == 1)
    assert len({*first, *flatten(loader)}) == 4


@PERSISTENT
@pytest.mark.parametrize("fault", [lambda: time.sleep(600), hold_the_gil], ids=["sleep", "gil"])
def test_a_stuck_worker_at_the_timeout(fault, persistent):
    # On the portable transport, the thread that writes the stack needs the GIL.
    stack = "" if IS_PORTABLE and fault is hold_the_gil else "risky_read"
    options = {"num_workers": 2, "timeout": 1, "persistent_workers": persistent}
    loader = seqloader.DataLoader(once_at(13, fault), 4, **options)
    with pytest.raises(RuntimeError, match=f"(?s)timed out.*worker 1.*index 13 .*{stack}"):
        list(loader)
    assert flatten(loader) == list(range(40))


@METHODS
def test_an_iterator_can_wait_again_after_a_timeout(method):
    release = multiprocessing.Event()
    options = {"num_workers": 2, "timeout": 1, "worker_method": method}
    iterator = iter(seqloader.DataLoader(once_at(0, release.wait), 4, **options))
    with pytest.raises(RuntimeError, match=r"(?s)timed out.*index 0 .*risky_read") as caught:
        next(iterator)
    assert ("forkserver" in str(caught.value)) == (method != "thread")
    release.set()
    assert flatten(iterator) == list(range(40))


@METHODS
def test_a_long_stall_warns_once(method, monkeypatch):
    monkeypatch.setattr(scheduler, "STALL_SECONDS", 0.5)
    dataset = Computed(lambda index: time.sleep(1.2 * (index in (2, 5))) or index, 6)
    with pytest.warns(RuntimeWarning) as caught:
        assert flatten(seqloader.DataLoader(dataset, num_workers=1, worker_method=method)) == [
            *range(6)
        ]
    [warning] = [each for each in caught if each.category is RuntimeWarning]
    assert re.search(r"(?s)dataset index 2 .*test_faults\.py.*timeout=", str(warning.message))
    assert ("forkserver" in str(warning.message)) == (method != "thread")


def test_a_worker_that_waits_for_a_thread_lost_in_the_fork_is_told_the_cure():
    with ThreadPoolExecutor(1) as threads:
        threads.submit(int).result()
        dataset = Computed(lambda index: threads.submit(int, index).result(), 1)
        cure = r'(?s)fork may be the cause.*multiprocessing_context="forkserver"'
        options = {"num_workers": 1, "timeout": 0.3, "multiprocessing_context": "fork"}
        with (
            seqloader.DataLoader(dataset, **options) as loader,
            pytest.raises(RuntimeError, match=cure),
        ):
            list(loader)


@pytest.mark.programs
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_fork_is_not_blamed_for_a_worker_that_was_started_afresh(method):
    options = {"num_workers": 1, "timeout": 0.1, "multiprocessing_context": method}
    with (
        seqloader.DataLoader(Computed(lambda _: time.sleep(600), 1), **options) as loader,
        pytest.raises(RuntimeError, match="timed out") as caught,
    ):
        list(loader)
    assert not re.search("fork may|multiprocessing_context", str(caught.value))


@pytest.mark.parametrize("busy", [None, lambda: time.sleep(600), hold_the_gil])
@pytest.mark.parametrize("way", ["close", "with", "drop"])
def test_every_way_of_stopping_leaves_nothing(way, busy):
    def resources():
        process = psutil.Process()
        return process.num_fds(), set(process.children()), mapped_segment_bytes()

    dataset = Computed(lambda index: busy() if busy and index else image(index), 9)
    gc.collect()
    gc.disable()  # dropping the last reference must be enough
    try:
        before = resources()
        loader = seqloader.DataLoader(dataset, num_workers=2, persistent_workers=True)
        assert not next(iter(loader)).any()
        if way == "close":
            loader.close()
        elif way == "with":
            with loader:
                pass
        else:
            del loader
        assert resources() == before
    finally:
        gc.enable()


@METHODS
def test_a_caught_error_does_not_keep_the_workers_alive(method):
    threads = threading.active_count()
    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError):
            list(
                seqloader.DataLoader(
                    Computed(lambda i: 1 / i, 9), num_workers=2, worker_method=method
                )
            )
        assert not multiprocessing.active_children()
        assert threading.active_count() == threads
    finally:
        gc.enable()


@METHODS
def test_close_stops_every_iterator_and_the_loader_works_again(method):
    loader = seqloader.DataLoader(numbers(20), num_workers=2, worker_method=method)
    iterators = [iter(loader), iter(loader), iter(loader.pipeline)]
    loader.close()
    assert not multiprocessing.active_children()
    assert not [t for t in threading.enumerate() if t.name.startswith("seqloader")]
    for iterator in iterators:
        with pytest.raises(RuntimeError, match="stopped"):
            next(iterator)
    assert flatten(loader) == list(range(20))


def test_close_from_another_thread_wakes_a_waiting_loop():
    loader = seqloader.DataLoader(Computed(lambda _: time.sleep(600), 2), num_workers=1)
    iterator = iter(loader)
    closer = threading.Timer(0.3, loader.close)
    closer.start()
    with pytest.raises(RuntimeError, match="stopped"):
        next(iterator)
    closer.join()


def test_a_busy_worker_lets_go_of_its_locks_when_stopped():
    lock, reading = multiprocessing.Lock(), multiprocessing.RawValue("b")

    def read(_):
        with lock:
            reading.value = 1
            time.sleep(600)

    iterator = iter(seqloader.DataLoader(Computed(read, 1), num_workers=1))
    wait_until(lambda: reading.value)
    del iterator
    assert lock.acquire(block=False)


@pytest.mark.linux
@pytest.mark.parametrize("limit", [16, 1 << 16], ids=["none at all", "too little"])
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_running_out_of_shared_memory_warns_once_and_goes_on(limit, context, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # the limit would truncate those files
    loader = seqloader.DataLoader(
        Computed(image, 24),
        4,
        True,
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context=context,
    )
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))  # it covers memfds too
        try:
            epochs = [sorted(flatten(batch[:, -1, -1] for batch in loader)) for _ in range(2)]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert epochs == [list(range(24))] * 2
    assert ["could not get shared memory" in str(each.message) for each in caught] == [True]


SMALL_SHM = """
import os, sys, warnings, torch, seqloader

from seqloader.workers import shared_memory
from tests import setting

if sys.argv[1] != "with memfd":
    vars(os).pop("memfd_create", None)
if sys.argv[1] == "without memfd":
    shared_memory._libc_memfd_create = lambda: None

class Images:
    def __len__(self):
        return 64 * 6
    def __getitem__(self, index):
        return torch.full((3, 224, 224), float(index))

with warnings.catch_warnings(record=True) as caught:
    loader = seqloader.DataLoader(Images(), 64, num_workers=2)
    whole = torch.cat([batch.mean((1, 2, 3)) for batch in loader]).round().tolist()
print(whole == list(range(64 * 6)), sum(w.category is RuntimeWarning for w in caught))
"""


@pytest.mark.linux
@pytest.mark.parametrize(
    ("mode", "warned"), [("with memfd", 0), ("as under conda", 0), ("without memfd", 1)]
)
def test_batches_of_38_mb_with_64_mb_of_dev_shm(mode, warned):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    confined = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*confined, "true"]).returncode:
        pytest.skip("needs a mount namespace of its own")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*confined, sys.executable, "-c", SMALL_SHM, mode]
    assert finish(subprocess.Popen(command, cwd=ROOT, **pipes)) == f"True {warned}\n"


@pytest.mark.linux
@pytest.mark.parametrize("buffering", [0, -1])
def test_each_worker_has_its_own_offset_in_a_file_opened_earlier(tmp_path, buffering):
    path = tmp_path / "records"
    np.repeat(np.arange(400), 1024).tofile(path)
    with open(path, "rb", buffering) as file:
        file.read(8)

        def read(index):
            file.seek(index * 8192)
            time.sleep(0.001)
            return np.frombuffer(file.read(8192), np.int64)[[0, -1]], index

        loader = seqloader.DataLoader(Computed(read, 400), 8, shuffle=True, num_workers=3)
        assert all((indices == records.T).all() for records, indices in loader)
        assert np.frombuffer(file.read(8192), np.int64).tolist() == [0] * 1023 + [1]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("mode", ["wb", "w+b", "a+b"])
def test_workers_that_write_to_one_log_lose_nothing(tmp_path, mode):
    with open(tmp_path / "log", mode, 0) as log:
        log.write(b"\x09")
        list(seqloader.DataLoader(Computed(lambda i: log.write(bytes([i])), 9), num_workers=3))
        log.write(b"\x0a")
    assert sorted((tmp_path / "log").read_bytes()) == list(range(11))


def read_in_step(file):
    """The first 40 bytes, by two workers that both seek before either reads."""
    both = multiprocessing.Barrier(2, timeout=30)

    def read(index):
        file.seek(index)
        both.wait()
        record = file.read(1)[0]
        both.wait()
        return record

    return flatten(seqloader.DataLoader(Computed(read, 40), 10, num_workers=2))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.linux
@pytest.mark.parametrize("mode", ["r+b", "a+b"])
def test_a_file_opened_for_update_gives_the_right_records(tmp_path, mode):
    (tmp_path / "records").write_bytes(bytes(range(200)))
    with open(tmp_path / "records", mode, 0) as file:
        assert read_in_step(file) == list(range(40))


@pytest.mark.linux
def test_a_rewound_temporary_file_gives_the_right_records():
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(bytes(range(200)))
        file.seek(0)
        assert read_in_step(file) == list(range(40))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.linux
def test_a_zip_file_opened_to_append_gives_the_right_records(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "records.zip", "w") as archive:
        archive.writestr("member", bytes(range(200)))
    with open(path, "r+b", 0) as file, zipfile.ZipFile(file, "a"):
        assert read_in_step(file) == list(path.read_bytes()[:40])


@pytest.mark.linux
def test_a_file_that_is_read_where_it_might_be_written_is_named_once(tmp_path):
    with open(tmp_path / "records", "w+b", 0) as file:
        file.write(bytes(range(200)))
        with pytest.warns(RuntimeWarning, match="wrong records") as caught:
            read_in_step(file)
    assert sum(str(tmp_path / "records") in str(each.message) for each in caught) == 1


def test_a_death_in_worker_init_fn_names_no_sample():
    loader = seqloader.DataLoader(numbers(4), num_workers=1, worker_init_fn=os._exit)
    with pytest.raises(RuntimeError, match="was starting up, or in worker_init_fn"):
        list(loader)


def test_a_death_while_bad_samples_are_being_replaced_names_the_right_one():
    dataset = Computed(lambda index: os._exit(1) if index == 2 else 1 / (index - 1), 4)
    with pytest.raises(RuntimeError, match="reading dataset index 2 "):
        list(seqloader.DataLoader(dataset, 4, num_workers=1, max_errors=1))


def test_close_from_a_signal_handler():
    loader = seqloader.DataLoader(Computed(lambda _: time.sleep(600), 2), num_workers=1)
    iterator = iter(loader)
    previous = signal.signal(signal.SIGUSR1, lambda *_: loader.close())
    sender = threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    sender.start()
    try:
        with pytest.raises(RuntimeError, match="stopped"):
            next(iterator)
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_program_that_a_dataset_runs_can_be_stopped(number):
    def run_a_program(_):
        return subprocess.run(["sh", "-c", f"kill -{number:d} $$; sleep 5"]).returncode

    loader = seqloader.DataLoader(Computed(run_a_program, 1), num_workers=1)
    assert flatten(loader) == [-number]


def test_a_process_that_a_dataset_forks_can_be_terminated():
    def fork_and_terminate(_):
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    loader = seqloader.DataLoader(Computed(fork_and_terminate, 1), num_workers=1)
    assert flatten(loader) == [-signal.SIGTERM]


def test_multiprocessing_can_terminate_a_worker():
    with seqloader.DataLoader(numbers(9), num_workers=1) as loader:
        iterator = iter(loader)
        next(iterator)
        [worker] = multiprocessing.active_children()
        worker.terminate()
        worker.join(30)
        assert not worker.is_alive()


@pytest.fixture
def sigchld_ignored():
    previous = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGCHLD, previous)


@pytest.mark.usefixtures("sigchld_ignored")
def test_epochs_leave_nothing_behind_with_sigchld_ignored():
    descriptors = []
    for _ in range(3):
        with seqloader.DataLoader(numbers(8), 2, num_workers=2) as loader:
            assert flatten(loader) == list(range(8))
        gc.collect()
        descriptors.append(psutil.Process().num_fds())
    assert descriptors == descriptors[:1] * 3


@pytest.mark.usefixtures("sigchld_ignored")
def test_deaths_are_noticed_with_sigchld_ignored():
    dataset = once_at(3, lambda: os._exit(1), 8)
    with seqloader.DataLoader(dataset, num_workers=1, persistent_workers=True) as loader:
        with pytest.raises(RuntimeError, match=r"SIGCHLD.*dataset index 3 "):
            list(loader)
        assert flatten(loader) == list(range(8))
        [worker] = multiprocessing.active_children()
        worker.kill()
        wait_until(lambda: not psutil.pid_exists(worker.pid))
        assert flatten(loader) == list(range(8))
