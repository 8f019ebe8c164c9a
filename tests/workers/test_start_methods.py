"""fork, forkserver and spawn. A spawned worker takes seconds to import torch, so tests do a lot."""

import multiprocessing
import os
import pickle
import sqlite3
import subprocess
import sys
import threading
from collections import namedtuple
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import seqtools
import torch
from torch.utils import data

import seqloader
from seqloader.reading import mapped_files
from tests.support import (
    AFRESH,
    ROOT,
    Computed,
    TorchLoader,
    assert_same,
    finish,
    flatten,
    numbers,
    random_draws,
    run_script,
)

pytestmark = pytest.mark.programs

METHODS = pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])


@pytest.mark.posix
@METHODS
def test_lambdas_closures_and_starmap_give_torchs_batches(method):
    offset = torch.arange(3)[1:]
    pairs = seqtools.collate([np.arange(9), torch.rand(9, 2).bfloat16()])
    dataset = seqtools.starmap(lambda n, x: (random_draws(n), x + offset), pairs)
    epochs = []
    for loader_class, context in [(seqloader.DataLoader, method), (TorchLoader, "fork")]:
        torch.manual_seed(0)
        loader = loader_class(
            dataset,
            2,
            shuffle=True,
            num_workers=2,
            persistent_workers=True,
            multiprocessing_context=context,
            collate_fn=lambda samples: data.default_collate(samples),
            worker_init_fn=lambda worker: offset.add_(worker + 1),
        )
        epochs.append([list(loader), list(loader)])
    assert_same(*epochs)
    assert offset.tolist() == [1, 2]


@METHODS
def test_shared_state_stays_shared(method):
    context = multiprocessing.get_context(method)
    lock, count, raw = context.Lock(), context.Value("i"), context.RawArray("i", 6)
    visits = torch.zeros(6).share_memory_()
    queue = context.SimpleQueue()

    def read(index):
        with lock:
            count.value += 1
        raw[index] = visits[index] = index + 1
        queue.put(index)
        return index

    loader = seqloader.DataLoader(Computed(read, 6), num_workers=2, multiprocessing_context=context)
    assert flatten(loader) == sorted(queue.get() for _ in range(6)) == list(range(6))
    assert count.value == 6
    assert list(raw) == visits.tolist() == [1, 2, 3, 4, 5, 6]


@METHODS
def test_registrations_local_classes_and_local_keys(method, torch_collate_map):
    Key = namedtuple("Key", "number")

    class Ours(int):
        pass

    class Theirs(int):
        pass

    class Refusal(Exception):
        pass

    class Store:
        pass

    def read(_, keys):
        if keys == [Key(0)] and type(keys[0]) is Key:
            raise Refusal
        return [(Ours(key.number), Theirs(key.number), key) for key in keys]

    seqloader.take.register(Store, read)
    seqloader.default_collate.register(Ours, lambda samples: Ours(sum(samples)))
    torch_collate_map[Theirs] = lambda samples, *, collate_fn_map: max(samples)
    batches = [[Key(0)], [Key(2), Key(3)]]
    options = {"num_workers": 1, "multiprocessing_context": method}
    iterator = iter(seqloader.DataLoader(Store(), batch_sampler=batches, **options))
    with pytest.raises(Refusal):
        next(iterator)
    assert_same(list(iterator), [[Ours(5), Theirs(3), Key(torch.tensor([2, 3]))]])


NOTEBOOK = """
import dataclasses, multiprocessing, seqloader, tests.setting

SCALE = 10

@dataclasses.dataclass
class Sample:
    value: int
    def scaled(self):
        return self.value * SCALE

class Dataset:
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return Sample(index + SCALE)

for method in multiprocessing.get_all_start_methods():
    SCALE = 10
    [batch] = seqloader.DataLoader(Dataset(), 2, num_workers=1, multiprocessing_context=method)
    SCALE = 2
    print(type(batch) is Sample, batch.scaled().tolist())
"""


def test_classes_defined_in_a_notebook():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    output = finish(subprocess.Popen([sys.executable, "-c", NOTEBOOK], cwd=ROOT, **pipes))
    assert output == "True [20, 22]\n" * len(multiprocessing.get_all_start_methods())


def test_a_scripts_own_definitions_share_its_globals(tmp_path):
    script = """
        import atexit, sys, threading, torch, seqloader, tests.setting

        LOCK = threading.Lock()  # would not pickle
        shard = None

        def start(worker):
            global shard
            shard = worker + 7
            log = torch.utils.data.get_worker_info().dataset.log = open(sys.argv[1], "w")
            log.write("never flushed")
            atexit.register(print, "worker exited cleanly")

        def read():
            with LOCK:
                return shard

        if __name__ == "__main__":
            class Dataset:
                def __getitem__(self, index):
                    return read()

            options = dict(num_workers=1, multiprocessing_context="spawn", worker_init_fn=start)
            print(list(seqloader.DataLoader(Dataset(), None, sampler=[0], **options)))
    """
    assert run_script(tmp_path, script, tmp_path / "log") == "worker exited cleanly\n[7]\n"
    assert (tmp_path / "log").read_text() == "never flushed"


