"""`cache_images`, and Hugging Face's records as a source."""

import io
import os
import pickle
import shutil
import tarfile
import threading
import tracemalloc

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image, UnidentifiedImageError
from torchvision import transforms as v1

import seqloader
from seqloader import Pipeline
from seqloader.vision import Decode, ImageFolder, cache_images, image_cache
from tests.support import AFRESH, TorchLoader, assert_same
from tests.vision.data import assert_close_with_same_draws, photograph

RECIPE = v1.Compose([v1.RandomResizedCrop(48), v1.RandomHorizontalFlip(), v1.ToTensor()])


def encoded(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def flat(red):
    return encoded(Image.new("RGB", (6, 4), (red, 0, 0)))


def reds(images):
    return [np.asarray(image)[0, 0, 0] for image in images]


@pytest.fixture
def paths(tmp_path):
    (folder := tmp_path / "images" / "a").mkdir(parents=True)
    for number, mode in enumerate(["RGB", "L", "RGBA"]):
        photograph().resize((200 + 30 * number, 160)).convert(mode).save(folder / f"{number}.png")
    return sorted(folder.iterdir())


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def in_a_tar(paths):
    with tarfile.open(file := paths[0].parents[2] / "images.tar", "w") as tar:
        for path in paths:
            tar.add(path, path.name)
    shards = seqloader.open_shards(file, cache_dir=file.with_name("index"))
    return Pipeline(shards).map(lambda sample: sample["png"])


def in_a_column(values, **options):
    dataset = datasets.Dataset.from_dict({"image": values[::-1], "n": range(len(values))})
    dataset = dataset.cast_column("image", datasets.Image(**options))
    return dataset.select(range(len(values))[::-1])["image"]


SOURCES = {
    "list": list,
    "series": lambda paths: pd.Series(map(str, paths), index=[2, 0, 1]),
    "mixed": lambda paths: [paths[0].read_bytes(), paths[1], np.fromfile(paths[2], np.uint8)],
    "column of bytes": lambda paths: in_a_column([path.read_bytes() for path in paths]),
    "column of paths": lambda paths: in_a_column(list(map(str, paths))),
    "tar": in_a_tar,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_it_gives_pillows_pixels_and_decodes_once(paths, folder, kind, caplog):
    source = SOURCES[kind](paths)
    expected = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    for _ in range(2):
        images = pickle.loads(pickle.dumps(cache_images(source, folder)))
        assert_same(list(map(np.asarray, images)), expected)
    assert caplog.text.count("Caching") == 1
    assert_same(list(map(np.asarray, images[1:])), expected[1:])


def test_crops_are_drawn_in_the_originals_coordinates_each_time(paths, folder):
    image = cache_images([paths[0].read_bytes()], folder, short_side=128)[-1]
    assert (np.asarray(image).shape, image.height, image.width) == ((128, 160, 3), 160, 200)
    image, decode = pickle.loads(pickle.dumps(image)), Decode(RECIPE)
    assert_close_with_same_draws(lambda: decode(image), lambda: RECIPE(Image.open(paths[0])), 6)


def test_an_array_may_be_written_to(folder):
    images = cache_images([flat(7)], folder)
    np.asarray(image := images[0])[:] = 0
    assert reds([image, images[0]]) == [7, 7]


def test_it_shares_an_image_folders_cache(paths, folder, caplog):
    ImageFolder(paths[0].parents[1], cache_dir=folder, short_side=64)
    caplog.clear()
    assert len(np.asarray(cache_images(paths, folder, short_side=64)[0])) == 64
    assert not caplog.text


def test_only_new_and_changed_images_are_decoded(tmp_path, folder, caplog):
    (path := tmp_path / "a.png").write_bytes(flat(200))
    source = [path, *map(flat, range(40))]
    cache_images(source, folder)
    source[17] = flat(99)
    path.write_bytes(flat(201))
    os.utime(path, (0, 0))
    assert reds(cache_images(source[::-1], folder))[::-1] == [201, *range(16), 99, *range(17, 40)]
    assert caplog.messages[-1].startswith("Caching 2 images")


def test_merging_parts_keeps_the_bytes_of_other_lists(paths, folder, monkeypatch):
    monkeypatch.setattr(image_cache, "_MAX_PARTS", 1)
    pickled = pickle.dumps(cache_images([flat(1), b"bad"], folder))
    ImageFolder(paths[0].parents[1], cache_dir=folder)
    cache_images([flat(2)], folder)
    assert len(list(folder.glob("images-*"))) == 1
    images = pickle.loads(pickled)
    assert reds(images[:1]) == [1]
    with pytest.raises(UnidentifiedImageError, match="image 1"):
        images[1]
    del images
    shutil.rmtree(folder)
    with pytest.warns(UserWarning, match="2 images are no longer cached"):
        images = pickle.loads(pickled)
    with pytest.raises(FileNotFoundError, match="cache_images"):
        images[0]


def test_bad_images_raise_when_read_and_work_with_max_errors(tmp_path, folder, caplog):
    whole = encoded(photograph(), "jpeg")
    source = [whole, whole[:-5000], b"", tmp_path / "gone.jpg", flat(0)]
    cache_images(source, folder)
    images = cache_images(source, folder)
    assert caplog.text.count("left out of the image cache") == 3
    for index, message in enumerate(["image 1: .*truncated", "image 2: it is empty", "gone"], 1):
        with pytest.raises(OSError, match=message):
            images[index]
    loader = seqloader.DataLoader(Pipeline(images).map(Decode(RECIPE)), 5, max_errors=3)
    assert [len(batch) for batch in loader] == [5]
    assert [bad.index for bad in loader.errors] == [1, 2, 3]


def test_bytes_that_failed_are_cached_once_they_decode(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Image, "MAX_IMAGE_PIXELS", 2)
        cache_images([flat(5)], folder)
    images = cache_images([flat(5)], folder)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2)
    assert reds(images) == [5]


def test_a_large_source_is_read_a_little_at_a_time_on_one_thread(folder, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    threads = set()

    def padded(number):
        threads.add(threading.get_ident())
        return flat(number) + bytes(200_000)

    cache_images([flat(0)], folder)  # for what it imports
    tracemalloc.start()
    try:
        images = cache_images(Pipeline(range(200)).map(padded), folder)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10_000_000
    assert threads == {threading.get_ident()}
    assert reds(images) == list(range(200))


def test_a_source_that_changes_as_it_is_read_is_refused(folder):
    numbers = iter(range(99))
    with pytest.raises(ValueError, match="was another one"):
        cache_images(Pipeline(range(2)).map(lambda _: flat(next(numbers))), folder)
    assert reds(cache_images([flat(0), flat(1)], folder)) == [0, 1]


def test_workers_started_afresh_need_neither_the_source_nor_the_pixels(paths, folder):
    images = cache_images(in_a_tar(paths), folder)
    assert len(pickle.dumps(images)) < 2_000
    dataset = Pipeline(images).map(Decode(v1.Compose([v1.Resize((9, 9)), v1.ToTensor()])))
    loader = seqloader.DataLoader(dataset, 3, num_workers=1, multiprocessing_context=AFRESH)
    assert_same(list(loader), list(TorchLoader(dataset, 3)))


def test_a_cache_of_what_is_made_from_them_follows_the_images(tmp_path, folder):
    for red in (1, 2):
        images = cache_images([flat(red if n == 11 else 0) for n in range(40)], folder)
        assert reds(seqloader.cache(Pipeline(images).map(np.asarray), tmp_path / "next"))[11] == red


def test_a_column_is_turned_as_datasets_turns_it_but_not_decoded_by_it(folder, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    values = [encoded(photograph().resize((30, 20)), exif=exif)]
    expected = np.asarray(in_a_column(values)[0])
    with pytest.raises(TypeError, match="not yet decoded"):
        cache_images(in_a_column(values, mode="L"), folder)
    monkeypatch.setattr(datasets.Image, "decode_example", None)
    assert_same(np.asarray(cache_images(in_a_column(values), folder)[0]), expected)
    assert cache_images(in_a_column(values, decode=False), folder)[0].width == 30


def test_decode_takes_hugging_faces_records(paths):
    decode = Decode(v1.PILToTensor())
    column = in_a_column([{"bytes": paths[0].read_bytes(), "path": "gone.png"}], decode=False)
    for record in (column[0], {"bytes": None, "path": str(paths[0])}):
        assert_same(decode(record), decode(paths[0]))
    with pytest.raises(OSError, match=r"Cannot decode cat\.jpg"):
        decode({"bytes": b"", "path": "cat.jpg"})
    with pytest.raises(TypeError, match="Decode takes one image"):
        decode({"bytes": None, "path": None})


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("photos", "not one str"),
        (iter([]), "needs a sequence"),
        ([flat(0), None], "image 1 is a NoneType"),
        ([{"jpg": flat(0)}], "image 0 is a dict"),
    ],
)
def test_what_is_not_a_sequence_of_files_is_refused(folder, images, message):
    with pytest.raises(TypeError, match=message):
        cache_images(images, folder)


def test_no_images(folder):
    assert list(cache_images([], folder)) == []
