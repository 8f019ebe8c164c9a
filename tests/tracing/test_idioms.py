"""Datasets as people write them. Each is traced, refuses no batch, and gives torch's batches."""

import copy
import dataclasses
from collections import OrderedDict, UserDict, namedtuple
from functools import partial

import h5py
import numpy as np
import pandas as pd
import pytest
import seqtools
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets as vision
from torchvision import transforms as T
from torchvision.transforms import v2

import seqloader
from tests.tracing.checks import assert_reads_like_torch, assert_traced, dataset_of
from tests.vision.data import LENGTH, make, pixels

# torch's collate says so of the rows of a read-only memmap and of a DataFrame.
pytestmark = pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")

_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(LENGTH, 4)), _rng.integers(0, 3, LENGTH)
TX, TY = torch.from_numpy(X).float(), torch.from_numpy(Y)
SERIES, TOKENS = _rng.normal(size=(LENGTH + 8, 3)), _rng.integers(0, 60_000, 4 * LENGTH + 1)
IDS, ORDER = _rng.integers(0, 999, (LENGTH, 6)).tolist(), _rng.permutation(LENGTH)
NAMES = [["cat", "dog", "eel"][label] for label in Y]
GRAY, COLOUR = pixels(7, 9), pixels(7, 9, 3)
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "label": Y})
NORMALIZED = T.Compose([T.ToTensor(), T.Normalize((0.1307,), (0.3081,))])
SCALE = 255.0
Example = namedtuple("Example", "features label")
IDIOMS = {}  # by name, a function of a folder that makes the dataset


def idiom(**attributes):
    """Make a function the `__getitem__` of a dataset. A `partial` is first called with a folder."""

    def add(getitem):
        def build(folder):
            made = {k: v(folder) if type(v) is partial else v for k, v in attributes.items()}
            return dataset_of(getitem, LENGTH, **made)

        IDIOMS[getitem.__name__] = build
        return getitem

    return add


def whole(build):
    """Add a function that makes a dataset, or a class whose constructor needs no arguments."""
    IDIOMS[build.__name__] = lambda folder: build()
    return build


def memmap(array, folder):
    if not (path := folder / "array.npy").exists():
        np.save(path, array)
    return np.load(path, mmap_mode="r")


def hdf5(folder):
    if not (path := folder / "arrays.h5").exists():
        with h5py.File(path, "w") as file:
            file["x"], file["y"], file["series"] = X, Y, SERIES
            file.create_dataset("images", data=COLOUR, chunks=True, compression="gzip")
    return h5py.File(path, "r")


def hdf5_array(name, folder):
    return hdf5(folder)[name]


def hugging_face(format, folder):
    import datasets

    return datasets.Dataset.from_dict({"ids": IDS, "label": Y.tolist()}).with_format(format)


# Tensors and arrays


@idiom(x=TX, y=TY)
def two_tensors(self, i):
    return self.x[i], self.y[i]


@idiom(x=TX)
def one_tensor(self, i):
    return self.x[i]


@idiom(x=X, y=Y)
def two_arrays_and_the_index(self, i):
    return self.x[i], self.y[i], i


@idiom(x=X, y=Y)
def cast_by_torch_tensor(self, i):
    return torch.tensor(self.x[i, :], dtype=torch.float), torch.tensor(self.y[i], dtype=torch.long)


@idiom(x=X, y=Y)
def cast_by_as_tensor(self, i):
    return torch.as_tensor(self.x[i], dtype=torch.float32), torch.as_tensor(self.y[i])


@idiom(x=X, y=Y)
def from_numpy_and_int(self, i):
    return torch.from_numpy(self.x[i]).float(), int(self.y[i])


@idiom(x=X, y=Y)
def legacy_constructors(self, i):
    return torch.FloatTensor(self.x[i]), torch.LongTensor([self.y[i]]), torch.Tensor(self.x[i])


@idiom(x=X, y=Y)
def astype_and_np_array(self, i):
    return self.x[i].astype("float32"), np.array(self.y[i], dtype=np.int32), np.float32(self.y[i])


@idiom(x=TX, y=TY)
def item_to_and_clone(self, i):
    return self.x[i].clone().detach().to(torch.bfloat16), self.y[i].item(), float(self.y[i])


