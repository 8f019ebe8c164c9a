"""Transforms on the kernels with only the import changed, with torch's loader as the oracle."""

import copy
import io
import os
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image, ImageOps
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.models import ResNet50_Weights
from torchvision.transforms import v2

import seqloader
from seqloader.vision import Decode, ImageFolder, codecs, folders, kernels, proof
from seqloader.vision.kernels import library
from tests.support import assert_matches_torch
from tests.tracing.checks import epoch_of
from tests.vision.data import (
    assert_close_with_same_draws,
    assert_same_epochs,
    explained,
    make,
    photograph,
    write_folder,
)

pytestmark = pytest.mark.skipif(bool(proof.why_unproved_here()), reason="the versions are unproved")
MODES = v1.InterpolationMode
NORMALIZE = v1.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.25])


class Pictures(data.Dataset):
    def __init__(self, pictures, transform):
        self.pictures, self.transform = pictures, transform

    def __len__(self):
        return len(self.pictures)

    def __getitem__(self, index):
        picture = self.pictures[index]
        is_file = isinstance(picture, bytes)
        return self.transform(Image.open(io.BytesIO(picture)) if is_file else picture)


def described(samples):
    """All that there is to see of each sample, as a `collate_fn`."""
    return [
        (type(each).__name__, each.stride(), each.as_subclass(torch.Tensor))
        if torch.is_tensor(each)
        else (each.mode, each.size, repr(each.info), each.tobytes())
        for each in samples
    ]


def encoded(picture, kind="JPEG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def random_picture(rng):
    size = [int(2 ** rng.uniform(0, 6.5)) for _ in range(2)]
    pixels = np.random.default_rng(rng.randrange(99)).integers(0, 256, (*size, 3), np.uint8)
    picture = Image.fromarray(pixels).convert(rng.choice(["RGB"] * 6 + ["L", "L", "P", "RGBA"]))
    picture.info["dpi"] = 72, 72
    can_be_jpeg = picture.mode in ("RGB", "L")
    kind = rng.choice([None, None, "PNG", "JPEG" if can_be_jpeg else None])
    return encoded(picture, kind) if kind else picture


def random_step(rng, t):
    def size():
        return rng.choice([rng.randint(1, 40), (rng.randint(1, 40), rng.randint(1, 40))])

    def method():
        return rng.choice([MODES.BILINEAR, MODES.BICUBIC] * 3 + [MODES.LANCZOS, MODES.NEAREST])

    makers = [
        lambda: t.Resize(size(), method()),
        lambda: t.Resize(rng.randint(1, 20), max_size=rng.randint(15, 30)),
        lambda: t.RandomResizedCrop(size(), interpolation=method()),
        lambda: t.RandomResizedCrop(size(), (0.5, 1), (0.2, 0.3)),
        lambda: t.CenterCrop(size()),
        lambda: t.RandomCrop(rng.randint(1, 6), rng.choice([None, None, 2])),
        t.RandomHorizontalFlip,
        t.RandomVerticalFlip,
        lambda: t.ColorJitter(*(rng.choice([0, 0.4, 0.9]) for _ in range(3)), rng.choice([0, 0.5])),
        lambda: t.Grayscale(rng.choice([1, 3])),
        lambda: t.RandomGrayscale(0.5),
        lambda: t.RandomRotation(
            rng.choice([15, 180, (90, 90)]), fill=rng.choice([0, 7, (1, 2, 3)])
        ),
        lambda: t.RandomRotation(20, MODES.BILINEAR, expand=rng.random() < 0.5),
        lambda: t.RandomApply([random_step(rng, t) for _ in range(2)], 0.6),
        lambda: t.Compose([random_step(rng, t) for _ in range(2)]),
        lambda: t.RandomChoice([random_step(rng, t) for _ in range(2)]),
        lambda: t.GaussianBlur(3),
        lambda: ImageOps.mirror,
        lambda: timm.data.transforms.RandomResizedCropAndInterpolation(9, interpolation="random"),
    ]
    return rng.choice(makers)()


ENDINGS = [
    [],
    [v1.ToTensor()],
    [v1.ToTensor(), NORMALIZE],
    [v1.ToTensor(), v1.Normalize(0.5, torch.tensor([0.3]), inplace=True), v1.RandomErasing()],
    [v1.PILToTensor(), v1.ConvertImageDtype(torch.float16)],
    [v1.PILToTensor()],
    [v2.ToImage(), v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([1], [3])])],
    [v2.ToImage(), v2.ToDtype(torch.bfloat16, scale=True), v2.ToPureTensor()],
    [v2.ToImage(), v2.ToDtype(torch.float64), v2.RandomHorizontalFlip()],
    [timm.data.transforms.MaybeToTensor(), NORMALIZE],
    [ResNet50_Weights.DEFAULT.transforms(crop_size=5, resize_size=7)],
]


