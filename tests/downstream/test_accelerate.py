import pickle

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import prepare_data_loader

import seqloader
from seqloader import adopt
from tests.downstream.witness import Witness, WitnessStream, indices_from_our_workers
from tests.resuming.runs import END, resumed, run
from tests.support import Computed, TorchLoader, assert_same, random_draws


def test_without_adopt_accelerate_swaps_in_torchs_loader():
    prepared = Accelerator(cpu=True).prepare(seqloader.DataLoader(Witness(4), num_workers=1))
    assert type(prepared.base_dataloader) is TorchLoader


@pytest.mark.parametrize("loader_class", [seqloader.DataLoader, TorchLoader])
@pytest.mark.parametrize("dataset", [Witness(12), WitnessStream()], ids=["map", "iterable"])
def test_an_adopted_accelerator_prepares_ours(loader_class, dataset):
    accelerator = adopt(Accelerator(cpu=True))
    loader = loader_class(dataset, 3, num_workers=2)
    _, prepared = accelerator.prepare(torch.nn.Linear(2, 1), loader)
    inner = prepared.base_dataloader
    assert accelerator.prepare(prepared).base_dataloader is inner
    batches, ends = zip(*((batch, prepared.end_of_dataloader) for batch in prepared), strict=True)
    assert sorted(indices_from_our_workers(batches)) == list(range(12))
    assert ends == (False, False, False, True)


def test_our_options_survive_preparing_and_skipping():
    accelerator = adopt(Accelerator(cpu=True))
    options = {"num_workers": 2, "max_errors": 1, "worker_method": "thread"}
    prepared = accelerator.prepare(seqloader.DataLoader(Witness(8, bad=[5]), 2, **options))
    skipped = accelerator.skip_first_batches(prepared, 2)
    assert indices_from_our_workers(skipped) == [4, 4, 6, 7]
    assert (skipped.worker_method, [bad.index for bad in skipped.errors]) == ("thread", [5])


def test_an_adopted_accelerator_pickles():
    accelerator = pickle.loads(pickle.dumps(adopt(Accelerator(cpu=True))))
    prepared = accelerator.prepare(TorchLoader(Witness(2), num_workers=1))
    assert indices_from_our_workers(prepared) == [0, 1]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_prepared_loader_keeps_its_shard(rank):
    def prepared():
        torch.manual_seed(0)
        loader = TorchLoader(Witness(11), 2, shuffle=True, num_workers=1)
        return prepare_data_loader(loader, num_processes=2, process_index=rank)

    expected = [index for batch in prepared() for index in batch["index"].tolist()]
    assert indices_from_our_workers(adopt(prepared())) == expected
    with pytest.raises(TypeError, match="adopt"):
        seqloader.DataLoader.from_torch(prepared())


def test_a_prepared_loader_resumes_exactly():
    def prepared():
        loader = seqloader.DataLoader(Computed(random_draws, 7), 2, shuffle=True, seed=1)
        return adopt(Accelerator(cpu=True)).prepare(loader)

    events, states = run(prepared(), 3)
    for point in (0, 2, 5, 7):
        epochs = sum(event is END for event in events[point:])
        assert_same(resumed(prepared, states[point], epochs)[0], events[point:])


def test_save_state_covers_our_loader(tmp_path):
    def prepared():
        config = DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = adopt(Accelerator(cpu=True, dataloader_config=config))
        loader = seqloader.DataLoader(Witness(8), 2, shuffle=True, num_workers=1, seed=1)
        return accelerator, accelerator.prepare(loader)

    accelerator, loader = prepared()
    next(batches := iter(loader))
    accelerator.save_state(tmp_path)
    accelerator, loader = prepared()
    accelerator.load_state(tmp_path)
    assert indices_from_our_workers(loader) == indices_from_our_workers(batches)
