"""repr, describe, show, explain and profile."""

import sys
import time
from html.parser import HTMLParser

import numpy as np
import pytest
import seqtools
import torch
from PIL import Image
from torch.utils import data
from torchvision.transforms import Resize

import seqloader
from seqloader import Pipeline
from tests.support import Computed, assert_same, numbers, random_draws, random_states


def rows(report):
    return [line.split() for line in report.splitlines()[2:]]


def line(report, start):
    [found] = [each for each in report.splitlines() if each.strip().startswith(start)]
    return " ".join(found.split())


class Untouchable(Computed):
    def __repr__(self):
        raise AssertionError("its repr was called")


def test_repr_shows_the_chain_and_evaluates_nothing():
    source = Untouchable(lambda _: 1 / 0, 10**12)
    pipeline = Pipeline(seqtools.starmap(max, source)).shuffle()[:1000].zip(np.ones(1000)).batch(64)
    assert repr(pipeline.prefetch(2)) == (
        "Pipeline of 16 items\n"
        "  stage                                 length\n"
        "    Untouchable              1,000,000,000,000\n"
        "    seqtools.starmap(max)    1,000,000,000,000\n"
        "    shuffle(seed=0)          1,000,000,000,000\n"
        "    [:1000]                              1,000\n"
        "    ndarray (1000,) float64              1,000\n"
        "  zip                                    1,000\n"
        "  batch(64)                                 16\n"
        "  prefetch(2, sharedmem)                    16"
    )


def test_users_text_stays_text_in_html():
    text = '<img src=x onerror="alert(1)">&amp;'

    def function(_):
        time.sleep(0.01)
        return {text: 1}

    function.__name__ = text
    pipeline = Pipeline(np.ones(1)).map(function)
    for shown in (pipeline, pipeline.describe(), pipeline.batch(1).explain(), pipeline.profile()):
        tags, texts = [], []
        parser = HTMLParser()
        parser.handle_starttag = lambda tag, _, tags=tags: tags.append(tag)
        parser.handle_data = texts.append
        parser.feed(shown._repr_html_())
        assert "table" in tags
        assert "img" not in tags
        assert text in "".join(texts)


def test_describe():
    item = {"image": torch.zeros(3, 100, 10), "meta": (np.ones(5, "u1"), "é"), "ids": [1, 2, 3]}
    report = Pipeline([None, item]).describe(1)
    assert line(report, 'item["image"]') == 'item["image"] Tensor (3, 100, 10) float32 12 kB'
    assert line(report, 'item["meta"][0]') == 'item["meta"][0] ndarray (5,) uint8 5 B'
    assert line(report, 'item["meta"][1]') == 'item["meta"][1] str (1,) 2 B'
    assert line(report, 'item["ids"]').startswith('item["ids"] list (3,) int')
    assert report.startswith("Item 1: 12.1 kB")
    assert "(4, 6, 3) uint8 72 B" in line(Pipeline([Image.new("RGB", (6, 4))]).describe(), "item")


@pytest.fixture
def pyplot():
    matplotlib = pytest.importorskip("matplotlib")
    matplotlib.use("agg")
    from matplotlib import pyplot

    yield pyplot
    pyplot.close("all")


@pytest.mark.parametrize(
    ("picture", "batch_size"),
    [
        (torch.randn(3, 8, 6), None),
        (torch.randn(3, 8, 6).bfloat16(), 2),
        (torch.randn(1, 8, 6), 4),
        (np.ones((8, 6), "u1"), 3),
        (np.ones((8, 6, 3), "u1"), None),
        (Image.new("P", (6, 8)), None),
    ],
)
def test_show_draws_a_labelled_grid(pyplot, picture, batch_size):
    pipeline = Pipeline(range(7)).map(lambda n: {"x": picture, "y": n, "name": "$\\oops$"})
    figure = (pipeline.batch(batch_size) if batch_size else pipeline).show(5)
    figure.canvas.draw()
    drawn = [axes for axes in figure.axes if axes.images]
    assert [axes.get_title() for axes in drawn] == [f"{n}, $\\oops$" for n in range(5)]
    assert {axes.images[0].get_array().shape[:2] for axes in drawn} == {(8, 6)}


def test_show_says_what_it_needs(pyplot, monkeypatch):
    with pytest.raises(ValueError, match="no image in item 0"):
        Pipeline(["text"]).show()
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"seqloader\[plot\]"):
        Pipeline([np.ones((2, 2))]).show()


