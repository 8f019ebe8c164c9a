"""`exif_transpose=True`, against `ImageOps.exif_transpose`."""

import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision import datasets
from torchvision import transforms as v1

import seqloader
from seqloader.vision import Decode, ImageFolder, cache_images, codecs
from tests.vision.data import assert_close_with_same_draws, mean_difference, photograph

each_orientation = pytest.mark.parametrize("orientation", range(1, 9))
RECIPE = v1.Compose([v1.RandomResizedCrop(48), v1.RandomHorizontalFlip(), v1.ToTensor()])


def saved(path, orientation, size=(150, 101)):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    photograph().resize(size).save(path, exif=exif)
    return path


def by_pillow(path):
    with open(path, "rb") as file:
        return ImageOps.exif_transpose(Image.open(file)).convert("RGB")


@each_orientation
def test_every_format_is_turned_once(tmp_path, orientation):
    paths = [saved(tmp_path / f"a.{end}", orientation) for end in ("jpg", "png", "webp", "tiff")]
    plain = cache_images(paths, tmp_path / "cache")
    turned = cache_images(paths, tmp_path / "cache", exif_transpose=True)
    once, twice = (Decode(t, exif_transpose=True) for t in (None, ImageOps.exif_transpose))
    top = Decode(v1.Compose([v1.CenterCrop(20)]), exif_transpose=True)  # which needs few rows
    for path, *cached in zip(paths, plain, turned, strict=True):
        expected = by_pillow(path)
        assert mean_difference(np.asarray(cached[1]), np.asarray(expected)) < 0.1
        assert (cached[1].width, cached[1].height) == expected.size
        for source in (path, *cached):
            assert mean_difference(once(source), expected) < 0.1
            assert mean_difference(twice(source), expected) < 0.1
            assert mean_difference(top(source), v1.CenterCrop(20)(expected)) < 0.1


@each_orientation
def test_a_large_jpeg_is_still_decoded_reduced(tmp_path, orientation, monkeypatch):
    path, decode_jpeg, scales = (
        saved(tmp_path / "a.jpg", orientation, (1201, 905)),
        codecs.decode_jpeg,
        [],
    )

    def record(*arguments):
        scales.append((pixels := decode_jpeg(*arguments)).y_scale)
        return pixels

    monkeypatch.setattr(codecs, "decode_jpeg", record)
    resize = v1.Resize((200, 200))
    assert mean_difference(Decode(resize, exif_transpose=True)(path), resize(by_pillow(path))) < 3
    assert scales == [1 / 4]


@pytest.mark.parametrize("short_side", [None, 90])
def test_a_folder_draws_its_crops_on_upright_images(tmp_path, short_side):
    for orientation in range(1, 9):
        saved(tmp_path / "images" / "a" / f"{orientation}.jpg", orientation)
    options = {"cache_dir": tmp_path / "cache", "short_side": short_side} if short_side else {}
    ours = ImageFolder(tmp_path / "images", exif_transpose=True, **options)
    ours = pickle.loads(pickle.dumps(ours))
    ours.transform = RECIPE
    theirs = datasets.ImageFolder(tmp_path / "images", RECIPE, loader=by_pillow)
    assert_close_with_same_draws(
        lambda: next(iter(seqloader.DataLoader(ours, 8)))[0],
        lambda: next(iter(seqloader.DataLoader(theirs, 8)))[0],
        limit=6 if short_side else 1,
    )


def test_it_is_off_by_default_and_survives_pickling_and_pipelines(tmp_path):
    path, decode = saved(tmp_path / "a.jpg", 6), Decode(v1.ToTensor())
    assert decode(path).shape == (3, 101, 150)
    decode.exif_transpose = True
    for each in (decode, pickle.loads(pickle.dumps(decode))):
        [batch] = seqloader.DataLoader(seqloader.Pipeline([path] * 2).map(each), 2)
        assert batch.shape == (2, 3, 150, 101)


def test_damaged_exif_and_unknown_orientations_turn_nothing(tmp_path):
    photograph().resize((30, 20)).save(damaged := tmp_path / "a.png", exif=b"Exif\0\0nonsense")
    for path in (damaged, saved(tmp_path / "a.jpg", 9, (30, 20))):
        assert Decode(exif_transpose=True)(path).size == (30, 20)
