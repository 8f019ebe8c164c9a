"""`Decode`, with torchvision's loader and transforms as the oracle."""

import io
import pickle
import struct
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from torchvision import transforms as v1
from torchvision.datasets.folder import pil_loader
from torchvision.models import ResNet50_Weights
from torchvision.transforms import v2

import seqloader
from seqloader.vision import Decode, codecs, geometry
from seqloader.vision.decode import done_while_decoding
from seqloader.vision.torchvision_internals import drawn_parameters
from tests.vision.data import assert_close_with_same_draws, mean_difference, photograph

MODES = v1.InterpolationMode
TO_FLOAT = v2.ToDtype(torch.float32, scale=True)


def chains(t):
    """Each with how many of its transforms are done while decoding."""
    flip, tensor = t.RandomHorizontalFlip(), v1.ToTensor()
    return [
        ([], 0),
        ([t.RandomResizedCrop(64), flip, tensor], 2),
        ([flip, t.RandomVerticalFlip(), t.RandomResizedCrop((48, 64)), t.PILToTensor()], 3),
        ([t.Resize(72), t.CenterCrop(63), tensor, t.Normalize([0.5], [1.0])], 2),
        ([t.Resize(90, max_size=100), flip, t.RandomCrop(64), flip], 4),
        ([t.Resize((50, 70), MODES.BICUBIC), flip, t.CenterCrop((61, 45))], 3),
        ([t.Resize([300], MODES.LANCZOS), t.RandomResizedCrop(64)], 2),
        ([t.CenterCrop(301), t.Resize(700)], 2),
        ([tensor, t.Resize(64, antialias=True), flip], 2),
        ([tensor, t.Resize(64, antialias=False)], 0),
        ([t.Resize(64, MODES.NEAREST)], 0),
        ([t.Resize(72), t.RandomCrop(64, padding=4), tensor], 1),
        ([t.RandomResizedCrop(64), t.ColorJitter(0.3, 0.3), t.RandomRotation(9), tensor], 1),
        ([t.RandomResizedCrop(64), lambda image: image.rotate(90), tensor, t.RandomErasing()], 1),
        ([t.ColorJitter(0.3), t.RandomResizedCrop(64)], 0),
        ([ResNet50_Weights.DEFAULT.transforms(std=(1, 2, 1)), flip], 2),
        ([tensor, ResNet50_Weights.DEFAULT.transforms()], 0),
        ([t.Compose([t.Resize(64), t.Compose([flip])]), tensor], 2),
        ([v2.ToImage(), v2.ToDtype(torch.uint8, True), t.RandomResizedCrop(64), TO_FLOAT], 1),
        ([v2.ToImage(), TO_FLOAT, v2.Resize(64), v2.RandomHorizontalFlip()], 2),
    ]


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture
def path(tmp_path):
    photograph().save(tmp_path / "a.jpg", quality=90)
    return tmp_path / "a.jpg"


@pytest.mark.parametrize(
    ("version", "parts", "fused"), [(t, *chain) for t in (v1, v2) for chain in chains(t)]
)
def test_it_gives_what_torchvision_gives_with_the_same_draws(path, version, parts, fused):
    transform = version.Compose(parts) if parts else None
    decode = Decode(transform)
    assert_close_with_same_draws(
        lambda: decode(path), lambda: (transform or Image.Image.copy)(pil_loader(path)), limit=4
    )
    assert len(done_while_decoding(decode)) == fused


@pytest.mark.parametrize("version", [v1, v2])
@pytest.mark.parametrize("options", [{}, {"scale": (0.9, 1), "ratio": [1, 2]}, {"ratio": (1, 1)}])
def test_random_crops_are_torchvisions_to_the_pixel(version, options):
    crop = version.RandomResizedCrop(8, **options)
    crop.ratio = crop.ratio[0], 1.25  # which only v1 goes on to draw from

    def draw_as_torchvision(height, width):
        blank = torch.zeros(1).expand(3, height, width)
        if version is v1:
            return crop.get_params(blank, crop.scale, crop.ratio)
        return tuple(drawn_parameters(crop, blank).values())

    sizes = np.exp(np.random.default_rng(0).uniform(0, 9, (500, 2))).astype(int).tolist()
    outcomes = []
    for draw in (draw_as_torchvision, partial(geometry._draw_crop, crop)):
        torch.manual_seed(0)
        outcomes.append(([draw(*size) for size in sizes], torch.rand(1).item()))
    assert outcomes[0] == outcomes[1]


