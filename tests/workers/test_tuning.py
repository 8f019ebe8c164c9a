"""The tuner's choices, on a model of a machine, and the limits that it reads from the system."""

import os
import random
from collections import Counter
from typing import NamedTuple

import pytest

from seqloader.base import resources
from seqloader.integrations import diagnose
from seqloader.workers.tuning import MAX_WORKERS, Measurement, Meter, Tuner, Usage


class Model(NamedTuple):
    """A training loop on eight cores, with its times in milliseconds."""

    step: float
    cpu: float
    io: float = 0
    concurrent_reads: int = 1000

    def measure(self, workers, noise):
        step, cpu, io, receive = (each / 1000 for each in (*self[:3], 0.1))
        io *= max(1, workers / self.concurrent_reads)
        period = max((cpu + io) / workers, cpu / 8) * noise
        return Measurement(step, max(receive, period - step), receive, cpu, io)


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: resources.Cores(8, "8 core(s)"))
    monkeypatch.setattr(resources, "free_memory", lambda: 1000e6)


def usual_count(tuner, model, worker_memory=1e6):
    """The number that it is at for at least nine tenths of the time."""
    dice, counts = random.Random(0), Counter()
    for _ in range(300):
        noise = dice.uniform(0.99, 1.01)
        tuner.observe(model.measure(tuner.count, noise), MAX_WORKERS, lambda: worker_memory)
        counts[tuner.count] += 1
    [(count, times)] = counts.most_common(1)
    assert times > 270
    return count


@pytest.mark.parametrize(
    ("model", "expected", "reason"),
    [
        (Model(step=0, cpu=0.1), [1], ""),
        (Model(step=100, cpu=1), [1], "a batch takes 1"),
        (Model(step=100, cpu=30), [1], "takes 30 ms to make and a step takes 100 ms"),
        (Model(step=20, cpu=95), [5], ""),
        (Model(step=1, cpu=100), [8], "CPU for no more on 8 core(s)"),
        (Model(step=5, cpu=1, io=97), [20], ""),
        (Model(step=0, cpu=1, io=500), [64], "the most"),
        (Model(step=0, cpu=1, io=100, concurrent_reads=12), range(12, 16), ""),
    ],
)
def test_it_settles_on_the_fewest_that_help(eight_cores, model, expected, reason):
    assert usual_count(tuner := Tuner(), model) in expected
    assert reason in tuner.reason


def test_it_follows_a_change_of_pace(eight_cores):
    tuner, steps = Tuner(), [20, 50, 9000, 35]
    assert [usual_count(tuner, Model(step, cpu=95)) for step in steps] == [5, 2, 1, 3]


def test_one_slow_spell_does_not_cost_it_its_workers(eight_cores):
    tuner, model = Tuner(), Model(step=20, cpu=95)
    for turn in range(40):
        tuner.observe(model.measure(tuner.count, 8 if turn == 30 else 1), MAX_WORKERS, lambda: 1)
        assert turn < 20 or tuner.count == 5


def test_no_more_workers_are_tried_for_batches_that_are_as_dear_to_receive(eight_cores):
    tuner, model = Tuner(), Model(step=0, cpu=0.1)
    for _ in range(50):
        tuner.observe(model.measure(tuner.count, 1), MAX_WORKERS, lambda: 1)
        assert tuner.count == 1


def test_workers_that_only_slow_each_other_are_given_up(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: resources.Cores(2, "2 core(s)"))

    class Contended:
        def measure(self, workers, noise):
            return Measurement(0, 0.003 * noise, 0.0001, cpu=0.003 * workers, startup=0.0012)

    assert usual_count(Tuner(), Contended()) == 1


def test_the_cost_of_new_workers_is_spread_over_their_epoch():
    meter = Meter()
    for length in (10, 3):
        meter.begin_epoch(2)
        for _ in range(length):
            meter.add(step=0, fetch=0.01, receive=0, startup=0.05)
            meter.add_usage(Usage(0.01, 0))
        meter.end_epoch(0.03)
    assert meter.measurement().startup == pytest.approx((0.05 + 0.03) / 10)


def test_memory_limits_it(eight_cores):
    assert usual_count(tuner := Tuner(), Model(step=20, cpu=100), worker_memory=600e6) == 1
    assert "memory for no more" in tuner.reason


@pytest.mark.parametrize("memory", [1e6, 600e6])
def test_a_loop_that_always_waits_seldom_has_its_workers_memory_measured(eight_cores, memory):
    tuner, model, calls = Tuner(), Model(step=1, cpu=100), []
    for _ in range(100):
        tuner.observe(model.measure(tuner.count, 1), MAX_WORKERS, lambda: calls.append(1) or memory)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step",
            "cgroup/job/step/cpu.max": "max 100000",
            "cgroup/job/step/memory.max": "max",
            "cgroup/job/cpu.max": "600000 100000",
            "cgroup/job/memory.max": "9000",
            "cgroup/job/memory.current": "6000",
            "cgroup/job/memory.stat": "anon 5000\ninactive_file 1000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc",
            "cgroup/cpu,cpuacct/cpu.cfs_quota_us": "600000",
            "cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "cgroup/memory/memory.limit_in_bytes": "9000",
            "cgroup/memory/memory.usage_in_bytes": "5000",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_ranks_share_the_cgroups_limits(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "PROC", tmp_path / "proc")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert resources.usable_cores() == (3, "a quota of 6 core(s) for 2 ranks")
    assert resources.free_memory() == 2000
    monkeypatch.setattr(os, "sched_getaffinity", lambda other: set(range(32 if other else 2)))
    assert resources.usable_cores().share == 2  # it is bound to cores of its own


@pytest.mark.parametrize(
    ("alone", "with_two", "step", "advised"),
    [
        ((10, 0.9), (9, 0.01), None, 2),  # a slow dataset on a busy machine
        ((9000, 1.0), (8000, 0.9), None, 0),
        ((10, 1.0), (19, 0.01), 0.5, 1),
        ((100, 1.0), (190, 0.02), 5.0, 0),
    ],
)
def test_diagnose_counts_the_overlap_with_the_step(alone, with_two, step, advised):
    trials = [diagnose._Trial(n, "multiprocessing", *t) for n, t in [(0, alone), (2, with_two)]]
    assert diagnose._choose(trials, step)[0].num_workers == advised
