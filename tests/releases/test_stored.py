"""What users stored with a released seqloader still opens."""

import json
import zipfile
from pathlib import Path

import pytest

import seqloader
from tests.releases import cases, record

FIXTURE = Path(__file__).parent / "0.1.0.zip"
EXPECTED = json.loads(zipfile.Path(FIXTURE, "expected.json").read_text())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    with zipfile.ZipFile(FIXTURE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("release"))
    return folder


@pytest.mark.parametrize("name", EXPECTED["states"])
def test_its_states_resume(name):
    (loader := cases.LOADERS[name]()).load_state_dict(EXPECTED["states"][name]["state"])
    assert cases.contents(loader) == EXPECTED["states"][name]["rest"]


@pytest.mark.filterwarnings("ignore:This dataset's samples are random")
@pytest.mark.parametrize("name", EXPECTED["caches"])
def test_its_caches_are_hits(root, name, caplog):
    directory = root / "caches" / name
    manifest = (directory / "manifest.json").read_text()
    cached = seqloader.cache(cases.DATASETS[name](), directory, progress=False)
    assert not caplog.text
    assert (directory / "manifest.json").read_text() == manifest
    assert cases.contents(cached) == EXPECTED["caches"][name]


@pytest.mark.parametrize("name", EXPECTED["pickles"])
def test_its_pickles_load(root, name):
    assert cases.contents(record.load(root, name)) == EXPECTED["pickles"][name]
