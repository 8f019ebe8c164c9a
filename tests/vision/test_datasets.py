"""torchvision's datasets, and the look-alikes that must not be taken for them."""

import functools
import random
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

import seqloader
from seqloader.vision import Decode, ImageFolder
from tests.resuming.runs import assert_resumes_everywhere
from tests.support import AFRESH, assert_matches_torch, assert_same
from tests.vision.data import IN_MEMORY, assert_same_epochs, explained, make, write_folder


def recipe():
    parts = (
        v1.RandomCrop(7, 2),
        v1.RandomHorizontalFlip(),
        v1.ToTensor(),
        v1.Normalize([0.4], np.array([0.3]), inplace=True),
    )
    return v1.Compose(list(parts))


def cifar(transform=None, target_transform=None):
    return make(datasets.CIFAR10, transform or recipe(), target_transform)


def noisy_label(label):
    return {"soft": label + torch.rand(2), "name": str(label), "other": random.random()}


@pytest.fixture
def pictures_made(monkeypatch):
    list(seqloader.DataLoader(cifar(), 4))  # a process's first use checks the kernels on pictures
    made, frombuffer = [], Image.frombuffer  # which `fromarray` calls too
    monkeypatch.setattr(Image, "frombuffer", lambda *a: made.append(1) or frombuffer(*a))
    return made


def one_hot(label):
    return torch.zeros(99).scatter_(0, torch.tensor(label), value=1)


@pytest.mark.parametrize("target_transform", [None, v1.Lambda(one_hot), str])
@pytest.mark.parametrize("cls", IN_MEMORY)
def test_those_in_memory_are_read_by_column(cls, target_transform, pictures_made):
    dataset = make(cls, recipe(), target_transform)
    assert_same_epochs(dataset)
    pictures_made.clear()
    list(seqloader.DataLoader(dataset, 4, sampler=[*range(11)] * 5))
    assert len(pictures_made) == 5  # the one that is traced, and those that are compared


@pytest.mark.parametrize(
    ("compose", "report"),
    [
        (lambda: data.Subset(cifar(None, one_hot), [5, 1, 1, -1, 3]), "batch on"),
        (lambda: data.Subset(cifar(None, noisy_label), [5, 1, 1, -1, 3]), "batch on RandomCrop"),
        (lambda: data.random_split(cifar(), [0.6, 0.4])[0], "batch on"),
        (lambda: cifar() + data.Subset(cifar(), [1, 2]), "batch on"),
        (lambda: cifar() + make(datasets.SVHN, recipe()), "batch on RandomCrop"),
        (lambda: cifar(None, noisy_label) + cifar(None, noisy_label), "batch on RandomCrop"),
        (lambda: cifar() + cifar(v1.Compose([v1.CenterCrop(7), v1.ToTensor()])), "on CenterCrop"),
        (lambda: cifar() + [(torch.ones(3, 7, 7), 0)] * 5, "batch on RandomCrop"),
        (lambda: data.StackDataset(a=cifar(), b=cifar()), "batch on RandomCrop"),
        (lambda: data.StackDataset(cifar(), torch.arange(11)), "batch on"),
        (lambda: seqloader.Pipeline(cifar()).starmap(lambda x, y: x.sum()), "batch off"),
    ],
)
def test_under_composites(compose, report):
    dataset = compose()
    assert report in explained(dataset)
    assert_same_epochs(dataset, 2)
    assert_same_epochs(dataset, num_workers=2)


@pytest.mark.parametrize("targets", [np.arange(11.0), torch.eye(11), list("abcdefghijk")])
def test_targets_of_any_kind(targets):
    (dataset := cifar()).targets = targets
    assert_same_epochs(dataset)


class Brighter(v1.ToTensor):
    def __call__(self, picture):
        return super().__call__(picture) + 1


class Relabelled(datasets.CIFAR10):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], -index


def hook(dataset, _):
    dataset.transform.transforms[1].register_forward_hook(lambda _, __, out: out.rotate(90))


def instance_attribute(dataset, _):
    dataset.transform.transforms[0].get_params = lambda *_: (0, 0, 7, 7)


