"""Bad samples, and what a cache tells of its samples without reading them."""

import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from seqloader import Pipeline, TokenBatchSampler, open_cache
from seqloader.caching.storage import columns
from tests.storage.samples import Pair, boxes
from tests.support import Computed, assert_same


def lazily(path):
    with open(path, "rb") as file:
        return Image.open(io.BytesIO(file.read()))


@pytest.mark.parametrize("options", [{}, {"loader": lazily}])
def test_a_truncated_jpeg_is_replaced_and_listed(cache, directory, tmp_path, caplog, options):
    for number in range(8):
        (path := tmp_path / f"photos/{'ab'[number // 4]}/{number}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.effect_noise((64, 64), 50).convert("RGB").save(path)
    broken = tmp_path / "photos/a/3.jpg"
    broken.write_bytes(broken.read_bytes()[:1500])
    photos = ImageFolder(tmp_path / "photos", **options)
    with pytest.raises(OSError, match=r"(?s)truncated.*index 3"):
        cache(photos)
    cache(photos, max_errors=1, num_workers=1)
    assert "Sample 3 failed to read, and sample 4 takes its place. OSError" in caplog.text
    cached = pickle.loads(pickle.dumps(open_cache(directory)))
    [bad] = cached.errors
    assert bad.index == 3
    assert "truncated" in str(bad.error)
    assert str(bad.error).endswith(f"in {broken}")
    for index, source in enumerate([0, 1, 2, 4, 4, 5, 6, 7]):
        assert cached[index][0].tobytes() == photos[source][0].tobytes()
    assert (cached.targets, cached.classes) == ([label for _, label in cached], ["a", "b"])


class Failing(Computed):
    def __init__(self, *bad):
        super().__init__(None, 20)
        self.bad = bad

    def __getitem__(self, index):
        return index // (index not in self.bad)


@pytest.mark.parametrize("chunk_size", [1, 4, 20])
def test_the_next_good_sample_stands_in(directory, chunk_size):
    pipeline = Pipeline(Failing(0, 3, 4, 19))
    cached = pipeline.cache(directory, chunk_size=chunk_size, max_errors=4, progress=False)
    assert list(cached) == [1, 1, 2, 5, 5, *range(5, 19), 1]


def test_one_error_more_raises_and_a_higher_limit_resumes(cache, caplog):
    with pytest.raises(ZeroDivisionError, match=r"(?s)index 13.*one bad sample more"):
        cache(Failing(1, 13), chunk_size=5, max_errors=1)
    assert [bad.index for bad in cache(Failing(1, 13), max_errors=2).errors] == [1, 13]
    assert "at sample 10" in caplog.text


def test_a_lower_limit_resumes_no_replaced_sample(cache):
    with pytest.raises(ZeroDivisionError):
        cache(Failing(1, 13), key=0, chunk_size=5, max_errors=1)
    assert list(cache(Failing(), key=0)) == list(range(20))


def test_a_dataset_of_only_bad_samples_raises(cache):
    with pytest.raises(ZeroDivisionError, match="No sample could stand in"):
        cache(Failing(*range(20)), max_errors=10**9)


def test_a_hit_tells_of_its_replaced_samples_until_they_are_repaired(cache, caplog):
    cache(Failing(1), key=0, max_errors=1)
    caplog.clear()
    cache(Failing(1), key=0, max_errors=1)
    [message] = caplog.messages
    assert "in place of 1 that failed to read" in message
    with pytest.raises(ValueError, match="pass max_errors=1"):
        cache(Failing(1), key=0)
    assert list(cache(Failing(), key=0)) == list(range(20))
    assert "sample 1, which had been replaced, can now be read" in caplog.text


@pytest.mark.parametrize("container", [list, tuple, np.array, torch.tensor])
def test_targets_keep_their_type(cache, container):
    dataset = Failing(1)
    dataset.targets, dataset.classes = container(range(20)), {str(n): n for n in range(500)}
    cached = cache(dataset, max_errors=1)
    assert_same(cached.targets, container([0, 2, *range(2, 20)]))
    assert cached.classes == dataset.classes


def test_attributes_that_are_missing_or_cannot_be_stored_are_not_kept(cache, caplog):
    dataset = Failing()
    dataset.classes = {"a set"}
    cached = cache(dataset)
    assert not hasattr(cached, "targets")
    assert not hasattr(cached, "classes")
    assert "does not keep the dataset's classes" in caplog.text


def sample(n):
    return {
        "tokens": torch.arange(n),
        "ids": list(range(n)),
        "grid": np.ones((n % 3, n)),
        "fixed": np.ones((4, 2)),
        "either": [0.5] * n if n % 2 else np.ones(n),
        "raw": bytes(n),
        "pair": Pair([[0] * n, [1]], n),
        "text": "é" * n,
        "boxes": boxes(n),
    }


@pytest.mark.parametrize("field", [name for name in sample(0) if name != "pair"])
def test_lengths_are_those_of_the_field(cache, monkeypatch, field):
    cached = cache(Computed(sample, 7), chunk_size=3)
    if field not in ("text", "boxes"):
        monkeypatch.setattr(columns.Source, "read_rows", None)
        monkeypatch.setattr(columns.Fixed, "read_rows", None)
    assert_same(cached.lengths(field), np.array([len(sample(n)[field]) for n in range(7)]))


def test_lengths_follow_a_path_and_suit_the_samplers(cache):
    cached = cache(Computed(sample, 7))
    assert cached.lengths("pair", "left", 0).tolist() == list(range(7))
    assert cached.lengths("pair", 0, -1).tolist() == [1] * 7
    batches = TokenBatchSampler(cached.lengths("tokens"), 8)
    assert sorted(index for batch in batches for index in batch) == list(range(7))
    assert cache([b"ab", b""]).lengths().tolist() == [2, 0]
    assert cache([]).lengths("any").tolist() == []


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        (["token"], "no field 'token' among .*tokens"),
        (["pair", 1], "no len"),
        (["ids", 0], "range"),
    ],
)
def test_a_field_without_a_length_is_named(cache, field, cause):
    with pytest.raises(ValueError, match=rf"len\(sample\[.*{cause}"):
        cache(Computed(sample, 7)).lengths(*field)
