"""Jobs that share a cache, as real processes that are suspended and killed."""

import hashlib
import multiprocessing
import os
import random
import signal
import threading
import time
from contextlib import suppress

import pytest

from seqloader.shards import cache as caching
from seqloader.shards import leases
from seqloader.shards.cache import Cache
from tests.shards.files import bytes_in, ids, write_many
from tests.support import wait_until

pytestmark = [pytest.mark.posix, pytest.mark.usefixtures("small_blocks")]
LAPSE = 0.3
INDEX = "f" * 32 + ".index"


@pytest.fixture
def soon_lapsing(monkeypatch):
    monkeypatch.setattr(leases, "_RENEW_SECONDS", 0.02)
    for module in (leases, caching):
        monkeypatch.setattr(module, "LAPSE_SECONDS", LAPSE)


@pytest.fixture
def start():
    processes = []

    def start(job, *arguments):
        processes.append(multiprocessing.get_context("fork").Process(target=job, args=arguments))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


def suspend(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


def suspended(process):
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
    return process


def succeeds(process):
    os.kill(process.pid, signal.SIGCONT)
    process.join(30)
    return process.exitcode == 0


def name_of(number):
    return f"{number:032x}.block"


def get(cache, number, meanwhile=object):
    """A block of about 1,000 bytes, which is checked."""
    data = hashlib.sha256(str(number).encode()).digest() * 30

    def make(create):
        writer = create(len(data))
        writer.write(data[:500])
        meanwhile()
        writer.write(data[500:])

    view = cache.get(name_of(number), make)
    assert view == data
    return view


def test_the_highest_limit_holds_for_as_long_as_its_job(folder, server, open_shards, start):
    write_many(folder / "large", "tar"), write_many(folder / "small", "jsonl")

    def large():
        shards = open_shards(f"{server.url}/large", cache_limit="1GB")
        list(shards)
        suspend()

    job, cache = suspended(start(large)), folder.with_name("cache")
    its_blocks = set(cache.glob("*.block"))
    small = open_shards(f"{server.url}/small", cache_limit=50_000)
    assert ids(small[:100]) == list(range(100))
    assert (its_blocks < set(cache.glob("*.block")), bytes_in(cache) > 400_000) == (True, True)
    job.kill(), job.join()
    assert ids(small[100:]) == list(range(100, 200))
    wait_until(lambda: not list(cache.rglob("*.part")))
    assert bytes_in(cache) <= 50_000


def test_processes_with_one_limit_stay_within_it(tmp_path, start):
    def job(seed):
        cache = Cache(tmp_path, 10_000)

        def check():
            with cache.lease("room", ""):
                files = {}
                for path in [*tmp_path.glob("locks/*.part"), *tmp_path.glob("*.block")]:
                    with suppress(FileNotFoundError):
                        files[path.name[:32]] = path.stat().st_size
            assert sum(files.values()) <= 10_000

        for number in random.Random(seed).choices(range(40), k=100):
            get(cache, number, check)

    assert all(map(succeeds, [start(job, seed) for seed in range(3)]))


def test_a_block_is_fetched_once_however_slowly(tmp_path, start, monkeypatch, caplog):
    monkeypatch.setattr(leases, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(leases, "LAPSE_SECONDS", 1)
    monkeypatch.setattr(leases, "_RENEW_SECONDS", 0.02)
    has_begun = multiprocessing.get_context("fork").Event()
    start(lambda: get(Cache(tmp_path, 10_000), 0, lambda: (has_begun.set(), time.sleep(1.5))))
    assert has_begun.wait(30)
    get(cache := Cache(tmp_path, 10_000), 1)  # which has no cause to wait
    assert "fetch a block" not in caplog.text
    get(cache, 0, pytest.fail)
    assert f"to fetch a block into {tmp_path}" in caplog.text


@pytest.mark.usefixtures("soon_lapsing")
@pytest.mark.parametrize("point", ["fetching", "making room", "updating", "reading"])
def test_a_suspended_process_is_passed(point, tmp_path, start):
    def job():
        cache, stops = Cache(tmp_path, 4000), [suspend]

        def stop_once(at):
            return at == point and stops and stops.pop()()

        get(cache, 0, lambda: stop_once("fetching"))
        with cache._room():
            stop_once("making room")
        cache.update(INDEX, lambda old: (stop_once("updating"), (old or b"") + b"a")[1])
        views = [get(cache, number) for number in range(3)]
        stop_once("reading")
        assert views == [bytes(get(cache, number)) for number in range(3)]

    process, cache = suspended(start(job)), Cache(tmp_path, 4000)
    for number in [0, 5, 6, 7]:
        get(cache, number)
    cache.update(INDEX, lambda old: (old or b"") + b"b")
    time.sleep(LAPSE)
    for fetch in (object, object, pytest.fail):  # all of the room is ours
        for number in [8, 9, 10]:
            get(cache, number, fetch)
    assert succeeds(process)
    assert (sorted(cache.read(INDEX)), bytes_in(tmp_path) <= 4000) == (list(b"ab"), True)


@pytest.mark.usefixtures("soon_lapsing")
def test_a_job_that_keeps_the_whole_cache_mapped_is_passed(tmp_path):
    views = [get(Cache(tmp_path, 3000), number) for number in range(3)]
    time.sleep(2 * LAPSE)
    with pytest.raises(caching.CacheFullError):
        Cache(tmp_path, 3000).add_ahead(name_of(3), lambda create: create(960), time.time())
    get(Cache(tmp_path, 3000), 3)
    assert views == [bytes(get(Cache(tmp_path / "other", 3000), number)) for number in range(3)]


@pytest.mark.usefixtures("soon_lapsing")
def test_processes_that_are_suspended_at_random(tmp_path, start):
    counts = multiprocessing.get_context("fork").RawArray("i", 3)

    def job(place):
        cache, numbers = Cache(tmp_path, 8000), random.Random(place)
        while True:
            get(cache, numbers.randrange(12))
            cache.update(INDEX, lambda _: b"index")
            counts[place] += 1

    jobs, moments = [start(job, place) for place in range(3)], random.Random(0)
    for _ in range(8):
        time.sleep(moments.random() / 50)
        os.kill(jobs[stopped := moments.randrange(3)].pid, signal.SIGSTOP)
        suspended(jobs[stopped])
        for place in {0, 1, 2} - {stopped}:
            goal = counts[place] + 20
            wait_until(lambda: counts[place] > goal)  # noqa: B023
        os.kill(jobs[stopped].pid, signal.SIGCONT)
    assert all(each.is_alive() for each in jobs)


def test_a_scan_is_awaited_until_it_is_suspended(
    folder, server, open_shards, start, monkeypatch, caplog
):
    monkeypatch.setattr(leases, "_QUIET_SECONDS", 0.3)
    monkeypatch.setattr(leases, "LAPSE_SECONDS", 1)
    monkeypatch.setattr(leases, "_RENEW_SECONDS", 0.02)
    numbers, is_scanning, may_go_on = (
        write_many(folder, "tar", 2),
        *(threading.Event() for _ in "ab"),
    )

    def hold_the_first_scan(request):
        is_scan = request.path == "/000.tar" and len(request.headers["Range"] or "") > 12
        if is_scan and not is_scanning.is_set():
            is_scanning.set()
            may_go_on.wait(30)

    def suspend_once_awaited():
        wait_until(lambda: f"to index {server.url}/000.tar" in caplog.text)
        os.kill(job.pid, signal.SIGSTOP)

    server.fault = hold_the_first_scan
    job = start(lambda: open_shards(f"{server.url}/000.tar")[49])
    assert is_scanning.wait(30)
    assert (ids(open_shards(f"{server.url}/001.tar")), "index" in caplog.text) == (numbers[50:], 0)
    (thread := threading.Thread(target=suspend_once_awaited)).start()
    assert ids(open_shards(f"{server.url}/000.tar")) == numbers[:50]
    thread.join(), may_go_on.set()
    assert succeeds(job)


def test_a_suspension_does_not_count_as_a_wait_for_room(tmp_path, start, monkeypatch):
    monkeypatch.setattr(caching, "_WAIT_SECONDS", 0.1)

    def job():
        cache = Cache(tmp_path, 1500)
        views = [get(cache, 0)]
        steps = [views.clear, object, suspend]
        cache.get(name_of(1), lambda create: create(999).write(bytes(999)), lambda: steps.pop()())

    process = suspended(start(job))
    time.sleep(0.15)
    assert succeeds(process)


def test_an_index_outlasts_blocks_once_another_job_has_read_it(tmp_path):
    Cache(tmp_path, 4000).update(INDEX, lambda _: b"index")
    cache = Cache(tmp_path, 4000)
    assert cache.read(INDEX) == b"index"
    for number in range(10):
        get(cache, number)
    assert cache.read(INDEX) == b"index"


def test_failed_fetches_drive_nothing_out(tmp_path):
    cache = Cache(tmp_path, 4000)
    for number in range(3):
        get(cache, number)
    for _ in range(5):
        with pytest.raises(ZeroDivisionError):
            get(cache, 3, lambda: 1 / 0)
    for number in range(3):
        get(cache, number, pytest.fail)


def test_what_an_earlier_release_is_writing_is_counted_and_spared(tmp_path):
    (part := tmp_path / f"{'a' * 32}.01234567.part").write_bytes(bytes(2000))
    cache = Cache(tmp_path, 4100)
    for number in range(5):
        get(cache, number)
    assert (part.exists(), bytes_in(tmp_path) <= 4100) == (True, True)
