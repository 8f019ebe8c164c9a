"""How soon faults are reported and workers stop, against the limits that the docs promise."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time

import psutil

import seqloader
from benchmarks.report import describe_machine, judge

TRIALS = 5


class Dataset:
    """Every sample after the first two calls `fault`, if there is one."""

    def __init__(self, fault=None):
        self.fault = fault

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if self.fault and index >= 2:
            self.fault()
        return os.getpid()


def sleep():
    time.sleep(600)


def hold_the_gil():
    while True:
        ctypes.PyDLL(None).pause()


def started(fault=None, method="fork"):
    """A loader whose two workers are up, its iterator, and their process ids."""
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": method}
    loader = seqloader.DataLoader(Dataset(fault), None, **options)
    iterator = iter(loader)
    workers = [next(iterator), next(iterator)]
    time.sleep(0.1)
    return loader, iterator, workers


def until_raised(victim, number, expected):
    _, iterator, workers = started(sleep)
    sent = []

    def send():
        sent.append(time.perf_counter())
        os.kill(os.getpid() if victim == "trainer" else workers[1], number)

    threading.Timer(0.1, send).start()
    try:
        next(iterator)
    except expected:
        return time.perf_counter() - sent[0]
    sys.exit("the fault was not reported")


def until_closed(fault=None, method="fork"):
    loader, _, _ = started(fault, method)
    start = time.perf_counter()
    loader.close()
    return time.perf_counter() - start


def until_dropped(fault=None):
    held = [started(fault)]
    start = time.perf_counter()
    held.clear()
    if multiprocessing.active_children():
        sys.exit("a worker outlived its loader")
    return time.perf_counter() - start


def train_until_killed(connection):
    _, iterator, workers = started(hold_the_gil)
    connection.send(workers)
    next(iterator)


def until_orphans_end(number):
    ours, theirs = multiprocessing.Pipe()
    trainer = multiprocessing.get_context("fork").Process(target=train_until_killed, args=[theirs])
    trainer.start()
    workers = [psutil.Process(worker) for worker in ours.recv()]
    start = time.perf_counter()
    os.kill(trainer.pid, number)
    while any(map(is_running, workers)) and time.perf_counter() - start < 10:
        time.sleep(0.002)
    trainer.join()
    return time.perf_counter() - start


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


CASES = [
    (
        "a killed worker is reported",
        1,
        lambda: until_raised("worker", signal.SIGKILL, RuntimeError),
    ),
    ("Ctrl-C is raised", 1, lambda: until_raised("trainer", signal.SIGINT, KeyboardInterrupt)),
    ("workers end after the trainer's SIGTERM", 2, lambda: until_orphans_end(signal.SIGTERM)),
    ("workers end after the trainer's SIGKILL", 2, lambda: until_orphans_end(signal.SIGKILL)),
    ("close(), idle, fork", 0.2, until_closed),
    ("close(), idle, forkserver", 0.2, lambda: until_closed(method="forkserver")),
    ("close(), idle, spawn", 1, lambda: until_closed(method="spawn")),
    ("close(), busy", 1, lambda: until_closed(sleep)),
    ("close(), busy and holding the GIL", 1, lambda: until_closed(hold_the_gil)),
    ("last reference dropped, idle", 0.2, until_dropped),
    ("last reference dropped, busy", 1, lambda: until_dropped(sleep)),
]


def main():
    print(f"The worst of {TRIALS} trials. {describe_machine()}")
    verdicts = [
        judge(name, max(trial() for _ in range(TRIALS)), at_most=limit, unit=" s")
        for name, limit, trial in CASES
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
