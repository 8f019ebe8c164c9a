import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch

import seqloader
from seqloader import DataLoader, DevicePrefetch
from seqloader.wrappers.transfers import dense_parts
from tests.support import Computed, assert_same, flatten, image, numbers, wait_until


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "seqloader-read-ahead"]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not readers()


def test_it_yields_the_loaders_batches(make_loader):
    loader = make_loader(Computed(lambda n: {"x": image(n), "y": n, "name": str(n)}, 9), 2)
    expected = [{**batch, "x": batch["x"].half()} for batch in loader]
    prefetched = DevicePrefetch(loader, "cpu", dtype=torch.half)
    for _ in range(2):
        assert_same(list(prefetched), expected)
    assert len(prefetched) == 5
    assert next(iter(DevicePrefetch(loader, "meta")))["y"].is_meta


@pytest.mark.parametrize("depth", [1, 3])
def test_it_keeps_exactly_depth_batches_ahead(depth):
    read = []
    batches = iter(DevicePrefetch(map(read.append, range(99)), depth=depth))
    for taken in range(1, 4):
        next(batches)
        wait_until(lambda wanted=taken + depth: len(read) >= wanted)
        time.sleep(0.02)
        assert len(read) == taken + depth


def test_an_error_arrives_at_its_position(make_loader):
    batches = iter(DevicePrefetch(make_loader(Computed(lambda n: 6 // (n - 2), 4)), depth=4))
    assert [next(batches), next(batches)] == [-3, -6]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [6]
    assert list(batches) == []


def test_a_break_or_an_error_leaves_nothing_behind(make_loader):
    prefetched = DevicePrefetch(
        make_loader(Computed(lambda n: time.sleep(0.05) or 1 / (n - 1), 99))
    )
    for _ in prefetched:
        break
    assert readers() + multiprocessing.active_children() == []
    try:
        list(prefetched)
    except ZeroDivisionError:
        assert len(readers()) == 1
    assert readers() + multiprocessing.active_children() == []


def test_a_new_epoch_ends_the_old_one():
    with DevicePrefetch(DataLoader(numbers(20), num_workers=2, persistent_workers=True)) as loader:
        old = iter(loader)
        next(old)
        assert flatten(loader) == list(range(20))
        with pytest.raises(RuntimeError, match="a newer epoch"):
            next(old)


@pytest.mark.posix
def test_ctrl_c_does_not_wait_for_a_stuck_read():
    release = threading.Event()

    def stuck():
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)
        yield release.wait()

    with pytest.raises(KeyboardInterrupt):
        list(DevicePrefetch(stuck()))
    [thread] = readers()
    release.set()
    thread.join()


@pytest.mark.parametrize(
    "options",
    [
        *[{"depth": depth} for depth in (0, 1.5, None)],
        *[{"dtype": dtype} for dtype in (torch.int32, "half", np.float16)],
        *[{"device": device} for device in ("gpu", "cuda:99", 1.5)],
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DevicePrefetch([], **options)


@pytest.mark.filterwarnings("ignore:Sparse|The PyTorch API of nested:UserWarning")
def test_every_layout_comes_apart_into_dense_tensors():
    eye, jagged = torch.eye(2), torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged)
    for tensor in (eye, eye.to_sparse(), eye.to_sparse_csr(), eye.to_sparse_csc(), jagged):
        parts = dense_parts(tensor)
        assert {part.layout for part in parts} == {torch.strided}
        assert sum(part.sum() for part in parts if part.is_floating_point()) == 2


@pytest.mark.gpu
def test_batches_are_intact_while_the_gpu_is_busy(make_loader):
    prefetched = DevicePrefetch(make_loader(Computed(image, 512), 8), dtype=torch.half)
    for _ in range(2):
        sums = []
        for batch in prefetched:
            assert (batch.is_cuda, batch.dtype) == (True, torch.half)
            torch.cuda._sleep(10_000_000)  # so that the batch is freed before it is read
            sums.append(batch.float().mean(dim=(1, 2)))
        assert torch.cat(sums).tolist() == list(range(512))


@pytest.mark.gpu
def test_batches_that_are_on_the_gpu_already():
    batches = [torch.full((1 << 20,), float(n)) for n in range(20)]
    nested = DevicePrefetch(DevicePrefetch(batches), dtype=torch.half)
    assert [batch.float().mean().item() for batch in nested] == list(range(20))


def test_stats_count_the_waiting_of_the_loop_and_not_of_the_thread():
    def slowly(n):
        time.sleep(0.02)
        return n

    loader = DataLoader(Computed(slowly, 3))
    batches = iter(prefetch := DevicePrefetch(loader, "cpu", depth=4))
    next(batches)
    wait_until(lambda: not readers())
    time.sleep(0.5)
    assert len(list(batches)) == 2
    assert prefetch.stats().samples == 3
    assert 0 < prefetch.stats().waiting_share < loader.stats().waiting_share / 2


def test_an_epoch_whose_order_the_seed_cannot_fix_is_refused():
    sampler = torch.utils.data.WeightedRandomSampler([1] * 4, 4)
    loader = seqloader.DataLoader(range(4), sampler=sampler, num_workers=1, seed=0)
    with pytest.raises(RuntimeError, match="BatchLimit outside"):
        list(DevicePrefetch(seqloader.BatchLimit(loader, 6, "continue"), "cpu"))
    assert len(list(seqloader.BatchLimit(DevicePrefetch(loader, "cpu"), 6, "continue"))) == 6
