"""What users stored with a released seqloader still opens."""

import io
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path
from types import FunctionType

import pytest
import torch

import seqloader
from seqloader.base import stored
from seqloader.compat import released
from seqloader.reading.composites import walk
from seqloader.stages.base import Gather
from tests.releases import cases, feature_cases, record
from tests.shards import files
from tests.support import wait_until
from tests.versions import HAS_NUMPY_2, needs_torch

RELEASES = "bd31887", "3346460"
FOLDER = Path(__file__).parent


def expected_in(release, name="expected.json"):
    text = zipfile.Path(FOLDER / f"{release}.zip", name).read_text()
    found = json.loads(text if HAS_NUMPY_2 else re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text))
    if not HAS_NUMPY_2:
        found["pickles"].pop("varied pack", None)  # numpy 1 cannot unpickle all of numpy 2's arrays
    return found


EXPECTED = {release: expected_in(release) for release in RELEASES}
FEATURES = expected_in("3346460", "features/expected.json")
BLENDED = "shuffled scheduled mix"  # whose phases 3346460 shuffled into each other
# The keys of our plain data, and what torch's classes keep.
ALLOWED_ATTRIBUTES = {
    "_seqloader",
    "_seqloader_fields",
    "_num_samples",
    "_dataset_kind",
    "_iterator",
    "_DataLoader__initialized",
    "_DataLoader__multiprocessing_context",
    "_IterableDataset_len_called",
}


def each(kind):
    names = [(release, name) for release in RELEASES for name in EXPECTED[release][kind]]
    return pytest.mark.parametrize(("release", "name"), names)


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    folders = {release: tmp_path_factory.mktemp(release) for release in RELEASES}
    for release, folder in folders.items():
        with zipfile.ZipFile(FOLDER / f"{release}.zip") as archive:
            archive.extractall(folder)
    return folders


@pytest.fixture
def features(roots, tmp_path, monkeypatch):
    """The working directory, which is a new copy of what `feature_cases` stored."""
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    monkeypatch.chdir(folder := shutil.copytree(roots["3346460"] / "features", tmp_path / "copy"))
    feature_cases.set_times()
    for path in folder.glob("images/*/*/*"):  # a cache is younger than its images' last change
        path.touch()
    yield folder
    # Blocks that are still being fetched would land in the next working directory.
    wait_until(lambda: all(each.name != "seqloader-shards" for each in threading.enumerate()))


def pickled_again(value):
    """A copy by way of today's pickle, which must name no module or attribute that could change."""
    names = set()

    class Pickler(pickle.Pickler):
        def reducer_override(self, part):
            if isinstance(part, type | FunctionType):
                if part.__module__.startswith("seqloader") and part.__module__ != stored.__name__:
                    names.add(f"{part.__module__}.{part.__qualname__}")
            elif type(part).__module__.startswith("seqloader"):
                state = (*part.__reduce_ex__(4), None)[2]
                for name in state if isinstance(state, dict) else ():
                    if name.startswith("_") and name not in ALLOWED_ATTRIBUTES:
                        names.add(f"{type(part).__name__}.{name}")
            return NotImplemented

    Pickler(file := io.BytesIO()).dump(value)
    assert names <= {f"seqloader.{name}" for name in [*seqloader.__all__, "vision.Decode"]}
    return pickle.loads(file.getvalue())


@each("states")
def test_its_states_resume(release, name):
    expected = EXPECTED[release]["states"][name]
    (loader := cases.LOADERS[name]()).load_state_dict(expected["state"])
    assert cases.contents(loader) == expected["rest"]


@pytest.mark.parametrize("name", [name for name in FEATURES["states"] if name != BLENDED])
def test_the_states_of_its_features_resume(features, name):
    (loader := feature_cases.LOADERS[name]()).load_state_dict(FEATURES["states"][name]["state"])
    assert cases.contents(loader) == FEATURES["states"][name]["rest"]


def test_an_epoch_that_blended_a_schedule_ends_as_it_began(features):
    saved, make = FEATURES["states"][BLENDED], feature_cases.LOADERS[BLENDED]
    (resumed := make()).load_state_dict(saved["state"])
    (fresh := make()).set_epoch(saved["state"]["epoch"] + 1)
    next_epoch = repr(list(fresh))
    for loader in resumed, record.load(features, f"loaded {BLENDED}"):
        assert saved["rest"].startswith(f"[{list(loader)!r}, ")
        assert repr(list(loader)) == next_epoch
    assert repr(list(record.load(features, f"used {BLENDED}"))) == next_epoch