@idiom(table=X)
def last_column_as_the_label(self, i):
    row = self.table[i]
    return row[:-1], row[-1]


@idiom(x=X, mean=X.mean(0), std=X.std(0))
def standardised(self, i):
    return ((self.x[i] - self.mean) / (self.std + 1e-8)).astype(np.float32)


@idiom(images=COLOUR)
def scaled_by_a_global_and_transposed(self, i):
    return torch.from_numpy(self.images[i].transpose(2, 0, 1).astype(np.float32) / SCALE)


@idiom(images=torch.from_numpy(COLOUR))
def permuted_and_scaled(self, i):
    return self.images[i].permute(2, 0, 1).float().div(255) * 2 - 1


@idiom(flat=GRAY.reshape(LENGTH, -1), y=TY)
def reshaped(self, i):
    image = self.flat[i].reshape(7, 9)[np.newaxis]
    return image, np.expand_dims(self.flat[i], 0), self.y[i].unsqueeze(0), self.y[i].view(1, 1)


@idiom(images=GRAY)
def fresh_value_edited_in_place(self, i):
    image = self.images[i].astype(np.float32)
    image /= 255
    image -= 0.5
    return image


@idiom(ids=torch.tensor(IDS))
def mask_by_comparison(self, i):
    return {"ids": self.ids[i], "mask": (self.ids[i] > 300).long()}


@idiom(x=TX, z=TX * 2, images=GRAY)
def joined(self, i):
    return torch.cat([self.x[i], self.z[i]]), np.stack([self.images[i]] * 3, axis=-1)


# Indexing


@idiom(series=SERIES, length=5)
def window_and_the_next_value(self, i):
    return self.series[i : i + self.length], self.series[i + self.length, 0]


@idiom(series=SERIES, past=4, overlap=2, ahead=3)
def forecast_windows(self, index):
    now = index + self.past
    first = now - self.overlap
    return self.series[index:now], self.series[first : first + self.overlap + self.ahead]


@idiom(tokens=torch.from_numpy(TOKENS), block=4)
def shifted_tokens(self, i):
    chunk = self.tokens[i * self.block : (i + 1) * self.block + 1]
    return chunk[:-1], chunk[1:]


@idiom(series=torch.from_numpy(SERIES), starts=ORDER.tolist())
def window_at_a_looked_up_start(self, i):
    start = self.starts[i]
    return self.series[start : start + 6 : 2].T


@idiom(x=X, y=TY, indices=ORDER)
def looked_up_index(self, i):
    j = self.indices[i]
    return self.x[j], self.y[j]


@idiom(x=TX, pairs=[(int(j), int(k)) for j, k in zip(ORDER, Y, strict=True)])
def looked_up_pairs(self, i):
    left, right = self.pairs[i]
    return self.x[left], self.x[right]


@idiom(x=X[:3], y=TY)
def repeated_and_reversed(self, i):
    return self.x[i % len(self.x)], self.y[len(self) - 1 - i], self.y[-1 - i]


