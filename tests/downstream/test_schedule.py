"""A mix's phases come in order under the frameworks, which put samplers of their own in."""

import numpy as np
import pytest

import seqloader
from tests.downstream import loops
from tests.downstream.ranks import on_ranks

PHASES = [0] * 6 + [1] * 10 + [2] * 16  # by step. Each epoch has 8 steps of 6 samples.


def sample(index):
    return {"index": index, "noise": np.float32(0)}


def train(loop, seed, ranks, folder, cut):
    def make():
        schedule = {0: [1, 0, 0], 36: [0, 1, 0], 96: [0, 0, 1]}
        sources = [range(1000 * phase, 1000 * phase + 500) for phase in range(3)]
        mixed = seqloader.mix(sources, schedule, length=48, continuous=True).map(sample)
        return seqloader.DataLoader(mixed, 6 // ranks, shuffle=True, seed=seed)

    return [batch for epoch in loop(make, folder, cut) for batch in epoch]


def steps_of(loop, seed, ranks, folder, cut=None):
    by_rank, _ = on_ranks(ranks, train, loop, seed, ranks, folder, cut)
    return [[index for batch in step for index, _ in batch] for step in zip(*by_rank, strict=True)]


@pytest.mark.parametrize(("before", "after", "seed"), [(2, 1, 0), (1, 2, None)])
@pytest.mark.parametrize("loop", [loops.lightning_loop, loops.accelerate_loop, loops.trainer_loop])
def test_phases_stay_in_order_and_resume_on_other_ranks(tmp_path, loop, before, after, seed):
    whole = steps_of(loop, seed, before, tmp_path)
    assert [{index // 1000 for index in step} for step in whole] == [{each} for each in PHASES]
    rest = steps_of(loop, seed, after, tmp_path, "middle")
    assert [{index // 1000 for index in step} for step in rest] == [{each} for each in PHASES[11:]]
    assert len(np.unique(whole[:11] + rest)) == 6 * len(PHASES)