ARRAYS = Pipeline(np.ones((8, 2))).zip(torch.arange(8))


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        (ARRAYS.shuffle().batch(2), "read by the batch on"),
        (ARRAYS.map(tuple).shuffle().batch(2), "map(tuple) was traced"),
        (ARRAYS.map(id).shuffle().batch(2), "off tracing map(id) stopped, as it calls id"),
        (ARRAYS.seeded_map(id).batch(2), "off seeded_map(id, seed=0) runs on each sample"),
        (ARRAYS.batch(2, collate_fn=list), "read by the batch off collate_fn is list"),
        (ARRAYS.concat(np.ones(2)).batch(2), "read by the batch off the parts of concat differ"),
        (ARRAYS.zip(numbers(8)).batch(2), "off tracing Computed stopped at support.py"),
        (ARRAYS.batch(2).prefetch(2), "workers off none start"),
        (ARRAYS.map(tuple).batch(2).prefetch(2), "stack into shared memory on"),
        (ARRAYS.batch(2).map(tuple).prefetch(2), "stack into shared memory off the stage before"),
        (ARRAYS.prefetch(2, "thread").prefetch(1), "workers off the later prefetch(1, sharedmem)"),
        (ARRAYS.prefetch(1).pipe(seqtools.smap, len), "workers on"),
        (ARRAYS.prefetch(1).pipe(seqtools.smap, len)[1:], "off the later seqtools.smap(len)"),
        (ARRAYS.prefetch(1).pipe(seqtools.batch, 2), "workers off the later seqtools.batch"),
        (seqloader.DataLoader(ARRAYS.prefetch(1)), "the dataset's prefetch off"),
        (seqloader.DataLoader(ARRAYS.batch(2), None), "read by the batch on"),
        (seqloader.DataLoader(ARRAYS, 2, True), "order as one array on"),
        (seqloader.DataLoader(ARRAYS, sampler=[1]), "order as one array off list is asked for"),
        (seqloader.DataLoader(ARRAYS, None), "read by the batch off batch_size is None"),
        (seqloader.DataLoader(ARRAYS, num_workers=2), "workers off none start"),
        (seqloader.DataLoader(ARRAYS, num_workers=2, worker_init_fn=id), "only worker_init_fn"),
        (seqloader.DataLoader(numbers(2), num_workers=2, collate_fn=list), "what list returns"),
        (seqloader.DataLoader(data.Subset(seqtools.smap(id, np.ones(2)), [0])), "smap(id) stopped"),
        (seqloader.DataLoader(data.ChainDataset([])), "off the dataset is iterable"),
        (seqloader.DataLoader(numbers(2), num_workers=1), "workers on 1 process "),
        (seqloader.DataLoader(seqloader.ArrayDataset(np.ones(1), [1])), "that is a Python list"),
        (Pipeline(torch.ones(2, 3, 4, 4)).map(Resize(2)).batch(2), "stopped, as it calls Resize"),
    ],
)
def test_explain(chain, expected):
    assert expected in " ".join(chain.explain().split())


def test_explain_notices_torchs_collate_map(torch_collate_map):
    torch_collate_map[torch.Tensor] = lambda batch, collate_fn_map: batch
    assert "another collate is registered" in ARRAYS.batch(2).explain()


def slow(item):
    time.sleep(0.02)
    return item


def half_as_slow(item):
    time.sleep(0.01)
    return item


def test_profile_times_each_stage_and_names_the_bottleneck():
    pipeline = Pipeline(numbers(40)).map(int).map(slow).shuffle().batch(2)
    report = pipeline.profile(3)
    labels = ["Computed", "map(int)", "map(slow)", "shuffle(seed=0)", "batch(2)"]
    assert [row[0] for row in rows(report)[:-1]] == labels
    assert float(rows(report)[2][1]) >= 40
    assert report.bottleneck == "map(slow)"
    assert report.endswith("The bottleneck is map(slow).")


def test_profile_allows_for_the_workers_that_share_a_stage():
    pipeline = Pipeline(range(9)).map(slow).prefetch(16, "thread").map(half_as_slow)
    assert pipeline.profile(3).bottleneck == "map(half_as_slow)"


def test_profile_leaves_a_read_by_column_whole():
    assert ARRAYS.shuffle().batch(2).profile().bottleneck == "batch(2), by the batch"
    assert seqloader.DataLoader(np.ones((8, 2))).profile().count("by the batch") >= 1


class SlowStream(data.IterableDataset):
    def __iter__(self):
        return map(slow, range(9))


class SlowBulk(Computed):
    def __getitems__(self, indices):
        return slow(indices)


@pytest.mark.parametrize(
    ("dataset", "options", "bottleneck"),
    [
        (seqtools.smap(slow, numbers(9)), {"num_workers": 2}, "seqtools.smap(slow)"),
        (numbers(9), {"collate_fn": slow}, "collate(slow)"),
        (numbers(9), {"sampler": Pipeline(range(9)).map(slow)}, "sampler"),
        (data.Subset(SlowBulk(None, 9), range(9)), {}, "SlowBulk"),
        (SlowStream(), {}, "SlowStream"),
    ],
)
def test_profile_of_a_loader(dataset, options, bottleneck):
    assert seqloader.DataLoader(dataset, **options).profile(3).bottleneck == bottleneck


def test_profiling_a_loader_leaves_it_as_it_was():
    loader = seqloader.DataLoader(Computed(random_draws, 9), sampler=iter(range(9)))
    before = random_states()
    loader.profile()
    assert_same(random_states(), before)
    assert sum(1 for _ in loader) == 9


def test_profile_raises_the_datasets_error_or_says_that_it_is_empty():
    with pytest.raises(ZeroDivisionError):
        seqloader.DataLoader(Computed(lambda n: 1 / n, 2)).profile()
    for empty in (Pipeline([]), seqloader.DataLoader([])):
        with pytest.raises(ValueError, match="nothing to profile"):
            empty.profile()


def test_profile_looks_along_the_whole_length():
    assert (
        Pipeline(range(50)).concat(Pipeline(range(50)).map(slow)).profile(4).bottleneck
        == "map(slow)"
    )


@pytest.mark.parametrize(
    "group",
    [
        lambda p: p,
        lambda p: p.batch(4, collate_fn=list),
        lambda p: p.batch(4, collate_fn=lambda samples: tuple(zip(*samples, strict=True))),
        lambda p: p.pipe(seqtools.batch, 4),
    ],
)
def test_show_finds_the_images_of_a_detection_dataset(pyplot, group):
    samples = [(torch.ones(2, 4), torch.rand(3, 8, 6), torch.tensor([n])) for n in range(8)]
    drawn = [axes for axes in group(Pipeline(samples)).show(5).axes if axes.images]
    assert [axes.get_title() for axes in drawn] == list("01234")
    assert {axes.images[0].get_array().shape for axes in drawn} == {(8, 6, 3)}