class CountsPickling:
    pickled = 0

    def __getitem__(self, index):
        return os.getpid()

    def __getstate__(self):
        type(self).pickled += 1
        return {}


def test_the_dataset_is_serialised_once_for_all_workers():
    options = {"num_workers": 2, "multiprocessing_context": AFRESH}
    assert len(set(flatten(seqloader.DataLoader(CountsPickling(), sampler=[0, 1], **options)))) == 2
    assert CountsPickling.pickled == 1


@pytest.mark.linux
def test_mapped_files_travel_by_reference(tmp_path):
    path = tmp_path / "rows.npy"
    written = np.lib.format.open_memmap(path, "w+", np.int32, (50_000, 1000))
    written[:, 1] = np.arange(50_000)
    written.flush()
    mapped = np.load(path, mmap_mode="r")
    views = [mapped, mapped[::-3, 1:], np.asarray(mapped)[7:].T, written[5:]]

    def describe(index):
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if str(path) in line]
        view = views[index]
        in_file = any(int(a, 16) <= view.ctypes.data < int(b, 16) for a, b in spans)
        return in_file, type(view), view.flags.writeable, view.shape, view[:3, :3].tolist()

    options = {"num_workers": 1, "multiprocessing_context": AFRESH, "collate_fn": tuple}
    arrived = list(seqloader.DataLoader(Computed(describe, 4), None, **options))
    assert arrived == [describe(index) for index in range(4)]
    assert all(in_file for in_file, *_ in arrived)


@pytest.mark.posix  # Windows lets no mapped file be replaced
@pytest.mark.parametrize("has_proc", [True, False])
def test_mapped_data_that_its_path_would_not_give_is_copied(tmp_path, has_proc, monkeypatch):
    if not has_proc:
        monkeypatch.setattr(mapped_files, "_MAPS", str(tmp_path / "missing"))
    for name in ("replaced", "deleted", "edited", "other"):
        np.save(tmp_path / name, np.full(3, len(name)))
    replaced, deleted = (np.load(tmp_path / f"{n}.npy", "r") for n in ("replaced", "deleted"))
    edited = np.load(tmp_path / "edited.npy", "c")
    edited[:] = -1
    os.replace(tmp_path / "other.npy", tmp_path / "replaced.npy")
    os.remove(tmp_path / "deleted.npy")
    again = np.load(tmp_path / "replaced.npy", "r")
    dataset = seqtools.smap(np.sum, [replaced, deleted, edited, again])
    loader = seqloader.DataLoader(dataset, num_workers=1, multiprocessing_context=AFRESH)
    assert flatten(loader) == [24, 21, -3, 15]


def test_what_will_not_pickle_is_named():
    lock = threading.Lock()

    def expect(cause, dataset, **options):
        loader = seqloader.DataLoader(
            dataset, num_workers=1, multiprocessing_context=AFRESH, **options
        )
        with pytest.raises(pickle.PicklingError, match="worker_init_fn") as caught:
            iter(loader)
        assert f"({cause})" in str(caught.value)

    with closing(sqlite3.connect(":memory:")) as connection, open(__file__) as text:
        dataset = numbers(2)
        dataset.stores = {"main": [connection]}
        expect("dataset.stores['main'][0] is a Connection", dataset)
        expect("dataset.function -> text is a TextIOWrapper", Computed(lambda _: text.read(), 2))
    expect("collate_fn -> lock is a lock", numbers(2), collate_fn=lambda _: lock)
    expect("worker_init_fn.args[0] is a lock", numbers(2), worker_init_fn=partial(print, lock))


def test_every_kind_of_tensor_reaches_a_worker_started_afresh():
    whole = torch.arange(6)
    tensors = [
        torch.empty(0),
        whole.to(torch.uint16),
        whole.to(torch.float8_e5m2),
        whole,
        whole[2:],
    ]
    tensors += [torch.nn.Parameter(torch.ones(2)), torch.empty(0, dtype=torch.uint32)]
    options = {"num_workers": 1, "multiprocessing_context": AFRESH}
    assert_same(list(seqloader.DataLoader(tensors, None, **options)), tensors)


@pytest.mark.posix
def test_a_worker_can_use_a_managers_proxy():
    with multiprocessing.get_context("fork").Manager() as manager:
        shared = manager.list([5, 6, 7])
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        assert flatten(seqloader.DataLoader(Computed(shared.__getitem__, 3), **options)) == [
            5,
            6,
            7,
        ]
