"""Builds that are cut short, that race each other, or that run on a cluster."""

import errno
import gc
import multiprocessing
import os
import pickle
import signal
import time

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

import seqloader
from seqloader import open_cache
from seqloader.caching.building import FileStore
from seqloader.caching.fingerprint.files import SourceFiles
from tests.caching.test_classes import make_point_class
from tests.support import LOOPBACK, assert_same, resource


class Logged:
    """It notes each read in a file, and `trouble` happens once, at index 57."""

    def __init__(self, folder, trouble=None):
        self.folder, self.trouble = folder, trouble

    def __len__(self):
        return 100

    def __getitem__(self, index):
        with open(self.folder / "reads", "a") as log:
            print(index, os.getpid(), file=log)
        if index == 57 and self.trouble and not (self.folder / "troubled").exists():
            (self.folder / "troubled").touch()
            self.trouble()
        return expected(index)

    def reads(self):
        """The reads since last asked, less those that probe."""
        lines = (self.folder / "reads").read_text().splitlines()
        (self.folder / "reads").unlink()
        pairs = [tuple(map(int, line.split())) for line in lines]
        return [pair for pair in pairs if pair[0] not in PROBED]


PROBED = {0, 19, 39, 59, 79, 99}


def expected(index):
    return np.full(1000, index), "x" * index


def check(cached):
    assert_same(list(cached), [expected(index) for index in range(100)])


def die():
    psutil.Process().kill()


