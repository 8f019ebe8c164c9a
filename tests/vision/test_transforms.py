"""Random chains of transforms, against the installed torchvision."""

import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

from seqloader import ArrayDataset, Pipeline, transform_batch
from seqloader.reading.tables import RAND_RANGE, draw_integers
from tests.support import assert_matches_torch, assert_same, seed_everything
from tests.vision.data import assert_same_epochs, explained, make, pixels

VERSIONS = st.sampled_from([v1, v2])
SIDES = st.integers(0, 4)
PADDING = {
    "padding": SIDES | st.tuples(SIDES, SIDES) | st.tuples(SIDES, SIDES, SIDES, SIDES),
    "fill": st.sampled_from([0, 7, 7.5, (1, 2, 3), 300]),
    "padding_mode": st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
}
SIZES = st.integers(3, 12) | st.tuples(st.integers(3, 12), st.integers(3, 12))


def of(name, **arguments):
    return st.builds(lambda version, **a: getattr(version, name)(**a), VERSIONS, **arguments)


def unknown(image):
    torch.rand(2), random.random()
    return image


def v2_to_tensor():
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        return v2.ToTensor()


GEOMETRY = st.one_of(
    of("Pad", **PADDING),
    of("CenterCrop", size=SIZES),
    of("RandomCrop", size=SIZES, pad_if_needed=st.booleans(), **PADDING),
    of("RandomCrop", size=st.sampled_from([5, (7, 9), (7, 4), (3, 9)])),
    of("RandomHorizontalFlip", p=st.sampled_from([0, 0.3, 0.5, 1.0])),
    of("RandomVerticalFlip"),
)
DTYPES = st.sampled_from([torch.float32] * 4 + [torch.float64, torch.half, torch.bfloat16])
FLOATS = of("ConvertImageDtype", dtype=DTYPES) | st.builds(v2.ToDtype, DTYPES, st.booleans())
TO_TENSORS = st.one_of(
    st.tuples(st.builds(v1.ToTensor) | st.builds(v2_to_tensor)),
    st.tuples(of("PILToTensor") | st.builds(v2.ToImage), GEOMETRY, FLOATS),
    st.tuples(of("PILToTensor") | st.builds(v2.ToImage), FLOATS),
)
NUMBERS = st.sampled_from([(0.1307,), [0.485, 0.456, 0.406], (3,)])
ON_TENSORS = of("Normalize", mean=NUMBERS, std=NUMBERS) | GEOMETRY | st.builds(v2.ToPureTensor)


@st.composite
def chains(draw, with_unknown=False):
    parts = [*draw(st.lists(GEOMETRY, max_size=3)), *draw(TO_TENSORS)]
    parts += draw(st.lists(ON_TENSORS, max_size=2))
    if with_unknown:
        parts.insert(draw(st.integers(0, len(parts))), unknown)
    nested = draw(st.integers(1, len(parts)))
    return draw(VERSIONS).Compose([draw(VERSIONS).Compose(parts[:nested]), *parts[nested:]])


def works(dataset):
    try:
        return bool(dataset[0])
    except (RuntimeError, TypeError, ValueError):
        return False


CLASSES = st.sampled_from([datasets.MNIST, datasets.CIFAR10, datasets.STL10])


@settings(max_examples=250)
@given(CLASSES, chains(), st.integers(1, 5))
def test_known_chains(cls, chain, batch_size):
    assume(works(dataset := make(cls, chain)))
    assert_same_epochs(dataset, batch_size=batch_size)
    # The comparison at the start of an epoch must never be what saves us.
    assert "than by sample" not in explained(dataset)


@settings(max_examples=100)
@given(CLASSES, chains(with_unknown=True), st.sampled_from([None, unknown]))
def test_chains_with_a_transform_that_may_draw_anything(cls, chain, target_transform):
    assume(works(dataset := make(cls, chain, target_transform)))
    assert_same_epochs(dataset)


@settings(max_examples=12)
@given(CLASSES, st.booleans().flatmap(chains), st.booleans())
def test_chains_on_workers(cls, chain, persistent):
    assume(works(dataset := make(cls, chain)))
    assert_same_epochs(dataset, 2, num_workers=2, persistent_workers=persistent)


@settings(max_examples=50)
@given(st.integers(1, 7), st.lists(st.integers(1, 2**28 - 1), min_size=1, max_size=4))
@example(3, [RAND_RANGE])
def test_one_call_draws_what_torch_draws_one_by_one(count, ranges):
    def one(limit):
        return int(torch.rand(1) * limit if limit == RAND_RANGE else torch.randint(limit, ()))

    torch.manual_seed(count)
    expected = [[one(limit) for limit in ranges] for _ in range(count)], torch.get_rng_state()
    torch.manual_seed(count)
    assert_same((draw_integers(count, tuple(ranges)).tolist(), torch.get_rng_state()), expected)