def rotated(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(image, exif=exif)


def with_alpha(image):
    image.putalpha(image.convert("L"))
    return encoded(image, "PNG")


FILES = {
    "grey": lambda image: encoded(image.convert("L")),
    "CMYK": lambda image: encoded(image.convert("CMYK")),
    "progressive": lambda image: encoded(image, progressive=True),
    "4:4:4": lambda image: encoded(image, subsampling=0),
    "4:2:2": lambda image: encoded(image, subsampling=1),
    "RGB JPEG": lambda image: encoded(image, keep_rgb=True),
    "EXIF": rotated,
    "odd size": lambda image: encoded(image.crop((0, 0, 505, 593))),
    "one pixel": lambda image: encoded(image.resize((1, 1))),
    "one row": lambda image: encoded(image.resize((512, 1))),
    "bytes at the end": lambda image: encoded(image) + b"motion photo",
    "bytes between segments": lambda image: encoded(image).replace(b"\xff\xdb", b"\0\xff\xdb", 1),
    "MPO": lambda image: encoded(image, "MPO", save_all=True, append_images=[image.rotate(90)]),
    "alpha": with_alpha,
    "palette": lambda image: encoded(image.convert("P"), "PNG"),
    "16 bits": lambda image: encoded(
        Image.fromarray(np.asarray(image.convert("L"), np.uint16)), "PNG"
    ),
    "1 bit": lambda image: encoded(image.convert("1"), "PNG"),
    "WebP": lambda image: encoded(image, "WEBP"),
    "TIFF": lambda image: encoded(image, "TIFF"),
}


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_whatever_its_name(tmp_path, kind):
    (path := tmp_path / "фото 写真.JPG").write_bytes(FILES[kind](photograph()))
    assert mean_difference(Decode()(path), pil_loader(path)) < 0.5
    crop = v1.RandomResizedCrop(96)
    assert_close_with_same_draws(lambda: Decode(crop)(path), lambda: crop(pil_loader(path)), 4)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_crop_of_a_sound_jpeg_is_exact_and_needs_no_pillow(options, monkeypatch):
    data = encoded(photograph(), **options)
    image = Image.open(io.BytesIO(data)).convert("RGB")
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    for rows in (1, 15, 16, 300, 598):
        crop = v1.RandomCrop((rows, 64))
        assert_close_with_same_draws(partial(Decode(crop), data), partial(crop, image), 0.01)


def test_rows_below_a_crop_are_not_decoded():
    data, size = encoded(photograph()), (600, 512)
    whole, top = (codecs.decode_jpeg(data, size, 2, rows).array for rows in (600, 100))
    assert len(top) < 60
    assert np.array_equal(top[:50], whole[:50])


def test_a_damaged_jpeg_gives_pillows_crop_or_its_error():
    generator, crop, outcomes = np.random.default_rng(0), v1.CenterCrop(100), set()
    for _ in range(60):
        data = bytearray(encoded(photograph()))
        start = generator.integers(700, len(data) - 100)
        data[start : start + 50] = generator.bytes(50)
        try:
            expected = crop(Image.open(io.BytesIO(data)).convert("RGB"))
        except OSError:
            with pytest.raises(OSError, match="Cannot decode"):
                Decode(crop)(data)
            outcomes.add("error")
        else:
            assert mean_difference(Decode(crop)(data), expected) < 0.5
            outcomes.add("crop")
    assert outcomes == {"error", "crop"}


def test_every_kind_of_source(path):
    data, image = path.read_bytes(), pil_loader(path)
    array, decode = np.asarray(image), Decode(v1.Compose([v1.Resize(300), v1.PILToTensor()]))
    tensor = torch.tensor(array).permute(2, 0, 1)
    files = str(path), data, bytearray(data), memoryview(data), np.frombuffer(data, np.uint8)
    for source in (*files, image, array, tensor, np.asarray(image.convert("RGBA"))):
        assert mean_difference(decode(source), decode(path)) < 0.5
    assert torch.equal(decode(array[..., 0]), decode(path)[:1].expand(3, -1, -1))
    for wrong in (array / 255, array[None], (path, 0), array[:0], None):
        with pytest.raises(TypeError, match="Decode takes one image"):
            decode(wrong)


@pytest.mark.parametrize("transform", [None, v1.PILToTensor(), v1.CenterCrop(4)])
def test_the_result_does_not_share_the_sources_memory(transform):
    array = np.ones((4, 4, 3), np.uint8)
    result = Decode(transform)(array)
    array[:] = 0
    assert np.asarray(result).all()


@pytest.mark.parametrize("size", [64, 400])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda image: b"", UnidentifiedImageError, "it is empty"),
        (lambda image: b"<html>", UnidentifiedImageError, "no format"),
        (lambda image: encoded(image)[:20], OSError, ""),
        (lambda image: encoded(image)[:-2000], OSError, "truncated"),
        (lambda image: encoded(image, progressive=True)[:-2000], OSError, "truncated"),
        (lambda image: encoded(image, "PNG")[:-2000], OSError, "truncated"),
    ],
)
def test_a_bad_file_is_named(path, spoil, error, message, size):
    path.write_bytes(spoil(photograph()))
    with pytest.raises(error, match=rf"Cannot decode .*a\.jpg: .*{message}"):
        Decode(v1.Resize(size))(path)


