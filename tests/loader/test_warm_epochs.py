"""With a seed and persistent workers, an epoch's first batches are made as the last one ends."""

import multiprocessing
import os
import sqlite3
import sys
import time
import types
from contextlib import closing, suppress
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils import data

from seqloader import DataLoader, ShardSampler
from tests.support import Computed, assert_same, flatten, random_draws, random_states, wait_until

WARM = {"seed": 0, "num_workers": 2, "persistent_workers": True}


class Logged:
    """It notes each read in a file, since a shared counter would switch warm epochs off."""

    def __init__(self, log, length=12):
        self.log, self.length = log, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.log.write(b".")
        return random_draws(index)

    def reads(self):
        return os.fstat(self.log.fileno()).st_size


@pytest.fixture
def log(tmp_path):
    with open(tmp_path / "log", "ab", buffering=0) as file:
        yield file


@pytest.mark.parametrize(
    "sampling",
    [
        lambda: {"shuffle": True},
        lambda: {"sampler": data.DistributedSampler(range(24), 2, 1)},
        lambda: {"sampler": ShardSampler(range(24), 2, 1)},
        lambda: {"sampler": data.WeightedRandomSampler([1] * 20, 12)},
    ],
)
def test_the_first_batches_are_made_early_and_once(log, sampling):
    here = DataLoader(Computed(random_draws, 12), 2, seed=0, **sampling())
    dataset, before = Logged(log), random_states()
    with DataLoader(dataset, 2, **sampling(), **WARM) as loader:
        for epoch in range(1, 4):
            assert_same(list(loader), list(here))
            assert loader.state_dict() == here.state_dict()
            wait_until(lambda: dataset.reads() >= 12 * epoch + 8)  # noqa: B023
    assert dataset.reads() == 3 * 12 + 8
    assert_same(random_states(), before)


def load_the_middle(loader):
    other = DataLoader(range(12), 2, sampler=loader.sampler, seed=0)
    other.set_epoch(1)
    next(iter(other))
    loader.load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda loader: loader.set_epoch(0),
        lambda loader: loader.sampler.set_epoch(7),
        lambda loader: setattr(loader.sampler, "seed", 9),
        lambda loader: setattr(loader.batch_sampler, "batch_size", 3),
        load_the_middle,
    ],
)
def test_a_wrong_guess_is_dropped(change):
    runs = []
    for options in (WARM, {"seed": 0}):
        sampler = data.DistributedSampler(range(12), 1, 0)
        with DataLoader(Computed(random_draws, 12), 2, sampler=sampler, **options) as loader:
            runs.append([list(loader)])
            change(loader)
            runs[-1] += [list(loader), list(loader)]
    assert_same(*runs)


class Troubled:
    """Its sample is the epochs that it has been set to. Epoch 1 goes wrong."""

    def __init__(self, trouble):
        self.trouble, self.epochs = trouble, []

    def __len__(self):
        return 6

    def set_epoch(self, epoch):
        self.epochs.append(epoch)
        if epoch == 1 and self.trouble == "set_epoch":
            raise IndexError("no such epoch")

    def __getitem__(self, index):
        if self.epochs[-1] == 1:
            {"raises": lambda: 1 / 0, "dies": lambda: os._exit(3), "hangs": hang}[self.trouble]()
        time.sleep(0.1 * (index == 5))  # so that the trouble comes before this epoch has ended
        return sum(10**epoch for epoch in self.epochs)


def hang():
    time.sleep(60)


@pytest.mark.parametrize("trouble", ["raises", "dies", "hangs", "set_epoch"])
def test_the_troubles_of_an_epoch_that_is_skipped_are_never_seen(trouble):
    with DataLoader(Troubled(trouble), **WARM) as loader:
        assert flatten(loader) == [1] * 6
        loader.set_epoch(2)
        assert flatten(loader) == [101] * 6


@pytest.mark.parametrize(
    ("trouble", "error"),
    [("raises", ZeroDivisionError), ("dies", RuntimeError), ("set_epoch", IndexError)],
)
def test_those_of_an_epoch_that_is_asked_for_are(trouble, error):
    with DataLoader(Troubled(trouble), **WARM) as loader:
        list(loader)
        with pytest.raises(error):
            list(loader)


def test_workers_outlive_a_wrong_guess_unless_they_are_stuck_in_it(tmp_path):
    def read(index):
        if index == 9:
            (tmp_path / "stuck").touch()
            hang()
        return os.getpid()

    sampler = data.SubsetRandomSampler([0] * 9)
    with DataLoader(Computed(read, 10), sampler=sampler, **WARM | {"num_workers": 1}) as loader:
        first = flatten(loader)
        loader.set_epoch(5)
        assert flatten(loader) == first
        batches = iter(loader)
        sampler.indices = [9] * 9  # too late for this epoch, and in time for the guess
        list(batches)
        wait_until((tmp_path / "stuck").exists)
        sampler.indices = [0] * 9
        assert flatten(loader) != first


@pytest.mark.parametrize("share", [multiprocessing.Array, None])
def test_a_dataset_with_shared_state_starts_cold(share):
    scale = share("i", 1) if share else torch.zeros(1).share_memory_()
    with DataLoader(Computed(lambda _: int(scale[0]), 4), **WARM) as loader:
        for value in range(3):
            scale[0] = value
            assert flatten(loader) == [value] * 4
            time.sleep(0.02)
        assert "scale is a shared" in loader.explain()