def in_processes(count, function):
    processes = [multiprocessing.get_context("fork").Process(target=function) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def lose_power(directory):
    with open(max(directory.glob("*/*.npy"), key=os.path.getsize), "r+b") as file:
        file.seek(-25 * 8000, os.SEEK_END)
        file.write(bytes(8))


def tear_the_journal(directory):
    [journal] = directory.glob("*/journal.jsonl")
    os.truncate(journal, journal.stat().st_size - 5)


def garble_the_journal(directory):
    [journal] = directory.glob("*/journal.jsonl")
    journal.write_text(journal.read_text().replace('"size": 40,', '"size": 41,'))


@pytest.mark.parametrize(
    ("then", "restart"),
    [(id, 50), (tear_the_journal, 40), (garble_the_journal, 30), (lose_power, 20)],
)
@pytest.mark.posix
def test_a_killed_build_resumes(cache, directory, tmp_path, then, restart):
    dataset = Logged(tmp_path, die)
    assert in_processes(1, lambda: cache(dataset, key=1, chunk_size=10)) == [-signal.SIGKILL]
    then(directory)
    with pytest.raises(FileNotFoundError, match="unfinished"):
        open_cache(directory)
    dataset.reads()
    check(cache(dataset, key=1, chunk_size=7))
    assert min(dataset.reads())[0] == restart
    check(open_cache(directory, verify=True))


@pytest.mark.posix
def test_a_full_disk_loses_no_finished_chunk(cache, directory, tmp_path):
    dataset, limits = Logged(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    cache([0], key=0)
    resource.setrlimit(resource.RLIMIT_FSIZE, (350_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"no room.*call cache\(\) again") as caught:
            cache(dataset, key=1, chunk_size=10)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert list(open_cache(directory)) == [0]
    dataset.reads()
    check(cache(dataset, key=1))
    assert min(dataset.reads())[0] == 40


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("trouble", [die, interrupt, lambda: 1 / 0])
@pytest.mark.posix
def test_the_old_cache_stays_until_the_new_one_is_whole(cache, directory, tmp_path, trouble):
    old, dataset = pickle.dumps(cache([7, 8], key=0)), Logged(tmp_path, trouble)
    assert in_processes(1, lambda: cache(dataset, key=1, chunk_size=10)) != [0]
    assert list(open_cache(directory, verify=True)) == list(pickle.loads(old)) == [7, 8]
    dataset.reads()
    check(cache(dataset, key=1))
    assert min(dataset.reads())[0] == 50
    assert len(list(directory.glob("seqloader-*"))) == 1


@pytest.mark.parametrize("room", [0, 1_300_000])
def test_the_old_cache_gives_way_on_a_full_disk(cache, directory, monkeypatch, caplog, room):
    def on_a_small_disk(write):
        def checked(*arguments):
            result = write(*arguments)
            used = sum(path.stat().st_size for path in directory.glob("*/*"))
            if used > room and (directory / "manifest.json").exists():
                raise OSError(errno.ENOSPC, "No space left on device")
            return result

        return checked

    cache([np.zeros(100_000)])
    monkeypatch.setattr(FileStore, "append", on_a_small_disk(FileStore.append))
    monkeypatch.setattr(SourceFiles, "save", on_a_small_disk(SourceFiles.save))
    options = {"batch_size": 10, "key": 1, "progress": False}
    seqloader.map_to_cache(lambda b: map(expected, b), iter(range(100)), directory, **options)
    check(open_cache(directory, verify=True))
    assert "to make room" in caplog.text


def test_chunks_of_another_dataset_are_not_resumed(cache, tmp_path):
    with pytest.raises(ZeroDivisionError, match="dataset index 57"):
        cache(Logged(tmp_path, lambda: 1 / 0), key=1, num_workers=2)
    assert list(cache(range(100), key=1)) == list(range(100))


@pytest.mark.posix
def test_one_process_builds_while_the_others_wait(cache, tmp_path):
    dataset = Logged(tmp_path, lambda: time.sleep(0.5))
    assert in_processes(3, lambda: check(cache(dataset, key=1))) == [0, 0, 0]
    assert sorted(index for index, _ in dataset.reads()) == sorted(set(range(100)) - PROBED)


def test_a_rebuild_leaves_an_open_cache_readable_and_a_later_one_clears_it_away(cache, directory):
    old = cache(list(np.arange(3)))
    assert (list(cache([5])), list(old)) == ([5], [0, 1, 2])
    del old
    gc.collect()
    assert list(cache([6])) == [6]
    assert len(list(directory.glob("seqloader-*"))) == 1


def test_it_deletes_only_what_it_wrote(cache, directory):
    cache([1])
    [build] = directory.glob("seqloader-*")
    theirs = [directory / "1.values.npy", build / "notes.npy"]
    for path in theirs:
        path.write_text("mine")
    assert list(cache([2])) == [2]
    assert [path.read_text() for path in theirs] == ["mine", "mine"]
    assert list(build.iterdir()) == theirs[1:]


@pytest.mark.parametrize("text", ["{}", "not JSON"])
def test_another_programs_manifest_is_left_alone(cache, directory, text):
    directory.mkdir()
    (directory / "manifest.json").write_text(text)
    with pytest.raises(ValueError, match="directory of its own"):
        cache([1])
    assert [path.read_text() for path in directory.iterdir()] == [text]


@pytest.mark.timeout(120)
@pytest.mark.usefixtures("dask_workers_start_afresh")
def test_a_cluster_builds_it_although_a_worker_is_killed(cache, directory, tmp_path):
    dataset = Logged(tmp_path, die)
    options = {**LOOPBACK, "local_directory": tmp_path}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        check(cache(dataset, key=1, chunk_size=5, client=client))
        points = [make_point_class()(1, 2)]
        [point] = seqloader.cache(points, tmp_path / "points", client=client, progress=False)
        mapping = {"batch_size": 4, "key": 1, "client": client, "progress": False}
        sums = seqloader.map_to_cache(lambda b: [sum(b)], iter(range(9)), tmp_path / "s", **mapping)
    assert list(sums) == [6, 22, 8]
    assert vars(point) == vars(points[0])
    assert (tmp_path / "troubled").exists()
    assert os.getpid() not in {reader for _, reader in dataset.reads()}
    assert {path.suffix for path in directory.glob("*/*")} == {".npy"}


@pytest.mark.parametrize("targets", [range(4), dict(enumerate(range(4)))])
def test_targets_of_other_types_follow_a_replacement(tmp_path, targets):
    class Labelled:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return 1 // (index - 1)

    (dataset := Labelled()).targets = targets
    kept = seqloader.cache(dataset, tmp_path, max_errors=1, progress=False).targets
    assert [kept[index] for index in range(4)] == [0, 2, 2, 3]
