from fractions import Fraction
from pathlib import Path

import cloudpickle
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqloader import DataLoader, pack, take
from tests.storage.samples import TWINS, Box, Pair, exactly, lists_of, plain_leaves, row_class
from tests.support import Computed, TorchLoader, assert_same


@given(lists_of(plain_leaves | st.sampled_from([Path("a"), Fraction(1, 3), 2**70, {1}])))
def test_it_holds_the_items(items):
    packed = pack(iter(items))
    assert exactly(list(packed)) == exactly(items)
    assert exactly(packed[::-1]) == exactly(items[::-1])
    copy = cloudpickle.loads(cloudpickle.dumps(packed))
    assert exactly(list(take(copy, range(len(items))))) == exactly(items)


def test_classes_of_one_name_are_told_apart_unless_they_are_bare_namedtuples():
    twins = [TWINS[n % 2](n) for n in range(6)]
    assert_same(list(pack(twins)), twins)
    rows = [row_class("x")(n) for n in range(100)]
    assert list(pack(rows)) == rows


@pytest.mark.parametrize(
    "sample",
    [
        str,
        lambda n: (str(n).encode(), n, [n / 2, 0.0]),
        lambda n: [np.full(2, n), np.array(n), np.float32(n), n % 2 == 0],
        lambda n: Pair({"name": str(n)}, torch.full((2,), n, dtype=torch.bfloat16)),
    ],
)
def test_uniform_items_are_read_by_column(sample, make_loader):
    items = [sample(n) for n in range(7)]
    loader = make_loader(pack(items), 3, worker_init_fn=int)
    assert "one copy per column" in loader.explain()
    assert_same(list(loader), list(TorchLoader(items, 3)))


def test_dataclasses_are_read_by_column():
    items = [Box(np.ones(2) * n, str(n)) for n in range(5)]
    assert_same(list(DataLoader(pack(items), 3)), list(DataLoader(items, 3)))


def test_changing_an_item_leaves_the_list_alone():
    packed = pack([np.zeros(1), np.zeros(2)])
    packed[1][:] = 1
    assert packed[1].tolist() == [0, 0]


def test_odd_input():
    loop = []
    loop.append(loop)
    assert len(pack([loop])[0]) == 1
    assert list(pack([{n: n} for n in range(300)])) == [{n: n} for n in range(300)]
    assert pack(["\udcff"])[0] == "\udcff"
    with pytest.raises(TypeError, match=r'field \["f"\].*will not pickle'):
        pack([{"f": lambda: None}])
    with pytest.raises(TypeError, match="not a dict"):
        pack({"a": 1})


def test_a_worker_does_not_copy_it():
    def copied_bytes(paths):
        def read_all(_):
            before = psutil.Process().memory_full_info().uss
            assert sum(map(len, paths)) == 20_000_000
            return psutil.Process().memory_full_info().uss - before

        [copied] = DataLoader(Computed(read_all, 1), None, num_workers=1)
        return copied

    paths = [f"{n:400}" for n in range(50_000)]
    assert copied_bytes(pack(paths)) < copied_bytes(paths) / 10