def test_shared_state_is_found_through_a_module_of_the_users(tmp_path):
    config = types.ModuleType("config")
    config.__file__, config.scale = str(tmp_path / "config.py"), multiprocessing.Value("i", 0)
    with DataLoader(Computed(lambda _: config.scale.value, 4), **WARM) as loader:
        for config.scale.value in range(3):
            assert flatten(loader) == [config.scale.value] * 4
            time.sleep(0.02)
        assert "config.scale is a shared" in loader.explain()


class Rewritten:
    """Every sample is the number that `write` last saved. It holds its folder as bytes, unseen."""

    def __init__(self, folder):
        self.folder = bytes(folder)

    @property
    def file(self):
        return Path(os.fsdecode(self.folder), "number")

    def write(self, number):
        self.file.write_text(str(number))

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return int(self.file.read_text())


class Slow(Rewritten):
    def __getitem__(self, index):
        number = super().__getitem__(index)
        time.sleep(0.2)  # so that the job is still running as the next epoch begins
        return number


class Listed(Rewritten):
    def write(self, number):
        self.file.with_name(str(number)).touch()

    def __getitem__(self, index):
        return len(os.listdir(self.folder)) - 1


class ReadBySetEpoch(Rewritten):
    def set_epoch(self, epoch):
        self.number = super().__getitem__(0)

    def __getitem__(self, index):
        return self.number


class ReadNatively(Rewritten):
    def write(self, number):
        self.path = str(self.file)
        with h5py.File(self.path, "w") as file:
            file["number"] = number

    def __getitem__(self, index):
        with h5py.File(self.path) as file:
            return int(file["number"][()])


class HeldOpen(Rewritten):
    def write(self, number):
        with open(self.file, "r+b" if number else "wb") as file:
            file.write(bytes([number]))
        if not number:
            self.array = np.memmap(self.file, mode="r")

    def __getitem__(self, index):
        return int(self.array[0])


class KeepingItsTime(Rewritten):
    def write(self, number):
        super().write(number)
        os.utime(self.file, (1, 1))


class InAFolder(Rewritten):
    def write(self, number):
        self.path = os.fsdecode(self.folder)
        pq.write_table(pa.table({"number": [number]}), self.file.with_suffix(".parquet"))

    def __getitem__(self, index):
        return pq.read_table(self.path, use_threads=False)["number"][0].as_py()


@pytest.mark.parametrize(
    "kind",
    [Rewritten, Slow, Listed, ReadBySetEpoch, ReadNatively, HeldOpen, KeepingItsTime, InAFolder],
)
def test_a_file_that_is_rewritten_between_epochs_is_read_again(tmp_path, kind):
    dataset = kind(tmp_path)
    dataset.write(0)
    with DataLoader(dataset, **WARM) as loader:
        for number in range(3):
            assert flatten(loader) == [number] * 6
            time.sleep(0.1)
            dataset.write(number + 1)
        assert f"{tmp_path}" in loader.explain()
        assert "has changed between epochs" in loader.explain()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists maps")
def test_an_edit_through_a_map_that_is_never_flushed_is_seen(tmp_path):
    labels = np.memmap(path := tmp_path / "labels", mode="w+", shape=1)
    with DataLoader(Computed(lambda _: path.read_bytes()[0], 6), **WARM) as loader:
        for labels[0] in range(3):
            assert flatten(loader) == [labels[0]] * 6
            time.sleep(0.1)


def test_a_commit_to_a_write_ahead_log_is_seen(tmp_path):
    path = tmp_path / "labels.db"

    def read(_):
        with closing(sqlite3.connect(path)) as reader:
            return reader.execute("select max(number) from labels").fetchone()[0]

    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.executescript("pragma journal_mode=wal; create table labels (number)")
        with DataLoader(Computed(read, 6), **WARM) as loader:
            for number in range(3):
                writer.execute("insert into labels values (?)", [number])
                assert flatten(loader) == [number] * 6
                time.sleep(0.1)


def test_a_file_that_is_made_for_the_next_epoch_is_not_missed(tmp_path):
    class PerEpoch(Rewritten):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return int(self.file.with_name(str(self.epoch)).read_text())

    with DataLoader(PerEpoch(tmp_path), **WARM) as loader:
        for epoch in range(3):
            (tmp_path / str(epoch)).write_text(str(epoch))
            assert flatten(loader) == [epoch] * 6
            time.sleep(0.1)


def test_files_that_are_only_read_or_only_written_leave_epochs_warm(tmp_path):
    class Writing(Rewritten):
        def __getitem__(self, index):
            with self.file.with_name("log").open("a") as file:
                file.write(".")
            return super().__getitem__(index)

    dataset = Writing(tmp_path)
    dataset.write(7)
    with DataLoader(dataset, **WARM) as loader:
        for epoch in range(1, 4):
            assert flatten(loader) == [7] * 6
            wait_until(lambda: (tmp_path / "log").stat().st_size >= 6 * epoch + 4)  # noqa: B023
            (tmp_path / "checkpoint").write_text(str(epoch))
    assert (tmp_path / "log").stat().st_size == 3 * 6 + 4


def test_too_many_files_to_note_are_not_trusted(tmp_path):
    class Searching(Rewritten):
        def __getitem__(self, index):
            for number in range(1200):
                with suppress(FileNotFoundError):
                    self.file.joinpath(*["x" * 200] * 6).with_name(str(number)).read_text()
            return index

    with DataLoader(Searching(tmp_path), **WARM) as loader:
        for _ in range(2):
            assert flatten(loader) == list(range(6))
            time.sleep(0.5)
        assert "no room to note the files" in loader.explain()
