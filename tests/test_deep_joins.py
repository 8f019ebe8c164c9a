"""Joining in a loop gives a dataset that loads, and the samples that shallow joins give."""

import copy
import pickle
from functools import reduce

import numpy as np
import pytest
import torch

import seqloader
from seqloader import DataLoader, Pipeline
from seqloader.samplers.blocks import Blocks, BlockSource, shuffle_of
from seqloader.stages import joining


def appended(parts):
    return reduce(lambda joined, part: joined.concat(part), parts[1:], Pipeline(parts[0]))


def prepended(parts):
    return reduce(lambda joined, part: Pipeline(part).concat(joined), parts[::-1], [])


def noisy(item, random):
    return item + random.random()


@pytest.mark.parametrize("join", [appended, prepended])
def test_thousands_of_concats(join, tmp_path):
    joined, expected = join(np.split(np.arange(3000), 1500)), list(range(3000))
    assert list(joined) == expected
    assert (joined[0], joined[-1]) == (0, 2999)
    assert list(pickle.loads(pickle.dumps(joined))) == list(copy.deepcopy(joined)) == expected
    for workers in (0, 1):
        loader = DataLoader(joined, 500, shuffle=True, num_workers=workers, seed=0)
        assert sorted(torch.cat(list(loader)).tolist()) == expected
    assert "concat" in repr(joined)
    assert loader.explain()
    assert 0 < joined.random_map(noisy).epoch(1)[0] < 1
    assert seqloader.mix([joined, [-1]], [1, 1], length=10).source_counts() == [5, 5]
    assert joined.cache(tmp_path, progress=False)[2999] == 2999


def test_thousands_of_additions():
    parts = [seqloader.ArrayDataset(part) for part in np.split(np.arange(3000), 1500)]
    batches = DataLoader(sum(parts[1:], parts[0]), 500, shuffle=True)
    assert sorted(torch.cat([column for [column] in batches]).tolist()) == list(range(3000))


class Fetched(BlockSource):
    fetch_ahead = check_room = reduce_for_worker = findings = place_of = None
    is_fetched = True

    def __init__(self, count):
        self.blocks = Blocks(np.full(3, count), np.full(3, 10**7))

    def __len__(self):
        return int(self.blocks.counts.sum())

    def __getitem__(self, index):
        return index


def test_flattening_changes_no_draw_order_or_fingerprint(monkeypatch, tmp_path):
    def results():
        parts = [Pipeline(range(n, 2 * n)).shuffle() for n in range(14)]
        joined = appended([prepended(parts), *parts]).random_map(noisy, seed=1)
        mixed = seqloader.mix([appended(parts), prepended(parts)], [1, 2]).random_map(noisy)
        fetched = appended([range(5), range(3), Fetched(4), *parts, Fetched(9), range(20)])
        stored = pickle.loads(pickle.dumps(joined))
        appended([[n] for n in range(14)]).cache(tmp_path, progress=False)
        files = {
            path: path.stat().st_mtime_ns
            for path in tmp_path.rglob("*")
            if path.is_file() and path.stat().st_size
        }
        return files, list(
            map(list, [joined.epoch(2), stored, mixed.epoch(1), shuffle_of(fetched, 0, 0)])
        )

    flattened = results()
    monkeypatch.setattr(joining, "_MAX_DEPTH", 100)
    assert results() == flattened


@pytest.mark.parametrize("count", [20, 150])
@pytest.mark.parametrize("convert", [np.float32, np.uint16, torch.tensor])
def test_joined_windows_are_read_by_column(count, convert):
    series = [np.arange(2 * (8 + n % 5)).reshape(-1, 2) + 100 * n for n in range(count)]
    joined = appended([seqloader.windows(convert(each), 6, stride=1) for each in series])
    expected = np.array([each[n : n + 6] for each in series for n in range(len(each) - 5)])
    order = np.random.default_rng(0).permutation(len(joined))
    pairs = joined.map(lambda window: (window[:4], window[4:]))
    for _ in range(2):
        loader = DataLoader(pairs, 64, sampler=order.tolist())
        found = torch.cat([torch.cat(batch, 1) for batch in loader])
        assert (found.numpy() == expected[order]).all()
    batch = seqloader.take(joined, order[:9].tolist())
    assert (seqloader.default_collate(batch).numpy() == expected[order[:9]]).all()
