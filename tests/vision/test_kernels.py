"""The kernels against Pillow, at the edges of their memory, and how they come to be compiled."""

import ctypes
import mmap

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from seqloader.vision import kernels, proof
from seqloader.vision.geometry import rotation
from seqloader.vision.lazy_image import LazyImage
from seqloader.vision.pillow_memory import words_of
from tests.support import finish, start_script, wait_until

pytestmark = pytest.mark.skipif(bool(proof.why_unproved_here()), reason="the versions are unproved")


def noise(rng, height, width):
    return Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))


def assert_is(pixels, picture):
    assert np.array_equal(pixels[..., :3], np.asarray(picture.convert("RGB")))


def sizes(rng):
    """Old and new heights and widths, many of them beside a rule for the order of the passes."""
    for _ in range(150):
        height, width, new_height, new_width = np.exp(rng.uniform(0, 5, 4)).astype(int).tolist()
        yield height, width, new_height, new_width
        yield (
            max(1, new_height + 2 * (width - new_width) + rng.integers(-1, 2)),
            width,
            new_height,
            new_width,
        )
        yield (
            100 * (narrow := rng.integers(1, 4)) + rng.integers(-1, 2),
            narrow,
            new_height,
            new_width,
        )


@pytest.mark.parametrize("method", kernels.FILTERS)
def test_any_part_of_any_resize(method):
    for height, width, new_height, new_width in sizes(rng := np.random.default_rng(0)):
        image = LazyImage.of_picture(picture := noise(rng, height, width))
        image.resize(new_height, new_width, method)
        expected = picture.resize((new_width, new_height), Image.Resampling[method.upper()])
        assert_is(image.pixels(), expected)
        top, left = rng.integers(0, (new_height, new_width)).tolist()
        bottom, right = rng.integers((top, left), (new_height, new_width)).tolist()
        image.crop(top, left, bottom + 1 - top, right + 1 - left)
        assert_is(image.pixels(), expected.crop((left, top, right + 1, bottom + 1)))


def test_the_hue_of_every_colour():
    words = np.arange(1 << 24, dtype=np.uint32).view(np.uint8).reshape(4096, 4096, 4)
    hue, *others = Image.frombytes("RGB", (4096, 4096), words, "raw", "RGBX").convert("HSV").split()
    expected = Image.merge("HSV", [hue.point(lambda each: (each + 37) % 256), *others])
    assert_is(kernels.recoloured("hue_shifted", words, 37), expected)


@pytest.mark.parametrize(
    ("name", "enhancer"),
    [
        ("brightened", ImageEnhance.Brightness),
        ("contrasted", ImageEnhance.Contrast),
        ("saturated", ImageEnhance.Color),
    ],
)
def test_blends(name, enhancer):
    rng = np.random.default_rng(1)
    for factor in (0, 1, 0.5, 2, 1e-9, 300, *rng.uniform(0, 2, 100)):
        picture = noise(rng, *rng.integers(1, 90, 2))
        assert_is(
            kernels.recoloured(name, words_of(picture), factor), enhancer(picture).enhance(factor)
        )


def test_rotations():
    rng = np.random.default_rng(2)
    for angle in (45, 1e-6, 89.999, *rng.uniform(-400, 400, 200)):
        picture = noise(rng, *np.exp(rng.uniform(0, 6, 2)).astype(int))
        matrix = rotation(angle, picture.height, picture.width)
        found = kernels.warped(words_of(picture), matrix, (1, 2, 3))
        assert_is(found, picture.rotate(angle, fillcolor=(1, 2, 3)))


