"""Images, `tv_tensors` and users' classes, which go through `to_storable` and `from_storable`."""

import dataclasses
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from torchvision import tv_tensors
from torchvision.transforms import v2

from seqloader import DataLoader, from_storable, open_cache, to_storable
from tests.storage.samples import boxes, exactly
from tests.support import AFRESH, Computed, run_script
from tests.versions import needs_torch


def make_point_class(way_back=True):
    class Point:
        def __init__(self, x, y):
            self.x, self.y = x, y

    to_storable.register(Point, lambda point: (point.x, point.y))
    if way_back:
        from_storable.register(Point, lambda cls, parts: cls(*parts))
    return Point


def saved(mode, format, **options):
    noise = np.random.default_rng(0).integers(0, 255, (5, 7, 4), np.uint8)
    Image.fromarray(noise).convert(mode).save(file := io.BytesIO(), format, **options)
    return Image.open(file)


def test_images_keep_their_pixels_palette_and_info(cache):
    (exif := Image.Exif()).update({274: 6, 282: 72.5, 296: 2})
    (text := PngImagePlugin.PngInfo()).add_itxt("title", "é", "fr")
    images = [
        saved("RGB", "JPEG", exif=exif),
        saved("CMYK", "JPEG", progressive=True),
        saved("P", "PNG", pnginfo=text),
        saved("P", "GIF", transparency=3),
        saved("F", "TIFF", dpi=(10, 20)),
        saved("1", "BMP"),
        saved("RGBA", "PNG").quantize(4),
        Image.new("L", (0, 0)),
    ]
    cached = cache(Computed(images.__getitem__, len(images)), key=0, num_workers=1)
    assert exactly(list(cached)) == exactly(images)
    assert (cached[0].getexif()[274], cached[2].info["title"].lang) == (6, "fr")


def test_images_may_all_differ_in_their_info(cache):
    images = [Image.new("L", (1, 1)) for _ in range(100)]
    for number, image in enumerate(images):
        image.info = {str(number): 1, "photoshop": {number: b"x"}}
    assert exactly(list(cache(images))) == exactly(images)


@needs_torch("2.8")
def test_cached_boxes_are_flipped_with_their_image(cache):
    points = tv_tensors.KeyPoints([[1, 2]], canvas_size=(20, 32))
    sample = tv_tensors.Image(torch.rand(3, 20, 32)), {"boxes": boxes(2), "points": points}
    flip = v2.RandomHorizontalFlip(1)
    assert exactly(flip(cache([sample])[0])) == exactly(flip(sample)) != exactly(sample)


def test_a_new_process_reads_them_without_importing_their_libraries(cache, directory, tmp_path):
    cache([(saved("RGB", "TIFF"), boxes(1))])
    script = """
        import sys, seqloader
        image, boxes = seqloader.open_cache(sys.argv[1])[0]
        print(image.size, boxes.format.name, boxes.canvas_size)
    """
    assert "(7, 5) XYWH (20, 31)" in run_script(tmp_path, script, directory)


def test_a_registered_class_comes_back_in_workers_started_afresh_too(cache, directory):
    point = make_point_class()
    cache([point(n, point(Path("a"), np.ones(n))) for n in range(3)])
    loader = DataLoader(
        open_cache(directory), 3, collate_fn=list, num_workers=1, multiprocessing_context=AFRESH
    )
    [batch] = loader
    assert [(type(each), each.x, each.y.x, each.y.y.size) for each in batch] == [
        (point, n, Path("a"), n) for n in range(3)
    ]


def test_a_registration_comes_before_the_ordinary_form(cache):
    @dataclasses.dataclass
    class Opened:
        name: str
        handle: object = None

    to_storable.register(Opened, lambda opened: opened.name)
    from_storable.register(Opened, lambda cls, name: cls(name))
    assert cache([Opened("a", {1})])[0] == Opened("a")


def test_a_class_without_a_way_back_is_refused_at_once(cache):
    with pytest.raises(TypeError, match=r"from_storable\.register\(Point\)"):
        cache([make_point_class(way_back=False)(1, 2)] * 9, max_errors=9)


def test_a_class_that_the_reader_lacks_is_named(cache, directory):
    class Child(make_point_class()):
        pass

    assert type(cache([Child(1, 2)])[0]) is Child
    with pytest.raises(TypeError, match=r"Child, which this process has not defined\. Import"):
        open_cache(directory)[0]
