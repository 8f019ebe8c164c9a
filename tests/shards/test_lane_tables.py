"""The tables that speed a pass through the shuffle of shards give the indices of its arithmetic."""

import pickle

import numpy as np
import pytest

from seqloader.orders import lanes
from seqloader.orders.seeded import Permutations, permute_each


def test_tabled_permutations_are_the_computed_ones():
    random = np.random.default_rng(0)
    lengths = np.array([1, 2, 3, 4, 5, 31, 32, 33, 1000, 2**17 + 1, 2**20])
    keys, salts = random.bit_generator.random_raw(8), random.integers(2**40, size=len(lengths))
    numbers = random.integers(len(lengths), size=5000)
    positions = random.integers(lengths[numbers])
    expected = permute_each(positions, lengths[numbers], keys, salts[numbers])
    assert (Permutations(lengths, keys, salts)(positions, numbers) == expected).all()


@pytest.mark.parametrize("most", [1, 7, 300, 10**4, 10**6])
@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_a_pass_gives_what_scattered_lookups_do(most, ranks, monkeypatch):
    random = np.random.default_rng(most + ranks)
    blocks = lanes.Blocks(random.integers(most + 1, size=90), random.integers(10**7, size=90))
    order = lanes.in_lanes(blocks, lanes.lanes_for(ranks), 1, 2)
    starts = [0, *random.integers(len(order), size=3), len(order) - 9]
    parts = [order[start::ranks][:6000] for start in starts]
    found = [np.asarray(part).tolist() for part in parts]
    assert b"_open" not in (stored := pickle.dumps(parts))
    monkeypatch.setattr(lanes._LaneOrder, "_opened", lambda *_: None)
    assert [np.asarray(part).tolist() for part in pickle.loads(stored)] == found
