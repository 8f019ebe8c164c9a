"""Write what the seqloader on the import path stores into a fixture: `record.py NAME.zip`."""

import json
import pickle
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import seqloader
from tests.releases import cases


class Pickler(pickle.Pickler):
    """Writes paths relative to `root`, so that the fixture can be unpacked anywhere."""

    def persistent_id(self, value):
        is_path = isinstance(value, str | Path) and str(value).startswith(str(self.root))
        return str(Path(value).relative_to(self.root)) if is_path else None


def record(root):
    expected = {"states": {}, "caches": {}, "pickles": {}}
    for name, make in cases.LOADERS.items():
        state = cases.used(make()).state_dict()
        expected["states"][name] = {"state": state, "rest": cases.contents(cases.loaded(make))}
    for name, make in cases.DATASETS.items():
        cached = seqloader.cache(make(), root / "caches" / name, progress=False)
        expected["caches"][name] = cases.contents(cached)
    (root / "pickles").mkdir()
    for name, value in cases.objects(root).items():
        with open(root / "pickles" / name, "wb") as file:
            pickler = Pickler(file)
            pickler.root = root
            pickler.dump(value)
        expected["pickles"][name] = cases.contents(load(root, name))
    (root / "expected.json").write_text(json.dumps(expected))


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
        with zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(filter(Path.is_file, root.rglob("*"))):
                archive.write(path, path.relative_to(root))
