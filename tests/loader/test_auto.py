"""`num_workers="auto"` on real workers. The tuner's choices are in tests/workers/test_tuning.py."""

import copy
import itertools
import multiprocessing
import os
import pickle
import signal
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

from seqloader import DataLoader, DevicePrefetch
from seqloader.workers import executor, policies, tuning
from seqloader.workers.portable import PortablePool
from seqloader.workers.tuning import Tuner
from tests.support import (
    AFRESH,
    Computed,
    assert_same,
    flatten,
    is_running,
    numbers,
    random_draws,
    wait_until,
)

AUGMENTED = Computed(random_draws, 150)


@pytest.fixture
def restless(monkeypatch):
    """Have the tuner change the number every few batches. It gives the numbers that were chosen."""
    counts, chosen = itertools.cycle([3, 1, 2, 1, 4, 2]), []

    def observe(tuner, *_):
        tuner.count = next(counts)
        chosen.append(tuner.count)

    monkeypatch.setattr(Tuner, "observe", observe)
    monkeypatch.setattr(policies, "_BRIEF_SECONDS", 0)
    for name, value in {"_MEASURED_SECONDS": 0, "_MEASURED_BATCHES": 2, "_ROUNDS": 1}.items():
        monkeypatch.setattr(tuning, name, value)
    return chosen


@pytest.mark.parametrize(
    "options",
    [{}, {"persistent_workers": True}, {"sampler": list(range(149, 0, -1))}, "portable"],
    ids=["fresh", "persistent", "pulled", "portable"],
)
def test_batches_and_states_do_not_depend_on_the_choice(restless, options, monkeypatch):
    if options == "portable":
        options = monkeypatch.setattr(executor, "PROCESS_POOL", PortablePool) or {}
    order = {"sampler": options["sampler"]} if "sampler" in options else {"shuffle": True}
    here = DataLoader(AUGMENTED, 2, seed=1, **order)
    with DataLoader(AUGMENTED, 2, num_workers="auto", seed=1, **order | options) as loader:
        for _ in range(12):
            for ours, theirs in zip(loader, here, strict=True):
                assert_same(ours, theirs)
                assert loader.state_dict() == here.state_dict()
            if len(restless) > 6:
                break
    assert len(restless) > 6


@pytest.mark.filterwarnings("ignore:.*workers are threads")
def test_threads_come_and_go_too(restless):
    loader = DataLoader(numbers(300), num_workers="auto", worker_method="thread")
    assert flatten(loader) == list(range(300))
    assert {1, 3} <= set(restless)


def slow_pid(_):
    time.sleep(0.005)
    return os.getpid()


@pytest.mark.programs
def test_a_worker_is_added_without_fork(monkeypatch):
    monkeypatch.setattr(Tuner, "observe", lambda tuner, *_: setattr(tuner, "count", 2))
    options = {"num_workers": "auto", "multiprocessing_context": AFRESH}
    makers = set()
    with DataLoader(Computed(slow_pid, 10**6), **options) as loader:
        for batch in loader:
            makers.add(batch.item())
            if len(makers) == 2:
                break
    assert os.getpid() not in makers


def test_a_sampler_is_pulled_as_far_ahead_whatever_the_choice(restless):
    delivered = []
    sampler = (len(delivered) for _ in range(200))
    for batch in DataLoader(numbers(200), sampler=sampler, num_workers="auto"):
        delivered.append(batch.item())
    assert delivered == [0] * 32 + list(range(168))
    assert {1, 3} <= set(restless)


def test_a_background_thread_never_makes_the_batches_itself(restless):
    ours, here = (DataLoader(AUGMENTED, seed=1, num_workers=n) for n in ("auto", 0))
    assert_same(list(DevicePrefetch(ours, "cpu")), list(here))


