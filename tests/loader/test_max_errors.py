from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

import seqloader
from tests.support import Computed, flatten


def with_bad(*bad, length=12, cls=Computed):
    def read(index):
        if index in bad:
            raise OSError(f"corrupt file {index}")
        return index

    return cls(read, length)


def as_lists(loader):
    return [batch.tolist() for batch in loader]


def test_bad_samples_are_replaced_logged_and_listed(make_loader, caplog):
    loader = make_loader(with_bad(1, 9, 10), 4, max_errors=3)
    for _ in range(2):
        assert as_lists(loader) == [[0, 0, 2, 3], [4, 5, 6, 7], [8, 8, 11, 11]]
        assert [(bad.index, type(bad.error)) for bad in loader.errors] == [
            (index, OSError) for index in (1, 9, 10)
        ]
    assert len(caplog.records) == 6
    assert "index 9." in caplog.messages[1]
    assert "corrupt file 9" in caplog.messages[1]


def test_a_bad_sample_logs_one_line_and_keeps_its_traceback_in_errors(make_loader, caplog):
    def read(index):
        if index:
            raise ValueError("the first line,\nand the second")
        return index

    loader = make_loader(Computed(read, 2), 2, max_errors=1)
    assert flatten(loader) == [0, 0]
    assert caplog.messages == [
        "Sample 0 stands in for the bad one at index 1. ValueError: the first line, and the second"
    ]
    assert "in read\n" in str(loader.errors[0].error)


NAMES = [f"photos/{index}.jpg" for index in range(4)]


def open_photo(name):
    if "2" in str(name):
        raise OSError("image file is truncated")
    return 0


class Photos:
    def __init__(self, **lists):
        vars(self).update(lists)

    def __len__(self):
        return len(NAMES)

    def __getitem__(self, index):
        return open_photo(NAMES[index])


@pytest.mark.parametrize(
    "dataset",
    [
        Photos(paths=list(map(Path, NAMES))),
        Photos(class_names=["a.b"], image_files=np.array(NAMES)),
        Photos(samples=[(name, 0) for name in NAMES]),
        Photos(data=[{"label": "1.5", "image": name} for name in NAMES]),
        data.Subset(Photos(files=NAMES), [3, -2, 0]),
        data.ConcatDataset([[0, 0, 0], Photos(files=NAMES), [0]]),
        data.StackDataset(range(4), Photos(files=NAMES)),
        seqloader.Pipeline(NAMES)[::-1].map(open_photo),
    ],
    ids=lambda dataset: type(dataset).__name__,
)
@pytest.mark.parametrize("pulled", [False, True])
def test_the_line_names_the_file(dataset, pulled, caplog):
    options = {"sampler": iter(range(len(dataset)))} if pulled else {"shuffle": True}
    list(seqloader.DataLoader(dataset, 3, max_errors=1, **options))
    [line] = caplog.messages
    assert line.endswith(" (photos/2.jpg). OSError: image file is truncated")


def test_a_list_that_is_not_of_the_samples_files_names_none(caplog):
    dataset = Photos(files=NAMES[:3], masks=NAMES, names=["A cat. A dog."] * 4)
    list(seqloader.DataLoader(dataset, 4, max_errors=1))
    assert "index 2. OSError" in caplog.text


def test_a_truncated_jpeg_in_an_image_folder_is_named(make_loader, tmp_path, caplog):
    torchvision, image = map(pytest.importorskip, ["torchvision", "PIL.Image"])
    (folder := tmp_path / "cats").mkdir()
    for name in "abc":
        image.effect_noise((64, 64), 50).save(folder / f"{name}.jpg")
    for name in "bc":
        (folder / f"{name}.jpg").write_bytes((folder / "a.jpg").read_bytes()[:1000])
    dataset = torchvision.datasets.ImageFolder(tmp_path, torchvision.transforms.ToTensor())
    with pytest.raises(OSError, match=r"c\.jpg\) more than max_errors=1"):
        list(make_loader(dataset, 3, max_errors=1))
    [line] = caplog.messages
    assert f"index 1 ({folder / 'b.jpg'}). OSError: image file is truncated" in line


