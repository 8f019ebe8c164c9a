import multiprocessing
import pickle
from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader

import seqloader
from seqloader import BatchLimit, DevicePrefetch
from tests.downstream.witness import Witness, WitnessStream, indices_from_our_workers
from tests.support import Computed, TorchLoader, assert_same, random_draws


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.seen = []

    def training_step(self, batch):
        self.seen.append(batch)
        return self.layer(torch.ones(2)).sum()

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def make_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    return lightning.Trainer(accelerator="cpu", **quiet | options)


@pytest.mark.parametrize("dataset", [Witness(12), WitnessStream()], ids=["map", "iterable"])
def test_fit_runs_on_our_workers_and_releases_them(dataset):
    model = Model()
    loader = seqloader.DataLoader(dataset, 3, num_workers=2, persistent_workers=True)
    make_trainer(max_epochs=2).fit(model, loader)
    assert sorted(indices_from_our_workers(model.seen)) == sorted([*range(12)] * 2)
    assert not multiprocessing.active_children()


def test_lightnings_worker_seeding_gives_torchs_batches(monkeypatch):
    monkeypatch.setenv("PL_SEED_WORKERS", "1")
    monkeypatch.setenv("PL_GLOBAL_SEED", "3")
    runs = []
    for loader_class in (seqloader.DataLoader, TorchLoader):
        lightning.seed_everything(3, workers=True)
        model, loader = Model(), loader_class(Computed(random_draws, 8), 2, True, num_workers=2)
        make_trainer(max_epochs=2).fit(model, loader)
        assert loader.worker_init_fn is not None
        runs.append(model.seen)
    assert_same(*runs)


def test_predict_rebuilds_the_loader_with_our_options():
    options = {"num_workers": 2, "worker_method": "thread", "max_errors": 1}
    loader, trainer = seqloader.DataLoader(Witness(6, bad=[4]), 3, **options), make_trainer()
    assert indices_from_our_workers(trainer.predict(Model(), loader)) == [0, 1, 2, 3, 3, 5]
    rebuilt = trainer.predict_dataloaders
    assert rebuilt is not loader
    assert (rebuilt.worker_method, [bad.index for bad in rebuilt.errors]) == ("thread", [4])


def test_a_loader_made_in_a_hook_keeps_our_options():
    class WithHook(Model):
        def predict_dataloader(self):
            return seqloader.DataLoader(
                Witness(4, bad=[0]), batch_size=2, num_workers=2, max_errors=1
            )

    assert indices_from_our_workers(make_trainer().predict(WithHook())) == [1, 1, 2, 3]


def test_a_combined_loader_pickles_in_the_middle_of_an_epoch():
    combined = CombinedLoader([seqloader.DataLoader(Witness(4), num_workers=1)])
    [batch], _, _ = next(iter(combined))
    assert indices_from_our_workers([batch]) == [0]
    assert type(pickle.loads(pickle.dumps(combined)).flattened[0]) is seqloader.DataLoader


def test_fabric():
    loader = seqloader.DataLoader(Witness(6), 2, shuffle=True, num_workers=2)
    wrapped = lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)
    assert sorted(indices_from_our_workers(wrapped)) == list(range(6))


def read_one_ranks_shard(fabric):
    loader = seqloader.DataLoader(Witness(8, bad=[2]), 2, num_workers=1, max_errors=1)
    shard = indices_from_our_workers(fabric.setup_dataloaders(loader))
    torch.save(shard, f"rank{fabric.global_rank}.pt")


def test_fabric_on_two_real_ranks(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp_spawn").launch(
        read_one_ranks_shard
    )
    assert [torch.load(f"rank{rank}.pt") for rank in (0, 1)] == [[0, 0, 4, 6], [1, 3, 5, 7]]


def fit_from(checkpoint, folder, sampling, wrap=lambda loader: loader, **saving):
    """The batches of three epochs. With `saving`, it also writes checkpoints."""
    saver = [ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)] if saving else []
    trainer = make_trainer(max_epochs=3, enable_checkpointing=bool(saving), callbacks=saver)
    loader = seqloader.DataLoader(Computed(random_draws, 7), 2, seed=3, **sampling)
    trainer.fit(model := Model(), wrap(loader), ckpt_path=checkpoint)
    return model.seen


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("saving", [{"every_n_train_steps": 1}, {"every_n_epochs": 1}])
def test_every_checkpoint_resumes_exactly(tmp_path, saving, shuffle):
    whole = fit_from(None, tmp_path, {"shuffle": shuffle}, **saving)
    checkpoints = {int(path.stem.partition("=")[2]): path for path in tmp_path.glob("step=*.ckpt")}
    assert checkpoints.keys() >= {4, 8}
    for step in sorted(checkpoints)[:-1]:
        rest = fit_from(checkpoints[step], None, {"shuffle": shuffle, "num_workers": step % 2})
        assert_same(rest, whole[step:])


@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: BatchLimit(loader, 3)])
def test_without_a_seed_a_checkpoint_after_the_last_batch_loses_no_epoch(tmp_path, wrap):
    loader = wrap(seqloader.DataLoader(range(8), 2, shuffle=True))
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    make_trainer(max_epochs=1, enable_checkpointing=True, callbacks=saver).fit(Model(), loader)
    checkpoint = tmp_path / f"step={len(loader)}.ckpt"
    make_trainer(max_epochs=2).fit(model := Model(), loader, ckpt_path=checkpoint)
    assert len(model.seen) == len(loader)


@pytest.mark.filterwarnings("ignore:.*only the order")
@pytest.mark.parametrize(
    "wrap",
    [DevicePrefetch, *[partial(BatchLimit, n=3, mode=m) for m in ("first", "repeat", "continue")]],
)
def test_wrappers_resume_exactly_too(tmp_path, wrap):
    def indices(checkpoint, folder=None, **saving):
        return [
            b[0].tolist() for b in fit_from(checkpoint, folder, {"shuffle": True}, wrap, **saving)
        ]

    whole = indices(None, tmp_path, every_n_train_steps=1)
    assert whole[0] == next(iter(seqloader.DataLoader(range(7), 2, True, seed=3))).tolist()
    for step in range(1, len(whole)):
        assert indices(tmp_path / f"step={step}.ckpt") == whole[step:]