@idiom(volumes=COLOUR, depth=7)
def slice_of_a_volume(self, i):
    return self.volumes[i // self.depth, i % self.depth], self.volumes[i // 2][i % 2]


@idiom(y=TY, table=torch.eye(3))
def row_of_a_table_by_label(self, i):
    return self.table[self.y[i]]


# On disk


@idiom(tokens=partial(memmap, TOKENS.astype(np.uint16)), block=8)
def memmap_of_tokens(self, i):
    x = torch.from_numpy(self.tokens[i : i + self.block].astype(np.int64))
    return x, torch.from_numpy(self.tokens[i + 1 : i + 1 + self.block].astype(np.int64))


@idiom(x=partial(memmap, X))
def memmap_rows(self, i):
    return self.x[i], torch.from_numpy(np.array(self.x[i])), self.x[i].copy()


@idiom(x=partial(hdf5_array, "x"), y=partial(hdf5_array, "y"))
def hdf5_arrays(self, i):
    return {"x": self.x[i].astype(np.float32), "y": self.y[i]}


@idiom(file=partial(hdf5))
def hdf5_file(self, i):
    return torch.from_numpy(self.file["images"][i, ...]).float(), int(self.file["y"][i])


@idiom(series=partial(hdf5_array, "series"))
def hdf5_windows(self, i):
    return self.series[i : i + 4], self.series[i // 2]


# pandas


@idiom(frame=FRAME)
def iloc_cells(self, i):
    return self.frame.iloc[i, 0], self.frame.iloc[i, -1]


@idiom(frame=FRAME)
def iloc_slice_values(self, i):
    return torch.tensor(self.frame.iloc[i, :-1].values, dtype=torch.float32)


@idiom(frame=FRAME)
def iloc_row_by_name(self, i):
    row = self.frame.iloc[i]  # in which the label has become a float
    return row["a"], row["label"], int(row.label)


@idiom(frame=FRAME.assign(name=NAMES))
def iloc_row_with_text(self, i):
    row = self.frame.iloc[i]
    return {"name": row["name"], "label": torch.tensor(row["label"])}


@idiom(frame=FRAME, features=["b", "a"])
def loc_columns(self, i):
    return self.frame.loc[i, self.features].values.astype(np.float32), self.frame.loc[i, "label"]


@idiom(frame=FRAME.iloc[ORDER])
def loc_goes_by_label(self, i):
    return self.frame.loc[i, "a"], self.frame["a"][i], self.frame["a"].iloc[i]


@idiom(frame=FRAME)
def frame_values(self, i):
    return self.frame.values[i], self.frame["label"].values[i]


@idiom(features=FRAME[["a", "b"]], labels=FRAME["label"])
def frame_and_series(self, i):
    return torch.tensor(self.features.iloc[i].to_numpy()), self.labels.iloc[i]


# Lists


@idiom(x=X[:, 0].tolist(), y=Y.tolist(), flags=(Y > 0).tolist())
def lists_of_numbers(self, i):
    return self.x[i], self.y[i], self.flags[i], torch.tensor(self.x[i])


@idiom(ids=IDS, x=X.tolist())
def lists_of_lists(self, i):
    return torch.LongTensor(self.ids[i]), torch.tensor(self.x[i]), np.array(self.x[i])


@idiom(ids=IDS)
def inner_lists_as_they_are(self, i):
    return self.ids[i]


@idiom(x=list(TX), z=list(X))
def lists_of_tensors_and_of_arrays(self, i):
    return self.x[i], torch.from_numpy(self.z[i]).float()


@idiom(names=NAMES, x=TX)
def list_of_strings(self, i):
    return self.x[i], self.names[i], {"name": self.names[i]}


@idiom(samples=list(zip(TX, Y.tolist(), strict=True)))
def list_of_pairs(self, i):
    x, y = self.samples[i]
    return x, y


@idiom(records=[{"ids": ids, "name": name} for ids, name in zip(IDS, NAMES, strict=True)])
def list_of_dicts(self, i):
    record = self.records[i]
    return torch.tensor(record["ids"]), record["name"]


@idiom(records=[{"x": x, "y": int(y)} for x, y in zip(TX, Y, strict=True)])
def dicts_as_they_are(self, i):
    return self.records[i]


@idiom(encodings=UserDict(input_ids=IDS, mask=[[1] * 6] * LENGTH), labels=Y.tolist())
def encodings(self, idx):
    item = {key: torch.tensor(values[idx]) for key, values in self.encodings.items()}
    item["labels"] = torch.tensor(self.labels[idx])
    return item


# Pictures


@idiom(images=torch.from_numpy(GRAY), y=TY, transform=NORMALIZED, target_transform=None)
def gray_pictures(self, i):
    image, target = Image.fromarray(self.images[i].numpy()), int(self.y[i])
    if self.transform is not None:
        image = self.transform(image)
    if self.target_transform is not None:
        target = self.target_transform(target)
    return image, target


@idiom(
    images=COLOUR,
    transform=T.Compose([T.RandomCrop(6, padding=2), T.RandomHorizontalFlip(), NORMALIZED]),
)
def augmented_pictures(self, i):
    return self.transform(Image.fromarray(self.images[i]))


@idiom(images=COLOUR, transform=T.Compose([T.RandomCrop(5), T.ToTensor()]))
def two_views(self, i):
    image = Image.fromarray(self.images[i])
    return self.transform(image), self.transform(image)


@idiom(images=COLOUR, transform=v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]))
def version_2_transforms(self, i):
    return {"image": self.transform(Image.fromarray(self.images[i]))}


