"""`DevicePrefetch` on CUDA: against a stand-in for it, and in the `gpu` tests on the real one."""

import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from seqloader import DevicePrefetch
from seqloader.base import accelerators
from seqloader.wrappers.transfers import CudaTransfer


class Graph:
    __slots__ = ("__dict__", "edges")

    def __init__(self, number):
        self.stores = [{"x": torch.full((1 << 18,), float(number))}]
        self.edges = torch.tensor([number])

    def to(self, device):
        self.stores = [{"x": self.stores[0]["x"].to(device)}]
        self.edges = self.edges.to(device)
        return self


@pytest.fixture
def cuda(monkeypatch):
    """Four GPUs, on which a copy out of pinned memory is made only when someone waits for it."""
    local, copies = threading.local(), []

    def finish(*_):
        while copies:
            torch.Tensor.copy_(*copies.pop(0))

    def to(tensor, device, non_blocking=False):
        copies.append((result := torch.empty_like(tensor), tensor))
        return result

    @contextmanager
    def device(target):
        before = torch.cuda.current_device()
        torch.cuda.set_device(target.index)
        yield
        torch.cuda.set_device(before)

    event = SimpleNamespace(synchronize=finish)
    stream = SimpleNamespace(record_event=lambda: event, wait_event=finish)
    for name, value in {
        "Stream": lambda *_: stream,
        "current_stream": lambda *_: stream,
        "stream": nullcontext,
        "device": device,
        "current_device": lambda: getattr(local, "index", 0),
        "set_device": lambda index: setattr(local, "index", index),
        "is_initialized": lambda: True,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(accelerators, "available", lambda: torch.device("cuda"))
    monkeypatch.setattr(accelerators, "count", lambda kind: 4)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: True)
    monkeypatch.setattr(torch.Tensor, "to", to)


def refilled(buffer, count, ended):
    for number in range(count):
        yield buffer.fill_(number)
    ended.set()


def test_a_copy_ends_before_its_source_is_refilled(cuda):
    buffer, ended = torch.zeros(1), threading.Event()
    batches = iter(DevicePrefetch(refilled(buffer, 4, ended), depth=9))
    batches.start()
    ended.wait()
    assert [batch.item() for batch in batches] == [0, 1, 2, 3]


@pytest.mark.parametrize("target", [None, "cuda:1", "cpu"])
def test_the_loader_is_read_on_the_callers_device(cuda, target):
    torch.cuda.set_device(3)
    devices = (torch.cuda.current_device() for _ in range(2))
    assert list(DevicePrefetch(devices, target)) == [3, 3]


@pytest.mark.parametrize("target", ["cpu", "meta"])
def test_a_cpu_target_does_not_touch_cuda(monkeypatch, target):
    touched = []
    for name in ("is_available", "device_count", "current_device", "set_device", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: touched.append(name))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(accelerators, "available", lambda: touched.append("available"))
    assert len(list(DevicePrefetch([torch.ones(1)], target))) == 1
    assert touched == []


def test_the_tensors_inside_an_object_are_recorded_on_the_callers_stream(cuda, monkeypatch):
    recorded, graph = [], Graph(1)
    graph.itself = graph
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, _: recorded.append(tensor))
    CudaTransfer(torch.device("cpu"), None).receive(([graph], None))
    assert set(map(id, recorded)) == {id(graph.stores[0]["x"]), id(graph.edges)}


@pytest.mark.gpu
def test_one_pinned_buffer_may_be_refilled():
    buffer = torch.empty(1 << 24).pin_memory()
    batches = DevicePrefetch(refilled(buffer, 20, threading.Event()))
    assert [batch.unique().tolist() for batch in batches] == [[n] for n in range(20)]


@pytest.mark.gpu
def test_objects_are_intact_while_the_gpu_is_busy():
    means = []
    for graph in DevicePrefetch(map(Graph, range(50)), dtype=torch.half):
        assert (graph.edges.is_cuda, graph.stores[0]["x"].dtype) == (True, torch.half)
        torch.cuda._sleep(10_000_000)  # so that the graph is freed before it is read
        means.append(graph.stores[0]["x"].float().mean())
    assert torch.stack(means).tolist() == list(range(50))


@pytest.mark.gpu
def test_the_loader_is_read_on_the_current_gpu():
    with torch.cuda.device(last := torch.cuda.device_count() - 1):
        assert list(DevicePrefetch(torch.cuda.current_device() for _ in range(1))) == [last]
