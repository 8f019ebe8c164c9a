"""Where a cache may be kept, and who may read it."""

import os
import stat
from pathlib import Path

import pytest
from PIL import Image

import seqloader
from seqloader.vision import ImageFolder


def cache_images(directory):
    Path("photos/cat").mkdir(parents=True)
    Image.new("RGB", (4, 4)).save("photos/cat/1.png")
    return ImageFolder("photos", cache_dir=directory)


BUILDERS = [
    lambda directory: seqloader.cache([1], directory, progress=False),
    lambda directory: seqloader.Pipeline([1]).cache(directory, progress=False),
    lambda directory: seqloader.map_to_cache(list, [1], directory, progress=False),
    cache_images,
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder_under_the_usual_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("use", [*BUILDERS, seqloader.open_cache])
@pytest.mark.parametrize("url", ["s3://me:secret@b/c", Path("s3://b/c"), "simplecache::s3://b"])
def test_a_url_is_refused(use, url):
    with pytest.raises(ValueError, match="local or mounted disk, not a s3:// URL") as caught:
        use(url)
    assert "secret" not in str(caught.value)
    assert set(os.listdir()) <= {"photos"}


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.posix
def test_the_folders_that_it_creates_are_private(build):
    os.mkdir("theirs")
    build("theirs/new/cache")
    assert list(map(mode_of, ["theirs", "theirs/new", "theirs/new/cache"])) == [0o755, 0o700, 0o700]


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.posix
def test_a_folder_that_the_user_made_can_be_shared(build):
    (shared := Path("shared")).mkdir()
    build(shared)
    assert all(mode_of(path) & stat.S_IROTH for path in [shared, *shared.rglob("*")])
