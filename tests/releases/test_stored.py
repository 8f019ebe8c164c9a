"""What users stored with a released seqloader still opens."""

import io
import json
import pickle
import re
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import seqloader
from tests.releases import cases, record
from tests.versions import HAS_NUMPY_2, needs_torch

FIXTURE = Path(__file__).parent / "0.1.0.zip"
TEXT = zipfile.Path(FIXTURE, "expected.json").read_text()
EXPECTED = json.loads(TEXT if HAS_NUMPY_2 else re.sub(r"np\.\w+\(([^()]*)\)", r"\1", TEXT))
if not HAS_NUMPY_2:
    del EXPECTED["pickles"]["varied pack"]  # numpy 1 cannot unpickle all of numpy 2's arrays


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


@pytest.mark.parametrize("name", EXPECTED["pickles"])
def test_todays_pickles_hold_tags_and_no_module_that_could_move(root, name):
    modules = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(f"{module}.{name}" if module != "seqloader.compat.tags" else "a tag")
            return super().find_class(module, name)

    loaded = Unpickler(io.BytesIO(pickle.dumps(record.load(root, name)))).load()
    assert cases.contents(loaded) == EXPECTED["pickles"][name]
    public = {f"seqloader.{name}" for name in seqloader.__all__}
    assert {name for name in modules if name.startswith("seqloader")} <= public


@pytest.mark.filterwarnings("ignore:This dataset's samples are random")
@pytest.mark.parametrize("name", EXPECTED["caches"])
def test_caches_stay_hits_when_our_classes_move(root, name, monkeypatch, caplog):
    for module in [each for name, each in sys.modules.items() if name.startswith("seqloader.")]:
        for cls in [each for each in vars(module).values() if isinstance(each, type)]:
            if cls.__module__.startswith("seqloader."):
                monkeypatch.setattr(cls, "__module__", "seqloader.extras")
    seqloader.cache(cases.DATASETS[name](), root / "caches" / name, progress=False)
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "tag"), [("shuffle", "shuffle=True"), ("in order", "shuffle=False")]
)
def test_a_state_names_no_private_class(name, tag):
    state = cases.used(cases.LOADERS[name]()).state_dict()
    assert state["position"]["settings"]["sampler"] == tag


@needs_torch("2.6")
def test_a_class_that_torch_load_is_allowed_still_loads():
    torch.save(seqloader.PadCollate(side="left"), file := io.BytesIO())
    with torch.serialization.safe_globals([seqloader.PadCollate]):
        assert torch.load(io.BytesIO(file.getvalue())) == seqloader.PadCollate(side="left")
    with pytest.raises(pickle.UnpicklingError):
        torch.load(io.BytesIO(file.getvalue()))