def fenced(shape, at_end, dtype=np.uint8):
    """An array that touches a page which may not be read or written."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, (size // page + 3) * page), np.uint8)
    for start in (0, len(memory) - page):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = len(memory) - page - size if at_end else page
    return memory[start : start + size].view(dtype).reshape(shape)


@pytest.mark.posix
@pytest.mark.parametrize("at_end", [False, True])
def test_no_kernel_leaves_its_arrays(at_end, monkeypatch):
    monkeypatch.setattr(kernels, "_new", lambda *size: fenced((*size, 4), at_end))
    sides, calls = (1, 2, 7, 8, 9, 17), 0
    for height, width in ((h, w) for h in sides for w in sides):
        for channels in (3, 4):
            (pixels := fenced((height, width, channels), at_end))[...] = 9
            results = [
                kernels.resampled(view, size, (0, 0, *size), method, is_down_first)
                for view in (pixels, pixels[::-1])
                for size in ((1, 1), (3, 19), (16, 5))
                for method in kernels.FILTERS
                for is_down_first in (False, True)
            ]
            results += [
                kernels.recoloured(name, pixels, 1) for name in ("contrasted", "hue_shifted")
            ]
            results += [kernels.recoloured(name, pixels, 1) for name in ("brightened", "saturated")]
            results += [kernels.recoloured("greyed", pixels)]
            results += [kernels.warped(pixels, rotation(33, height, width), (9, 9, 9))]
            weights = [np.full(side, 1 / (2 * side - 1)) for side in (height, width)]
            results += [kernels.blurred(pixels, *weights)]
            for view in (pixels, pixels[::-1, ::-1]):
                for count, dtype, is_last in ((1, "u1", False), (3, "u2", True), (3, "f4", False)):
                    results.append(out := fenced((height, width, count), at_end, dtype))
                    kernels.look_up(
                        view, np.tile(np.arange(256, dtype=dtype), (count, 1)), out, is_last
                    )
            assert all((each[..., :3] == 9).all() for each in results)
            calls += len(results)
    assert calls > 2000


def test_sizes_that_do_not_fit_are_refused():
    pixels = np.zeros((4, 4, 4), np.uint8)
    for wrong in (
        lambda: kernels.resampled(pixels, (2, 2), (1, 0, 2, 2), "bilinear", False),
        lambda: kernels.resampled(pixels[:0], (2, 2), (0, 0, 2, 2), "bilinear", False),
        lambda: kernels.blurred(pixels, np.ones(5), np.ones(1)),
        lambda: kernels.look_up(pixels, np.zeros((3, 256)), np.zeros((3, 4, 3)), False),
    ):
        with pytest.raises(ValueError, match=r"no part|Expected|reaches|Cannot"):
            wrong()


JOB = """
    import sys, time, numpy as np, torch, seqloader
    from PIL import Image
    from torchvision import transforms as T

    class Own:
        transform = T.Compose([T.Resize(9), T.ToTensor()])
        def __len__(self):
            return 8
        def __getitem__(self, index):
            return self.transform(Image.effect_mandelbrot((30, 30), (-2, -1, index, 1), 9))

    if "without the extra" in sys.argv:
        sys.modules["ziglang"] = None
    if __name__ == "__main__":
        loader = seqloader.DataLoader(Own(), 2, num_workers=2)
        first = str(seqloader.DataLoader(Own(), 2).explain())
        assert all(map(torch.equal, loader, torch.utils.data.DataLoader(Own(), 2)))
        print(" ".join(first.split()))
"""


def run_job(tmp_path, monkeypatch, cache, *arguments):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return finish(start_script(tmp_path, JOB, *arguments))


@pytest.mark.programs
@pytest.mark.linux
@pytest.mark.parametrize("is_writable", [True, False])
def test_they_are_compiled_once_and_nobody_waits(tmp_path, monkeypatch, is_writable):
    cache = tmp_path / "cache" if is_writable else "/proc/nowhere"
    assert "being compiled" in run_job(tmp_path, monkeypatch, cache)
    wait_until(lambda: list(tmp_path.glob("**/*kernels*/*.so")))
    [library] = tmp_path.glob("**/*kernels*/*.so")
    made_at = library.stat().st_mtime_ns
    assert "image kernels on Resize, ToTensor, bit for bit" in run_job(tmp_path, monkeypatch, cache)
    assert library.stat().st_mtime_ns == made_at


@pytest.mark.programs
def test_without_the_extra_it_works_and_says_what_it_would_gain(tmp_path, monkeypatch):
    report = run_job(tmp_path, monkeypatch, tmp_path / "cache", "without the extra")
    assert 'seqloader[vision]". They run Resize, ToTensor' in report