def seldom_different(original):
    """A patch that a comparison of a few samples would miss, with its original's name."""

    @functools.wraps(original)
    def patched(*arguments, **options):
        patched.calls += 1
        return original(*arguments, **options)

    patched.calls = 0
    return patched


@pytest.mark.parametrize(
    ("change", "report"),
    [
        (hook, "RandomHorizontalFlip has a hook"),
        (instance_attribute, "RandomCrop runs on each sample, as get_params is"),
        (
            lambda d, _: d.transform.transforms.__setitem__(2, Brighter()),
            "Normalize may change the data",
        ),
        (lambda d, _: setattr(d, "__class__", Relabelled), "Relabelled was traced"),
        (lambda d, m: m.setattr(type(d), "__getitem__", lambda _, i: i), "CIFAR10 was traced"),
        (lambda _, m: m.setattr(v1.Compose, "__call__", lambda *_: 0), "was traced workers off"),
        (lambda _, m: m.setattr(v1.Normalize, "forward", lambda _, x: x), "ToTensor workers"),
        (lambda _, m: m.setattr(v1.functional, "hflip", lambda x: x), "hflip is patched"),
        (lambda _, m: m.setattr(v1.functional.F_pil, "hflip", lambda x: x), "hflip is patched"),
        (lambda _, m: m.setattr(torch.Tensor, "div_", torch.Tensor.mul_), "gave other values"),
    ],
)
def test_a_look_alike_is_not_taken_for_the_original(change, report, monkeypatch):
    change(dataset := cifar(), monkeypatch)
    assert report in explained(dataset)
    assert_same_epochs(dataset)


def test_a_patch_that_changes_no_value_is_still_called(monkeypatch):
    monkeypatch.setattr(v1.ToTensor, "__call__", patched := seldom_different(v1.ToTensor.__call__))
    list(seqloader.DataLoader(cifar(), 4))
    assert patched.calls == 11


def test_global_settings_that_change_what_torchvision_gives():
    chain = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float, True)])
    with tv_tensors.set_return_type("TVTensor"):
        assert_same_epochs(cifar(chain))
    with torch.nn.modules.module.register_module_forward_hook(lambda _, __, out: out):
        assert "has a hook" in explained(cifar())
    torch.set_default_dtype(torch.float64)
    try:
        assert_same_epochs(cifar())
    finally:
        torch.set_default_dtype(torch.float32)