@pytest.mark.parametrize("version", [v1, v2])
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_the_usual_recipe_is_all_done_by_the_batch(version, mode):
    to_float = [v1.ToTensor()] if version is v1 else [v2.ToImage(), v2.ToDtype(torch.float, True)]
    crop = version.RandomCrop(7, 2, padding_mode=mode)
    parts = [crop, version.RandomHorizontalFlip(), *to_float, version.Normalize([1] * 3, [2] * 3)]
    report = explained(make(datasets.CIFAR10, version.Compose(parts)))
    assert "read by the batch on" in report
    assert f"by the batch on {', '.join(type(part).__name__ for part in parts)}" in report


IMAGES = torch.from_numpy(pixels(3, 7, 9))
CROP, NORMALIZE = v1.RandomCrop(5), v2.Normalize([0.5], [0.3])
WHOLE_SAMPLES = v2.Compose([v2.RandomCrop(5), v2.ToImage(), v2.ToDtype(torch.float, scale=True)])


@pytest.mark.parametrize(
    ("chain", "report"),
    [
        (Pipeline(IMAGES / 255).map(NORMALIZE), "by the batch on"),
        (Pipeline(pixels(7, 9, 3)).map(v1.ToTensor()).shuffle().map(CROP), "by the batch on"),
        (Pipeline(pixels(7, 9)).map(v2.ToImage()).zip(np.arange(11)), "by the batch on"),
        (Pipeline(IMAGES).map(CROP)[::2].map(v2.RandomVerticalFlip()), "by the batch on"),
        (Pipeline(IMAGES).map(CROP).concat(Pipeline(IMAGES).map(CROP)), "by the batch on"),
        (Pipeline(IMAGES).map(CROP).zip(Pipeline(IMAGES).map(CROP)), "batch on RandomCrop"),
        (Pipeline(IMAGES / 2).map(unknown).map(CROP).map(NORMALIZE), "on RandomCrop, Normalize"),
        (Pipeline(list(IMAGES / 2)).map(v1.Compose([unknown, NORMALIZE])), "batch on Normalize"),
        (Pipeline(IMAGES).map(CROP).map(torch.Tensor.float), "map(float) was traced"),
        (Pipeline(IMAGES).zip(np.arange(11)).map(v2.RandomCrop(5)), "by the batch on"),
        (Pipeline(IMAGES).zip(IMAGES).map(v2.RandomCrop(5)), "gives RandomCrop more than an image"),
        (Pipeline(make(datasets.CIFAR10, None)).map(WHOLE_SAMPLES), "by the batch on"),
        (
            Pipeline(ArrayDataset(x=IMAGES, y=torch.arange(11))).map(WHOLE_SAMPLES),
            "by the batch on",
        ),
        (Pipeline(IMAGES / 2).map(v2.ToImage()).map(v1.Normalize([1], [2])), "by the batch on"),
        (Pipeline(IMAGES).map(CROP).concat(IMAGES[:, :, :5, :5]).shuffle(), "batch on RandomCrop"),
        (Pipeline(IMAGES).map(tv_tensors.Image).map(v2.RandomCrop(5)), "batch on RandomCrop"),
    ],
)
def test_a_pipelines_map_of_a_known_transform(chain, report):
    assert report in " ".join(chain.batch(4).explain().split())
    assert_same_epochs(chain)
    seed_everything(0)
    expected = list(torch.utils.data.DataLoader(chain, 4, generator=torch.Generator()))
    seed_everything(0)
    assert_same(list(chain.batch(4)), expected)


def test_a_buffer_that_an_unknown_transform_refills_is_copied_in_time():
    buffer = torch.empty(3, 7, 9)
    assert_same_epochs(Pipeline(IMAGES).map(buffer.copy_).map(NORMALIZE))


class Doubling:
    def __call__(self, image):
        return image.mul_(2)


transform_batch.register(Doubling, Doubling.__call__)


@pytest.mark.parametrize("hold", [torch.clone, list], ids=["tensor", "list"])
@pytest.mark.parametrize("transform", [v1.Normalize([1], [2], inplace=True), Doubling()])
def test_a_transform_that_works_in_place_changes_the_data_as_it_does_in_torch(transform, hold):
    def scenario(loader_class):
        loader = loader_class(Pipeline(images := hold(IMAGES / 255)).map(transform), 4)
        assert "in place" in getattr(loader, "explain", lambda: "in place")()
        return list(loader), list(loader), images

    assert_matches_torch(scenario)