def test_pillows_setting_for_truncated_files_holds(path, monkeypatch):
    path.write_bytes(path.read_bytes()[:-2000])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert mean_difference(Decode(v1.Resize(64))(path), v1.Resize(64)(pil_loader(path))) < 1


def test_pillows_limit_on_pixels_holds_before_anything_is_allocated(path, monkeypatch):
    data = path.read_bytes()
    huge = data.replace(struct.pack(">HH", 600, 512), struct.pack(">HH", 60_000, 60_000), 1)
    tracemalloc.start()
    try:
        with pytest.raises(Image.DecompressionBombError, match="Cannot decode"):
            Decode(v1.Resize(64))(huge)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 600 * 512 - 1)
    with pytest.warns(Image.DecompressionBombWarning):
        Decode()(data)


def test_it_follows_changes_to_its_transform(path):
    transform = v1.Compose([v1.Resize(32), v1.ToTensor()])
    decode = Decode(transform)
    transform.transforms[0].size = 16, 16
    assert decode(path).shape == (3, 16, 16)
    transform.transforms.insert(1, v1.Grayscale())
    assert pickle.loads(pickle.dumps(decode))(path).shape == decode(path).shape == (1, 16, 16)
    decode.transform = None
    assert decode(path).size == (512, 600)
    decode.transform = preset = ResNet50_Weights.DEFAULT.transforms()
    assert decode(path).shape == (3, 224, 224)
    preset.crop_size = [8]
    assert decode(path).shape == (3, 8, 8)


def test_a_subclass_or_a_hook_runs_as_it_is_written(path):
    class Own(v1.Resize):
        def forward(self, image):
            return image.size

    hooked = v1.Resize(8)
    hooked.register_forward_hook(lambda *_: "hook")
    assert (Decode(Own(8))(path), Decode(hooked)(path)) == ((512, 600), "hook")


def test_in_a_pipeline_the_end_of_the_chain_is_done_by_the_batch(path):
    decode = Decode(v1.Compose([v1.RandomResizedCrop(8), v1.ToTensor(), v1.Normalize([1], [2])]))
    batches = seqloader.Pipeline([path] * 3).map(decode).batch(3)
    torch.manual_seed(0)
    expected = torch.stack([decode(path) for _ in range(3)])
    torch.manual_seed(0)
    assert torch.equal(batches[0], expected)
    assert "done while decoding on RandomResizedCrop" in " ".join(batches.explain().split())


def test_values_that_rgb_would_clip_are_refused():
    depths = encoded(Image.fromarray(np.array([[100, 900]], np.uint16)), "PNG")
    with pytest.raises(ValueError, match=r"values up to 900.*Scale it"):
        Decode()(depths)


def test_a_users_transform_gets_the_exif():
    data = rotated(photograph())
    for start in ([], [v1.Resize(64)]):
        transform = v1.Compose([*start, ImageOps.exif_transpose])
        expected = transform(Image.open(io.BytesIO(data)).convert("RGB"))
        assert expected.width > expected.height
        for source in (data, Image.open(io.BytesIO(data))):
            assert mean_difference(Decode(transform)(source), expected) < 1