@idiom(images=GRAY, transform=NORMALIZED)
def transform_of_an_array(self, i):
    return self.transform(self.images[i]).view(-1)


# Ordinary Python


@idiom(tensors=(TX, TY))
def generator_expression(self, i):
    return tuple(tensor[i] for tensor in self.tensors)


@idiom(names=["x", "y"], arrays=[X, Y])
def loop_over_fields(self, i):
    sample = OrderedDict()
    for name, array in zip(self.names, self.arrays, strict=True):
        sample[name] = array[i]
    return sample


@idiom(x=TX, y=TY, source="train", weights=torch.ones(2))
def nested_containers_and_constants(self, i):
    return Example([self.x[i], self.weights], self.y[i]), {"from": self.source, "weight": 1.0}, 0


@idiom(x=X, y=None, mode="test", transform=None)
def branches_on_attributes(self, i):
    x = self.transform(self.x[i]) if self.transform else self.x[i]
    if self.mode == "train" or self.y is not None:
        return x, self.y[i]
    return x


@idiom(x=X)
def guards_on_the_type_of_the_index(self, idx):
    if torch.is_tensor(idx):
        idx = idx.tolist()
    if isinstance(idx, slice):
        raise TypeError("no slices")
    return self.x[idx]


@idiom(x=X)
def guards_on_the_range_of_the_index(self, i):
    assert 0 <= i < len(self), "out of range"
    if i >= len(self.x):
        raise IndexError(i)
    return self.x[i]


def as_floats(array, scale=1.0):
    return torch.from_numpy(array).float() / scale


@idiom(x=X)
def helper_function(self, i):
    return as_floats(self.x[i], scale=3)


@idiom(x=TX, transform=lambda x: x * 2 + 1)
def lambda_as_a_transform(self, i):
    return self.transform(self.x[i])


class ToTensors:
    def __call__(self, sample):
        return {name: torch.from_numpy(value) for name, value in sample.items()}


@idiom(x=X, images=GRAY, transform=ToTensors())
def own_transform_of_a_dict(self, i):
    return self.transform({"x": self.x[i], "image": self.images[i]})


@whole
def closure():
    x, shift = TX.clone(), 0.5
    return dataset_of(lambda self, i: x[i] - shift, LENGTH)


@dataclasses.dataclass
class Settings:
    window: int = 3


@whole
class Methods:
    scale = 0.1

    def __init__(self):
        self.series, self.settings = SERIES, Settings()

    def __len__(self):
        return LENGTH

    @property
    def window(self):
        return self.settings.window

    @staticmethod
    def convert(array):
        return torch.tensor(array, dtype=torch.float32)

    def _load(self, i):
        return self.series[i : i + self.window]

    def __getitem__(self, i):
        return self.convert(self._load(i)) * self.scale


@whole
class Subclass(Methods):
    scale = 0.2

    def __getitem__(self, i):
        return super().__getitem__(i), i


@whole
class IndexedTensorDataset(data.TensorDataset):
    def __init__(self):
        super().__init__(TX, TY)

    def __getitem__(self, i):
        return (*super().__getitem__(i), i)


class IndexedCifar(vision.CIFAR10):
    def __getitem__(self, index):
        image, target = super().__getitem__(index)
        return image, target, index


@whole
def subclass_of_cifar():
    return make(IndexedCifar, NORMALIZED)


# Wrappers


class Transformed(data.Dataset):
    def __init__(self, inner, transform=None):
        self.inner, self.transform = inner, transform

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, i):
        x, y = self.inner[i]
        if self.transform:
            x = self.transform(x)
        return x, y


def own():
    return dataset_of(from_numpy_and_int, LENGTH, x=X, y=Y)


@whole
def wrapper_of_a_split_of_mnist():
    generator = torch.Generator().manual_seed(0)
    return Transformed(
        data.random_split(make(vision.MNIST, None), [9, 2], generator)[0], NORMALIZED
    )


@whole
def wrappers_at_depth():
    inner = data.Subset(Transformed(own(), lambda x: x + 1), ORDER)
    return Transformed(Transformed(Transformed(inner), lambda x: x / 3), lambda x: x[1:])