CHANGES = [
    lambda d: setattr(d, "transform", v1.PILToTensor()),
    lambda d: setattr(d, "targets", d.targets[::-1]),
    lambda d: setattr(d, "data", d.data // 2),
    lambda d: setattr(d, "target_transform", noisy_label),
    lambda d: d.targets.reverse(),
    lambda d: d.transform.transforms[-1].std.fill(2),
    lambda d: d.transform.transforms.pop(),
    lambda d: setattr(d.transform.transforms[-3], "p", 1.0),
    lambda d: d.transform.transforms[-1].mean.__setitem__(0, 9),
]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("head", [[], [v1.RandomInvert()]], ids=["by column", "by sample"])
def test_a_change_in_the_middle_of_an_epoch_shows_at_the_next_batch(change, head):
    def scenario(loader_class):
        dataset = cifar(v1.Compose(head + recipe().transforms))
        first = next(batches := iter(loader_class(dataset, 4)))
        change(dataset)
        return [first, *batches]

    assert_matches_torch(scenario)


@pytest.mark.parametrize("first_step", [v1.RandomInvert(), v1.CenterCrop(4)])
def test_new_indices_of_a_subset_show_at_once(first_step):
    def scenario(loader_class):
        subset = data.Subset(cifar(v1.Compose([first_step, v1.ToTensor()])), range(8))
        first = next(batches := iter(loader_class(subset, 4)))
        subset.indices = range(3, 11)
        return [first, *batches]

    assert_matches_torch(scenario)


def test_a_dataset_that_changes_at_every_batch_is_soon_left_to_itself(pictures_made):
    dataset = cifar()
    for step, _ in enumerate(seqloader.DataLoader(dataset, sampler=[0] * 200)):
        dataset.transform.transforms[1].p = step / 200
    assert len(pictures_made) < 250


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("change", CHANGES[:2])
def test_workers_see_a_change_between_epochs_when_torchs_do(change, persistent):
    def scenario(loader_class):
        dataset = cifar(v1.ToTensor())
        loader = loader_class(dataset, 4, num_workers=1, persistent_workers=persistent)
        return [list(loader), change(dataset), list(loader)]

    assert_matches_torch(scenario)


def test_one_argument_switches_it_all_off(pictures_made):
    loader = seqloader.DataLoader(cifar(), 4, vectorize=False)
    list(loader)
    assert len(pictures_made) == 11
    assert "off vectorize is False" in " ".join(loader.explain().split())
    assert seqloader.DataLoader.from_torch(loader).vectorize is False
    with pytest.raises(ValueError, match="vectorize must be True or False"):
        seqloader.DataLoader(cifar(), vectorize="no")


@pytest.mark.parametrize("target_transform", [None, noisy_label])
def test_a_seed_gives_the_batches_that_it_gives_by_sample(target_transform):
    def loader(**options):
        return seqloader.DataLoader(cifar(None, target_transform), 4, True, seed=1, **options)

    assert_same(list(loader()), list(loader(vectorize=False, num_workers=2)))
    assert_resumes_everywhere(loader, epochs=1)


def test_threads_and_spawned_workers_read_by_column_too(pictures_made):
    list(
        seqloader.DataLoader(
            data.Subset(cifar(), [*range(11)] * 5), num_workers=3, worker_method="thread"
        )
    )
    assert len(pictures_made) <= 3 * 5  # of 55, as each thread may trace and compare
    assert_same_epochs(cifar(), num_workers=1, multiprocessing_context=AFRESH)


def test_a_seeded_map_gives_the_same_images_however_they_are_loaded():
    images = torch.arange(8 * 3 * 36.0).reshape(8, 3, 6, 6)
    augment = v2.Compose([v2.RandomCrop(4), v2.RandomHorizontalFlip()])
    pipeline = seqloader.Pipeline(images).seeded_map(augment)
    for size, workers in [(8, 0), (3, 2)]:
        loader = seqloader.DataLoader(pipeline, size, num_workers=workers)
        for epoch in pipeline.epochs(2):
            assert_same(torch.cat(list(loader)), torch.stack(list(epoch)))


def test_errors_name_the_sample_and_max_errors_replaces_it():
    dataset = cifar(None, lambda label: 1 // (label - 5))
    with pytest.raises(ZeroDivisionError, match="dataset index 5"):
        list(seqloader.DataLoader(dataset, 4))
    list(loader := seqloader.DataLoader(dataset, 4, max_errors=1))
    assert [index for index, _ in loader.errors] == [5]
    with pytest.raises(ValueError, match="larger than input image size"):
        list(seqloader.DataLoader(cifar(v1.RandomCrop(99)), 4))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("pictures"))


NORMALIZE = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TO_FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*NORMALIZE)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}], ids=["in caller", "two workers"])
@pytest.mark.parametrize(
    ("parts", "report"),
    [
        (
            [v1.RandomResizedCrop(160), v1.RandomHorizontalFlip(), v1.ToTensor(), TO_FLOAT[2]],
            "on ToTensor, Normalize; RandomResizedCrop runs on each sample",
        ),
        ([v2.Resize(170), v2.CenterCrop(160), *TO_FLOAT], "on ToImage, ToDtype, Normalize"),
        ([v1.Resize((8, 8)), v1.Grayscale(), v1.RandomCrop(6), v1.ToTensor()], "on RandomCrop"),
        ([v1.ToTensor(), v1.CenterCrop(9), v1.RandomErasing()], "off RandomErasing runs on"),
    ],
)
def test_a_folder_of_grey_palette_rgba_and_cmyk_files(folder, parts, report, options, request):
    dataset = datasets.ImageFolder(folder, v1.Compose(parts), noisy_label)
    assert_same_epochs(dataset, **options)
    request.getfixturevalue("no_kernels")
    assert f"by the batch {report}" in explained(dataset)
    assert_same_epochs(dataset, **options)