@pytest.mark.filterwarnings("ignore:This dataset's samples are random")
@each("caches")
def test_its_caches_are_hits(roots, release, name, caplog):
    directory = roots[release] / "caches" / name
    manifest = (directory / "manifest.json").read_text()
    cached = seqloader.cache(cases.DATASETS[name](), directory, progress=False)
    assert not caplog.text
    assert (directory / "manifest.json").read_text() == manifest
    assert cases.contents(cached) == EXPECTED[release]["caches"][name]


@pytest.mark.parametrize("name", FEATURES["stored"])
def test_its_indexes_and_the_caches_of_its_features_open(features, name, caplog):
    assert cases.contents(feature_cases.STORED[name]()) == FEATURES["stored"][name]
    assert not caplog.text


@each("pickles")
def test_its_pickles_load(roots, release, name):
    assert cases.contents(record.load(roots[release], name)) == EXPECTED[release]["pickles"][name]


@pytest.mark.parametrize("release", RELEASES)
def test_its_shards_are_told_from_its_other_gathers(roots, release):
    parts = walk(record.load(roots[release], "selections"))
    assert [part.is_shard for part in parts if isinstance(part, Gather)] == [True, False, False]


@pytest.mark.parametrize("name", [name for name in FEATURES["pickles"] if BLENDED not in name])
def test_the_pickles_of_its_features_load(features, name):
    assert cases.contents(record.load(features, name)) == FEATURES["pickles"][name]


@each("pickles")
def test_todays_pickles_name_nothing_private(roots, release, name):
    loaded = pickled_again(record.load(roots[release], name))
    assert cases.contents(loaded) == EXPECTED[release]["pickles"][name]


@pytest.mark.parametrize("name", [name for name in FEATURES["pickles"] if BLENDED not in name])
def test_todays_pickles_of_the_features_name_nothing_private(features, name):
    for form in files.FORMATS:  # as today's hold no credentials
        feature_cases.in_store(form)
    assert cases.contents(pickled_again(record.load(features, name))) == FEATURES["pickles"][name]


@pytest.mark.filterwarnings("ignore:This dataset's samples are random")
@pytest.mark.parametrize("name", cases.DATASETS)
def test_caches_stay_hits_when_our_classes_move(roots, name, monkeypatch, caplog):
    for module in [each for name, each in sys.modules.items() if name.startswith("seqloader.")]:
        for cls in [each for each in vars(module).values() if isinstance(each, type)]:
            if cls.__module__.startswith("seqloader."):
                monkeypatch.setattr(cls, "__module__", "seqloader.base.messages")
    seqloader.cache(cases.DATASETS[name](), roots["3346460"] / "caches" / name, progress=False)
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


LOAD_EACH_AFRESH = """
import os, pathlib, pickle, sys, torch

class Unpickler(pickle.Unpickler):
    def persistent_load(self, name):
        return path.parents[1] / name

for path in map(pathlib.Path, sys.argv[1:]):
    if not os.fork():
        Unpickler(path.open("rb")).load()
        os._exit(0)
    assert os.wait()[1] == 0, path
"""


@pytest.mark.programs
def test_its_pickles_load_where_nothing_of_ours_has_been_imported(roots, features):
    names = (
        "CachedDataset",
        "pack",
        "loader.pipeline",
        "used BatchLimit first",
        "used DevicePrefetch",
    )
    paths = [roots[release] / "pickles" / name for release in RELEASES for name in names]
    paths += [features / "pickles" / name for name in ("decode_sample", "windows", "image cache")]
    environment = os.environ | {"PYTHONPATH": str(Path(seqloader.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", LOAD_EACH_AFRESH, *paths], env=environment, check=True)


def test_each_name_that_a_release_could_pickle_still_resolves():
    for module, names in released.OLD_NAMES.items():
        for name in names:
            assert callable(pickle.loads(f"c{module}\n{name}\n.".encode()))


def test_an_old_module_has_nothing_but_what_pickles_name():
    assert not hasattr(seqloader, "sources")
    assert not hasattr(sys.modules["seqloader.sources.tables"], "Table")