def test_one_more_raises_and_the_epoch_can_still_go_on(make_loader):
    loader = make_loader(with_bad(1, 5), 4, max_errors=1)
    iterator = iter(loader)
    next(iterator)
    with pytest.raises(OSError, match=r"(?s)dataset index 5.*max_errors=1"):
        next(iterator)
    assert as_lists(iterator) == [[8, 9, 10, 11]]
    assert [index for index, _ in loader.errors] == [1]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_substitutes_do_not_depend_on_the_workers(batch_size):
    epochs = []
    for options in [{}, {"num_workers": 3}, {"num_workers": 2, "worker_method": "thread"}]:
        torch.manual_seed(0)
        loader = seqloader.DataLoader(
            with_bad(0, 3, 4, 5), batch_size, True, max_errors=4, **options
        )
        epochs.append(as_lists(loader))
        assert as_lists(loader.pipeline) == epochs[-1]
    assert epochs[0] == epochs[1] == epochs[2]
    assert [len(batch) for batch in epochs[0]] == [batch_size] * (12 // batch_size)
    assert {index for batch in epochs[0] for index in batch} == set(range(12)) - {0, 3, 4, 5}


@pytest.mark.parametrize("batch_size", [None, 1, 2])
def test_substitutes_stay_within_the_samplers_split(make_loader, batch_size):
    sampler = data.SubsetRandomSampler([0, 2, 4, 6])
    loader = make_loader(with_bad(2, 4), batch_size, sampler=sampler, max_errors=2)
    assert set(torch.hstack([torch.as_tensor(batch) for batch in loader]).tolist()) == {0, 6}


def test_a_wholly_bad_first_batch_of_an_unknown_sampler(make_loader):
    loader = make_loader(with_bad(10, 11), batch_sampler=iter([[10, 11], [3]]), max_errors=2)
    assert as_lists(loader) == [[0, 1], [3]]


def test_a_bulk_reader_is_asked_again_with_the_substitutes(make_loader):
    class Columns(Computed):
        def __getitems__(self, indices):
            return {"values": [self[index] for index in indices]}

    loader = make_loader(with_bad(1, length=3, cls=Columns), 3, collate_fn=dict, max_errors=1)
    assert list(loader) == [{"values": [0, 0, 2]}]


def test_an_index_beyond_an_array_is_a_bad_sample():
    loader = seqloader.DataLoader(torch.arange(3), batch_sampler=[[2, 7]], max_errors=1)
    assert flatten(loader) == [2, 2]
    assert type(loader.errors[0].error) is IndexError


def test_a_dataset_with_nothing_good_raises(make_loader):
    with pytest.raises(OSError, match="No sample could stand in"):
        list(make_loader(with_bad(*range(12)), 2, max_errors=100))


def test_an_error_in_collating_is_not_a_bad_sample(make_loader):
    with pytest.raises(RuntimeError, match="Cannot collate"):
        list(make_loader([torch.ones(1), torch.ones(2)], 2, max_errors=5))


@pytest.mark.parametrize("as_sampler", [list, iter])
def test_substitutes_are_keys_that_any_sampler_gave(make_loader, as_sampler, caplog):
    dataset = Computed({"a": 0, "c": 2}.__getitem__, 0)
    loader = make_loader(dataset, sampler=as_sampler("acb"), max_errors=1)
    assert flatten(loader) == [0, 2, 2]
    assert "Sample c stands in" in caplog.text


def test_the_first_batch_of_a_list_sampler_takes_substitutes_from_its_end(make_loader):
    loader = make_loader(with_bad(4), sampler=[4, 0, 2], max_errors=1)
    assert flatten(loader) == [2, 0, 2]
    assert [loader.pipeline[0].item() for _ in range(3)] == [2] * 3


def test_the_limit_is_reached_in_order_when_neighbours_are_bad(make_loader):
    loader = make_loader(with_bad(0, 1), max_errors=1)
    iterator = iter(loader)
    assert next(iterator).item() == 2
    with pytest.raises(OSError, match="corrupt file 1"):
        next(iterator)


def test_a_bulk_read_that_fails_only_once_is_tried_again():
    faults = [OSError()]

    class Flaky(Computed):
        def __getitems__(self, indices):
            if faults:
                raise faults.pop()
            return indices

    assert flatten(seqloader.DataLoader(Flaky(int, 2), 2, max_errors=1)) == [0, 1]
