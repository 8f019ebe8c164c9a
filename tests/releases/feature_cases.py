"""What the fixture of 3346460 holds besides `cases`: shards, images, text, mixes and "auto".

Shards and images are stored under their absolute paths and times. So these cases run in the
fixture's folder, name it by a path that is the same everywhere, and give its files one time.
"""

import gzip
import os
from pathlib import Path

import fsspec
import numpy as np
import torch
from fsspec.implementations.dirfs import DirFileSystem
from PIL import Image
from torchvision.transforms import v2

import seqloader
from seqloader import DataLoader, Pipeline, ShardSampler
from seqloader.vision import Decode, ImageFolder
from tests.releases.cases import loaded, used
from tests.shards import files

HERE = Path("/proc/self/cwd")
DOCUMENTS = [[11, 12, 13, 14], [21, 22, 23], [31, 32], [41, 42], [51], [61, 62, 63], [71, 72]]


class Store(DirFileSystem):
    """The fixture's data as an object store, which wants a password and gives ETags."""

    protocol = "release"

    def __init__(self, secret=None, **options):
        if secret != "dummy":
            raise PermissionError("wrong secret")
        super().__init__(str(HERE / "data"), fsspec.filesystem("file"))

    def info(self, path, **options):
        info = super().info(path)
        return {key: info[key] for key in ("name", "size", "type")} | {"ETag": '"1"'}

    def ls(self, path, detail=True, **options):
        names = super().ls(path, detail=False)
        return list(map(self.info, names)) if detail else names

    find = fsspec.AbstractFileSystem.find
    walk = fsspec.AbstractFileSystem.walk
    glob = fsspec.AbstractFileSystem.glob


fsspec.register_implementation("release", Store, clobber=True)


def write_data():
    (data := HERE / "data").mkdir()
    for form in files.FORMATS:
        files.write_many(data / form, form, files=2, each=3)
    (data / "gz").mkdir()
    (data / "gz/a.jsonl.gz").write_bytes(gzip.compress((data / "jsonl/000.jsonl").read_bytes()))
    files.write_many(data / "published", "tar", files=2, each=3)
    for number in range(4):
        (folder := data / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 8), (number, 50 * number, 200)).save(folder / f"{number}.png")
    set_times()
    seqloader.open_shards(data / "published", cache_dir=HERE / "scratch").publish_index()


def set_times():
    for path in (HERE / "data").rglob("*"):
        os.utime(path, (1_700_000_000,) * 2)


def on_disk(name, **options):
    return seqloader.open_shards(HERE / "data" / name, cache_dir=HERE / "shards", **options)


def in_store(name):
    paths = [f"release://{name}/{number:03}.{name}" for number in range(2)]
    options = {"secret": "dummy"}
    return seqloader.open_shards(paths, cache_dir=HERE / "shards", storage_options=options)


def ids(shards):
    return Pipeline(shards).map(id_of)


def id_of(sample):
    return int(sample["id"])


def images(**options):
    recipe = v2.Compose([v2.Resize((2, 2)), v2.PILToTensor()])
    return ImageFolder(HERE / "data/images", recipe, **options)


def tokenise(rows):
    return {"input_ids": rows}


def tokens(source=DOCUMENTS, name="tokens"):
    options = {"dtype": "uint16", "key": "1", "progress": False}
    return seqloader.map_to_cache(tokenise, source, HERE / name, **options)


def rows():
    return seqloader.pack_sequences(DOCUMENTS, 4, seed=1)


def blend(weights=(3, 1)):
    return seqloader.mix([range(5), range(10, 13)], weights, length=12, seed=2, continuous=True)


def scheduled():
    return blend({0: [3, 1], 6: [1, 1]})


def input_ids(samples):
    return [sample["input_ids"].tolist() for sample in samples]


def sharded(dataset, **options):
    return DataLoader(dataset, 2, sampler=ShardSampler(dataset, 2, 1, **options), seed=1)


def auto(**options):
    torch.manual_seed(7)
    return DataLoader(np.arange(7), 2, shuffle=True, num_workers="auto", **options)


