"""Write what the seqloader on the import path stores into a fixture: `record.py NAME.zip`."""

import contextlib
import json
import pickle
import shutil
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import seqloader
from tests.releases import cases, feature_cases


class Pickler(pickle.Pickler):
    """Writes paths relative to `root`, so that the fixture can be unpacked anywhere."""

    def persistent_id(self, value):
        is_path = isinstance(value, str | Path) and str(value).startswith(str(self.root))
        return str(Path(value).relative_to(self.root)) if is_path else None


def record(root):
    (root / "pickles").mkdir()
    caches = {
        name: cases.contents(seqloader.cache(make(), root / "caches" / name, progress=False))
        for name, make in cases.DATASETS.items()
    }
    expected = {"caches": caches, **states_and_pickles(root, cases.LOADERS, cases.objects(root))}
    (root / "expected.json").write_text(json.dumps(expected))


def record_features(root):
    (root / "pickles").mkdir(parents=True)
    with contextlib.chdir(root):
        feature_cases.write_data()
        shutil.rmtree("scratch")
        stored = {name: cases.contents(make()) for name, make in feature_cases.STORED.items()}
        expected = states_and_pickles(root, feature_cases.LOADERS, feature_cases.objects())
    (root / "expected.json").write_text(json.dumps({"stored": stored, **expected}))


def states_and_pickles(root, loaders, objects):
    expected = {"states": {}, "pickles": {}}
    for name, make in loaders.items():
        state = cases.used(make()).state_dict()
        expected["states"][name] = {"state": state, "rest": cases.contents(cases.loaded(make))}
    for name, value in objects.items():
        with open(root / "pickles" / name, "wb") as file:
            pickler = Pickler(file)
            pickler.root = root
            pickler.dump(value)
        expected["pickles"][name] = cases.contents(load(root, name))
    return expected


class Unpickler(pickle.Unpickler):
    def persistent_load(self, path):
        return self.root / path


def load(root, name):
    with open(root / "pickles" / name, "rb") as file:
        unpickler = Unpickler(file)
        unpickler.root = root
        return unpickler.load()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This dataset's samples are random")
    with tempfile.TemporaryDirectory() as folder:
        record(root := Path(folder).resolve())
        record_features(root / "features")
        with zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(filter(Path.is_file, root.rglob("*"))):
                archive.write(path, path.relative_to(root))