@whole
def wrapper_of_a_concatenation():
    parts = [data.TensorDataset(TX, TY), data.TensorDataset(-TX[:4], TY[:4])]
    return Transformed(data.ConcatDataset(parts), lambda x: x.double())


@whole
def wrapper_of_an_array_dataset():
    return Transformed(seqloader.ArrayDataset(X, Y), lambda x: x * 2)


@whole
def subset_of_a_concatenation_of_own_datasets():
    return data.Subset(own() + Transformed(own(), lambda x: -x), [*range(0, 2 * LENGTH, 2)])


@idiom(first=own(), second=data.TensorDataset(TX[:5]))
def two_datasets_side_by_side(self, i):
    return {"a": self.first[i], "b": self.second[i % len(self.second)][0]}


@idiom(rows=partial(hugging_face, "torch"))
def hugging_face_in_the_torch_format(self, i):
    row = self.rows[i]
    return row["ids"].float(), row["label"]


@idiom(rows=partial(hugging_face, None))
def hugging_face_as_python_objects(self, i):
    return torch.tensor(self.rows[i]["ids"]), self.rows[i]["label"]


@idiom(series=[np.full((90 + n, 3), n, "f4") for n in range(3)])
def windows_of_a_list_of_series(self, i):
    series = self.series[i % 3]
    assert len(series) > i + 4
    return series[i : i + 4], torch.from_numpy(series[i + 4, :2])


@idiom(x=SERIES, images=COLOUR)
def axes_of_length_one(self, i):
    return self.x[i : i + 4, :1].T, self.images[i][:, :, :1].transpose(2, 0, 1)


@idiom(
    x=GRAY,
    t=torch.tensor(COLOUR / 255).permute(0, 3, 1, 2).float(),
    to=v2.ToPILImage(),
    transform=T.Compose([T.ToPILImage(), T.RandomCrop(5), NORMALIZED]),
)
def pictures_by_a_transform(self, i):
    return (
        self.transform(self.x[i][..., None]),
        self.transform(self.t[i]),
        NORMALIZED(self.to(self.t[i])),
    )


@idiom(x=np.where(X > 1, np.nan, X), t=TX)
def padded_joined_and_split(self, i):
    x, (left, right) = np.nan_to_num(self.x[i], nan=-1), self.t[i].chunk(2)
    padded = np.pad(x, (1, 2), constant_values=7), torch.nn.functional.pad(left, (0, 3), value=2)
    return *padded, np.vstack([x, x]), np.column_stack([x, x]), right.unbind(), np.isnan(self.x[i])


@idiom(records=[{"x": row, "ids": ids, "name": "a"} for row, ids in zip(X, IDS, strict=True)])
def a_deep_copy_is_edited(self, i):
    record = copy.deepcopy(self.records[i])
    record["x"] *= 2
    record["ids"] = torch.tensor(record["ids"])
    return record


@idiom(frame=FRAME)
def by_the_frames_columns(self, i):
    last = self.frame.iloc[i, self.frame.columns.get_loc("label")]
    return {name: self.frame[name][i] for name in self.frame.columns}, last


@whole
def pipeline_maps():
    return seqloader.Pipeline(X).map(as_floats).map(lambda x: {"x": x[:-1], "y": x[-1]})


@whole
def pipeline_over_an_own_dataset():
    return seqloader.Pipeline(own())[2:].map(lambda sample: (sample[0] * 2, sample[1] - 1))


@whole
def smap_of_two_sequences():
    return seqtools.smap(lambda x, y: (torch.tensor(x), y + 1), X, Y.tolist())


@whole
def smap_of_a_partial():
    return seqtools.smap(partial(as_floats, scale=255), GRAY)


def read(name, folder, **options):
    build = partial(IDIOMS[name], folder)
    loader, errors = assert_reads_like_torch(build, batch_size=4, **options)
    assert errors == []
    return loader


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_is_traced_and_gives_torchs_batches(name, tmp_path):
    loaders = [read(name, tmp_path, shuffle=shuffle) for shuffle in (False, True)]
    for loader in loaders:
        assert_traced(loader)


@pytest.mark.parametrize(
    "name",
    ["forecast_windows", "list_of_strings", "encodings", "augmented_pictures", "wrappers_at_depth"],
)
def test_with_workers(name, tmp_path):
    assert_traced(read(name, tmp_path, shuffle=True, num_workers=2))