def test_data_that_waits_gets_more_workers_than_cores(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1000")
    loader = DataLoader(Computed(lambda n: time.sleep(0.03) or n, 40), num_workers="auto")
    assert loader.num_workers == 1
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    assert flatten(loader) == list(range(40))
    stats = loader.stats()
    assert stats.num_workers > 2
    assert stats.reason in str(stats)
    assert (
        f'{stats.num_workers} processes, which "auto" chose as {stats.reason}' in loader.explain()
    )


def test_arrays_in_memory_get_none():
    loader = DataLoader(np.arange(8), 2, num_workers="auto")
    batches = iter(loader)
    assert not multiprocessing.active_children()
    assert (flatten(batches), loader.stats().num_workers) == (list(range(8)), 0)


def test_a_stream_gets_one_worker():
    class Unsplit(data.IterableDataset):
        def __iter__(self):
            return iter(range(6))

    loader = DataLoader(Unsplit(), 2, num_workers="auto")
    assert (flatten(loader), loader.num_workers) == (list(range(6)), 1)
    assert "depend on the number" in loader.stats().reason


def test_the_seed_is_drawn_and_gives_way_to_a_states():
    def make(seed):
        torch.manual_seed(seed)
        return DataLoader(Computed(random_draws, 9), 2, shuffle=True, num_workers="auto")

    assert make(0).seed == make(0).seed != make(1).seed
    batches = iter(loader := make(0))
    next(batches)
    state = loader.state_dict()
    assert type(state["seed"]) is int
    with pytest.raises(ValueError, match="dataset_length"):
        (restarted := make(1)).load_state_dict(state | {"dataset_length": 8})
    assert restarted.seed == restarted.sampler.seed == make(1).seed
    restarted.load_state_dict(state)
    assert_same([list(restarted), list(restarted)], [list(batches), list(loader)])
    with pytest.raises(ValueError, match="seed"):
        DataLoader(loader.dataset, 2, True, num_workers="auto", seed=3).load_state_dict(state)


def test_it_survives_being_rebuilt_from_its_attributes():
    loader = DataLoader(numbers(4), num_workers="auto")
    assert isinstance(loader.num_workers, int)
    names = "num_workers", "seed", "automatic"
    for rebuilt in (
        DataLoader(loader.dataset, **{name: vars(loader)[name] for name in names}),
        DataLoader.from_torch(loader),
        pickle.loads(pickle.dumps(loader)),
        copy.deepcopy(loader),
    ):
        assert (rebuilt.seed, '"auto"' in rebuilt.explain()) == (loader.seed, True)
    loader.num_workers = 2
    assert '"auto"' not in loader.explain()


def test_its_numbers_carry_no_setting_to_another_loader():
    loader = DataLoader(numbers(4), num_workers="auto")
    assert type(loader.num_workers) is type(loader.seed) is int
    other = DataLoader(numbers(4), num_workers=loader.num_workers)
    assert (other.seed, '"auto"' in other.explain()) == (None, False)
    with pytest.raises(ValueError, match="seed"):
        DataLoader(numbers(4), seed=loader.seed).load_state_dict(loader.state_dict() | {"seed": 1})


def test_bad_values_are_named():
    with pytest.raises(ValueError, match='an integer or "auto"'):
        DataLoader(range(3), num_workers="many")
    with pytest.raises(ValueError, match="needs a seed"):
        DataLoader(range(3)).num_workers = "auto"


class Labels(data.Dataset):
    def __init__(self):
        self.array, self.items = np.zeros(60, int), [0] * 200

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return self.array[index] + self.items[index]

    def edit(self, version):
        self.array[:] = version
        self.items[:60] = [version] * 60


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("transport", ["fork", "portable"])
def test_an_epoch_sees_the_dataset_as_it_was_at_iter(restless, persistent, transport, monkeypatch):
    if transport == "portable":
        monkeypatch.setattr(executor, "PROCESS_POOL", PortablePool)
    dataset = Labels()
    with DataLoader(dataset, num_workers="auto", persistent_workers=persistent) as loader:
        for version in range(3):
            dataset.edit(version)
            batches = iter(loader)
            dataset.edit(-1)
            assert flatten(batches) == [2 * version] * 60
    assert {1, 3} <= set(restless)


@pytest.mark.posix
def test_brief_epochs_start_no_template_and_are_tuned_as_they_end(restless, monkeypatch):
    def processes_of_an_epoch():
        batches = iter(loader)
        names = sorted(child.name for child in multiprocessing.active_children())
        assert flatten(batches) == list(range(len(loader)))
        return names

    monkeypatch.setattr(policies, "_BRIEF_SECONDS", 60)
    with DataLoader(list(range(40)), num_workers="auto", collate_fn=torch.tensor) as loader:
        assert "seqloader-template" in processes_of_an_epoch()
        wanted = len(restless) + 2
        while len(restless) < wanted:
            count, changes = loader.stats().num_workers, len(restless)
            assert processes_of_an_epoch() == [f"seqloader-worker-{n}" for n in range(count)]
            assert len(restless) <= changes + 1
        loader.dataset.append(40)
        assert "seqloader-template" in processes_of_an_epoch()


class Signed(Labels):
    def __getitem__(self, index):
        return super().__getitem__(index) + self.offset, os.getpid()


def set_offset(_):
    data.get_worker_info().dataset.offset = 100


@pytest.mark.programs
def test_workers_started_afresh_are_kept_and_get_the_dataset_anew(monkeypatch):
    monkeypatch.setattr(Tuner, "observe", lambda *_: None)
    options = {"multiprocessing_context": AFRESH, "worker_init_fn": set_offset}
    dataset, makers = Signed(), set()
    with DataLoader(dataset, 60, num_workers="auto", persistent_workers=True, **options) as loader:
        for version in range(3):
            dataset.edit(version)
            [(labels, pids)] = loader
            assert labels.tolist() == [100 + 2 * version] * 60
            makers.update(pids.tolist())
    assert len(makers) == 1


@pytest.fixture
def grown(monkeypatch):
    """An iterator that has a worker which was added later, that worker, and its parent."""
    monkeypatch.setattr(Tuner, "observe", lambda tuner, *_: setattr(tuner, "count", 2))
    options = {"num_workers": "auto", "multiprocessing_context": "fork"}
    with DataLoader(Computed(slow_pid, 10**6), **options) as loader:
        first = next(batches := iter(loader))
        added = psutil.Process(next(batch.item() for batch in batches if batch != first))
        processes = added, added.parent()
        assert added.ppid() != os.getpid()
        yield batches, *processes
    wait_until(lambda: not any(is_running(each.pid) for each in processes))


@pytest.mark.posix
def test_the_death_of_an_added_worker_is_named(grown):
    batches, worker, _ = grown
    worker.send_signal(signal.SIGKILL)
    with pytest.raises(RuntimeError, match=rf"pid {worker.pid}.*SIGKILL"):
        list(batches)


@pytest.mark.posix
def test_added_workers_outlive_signals_and_their_template(grown, monkeypatch):
    batches, worker, template = grown
    for process, number in itertools.product((worker, template), (signal.SIGINT, signal.SIGTERM)):
        process.send_signal(number)
    assert worker.pid in flatten(itertools.islice(batches, 20))
    assert is_running(template.pid)
    template.kill()
    assert worker.pid in flatten(itertools.islice(batches, 80, 100))
    monkeypatch.setattr(Tuner, "observe", lambda tuner, *_: setattr(tuner, "count", 3))
    with pytest.raises(RuntimeError, match="forks more workers has ended"):
        list(batches)