@pytest.mark.filterwarnings("ignore")  # of the odd settings, from torchvision
@pytest.mark.parametrize("version", [v1, v2])
@pytest.mark.parametrize(
    "first_seed", range(0, int(os.environ.get("SEQLOADER_TEST_CHAINS", 200)), 50)
)
def test_random_chains_on_random_pictures(version, first_seed, resamples):
    for seed in range(first_seed, first_seed + 50):
        rng = random.Random(seed)
        steps = [random_step(rng, version) for _ in range(rng.randint(1, 4))]
        transform = version.Compose([*steps, *rng.choice(ENDINGS)])
        dataset = Pictures([random_picture(rng) for _ in range(6)], transform)
        try:
            assert_matches_torch(lambda cls: epoch_of(cls(dataset, collate_fn=described)))  # noqa: B023
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {transform}") from error
    assert len(resamples) > 20


@pytest.fixture
def resamples(monkeypatch):
    proof.kernels_match()
    calls, resampled = [], kernels.resampled
    monkeypatch.setattr(kernels, "resampled", lambda *a: calls.append(1) or resampled(*a))
    return calls


def recipe(t=v1):
    return t.Compose([t.RandomResizedCrop(24), t.ColorJitter(0.3, 0.3), v1.ToTensor(), NORMALIZE])


PICTURES = [photograph().resize((60 + n, 50)) for n in range(6)]
GLOBAL = recipe()


class Views:
    def __init__(self, transform):
        self.transforms = {"both": [transform]}

    def __call__(self, picture):
        return [self.transforms["both"][0](picture) for _ in range(2)]


class Inspecting(Pictures):
    """It counts, edits, copies and swaps its transform as it is read."""

    def __getitem__(self, index):
        assert isinstance(self.transform, v1.Compose)
        self.reads = getattr(self, "reads", 0) + 1
        self.transform.transforms[0].scale = 0.1 * self.reads, 1
        self.copies = copy.deepcopy(self.transform), pickle.loads(pickle.dumps(self.transform))
        self.alias = self.transform
        return self.alias(self.pictures[index]), repr(self.transform)


OWN = {
    "attribute": (lambda: Pictures(PICTURES, recipe()), {}, 6),
    "v2": (lambda: Pictures(PICTURES, recipe(v2)), {}, 6),
    "single": (
        lambda: Pictures(PICTURES, v1.Resize(9)),
        {"collate_fn": lambda s: [p.tobytes() for p in s]},
        6,
    ),
    "global": (lambda: Pictures(PICTURES, lambda picture: GLOBAL(picture)), {}, 6),
    "views": (lambda: data.Subset(Pictures(PICTURES, Views(recipe())), [0, 4]), {}, 4),
    "in the collate": (lambda: PICTURES, {"collate_fn": lambda s: list(map(GLOBAL, s))}, 6),
    "pipeline": (lambda: seqloader.Pipeline(PICTURES).map(recipe()), {}, 6),
    "CIFAR": (lambda: make(datasets.CIFAR10, recipe()), {}, 11),
    "inspecting": (lambda: Inspecting(PICTURES, recipe()), {}, 6),
}


@pytest.mark.parametrize(("build", "options", "count"), OWN.values(), ids=OWN)
def test_any_datasets_transforms_run_on_the_kernels(build, options, count, resamples):
    assert "image kernels on" in explained(build(), **options)
    resamples.clear()
    assert_matches_torch(lambda cls: list(cls(build(), 4, shuffle=True, **options)))
    assert len(resamples) == count
    assert_matches_torch(lambda cls: list(cls(build(), 2, num_workers=2, **options)))


