"""An epoch is its chain: take any stage away, and it fails."""

import numpy as np
import pytest
import torch
from torch.utils import data

import seqloader
from seqloader.loader import chain, epoch, planned
from seqloader.loader.pulled import SampledBatch
from seqloader.loader.streamed import StreamBatch
from seqloader.reading.composites import in_reading_order, label_of
from seqloader.stages.base import SamplerGather
from seqloader.stages.batching import Batch
from seqloader.stages.mapping import LoaderTensors
from seqloader.stages.prefetching import Prefetch
from seqloader.workers.executor import Executor
from tests.support import flatten, numbers


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(6))


class Bypassed(Exception):
    pass


def refuse(*_):
    raise Bypassed


def labels(stages):
    return [label_of(stage) for _, stage in in_reading_order(stages)]


@pytest.mark.parametrize(
    ("dataset", "options", "stage", "reader"),
    [
        (numbers(6), {}, SamplerGather, "take"),
        (numbers(6), {"batch_size": None}, SamplerGather, "item"),
        (np.arange(6), {}, SamplerGather, "structure"),
        (numbers(6), {}, Batch, "compute"),
        (np.arange(6), {}, Batch, "compute"),
        (numbers(6), {"sampler": [1, 0]}, SampledBatch, "compute"),
        (Stream(), {}, StreamBatch, "compute"),
        (numbers(6), {}, Prefetch, "iterate"),
        (Stream(), {}, Prefetch, "iterate"),
        (numbers(6), {}, LoaderTensors, "iterate"),
    ],
)
def test_no_stage_is_bypassed(make_loader, monkeypatch, dataset, options, stage, reader):
    loader = make_loader(dataset, **{"batch_size": 2, **options})
    assert list(loader)
    monkeypatch.setattr(stage, reader, refuse)
    with pytest.raises(Bypassed):
        list(loader)


@pytest.mark.parametrize("dataset", [numbers(6), np.arange(6)], ids=["by sample", "by column"])
def test_the_batch_stage_gets_its_samples_from_the_gather(make_loader, monkeypatch, dataset):
    def reversed_gather(dataset, order):
        return SamplerGather(
            dataset[::-1] if hasattr(dataset, "shape") else [*range(6)][::-1], order
        )

    monkeypatch.setattr(planned, "SamplerGather", reversed_gather)
    assert flatten(make_loader(dataset, 2)) == [5, 4, 3, 2, 1, 0]


def test_only_the_prefetch_stage_starts_the_executor(make_loader, monkeypatch):
    monkeypatch.setattr(Executor, "run", refuse)
    monkeypatch.setattr(Prefetch, "iterate", lambda *_: iter(()))
    assert list(make_loader(numbers(6), 2)) == []


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_the_pipeline_shows_the_chain_that_is_iterated(monkeypatch):
    built = []
    monkeypatch.setattr(
        epoch, "build_chain", lambda *a: built.append(chain.build_chain(*a)) or built[-1]
    )
    loader = seqloader.DataLoader(numbers(6), 2, num_workers=1, max_errors=1, pin_memory=True)
    list(loader)
    stages = ["gather(order)", "batch(2)", "prefetch(1, sharedmem)", "max_errors", "tensors"]
    expected = ["Computed", *stages, *["pin"] * torch.cuda.is_available()]
    assert labels(built.pop()) == labels(loader.pipeline) == expected


def test_a_pipeline_has_the_same_stages():
    by_hand = seqloader.Pipeline(numbers(6)).batch(2).prefetch(1)
    by_loader = seqloader.DataLoader(numbers(6), 2, num_workers=1).pipeline
    for stages in (by_hand, by_loader):
        assert {Batch, Prefetch} <= {type(stage) for _, stage in in_reading_order(stages)}


def test_a_loaders_pipeline_stays_at_its_epoch_inside_another():
    loader = seqloader.DataLoader(numbers(9), 2, shuffle=True, num_workers=1, seed=0)
    latest = flatten(loader)
    assert flatten(seqloader.Pipeline(loader.pipeline).epoch(3)) == latest


def test_persistent_workers_keep_their_scheduler(monkeypatch):
    started = []
    start = Executor._start
    monkeypatch.setattr(Executor, "_start", lambda *a: started.append(1) or start(*a))
    with seqloader.DataLoader(numbers(9), 2, num_workers=2, persistent_workers=True) as loader:
        next(iter(loader))
        assert [flatten(loader), flatten(loader)] == [list(range(9))] * 2
    assert len(started) == 1