LOADERS = {
    "shards on disk": lambda: DataLoader(ids(on_disk("tar")), 2, shuffle=True, seed=1),
    "shards in a store": lambda: DataLoader(ids(in_store("tar")), 2, shuffle=True, seed=1),
    "shards with no seed": lambda: DataLoader(
        ids(in_store("jsonl")), 2, shuffle=True, generator=torch.Generator().manual_seed(5)
    ),
    "shards on two ranks": lambda: sharded(ids(in_store("parquet"))),
    "packing": lambda: DataLoader(rows(), 2, shuffle=True, seed=1, collate_fn=input_ids),
    "windows": lambda: DataLoader(seqloader.windows(np.arange(12), 3, 2), 2, shuffle=True, seed=1),
    "windows of documents": lambda: DataLoader(Pipeline(DOCUMENTS).shuffle().windows(3), 2, seed=1),
    "continuous mix": lambda: DataLoader(blend(), 2, seed=1),
    "shuffled continuous mix": lambda: sharded(blend()),
    "scheduled mix": lambda: sharded(scheduled(), shuffle=False),
    "shuffled scheduled mix": lambda: sharded(scheduled()),
    "auto": auto,
    "auto with a seed": lambda: auto(seed=3, persistent_workers=True),
}

# These give the very same object again, from what is stored in the fixture's folder.
STORED = {
    **{f"{form} on disk": lambda form=form: on_disk(form) for form in [*files.FORMATS, "gz"]},
    **{f"{form} in a store": lambda form=form: in_store(form) for form in files.FORMATS},
    "published index": lambda: on_disk("published"),
    "some columns": lambda: on_disk("parquet", columns=["id"]),
    "image cache": lambda: images(cache_dir=HERE / "images"),
    "reduced image cache": lambda: images(cache_dir=HERE / "images", short_side=4),
    "map_to_cache": tokens,
    "map_to_cache of a stream": lambda: tokens(iter(DOCUMENTS), "streamed tokens"),
}


def objects():
    """What is pickled. Each can be iterated."""
    free = seqloader.PaddingFreeCollate()
    with_errors = used(DataLoader(Pipeline(["1", "x", "3"]).map(int), 3, max_errors=1))
    return {
        **{name: make() for name, make in STORED.items()},
        **{f"used {name}": used(make()) for name, make in LOADERS.items()},
        **{f"loaded {name}": loaded(make) for name, make in LOADERS.items()},
        "ImageFolder": images(),
        "Decode": Pipeline([HERE / "data/images/a/0.png"]).map(Decode(v2.PILToTensor())),
        "decode_sample": Pipeline(on_disk("tar")).map(seqloader.decode_sample),
        "shuffled shards": ids(in_store("tar")).shuffle(seed=1).epoch(1),
        "packed rows": rows().epoch(1).batch(1, collate_fn=input_ids),
        "packed cache": seqloader.pack_sequences(tokens(), 3, overflow="split").batch(
            1, collate_fn=input_ids
        ),
        "PaddingFreeCollate": rows().batch(2, collate_fn=free).map(positions_of),
        "windows": seqloader.windows(np.arange(12, dtype=np.uint16), 3),
        "windows of documents": seqloader.windows(DOCUMENTS, 4, separator=0),
        "continuous mix": blend().epoch(1),
        "scheduled mix": scheduled(),
        "seeded_map": Pipeline(range(3)).seeded_map(noisy, seed=1).epoch(2),
        "pinned loader.pipeline": used(DataLoader(np.arange(4), 2, num_workers=1)).pipeline,
        "errors": [type(each)(each.index, "error") for each in with_errors.errors],
        "Stats": [type(with_errors.stats())(1, 2, 0.5, 4.0, 0.25, 1, "why")],
        "explain": [DataLoader(range(4)).explain()],
    }


def positions_of(batch):
    return batch["position_ids"].tolist(), batch["cu_seq_lens_q"].tolist()


def noisy(number):
    return number + int(torch.randint(100, ()))