def test_the_users_objects_end_each_step_as_torch_would_leave_them():
    dataset = Inspecting([*PICTURES[:2], None], transform := recipe())
    batches = iter(seqloader.DataLoader(dataset, 2))
    next(batches)
    assert dataset.transform is dataset.alias is transform
    assert {type(each) for each in (transform, *dataset.copies)} == {v1.Compose}
    with pytest.raises(TypeError):
        next(batches)
    assert type(transform) is v1.Compose
    assert dataset.reads == 3


def test_on_threads_the_loop_never_sees_another_class():
    def look(picture):
        seen.add(type(transform))
        return picture

    seen, transform = set(), v1.Compose([look, recipe()])
    loader = seqloader.DataLoader(
        Pictures(PICTURES, transform), num_workers=2, worker_method="thread"
    )
    list(loader)
    assert seen == {v1.Compose}
    assert "image kernels off" in " ".join(loader.explain().split())


@pytest.mark.parametrize("step", [v1.RandomCrop(4), v1.RandomResizedCrop(4, (1e-4, 1e-4))])
def test_a_small_crop_of_a_large_grey_picture_copies_only_itself(step):
    dataset = Pictures([Image.new("L", (3000, 3000))] * 2, v1.Compose([step, v1.ToTensor()]))
    list(loader := seqloader.DataLoader(dataset))
    tracemalloc.start()
    try:
        list(loader)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_a_dataset_that_asks_for_the_exact_class_is_left_alone():
    class Asking(Pictures):
        def __getitem__(self, index):
            return super().__getitem__(index), self.is_composed

        @property
        def is_composed(self):
            return type(self.transform) is v1.Compose

    dataset = Asking(PICTURES, recipe())
    assert "may ask for a transform's exact class" in explained(dataset)
    assert_same_epochs(dataset)


@pytest.mark.parametrize(
    "patch",
    [
        lambda t, m: t.transforms[0].register_forward_hook(lambda *given: given[2].rotate(90)),
        lambda t, m: m.setattr(
            v1.functional, "resize", lambda image, *_, **__: image.crop((0, 0, 5, 5))
        ),
        lambda t, m: m.setattr(Image.Image, "resize", lambda image, *_: image.crop((0, 0, 5, 5))),
        lambda t, m: m.setattr(v1.functional.F_pil, "adjust_contrast", lambda image, _: image),
    ],
)
def test_a_patch_is_called(patch, monkeypatch):
    list(seqloader.DataLoader(dataset := Pictures(PICTURES, recipe()), 2))
    patch(dataset.transform, monkeypatch)
    assert_same_epochs(dataset)


@pytest.mark.parametrize("name", ["Pillow", "torchvision"])
def test_a_version_that_is_not_proved_takes_the_slow_path(name, monkeypatch, resamples):
    monkeypatch.setitem(proof.PROVED, name, ((0, 0), (0, 1)))
    monkeypatch.setattr(proof, "why_unproved_here", proof.why_unproved_here.__wrapped__)
    dataset = Pictures(PICTURES, recipe())
    assert f"not been proved to give what {name}" in explained(dataset)
    assert_same_epochs(dataset)
    assert not resamples


def test_the_probe_notices_another_order_of_the_passes(monkeypatch):
    assert proof.kernels_match.__wrapped__()
    monkeypatch.setattr("seqloader.vision.lazy_image._is_down_first", lambda h, w, nh, nw: nh < h)
    assert not proof.kernels_match.__wrapped__()


def test_a_long_epoch_takes_up_the_kernels_once_they_are_compiled(monkeypatch, resamples):
    def still_compiling():
        raise library.Compiling("not yet")

    batches = iter(seqloader.DataLoader(Pictures(PICTURES, recipe())))
    with monkeypatch.context() as patched:
        patched.setattr(library, "load", still_compiling)
        next(batches)
    list(batches)
    assert len(resamples) == 5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = write_folder(tmp_path_factory.mktemp("pictures"))
    for number, options in enumerate(
        [{"subsampling": n} for n in range(3)] + [{"progressive": True}]
    ):
        photograph().resize((101, 150 + number)).save(root / "class 0" / f"{number}.jpg", **options)
    return root


