"""`seqloader.vision.ImageFolder` and its cache."""

import copy
import inspect
import multiprocessing
import os
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import datasets
from torchvision import transforms as v1

import seqloader
from seqloader.vision import ImageFolder, image_cache
from seqloader.vision.codecs import open_image
from tests.support import AFRESH, TorchLoader, assert_same, replace_keeping_time
from tests.vision.data import (
    assert_close_with_same_draws,
    assert_same_epochs,
    explained,
    mean_difference,
    photograph,
)

RECIPE = v1.Compose(
    [v1.RandomResizedCrop(48), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize([0.5], [1])]
)
FIXED = v1.Compose([v1.Resize((20, 20)), v1.PILToTensor()])


@pytest.fixture
def root(tmp_path):
    image = photograph()
    for number, suffix in enumerate(["jpg", "JPEG", "png", "webp", "jpg", "bmp"]):
        (folder := tmp_path / "images" / f"é {number % 2}").mkdir(parents=True, exist_ok=True)
        part = image.crop((0, 0, 512, 600 - 40 * number)).reduce(2).rotate(90 * number, expand=True)
        part.save(folder / f"{number}.{suffix}")
    return tmp_path / "images"


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that are decoded for a cache."""
    names, open_image = set(), image_cache.open_image
    monkeypatch.setattr(
        image_cache,
        "open_image",
        lambda path: names.add(os.path.basename(path)) or open_image(path),
    )
    return names


def cached(root, transform=FIXED, short_side=128):
    return ImageFolder(root, transform, cache_dir=root.parent / "cache", short_side=short_side)


def assert_is_up_to_date(dataset):
    theirs = datasets.ImageFolder(dataset.root, dataset.transform)
    for (image, label), (their_image, their_label) in zip(dataset, theirs, strict=True):
        assert label == their_label
        assert mean_difference(image, their_image) < 3


def add_image(root, name, colour="red"):
    Image.new("RGB", (30, 20), colour).save(root / "é 0" / name)


def test_it_has_torchvisions_arguments_attributes_and_order(root):
    arguments = (
        root,
        RECIPE,
        abs,
        datasets.folder.default_loader,
        lambda path: "0." not in path[-6:],
    )
    ours, theirs = ImageFolder(*arguments), datasets.ImageFolder(*arguments)
    for name, value in vars(theirs).items():
        assert getattr(ours, name) == value or name == "transforms"
    our_names, their_names = (list(inspect.signature(type(e)).parameters) for e in (ours, theirs))
    assert our_names == [*their_names, "cache_dir", "short_side", "exif_transpose"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("make", "limit"), [(ImageFolder, 4), (cached, 8)])
def test_epochs_are_torchvisions_but_for_the_pixels(root, make, limit, workers):
    def epoch(loader_class, dataset):
        loader = loader_class(dataset, 4, shuffle=True, num_workers=workers)
        return lambda: torch.cat([images + labels.view(-1, 1, 1, 1) for images, labels in loader])

    ours, theirs = make(root, RECIPE), datasets.ImageFolder(root, RECIPE)
    assert_close_with_same_draws(
        epoch(seqloader.DataLoader, ours), epoch(TorchLoader, theirs), limit, seeds=[0]
    )
    assert_same_epochs(ours, num_workers=workers)
    assert "done while decoding on RandomResizedCrop" in explained(ours)


def test_its_attributes_can_be_changed(root):
    dataset = cached(root, RECIPE)
    validation = copy.copy(dataset)
    validation.transform, validation.target_transform = FIXED, str
    add_image(root, "new.png")
    validation.samples = [dataset.samples[3], (root / "é 0" / "new.png", 7)]
    [(images, labels)] = seqloader.DataLoader(validation, 2)
    assert (labels, images[1, :, 0, 0].tolist()) == (("1", "7"), [255, 0, 0])
    assert dataset[0][0].shape == (3, 48, 48)


def test_a_loader_of_the_users_is_called_as_by_torchvision(root):
    assert ImageFolder(root, len, loader=os.path.basename)[0] == (len("0.jpg"), 0)


@pytest.mark.parametrize("make", [ImageFolder, cached])
def test_bad_files_raise_by_name_and_work_with_max_errors(root, make):
    whole = (root / "é 0" / "0.jpg").read_bytes()
    (root / "é 0" / "cut.jpg").write_bytes(whole[:-500])
    (root / "é 0" / "empty.jpg").touch()
    dataset = make(root, RECIPE)
    with pytest.raises(OSError, match=r"Cannot decode .*cut\.jpg"):
        list(seqloader.DataLoader(dataset, 4))
    loader = seqloader.DataLoader(dataset, 4, max_errors=2)
    assert [len(labels) for _, labels in loader] == [4, 4]
    assert [bad.index for bad in loader.errors] == [3, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"short_side": 64}, "Pass a cache_dir"),
        ({"cache_dir": "cache", "short_side": 0}, "short_side"),
        ({"cache_dir": "cache", "loader": str}, "Leave out loader"),
        ({"exif_transpose": True, "loader": str}, "exif_transpose in yours"),
        ({"cache_dir": "images/cache"}, "taken for a class"),
    ],
)
def test_bad_arguments(root, monkeypatch, options, message):
    monkeypatch.chdir(root.parent)
    with pytest.raises(ValueError, match=message):
        ImageFolder(root, **options)


@pytest.mark.parametrize(
    "start", [[v1.ColorJitter()], [v1.CenterCrop(99), v1.Resize(50)], [v1.Resize(50, 0)]]
)
def test_a_chain_that_would_enlarge_cached_images_warns_and_keeps_its_shapes(root, start):
    transform = v1.Compose([*start, v1.PILToTensor()])
    with pytest.warns(UserWarning, match="is enlarged for it"):
        dataset = cached(root, transform)
    assert dataset[0][0].shape == cached(root, transform, short_side=999)[0][0].shape


def test_a_resize_to_more_than_short_side_warns(root):
    with pytest.warns(UserWarning, match="from 128 pixels to 200"):
        cached(root, v1.Compose([v1.Resize(200), v1.CenterCrop(100)]))


def test_a_subclass_may_use_ordinary_names_and_its_own_kind_of_transform(root):
    class Views(ImageFolder):
        _cache = _decode = _decoder = "mine"

        def __getitem__(self, index):
            return [view(self.loader(self.samples[index][0])) for view in self.transform]

    class Listed(ImageFolder):
        def __init__(self, samples):
            self.samples, self.loader = samples, datasets.folder.default_loader
            self.transform, self.target_transform = FIXED, None

    views = Views(root, [FIXED, RECIPE])
    assert views._cache == views._decode == views._decoder == "mine"
    assert [len(view[0]) for view in views[0]] == [20, 48]
    assert_same(list(Listed(views.samples)), list(ImageFolder(root, FIXED)))


def test_a_file_that_failed_is_cached_once_it_decodes(root, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
        cached(root), cached(root)
    assert caplog.text.count("left out of the image cache") == 6
    dataset = cached(root)
    assert len(list(root.parent.glob("cache/images-*"))) == 1
    expected = list(dataset)
    shutil.rmtree(root)
    assert_same(list(dataset), expected)


def test_a_pickle_outlives_the_merging_of_parts_and_warns_if_they_are_gone(root, monkeypatch):
    monkeypatch.setattr(image_cache, "_MAX_PARTS", 1)
    pickled = pickle.dumps(dataset := cached(root))
    add_image(root, "new.png")
    cached(root)
    assert_same(list(pickle.loads(pickled)), list(dataset))
    shutil.rmtree(root.parent / "cache")
    with pytest.warns(UserWarning, match="6 images are no longer cached"):
        assert len(list(pickle.loads(pickled))) == 6


def test_without_short_side_the_cache_keeps_every_pixel(root):
    assert_same(
        list(cached(root, v1.PILToTensor(), None)), list(ImageFolder(root, v1.PILToTensor()))
    )


def test_the_size_is_told_first_and_a_full_disk_refused(root, caplog, monkeypatch, decoded):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        with pytest.raises(OSError, match="only 1 kB is free"):
            cached(root)
    assert not decoded
    cached(root)
    kilobytes = max(file.stat().st_size for file in root.parent.glob("cache/*/*/*.npy")) / 1000
    [message] = caplog.messages
    assert message.startswith("Caching 6 images in")
    assert float(message.split()[-2]) == pytest.approx(kilobytes, rel=0.02)


def test_only_new_and_changed_images_are_decoded_again(root, decoded):
    cached(root)
    decoded.clear()
    assert_is_up_to_date(cached(root))
    assert not decoded
    add_image(root, "new.png")
    add_image(root, "2.png", "blue")
    (root / "é 1" / "3.webp").unlink()
    assert_is_up_to_date(cached(root))
    assert decoded == {"new.png", "2.png"}


@pytest.mark.posix
def test_an_image_is_decoded_again_only_for_other_bytes(root, decoded, tmp_path):
    Image.new("RGB", (8, 8), "blue").save(blue := tmp_path / "blue.bmp")
    Image.new("RGB", (8, 8), "red").save(path := root / "é 0" / "flat.bmp")
    cached(root)
    decoded.clear()
    for each in root.glob("*/*"):
        os.replace(shutil.copy2(each, tmp_path / "copy"), each)
    assert_is_up_to_date(cached(root))
    assert not decoded
    replace_keeping_time(path, blue.read_bytes())
    assert_is_up_to_date(dataset := cached(root))
    assert_is_up_to_date(pickle.loads(pickle.dumps(dataset)))
    assert decoded == {"flat.bmp"}


@pytest.mark.posix
def test_an_earlier_releases_cache_is_kept_but_for_what_may_be_wrong(root, decoded, monkeypatch):
    Image.new("L", (8, 8)).save(replaced := root / "é 0" / "replaced.bmp")
    Image.fromarray(np.full((8, 8), 999, np.uint16)).save(root / "é 0" / "deep.png")
    with monkeypatch.context() as patch:
        stamp_of, same_in_a_copy = image_cache._stamp_of, image_cache._same_in_a_copy
        patch.setattr(image_cache, "_stamp_of", lambda path: same_in_a_copy(stamp_of(path)))
        patch.setattr(image_cache, "open_image", lambda p: open_image(Image.open(p).convert("RGB")))
        cached(root)
    replace_keeping_time(replaced, replaced.read_bytes()[:-1] + b"\xff")
    dataset = cached(root)
    assert decoded == {"replaced.bmp", "deep.png"}
    with pytest.raises(ValueError, match="values up to 999"):
        list(dataset)


def test_many_small_changes_leave_few_parts(root, decoded, monkeypatch):
    monkeypatch.setattr(image_cache, "_MAX_PARTS", 4)
    cached(root)
    for number in range(7):
        decoded.clear()
        add_image(root, name := f"new {number}.png", (number * 30, 0, 0))
        assert_is_up_to_date(cached(root))
        assert decoded == {name}
        assert len(list(root.parent.glob("cache/images-*"))) <= 4


def test_outdated_parts_are_deleted_and_those_of_other_datasets_kept(root, decoded):
    other = shutil.copytree(root, root.with_name("validation"))
    (root.parent / "cache").mkdir()
    (root.parent / "cache" / "notes.txt").write_text("mine")
    cached(root), cached(other), cached(other, short_side=32)
    for path in root.glob("*/*"):
        os.utime(path, (0, 0))
    cached(root)
    decoded.clear()
    cached(other), cached(other, short_side=32)
    assert not decoded
    assert len(list(root.parent.glob("cache/images-*"))) == 3
    assert (root.parent / "cache" / "notes.txt").read_text() == "mine"


def test_a_damaged_cache_is_built_again(root):
    cached(root)
    max(root.parent.glob("cache/*/*/*.npy"), key=os.path.getsize).write_bytes(b"")
    assert_is_up_to_date(cached(root))


def test_an_interrupted_build_goes_on(root, decoded, monkeypatch):
    for number in range(40):
        add_image(root, f"new {number:02}.png")
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    record = image_cache.open_image

    def interrupt(path):
        if "new 31" in path:
            raise KeyboardInterrupt
        return record(path)

    with monkeypatch.context() as patch:
        patch.setattr(image_cache, "open_image", interrupt)
        with pytest.raises(KeyboardInterrupt):
            cached(root)
    decoded.clear()
    assert_is_up_to_date(cached(root))
    assert "new 31.png" in decoded
    assert len(decoded) < 25


def build_as_a_rank(root):
    names, open_image = [], image_cache.open_image
    image_cache.open_image = lambda path: names.append(path) or open_image(path)
    return len(cached(root)), bool(names)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the ranks are forked")
def test_one_rank_builds(root):
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as ranks:
        outcomes = sorted(ranks.map(build_as_a_rank, [root] * 3))
    assert outcomes == [(6, False), (6, False), (6, True)]


def test_it_is_pickled_without_its_pixels_for_workers_started_afresh(root):
    dataset = cached(root)
    assert len(pickle.dumps(dataset)) < 10_000
    loader = seqloader.DataLoader(dataset, 6, num_workers=1, multiprocessing_context=AFRESH)
    assert_same(list(loader), list(TorchLoader(dataset, 6)))


@pytest.mark.parametrize("cache", ["none", "new", "without metadata", "merged"])
def test_a_users_transform_gets_the_exif(root, cache, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    for suffix in ("jpg", "png", "webp", "tiff"):
        photograph().reduce(8).save(root / "é 0" / f"turned.{suffix}", exif=exif)
    options = {} if cache == "none" else {"cache_dir": root.parent / "cache"}
    if cache in ("without metadata", "merged"):
        with monkeypatch.context() as patch:
            read = image_cache._Parts.read
            patch.setattr(image_cache._Parts, "read", lambda *given: read(*given)[:3])
            ImageFolder(root, **options)
    if cache == "merged":
        monkeypatch.setattr(image_cache, "_MAX_PARTS", 1)
        add_image(root, "new.png")
    ours = ImageFolder(root, ImageOps.exif_transpose, **options)
    theirs = list(datasets.ImageFolder(root, ImageOps.exif_transpose))
    if cache in ("new", "merged"):
        shutil.rmtree(root)
    for (image, _), (expected, _) in zip(ours, theirs, strict=True):
        assert mean_difference(image, expected) < 1
