"""Pins on what we know of torch's and seqtools' insides, so that an upgrade fails loudly."""

import numpy as np
import pytest
import seqtools
import torch
from torch.utils import data

from seqloader import stages
from seqloader.base import torch_internals
from seqloader.base.generators import random_state_kept
from seqloader.reading.composites import Gathered, Joined, Mapped, Zipped, structure_of


def test_torchs_collate_map_is_the_one_that_we_reproduce():
    assert list(torch_internals.collate_map.items()) == list(
        torch_internals.STOCK_COLLATE_MAP.items()
    )


@pytest.mark.parametrize("normals", [0, 1, 2])
@pytest.mark.parametrize(
    "disturb",
    [
        np.random.standard_normal,
        lambda: np.random.seed(1),
        lambda: np.random.set_bit_generator(np.random.PCG64(1)),
    ],
)
def test_a_normal_that_is_left_over_from_a_pair_is_saved_too(normals, disturb):
    np.random.seed(0)
    np.random.standard_normal(normals)
    with random_state_kept():
        disturb()
    expected = np.random.RandomState(0).standard_normal(normals + 3)[normals:]
    assert np.random.standard_normal(3).tolist() == expected.tolist()


def test_worker_info_can_be_set():
    torch_internals.set_worker_info(1, 2, 3, "dataset")
    try:
        info = data.get_worker_info()
        assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, "dataset")
    finally:
        torch_internals.clear_worker_info()
    assert data.get_worker_info() is None


def test_the_loaders_private_attributes():
    batched, unbatched = data.DataLoader(range(3)), data.DataLoader(range(3), None)
    assert torch_internals.index_sampler(batched) is batched.batch_sampler
    assert torch_internals.index_sampler(unbatched) is unbatched.sampler
    assert torch_internals.reported_length(batched) is batched._iterator is None
    assert isinstance(iter(batched), torch_internals.BaseIterator)


def test_storages_pickle_by_way_of_a_typed_wrapper():
    tensor = torch.ones(3)
    wrapper = tensor.__reduce_ex__(5)[1][0]
    assert torch_internals.untyped(wrapper) is tensor.untyped_storage()
    assert torch_internals.typed(tensor.untyped_storage(), torch.int32).dtype is torch.int32


def test_a_sparse_tensor_comes_apart_without_being_coalesced():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2, 3], check_invariants=True)
    assert [part.tolist() for part in torch_internals.coo_parts(sparse)] == [[[1, 1]], [2, 3]]
    assert torch_internals.stored_count(sparse) == 2


def test_seqtools_views_come_apart():
    a, b = [1, 2], [3, 4]
    views = seqtools.gather(a, [1]), seqtools.smap(max, a, b), seqtools.collate([a, b])
    parts = gathered, mapped, _, joined = list(
        map(structure_of, [*views, seqtools.concatenate([a, b])])
    )
    assert list(map(type, parts)) == [Gathered, Mapped, Zipped, Joined]
    assert [list(each.sources) for each in parts] == [[a], [a, b], [a, b], [a, b]]
    assert (gathered.indexes, mapped.function, list(joined.ends)) == ([1], max, [2, 4])


def test_our_views_have_every_attribute_of_seqtools_own():
    assert vars(stages.gather([1], [0])).keys() >= vars(seqtools.gather([1], [0])).keys()
    assert vars(stages.smap(abs, [1])).keys() >= vars(seqtools.smap(abs, [1])).keys()
    assert vars(stages.batch([1], 2)).keys() >= vars(seqtools.batch([1], 2)).keys()
    assert vars(stages.szip([1])).keys() >= vars(seqtools.collate([[1]])).keys()
    assert vars(stages.concat([1])).keys() >= vars(seqtools.concatenate([[1]])).keys()
