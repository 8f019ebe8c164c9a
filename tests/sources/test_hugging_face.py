"""Hugging Face datasets in the torch and numpy formats, against torch's loader."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data

import seqloader
from tests.support import AFRESH, assert_matches_torch, assert_same
from tests.vision.data import assert_same_epochs, explained

if datasets.__version__.startswith("3."):  # it imports a name that torchvision no longer has
    datasets.config.TORCHVISION_AVAILABLE = False
List = getattr(datasets, "List", datasets.Sequence)  # its name before version 4
LENGTH = 23
ROWS = np.arange(LENGTH)
GRID = np.arange(LENGTH * 3).reshape(LENGTH, 3)
NUMBERS = "bool int8 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
COLUMNS = {
    **{name: (datasets.Value(name), (ROWS * 1.1).astype(name)) for name in NUMBERS.split()},
    **{
        f"list of {name}": (List(datasets.Value(name)), (GRID * 1.1).astype(name))
        for name in NUMBERS.split()
    },
    "fixed": (List(datasets.Value("int16"), 3), GRID),
    "large": (datasets.LargeList(datasets.Value("int32")), GRID.tolist()),
    "label": (datasets.ClassLabel(num_classes=LENGTH), ROWS),
    "text": (datasets.Value("string"), ["é" * n + "\0" * (n % 2) for n in range(LENGTH)]),
}
RAGGED = {"ragged": (List(datasets.Value("int32")), [[n] * (n % 4) for n in range(LENGTH)])}
CHANGES = {
    "shuffle": lambda d: d.shuffle(seed=0),
    "select": lambda d: d.select([len(d) - 1, 0, 0, *range(len(d))]),
    "slice": lambda d: d.select(range(1, len(d))) if len(d) > 1 else d,
    "filter": lambda d: d.filter(lambda _, n: n % 3 != 1, with_indices=True),
    "concatenate": lambda d: datasets.concatenate_datasets([d, d.shuffle(seed=1)]),
    "add_column": lambda d: d.add_column(f"added {d.num_columns}", np.arange(len(d))),
}


def make(columns, form="torch"):
    features = datasets.Features({name: feature for name, (feature, _) in columns.items()})
    whole = datasets.Dataset.from_dict({name: v for name, (_, v) in columns.items()}, features)
    table = pa.Table.from_batches(whole.data.table.to_batches(max_chunksize=5))
    return datasets.Dataset(table, whole.info).with_format(form)


@pytest.fixture
def slow_reads(monkeypatch):
    reads, query = [], datasets.arrow_dataset.query_table
    monkeypatch.setattr(
        datasets.arrow_dataset, "query_table", lambda *a, **k: reads.append(1) or query(*a, **k)
    )
    return reads


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(list(COLUMNS)), min_size=1, max_size=4, unique=True),
    st.sampled_from(["torch", "numpy"]),
    st.lists(st.sampled_from(list(CHANGES)), max_size=3),
)
def test_it_is_read_by_column_with_its_own_dtypes(names, form, changes):
    dataset = make({name: COLUMNS[name] for name in names}, None)
    for change in changes:
        dataset = CHANGES[change](dataset)
    dataset = dataset.with_format(form)
    assert "read by the batch on" in explained(dataset)
    assert_same_epochs(dataset)


@pytest.mark.parametrize("form", ["torch", "numpy"])
def test_a_custom_collate_gets_the_same_samples(form, slow_reads):
    dataset = make(COLUMNS | RAGGED, form).shuffle(seed=0)
    assert_same_epochs(dataset, collate_fn=list)
    slow_reads.clear()
    list(seqloader.DataLoader(dataset, 2, collate_fn=list))
    assert len(slow_reads) == 1  # the comparison


@pytest.mark.parametrize("form", ["torch", "numpy"])
def test_ragged_tokens_reach_pad_collate_straight_from_arrow(form, slow_reads):
    dataset, collate = make(RAGGED | {"label": COLUMNS["label"]}, form), seqloader.PadCollate()
    assert_same_epochs(dataset, collate_fn=collate, num_workers=1)
    assert "rows straight from Arrow on" in explained(dataset, collate_fn=collate)
    slow_reads.clear()
    list(seqloader.Pipeline(dataset).shuffle().batch(2, collate_fn=collate))
    assert len(slow_reads) == 1


@pytest.mark.parametrize("form", ["torch", "numpy"])
@pytest.mark.parametrize(
    "compose", [lambda d: data.Subset(d, [3, 1, -1]), lambda d: data.ConcatDataset([d, d])]
)
def test_under_composites_whose_single_reads_have_other_dtypes(form, compose):
    assert_same_epochs(compose(make({name: COLUMNS[name] for name in ("int8", "fixed")}, form)))


def odd_one(feature, usual, odd):
    return {"x": (feature, [odd if n == 10 else usual for n in range(LENGTH)])}


INTS = List(datasets.Value("int32"))


@pytest.mark.parametrize(
    "columns",
    [
        odd_one(datasets.Value("int32"), 1, None),
        odd_one(INTS, [1, 2], [1, None]),
        odd_one(INTS, [], []),
        odd_one(List(INTS), [[1], [2]], [[3], [4]]),
        odd_one(datasets.Array2D((1, 1), "int8"), [[1]], [[3]]),
        odd_one({"a": datasets.Value("int8")}, {"a": 1}, {"a": 2}),
        odd_one(datasets.Image(), Image.new("L", (2, 2)), Image.new("L", (2, 2), 9)),
    ],
)
def test_nulls_nesting_and_decoding_take_the_ordinary_path(columns):
    dataset = make(columns)

    def scenario(loader_class):
        return [repr(batch) for batch in loader_class(dataset, 4)]  # which shows NaN as equal

    assert_matches_torch(scenario)


def test_one_list_of_another_length_is_the_usual_error():
    with pytest.raises(
        RuntimeError, match=r"shape \(1,\) and dtype torch.int64 at dataset index 10"
    ):
        list(seqloader.DataLoader(make(odd_one(INTS, [1, 2], [1])), 4))


@pytest.mark.parametrize(
    ("reformat", "is_by_column"),
    [
        (lambda d: d.with_format("torch", columns=["fixed", "int8"]), True),
        (lambda d: d.with_format("torch", columns=["int8"], output_all_columns=True), False),
        (lambda d: d.with_format("torch", columns=["int8"], dtype=torch.half), False),
        (lambda d: d.with_transform(lambda batch: {"x": np.negative(batch["int8"])}), False),
        (lambda d: d.with_format(None, columns=["fixed"]), False),
    ],
)
def test_formats(reformat, is_by_column):
    dataset = reformat(make({name: COLUMNS[name] for name in ("int8", "text", "fixed")}))
    assert ("read by the batch on" in explained(dataset)) == is_by_column
    assert_same_epochs(dataset)


def test_a_new_format_shows_at_once():
    def scenario(loader_class):
        dataset = make({name: COLUMNS[name] for name in ("int8", "fixed")})
        first = next(batches := iter(loader_class(dataset, 8)))
        dataset.set_format("numpy", columns=["fixed"])
        return [first, *batches]

    assert_matches_torch(scenario)


def test_an_index_out_of_range_is_the_datasets_own_error():
    with pytest.raises(IndexError, match="Invalid key: 23 is out of bounds"):
        list(seqloader.DataLoader(make({"x": COLUMNS["int8"]}), batch_sampler=[[0, LENGTH]]))


@pytest.mark.parametrize("module", ["datasets", "datasets/arrow_dataset", "torchvision/mine"])
def test_a_module_that_only_has_a_known_name_is_read_the_ordinary_way(tmp_path, module):
    (path := tmp_path / f"{module}.py").parent.mkdir(exist_ok=True)
    (path.parent / "__init__.py").touch()
    path.write_text("class Dataset(list): pass")
    steps = [
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import seqloader",
        f"from {module.replace('/', '.')} import Dataset",
        "import warnings; warnings.simplefilter('error')",
        "assert str(*seqloader.DataLoader(Dataset([1, 2]), 2)) == 'tensor([1, 2])'",
    ]
    with ProcessPoolExecutor(1, multiprocessing.get_context(AFRESH)) as process:
        process.submit(exec, "\n".join(steps), {}).result()


def test_a_saved_dataset_stays_mapped(tmp_path):
    tokens = np.arange(4000 * 256, dtype=np.int32).reshape(4000, 256)
    datasets.Dataset.from_dict({"ids": tokens}).save_to_disk(tmp_path, num_shards=3)
    dataset = datasets.load_from_disk(tmp_path).shuffle(seed=0).with_format("torch")
    before = pa.total_allocated_bytes()
    batches = iter(seqloader.DataLoader(dataset, 1000))
    assert_same(next(batches), dataset[:1000])
    assert pa.total_allocated_bytes() - before < tokens.nbytes / 10
    assert_same_epochs(dataset, batch_size=1000, num_workers=2)