def timms():
    return timm.data.create_transform(
        32, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.5, re_mode="pixel"
    )


@pytest.mark.parametrize("options", [{}, {"collate_fn": list}, {"num_workers": 2}], ids=str)
@pytest.mark.parametrize(
    "transform", [recipe(), recipe(v2), timms(), Views(recipe())], ids=["v1", "v2", "timm", "views"]
)
def test_torchvisions_folder(folder, transform, options):
    dataset = datasets.ImageFolder(folder, transform)
    assert "image kernels on" in explained(dataset)
    assert_same_epochs(dataset, 3, **options)


def test_decoding_stops_below_the_crop(folder, monkeypatch):
    heights = []

    def decode(*arguments):
        heights.append(len((found := codecs.decode_jpeg(*arguments)).array))
        return found

    monkeypatch.setattr(folders, "decode_jpeg", decode)
    dataset = datasets.ImageFolder(folder, v1.Compose([v1.RandomCrop((1, 99)), v1.ToTensor()]))
    assert_same_epochs(data.Subset(dataset, [0, 1, 2] * 100))
    assert len(heights) == 200  # the third is CMYK
    assert min(heights) < 20


def test_damaged_files_give_torchs_pixels_errors_and_draws(tmp_path):
    rng, sound = np.random.default_rng(0), encoded(photograph().resize((128, 150)))
    (tmp_path / "a").mkdir()
    for number in range(120):
        spoiled, start = bytearray(sound), rng.integers(0, len(sound) - 9)
        spoiled[start : start + 9] = rng.bytes(9)
        (tmp_path / "a" / f"{number}.jpg").write_bytes(spoiled if number % 4 else sound[:start])
    dataset = datasets.ImageFolder(tmp_path, recipe())
    steps = assert_matches_torch(lambda cls: epoch_of(cls(dataset)))
    assert 25 < sum(isinstance(step, type) for step in steps) < 100


def test_decode_fuses_timms_recipe_and_blurs_closely(folder):
    path = folder / "class 0" / "0.jpg"
    picture = datasets.folder.pil_loader(path)
    assert "decoding on RandomResizedCropAndInterpolation" in explained(
        ImageFolder(folder, timms())
    )
    for version in (v1, v2):
        blur = version.Compose([version.GaussianBlur((23, 5), (0.1, 4)), version.PILToTensor()])
        assert_close_with_same_draws(lambda: Decode(blur)(path), lambda: blur(picture), 0.05)  # noqa: B023


def test_several_views_decode_once_and_run_on_the_kernels(folder, resamples, monkeypatch):
    decodes, decode_jpeg = [], codecs.decode_jpeg
    monkeypatch.setattr(codecs, "decode_jpeg", lambda *a: decodes.append(1) or decode_jpeg(*a))
    views = Decode(Views(transform := recipe()))(folder / "class 0" / "0.jpg")
    assert (len(views), len(decodes), len(resamples)) == (2, 1, 2)
    assert type(transform) is v1.Compose


def test_the_report_says_how_a_resize_could_gain_more():
    late = explained(Pictures(PICTURES, v1.Compose([v1.ToTensor(), v1.Resize((8, 8))])))
    assert "Resize is given a tensor. Move it ahead" in late
    early = explained(Pictures(PICTURES, v1.Compose([v1.Resize((8, 8)), v1.ToTensor()])))
    assert "is given a tensor" not in early
    assert "done while decoding off for files, seqloader.vision's ImageFolder or Decode" in early


@pytest.mark.parametrize("options", [{}, {"collate_fn": list}], ids=str)
@pytest.mark.parametrize("later", [[], [v1.RandAugment()]])
def test_the_reports_on_our_folder(folder, later, options):
    transform = v1.Compose([v1.RandomResizedCrop(8), *later, v1.ToTensor(), v1.RandomErasing()])
    paths = sorted(folder.glob("*/*.jpg"))
    for dataset in (ImageFolder(folder, transform), Pictures(paths, Decode(transform))):
        report = explained(dataset, **options)
        assert "done while decoding on RandomResizedCrop" in report
        assert "bit for bit" not in report
        assert type(dataset).__name__ in seqloader.DataLoader(dataset, 2, **options).profile(2)
