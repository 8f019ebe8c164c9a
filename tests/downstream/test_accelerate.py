import pickle
from functools import partial

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DistributedSampler

import seqloader
from seqloader import BatchLimit, adopt
from tests.downstream import loops
from tests.downstream.ranks import on_ranks
from tests.downstream.witness import Witness, WitnessStream, indices_from_our_workers
from tests.resuming.runs import END, resumed, run
from tests.support import Computed, TorchLoader, assert_same, flatten, random_draws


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


def noisy(**options):
    return seqloader.DataLoader(Computed(random_draws, 9), 2, seed=1, **{"shuffle": True} | options)


@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: BatchLimit(loader, 4)])
def test_skipping_keeps_each_batchs_seed_the_state_and_the_epoch(wrap):
    def prepared():
        return accelerator.prepare(wrap(noisy()))

    accelerator = adopt(Accelerator(cpu=True))
    events, _ = run(prepared(), 2)
    skipping = accelerator.skip_first_batches(loader := prepared(), 2)
    assert len(skipping) == len(loader) - 2
    batches = iter(skipping)
    first, state = next(batches), loader.state_dict()
    assert_same([first, *batches, END, *loader, END], events[2:])
    assert_same(resumed(prepared, state, 2)[0], events[3:])


@pytest.mark.parametrize("where", ["prepared", "sampler"])
def test_an_epoch_that_is_set_is_the_one_that_runs(where):
    accelerator = adopt(Accelerator(cpu=True))
    unbroken, prepared = accelerator.prepare(noisy(), loader := noisy())
    (prepared if where == "prepared" else loader.sampler).set_epoch(2)
    assert_same(list(prepared), [list(unbroken) for _ in range(3)][2])


def test_a_state_that_was_loaded_before_preparing_is_kept():
    events, states = run(noisy(), 1)
    (loader := noisy()).load_state_dict(states[2])
    assert_same(list(adopt(Accelerator(cpu=True)).prepare(loader)), events[2:-1])


def test_a_prepared_loader_pickles():
    prepared = adopt(Accelerator(cpu=True)).prepare(seqloader.DataLoader(range(5), 2, True, seed=0))
    assert_same(list(pickle.loads(pickle.dumps(prepared))), list(prepared))


class Shuffled(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(8).tolist())


def read_a_shard(make, is_adopted=True, **config):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))
    loader = (adopt(accelerator) if is_adopted else accelerator).prepare(make())
    return flatten(accelerator.gather_for_metrics(batch) for batch in loader)


def sharded(sampler=seqloader.ShardSampler):
    return seqloader.DataLoader(range(10), 2, sampler=sampler(range(10)))


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (sharded, 10),
        (partial(sharded, torch.utils.data.DistributedSampler), 10),
        (lambda: seqloader.DataLoader(Shuffled(), 2, seed=0), 8),
    ],
)
def test_two_ranks_have_each_sample_once(make, count):
    (gathered, _), warned = on_ranks(2, partial(read_a_shard, make, dispatch_batches=False))
    assert (sorted(gathered), warned) == (list(range(count)), [])


@pytest.mark.parametrize("config", [{"dispatch_batches": True}, {"split_batches": True}])
def test_what_would_shard_twice_is_refused(config):
    with pytest.raises(AssertionError, match=r"ValueError.*Give the sampler num_replicas=1"):
        on_ranks(2, partial(read_a_shard, sharded, **config))


def test_an_accelerator_that_is_not_adopted_says_what_it_gets_wrong():
    with pytest.raises(AssertionError, match=r"ValueError.*adopt\(accelerator\)"):
        on_ranks(2, read_a_shard, sharded, False)

    def sharded_by_torch():
        return seqloader.DataLoader(range(8), 2, sampler=DistributedSampler(range(8)))

    _, warned = on_ranks(2, read_a_shard, sharded_by_torch, False)
    assert warned
    assert all("adopt(accelerator)" in message for message in warned)


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("at", [1, 3])
def test_an_interrupt_in_the_read_ahead_loses_no_batch(is_stream, at):
    def prepared(interrupts):
        def collate(samples):
            if interrupts and len(calls) == at:
                raise KeyboardInterrupt
            calls.append(None)
            return torch.tensor(samples)

        calls, dataset = [], Shuffled() if is_stream else range(8)
        loader = seqloader.DataLoader(dataset, 2, collate_fn=collate, seed=0)
        return adopt(Accelerator(cpu=True)).prepare(loader)

    seen, loader, resumed = [], prepared(True), prepared(False)
    with pytest.raises(KeyboardInterrupt):
        seen.extend(loader)
    resumed.load_state_dict(loader.state_dict())
    assert flatten([*seen, *resumed]) == flatten(prepared(False))


@pytest.mark.parametrize("mode", ["first", "repeat", "continue"])
def test_gathering_cuts_nothing_from_a_limits_last_batch(mode):
    accelerator = adopt(Accelerator(cpu=True))
    loader = accelerator.prepare(BatchLimit(seqloader.DataLoader(range(17), 4), 2, mode))
    assert {len(accelerator.gather_for_metrics(batch)) for batch in loader} == {4}


def test_reading_ahead_of_a_prepared_loader_is_refused():
    with pytest.raises(ValueError, match="Wrap the loader first"):
        seqloader.DevicePrefetch(Accelerator(cpu=True).prepare(noisy()), "cpu")


def test_a_wrapper_that_would_not_be_sharded_is_refused():
    def prepare():
        with pytest.raises(ValueError, match=r"cannot share out a BatchLimit.*adopt"):
            Accelerator(cpu=True).prepare(BatchLimit(noisy(), 2))

    on_ranks(2, prepare)


@pytest.mark.parametrize("loop", [loops.accelerate_loop, loops.trainer_loop])
def test_a_checkpoint_whose_state_does_not_suit_is_refused_with_the_cure(tmp_path, loop):
    def train(length, cut):
        samples = [{"index": index, "noise": 0.0} for index in range(length)]
        return loop(lambda: seqloader.DataLoader(samples, 2), tmp_path, cut)

    train(8, None)
    with pytest.raises(ValueError, match="dataset_length was 8") as raised:
        train(10, "middle")
    pattern = raised.value.__notes__[-1].rpartition("/")[2]
    for path in (tmp_path / "middle").glob(pattern):
        path.unlink()
    assert train(10, "middle")


def test_a_first_release_state_with_accelerates_generator_resumes():
    def prepared(generator):
        sampler = torch.utils.data.WeightedRandomSampler([1] * 9, 9, generator=generator)
        return adopt(Accelerator(cpu=True)).prepare(noisy(shuffle=None, sampler=sampler))

    events, states = run(prepared(torch.Generator()), 2)
    assert_same(resumed(lambda: prepared(None), {**states[2], "version": 1}, 2)[0], events[2:])