def test_a_truncated_file_is_named_and_replaced(tmp_path):
    chain = v1.Compose([v1.RandomResizedCrop(8), v1.ToTensor()])
    dataset = datasets.ImageFolder(write_folder(tmp_path), chain)
    path = Path(dataset.samples[1][0])
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(OSError, match=r"(?s)truncated.*dataset index 1"):
        list(seqloader.DataLoader(dataset, 4))
    list(loader := seqloader.DataLoader(dataset, 4, max_errors=1))
    assert [index for index, _ in loader.errors] == [1]


def test_a_loader_that_keeps_each_files_mode(folder):
    def load(path):
        with Image.open(path) as picture:
            return picture.resize((8, 8))

    dataset = datasets.ImageFolder(folder, v1.ToTensor(), loader=load)
    assert_same_epochs(dataset, batch_size=1)


def test_images_of_different_sizes_get_the_usual_message(folder):
    with pytest.raises(RuntimeError, match=r"(?s)Tensor of shape \(3, 180, 200\).*dataset index"):
        list(seqloader.DataLoader(datasets.ImageFolder(folder, v1.ToTensor()), 8))


def test_a_custom_collate_gets_finished_samples(folder):
    dataset = datasets.ImageFolder(folder, v1.ToTensor())
    assert_same_epochs(dataset, collate_fn=list)


def test_explaining_reads_nothing_in_the_caller(folder, no_kernels):
    seen = []
    dataset = datasets.ImageFolder(
        folder, v1.Compose([lambda x: seen.append(1) or x, v1.ToTensor()])
    )
    assert "by the batch on ToTensor" in explained(dataset)
    assert not seen


def dawdle(image):
    time.sleep(0.02)
    return image


class OwnDataset(list):
    def __getitem__(self, index):
        return self.augment(super().__getitem__(index))


def test_profile_tells_decoding_from_each_transform(folder):
    def stages(report):
        return [line.split("  ")[1] for line in report.splitlines()[2:-1]]

    chain = v1.Compose([v1.Resize((8, 8)), v1.Compose([dawdle, v1.ToTensor()])])
    dataset, own = datasets.ImageFolder(folder, chain), OwnDataset([Image.new("L", (9, 9))] * 4)
    own.augment = chain
    for report in (
        seqloader.DataLoader(data.Subset(dataset, range(8)), 2).profile(2),
        seqloader.Pipeline(dataset).batch(2).profile(2),
    ):
        assert {"decoding", "Resize", "dawdle", "ToTensor", "ImageFolder"} < set(stages(report))
        assert report.bottleneck == "dawdle"
    assert seqloader.DataLoader(own, 2).profile(2).bottleneck == "dawdle"
    assert stages(seqloader.DataLoader(cifar(), 4).profile())[1:] == [
        *("RandomCrop", "RandomHorizontalFlip", "ToTensor", "Normalize", "CIFAR10, by the batch")
    ]


class Corner:
    def __call__(self, images):
        return images[..., :8, :8].clone()


seqloader.transform_batch.register(Corner, Corner.__call__)


@pytest.mark.parametrize(
    "parts",
    [
        [v1.RandomResizedCrop(8), v1.ToTensor()],
        [v1.CenterCrop(8), v1.ToTensor()],
        [v1.PILToTensor(), Corner()],
    ],
)
@pytest.mark.parametrize(
    "make",
    [
        datasets.ImageFolder,
        ImageFolder,
        lambda root, transform: seqloader.Pipeline(list(root.glob("*/*"))).map(Decode(transform)),
    ],
)
def test_a_batch_is_not_held_at_full_size(tmp_path, make, parts):
    (tmp_path / "a").mkdir()
    Image.new("RGB", (800, 600)).save(first := tmp_path / "a" / "0.bmp")
    for number in range(1, 32):
        first.with_stem(str(number)).hardlink_to(first)
    loader = seqloader.DataLoader(make(tmp_path, v1.Compose(parts)), 32)
    list(loader)  # which compares a few samples first
    tracemalloc.start()
    try:
        list(loader)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 * first.stat().st_size
